"""A name means the same value on an eager model as on its trace."""

import copy
import logging
import math

import einops
import pytest
import torch
from support import Block, Net, data, module
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fxhooks
from fxhooks.eager import naming


def values_of(net, name, *args):
    seen = []
    with fxhooks.register_node_hook(net, name, lambda n, a, out: seen.append(out.clone())):
        net(*args)
    return seen


def halve_positives(x):
    return x / 2 + 1 if x.sum() > -1e9 else x  # the branch on data keeps this whole


def sizes_first(self, x):
    rows, columns = x.shape
    return (x.reshape(rows * columns) * 2 + math.sqrt(rows + 1)).abs().sqrt()[: rows * 2] * 3


def buffers_first(self, x):
    table = self.table.float().exp() / 2
    return self.table / x.float().exp() + table / x


def spellings(self, x):
    y = x.clone()
    y += 1
    y.add_(2)
    y /= 3
    return (1 - y) / 2 + y.div(4) - 2 / y + y % 2 + y // 1 + (-y) ** 2 + y.T.T * (y > 0)


def layers_twice(self, x):
    return self.relu(functional.relu(self.relu(x) - 0.1) - 0.1)


def whole_helper(self, x):
    return (halve_positives(x) + 5) / 3


def checkpointed_helper(self, x):
    return checkpoint(lambda y: y.sin() + 1, x, use_reentrant=False).sin() + 2


def with_einops(self, x):
    y = einops.rearrange(x, "b (h d) -> h b d", h=2).reshape(2, -1)
    return einops.reduce(einops.repeat(y, "h n -> h n r", r=2), "h n r -> h", "sum").sum()


def pair_first(self, x):
    left, right = x.chunk(2, 1)
    return left[0] + right[:, 1:][0]


CASES = {
    sizes_first: "reshape mul_1 add_1 sqrt_1 getitem_2 mul_3",
    buffers_first: "float exp div div_1 add",
    spellings: "add add_ truediv sub truediv_1 div truediv_2 mod floordiv neg pow getattr_1 gt mul",
    layers_twice: "relu relu_1 relu_2 sub_1",
    whole_helper: "add truediv",
    checkpointed_helper: "sin add",
    with_einops: "rearrange reshape repeat reduce sum",
    pair_first: "getitem_2 getitem_3 getitem_4 add",
}


@pytest.mark.parametrize(
    ("forward", "name"), [(each, name) for each, names in CASES.items() for name in names.split()]
)
def test_a_name_is_the_same_value_with_and_without_a_graph(forward, name):
    block = module(forward, relu=nn.ReLU())
    block.register_buffer("table", torch.rand(4))
    model, x = nn.Sequential(block), data()
    traced = fxhooks.symbolic_trace(model, example_args=(x,))
    want = values_of(traced, f"0.{name}", x)
    assert len(want) == 1
    torch.testing.assert_close(values_of(model, f"0.{name}", x), want)
    in_a_leaf = fxhooks.symbolic_trace(model, example_args=(x,), leaf_modules="0")
    torch.testing.assert_close(values_of(in_a_leaf, f"0.{name}", x), want)


@pytest.mark.parametrize("trace", [False, True])
def test_an_operation_in_a_whole_function_is_numbered_after_the_others(trace):
    model, x = nn.Sequential(module(whole_helper)), data()
    net = fxhooks.symbolic_trace(model, example_args=(x,)) if trace else model
    torch.testing.assert_close(values_of(net, "0.add_1", x), [x / 2 + 1])


def test_a_residual_sum_needs_no_trace_and_a_sweep_needs_one(monkeypatch):
    traces, real = [], naming.Naming._trace
    monkeypatch.setattr(naming.Naming, "_trace", lambda self: traces.append(1) or real(self))
    residual = module(lambda self, x: x + self.fc(x), fc=nn.Linear(4, 4))
    assert values_of(nn.Sequential(residual), "0.add", data())
    assert not traces
    model = nn.Sequential(*(module(sizes_first) for _ in range(2)))
    model[0].register_forward_hook(lambda m, a, out: out.view(2, 3))
    model = nn.Sequential(
        module(lambda self, x: [f(x) for f in self.all], all=nn.ModuleList(model))
    )
    for index in range(2):
        assert values_of(model, f"0.all.{index}.mul_1", data())
    assert len(traces) == 1


