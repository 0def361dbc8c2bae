"""What recording must know of ``torch.func`` transforms."""

import torch

from fxhooks.objects.nesting import tensors_in


def layers(tensor: torch.Tensor) -> list[torch.Tensor]:
    """``tensor`` as each transform that wraps it sees it, from the innermost to the plain one."""
    found = [tensor]
    while (inner := torch.func.debug_unwrap(found[-1], recurse=False)) is not found[-1]:
        found.append(inner)
    return found


def shed_finished(tensor: torch.Tensor) -> torch.Tensor:
    """Any operation drops the wrappers of a ``grad`` or ``jvp`` that has returned."""
    return tensor.view_as(tensor) if len(layers(tensor)) > 1 else tensor


def escaped_from_vmap(value: object) -> bool:
    """Whether a nest holds one sample's view of a batch, from a ``vmap`` that has returned."""
    return any(map(_has_escaped, tensors_in(value)))


def _has_escaped(tensor: torch.Tensor) -> bool:
    if layers(tensor)[-1].dim() == tensor.dim():
        return False
    try:
        tensor.detach()
    except RuntimeError:
        return True
    return False
