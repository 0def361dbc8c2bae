"""The built-in functions that ask what a value is, answered for a proxy as they are in eager."""

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.assumptions.facts import CLASS, INSTANCE_OF
from fxhooks.tracing.proxies import Value
from fxhooks.tracing.session import Phase

if TYPE_CHECKING:
    from fxhooks.tracing.interception import Interception
    from fxhooks.tracing.run import Trace


class Questions:
    def __init__(self, trace: "Trace", interception: "Interception") -> None:
        self.trace = trace
        self.session = trace.session
        self.interception = interception

    def patches(self) -> dict[str, Any]:
        """What to put in the globals of the model's code, by name."""
        patch = self.interception.patch
        return {
            "isinstance": patch(isinstance, self._isinstance),
            "hasattr": patch(hasattr, self._hasattr),
            "callable": patch(callable, self._callable),
            "len": patch(len, self._len),
            "type": self._type_patch(),
        }

    def _isinstance(self, value: Any, classes: Any) -> bool:
        classes = (
            tuple(map(self.interception.original, classes))
            if type(classes) is tuple
            else self.interception.original(classes)
        )
        if type(value) is Value:
            return self.trace.decisions.is_instance(value, classes)
        answer = isinstance(value, classes)
        path = self.trace.tree.path_of(value)
        if path and classes not in (nn.Module, torch.Tensor, str, int, slice):
            self.session.assume(path, INSTANCE_OF, patterns.InstanceOf(classes, answer), classes)
        return answer

    def _hasattr(self, value: Any, name: str) -> bool:
        if type(value) is Value:
            return self.trace.decisions.has_attribute(value, name)
        return bool(self.session.run(Phase.TRACING, hasattr, value, name))

    def _type_patch(self) -> Any:
        """A stand-in for ``type`` that answers for proxies, and is still usable as a class."""
        call = self.interception.patch(type, self._type)

        class Meta(type):
            def __call__(cls, *args: Any, **kwargs: Any) -> Any:
                if len(args) == 3 and "__module__" not in args[2]:  # or it would be this module
                    home = sys._getframe(1).f_globals.get("__name__")
                    args = (*args[:2], {**args[2], "__module__": home})
                return call(*args, **kwargs)

            def __instancecheck__(cls, value: Any) -> bool:
                return isinstance(value, type)

            def __subclasscheck__(cls, other: type) -> bool:
                return issubclass(other, type)

        return self.interception.note_patch(Meta("type", (type,), {}), type)

    def _type(self, value: Any, *rest: Any) -> Any:
        if rest:
            return type(value, *rest)
        if type(value) is Value:
            self.trace.decisions.is_instance(value, torch.Tensor)
            known = value.fx_known
            return type(known.value) if known.is_known else known.kind
        path = self.trace.tree.path_of(value)
        # The running module's own class is not assumed, since parametrize swaps it.
        if path and path != self.session.frame.path:
            self.session.assume(path, CLASS, patterns.OfType(type(value)))
        return type(value)

    def _callable(self, value: Any) -> bool:
        if type(value) is not Value:
            return callable(value)
        known = value.fx_known
        self.trace.decisions.is_instance(value, torch.Tensor)
        return callable(known.value) if known.is_known else False

    def _len(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = self.trace.lowering.lift(value)
        if type(value) is Value and (value.fx_known.is_tensor or not value.fx_known.is_known):
            return self.trace.recorder.function(
                len, value
            )  # a batch size, which should stay symbolic
        return self.session.run(Phase.TRACING, len, value)
