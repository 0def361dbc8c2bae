"""What recording a value must know of PyTorch's hooks, compiler, transforms and autograd."""

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fxhooks.compat import compilers, nn_internals
from fxhooks.compat.lookup import private

_functorch = private("torch._C:_functorch")
inside_transform: Callable[[], bool] = private("torch._C:_are_functorch_transforms_active")
"""Whether ``vmap``, ``grad`` or another function transform is running on this thread."""

running_backward: Callable[[], int] = private("torch._C:_current_graph_task_id")
"""The number of the backward pass for which this thread is working, or -1."""


def hook_calls(
    module: nn.Module,
    before: Callable[..., Any] | None,
    after: Callable[..., Any] | None,
    with_kwargs: bool = False,
) -> RemovableHandle:
    """Register a forward pre-hook and a forward hook, or one of them, under a single handle."""
    if after is None:
        assert before is not None
        return module.register_forward_pre_hook(before, with_kwargs=with_kwargs)
    handle = module.register_forward_hook(after, with_kwargs=with_kwargs)
    if before is not None:
        hooks, flags = module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs
        hooks[handle.id] = before
        if with_kwargs:
            flags[handle.id] = True
        handle.extra_dict_ref += (weakref.ref(hooks), weakref.ref(flags))
    return handle


def inside_derivative() -> bool:
    """Whether a function transform that differentiates, such as ``grad`` or ``jvp``, is running."""
    kinds = (_functorch.TransformType.Grad, _functorch.TransformType.Jvp)
    return any(each.key() in kinds for each in _functorch.get_interpreter_stack() or ())


def uncounted_write(tensor: torch.Tensor) -> AbstractContextManager[None]:
    """Hide a write from autograd's version counter. It must leave the elements as they were."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)


def has_always_call_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether one of these modules, or every module, has a hook with ``always_call=True``."""
    if nn.modules.module._global_forward_hooks_always_called:
        return True
    return any(map(operator.attrgetter(nn_internals.HOOKS_ALWAYS_CALLED), modules))


def outside_of(mode: Any, function: Callable[..., Any], *args: object) -> Any:
    """Call ``function`` with this function mode off, if no other has been opened inside it."""
    if mode is None or torch.overrides._get_current_function_mode() is not mode:
        return function(*args)
    torch._C._pop_torch_function_stack()
    try:
        return function(*args)
    finally:
        torch._C._push_on_torch_function_stack(mode)


def uncompiled(function: Any) -> Any:
    """What was given to ``torch.compile`` to make this function or module, or else itself."""
    if isinstance(function, nn.Module):
        return vars(function).get(nn_internals.CHILDREN, {}).get("_orig_mod", function)
    return function._torchdynamo_orig_callable if _is_compiled(function) else function


def compiled_attributes(modules: Sequence[nn.Module]) -> list[tuple[object, str]]:
    """The owner and name of each attribute through which a call would reach compiled code."""
    if not compilers.is_dynamo_loaded():
        return []
    found: list[tuple[Any, str]] = [(cls, "forward") for cls in set(map(type, modules))]
    for name in ("forward", nn_internals.COMPILED_CALL):
        found += [(module, name) for module in modules if name in module.__dict__]
    return [(owner, name) for owner, name in found if _is_compiled(vars(owner).get(name))]


def _is_compiled(function: object) -> bool:
    # By its code, since functools.wraps copies attributes to any decorator round it.
    is_wrapper = getattr(function, "__globals__", {}).get("__name__") == "torch._dynamo.eval_frame"
    return is_wrapper and hasattr(function, "_torchdynamo_orig_callable")


def size_at(size: Any, batch_size: int) -> int | None:
    """A size in an exported graph, for this batch size. ``None`` if it depends on the data."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    backed = (each for each in expression.free_symbols if each.name.startswith("s"))
    value = expression.subs(dict.fromkeys(backed, batch_size))
    return int(value) if value.is_number else None
