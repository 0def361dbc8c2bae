"""Copies of values that later in-place operations cannot change.

A snapshot is flat. It maps each place in the value, spelled as in Python, to what is there::

    (logits, {"n": 3})   ->   {"": ContainerSnapshot(tuple, ["[0]", "[1]"]), "[0]": TensorCopy(...),
                               "[1]": ContainerSnapshot(dict, ["['n']"]), "[1]['n']": 3}

So two values are compared place by place, and a place is also how a message names it.
"""

import sys
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from fxhooks.objects.equality import identical
from fxhooks.objects.nesting import children, walk
from fxhooks.objects.structures import ATOMS, attributes_of, is_array

Snapshot = dict[str, object]
# Enough for a cache of caches of layers, without following a back-reference into a whole program.
_DEPTH = 3


@dataclass(eq=False, slots=True)
class TensorCopy:
    """A tensor's values, with what ``detach`` and ``clone`` do not keep."""

    values: torch.Tensor
    requires_grad: bool
    kind: type


class ContainerSnapshot(NamedTuple):
    """A container or an object. Its items or attributes have places of their own."""

    kind: type
    keys: list[str]


class Camera:
    """Takes snapshots. A tensor that has not changed since its last one is not copied again."""

    def __init__(self) -> None:
        # By the tensor's id. That may be reused, which is harmless: the values are compared.
        self._latest: dict[int, TensorCopy] = {}

    def snapshots(self, values: dict[str, object]) -> dict[str, Snapshot]:
        return {name: self.snapshot(value) for name, value in values.items()}

    def snapshot(self, value: object) -> Snapshot:
        return {
            place: self.copy(each) if isinstance(each, torch.Tensor) else each
            for place, each in places_in(value).items()
        }

    def copy(self, tensor: torch.Tensor) -> TensorCopy:
        known, traits = self._latest.get(id(tensor)), (tensor.requires_grad, type(tensor))
        is_alike = known is not None and (known.requires_grad, known.kind) == traits
        if known is None or not (is_alike and identical(known.values, tensor)):
            known = self._latest[id(tensor)] = TensorCopy(copy_values(tensor), *traits)
        return known


def places_in(root: object) -> Snapshot:
    """As a snapshot, but with the tensors themselves."""
    if isinstance(root, (torch.Tensor, *ATOMS)):
        return {"": root}
    depths: dict[int, int] = {}  # how many objects lie above each value
    containers: dict[int, ContainerSnapshot] = {}

    def parts(value: Any) -> dict[str, object] | None:
        depth = depths.get(id(value), 0)
        if is_array(value):
            is_numeric = value.dtype.kind in "biufc"
            inside = {".data": torch.as_tensor(value.copy()) if is_numeric else value.tolist()}
        elif (items := children(list(value) if isinstance(value, deque) else value)) is not None:
            form = "[{!r}]" if hasattr(value, "__getitem__") else ".{}"
            inside = {form.format(key): item for key, item in items.items()}
        elif is_record(value):
            attributes, depth = attributes_of(value) if depth < _DEPTH else {}, depth + 1
            inside = {f".{name}": item for name, item in attributes.items()}
        else:
            return None
        depths.update(dict.fromkeys(map(id, inside.values()), depth))
        containers[id(value)] = ContainerSnapshot(type(value), list(inside))
        return inside

    found: Snapshot = {}
    for keys, value, _, is_leaf in walk(root, parts):
        leaf = set(value) if isinstance(value, set) else value
        found["".join(map(str, keys))] = leaf if is_leaf else containers[id(value)]
    return found


def tensors_of(values: dict[str, Snapshot]) -> dict[str, torch.Tensor]:
    """The tensors in some named snapshots, by places such as ``args[0]['mask']``."""
    places = ((name + at, each) for name in values for at, each in values[name].items())
    return {place: each.values for place, each in places if isinstance(each, TensorCopy)}


def holds_values(tensor: torch.Tensor) -> bool:
    """Whether a tensor holds measures, as opposed to indices, lengths or a mask."""
    return tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized


def copy_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def is_record(value: object) -> bool:
    """Whether ``value`` is an object of the user's or a library's, such as a key-value cache.

    Python's and PyTorch's own objects (loggers, locks, graphs, process groups) are machinery.
    """
    if isinstance(value, SimpleNamespace):
        return True
    if isinstance(value, type | torch.nn.Module | int | float | str):
        return False
    if isinstance(value, torch.distributions.Distribution):
        return True
    package = str(type(value).__module__).partition(".")[0]
    if package in sys.stdlib_module_names or package in ("torch", "numpy", "fxhooks"):
        return False
    return hasattr(value, "__dict__") or hasattr(type(value), "__slots__")
