"""Putting back whatever a run of a model changes."""

import copy
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from fxhooks.errors import FxHooksError, describe_path
from fxhooks.runtime.module import TracedModule
from fxhooks.runtime.structures import storage_of
from fxhooks.selection import first_lazy_path
from fxhooks.state import Piece, piece_of, walk
from fxhooks.torch_private import buffer_table, global_hook_tables, hook_tables, parameter_table
from fxhooks.validation.snapshots import Camera, identical, is_record

# Enough for a cache of caches of layers, without following a back-reference into a whole program.
_DEPTH = 8


@contextmanager
def preserved(*roots: object, camera: Camera | None = None) -> Iterator[None]:
    """Restore, on exit, the global random generators and all state reachable from ``roots``.

    That is tensors and their ``.grad``, modules' attributes and hook tables, containers,
    generators, and the attributes of objects such as caches. Everything is restored in place,
    since a model and its traced module share these objects. What a hook holds is left alone.
    """
    camera = camera or Camera()
    with ExitStack() as undo:
        for tensor in _save_python_state(roots, undo):
            undo.callback(_restore_values, tensor, tensor.data, camera.copy(tensor))
            if tensor.is_leaf:
                undo.callback(_restore_autograd, tensor, tensor.requires_grad, tensor.grad)
        yield


@contextmanager
def on_copied_tensors(model: nn.Module) -> Iterator[None]:
    """As ``preserved``, without gradients, and with the model holding copies of its tensors.

    A deep copy would not do: it fails on computed weights, and closures would still refer to the
    original.
    """
    with ExitStack() as undo, torch.no_grad():
        copies = {id(each): _copy_tensor(each) for each in _save_python_state([model], undo)}
        for module in model.modules():
            for table in (parameter_table(module), buffer_table(module), vars(module)):
                for name, value in table.items():
                    if id(value) in copies:
                        table[name] = copies[id(value)]
        yield


def generator_states(model: nn.Module) -> dict[str, object]:
    """The state of each global random generator that the model may draw from."""
    generators = _global_generators([*model.parameters(), *model.buffers()])
    return {name: piece.saved for name, piece in generators.items()}


def require_runnable(module: object, name: str) -> None:
    """Raise unless ``module`` is one whose call can be undone, which a lazy one's first cannot."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"{name} must be an nn.Module, not a {type(module).__name__}.")
    if (path := first_lazy_path(module)) is not None:
        raise FxHooksError(
            f"The lazy {describe_path(path)} has not run yet, and running it would change the "
            "model for good. Call the model once first."
        )


def _save_python_state(roots: Iterable[object], undo: ExitStack) -> list[torch.Tensor]:
    """Push onto ``undo`` what restores all but the tensors' contents, and return the tensors."""
    pending = [*roots, *global_hook_tables().values()]
    closed = set(map(id, global_hook_tables().values()))
    seen: dict[int, object] = {}

    def opens(value: object) -> bool:
        is_new = id(value) not in closed
        closed.add(id(value))
        return is_new and (isinstance(value, dict | list | tuple | deque) or is_record(value))

    while pending:
        for value, *_ in walk(pending.pop(), opens, _DEPTH):
            if id(value) in seen:
                continue
            seen[id(value)] = value
            is_machinery = storage_of(value) is object and not is_record(value)
            if isinstance(value, TracedModule):  # the graphs that it traces meanwhile stay
                pending.append(value.viewed_model())
            elif isinstance(value, nn.Module):
                closed.update(map(id, hook_tables(value).values()))
                # A scripted module's members are not in its __dict__.
                pending += [vars(value), *value.parameters(False), *value.buffers(False)]
                pending += value.children()
            elif isinstance(value, torch.Tensor) and value.is_leaf:
                pending.append(value.grad)
            elif not is_machinery and (piece := piece_of(value)):
                undo.callback(piece.restore)
    tensors = [each for each in seen.values() if isinstance(each, torch.Tensor)]
    for piece in _global_generators(tensors).values():
        undo.callback(piece.restore)
    return [each for each in tensors if not nn.parameter.is_lazy(each)]


def _global_generators(tensors: Iterable[torch.Tensor]) -> dict[str, Piece[Any]]:
    generators: dict[str, Piece[Any]] = {
        "PyTorch's": Piece(torch.get_rng_state, torch.set_rng_state),
        "Python's": Piece(random.getstate, random.setstate),
    }
    if numpy := sys.modules.get("numpy"):
        generators["NumPy's"] = Piece(numpy.random.get_state, numpy.random.set_state)
    devices = {tensor.device for tensor in tensors}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    for device in devices:
        backend = getattr(torch, device.type, None)
        if backend is not None and hasattr(backend, "get_rng_state"):
            write = partial(backend.set_rng_state, device=device)
            generators[f"{device}'s"] = Piece(partial(backend.get_rng_state, device), write)
    return generators


def _copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return copy.deepcopy(tensor) if isinstance(tensor, nn.Parameter) else tensor.detach().clone()


def _restore_values(tensor: torch.Tensor, data: torch.Tensor, values: torch.Tensor) -> None:
    if identical(tensor, values):
        return
    # Through .data, which does not count as a change to a backward pass that is still to come.
    with torch.inference_mode(data.is_inference()):
        data.copy_(values)
        tensor.data = data


def _restore_autograd(tensor: torch.Tensor, requires_grad: bool, grad: torch.Tensor | None) -> None:
    if not tensor.is_leaf:  # as after `self.total += loss`
        tensor.detach_()
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    if tensor.grad is not grad:
        tensor.grad = grad
