"""What the plumbing of a graph amounts to when no hook runs."""

import operator
from typing import Any

from torch import fx
from torch.fx.node import Argument

from fxhooks.runtime import nodes, shims, structures

_CONTAINERS = (list, dict, structures.build)
_READERS = (operator.getitem, getattr, structures.raw_item)


class Folding:
    """For each shim, and each node that reads from one, the value that it would pass on.

    Lists and objects that only exist for hooks to see are looked through as well.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.values: dict[fx.Node, Argument] = {}
        # For each container that the graph builds: its items, and its attributes
        self._contents: dict[fx.Node, tuple[Argument, Argument]] = {}
        # The containers that other code has been given, and may have changed
        self._real: set[fx.Node] = set()
        # For each node that fills a container again, that container
        self._refills: dict[fx.Node, fx.Node] = {}
        for node in graph.nodes:
            self._visit(node)

    def resolve(self, value: Any) -> Any:
        """``value``, with each node of plumbing replaced by what it passes on."""
        return fx.map_arg(value, lambda node: self.values.get(node, node))

    def items_of(self, node: object) -> Argument:
        """What a container was last filled with, if the graph builds it."""
        if isinstance(node, fx.Node) and node in self._contents:
            return self._contents[node][0]
        return None

    def is_needless(self, node: fx.Node) -> bool:
        """Whether the node can go, once its users take their values from ``resolve``."""
        if node in self._refills:
            return self._refills[node] not in self._real
        return node in self.values or nodes.target_in(node, (shims.enter, shims.abandon))

    def _visit(self, node: fx.Node) -> None:
        args = self.resolve(node.args)
        if node.target is shims.leave:
            self.values[node] = args[1]
        elif nodes.is_argument(node):
            self.values[node] = self.resolve(nodes.given_argument(node))
        elif nodes.target_in(node, _CONTAINERS) and args and not isinstance(args[-1], fx.Node):
            self._contents[node] = args[1:] if node.target is structures.build else (args[0], {})
        elif node.target is structures.refill and self._is_virtual(args[0]):
            self._contents[args[0]] = args[1:]
            self._refills[node] = args[0]
        elif nodes.target_in(node, _READERS) and self._read(node, *args[:2]):
            pass
        elif node.target is operator.is_ and args[0] is args[1]:
            self.values[node] = True
        elif node.target is not shims.enter:
            self._escape((args, self.resolve(node.kwargs)))

    def _is_virtual(self, value: object) -> bool:
        """Whether this is a container whose contents are known for sure."""
        return isinstance(value, fx.Node) and value in self._contents and value not in self._real

    def _read(self, node: fx.Node, source: Any, key: object) -> bool:
        """Note what a node reads from a container, if that is known, and say whether it is."""
        if not isinstance(key, int | str):
            return False
        group = source
        if self._is_virtual(source):
            items, attributes = self._contents[source]
            group = attributes if node.target is getattr else items
        elif node.target is getattr or isinstance(source, fx.Node):
            return False
        try:
            self.values[node] = group[key]
        except (KeyError, IndexError, TypeError):
            return False
        return True

    def _escape(self, value: Argument) -> None:
        for node in nodes.nodes_in(value):
            if self._is_virtual(node):
                self._real.add(node)
                self._escape(self._contents[node])
