"""The outputs of an extractor's graph: the requested values, safe from later writes."""

import functools

from torch import fx, nn
from torch.fx.node import Argument

from fxhooks.features.requests import Request
from fxhooks.graph import slices
from fxhooks.graph.memory import Memory
from fxhooks.runtime import nodes, shims, structures
from fxhooks.runtime.assumptions.facts import call_override


def cut(graph: fx.Graph, model: nn.Module, requests: list[Request]) -> None:
    """Make ``graph`` return a dict of the requested values, and do nothing else."""
    values, ends = {}, {}  # each value, and the node after which it is complete
    for request in _open_leaves(requests, model):
        values[request.key], ends[request.key] = _locate(request)
    output, memory = graph.output_node(), Memory(graph, model)
    order = list(graph.nodes)
    last = max(map(order.index, ends.values()), default=0)
    wanted = {*nodes.nodes_in(values), *ends.values()}
    live = slices.needed_nodes(order[: last + 1], wanted, memory)

    for key, end in ends.items():
        later = [node for node in order[order.index(end) + 1 :] if node in live]
        while end.next.op == "placeholder":
            end = end.next
        with graph.inserting_before(end.next):
            values[key] = fx.map_arg(values[key], functools.partial(_protect, memory, later))
    output.args = (values,)
    slices.erase(graph, [n for n in order[:-1] if n not in live and n.op != "placeholder"])


def _open_leaves(requests: list[Request], model: nn.Module) -> list[Request]:
    """Put shims round each leaf whose inputs are wanted, to have them after its pre-hooks."""
    ends: dict[fx.Node, fx.Node] = {}
    for _, node, is_input in requests:
        is_leaf = is_input and node.op == "call_module" and node not in ends
        if is_leaf and call_override(model.get_submodule(str(node.target))) is None:
            ends[node] = slices.put_shims_round(node)
    moved = []
    for key, node, is_input in requests:
        if node in ends:
            node = ends[node].all_input_nodes[0] if is_input else ends[node]
        moved.append(Request(key, node, is_input))
    return moved


def _locate(request: Request) -> tuple[Argument, fx.Node]:
    node = request.node
    if node.op == "output":
        return node.args[0], node.prev
    if not request.is_input:
        return node, node
    if node.target is not shims.enter:
        return _as_one(node.args, dict(node.kwargs)), node.prev
    following = node.next
    with node.graph.inserting_before(following):
        return _as_one(*slices.read_arguments(node)), following.prev


def _as_one(args: tuple[Argument, ...], kwargs: Argument) -> Argument:
    return args[0] if len(args) == 1 else args or kwargs


def _protect(memory: Memory, later: list[fx.Node], node: fx.Node) -> fx.Node:
    """The node itself, or a copy of its value if a later node may overwrite that."""
    writers = [each for each in later if memory.group(node) in memory.written_by(each)]
    if not writers or node.meta.get(nodes.TENSOR) is False:
        return node
    if node.meta.get(nodes.TENSOR) and any(memory.surely_overwrites(w, node) for w in writers):
        return node.graph.call_function(structures.set_aside, (node,))
    if node.meta.get(nodes.TENSOR):
        return node.graph.call_method("clone", (node,))
    return node.graph.call_function(structures.cloned, (node,))
