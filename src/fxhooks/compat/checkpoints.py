"""Where activation checkpointing keeps the function that it runs again in the backward pass."""

import functools
import sys
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, cast

import torch
from torch import nn

from fxhooks.compat import nn_internals

_CHECKPOINT = "torch.utils.checkpoint"
_COMPOSABLE = "torch.distributed._composable.checkpoint_activation"


def open_checkpoints() -> Iterator[tuple[object, str, FrameType | None]]:
    """Each checkpoint whose forward pass is running in this thread, innermost first.

    Yields:
        The object and the attribute that hold the function, and the frame that opened the
        checkpoint. A composable checkpoint is opened by a pre-hook, and has no such frame.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    # Walking the stack is slow, so first look for a sign of a checkpoint. One either sets such
    # hooks, or is an autograd.Function, which turns forward-mode AD off while it runs.
    in_a_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    frame: FrameType | None = sys._getframe(1) if hooks is not None or in_a_function else None
    while frame is not None:
        if frame.f_globals.get("__name__") == _CHECKPOINT:
            local = frame.f_locals
            steps = getattr(local.get("gen"), "gi_frame", None)
            if "ctx" in local and "run_function" in local:
                yield local["ctx"], "run_function", frame
            elif steps is not None and "new_frame" in steps.f_locals:
                yield steps.f_locals["new_frame"], "recompute_fn", frame
        elif (context := _context_in(frame)) is not None:
            # It may be a checkpoint written by hand. The engine calls this method of its context.
            if "apply" not in vars(context):
                context.apply = functools.partial(_apply, weakref.ref(context))
            yield context, "apply", frame
        frame = frame.f_back
    if hooks is not None and getattr(hooks[0], "__module__", None) == _CHECKPOINT:
        cells = dict(zip(hooks[0].__code__.co_freevars, hooks[0].__closure__ or (), strict=True))
        if "frame" in cells:
            yield cells["frame"].cell_contents, "recompute_fn", None


def is_custom_function(opener: FrameType | None) -> bool:
    """Whether a frame from ``open_checkpoints`` is that of a user's own ``autograd.Function``."""
    return opener is not None and opener.f_globals.get("__name__") != _CHECKPOINT


def _apply(context: "weakref.ref[Any]", *gradients: object) -> object:
    """Run a context's ``backward``. A bound method would keep its saved tensors in a cycle."""
    return cast(Any, type(context())).apply(context(), *gradients)


def _context_in(frame: FrameType) -> Any:
    """The context, if this is the ``forward`` of an ``autograd.Function``."""
    code = frame.f_code
    if code.co_name != "forward" or code.co_varnames[:1] in ((), ("self",)):
        return None
    first = frame.f_locals.get(code.co_varnames[0])
    return first if isinstance(first, torch.autograd.function.BackwardCFunction) else None


def is_recomputing() -> bool:
    """Whether a checkpoint is running its function again, in this thread's backward pass."""
    if torch._C._current_graph_task_id() == -1:
        return False
    running = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    own = (each for each in running if each.f_globals.get("__name__") == _CHECKPOINT)
    return any(each.f_code.co_name in ("backward", "unpack_hook") for each in own)


def is_composable_checkpoint(module: nn.Module) -> bool:
    """Whether a pre-hook of the module opens a checkpoint round each of its calls."""
    if _COMPOSABLE not in sys.modules:
        return False
    hooks = getattr(module, nn_internals.PRE_HOOKS).values()
    return any(getattr(hook, "__module__", None) == _COMPOSABLE for hook in hooks)
