"""einops calls in a form that TorchScript compiles, which is how einops' own layers run."""

import operator

import einops
import torch
from torch import fx

from fxhooks.compat.lookup import private

_PATTERN_FUNCTIONS = (einops.rearrange, einops.repeat, einops.reduce)
_FUNCTIONS = (*_PATTERN_FUNCTIONS, einops.einsum, einops.pack, einops.unpack)


def rewrite_calls(graph: fx.Graph) -> dict[str, object]:
    """Rewrite each einops call. Returns the attributes that the graph's module then needs."""
    attributes: dict[str, object] = {}
    for node in [each for each in graph.nodes if each.target in _FUNCTIONS]:
        with graph.inserting_before(node):
            if node.target in _PATTERN_FUNCTIONS:
                new = _apply_recipe(node, attributes, *node.args, **node.kwargs)
            elif node.target is einops.einsum:
                equation = private("einops.einops:_compactify_pattern_for_einsum")(node.args[-1])
                new = graph.call_function(torch.einsum, (equation, *node.args[:-1]))
            else:
                values = [*node.args, *node.kwargs.values()]
                pattern = str(values.pop())
                before, after = (len(side.split()) for side in pattern.split("*"))
                function = pack if node.target is einops.pack else unpack
                new = graph.call_function(function, (*values, before, after))
        node.replace_all_uses_with(new)
        graph.erase_node(node)
    return attributes


def _apply_recipe(
    node: fx.Node,
    attributes: dict[str, object],
    /,
    tensor: fx.node.Argument,
    pattern: str,
    reduction: str | None = None,
    **sizes: fx.node.Argument,
) -> fx.Node:
    """Add the nodes that apply einops' compiled form of a pattern, its *recipe*, to a tensor.

    A pattern may have an ellipsis, so it has a recipe for each rank, and the graph picks one.
    """
    graph, operation = node.graph, reduction or node.target.__name__  # type: ignore[union-attr]
    name = f"_recipes{len(attributes)}"
    prepare = private("einops.einops:_prepare_recipes_for_all_dims")
    attributes[name] = prepare(pattern, operation, tuple(sizes))
    if isinstance(tensor, list | tuple):
        tensor = graph.call_function(torch.stack, (list(tensor),))
    rank = graph.call_method("dim", (tensor,))
    recipe = graph.call_function(operator.getitem, (graph.create_node("get_attr", name), rank))
    arguments = recipe, tensor, operation, list(sizes.items())
    # This is looked up late, since older releases of einops load Dynamo with that file.
    apply = private("einops._torch_specific:apply_for_scriptable_torch")
    return graph.call_function(apply, arguments)


def pack(
    tensors: list[torch.Tensor], before: int, after: int
) -> tuple[torch.Tensor, list[list[int]]]:
    """``einops.pack``, for a pattern with these numbers of axes before and after its star."""
    shapes = [list(each.shape)[before : each.dim() - after] for each in tensors]
    flat = [each.unsqueeze(before).flatten(before, each.dim() - after) for each in tensors]
    return torch.cat(flat, before), shapes


def unpack(
    tensor: torch.Tensor, shapes: list[list[int]], before: int, after: int
) -> list[torch.Tensor]:
    """``einops.unpack``, for a pattern with these numbers of axes before and after its star."""
    lengths = [int(torch.tensor([1] + shape).prod()) for shape in shapes]  # noqa: RUF005
    sizes = list(tensor.shape)
    parts = tensor.split(lengths, before)
    return [
        parts[index].reshape(sizes[:before] + shapes[index] + sizes[before + 1 :])
        for index in range(len(shapes))
    ]
