"""Noticing writes to Python state that was there before the trace, and undoing them."""

import contextlib
import contextvars
import copy
import dataclasses
import io
import itertools
import logging
import pathlib
import random
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fxhooks.compat.tracing import without_function_modes
from fxhooks.objects import patterns, state, structures
from fxhooks.objects.patterns import MISSING
from fxhooks.objects.state import Piece, Reached
from fxhooks.tracing.cpython import bytecode, frames, purity
from fxhooks.tracing.cpython.patching import assign
from fxhooks.tracing.examples.sandbox import CannotTry, Sandbox
from fxhooks.tracing.tree import Tree

# Objects that cannot be taken apart, and yet need not be: they never change, or each use is seen
_CONSTANTS = (*structures.ATOMS, property, slice, pathlib.PurePath, types.UnionType, types.CodeType)
_SEEN_IN_USE = (set, random.Random, contextvars.ContextVar, logging.Logger, *purity.LOCKS)
_PACKAGES_SEEN_IN_USE = ("torch", "numpy", "typing", "os", "re", "dataclasses")
# A copy of any other iterator would advance an inner iterator that it shares with the original.
_ITERATORS_THAT_COPY = (itertools.count, *map(type, (iter([]), iter(()), iter(range(0)))))
_COPIED = (list, dict, set, deque, OrderedDict, defaultdict)


class ModuleAttribute(NamedTuple):
    path: str
    name: str


class ModuleVariable(NamedTuple):
    module: types.ModuleType
    name: str


# How a graph can reach an object: from a module, an input, or another object; or only as a constant
Source = ModuleAttribute | ModuleVariable | fx.Node | Reached | None


class _Untouchable(Iterator[object]):
    """Stands for an iterator that cannot be copied, which example values must not advance."""

    def __init__(self, stands_for: type) -> None:
        self.stands_for = stands_for

    def __next__(self) -> object:
        raise CannotTry

    def __getattr__(self, name: str) -> object:
        raise AttributeError(name) if name.startswith(("_", "fx_")) else CannotTry


def real_class(example: object) -> type:
    """The class that an example value has in a real call."""
    return example.stands_for if isinstance(example, _Untouchable) else type(example)


def may_have(value: object, name: str) -> bool:
    return isinstance(value, _Untouchable) or hasattr(value, name)


class Writers:
    """What the code that has run could have assigned to, to tell its writes from other threads'.

    With one thread, each change is the model's. With more, a change to an attribute or a key is
    the model's only if its bytecode stores to that name, or to a place that it computes.
    """

    def __init__(self) -> None:
        self.is_alone = threading.active_count() == 1
        self.anything = False
        self.augments: set[tuple[types.CodeType, int]] = set()  # each `values += more`
        self.names: set[object] = set()

    def could_have_changed(self, keys: list[object]) -> bool:
        if self.anything or (self.is_alone and threading.active_count() == 1):
            return True
        is_by_position = not keys or any(type(key) is not str for key in keys)
        return (is_by_position and bool(self.augments)) or not self.names.isdisjoint(keys)


@dataclasses.dataclass(eq=False)
class Entry:
    """A snapshot of one object, namespace or variable. ``name`` describes it in messages."""

    name: str
    piece: Piece[Any]
    writers: Writers | None = None  # without these, each change is the model's
    was_written: bool = False
    attribute: tuple[str, str] | None = None  # the module's attribute that leads to it
    holder: object = None  # or else the global that does

    def settle(self) -> bool:
        """Undo any write to this state, and say whether there has been one during the pass."""
        piece = self.piece
        if not piece.has_changed():
            return self.was_written
        if piece.same is state.same_parts:
            items, attributes = map(_changed_keys, piece.saved, piece.read())
            if self.writers and not self.writers.could_have_changed([*items, *attributes]):
                piece.saved = piece.read()
                return self.was_written
            if attributes and not self.was_written:
                self.name = f"`{attributes[0]}` in {self.name}"
        self.was_written = True
        piece.restore()
        return True


def _changed_keys(before: dict[Any, object], now: dict[Any, object]) -> list[Any]:
    return [key for key in before | now if now.get(key, MISSING) is not before.get(key, MISSING)]


def _is_opaque(value: object) -> bool:
    """Whether the state of an object can change, and be read, with no call that would be seen."""
    is_globals = type(value) is dict and "__builtins__" in value
    if is_globals or isinstance(value, Iterator | weakref.ref):
        return True
    is_plain = callable(value) or type(value) is object or structures.is_value(value)
    if is_plain or isinstance(value, (torch.Tensor, *_CONSTANTS, *_SEEN_IN_USE)):
        return False
    package = str(type(value).__module__).partition(".")[0]
    return structures.contents(value) is None and package not in _PACKAGES_SEEN_IN_USE


