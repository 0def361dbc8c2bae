"""The functions that a trace must catch, because they never reach a proxy or must stay whole."""

import builtins
import functools
import re
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import einops
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from fxhooks import nesting, torch_private
from fxhooks.graph import effects
from fxhooks.runtime import shims
from fxhooks.runtime.assumptions.facts import AmbientFact
from fxhooks.tracing import evaluation, locations
from fxhooks.tracing.kinds import Knowledge
from fxhooks.tracing.proxies import Value
from fxhooks.tracing.questions import Questions
from fxhooks.tracing.session import Phase
from fxhooks.tracing.state import Source

if TYPE_CHECKING:
    from fxhooks.tracing.run import Trace

_EINOPS = (
    einops.rearrange,
    einops.repeat,
    einops.reduce,
    einops.einsum,
    einops.pack,
    einops.unpack,
)
# Their argument parsers turn a proxy away before any override is asked.
_PICKY = (
    torch.zeros,
    torch.ones,
    torch.empty,
    torch.rand,
    torch.randn,
    torch.finfo,
    torch.iinfo,
    torch.broadcast_shapes,
)
_AMBIENT = {
    id(getattr(torch, name)): name
    for name in (
        "is_grad_enabled",
        "is_inference_mode_enabled",
        "is_autocast_enabled",
        "get_autocast_dtype",
        "get_default_dtype",
    )
}
CACHED = type(functools.cache(len))


class OperationMode(TorchFunctionMode):
    """Sees operations with no proxy among their inputs, which would otherwise become constants."""

    def __init__(self, trace: "Trace") -> None:
        self.trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.trace.session.phase is not Phase.TRACING:
            return func(*args, **(kwargs or {}))
        return self.trace.recorder.torch_function(func, args, kwargs or {})


def _holds(value: Any, cls: type) -> bool:
    return any(isinstance(each, cls) for _, each in nesting.leaves(value))


