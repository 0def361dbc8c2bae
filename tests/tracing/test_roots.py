"""A root that is traced at its first call, and a method as the root."""

import copy
import pickle

import pytest
import torch
from support import Block, assert_equal, assert_same, module, never_runs
from torch import nn
from tracing.stories import count, follow, rows

import fxhooks


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head, self.calls = Block(), nn.Linear(4, 2), 0

    def encode(self, x, gain=1.0):
        self.calls += 1
        return self.cell(x) * gain

    def unroll(self, x):
        state = torch.zeros(4)
        for row in x:
            state = self.cell(state + row)
        return state

    def forward(self, x):
        state = torch.rand(4)
        for row in x:
            state = self.encode(state + row)
        return self.head(state)


def test_first_call_has_its_effects_once():
    steps = [rows(3), rows(2), rows(3)]
    assert count(follow(Recurrent, steps, False, lambda model: model.calls)) == 2


def test_there_is_no_graph_until_the_first_call():
    model = Recurrent()
    traced = fxhooks.symbolic_trace(model)
    assert count(traced) == 0 and isinstance(traced, Recurrent)
    for tool in (lambda gm: gm.graph, fxhooks.strip, lambda gm: fxhooks.split(gm, "head")):
        with pytest.raises(fxhooks.TraceError, match="example"):
            tool(traced)
    assert_same(traced, model, rows(2))
    assert_same(fxhooks.strip(traced), model, rows(2))
    with never_runs(model):
        traced(rows(2))


def test_first_call_leaves_its_arguments_to_the_graph():
    def forward(self, x, pending):
        x += 1
        for _ in range(len(x)):
            x = x * pending.pop()
        return x

    def call(model, runner):
        x, pending = rows(2), [2, 3, 4]
        return runner(x, pending), x, pending

    follow(lambda: module(forward), [call, call], examples=False)


def test_bad_first_call_does_not_spoil_the_next():
    model = Recurrent()
    traced = fxhooks.symbolic_trace(model)
    with pytest.raises((fxhooks.TraceError, RuntimeError), match="size"):
        traced(torch.ones(2, 5))
    assert_same(traced, model, rows(2))
    assert count(traced) == 1


def test_unknown_name_is_reported_at_the_first_call():
    traced = fxhooks.symbolic_trace(Recurrent())
    fxhooks.register_node_hook(traced, "haed", lambda *_: None)
    with pytest.raises(ValueError, match="haed"):
        traced(rows(2))


def test_with_one_graph_it_is_refused_at_once():
    with pytest.raises(fxhooks.TraceError, match="example_args"):
        fxhooks.symbolic_trace(Recurrent(), max_graphs=1)


def test_method_runs_on_the_models_weights_and_state():
    model, x = Recurrent(), rows(3)
    traced = fxhooks.symbolic_trace(model.encode)
    with torch.no_grad():
        model.cell.gain.mul_(2)
    model.cell.register_forward_hook(lambda _, args, out: -out)
    with never_runs(model, model.cell):
        got = traced(x, gain=3.0)
    assert model.calls == 1
    assert_equal(got, model.encode(x, gain=3.0))
    got.sum().backward()
    assert model.cell.gain.grad is not None and model.head.weight.grad is None


@pytest.mark.parametrize(
    "clone", [lambda each: each, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
@pytest.mark.parametrize("example", [None, rows(3)], ids=["blind", "examples"])
def test_later_graphs_are_of_the_method_too(example, clone):
    model = Recurrent()
    traced = clone(fxhooks.symbolic_trace(model.unroll, example_args=example))
    for x in (rows(3), rows(1), rows(4)):
        assert_same(traced, model.unroll, x)


def test_past_max_graphs_the_method_itself_runs():
    model = Recurrent()
    traced = fxhooks.symbolic_trace(model.encode, max_graphs=1)
    model.cell.scale = 5
    with pytest.warns(fxhooks.EagerFallbackWarning, match="`scale`"):
        assert_same(traced, model.encode, rows(3))


def test_function_as_the_root_carries_on():
    def function(x):
        return x.sin() if x.sum() > 0 else x.cos()

    traced = fxhooks.symbolic_trace(function)
    for x in (rows(3), rows(3, -1)):
        assert_same(traced, function, x)


@pytest.mark.parametrize("training", [True, False])
def test_root_that_asks_whether_its_inputs_are_one(training):
    model = nn.MultiheadAttention(4, 2, batch_first=True).train(training)
    x, y = torch.randn(2, 3, 4), torch.randn(2, 3, 4)
    traced = fxhooks.symbolic_trace(model, example_args=(x, x, x))
    for inputs in [(x, x, x), (x, y, y), (y, y, x), (y, y, y)]:
        torch.testing.assert_close(traced(*inputs), model(*inputs))
