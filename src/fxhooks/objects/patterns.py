"""Descriptions of Python values, to tell later whether a value is still what the graph assumed.

A pattern names modules by path and leaves the values of tensors open, so it holds for a deep copy
or a loaded model as it does for the original. ``str(pattern)`` reads after the word "is".
"""

import array
import hashlib
import itertools
import random
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from fxhooks.compat.dispatcher import is_operator
from fxhooks.compat.nn_internals import MEMBER_TABLES, child_table, has_hooks
from fxhooks.objects.structures import ATOMS, CODE, contents, is_array, is_same_constant, is_value

MISSING = object()  # in place of the value of an attribute, key or variable that is not set
MAX_DEPTH = 8  # objects inside objects; lists, tuples and dicts do not count
_REPEATS = 2000  # how often one pattern may describe a part that it has described before
_BUFFERS = (bytearray, memoryview, array.array)
# Each use of one is a call that the tracer sees, so a graph serves any other of the same class.
_INTERCHANGEABLE = (torch.Generator, random.Random, Iterator)


class Pattern:
    """A predicate on one value. Subclasses are frozen dataclasses, so patterns compare by value."""

    is_setting = False  # whether it is about a plain value, which a hook or a leaf may assign to

    def matches(self, value: object, root: nn.Module | None) -> bool:
        """Whether ``value`` fits. Without a ``root``, any module fits a module's path."""
        raise NotImplementedError

    def __str__(self) -> str:
        return "unchanged"


@dataclass(frozen=True)
class Anything(Pattern):
    """Any value. Like ``Present`` it refuses a proxy, which means that FX is tracing the call."""

    def matches(self, value: object, root: nn.Module | None) -> bool:
        return not isinstance(value, fx.Proxy)


@dataclass(frozen=True)
class Present(Pattern):
    def matches(self, value: object, root: nn.Module | None) -> bool:
        return value is not None and value is not MISSING and not isinstance(value, fx.Proxy)

    def __str__(self) -> str:
        return "not None"


@dataclass(frozen=True)
class Absent(Pattern):
    is_setting = True

    def matches(self, value: object, root: nn.Module | None) -> bool:
        return value is MISSING

    def __str__(self) -> str:
        return "not set"


@dataclass(frozen=True)
class AbsentOr(Pattern):
    """A global with the name of a built-in: it is not set, or it is that built-in, ``value``."""

    value: object

    def matches(self, value: object, root: nn.Module | None) -> bool:
        return value is MISSING or value is self.value

    def __str__(self) -> str:
        return "the built-in"


@dataclass(frozen=True)
class AnyTensor(Pattern):
    def matches(self, value: object, root: nn.Module | None) -> bool:
        return isinstance(value, torch.Tensor)

    def __str__(self) -> str:
        return "a tensor"


@dataclass(frozen=True)
class ModuleAt(Pattern):
    path: str | None = None  # None for any module

    def matches(self, value: object, root: nn.Module | None) -> bool:
        if self.path is None or root is None:
            return isinstance(value, nn.Module)
        return value is find_module(root, self.path)

    def __str__(self) -> str:
        if self.path is None:
            return "a module"
        return f"module {self.path!r}" if self.path else "the root module"


@dataclass(frozen=True)
class Equal(Pattern):
    value: object
    is_setting = True

    def matches(self, value: object, root: nn.Module | None) -> bool:
        return value is self.value or is_same_constant(self.value, value)

    def __str__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Identical(Pattern):
    value: object
    is_setting = True

    def matches(self, value: object, root: nn.Module | None) -> bool:
        # Each read of a built-in method makes a new object.
        return _is(value, self.value) or (isinstance(value, CODE) and value == self.value)

    def __str__(self) -> str:
        return str(getattr(self.value, "__qualname__", "the same object"))


@dataclass(frozen=True)
class Declared(Pattern):
    """A method or a property of a module's class."""

    cls: type
    value: object

    def matches(self, value: object, root: nn.Module | None) -> bool:
        return value is self.value or (isinstance(value, types.MethodType) and value == self.value)

    def __str__(self) -> str:
        return f"the one that {self.cls.__name__} defines"


