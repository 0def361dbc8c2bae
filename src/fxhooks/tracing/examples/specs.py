"""Example inputs without their data, from which a model can be traced again later.

A spec is a tensor on the ``meta`` device, so it has a shape and a dtype, takes no memory, and can
be pickled. A model may be moved or cast after its trace, and its inputs then follow. So where an
example had the device or the dtype of the model's first weight, its spec only says that.
"""

from functools import partial
from typing import TypeVar

import torch
from torch import nn

from fxhooks.errors import TraceError
from fxhooks.objects import nesting, structures
from fxhooks.tracing.examples.shadows import is_dense

Nest = TypeVar("Nest")


def specs_of(examples: Nest, model: nn.Module) -> Nest:
    """A copy of a nested value with a spec for each tensor."""
    return structures.copy_with(partial(_spec, _first_weight(model)), examples, {})


def examples_from(specs: Nest, model: nn.Module, fill: int) -> Nest:
    """A copy of a nested value with a tensor that is full of ``fill`` for each spec.

    Raises:
        TraceError: an example was not a plain tensor, so its shape and dtype do not describe it.
    """
    return structures.copy_with(partial(_example, _first_weight(model), fill), specs, {})


def holds_no_data(specs: object) -> bool:
    """False if there are texts or objects beside the tensors, which must not reach a saved file."""
    parts = (part for _, part in nesting.leaves(specs))
    return all(isinstance(part, torch.Tensor | int | float | None) for part in parts)


def _first_weight(model: nn.Module) -> torch.Tensor:
    return next(model.parameters(), torch.empty(0))


def _spec(weight: torch.Tensor, example: object) -> object:
    if not isinstance(example, torch.Tensor):
        return example
    if not is_dense(example):
        return torch.empty(0, device="meta")
    spec = torch.empty(example.shape, dtype=example.dtype, device="meta")
    own = {"device": example.device, "dtype": example.dtype}
    vars(spec)["own"] = {key: value for key, value in own.items() if value != getattr(weight, key)}
    return spec


def _example(weight: torch.Tensor, fill: int, spec: object) -> object:
    if not isinstance(spec, torch.Tensor):
        return spec
    if "own" not in vars(spec):
        raise TraceError("An example was a sparse, nested or quantized tensor, or of a subclass.")
    options = {"device": weight.device, "dtype": weight.dtype, **vars(spec)["own"]}
    return torch.full(spec.shape, fill, **options)
