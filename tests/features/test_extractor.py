import collections
import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from support import Block, Net, assert_equal, assert_same, data, module, seeded
from torch import nn
from torch.nn.utils import prune

import fxhooks
from fxhooks import create_feature_extractor, get_graph_node_names

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")


def test_names():
    block = ["fc", "blocks_{}_gain", "mul", "add", "act", "mul_1"]
    inside = [f"blocks.{i}.{name.format(i)}" for i in range(2) for name in block]
    assert get_graph_node_names(Net()) == (["x", "stem", *inside, "head"],) * 2


def test_outputs_inputs_and_the_models_own_output_in_execution_order():
    model, x = Net(), data()
    extractor = create_feature_extractor(
        model,
        {"blocks": "all", "blocks.1": "last", "stem": 0},
        return_inputs={"blocks.1": "given", "head": "features"},
        output_key="logits",
    )
    for each in (model.blocks[1], model.head):
        each.register_forward_pre_hook(lambda _, args: args[0] + 1)
    model.blocks.register_forward_hook(lambda _, args, out: out * 2)
    stem = model.stem(x)
    first, every = model.blocks[0](stem), model.blocks(stem)
    want = {"0": stem, "given": first + 1, "last": every / 2, "all": every, "features": every + 1}
    assert_equal(extractor(x), want | {"logits": model(x)})


def test_stops_early_and_holds_only_what_it_uses():
    model, calls = Net(), []
    extractor = create_feature_extractor(model, ["blocks.1.fc"])
    for path, each in model.named_modules():
        each.register_forward_pre_hook(lambda *_, path=path: calls.append(path))
    extractor(data())
    assert calls == [
        "",
        "stem",
        "blocks",
        "blocks.0",
        "blocks.0.fc",
        "blocks.0.act",
        "blocks.1",
        "blocks.1.fc",
    ]
    unused = {"blocks.1.gain", "head.weight", "head.bias"}
    assert set(extractor.state_dict()) == set(model.state_dict()) - unused
    assert extractor.blocks[0] is model.blocks[0] and isinstance(extractor.blocks[1], Block)
    assert list(create_feature_extractor(model, return_inputs=["stem"]).parameters()) == []


def test_side_branch_is_dropped_with_its_in_place_operations():
    def forward(self, x):
        side = self.side(x).relu_()
        x = x.clone()
        x.view(-1).mul_(2)
        self.act(x)
        return self.main(x), side

    model = module(forward, side=Block(), main=nn.Linear(4, 4), act=nn.ReLU(inplace=True))
    extractor, x = create_feature_extractor(model, ["main"]), data()
    assert set(extractor.state_dict()) == {"main.weight", "main.bias"}
    assert_equal(extractor(x), {"main": model(x)[0]})


def test_hook_that_cannot_fire_is_warned_of():
    model = Net()
    extractor = create_feature_extractor(model, ["blocks.0"])
    unreachable = pytest.warns(fxhooks.UnreachableHookWarning, match="'blocks'")
    with unreachable:
        extractor.blocks.register_forward_hook(print)
    with pytest.warns(fxhooks.UnreachableHookWarning, match="'blocks'"):
        extractor(data())
    with pytest.warns(fxhooks.UnreachableHookWarning, match="'blocks'"):
        create_feature_extractor(model, ["blocks.0"])
    model.register_forward_hook(print)
    with pytest.warns(fxhooks.UnreachableHookWarning, match="root"):
        extractor = create_feature_extractor(model, ["blocks"])
    assert not extractor._forward_hooks


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda self, y: y.flatten().zero_(),
        lambda self, y: self.act(self.drop(y)),
        lambda self, y: torch.add(y, 1, out=y),
        lambda self, y: self.opaque(y),
        lambda self, y: y.__setitem__(0, 1) or y,
    ],
)
def test_feature_is_not_overwritten(overwrite):
    model = module(
        lambda self, x: overwrite(self, self.fc(x)) * 1,
        fc=nn.Linear(4, 4),
        drop=nn.Dropout(0),
        act=nn.ReLU(inplace=True),
        opaque=module(lambda self, y: y.zero_() if y.any() else y),
    )
    extractor, x = create_feature_extractor(model, ["fc"], output_key="out"), data()
    with torch.no_grad():
        assert_equal(extractor(x), {"fc": model.fc(x), "out": model(x)})


def test_protected_feature_is_on_the_gradient_path_and_hooks_keep_their_aliasing():
    model, kept = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 1)), []
    model[0].register_forward_hook(lambda _, args, out: kept.append(out))
    features = create_feature_extractor(model, ["0", "2"])(data())
    (gradient,) = torch.autograd.grad(features["2"].sum(), features["0"])
    assert_equal(gradient, (features["0"] > 0) * model[2].weight)
    assert_equal(kept, [features["0"].relu()])


def test_layer_that_is_made_in_place_later_is_noticed():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), data()
    extractor = create_feature_extractor(model, ["0", "1"])
    model[1].inplace = True
    assert_equal(extractor(x), {"0": model[0](x), "1": model(x)})


