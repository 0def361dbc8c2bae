"""The private parts of PyTorch's core: modes, operators and their schemas, tensors and devices."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fxhooks.compat.lookup import private

assert_true = private("torch:_assert")
assert_later = private("torch:_assert_async")
check_with = private("torch:_check_with")

# Contexts as pairs of functions, which Dynamo can follow
enter_autocast = private("torch.amp:_enter_autocast")
exit_autocast = private("torch.amp:_exit_autocast")
enter_inference_mode = private("torch.autograd.grad_mode:_enter_inference_mode")
exit_inference_mode = private("torch.autograd.grad_mode:_exit_inference_mode")

function_mode_count = private("torch._C:_len_torch_function_stack")
innermost_function_mode = private("torch.overrides:_get_current_function_mode")
saved_tensor_hooks_are_allowed = private("torch._C:_autograd._saved_tensors_hooks_is_enabled")

_jit_tracing_state = private("torch._C:_get_tracing_state")
_dispatch_mode = private("torch._C:_get_dispatch_mode")
_PROXY_MODE = private("torch._C:_TorchDispatchModeKey.PROXY")

# Modes


def is_recording_operations() -> bool:
    """Whether ``torch.jit.trace`` or ``make_fx`` is running in this thread."""
    proxy_mode = _dispatch_mode(_PROXY_MODE)
    return bool(_jit_tracing_state()) or proxy_mode is not None


def is_watching_module_calls() -> bool:
    """Whether the JIT tracer or the profiler is on, which both note the module that is running."""
    return bool(_jit_tracing_state() or torch.autograd.profiler._is_profiler_enabled)


def autocast_arguments(context: Any) -> tuple[Any, ...]:
    """The arguments that would make a ``torch.autocast`` like this one."""
    return context.device, context.fast_dtype, context._enabled, context._cache_enabled


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first use does not import Dynamo."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# Operators


def is_operator(target: Any) -> bool:
    """Whether this is something from ``torch.ops``."""
    return isinstance(target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def schemas_of(target: Any) -> list[Any]:
    """The schema of each overload of something from ``torch.ops``."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return list(target._schemas.values())
    return [target._schema] if isinstance(target, torch._ops.OpOverload) else []


def named_arguments(op: Any, args: Any, kwargs: Any) -> Iterator[tuple[Any, Any]]:
    """Each argument of an operator's call, with its entry in the schema."""
    for index, declared in enumerate(op._schema.arguments):
        if index < len(args):
            yield declared, args[index]
        elif declared.name in kwargs:
            yield declared, kwargs[declared.name]


# Tensors and devices


def mutation_count(tensor: torch.Tensor) -> int:
    """A number that grows when the tensor, or a view of it, is changed in place."""
    return tensor._version


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[[torch.Tensor], object]]:
    return list((tensor._backward_hooks or {}).values())


def post_accumulate_hooks(tensor: torch.Tensor) -> list[Callable[[torch.Tensor], object]]:
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def cuda_devices_in_use() -> list[int]:
    """The GPUs that this process has touched. Waiting for another would claim memory on it."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [index for index in range(count) if private("torch._C:_cuda_hasPrimaryContext")(index)]
