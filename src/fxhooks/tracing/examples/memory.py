"""Handing the memory of freed example values back to the system.

The nodes that a trace allocates between two operations split the blocks that glibc has kept, so
the next large tensor does not fit. The process would grow to several times a forward pass.
"""

import ctypes
import sys
from collections.abc import Iterable

import torch

_LARGE = 1_000_000  # elements
_TRIM = sys.platform == "linux" and getattr(ctypes.CDLL(None), "malloc_trim", None)  # not in musl


def release_before_using(tensors: Iterable[torch.Tensor]) -> None:
    activations = (each for each in tensors if not isinstance(each, torch.nn.Parameter))
    if _TRIM and any(each.is_cpu and each.numel() >= _LARGE for each in activations):
        _TRIM(0)