def test_copies_follow_their_originals_without_keeping_them_alive():
    def forward(self, x):
        return self.head(self.block(nn.functional.dropout(x, 0.5, self.training)))

    model, x = module(forward, block=Block(), head=nn.Linear(4, 1)), data()
    extractor, block = create_feature_extractor(model, {"block.mul": "out"}), model.block
    model.eval()
    prune.l1_unstructured(block, "gain", 0.5)
    assert_equal(extractor(x), {"out": block.fc(x) * block.gain})
    head = weakref.ref(model.head.weight)
    del model
    gc.collect()
    assert head() is None and extractor(x)


def test_scripting_a_parent_leaves_it_as_it_was():
    model, x = Net(), data()
    parent = nn.Sequential(create_feature_extractor(model, ["blocks"]))
    assert_same(fxhooks.symbolic_trace(parent, example_args=x), parent, x)
    want = parent(x)
    for use in (lambda: parent(x), parent.eval, parent.state_dict, lambda: copy.deepcopy(parent)):
        scripted = torch.jit.script(parent)
        use()
        with parent[0].blocks.register_forward_hook(lambda module, args, out: -out):
            assert_equal(parent(x), {"blocks": -want["blocks"]})
        assert_equal(scripted(x), want)


def test_name_with_two_readings_is_refused_and_brackets_tell_them_apart():
    layers = collections.OrderedDict(ln_1=nn.Tanh(), ln_2=nn.Sigmoid(), ln_3=nn.Softplus())
    model, x = nn.Sequential(layers), data()
    assert get_graph_node_names(model)[1] == ["input", "ln", "ln_2()", "ln_3()"]
    for name, other in (("ln_1", "ln_2"), ("ln_2", "ln_3")):
        with pytest.raises(ValueError, match=rf"'{name}\(\)' for the first, or '{other}\(\)'"):
            create_feature_extractor(model, [name])
    want = {"ln": x.tanh(), "ln_1()": x.tanh(), "ln_2()": x.tanh().sigmoid(), "ln_3": model(x)}
    assert_equal(create_feature_extractor(model, list(want))(x), want)


def test_module_tuple_is_whole_and_modes_are_closed():
    def forward(self, x):
        with torch.no_grad():
            return self.pair(x)[0].sin()

    model, x = module(forward, pair=module(lambda self, x: (x + 1, x + 2))), data()
    assert_equal(create_feature_extractor(model, ["pair"])(x), {"pair": (x + 1, x + 2)})
    assert torch.is_grad_enabled()


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.block = Block()
        self.head = nn.Dropout()

    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        self.head.eval()
        return self

    def forward(self, x):
        x = self.norm(x)
        return self.head(self.block(x.sin() if self.training else x))


@pytest.mark.parametrize(
    "clone", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_modes_follow_the_models_own_train(clone):
    model, x = Frozen().eval(), data()
    model.block.train()
    with pytest.warns(UserWarning, match="different"):
        extractor = clone(
            create_feature_extractor(
                model,
                train_return_nodes={"sin": "in", "block": "out"},
                eval_return_nodes={"block": "out"},
            )
        )
    assert model.block.training and not model.training and not extractor.training
    for mode in (True, False, True):
        features = extractor.train(mode)(x)
        assert not extractor.norm.training and list(features) == ["in", "out"][not mode :]
        assert_equal(features["out"], model.train(mode)(x))
        assert_equal(torch.jit.script(extractor)(x), features)
        assert extractor.graph is (extractor.train_graph if mode else extractor.eval_graph)


def test_mixed_modes_at_creation():
    def branch(self, x):
        return x * 2 if self.training else x + 1

    model, x = nn.Sequential(module(branch), module(branch)), data()
    model[0].eval()
    extractor = create_feature_extractor(model, ["1"], suppress_diff_warning=True)
    assert_equal(extractor(x), {"1": (x + 1) * 2})
    assert_equal(extractor.train()(x), {"1": x * 4})
    model[1].eval()
    assert_equal(extractor(x), {"1": x * 2 + 1})


def test_optional_input_may_be_given_or_not():
    model = module(
        lambda self, x, mask=None: self.block(x if mask is None else x * mask), block=Block()
    )
    extractor, x = create_feature_extractor(model, ["block"]), data()
    assert_equal(extractor(x), {"block": model(x)})
    assert_equal(extractor(x, mask=x), {"block": model(x, x)})
    for args in [(x,), (x, x + 1)]:
        exported = torch.export.export(extractor, args, strict=False).module()
        assert_equal(exported(*args), {"block": model(*args)})


def test_examples_and_a_model_that_only_traces_in_one_mode():
    def forward(self, x, *, targets=None):
        if targets is None and self.training:
            raise AssertionError("Training needs targets.")
        return self.block(x) if x.dim() == 2 else x

    model, x = module(forward, block=Block()).eval(), data()
    with pytest.warns(UserWarning, match="no nodes in train mode"):
        extractor = create_feature_extractor(model, ["block"], example_args=x)
    assert_equal(extractor(x), {"block": model(x)})
    with pytest.raises(AssertionError, match="needs targets"):
        extractor.train()(x)
    assert_equal(extractor(x, targets=x), {"block": model(x, targets=x)})


class Cached(Block):
    def __init__(self):
        super().__init__()
        self.forward = self.compute

    def bias(self):
        return self.gain if torch.is_grad_enabled() else self.gain.detach()

    def compute(self, x):
        return self.fc(x) + self.bias()


def test_nodes_that_torchvision_names_are_kept_round_a_method_that_cannot_be_traced():
    model, x = nn.Sequential(Cached()), data()
    extractor = create_feature_extractor(model, ["0.fc", "0.add"])
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            assert_equal(extractor(x), {"0.fc": model[0].fc(x), "0.add": model(x)})


@pytest.mark.parametrize("clone", [lambda m: m, copy.deepcopy])
def test_values_inside_a_leaf(clone):
    def forward(self, x):
        return self.act(self.act(self.block(x)) + 1) if x.any() else x

    leaf, x = module(forward, block=Block(), act=nn.Sigmoid()), data()
    model, first = nn.Sequential(leaf, nn.Linear(4, 1)), leaf.block(x).sigmoid()
    want = {"0.block.add": leaf.block.fc(x) * leaf.block.gain + x, "0.act": first}
    want |= {"0.add": first + 1, "0.act_1": leaf(x), "1": model(x)}
    features = clone(create_feature_extractor(model, list(want)))(x)
    torch.testing.assert_close(features, want)
    assert torch.autograd.grad(features["1"].sum(), features["0.block.add"])[0].any()
    sums = create_feature_extractor(model, ["**.add"])(x)
    torch.testing.assert_close(sums, {name: want[name] for name in ("0.block.add", "0.add")})


def test_negative_index_and_second_path_of_a_shared_layer():
    act = nn.Tanh()
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), act) for _ in range(3)))
    x = data()
    want = {"0.1": model[0](x), "1.1": model[:2](x), "-1.0": model[2][0](model[:2](x))}
    assert_equal(create_feature_extractor(model, list(want))(x), want)


