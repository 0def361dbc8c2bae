"""Cutting a graph down to what its requested values need."""

import functools
import operator
from typing import Any

from torch import fx, nn

from fxhooks.features.requests import Request
from fxhooks.graph import effects
from fxhooks.graph.memory import Memory
from fxhooks.runtime import guards, modes, nodes, shims, structures
from fxhooks.runtime.assumptions.facts import call_override


def cut(graph: fx.Graph, model: nn.Module, requests: list[Request]) -> None:
    """Make ``graph`` return a dict of the requested values, and do nothing else."""
    values, ends = {}, {}  # each value, and the node after which it is complete
    for request in _open_leaves(requests, model):
        values[request.key], ends[request.key] = _locate(request)
    output, memory = graph.output_node(), Memory(graph, model)
    order = list(graph.nodes)
    last = max(map(order.index, ends.values()), default=0)
    live = _live_nodes(order[: last + 1], {*nodes.nodes_in(values), *ends.values()}, memory)

    for key, end in ends.items():
        later = [node for node in order[order.index(end) + 1 :] if node in live]
        while end.next.op == "placeholder":
            end = end.next
        with graph.inserting_before(end.next):
            values[key] = fx.map_arg(values[key], functools.partial(_protect, memory, later))
    output.args = (values,)
    for node in reversed(order[:-1]):
        if node in live or node.op == "placeholder":
            continue
        if nodes.target_in(node, nodes.CLOSERS) and node.args[0] in live:
            closer = modes.close_mode if node.target is modes.close_mode else shims.abandon
            with graph.inserting_before(node):
                graph.call_function(closer, node.args[:1]).meta[nodes.PLUMBING] = True
        graph.erase_node(node)


def _open_leaves(requests: list[Request], model: nn.Module) -> list[Request]:
    """Put shims round each leaf whose inputs are wanted, to have them after its pre-hooks."""
    ends: dict[fx.Node, Any] = {}
    for _, node, is_input in requests:
        is_leaf = is_input and node.op == "call_module" and node not in ends
        if is_leaf and call_override(model.get_submodule(str(node.target))) is None:
            ends[node] = _put_shims_round(node)
    return [
        each._replace(node=ends[each.node].args[0] if each.is_input else ends[each.node])
        if each.node in ends
        else each
        for each in requests
    ]


def _put_shims_round(leaf: Any) -> fx.Node:
    graph = leaf.graph
    with graph.inserting_before(leaf):
        module = graph.create_node("get_attr", leaf.target)
        call = graph.call_function(shims.enter, (module, leaf.args, leaf.kwargs, leaf.target))
        args, kwargs = _arguments(call)
        # A node of its own for the module: only this one makes the extractor hold its weights.
        result = graph.call_method(
            "forward", (graph.create_node("get_attr", leaf.target), *args), kwargs
        )
        end = graph.call_function(shims.leave, (call, result))
    result.meta = leaf.meta
    end.meta[nodes.TENSOR] = leaf.meta.get(nodes.TENSOR)
    leaf.replace_all_uses_with(end)
    graph.erase_node(leaf)
    return end


def _arguments(call: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def read(key: int | str, given: Any) -> fx.Node:
        node = call.graph.call_function(operator.getitem, (call, key))
        node.meta[nodes.TENSOR] = (
            given.meta.get(nodes.TENSOR) if isinstance(given, fx.Node) else None
        )
        return node

    args = tuple(read(index, each) for index, each in enumerate(call.args[1]))
    return args, {name: read(name, each) for name, each in call.args[2].items()}


def _locate(request: Request) -> tuple[Any, fx.Node]:
    node: Any = request.node
    if node.op == "output":
        return node.args[0], node.prev
    if not request.is_input:
        return node, node
    args, kwargs, following = node.args, dict(node.kwargs), node
    if node.target is shims.enter:
        following = node.next
        with node.graph.inserting_before(following):
            args, kwargs = _arguments(node)
    return (args[0] if len(args) == 1 else args or kwargs), following.prev


def _live_nodes(order: list[fx.Node], wanted: set[fx.Node], memory: Memory) -> set[fx.Node]:
    """The wanted nodes, with all that they read, all that writes to that, and their shims."""
    enclosing: dict[fx.Node, list[fx.Node]] = {}
    stack: list[fx.Node] = []
    for node in order:
        if nodes.target_in(node, nodes.CLOSERS):
            stack.pop()
        enclosing[node] = stack[-1:]
        if nodes.target_in(node, nodes.OPENERS):
            stack.append(node)

    live, read = set(wanted), set(memory.lasting)
    for node in reversed(order):
        if node in live or effects.must_run(node) or not read.isdisjoint(memory.written_by(node)):
            live.update([node, *node.all_input_nodes, *enclosing[node]])
            read.update(map(memory.group, [node, *node.all_input_nodes]))
    # A module that has computed its whole output anyway is run to its end.
    for node in order:
        is_free = nodes.target_in(node, (*nodes.CLOSERS, guards.keep))
        if is_free and live.issuperset(node.all_input_nodes):
            live.add(node)
    return live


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
