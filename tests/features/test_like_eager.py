"""What an extractor leaves out, or what a hook does later, must not change a feature."""

import copy
import itertools

import pytest
import torch
from support import Block, assert_equal, data, module, seeded
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fxhooks
from fxhooks import create_feature_extractor

pytestmark = pytest.mark.filterwarnings("ignore:The nodes of .* in train mode")


def noisy_leaf():
    return module(lambda self, x: x + torch.randn_like(x) if x.any() else x)


DRAWS = {
    "function": lambda self, x: torch.rand_like(x),
    "no input": lambda self, x: torch.rand(()),
    "in place": lambda self, x: x.clone().uniform_(),
    "dropout": lambda self, x: functional.dropout(x, 0.5, self.training),
    "attention": lambda self, x: functional.scaled_dot_product_attention(x, x, x, None, 0.5),
    "tagged operator": lambda self, x: torch.binomial(x.abs().ceil() * 5, x.sigmoid()),
    "overload": lambda self, x: torch.ops.aten.bernoulli.default(x.sigmoid()),
    "method": lambda self, x: x.sigmoid().multinomial(1),
    "low rank": lambda self, x: torch.svd_lowrank(x, 2),
    "pooling": lambda self, x: self.pool(x[None]),
    "layers": lambda self, x: self.layers(x),
    "inside a layer": lambda self, x: self.encoder(x),
    "leaf": lambda self, x: self.leaf(x),
    "checkpoint": lambda self, x: checkpoint(self.leaf, x, use_reentrant=False),
}


def with_side_branch(side):
    def forward(self, x):
        side(self, x)
        return self.drop(self.fc(x))

    return module(
        forward,
        layers=nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4)),
        encoder=nn.TransformerEncoderLayer(4, 1, 4),
        leaf=noisy_leaf(),
        pool=nn.FractionalMaxPool2d(1, output_size=2),
        fc=nn.Linear(4, 4),
        drop=nn.Dropout(),
    )


@pytest.mark.parametrize("examples", [None, (data(),)], ids=["no examples", "examples"])
@pytest.mark.parametrize("side", DRAWS.values(), ids=DRAWS)
def test_unused_draw_before_a_feature_stays(side, examples):
    model, x = with_side_branch(side), data()
    extractor = create_feature_extractor(model, ["drop"], example_args=examples)
    for mode in (True, False, True):
        model.train(mode).drop.train()
        assert_equal(seeded(extractor, x), {"drop": seeded(model, x)})


def test_side_branch_only_runs_as_far_as_it_must():
    model, x, calls = with_side_branch(DRAWS["layers"]), data(), []
    for index, layer in enumerate(model.layers):
        layer.register_forward_pre_hook(lambda module, args, index=index: calls.append(index))
    assert list(create_feature_extractor(model, ["fc"]).state_dict()) == ["fc.weight", "fc.bias"]
    extractor = create_feature_extractor(model, ["drop"])
    extractor.eval()(x)
    assert not calls
    model.layers[1].train(), model.drop.train()  # as for Monte Carlo dropout
    got = seeded(extractor, x)
    assert calls == [0, 1]
    assert_equal(got, {"drop": seeded(model, x)})


@pytest.mark.parametrize("examples", [None, (data(),)], ids=["no examples", "examples"])
def test_side_branch_that_draws_nothing_is_dropped(examples):
    def side(self, x):
        x = functional.dropout(functional.normalize(self.layers[0](x)), 0.0)
        self.quiet(functional.scaled_dot_product_attention(x, x, x))

    model, x = with_side_branch(side), data()
    model.quiet = module(lambda self, x: x * 2 if x.any() else x)
    extractor = create_feature_extractor(model, ["drop"], example_args=examples)
    assert_equal(seeded(extractor, x), {"drop": seeded(model, x)})
    assert list(extractor.state_dict()) == ["fc.weight", "fc.bias"]


@pytest.mark.parametrize(
    "name, examples",
    [*itertools.product(["layers", "encoder"], [None, (data(),)]), ("leaf", None)],
)
def test_side_branch_that_draws_adds_no_weights(name, examples):
    model, x = with_side_branch(lambda self, x: getattr(self, name)(x.sin())), data()
    model.layers[0] = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model.leaf = module(lambda self, x: torch.rand_like(self.fc(x)), fc=nn.Linear(4, 4))
    before, leaves = list(model.state_dict()), {"leaf_modules": [type(model.leaf)]}
    extractor = create_feature_extractor(
        model, ["drop"], tracer_kwargs=leaves, example_args=examples
    )
    for each in (extractor, copy.deepcopy(extractor)):
        assert_equal(seeded(each, x), {"drop": seeded(model, x)})
        assert list(each.state_dict()) == ["fc.weight", "fc.bias"]
        each(x)["drop"].sum().backward()
        assert [weight.grad is not None for weight in each.parameters()] == [True, True]
    assert list(model.state_dict()) == before
    model.double()
    assert_equal(seeded(extractor, x.double()), {"drop": seeded(model, x.double())})
    assert_equal(seeded(each.double(), x.double()), {"drop": seeded(model, x.double())})