def test_tracer_kwargs_are_used_and_left_alone():
    options = {"leaf_modules": [Block], "autowrap_functions": ()}
    assert get_graph_node_names(Net(), options)[0] == ["x", "stem", "blocks.0", "blocks.1", "head"]
    assert options == {"leaf_modules": [Block], "autowrap_functions": ()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give return_nodes"),
        ({"train_return_nodes": ["stem"]}, "both of"),
        (
            {"return_nodes": ["x"], "train_return_nodes": ["x"], "eval_return_nodes": ["x"]},
            "not both",
        ),
        ({"return_nodes": ["block.1"]}, "nearest are 'blocks.1'"),
        ({"return_nodes": ["blocks.."]}, "not present"),
        ({"return_nodes": {"stem": "a", "head": "a"}}, "one would be lost"),
        ({"return_inputs": ["blocks.0.add"]}, "takes modules"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(ValueError, match=message):
        create_feature_extractor(Net(), **options)


ARCHITECTURES = """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet
inception_v3 maxvit_t mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf
resnet18 resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11 vit_b_32
wide_resnet50_2"""


@pytest.mark.parametrize("name", ARCHITECTURES.split())
def test_against_torchvision(name):
    models = pytest.importorskip("torchvision.models")
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    model = models.get_model(name, **({"init_weights": False} if name[:3] in "goo inc vgg" else {}))
    size = {"inception_v3": 299, "maxvit_t": 224, "vit_b_32": 224}.get(name, 64)
    x = torch.randn(1 if size == 224 else 2, 3, size, size)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", ".*(mode|torchvision's name).*")
        names, listed = extraction.get_graph_node_names(model), get_graph_node_names(model)
        for our, their in zip(listed[0] + listed[1], names[0] + names[1], strict=True):
            assert our == their or (our.endswith("()") and model.get_submodule(their))
        wanted = [each for each in names[1] if each in names[0] and each in listed[1]]
        wanted = wanted[1 :: len(wanted) // 8]
        ours = create_feature_extractor(copy.deepcopy(model), wanted)
        theirs = extraction.create_feature_extractor(model, wanted)
        for mode in (False, True):
            got = seeded(ours.train(mode), x)
            assert_equal(got, seeded(_Copying(theirs.train(mode)).run, x))


class _Copying(torch.fx.Interpreter):
    """Runs torchvision's extractor, with each feature as a hook would see it: not overwritten."""

    def run_node(self, node):
        if node.op == "output":
            return {key: self.copies[each] for key, each in node.args[0].items()}
        value = super().run_node(node)
        if any(user.op == "output" for user in node.users):
            vars(self).setdefault("copies", {})[node] = copy.deepcopy(value)
        return value


def test_a_feature_survives_an_activation_that_is_swapped_for_one_in_place():
    model, x = nn.Sequential(nn.Softsign(), nn.Tanh(), nn.Tanh()), torch.tensor([-1.0, 1.0])
    extractor = fxhooks.create_feature_extractor(model, ["0", "2"])
    extractor(x)
    model[1] = nn.ReLU(inplace=True)
    assert torch.equal(extractor(x)["0"], torch.tensor([-0.5, 0.5]))
