"""Applying the table of rules to the functions that the model calls."""

import builtins
import functools
import logging
import re
import sys
import types
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxhooks import shims
from fxhooks.assumptions.facts import AmbientFact, GlobalFact, ResultOf
from fxhooks.compat import fx_internals
from fxhooks.ir import effects, guards
from fxhooks.objects import nesting, patterns, structures
from fxhooks.tracing.catching import views
from fxhooks.tracing.catching.regions import Regions
from fxhooks.tracing.cpython import frames, purity
from fxhooks.tracing.cpython.patching import Patcher
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.examples import evaluation
from fxhooks.tracing.examples.watcher import CannotTry, Watcher
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.ledger import Ledger
from fxhooks.tracing.options import AnyFunction, Args, Kwargs
from fxhooks.tracing.plan import Plan
from fxhooks.tracing.rules import Treatment, rules
from fxhooks.tracing.substitutes import Substitutes
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import Recorder

_ONLY_ON_PROXIES = (Treatment.NODE_ON_PROXIES, Treatment.NUMBER)
_NUMBERS = (int, float, bool, torch.Size)
_SERVICES = (logging.Logger, torch.Stream, torch.Event)  # each use of one is a node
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
    """Puts a substitute in the place of each function that has a rule in ``tracing/rules.py``.

    A function in Python is caught by swapping its code, so it is caught however it was imported.
    One in C has no code: it is caught by the names that lead to it, for which ``surroundings.py``
    calls ``substitute``. There is one substitute for each original, so ``is`` still works.

    A *service* is an object whose every use becomes a node: a logger, a stream, an event, or
    something that the root uses and the tracer does not understand (``Plan.opaque``).
    """

    def __init__(
        self,
        recorder: Recorder,
        regions: Regions,
        substitutes: Substitutes,
        patcher: Patcher,
        watcher: Watcher,
        ledger: Ledger,
        plan: Plan,
        autowrap: tuple[AnyFunction, ...],
    ) -> None:
        self.session = recorder.session
        self.recorder = recorder
        self.regions = regions
        self.substitutes = substitutes
        self.patcher = patcher
        self.watcher = watcher
        self.ledger = ledger
        self.plan = plan
        self.names = {"apply"}  # of the functions that are caught by name
        self._stand_ins: dict[int, type] = {}
        self._treatments = dict.fromkeys(map(id, autowrap), Treatment.NODE_ON_PROXIES)
        self._made: dict[int, tuple[object, object]] = {}
        self.handlers: dict[Treatment, AnyFunction] = {
            Treatment.NODE: recorder.function,
            Treatment.NODE_ON_PROXIES: self._node_on_proxies,
            Treatment.NUMBER: self._number,
            Treatment.UNSEEN: self._unseen,
            Treatment.STATEMENT: self._statement,
            Treatment.EFFECT: partial(self._effect, False),
            Treatment.COLLECTIVE: partial(self._effect, True),
            Treatment.QUERY: self._query,
            Treatment.CHECK: self._check,
            Treatment.AXES: self._axes,
        }

    def install(self) -> None:
        for treatment, targets in rules():
            for target in targets:
                if treatment is Treatment.REGION:
                    self.regions.catch(target)
                elif isinstance(target, types.FunctionType) and treatment not in _ONLY_ON_PROXIES:
                    self.patcher.redirect(target, partial(self._treat, treatment, target))
                else:
                    self._treatments[id(target)] = treatment
                    if treatment is not Treatment.NUMBER and not isinstance(target, type):
                        self.names.add(target.__name__)
        for _, opaque in self.plan.opaque.values():
            if isinstance(opaque, type) and hasattr(opaque, "__exit__"):
                self.regions.catch_unknown(opaque)
        apply = vars(torch.autograd.Function)["apply"]
        substitute = self.substitutes.make(
            lambda cls, /, *args, **kwargs: apply.__get__(None, cls)(*args, **kwargs), self._apply
        )
        self.patcher.set_attribute(torch.autograd.Function, "apply", classmethod(substitute))
        for namespace, name in fx_internals.fx_wrapped_names():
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
        if value in self.substitutes or isinstance(value, nn.Module | Value):
            return value
        if not (callable(value) or isinstance(value, _SERVICES) or id(value) in self.plan.opaque):
            return value
        if id(value) not in self._made:  # one for each, so that `is` still works
            self._made[id(value)] = value, self._make_substitute(value)
        return self._made[id(value)][1]

    def _make_substitute(self, function: Any) -> object:
        if isinstance(function, _SERVICES):
            return self._service(function, is_silenced=isinstance(function, logging.Logger))
        is_bound = isinstance(function, types.BuiltinFunctionType | types.MethodType)
        if isinstance(function, type) and hasattr(function, "__exit__"):
            return function
        if id(function) in self.plan.opaque or (
            is_bound and id(function.__self__) in self.plan.opaque
        ):
            return self._service(function, is_silenced=False)
        if isinstance(function, type):
            return function
        if id(function) in self._treatments:
            return self._treat(self._treatments[id(function)], function, function)
        if type(function).__name__ == "ufunc":
            return self._treat(Treatment.NUMBER, function, function)
        if _is_numpy_random(function):
            return self._numpy_random(function)
        if type(function) is CACHED:
            return self.substitutes.make(function, partial(self.cached, function))
        if isinstance(function, torch.jit.ScriptFunction):
            return self.substitutes.make(function, partial(self._unseen, function))
        if is_autograd_apply(function):
            return self.substitutes.make(function, partial(self._apply, function.__self__))
        return function

    def stand_in(self, cls: type) -> type | None:
        """The substitute for a class that has a rule. It is only for code that calls the class."""
        if id(cls) in self._treatments and id(cls) not in self._stand_ins:
            handler = partial(self.handlers[self._treatments[id(cls)]], cls)
            self._stand_ins[id(cls)] = self.substitutes.make_class(cls, handler)
        return self._stand_ins.get(id(cls))

    def _service(self, service: object, is_silenced: bool) -> object:
        since = self.plan.opaque.get(id(service), (0, None))[0]

        def record(op: str, target: Any, /, *args: object, **kwargs: object) -> object:
            if self.recorder.builder.serial < since:  # in a prefix that has run, it was not a node
                return self.session.run(Phase.TRACING, evaluation.apply, op, target, args, kwargs)
            if id(service) not in self.watcher.sources:
                self.watcher.note_source(service, None)
            if target == "__enter__":
                return self.regions.open_unknown(service, service)
            if target == "__exit__":
                return self.regions.close_unknown(type(service).__exit__, *args)  # type: ignore[attr-defined]
            is_statement = is_silenced and op == "call_method" and not views.is_a_question(target)
            result = self.recorder.record(
                op,
                target,
                args,
                kwargs,
                unseen=not is_statement,
                run=not is_statement,
                is_named=False,
            )
            if isinstance(result, Value):
                result.fx_known.from_data = result.fx_known.stateful = not is_silenced
            return result

        return self.substitutes.note(
            views.service_view(service, self.session, record, is_silenced), service
        )

    def _number(self, function: AnyFunction, /, *args: object, **kwargs: object) -> object:
        given, call = [each for _, each in nesting.leaves(args)], self.session.call
        proxies = [each.fx_known for each in given if isinstance(each, Value)]
        takes_tensors = function is int or function is float or function is range
        are_numbers = all(isinstance(each, (Value, *_NUMBERS)) for each in given) and all(
            takes_tensors or known.kind in _NUMBERS or structures.is_numpy_scalar(known.value)
            for known in proxies
        )
        is_pinned = (
            self.plan.pins_numbers
            if self.session.in_root
            else call.path in self.session.paths_that_pin_numbers
        )
        if not proxies or kwargs or is_pinned or not are_numbers:
            return self.session.run(Phase.TRACING, function, *args, **kwargs)
        call.has_symbolic_numbers = True
        result = self.recorder.record("call_function", function, args, {}, is_named=False)
        if isinstance(result, Value) and function is not min and function is not max:
            result.fx_known.visible = False  # as a constant is, so that later names do not shift
        return result

    def _treat(self, treatment: Treatment, target: object, original: AnyFunction) -> AnyFunction:
        handler = partial(self.handlers[treatment], target)
        if treatment is Treatment.EFFECT:
            outside = functools.wraps(original)(partial(self._unless_trying, original))
            return self.substitutes.note(self.substitutes.make(outside, handler), original)
        return self.substitutes.make(original, handler, silenced=treatment is Treatment.STATEMENT)

    def _node_on_proxies(self, function: AnyFunction, /, *args: object, **kwargs: object) -> object:
        if not _holds((args, kwargs), Value):
            return self.session.run(Phase.TRACING, function, *args, **kwargs)
        self.recorder.refuse_to_miss_a_device()
        unseen = not effects.is_library_function(function)
        return self.recorder.record("call_function", function, args, kwargs, unseen=unseen)

    def _unseen(self, function: AnyFunction, /, *args: object, **kwargs: object) -> object:
        return self.recorder.record("call_function", function, args, kwargs, unseen=True)

    def _statement(self, function: AnyFunction, /, *args: object, **kwargs: object) -> None:
        self.recorder.record("call_function", function, args, kwargs, run=False)

    def _effect(
        self, run: bool, function: AnyFunction, /, *args: object, **kwargs: object
    ) -> object:
        if "object" in function.__name__:  # it fills a list with objects that nothing can stand for
            failure = self.session.flag(Cause.EFFECT, f"it calls {function.__name__}()")
            failure.needs_own_forward = True
            raise failure
        self.recorder.evaluator.has_skipped |= not run
        return self.recorder.record("call_function", function, args, kwargs, unseen=True, run=run)

    def _unless_trying(self, function: AnyFunction, /, *args: object, **kwargs: object) -> object:
        if self.session.current_phase() is Phase.EVALUATING:
            raise CannotTry
        return function(*args, **kwargs)

    def _apply(self, cls: type, /, *args: object, **kwargs: object) -> object:
        return self.recorder.record("call_method", "apply", (cls, *args), kwargs, unseen=True)

    def _check(self, check: AnyFunction, error_type: type, cond: object, message: object) -> None:
        if not isinstance(cond, Value):
            check(error_type, cond, message)
            return
        if callable(message):
            message = self.session.run(Phase.TRACING, message)
        self._statement(guards.check, error_type, cond, str(message or f"{frames.here()} failed."))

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
            evaluate = self.recorder.evaluator.evaluate
            outcome = evaluate("call_function", _without_effects, (function, args, kwargs), {})
            if outcome is not None and not _holds(outcome.value, torch.Tensor):
                if not _holds(args, nn.Module):  # the cache may be cleared, and then say otherwise
                    call = ResultOf(function, args, kwargs, f"{function.__name__}()")
                    pattern = patterns.describe(outcome.value, self.recorder.tree.path_of)
                    self.ledger.assume_variable(GlobalFact(call, "", pattern, True))
                return outcome.value
        return self._unseen(function, *args, **kwargs)

    def _query(self, query: AnyFunction, /, *args: object) -> object:
        decisions, builder = self.recorder.decisions, self.recorder.builder
        args = tuple(decisions.fix(each) if isinstance(each, Value) else each for each in args)
        decisions.settle()
        answer = decisions.log.ask(lambda: query(*args))
        known = Knowledge(answer, type(answer))
        # Before any region or branch, the answer is the one that the entry check would get.
        if not (self.regions.switches or decisions.branching.has_branched):
            fact = AmbientFact(query.__name__, args, answer)
            known.assume = partial(self.ledger.assume_ambient, fact)
        return self.recorder.present(builder.proxy(builder.helper(query, *args), known))

    def _numpy_random(self, function: AnyFunction) -> AnyFunction:
        owner = getattr(function, "__self__", None)

        def substitute(*args: object, **kwargs: object) -> object:
            phase = self.session.current_phase()
            if phase is not Phase.PAUSED:
                generator = owner or sys.modules["numpy.random"].random.__self__
                self.session.run(Phase.PAUSED, self.watcher.watch, generator, "NumPy's generator")
            if phase is Phase.TRACING:
                failure = self.session.flag(Cause.EFFECT, "it draws random numbers from NumPy")
                failure.opaque = function
                raise failure
            return function(*args, **kwargs)

        vars(substitute)["__self__"] = owner
        return self.substitutes.note(substitute, function)


def _without_effects(function: AnyFunction, args: Args, kwargs: Kwargs) -> object:
    """Call a function, but stop it before a write to a file or the like.

    Its writes to Python's state stay, unlike a leaf's: a cache would never let them happen again.
    """

    def watch(frame: types.FrameType, event: str, callee: Any) -> None:
        if event == "c_call" and purity.is_irreversible(callee, frame):
            raise CannotTry

    sys.setprofile(watch)
    try:
        return function(*args, **kwargs)
    finally:
        sys.setprofile(None)


def _holds(value: object, cls: type) -> bool:
    return any(isinstance(each, cls) for _, each in nesting.leaves(value))


def _is_numpy_random(value: object) -> bool:
    owner = str(type(getattr(value, "__self__", None)).__module__)
    home = str(getattr(value, "__module__", ""))
    is_constructor = isinstance(value, type) or getattr(value, "__name__", "") == "default_rng"
    return not is_constructor and any(each.startswith("numpy.random") for each in (owner, home))


def is_autograd_apply(value: object) -> bool:
    owner = getattr(value, "__self__", None)
    is_function = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    return is_function and getattr(value, "__name__", "") == "apply"
