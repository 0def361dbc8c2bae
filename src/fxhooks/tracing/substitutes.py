"""Functions that stand in for others while the model is traced."""

import functools
import inspect
import sys
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import fx

from fxhooks.assumptions.facts import ORIGINAL
from fxhooks.tracing.cpython.profile import EVALUATING, PAUSED, TRACING
from fxhooks.tracing.options import AnyFunction
from fxhooks.tracing.session import Session

Substitute = TypeVar("Substitute")
_MEMBERS = (  # what the model may read of a method, a memoised function or a ufunc of NumPy
    *("__self__", "__func__", "cache_parameters", "cache_clear", "cache_info"),
    *("reduce", "accumulate", "reduceat", "outer", "at", "nin", "nout"),
)


class Substitutes:
    """The registry of stand-ins, each with the original that it stands for.

    The model's code can hand a substitute on as a value. Whatever compares, assumes or stores
    such a value must first map it back with ``original``, so that no graph ever holds a substitute.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self._originals: dict[int, tuple[object, object]] = {}

    def __contains__(self, value: object) -> bool:
        return id(value) in self._originals

    def original(self, value: object) -> object:
        """What a substitute stands in for; any other value as it is."""
        return self._originals[id(value)][1] if id(value) in self._originals else value

    def note(self, substitute: Substitute, original: object) -> Substitute:
        self._originals[id(substitute)] = substitute, original
        if isinstance(substitute, FunctionType):
            setattr(substitute, ORIGINAL, original)
        return substitute

    def make(
        self, original: AnyFunction, handler: AnyFunction, on_examples: AnyFunction | None = None
    ) -> AnyFunction:
        """A function that is ``handler`` for the traced code, and ``original`` for all other.

        Args:
            on_examples: takes the place of ``original`` while a leaf runs on example values.
        """
        session = self.session

        def substitute(*args: object, **kwargs: object) -> object:
            phase = session.current_phase()
            if phase is TRACING:
                return session.run(PAUSED, handler, *args, **kwargs)
            if on_examples is not None and phase is EVALUATING:
                return on_examples(*args, **kwargs)
            return original(*args, **kwargs)

        if not isinstance(original, type):
            functools.update_wrapper(substitute, original)
        for name in filter(functools.partial(hasattr, original), _MEMBERS):
            setattr(substitute, name, getattr(original, name))
        return self.note(substitute, original)

    def make_class(self, original: type, handler: AnyFunction) -> type:
        """As ``make``, for a class. Other threads see it too, so ``isinstance`` must still work."""
        call = self.make(original, handler)

        class Meta(type):
            def __call__(cls, *args: Any, **kwargs: object) -> object:
                if original is type and len(args) == 3 and "__module__" not in args[2]:
                    home = sys._getframe(1).f_globals.get("__name__")  # or it would be this one
                    args = (*args[:2], {**args[2], "__module__": home})
                return call(*args, **kwargs)

            def __instancecheck__(cls, value: object) -> bool:
                return isinstance(value, original)

            def __subclasscheck__(cls, other: type) -> bool:
                return issubclass(other, original)

            def __getattribute__(cls, name: str) -> object:
                if name == ORIGINAL or (original is type and name != "__new__"):
                    return type.__getattribute__(cls, name)
                member = getattr(original, name)
                is_method = inspect.isroutine(member) and not inspect.isbuiltin(member)
                if original is not torch.Tensor or not is_method or name == "__new__":
                    return member
                # `Tensor.cumsum(x)` would reject a proxy before `__torch_function__` is consulted.
                return lambda x, /, *a, **k: (
                    getattr(x, name)(*a, **k) if isinstance(x, fx.Proxy) else member(x, *a, **k)
                )

            def __eq__(cls, other: object) -> bool:
                return other is cls or other is original

            def __hash__(cls) -> int:
                return hash(original)

        bases = (type,) if original is type else ()
        return self.note(Meta(original.__name__, bases, {ORIGINAL: original}), original)
