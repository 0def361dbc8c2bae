"""The nodes that set a feature aside, before later code may overwrite it."""

import torch
from torch import nn

from fxhooks.compat import nn_internals
from fxhooks.compat.recording import uncounted_write
from fxhooks.objects.nesting import map_tensors


def kept_safe(value: torch.Tensor) -> torch.Tensor:
    """A copy of a tensor that later code may overwrite; outside TorchScript, also of a nest."""
    if torch.jit.is_scripting():
        return value.clone()
    else:
        return map_tensors(copy_on_gradient_path, value)


def kept_from_hooks(value: torch.Tensor, *modules: nn.Module) -> torch.Tensor:
    """``kept_safe`` while one of the modules that get the value has a hook, which may write."""
    is_hooked = nn_internals.has_global_hooks() or any(map(nn_internals.has_hooks, modules))
    return kept_safe(value) if is_hooked else value


def copy_on_gradient_path(value: torch.Tensor) -> torch.Tensor:
    """A copy on which all later uses of ``value`` depend, as far as autograd is concerned.

    Writing the copy back into ``value`` does that, and keeps all views of ``value`` working. The
    elements stay as they are, so what an earlier operation has saved for its backward stays valid.
    """
    kept = value.clone()
    if not kept.requires_grad or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return kept
    try:
        with uncounted_write(value):
            value.copy_(kept)
    except RuntimeError:
        # Autograd lets nothing write to this tensor, which so needs no copy. But a weight can be
        # written to without gradients, and an expanded tensor through its base.
        return kept if isinstance(value, nn.Parameter) or 0 in value.stride() else value
    return kept
