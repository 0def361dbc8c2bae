"""Gradients of intermediate tensors, taken in a way that function transforms can follow.

A probe adds a zero to a tensor. The gradient with respect to that zero is the tensor's gradient at
that moment, whatever is done to the tensor in place later, and whether or not it required one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxhooks.compat.recording import inside_transform, outside_of
from fxhooks.objects.nesting import (
    Nest,
    children,
    map_tensors,
    prepare_write_back,
    tensors_in,
    with_tensors,
)
from fxhooks.recording.aliases import Aliases, Link
from fxhooks.recording.transforms import layers


@dataclass(eq=False)
class Probe(Link):
    """``copy`` is ``original + zero``."""

    zero: torch.Tensor
    source: torch.Tensor  # ``zero`` without the wrappers of transforms that ``fn`` itself applies

    def carry(self, changed: torch.Tensor, other: torch.Tensor) -> None:
        other.copy_(changed + self.zero if other is self.copy else changed)

    def reshape(self, other: torch.Tensor, operation: Callable[[torch.Tensor], object]) -> None:
        super().reshape(other, operation)
        self.zero = self.zero.clone()
        operation(self.zero)


class Probed:
    """A nest, and in ``value`` its copy with a probe on each floating-point tensor."""

    def __init__(self, original: object, zero: torch.Tensor, aliases: Aliases) -> None:
        self.probes: dict[int, Probe] = {}  # by the id of the copy

        def probe(tensor: torch.Tensor) -> torch.Tensor:
            if not _can_probe(tensor):
                return tensor
            added = zero.to(tensor.device, tensor.dtype).expand(tensor.shape)
            wrappers = len(layers(added)) - len(layers(zero))
            made = Probe(tensor, tensor + added, added, layers(added)[wrappers])
            self.probes[id(made.copy)] = made
            aliases.add(made)
            return made.copy

        with outside_of(aliases):  # it would be called for each shape and dtype that is read
            probed = map_tensors(probe, original)
        # A container with nothing to probe stays itself, as the module may fill it.
        self.value = probed if self.probes else original
        is_container = self.probes and not isinstance(original, torch.Tensor)
        self.write_back = prepare_write_back(original, probed) if is_container else lambda: None
        self._layout = map_leaves(
            lambda leaf: id(leaf) if id(leaf) in self.probes else None, probed
        )

    def gradients(self, by_copy: dict[object, torch.Tensor]) -> object:
        """The nest with a gradient, or ``None``, in the place of each value."""
        return map_leaves(by_copy.get, self._layout)


def with_zero(body: Callable[[torch.Tensor], Nest]) -> Nest:
    """``body(zero)``, with gradients on, where autograd tracks ``zero``."""
    zero = torch.tensor(-0.0, device="cpu")  # x + -0.0 is x to the last bit, even if x is -0.0
    if not inside_transform():
        # Plain autograd, as transforms forbid checkpointing and updates of running statistics.
        with torch.inference_mode(False), torch.enable_grad():
            return body(zero.clone().requires_grad_())
    # Autograd cannot see through vmap's tensors, but can see those of a transform inside it.
    # Tensors leave that only by being returned, and nothing else may be returned.
    results = []

    def flat_body(zero: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        results.append(body(zero.clone()))  # every running transform wraps the clone
        return zero, tensors_in(results)

    with torch.inference_mode(False):  # inference tensors do not count their changes
        returned: Any = torch.func.vjp(flat_body, zero, has_aux=True)
    return with_tensors(results[0], returned[-1])


def differentiate(
    scalar: torch.Tensor, probes: list[Probe], *, create_graph: bool, retain_graph: bool
) -> dict[object, torch.Tensor]:
    """The gradient of ``scalar`` at each probe made with gradients on, by its copy's id."""
    live = [probe for probe in probes if probe.source.grad_fn is not None]
    found: Sequence[torch.Tensor | None] = [None] * len(live)
    if live and scalar.requires_grad:
        sources = [probe.source for probe in live]
        found = torch.autograd.grad(
            scalar, sources, retain_graph=retain_graph, create_graph=create_graph, allow_unused=True
        )
    # Contiguous, since the gradient of a sum is one number, expanded.
    return {
        id(probe.copy): torch.zeros_like(probe.source) if each is None else each.contiguous()
        for probe, each in zip(live, found, strict=True)
    }


def _can_probe(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and (tensor.is_floating_point() or tensor.is_complex())


def map_leaves(
    fn: Callable[[object], object], value: object, above: tuple[int, ...] = ()
) -> object:
    """A nest of plain tuples, lists and dicts in the shape of ``value``, with ``fn`` applied.

    A link back to one of the containers ``above`` counts as a leaf.
    """
    inside = None if id(value) in above else children(value)
    if inside is None:
        return fn(value)
    items = {key: map_leaves(fn, item, (*above, id(value))) for key, item in inside.items()}
    if isinstance(value, tuple):
        return tuple(items.values())
    return list(items.values()) if isinstance(value, list) else items
