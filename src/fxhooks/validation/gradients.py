"""A backward pass that is the same on both sides of a validation, and leaves no gradient behind."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fxhooks.objects.nesting import tensors_in


def is_differentiable(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@contextmanager
def backpropagate(output: object) -> Iterator[None]:
    """Backpropagate from every tensor of ``output``; ``.grad`` holds the result until exit."""
    roots = {seed: tensor for seed, tensor in enumerate(tensors_in(output)) if tensor.requires_grad}
    # Hooks and closures bring in leaves that the model does not hold, such as a steering vector.
    saved = [(leaf, leaf.grad) for leaf in _graph_leaves(list(roots.values()))]
    try:
        for leaf, _ in saved:
            leaf.grad = None
        if roots:
            seeds = [_random_like(tensor, seed) for seed, tensor in roots.items()]
            # Part of the graph may be older than this run, and be needed again.
            torch.autograd.backward(list(roots.values()), seeds, retain_graph=True)
        yield
    finally:
        for leaf, grad in saved:
            leaf.grad = grad


def _random_like(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """Random weights, because the plain sum of a softmax or a layer norm has no gradient."""
    if tensor.is_nested or tensor.layout != torch.strided or hasattr(tensor, "placements"):
        return tensor.detach().clone()
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)


def _graph_leaves(roots: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    pending: list[torch.autograd.graph.Node | None] = [
        torch.autograd.graph.get_gradient_edge(root).node for root in roots
    ]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
            if not node.next_functions and hasattr(node, "variable"):
                yield node.variable
