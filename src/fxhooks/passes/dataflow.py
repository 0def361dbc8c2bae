"""How tensors flow through a graph, told in terms that a pass does not change."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from torch import fx, nn

from fxhooks.ir import effects

# The nearest known nodes that a value is computed from, and the nearest that it flows into.
Position = tuple[frozenset[fx.Node], frozenset[fx.Node]]
QUANTIZE, DEQUANTIZE, OBSERVE = "quantize_per_", "dequantize", "observe"


def operation_name(node: fx.Node, root: nn.Module) -> str:
    """A node's function, method or class of layer, in lower case and without underscores."""
    name = effects.name_of(node)
    if node.op == "call_module":
        name = type(root.get_submodule(name)).__name__
    return name.partition(".")[0].replace("_", "").lower()


def conversion(node: fx.Node, root: nn.Module) -> str | None:
    """The kind of a node that gives the value that it takes, at most in another precision.

    That is ``QUANTIZE``, ``DEQUANTIZE``, or ``OBSERVE`` for an observer or a fake quantizer of
    ``torch.ao`` or of torchao. For any other node it is ``None``.
    """
    name = effects.name_of(node)
    if node.op == "call_module":
        layer = root.get_submodule(name)
        is_observer = hasattr(layer, "calculate_qparams") and hasattr(layer, "with_args")
        return OBSERVE if is_observer else None
    kinds = (QUANTIZE, DEQUANTIZE) if node.op in ("call_function", "call_method") else ()
    return next(filter(name.startswith, kinds), None)


class Dataflow:
    """The nodes on which a graph's result depends, and the position of each.

    A node's position is a pair of sets: the nearest *known* nodes above it, and the nearest below.
    A known node is its own nearest above. With ``conv`` and ``fc`` known::

        a = conv(x)     # ({conv}, {fc})
        b = bn(a)       # ({conv}, {fc})
        c = b + x       # ({conv, x}, {fc})
        d = fc(c)

    A pass that fuses or replaces the unknown nodes leaves these pairs as they were. Reading a size
    does not count as a use, since passes move such reads freely.

    A value may also reach the result through a write, as in ``self.last = y`` or ``out[0] = y``.
    So the nodes that only lead to a known node count too, without affecting the others.

    Args:
        graph_nodes: in order, with the output last.
        inputs_of: the nodes whose values a node uses.
        known: the nodes that are there both before and after the pass, each with the node of the
            reference that stands for it in positions.

    Attributes:
        users: for each node, the nodes that count as using its value.
        at: the nodes at each position, in the graph's order.
        placed: all those nodes. A weight is not among them, since no known node is above it.
    """

    def __init__(
        self,
        graph_nodes: list[fx.Node],
        inputs_of: Callable[[fx.Node], Iterable[fx.Node]],
        known: Mapping[fx.Node, fx.Node],
    ) -> None:
        inputs = {n: [] if effects.reads_size(n) else list(inputs_of(n)) for n in graph_nodes}
        in_result = {graph_nodes[-1]}
        for node in reversed(graph_nodes):
            in_result.update(inputs[node] if node in in_result else ())
        self.users: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        below: dict[fx.Node, frozenset[fx.Node]] = {}
        for node in (n for n in reversed(graph_nodes) if n in self.users or n in known):
            for each in dict.fromkeys(inputs[node]):
                if node in in_result or each not in in_result:
                    self.users[each].append(node)
            # Export turns one node into several, with one origin. Look past those to the next.
            own, users = (None, known.get(node)), self.users[node]
            nearest = (below[user] if known.get(user) in own else {known[user]} for user in users)
            below[node] = frozenset().union(*nearest)
        above: dict[fx.Node, frozenset[fx.Node]] = {}
        self.at: dict[Position, list[fx.Node]] = defaultdict(list)
        for node in reversed(below):
            sources = [{known[node]}] if node in known else (above[each] for each in inputs[node])
            above[node] = frozenset().union(*sources)
            if above[node] and below[node]:
                self.at[above[node], below[node]].append(node)
        self.placed = {node for group in self.at.values() for node in group}

    def is_funnel(self, run: list[fx.Node]) -> bool:
        """Whether the values of these nodes, except the last one's, are only used among them."""
        members = set(run)
        return all(members.issuperset(self.users[node]) for node in run[:-1])
