"""Calling a leaf with one argument, without the frames of ``nn.Module.__call__``.

On tiny layers those frames cost as much as a tenth of the layer.
"""

from collections.abc import Callable

import torch
from torch import nn

from fxhooks.compat import dispatcher
from fxhooks.compat.nn_internals import (
    BACKWARD_HOOKS,
    BACKWARD_PRE_HOOKS,
    CALL_IMPL,
    COMPILED_CALL,
    HOOKS,
    HOOKS_ALWAYS_CALLED,
    HOOKS_WITH_KWARGS,
    MODULE_CALL,
    MODULE_CALL_IMPL,
    PRE_HOOKS,
    has_global_hooks,
)
from fxhooks.shims import Call, finish


def caller() -> Callable[[nn.Module, object], object]:
    """How to call leaves in this pass. Compilers and profilers must see the usual call."""
    if torch.compiler.is_compiling() or dispatcher.is_watching_module_calls():
        return call_as_usual
    return _call_directly


def call_as_usual(module: nn.Module, x: object) -> object:
    return module(x)


def _call_directly(module: nn.Module, x: object) -> object:
    # A GraphModule's tables may not be those in its __dict__; its __call__ differs too.
    state = module.__dict__
    cls = type(module)
    if (
        cls.__call__ is not MODULE_CALL
        or getattr(cls, CALL_IMPL) is not MODULE_CALL_IMPL
        or state[PRE_HOOKS]
        or state[BACKWARD_HOOKS]
        or state[BACKWARD_PRE_HOOKS]
        or COMPILED_CALL in state
        or CALL_IMPL in state
        or has_global_hooks()
    ):
        return module(x)
    if not state[HOOKS]:
        return module.forward(x)
    if state[HOOKS_ALWAYS_CALLED]:
        return module(x)
    args, output = (x,), module.forward(x)
    if state[HOOKS_WITH_KWARGS]:
        return finish(Call(module, args, {}, ""), output)
    # The loop of `finish` would add a tenth to a tiny layer's time.
    for hook in tuple(state[HOOKS].values()):  # a hook may remove itself
        result = hook(module, args, output)
        if result is not None:
            output = result
    return output
