"""Signatures, example inputs, guards and result types."""

import collections
import dataclasses
import functools
import inspect

import pytest
import torch
from support import (
    Block,
    Net,
    assert_equal,
    assert_same,
    data,
    leaves_of,
    module,
    nested,
    record,
    twins,
)
from torch import fx, nn

import fxhooks


def test_sizes_that_only_flow_stay_symbolic():
    def forward(self, x):
        b, n, *_ = x.shape
        torch._assert(x.dim() == 3, f"got {x.shape}")
        mask = torch.ones(n, n, device=x.device).triu() + torch.zeros((n, 1))
        return (mask @ x).reshape(*x.shape[:-1], 2, -1)[: len(x), : n // 2] * b

    model = module(forward)
    traced = fxhooks.symbolic_trace(model, example_args=data(2, 4, 6))
    assert_same(traced, model, data(5, 7, 2))


@pytest.mark.parametrize(
    ("forward", "same", "other"),
    [
        (lambda self, x: x * 2 if x.shape[0] > 2 else x, data(9, 4), data(1, 4)),
        (lambda self, x: sum(x[i] for i in range(x.size(0))), data(3, 7), data(2, 4)),
        (lambda self, x: sum(row * 2 for row in x), data(3, 7), data(4, 4)),
        (lambda self, x: x * [1, 2, 3, 4][int(x.shape[1] ** 0.5)], data(9, 4), data(3, 9)),
        (lambda self, x: x * {"3": 2}.get(f"{x.shape[0]}", 5), data(3, 1), data(2, 4)),
        (lambda self, x: x * len(list(x.shape)), data(1, 1), data(4)),
        (lambda self, x: x * 2 if x.dtype is torch.float32 else x, data(2), data().double()),
        (lambda self, x: x * 2 if x.device.type == "cpu" else x, data(2), data().to("meta")),
    ],
)
def test_guard_covers_exactly_the_path_taken(forward, same, other):
    model = nn.Sequential(module(forward))
    traced = fxhooks.symbolic_trace(model, example_args=data())
    assert leaves_of(traced) == {} and fxhooks.explain(traced).guards
    assert_same(traced, model, same)
    assert len(fxhooks.explain(traced).graphs) == 1
    assert_same(traced, model, other)
    assert len(fxhooks.explain(traced).graphs) == 2

    single = fxhooks.symbolic_trace(model, example_args=data(), max_graphs=1)
    with pytest.raises(fxhooks.GuardError, match=r"module '0'.*test_inputs.py:\d+"):
        single(other)

    blind = fxhooks.symbolic_trace(model)
    assert list(leaves_of(blind)) == ["0"]
    assert blind(other).shape == model(other).shape


def _decorated(function):
    @functools.wraps(function)
    def wrapper(self, *args, **kwargs):
        return function(self, *args, **kwargs) * 2

    return wrapper


def _strict(self, x, /, input, *rest, gain=2.0, **extra):
    return x * gain + input["a"][1] + sum(rest) + extra["list"]


@pytest.mark.parametrize("forward", [_strict, _decorated(_strict)])
def test_any_signature(forward):
    def inputs():
        return (data(), {"a": [None, data()]}, data(), data()), {"list": data(), "gain": 3.0}

    model, (args, kwargs) = module(forward), inputs()
    traced = fxhooks.symbolic_trace(model, example_args=args, example_kwargs=kwargs)
    args, kwargs = inputs()
    assert_same(traced, model, *args, **kwargs | {"gain": 0.5})
    assert list(inspect.signature(traced.forward).parameters) == [
        "x",
        "input",
        "rest",
        "gain",
        "extra",
    ]


def test_keyword_only_after_a_default():
    model = module(lambda self, x, a=1, *, b: x * a + b)
    traced = fxhooks.symbolic_trace(model)
    for each in (traced, fxhooks.strip(traced)):
        assert_same(each, model, data(), 4, b=data())


def test_concrete_args():
    model = module(lambda self, x, flag, n: x * sum(range(n)) if flag else x)
    traced = fxhooks.symbolic_trace(model, {"flag": True, "n": 3})
    assert_same(traced, model, data(), True, 3)
    assert_same(traced, model, data(), True, 4)
    assert_same(traced, model, data(), False, 4)
    single = fxhooks.symbolic_trace(model, {"flag": True, "n": 3}, max_graphs=1)
    with pytest.warns(fxhooks.EagerFallbackWarning, match="`n` is 3"):
        assert_same(single, model, data(), True, 4)


def test_input_list_changed_in_place():
    traced = fxhooks.symbolic_trace(
        lambda items: items.append(items[0] * 2), example_args=([data()],)
    )
    items = [data()]
    assert traced(items) is None
    assert_equal(items[1], items[0] * 2)


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Doubled:
    value: torch.Tensor

    def __post_init__(self):
        object.__setattr__(self, "value", self.value * 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: Point(x, [x + 1, None]),
        lambda x: collections.OrderedDict(b=x, a=(x, 3)),
        lambda x: collections.defaultdict(list, a=x),
        lambda x: x.max(dim=1),
        lambda x: (x.shape, x.dtype, "text"),
        Doubled,
    ],
)
def test_results_keep_their_types(make):
    eager, traced = twins(nested(lambda self, x: make(x)))
    assert leaves_of(traced) == {}
    want, got = record(eager), record(traced)
    assert_same(traced, eager, data())
    assert_equal(got, want)


