"""Nodes for *regions*: the ``with`` blocks of ``no_grad``, ``autocast`` and their like.

A graph has no blocks, so a region is a pair of nodes round its body::

    mode = open_mode("no_grad")
    y = fc(x)
    close_mode(mode)
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch.nn.attention import sdpa_kernel

from fxhooks.compat import dispatcher

# By the name of the class or function, which is what a saved graph holds
CONTEXTS: dict[str, Any] = {
    "no_grad": torch.no_grad,
    "enable_grad": torch.enable_grad,
    "set_grad_enabled": torch.set_grad_enabled,
    "inference_mode": torch.inference_mode,
    "autocast": torch.autocast,
    "device": torch.cuda.device,
    "StreamContext": torch.cuda.StreamContext,
    "record_function": torch.profiler.record_function,
    "sdpa_kernel": sdpa_kernel,
}


class OpenMode:
    """An open context. Dynamo cannot follow a bare ``__enter__``, hence the functions."""

    def __init__(self, close: Any, state: Any, entered: object = None) -> None:
        self.close = close
        self.state = state
        self.entered = entered  # what `with ... as` gives

    def unwind(self, error: BaseException) -> None:
        """End the mode because its body raised."""
        close_mode(self)


@fx.has_side_effect
def open_mode(name: str, *args: Any, **kwargs: object) -> OpenMode:
    """Enter a context: one of ``CONTEXTS`` with the model's arguments, or one of these two.

    - ``"context"``: the argument is a context manager that the graph has made or read.
    - ``"context_variable"``: the arguments are a ``ContextVar`` and its value inside the region.
    """
    # Only Dynamo gets these functions: torch.export would record them, and not switch the dtype.
    if name == "autocast" and torch.compiler.is_dynamo_compiling():
        return OpenMode(dispatcher.exit_autocast, dispatcher.enter_autocast(*args))
    if name == "inference_mode":
        return OpenMode(dispatcher.exit_inference_mode, dispatcher.enter_inference_mode(*args))
    if name == "context_variable":
        return OpenMode(args[0].reset, args[0].set(args[1]))
    if name == "context":
        return OpenMode(_leave, args[0], args[0].__enter__())
    if name not in ("no_grad", "enable_grad", "set_grad_enabled"):
        context = CONTEXTS[name](*args, **kwargs)
        context.__enter__()
        return OpenMode(_leave, context)
    mode = OpenMode(switch_grad, torch.is_grad_enabled())
    switch_grad(args[0] if args else name == "enable_grad")
    return mode


def _leave(context: AbstractContextManager[object]) -> None:
    context.__exit__(None, None, None)


@fx.has_side_effect
def close_mode(mode: OpenMode, /) -> None:
    mode.close(mode.state)


@fx.has_side_effect
def switch_grad(enabled: bool) -> None:
    """``set_grad_enabled`` called as a function, which nothing undoes."""
    torch.set_grad_enabled(enabled)
