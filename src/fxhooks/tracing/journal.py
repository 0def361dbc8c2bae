"""The one record of what a trace has done, so that a failed module's part can be taken back."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class Journal:
    """Whatever a part of the tracer learns or builds, it must change through this."""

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
        """Nothing so far will be taken back, so let go of the values that this would need."""
        self._undo.clear()

    def mark(self) -> int:
        return len(self._undo)

    def roll_back(self, mark: int) -> None:
        while len(self._undo) > mark:
            self._undo.pop()()
