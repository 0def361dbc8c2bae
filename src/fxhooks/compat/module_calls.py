"""The steps of ``nn.Module.__call__``, for code that takes its place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as _globals

from fxhooks.compat import dispatcher
from fxhooks.compat.nn_internals import MODULE_CALL, MODULE_CALL_IMPL, global_hook_tables

Hooks = tuple[tuple[int, Callable[..., Any]], ...]  # each with its key, in the order of a call


def pre_hooks(module: nn.Module) -> Hooks:
    return *_globals._global_forward_pre_hooks.items(), *module._forward_pre_hooks.items()


def forward_hooks(module: nn.Module) -> Hooks:
    return *_globals._global_forward_hooks.items(), *module._forward_hooks.items()


def has_backward_hooks(module: nn.Module) -> bool:
    own = len(module._backward_hooks) + len(module._backward_pre_hooks)
    return own + len(_globals._global_backward_hooks) + len(_globals._global_backward_pre_hooks) > 0


def takes_kwargs(module: nn.Module, key: int) -> bool:
    """Whether the forward hook under this key does. No global pre-hook can."""
    own = module._forward_hooks_with_kwargs
    return key in own or key in _globals._global_forward_hooks_with_kwargs


def is_always_called(module: nn.Module, key: int) -> bool:
    own = module._forward_hooks_always_called
    return key in own or key in _globals._global_forward_hooks_always_called


def call_as_usual(module: nn.Module, x: object) -> object:
    return module(x)


def caller() -> Callable[[nn.Module, object], object]:
    """How to call the leaves that take one argument, in one run of a graph.

    On tiny layers the frames of ``__call__`` cost a tenth of the layer, so the usual cases go round
    them. Compilers and profilers must see the usual call.
    """
    if torch.compiler.is_compiling() or dispatcher.is_watching_module_calls():
        return call_as_usual
    before, after, before_backward, after_backward = global_hook_tables().values()

    def call_directly(module: Any, x: object) -> object:
        # A GraphModule's tables may not be those in its __dict__; its __call__ differs too.
        state, cls = module.__dict__, type(module)
        if (
            cls.__call__ is not MODULE_CALL
            or cls._call_impl is not MODULE_CALL_IMPL
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or "_compiled_call_impl" in state
            or "_call_impl" in state
            or (before or after or before_backward or after_backward)
        ):
            return module(x)
        if not state["_forward_hooks"]:
            return module.forward(x)
        if state["_forward_hooks_always_called"] or state["_forward_hooks_with_kwargs"]:
            return module(x)
        output = module.forward(x)
        for hook in tuple(state["_forward_hooks"].values()):  # a hook may remove itself
            result = hook(module, (x,), output)
            output = output if result is None else result
        return output

    return call_directly
