"""Walking the nests of values that modules take and return."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch


def as_arguments(args: Any, name: str = "args") -> tuple[Any, ...]:
    """Positional arguments as a tuple. A bare tensor is one argument, and is never unpacked."""
    if isinstance(args, torch.Tensor):
        return (args,)
    if not isinstance(args, tuple):
        raise TypeError(
            f"{name} must be a tuple of positional arguments, not a {type(args).__name__}. "
            "To pass this value as the only argument, write (value,)."
        )
    return args


def children(value: Any) -> dict[Any, Any] | None:
    """What a tuple, list, mapping, dataclass or namespace holds, by key; otherwise ``None``."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, SimpleNamespace):
        return dict(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each value in a nest that is not itself a nest, with the keys that lead to it."""
    inside = children(value)
    if inside is None:
        yield path, value
    else:
        for key, child in inside.items():
            yield from leaves(child, (*path, key))


def make_tuple(kind: type, items: Any) -> Any:
    """A tuple of class ``kind``, which may be a namedtuple, ``torch.Size`` or a return type."""
    return tuple.__new__(kind, items) if hasattr(kind, "_make") else kind(items)


def map_tensors(fn: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """A copy of a nest, with its types kept and ``fn`` applied to each tensor."""
    if isinstance(value, torch.Tensor):
        return fn(value)
    inside = children(value)
    if inside is None:
        return value
    mapped = {key: map_tensors(fn, child) for key, child in inside.items()}
    if isinstance(value, tuple):
        return make_tuple(type(value), mapped.values())
    if isinstance(value, list | dict):
        result = copy.copy(value)
        for key, child in mapped.items():
            result[key] = child
        return result
    if isinstance(value, Mapping):
        return type(value)(mapped)  # type: ignore[call-arg]
    result = copy.copy(value)
    for key, child in mapped.items():
        object.__setattr__(result, key, child)  # frozen dataclasses refuse setattr
    return result
