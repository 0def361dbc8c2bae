"""Calling a leaf with one argument, without the frames of ``nn.Module.__call__``.

On tiny layers those frames cost as much as a tenth of the layer.
"""

from collections.abc import Callable

import torch
from torch import nn

from fxhooks import torch_private
from fxhooks.runtime.shims import Call, leave
from fxhooks.torch_private import (
    BACKWARD_HOOKS,
    BACKWARD_PRE_HOOKS,
    COMPILED_CALL,
    GLOBAL_BACKWARD_HOOKS,
    GLOBAL_BACKWARD_PRE_HOOKS,
    GLOBAL_HOOKS,
    GLOBAL_PRE_HOOKS,
    HOOKS,
    HOOKS_ALWAYS_CALLED,
    MODULE_CALL,
    PRE_HOOKS,
)


def caller() -> Callable[[nn.Module, object], object]:
    """How to call leaves in this pass. Compilers and profilers must see the usual call."""
    if torch.compiler.is_compiling() or torch_private.is_watching_module_calls():
        return _call_as_usual
    return _call_directly


def _call_as_usual(module: nn.Module, x: object) -> object:
    return module(x)


def _call_directly(module: nn.Module, x: object) -> object:
    # A GraphModule's tables may not be those in its __dict__; its __call__ differs too.
    state = module.__dict__
    if (
        type(module).__call__ is not MODULE_CALL
        or state[PRE_HOOKS]
        or state[BACKWARD_HOOKS]
        or state[BACKWARD_PRE_HOOKS]
        or GLOBAL_HOOKS
        or GLOBAL_PRE_HOOKS
        or GLOBAL_BACKWARD_HOOKS
        or GLOBAL_BACKWARD_PRE_HOOKS
        or COMPILED_CALL in state
    ):
        return module(x)
    if not state[HOOKS]:
        return module.forward(x)
    if state[HOOKS_ALWAYS_CALLED]:
        return module(x)
    return leave(Call(module, (x,), {}, ""), module.forward(x))