def branches(self, x, first):
    if first:
        x = x + 1
    return x + 10


@pytest.mark.parametrize("trace", [False, True])
def test_a_name_keeps_its_value_on_another_path(trace):
    model, x, seen = module(branches), data(), []
    net = fxhooks.symbolic_trace(model, example_args=(x, True)) if trace else model
    with fxhooks.register_node_hook(net, "add_1", lambda n, a, out: seen.append(out)):
        net(x, True), net(x, False)
    torch.testing.assert_close(seen, [x + 11, x + 10])


@pytest.mark.parametrize("trace", [False, True])
def test_in_a_leaf_the_count_decides_in_each_call(trace):
    def forward(self, x):
        if x.sum() > 0:
            return x * 2
        return x * 3

    model, x, seen = nn.Sequential(module(forward)), torch.ones(2), []
    net = fxhooks.symbolic_trace(model, example_args=(x,)) if trace else model
    with fxhooks.register_node_hook(net, "0.mul", lambda n, a, out: seen.append(out)):
        net(x), net(-x), net(x)
    torch.testing.assert_close(seen, [x * 2, x * -3, x * 2])


@pytest.mark.parametrize("trace", [False, True])
def test_a_block_that_runs_twice_numbers_on(trace):
    model, x = module(lambda self, x: self.block(self.block(x)), block=Block()), data()
    between = model.block(x)
    net = fxhooks.symbolic_trace(model) if trace else model
    want = model.block.fc(between) * model.block.gain + between
    torch.testing.assert_close(values_of(net, "block.add_1", x), [want])


def test_the_path_of_a_block_that_runs_twice_is_refused_without_a_graph():
    model = module(lambda self, x: self.block(self.block(x)), block=Block())
    with pytest.raises(fxhooks.HookError, match="called several times in one pass"):
        values_of(model, "block", data())


@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.parametrize("shared", [nn.Tanh(), module(lambda self, x: x.tanh())])
def test_a_shared_module_means_the_call_under_the_named_parent(shared, trace):
    units = [module(lambda self, x: self.act(x * 2), act=shared) for _ in range(3)]
    model, x = nn.Sequential(*units), data()
    net = fxhooks.symbolic_trace(model) if trace else model
    for index in range(3):
        torch.testing.assert_close(values_of(net, f"{index}.act", x), [model[: index + 1](x)])


@pytest.mark.parametrize("trace", [False, True])
def test_a_negative_index_counts_from_the_end(trace):
    model, x = Net(), data()
    net = fxhooks.symbolic_trace(model) if trace else model
    want = values_of(copy.deepcopy(model), "blocks.1.add", x)
    torch.testing.assert_close(values_of(net, "blocks.-1.add", x), want)


@pytest.mark.parametrize(
    ("name", "message"),
    [("blocks.1.ad", "'blocks.1.add'"), ("blcks.1.add", "'blocks.1"), ("**.sofmax", "softmax")],
)
def test_a_misspelt_name_is_refused_at_once(name, message):
    with pytest.raises(ValueError, match=message):
        fxhooks.register_node_hook(Net(), name, print)


def test_a_name_that_no_call_reaches_is_reported_once():
    model = Net()
    with fxhooks.register_node_hook(model, "blocks.1.add_7", print):
        with pytest.warns(fxhooks.UnreachableHookWarning, match="'blocks.1.add_7'") as caught:
            model(data()), model(data())
        assert len(caught) == 1


def test_an_item_of_a_tuple_is_refused_without_a_graph():
    model = nn.Sequential(module(pair_first))
    with pytest.raises(fxhooks.HookError, match="no operation on tensors"):
        values_of(model, "0.getitem", data())


def test_a_trace_inside_a_call_is_logged(caplog):
    traced = fxhooks.symbolic_trace(module(branches), example_args=(data(), True))
    with caplog.at_level(logging.INFO, "fxhooks"):
        traced(data(), False)
    (record,) = caplog.records
    assert "argument `first` is True" in record.message


