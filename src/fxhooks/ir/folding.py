"""Folding shims away: what each node of plumbing gives when no hook runs."""

import operator
from collections.abc import Collection
from typing import Any

from torch import fx
from torch.fx.node import Argument

from fxhooks.ir import guards, nodes
from fxhooks.objects import structures
from fxhooks.objects.nesting import children
from fxhooks.objects.safe_copies import kept_from_hooks

_CONTAINERS = (list, dict, structures.build)
# The targets of the nodes that change a container in place
REFILLS = (structures.refill, structures.amend)
_READERS = (operator.getitem, getattr, structures.raw_item)


class Folding:
    """For each shim, and each node that reads from one, the value that it would pass on.

    This is copy propagation. With no hook, ``y`` below is ``fc(x)``::

        call = enter(block, (x,), {})     # needless
        a = call[0]                       # resolves to x
        b = fc(a)
        y = leave(call, b)                # resolves to b

    A list or an object that the graph builds is *virtual* until it escapes to a node that is not
    plumbing. A read from a virtual container resolves to the item that was put in.

    Args:
        kept: the ``enter`` nodes of calls whose shims are to stay, and are not looked through.
    """

    def __init__(self, graph: fx.Graph, kept: Collection[fx.Node] = ()) -> None:
        self._kept = kept
        self.values: dict[fx.Node, Argument] = {}
        # For each container that the graph builds: its items, and its attributes
        self._contents: dict[fx.Node, tuple[Any, Any]] = {}
        # The containers that other code has been given, and may have changed
        self._escaped: set[fx.Node] = set()
        # For each node that fills a container again, that container
        self._refills: dict[fx.Node, fx.Node] = {}
        for node in graph.nodes:
            self._visit(node)

    def resolve(self, value: Any) -> Any:
        """``value``, with each node of plumbing replaced by what it passes on."""
        if isinstance(value, fx.Node):  # the commonest case, spared the walk
            return self.values.get(value, value)
        return fx.map_arg(value, lambda node: self.values.get(node, node))

    def contents_of(self, node: object) -> tuple[Any, Any] | None:
        """The items and attributes that a container was last given, if the graph builds it."""
        return self._contents.get(node) if isinstance(node, fx.Node) else None

    def is_needless(self, node: fx.Node) -> bool:
        """Whether the node can go, once its users take their values from ``resolve``."""
        if node in self._refills:
            return self._refills[node] not in self._escaped
        return node in self.values or (nodes.is_shim(node) and call_at(node) not in self._kept)

    def _visit(self, node: fx.Node) -> None:
        target, call = node.target, call_at(node)
        if call is not None and call not in self._kept:
            if nodes.finishes_call(node) or nodes.is_argument(node):
                self.values[node] = self.resolve(handed_on(node))
            return
        args = self.resolve(node.args)
        if target is kept_from_hooks:
            self.values[node] = args[0]
        elif nodes.target_in(node, _CONTAINERS) and args and not isinstance(args[-1], fx.Node):
            self._contents[node] = args[1:] if target is structures.build else (args[0], {})
        elif nodes.target_in(node, REFILLS) and self.is_virtual(args[0]):
            container, items, attributes = args
            if target is structures.amend:
                old_items, old_attributes = self._contents[container]
                items = {**(children(old_items) or {}), **items}
                attributes = {**old_attributes, **attributes}
            self._contents[container], self._refills[node] = (items, attributes), container
        elif nodes.target_in(node, _READERS) and self._read(node, *args[:2]):
            pass
        elif target is operator.is_ and args[0] is args[1]:
            self.values[node] = True
        elif target is len and self.is_virtual(args[0]):
            self.values[node] = len(self._contents[args[0]][0])
        elif target is operator.eq and all(type(each) is int for each in args):
            self.values[node] = args[0] == args[1]
        elif target is guards.guard and args[0] is True:
            self.values[node] = None
        elif self._contents:
            self._escape((args, self.resolve(node.kwargs)))

    def is_virtual(self, value: object) -> bool:
        """Whether the graph builds this container and no other code can have changed it."""
        return isinstance(value, fx.Node) and value in self._contents and value not in self._escaped

    def _read(self, node: fx.Node, source: Any, key: object) -> bool:
        """Note what a node reads from a container, if that is known, and say whether it is."""
        if not isinstance(key, int | str):
            return False
        group = source
        if self.is_virtual(source):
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
            if self.is_virtual(node):
                self._escaped.add(node)
                self._escape(self._contents[node])


def call_at(node: fx.Node) -> fx.Node | None:
    """For a shim, or a node that takes an argument out of one, the start of that call."""
    if nodes.ends_call(node) or nodes.is_argument(node):
        return node.all_input_nodes[0]
    return node if nodes.starts_call(node) else None


def handed_on(node: fx.Node) -> Any:
    """What an argument or the output of a call is, unless a hook replaces it."""
    return nodes.given_argument(node) if nodes.is_argument(node) else nodes.returned_at(node)


def without_shims(source: fx.Graph) -> fx.Graph:
    """A copy of a graph that computes what the graph does when no module has a hook."""
    folding, graph = Folding(source), fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in (each for each in source.nodes if not folding.is_needless(each)):
        args, kwargs = fx.map_arg(folding.resolve((node.args, node.kwargs)), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, node.name, node.type)
        copies[node].meta = dict(node.meta)
    for old, new in reversed(copies.items()):
        if not new.users and nodes.is_plumbing(old) and not new.is_impure():
            graph.erase_node(new)
    return graph