def test_isinstance_answers_as_in_eager():
    def forward(self, x):
        answers = [
            torch.is_tensor(x),
            isinstance(x, list | tuple),
            isinstance(x.shape[0], int),
            isinstance(x.chunk(2), tuple),
            isinstance(self.gain, nn.Parameter),
            hasattr(x, "logits"),
            callable(x),
        ]
        return x, answers

    model = module(forward, gain=nn.Parameter(torch.ones(1)))
    assert_same(fxhooks.symbolic_trace(model), model, data())
    assert_same(fxhooks.symbolic_trace(model, example_args=data()), model, data())


def test_leaf_selectors_and_reasons():
    model = Net()
    for selector in ("blocks.*", Block, lambda path, m: hasattr(m, "gain"), ["**.0", "blocks.1"]):
        found = leaves_of(fxhooks.symbolic_trace(model, leaf_modules=selector))
        assert found == dict.fromkeys(["blocks.0", "blocks.1"], "it is in leaf_modules")
    model.blocks[0].register_forward_hook(print)
    model.blocks[1].forward = torch.sin
    report = str(fxhooks.explain(fxhooks.symbolic_trace(model)))
    assert "blocks.0: it had hooks" in report and "blocks.1: it has a forward set" in report


def test_hook_tracer_is_an_fx_tracer():
    class Coarse(fxhooks.HookTracer):
        def is_leaf_module(self, m, name):
            return name == "blocks.1" or super().is_leaf_module(m, name)

    model = Net()
    assert isinstance(Coarse(), fx.Tracer)
    plain = fx.GraphModule(model, Coarse().trace(model))
    assert list(leaves_of(plain)) == ["blocks.1"]
    model.blocks[0].register_forward_hook(lambda _, args, out: out * 2)
    assert_same(plain, model, data())


def test_traced_modules_can_be_traced_again():
    model = Net()
    traced = fxhooks.symbolic_trace(model)
    outer = nn.Sequential(traced, nn.Tanh())
    again = [fxhooks.symbolic_trace(traced), fx.symbolic_trace(traced)]
    wrapped = [fxhooks.symbolic_trace(outer, example_args=data()), fx.symbolic_trace(outer)]
    model.blocks[0].register_forward_hook(lambda _, args, out: out * 2)
    for each in again:
        assert_same(each, model, data())
    for each in wrapped:
        assert_same(each, outer, data())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"leaf_modules": "block.0"}, ValueError, "nearest are 'blocks.0'"),
        ({"hookable": 3}, TypeError, "cannot select"),
        ({"hooked": "yes"}, ValueError, "'leaf' or 'inline'"),
        ({"example_args": [data()]}, TypeError, "tuple"),
        ({"example_args": (data(), data())}, fxhooks.TraceError, "do not fit Net.forward"),
        ({"example_args": ()}, fxhooks.TraceError, "no example for 'x'"),
        ({"example_args": data(3, 5)}, fxhooks.TraceError, "on the example inputs"),
        ({"concrete_args": {"y": 1}}, fxhooks.TraceError, "'y'"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        fxhooks.symbolic_trace(Net(), **options)


def test_lazy_module_must_have_run():
    model = nn.Sequential(nn.LazyLinear(2))
    with pytest.raises(fxhooks.TraceError, match="module '0'.*Call the model once"):
        fxhooks.symbolic_trace(model)
    model(data())
    assert_same(fxhooks.symbolic_trace(model), model, data())


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("examples", [None, data()], ids=["blind", "examples"])
@pytest.mark.parametrize(
    "wrap",
    [
        fx.symbolic_trace,
        lambda m: torch.jit.trace(m, data()),
        lambda m: torch.compile(m, backend="eager"),
    ],
)
def test_child_that_another_tool_has_made(wrap, examples):
    model = nn.Sequential(wrap(Block()), nn.Tanh())
    assert_same(fxhooks.symbolic_trace(model, example_args=examples), model, data())


def test_examples_for_a_model_that_needs_its_hook_to_fit():
    model = nn.Sequential(nn.Linear(4, 2), Block())
    model[0].register_forward_hook(lambda _, args, out: out.repeat(1, 2))
    assert_same(fxhooks.symbolic_trace(model, example_args=data()), model, data())


def test_change_to_an_argument_survives_a_childs_error():
    def fail(self, x):
        raise ValueError("on purpose")

    def forward(self, x, options):
        options["seen"] = True
        return self.child(x)

    model, options = module(forward, child=module(fail)), {}
    traced = fxhooks.symbolic_trace(model, concrete_args={"options": {}})
    with pytest.raises(ValueError, match="on purpose"):
        traced(torch.ones(2), options)
    assert options == {"seen": True}
