"""Program slicing: the nodes of a graph that some of its values need."""

import math
from collections.abc import Collection

from torch import fx, nn

from fxhooks.ir import effects, guards, nodes
from fxhooks.ir.call_tree import CallTree
from fxhooks.ir.folding import Folding
from fxhooks.ir.memory import Memory
from fxhooks.objects import structures
from fxhooks.objects.patterns import find_module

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
    """The wanted nodes, with all that they read, all that writes to that, and their shims.

    This is a backward liveness pass over the groups of ``memory``. ``order`` is a prefix of the
    graph, and no node after it is looked at.
    """
    tree = CallTree(order[0].graph)
    live, read = set(wanted), set(memory.lasting)
    for node in reversed(order):
        if node in live or effects.must_run(node) or not read.isdisjoint(memory.written_by(node)):
            span = tree.innermost(node)
            live.update([node, *node.all_input_nodes, *([span.start] if span else [])])
            read.update(map(memory.group, [node, *node.all_input_nodes]))
    # A module that has computed its whole output anyway is run to its end.
    for node in order:
        is_free = nodes.target_in(node, (*nodes.CLOSERS, guards.keep))
        if is_free and live.issuperset(node.all_input_nodes):
            live.add(node)
    return live


def held_at_guards(order: list[fx.Node], lacking: Collection[str]) -> set[fx.Node]:
    """The values that the model's code could use, were it to go the other way at a guard.

    Those that are computed from a member in ``lacking`` are left out: that is not worth taking
    back for a branch that may never run.
    """
    costly: set[fx.Node] = set()
    for node in order if lacking else ():
        is_member = node.op in ("get_attr", "call_module")
        path = nodes.shim_path(node) or str(node.target)
        if (is_member and not nodes.prefixes([path]).isdisjoint(lacking)) or not costly.isdisjoint(
            node.all_input_nodes
        ):
            costly.add(node)
    held, branch = set(), math.inf  # the branch of the nearest guard that follows
    for node in reversed(order):
        if node.meta.get(nodes.HELD, -1) >= branch and node.op != "get_attr":
            held.add(node)
        if node.target is guards.guard:
            branch = min(branch, node.meta.get(nodes.BRANCH, math.inf))
    return held - costly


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
