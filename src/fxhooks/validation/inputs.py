"""Copies of a call's inputs, which a run may change and a model cannot tell from the originals."""

import copy
from collections import Counter
from collections.abc import Mapping

import torch
from torch import nn

from fxhooks.objects.nesting import Args, Keys, Kwargs, as_arguments, map_tensors, tensors_by_place
from fxhooks.recording.aliases import memory_of
from fxhooks.validation.gradients import is_differentiable


def as_inputs(args: object, kwargs: Mapping[str, object] | None) -> tuple[Args, Kwargs]:
    """The ``args`` and ``kwargs`` that a user has given to one of the public functions."""
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict of keywords, not a {type(kwargs).__name__}.")
    return as_arguments(args), dict(kwargs or {})


def named_arguments(args: Args, kwargs: Kwargs) -> Kwargs:
    return {f"args[{index}]": value for index, value in enumerate(args)} | kwargs


def subscript(name: object, keys: Keys) -> str:
    return str(name) + "".join(f"[{key!r}]" for key in keys)


def copy_inputs(
    args: Args, kwargs: Kwargs, wants_gradients: bool = False
) -> tuple[Args, Kwargs, dict[str, torch.Tensor]]:
    """The copies, and by name the leaves to which their gradients flow.

    A tensor keeps its class, its attributes and its strides. What is given twice stays one object,
    and tensors that share memory still do, unless they need gradients.
    """
    tensors = tensors_by_place(named_arguments(args, kwargs))
    owners = Counter(memory_of(each) for each in {id(t): t for t in tensors.values()}.values())
    storages: dict[int, object] = {}
    copies: dict[int, torch.Tensor] = {}
    sources = {}
    for (name, *keys), tensor in tensors.items():
        if id(tensor) in copies:
            continue
        source = tensor.detach().clone()
        if type(tensor) is torch.Tensor and (owners[memory_of(tensor)] > 1 or _has_gaps(tensor)):
            source = copy.deepcopy(tensor.detach(), storages)  # the whole storage, and a view of it
        if isinstance(tensor, nn.Parameter):
            source = nn.Parameter(source, requires_grad=False)
        if tensor.requires_grad or (wants_gradients and is_differentiable(tensor)):
            source.requires_grad_()
        sources[subscript(name, tuple(keys))] = source
        copies[id(tensor)] = _dressed_as(tensor, source)
    args, kwargs = map_tensors(lambda tensor: copies[id(tensor)], (args, kwargs), rebuilt={})
    return args, kwargs, sources


def _has_gaps(tensor: torch.Tensor) -> bool:
    """Whether ``clone`` would change the strides, as it does for a slice or an expanded tensor."""
    is_strided = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_strided and torch.empty_like(tensor, device="meta").stride() != tensor.stride()


def _dressed_as(original: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    result = source
    if source.requires_grad and not isinstance(source, nn.Parameter):
        result = source.clone()  # a leaf could not be changed in place
    if type(result) is not type(original):
        result = result.as_subclass(type(original))
    for name, value in vars(original).items():
        vars(result).setdefault(name, value)  # a wrapper's inner tensors are its own copies
    return result
