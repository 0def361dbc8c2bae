"""How tensors flow through a graph, told in terms that a pass does not change."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from torch import fx, nn

from fxhooks.ir import effects
from fxhooks.ir.effects import reads_size

# The nearest known nodes that a value is computed from, and the nearest that it flows into.
Position = tuple[frozenset[fx.Node], frozenset[fx.Node]]


def operation_name(node: fx.Node, root: nn.Module) -> str:
    """A node's function, method or class of layer, in lower case and without underscores."""
    name = effects.name_of(node)
    if node.op == "call_module":
        name = type(root.get_submodule(name)).__name__
    return name.partition(".")[0].replace("_", "").lower()


def returns_its_input(node: fx.Node) -> bool:
    """Whether a node of an exported graph gives the very tensor that it takes."""
    name = effects.name_of(node).partition(".")[0]
    if name not in ("to", "type_as", "contiguous") or not hasattr(node.target, "overloadpacket"):
        return False
    given, result = node.all_input_nodes[0].meta.get("val"), node.meta.get("val")
    if given is None or result is None:
        return False
    return (given.dtype, given.device) == (result.dtype, result.device)


def is_observer(node: fx.Node, root: nn.Module) -> bool:
    """Whether a node calls an observer or a fake quantizer, of ``torch.ao`` or of torchao."""
    if node.op != "call_module":
        return False
    layer = root.get_submodule(str(node.target))
    return hasattr(layer, "calculate_qparams") and hasattr(layer, "with_args")


def is_quantize(node: fx.Node) -> bool:
    return node.op == "call_function" and effects.name_of(node).startswith("quantize_per_")


def is_dequantize(node: fx.Node) -> bool:
    is_call = node.op in ("call_function", "call_method")
    return is_call and effects.name_of(node).startswith("dequantize")


def changes_precision(node: fx.Node) -> bool:
    return is_quantize(node) or is_dequantize(node)


def is_conversion(node: fx.Node, root: nn.Module) -> bool:
    """Whether a node gives the value that it takes, at most in another precision."""
    return changes_precision(node) or is_observer(node, root)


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
        known: for each node that is there both before and after the pass, what to call it.
    """

    def __init__(
        self,
        graph_nodes: list[fx.Node],
        inputs_of: Callable[[fx.Node], Iterable[fx.Node]],
        known: Mapping[fx.Node, fx.Node],
    ) -> None:
        self.users: dict[fx.Node, list[fx.Node]] = defaultdict(list, {graph_nodes[-1]: []})
        inputs: dict[fx.Node, list[fx.Node]] = {}
        below: dict[fx.Node, frozenset[fx.Node]] = {}
        in_result = {graph_nodes[-1]}
        for node in reversed(graph_nodes):
            if node in in_result and not reads_size(node):
                in_result.update(inputs_of(node))
        for node in reversed(graph_nodes):
            if node not in self.users and node not in known:
                continue
            inputs[node] = [] if reads_size(node) else list(dict.fromkeys(inputs_of(node)))
            for each in inputs[node]:
                if node in in_result or each not in in_result:
                    self.users[each].append(node)
            below[node] = frozenset().union(
                *(
                    below[user] if known.get(user) in (None, known.get(node)) else {known[user]}
                    for user in self.users[node]
                )
            )
        above: dict[fx.Node, frozenset[fx.Node]] = {}
        self.at: dict[Position, list[fx.Node]] = defaultdict(list)
        self.position: dict[fx.Node, Position] = {}
        for node in reversed(inputs):
            if node in known:
                above[node] = frozenset({known[node]})
            else:
                above[node] = frozenset().union(*(above[each] for each in inputs[node]))
            if above[node] and below[node]:
                self.position[node] = above[node], below[node]
                self.at[self.position[node]].append(node)

    def is_funnel(self, run: list[fx.Node]) -> bool:
        """Whether the values of these nodes, except the last one's, are only used among them."""
        members = set(run)
        return all(members.issuperset(self.users[node]) for node in run[:-1])
