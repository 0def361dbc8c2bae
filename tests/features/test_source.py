"""An extractor follows what it was made from: the method, the root's hooks, modes and settings."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from support import Block, Net, assert_equal, data, module, seeded
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import fxhooks
from fxhooks import create_feature_extractor

pytestmark = pytest.mark.filterwarnings("ignore:The nodes of .* in train mode")


class Coder(Net):
    def encode(self, x, negate=False):
        return self.stem(-x if negate else x.sin())


def double_input(module, args):
    return args[0] * 2


def negate_output(module, args, output):
    return -output


@pytest.mark.parametrize("trace", [lambda method: method, fxhooks.symbolic_trace])
def test_method(trace):
    model, x = Coder(), data()
    model.register_forward_pre_hook(double_input)  # calling a method does not fire it
    extractor = create_feature_extractor(trace(model.encode), ["stem"])
    for each in (
        extractor,
        copy.deepcopy(extractor),
        create_feature_extractor(extractor, ["stem"]),
    ):
        assert_equal(each(x), {"stem": model.encode(x)})
        assert_equal(each(x, True), {"stem": model.encode(x, True)})
    assert fxhooks.get_graph_node_names(trace(model.encode))[1][-2:] == ["sin", "stem"]
    head, tail = fxhooks.split(fxhooks.symbolic_trace(model.encode), "sin")
    assert_equal(tail(*head(x)), model.encode(x))


@pytest.mark.parametrize(
    "clone",
    [
        lambda m: m,
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        lambda m: torch.compile(m, backend="eager", fullgraph=True),
        lambda m: torch.export.export(m, (data(),)).module(),
    ],
)
def test_root_hooks_run_inside_the_extractors_own(clone):
    model, x = Net(), data()
    model.register_forward_hook(negate_output)
    extractor = create_feature_extractor(model, ["stem"], output_key="out")
    model.register_forward_pre_hook(double_input)
    extractor.register_forward_pre_hook(double_input)
    assert_equal(clone(extractor)(x), {"stem": model.stem(x * 4), "out": model(x * 2)})
    assert len(model._forward_pre_hooks) == 1
    with pytest.raises(fxhooks.HookError, match="hook"):
        fxhooks.strip(extractor)


def test_without_the_output_only_always_call_hooks_run():
    model, calls = Net(), []
    extractor = create_feature_extractor(model, ["blocks.0"])
    model.register_forward_pre_hook(lambda module, args: calls.append(module is model))
    for each in (model, model.blocks):
        each.register_forward_hook(lambda *_: calls.append("end"), always_call=True)
    extractor(data())
    assert calls == [True, "end", "end"]


class Normalizing(Net):
    def __call__(self, x):
        return super().__call__(x / 2) + 1


def test_own_call_of_the_root():
    model, x = Normalizing(), data()
    assert_equal(create_feature_extractor(model, ["stem"])(x), {"stem": model.stem(x / 2)})
    assert_equal(create_feature_extractor(model, output_key="out")(x), {"out": model(x)})
    with pytest.raises(fxhooks.HookError, match="__call__ of its own"):
        fxhooks.split(fxhooks.symbolic_trace(model), "stem")


@pytest.mark.parametrize("compiled", [False, True])
def test_the_last_call_of_train_or_eval_counts(compiled):
    def forward(self, x):
        return self.fc(x + 1 if self.training else x)

    model, x = module(forward, fc=nn.Linear(4, 4)).eval(), data()
    extractor = create_feature_extractor(model, ["fc"])
    run = torch.compile(extractor, backend="eager", fullgraph=True) if compiled else extractor
    for mode in (False, False, True, True, False):
        extractor.train(not mode)
        model.train(mode)
        assert_equal(run(x), {"fc": model.fc(x + mode)})
        extractor.train(not mode)
        assert_equal(run(x), {"fc": model.fc(x + (not mode))})


def test_stages_keep_modes_of_their_own():
    def forward(self, x):
        return functional.dropout(
            self.fc(functional.dropout(x, 0.5, self.training)), 0.5, self.training
        )

    model, x = module(forward, fc=nn.Linear(4, 4)), data()
    head, tail = fxhooks.split(fxhooks.symbolic_trace(model), "fc")
    head.train(), tail.eval()
    want = model.fc(seeded(functional.dropout, x))
    assert_equal(tail(*seeded(head, x)), want)


def test_the_last_assignment_counts():
    model = module(lambda self, x: self.fc(x * self.scale), fc=nn.Linear(4, 4), scale=1)
    extractor, x = create_feature_extractor(model, ["fc"]), data()
    model.scale = 2
    assert extractor.scale == 2
    model.scale = 3
    extractor.scale = 4
    assert_equal(extractor(x), {"fc": model.fc(x * 4)})


def test_a_list_of_the_models_features_does_not_come_along():
    model = Net()
    model.feature_info = [{"module": "blocks.0"}, {"module": "blocks.1"}]
    assert not hasattr(create_feature_extractor(model, ["stem"]), "feature_info")
    assert len(model.feature_info) == 2


@pytest.mark.parametrize("guarded", [False, True])
def test_every_weight_that_is_held_gets_a_gradient(guarded):
    def embed(self, x):
        self.side(x)
        return self.fc(x)

    token, x = nn.Parameter(data(4)), data()
    embedding = module(embed, fc=nn.Linear(4, 4), side=nn.Linear(4, 4), mask_token=token)
    block = module(lambda self, x: x.sin() if not guarded or len(x) > 1 else x)
    model = module(lambda self, x: self.block(self.embedding(x)), embedding=embedding, block=block)
    model.auxiliary = nn.Linear(4, 4)
    extractor = create_feature_extractor(model, ["block"], example_args=x)
    assert list(extractor.state_dict()) == ["embedding.fc.weight", "embedding.fc.bias"]
    with embedding.register_forward_hook(negate_output):
        assert_equal(extractor(x), {"block": model(x)})


@pytest.mark.parametrize("training", [True, False])
def test_no_call_gets_round_an_edit(training):
    model = module(lambda self, x, mask=None: x.relu() if mask is None else x.relu() * mask)
    extractor, x = create_feature_extractor(model.train(training), ["relu"]), data()
    extractor.graph.find_nodes(op="call_method")[0].target = "tanh"
    with pytest.warns(UserWarning, match="mode was edited"):
        extractor.recompile()
    assert_equal(extractor(x, x), {"relu": x.tanh()})
    with pytest.raises(fxhooks.GuardError, match="edit by hand"):
        extractor(x)
    assert_equal(extractor.train(not training)(x, x), {"relu": x.relu()})


LATER = {
    "a leaf that only reads": lambda self, y: self.reader(y),
    "a leaf that writes": lambda self, y: self.writer(y),
    "a view": lambda self, y: y.view(-1).mul_(2),
    "a use, a guard and a write": lambda self, y: (y + 1).sum() + (y.mul_(2) if len(y) > 2 else y),
}


@pytest.mark.parametrize("later", LATER.values(), ids=LATER)
@pytest.mark.parametrize("length", [2, 3])
def test_later_values_have_their_whole_gradient_at_a_feature(later, length):
    model = module(
        lambda self, x: later(self, self.fc(x)).sum(),
        fc=nn.Linear(4, 4),
        reader=module(lambda self, y: y * 2 if y.any() else y),
        writer=module(lambda self, y: y.mul_(2) if y.any() else y),
    )
    extractor = create_feature_extractor(model, ["fc"], output_key="out", example_args=data(3, 4))
    x = data(length, 4)
    features, value = extractor(x), model.fc(x)
    assert_equal(features["fc"], value)
    assert_equal(
        torch.autograd.grad(features["out"], features["fc"]),
        torch.autograd.grad(later(model, value.clone()).sum(), value),
    )


@pytest.mark.parametrize(
    "make", [torch.sigmoid, lambda y: y.chunk(2)[0], lambda y: y.expand(2, -1, -1)]
)
def test_setting_a_feature_aside_leaves_the_backward_pass_alone(make):
    reader = module(lambda self, y: y * y if y.any() else y)
    first = module(lambda self, x: make(self.fc(x)), fc=nn.Linear(4, 4))
    model, x = nn.Sequential(first, reader), data()
    outputs = create_feature_extractor(model, ["0", "1"])(x)["1"], model(x)
    assert_equal(*(torch.autograd.grad(each.sum(), first.fc.weight) for each in outputs))


def test_argument_that_only_the_head_uses_may_be_none():
    def forward(self, x, labels):
        return functional.cross_entropy(self.fc(x), labels.long())

    inner, x = module(forward, fc=nn.Linear(4, 4)), data()
    outer = module(lambda self, x, labels: self.inner(x, labels), inner=inner)
    for model, name in ((inner, "fc"), (outer, "inner.fc")):
        assert_equal(create_feature_extractor(model, [name])(x, None), {name: inner.fc(x)})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([Block], "tracer_kwargs must be a dict"),
        ({"leaves": [Block]}, "tracer_kwargs has no 'leaves'"),
        ({"autowrap_functions": len}, "'autowrap_functions'] must be a list of functions"),
        ({"autowrap_modules": ["math"]}, "'autowrap_modules'] must be a list of modules"),
    ],
)
def test_bad_tracer_kwargs(given, message):
    with pytest.raises(TypeError, match=message):
        create_feature_extractor(Net(), ["stem"], tracer_kwargs=given)


# Checkpoints


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("later", [False, True])
def test_stops_inside_a_checkpointed_sequence(later, reentrant):
    def forward(self, x):
        if not self.saves:
            return self.late(self.early(x))
        return checkpoint_sequential([*self.early, *self.late], 3, x, use_reentrant=reentrant)

    early, late = (nn.Sequential(*(Block() for _ in range(count))) for count in (3, 3))
    model = module(forward, early=early, late=late, saves=not later)
    extractor, x, runs = create_feature_extractor(model, ["early"]), data().requires_grad_(), []
    model.saves, want = True, early(x)
    for block in (*early, *late):
        block.register_forward_pre_hook(lambda module, args: runs.append(module))
    features = extractor(x)
    assert_equal(features, {"early": want})
    assert runs == list(early)
    features["early"].sum().backward()
    assert [runs.count(block) for block in early] == [2, 2, 2], "the blocks are still checkpointed"
    assert_equal(x.grad, torch.autograd.grad(want.sum(), x)[0])
    assert all(weight.grad is not None for weight in extractor.parameters())


def test_feature_that_a_reentrant_checkpoint_would_leave_without_gradient():
    model = module(lambda self, x: checkpoint(self.block, x, use_reentrant=True), block=Block())
    extractor, x = create_feature_extractor(model, ["block.fc"]), data().requires_grad_()
    with pytest.raises(fxhooks.HookError, match="use_reentrant=False"):
        extractor(x)
    with torch.no_grad():
        assert_equal(extractor(x), {"block.fc": model.block.fc(x)})


# Hooks that work in place


@pytest.mark.parametrize("path", ["", "blocks", "blocks.1", "blocks.1.fc"])
def test_feature_is_kept_from_a_later_hook_that_works_in_place(path):
    model, x = Net(), data()
    extractor = create_feature_extractor(model, ["blocks.0", "blocks.1", "head"], output_key="out")
    hooked = model.get_submodule(path)
    if path in ("", "blocks"):
        hooked.register_forward_hook(lambda module, args, output: output.mul_(2))
    else:
        hooked.register_forward_pre_hook(lambda module, args: args[0].mul_(2))
    want = {}
    handles = [
        model.get_submodule(name).register_forward_hook(
            lambda module, args, output, name=name: want.update({name: output.clone()})
        )
        for name in ("blocks.0", "blocks.1", "head")
    ]
    with torch.no_grad():
        want["out"] = model(x)
        for handle in handles:
            handle.remove()
        assert_equal(extractor(x), want)


def test_without_hooks_a_feature_is_not_copied():
    extractor = create_feature_extractor(Net(), ["blocks.0", "head"], return_inputs={"blocks.1": 1})
    features = extractor(data())
    assert features["blocks.0"] is features["1"]
    assert "kept" not in fxhooks.strip(extractor).code


def test_model_that_never_reads_its_mode_is_traced_once():
    traces = []
    model = module(lambda self, x: self.drop(x), drop=nn.Dropout())
    tracer = fxhooks.HookTracer.trace
    with mock.patch.object(
        fxhooks.HookTracer, "trace", lambda *args: traces.append(None) or tracer(*args)
    ):
        extractor, x = create_feature_extractor(model, ["drop"]), data()
    assert len(traces) == 1 and extractor.train_graph is not extractor.eval_graph
    for mode in (False, True):
        assert_equal(seeded(extractor.train(mode), x), {"drop": seeded(model, x)})
