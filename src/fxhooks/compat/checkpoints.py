"""Where activation checkpointing keeps the function that it runs again in the backward pass."""

import sys
from collections.abc import Iterator
from types import FrameType

import torch
from torch import nn

from fxhooks import torch_private

_CHECKPOINT = "torch.utils.checkpoint"
_COMPOSABLE = "torch.distributed._composable.checkpoint_activation"


def open_checkpoints(
    frame: FrameType | None, until: int = 0
) -> Iterator[tuple[object, str, FrameType | None]]:
    """Each checkpoint whose forward pass is running at ``frame``, innermost first.

    Args:
        until: the id of a frame above which not to look.

    Yields:
        The object and the attribute that hold the function, and the frame that opened the
        checkpoint. A composable checkpoint is opened by a pre-hook, and has no such frame.
    """
    for opener in _checkpoint_frames(frame, until):
        local = opener.f_locals
        steps = getattr(local.get("gen"), "gi_frame", None)
        if "ctx" in local and "run_function" in local:
            yield local["ctx"], "run_function", opener
        elif steps is not None and "new_frame" in steps.f_locals:
            yield steps.f_locals["new_frame"], "recompute_fn", opener
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is not None and getattr(hooks[0], "__module__", None) == _CHECKPOINT:
        cells = dict(zip(hooks[0].__code__.co_freevars, hooks[0].__closure__, strict=True))
        if "frame" in cells:
            yield cells["frame"].cell_contents, "recompute_fn", None


def is_recomputing() -> bool:
    """Whether a checkpoint is running its function again, in this thread's backward pass."""
    if torch._C._current_graph_task_id() == -1:
        return False
    names = (frame.f_code.co_name for frame in _checkpoint_frames(sys._getframe()))
    return any(name in ("backward", "unpack_hook") for name in names)


def is_composable_checkpoint(module: nn.Module) -> bool:
    """Whether a pre-hook of the module opens a checkpoint round each of its calls."""
    if _COMPOSABLE not in sys.modules:
        return False
    hooks = getattr(module, torch_private.PRE_HOOKS).values()
    return any(getattr(hook, "__module__", None) == _COMPOSABLE for hook in hooks)


def _checkpoint_frames(frame: FrameType | None, until: int = 0) -> Iterator[FrameType]:
    while frame is not None and id(frame) != until:
        if frame.f_globals.get("__name__") == _CHECKPOINT:
            yield frame
        frame = frame.f_back
