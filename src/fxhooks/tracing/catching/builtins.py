"""The built-in functions that ask what a value is, answered for a proxy as they are in eager."""

import builtins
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
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.tables import LargeTable
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import Recorder, RecorderClient


class Builtins(RecorderClient):
    """Replacements for ``isinstance``, ``type``, ``len`` and their like, in the model's globals.

    The real ones would describe the proxy, or insist on a constant. These answer for the value
    that the proxy stands for, and leave a guard or an assumption behind for each answer that
    another call could change. Given anything but a proxy, each does what the built-in does.
    """

    def __init__(self, recorder: Recorder, variables: Variables) -> None:
        super().__init__(recorder)
        self.variables = variables
        self.substitutes = variables.substitutes

    def by_name(self) -> dict[str, Any]:
        """What to put in the globals of the model's code, by name."""
        names = "isinstance", "hasattr", "getattr", "callable", "len", "id", "next"
        make = self.substitutes.make
        found = {name: make(getattr(builtins, name), getattr(self, f"_{name}")) for name in names}
        return found | {"type": self.substitutes.make_class(type, self._type)}

    def _isinstance(self, value: object, classes: Any) -> bool:
        original = self.substitutes.original
        classes = tuple(map(original, classes)) if type(classes) is tuple else original(classes)
        if type(value) is Value:
            return self._is_instance(value, classes)
        answer, path = isinstance(original(value), classes), self.tree.path_of(value)
        if path and classes not in (nn.Module, torch.Tensor, str, int, slice):
            pattern = patterns.InstanceOf(classes, answer)
            self.ledger.assume(path, facts.INSTANCE_OF, pattern, classes)
        return answer

    def _is_instance(self, proxy: Value, classes: Any) -> bool:
        listed = classes if type(classes) is tuple else typing.get_args(classes) or (classes,)
        if fx.Proxy in listed and self.options.admits_to_tracing:
            self.ledger.has_guessed = True
            return True
        # Subclasses such as nn.Parameter, and legacy classes that stand for a dtype
        known, others = proxy.fx_known, (each for each in listed if each is not torch.Tensor)
        is_exact = any(isinstance(each, type) and issubclass(each, torch.Tensor) for each in others)
        if is_exact and known.origin and known.identity:
            # A weight may be another kind of tensor under `functional_call`, with the same answer.
            answer = self.log.ask(lambda: isinstance(known.value, classes))
            self.ledger.assume(*known.origin, patterns.InstanceOf(classes, answer), classes)
            return answer
        kind = self.decisions.class_of(proxy, is_exact)
        if known.is_tensor and any(type(each) is type(torch.FloatTensor) for each in listed):
            return self.decisions.answer(proxy, isinstance, classes)
        return issubclass(kind, classes)

    def _hasattr(self, value: object, name: str) -> bool:
        if type(value) is not Value:
            return self._getattr(value, name, MISSING) is not MISSING
        known = value.fx_known
        kind = None if known.is_mutable else self.decisions.class_of(value, False)
        # Any tensor may be given attributes.
        if kind is None or (known.is_tensor and not hasattr(torch.Tensor, name)):
            return self.decisions.answer(value, hasattr, name)
        return self.log.ask(lambda: hasattr(known.value if known.is_known else kind, name))

    def _getattr(self, value: object, name: str, *default: object) -> object:
        name = self.decisions.fix(name) if type(name) is Value else name
        if type(value) is Value and default and not self._hasattr(value, name):
            return default[0]
        if not isinstance(value, nn.Module):  # whose attributes are judged as they are read
            self.variables.refuse_hidden_state(name)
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

    def _next(self, iterator: Any, /, *default: object) -> object:
        if type(iterator) is Value:
            given = iterator, *default
            return self.recorder.record("call_function", next, given, {}, unseen=True)
        if id(iterator) in self.watcher.sources:
            self.session.fail(Cause.STATE, "it advances an iterator that it has not made")
        return self.session.run(Phase.TRACING, next, iterator, *default)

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
            value = self.operands.lift(value)
        known = value.fx_known if type(value) is Value else None
        if known and (known.is_tensor or known.stateful or not known.is_known):
            return self.recorder.function(len, value)  # a batch size should stay symbolic
        return self.session.run(Phase.TRACING, len, value)
