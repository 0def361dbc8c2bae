"""Shallow copies of modules, and a ``forward`` on an instance that follows them."""

import copy
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any, cast

import torch
from torch import nn

from fxhooks.compat import nn_internals
from fxhooks.compat.function_modes import REPLICATE


class OwnForward:
    """An object that takes the place of one module's ``forward``, as for its node hooks.

    A shallow copy of the module, such as a replica of ``DataParallel``, gets one of its own, which
    runs on that copy's weights. For that it also overrides, on the instance, the method with which
    ``DataParallel`` copies a module. ``own_forward_of`` finds it again through that method.

    Attributes:
        replaced: the ``forward`` that the instance had of its own before, if any.
    """

    __name__ = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replaced = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The ``forward`` that the module would have. ``inspect.signature`` looks for this."""
        return self.replaced or class_forward(self.module).__get__(self.module, type(self.module))

    @property
    def __code__(self) -> CodeType:
        """``torch.export`` takes ``forward`` for a function."""
        return inspect.unwrap(self.__wrapped__).__code__

    def install(self) -> Any:
        vars(self.module).update({"forward": self, REPLICATE: self.replicate})
        return self

    def uninstall(self) -> None:
        state = vars(self.module)
        del state[REPLICATE]
        if state.get("forward") is self:  # otherwise it has been wrapped since, and stays inside
            del state["forward"]
            if self.replaced is not None:
                state["forward"] = self.replaced

    def replicate(self) -> nn.Module:
        return rebound(getattr(type(self.module), REPLICATE)(self.module))


def class_forward(module: nn.Module) -> Any:
    """The ``forward`` of a module's class. A script module's cannot be read as an attribute."""
    if isinstance(module, torch.jit.ScriptModule):
        return inspect.getattr_static(type(module), "forward")
    return type(module).forward


def own_forward_of(module: nn.Module) -> OwnForward | None:
    """The module's ``OwnForward``, also where a wrapper such as accelerate's now hides it."""
    found = getattr(vars(module).get(REPLICATE), "__self__", None)
    return found if isinstance(found, OwnForward) else None


def rebound(duplicate: nn.Module) -> nn.Module:
    """Point a shallow copy's ``forward`` and call at the copy, in place of the original module."""
    state = vars(duplicate)
    state.pop(nn_internals.CALL_IMPL, None)
    old = own_forward_of(duplicate)
    if old is not None and state.get("forward") is old:
        new = copy.copy(cast(OwnForward, old))
        new.module = duplicate
        new.install()
    return duplicate


def without_own_forwards(root: nn.Module) -> nn.Module:
    """The model as it is without its node hooks. Only modules that have some inside are copied."""
    copies: dict[nn.Module, nn.Module] = {}

    def plain(module: nn.Module) -> nn.Module:
        if module not in copies:
            table = nn_internals.child_table(module)
            children = {name: plain(each) for name, each in table.items() if each is not None}
            copies[module] = module
            if own_forward_of(module) or any(
                each is not table[key] for key, each in children.items()
            ):
                copies[module] = result = shallow_copy(module)
                nn_internals.child_table(result).update(children)
                if (own := own_forward_of(result)) is not None and own.module is result:
                    own.uninstall()
        return copies[module]

    return plain(root) if own_forward_of(root) else root


def shallow_copy(module: nn.Module) -> nn.Module:
    """A module with tables of members of its own, which shares the members and the hook tables."""
    result = object.__new__(type(module))
    state = dict(vars(module))
    state.pop(nn_internals.COMPILED_CALL, None)
    for name in nn_internals.MODULE_STATE:
        if name not in nn_internals.HOOK_STATE and isinstance(state.get(name), dict | set):
            state[name] = state[name].copy()
    object.__getattribute__(result, "__dict__").update(state)
    return rebound(result)


def with_own_containers(module: nn.Module) -> nn.Module:
    """A module like this one, whose children can be replaced without changing this one.

    The weights and the tables of hooks are shared, and so are the layers that have no children.
    """
    result = shallow_copy(module)
    children = nn_internals.child_table(result)
    for name, child in children.items():
        if child is not None and nn_internals.child_table(child):
            children[name] = with_own_containers(child)
    return result
