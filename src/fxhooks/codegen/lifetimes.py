"""Liveness: how long generated code keeps each value, and which variables can be shared."""

import bisect
from collections import defaultdict
from collections.abc import Callable

from torch import fx

from fxhooks import shims
from fxhooks.ir import guards, modes, node_ids, nodes

NEVER_STORED = -1  # the last use of a node that has no variable, or has a slot
_NO_VALUE = (guards.guard, guards.keep, modes.close_mode, shims.abandon, *nodes.OPENERS)


def last_uses(order: list[fx.Node]) -> dict[fx.Node, int]:
    """For each node, the position of the node after which its variable is cleared.

    A value that the model's code still held at a guard is kept until then, as eager's frames keep
    it: the graph that takes over if the guard fails may need it.
    """
    positions = {node: position for position, node in enumerate(order)}
    last = dict(positions)
    for node, position in positions.items():
        if node.target is not guards.keep:
            for each in node.all_input_nodes:
                last[each] = position
    decisions = [n for n in order if nodes.BRANCH in n.meta and n.target is guards.guard]
    branches = [each.meta[nodes.BRANCH] for each in decisions]
    for node, position in last.items():
        if nodes.target_in(node, _NO_VALUE):
            last[node] = NEVER_STORED
        elif node.op == "placeholder":
            last[node] = len(order)  # the caller holds it anyway
        elif nodes.shim_path(node) is not None:  # its children are looked up through it
            calls = [user for user in node.users if user.target is shims.enter]
            ends = [positions[end] for call in calls for end in call.users if nodes.ends_call(end)]
            last[node] = max(position, *ends) if ends and len(ends) >= len(calls) else len(order)
        elif decisions:
            # A continuation computes the guard's condition again, so its inputs count as held.
            used_by, *_ = node_ids.id_of(order[position]) or node_ids.NO_ID
            count = bisect.bisect_right(branches, max(node.meta.get(nodes.HELD, -1), used_by))
            if count:
                last[node] = max(position, positions[decisions[count - 1]])
    return last


def share_variables(
    order: list[fx.Node], start: int, last: dict[fx.Node, int], fresh: Callable[[str], str]
) -> dict[fx.Node, str]:
    """A variable for each node from ``start`` on, by linear-scan register allocation.

    ``a = f(x); b = g(a); c = h(b)`` becomes ``v = f(x); v = g(v); v = h(v)``.

    CPython keeps frames in chunks of 16 KB. A frame with a variable for each node fills most of
    one, so that each call from it may allocate and free another, which costs page faults.
    """
    variables: dict[fx.Node, str] = {}
    free: list[str] = []
    ending: dict[int, list[str]] = defaultdict(list)
    for position, node in enumerate(order[start:], start):
        if not nodes.is_shim(node):  # a shim may miss, and then hands its inputs on
            free += ending.pop(position, ())
        # The code of an `enter` shim also sets the nodes that take its arguments.
        readers = filter(nodes.is_argument, node.users) if node.target is shims.enter else ()
        for each in (node, *readers):
            if each not in variables and each.op != "placeholder" and last[each] != NEVER_STORED:
                variables[each] = free.pop() if free else fresh("v")
                ending[last[each]].append(variables[each])
        free += ending.pop(position, ())
    return variables
