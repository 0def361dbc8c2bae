"""The differential harness: an eager model and a trace of its twin, through the same steps.

A ``Witness`` writes down all that can be seen of one side after each step: the result, the hook
calls, the arguments, the modules' attributes, buffers and gradients, the random generators, what
was printed, and what is switched on. ``first_difference`` holds two such records side by side.
``follow`` does both, and is all that most tests need.

Nothing here runs the project's own validator, or its walkers of nested values.
"""

import collections
import contextlib
import contextvars
import dataclasses
import io
import itertools
import operator
import queue
import random
import sys
import threading
import types
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import fx, nn
from torch.utils._pytree import tree_leaves

import fxhooks

CONTEXT = contextvars.ContextVar("gain", default=1)  # for a model to set
_ATOMS = (type(None), bool, int, float, str, bytearray, torch.dtype, np.generic, itertools.count)
_MODULE_STATE = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
_NODE_HOOK_STATE = ("forward", "_replicate_for_data_parallel", "_get_name")  # of an eager model


class Remark(UserWarning):
    """A warning that a model gives, which both sides must give alike."""


def seed():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


# Values as plain data


def settings():
    """What is switched on in this thread."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.backends.cuda.flash_sdp_enabled(),
        torch.get_float32_matmul_precision(),
        CONTEXT.get(),
    )


def _generators():
    _, keys, position, *_ = np.random.get_state()
    return {
        "torch": hash(torch.get_rng_state().numpy().tobytes()),
        "python": hash(random.getstate()),
        "numpy": hash((keys.tobytes(), position)),
    }


def _leftovers():
    """What a trace must not leave behind in the process."""
    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    return settings(), modes, sys.getprofile(), "__getattribute__" in vars(nn.Module)


def snapshot(value, seen=None):
    """A copy of a value's contents. Memory and containers are numbered, to show what is shared.

    Args:
        seen: the numbers given so far, to show what is shared with an earlier value too.
    """
    seen = {} if seen is None else seen
    cls = type(value)
    if issubclass(cls, fx.Proxy):
        return "a proxy"
    if issubclass(cls, _ATOMS):
        return repr(value)
    if issubclass(cls, torch.Tensor):
        value = torch.func.debug_unwrap(value)  # a hook may run under a function transform
        memory = seen.setdefault(("memory", value.untyped_storage().data_ptr()), len(seen))
        grad = snapshot(value.grad, seen) if value.is_leaf else None
        with torch._C._DisableFuncTorch():
            values = value.as_subclass(torch.Tensor).detach().clone()
        return cls.__name__, value.requires_grad, memory, values, grad
    if issubclass(cls, tuple):
        return cls.__name__, [snapshot(each, seen) for each in value]
    if issubclass(cls, types.FunctionType):
        cells = [each.cell_contents for each in value.__closure__ or ()]
        return value.__name__, [repr(each) for each in cells if isinstance(each, int | float)]
    if issubclass(cls, types.BuiltinFunctionType):
        return value.__name__
    if id(value) in seen:
        return "the same as", seen[id(value)]
    seen[id(value)] = len(seen)
    contents = _contents(value)
    if isinstance(contents, dict):
        return cls.__name__, {repr(key): snapshot(each, seen) for key, each in contents.items()}
    if isinstance(contents, list):
        return cls.__name__, [snapshot(each, seen) for each in contents]
    return cls.__name__, contents


def _contents(value):
    if isinstance(value, nn.Module):
        hidden = _MODULE_STATE.union(_NODE_HOOK_STATE)
        return {name: each for name, each in vars(value).items() if name not in hidden}
    if isinstance(value, dict):
        return list(value.items()) if isinstance(value, collections.OrderedDict) else value
    if isinstance(value, list | collections.deque):
        return list(value)
    if isinstance(value, set):
        return sorted(value)
    if isinstance(value, np.ndarray):
        return repr(value.tolist())
    if isinstance(value, torch.Generator):
        return hash(value.get_state().numpy().tobytes())
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return hash(value.getstate())
    if isinstance(value, io.StringIO):
        return value.getvalue()
    if isinstance(value, Iterator):
        return operator.length_hint(value)
    if isinstance(value, queue.Queue):
        return list(value.queue)
    if isinstance(value, contextvars.ContextVar):
        return [value.get()]
    if isinstance(value, type(threading.RLock())):
        return repr(value).split()[0]  # "<locked" or "<unlocked"
    if isinstance(value, type) or not type(value).__module__.startswith(("logging", "functools")):
        return {
            name: each for name, each in getattr(value, "__dict__", {}).items() if name[0] != "_"
        }
    return None


def first_difference(want, got, exact=False):
    """Where and how two nests of plain data and tensors first differ; ``None`` if nowhere.

    Args:
        exact: whether tensors must be the same to the last bit, and not only close.
    """
    if isinstance(want, dict) and isinstance(got, dict):
        if list(want) != list(got):
            return f", in its keys{_contrast(list(want), list(got))}"
        keys = list(want)
    elif isinstance(want, list | tuple) and type(got) is type(want) and len(want) == len(got):
        keys = range(len(want))
    elif isinstance(want, torch.Tensor) and isinstance(got, torch.Tensor):
        return _tensor_difference(want, got, exact)
    else:
        is_leaf = not isinstance(want, dict | list | tuple | torch.Tensor)
        return (
            None if is_leaf and not torch.is_tensor(got) and want == got else _contrast(want, got)
        )
    for key in keys:
        if difference := first_difference(want[key], got[key], exact):
            return f"[{key!r}]{difference}"
    return None


def _tensor_difference(want, got, exact):
    if exact:  # the text tells 0.0 from -0.0, and is the same for two NaNs
        want, got = ((each.dtype, each.shape, repr(each.tolist())) for each in (want, got))
        return None if want == got else _contrast(want, got)
    try:
        torch.testing.assert_close(got, want, equal_nan=True)
    except AssertionError as error:
        return f": {error}"
    return None


def _contrast(want, got):
    return f":\n  eager:  {str(want)[:400]}\n  traced: {str(got)[:400]}"


# One side


@dataclasses.dataclass
class Moment:
    """What could be seen after tracing, or after one step.

    Attributes:
        seen: snapshots, by aspect.
        warnings: all that the step gave. Those of fxhooks are not compared.
    """

    name: str
    error: Exception | None
    seen: dict
    warnings: list

    @property
    def fell_back(self):
        return any(each.category is fxhooks.EagerFallbackWarning for each in self.warnings)


class Witness:
    """Takes the steps of one side, and keeps a ``Moment`` of each.

    Args:
        model: whose state to look at. On the traced side that is the model that was traced.
        look: gives further state, such as global variables, from the model.
        events: the list to which the side's hooks add.
    """

    def __init__(self, model, look=lambda model: None, events=None):
        self.model, self.look, self.events = model, look, [] if events is None else events
        self.moments, self._earlier = [], None

    def watch(self, modules):
        """Add an event for the start and the end of each call of these, given by path."""

        def note(path, _, *output):
            self.events.append((path, snapshot(output), settings()))

        for path, each in modules.items():
            each.register_forward_pre_hook(lambda module, _, path=path: note(path, module))
            each.register_forward_hook(lambda module, _, out, path=path: note(path, module, out))

    def observe(self, name, action, arguments=(), catching=()):
        """Take a step, and return its result. That of ``"tracing"`` is not part of the record.

        Args:
            arguments: those that ``action`` passes to the model, which may change them.
            catching: the errors to put into the moment, and not to raise.
        """
        self.events.clear()
        result = error = None
        printed = io.StringIO()
        with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(printed):
            warnings.simplefilter("always")
            try:
                result = action()
            except catching as raised:
                error = raised
        kept, shared = None if name == "tracing" else result, {}
        seen = {
            "result": snapshot(kept, shared),
            "hook calls and other events": list(self.events),
            "arguments": snapshot(arguments, shared),
            "module state": snapshot(self.model, shared),
            "further state": snapshot(self.look(self.model), shared),
            "the result of the call before": snapshot(self._earlier, shared),
            "random generators": _generators(),
            "printed text": printed.getvalue(),
            "warnings": [str(each.message) for each in caught if each.category is Remark],
            "settings of the process": _leftovers(),
        }
        self._earlier = kept
        self.moments.append(Moment(name, error, seen, caught))
        return result


def with_backward(result):
    """Backpropagate from each tensor in a result, so that the gradients join the model's state."""
    attached = [each for each in tree_leaves(result) if getattr(each, "requires_grad", False)]
    if attached:
        sum(each.sum() for each in attached).backward()
    return result


