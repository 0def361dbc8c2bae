"""Applying the table of rules to the functions that the model calls."""

import builtins
import functools
import re
import sys
import types
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxhooks import nesting, torch_private
from fxhooks.graph import effects
from fxhooks.runtime import shims
from fxhooks.runtime.assumptions.facts import AmbientFact
from fxhooks.tracing.catching.regions import Regions
from fxhooks.tracing.cpython import frames
from fxhooks.tracing.cpython.patching import Patcher
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.examples.watcher import Watcher
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.ledger import Ledger
from fxhooks.tracing.options import AnyFunction, Args, Kwargs
from fxhooks.tracing.rules import Treatment, rules
from fxhooks.tracing.substitutes import Substitutes
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import Recorder

CACHED = type(functools.cache(len))


class OperationMode(TorchFunctionMode):
    """Sees operations with no proxy among their inputs, which would otherwise become constants."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(
        self, func: AnyFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if self.recorder.session.phase is not Phase.TRACING:
            return func(*args, **(kwargs or {}))
        return self.recorder.torch_function(func, args, kwargs or {})


class Functions:
    """A function in Python is caught by its code; any other, by the names that lead to it."""

    def __init__(
        self,
        recorder: Recorder,
        regions: Regions,
        substitutes: Substitutes,
        patcher: Patcher,
        watcher: Watcher,
        ledger: Ledger,
        autowrap: tuple[AnyFunction, ...],
    ) -> None:
        self.session = recorder.session
        self.recorder = recorder
        self.regions = regions
        self.substitutes = substitutes
        self.patcher = patcher
        self.watcher = watcher
        self.ledger = ledger
        self._treatments = dict.fromkeys(map(id, autowrap), Treatment.NODE_ON_PROXIES)
        self._made: dict[int, tuple[object, object]] = {}
        self._handlers: dict[Treatment, AnyFunction] = {
            Treatment.NODE: recorder.function,
            Treatment.NODE_ON_PROXIES: self._node_on_proxies,
            Treatment.UNSEEN: self._unseen,
            Treatment.STATEMENT: self._statement,
            Treatment.QUERY: self._query,
            Treatment.CHECK: self._check,
            Treatment.AXES: self._axes,
        }

    def install(self) -> None:
        for treatment, targets in rules():
            for target in targets:
                if treatment is Treatment.REGION:
                    self.regions.catch(target)
                elif (
                    isinstance(target, types.FunctionType)
                    and treatment is not Treatment.NODE_ON_PROXIES
                ):
                    self.patcher.redirect(target, partial(self._treat, treatment, target))
                else:
                    self._treatments[id(target)] = treatment
        apply = vars(torch.autograd.Function)["apply"]
        substitute = self.substitutes.make(
            lambda cls, /, *args, **kwargs: apply.__get__(None, cls)(*args, **kwargs), self._apply
        )
        self.patcher.set_attribute(torch.autograd.Function, "apply", classmethod(substitute))
        for namespace, name in torch_private.fx_wrapped_names():
            original = namespace.get(name, getattr(builtins, name, None))
            if (
                original is not None
                and original not in self.substitutes
                and namespace is not vars(shims)
            ):
                substitute = self._treat(Treatment.NODE_ON_PROXIES, original, original)
                self.patcher.set_name(namespace, name, substitute)

    def substitute(self, value: object) -> object:
        """A substitute for ``value`` if it is a function to catch; otherwise ``value`` itself."""
        if not callable(value) or value in self.substitutes or isinstance(value, nn.Module | Value):
            return value
        if id(value) not in self._made:  # one for each, so that `is` still works
            self._made[id(value)] = value, self._make_substitute(value)
        return self._made[id(value)][1]

    def _make_substitute(self, function: Any) -> object:
        if id(function) in self._treatments:
            return self._treat(self._treatments[id(function)], function, function)
        if _is_numpy_random(function):
            return self._numpy_random(function)
        if type(function) is CACHED:
            return self.substitutes.make(function, partial(self.cached, function))
        if isinstance(function, torch.jit.ScriptFunction):
            return self._treat(Treatment.UNSEEN, function, function)
        if is_autograd_apply(function):
            return self.substitutes.make(function, partial(self._apply, function.__self__))
        return function

    def _treat(self, treatment: Treatment, target: object, original: AnyFunction) -> AnyFunction:
        handler = partial(self._handlers[treatment], target)
        return self.substitutes.make(original, handler, silenced=treatment is Treatment.STATEMENT)

    def _node_on_proxies(self, function: AnyFunction, /, *args: object, **kwargs: object) -> object:
        if not _holds((args, kwargs), Value):
            return self.session.run(Phase.TRACING, function, *args, **kwargs)
        unseen = not effects.is_library_function(function)
        return self.recorder.record("call_function", function, args, kwargs, unseen=unseen)

    def _unseen(self, function: AnyFunction, /, *args: object, **kwargs: object) -> object:
        return self.recorder.record("call_function", function, args, kwargs, unseen=True)

    def _statement(self, function: AnyFunction, /, *args: object, **kwargs: object) -> None:
        self.recorder.record("call_function", function, args, kwargs, run=False)

    def _apply(self, cls: type, /, *args: object, **kwargs: object) -> object:
        return self.recorder.record("call_method", "apply", (cls, *args), kwargs, unseen=True)

    def _check(self, check: AnyFunction, error_type: type, cond: object, message: object) -> None:
        if not isinstance(cond, Value):
            check(error_type, cond, message)
            return
        text = str(message() if callable(message) else message or f"{frames.here()} failed.")
        self._statement(check, error_type, cond, text)

    def _axes(self, parse_shape: AnyFunction, x: object, pattern: str) -> dict[str, Value]:
        # A real dict, so that it can be spread into keyword arguments.
        sizes = self.recorder.function(parse_shape, x, pattern)
        axes = {name: sizes[name] for name in re.findall(r"\b[^\W\d_]\w*", pattern)}
        for size in axes.values():
            known = size.fx_known
            known.kind, known.from_data, known.uncertain = int, False, False
        return axes

    def cached(self, function: AnyFunction, /, *args: object, **kwargs: object) -> object:
        """Call a memoised function for real, so that its cache never holds a proxy."""
        if not _holds((args, kwargs), Value):
            outcome = self.recorder.evaluator.evaluate("call_function", function, args, kwargs)
            if outcome is not None and not _holds(outcome.value, torch.Tensor):
                return outcome.value
        return self._unseen(function, *args, **kwargs)

    def _query(self, query: AnyFunction, /, *args: object) -> object:
        decisions, builder = self.recorder.decisions, self.recorder.builder
        args = tuple(decisions.fix(each) if isinstance(each, Value) else each for each in args)
        decisions.settle()
        answer = decisions.log.ask(lambda: query(*args))
        known = Knowledge(answer, type(answer))
        # Until then, the answer is what it was at the entry check.
        if not (self.regions.switches or decisions.branching.has_branched):
            fact = AmbientFact(query.__name__, args, answer)
            known.assume = partial(self.ledger.assume_ambient, fact)
        return decisions.present(builder.proxy(builder.helper(query, *args), known))

    def _numpy_random(self, function: AnyFunction) -> AnyFunction:
        owner = getattr(function, "__self__", None)

        def substitute(*args: object, **kwargs: object) -> object:
            phase = self.session.current_phase()
            if phase is not Phase.PAUSED:
                generator = owner or sys.modules["numpy.random"].random.__self__
                self.session.run(Phase.PAUSED, self.watcher.watch, generator, "NumPy's generator")
            if phase is Phase.TRACING:
                self.session.fail(Cause.EFFECT, "it draws random numbers from NumPy")
            return function(*args, **kwargs)

        vars(substitute)["__self__"] = owner
        return self.substitutes.note(substitute, function)


def _holds(value: object, cls: type) -> bool:
    return any(isinstance(each, cls) for _, each in nesting.leaves(value))


def _is_numpy_random(value: object) -> bool:
    owner = type(getattr(value, "__self__", None)).__module__
    home = str(getattr(value, "__module__", ""))
    is_constructor = isinstance(value, type) or getattr(value, "__name__", "") == "default_rng"
    return not is_constructor and any(each.startswith("numpy.random") for each in (owner, home))


def is_autograd_apply(value: object) -> bool:
    owner = getattr(value, "__self__", None)
    is_function = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    return is_function and getattr(value, "__name__", "") == "apply"