class Interception:
    def __init__(self, trace: "Trace", autowrap: set[int]) -> None:
        self.trace = trace
        self.session = trace.session
        self.recorder = trace.recorder
        self._autowrap = autowrap | set(map(id, _PICKY))
        self._originals: dict[int, tuple[Any, Any]] = {}
        self._substitutes: dict[int, tuple[Any, Any]] = {}
        self._builtins = {
            **Questions(trace, self).patches(),
            "print": self.patch(print, self._statement(print), silenced=True),
        }

    def install(self) -> None:
        def redirect(function: Any, handler: Callable[..., Any], silenced: bool = False) -> None:
            self.trace.patcher.redirect(function, lambda f: self.patch(f, handler, silenced))

        for function in _EINOPS:
            redirect(function, functools.partial(self.recorder.function, function))
        redirect(einops.parse_shape, self._parse_shape)
        redirect(checkpoint.checkpoint, functools.partial(self._unseen, checkpoint.checkpoint))
        apply = vars(torch.autograd.Function)["apply"]
        patch = self.patch(lambda cls, /, *a, **k: apply.__get__(None, cls)(*a, **k), self._apply)
        self.trace.patcher.set_attribute(torch.autograd.Function, "apply", classmethod(patch))
        redirect(torch_private.check_with, self._check)
        redirect(torch.manual_seed, self._statement(torch.manual_seed), silenced=True)
        for namespace, name in torch_private.fx_wrapped_names():
            original = namespace.get(name, getattr(builtins, name, None))
            is_shim = namespace is vars(shims)
            if original is not None and id(original) not in self._originals and not is_shim:
                self.trace.patcher.set_name(
                    namespace, name, self.patch(original, self._wrapped(original))
                )

    def original(self, value: Any) -> Any:
        """What a patch stands in for; any other value as it is."""
        return self._originals[id(value)][1] if id(value) in self._originals else value

    def note_patch(self, patch: Any, original: Any) -> Any:
        self._originals[id(patch)] = patch, original
        return patch

    def add_builtins(self, namespace: dict[str, Any], names: set[str]) -> None:
        for name in names & self._builtins.keys() - namespace.keys():
            self.trace.patcher.set_name(namespace, name, self._builtins[name])

    def substitute(self, value: Any) -> Any:
        """A patch for ``value`` if it is a function to catch; otherwise ``value`` itself."""
        if (
            not callable(value)
            or id(value) in self._originals
            or isinstance(value, nn.Module | Value)
        ):
            return value
        if id(value) not in self._substitutes:  # one patch for each, so that `is` still works
            self._substitutes[id(value)] = value, self._make_substitute(value)
        return self._substitutes[id(value)][1]

    def _make_substitute(self, value: Any) -> Any:
        if _is_numpy_random(value):
            return self._numpy_random(value)
        if id(value) in self._autowrap:
            return self.patch(value, self._wrapped(value))
        if id(value) in _AMBIENT:
            return self.patch(value, functools.partial(self._ambient, value))
        if value is warnings.warn:
            return self.patch(value, self._statement(value), silenced=True)
        if type(value) is CACHED:
            return self.patch(value, functools.partial(self.cached, value))
        if isinstance(value, torch.jit.ScriptFunction):
            return self.patch(value, functools.partial(self._unseen, value))
        if is_autograd_apply(value):
            return self.patch(value, functools.partial(self._apply, value.__self__))
        return value

    def replace(self, namespace: dict[str, Any], name: str) -> bool:
        """Patch a name if its value is a function to catch, and say whether it is one."""
        patch = self.substitute(namespace[name])
        if patch is not namespace[name]:
            self.trace.patcher.set_name(namespace, name, patch)
        return id(patch) in self._originals

    def patch(self, original: Any, handler: Callable[..., Any], silenced: bool = False) -> Any:
        """A function that is ``handler`` for the traced code, and ``original`` for all other."""
        session = self.session

        def patch(*args: Any, **kwargs: Any) -> Any:
            phase = session.current_phase()
            if phase is Phase.TRACING:
                return session.run(Phase.PAUSED, handler, *args, **kwargs)
            return None if silenced and phase is Phase.EVALUATING else original(*args, **kwargs)

        if not isinstance(original, type):
            functools.update_wrapper(patch, original)
        for name in ("cache_clear", "cache_info", "__self__", "__func__"):
            if hasattr(original, name):
                setattr(patch, name, getattr(original, name))
        return self.note_patch(patch, original)

    def _wrapped(self, function: Any) -> Callable[..., Any]:
        """As ``torch.fx.wrap``: one node if a proxy is passed, and traced through if not."""

        def handler(*args: Any, **kwargs: Any) -> Any:
            if not _holds((args, kwargs), Value):
                return self.session.run(Phase.TRACING, function, *args, **kwargs)
            unseen = not effects.is_library_function(function)
            return self.recorder.record("call_function", function, args, kwargs, unseen=unseen)

        return handler

    def _unseen(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.recorder.record("call_function", function, args, kwargs, unseen=True)

    def _statement(self, function: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.recorder.record(
            "call_function", function, args, kwargs, run=False
        )

    def _apply(self, cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return self.recorder.record("call_method", "apply", (cls, *args), kwargs, unseen=True)

    def _check(self, error_type: type, cond: Any, message: Any) -> None:
        if not isinstance(cond, Value):
            torch_private.check_with(error_type, cond, message)
            return
        text = str(message() if callable(message) else message or f"{locations.here()} failed.")
        self._statement(torch_private.check_with)(error_type, cond, text)

    def _parse_shape(self, x: Any, pattern: str) -> dict[str, Any]:
        # A real dict, so that it can be spread into keyword arguments.
        sizes = self.recorder.function(einops.parse_shape, x, pattern)
        axes = {name: sizes[name] for name in re.findall(r"\b[^\W\d_]\w*", pattern)}
        for size in axes.values():
            known = size.fx_known
            known.kind, known.from_data, known.uncertain = int, False, False
        return axes

    def cached(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a memoised function for real, so that its cache never holds a proxy."""
        if not _holds((args, kwargs), Value):
            result = evaluation.evaluate(self.trace, "call_function", function, args, kwargs, False)
            if not _holds(result, torch.Tensor):
                return result
        return self._unseen(function, *args, **kwargs)

    def _ambient(self, query: Any, /, *args: Any) -> Any:
        args = tuple(self.trace.decisions.fix(a) if isinstance(a, Value) else a for a in args)
        self.trace.decisions.settle()
        node = self.trace.graph.helper(query, *args)
        answer = query(*args)
        known = Knowledge(answer, type(answer), volatile=isinstance(answer, bool))
        if not self.trace.regions.has_switched:
            fact = AmbientFact(_AMBIENT[id(query)], args, known.value)
            known.assume = lambda: self.session.ambient.__setitem__(fact[:2], fact)
        return self.recorder.result(node, known)

    def _numpy_random(self, function: Any) -> Any:
        def patch(*args: Any, **kwargs: Any) -> Any:
            phase = self.session.current_phase()
            if phase is not Phase.PAUSED:
                shared = sys.modules["numpy.random"].random.__self__
                source = Source(getattr(function, "__self__", None) or shared, "constant")
                self.session.run(
                    Phase.PAUSED, self.trace.watcher.watch, source, "NumPy's generator"
                )
            if phase is Phase.TRACING:
                self.session.fail("it draws random numbers from NumPy")
            return function(*args, **kwargs)

        patch.__self__ = getattr(function, "__self__", None)  # type: ignore[attr-defined]
        return self.note_patch(patch, function)


def _is_numpy_random(value: Any) -> bool:
    owner = type(getattr(value, "__self__", None)).__module__
    home = str(getattr(value, "__module__", ""))
    is_constructor = isinstance(value, type) or getattr(value, "__name__", "") == "default_rng"
    return not is_constructor and any(each.startswith("numpy.random") for each in (owner, home))


def is_autograd_apply(value: Any) -> bool:
    owner = getattr(value, "__self__", None)
    is_function = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    return is_function and getattr(value, "__name__", "") == "apply"
