"""The calls of modules that a flat graph holds, as a tree.

A graph is a list of nodes. A module that was traced through is the run of nodes between its two
shims, and a region such as ``no_grad`` is bracketed in the same way::

    enter(block)             # Span(path="block")
        open_mode(no_grad)   #     Span(path=None), whose parent is the block's span
            fc(x)
        close_mode
    leave                    # or `abandon`, where the graph stops before the module's end
"""

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Iterator

from torch import fx
from torch.fx.node import Argument

from fxhooks import shims
from fxhooks.ir import modes, node_ids, nodes


@dataclasses.dataclass(eq=False)
class Span:
    """One call of a module that was traced through, or one region.

    Attributes:
        start: the node that opens it.
        path: the module's path; ``None`` for a region.
        parent: the span that holds it.
        end: the node that closes it; ``None`` in a trace that was stopped early.
    """

    start: fx.Node
    path: str | None
    parent: "Span | None"
    end: fx.Node | None = None

    @property
    def is_cut(self) -> bool:
        """Whether this is a call that never reaches the module's end, nor its forward hooks."""
        return self.path is not None and (self.end is None or self.end.target is shims.abandon)


class CallTree:
    """The spans of a graph, found in one pass. It describes the graph as it was at that time.

    Attributes:
        spans: all of them, in the order in which they start.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.spans: list[Span] = []
        self._innermost: dict[fx.Node, Span | None] = {}
        self._by_path: dict[str | None, list[Span]] = defaultdict(list)
        current: Span | None = None
        for node in graph.nodes:
            if current is not None and nodes.target_in(node, nodes.CLOSERS):
                current.end, current = node, current.parent
            self._innermost[node] = current
            if nodes.target_in(node, nodes.OPENERS):
                current = Span(node, nodes.entered_path(node), current)
                self.spans.append(current)
                self._by_path[current.path].append(current)

    def innermost(self, node: fx.Node) -> Span | None:
        """The smallest span that holds a node. A span does not hold its own start and end."""
        return self._innermost[node]

    def open_at(self, node: fx.Node) -> Iterator[Span]:
        """The spans that hold a node, from the innermost outwards."""
        span = self._innermost[node]
        while span is not None:
            yield span
            span = span.parent

    def module_at(self, node: fx.Node) -> str:
        """The path of the module whose own code runs at a node."""
        return next((span.path for span in self.open_at(node) if span.path is not None), "")

    def calls_of(self, path: str) -> list[Span]:
        """The calls of the module at ``path``, in order. A leaf has none: its call is one node."""
        return self._by_path.get(path, [])

    @staticmethod
    def wrap(leaf: fx.Node) -> fx.Node:
        """Turn the call of a leaf into a span round its ``forward``, and return the span's end.

        The leaf's arguments, as its pre-hooks leave them, then have nodes of their own.
        """
        graph, path = leaf.graph, str(leaf.target)
        with graph.inserting_before(leaf):
            module = graph.create_node("get_attr", path)
            call = graph.call_function(shims.enter, (module, leaf.args, leaf.kwargs, path))
            args, kwargs = read_arguments(call)
            # A second node for the module: only this one makes an extractor hold its weights.
            owner = graph.create_node("get_attr", path)
            result = graph.call_method("forward", (owner, *args), kwargs)
            end = graph.call_function(shims.leave, (call, result))
        end.meta = leaf.meta
        _copy_meta(result, leaf, nodes.TENSOR, "nn_module_stack")
        node_ids.number([module, call, owner, result], leaf, node_ids.REPLACING)
        leaf.replace_all_uses_with(end)
        graph.erase_node(leaf)
        return end


def close(start: fx.Node, before: fx.Node) -> fx.Node:
    """End a span early, with a new node in front of ``before``. No forward hook then fires."""
    closer = shims.abandon if start.target is shims.enter else modes.close_mode
    with start.graph.inserting_before(before):
        return nodes.add_plumbing(start.graph, closer, start)


def erase(graph: fx.Graph, unneeded: list[fx.Node]) -> None:
    """Erase nodes, given in the graph's order, and still end each span whose start stays."""
    going = set(unneeded)
    for node in reversed(unneeded):
        if nodes.target_in(node, nodes.CLOSERS) and node.args[0] not in going:
            _copy_meta(close(node.all_input_nodes[0], node), node, nodes.SERIAL, nodes.ADDED_ID)
        graph.erase_node(node)


def read_arguments(call: fx.Node) -> tuple[tuple[Argument, ...], dict[str, Argument]]:
    """Add a node for each argument of the call that starts here, as its pre-hooks leave it."""

    def read(key: int | str, given: object) -> fx.Node:
        node = call.graph.call_function(operator.getitem, (call, key))
        if isinstance(given, fx.Node):
            node.meta[nodes.TENSOR] = given.meta.get(nodes.TENSOR)
        return node

    _, given, keywords, *_ = call.args
    assert isinstance(given, tuple | list) and isinstance(keywords, dict)
    args = tuple(read(index, each) for index, each in enumerate(given))
    return args, {name: read(name, each) for name, each in keywords.items()}


def _copy_meta(node: fx.Node, old: fx.Node, *keys: str) -> None:
    node.meta.update({key: old.meta[key] for key in keys if key in old.meta})
