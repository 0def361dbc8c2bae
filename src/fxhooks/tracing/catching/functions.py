"""Applying the table of rules to the functions that the model calls."""

import builtins
import functools
import inspect
import re
import sys
import types
from functools import partial
from typing import Any

import torch
from torch import nn

from fxhooks import shims
from fxhooks.assumptions.facts import AmbientFact, GlobalFact, ResultOf
from fxhooks.compat import fx_internals
from fxhooks.ir import effects, guards
from fxhooks.objects import nesting, patterns, structures
from fxhooks.tracing.catching.regions import Regions
from fxhooks.tracing.catching.services import SERVICES, service_view
from fxhooks.tracing.cpython import frames, purity
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.examples.sandbox import CannotTry
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.options import AnyFunction, Args, Kwargs
from fxhooks.tracing.rules import Treatment, rules
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import RecorderClient

_ONLY_ON_PROXIES = (Treatment.NODE_ON_PROXIES, Treatment.NUMBER)
_NUMBERS = (int, float, bool, torch.Size)
CACHED = type(functools.cache(len))


class Functions(RecorderClient):
    """Puts a substitute in the place of each function that has a rule in ``tracing/rules.py``.

    A function in Python is caught by swapping its code, so it is caught however it was imported.
    One in C has no code: it is caught by the names that lead to it, for which ``surroundings.py``
    calls ``substitute``. There is one substitute for each original, so ``is`` still works.

    Attributes:
        names: the ``__name__`` of each function that is caught by name.
    """

    def __init__(self, regions: Regions) -> None:
        super().__init__(regions.recorder)
        self.regions, self.substitutes = regions, regions.recorder.substitutes
        self.names = {"apply"}
        self._treatments = dict.fromkeys(map(id, self.options.autowrap), Treatment.NODE_ON_PROXIES)
        self._made: dict[int, tuple[object, object]] = {}
        self._stand_ins: dict[int, type] = {}

    def install(self, record_checkpoint: AnyFunction) -> None:
        self._record_checkpoint, patcher = record_checkpoint, self.session.patcher
        for treatment, targets in rules():
            for target in targets:
                if treatment is Treatment.REGION:
                    self.regions.catch(target)
                elif isinstance(target, types.FunctionType) and treatment not in _ONLY_ON_PROXIES:
                    patcher.redirect(target, partial(self._treated, treatment, target))
                else:
                    self._treatments[id(target)] = treatment
                    if treatment is not Treatment.NUMBER and not isinstance(target, type):
                        self.names.add(target.__name__)
        apply = vars(torch.autograd.Function)["apply"]
        substitute: Any = self.substitutes.make(
            lambda cls, /, *args, **kwargs: apply.__get__(None, cls)(*args, **kwargs), self._apply
        )
        patcher.set_attribute(torch.autograd.Function, "apply", classmethod(substitute))
        for namespace, name in fx_internals.fx_wrapped_names():
            found = namespace.get(name, getattr(builtins, name, None))
            if found is not None and found not in self.substitutes and namespace is not vars(shims):
                patcher.set_name(namespace, name, self._treated(Treatment.NODE_ON_PROXIES, found))

    def substitute(self, value: object) -> object:
        """A substitute for ``value`` if it is something to catch; otherwise ``value`` itself."""
        if id(value) not in self._made:
            is_own = value in self.substitutes or isinstance(value, nn.Module | Value)
            self._made[id(value)] = value, value if is_own else self._make_substitute(value)
        return self._made[id(value)][1]

    def _make_substitute(self, value: Any) -> object:
        opaque, make = self.plan.opaque, self.substitutes.make
        is_bound = isinstance(value, types.BuiltinFunctionType | types.MethodType)
        is_opaque = id(value) in opaque or (is_bound and id(value.__self__) in opaque)
        if generator := _numpy_generator_of(value):
            self.watcher.watch(generator, "NumPy's generator")
        if isinstance(value, type) and (hasattr(value, "__exit__") or not is_opaque):
            return value
        if is_opaque or isinstance(value, SERVICES):
            return self.substitutes.note(service_view(value, self.regions), value)
        if id(value) in self._treatments or type(value).__name__ == "ufunc":
            return self._treated(self._treatments.get(id(value), Treatment.NUMBER), value)
        if generator:
            reason, fail = "it draws random numbers from NumPy", self.session.fail
            return make(value, lambda *_, **__: fail(Cause.EFFECT, reason, opaque=value))
        if type(value) is CACHED:
            return make(value, partial(self.cached, value))
        if isinstance(value, torch.jit.ScriptFunction):
            return self._treated(Treatment.UNSEEN, value)
        if is_autograd_apply(value):
            return make(value, partial(self._apply, value.__self__))
        return value

    def stand_in(self, cls: Any) -> type | None:
        """The substitute for a class that has a rule. It is only for code that calls the class."""
        if id(cls) in self._treatments and id(cls) not in self._stand_ins and inspect.isclass(cls):
            handler = partial(self._handle, self._treatments[id(cls)], cls)
            self._stand_ins[id(cls)] = self.substitutes.make_class(cls, handler)
        return self._stand_ins.get(id(cls))

    def _treated(self, treatment: Treatment, target: Any, body: Any = None) -> AnyFunction:
        """The substitute for ``target``. If its code is swapped, ``body`` has the old code."""
        on_examples = {Treatment.STATEMENT: _do_nothing, Treatment.EFFECT: _refuse}.get(treatment)
        handler = partial(self._handle, treatment, target)
        return self.substitutes.make(body or target, handler, on_examples)

    def _handle(self, treatment: Treatment, function: Any, /, *args: Any, **kwargs: Any) -> object:
        """What a call does while the model runs on proxies. ``Treatment`` explains each case."""
        record = partial(self.recorder.record, "call_function", function, args, kwargs)
        match treatment:
            case Treatment.NODE | Treatment.UNSEEN:
                return record(unseen=treatment is Treatment.UNSEEN)
            case Treatment.NODE_ON_PROXIES if _holds((args, kwargs), Value):
                self.recorder.refuse_to_miss_a_device()
                return record(unseen=not effects.is_library_function(function))
            case Treatment.NUMBER if not kwargs and self._stays_symbolic(function, args):
                self.session.call.has_symbolic_numbers = True
                result = record(is_named=False)
                if isinstance(result, Value) and function is not min and function is not max:
                    result.fx_known.visible = False  # as a constant is, so that no name shifts
                return result
            case Treatment.CHECKPOINT:
                return self._record_checkpoint(function, *args, **kwargs)
            case Treatment.STATEMENT:
                return record(run=False)
            case Treatment.EFFECT:
                self.recorder.evaluator.has_skipped = True
                return record(unseen=True, run=False)
            case Treatment.COLLECTIVE:
                if "object" in (name := function.__name__):  # no proxy can stand for what it gets
                    self.session.fail(Cause.EFFECT, f"it calls {name}()", needs_own_forward=True)
                return record(unseen=True)
            case Treatment.QUERY:
                return self._query(function, (*args, *kwargs.values()))  # each takes one at most
            case Treatment.CHECK:
                return self._check(function, *args, **kwargs)
            case Treatment.AXES:
                return self._axes(function, *args, **kwargs)
        return self.session.run(Phase.TRACING, function, *args, **kwargs)

    def _stays_symbolic(self, function: AnyFunction, args: Args) -> bool:
        """Whether a function of numbers is given a proxy, and nothing but numbers."""
        session, given = self.session, [each for _, each in nesting.leaves(args)]
        proxies = [each.fx_known for each in given if isinstance(each, Value)]
        takes_tensors = function is int or function is float or function is range
        are_numbers = all(isinstance(each, (Value, *_NUMBERS)) for each in given) and all(
            takes_tensors or known.kind in _NUMBERS or structures.is_numpy_scalar(known.value)
            for known in proxies
        )
        pinned = session.paths_that_pin_numbers
        is_pinned = self.plan.pins_numbers if session.in_root else session.call.path in pinned
        return bool(proxies) and are_numbers and not is_pinned

    def _apply(self, cls: type, /, *args: object, **kwargs: object) -> object:
        return self.recorder.record("call_method", "apply", (cls, *args), kwargs, unseen=True)

    def _check(self, check: AnyFunction, error_type: type, cond: object, message: Any) -> object:
        if not isinstance(cond, Value):
            return check(error_type, cond, message)
        text = self.session.run(Phase.TRACING, message) if callable(message) else message
        text = str(text or f"{frames.here()} failed.")
        return self._handle(Treatment.STATEMENT, guards.check, error_type, cond, text)

    def _axes(self, parse_shape: AnyFunction, x: object, pattern: str) -> dict[str, Value]:
        # A real dict, so that it can be spread into keyword arguments.
        sizes = self.recorder.function(parse_shape, x, pattern)
        axes = {name: sizes[name] for name in re.findall(r"\b[^\W\d_]\w*", pattern)}
        for known in (size.fx_known for size in axes.values()):
            known.kind, known.from_data, known.uncertain = int, False, False
        return axes

    def _query(self, query: AnyFunction, args: Args) -> object:
        args = tuple(self.decisions.fix(each) if isinstance(each, Value) else each for each in args)
        self.decisions.settle()
        answer = self.log.ask(lambda: query(*args))
        known = Knowledge(answer, type(answer))
        # Before any region or branch, the answer is the one that the entry check would get.
        if not (self.regions.switches or self.decisions.branching.has_branched):
            fact = AmbientFact(query.__name__, args, answer)
            known.assume = partial(self.ledger.assume_ambient, fact)
        return self.recorder.present(self.builder.proxy(self.builder.helper(query, *args), known))

    def cached(self, function: AnyFunction, /, *args: object, **kwargs: object) -> object:
        """Call a memoised function for real, so that its cache never holds a proxy."""
        if not _holds((args, kwargs), Value):
            evaluate = self.recorder.evaluator.evaluate
            outcome = evaluate("call_function", _without_effects, (function, args, kwargs), {})
            if outcome is not None and not _holds(outcome.value, torch.Tensor):
                if not _holds(args, nn.Module):  # the cache may be cleared, and then say otherwise
                    call = ResultOf(function, args, kwargs, f"{function.__name__}()")
                    pattern = patterns.describe(outcome.value, self.tree.path_of)
                    self.ledger.assume_variable(GlobalFact(call, "", pattern, True))
                return outcome.value
        return self._handle(Treatment.UNSEEN, function, *args, **kwargs)


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


