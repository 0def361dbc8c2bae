"""Walking the nests of values that modules take and return.

``walk`` is the one traversal. It follows a link back to a parent no further, opens a shared part
once, and refuses a nest that is deeper than ``MAX_DEPTH``. The other functions are built on it, or
(``map_tensors``) visit the same places in the same order.

A nest is what a model means as a container: a tuple, list, mapping, dataclass or namespace.
``structures.py`` goes further, into the raw fields of any plain object.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

Keys: TypeAlias = tuple[Hashable, ...]  # the way from a nest to one value in it
Args: TypeAlias = tuple[object, ...]
Kwargs: TypeAlias = dict[str, object]
Nest = TypeVar("Nest")
MAX_DEPTH = 64  # containers inside containers. The cache of a language model has about five.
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


class Visit(NamedTuple):
    """One value of a nest, with the keys that lead to it and the container that holds it."""

    keys: Keys
    value: object
    parent: object
    is_leaf: bool


def walk(
    root: object, open_: Callable[[object], dict[Any, object] | None] = children
) -> Iterator[Visit]:
    """``root`` and all that it holds, depth first. ``open_`` says what one value holds.

    A container that holds other containers is visited once, however often it appears. A flat one
    is visited at each place, so ``{"a": pair, "b": pair}`` has four leaves, as it has for pytree.

    Raises:
        ValueError: the nest is deeper than ``MAX_DEPTH``.
    """
    pending: list[tuple[Keys, object, object]] = [((), root, None)]
    opened: dict[int, object] = {}  # holding each keeps its id from being reused
    while pending:
        keys, value, parent = pending.pop()
        inside = open_(value)
        if inside is not None:
            opened[id(parent)] = parent
            if id(value) in opened:
                continue
            check_depth(len(keys))
            pending += [((*keys, key), each, value) for key, each in reversed(inside.items())]
        yield Visit(keys, value, parent, inside is None)


def check_depth(depth: int) -> None:
    if depth >= MAX_DEPTH:
        raise ValueError(
            f"A value is nested more than {MAX_DEPTH} containers deep, which is as deep as fxhooks "
            "looks. Pass its tensors in a flatter container."
        )


def leaves(value: object) -> Iterator[tuple[Keys, object]]:
    """Each value in a nest that is not itself a nest, with the keys that lead to it."""
    return ((each.keys, each.value) for each in walk(value) if each.is_leaf)


def tensors_by_place(value: object) -> dict[Keys, torch.Tensor]:
    return {keys: leaf for keys, leaf in leaves(value) if isinstance(leaf, torch.Tensor)}


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors of a nest, depth first."""
    return [value] if isinstance(value, torch.Tensor) else list(tensors_by_place(value).values())


def make_tuple(kind: type, items: Iterable[object]) -> Args:
    """A tuple of class ``kind``, which may be a namedtuple, ``torch.Size`` or a return type."""
    return tuple.__new__(kind, items) if hasattr(kind, "_make") else kind(items)


def map_tensors(
    fn: Callable[[torch.Tensor], object], value: Nest, rebuilt: dict[int, Any] | None = None
) -> Nest:
    """A copy of a nest, with its types kept and ``fn`` applied to each tensor.

    A container that appears twice is copied once if it holds other containers, and twice if it is
    flat, so that ``fn`` sees the tensors that ``walk`` does. Given a dict ``rebuilt``, each is
    copied once, and is noted there as ``id(original): (original, copy)``.
    """
    return _mapped(fn, value, {} if rebuilt is None else rebuilt, rebuilt is not None, 0)


def _mapped(
    fn: Callable[[torch.Tensor], object],
    value: Any,
    copies: dict[int, Any],
    shares_flat: bool,
    depth: int,
) -> Any:
    inside = children(value)
    if inside is None:
        return fn(value) if isinstance(value, torch.Tensor) else value
    if id(value) in copies:
        return copies[id(value)][1]
    check_depth(depth)
    is_frozen = isinstance(value, tuple | Mapping) and not isinstance(value, dict | UserDict)
    if not is_frozen:  # made before its parts, which may lead back to it
        result = copy.copy(value)
        copies[id(value)] = value, result  # holding the original keeps its id from being reused
    items = {key: _mapped(fn, each, copies, shares_flat, depth + 1) for key, each in inside.items()}
    if isinstance(value, tuple):
        result = make_tuple(type(value), items.values())
    elif is_frozen:
        result = type(value)(items)
    else:
        _refill(result, items)
    copies[id(value)] = value, result
    if not shares_flat and all(children(each) is None for each in inside.values()):
        del copies[id(value)]
    return result


def with_tensors(nest: Nest, tensors: Iterable[torch.Tensor]) -> Nest:
    """A copy of ``nest`` that holds ``tensors`` in place of its own."""
    supply = iter(tensors)
    return map_tensors(lambda _: next(supply), nest)


def prepare_write_back(original: object, copied: object) -> Callable[[], None]:
    """A function that makes the containers of ``original`` follow later changes to ``copied``.

    If code is given the copy of a list and appends to it, the function appends to the list itself.
    """
    pairs = [(a.value, b.value) for a, b in zip(walk(original), walk(copied), strict=True)]
    originals = {id(twin): source for source, twin in pairs}
    before = [(source, twin, children(twin)) for source, twin in pairs if twin is not source]

    def write_back() -> None:
        for source, twin, held in before:
            now = children(twin) or {}
            if _identities(now) != _identities(held or {}):
                _refill(source, {key: originals.get(id(item), item) for key, item in now.items()})

    return write_back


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
