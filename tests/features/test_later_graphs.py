"""An extractor's requests hold in each graph that it traces later."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from support import Block, Net, assert_equal, data, module, seeded
from torch import fx, nn
from torch.fx.experimental.optimization import fuse
from torch.utils.checkpoint import checkpoint

import fxhooks
from fxhooks import create_feature_extractor

pytestmark = pytest.mark.filterwarnings("ignore:The nodes of .* in train mode")
CLONES = [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]


def outputs(model, paths, *args):
    """What plain hooks see."""
    seen = {}
    handles = [
        model.get_submodule(path).register_forward_hook(
            lambda _, args, out, path=path: seen.update({path: out.clone()})
        )
        for path in paths
    ]
    model(*args)
    for handle in handles:
        handle.remove()
    return seen


class Noisy(Block):
    def forward(self, x):
        if self.training:
            x = x + torch.rand_like(x)
        return self.fc(x) + self.gain


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.side = nn.Linear(4, 4)
        self.blocks = nn.ModuleList([Noisy(), nn.BatchNorm1d(4), Noisy(), Noisy()])
        self.head = nn.Linear(12, 2)

    def forward(self, x, scale=1):
        side = self.side(x)
        for block in self.blocks:
            x = block(x) / len(self.blocks)
            x = x * 2 if scale > 1 else x
        return self.head((x + side).flatten())


@pytest.mark.parametrize("clone", CLONES)
def test_fine_tuning_after_the_model_is_gone(clone):
    model, x = Tower(), data()
    twin, head = copy.deepcopy(model), weakref.ref(model.head.weight)
    extractor = clone(create_feature_extractor(model, ["blocks.2"], example_args=(x,)))
    held = list(extractor.state_dict())
    del model
    gc.collect()
    steps = [
        lambda net: net.get_submodule("blocks.0").eval(),
        lambda net: net.blocks.add_module("1", module(lambda self, x: x.sin())),
        lambda net: net.double().eval().get_submodule("blocks.2").train(),
    ]
    for step in steps:
        assert held == list(extractor.state_dict()) or step is steps[2]
        step(extractor), step(twin)
        x = x.to(twin.head.weight.dtype)
        assert_equal(seeded(extractor, x), seeded(outputs, twin, ["blocks.2"], x))
    assert head() is None


def test_name_keeps_its_meaning_when_a_block_is_frozen():
    model, x = nn.Sequential(Noisy(), Noisy()), data()
    extractor = create_feature_extractor(
        model, train_return_nodes=["0.add", "0.add_1"], eval_return_nodes=["0.add"]
    )
    model[0].eval()
    assert_equal(extractor(x), {"0.add_1": model[0](x)})


def test_input_that_the_dropped_head_would_refuse():
    model, x = Tower().eval(), data(5, 4)
    extractor = create_feature_extractor(model, ["blocks.1"], concrete_args={"scale": 1})
    assert_equal(extractor(x, 2), {"blocks.1": model.blocks[1](model.blocks[0](x) / 2)})


def forked(self, x):
    early = self.first(x)
    spare = self.spare(x)
    with torch.no_grad():
        x = self.large(early.relu_() + spare) if x.shape[0] > 3 else self.small(early)
    return self.head(self.last(x))


def fork():
    names = ("first", "spare", "large", "small", "last", "head")
    return module(forked, **{name: nn.Sequential(nn.Linear(4, 4)) for name in names})


@pytest.mark.parametrize("examples", [(data(),), None], ids=["examples", "first call"])
@pytest.mark.parametrize("paths", [["first", "small", "last"], ["first", "small"], ["last"]])
def test_features_before_inside_and_after_a_branch(paths, examples):
    model, calls = fork(), []
    twin = copy.deepcopy(model)
    extractor = create_feature_extractor(model, paths, example_args=examples)
    model.first.register_forward_pre_hook(lambda *_: calls.append(None))
    del model
    gc.collect()
    for x in (data(), data(5, 4), data(2, 4), data(6, 4)):
        assert_equal(extractor(x), outputs(twin, paths, x))
        assert torch.is_grad_enabled()
    assert len(calls) == 4


def test_inputs_and_attention_weights_cross_a_failed_guard():
    def forward(self, x):
        y = nn.functional.scaled_dot_product_attention(*[self.fc(x)] * 3)
        return self.out(y if x.shape[0] > 3 else -y)

    model = module(forward, fc=nn.Linear(4, 4), out=nn.Linear(4, 4))
    extractor = create_feature_extractor(
        model, ["attention_weights", "out"], return_inputs={"fc": "x"}, example_args=(data(),)
    )
    for x in (data(), data(5, 4)):
        weights = (model.fc(x) @ model.fc(x).T / 2).softmax(-1)
        assert_equal(extractor(x), {"x": x, "attention_weights": weights, "out": model(x)})


@pytest.mark.parametrize("loop", ["range", "while"])
def test_block_in_a_loop_gives_its_last_output(loop):
    def by_range(self, x):
        for _ in range(x.shape[0]):
            x = self.cell(x)
        return x

    def by_while(self, x):
        while x.shape[0] > 1:
            x = self.cell(x)[1:]
        return self.out(x)

    model = module(by_range if loop == "range" else by_while, cell=Block(), out=nn.Tanh())
    paths = ["cell"] if loop == "range" else ["cell", "out"]
    extractor = create_feature_extractor(model, paths, example_args=(data(4, 4),))
    for x in (data(length, 4) for length in (4, 2, 6, 3)):
        assert_equal(extractor(x), outputs(model, paths, x))


def test_dropped_weight_is_taken_back_or_missed():
    def forward(self, x):
        x = self.extra(x) if self.use_extra else x
        return self.head(self.body(self.head(x) if self.twice else x))

    layers = {name: nn.Linear(4, 4) for name in ("extra", "body", "head")}
    model, x = module(forward, use_extra=False, twice=False, **layers), data()
    twin, extractor = copy.deepcopy(model), create_feature_extractor(model, ["body"])
    del model, layers
    gc.collect()
    extractor.use_extra = twin.use_extra = True
    with pytest.raises(fxhooks.GuardError, match="'extra'.*would never train"):
        extractor(x)
    with torch.no_grad(), pytest.warns(UserWarning, match="'extra'.*optimizer"):
        assert_equal(extractor(x), outputs(twin, ["body"], x))
    assert "extra.weight" in dict(extractor.named_parameters())
    extractor.twice = True
    with pytest.raises(fxhooks.GuardError, match="needs 'head'"):
        extractor(x)


def test_saved_extractor_is_small_whatever_its_head_holds():
    model, file = Net(), io.BytesIO()
    model.head = nn.Linear(4, 100_000)
    model.head.transform = lambda x: x
    torch.save(create_feature_extractor(model, ["stem"]), file)
    assert file.tell() < 50_000


TOTAL = torch.zeros(())


def test_state_changes_as_in_the_model():
    def forward(self, x):
        self.steps += 1
        TOTAL.add_(1)
        return self.fc(x) * self.steps

    model, x = module(forward, steps=0, fc=nn.Linear(4, 4)), data()
    extractor = create_feature_extractor(model, ["mul"])
    TOTAL.zero_()
    for _ in range(2):
        model.steps = 0
        assert_equal((extractor(x), model.steps), ({"mul": model.fc(x)}, 1))
    assert TOTAL == 2


def test_models_own_error_before_a_feature_is_raised():
    def forward(self, x):
        if x.shape[0] > 3:
            raise KeyError("too long")
        return self.fc(x)

    model = module(forward, fc=nn.Linear(4, 4))
    extractor = create_feature_extractor(model, ["fc"], example_args=(data(),))
    with pytest.raises(KeyError, match="too long"):
        extractor(data(5, 4))


def test_feature_that_a_later_graph_keeps_whole():
    def forward(self, x):
        return x + 1 if not self.careful or x.any() else x

    model, x = nn.Sequential(module(forward, careful=False)), data()
    extractor = create_feature_extractor(model, ["0.add"])
    model[0].careful = True
    assert_equal(extractor(x), {"0.add": x + 1})


def guarded_sine(x, careful):
    return x.sin() if not careful or x.any() else x


def test_feature_in_a_function_that_a_later_graph_keeps_whole():
    model = nn.Sequential(module(lambda self, x: guarded_sine(x, self.careful) + 1, careful=False))
    extractor = create_feature_extractor(model, ["0.sin"])
    model[0].careful = True
    x = data()
    assert_equal(extractor(x), {"0.sin": x.sin()})


def test_edit_of_one_modes_graph_is_warned_of():
    extractor = create_feature_extractor(Net(), ["blocks.0.add"])
    node = extractor.graph.find_nodes(op="call_module", target="stem")[0]
    node.replace_all_uses_with(node.args[0])
    with pytest.warns(UserWarning, match="mode"):
        extractor.recompile()


def test_replicas_trace_and_run_on_their_own_weights(monkeypatch):
    def broadcast(tensors, devices, detach=False):
        return [[each * (index + 2) for each in tensors] for index in devices]

    replicate = nn.parallel.replicate
    monkeypatch.setitem(replicate.__globals__, "_broadcast_coalesced_reshape", broadcast)
    model, x = Tower().eval(), data()
    extractor = create_feature_extractor(model, ["blocks.2"], example_args=(x,))
    model.blocks[0].train()
    model.blocks[2] = Noisy()
    for replica, whole in zip(replicate(extractor, [0, 1]), replicate(model, [0, 1]), strict=True):
        assert_equal(seeded(replica, x), seeded(outputs, whole, ["blocks.2"], x))


# Features with no node


def test_modules_inside_a_leaf():
    def forward(self, x):
        return self.act(self.layers[1](self.layers[0](x))) if x.any() else x

    layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
    model, x = nn.Sequential(module(forward, layers=layers, act=nn.ReLU(True)), Block()), data()
    extractor = create_feature_extractor(
        model, ["0.layers.0", "0.layers", "1"], return_inputs={"0.act": "given"}
    )
    features, want = extractor(x), outputs(model, ["0.layers.0", "0.layers.1", "1"], x)
    want["given"] = want["0.layers"] = want.pop("0.layers.1")
    torch.testing.assert_close(features, want)
    assert torch.autograd.grad(features["1"].sum(), features["0.layers.0"])[0].any()
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    with pytest.warns(fxhooks.UnreachableHookWarning, match="left out"):
        assert list(extractor(x * 0)) == ["1"]
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        extractor(data(3, 5))
    assert not layers[0]._forward_hooks


@pytest.mark.parametrize("later", [False, True])
def test_names_inside_a_checkpointed_block(later):
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.saves else block(x)
        return x

    model = module(forward, blocks=nn.ModuleList([Block(), Block()]), saves=not later)
    extractor, x = (
        create_feature_extractor(model, ["blocks.0.fc", "blocks.0", "blocks.1.add"]),
        data(),
    )
    model.saves, runs = True, []
    first, last = model.blocks
    want = {"blocks.0.fc": first.fc(x), "blocks.0": first(x)}
    want["blocks.1.add"] = last.fc(first(x)) * last.gain + first(x)
    first.fc.register_forward_hook(lambda *_: runs.append(None))
    features = extractor(x)
    assert_equal(features, want)
    assert_equal(
        *(torch.autograd.grad(f["blocks.1.add"].sum(), first.gain) for f in (features, want))
    )
    assert len(runs) == 2


def test_globs():
    model, x = Net(), data()
    extractor = create_feature_extractor(model, ["blocks.*", "**.fc", "blocks.1"])
    paths = ["blocks.0.fc", "blocks.0", "blocks.1.fc", "blocks.1"]
    assert_equal(extractor(x), outputs(model, paths, x))
    with pytest.raises(ValueError, match="cannot all have the key"):
        create_feature_extractor(model, {"blocks.*": "block"})


# What the extractor is made from


def test_edited_module():
    traced, x = fxhooks.symbolic_trace(Net()), data()
    node = traced.graph.find_nodes(op="call_module", target="blocks.0.act")[0]
    node.replace_all_uses_with(node.args[0])
    traced.graph.erase_node(node)
    traced.recompile()
    fxhooks.register_node_hook(traced, "blocks.1.add", lambda node, args, out: -out)
    extractor = create_feature_extractor(traced, ["blocks.1"])
    for mode in (True, False):
        assert_equal(extractor.train(mode)(x), outputs(traced, ["blocks.1"], x))


@pytest.mark.parametrize("clone", CLONES)
@pytest.mark.parametrize(
    "rebuild",
    [fuse, lambda gm: fx.GraphModule(gm, copy.deepcopy(gm.graph))],
    ids=["fuse", "GraphModule"],
)
def test_result_of_a_stock_pass(rebuild, clone):
    blocks = [nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Tanh()) for _ in range(3)]
    model, x = nn.Sequential(*blocks).eval(), data(1, 2, 3, 3)
    rebuilt = rebuild(fxhooks.symbolic_trace(model))
    extractor = create_feature_extractor(rebuilt, ["1"])
    assert_equal(clone(extractor)(x), outputs(model, ["1"], x))
    rebuilt.get_submodule("0").register_forward_hook(lambda module, args, output: -output)
    assert_equal(extractor(x), {"1": model[1](-model[0][2](model[0][1](model[0][0](x))))})


@pytest.mark.parametrize("training", [True, False])
def test_extractor_of_one_that_cannot_trace_has_all_its_graphs(training):
    def forward(self, x, mask=None):
        return self.head(self.fc(x if mask is None else x * mask) * (2 if self.training else 3))

    model, x = module(forward, fc=nn.Linear(4, 4), head=nn.Linear(4, 2)), data()
    first = create_feature_extractor(model, ["fc", "head"])
    first.graph_set().recipe = None  # as in a file of format 1
    second = create_feature_extractor(first, ["head"])
    model.train(training)
    second.train(training)
    for args in [(x,), (x, x)]:
        assert_equal(second(*args), {"head": model(*args)})


def test_transformed_module():
    def forward(self, x):
        return self.last(self.norm(self.convolve(self.first(x))))

    first, convolve = (nn.Sequential(nn.Conv2d(2, 2, 1)) for _ in range(2))
    model = module(forward, first=first, convolve=convolve, norm=nn.BatchNorm2d(2), last=nn.Tanh())
    fused, x = fxhooks.transform(fxhooks.symbolic_trace(model.eval()), fuse), data(1, 2, 3, 3)
    extractor = create_feature_extractor(fused, ["first", "last"])
    assert_equal(extractor(x), outputs(model, ["first", "last"], x))
    for use in (create_feature_extractor, fxhooks.split):
        with pytest.raises(fxhooks.HookError, match="fused or replaced"):
            use(fused, ["norm"])


def test_node_hooks_of_a_traced_module_hold_in_later_graphs():
    traced, x = fxhooks.symbolic_trace(nn.Sequential(Noisy(), Noisy())), data()
    fxhooks.register_node_hook(traced, "0.add_1", lambda node, args, out: -out)
    extractor = create_feature_extractor(traced, ["1"])
    traced[0].eval()
    assert_equal(seeded(extractor, x), {"1": seeded(traced, x)})


@pytest.mark.parametrize("clone", CLONES)
def test_extractor_of_an_extractor(clone):
    model, x = Tower(), data()
    first = create_feature_extractor(model, ["blocks.2"], example_args=(x,))
    second = clone(create_feature_extractor(first, ["blocks.0", "blocks.1"]))
    assert not any("blocks.2" in name for name in second.state_dict())
    for step in (lambda net: net.train(), lambda net: net.get_submodule("blocks.0").eval()):
        step(second), step(model)
        assert_equal(seeded(second, x), seeded(outputs, model, ["blocks.0", "blocks.1"], x))


def test_parameters_come_in_torchvisions_order():
    extraction = pytest.importorskip("torchvision.models.feature_extraction")

    def backwards():
        def forward(self, x):
            return self.a(self.b(x) * self.d) + self.c

        weights = {name: nn.Parameter(data(4)) for name in "cd"}
        return module(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), **weights)

    model = module(lambda self, x: self.z(self.y(x)) + 1, z=backwards(), y=backwards())
    ours = create_feature_extractor(model, ["add"])
    theirs = extraction.create_feature_extractor(model, ["add"])
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
    assert list(map(id, ours.parameters())) == list(map(id, theirs.parameters()))
    in_parent = [name for name, _ in nn.Sequential(ours).named_parameters() if "weight" in name]
    assert in_parent == ["0.y.b.weight", "0.y.a.weight", "0.z.b.weight", "0.z.a.weight"]


def first_rows(x):
    return x[:2] + 1 if x.dim() == 2 else x


def test_result_of_a_function_that_was_whole_for_lack_of_examples():
    model, x = nn.Sequential(module(lambda self, x: first_rows(x).sin())), data()
    assert "0.first_rows" in fxhooks.get_graph_node_names(model)[1]
    assert_equal(create_feature_extractor(model, ["0.first_rows"])(x), {"0.first_rows": x[:2] + 1})