@pytest.mark.parametrize("trace", [False, True])
def test_an_operation_of_a_shared_block_goes_by_either_path(trace):
    shared = module(lambda self, x: x.tanh())
    units = [module(lambda self, x: self.act(x * 2), act=shared) for _ in range(3)]
    model, x = nn.Sequential(*units), data()
    net = fxhooks.symbolic_trace(model) if trace else model
    for name in ("0.act.tanh_2", "2.act.tanh"):
        torch.testing.assert_close(values_of(net, name, x), [model(x)])


OUTSIDER = module(lambda self, x: x.neg())


def test_a_module_outside_the_model_is_part_of_its_callers_code():
    model, x = nn.Sequential(module(lambda self, x: OUTSIDER(x).neg() + 1)), data()
    want = values_of(fxhooks.symbolic_trace(model, example_args=(x,)), "0.neg", x)
    torch.testing.assert_close(values_of(model, "0.neg", x), want)


def test_a_scripted_module_has_a_path_and_nothing_inside():
    model, x = nn.Sequential(torch.jit.script(Block()), Block()), data()
    torch.testing.assert_close(values_of(model, "0", x), [model[0](x)])
    assert len(values_of(model, "**.add", x)) == 1
    with pytest.raises(fxhooks.HookError, match="TorchScript"):
        values_of(model, "0.fc", x)


def test_a_glob_takes_in_what_a_later_graph_adds():
    traced = fxhooks.symbolic_trace(module(branches), example_args=(data(), False))
    seen = []
    with fxhooks.register_node_hook(traced, "add*", lambda n, a, out: seen.append(out.item())):
        traced(torch.zeros(1), True)
    assert seen == [1, 11]


def gives_a_buffer(self, x):
    return self.child(self.table, x)


def gives_an_attribute(self, x):
    self.child.rows = x.size(0)
    return self.child(x)


@pytest.mark.parametrize(
    ("parent", "child", "name"),
    [
        (gives_a_buffer, lambda self, table, x: table.sin() + x.sin(), "sin"),
        (gives_an_attribute, lambda self, x: x * (self.rows * 2) * 3, "mul_1"),
        (lambda s, x: s.child(x, [x.shape]), lambda s, x, n: x * (n[0][0] * 2) * 3, "mul_1"),
        (lambda s, x: s.child(x, [[x.size(0)]]), lambda s, x, n: x * (n[0][0] * 2) * 3, "mul_1"),
        (lambda s, x: s.child(x, {"n": x.size(0)}), lambda s, x, d: x * (d["n"] * 2) * 3, "mul_1"),
        (
            lambda self, x: self.child(x),
            lambda self, x: torch.distributions.Normal(x, x.exp()).log_prob(x * 2).exp() * 3,
            "mul_1",
        ),
    ],
)
def test_what_the_mode_cannot_see_shifts_no_name(parent, child, name):
    model, x = module(parent, child=module(child), table=nn.Buffer(torch.rand(4))), data()
    want = values_of(fxhooks.symbolic_trace(model, example_args=(x,)), f"child.{name}", x)
    assert len(want) == 1
    torch.testing.assert_close(values_of(model, f"child.{name}", x), want)


def pair(x):
    return x.sin(), (x.cos(), 1)


def slices_after_a_child(self, x):
    first, (second, _) = self.child(x)
    return first[0] + second[1:]


@pytest.mark.parametrize("with_examples", [False, True])
@pytest.mark.parametrize("name", ["getitem", "getitem_1"])
def test_a_name_does_not_depend_on_whether_a_child_is_kept_whole(name, with_examples):
    model, x = module(slices_after_a_child, child=module(lambda self, x: pair(x))), data()
    examples = (x,) if with_examples else None
    traced = fxhooks.symbolic_trace(model, example_args=examples, leaf_modules="child")
    want = [x.sin()[0] if name == "getitem" else x.cos()[1:]]
    torch.testing.assert_close([values_of(net, name, x) for net in (model, traced)], [want] * 2)


def test_a_name_does_not_depend_on_whether_a_function_is_kept_whole():
    def helper(x, is_careful):
        return pair(x) if not is_careful or x.sum() > -1e9 else None

    x = data()
    for is_careful in (False, True):
        model = module(lambda self, x: helper(x, self.is_careful)[0][1], is_careful=is_careful)
        traced = fxhooks.symbolic_trace(nn.Sequential(model), example_args=(x,))
        torch.testing.assert_close(values_of(traced, "0.getitem", x), [x.sin()[1]])
