"""Inputs, outputs and their gradients as return values, so that transforms batch them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from fxhooks import lock
from fxhooks.compat.recording import inside_transform, uncompiled
from fxhooks.objects.selection import Selector
from fxhooks.recording.manager import IoDict
from fxhooks.recording.probes import Prober, map_leaves
from fxhooks.recording.recording import Recording
from fxhooks.recording.targets import Selection

_VALUE_KEYS = ("input", "kwargs", "output")
_GRADIENT_KEYS = ("grad_input", "grad_output")


def capture(
    model: nn.Module,
    where: Selector,
    *,
    fn: Callable[..., object] | None = None,
    grads: bool = False,
    stop: bool = False,
    keep: Callable[[torch.Tensor], object] | None = None,
    only: Iterable[str] | None = None,
    has_aux: bool = False,
    create_graph: bool = False,
) -> Callable[..., tuple[Any, IoDict]]:
    """Make a function that calls ``fn`` and returns ``(result, io_dict)``.

    Because the recorded values are returned, they are right under ``vmap``, ``grad`` and the
    other transforms. Each call has hooks of its own, which see the calling thread and the
    threads that it starts, and no other caller::

        run = capture(model, "fc1", fn=lambda x: model(x).square().sum(), grads=True)
        loss, io = torch.vmap(run)(samples)
        io["fc1"]["input"], io["fc1"]["grad_output"]

    ``io_dict[path]`` holds copies of the module's positional ``"input"``, of its ``"kwargs"`` if it
    was given any, and of its ``"output"``. It is empty if the module did not run. If it ran more
    than once, it is the last call's entry, and its ``"calls"`` lists the entries of all. Under a
    transform, which can only return tensors, every other value is replaced by ``()``.

    Args:
        model: An eager or a traced model.
        where: The modules to record: a path or glob, a class, a predicate of ``(path, module)``,
            or a list of these. A name or a glob that matches no module names values
            between modules, as ``summary`` lists them.
        fn: What to call, by default ``model``.
        grads: Add ``"grad_input"`` and ``"grad_output"``, the gradients of the scalar that ``fn``
            returns. No ``.grad`` is touched.
        stop: End the call as soon as all that is selected has run once. The result is ``None``.
        keep: What to store of each tensor, in place of a copy: ``lambda t: t[:, -1].cpu()``. A
            result that shares the tensor's memory is copied.
        only: The keys to record, such as ``("output",)``. If ``"calls"`` is among them it is
            always there, and otherwise only the last call is kept.
        has_aux: ``fn`` returns ``(loss, aux)``, and so the result is that pair.
        create_graph: With ``grads=True``, what is recorded can be differentiated again. Otherwise
            it is detached, unless a function transform outside differentiates it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be an nn.Module, not a {type(model).__name__}. "
            "Pass a function that calls the model as fn=."
        )
    for name, given in (("fn", fn), ("keep", keep)):
        if given is not None and not callable(given):
            raise TypeError(f"{name} must be callable, not a {type(given).__name__}.")
    if stop and grads:
        raise ValueError(
            "stop=True ends the call before fn returns the scalar that grads=True needs. "
            "Leave one of them out."
        )
    keys, selection = _keys_to_record(only, grads), Selection(model, where)
    function = model if fn is None else uncompiled(fn)

    def run(*args: object, **kwargs: object) -> tuple[object, IoDict]:
        # Under torch.compile the hooks would be compiled in, or missed by code that is compiled.
        return lock.uncompiled(record, partial(function, *args, **kwargs))

    def record(call: Callable[[], object]) -> tuple[object, IoDict]:
        prober = Prober(has_aux, create_graph) if grads else None
        recording = Recording(selection, keys, keep, prober)
        with recording.hooked():
            if prober is not None:
                result = recording.run_with_gradients(prober, call)
            elif stop:
                recording.run_until_recorded(call)
                result = () if inside_transform() else None
            else:
                result = call()
            io_dict: Any = recording.io_dict(lists_every_call=only is not None)
        io_dict = map_leaves(_tensor_or_gap, io_dict) if inside_transform() else io_dict
        return result, io_dict

    return run


def _keys_to_record(only: Iterable[str] | None, grads: bool) -> frozenset[str]:
    known = (*_VALUE_KEYS, *(_GRADIENT_KEYS if grads else ()), "calls")
    if only is None:
        return frozenset(known)
    if not isinstance(only, Iterable):
        raise TypeError(f"only must be keys, such as ('output',), not a {type(only).__name__}.")
    keys = [only] if isinstance(only, str) else list(only)
    if not keys or any(key not in known for key in keys):
        hint = " Gradients need grads=True." if any(key in _GRADIENT_KEYS for key in keys) else ""
        raise ValueError(f"only must name some of the keys {known}, not {only!r}.{hint}")
    return frozenset(keys)


def _tensor_or_gap(value: object) -> object:
    return value if isinstance(value, torch.Tensor) else ()
