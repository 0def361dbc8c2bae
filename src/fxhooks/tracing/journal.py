"""The undo log of a pass, with which a failed attempt at a module is rolled back."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class Journal:
    """A stack of undo actions. All state that a rollback must restore is changed through it."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def on_rollback(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def set(self, table: dict[Key, Item], key: Key, value: Item) -> None:
        if key in table:
            self._undo.append(partial(table.__setitem__, key, table[key]))
        else:
            self._undo.append(partial(table.__delitem__, key))
        table[key] = value

    def set_default(self, table: dict[Key, Item], key: Key, value: Item) -> None:
        if key not in table:
            self.set(table, key, value)

    def append(self, items: list[Item], item: Item) -> None:
        items.append(item)
        self._undo.append(items.pop)

    def forget(self) -> None:
        """Drop the undo actions so far, which no rollback will need, to free their values."""
        self._undo.clear()

    def mark(self) -> int:
        return len(self._undo)

    def roll_back(self, mark: int) -> None:
        while len(self._undo) > mark:
            self._undo.pop()()
