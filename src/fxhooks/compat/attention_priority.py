"""The order in which PyTorch tries its attention kernels."""

from collections.abc import Callable
from functools import partial

import torch


def save_priority() -> Callable[[], None]:
    """A function that puts the order back as it is now, which ``sdpa_kernel`` does only in part."""
    return partial(torch._C._set_sdp_priority_order, torch._C._get_sdp_priority_order())
