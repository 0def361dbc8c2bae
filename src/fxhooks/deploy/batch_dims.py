"""Finding the batch dimension of the example, and changing its size."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch

BatchDims: TypeAlias = tuple[int | None, ...]
"""For each input tensor its batch dimension, or ``None``."""

_MOST_GUESSES = 16


def guess_batch_dims(tensors: Sequence[torch.Tensor]) -> Iterator[BatchDims]:
    """Ways in which the inputs may hold a batch, likeliest first.

    The batch is the first dimension of the first tensor, or failing that its second, as in a
    sequence-first RNN. Another tensor may have it in either place, or be shared by all samples.
    """
    first = next((index for index, tensor in enumerate(tensors) if tensor.ndim), None)
    if first is None:
        return
    for lead, size in enumerate(tensors[first].shape[:2]):
        options: list[list[int | None]] = []
        for tensor in tensors:
            fitting = [
                dim for dim in (lead, 1 - lead) if dim < tensor.ndim and tensor.size(dim) == size
            ]
            options.append([*fitting, None])
        options[first] = [lead]
        if size:
            yield from itertools.islice(itertools.product(*options), _MOST_GUESSES)


def resized(tensors: Sequence[torch.Tensor], dims: BatchDims, size: int) -> list[torch.Tensor]:
    """The inputs with ``size`` samples, repeated as needed so that the values stay valid."""
    return [
        tensor
        if dim is None
        else tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
        for tensor, dim in zip(tensors, dims, strict=True)
    ]


def batch_size(tensors: Sequence[torch.Tensor], dims: BatchDims) -> int:
    """The number of samples in the inputs, or 0 if they have no batch."""
    sizes = (each.size(dim) for each, dim in zip(tensors, dims, strict=True) if dim is not None)
    return next(sizes, 0)
