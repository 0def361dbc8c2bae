"""Copies of recorded values, which nothing that the model later does in place can reach."""

import weakref
from collections.abc import Callable, Container, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fxhooks.compat.dispatcher import mutation_count
from fxhooks.objects.equality import identical
from fxhooks.objects.nesting import leaves, map_tensors
from fxhooks.objects.structures import copy_with, storage_of
from fxhooks.recording.transforms import layers

Store = Callable[[Tensor], Any]


class Copier:
    """Copies nests of tensors, and the plain objects in them that hold tensors.

    Such an object may be a key-value cache, which every layer is given at every step. Two rules
    keep its copies from outgrowing the cache itself:

    - While one of its tensors is unchanged, all copies of the object share one copy of the tensor.
    - An object that comes to the same place in two calls in a row is the model's state. From the
      second call on it is recorded as itself.
    """

    def __init__(self) -> None:
        self._shared = WeakIdKeyDictionary()  # a tensor's version, and its copy at that version
        self._previous: dict[Hashable, dict[int, object]] = {}  # the objects at each place, by id

    def copy(self, value: object, place: Hashable, store: Store, store_held: Store) -> Any:
        """``value`` with ``store`` applied to its tensors, and ``store_held`` inside objects."""
        if isinstance(value, Tensor):
            return store(value)
        result = map_tensors(store, value)
        objects = _objects_in(value)
        state, self._previous[place] = self._previous.get(place, {}), objects
        return _map_objects(store_held, result, objects, sparing=state)

    def forget(self) -> None:
        """Let go of the objects that were seen. The next call copies each of them again."""
        self._previous.clear()

    def shared_clone(self, tensor: Tensor) -> Tensor:
        version, reference = self._shared.get(tensor, (None, None))
        earlier = reference and reference()
        is_current = earlier is not None and version == version_of(tensor)
        # Inference tensors do not count their changes.
        if is_current and (not tensor.is_inference() or torch.equal(earlier, tensor)):
            return earlier
        clone = tensor.clone()
        self._shared[tensor] = version_of(tensor), weakref.ref(clone)
        return clone


def _objects_in(nest: object) -> dict[int, object]:
    return {id(leaf): leaf for _, leaf in leaves(nest) if storage_of(leaf)}


def _map_objects(
    store: Store, nest: object, objects: dict[int, object], sparing: Container[int] = ()
) -> object:
    """``nest`` with a copy of each of its ``objects`` in which ``store`` replaces a tensor."""
    if not objects:
        return nest
    copies = {
        key: each if key in sparing else _map_object(store, each) for key, each in objects.items()
    }
    return copy_with(lambda tensor: tensor, nest, copies)


def _map_object(store: Store, value: object) -> object:
    is_changed = False

    def replace(item: object) -> object:
        nonlocal is_changed
        stored = store(item) if isinstance(item, Tensor) else item
        is_changed = is_changed or stored is not item
        return stored

    try:
        copy = copy_with(replace, value, {})
    except RecursionError:
        raise ValueError(
            f"A {type(value).__name__} leads through too many objects to be copied. Record only "
            "the values that do not hold it."
        ) from None
    return copy if is_changed else value  # a configuration, say, stays itself


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else mutation_count(tensor)


class KeptValue:
    """A value as it was at one moment.

    Later values have a gradient with respect to the model's own tensor, and not to a copy. So of a
    tensor that requires one this holds both, and ``read`` gives the copy only if the model's own
    has been overwritten.
    """

    def __init__(self, value: object, copier: Copier, place: Hashable) -> None:
        self._originals: dict[int, tuple[Tensor, int]] = {}  # with its version, by its copy's id

        def noting(clone: Store, tensor: Tensor) -> Tensor:
            copy = clone(tensor)
            if tensor.requires_grad and not torch.compiler.is_compiling():
                self._originals[id(copy)] = tensor, version_of(tensor)
            return copy

        if isinstance(value, Tensor):
            self._copy = noting(Tensor.clone, value)
        else:
            stores = partial(noting, Tensor.clone), partial(noting, copier.shared_clone)
            self._copy = copier.copy(value, place, *stores)

    def read(self) -> Any:
        if not self._originals:
            return self._copy
        swap = self._original_if_unchanged
        if isinstance(self._copy, Tensor):
            return swap(self._copy)
        return _map_objects(swap, map_tensors(swap, self._copy), _objects_in(self._copy))

    def _original_if_unchanged(self, copy: Tensor) -> Tensor:
        original, version = self._originals.get(id(copy), (None, None))
        if original is None or version_of(original) != version:
            return copy
        # A write through .data or NumPy is not counted. A transform allows no such write.
        is_wrapped = len(layers(original)) > 1
        return original if is_wrapped or identical(original, copy) else copy
