"""Nodes for the parts of an attention, at which an extractor can stop and a graph can be cut."""

from collections import defaultdict

from torch import fx, nn

from fxhooks.ir import attention, node_ids, nodes
from fxhooks.ir import attention_steps as steps
from fxhooks.ir.sites import Site


def is_softmax(node: fx.Node, model: nn.Module) -> bool:
    """Whether a node is the softmax of an attention that the model's code writes out."""
    function = model.get_submodule(str(node.target)) if node.op == "call_module" else node.target
    return attention.parts_of(function, node.args, node.kwargs) == attention.SOFTMAX_PARTS


def expose(located: dict[Site, fx.Node], model: nn.Module) -> dict[Site, fx.Node]:
    """Give a node to each site that is a part of an attention, and return the node of every site.

    Args:
        located: the node of each site, which for a part is that of the whole attention.
    """
    wanted: dict[fx.Node, dict[str, str]] = defaultdict(dict)
    for site, node in located.items():
        if site.inner is not None:
            wanted[node][site.inner.part] = site.name
    exposed: dict[fx.Node, tuple[dict[str, fx.Node], fx.Node]] = {}
    for node, names in wanted.items():
        is_fused = not is_softmax(node, model)
        exposed[node] = attention.expose_parts(node, names) if is_fused else _expose_softmax(node)
    found = {}
    for site, node in located.items():
        parts, result = exposed.get(node, ({}, node))
        found[site] = result if site.inner is None else parts[site.inner.part]
    return found


def _expose_softmax(node: fx.Node) -> tuple[dict[str, fx.Node], fx.Node]:
    """The scores get a node that passes them on, as a mask may have been added to them in place."""
    given = node.all_input_nodes[0]
    with node.graph.inserting_before(node):
        scores = node.graph.call_function(steps.unfold, (given, 0))
    scores.meta[nodes.TENSOR] = True
    node_ids.number([scores], node, node_ids.REPLACING)
    node.replace_input_with(given, scores)
    return {attention.SCORES: scores, attention.WEIGHTS: node}, node
