"""Each part of ``torch.fx.Tracer``'s interface works as in stock FX, or raises."""

import pytest
import torch
from support import assert_equal, module
from torch import fx, nn
from tracing.stories import rows

import fxhooks

either_tracer = pytest.mark.parametrize("base", [fx.Tracer, fxhooks.HookTracer])


def built(tracer, model):
    return fx.GraphModule(model, tracer.trace(model))


@either_tracer
def test_create_arg_converts_arguments(base):
    class Doubling(base):
        def create_arg(self, a):
            return a * 2 if type(a) is float else super().create_arg(a)

    assert_equal(built(Doubling(), module(lambda self, x: x * 1.5))(rows(3)), rows(3) * 3)


@either_tracer
def test_to_bool_decides_a_branch(base):
    class Doubting(base):
        def to_bool(self, obj):
            return False

    model = module(lambda self, x: x if x.sum() > 0 else -x)
    assert_equal(built(Doubting(), model)(rows(3)), -rows(3))


@either_tracer
def test_iter_gives_the_elements(base):
    class Pairing(base):
        def iter(self, obj):
            return iter([obj[0], obj[1]])

    model = module(lambda self, x: torch.stack([each * 2 for each in x]))
    assert_equal(built(Pairing(), model)(rows(3)), rows(3)[:2] * 2)


@either_tracer
def test_param_shapes_constant_leaves_no_node_for_a_shape(base):
    model = module(lambda self, x: x * self.gain.shape[0], gain=nn.Parameter(torch.ones(3)))
    graph = base(param_shapes_constant=True).trace(model)
    assert [node.args[1] for node in graph.nodes if node.name == "mul"] == [3]


@either_tracer
def test_object_converts_itself(base):
    class Axes:
        def __fx_create_arg__(self, tracer):
            return (0, 1)

    model = module(lambda self, x: x.sum(Axes()))
    assert_equal(built(base(), model)(rows(3)), rows(3).sum())


@either_tracer
def test_stack_trace_has_the_models_line(base):
    def forward(self, x):
        return x.cos()

    tracer = base()
    tracer.record_stack_traces = True
    (node,) = tracer.trace(module(forward)).find_nodes(op="call_method", target="cos")
    assert "return x.cos()" in node.stack_trace


@pytest.mark.parametrize("name", ["getattr", "proxy", "create_proxy", "create_args_for_root"])
def test_override_that_would_be_ignored_is_refused(name):
    tracer = type("Custom", (fxhooks.HookTracer,), {name: lambda self, *args, **kwargs: None})()
    with pytest.raises(fxhooks.TraceError, match=f"Custom overrides `{name}`"):
        tracer.trace(nn.Linear(4, 4))


def test_plain_graph_module_notices_the_roots_mode():
    model = module(lambda self, x: x * 2 if self.training else -x)
    plain = built(fxhooks.HookTracer(), model)
    assert_equal(plain(rows(3)), model(rows(3)))
    with pytest.raises(fxhooks.GuardError, match="`training` of the root"):
        plain.eval()(rows(3))
