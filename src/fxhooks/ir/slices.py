"""Program slicing: the nodes of a graph that some of its values need."""

import math
from collections import defaultdict
from collections.abc import Collection

from torch import fx, nn

from fxhooks.ir import effects, guards, nodes
from fxhooks.ir.call_tree import CallTree
from fxhooks.ir.folding import Folding
from fxhooks.ir.memory import Memory
from fxhooks.objects import structures
from fxhooks.objects.patterns import find_module

CALLABLES = (structures.closure, structures.partial, structures.bind)
# They only put a value inside another, from which later code may call it.
_WRAPPERS = (*CALLABLES, structures.build, list, getattr)


def needed_nodes(
    order: list[fx.Node], wanted: set[fx.Node], memory: Memory, with_checks: bool = True
) -> set[fx.Node]:
    """The wanted nodes, with all that they read, all that writes to that, and their shims.

    This is a backward liveness pass over the groups of ``memory``. ``order`` is a prefix of the
    graph, and no node after it is looked at. ``with_checks`` adds guards and their like.
    """
    tree = CallTree(order[0].graph)
    live, read = set(wanted), set(memory.lasting)
    for node in reversed(order):
        must_run = with_checks and effects.must_run(node)
        if node in live or must_run or not read.isdisjoint(memory.written_by(node)):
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
        paths = nodes.prefixes([nodes.shim_path(node) or str(node.target)] if is_member else [])
        if not (paths.isdisjoint(lacking) and costly.isdisjoint(node.all_input_nodes)):
            costly.add(node)
    held, branch = set(), math.inf  # the branch of the nearest guard that follows
    for node in reversed(order):
        if node.meta.get(nodes.HELD, -1) >= branch and node.op != "get_attr":
            held.add(node)
        if node.target is guards.guard:
            branch = min(branch, node.meta.get(nodes.BRANCH, math.inf))
    return held - costly


class Callers:
    """The nodes whose unseen code may call a module: leaves, and functions that are kept whole.

    A function may call the modules that reach it, alone or inside closures and containers, and all
    that is in them. ``checkpoint(partial(self.block, mask=mask), x)`` may call ``block.fc``.
    """

    def __init__(self, graph: fx.Graph, model: nn.Module) -> None:
        self._leaves: dict[str, list[fx.Node]] = defaultdict(list)  # by their path
        self._given: dict[str, list[fx.Node]] = defaultdict(list)  # by what reaches them
        resolve, inside = Folding(graph).resolve, defaultdict[fx.Node, set[str]](set)
        for node in graph.nodes:
            inputs = nodes.nodes_in(resolve(node.all_input_nodes))
            paths = {path for each in inputs for path in inside[each]}
            if node.op == "get_attr":
                above, _, name = node.target.rpartition(".")
                is_method = callable(getattr(type(find_module(model, above)), name, None))
                inside[node] = {above if is_method else node.target}
            elif nodes.target_in(node, _WRAPPERS):
                inside[node] = paths
            elif node.op != "output" and not nodes.target_in(node, (setattr, delattr)):
                for path in () if nodes.is_plumbing(node) else paths:
                    self._given[path].append(node)
            if node.op == "call_module":
                self._leaves[node.target].append(node)

    def of(self, path: str) -> list[fx.Node]:
        """Those of the module at ``path``, in the graph's order."""
        above = {"", *nodes.prefixes([path])}
        leaves = (node for each in above - {path} for node in self._leaves[each])
        return sorted({*leaves, *(node for each in above for node in self._given[each])})
