"""How long generated code keeps each value."""

import bisect

from torch import fx

from fxhooks.runtime import guards, modes, nodes, shims

NEVER_STORED = -1
_NO_VALUE = (guards.guard, guards.keep, modes.close_mode, shims.abandon, *nodes.OPENERS)


def last_uses(order: list[fx.Node]) -> dict[fx.Node, int]:
    """For each node, the position of the node after which its variable is cleared.

    A value that the model's code still held at a guard is kept until then, as eager's frames keep
    it: the graph that takes over if the guard fails may need it.
    """
    last: dict[fx.Node, int] = {}
    for position, node in enumerate(order):
        last[node] = position
        if node.target is not guards.keep:
            for each in node.all_input_nodes:
                last[each] = position
    decisions = [
        (node.meta[nodes.BRANCH], position)
        for position, node in enumerate(order)
        if nodes.BRANCH in node.meta and node.target is guards.guard
    ]
    branches = [branch for branch, _ in decisions]
    for node, position in last.items():
        if nodes.target_in(node, _NO_VALUE):
            last[node] = NEVER_STORED
        elif node.op == "placeholder" or nodes.shim_path(node) is not None:
            last[node] = len(order)  # the caller or the model holds it anyway
        elif decisions:
            # Another graph computes the condition again, so what that uses counts as held.
            used_by = order[position].meta.get(nodes.SERIAL, -1)
            count = bisect.bisect_right(branches, max(node.meta.get(nodes.HELD, -1), used_by))
            if count:
                last[node] = max(position, decisions[count - 1][1])
    return last
