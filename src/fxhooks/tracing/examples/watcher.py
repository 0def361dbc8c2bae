"""Noticing writes to Python state that was there before the trace, and undoing them."""

import contextlib
import contextvars
import copy
import io
import itertools
import logging
import pathlib
import random
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fxhooks.objects import patterns, state, structures
from fxhooks.objects.patterns import MISSING
from fxhooks.objects.state import Piece, Reached
from fxhooks.tracing.cpython import bytecode, purity
from fxhooks.tracing.cpython.frames import Origin, origin_of
from fxhooks.tracing.tree import Tree

_SEEN_IN_USE = (
    set,
    random.Random,
    property,
    slice,
    weakref.ref,
    pathlib.PurePath,
    types.UnionType,
    types.CodeType,
    type(threading.Lock()),
    type(threading.RLock()),
    contextvars.ContextVar,
    types.EllipsisType,
    torch.Tensor,
    *structures.ATOMS,
)
_PACKAGES_SEEN_IN_USE = ("torch", "numpy", "typing", "os", "re", "dataclasses")
# The copy of any other would advance an iterator that it shares with the original.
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


class CannotTry(BaseException):
    """Running this code on example values would have an effect that cannot be undone."""


class _Untouchable(Iterator[object]):
    """Stands for a foreign value, or an iterator that cannot be copied: any use ends the run."""

    def __init__(self, stands_for: type) -> None:
        self.stands_for = stands_for

    def __next__(self, /, *args: object, **kwargs: object) -> object:
        raise CannotTry

    __call__ = __getitem__ = __setitem__ = __delitem__ = __contains__ = __enter__ = __next__
    __exit__ = __len__ = __next__

    def __bool__(self) -> bool:
        return True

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


class Entry:
    """A piece of state that is being watched."""

    def __init__(self, name: str, piece: Piece[Any], writers: Writers | None = None) -> None:
        self.name = name
        self.was_written = False
        self.attribute: tuple[str, str] | None = None  # the module's attribute that leads to it
        self.holder: object = None  # or else the global that does
        self.writers = writers
        self._piece = piece

    def settle(self) -> bool:
        """Undo any write to this state, and say whether there has been one during the pass."""
        piece = self._piece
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
        return self.was_written


def _changed_keys(before: dict[object, object], now: dict[object, object]) -> list[object]:
    return [key for key in before | now if now.get(key, MISSING) is not before.get(key, MISSING)]


def _bypasses_setattr(code: types.CodeType) -> bool:
    """As ``object.__setattr__(self, ...)`` and ``super(Module, self).__setattr__(...)`` do."""
    names = set(code.co_names)
    return bool(names & {"__setattr__", "__delattr__"} and names & {"object", "type", "Module"})


def _is_opaque(value: object) -> bool:
    """Whether the state of an object can change, and be read, with no call that would be seen."""
    if isinstance(value, logging.Logger) or type(value) is object:
        return False
    if isinstance(value, Iterator | weakref.ref):
        return True
    if structures.contents(value) is not None or callable(value) or structures.is_value(value):
        return False
    package = str(type(value).__module__).partition(".")[0]
    return not isinstance(value, _SEEN_IN_USE) and package not in _PACKAGES_SEEN_IN_USE