def _refuse(*args: object, **kwargs: object) -> None:
    raise CannotTry


def _without_effects(function: AnyFunction, args: Args, kwargs: Kwargs) -> object:
    """Call a function, but stop it before a write to a file or the like.

    Its writes to Python's state stay, unlike a leaf's: a cache would never let them happen again.
    """

    def watch(frame: types.FrameType, event: str, callee: Any) -> None:
        if event == "c_call" and purity.is_irreversible(callee, frame):
            raise CannotTry
        if event == "call" and frames.is_the_models(frame) and _names_something_unwatchable(frame):
            raise CannotTry

    sys.setprofile(watch)
    try:
        return function(*args, **kwargs)
    finally:
        sys.setprofile(None)


def _names_something_unwatchable(frame: types.FrameType) -> bool:
    """Whether a function's variables, or the attributes that it names, hold such a value."""
    code, outer = frame.f_code, frame.f_builtins | frame.f_globals
    named = [*frame.f_locals.items(), *((k, outer[k]) for k in code.co_names if k in outer)]
    seen = set()
    for name, value in named:  # the list grows by the attributes of each value
        if purity.is_unwatchable_to(code, name, value):
            return True
        if id(value) not in seen:
            seen.add(id(value))
            attributes = getattr(value, "__dict__", {})
            named += [(each, attributes[each]) for each in code.co_names if each in attributes]
    return bool(purity.unreported_write(frame))


def _holds(value: object, cls: type) -> bool:
    return any(isinstance(each, cls) for _, each in nesting.leaves(value))


def _numpy_generator_of(function: Any) -> object:
    """The generator that a function of ``numpy.random`` draws from; ``None`` for anything else."""
    if not inspect.isroutine(function) or getattr(function, "__name__", "") == "default_rng":
        return None
    owner = getattr(function, "__self__", None)
    homes = type(owner).__module__, getattr(function, "__module__", "")
    is_numpys = any(str(each).startswith("numpy.random") for each in homes)
    return is_numpys and (owner or sys.modules["numpy.random"].random.__self__)


def is_autograd_apply(value: object) -> bool:
    owner = getattr(value, "__self__", None)
    is_function = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    return is_function and getattr(value, "__name__", "") == "apply"
