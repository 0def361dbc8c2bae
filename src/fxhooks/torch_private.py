"""Every use of PyTorch's private names, so that a release that moves one breaks one file."""

from typing import Any

from torch import nn
from torch.nn.modules import module as _module

HOOK_TABLES = {
    "forward pre-hook": "_forward_pre_hooks",
    "forward hook": "_forward_hooks",
    "backward pre-hook": "_backward_pre_hooks",
    "backward hook": "_backward_hooks",
}
GLOBAL_HOOK_TABLES = {kind: getattr(_module, f"_global{name}") for kind, name in HOOK_TABLES.items()}


def hook_tables(module: nn.Module) -> dict[str, dict[int, Any]]:
    """A module's live hook tables, by kind of hook; each maps a handle's id to its hook."""
    return {kind: getattr(module, name) for kind, name in HOOK_TABLES.items()}


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers
