"""Slices of a graph: the nodes that some values need, and the graph without the others."""

import itertools
import math
import operator

from torch import fx, nn
from torch.fx.node import Argument

from fxhooks.graph import effects
from fxhooks.graph.folding import Folding
from fxhooks.graph.memory import Memory
from fxhooks.runtime import guards, modes, nodes, shims, structures
from fxhooks.runtime.assumptions.patterns import find_module

# They only put a value inside another, from which later code may call it.
_WRAPPERS = (
    structures.closure,
    structures.partial,
    structures.bind,
    structures.build,
    list,
    getattr,
)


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


def held_at_guards(order: list[fx.Node]) -> set[fx.Node]:
    """The values that the model's code could use, were it to go the other way at a guard."""
    held, branch = set(), math.inf  # the branch of the nearest guard that follows
    for node in reversed(order):
        if node.meta.get(nodes.HELD, -1) >= branch and node.op != "get_attr":
            held.add(node)
        if node.target is guards.guard:
            branch = min(branch, node.meta.get(nodes.BRANCH, math.inf))
    return held


def holders(graph: fx.Graph, model: nn.Module, path: str) -> list[fx.Node]:
    """The nodes whose unseen code may call the module at ``path``: leaves, and whole functions."""
    folding = Folding(graph)

    def leads_there(node: fx.Node) -> bool:
        if node.op == "get_attr":
            above, _, name = str(node.target).rpartition(".")
            owner = find_module(model, above)
            is_method = callable(getattr(type(owner), name, None))
            return nodes.is_within(path, above if is_method else str(node.target))
        return nodes.target_in(node, _WRAPPERS) and is_given(node)

    def is_given(node: fx.Node) -> bool:
        return any(map(leads_there, nodes.nodes_in(folding.resolve((node.args, node.kwargs)))))

    def holds(node: fx.Node) -> bool:
        if node.op == "call_module" and path.startswith(f"{node.target}."):
            return True
        is_work = not (
            nodes.is_plumbing(node) or nodes.target_in(node, (*_WRAPPERS, setattr, delattr))
        )
        return node.op.startswith("call") and is_work and is_given(node)

    return list(filter(holds, graph.nodes))


def erase(graph: fx.Graph, unneeded: list[fx.Node]) -> None:
    """Erase nodes, and still end each call or mode whose start stays in the graph."""
    going = set(unneeded)
    for node in reversed(unneeded):
        if nodes.target_in(node, nodes.CLOSERS) and node.args[0] not in going:
            _take_over(_close(node.all_input_nodes[0], node), node, nodes.SERIAL)
        graph.erase_node(node)


def open_before(point: fx.Node) -> list[fx.Node]:
    """The starts of the calls and modes that are open when the graph comes to a node."""
    opened = []
    for node in itertools.takewhile(lambda each: each is not point, point.graph.nodes):
        if nodes.target_in(node, nodes.OPENERS):
            opened.append(node)
        elif nodes.target_in(node, nodes.CLOSERS):
            opened.pop()
    return opened


def close_what_is_open(graph: fx.Graph) -> None:
    """End the calls and modes of a trace that was stopped early."""
    for opener in reversed(open_before(graph.output_node())):
        _close(opener, graph.output_node())


def _close(opener: fx.Node, before: fx.Node) -> fx.Node:
    closer = shims.abandon if opener.target is shims.enter else modes.close_mode
    with opener.graph.inserting_before(before):
        end = opener.graph.call_function(closer, (opener,))
    end.meta[nodes.PLUMBING] = True
    return end


def put_shims_round(leaf: fx.Node) -> fx.Node:
    """Turn the call of a leaf into ``enter``, its ``forward`` and ``leave``, which is returned."""
    graph, path = leaf.graph, str(leaf.target)
    with graph.inserting_before(leaf):
        module = graph.create_node("get_attr", path)
        call = graph.call_function(shims.enter, (module, leaf.args, leaf.kwargs, path))
        args, kwargs = read_arguments(call)
        # A node of its own for the module: only this one makes the extractor hold its weights.
        owner = graph.create_node("get_attr", path)
        result = graph.call_method("forward", (owner, *args), kwargs)
        end = graph.call_function(shims.leave, (call, result))
    end.meta = leaf.meta
    _take_over(result, leaf, nodes.TENSOR, "nn_module_stack")
    number_before(leaf, [module, call, owner, result])
    leaf.replace_all_uses_with(end)
    graph.erase_node(leaf)
    return end


def number_before(old: fx.Node, added: list[fx.Node]) -> None:
    """Give serials to the nodes that help to replace ``old``, just below its own."""
    for step, node in enumerate(added if nodes.SERIAL in old.meta else (), 1):
        node.meta[nodes.SERIAL] = old.meta[nodes.SERIAL] - step / 16


def _take_over(node: fx.Node, old: fx.Node, *keys: str) -> None:
    node.meta.update({key: old.meta[key] for key in keys if key in old.meta})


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
