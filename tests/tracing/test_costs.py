"""A trace grows no faster than the model, and has a limit."""

import contextlib
import weakref

import pytest
import torch
from support import assert_same, data, module
from torch import nn
from tracing.stories import either_way

import fxhooks
from fxhooks.tracing.values import builder


def grow(self, items):
    items.append(items[-1].sin())


def growing_list(size):
    def forward(self, x):
        items = [x]
        for layer in self.layers:
            layer(items)
        return items[-1]

    return module(forward, layers=nn.ModuleList(module(grow) for _ in range(size)))


def list_that_the_caller_grows(size):
    def forward(self, x):
        items = [x]
        for layer in self.layers:
            items.append(layer(items))
        return items[-1]

    layers = (module(lambda self, items: items[-1].sin()) for _ in range(size))
    return module(forward, layers=nn.ModuleList(layers))


def growing_dict(size):
    def forward(self, x):
        found = {0: x}
        for index, layer in enumerate(self.layers):
            found[index + 1] = layer(found, index)
        return found[size]

    layers = (module(lambda self, found, index: found[index].sin()) for _ in range(size))
    return module(forward, layers=nn.ModuleList(layers))


@either_way
@pytest.mark.parametrize("build", [growing_list, list_that_the_caller_grows, growing_dict])
def test_number_of_nodes_is_linear(build, examples):
    def nodes(size):
        model = build(size)
        traced = fxhooks.symbolic_trace(model, example_args=data() if examples else None)
        assert_same(traced, model, data())
        return len(traced.graph.nodes)

    assert nodes(40) < 4.4 * nodes(10)


def test_a_leaf_does_not_restart_the_trace():
    class Counting(fxhooks.HookTracer):
        asked = 0

        def is_leaf_module(self, m, name):
            self.asked += 1
            return super().is_leaf_module(m, name)

    layers = (module(lambda self, x: x if x.sum() > 0 else -x) for _ in range(30))
    counting = Counting(example_args=data())
    graph = counting.trace(nn.Sequential(*layers))
    assert len(graph.find_nodes(op="call_module", sort=False, target="29")) == 1
    assert counting.asked <= 2 * 30


def test_only_the_key_that_is_read_from_a_large_dict_is_assumed():
    model = module(lambda self, x: x * self.table[7], table=dict.fromkeys(range(10_000), 2))
    traced = fxhooks.symbolic_trace(model)
    model.table[8] = 3
    assert_same(traced, model, data())
    assert len(fxhooks.explain(traced).graphs) == 1
    model.table[7] = 3
    assert_same(traced, model, data())


def unrolled(self, x):
    for _ in range(x.shape[0]):
        x = x.sin()
    return x


@pytest.fixture
def _low_limit(monkeypatch):
    monkeypatch.setattr(builder, "MAX_NODES", 100)


@pytest.mark.usefixtures("_low_limit")
def test_past_the_limit_the_error_names_the_line_and_the_fix():
    model = nn.Sequential(module(unrolled))
    with pytest.raises(fxhooks.TraceError, match=r"100 nodes.*test_costs.py:\d+.*leaf_modules"):
        fxhooks.symbolic_trace(model, example_args=data(200, 1))
    traced = fxhooks.symbolic_trace(model, example_args=data(200, 1), leaf_modules="0")
    assert_same(traced, model, data(200, 1))


@pytest.mark.usefixtures("_low_limit")
def test_the_model_cannot_catch_the_limit():
    def forward(self, x):
        for _ in range(200):
            try:
                x = x.sin()
            except BaseException:
                continue
        return x

    with pytest.raises(fxhooks.TraceError, match="100 nodes"):
        fxhooks.symbolic_trace(module(forward))


@pytest.mark.usefixtures("_low_limit")
def test_later_trace_past_the_limit_runs_the_model():
    model = module(lambda self, x: unrolled(self, x) if self.training else x).eval()
    traced = fxhooks.symbolic_trace(model)
    with pytest.warns(fxhooks.EagerFallbackWarning, match="100 nodes"):
        assert_same(traced.train(), model, torch.ones(200, 1))


def test_a_guard_keeps_no_value_that_eager_has_let_go():
    def alive_at_the_end(runner):
        outputs, alive = [], []
        with contextlib.ExitStack() as stack:
            for block in model[:-1]:
                hook = block.register_forward_hook(lambda *got: outputs.append(weakref.ref(got[2])))
                stack.enter_context(hook)
            count = lambda *_: alive.append(sum(each() is not None for each in outputs))  # noqa: E731
            with model[-1].register_forward_pre_hook(count), torch.no_grad():
                runner(data())
        return alive

    blocks = (module(lambda self, x: x.sin() if x.dim() == 2 else x) for _ in range(8))
    model = nn.Sequential(*blocks)
    traced = fxhooks.symbolic_trace(model, example_args=data())
    assert alive_at_the_end(traced) == alive_at_the_end(model) == [1]
