"""Handing the memory of freed example values back to the system.

The nodes that a trace allocates between two operations split the blocks that glibc has kept, so
the next large tensor does not fit. The process would grow to several times a forward pass.
"""

import ctypes
import functools
from collections.abc import Callable, Iterable

import torch

_LARGE = 1_000_000  # elements


@functools.cache
def _trim() -> Callable[[int], object] | None:
    try:
        return ctypes.CDLL("libc.so.6").malloc_trim
    except (OSError, AttributeError):  # another C library
        return None


def release_before_using(tensors: Iterable[torch.Tensor]) -> None:
    activations = (each for each in tensors if not isinstance(each, torch.nn.Parameter))
    is_large = any(each.is_cpu and each.numel() >= _LARGE for each in activations)
    if is_large and (trim := _trim()) is not None:
        trim(0)
