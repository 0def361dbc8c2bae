"""Gradients of intermediate tensors, taken in a way that function transforms can follow.

A probe adds a zero to a tensor. The gradient with respect to that zero is the tensor's gradient at
that moment, whatever is done to the tensor in place later, and whether or not it required one.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxhooks.compat import recording as compat
from fxhooks.errors import HookError
from fxhooks.objects import nesting
from fxhooks.recording.aliases import Aliases, Link
from fxhooks.recording.transforms import layers


@dataclass(eq=False)
class Probe(Link):
    """``copy`` is ``original + zero``."""

    zero: Tensor
    source: Tensor  # ``zero`` without the wrappers of transforms that ``fn`` itself applies

    def carry(self, changed: Tensor, other: Tensor) -> None:
        other.copy_(changed + self.zero if other is self.copy else changed)

    def reshape(self, other: Tensor, operation: Callable[[Tensor], object]) -> None:
        super().reshape(other, operation)
        self.zero = self.zero.clone()
        operation(self.zero)


class Prober(Aliases):
    """Makes the probes of one call of ``fn``, and then differentiates its result.

    As a mode, it keeps each probed tensor and its copy alike while ``fn`` runs.

    Attributes:
        keeps_graph: whether the result of ``fn`` can still be differentiated afterwards.
        detaches: whether what is recorded must hold no autograd graph.
    """

    def __init__(self, has_aux: bool, create_graph: bool) -> None:
        super().__init__()
        self._has_aux = has_aux
        self.keeps_graph = create_graph or torch.is_grad_enabled()
        self.detaches = not (create_graph or compat.inside_derivative())
        self._zero = torch.tensor(-0.0, device="cpu")  # x + -0.0 is x to the last bit
        self._backward: int | None = None  # the number of the backward pass, once that has begun

    def run(self, body: Callable[[], nesting.Nest]) -> nesting.Nest:
        """Call ``body`` with gradients on, where autograd tracks the zero."""
        results = []

        def with_zero(zero: Tensor) -> tuple[Tensor, list[Tensor]]:
            self._zero = zero.clone()  # every running transform wraps the clone
            results.append(body())
            return zero, nesting.tensors_in(results)

        with torch.inference_mode(False):  # inference tensors do not count their changes
            if compat.inside_transform():
                # Autograd cannot see through vmap's tensors, but can see those of a transform
                # inside it. Tensors leave that only by being returned, and nothing else may be.
                returned: Any = torch.func.vjp(with_zero, self._zero, has_aux=True)
                return nesting.with_tensors(results[0], returned[-1])
            # Plain autograd, as transforms forbid checkpointing and updates of running statistics.
            with torch.enable_grad():
                self._zero = self._zero.clone().requires_grad_()
                return body()

    def probe(self, tensor: Tensor) -> Probe:
        """Add the zero to a tensor, and link the sum to it."""
        added = self._zero.to(tensor.device, tensor.dtype).expand(tensor.shape)
        wrappers = len(layers(added)) - len(layers(self._zero)) if compat.inside_transform() else 0
        probe = Probe(tensor, tensor + added, added, layers(added)[wrappers] if wrappers else added)
        self.add(probe)
        return probe

    def differentiate(self, result: object, nests: Iterable["Probed"]) -> dict[object, Tensor]:
        """The gradient of the loss at each probe made with gradients on, by its copy's id."""
        scalar = _scalar_in(result, self._has_aux)
        probes = [probe for nest in nests for probe in nest.probes.values()]
        self.require_alike(probes)
        live = [probe for probe in probes if probe.source.grad_fn is not None]
        found: Sequence[Tensor | None] = [None] * len(live)
        if live and scalar.requires_grad:
            with scalar.register_hook(self._note_backward):
                found = torch.autograd.grad(
                    scalar,
                    [probe.source for probe in live],
                    retain_graph=self.keeps_graph,
                    create_graph=self.keeps_graph and not self.detaches,
                    allow_unused=True,
                )
        # Contiguous, since the gradient of a sum is one number, expanded.
        return {
            id(probe.copy): torch.zeros_like(probe.source) if each is None else each.contiguous()
            for probe, each in zip(live, found, strict=True)
        }

    def _note_backward(self, _: Tensor) -> None:
        self._backward = compat.running_backward()

    def is_in_backward(self) -> bool:
        """Whether this thread is working for the backward pass of ``differentiate``."""
        return self._backward == compat.running_backward()


class Probed:
    """A nest, and in ``value`` its copy with a probe on each floating-point tensor."""

    def __init__(self, original: object, prober: Prober) -> None:
        self.probes: dict[int, Probe] = {}  # by the id of the copy

        def probed_copy(tensor: Tensor) -> Tensor:
            is_dense = tensor.layout == torch.strided and not tensor.is_nested
            if not (is_dense and (tensor.is_floating_point() or tensor.is_complex())):
                return tensor
            probe = prober.probe(tensor)
            self.probes[id(probe.copy)] = probe
            return probe.copy

        # The mode would be called for each shape and dtype that is read.
        copy = compat.outside_of(prober, nesting.map_tensors, probed_copy, original)
        # A container with nothing to probe stays itself, as the module may fill it.
        self.value = copy if self.probes else original
        is_copied = self.probes and not isinstance(original, Tensor)
        self.write_back = nesting.prepare_write_back(original, copy) if is_copied else lambda: None
        self._layout = map_leaves(lambda leaf: id(leaf) if id(leaf) in self.probes else None, copy)

    def gradients(self, by_copy: dict[object, Tensor]) -> object:
        """The nest with a gradient, or ``None``, in the place of each value."""
        return map_leaves(by_copy.get, self._layout)


def _scalar_in(result: object, has_aux: bool) -> Tensor:
    if has_aux:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise HookError(
                f"has_aux=True needs fn to return (loss, aux), not a {type(result).__name__}"
                + (f" of {len(result)}." if isinstance(result, tuple | list) else ".")
            )
        result = result[0]
    found = f"a {type(result).__name__}"
    if isinstance(result, Tensor):
        if result.numel() == 1 and result.is_floating_point():
            return result
        found = f"a {result.dtype} tensor of shape {list(result.shape)}"
    raise HookError(
        f"grads=True needs a floating-point scalar to differentiate, but fn returned {found}. "
        "Pass one that returns a loss, such as fn=lambda x: model(x).sum(), or that returns "
        "(loss, aux) with has_aux=True."
    )


def map_leaves(
    fn: Callable[[object], object], value: object, above: tuple[int, ...] = ()
) -> object:
    """A nest of plain tuples, lists and dicts in the shape of ``value``, with ``fn`` applied.

    A link back to one of the containers ``above`` counts as a leaf.
    """
    inside = None if id(value) in above else nesting.children(value)
    if inside is None:
        return fn(value)
    items = {key: map_leaves(fn, item, (*above, id(value))) for key, item in inside.items()}
    if isinstance(value, tuple):
        return tuple(items.values())
    return list(items.values()) if isinstance(value, list) else items
