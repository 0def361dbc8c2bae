"""Keeping the pruned copies in an extractor in step with the modules that they were cut from."""

import weakref
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fxhooks.compat.nn_internals import BUFFERS, CHILDREN, COMPILED_CALL, MODULE_STATE, PARAMETERS
from fxhooks.features.pruning import member_tables

_ABSENT = object()
_followers_of = WeakIdKeyDictionary()  # for each original, a WeakSet of its followers


class Follower:
    """Repeats on a copy the assignments to its original: its mode, settings and members.

    The original is an ordinary module that tells nobody of an assignment, so the follower polls:
    ``catch_up`` compares the original's attributes with those that it saw last. It holds the
    original weakly, and the values by id, so that unused weights can be freed. A weight that
    the copy has borrowed (see ``Pruning``) is borrowed again when the original's has moved.
    """

    def __init__(self, original: nn.Module, copy: nn.Module) -> None:
        self.original, self.copy = weakref.ref(original), copy
        self._seen, self._numbers = _ids(original), _numbers(original)
        self._seen_mode = original.training
        borrowed = vars(original)[PARAMETERS].keys() & vars(copy)[BUFFERS].keys()
        self._borrowed = {name: _home(vars(original)[PARAMETERS][name]) for name in borrowed}
        _followers_of.setdefault(original, weakref.WeakSet()).add(self)

    def hand_back(self, name: str) -> None:
        """Repeat on the original an assignment that a graph has made on the copy."""
        original, value = self.original(), getattr(self.copy, name, _ABSENT)
        if original is None or getattr(original, name, _ABSENT) is value:
            return
        if value is _ABSENT:
            delattr(original, name)
        else:
            setattr(original, name, value)
        self.catch_up()  # or a later assignment of the old value would not count as a change

    def hand_back_mode(self) -> None:
        """Put the original in the copy's mode, as the layers that they share are already.

        Otherwise ``model.eval()`` after ``extractor.train()`` would go unnoticed whenever the
        original had stayed in eval mode. Other copies, such as the next stage's, keep their modes.
        """
        original = self.original()
        if original is None or original.training == self.copy.training:
            return
        for follower in _followers_of[original]:
            follower.follow_mode()
            follower._seen_mode = self.copy.training
        original.training = self.copy.training

    def follow_mode(self) -> None:
        """The part of ``catch_up`` that ``torch.compile`` can trace."""
        original = self.original()
        if original is not None and original.training != self._seen_mode:
            self.copy.training = self._seen_mode = original.training

    def catch_up(self) -> None:
        original = self.original()
        if original is None:
            return
        self.follow_mode()
        for name, before in self._borrowed.items():  # `model.to` gives a parameter other memory
            weight, buffers = vars(original)[PARAMETERS].get(name), vars(self.copy)[BUFFERS]
            if weight is not None and name in buffers and _home(weight) != before:
                buffers[name], self._borrowed[name] = weight.data, _home(weight)
        if (now := _ids(original)) == self._seen:
            return
        triples = zip(tables_of(original), tables_of(self.copy), self._seen, strict=True)
        self._seen, self._numbers = now, _numbers(original)
        for table, own, before in triples:
            for name in (before.keys() | table.keys()) - {*MODULE_STATE, COMPILED_CALL}:
                # A member that the copy has dropped stays dropped. So does a new child.
                is_new = name not in before and table is not vars(original)[CHILDREN]
                if name not in table:
                    own.pop(name, None)
                elif before.get(name) != id(table[name]) and (name in own or is_new):
                    own[name] = table[name]


def tables_of(module: nn.Module) -> list[dict[str, Any]]:
    return [vars(module), *member_tables(module)]


def _home(weight: Tensor | None) -> object:
    return None if weight is None else (id(weight), weight.device, weight.dtype)


def _ids(module: nn.Module) -> list[dict[str, int]]:
    return [dict(zip(table, map(id, table.values()), strict=True)) for table in tables_of(module)]


def _numbers(module: nn.Module) -> list[object]:
    """Holding these keeps their ids from passing to the next numbers."""
    return [value for value in vars(module).values() if type(value) in (int, float)]