@dataclass(frozen=True)
class OfType(Pattern):
    """A value of exactly this class. In a loaded pattern, a local class goes by its name."""

    cls: type | str

    def matches(self, value: object, root: nn.Module | None) -> bool:
        if self.cls is torch.Tensor and torch.compiler.is_compiling():
            return isinstance(value, torch.Tensor)  # a compiler's own classes stand for plain ones
        return _is(type(value), self.cls)

    def __str__(self) -> str:
        return f"of type {getattr(self.cls, '__name__', self.cls)}"


@dataclass(frozen=True)
class InstanceOf(Pattern):
    """A value for which ``isinstance`` gives ``answer``."""

    classes: type | tuple[type, ...]
    answer: bool

    def matches(self, value: object, root: nn.Module | None) -> bool:
        return isinstance(value, self.classes) == self.answer

    def __str__(self) -> str:
        return f"{'' if self.answer else 'not '}an instance of {self.classes}"


@dataclass(frozen=True)
class Array(Pattern):
    """A NumPy array or a buffer, by a hash of its contents."""

    digest: tuple[object, ...]
    is_setting = True

    def matches(self, value: object, root: nn.Module | None) -> bool:
        return (is_array(value) or isinstance(value, _BUFFERS)) and _digest(value) == self.digest


@dataclass(frozen=True)
class Members(Pattern):
    """A set of this size, which holds these constants."""

    constants: frozenset[object]
    size: int
    is_setting = True

    def matches(self, value: object, root: nn.Module | None) -> bool:
        return isinstance(value, set) and self.constants <= value and len(value) == self.size


@dataclass(frozen=True)
class Names(Pattern):
    """A module's table of children, parameters or buffers, by the names that are not ``None``."""

    names: tuple[str, ...]

    def matches(self, value: object, root: nn.Module | None) -> bool:
        if not isinstance(value, dict):
            return False
        return [name for name, each in value.items() if each is not None] == list(self.names)

    def __str__(self) -> str:
        return ", ".join(self.names) or "none"


@dataclass(frozen=True)
class Parts(Pattern):
    """A container or an object, by what it holds."""

    cls: type | str
    items: tuple[tuple[Hashable, Pattern], ...]
    attributes: tuple[tuple[str, Pattern], ...]
    is_setting = True

    def matches(self, value: object, root: nn.Module | None) -> bool:
        if not _is(type(value), self.cls):
            return False
        items, attributes = contents(value) or ({}, {})
        if len(attributes) != len(self.attributes):
            return False
        if len(items) != len(self.items):
            return False
        for (expected, inner), (key, item) in zip(self.items, items.items(), strict=True):
            if not (
                (key is expected or is_same_constant(expected, key)) and inner.matches(item, root)
            ):
                return False
        for name, inner in self.attributes:
            if not inner.matches(attributes.get(name, MISSING), root):
                return False
        return True

    def __str__(self) -> str:
        if self.cls not in (list, tuple, dict) or len(self.items) > 8:
            return f"a {getattr(self.cls, '__name__', self.cls)} with the same contents"
        if self.cls is dict:
            return "{" + ", ".join(f"{key!r}: {inner}" for key, inner in self.items) + "}"
        inside = ", ".join(str(inner) for _, inner in self.items)
        return f"[{inside}]" if self.cls is list else f"({inside})"


@dataclass(frozen=True)
class Entries(Pattern):
    """A dict, by some of its keys. The others may come and go."""

    items: tuple[tuple[Hashable, Pattern], ...]
    is_setting = True

    def matches(self, value: object, root: nn.Module | None) -> bool:
        if not isinstance(value, dict):
            return False
        return all(inner.matches(dict.get(value, key, MISSING), root) for key, inner in self.items)

    def __str__(self) -> str:
        return "{" + "".join(f"{key!r}: {inner}, " for key, inner in self.items[:8]) + "...}"


@dataclass(frozen=True)
class Registry(Entries):
    """A library's table, which grows with each model that is built.

    The traced code may have looked up a key and not found it, so a new key could change its path.
    Only the keys for which ``is_about_others`` is true may come and go.
    """

    is_about_others: Callable[[object], bool]

    def matches(self, value: object, root: nn.Module | None) -> bool:
        if not (isinstance(value, dict) and super().matches(value, root)):
            return False
        return sum(not self.is_about_others(key) for key in dict.keys(value)) == len(self.items)


