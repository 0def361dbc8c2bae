"""Node names as torchvision's feature extractor gives them."""

import re
from collections import Counter
from collections.abc import Iterable

from torch import fx

from fxhooks.graph.effects import IN_PLACE_OPERATORS, is_augmented_assignment
from fxhooks.runtime import nodes
from fxhooks.selection import join

_NUMBER = re.compile(r"(?<=.)_[0-9]+$")


def count_names(entries: Iterable[tuple[fx.Node, str, str | None]]) -> dict[fx.Node, str]:
    """A name for each node, given its module's path and, if not its own, its FX name."""
    counts: Counter[str] = Counter()
    names: dict[fx.Node, str] = {}
    taken: set[str] = set()
    for node, path, base in entries:
        name = str(node.target) if node.op == "call_module" else join(path, base or _own_name(node))
        stem = name = _NUMBER.sub("", name)
        while counts[stem] or name in taken:
            name = f"{stem}_{max(counts[stem], 1)}"
            if name not in taken:
                break
            counts[stem] += 1
        counts[stem] += 1
        taken.add(name)
        names[node] = name
    return names


def _own_name(node: fx.Node) -> str:
    if is_augmented_assignment(node):
        return IN_PLACE_OPERATORS[node.target].__name__  # stock FX records += as an addition
    return node.name


def assign_names(entries: Iterable[tuple[fx.Node, str, str | None]]) -> None:
    for index, (node, name) in enumerate(count_names(entries).items()):
        node.meta[nodes.NAME] = index, name
