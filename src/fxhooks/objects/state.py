"""Saving, comparing and restoring Python state: one object at a time, and a walk over many."""

import gc
import io
import random
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from operator import eq, is_
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from fxhooks.objects import structures

Contents = TypeVar("Contents")


class Piece(Generic[Contents]):
    """A snapshot of one piece of mutable state, with the functions that read and restore it."""

    def __init__(
        self,
        read: Callable[[], Contents],
        write: Callable[[Contents], object],
        same: Callable[[Contents, Contents], bool] = is_,
    ) -> None:
        self.read, self._write, self.same = read, write, same
        self.saved = read()

    def has_changed(self) -> bool:
        return not self.same(self.read(), self.saved)

    def restore(self) -> None:
        """Undo any change in place, so that every reference to the object sees the old contents."""
        if self.has_changed():
            self._write(self.saved)


class Reached(NamedTuple):
    """An object, and the item or the attribute of ``parent`` through which a walk came to it."""

    value: object
    parent: object = None
    key: Hashable = None
    is_item: bool = False


def walk(root: object, opens: Callable[[object], bool], depth: int) -> Iterator[Reached]:
    """``root`` and each object in it once, breadth first, inside those that ``opens`` accepts.

    ``nesting.walk`` finds the tensors of an input or an output, so it goes in their order, repeats
    shared parts, and refuses a nest that is too deep. This finds state that code may change, so it
    opens any plain object, skips what is immutable, and stops quietly at ``depth`` objects inside
    objects. Tuples, lists and dicts do not count towards ``depth``.
    """
    pending, seen = deque([(Reached(root), depth)]), {id(root)}
    while pending:
        reached, left = pending.popleft()
        yield reached
        inside = structures.contents(reached.value) if left > 0 and opens(reached.value) else None
        for is_item, group in zip((True, False), inside or (), strict=False):
            for key, child in group.items():
                if id(child) not in seen and not isinstance(child, _STATELESS):
                    seen.add(id(child))
                    cost = type(child) not in (tuple, list, dict)
                    pending.append((Reached(child, reached.value, key, is_item), left - cost))


_STATELESS = (*structures.ATOMS, *structures.CODE)


def piece_of(value: Any) -> Piece[Any] | None:
    """What a container, an object, an array or a random generator holds now, one level deep."""
    if isinstance(value, random.SystemRandom | tuple):
        return None
    if isinstance(value, random.Random):
        return Piece(value.getstate, value.setstate, eq)
    if isinstance(value, torch.Generator):
        return Piece(value.get_state, value.set_state, torch.equal)
    if str(type(value).__module__).startswith("numpy.random"):
        if hasattr(value, "get_state"):
            return Piece(lambda: _listed(value.get_state()), value.set_state, _same_text)
        bits = getattr(value, "bit_generator", value)
        if hasattr(bits, "state"):
            return Piece(lambda: bits.state, lambda s: setattr(bits, "state", s), _same_text)
    if structures.is_array(value) and value.ndim:
        return Piece(value.copy, lambda saved: value.__setitem__(..., saved), _same_bytes)
    if isinstance(value, threading.local):
        return piece_of_table(vars(value))
    if isinstance(value, io.StringIO | io.BytesIO) and not value.closed:
        return Piece(value.__getstate__, value.__setstate__, eq)  # type: ignore[union-attr]
    if isinstance(value, bytearray):
        return Piece(value.copy, lambda saved: value.__setitem__(slice(None), saved), eq)
    if isinstance(value, set | deque):
        return Piece(lambda: dict(enumerate(value)), lambda s: _refill(value, s), same_members)
    if structures.storage_of(value):
        return Piece(
            lambda: structures.parts(value), lambda s: structures.refill(value, *s), same_parts
        )
    return None


def piece_of_table(table: dict[str, Any]) -> Piece[structures.Parts]:
    return Piece(lambda: (dict(table), {}), lambda s: structures.refill(table, *s), same_parts)


def same_members(left: dict[Any, object], right: dict[Any, object]) -> bool:
    """Whether two tables hold the very same objects, under the same keys, in the same order."""
    if len(left) != len(right) or not all(map(is_, left.values(), right.values())):
        return False
    return all(map(is_, left, right)) or all(map(structures.is_same_constant, left, right))


def same_parts(left: structures.Parts, right: structures.Parts) -> bool:
    return same_members(left[0], right[0]) and same_members(left[1], right[1])


def _refill(collection: set[object] | deque[object], saved: dict[int, object]) -> None:
    collection.clear()
    if isinstance(collection, set):
        collection.update(saved.values())
    else:
        collection.extend(saved.values())


def _same_text(left: object, right: object) -> bool:
    return repr(left) == repr(right)


def _same_bytes(left: Any, right: Any) -> bool:
    return bool(left.tobytes() == right.tobytes())


def _listed(state: tuple[object, ...]) -> tuple[object, ...]:
    """Arrays as lists, since the text of a long array leaves out its middle."""
    return tuple(each.tolist() if hasattr(each, "tolist") else each for each in state)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Put off Python's collection of cycles, for a job that records an object for each value.

    The records die with the job. Until then they would set off passes over the whole process's
    objects, which take longer than the job.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