def cannot_be_shared(value: object) -> bool:
    """Whether a run on examples must not get a value: it is unwatchable, or holds an iterator."""
    return any(map(is_an_iterator, purity.parts_of(value))) or purity.is_unwatchable(value)


def is_an_iterator(value: object) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase | _Untouchable)


class Watcher:
    """Snapshots of the Python objects that the model's code reaches and did not make itself.

    An object is watched from the first time that an attribute, a global or an argument leads to
    it. A graph cannot repeat a write to one, so ``Entry.settle`` undoes the write and reports it,
    and ``restore`` does that for all of them when the pass ends.

    Attributes:
        sources: by id, how a graph can reach each object that was there before the trace.
        entries: the watched pieces of state: objects, namespaces, globals and closure cells.
        reached: while a leaf runs on examples, the entries to settle when it returns.
        unshared: the names of the attributes, of watched objects and classes, whose values a run
            on examples must not get (``cannot_be_shared``). The tracer cannot see a read of such
            an attribute, so code that has its name is not run on examples.
        modules: the ids of the modules outside the model that watched objects hold.
    """

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.sources: dict[int, Source] = {}
        self.entries: dict[Hashable, Entry] = {}
        self.reached: set[Entry] | None = None
        self.unshared: set[object] = set()
        self.modules: set[int] = set()
        self._writers = Writers()
        self._module_writers = Writers()  # an ordinary assignment never reaches the real module
        self._reachable: dict[int, tuple[list[object], list[Entry]]] = {}
        self._copies: dict[int, tuple[object, object]] = {}

    @cached_property
    def sandbox(self) -> Sandbox:
        """It protects the model's tensors, and those in each watched object."""
        sandbox = Sandbox()
        with without_function_modes():
            for *_, tensor in self.tree.tensors.values():
                sandbox.protect(tensor)
        return sandbox

    def private(self, value: object) -> object:
        """The trace's own copy of a container, so that other threads never see a write to it."""
        if type(value) not in _COPIED and not is_an_iterator(value):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, _Untouchable(type(value))
            if type(value) in (*_COPIED, *_ITERATORS_THAT_COPY):
                with contextlib.suppress(TypeError):  # from Python 3.14, a count does not copy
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
            started = (self._start(each, name) for each in found)
            self._reachable[id(value)] = [each.value for each in found], list(filter(None, started))
        entries = self._reachable[id(value)][1]
        if isinstance(source, ModuleAttribute):
            for entry in entries:
                entry.attribute = source.path, source.name
        self.note_reached(entries)
        return entries

    def note_source(self, value: object, source: Source) -> None:
        self._reachable.setdefault(id(value), ([value], []))
        self.sources[id(value)] = source or self.sources.get(id(value))
        if isinstance(value, types.MethodType | types.BuiltinFunctionType) and value.__self__:
            self.sources.setdefault(id(value.__self__), Reached(value.__self__, value, "__self__"))

    def note_code(self, code: types.CodeType) -> None:
        """Note what a function that is about to run could assign to."""
        scan, names = bytecode.scan(code), set(code.co_names)
        # `object.__setattr__(self, ...)` and `super(Module, self).__setattr__(...)` skip the patch.
        if names & {"__setattr__", "__delattr__"} and names & {"object", "type", "Module"}:
            self._writers.anything = self._module_writers.anything = True
        self._writers.names |= scan.stored
        self._writers.anything |= scan.stores_anywhere
        self._writers.augments |= {(code, each) for each in scan.augments}

    def note_arithmetic(self, frame: types.FrameType) -> None:
        """The running ``+=`` has a proxy on its left, so it is not one that extends a list."""
        step = bytecode.scan(frame.f_code).step_at(frame.f_lasti)
        self._writers.augments.discard((frame.f_code, step.offset))

    def note_builtin(self, builtin: types.BuiltinFunctionType) -> None:
        name, entry = builtin.__name__, self.entries.get(id(builtin.__self__))
        self._writers.anything |= name in ("setattr", "delattr", "setitem", "delitem", "vars")
        self._writers.anything |= builtin.__module__ in ("_heapq", "_bisect", "_operator")
        if entry is not None and name not in ("get", "items", "keys", "values", "copy"):
            entry.writers = None
            entry.was_written |= name == "clear"  # it may only look unchanged, being empty now

    def expect_write(self, container: object) -> None:
        if id(container) in self.entries:
            self.entries[id(container)].was_written = True

    def objects_in(self, value: object) -> list[object]:
        return self._reachable.get(id(value), ([], []))[0]

    def is_understood(self, value: object) -> bool:
        return not (purity.is_unwatchable(value) or any(map(_is_opaque, purity.parts_of(value))))

    def _is_plain(self, value: object) -> bool:
        if not isinstance(value, nn.Module):
            return True
        return self.tree.path_of(value) is None and patterns.is_empty(value)

    def _start(self, reached: Reached, name: str) -> Entry | None:
        value = reached.value
        self.sources.setdefault(id(value), reached)
        if isinstance(value, torch.Tensor):
            self.sandbox.protect(value)
        elif isinstance(value, nn.Module):
            if self._is_plain(value):
                return self.watch_namespace(value, name)
            self.modules.update(map(id, value.modules()))
        elif id(value) not in self.entries and (piece := state.piece_of(value)):
            self.entries[id(value)] = Entry(name, piece, self._writers)
            self.note_unshared(piece.saved[1] if piece.same is state.same_parts else {})
        # The monitor sees who draws from Python's generator, so a mere mention is no fault.
        return None if isinstance(value, random.Random | nn.Module) else self.entries.get(id(value))

    def note_unshared(self, attributes: dict[str, object]) -> None:
        if names := [name for name, value in attributes.items() if cannot_be_shared(value)]:
            self.unshared.update(names, purity.REFLECTION, ["getattr"])

    def refuse_unshared(self) -> None:
        """End a run on examples if the model's running code names something ``unshared``."""
        for frame in frames.of_the_model() if self.unshared and self.reached is not None else ():
            named = (*frame.f_code.co_names, *frame.f_code.co_consts)
            if frames.is_the_models(frame) and not self.unshared.isdisjoint(named):
                raise CannotTry

    def watch_function(self, function: Any) -> list[Entry]:
        """Watch the attributes and the default arguments of one of the user's functions."""
        is_python = isinstance(function, types.FunctionType)
        if not is_python or frames.origin_of(function.__code__.co_filename) <= frames.Origin.TORCH:
            return []
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        name = f"the function `{function.__name__}`"
        return [entry for each in (vars(function), *defaults) for entry in self.watch(each, name)]

    def watch_variable(self, namespace: dict[str, object], name: str) -> Entry:
        read, write = partial(namespace.get, name, MISSING), partial(assign, namespace, name)
        entry = Entry(f"the global `{name}`", Piece(read, write))
        return self.entries.setdefault((id(namespace), name), entry)

    def watch_cell(self, cell: types.CellType, name: str) -> Entry:
        piece = Piece(lambda: cell.cell_contents, partial(setattr, cell, "cell_contents"))
        return self.entries.setdefault(id(cell), Entry(f"the nonlocal `{name}`", piece))

    def watch_namespace(self, owner: Any, name: str, is_patched: bool = False) -> Entry:
        """Watch a class or a module; if ``is_patched``, only against ``object.__setattr__``."""
        if id(owner) not in self.entries:
            read, write = partial(_attributes_of, owner), partial(_set_attributes, owner)
            writers = self._module_writers if is_patched else self._writers
            self.entries[id(owner)] = Entry(name, Piece(read, write, state.same_parts), writers)
        return self.entries[id(owner)]

    @contextlib.contextmanager
    def undoing_writes(self, entries: Iterable[Entry]) -> Iterator[None]:
        """Undo what the block does to these, and to all that it is seen to reach."""
        reached = self.reached = set(entries)
        try:
            yield
        finally:
            self.reached = None
            for entry in reached:
                entry.settle()

    def note_reached(self, entries: Iterable[Entry]) -> None:
        if self.reached is not None:
            self.reached.update(entries)

    def restore(self) -> None:
        for entry in self.entries.values():
            entry.settle()


def _attributes_of(owner: type | nn.Module) -> structures.Parts:
    """The attributes to watch. A class's dunders are left out: Python and the tracer set some."""
    if isinstance(owner, type):
        return {}, {name: value for name, value in vars(owner).items() if name[:2] != "__"}
    return {}, dict(vars(owner))


def _set_attributes(owner: type | nn.Module, saved: structures.Parts) -> None:
    kind: Any = type if isinstance(owner, type) else object
    for name in _changed_keys(saved[1], _attributes_of(owner)[1]):
        if name in saved[1]:
            kind.__setattr__(owner, name, saved[1][name])
        else:
            kind.__delattr__(owner, name)
