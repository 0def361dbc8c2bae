"""Node names as torchvision's feature extractor gives them, and reads them."""

import re
from collections import Counter
from collections.abc import Iterable

from torch import fx, nn

from fxhooks.ir import nodes
from fxhooks.ir.effects import IN_PLACE_OPERATORS, is_augmented_assignment
from fxhooks.objects.patterns import find_module
from fxhooks.objects.selection import join

CALL = "()"  # after a module's path, it rules out any other reading of that name
_NUMBER = re.compile(r"(?<=.)_[0-9]+$")

# A node, the path of the module that made it, and the FX name to go by if that is not its own
Entry = tuple[fx.Node, str, str | None]


def _count_names(entries: Iterable[Entry]) -> dict[fx.Node, str]:
    """A name for each node: ``block.add``, then ``block.add_1`` for the next one, and so on."""
    counts: Counter[str] = Counter()
    names: dict[fx.Node, str] = {}
    taken: set[str] = set()
    for node, path, base in entries:
        name = str(node.target) if node.op == "call_module" else join(path, base or _own_name(node))
        stem = name = without_number(name)
        while counts[stem] or name in taken:
            name = f"{stem}_{max(counts[stem], 1)}"
            if name not in taken:
                break
            counts[stem] += 1
        counts[stem] += 1
        taken.add(name)
        names[node] = name
    return names


def without_number(name: str) -> str:
    return _NUMBER.sub("", name)


def _own_name(node: fx.Node) -> str:
    if is_augmented_assignment(node):
        return IN_PLACE_OPERATORS[node.target].__name__  # stock FX records += as an addition
    return node.name


def assign_names(entries: Iterable[Entry]) -> None:
    """Store the names on the nodes, where they outlast later edits of the graph."""
    for index, (node, name) in enumerate(_count_names(entries).items()):
        node.meta[nodes.NAME] = index, name


def node_names(graph: fx.Graph) -> dict[fx.Node, str]:
    """The feature extractor's name for each node that has one, in torchvision's order."""
    recorded = sorted(
        ((node.meta[nodes.NAME], node) for node in graph.nodes if nodes.NAME in node.meta),
        key=lambda each: each[0],
    )
    if recorded:
        return {node: name for (_, name), node in recorded}
    return _count_names(
        (node, nodes.innermost_module(node), None) for node in graph.nodes if _would_be_named(node)
    )


def _would_be_named(node: fx.Node) -> bool:
    if node.op == "output" or nodes.is_plumbing(node) or isinstance(node.target, nodes.NodeHook):
        return False
    owner = node.graph.owning_module
    if node.op != "get_attr" or owner is None:
        return True
    try:
        owner.get_parameter(str(node.target))
    except AttributeError:  # buffers and constants have no name
        return False
    return True


def listed_names(graph: fx.Graph, model: nn.Module) -> list[str]:
    """torchvision's names, with ``ln_2()`` in place of one that has two readings."""
    return [
        f"{node.target}{CALL}" if has_two_readings(node, name, model) else name
        for node, name in node_names(graph).items()
    ]


def has_two_readings(node: fx.Node, name: str, model: nn.Module) -> bool:
    """Whether the name of a layer's call is also the path of some other module.

    torchvision drops a trailing number from a layer's name, and then counts. So it calls the layers
    ``ln_1`` and ``ln_2`` by the names ``ln`` and ``ln_1``.
    """
    other = find_module(model, name) if node.op == "call_module" and name != node.target else None
    return other is not None and other is not find_module(model, str(node.target))
