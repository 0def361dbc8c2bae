"""Node ids: the keys under which a graph that has stopped hands its values to a continuation.

The tracer numbers its nodes 0, 1, 2, ..., and two graphs that share a prefix give the nodes of that
prefix the same *serials* (``tracing/values/builder.py``). An extractor then adds nodes between
them, such as the copy of a feature. Those need ids too, which must be the same in each graph and
must sort where the node stands. So an id is a tuple that ends in 0. An added node takes its
neighbour's id, and puts its side, its purpose and its step in front of that 0::

    (5, 0)             sin, the tracer's node 5
    (5, 1, 3, 1, 0)    the first node that request 3 adds after it: a copy of its value
    (6, -1, 4, 1, 0)   the first node that request 4 adds before node 6
    (6, 0)             relu_, the tracer's node 6

Other added nodes have no id, and are never handed over.
"""

from collections.abc import Iterable

from torch import fx

from fxhooks.ir import nodes

NodeId = tuple[int, ...]

NO_ID: NodeId = (-1, 0)  # sorts before every id
REPLACING = -1  # the purpose of the nodes that help to replace another; requests count from 0


def from_serial(serial: int) -> NodeId:
    return serial, 0


def id_of(node: fx.Node) -> NodeId | None:
    if nodes.SERIAL in node.meta:
        return from_serial(node.meta[nodes.SERIAL])
    return node.meta.get(nodes.ADDED_ID)


def beside(neighbour: NodeId, is_after: bool, purpose: int, step: int) -> NodeId:
    return *neighbour[:-1], 1 if is_after else -1, purpose, step, 0


def number(added: Iterable[fx.Node], neighbour: fx.Node, purpose: int, first: int = 1) -> None:
    """Give new nodes ids next to a neighbour's, the same in each graph that has that neighbour."""
    if (known := id_of(neighbour)) is not None:
        for step, node in enumerate(added, first):
            node.meta[nodes.ADDED_ID] = beside(known, node > neighbour, purpose, step)


def branch_at(point: fx.Node) -> NodeId:
    """The least id at which a graph that takes over at this guard or shim may differ."""
    if nodes.BRANCH in point.meta:
        return from_serial(point.meta[nodes.BRANCH])
    # A longer tuple sorts after the shim's own id, and before that of any node added after it.
    return (*(id_of(point) or NO_ID), 0) if nodes.is_shim(point) else NO_ID
