"""Nodes for ``no_grad``, ``autocast`` and their like."""

from typing import Any

import torch
from torch import fx

from fxhooks import torch_private

CONTEXTS: dict[str, Any] = {
    "no_grad": torch.no_grad,
    "enable_grad": torch.enable_grad,
    "set_grad_enabled": torch.set_grad_enabled,
    "inference_mode": torch.inference_mode,
    "autocast": torch.autocast,
}


class OpenMode:
    """An open context. Dynamo cannot follow a bare ``__enter__``, hence the functions."""

    def __init__(self, close: Any, state: Any) -> None:
        self.close = close
        self.state = state

    def unwind(self, error: BaseException) -> None:
        """End the mode because its body raised."""
        close_mode(self)


@fx.has_side_effect
def open_mode(name: str, *args: Any) -> OpenMode:
    if name == "autocast":
        return OpenMode(torch_private.exit_autocast, torch_private.enter_autocast(*args))
    if name == "inference_mode":
        return OpenMode(
            torch_private.exit_inference_mode, torch_private.enter_inference_mode(*args)
        )
    mode = OpenMode(switch_grad, torch.is_grad_enabled())
    switch_grad(args[0] if args else name == "enable_grad")
    return mode


@fx.has_side_effect
def close_mode(mode: OpenMode, /) -> None:
    mode.close(mode.state)


@fx.has_side_effect
def switch_grad(enabled: bool) -> None:
    """``set_grad_enabled`` called as a function, which nothing undoes."""
    torch.set_grad_enabled(enabled)
