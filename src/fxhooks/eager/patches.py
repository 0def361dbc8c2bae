"""Temporary changes to shared objects, which several threads may need at the same time."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_LOCK = threading.Lock()


class SharedPatch:
    """Keeps each subject patched from when the first user needs that until the last one is done.

    Args:
        apply: patches one subject, and returns the function that undoes this.
        lock: gives the lock under which to do either.

    Attributes:
        held: for each patched subject, the number of its users and the function that restores it.
    """

    def __init__(
        self,
        apply: Callable[[Any], Callable[[], object]],
        lock: Callable[[], contextlib.AbstractContextManager[object]] = lambda: _LOCK,
    ) -> None:
        self._apply, self._lock = apply, lock
        self.held: dict[Any, tuple[int, Callable[[], object]]] = {}

    @contextlib.contextmanager
    def on(self, subjects: Iterable[object]) -> Iterator[None]:
        entered = []
        try:
            with self._lock():
                for subject in subjects:
                    users, undo = self.held.get(subject) or (0, self._apply(subject))
                    self.held[subject] = users + 1, undo
                    entered.append(subject)
            yield
        finally:
            with self._lock():
                for subject in entered:
                    users, undo = self.held[subject]
                    self.held[subject] = users - 1, undo
                    if users == 1:
                        self.held.pop(subject)[1]()


def _wrap_attribute(subject: tuple[object, str, Callable[[Any], object]]) -> Callable[[], None]:
    owner, name, wrap = subject
    original = vars(owner)[name]
    setattr(owner, name, wrap(original))
    return lambda: setattr(owner, name, original)


wrapped_attributes = SharedPatch(_wrap_attribute)
"""Each subject is an owner, a name, and the function that gives the new value for the old one."""
