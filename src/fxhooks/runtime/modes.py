"""Nodes for ``no_grad``, ``autocast`` and their like."""

from typing import Any

import torch
from torch import fx

CONTEXTS: dict[str, Any] = {
    "no_grad": torch.no_grad,
    "enable_grad": torch.enable_grad,
    "set_grad_enabled": torch.set_grad_enabled,
    "inference_mode": torch.inference_mode,
    "autocast": torch.autocast,
}


class OpenMode:
    def __init__(self, context: Any) -> None:
        self.context = context

    def unwind(self, error: BaseException) -> None:
        """End the mode because its body raised."""
        close_mode(self)


@fx.has_side_effect
def open_mode(name: str, *args: Any) -> OpenMode:
    context = CONTEXTS[name](*args)
    context.__enter__()
    return OpenMode(context)


@fx.has_side_effect
def close_mode(mode: OpenMode) -> None:
    mode.context.__exit__(None, None, None)


@fx.has_side_effect
def switch_grad(enabled: bool) -> None:
    """``set_grad_enabled`` called as a function, which nothing undoes."""
    torch.set_grad_enabled(enabled)
