"""What node hooks on eager code need: the stack of function modes, and the operators' names."""

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

REPLICATE = "_replicate_for_data_parallel"  # the method with which DataParallel copies a module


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
    forward = getattr(forward, "replaced", forward)  # under a node hook's own
    has_call = vars(module).get("_compiled_call_impl") is not None
    return has_call or hasattr(forward, "_torchdynamo_orig_callable")


def operator_names() -> set[str]:
    """The name of each registered operator, custom ones included, without its namespace."""
    full = torch._C._dispatch_get_all_op_names()
    return {name.partition("::")[2].lower().replace(".", "_") for name in full} | {
        name.partition("::")[2].partition(".")[0] for name in full
    }
