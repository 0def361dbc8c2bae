"""What the plumbing of a graph amounts to when no hook runs."""

import operator
from typing import Any

from torch import fx

from fxhooks.runtime import nodes, shims, structures

_CONTAINERS = (list, dict, structures.build)
_READERS = (operator.getitem, getattr, structures.raw_item)


class Folding:
    """For each shim, and each node that reads from one, the value that it would pass on.

    Lists and objects that only exist for hooks to see are looked through as well.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.values: dict[fx.Node, Any] = {}
        self._contents: dict[fx.Node, tuple[Any, Any]] = {}
        self._real: set[fx.Node] = set()  # other code has had it, and may have changed it
        self._refills: dict[fx.Node, fx.Node] = {}
        for node in graph.nodes:
            self._visit(node)

    def resolve(self, value: Any) -> Any:
        return fx.map_arg(value, lambda node: self.values.get(node, node))

    def items_of(self, node: Any) -> Any:
        """What a container was last filled with, if the graph builds it."""
        return (
            self._contents[node][0]
            if isinstance(node, fx.Node) and node in self._contents
            else None
        )

    def is_needless(self, node: fx.Node) -> bool:
        """Whether the node can go, once its users take their values from ``resolve``."""
        if node in self._refills:
            return self._refills[node] not in self._real
        return node in self.values or nodes.target_in(node, (shims.enter, shims.abandon))

    def _visit(self, node: Any) -> None:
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

    def _is_virtual(self, value: Any) -> bool:
        return isinstance(value, fx.Node) and value in self._contents and value not in self._real

    def _read(self, node: fx.Node, source: Any, key: Any) -> bool:
        if not isinstance(key, int | str):
            return False
        group = source
        if self._is_virtual(source):
            group = self._contents[source][node.target is getattr]
        elif node.target is getattr or isinstance(source, fx.Node):
            return False
        try:
            self.values[node] = group[key]
        except (KeyError, IndexError, TypeError):
            return False
        return True

    def _escape(self, value: Any) -> None:
        def visit(node: fx.Node) -> fx.Node:
            if self._is_virtual(node):
                self._real.add(node)
                self._escape(self._contents[node])
            return node

        fx.map_arg(value, visit)
