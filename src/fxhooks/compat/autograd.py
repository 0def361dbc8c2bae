"""Autograd's private names that the feature extractor needs."""

from contextlib import AbstractContextManager

import torch


def uncounted_write(tensor: torch.Tensor) -> AbstractContextManager[None]:
    """Hide a write from autograd's version counter. It must leave the elements as they were."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)
