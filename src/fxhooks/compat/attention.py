"""What the parts of attention must know of PyTorch's own attention code."""

import types
from collections.abc import Callable
from typing import Any

from torch import Tensor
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


def materialized(mask: Any, like: Tensor) -> Tensor | None:
    """A mask with contents. Those of ``torch.nn.attention.bias`` have none until they are asked."""
    return mask._materialize(like.device) if hasattr(mask, "_materialize") else mask
