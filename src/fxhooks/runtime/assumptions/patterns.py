"""Descriptions of Python values, to tell later whether a value is still what the graph assumed.

A pattern is a tuple that starts with its kind. It names modules by path and leaves the values of
tensors open, so it holds for a deep copy or a loaded model as it does for the original.
"""

import functools
import hashlib
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from fxhooks.runtime.structures import ATOMS, is_same_constant, parts, storage_of
from fxhooks.torch_private import MEMBER_TABLES, child_table, has_hooks, is_operator

Pattern = tuple[Any, ...]

MISSING = object()
ANYTHING: Pattern = ("anything",)
PRESENT: Pattern = ("present",)
ABSENT: Pattern = ("absent",)
TENSOR: Pattern = ("tensor",)
MODULE: Pattern = ("module",)

_BY_IDENTITY = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)
MAX_DEPTH = 8


def is_array(value: Any) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "tobytes")


def _digest(array: Any) -> tuple[Any, ...]:
    return str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()


def is_bare(module: nn.Module) -> bool:
    """Whether a module has no weights, children or hooks: outside a model, it is a plain object."""
    members = (each for table in MEMBER_TABLES for each in getattr(module, table).values())
    return all(each is None for each in members) and not has_hooks(module)


def contents(value: Any) -> tuple[dict[Any, Any], dict[str, Any]] | None:
    """The parts of anything whose behaviour follows from them, callables included."""
    if isinstance(value, types.MethodType):
        return {}, {"__func__": value.__func__, "__self__": value.__self__}
    if isinstance(value, functools.partial):
        return {}, {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, nn.Module):
        return {}, dict(vars(value))
    if isinstance(value, deque):
        return dict(enumerate(value)), {}
    return parts(value) if storage_of(value) else None


def describe(value: Any, path_of: Callable[[nn.Module], str | None]) -> Pattern:
    """The pattern that only values equal to this one match, whatever their tensors hold."""
    return _describe(value, path_of, set(), 0)


def _describe(value: Any, path_of: Callable[..., Any], opened: set[int], depth: int) -> Pattern:
    if value is MISSING:
        return ABSENT
    if isinstance(value, (*ATOMS, slice)):
        return "equal", value
    if isinstance(value, torch.Tensor):
        return TENSOR
    if isinstance(value, nn.Module):
        path = path_of(value)
        if path is not None or not is_bare(value):
            return MODULE if path is None else ("module at", path)
    if isinstance(value, _BY_IDENTITY) or is_operator(value):
        return "identical", value
    if is_array(value):
        return "array", _digest(value)
    if isinstance(value, set):
        return "members", frozenset(each for each in value if isinstance(each, ATOMS)), len(value)
    inside = contents(value)
    if inside is None or id(value) in opened or depth >= MAX_DEPTH:
        return "type", type(value)
    if type(value) not in (tuple, list, dict):  # objects that point at each other are opened once
        opened.add(id(value))
    items, attributes = (
        tuple((_key(k), _describe(each, path_of, opened, depth + 1)) for k, each in group.items())
        for group in inside
    )
    return "parts", type(value), items, attributes


def _key(key: Any) -> Any:
    """Keys that are objects do not survive a copy, so only their place is kept."""
    if isinstance(key, tuple):
        return tuple(_key(each) for each in key)
    return key if isinstance(key, ATOMS) else None


def find_module(root: Any, path: str) -> Any:
    """The module at ``path``, or ``None``."""
    for name in path.split(".") if path else ():
        root = child_table(root).get(name)
        if root is None:
            break
    return root


def matches(pattern: Pattern, value: Any, root: nn.Module | None) -> bool:
    """Whether ``value`` fits. Without a ``root``, any module fits a module's path."""
    kind = pattern[0]
    if kind == "equal":
        return is_same_constant(pattern[1], value)
    if kind == "tensor":
        return isinstance(value, torch.Tensor)
    if kind == "present":
        return value is not None and not isinstance(value, fx.Proxy)
    if kind == "anything":
        return not isinstance(value, fx.Proxy)
    if kind == "absent":
        return value is MISSING
    if kind == "module" or (kind == "module at" and root is None):
        return isinstance(value, nn.Module)
    if kind == "module at":
        return value is find_module(root, pattern[1])
    if kind == "identical":
        return _is(value, pattern[1]) or (isinstance(value, _BY_IDENTITY) and value == pattern[1])
    if kind == "declared":
        return value is pattern[2] or (isinstance(value, types.MethodType) and value == pattern[2])
    if kind == "type":
        return _is(type(value), pattern[1])
    if kind == "array":
        return is_array(value) and _digest(value) == pattern[1]
    if kind == "members":
        return isinstance(value, set) and pattern[1] <= value and len(value) == pattern[2]
    if kind == "names":
        return [name for name, each in value.items() if each is not None] == list(pattern[1])
    return _is(type(value), pattern[1]) and _parts_match(pattern, value, root)


def _is(value: Any, expected: Any) -> bool:
    return (
        getattr(value, "__qualname__", None) == expected
        if type(expected) is str
        else value is expected
    )


def portable(pattern: Pattern) -> Pattern:
    """A pattern that pickles: a class or function that was made inside another goes by name."""
    if pattern[0] not in ("identical", "type", "parts"):
        return pattern
    name = str(getattr(pattern[1], "__qualname__", ""))
    groups = (tuple((key, portable(each)) for key, each in group) for group in pattern[2:])
    return pattern[0], name if "<" in name else pattern[1], *groups


def _parts_match(pattern: Pattern, value: Any, root: nn.Module | None) -> bool:
    items, attributes = contents(value) or ({}, {})
    if len(items) != len(pattern[2]) or len(attributes) != len(pattern[3]):
        return False
    if [_key(key) for key in items] != [key for key, _ in pattern[2]]:
        return False
    for (_, inner), item in zip(pattern[2], items.values(), strict=True):
        if not matches(inner, item, root):
            return False
    return all(matches(inner, attributes.get(name, MISSING), root) for name, inner in pattern[3])


def in_words(pattern: Pattern) -> str:
    """A pattern as it reads after "is"."""
    kind = pattern[0]
    if kind == "equal":
        return repr(pattern[1])
    if kind == "identical":
        return str(getattr(pattern[1], "__qualname__", "the same object"))
    if kind == "declared":
        return f"the one that {pattern[1].__name__} defines"
    if kind == "module at":
        return f"module {pattern[1]!r}" if pattern[1] else "the root module"
    if kind == "type":
        return f"of type {getattr(pattern[1], '__name__', pattern[1])}"
    if kind == "parts" and pattern[1] in (list, tuple, dict) and len(pattern[2]) <= 8:
        if pattern[1] is dict:
            return "{" + ", ".join(f"{key!r}: {in_words(p)}" for key, p in pattern[2]) + "}"
        inside = ", ".join(in_words(inner) for _, inner in pattern[2])
        return f"[{inside}]" if pattern[1] is list else f"({inside})"
    if kind == "parts":
        return f"a {getattr(pattern[1], '__name__', pattern[1])} with the same contents"
    words = {"tensor": "a tensor", "present": "not None", "absent": "not set", "module": "a module"}
    return words.get(kind, "unchanged")
