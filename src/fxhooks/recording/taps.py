"""Gradients of intermediate tensors, taken in a way that function transforms can follow.

A tap adds a zero to a tensor. The gradient with respect to that zero is the tensor's gradient at
that moment, whatever is done to the tensor in place later, and whether or not it required one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fxhooks.nesting import children, leaves, map_tensors
from fxhooks.recording.aliases import Aliases
from fxhooks.recording.transforms import inside_transform, layers


@dataclass
class Tap:
    original: torch.Tensor
    tapped: torch.Tensor
    # The added zero, without the wrappers of transforms that the captured function applies.
    probe: torch.Tensor


class Tapped:
    """A nest, and in ``.value`` its copy with each floating-point tensor tapped."""

    def __init__(self, original: Any, zero: torch.Tensor, aliases: Aliases) -> None:
        self.original = original
        self.taps: list[Tap] = []
        self.value = self._tap(original, zero, aliases)
        self._held = [item for _, item in leaves(self.value)]
        self._layout = _map_leaves(self._tap_of, self.value)

    def _tap(self, value: Any, zero: torch.Tensor, aliases: Aliases) -> Any:
        def tap(tensor: torch.Tensor) -> torch.Tensor:
            if not _can_tap(tensor):
                return tensor
            probe = zero.to(tensor.device, tensor.dtype).expand(tensor.shape)
            tapped = tensor + probe
            inner = len(layers(probe)) - len(layers(zero))
            self.taps.append(Tap(tensor, tapped, layers(probe)[inner]))
            aliases.link(tensor, tapped, probe)
            return tapped

        # A container with nothing to tap stays itself, as the module may fill it.
        return map_tensors(tap, value) if any(_can_tap(v) for _, v in leaves(value)) else value

    def _tap_of(self, value: Any) -> Tap | None:
        return next((tap for tap in self.taps if tap.tapped is value), None)

    def write_back(self) -> None:
        """Repeat on the original what a module did to the copy's containers."""
        held = [item for _, item in leaves(self.value)]
        if list(map(id, held)) != list(map(id, self._held)):
            originals = {id(tap.tapped): tap.original for tap in self.taps}
            _assign(self.original, map_tensors(lambda t: originals.get(id(t), t), self.value))

    def gradients(self, by_tap: dict[int, torch.Tensor]) -> Any:
        """The nest with a gradient, or ``None``, in the place of each value."""
        return _map_leaves(lambda tap: by_tap.get(id(tap)), self._layout)


def with_zero(body: Callable[[torch.Tensor], Any]) -> Any:
    """``body(zero)``, where autograd tracks ``zero``. It returns a nest of tensors."""
    zero = torch.tensor(-0.0, device="cpu")  # x + -0.0 is x to the last bit, even if x is -0.0
    if inside_transform():
        # Autograd cannot see through vmap's tensors, but can see those of a transform inside it.
        # The clone is wrapped by every running transform, as each probe will be.
        return torch.func.vjp(lambda z: (z, body(z.clone())), zero, has_aux=True)[-1]
    # Plain autograd, as transforms forbid checkpointing and updates of running statistics.
    keeps_graph = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        result = body(zero.clone().requires_grad_())
    return result if keeps_graph else map_tensors(torch.Tensor.detach, result)


def differentiate(
    scalar: torch.Tensor, taps: list[Tap], *, create_graph: bool
) -> dict[int, torch.Tensor]:
    """The gradient of ``scalar`` at each tap that was made with gradients on, by the tap's id."""
    live = [tap for tap in taps if tap.probe.grad_fn is not None]
    found: Any = [None] * len(live)
    if live and scalar.requires_grad:
        probes = [tap.probe for tap in live]
        found = torch.autograd.grad(scalar, probes, create_graph=create_graph, allow_unused=True)
    # Contiguous, since the gradient of a sum is one number, expanded.
    return {
        id(tap): torch.zeros_like(tap.probe) if gradient is None else gradient.contiguous()
        for tap, gradient in zip(live, found, strict=True)
    }


def _can_tap(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and (value.is_floating_point() or value.is_complex())
        and value.layout == torch.strided
        and not value.is_nested
    )


def _map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    """A nest of plain tuples, lists and dicts, in the shape of ``value``."""
    inside = None if isinstance(value, Tap) else children(value)
    if inside is None:
        return fn(value)
    return plain_container(value, {key: _map_leaves(fn, item) for key, item in inside.items()})


def plain_container(like: Any, items: dict[Any, Any]) -> Any:
    """``items`` as a tuple or a list if ``like`` is one, and otherwise as a dict."""
    if isinstance(like, tuple | list):
        return tuple(items.values()) if isinstance(like, tuple) else list(items.values())
    return items


def _assign(target: Any, source: Any) -> None:
    if isinstance(target, list):
        target[:] = source
    elif isinstance(target, dict):
        for key in target.keys() - source.keys():
            del target[key]
        for key, item in source.items():
            target[key] = item
    elif isinstance(target, tuple):
        for inner, changed in zip(target, source, strict=True):
            _assign(inner, changed)
    else:
        for name, item in (children(source) or {}).items():
            object.__setattr__(target, name, item)
