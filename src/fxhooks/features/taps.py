"""Features for which a graph has no node, since they lie in a leaf or a checkpointed module.

A tap is open while that code runs, and hooks hand it the value. The graphs of extractors name
what is here, so it is part of the saved format.
"""

import contextlib
import dataclasses
import threading
import warnings
from collections.abc import Iterator

import torch
from torch import nn

from fxhooks import torch_private
from fxhooks.errors import HookError, UnreachableHookWarning
from fxhooks.graph import attention
from fxhooks.graph.safe_copies import copy_on_gradient_path
from fxhooks.nesting import leaves, map_tensors

OUTPUT, INPUT, WEIGHTS, NODE = "output", "input", "weights", "node"

_thread = threading.local()


class Tap:
    """Takes one feature during one call.

    Args:
        kind: what to take of ``module``; or ``NODE``, for what a ``Delivery`` of ``name`` is given.
    """

    def __init__(self, kind: str, name: str, module: nn.Module | None) -> None:
        self.kind, self.name, self.module = kind, name, module
        self.taken: tuple[object, object, list[int] | None] | None = None

    def hook(self) -> contextlib.AbstractContextManager[object]:
        if self.kind == WEIGHTS:
            return attention.watching(self.module, self.take, last=True)
        if self.module is None:
            return contextlib.nullcontext()
        if self.kind == INPUT:
            return self.module.register_forward_pre_hook(self._take_inputs, with_kwargs=True)
        return self.module.register_forward_hook(lambda module, args, output: self.take(output))

    def _take_inputs(self, _: nn.Module, args: tuple[object, ...], kwargs: object) -> None:
        self.take(as_one(args, kwargs))

    def take(self, value: object) -> None:
        if self in _open_taps():  # another thread may be calling the same module
            self.taken = value, map_tensors(copy_on_gradient_path, value), _versions(value)


@contextlib.contextmanager
def opened(tap: Tap) -> Iterator[None]:
    _open_taps().append(tap)
    try:
        with tap.hook():
            yield
    finally:
        _open_taps().remove(tap)


def add_to(
    features: dict[str, object], key: str, tap: Tap, reentrant: object = None
) -> dict[str, object]:
    """Put in what a tap has taken, or the copy of that if it has been overwritten since.

    Args:
        reentrant: the result of the code that the tap was open for, if that is a checkpoint which
            runs its function without gradients.
    """
    if tap.taken is None:
        warnings.warn(
            f"The feature {tap.name!r} is left out, as this call did not run it.",
            UnreachableHookWarning,
            stacklevel=2,
        )
        return {name: each for name, each in features.items() if name != key}
    value, copy, versions = tap.taken
    value = value if versions and versions == _versions(value) else copy
    if _has_gradient(reentrant) and not _has_gradient(value):
        raise HookError(
            f"The feature {tap.name!r} would have no gradient, since it lies inside a checkpoint "
            "with use_reentrant=True. Checkpoint with use_reentrant=False."
        )
    return features | {key: value}


def _has_gradient(value: object) -> bool:
    return any(isinstance(each, torch.Tensor) and each.requires_grad for _, each in leaves(value))


@dataclasses.dataclass(frozen=True)
class Delivery:
    """A node hook that hands its value to the open taps of this name."""

    name: str

    def __call__(self, node: object, args: object, output: object) -> None:
        for tap in _open_taps():
            if tap.kind == NODE and tap.name == self.name:
                tap.take(output)


def as_one(args: tuple[object, ...], kwargs: object) -> object:
    """A module's inputs as one feature."""
    return args[0] if len(args) == 1 else args or kwargs


def _open_taps() -> list[Tap]:
    return vars(_thread).setdefault("taps", [])


def _versions(value: object) -> list[int] | None:
    tensors = [each for _, each in leaves(value) if isinstance(each, torch.Tensor)]
    if any(each.is_inference() for each in tensors):  # they do not count their changes
        return None
    return [torch_private.mutation_count(each) for each in tensors]
