"""The one test of whether two tensors hold the same values, for every kind of tensor."""

from typing import Any

import torch

_PLAIN = (torch.Tensor, torch.nn.Parameter)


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
