import collections

import pytest
import torch
from support import Block, Net, module
from torch import fx, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fxhooks
from fxhooks.ir import names


def resolved(gm, query):
    return [site.name for site in names.resolve([gm.graph], query, gm)]


def node_of(gm, query):
    (site,) = names.resolve([gm.graph], query, gm)
    return site.locate(gm.graph)


@pytest.mark.parametrize("trace", [fxhooks.symbolic_trace, fx.symbolic_trace])
@pytest.mark.parametrize(
    ("query", "want"),
    [
        ("blocks.*", ["blocks.0", "blocks.1"]),
        ("blocks.0.*", ["blocks.0.fc", "blocks.0.act"]),
        ("blocks.*.add", ["blocks.0.add", "blocks.1.add"]),
        ("**.1.mul*", ["blocks.1.mul", "blocks.1.mul_1"]),
        ("*", ["stem", "blocks", "head"]),
    ],
)
def test_glob_matches_modules_or_else_nodes(trace, query, want):
    assert resolved(trace(Net()), query) == want


def test_path_wins_over_torchvisions_name_and_warns():
    model = nn.Sequential(collections.OrderedDict(ln_1=nn.Tanh(), ln_2=nn.Sigmoid()))
    traced = fxhooks.symbolic_trace(model)
    with pytest.warns(UserWarning, match="name of the layer 'ln_2'"):
        assert node_of(traced, "ln_1").target == "ln_1"
    assert node_of(traced, "ln").target == "ln_1"
    assert [site.name for site in names.sites(traced.graph, traced)] == ["input", "ln_1", "ln_2"]


@pytest.mark.filterwarnings("ignore:.*path of a module")
def test_every_listed_name_resolves_to_its_own_value():
    def forward(self, x):
        x = self.relu(self.act_1(self.act_1(self.act_2(x))).relu())
        return self.act_2(functional.scaled_dot_product_attention(x, x, x))

    relu = module(lambda self, x: x + 1)
    model = module(forward, act_1=nn.Tanh(), act_2=nn.Tanh(), relu=relu)
    traced = fxhooks.symbolic_trace(model)
    sites = names.sites(traced.graph, traced)
    assert len({(site.locate(traced.graph), site.inner) for site in sites}) == len(sites) == 15
    for site in sites:
        assert names.resolve([traced.graph], site.name, traced) == [site]


def test_name_in_a_later_graph_wins_over_an_fx_name_in_the_first():
    def forward(self, x):
        return self.net(x) + 1 if self.training else self.net(x)

    model = module(forward, net=Net())
    first, later = (fxhooks.symbolic_trace(model.train(mode)).graph for mode in (False, True))
    (site,) = names.resolve([first, later], "add", model)
    assert site.locate(first) is None and site.locate(later).args[1] == 1


@pytest.mark.filterwarnings("ignore:.*(path of a module|torchvision's name)")
def test_names_mean_the_same_inside_a_checkpointed_block():
    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False) if self.saves else self.block(x)

    def inner(self, x):
        return self.ln_2(self.net(self.ln_1(x)) + 1)

    block, x = module(inner, ln_1=nn.Tanh(), ln_2=nn.Sigmoid(), net=Block()), torch.randn(3, 4)
    queries = ["block.ln_2", "block.ln", "block.net", "block.add", "block"]

    def values(saves):
        model, seen = module(forward, block=block, saves=saves), []
        traced = fxhooks.symbolic_trace(model)
        for query in (*queries, "block.*"):
            with fxhooks.register_node_hook(traced, query, lambda n, a, out: seen.append(out)):
                traced(x)
        return seen, fxhooks.create_feature_extractor(model, queries)(x)

    torch.testing.assert_close(values(True), values(False))


def test_unknown_names():
    leaf = module(lambda self, x: x + 1 if x.any() else x)
    traced = fxhooks.symbolic_trace(module(lambda s, x: s.net(s.leaf(x)), leaf=leaf, net=Net()))
    with pytest.raises(ValueError, match="'leaf' is a leaf, because .*contents of a tensor"):
        resolved(traced, "leaf.add")
    with pytest.raises(ValueError, match="nearest are 'net.stem'"):
        resolved(traced, "net.stm")
    with pytest.raises(ValueError, match="no node 'net.*.sub'"):
        resolved(traced, "net.*.sub")
    with pytest.raises(TypeError, match="string"):
        resolved(traced, 3)


def test_names_follow_an_edit():
    traced = fxhooks.symbolic_trace(Net())
    old = node_of(traced, "head")
    with traced.graph.inserting_before(old):
        new = traced.graph.call_module("head", old.args)
    old.replace_all_uses_with(new)
    traced.graph.erase_node(old)
    assert node_of(traced, "head") is new


def test_path_on_a_stock_graph_is_the_output_or_an_error():
    def forward(self, x):
        left, right = self.pair(x)
        return self.net(left * right).sum()

    model = module(forward, pair=module(lambda self, x: (x.sin(), x.cos())), net=Net())
    stock = fx.symbolic_trace(model)
    assert node_of(stock, "net.blocks").name == "mul_4"
    with pytest.raises(fxhooks.HookError, match="attach"):
        resolved(stock, "pair")


@pytest.mark.filterwarnings("ignore")
def test_path_on_a_quantized_graph_is_not_the_last_convolution():
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    block = module(lambda self, x: (self.conv(x) + x).relu(), conv=nn.Conv2d(2, 2, 1))
    model, x = nn.Sequential(block, nn.Conv2d(2, 2, 1)).eval(), torch.randn(1, 2, 4, 4)
    prepared = quantize_fx.prepare_fx(model, get_default_qconfig_mapping(), (x,))
    prepared(x)
    with pytest.raises(fxhooks.HookError, match="does not show what it returns"):
        resolved(quantize_fx.convert_fx(prepared), "0")


def two_additions():
    def forward(self, x):
        if self.training:
            x = x + 1
        return self.fc(x) + 100

    model = module(forward, fc=nn.Linear(4, 4)).eval()
    return model, fxhooks.symbolic_trace(model)


def test_value_of_a_later_graph_gets_a_name_that_is_free():
    (model, traced), x = two_additions(), torch.randn(2, 4)
    rows = fxhooks.summary(traced.train(), x, where="add*").rows
    assert [row.name for row in rows] == ["add_2", "add"]
    for where in (["add", "add_2"], "add*"):
        values = {name: io["output"] for name, io in fxhooks.capture(traced, where)(x)[1].items()}
        torch.testing.assert_close(values, {"add": model(x), "add_2": x + 1})


def test_node_that_is_named_like_a_module_that_never_runs():
    def forward(self, x):
        return functional.linear(x, self.linear.weight)

    model, x = module(forward, linear=nn.Linear(4, 4)), torch.randn(2, 4)
    traced = fxhooks.symbolic_trace(model)
    name = fxhooks.summary(traced, x).rows[-1].name
    torch.testing.assert_close(fxhooks.capture(traced, name)(x)[1][name]["output"], model(x))
    with pytest.warns(fxhooks.UnreachableHookWarning, match="'linear'"):
        fxhooks.capture(traced, "linear")(x)


@pytest.mark.filterwarnings("error")
def test_glob_of_an_extractor_takes_modules_inside_leaves():
    model, x = Net(), torch.randn(2, 4)
    options = {"tracer_kwargs": {"leaf_modules": "blocks.0"}}
    features = fxhooks.create_feature_extractor(model, ["blocks.*.fc"], **options)(x)
    want = {name: io["output"] for name, io in fxhooks.capture(model, "blocks.*.fc")(x)[1].items()}
    torch.testing.assert_close(dict(features), want)