class Watcher:
    """Snapshots of the Python objects that the model's code reaches and did not make itself.

    An object is watched from the first time that an attribute, a global or an argument leads to
    it. A graph cannot repeat a write to one, so ``Entry.settle`` undoes the write and reports it,
    and ``restore`` does that for all of them when the pass ends.

    Attributes:
        sources: by id, how a graph can reach each object that was there before the trace.
        entries: the watched pieces of state: objects, namespaces, globals and closure cells.
        on_tensor: is told of each tensor inside a watched object, to protect it from writes.
        reached: while a leaf runs on examples, the entries to settle when it returns.
        modules: the ids of the modules outside the model that watched objects hold.
    """

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.sources: dict[int, Source] = {}
        self.entries: dict[Hashable, Entry] = {}
        self.on_tensor: Callable[[torch.Tensor], None] = id  # type: ignore[assignment]
        self.reached: dict[int, Entry] | None = None
        self._writers = Writers()
        self._module_writers = Writers()  # an ordinary assignment never reaches the real module
        self.modules: set[int] = set()
        self._reachable: dict[int, tuple[list[Reached], list[Entry]]] = {}
        self._copies: dict[int, tuple[object, object]] = {}
        self._foreign_parts: set[object] = set()  # the attributes of objects that hold one

    def private(self, value: object) -> object:
        """The trace's own copy of a container, so that other threads never see a write to it."""
        if id(value) not in self._copies:
            is_foreign = value is not print and purity.is_foreign(value)
            is_iterator = isinstance(value, Iterator) and not isinstance(
                value, io.IOBase | _Untouchable
            )
            if not (is_foreign or is_iterator or type(value) in _COPIED):
                return value
            self._copies[id(value)] = value, _Untouchable(real_class(value))
            if not is_foreign and type(value) in (*_COPIED, *_ITERATORS_THAT_COPY):
                with contextlib.suppress(TypeError):  # from Python 3.14, a count does not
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
        self.note_reached(self._reachable[id(value)][1])
        return self._reachable[id(value)][1]

    def note_source(self, value: object, source: Source) -> None:
        self._reachable.setdefault(id(value), ([Reached(value)], []))
        self.sources[id(value)] = source or self.sources.get(id(value))
        if isinstance(value, types.MethodType | types.BuiltinFunctionType) and value.__self__:
            self.sources.setdefault(id(value.__self__), Reached(value.__self__, value, "__self__"))

    def note_code(self, code: types.CodeType) -> None:
        if origin_of(code.co_filename) is not Origin.TORCH:
            if _bypasses_setattr(code):
                self._writers.anything = self._module_writers.anything = True
            self._writers.names |= bytecode.scan(code).stored
            self._writers.anything |= bytecode.scan(code).stores_anywhere
            self._writers.augments |= {(code, each) for each in bytecode.scan(code).augments}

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
        return [each.value for each in self._reachable.get(id(value), ([], []))[0]]

    def is_understood(self, value: object) -> bool:
        is_foreign = value is not print and purity.is_foreign(value)
        return not (is_foreign or any(map(_is_opaque, self._in_containers(value))))

    def names_a_foreign_part(self, code: types.CodeType) -> bool:
        """A read of a plain object's attribute is not seen, so to name one counts as using it."""
        return not self._foreign_parts.isdisjoint((*code.co_names, *code.co_consts))

    def holds_an_iterator(self, value: object) -> bool:
        found = self._in_containers(value)
        return any(isinstance(each, Iterator) and not isinstance(each, io.IOBase) for each in found)

    def _in_containers(self, value: object) -> list[object]:
        found = state.walk(value, lambda each: type(each) in (tuple, list, dict), 1)
        return [each.value for each in found]

    def is_a_copy(self, value: object) -> bool:
        return any(value is each for _, each in self._copies.values())

    def _is_plain(self, value: object) -> bool:
        if not isinstance(value, nn.Module):
            return True
        return self.tree.path_of(value) is None and patterns.is_bare(value)

    def _start(self, reached: Reached, name: str) -> Entry | None:
        value = reached.value
        self.sources.setdefault(id(value), reached)
        if isinstance(value, torch.Tensor):
            self.on_tensor(value)
        elif isinstance(value, nn.Module):
            if self._is_plain(value):
                return self.watch_namespace(value, name)
            self.modules.update(map(id, value.modules()))
            return None
        if structures.storage_of(value):
            attributes = structures.attributes_of(value).items()
            self._foreign_parts.update(k for k, each in attributes if purity.is_foreign(each))
        if id(value) not in self.entries and (piece := state.piece_of(value)):
            self.entries[id(value)] = Entry(name, piece, self._writers)
        # The monitor sees who draws from Python's generator, so a mere mention is no fault.
        return None if isinstance(value, random.Random) else self.entries.get(id(value))

    def watch_function(self, function: object) -> list[Entry]:
        """Watch the attributes and the default arguments of one of the user's functions."""
        if not isinstance(function, types.FunctionType):
            return []
        if origin_of(function.__code__.co_filename) <= Origin.TORCH:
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

    def watch_namespace(
        self, owner: type | nn.Module, name: str, is_patched: bool = False
    ) -> Entry:
        """Watch an owner's attributes; if ``is_patched``, only against ``object.__setattr__``."""
        kind: Any = type if isinstance(owner, type) else object
        writers = self._module_writers if is_patched else self._writers

        def read() -> tuple[dict[Any, object], dict[str, object]]:
            # Python itself stores caches under dunder names; the tracer patches __call__.
            return {}, {k: v for k, v in vars(owner).items() if kind is object or k[:2] != "__"}

        def write(saved: tuple[dict[Any, object], dict[str, object]]) -> None:
            for key in read()[1].keys() - saved[1].keys():
                kind.__delattr__(owner, key)
            for key, value in saved[1].items():
                if vars(owner).get(key, MISSING) is not value:
                    kind.__setattr__(owner, key, value)

        if id(owner) not in self.entries:
            self.entries[id(owner)] = Entry(name, Piece(read, write, state.same_parts), writers)
        return self.entries[id(owner)]

    @contextlib.contextmanager
    def undoing_writes(self, entries: Iterable[Entry]) -> Iterator[None]:
        """Undo what the block does to these, and to all that it is seen to reach."""
        self.reached = {id(each): each for each in entries}
        try:
            yield
        finally:
            reached, self.reached = self.reached, None
            for entry in reached.values():
                entry.settle()

    def note_reached(self, entries: Iterable[Entry]) -> None:
        if self.reached is not None:
            self.reached.update({id(each): each for each in entries})

    def restore(self) -> None:
        for entry in self.entries.values():
            entry.settle()
