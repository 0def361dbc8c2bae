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


def with_own_containers(module: nn.Module) -> nn.Module:
    """A module like this one, whose children can be replaced without changing this one.

    The weights and the tables of hooks are shared, and so are the layers that have no children.
    """
    result = shallow_copy(module)
    children = torch_private.child_table(result)
    for name, child in children.items():
        if child is not None and torch_private.child_table(child):
            children[name] = with_own_containers(child)
    return result
