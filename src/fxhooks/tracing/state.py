"""Noticing writes to Python state that was there before the trace, and undoing them."""

import contextlib
import copy
import random
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import nn

from fxhooks.runtime import structures
from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.assumptions.patterns import MISSING
from fxhooks.tracing.locations import Origin, origin_of
from fxhooks.tracing.tree import Tree

_COPIED = (list, dict, set, deque, OrderedDict, defaultdict)
_NEVER_WATCHED = (
    *structures.ATOMS,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.ModuleType,
    type,
)


class Source(NamedTuple):
    """How a graph can reach an object that was there before the trace."""

    value: Any
    how: str  # "attribute" of a module, "item" or "field" of an object, "node" or "constant"
    parent: Any = None
    key: Any = None


class Entry:
    """One piece of state, with its value when it was first seen."""

    def __init__(
        self,
        name: str,
        read: Callable[[], Any],
        write: Callable[[Any], Any],
        same: Callable[[Any, Any], bool] = is_,
    ) -> None:
        self.name = name
        self._read, self._write, self._same = read, write, same
        self._saved = read()
        self.was_written = False

    def settle(self) -> bool:
        """Undo any change, and say whether there has ever been one."""
        now = self._read()
        if not self._same(now, self._saved):
            if self._same is same_parts and not self.was_written:
                self.name = _name_field(self.name, self._saved[1], now[1])
            self.was_written = True
            self._write(self._saved)
        return self.was_written


def same_members(left: dict[Any, Any], right: dict[Any, Any]) -> bool:
    return (
        len(left) == len(right)
        and all(map(is_, left.values(), right.values()))
        and all(
            a is b or structures.is_same_constant(a, b) for a, b in zip(left, right, strict=True)
        )
    )


def same_parts(left: structures.Parts, right: structures.Parts) -> bool:
    return same_members(left[0], right[0]) and same_members(left[1], right[1])


def _name_field(name: str, before: dict[str, Any], after: dict[str, Any]) -> str:
    changed = [key for key in after if after[key] is not before.get(key, MISSING)]
    return f"`{changed[0]}` in {name}" if changed else name


def _same_text(left: Any, right: Any) -> bool:
    return repr(left) == repr(right)


def _entry_for(value: Any, name: str) -> Entry | None:
    if isinstance(value, random.SystemRandom | tuple):
        return None
    if isinstance(value, random.Random):
        return Entry(name, value.getstate, value.setstate, tuple.__eq__)
    if isinstance(value, torch.Generator):
        return Entry(name, value.get_state, value.set_state, torch.equal)
    if type(value).__module__.startswith("numpy.random"):
        if hasattr(value, "get_state"):
            return Entry(name, lambda: _listed(value.get_state()), value.set_state, _same_text)
        bits = getattr(value, "bit_generator", value)
        if hasattr(bits, "state"):
            return Entry(name, lambda: bits.state, lambda s: setattr(bits, "state", s), _same_text)
    if structures.is_array(value) and value.ndim:
        write = lambda saved: value.__setitem__(..., saved)  # noqa: E731
        return Entry(name, value.copy, write, lambda a, b: a.tobytes() == b.tobytes())
    if isinstance(value, set | deque):
        refill = value.update if isinstance(value, set) else value.extend
        return Entry(
            name,
            lambda: dict(enumerate(value)),
            lambda saved: (value.clear(), refill(saved.values())),
            same_members,
        )
    if structures.storage_of(value):
        return Entry(
            name,
            lambda: structures.parts(value),
            lambda s: structures.refill(value, *s),
            same_parts,
        )
    return None


