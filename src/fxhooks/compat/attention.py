"""The private parts of PyTorch's attention: its fast path, its masks and its kernels' order."""

import sys
import types
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def multi_head_with(kernel: Callable[..., Tensor]) -> Callable[..., Any]:
    """``multi_head_attention_forward``, with ``kernel`` for its ``scaled_dot_product_attention``.

    A function mode sees that function as one operation, and nothing inside it. So this is the same
    code with other globals, which also keep it from handing itself to a mode again.
    """
    original = functional.multi_head_attention_forward
    replaced = {"scaled_dot_product_attention": kernel, "has_torch_function": lambda _: False}
    namespace = original.__globals__ | replaced
    return types.FunctionType(original.__code__, namespace, argdefs=original.__defaults__)


def has_left_its_fast_path() -> bool:
    """Whether the running multi-head layer would be on its fast path, but for a function mode."""
    variables = _variables_in(nn.MultiheadAttention)
    if variables.get("why_not_fast_path") != "some Tensor argument has_torch_function":
        return False
    needs_gradient = any(each.requires_grad for each in variables["tensor_args"])
    return not (needs_gradient and torch.is_grad_enabled())


def length_before_nesting() -> int | None:
    """The padded length of the batch that a running ``nn.TransformerEncoder`` has nested."""
    source = _variables_in(nn.TransformerEncoder).get("src")
    return None if source is None or source.is_nested else source.size(1)


def _variables_in(cls: type[nn.Module]) -> Mapping[str, Any]:
    """The local variables of the innermost running ``forward`` of this class."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not cls.forward.__code__:
        frame = frame.f_back
    return {} if frame is None else frame.f_locals


def materialized(mask: Any, like: Tensor) -> Tensor | None:
    """A mask with contents. Those of ``torch.nn.attention.bias`` have none until they are asked."""
    return mask._materialize(like.device) if hasattr(mask, "_materialize") else mask


def save_priority() -> Callable[[], None]:
    """A function that restores the present order in which attention kernels are tried.

    On exit, ``sdpa_kernel(set_priority=True)`` only puts that order back in part.
    """
    return partial(torch._C._set_sdp_priority_order, torch._C._get_sdp_priority_order())
