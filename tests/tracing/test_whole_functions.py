"""The smallest unit that is kept whole is a function, and ``explain`` says which and why."""

import copy
import pickle
import random

import pytest
import torch
from support import Block, assert_equal, assert_same, data, module
from torch import nn
from tracing.stories import count, either_way, follow, kept_whole, rows

import fxhooks

SIGNS = [rows(3), rows(3, -1), rows(2), rows(5, -1)]


def unsign(x):
    return x if x.sum() > 0 else -x


def pool(x):
    return unsign(x.sin()).mean(0, keepdim=True)


def halves(x, *, first):
    left, right = x.chunk(2, dim=1)
    return {"both": (left, right) if x.sum() > 0 else (right, left), "first": first}


def clip(x):
    if x.max() > 1:
        x.clamp_(max=1)


def jitter(x):
    return x + random.random()


class Extremes:
    def __init__(self, x):
        self.peak = x.max() if x.sum() > 0 else x.min()

    def scale(self, x):
        return x / self.peak


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return self.block(pool(x)) + x


def child(forward):
    return lambda: nn.Sequential(module(forward, block=Block()))


@either_way
def test_only_the_innermost_function_is_one_node(examples):
    traced = follow(lambda: nn.Sequential(Pooled()), SIGNS, examples)
    report = fxhooks.explain(traced)
    assert kept_whole(traced) == ["unsign"] and count(traced) == 1
    assert "contents of a tensor" in report.functions["unsign"]
    assert f"{__file__}:{unsign.__code__.co_firstlineno + 1}" in report.functions["unsign"]
    assert f"unsign: {report.functions['unsign']}" in str(report)
    assert {"sin", "mean", "0.block.fc"} <= {node.target for node in traced.graph.nodes}


@either_way
def test_helper_of_the_root_needs_no_second_graph(examples):
    traced = follow(Pooled, SIGNS, examples)
    assert kept_whole(traced) == ["unsign"] and count(traced) == 1


def use_parts(self, x):
    found = halves(x, first=self.block(x))
    return torch.cat(found["both"], dim=1) * found["first"]


def use_effect(self, x):
    y = x * 2
    clip(y)
    return self.block(y)


def use_closure(self, x):
    y = self.block(x)

    def choose():
        return y if x.sum() > 0 else x

    return choose() + 1


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (use_parts, "halves"),
        (use_effect, "clip"),
        (lambda self, x: self.block(jitter(x)) * jitter(x), "jitter"),
        (lambda self, x: Extremes(x).scale(self.block(x)), "Extremes.__init__"),
    ],
    ids=["parts", "effect", "random", "constructor"],
)
def test_kinds_of_function(forward, name):
    assert kept_whole(follow(child(forward), SIGNS)) == [name]
    follow(child(forward), SIGNS, examples=False)


@either_way
@pytest.mark.parametrize("is_root", [False, True], ids=["child", "root"])
def test_closure_over_computed_values(is_root, examples):
    follow(lambda: child(use_closure)()[0] if is_root else child(use_closure)(), SIGNS, examples)


@either_way
def test_method_that_calls_children_fires_their_hooks(examples):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.head = Block(), Block()

        def gate(self, x):
            return self.block(x) if x.sum() > 0 else x

        def forward(self, x):
            return self.head(self.gate(x))

    traced = follow(lambda: nn.Sequential(Gated()), SIGNS, examples)
    assert [name.rpartition(".")[2] for name in kept_whole(traced)] == ["gate"]


@either_way
def test_distribution(examples):
    def forward(self, x):
        normal = torch.distributions.Normal(self.block(x), x.abs())
        return normal.rsample() + normal.log_prob(x)

    assert fxhooks.explain(follow(child(forward), SIGNS, examples)).leaves == {}


def test_whole_function_still_checks_its_input():
    model = child(lambda self, x: torch.distributions.Normal(x, x, validate_args=True).mean)()
    traced = fxhooks.symbolic_trace(model, example_args=rows(3))
    with pytest.raises(ValueError, match="scale"):
        traced(rows(3, -1))


def test_whole_function_that_is_replaced(monkeypatch):
    model = Pooled()
    traced = fxhooks.symbolic_trace(model, example_args=data())
    monkeypatch.setitem(globals(), "unsign", torch.cos)
    assert_same(traced, model, data())


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, fxhooks.strip, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_whole_function_survives(clone):
    model = Pooled()
    other = clone(fxhooks.symbolic_trace(model, example_args=data()))
    for x in SIGNS:
        assert_same(other, model, x)


def test_whole_function_has_a_name_to_hook():
    traced = fxhooks.symbolic_trace(nn.Sequential(Pooled()), example_args=data())
    seen = []
    fxhooks.register_node_hook(traced, "0.unsign", lambda node, args, out: seen.append(out))
    traced(rows(3, -1))
    assert_equal(seen, [rows(3).sin()])


def test_without_auto_leaf_it_is_an_error():
    with pytest.raises(fxhooks.TraceError, match="x.sum"):
        fxhooks.symbolic_trace(nn.Sequential(Pooled()), auto_leaf=False, max_graphs=1)


def test_each_graph_has_its_own_explanation():
    def forward(self, x):
        y = unsign(x) if self.training else x
        return y * 2 if x.shape[0] > 3 else y

    traced = fxhooks.symbolic_trace(module(forward), example_args=rows(3))
    traced.eval()(rows(3))
    traced(rows(5))
    report = fxhooks.explain(traced)
    first, mode, size = report.graphs
    assert first.graph is traced.graph and list(report.functions) == ["unsign"]
    assert "`training`" in mode.reason and mode.functions == {}
    assert "x.shape[0] > 3" in size.reason and size.guards != mode.guards
    assert all(str(each) in str(report) for each in report.graphs)


def test_counter_is_put_back_before_the_code_is_tried_again():
    def read(table, position):
        position.add_(2)
        row = table.index_select(0, position)
        return row if row.sum() > 0 else -row

    def build():
        block = module(lambda self, x, position: read(x, position))
        return module(lambda self, x: self.block(x, torch.zeros(1).long()), block=block)

    assert len(kept_whole(follow(build, [rows(3), rows(3, -1)]))) == 1
