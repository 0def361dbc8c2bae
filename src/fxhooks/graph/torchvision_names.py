"""Node names as torchvision's feature extractor gives them, and reads them."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable

from torch import fx

from fxhooks.graph.effects import IN_PLACE_OPERATORS, is_augmented_assignment
from fxhooks.runtime import nodes, shims
from fxhooks.selection import join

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


def matching_nodes(graph: fx.Graph, query: str) -> list[fx.Node]:
    """The nodes that a name or a module's path stands for, in order. The last is its value.

    A node's name wins over a module's path: torchvision drops a trailing number from a layer's
    name, so ``ln_1`` can be the name of the layer ``ln_2``.
    """
    names = node_names(graph)
    found = []
    for node in graph.nodes:
        name = names.get(node)
        if node.target is shims.leave:
            name = nodes.entered_path(node.args[0])
        if name is not None and query and nodes.is_within(name, query):
            found.append(node)
    calls = [node for node in graph.find_nodes(op="call_module") if node.target == query]
    if found and calls and found[-1].op == "call_module" and found[-1] not in calls:
        warnings.warn(
            f"{query!r} is torchvision's name for the layer {found[-1].target!r}, and that is the "
            f"one used. The layer {query!r} has the name {names.get(calls[-1])!r}.",
            stacklevel=2,
        )
    return found or calls[-1:]
