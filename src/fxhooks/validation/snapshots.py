"""Copies of values that later in-place operations cannot change."""

import sys
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from fxhooks.nesting import children
from fxhooks.runtime.structures import ATOMS, attributes_of, is_array

# Enough for a cache of caches of layers, without following a back-reference into a whole program.
_DEPTH = 3
_PLAIN = (torch.Tensor, torch.nn.Parameter)


@dataclass(eq=False, slots=True)
class TensorSnapshot:
    """A copy of a tensor's values, with what ``detach`` and ``clone`` do not keep."""

    values: torch.Tensor
    requires_grad: bool
    kind: type = torch.Tensor


@dataclass(eq=False, slots=True)
class NestSnapshot:
    """A container or an object: its class, and a snapshot of each item or attribute."""

    kind: type
    items: dict[object, object]
    keys_are_attributes: bool


class Camera:
    """Takes snapshots. A tensor that has not changed since its last one is not copied again."""

    def __init__(self) -> None:
        # By the tensor's id. That may be reused, which is harmless: the values are compared.
        self._latest: dict[int, TensorSnapshot] = {}

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._tensor(tensor).values

    def snapshots(self, values: dict[str, object]) -> dict[str, object]:
        return {name: self.snapshot(value) for name, value in values.items()}

    def snapshot(self, value: Any, depth: int = _DEPTH, within: tuple[int, ...] = ()) -> object:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, ATOMS):
            return value
        if is_array(value):
            if value.dtype.kind not in "biufc":
                return self.snapshot(value.tolist(), depth, within)
            values = TensorSnapshot(torch.as_tensor(value.copy()), False)
            return NestSnapshot(type(value), {"data": values}, True)
        if isinstance(value, set):
            return set(value)
        if id(value) in within:
            return NestSnapshot(type(value), {}, False)
        items = children(list(value) if isinstance(value, deque) else value)
        by_attribute = not hasattr(value, "__getitem__")
        if items is None:
            if not is_record(value):
                return value
            items = attributes_of(value) if depth else {}
            by_attribute, depth = True, depth - 1
        within = (*within, id(value))
        copies = {key: self.snapshot(item, depth, within) for key, item in items.items()}
        return NestSnapshot(type(value), copies, by_attribute)

    def _tensor(self, tensor: torch.Tensor) -> TensorSnapshot:
        known, traits = self._latest.get(id(tensor)), (tensor.requires_grad, type(tensor))
        is_alike = known is not None and (known.requires_grad, known.kind) == traits
        if not (is_alike and identical(known.values, tensor)):
            self._latest[id(tensor)] = TensorSnapshot(copy_values(tensor), *traits)
        return self._latest[id(tensor)]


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


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The values of any kind of tensor, in one that every operator accepts."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # a DTensor: gathering it would need the other ranks to join in
        tensor = tensor.to_local()
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return tensor.float()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether ``torch.equal`` takes a tensor as it is."""
    is_special = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return type(tensor) in _PLAIN and tensor.layout is torch.strided and not is_special


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a tensor is made of others, as torchao's weights are. It may have few operators."""
    return hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested


def shape_of(tensor: torch.Tensor) -> list[Any]:
    if tensor.is_nested:
        return [list(part.shape) for part in tensor.unbind()]
    return list(tensor.shape)


def identical(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether two tensors hold exactly the same values, NaNs included."""
    if (left.dtype, left.device, left.layout) != (right.dtype, right.device, right.layout):
        return False
    if _is_plain(left) and _is_plain(right) and torch.equal(left, right):
        return True
    if shape_of(left) != shape_of(right):
        return False
    if left.is_meta:
        return True
    if left.is_sparse and right.is_sparse:  # a large adjacency matrix does not fit when dense
        left, right = left.detach().coalesce(), right.detach().coalesce()
        same_places = identical(left.indices(), right.indices())
        return same_places and identical(left.values(), right.values())
    if type(left) is type(right) and _is_wrapper(left):
        names = left.__tensor_flatten__()[0]  # type: ignore[attr-defined]
        inner = [(getattr(left, name), getattr(right, name)) for name in names]
        return all(identical(a, b) if torch.is_tensor(a) else a == b for a, b in inner)
    left, right = dense(left), dense(right)
    if torch.equal(left, right):
        return True
    return bool(((left == right) | (left.isnan() & right.isnan())).all())
