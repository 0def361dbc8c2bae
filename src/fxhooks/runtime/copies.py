"""Shallow copies of modules."""

from torch import nn

from fxhooks import torch_private


def shallow_copy(module: nn.Module) -> nn.Module:
    """A module with tables of members of its own, which shares the members and the hook tables."""
    result = object.__new__(type(module))
    state = dict(vars(module))
    state.pop(torch_private.COMPILED_CALL, None)
    for name in torch_private.MODULE_STATE:
        if name not in torch_private.HOOK_STATE and isinstance(state.get(name), dict | set):
            state[name] = state[name].copy()
    object.__getattribute__(result, "__dict__").update(state)
    return result
