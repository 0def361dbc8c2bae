"""What ``nn.Module`` keeps in private: its tables of members and hooks, and its call."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn
from torch.nn.modules import module as _module
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fxhooks.compat.lookup import private

# Keys in a module's __dict__
CHILDREN = "_modules"
PARAMETERS = "_parameters"
BUFFERS = "_buffers"
PRE_HOOKS = "_forward_pre_hooks"
PRE_HOOKS_WITH_KWARGS = "_forward_pre_hooks_with_kwargs"
HOOKS = "_forward_hooks"
HOOKS_WITH_KWARGS = "_forward_hooks_with_kwargs"
HOOKS_ALWAYS_CALLED = "_forward_hooks_always_called"
BACKWARD_PRE_HOOKS = "_backward_pre_hooks"
BACKWARD_HOOKS = "_backward_hooks"
IS_FULL_BACKWARD_HOOK = "_is_full_backward_hook"
COMPILED_CALL = "_compiled_call_impl"
CALL_IMPL = "_call_impl"

# `nn.Module.__call__`, and the method that it calls to run the hooks, as no tracer has patched them
MODULE_CALL = private("torch.nn:Module._wrapped_call_impl")
MODULE_CALL_IMPL = private("torch.nn:Module._call_impl")

MEMBER_TABLES = (PARAMETERS, BUFFERS, CHILDREN)
MODULE_STATE = tuple(vars(nn.Module()))  # the keys that every module has
HOOK_STATE = tuple(name for name in MODULE_STATE if "hook" in name)
HOOK_TABLES = {
    "forward pre-hook": PRE_HOOKS,
    "forward hook": HOOKS,
    "backward pre-hook": BACKWARD_PRE_HOOKS,
    "backward hook": BACKWARD_HOOKS,
}
CALL_HOOK_STATE = tuple(name for name in HOOK_STATE if "state_dict" not in name)
STATE_DICT_HOOK_STATE = tuple(name for name in HOOK_STATE if "state_dict" in name)


# Members


def child_table(module: nn.Module) -> dict[str, Any]:
    """The live dict of a module's children. Unlike ``children()``, it keeps repeats and None."""
    return module._modules


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    return name in module._buffers and name not in module._non_persistent_buffers_set


# Hooks


def global_hook_tables() -> dict[str, dict[int, Callable[..., object]]]:
    """The global hooks' tables, by kind. Do not keep them: code may clear one by replacing it."""
    return {kind: vars(_module)[f"_global{name}"] for kind, name in HOOK_TABLES.items()}


def hook_tables(module: nn.Module) -> dict[str, dict[int, Any]]:
    """A module's live hook tables, by kind of hook; each maps a handle's id to its hook."""
    return {kind: getattr(module, name) for kind, name in HOOK_TABLES.items()}


def has_hooks(module: nn.Module) -> bool:
    table = (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )
    return len(table) > 0  # PyTorch 2.9's Dynamo cannot follow bool() of a dict


def has_global_hooks() -> bool:
    table = (
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )
    return len(table) > 0


def fresh_hook_state() -> dict[str, Any]:
    """The hook tables of a module that has no hooks."""
    return {name: None if name == IS_FULL_BACKWARD_HOOK else OrderedDict() for name in HOOK_STATE}


def copy_hooks(old: nn.Module, new: nn.Module, kind: str, keys: Iterable[int]) -> None:
    """Register on ``new`` some hooks of one kind that ``old`` has, with their options."""
    options = (PRE_HOOKS_WITH_KWARGS, HOOKS_WITH_KWARGS, HOOKS_ALWAYS_CALLED)
    for key in keys:
        for name in (HOOK_TABLES[kind], *options):
            if key in getattr(old, name):
                getattr(new, name)[key] = getattr(old, name)[key]
    if HOOK_TABLES[kind] == BACKWARD_HOOKS:
        new._is_full_backward_hook = old._is_full_backward_hook


def is_weight_hook(hook: Any) -> bool:
    """Whether this is one of PyTorch's own pre-hooks that recompute a weight."""
    # PyTorch 2.9's Dynamo cannot follow a union of types.
    return isinstance(hook, (prune.BasePruningMethod, SpectralNorm, WeightNorm))


def backward_hooks(module: nn.Module) -> tuple[list[Any], list[Any], list[Any]]:
    """The backward pre-hooks, full hooks and legacy hooks of one call, global ones first."""
    return module._get_backward_pre_hooks(), *module._get_backward_hooks()


def attach_legacy_backward_hooks(
    module: nn.Module, hooks: Sequence[Any], args: Any, output: Any, grad_fn: Any
) -> None:
    for hook in hooks:
        grad_fn.register_hook(private("torch.nn.modules.module:_WrappedHook")(hook, module))
    module._maybe_warn_non_full_backward_hook(args, output, grad_fn)


# The call


def has_usual_call(cls: type[nn.Module]) -> bool:
    """Whether calling such a module only runs its hooks and its ``forward``."""
    return cls.__call__ is nn.Module.__call__ and cls._call_impl is MODULE_CALL_IMPL


def overrides_the_call(module: nn.Module) -> bool:
    """Whether a module's class has its own version of the method that runs the hooks."""
    return any(
        getattr(type(module), name) is not getattr(nn.Module, name)
        for name in ("_call_impl", "_wrapped_call_impl")
    )