# Both sides


def history(build, trace, steps, look=lambda model: None, hooks_root=False):
    """The moments of ``trace(build())`` as it takes some steps, and that traced module.

    A step is an input, or a function of the model and of what runs it. Each module is hooked after
    tracing, the root only if ``hooks_root``.
    """
    seed()
    model = build()
    witness = Witness(model, look)
    runner = witness.observe("tracing", lambda: trace(model))
    witness.watch({path: each for path, each in model.named_modules() if path or hooks_root})
    for number, step in enumerate(steps, 1):
        function, arguments = (
            (step, (model, runner)) if callable(step) else (runner, (step.clone(),))
        )
        witness.observe(
            f"step {number}",
            lambda: with_backward(function(*arguments)),  # noqa: B023 - it is called at once
            () if callable(step) else arguments,
        )
    return witness.moments, runner


def assert_alike(got, want, exact=False):
    """Assert that two sides have had the same moments."""
    for ours, eagers in zip(got, want, strict=True):
        difference = first_difference(eagers.seen, ours.seen, exact)
        assert not difference, f"After {ours.name}, the sides differ in {difference}"


def follow(build, steps, examples=True, look=lambda model: None, **options):
    """Assert that a trace of ``build()`` goes through the steps as in eager, and return it.

    The first step is the example. ``look`` reads further state after each step. The traced side's
    warnings are given again, for the test's filters.
    """
    if examples:
        options.setdefault("example_args", steps[0])
    want, _ = history(build, lambda model: model, steps, look)
    got, traced = history(
        build, lambda model: fxhooks.symbolic_trace(model, **options), steps, look
    )
    for each in (warning for moment in got for warning in moment.warnings):
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    assert_alike(got, want)
    return traced
