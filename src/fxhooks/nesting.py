"""Walking the nests of values that modules take and return."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar, cast

import torch

Keys: TypeAlias = tuple[Hashable, ...]  # the way from a nest to one value in it
Args: TypeAlias = tuple[object, ...]
Kwargs: TypeAlias = dict[str, object]
Nest = TypeVar("Nest")
_NEVER_NESTS = frozenset({torch.Tensor, type(None), bool, int, float, str})


def as_arguments(args: object, name: str = "args") -> Args:
    """Positional arguments as a tuple. A bare tensor is one argument, and is never unpacked."""
    if isinstance(args, torch.Tensor):
        return (args,)
    if not isinstance(args, tuple):
        raise TypeError(
            f"{name} must be a tuple of positional arguments, not a {type(args).__name__}. "
            "To pass this value as the only argument, write (value,)."
        )
    return args


def children(value: object) -> dict[Any, object] | None:
    """What a tuple, list, mapping, dataclass or namespace holds, by key; otherwise ``None``."""
    if type(value) in _NEVER_NESTS:  # the commonest values, spared the slower tests below
        return None
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, SimpleNamespace):
        return dict(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def leaves(value: object, path: Keys = ()) -> Iterator[tuple[Keys, object]]:
    """Each value in a nest that is not itself a nest, with the keys that lead to it."""
    inside = children(value)
    if inside is None:
        yield path, value
    else:
        for key, child in inside.items():
            yield from leaves(child, (*path, key))


def tensors_by_place(value: object) -> dict[Keys, torch.Tensor]:
    return {keys: leaf for keys, leaf in leaves(value) if isinstance(leaf, torch.Tensor)}


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors of a nest, depth first."""
    return list(tensors_by_place(value).values())


def make_tuple(kind: type, items: Iterable[object]) -> Args:
    """A tuple of class ``kind``, which may be a namedtuple, ``torch.Size`` or a return type."""
    return tuple.__new__(kind, items) if hasattr(kind, "_make") else kind(items)


def map_tensors(
    fn: Callable[[torch.Tensor], object], value: Nest, rebuilt: dict[int, Any] | None = None
) -> Nest:
    """A copy of a nest, with its types kept and ``fn`` applied to each tensor.

    Given an empty dict as ``rebuilt``, a container that appears twice is copied once.
    """
    if isinstance(value, torch.Tensor):
        return cast(Nest, fn(value))
    inside = children(value)
    if inside is None:
        return value
    if rebuilt is not None and id(value) in rebuilt:
        return rebuilt[id(value)][1]
    items = {key: map_tensors(fn, child, rebuilt) for key, child in inside.items()}
    result = _with_items(value, items)
    if rebuilt is not None:
        rebuilt[id(value)] = value, result  # holding the original keeps its id from being reused
    return result


def with_tensors(nest: Nest, tensors: Iterable[torch.Tensor]) -> Nest:
    """A copy of ``nest`` that holds ``tensors`` in place of its own."""
    supply = iter(tensors)
    return map_tensors(lambda _: next(supply), nest)


def prepare_write_back(original: object, copied: object) -> Callable[[], None]:
    """A function that repeats on a nest what has since been done to the containers of its copy."""
    pairs = list(_pairs(original, copied))
    originals = {id(twin): source for source, twin in pairs}
    before = [(source, twin, children(twin)) for source, twin in pairs if twin is not source]

    def write_back() -> None:
        for source, twin, held in before:
            now = children(twin) or {}
            if _identities(now) != _identities(held or {}):
                _refill(source, {key: originals.get(id(item), item) for key, item in now.items()})

    return write_back


def _with_items(value: Nest, items: dict[Hashable, object]) -> Nest:
    if isinstance(value, tuple):
        return cast(Nest, make_tuple(type(value), items.values()))
    if isinstance(value, Mapping) and not isinstance(value, dict | UserDict):
        return type(value)(items)  # type: ignore[call-arg]
    result = copy.copy(value)
    _refill(result, items)
    return result


def _refill(container: object, items: dict[Hashable, object]) -> None:
    if isinstance(container, list):
        container[:] = items.values()
    elif isinstance(container, MutableMapping):
        if list(container) != list(items):
            container.clear()
        for key, item in items.items():
            container[key] = item
    else:
        for name, item in items.items():
            object.__setattr__(container, str(name), item)  # frozen dataclasses refuse setattr


def _identities(items: dict[Hashable, object]) -> list[tuple[Hashable, int]]:
    return [(key, id(item)) for key, item in items.items()]


def _pairs(original: object, copied: object) -> Iterator[tuple[object, object]]:
    yield original, copied
    copies = children(copied) or {}
    for key, child in (children(original) or {}).items():
        yield from _pairs(child, copies[key])
