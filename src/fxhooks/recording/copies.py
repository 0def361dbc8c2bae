"""Copies of recorded values, which nothing that the model later does in place can reach."""

import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fxhooks.compat.dispatcher import mutation_count
from fxhooks.compat.recording import inside_transform
from fxhooks.objects.equality import identical
from fxhooks.objects.nesting import leaves, map_tensors
from fxhooks.objects.structures import copy_with, storage_of
from fxhooks.recording.transforms import layers


def map_record(
    store: Callable[[Tensor], Any], store_held: Callable[[Tensor, Hashable], Any], value: object
) -> Any:
    """``value`` with ``store`` applied to its tensors, and ``store_held`` inside plain objects.

    ``store_held`` is also given the tensor's *slot*: its object, and its position in that object.
    """
    if isinstance(value, Tensor):
        return store(value)
    objects = {id(leaf): leaf for _, leaf in leaves(value) if storage_of(leaf)}
    copies = {key: _map_object(store_held, each) for key, each in objects.items()}
    result = map_tensors(store, value)
    return copy_with(lambda tensor: tensor, result, copies) if copies else result


def _map_object(store: Callable[[Tensor, Hashable], Any], value: object) -> object:
    positions = itertools.count()

    def replace(item: object) -> object:
        return store(item, (id(value), next(positions))) if isinstance(item, Tensor) else item

    copy = copy_with(replace, value, {})
    return copy if next(positions) else value  # a configuration, say, stays itself


class Copier:
    """Copies the tensors inside plain objects, such that the copies share what they can.

    Such an object may be a key-value cache, which every layer is given at every step. Separate
    copies would take memory in the square of the number of steps. Two rules keep that linear:

    - While a tensor is unchanged, all copies of the object share one copy of the tensor.
    - A tensor that begins with the previous one in its slot is appended to that one's copy, in a
      buffer that doubles when it is full. Keys of 5, 6, 7 and 8 tokens give a copy of 5, and then
      the views ``buffer[:6]``, ``buffer[:7]`` and ``buffer[:8]`` of one buffer of 12.

    It keeps no tensor alive for longer than the records do.
    """

    def __init__(self) -> None:
        self._shared = WeakIdKeyDictionary()  # a tensor's version, and its copy at that version
        self._latest: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()
        self._buffers = WeakIdKeyDictionary()  # by the longest copy in each

    def clone(self, tensor: Tensor, slot: Hashable) -> Tensor:
        version, reference = self._shared.get(tensor, (None, None))
        copy = reference() if version == version_of(tensor) else None
        # Inference tensors do not count their changes.
        if copy is None or (tensor.is_inference() and not identical(copy, tensor)):
            earlier = self._latest.get(slot)
            axis = None if earlier is None else _axis_of_growth(earlier, tensor)
            copy = tensor.clone() if axis is None else self._appended(earlier, tensor, axis)
            self._shared[tensor] = version_of(tensor), weakref.ref(copy)
        self._latest[slot] = copy
        return copy

    def _appended(self, earlier: Any, tensor: Tensor, axis: int) -> Tensor:
        start, end = earlier.size(axis), tensor.size(axis)
        buffer = self._buffers.pop(earlier, None)
        if buffer is None or buffer.size(axis) < end:
            shape = [size * (2 if each == axis else 1) for each, size in enumerate(tensor.shape)]
            with torch.inference_mode(False):  # so that it can be written to in any mode
                start, buffer = 0, torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
        buffer.narrow(axis, start, end - start).copy_(tensor.narrow(axis, start, end - start))
        # Through `data`, or autograd would take the next write for a change to this copy.
        copy = buffer.data.narrow(axis, 0, end)
        self._buffers[copy] = buffer
        return copy


def _axis_of_growth(earlier: Tensor, tensor: Tensor) -> int | None:
    """The axis along which ``tensor`` is ``earlier`` and more, if a plain buffer can hold both."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided
    if is_special or type(tensor) is not Tensor or inside_transform():
        return None
    if (tensor.requires_grad and torch.is_grad_enabled()) or earlier.is_nested:
        return None
    pairs = enumerate(zip(earlier.shape, tensor.shape, strict=False))
    axis = next((each for each, (old, new) in pairs if old < new), None)
    is_prefix = axis is not None and identical(earlier, tensor.narrow(axis, 0, earlier.size(axis)))
    return axis if is_prefix else None


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else mutation_count(tensor)


class KeptValue:
    """A value as it was at one moment.

    Later values have a gradient with respect to the model's own tensor, and not to a copy. So of a
    tensor that requires one this holds both, and ``read`` gives the copy only if the model's own
    has been overwritten.
    """

    def __init__(self, value: object, copier: Copier | None = None) -> None:
        self._originals: dict[int, tuple[Tensor, int]] = {}  # with its version, by its copy's id
        self._copier = copier
        is_tensor = isinstance(value, Tensor)
        self._copy = (
            self._clone(value) if is_tensor else map_record(self._clone, self._clone, value)
        )

    def _clone(self, tensor: Any, slot: Hashable = None) -> Tensor:
        copy = self._copier.clone(tensor, slot) if slot and self._copier else tensor.clone()
        if tensor.requires_grad and not torch.compiler.is_compiling():
            self._originals[id(copy)] = tensor, version_of(tensor)
        return copy

    def read(self) -> Any:
        swap = self._original_if_unchanged
        return map_record(swap, swap, self._copy) if self._originals else self._copy

    def _original_if_unchanged(self, copy: Tensor, slot: Hashable = None) -> Tensor:
        original, version = self._originals.get(id(copy), (None, None))
        if original is None or version_of(original) != version:
            return copy
        # A write through .data or NumPy is not counted. A transform allows no such write.
        is_wrapped = len(layers(original)) > 1
        return original if is_wrapped or identical(original, copy) else copy
