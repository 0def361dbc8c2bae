"""Generated code treats names as data, explains its errors, and leaves nothing open after one."""

import contextlib
import enum
import inspect
import pickle
import traceback

import pytest
import torch
from support import assert_equal, module
from torch import nn

import fxhooks

X = torch.randn(3, 4)


class Key(str, enum.Enum):
    GAIN = "gain"


ODD_NAMES = [
    *("self", "class", "None", "__debug__", "a b", "a\nb", "a'b\"c", "a\\", "{0}", "µ", "ﬁ"),
    *("1", "*", "**kwargs", "=", "%2F", "a/b", "<call>", "_stand_ins", "# x", Key.GAIN),
    *("entry", "exits", "children", "error", "opened_0", "locals", "getattr"),
    *("graph", "code", "meta", "recompile", "print_readable", "viewed_model"),
]
NOT_FOR_WEIGHTS = ("children", "__debug__", "<call>", "_stand_ins", Key.GAIN)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        with torch.no_grad():
            bias = x.mean()
        return torch.cat([self.fc(x) + bias, x[:3]], 1)


class Keywords(nn.Module):
    def forward(self, x, /, **named):
        return sum(value * sum(map(ord, key)) for key, value in named.items()) + x


def assert_runs_as_eager(model, *args, leaves=(), **kwargs):
    options = {"example_args": args, "example_kwargs": kwargs, "leaf_modules": leaves}
    traced = fxhooks.symbolic_trace(model, **options)
    assert_equal(traced(*args, **kwargs), model(*args, **kwargs))
    for each in model.modules():
        if each is not model:
            each.register_forward_hook(lambda _, args, out: out + 1)
    assert_equal(traced(*args, **kwargs), model(*args, **kwargs))


@pytest.mark.parametrize("name", ODD_NAMES, ids=ascii)
def test_any_name_for_a_module(name):
    inner, model = nn.Sequential(), nn.Sequential()
    inner._modules[name], model._modules["".join(name)] = Block(), inner
    assert_runs_as_eager(model, X)


@pytest.mark.parametrize(
    "name", [each for each in ODD_NAMES if each not in NOT_FOR_WEIGHTS], ids=ascii
)
def test_any_name_for_a_weight(name):
    model = module(lambda self, x: x * getattr(self, name) + getattr(self.inner, name))
    model.inner = nn.Module()
    for each in (model, model.inner):
        each.register_parameter(name, nn.Parameter(torch.randn(4)))
    assert_runs_as_eager(model, X)


@pytest.mark.parametrize("leaves", [(), "inner"], ids=["traced through", "leaf"])
@pytest.mark.parametrize("name", [each for each in ODD_NAMES if each != "self"], ids=ascii)
def test_any_keyword(name, leaves):
    model = module(lambda self, x, **named: self.inner(x, **named), inner=Keywords())
    assert_runs_as_eager(model, X, leaves=leaves, **{name: X * 2})


@pytest.mark.parametrize("name", ODD_NAMES, ids=ascii)
def test_any_key(name):
    assert_runs_as_eager(module(lambda self, table: {name: table[name] + 1}), {name: X})


def test_parameters_may_be_called_as_the_codes_own_variables():
    def forward(self, entry, exits, children, error, locals, *, missed, opened_0, BaseException):
        y = self.block(entry + exits + children + error + locals + missed + opened_0)
        return y if BaseException.dim() == 2 else -y

    model, names = module(forward, block=Block()), ("missed", "opened_0", "BaseException")
    traced = fxhooks.symbolic_trace(
        model, example_args=(X,) * 5, example_kwargs=dict.fromkeys(names, X)
    )
    kwargs = dict.fromkeys(names, X) | {"BaseException": X[0]}
    assert_equal(traced(*[X] * 5, **kwargs), model(*[X] * 5, **kwargs))


def error_of(net, x):
    with pytest.raises(RuntimeError, match="must match|cannot be multiplied") as caught:
        net(x)
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("depth", [1, 40], ids=["small", "with shared variables"])
@pytest.mark.parametrize("how", ["as traced", "node hook", "loaded"])
def test_an_error_names_the_module_and_the_models_line(how, depth):
    model = nn.Sequential(*[nn.Sequential(nn.Tanh()) for _ in range(depth)], Block())
    traced = fxhooks.symbolic_trace(model, example_args=X)
    if how == "node hook":
        fxhooks.register_node_hook(traced, "0", lambda *_: None)
    if how == "loaded":
        traced = pickle.loads(pickle.dumps(traced))
        traced(X)
    source, first = inspect.getsourcelines(Block.forward)
    line = (
        f'File "{__file__}", line {first + len(source) - 1}, in forward\n    {source[-1].strip()}'
    )
    text = error_of(traced, torch.randn(5, 4))
    assert f"Raised in module '{depth}'" in text and line in text
    text = error_of(traced, torch.randn(3, 5))
    assert f"Raised in module '{depth}.fc'" in text and line in text


def test_an_error_after_a_guard_has_missed_names_its_line():
    def forward(self, x):
        if x.dim() == 3:
            return x + self.gain  # the other path
        return x

    traced = fxhooks.symbolic_trace(module(forward, gain=torch.ones(4)), example_args=X)
    traced(X[None])
    assert "# the other path" in error_of(traced, torch.ones(1, 3, 5))


def test_an_exception_that_is_raised_again_gets_one_note():
    error, model = KeyError("again"), nn.Sequential(Block())
    traced = fxhooks.symbolic_trace(model, example_args=X)

    def fail(*_):
        raise error

    model[0].register_forward_hook(fail)
    for _ in range(2):
        with pytest.raises(KeyError, match="again"):
            traced(X)
    assert len(error.__notes__) == 1 and "module '0'" in error.__notes__[0]


def test_a_large_graph_has_a_small_frame():
    model = nn.Sequential(*[nn.Sequential(Block(), nn.Linear(8, 4)) for _ in range(40)])
    traced = fxhooks.symbolic_trace(model, example_args=X)
    assert len(traced.graph.nodes) > 600 and type(traced).forward.__code__.co_nlocals < 30
    assert_equal(traced(X), model(X))


class Regions(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(Block(), nn.Tanh())

    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu"):
            y = x + 1
            return self.inner(y if x.dim() == 2 else y[0])


@pytest.mark.parametrize("x", [X, X[None]], ids=["first graph", "continuation"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("path", ["inner", "inner.0", "inner.0.fc"])
@pytest.mark.parametrize("kind", ["pre-hook", "hook", "hook while unwinding"])
def test_an_error_in_a_hook_leaves_nothing_open(kind, path, error, x):
    model = Regions()
    traced, logs = fxhooks.symbolic_trace(model, example_args=X), []

    def fail(*_):
        raise error("stop here")

    for each in model.inner.modules():
        each.register_forward_hook(lambda m, *_: logs[-1].append(m), always_call=True)
    hooked = model.get_submodule(path)
    if kind == "pre-hook":
        hooked.register_forward_pre_hook(fail)
    else:
        hooked.register_forward_hook(fail, always_call=kind != "hook")
    if kind == "hook while unwinding":
        model.inner[0].fc.register_forward_pre_hook(lambda *_: int("stop here"))
    for net in (model, traced):
        logs.append([])
        is_silenced = kind == "hook while unwinding" and error is ValueError
        silenced = pytest.warns(match="silenced") if is_silenced else contextlib.nullcontext()
        with silenced, pytest.raises(error, match="stop here"):
            net(x)
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert logs[0] == logs[1]
