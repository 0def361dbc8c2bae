"""A file that the first release wrote, and that names all it could name, still loads and runs."""

import copy
import pickle
import pickletools
import zipfile

import pytest
import saved_symbols
import torch
from support import assert_equal
from torch import fx

import fxhooks

SYMBOLS = {
    "editing.stripping": "_KeywordCodeGen",
    "features.extractor": "FeatureExtractor",
    "features.pruning": "_register",
    "runtime.guards": "guard has_type is_none keep negation",
    "runtime.modes": "close_mode open_mode switch_grad",
    "runtime.module": "TracedModule",
    "runtime.nodes": "Constant NodeHook",
    "runtime.saving": "ByName InnerFunction Memoised NodeReference load_plain new_module",
    "runtime.shims": "abandon enter leave",
    "runtime.structures": "augment bind build cloned closure partial raw_item refill set_aside",
    "runtime.switching": "SwitchingModule",
    "tracing.tracer": "Function",
}
# Format 1 spells each kind of assumption as one of these strings.
PATTERNS = {
    *("absent", "array", "call", "declared", "equal", "identical", "instance", "members"),
    *("module", "module at", "names", "parts", "present", "tensor", "type", "unhooked"),
    *("<call>", "<class>", "<environment>", "<hooks>", "<type>", "get_default_dtype"),
}
PLAIN_CALLS = (
    *("function", "callables", "containers", "guarded", "modes", "assuming", "placeholders"),
    *("stripped", "plain", "attached"),
)


def load(name):
    saved = torch.load(saved_symbols.PATH, weights_only=False)
    return (*saved["modules"][name], saved["input"])


def arguments_of(*opcodes):
    with zipfile.ZipFile(saved_symbols.PATH) as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    return {argument for op, argument, _ in pickletools.genops(data) if op.name in opcodes}


def test_the_file_names_every_symbol_and_every_kind_of_assumption():
    named = {each for each in arguments_of("GLOBAL") if each.startswith("fxhooks.")}
    assert named == {
        f"fxhooks.{path} {name}" for path, names in SYMBOLS.items() for name in names.split()
    }
    assert arguments_of("BINUNICODE") >= PATTERNS


@pytest.mark.parametrize("name", PLAIN_CALLS)
def test_module_runs_as_eager_and_can_be_copied_and_saved_again(name):
    module, eager, x = load(name)
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_equal(each(x), eager(x))


@pytest.mark.parametrize("name", ["containers", "plain"])
def test_hooks_fire(name):
    module, eager, x = load(name)
    for each in (module, eager):
        each.grow.register_forward_hook(lambda _, args, out: type(out)(out.right, out.right))
    assert_equal(module(x), eager(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "power", 3),
        lambda model: setattr(model, "activation", torch.relu),
        lambda model: setattr(model, "missing", True),
        lambda model: setattr(model, "generator", None),
        lambda model: setattr(model, "alias", torch.nn.Tanh()),
        lambda model: model.options["shift"].reverse(),
        lambda model: model.flags.clear(),
        lambda model: model.table.fill(5),
        lambda model: model.layers.append(saved_symbols.OwnCall()),
        lambda model: model.layers[1].register_forward_hook(lambda _, args, out: -out),
        lambda model: model.eval(),
    ],
)
def test_assumptions_are_still_checked(change):
    module, eager, x = load("assuming")
    change(module)
    change(eager)
    with pytest.warns(fxhooks.EagerFallbackWarning):
        assert_equal(module(x), eager(x))


@pytest.mark.parametrize("name", ["guarded", "stripped"])
def test_guards_still_stop_other_inputs(name):
    module, _, _ = load(name)
    with pytest.raises(fxhooks.GuardError, match="only covers inputs for which"):
        module(torch.ones(3, 5))


@pytest.mark.parametrize("name", ["node_hooks", "plain_node_hooks"])
def test_node_hooks(name):
    module, eager, x = load(name)
    eager.fc.register_forward_hook(saved_symbols.add_one)
    eager.fc.register_forward_pre_hook(saved_symbols.double_first)
    for each in (module, pickle.loads(pickle.dumps(module))):
        assert_equal(each(x), eager(x))


def test_graph_with_keyword_only_parameters():
    (graph, children), eager, x = load("keyword_graph")
    module = fx.GraphModule(children, graph)
    assert_equal(module(x, gain=2.0), eager(x))
    with pytest.raises(TypeError, match="takes 2 positional arguments"):
        module(x, 2.0)


@pytest.mark.parametrize("training", [True, False])
def test_modules_with_a_graph_for_each_mode(training):
    attached, eager, x = load("attached")
    assert_equal(attached.train(training)(x), eager.train(training)(x))
    extractor, eager, x = load("extractor")
    assert_equal(extractor.train(training)(x), saved_symbols.features_of(eager.train(training), x))


def test_extractor_that_was_traced_without_examples():
    extractor, eager, x = load("blind_extractor")
    assert_equal(extractor(x), {"stage.fc": saved_symbols.features_of(eager, x)["stage.fc"]})


def test_hook_on_a_module_that_the_extractor_cuts_warns():
    extractor, _, _ = load("extractor")
    with pytest.warns(fxhooks.UnreachableHookWarning):
        extractor.stage.register_forward_hook(lambda *_: None)
