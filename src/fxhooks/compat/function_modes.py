"""The private parts of PyTorch that node hooks on eager code need.

Those are the stack of function modes, the frames of ``nn.Module.__call__``, the signs that FX or
Dynamo is running the model, and the operators' names.
"""

import dis
import functools
import inspect
import sys
import traceback
from types import FrameType
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from fxhooks.compat.nn_internals import MODULE_CALL, MODULE_CALL_IMPL

REPLICATE = "_replicate_for_data_parallel"  # the method with which DataParallel copies a module
GET_NAME = "_get_name"  # the one method of its root that stock FX calls before `forward`
FX_TRACE = inspect.unwrap(fx.Tracer.trace).__code__  # Dynamo wraps that method


def is_stock_tracing() -> bool:
    """Whether FX is tracing on proxies here. ``make_fx`` and ``export`` run it on tensors."""
    if nn.Module.__call__ is MODULE_CALL:  # a tracer patches this
        return False
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    tracer = next((f.f_locals["self"] for f in frames if f.f_code is FX_TRACE), None)
    return tracer is not None and not type(tracer).__module__.endswith(".proxy_tensor")


def pop_modes(kind: type[TorchFunctionMode]) -> list[TorchFunctionMode]:
    """Close the innermost modes while they are of this kind. ``push_modes`` opens them again."""
    popped = []
    while isinstance(torch.overrides._get_current_function_mode(), kind):
        popped.append(torch._C._pop_torch_function_stack())
    return popped


def push_modes(popped: list[TorchFunctionMode]) -> None:
    for mode in reversed(popped):
        torch._C._push_on_torch_function_stack(mode)


def is_compiled(module: nn.Module) -> bool:
    """Whether ``torch.compile`` was applied to the module or to its ``forward``, or has made it."""
    forward = vars(module).get("forward")
    forward = getattr(forward, "replaced", forward)  # an `OwnForward` may lie over it
    has_call = vars(module).get("_compiled_call_impl") is not None
    return has_call or hasattr(forward, "_torchdynamo_orig_callable")


def called_module(frame: FrameType) -> nn.Module | None:
    """The module whose call this frame makes, if it is one of ``nn.Module``'s own."""
    is_call = frame.f_code.co_filename == nn.modules.module.__file__
    return frame.f_locals.get("self") if is_call else None


_CONSTANTS = {getattr(each, "co_name", ""): each for each in MODULE_CALL_IMPL.__code__.co_consts}
HOOKED_CALL: Any = _CONSTANTS.get("inner")  # the code that runs a module's hooks and its `forward`


def is_running_a_module_hook(frame: FrameType) -> bool:
    """Whether a frame of ``HOOKED_CALL`` is in a hook, and not in ``forward``."""
    return frame.f_lineno not in _lines_that_call_forward()


@functools.cache
def _lines_that_call_forward() -> set[int | None]:
    offsets = [at.offset for at in dis.get_instructions(HOOKED_CALL) if at.argval == "forward_call"]
    lines = HOOKED_CALL.co_lines()
    return {line for start, end, line in lines for at in offsets if start <= at < end}


def operator_names() -> set[str]:
    """The name of each registered operator, custom ones included, without its namespace."""
    full = torch._C._dispatch_get_all_op_names()
    return {name.partition("::")[2].lower().replace(".", "_") for name in full} | {
        name.partition("::")[2].partition(".")[0] for name in full
    }
