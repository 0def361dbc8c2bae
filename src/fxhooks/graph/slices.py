"""Slices of a graph: the nodes that some values need, and the graph without the others."""

import operator

from torch import fx
from torch.fx.node import Argument

from fxhooks.graph import effects
from fxhooks.graph.memory import Memory
from fxhooks.runtime import guards, modes, nodes, shims


def needed_nodes(order: list[fx.Node], wanted: set[fx.Node], memory: Memory) -> set[fx.Node]:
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


def erase(graph: fx.Graph, unneeded: list[fx.Node]) -> None:
    """Erase nodes, and still end each call or mode whose start stays in the graph."""
    going = set(unneeded)
    for node in reversed(unneeded):
        if nodes.target_in(node, nodes.CLOSERS) and node.args[0] not in going:
            closer = modes.close_mode if node.target is modes.close_mode else shims.abandon
            with graph.inserting_before(node):
                graph.call_function(closer, node.args[:1]).meta[nodes.PLUMBING] = True
        graph.erase_node(node)


def put_shims_round(leaf: fx.Node) -> fx.Node:
    """Turn the call of a leaf into ``enter``, its ``forward`` and ``leave``, which is returned."""
    graph, path = leaf.graph, str(leaf.target)
    with graph.inserting_before(leaf):
        module = graph.create_node("get_attr", path)
        call = graph.call_function(shims.enter, (module, leaf.args, leaf.kwargs, path))
        args, kwargs = read_arguments(call)
        # A node of its own for the module: only this one makes the extractor hold its weights.
        result = graph.call_method("forward", (graph.create_node("get_attr", path), *args), kwargs)
        end = graph.call_function(shims.leave, (call, result))
    result.meta = leaf.meta
    end.meta[nodes.TENSOR] = leaf.meta.get(nodes.TENSOR)
    leaf.replace_all_uses_with(end)
    graph.erase_node(leaf)
    return end


def read_arguments(call: fx.Node) -> tuple[tuple[Argument, ...], dict[str, Argument]]:
    """Add a node for each argument of an ``enter`` shim, as its pre-hooks leave it."""

    def read(key: int | str, given: object) -> fx.Node:
        node = call.graph.call_function(operator.getitem, (call, key))
        if isinstance(given, fx.Node):
            node.meta[nodes.TENSOR] = given.meta.get(nodes.TENSOR)
        return node

    _, given, keywords, *_ = call.args
    assert isinstance(given, tuple | list) and isinstance(keywords, dict)
    args = tuple(read(index, each) for index, each in enumerate(given))
    return args, {name: read(name, each) for name, each in keywords.items()}
