"""Containers that a traced graph passes on whole, where other graphs only have their items."""

import operator
from collections.abc import Collection

from torch import fx
from torch.fx.node import Argument

from fxhooks.ir import nodes
from fxhooks.ir.folding import REFILLS, Folding
from fxhooks.objects import structures


def read_part(container: fx.Node, key: Argument, value: Argument) -> Argument:
    """``value``, which is ``container[key]``, with each node in it read from the container."""
    if not nodes.nodes_in(value):
        return value
    return _read_items(_reader(operator.getitem, container, key), value)


def _reader(target: fx.node.Target, container: fx.Node, key: Argument) -> fx.Node:
    node = container.graph.create_node("call_function", target, (container, key))
    node.meta[nodes.PLUMBING] = True
    return node


def _read_items(container: fx.Node, value: Argument) -> Argument:
    if isinstance(value, dict):
        return {key: read_part(container, key, each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        items = [read_part(container, key, each) for key, each in enumerate(value)]
        return tuple(items) if isinstance(value, tuple) else items
    return container


def spell_out_containers(graph: fx.Graph, present: Collection[fx.Node]) -> None:
    """Rewrite the nodes in ``present`` to take a container's items in place of the container.

    ``present`` has the nodes of ``graph`` that the other graph has too. A container that is not
    among them is then only there for hooks to see, like the shims that it goes through.
    """
    folding = Folding(graph)
    refilled_later: set[fx.Node] = set()

    def spell_out(node: fx.Node, value: Argument) -> Argument:
        contents = folding.contents_of(value)
        if contents is None or value in present or value in refilled_later:
            if not isinstance(value, tuple | list | dict):
                return node
            contents = value, {}
        items, attributes = contents
        target: fx.node.Target = operator.getitem
        if nodes.target_in(value, (structures.build,)):
            target = structures.raw_item
        parts = items if isinstance(items, dict) else dict(enumerate(items))
        if not parts:
            parts, target = attributes, getattr
        return [
            spell_out(_reader(target, node, key), part)
            for key, part in parts.items()
            if nodes.nodes_in(part)
        ]

    for user in reversed(list(graph.nodes)):
        if nodes.target_in(user, REFILLS):
            refilled_later.update(nodes.nodes_in(folding.resolve(user.args[0])))
        elif user in present:
            with graph.inserting_before(user):
                user.args, user.kwargs = fx.map_arg(
                    (user.args, user.kwargs), lambda node: spell_out(node, folding.resolve(node))
                )
