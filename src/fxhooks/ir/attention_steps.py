"""``scaled_dot_product_attention`` as separate steps, each of which can be a node of a graph.

``attend(normalize(scores(query, key)), value)`` is the fused kernel's result, rounding aside. All
of these functions compile with TorchScript, and saved graphs name them.
"""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fxhooks.compat.attention import materialized


def scores(
    query: Tensor,
    key: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The scaled and masked products. They overflow in half precision, so they are float32."""
    if not torch.jit.is_scripting():
        attn_mask = materialized(attn_mask, query)
        if _is_autocast(query):
            # The kernel gets rounded operands, so a mask of -1e9 is -inf to it in float16.
            query, key, attn_mask = _autocast(query), _autocast(key), _autocast(attn_mask)
            with torch.autocast(query.device.type, enabled=False):
                return scores(query, key, attn_mask, is_causal, scale, enable_gqa)
    if enable_gqa:
        key = key.repeat_interleave(query.size(-3) // key.size(-3), -3)
    factor = 1 / math.sqrt(query.size(-1)) if scale is None else scale
    precise = torch.promote_types(query.dtype, torch.float32)
    result = (query.to(precise) * factor) @ key.to(precise).transpose(-2, -1)
    if is_causal:
        later = torch.ones(result.shape[-2:], dtype=torch.bool, device=result.device).triu(1)
        result = result.masked_fill(later, -math.inf)
    if attn_mask is None:
        return result
    if attn_mask.dtype == torch.bool:
        return torch.where(attn_mask, result, -math.inf)
    return result + attn_mask


def normalize(scores: Tensor, query: Tensor, may_be_blind: bool) -> Tensor:
    """The softmax, in the dtype of ``query``.

    Args:
        may_be_blind: whether a query may attend to nothing. It then gets zeros, as in the kernels,
            where a plain softmax gives NaN.
    """
    if not may_be_blind:
        return scores.softmax(-1).to(query.dtype)
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0).to(query.dtype)


def attend(weights: Tensor, value: Tensor, dropout_p: float, enable_gqa: bool) -> Tensor:
    """The values, mixed by the weights after dropout."""
    if enable_gqa:
        value = value.repeat_interleave(weights.size(-3) // value.size(-3), -3)
    return functional.dropout(weights.to(value.dtype), dropout_p) @ value


def with_kernel_strides(
    output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """``output`` laid out as the fused call's result, of which the model may take a ``view``.

    PyTorch chooses among kernels with different layouts, and only running it shows which.
    """
    if not torch.jit.is_scripting():
        with _without_drawing(query, dropout_p > 0):
            fused = functional.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal,
                scale=scale, enable_gqa=enable_gqa,
            )  # fmt: skip
        output = _laid_out_like(output, fused)
    return output


def _laid_out_like(tensor: Tensor, other: Tensor) -> Tensor:
    """``tensor`` with its axes in memory in the order that those of ``other`` have."""
    # An insertion sort by falling stride, since Dynamo cannot trace `sorted` on symbolic sizes
    order: list[int] = []
    for axis in range(other.dim()):
        ahead = [each for each in order if other.stride(each) >= other.stride(axis)]
        order.insert(len(ahead), axis)
    inverse = [order.index(axis) for axis in range(other.dim())]
    return tensor.permute(order).contiguous().permute(inverse)


def _without_drawing(tensor: Tensor, is_random: bool) -> Any:
    """A context after which the random generator of the tensor's device is as it was before."""
    if not is_random:
        return contextlib.nullcontext()
    devices = [] if tensor.is_cpu else [tensor.device]
    return torch.random.fork_rng(devices, device_type=tensor.device.type)


def _is_autocast(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def _autocast(tensor: Any) -> Any:
    if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))


# Heads that are folded into the query axis


def is_fold(before: list[int], after: list[int]) -> bool:
    """Whether a reshape between these shapes moves a group of heads into the query axis.

    With 8 heads that share 2 key heads, ``[batch, 8, 1, width]`` becomes ``[batch, 2, 4, width]``,
    so that the keys need not be repeated.
    """
    if len(before) != 4 or len(after) != 4 or before[0] != after[0] or before[3] != after[3]:
        return False
    return before[1] > after[1] > 0 and before[1] % after[1] == 0


def folded_heads(query: Tensor, query_before: list[int], key: Tensor, key_before: list[int]) -> int:
    """The number of heads before they were folded, or 0 if they were not.

    The lists are the shapes from which ``query`` and ``key`` were reshaped. If the keys were merged
    in the same way, the axis held no heads but, say, the frames of a video.
    """
    if is_fold(query_before, list(query.shape)) and not is_fold(key_before, list(key.shape)):
        return query_before[1]
    return 0


def unfold(part: Tensor, heads: int) -> Tensor:
    """A part with its heads unfolded. It is always a new view, so it has a gradient of its own."""
    return part.reshape(part.size(0), heads, -1, part.size(3)) if heads else part.view_as(part)


def refold(shown: Tensor, part: Tensor) -> Tensor:
    """Undo ``unfold``."""
    return shown.reshape_as(part)
