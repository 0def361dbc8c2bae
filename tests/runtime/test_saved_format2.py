"""Files in format 2, which together name all that such a file can name, still load and run."""

import copy
import io
import pickle
import pickletools
import re
import zipfile

import pytest
import saved_format2
import saved_symbols
import torch
from support import assert_equal
from torch import fx

import fxhooks
from fxhooks import saved

SINGLE_MODULES = (
    *("function", "callables", "containers", "guarded", "modes", "assuming", "placeholders"),
    *("stripped", "plain", "attached", "questions", "outside", "context", "lists"),
    *("transformed", "exported", "whole_module", "stock_trace"),
)
STAGES = ("stages", "blind_stages", "leaf_stages", "attention_stages", "shared_stages")
with zipfile.ZipFile(saved_format2.PATH) as _archive:
    FILES = {name: _archive.read(name) for name in _archive.namelist()}


def load(name):
    """The saved module, its eager model and their input."""
    if name == "exported" and torch.__version__ < "2.14":
        pytest.skip("It holds a pytree, which PyTorch 2.14 saved in a form of its own.")
    if b"torchvision" in FILES[name]:
        pytest.importorskip("torchvision")
    return torch.load(io.BytesIO(FILES[name]), weights_only=False)


def saved_again(module):
    return pickle.loads(pickle.dumps(module))


def strings_in(pickled):
    return {each for _, each, _ in pickletools.genops(pickled) if isinstance(each, str)}


def symbols_in(pickled):
    """The path and the name of each symbol of ours, also in the imports of stock FX's code."""
    pattern = r"^(?:from )?fxhooks\.([\w.]+) (?:import )?(\w+)"
    return {pair for text in strings_in(pickled) for pair in re.findall(pattern, text, re.M)}


def pickle_in(file):
    with zipfile.ZipFile(io.BytesIO(file)) as archive:
        return archive.read(next(each for each in archive.namelist() if each.endswith("data.pkl")))


def test_the_files_name_every_symbol_of_their_format_and_no_folder():
    pickles = list(map(pickle_in, FILES.values()))
    names = {name for each in pickles for _, name in symbols_in(each)}
    assert len(names) == 85
    assert names <= {*saved.SYMBOLS, *saved.RENAMED}
    assert not [
        text for each in pickles for text in strings_in(each) if re.search(r"/\w+\.py", text)
    ]


@pytest.mark.parametrize("name", FILES)
def test_a_new_file_names_only_the_table(name):
    named = symbols_in(pickle.dumps(load(name), protocol=2))
    assert {path for path, _ in named} == {"saved"}, f"Add to HOMES in saved.py: {named}"


def test_no_two_symbols_share_a_name():
    names = [name for group in saved.HOMES.values() for name in group.split()]
    assert sorted([*names, *saved.RENAMED]) == sorted({*names, *saved.RENAMED})
    assert set(saved.RENAMED.values()) <= set(names)


# A loaded module traces again, and today's tracer leaves a root that calls fork_rng to itself.
@pytest.mark.filterwarnings("ignore:.*fork_rng:fxhooks.EagerFallbackWarning")
@pytest.mark.parametrize("name", SINGLE_MODULES)
def test_module_runs_as_eager_and_can_be_copied_and_saved_again(name):
    module, eager, x = load(name)
    for each in (module, copy.deepcopy(module), saved_again(module)):
        got = each(*saved_format2.arguments_of(name, x))
        assert_equal(got, eager(*saved_format2.arguments_of(name, x)))


@pytest.mark.parametrize("name", STAGES)
def test_stages_run_as_eager(name):
    stages, eager, x = load(name)
    for each in (stages, saved_again(stages)):
        values = (x,)
        for stage in each:
            values = stage(*values)
        assert_equal(values, eager(x))


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("containers", "grow"),
        ("plain", "grow"),
        ("transformed", "blocks.0"),
        ("stock_trace", "blocks.1"),
    ],
)
def test_hooks_fire(name, path):
    module, eager, x = load(name)
    seen = []
    for each in (module, eager):
        each.get_submodule(path).register_forward_hook(lambda _, args, out: seen.append(out))
        each(x)
    assert_equal(*seen)


@pytest.mark.parametrize("name", ["node_hooks", "plain_node_hooks"])
def test_node_hooks(name):
    module, eager, x = load(name)
    eager.fc.register_forward_hook(saved_symbols.add_one)
    eager.fc.register_forward_pre_hook(saved_symbols.double_first)
    for each in (saved_again(module), module):
        assert_equal(each(x), eager(x))


def test_node_hook_that_waits_for_the_first_trace():
    module, eager, x = load("waiting_hook")
    for each in (saved_again(module), module):
        assert_equal(each(x), eager(x) + 1)  # the name stands for one of the layer's calls


def test_hook_on_attention_weights():
    module, eager, x = load("attention_hook")
    # One more for each weight adds the sum of the values to each result.
    eager.fused.register_forward_hook(lambda _, args, out: out + args[0].sum(0))
    for each in (saved_again(module), module):
        assert_equal(each(x), eager(x))


def test_plain_module_with_a_hook_that_has_no_node_refuses():
    module, _, x = load("refusing")
    with pytest.raises(fxhooks.HookError, match="fused.attention_weights"):
        module(x)


def test_graph_that_ends_in_the_models_error():
    module, _, x = load("raises")
    with pytest.raises(ValueError, match="Not four columns"):
        module(x)


def test_graph_that_stock_fx_traced():
    (graph, root), eager, x = load("stock_graph")
    assert_equal(fx.GraphModule(root, graph)(x), eager(x))


def test_extractor_with_each_kind_of_feature():
    extractor, eager, x = load("features")
    for each in (saved_again(extractor), extractor):
        assert_equal(each(x), saved_format2.features_of(eager, x))


@pytest.mark.parametrize("training", [True, False])
def test_extractor_has_both_modes_and_traces_again(training):
    extractor, eager, x = load("extractor")
    extractor.train(training).stage.act.inplace = eager.train(training).stage.act.inplace = False
    for args in ((x,), (x, 1)):
        assert_equal(extractor(*args), saved_symbols.features_of(eager, x))


def test_traced_module_traces_again():
    module, eager, x = load("assuming")
    module.power = eager.power = 3
    assert_equal(module(x), eager(x))
