"""Putting back whatever a run of a model changes."""

import copy
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from fxhooks.compat.nn_internals import (
    buffer_table,
    child_table,
    global_hook_tables,
    parameter_table,
)
from fxhooks.errors import FxHooksError, describe_path
from fxhooks.objects.equality import identical
from fxhooks.objects.selection import first_lazy_path
from fxhooks.objects.state import Piece, piece_of, same_members, walk
from fxhooks.objects.structures import ATOMS, refill, storage_of
from fxhooks.runtime.module import TracedModule
from fxhooks.validation.snapshots import copy_values, is_record

# Enough for a cache of caches of layers, without following a back-reference into a whole program.
_DEPTH = 8
# What every module has in its __dict__: the tables of its members and its hooks, and two flags.
MODULE_FIELDS = frozenset(vars(nn.Module()))


class SavedState:
    """The global random generators and all state reachable from some roots, to roll back to.

    That is tensors and their ``.grad``, modules' attributes and hook tables, containers,
    generators, and the attributes of objects such as caches. What a hook holds is left alone.
    Everything is restored in place, since a model and its traced module share these objects, and
    may be restored any number of times.

    Attributes:
        tensors: Every tensor that was reached, by id.
        generators: The global random generators, by the name that a report gives them.
    """

    def __init__(self, *roots: object, copy_of: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.tensors: dict[int, torch.Tensor] = {}
        self._pieces: list[Piece[Any]] = []
        # A module has over a dozen tables, mostly empty. A Piece for each would cost more than
        # running the model, so plain dicts are kept in a list, beside a list of their copies.
        self._tables: list[dict[Any, Any]] = list(global_hook_tables().values())
        self._sharded: list[Any] = []
        self._collect(list(roots))
        self._copies = [dict(table) if table else () for table in self._tables]
        tensors = self.tensors.values()
        self._values = [(each, each.data, copy_of(each)) for each in tensors]
        self._leaves = [(each, each.requires_grad, each.grad) for each in tensors if each.is_leaf]
        self.generators = _global_generators(tensors)

    def find_changes(self) -> list[Callable[[], object]]:
        """For each thing but the generators that has changed, a function that rolls it back."""
        # FSDP2 keeps its own record of whether a module holds the gathered weights or the shards.
        for module in self._sharded:
            module.reshard()
        changes: list[Callable[[], object]] = []
        for table, saved in zip(self._tables, self._copies, strict=True):
            if (table or saved) and not same_members(table, saved or {}):
                changes.append(partial(refill, table, saved or {}, {}))
        changes += [piece.restore for piece in self._pieces if piece.has_changed()]
        for tensor, data, values in self._values:
            if values is not tensor and not identical(tensor, values):
                changes.append(partial(_restore_values, tensor, data, values))
        for leaf, requires_grad, grad in self._leaves:
            if not leaf.is_leaf or leaf.requires_grad != requires_grad or leaf.grad is not grad:
                changes.append(partial(_restore_autograd, leaf, requires_grad, grad))
        return changes

    def restore(self, changes: list[Callable[[], object]] | None = None) -> None:
        """Roll back. A caller that has just found the changes passes them, to save time."""
        for undo in self.find_changes() if changes is None else changes:
            undo()
        for generator in self.generators.values():
            generator.restore()

    def _collect(self, pending: list[object]) -> None:
        """Each round walks from the attributes of the modules that the last round found."""
        seen: dict[int, object] = {}  # holding an object keeps its id from being reused

        def opens(value: object) -> bool:
            return isinstance(value, dict | list | tuple | deque) or is_record(value)

        while pending:
            found = [reached.value for reached in walk(pending, opens, _DEPTH)][1:]
            pending = []
            for value in found:  # members are appended meanwhile, and need no walk
                if value is None or id(value) in seen:
                    continue
                seen[id(value)] = value
                if isinstance(value, torch.Tensor):
                    if not nn.parameter.is_lazy(value):
                        self.tensors[id(value)] = value
                        found.append(value.grad if value.is_leaf else None)
                elif isinstance(value, TracedModule):  # the graphs that it traces meanwhile stay
                    found.append(value.viewed_model())
                elif isinstance(value, nn.Module):
                    found += self._save_module(value, pending)
                elif is_record(value) or storage_of(value) is not object:
                    self._pieces += filter(None, [piece_of(value)])

    def _save_module(self, module: nn.Module, attributes: list[object]) -> list[object]:
        """Note a module's tables, add its own attributes to a list, and return its members."""
        if isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())):
            self._sharded.append(module)
            self._sharded[-1].reshard()
        self._tables.append(vars(module))
        for name, value in vars(module).items():
            if name in MODULE_FIELDS and isinstance(value, dict):
                self._tables.append(value)
            elif not isinstance(value, ATOMS):
                attributes.append(value)
        # A scripted module's tables are not dicts, but they have items().
        tables = parameter_table(module), buffer_table(module), child_table(module)
        return [member for table in tables for _, member in table.items()]


@contextmanager
def preserved(*roots: object, copy_of: Callable[..., Any] = copy_values) -> Iterator[SavedState]:
    """Roll back, on exit, all that ``SavedState`` saves of ``roots``."""
    saved = SavedState(*roots, copy_of=copy_of)
    try:
        yield saved
    finally:
        saved.restore()


@contextmanager
def on_copied_tensors(model: nn.Module) -> Iterator[None]:
    """As ``preserved``, without gradients, and with the model holding copies of its tensors.

    A deep copy would not do: it fails on computed weights, and closures would still refer to the
    original.
    """
    with preserved(model, copy_of=lambda tensor: tensor) as saved, torch.no_grad():
        copies = {key: _copy_tensor(each) for key, each in saved.tensors.items()}
        for module in model.modules():
            for table in (parameter_table(module), buffer_table(module), vars(module)):
                for name, value in table.items():
                    if id(value) in copies:
                        table[name] = copies[id(value)]
        yield


def require_runnable(module: object, name: str) -> None:
    """Raise unless ``module`` is one whose call can be undone, which a lazy one's first cannot."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"{name} must be an nn.Module, not a {type(module).__name__}.")
    if (path := first_lazy_path(module)) is not None:
        raise FxHooksError(
            f"The lazy {describe_path(path)} has not run yet, and running it would change the "
            "model for good. Call the model once first."
        )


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


def _restore_values(tensor: torch.Tensor, data: torch.Tensor, values: torch.Tensor) -> None:
    # Through .data, which does not count as a change to a backward pass that is still to come.
    with torch.inference_mode(data.is_inference()):
        data.copy_(values)
        tensor.data = data


def _restore_autograd(tensor: torch.Tensor, requires_grad: bool, grad: torch.Tensor | None) -> None:
    if not tensor.is_leaf:  # as after `self.total += loss`
        tensor.detach_()
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    tensor.grad = grad


def _copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return copy.deepcopy(tensor) if isinstance(tensor, nn.Parameter) else copy_values(tensor)
