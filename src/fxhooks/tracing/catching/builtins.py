"""The built-in functions that ask what a value is, answered for a proxy as they are in eager."""

import typing
from typing import Any

import torch
from torch import fx, nn

from fxhooks.assumptions import facts
from fxhooks.objects import patterns
from fxhooks.objects.patterns import MISSING
from fxhooks.tracing.catching.variables import Variables
from fxhooks.tracing.cpython.frames import Origin, origin_of_class
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.examples.watcher import CannotTry
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.options import AnyFunction
from fxhooks.tracing.tables import LargeTable
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import Recorder


def _tells_tensors_apart(cls: object) -> bool:
    return isinstance(cls, type) and cls is not torch.Tensor and issubclass(cls, torch.Tensor)


class Builtins:
    """Replacements for ``isinstance``, ``type``, ``len`` and their like, in the model's globals.

    The real ones would describe the proxy, or insist on a constant. These answer for the value
    that the proxy stands for, and leave a guard or an assumption behind for each answer that
    another call could change. Given anything but a proxy, each does what the built-in does.
    """

    def __init__(self, recorder: Recorder, variables: Variables, admits_to_tracing: bool) -> None:
        self.admits_to_tracing = admits_to_tracing
        self.session = recorder.session
        self.tree = recorder.tree
        self.decisions = recorder.decisions
        self.recorder = recorder
        self.variables = variables
        self.substitutes = variables.substitutes
        self.ledger = variables.ledger

    def by_name(self) -> dict[str, object]:
        """What to put in the globals of the model's code, by name."""
        patch = self.substitutes.make
        return {
            "isinstance": patch(isinstance, self._isinstance),
            "hasattr": patch(hasattr, self._hasattr),
            "callable": patch(callable, self._callable),
            "len": patch(len, self._len),
            "type": self.substitutes.make_class(type, self._type),
            "getattr": patch(getattr, self._getattr),
            "id": patch(id, self._id),
            "next": self.substitutes.note(self._next(), next),
        }

    def _isinstance(self, value: object, classes: Any) -> bool:
        classes = (
            tuple(map(self.substitutes.original, classes))
            if type(classes) is tuple
            else self.substitutes.original(classes)
        )
        if type(value) is Value:
            return self._is_instance(value, classes)
        answer = isinstance(self.substitutes.original(value), classes)
        path = self.tree.path_of(value)
        if path and classes not in (nn.Module, torch.Tensor, str, int, slice):
            self.ledger.assume(
                path, facts.INSTANCE_OF, patterns.InstanceOf(classes, answer), classes
            )
        return answer

    def _is_instance(self, proxy: Value, classes: Any) -> bool:
        listed = classes if type(classes) is tuple else typing.get_args(classes) or (classes,)
        if fx.Proxy in listed and self.admits_to_tracing:
            self.ledger.has_guessed = True
            return True
        # Subclasses such as nn.Parameter, and legacy classes that stand for a dtype
        is_exact = any(_tells_tensors_apart(each) for each in listed)
        known = proxy.fx_known
        if is_exact and known.origin and known.identity:
            # A weight may be another kind of tensor under `functional_call`, with the same answer.
            answer = self.decisions.log.ask(lambda: isinstance(known.value, classes))
            self.ledger.assume(*known.origin, patterns.InstanceOf(classes, answer), classes)
            return answer
        kind = self.decisions.class_of(proxy, is_exact)
        if known.is_tensor and any(type(each) is type(torch.FloatTensor) for each in listed):
            return self.decisions.answer(proxy, isinstance, classes)
        return issubclass(kind, classes)

    def _hasattr(self, value: object, name: str) -> bool:
        if type(value) is Value:
            known = value.fx_known
            if known.is_mutable:
                return self.decisions.answer(value, hasattr, name)
            kind = self.decisions.class_of(value, False)
            if known.is_tensor and not hasattr(torch.Tensor, name):  # any may be given attributes
                return self.decisions.answer(value, hasattr, name)
            return self.decisions.log.ask(
                lambda: hasattr(known.value if known.is_known else kind, name)
            )
        return self._getattr(value, name, MISSING) is not MISSING

    def _getattr(self, value: object, name: str, *default: object) -> object:
        name = self.decisions.fix(name) if type(name) is Value else name
        if type(value) is Value and default and not self._hasattr(value, name):
            return default[0]
        cls = value if isinstance(value, type) else type(value)
        is_own = origin_of_class(cls) > Origin.TORCH and not isinstance(value, nn.Module)
        if default and is_own and not hasattr(cls, name):  # the class may be given it later
            namespace = facts.AttributesOf(cls, f"{cls.__name__}.{name}")
            self.ledger.assume_variable(facts.GlobalFact(namespace, name, patterns.ABSENT, True))
        return self.session.run(Phase.TRACING, getattr, value, name, *default)

    def _id(self, value: object) -> object:
        if type(value) is not Value:
            return id(value)
        result: Any = self.recorder.record("call_function", id, (value,), {}, is_named=False)
        result.fx_known.from_data, result.fx_known.visible = True, False
        return result

    def _next(self) -> AnyFunction:
        session, watcher = self.session, self.recorder.operands.watcher

        def substitute(iterator: Any, /, *default: object) -> object:
            phase = session.current_phase()
            if phase is Phase.TRACING and type(iterator) is Value:
                return self.recorder.record(
                    "call_function", next, (iterator, *default), {}, unseen=True
                )
            if phase is not Phase.PAUSED and id(iterator) in watcher.sources:
                if phase is Phase.TRACING:
                    session.run(
                        Phase.PAUSED,
                        session.fail,
                        Cause.STATE,
                        "it advances an iterator that it has not made",
                    )
                if not session.quietly(watcher.is_a_copy, iterator):
                    raise CannotTry
            return next(iterator, *default)

        return substitute

    def _type(self, value: object, *rest: Any) -> object:
        if rest:
            return type(value, *rest)
        if type(value) is Value:
            return self.decisions.class_of(value, True)
        path = self.tree.path_of(value)
        # The running module's own class is not assumed, since parametrize swaps it.
        if path and path != self.session.call.path:
            self.ledger.assume(path, facts.CLASS, patterns.OfType(type(value)))
        cls = dict if type(value) is LargeTable else type(self.substitutes.original(value))
        self.variables.use_class(cls)
        return cls

    def _callable(self, value: object) -> bool:
        if type(value) is not Value:
            return callable(value)
        return "__call__" in dir(self.decisions.class_of(value, False))

    def _len(self, value: object) -> object:
        if isinstance(value, torch.Tensor):
            value = self.recorder.operands.lift(value)
        if type(value) is Value and (
            value.fx_known.is_tensor or value.fx_known.stateful or not value.fx_known.is_known
        ):
            return self.recorder.function(len, value)  # a batch size should stay symbolic
        return self.session.run(Phase.TRACING, len, value)