def _listed(state: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(each.tolist() if hasattr(each, "tolist") else each for each in state)


class Watcher:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.sources: dict[int, Source] = {}
        self.entries: dict[Any, Entry] = {}
        self.tensors: list[torch.Tensor] = []
        self.modules: set[int] = set()
        self._reachable: dict[int, tuple[Any, list[Entry]]] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}

    def private(self, value: Any) -> Any:
        """The trace's own copy of a container, so that other threads never see a write to it."""
        if type(value) not in _COPIED and not isinstance(value, Iterator):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value
            with contextlib.suppress(TypeError):  # generators cannot be copied
                self._copies[id(value)] = value, copy.copy(value)
        return self._copies[id(value)][1]

    def watch(self, source: Source, name: str, depth: int = patterns.MAX_DEPTH) -> list[Entry]:
        """Start to watch an object and all that it holds; return the entries for them."""
        value = source.value
        if isinstance(value, _NEVER_WATCHED):
            return []
        if source.how != "constant" or id(value) not in self.sources:
            self.sources[id(value)] = source
        if id(value) not in self._reachable:
            found: dict[int, Entry | None] = {}
            self._walk(value, name, found, depth)
            self._reachable[id(value)] = value, [each for each in found.values() if each]
        return self._reachable[id(value)][1]

    def _walk(self, value: Any, name: str, found: dict[int, Entry | None], depth: int) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
        elif isinstance(value, nn.Module):
            if self.tree.path_of(value) is not None or not patterns.is_bare(value):
                self.modules.update(map(id, value.modules()))
                return
            self.watch_namespace(value, name)
        entry = self.entries.get(id(value)) or _entry_for(value, name)
        # The monitor sees who draws from Python's generator, so a mere mention is no fault.
        found[id(value)] = None if isinstance(value, random.Random) else entry
        if entry is not None:
            self.entries[id(value)] = entry
        inside = structures.contents(value) if depth else None
        for how, group in zip(("item", "field"), inside or (), strict=False):
            for key, child in group.items():
                if not isinstance(child, _NEVER_WATCHED) and id(child) not in found:
                    self.sources.setdefault(id(child), Source(child, how, value, key))
                    self._walk(child, name, found, depth - 1)

    def watch_function(self, function: Any) -> list[Entry]:
        """Watch the attributes and the default arguments of one of the user's functions."""
        is_function = isinstance(function, types.FunctionType)
        if not is_function or origin_of(function.__code__.co_filename) is not Origin.USER:
            return []
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        name = f"the function `{function.__name__}`"
        held = (vars(function), *defaults)
        return [entry for each in held for entry in self.watch(Source(each, "constant"), name)]

    def watch_variable(self, namespace: dict[str, Any], name: str) -> Entry:
        def write(saved: Any) -> None:
            namespace[name] = saved
            if saved is MISSING:
                del namespace[name]

        entry = Entry(f"the global `{name}`", lambda: namespace.get(name, MISSING), write)
        return self.entries.setdefault((id(namespace), name), entry)

    def watch_cell(self, cell: types.CellType, name: str) -> Entry:
        def write(saved: Any) -> None:
            cell.cell_contents = saved

        entry = Entry(f"the nonlocal `{name}`", lambda: cell.cell_contents, write)
        return self.entries.setdefault(id(cell), entry)

    def watch_namespace(self, owner: type | nn.Module, name: str) -> Entry:
        """Watch the attributes of a class, or of a module against ``object.__setattr__``."""
        kind: Any = type if isinstance(owner, type) else object

        def read() -> dict[str, Any]:
            # Python itself stores caches under dunder names; the tracer patches __call__.
            return {k: v for k, v in vars(owner).items() if kind is object or k[:2] != "__"}

        def write(saved: dict[str, Any]) -> None:
            for key in read().keys() - saved.keys():
                kind.__delattr__(owner, key)
            for key, value in saved.items():
                if vars(owner).get(key, MISSING) is not value:
                    kind.__setattr__(owner, key, value)

        if id(owner) not in self.entries:
            self.entries[id(owner)] = Entry(name, read, write, same_members)
        return self.entries[id(owner)]

    def restore(self) -> None:
        for entry in self.entries.values():
            entry.settle()