ANYTHING, PRESENT, ABSENT, TENSOR, MODULE = Anything(), Present(), Absent(), AnyTensor(), ModuleAt()


def describe(
    value: object,
    path_of: Callable[[nn.Module], str | None],
    is_about_others: Callable[[object], bool] | None = None,
    on_part: Callable[[str, object, bool], object] = lambda *_: None,
) -> Pattern:
    """The pattern that only values equal to this one match, whatever their tensors hold.

    An object that cannot be taken apart is only matched by itself.

    Args:
        path_of: gives the path of a module of the model.
        is_about_others: given for a library's variable. It tells which keys of a ``Registry`` do
            not concern this model.
        on_part: is called with each part, the name that leads to it, and whether it is left closed
            for being too deep or too often shared.
    """
    opened: set[int] = set()
    described: set[int] = set()
    repeats = itertools.count()

    def visit(value: object, name: str, depth: int) -> Pattern:
        # In a web of containers that share each other, repeats would take exponential time.
        is_too_much = depth >= MAX_DEPTH or (id(value) in described and next(repeats) > _REPEATS)
        on_part(name, value, is_too_much)
        if value is MISSING:
            return ABSENT
        if isinstance(value, (*ATOMS, slice)) or is_value(value):
            return Equal(value)
        if isinstance(value, torch.Tensor):
            return TENSOR
        if isinstance(value, nn.Module) and (path_of(value) is not None or not is_empty(value)):
            return ModuleAt(path_of(value))
        if isinstance(value, CODE) or is_operator(value):
            return Identical(value)
        if is_array(value) or isinstance(value, _BUFFERS):
            return Array(_digest(value))
        if isinstance(value, set):
            return Members(frozenset(value), len(value))
        if id(value) in opened:  # objects may point at each other
            return OfType(type(value))
        inside = contents(value)
        if inside is None or is_too_much:
            is_generator = str(type(value).__module__).startswith("numpy.random")
            is_any = is_generator or isinstance(value, _INTERCHANGEABLE)
            return OfType(type(value)) if is_any else Identical(value)
        opened.add(id(value))
        described.update([id(value)] if any(inside) else [])
        count, is_object = len(opened), type(value) not in (tuple, list, dict)

        def parts(group: dict[Any, object]) -> tuple[tuple[Any, Pattern], ...]:
            return tuple(
                (key, visit(each, key if type(key) is str else name, depth + is_object))
                for key, each in group.items()
            )

        if is_about_others and isinstance(value, dict) and _is_registry(value):
            kept = {key: each for key, each in inside[0].items() if not is_about_others(key)}
            pattern: Pattern = Registry(parts(kept), is_about_others)
        else:
            pattern = Parts(type(value), parts(inside[0]), parts(inside[1]))
        # What is held twice is described twice, unless that could take exponential time.
        if not is_object or len(opened) == count:
            opened.discard(id(value))
        return pattern

    return visit(value, "", 0)


def _is_registry(table: dict[object, object]) -> bool:
    """A guess at whether a library's dict registers objects, and does not hold settings."""
    is_by_object = all(isinstance(key, type | nn.Module | weakref.ref) for key in table)
    holds_settings = any(isinstance(each, int | float | str) for each in dict.values(table))
    return bool(table) and (is_by_object or not holds_settings)


def is_empty(module: nn.Module) -> bool:
    """Whether a module has no weights, children or hooks, and so is just a plain object."""
    members = (each for table in MEMBER_TABLES for each in getattr(module, table).values())
    return all(each is None for each in members) and not has_hooks(module)


def find_module(root: nn.Module, path: str) -> Any:
    """The module at ``path``, or ``None``."""
    for name in path.split(".") if path else ():
        if (child := child_table(root).get(name)) is None:
            return None
        root = child
    return root


def _digest(values: Any) -> tuple[object, ...]:
    if not is_array(values):
        return type(values).__name__, len(values), hashlib.sha256(bytes(values)).hexdigest()
    return str(values.dtype), values.shape, hashlib.sha256(values.tobytes()).hexdigest()


def _is(value: object, expected: object) -> bool:
    """In a loaded pattern, a class or function that was made inside another goes by name."""
    if type(expected) is str:
        return getattr(value, "__qualname__", None) == expected
    return value is expected
