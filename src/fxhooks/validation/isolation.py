"""Calling a model and leaving no mark: on copies of the inputs, with its state rolled back."""

import copy
import operator
import random
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxhooks.compat import nn_internals
from fxhooks.errors import TraceError, describe_path
from fxhooks.objects.equality import identical
from fxhooks.objects.nesting import Args, Kwargs, as_arguments, map_tensors, tensors_in
from fxhooks.objects.selection import first_lazy_path
from fxhooks.objects.state import Piece, piece_of, same_members, walk
from fxhooks.objects.structures import refill, storage_of
from fxhooks.recording.aliases import memory_of
from fxhooks.runtime.module import TracedModule
from fxhooks.validation.snapshots import Camera, is_record

Inputs = tuple[Args, Kwargs]
# Enough for a cache of caches of layers, without following a back-reference into a whole program.
_DEPTH = 8
# What every module has in its __dict__: the tables of its members and its hooks, and two flags.
MODULE_FIELDS = frozenset(nn_internals.MODULE_STATE)


def checked_inputs(args: object, kwargs: Mapping[str, object] | None, **modules: object) -> Inputs:
    """The inputs that a user has given for ``modules``, whose keys are names of arguments.

    Raises:
        TraceError: a module is lazy, so that its first call could not be rolled back.
    """
    for name, module in modules.items():
        if not isinstance(module, nn.Module):
            raise TypeError(f"{name} must be an nn.Module, not a {type(module).__name__}.")
        if (path := first_lazy_path(module)) is not None:
            raise TraceError(
                f"The lazy {describe_path(path)} has not run yet, and running it would change the "
                "model for good. Call the model once first."
            )
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict of keywords, not a {type(kwargs).__name__}.")
    return as_arguments(args), dict(kwargs or {})


def holds_values(tensor: Tensor) -> bool:
    """Whether a tensor holds real or complex values, as opposed to indices, lengths or a mask."""
    return tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized


def copy_inputs(inputs: Inputs, wants_gradients: bool = False) -> Inputs:
    """Copies that a model may change, and cannot tell from the originals.

    A tensor keeps its class, its attributes and its strides. What is given twice stays one object,
    and tensors that share memory still do, unless they need gradients.
    """
    tensors = {id(each): each for each in tensors_in(inputs)}
    sharers = Counter(map(memory_of, tensors.values()))
    storages: dict[int, object] = {}

    def copied(tensor: Tensor) -> Tensor:
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
        is_view = is_plain and (sharers[memory_of(tensor)] > 1 or not tensor.is_contiguous())
        if is_view and not tensor.is_nested:
            result = copy.deepcopy(tensor.detach(), storages)  # the whole storage, and a view of it
        else:
            result = tensor.detach().clone()
        may_have_gradient = holds_values(tensor) and not tensor.is_quantized
        requires_grad = tensor.requires_grad or (wants_gradients and may_have_gradient)
        if isinstance(tensor, nn.Parameter):
            result = nn.Parameter(result, requires_grad)
        elif requires_grad:
            result = result.requires_grad_().clone()  # a leaf could not be changed in place
        if type(result) is not type(tensor):
            result = result.as_subclass(type(tensor))
        vars(result).update(vars(tensor) | vars(result))  # a wrapper keeps its own inner tensors
        return result

    copies = {key: copied(tensor) for key, tensor in tensors.items()}
    return map_tensors(lambda tensor: copies[id(tensor)], inputs, rebuilt={})