def test_weight_of_a_side_branch_that_a_later_call_needs_for_its_feature():
    def forward(self, x):
        side = self.side(x)
        return self.drop(side if self.uses_side else x)

    side = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    model, x = module(forward, side=side, drop=nn.Dropout(), uses_side=False), data()
    extractor = create_feature_extractor(model, ["drop"])
    model.uses_side = True
    with pytest.raises(fxhooks.GuardError, match="would never train"):
        extractor(x)
    with torch.no_grad(), pytest.warns(UserWarning, match="had dropped"):
        assert_equal(seeded(extractor, x), {"drop": seeded(model, x)})
    assert list(extractor.state_dict()) == ["side.0.weight", "side.0.bias"]


@pytest.mark.parametrize("examples", [None, (data(),)], ids=["no examples", "examples"])
@pytest.mark.parametrize("raised", ["layer", "function", "drop"])
def test_rate_that_is_raised_later(raised, examples):
    def forward(self, x):
        self.layer(x), self.function(x)
        return self.drop(x)

    function = module(lambda self, x: functional.dropout(x, self.p), p=0.0)
    model, x = module(forward, layer=nn.Dropout(0.0), function=function, drop=nn.Dropout()), data()
    if raised == "drop":
        model.layer.p, model.drop.p = 0.5, 0.0
    extractor = create_feature_extractor(model, ["drop"], example_args=examples)
    model.get_submodule(raised).p = 0.5
    assert_equal(seeded(extractor, x), {"drop": seeded(model, x)})


@pytest.mark.parametrize("side", [Block, lambda: nn.Linear(4, 4)], ids=["block", "layer"])
def test_setting_of_a_side_branch_that_later_code_reads(side):
    def forward(self, x):
        y = self.fc(x)
        self.side(x)
        return y * self.side.scale

    model, x = module(forward, fc=nn.Linear(4, 4), side=side()), data()
    model.side.scale = 2
    extractor = create_feature_extractor(model, ["mul"])
    model.side.scale = 5
    assert_equal(extractor(x), {"mul": model(x)})
    assert list(extractor.state_dict()) == ["fc.weight", "fc.bias"]


def test_with_the_output_the_generator_ends_as_the_models():
    model, x = module(lambda self, x: (x + 1, torch.rand_like(x))[0]), data()
    extractor = create_feature_extractor(model, output_key="out")
    assert_equal(*(seeded(lambda f=f: (f(x), torch.rand(3))[1]) for f in (extractor, model)))


def double_in_place(node, args):
    args[0].mul_(2)


DERIVED = {
    "itself": lambda each: each,
    "stripped": fxhooks.strip,
    "stock trace": torch.fx.symbolic_trace,
    "stages": lambda each: lambda x: (stages := fxhooks.split(each, "x"))[1](*stages[0](x)),
}


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
@pytest.mark.parametrize("is_earlier", [False, True])
def test_feature_is_kept_from_a_node_hook_that_writes_to_a_view(is_earlier, derive):
    model, x = module(lambda self, x: self.fc(x).view(-1).sin(), fc=nn.Linear(4, 4)), data()
    traced = fxhooks.symbolic_trace(model)
    if is_earlier:
        fxhooks.register_node_pre_hook(traced, "sin", double_in_place)
    extractor = create_feature_extractor(traced, ["fc", "sin"])
    if not is_earlier:
        fxhooks.register_node_pre_hook(extractor, "sin", double_in_place)
    with torch.no_grad():
        want = {"fc": model.fc(x), "sin": (model.fc(x) * 2).view(-1).sin()}
        assert_equal(derive(extractor)(x), want)


def test_copy_that_a_continuation_has_made_reaches_the_next():
    def forward(self, x):
        y = self.fc(x)
        if len(x) > 3:
            y.mul_(2)
        return y.sin() if len(x) > 4 else y.cos()

    model = module(forward, fc=nn.Linear(4, 4))
    extractor = create_feature_extractor(model, ["fc"], output_key="out", example_args=data())
    for x in (data(length, 4) for length in (3, 4, 5, 4)):
        assert_equal(extractor(x), {"fc": model.fc(x), "out": model(x)})


