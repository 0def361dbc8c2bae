"""Numbering last the nodes that only some traces of a model have, so that no other name moves.

Take ``y, aux = self.block(x)`` and then ``y[:, 0]``. A trace that opens the block has one
``getitem``, the slice. One that keeps the block whole has two more, which take the tuple apart. If
those were numbered first, ``getitem`` would be the slice in one trace and ``y`` in the other.
"""

import operator
from collections import defaultdict
from collections.abc import Container

from torch import fx, nn

from fxhooks.ir import effects, nodes
from fxhooks.ir.torchvision_names import node_names, without_number

IN_CHECKPOINT = "fxhooks_in_checkpoint"  # in Node.meta, where a checkpoint was traced through


def number_last(graph: fx.Graph, late: Container[fx.Node]) -> None:
    """Swap names among the nodes of each stem, so that ``late`` ones have the highest numbers."""
    names, by_stem = node_names(graph) if late else {}, defaultdict(list)
    for node in sorted(names, key=lambda node: (len(names[node]), names[node])):
        by_stem[without_number(names[node])].append(node)
    for group in by_stem.values():
        for old, new in zip(group, sorted(group, key=late.__contains__), strict=True):
            new.meta[nodes.NAME] = new.meta[nodes.NAME][0], names[old]


def number_items_last(graph: fx.Graph, root: nn.Module, exempt: Container[str]) -> None:
    """Number last the nodes that unpack the result of a leaf or of a function that is kept whole.

    Args:
        exempt: the paths of leaves whose items must be numbered as torchvision does.
    """
    has_examples = any("tensor_meta" in node.meta for node in graph.nodes)
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_leaf = node.op == "call_module" and node.target not in exempt
        is_function = node.op == "call_method" and nodes.NAME not in node.all_input_nodes[0].meta
        if nodes.TENSOR in node.meta or not (is_leaf or is_function or node in found):
            continue
        readers = (each for each in node.users if each.target in (operator.getitem, getattr))
        items = [each for each in readers if each.args[0] is node]
        # Without examples, only unpacking shows that the result is no tensor.
        is_unpacked = len(items) > 1 and all(type(each.args[1]) is int for each in items)
        if (has_examples or is_unpacked) and (node in found or effects.is_opaque(node, root)):
            found.update(items)
    number_last(graph, found)
