"""Noticing writes to Python state that was there before the trace, and undoing them."""

import contextlib
import copy
import random
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fxhooks import state
from fxhooks.runtime import structures
from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.assumptions.patterns import MISSING
from fxhooks.state import Piece, Reached
from fxhooks.tracing.cpython.frames import Origin, origin_of
from fxhooks.tracing.tree import Tree

_COPIED = (list, dict, set, deque, OrderedDict, defaultdict)


class ModuleAttribute(NamedTuple):
    path: str
    name: str


# How a graph can reach an object: from a module, an input, or another object; or only as a constant
Source = ModuleAttribute | fx.Node | Reached | None


class CannotTry(BaseException):
    """Running this code on example values would have an effect that cannot be undone."""


class Entry:
    """A piece of state that is being watched."""

    def __init__(self, name: str, piece: Piece[Any]) -> None:
        self.name = name
        self.was_written = False
        self.attribute: tuple[str, str] | None = None  # the module's attribute that leads to it
        self.holder: object = None  # or else the global that does
        self._piece = piece

    def settle(self) -> bool:
        """Undo any change, and say whether there has ever been one."""
        piece = self._piece
        if piece.has_changed():
            if piece.same is state.same_parts and not self.was_written:
                before, now = piece.saved[1], piece.read()[1]
                changed = [key for key in now if now[key] is not before.get(key, MISSING)]
                self.name = f"`{changed[0]}` in {self.name}" if changed else self.name
            self.was_written = True
            piece.restore()
        return self.was_written


class Watcher:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.sources: dict[int, Source] = {}  # of all that was there before the trace, by id
        self.entries: dict[Hashable, Entry] = {}
        self.tensors: list[torch.Tensor] = []
        self.modules: set[int] = set()  # the ids of modules outside the model
        self._reachable: dict[int, tuple[list[Reached], list[Entry]]] = {}
        self._copies: dict[int, tuple[object, object]] = {}

    def private(self, value: object) -> object:
        """The trace's own copy of a container, so that other threads never see a write to it."""
        if type(value) not in _COPIED and not isinstance(value, Iterator):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value
            with contextlib.suppress(TypeError):  # generators cannot be copied
                self._copies[id(value)] = value, copy.copy(value)
        return self._copies[id(value)][1]

    def watch(
        self, value: object, name: str, source: Source = None, depth: int = patterns.MAX_DEPTH
    ) -> list[Entry]:
        """Start to watch an object and all that it holds; return the entries for them."""
        if isinstance(value, (*structures.ATOMS, *structures.CODE)):
            return []
        if source is not None or id(value) not in self.sources:
            self.sources[id(value)] = source
        if id(value) not in self._reachable:
            found = list(state.walk(value, self._is_plain, depth))
            entries = [self._start(each, name) for each in found]
            self._reachable[id(value)] = found, [each for each in entries if each]
        for entry in self._reachable[id(value)][1] if isinstance(source, ModuleAttribute) else ():
            entry.attribute = source.path, source.name  # type: ignore[union-attr]
        return self._reachable[id(value)][1]

    def _is_plain(self, value: object) -> bool:
        if not isinstance(value, nn.Module):
            return True
        return self.tree.path_of(value) is None and patterns.is_bare(value)

    def _start(self, reached: Reached, name: str) -> Entry | None:
        value = reached.value
        self.sources.setdefault(id(value), reached)
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
        elif isinstance(value, nn.Module):
            if self._is_plain(value):
                return self.watch_namespace(value, name)
            self.modules.update(map(id, value.modules()))
            return None
        if id(value) not in self.entries and (piece := state.piece_of(value)):
            self.entries[id(value)] = Entry(name, piece)
        # The monitor sees who draws from Python's generator, so a mere mention is no fault.
        return None if isinstance(value, random.Random) else self.entries.get(id(value))

    def watch_function(self, function: object) -> list[Entry]:
        """Watch the attributes and the default arguments of one of the user's functions."""
        if not isinstance(function, types.FunctionType):
            return []
        if origin_of(function.__code__.co_filename) is not Origin.USER:
            return []
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        name = f"the function `{function.__name__}`"
        return [entry for each in (vars(function), *defaults) for entry in self.watch(each, name)]

    def watch_variable(self, namespace: dict[str, object], name: str) -> Entry:
        def write(saved: object) -> None:
            namespace[name] = saved
            if saved is MISSING:
                del namespace[name]

        entry = Entry(f"the global `{name}`", Piece(lambda: namespace.get(name, MISSING), write))
        return self.entries.setdefault((id(namespace), name), entry)

    def watch_cell(self, cell: types.CellType, name: str) -> Entry:
        piece = Piece(lambda: cell.cell_contents, lambda s: setattr(cell, "cell_contents", s))
        return self.entries.setdefault(id(cell), Entry(f"the nonlocal `{name}`", piece))

    def watch_namespace(self, owner: type | nn.Module, name: str) -> Entry:
        """Watch the attributes of a class, or of a module against ``object.__setattr__``."""
        kind: Any = type if isinstance(owner, type) else object

        def read() -> dict[str, object]:
            # Python itself stores caches under dunder names; the tracer patches __call__.
            return {k: v for k, v in vars(owner).items() if kind is object or k[:2] != "__"}

        def write(saved: dict[str, object]) -> None:
            for key in read().keys() - saved.keys():
                kind.__delattr__(owner, key)
            for key, value in saved.items():
                if vars(owner).get(key, MISSING) is not value:
                    kind.__setattr__(owner, key, value)

        if id(owner) not in self.entries:
            self.entries[id(owner)] = Entry(name, Piece(read, write, state.same_members))
        return self.entries[id(owner)]

    @contextlib.contextmanager
    def undoing_writes(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.restore()

    def restore(self) -> None:
        for entry in self.entries.values():
            entry.settle()
