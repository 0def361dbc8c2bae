"""Packing other values as tensors, to send them to the next stage; and the checks on what is sent.

The graphs of stages call these functions, so ``saved.py`` lists them.
"""

from typing import NoReturn

import torch
from torch import Tensor

from fxhooks.errors import HookError
from fxhooks.objects import structures

# A packed value is told from a real tensor by having this many dimensions, or a few more.
_NONE, _NUMBER, _SIZE, _DTYPE, _DEVICE = range(12, 17)
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}


def refuse(name: str, problem: str) -> NoReturn:
    raise HookError(
        f"The value {name!r} cannot cross from one stage to the next as tensors: {problem}. Split "
        "at a place where the model no longer needs it."
    )


def outline(value: object, name: str) -> Tensor:
    """An empty tensor with the dtype and device of ``value``, and its shape after a first 0."""
    return tensor(value, name).new_empty((0, *tensor(value, name).shape))


def like(outline: Tensor) -> Tensor:
    """A tensor of which only the shape, dtype and device mean anything."""
    return outline.new_empty(()).expand(outline.shape[1:])


def tensor(value: object, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        refuse(name, f"it is a {type(value).__name__}")
    return value


def pack(value: object, name: str) -> Tensor:
    """A tensor for a value whose type the graph does not know. A tensor stands for itself."""
    if isinstance(value, Tensor) and value.dim() < _NONE:
        return value
    if value is None:
        return torch.empty((0,) * _NONE, dtype=torch.bool)
    if isinstance(value, int | float) and type(value) in _NUMBERS:
        return torch.full((1,) * _NUMBER, value, dtype=_NUMBERS[type(value)], device="cpu")
    if isinstance(value, torch.Size):
        return torch.tensor(value, dtype=torch.int64, device="cpu").view(-1, *(1,) * (_SIZE - 1))
    if isinstance(value, torch.dtype):
        return torch.empty((0,) * _DTYPE, dtype=value)
    if isinstance(value, torch.device):
        return torch.empty((0,) * _DEVICE, dtype=torch.bool, device=value)
    refuse(name, f"it is a {type(value).__name__}")


def unpack(packed: Tensor) -> object:
    kind = packed.dim()
    if kind == _NONE:
        return None
    if kind == _NUMBER:
        return packed.item()
    if kind == _SIZE:
        return torch.Size(packed.flatten().tolist())
    if kind == _DTYPE:
        return packed.dtype
    return packed.device if kind == _DEVICE else packed


def require_parts(
    value: object, name: str, cls: type, items: tuple[object, ...], attributes: tuple[str, ...]
) -> None:
    """Check that the next stage, which builds a container from these parts, builds this one."""
    if type(value) is not cls:
        refuse(name, f"it is a {type(value).__name__}, and the graph expects a {cls.__name__}")
    found_items, found_attributes = structures.parts(value)
    if tuple(found_items) != items or set(found_attributes) != set(attributes):
        refuse(name, f"this {cls.__name__} holds other parts than the graph expects")


def require_constant(value: object, name: str, constant: object) -> None:
    if not structures.is_same_constant(value, constant):
        refuse(name, f"the graph expects it to be {constant!r}")


def require_container(value: object, name: str) -> None:
    if isinstance(value, Tensor):
        refuse(name, "the graph takes it for a tuple, which example inputs would have prevented")


def require_apart(value: object, name: str, *others: object) -> None:
    """The next stage writes to a copy of ``value``, which its views would not see."""
    if isinstance(value, Tensor) and value.numel() and not value.is_meta:
        address = value.untyped_storage().data_ptr()
        tensors = [each for each in others if isinstance(each, Tensor)]
        if any(each.untyped_storage().data_ptr() == address for each in tensors):
            refuse(name, "the next stage writes to it, and it shares memory with another value")
