"""Putting back whatever a run of a model changes."""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from fxhooks.analysis.snapshots import (
    OBJECT_DEPTH,
    Camera,
    identical,
    is_array,
    is_record,
)
from fxhooks.errors import FxHooksError, describe_path
from fxhooks.runtime.structures import slot_values, slots
from fxhooks.selection import first_lazy_path
from fxhooks.torch_private import GLOBAL_HOOK_TABLES, hook_tables


@contextmanager
def preserved(*roots: Any, camera: Camera | None = None) -> Iterator[None]:
    """Restore, on exit, the global random generators and all state reachable from ``roots``.

    That is tensors and their ``.grad``, modules' attributes and hook tables, containers,
    generators, and the attributes of objects such as caches. Everything is restored in place,
    since a model and its traced module share these objects. What a hook holds is left alone.
    """
    with ExitStack() as undo:
        saver = _Saver(undo, camera or Camera())
        saver.save_all(roots)
        for get_state, set_state in _global_generators(saver.devices).values():
            undo.callback(set_state, get_state())
        yield


def generator_states(roots: Iterable[nn.Module]) -> dict[str, Any]:
    """The state of each global random generator that these modules may draw from."""
    devices = {tensor.device for root in roots for tensor in (*root.parameters(), *root.buffers())}
    return {name: get_state() for name, (get_state, _) in _global_generators(devices).items()}


def refuse_lazy_modules(root: nn.Module) -> None:
    """A lazy module's first call cannot be undone."""
    if (path := first_lazy_path(root)) is not None:
        raise FxHooksError(
            f"The lazy {describe_path(path)} has not run yet, and running it would change the "
            "model for good. Call the model once first."
        )


def _global_generators(
    devices: set[torch.device],
) -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    generators: dict[str, Any] = {
        "PyTorch's": (torch.get_rng_state, torch.set_rng_state),
        "Python's": (random.getstate, random.setstate),
    }
    if numpy := sys.modules.get("numpy"):
        generators["NumPy's"] = (numpy.random.get_state, numpy.random.set_state)
    if torch.cuda.is_initialized():
        devices = devices | {torch.device("cuda", torch.cuda.current_device())}
    for device in devices:
        backend = getattr(torch, device.type, None)
        if backend is not None and hasattr(backend, "get_rng_state"):
            generators[f"{device}'s"] = (
                partial(backend.get_rng_state, device),
                partial(backend.set_rng_state, device=device),
            )
    return generators


class _Saver:
    """Walks objects, and pushes onto ``undo`` what restores each."""

    def __init__(self, undo: ExitStack, camera: Camera) -> None:
        self.undo = undo
        self.camera = camera
        self.devices: set[torch.device] = set()
        self.seen: dict[int, Any] = {}

    def save_all(self, roots: Iterable[Any]) -> None:
        self._save_hook_tables(GLOBAL_HOOK_TABLES.values())
        pending = deque((root, OBJECT_DEPTH) for root in roots)
        while pending:
            value, depth = pending.popleft()
            if id(value) in self.seen or isinstance(value, str | int | float | None):
                continue
            self.seen[id(value)] = value
            pending.extend((inner, depth) for inner in self._save_contents(value))
            if isinstance(value, nn.Module):
                self._save_hook_tables(hook_tables(value).values())
                # A scripted module's members are not in its __dict__.
                members = (*value.parameters(False), *value.buffers(False), *value.children())
                pending.extend((inner, OBJECT_DEPTH) for inner in (vars(value), *members))
            elif depth and is_record(value):
                self.undo.callback(_restore_slots, value, slot_values(value))
                held = (getattr(value, "__dict__", None), *slot_values(value).values())
                pending.extend((inner, depth - 1) for inner in held)

    def _save_hook_tables(self, tables: Iterable[dict[int, Any]]) -> None:
        for table in tables:
            self.seen[id(table)] = table
            self._save_contents(table)

    def _save_contents(self, value: Any) -> Iterable[Any]:
        """Save one object, and return the objects in it."""
        if isinstance(value, torch.Tensor):
            return self._save_tensor(value)
        if isinstance(value, dict):
            self.undo.callback(_restore_dict, value, list(value.items()))
            return list(value.values())
        if isinstance(value, list | set | deque):
            self.undo.callback(_restore_collection, value, list(value))
            return list(value)
        if isinstance(value, tuple):
            return value
        if is_array(value):
            if value.flags.writeable:
                self.undo.callback(value.__setitem__, ..., value.copy())
        else:
            self._save_generator(value)
        return ()

    def _save_tensor(self, tensor: torch.Tensor) -> Iterable[Any]:
        if nn.parameter.is_lazy(tensor):
            return ()
        self.devices.add(tensor.device)
        self.undo.callback(_restore_values, tensor, tensor.data, self.camera.copy(tensor))
        if not tensor.is_leaf:
            return ()
        self.undo.callback(_restore_autograd, tensor, tensor.requires_grad, tensor.grad)
        return (tensor.grad,)

    def _save_generator(self, value: Any) -> None:
        numpy_random = sys.modules.get("numpy.random")
        if isinstance(value, torch.Generator):
            self.undo.callback(value.set_state, value.get_state())
        elif type(value) is random.Random:
            self.undo.callback(value.setstate, value.getstate())
        elif numpy_random and isinstance(value, numpy_random.RandomState):
            self.undo.callback(value.set_state, value.get_state())
        elif numpy_random and isinstance(value, numpy_random.Generator):
            self.undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)


def _same_objects(left: list[Any], right: list[Any]) -> bool:
    return len(left) == len(right) and all(a is b for a, b in zip(left, right, strict=True))


def _restore_dict(table: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    now = [each for item in table.items() for each in item]
    if not _same_objects(now, [each for item in items for each in item]):
        table.clear()
        for key, value in items:
            table[key] = value


def _restore_collection(collection: Any, items: list[Any]) -> None:
    if not _same_objects(list(collection), items):
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(items)


def _restore_slots(record: Any, held: dict[str, Any]) -> None:
    filled = slot_values(record)
    for name, slot in slots(type(record)).items():
        if name not in held:
            if name in filled:
                slot.__delete__(record)
        elif name not in filled or filled[name] is not held[name]:
            slot.__set__(record, held[name])


def _restore_values(tensor: torch.Tensor, data: torch.Tensor, values: torch.Tensor) -> None:
    if identical(tensor, values):
        return
    # Through .data, which does not count as a change to a backward pass that is still to come.
    with torch.inference_mode(data.is_inference()):
        data.copy_(values)
        tensor.data = data


def _restore_autograd(tensor: torch.Tensor, requires_grad: bool, grad: Any) -> None:
    if not tensor.is_leaf:  # as after `self.total += loss`
        tensor.detach_()
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    if tensor.grad is not grad:
        tensor.grad = grad