@pytest.mark.parametrize("later", [False, True])
def test_weight_inside_a_checkpoint(later):
    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False) if self.saves else self.block(x)

    model, x = module(forward, block=Block(), saves=not later), data()
    extractor = create_feature_extractor(model, {"block.block_gain": "gain", "block": "out"})
    model.saves = True
    features = extractor(x)
    assert features["gain"] is model.block.gain
    assert_equal(features["out"], model(x))


def test_inputs_and_weights_of_one_multi_head_layer():
    layer, x = nn.MultiheadAttention(4, 2), data(3, 1, 4)
    model = module(lambda self, x: self.layer(x, x * 2, x)[0], layer=layer)
    extractor = create_feature_extractor(
        model, ["layer.attention_weights"], return_inputs=["layer"]
    )
    weights = layer(x, x * 2, x, average_attn_weights=False)[1]
    assert_equal(extractor(x), {"layer": (x, x * 2, x), "layer.attention_weights": weights})


def test_feature_is_kept_from_a_hook_inside_a_leaf():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 1, 4, 0.0)), data()
    extractor = create_feature_extractor(model, ["0", "1"])
    model[1].self_attn.register_forward_pre_hook(double_in_place)
    with torch.no_grad():
        assert_equal(extractor(x), {"0": model[0](x), "1": model(x)})


@pytest.mark.filterwarnings("ignore::fxhooks.EagerFallbackWarning")
@pytest.mark.parametrize("path", ["", "1"])
def test_feature_is_kept_from_a_node_hook_of_the_eager_model(path):
    model, x = nn.Sequential(nn.Linear(4, 4), module(lambda self, x: x.view(-1).sin())), data()
    extractor = create_feature_extractor(model, ["0", "1"])
    name = "sin" if path else "1.sin"
    fxhooks.register_node_pre_hook(model.get_submodule(path), name, double_in_place)
    with torch.no_grad():
        assert_equal(extractor(x), {"0": model[0](x), "1": model(x)})


@pytest.mark.parametrize("head", [Block, lambda: nn.Linear(4, 4)], ids=["block", "layer"])
def test_setting_of_a_dropped_module_that_earlier_code_reads(head):
    def forward(self, x):
        return self.head(self.fc(x * self.head.scale))

    model, x = module(forward, fc=nn.Linear(4, 4), head=head()), data()
    model.head.scale = 2
    extractor = create_feature_extractor(model, ["fc"])
    model.head.scale = 5
    assert_equal(extractor(x), {"fc": model.fc(x * 5)})
    assert list(extractor.state_dict()) == ["fc.weight", "fc.bias"]
    assert "(fc): Linear" in repr(extractor)


@pytest.mark.filterwarnings("ignore::fxhooks.EagerFallbackWarning")
@pytest.mark.parametrize("derive", [lambda each: each, fxhooks.symbolic_trace], ids=["", "traced"])
@pytest.mark.parametrize("is_earlier", [True, False])
@pytest.mark.parametrize("feature", ["0.act", "0"])
@pytest.mark.parametrize("path, name", [("", "0.add"), ("0", "add")])
def test_node_hook_of_the_eager_model_fires_until_removed(path, name, feature, is_earlier, derive):
    model, x, fired = nn.Sequential(Block(), nn.Linear(4, 4)), data(), []
    source, scale = derive(model), 1 if feature == "0" else 2

    def hook(node, args, output):
        fired.append(node)
        return -output

    extractor = None if is_earlier else create_feature_extractor(source, [feature])
    with fxhooks.register_node_hook(model.get_submodule(path), name, hook):
        extractor = create_feature_extractor(source, [feature]) if is_earlier else extractor
        got = extractor(x)
        assert len(fired) == 1
        assert_equal(got, {feature: model[0](x) / scale})
    assert_equal(extractor(x), {feature: model[0](x) / scale})
    assert len(fired) == 2


@pytest.mark.filterwarnings("ignore::fxhooks.EagerFallbackWarning")
@pytest.mark.parametrize("output_key", [None, "out"])
def test_earlier_node_hook_in_the_code_of_the_root(output_key):
    model, x = Block(), data()
    with fxhooks.register_node_hook(model, "add", lambda node, args, output: -output):
        extractor = create_feature_extractor(model, ["act"], output_key=output_key)
        assert_equal(extractor(x)["act"], model(x) / 2)
    assert_equal(extractor(x)["act"], model(x) / 2)
