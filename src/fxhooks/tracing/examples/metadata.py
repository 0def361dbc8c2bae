"""A node's ``meta["tensor_meta"]``, which FX's tools read for the shape of its value."""

from typing import Any

import torch
from torch import fx
from torch.fx.passes.shape_prop import TensorMetadata

from fxhooks.compat.tracing import without_function_modes
from fxhooks.tracing.examples.log import is_blank

_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


def describe_example(node: fx.Node, value: Any) -> None:
    """Note the shape and dtype of a tensor, or of a tuple of tensors, as ``ShapeProp`` does."""
    with without_function_modes():  # the tracer's own would be called for each field
        if _is_described(value):
            node.meta["tensor_meta"] = _metadata(value)
        elif type(value) is tuple and value and all(map(_is_described, value)):
            node.meta["tensor_meta"] = tuple(map(_metadata, value))


def _is_described(value: Any) -> bool:
    has_data = isinstance(value, torch.Tensor) and not is_blank(value)
    return has_data and value.layout is torch.strided and not value.is_nested


def _metadata(x: torch.Tensor) -> TensorMetadata:
    """``ShapeProp`` has a function for this, which imports SymPy. This one omits ``qparams``."""
    order = next((each for each in _FORMATS if x.is_contiguous(memory_format=each)), None)
    return TensorMetadata(x.shape, x.dtype, x.requires_grad, x.stride(), order, x.is_quantized, {})
