"""Keeping the pruned copies in an extractor in step with the modules that they were cut from."""

import weakref

from torch import nn

from fxhooks.torch_private import CHILDREN, COMPILED_CALL, MEMBER_TABLES, MODULE_STATE

_ABSENT = object()


class Follower:
    """Hands on to a copy what has been assigned on its original: its mode, settings and members.

    The original is held weakly, and its values by id, so that unused weights can be freed.
    """

    def __init__(self, original: nn.Module, copy: nn.Module) -> None:
        self._original = weakref.ref(original)
        self._copy = copy
        self._seen = [_ids(table) for table in _tables(original)]

    def original(self) -> nn.Module | None:
        return self._original()

    def hand_back(self, name: str) -> None:
        """Repeat on the original an assignment that a graph has made on the copy."""
        original, value = self._original(), getattr(self._copy, name, _ABSENT)
        if original is None or getattr(original, name, _ABSENT) is value:
            return
        if value is _ABSENT:
            delattr(original, name)
        else:
            setattr(original, name, value)
        self.catch_up()  # or a later assignment of the old value would not count as a change

    def catch_up(self) -> None:
        original = self._original()
        if original is None:
            return
        for index, (table, own) in enumerate(
            zip(_tables(original), _tables(self._copy), strict=True)
        ):
            before, now = self._seen[index], _ids(table)
            if now == before:
                continue
            self._seen[index] = now
            is_children = table is getattr(original, CHILDREN)
            for name in before.keys() | now.keys():
                is_held = name in own or (name not in before and not is_children)
                is_shared = name == "training" or name not in (*MODULE_STATE, COMPILED_CALL)
                if before.get(name) == now.get(name) or not (is_held and is_shared):
                    continue
                if name in table:
                    own[name] = table[name]
                else:
                    own.pop(name, None)


def _tables(module: nn.Module) -> list[dict[str, object]]:
    state = vars(module)
    return [state, *(state[name] for name in MEMBER_TABLES)]


def _ids(table: dict[str, object]) -> dict[str, object]:
    # A number's id may be used again by the next one.
    return {k: (v,) if type(v) in (int, float) else id(v) for k, v in table.items()}