class SavedState(AbstractContextManager["SavedState"]):
    """The global random generators and all state reachable from some roots, to roll back to.

    That is tensors and their ``.grad``, modules' attributes and hook tables, containers,
    generators, and the attributes of objects such as caches. What a hook holds is left alone.
    Everything is restored in place, since a model and its traced module share these objects, and
    may be restored any number of times. The end of a ``with`` block restores it.

    Attributes:
        camera: Holds the copies of the tensors, so that its snapshots need no further ones.
        generators: The global random generators, by the name that a report gives them.
    """

    def __init__(self, *roots: object) -> None:
        modules, tensors, others = _reachable(list(roots))
        self.camera, self.generators, self._modules = Camera(), _global_generators(tensors), modules
        self._pieces = list(filter(None, map(piece_of, others)))
        self._values = [(each, each.data, self.camera.copy(each).values) for each in tensors]
        self._leaves = [(each, each.requires_grad, each.grad) for each in tensors if each.is_leaf]
        # A module has over a dozen tables, mostly empty. A Piece for each would cost more than
        # running the model.
        tables = [*nn_internals.global_hook_tables().values(), *map(vars, modules)]
        tables += [vars(module).get(name) for module in modules for name in MODULE_FIELDS]
        self._tables = [(table, dict(table)) for table in tables if isinstance(table, dict)]

    def find_changes(self) -> list[Callable[[], object]]:
        """For each thing but the generators that has changed, a function that rolls it back."""
        for module in self._modules:
            _reshard(module)
        changes: list[Callable[[], object]] = []
        for table, saved in self._tables:
            if (table or saved) and not same_members(table, saved):
                changes.append(partial(refill, table, saved, {}))
        changes += [piece.restore for piece in self._pieces if piece.has_changed()]
        for tensor, data, values in self._values:
            if not identical(tensor, values):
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

    def __exit__(self, *_: object) -> None:
        self.restore()


def _reachable(pending: list[object]) -> tuple[list[nn.Module], list[Tensor], list[object]]:
    """The modules, the tensors and the other objects that some roots lead to, each once.

    Each round walks from the attributes of the modules that the last round found, so the limit on
    depth counts from the nearest module.
    """
    modules, tensors, others, seen = [], [], [], set()

    def opens(value: object) -> bool:
        return isinstance(value, dict | list | tuple | deque) or is_record(value)

    while pending:
        found, pending = [each.value for each in walk(pending, opens, _DEPTH)][1:], []
        for value in found:  # members are appended meanwhile, and need no walk
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Tensor):
                tensors += [] if nn.parameter.is_lazy(value) else [value]
                found.append(value.grad if value.is_leaf else None)
            elif isinstance(value, TracedModule):  # the graphs that it traces meanwhile stay
                found.append(value.viewed_model())
            elif isinstance(value, nn.Module):
                modules.append(_reshard(value))
                pending += [each for name, each in vars(value).items() if name not in MODULE_FIELDS]
                # A scripted module's tables are not dicts, but they have items().
                tables = (getattr(value, name) for name in nn_internals.MEMBER_TABLES)
                found += [member for table in tables for _, member in table.items()]
            elif is_record(value) or storage_of(value) is not object:
                others.append(value)
    return modules, tensors, others


def _reshard(module: Any) -> nn.Module:
    """Put an FSDP2 module back on its shards, so that it is saved and restored in one state.

    FSDP2 keeps its own record of which weights a module holds, and a rollback would not update it.
    """
    sharded: Any = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    if isinstance(module, sharded):
        module.reshard()
    return module


def _global_generators(tensors: Iterable[Tensor]) -> dict[str, Piece[Any]]:
    generators: dict[str, Any] = {
        "PyTorch's": piece_of(torch.default_generator),
        "Python's": Piece(random.getstate, random.setstate, operator.eq),
    }
    if numpy := sys.modules.get("numpy"):
        generators["NumPy's"] = piece_of(numpy.random.get_state.__self__)
    devices = {tensor.device for tensor in tensors}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    for device in devices:
        backend: Any = getattr(torch, device.type, None)
        if hasattr(backend, "get_rng_state"):
            read = partial(backend.get_rng_state, device)
            write = partial(backend.set_rng_state, device=device)
            generators[f"{device}'s"] = Piece(read, write, torch.equal)
    return generators


def _restore_values(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    # Through .data, which does not count as a change to a backward pass that is still to come.
    with torch.inference_mode(data.is_inference()):
        data.copy_(values)
        tensor.data = data


def _restore_autograd(tensor: Tensor, requires_grad: bool, grad: Tensor | None) -> None:
    if not tensor.is_leaf:  # as after `self.total += loss`
        tensor.detach_()
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    tensor.grad = grad
