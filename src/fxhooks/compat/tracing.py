"""The private names of PyTorch that running a trace needs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from fxhooks.compat.lookup import private

_C: Any = torch._C
_DeviceContext = private("torch.utils._device:DeviceContext")
_without_transforms = private("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
without_dispatch_modes = private("torch._C:_DisableTorchDispatch")
inference_mode = private("torch._C:_InferenceMode")  # the public one is patched during a trace
without_function_modes = private("torch._C:DisableTorchFunction")


@contextlib.contextmanager
def out_of_the_callers_sight() -> Iterator[None]:
    """Set aside this thread's modes, saved-tensor hooks and function transforms.

    The default device and a ``FakeTensorMode`` stay, since they decide which tensors a model makes.
    Each lies at the bottom of its stack.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_without_transforms())
        for index in reversed(range(_C._len_torch_function_stack())):
            if not isinstance(_C._get_function_stack_at(index), _DeviceContext):
                stack.callback(_C._push_on_torch_function_stack, _C._pop_torch_function_stack())
        for index in reversed(range(_C._len_torch_dispatch_stack())):
            if not _C._get_dispatch_stack_at(index).is_infra_mode():
                stack.callback(_C._push_on_torch_dispatch_stack, _C._pop_torch_dispatch_stack(None))
        while hooks := _C._autograd._top_saved_tensors_default_hooks(True):
            _C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(_C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def outside_transforms(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor inside the wrappers of ``torch.func``; under ``vmap``, the first sample."""
    if not _C._functorch.is_functorch_wrapped_tensor(tensor):
        return tensor
    inside = outside_transforms(_C._functorch.get_unwrapped(tensor))
    axis = _C._functorch.maybe_get_bdim(tensor)
    return inside if axis < 0 else inside.select(axis, 0)


def has_own_dispatch(cls: type[torch.Tensor]) -> bool:
    """Whether a tensor subclass, as ``DTensor`` does, turns each operator into other operators."""
    is_plain = cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return not (is_plain or issubclass(cls, torch._subclasses.FakeTensor))


def has_meta_kernel(operator: Any) -> bool:
    return bool(operator.has_kernel_for_dispatch_key(_C.DispatchKey.Meta))


def result_of_collective(operator: Any, args: tuple[object, ...]) -> object:
    """What an operator of ``c10d`` returns: nothing, a handle, or its first argument and one."""
    work = _C._distributed_c10d.FakeWork().boxed()
    return (None, work, (args[0], work))[len(operator._schema.returns)]


def names_a_writer(names: tuple[str, ...]) -> bool:
    """Whether code with these names reaches one of the writers of files in TorchScript's C++."""
    saves_a_module = "_c" in names and ("save" in names or "_save_for_mobile" in names)
    return saves_a_module or "PyTorchFileWriter" in names
