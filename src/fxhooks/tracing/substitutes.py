"""Functions that stand in for others while the model is traced."""

import functools
from typing import TypeVar

from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.options import AnyFunction
from fxhooks.tracing.session import Session

Substitute = TypeVar("Substitute")


class Substitutes:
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
        return substitute

    def make(
        self, original: AnyFunction, handler: AnyFunction, silenced: bool = False
    ) -> AnyFunction:
        """A function that is ``handler`` for the traced code, and ``original`` for all other.

        One that is ``silenced`` does nothing while a leaf runs on example values.
        """
        session = self.session

        def substitute(*args: object, **kwargs: object) -> object:
            phase = session.current_phase()
            if phase is Phase.TRACING:
                return session.run(Phase.PAUSED, handler, *args, **kwargs)
            return None if silenced and phase is Phase.EVALUATING else original(*args, **kwargs)

        if not isinstance(original, type):
            functools.update_wrapper(substitute, original)
        for name in ("cache_clear", "cache_info", "__self__", "__func__"):
            if hasattr(original, name):
                setattr(substitute, name, getattr(original, name))
        return self.note(substitute, original)
