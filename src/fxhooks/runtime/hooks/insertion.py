"""Node hooks as nodes of a graph: putting them in, and taking them out again."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from fxhooks.runtime import guards, nodes, shims
from fxhooks.runtime.nodes import NodeHook

_FOR_HOOK = "fxhooks_for_hook"  # in Node.meta: this node goes when its hook goes


def put_after(node: fx.Node, hook: Callable[..., object]) -> fx.Node:
    graph, target = node.graph, NodeHook(hook, node)
    last = [node, *_hooks_after(node)][-1]
    users = [each for each in last.users if _FOR_HOOK not in each.meta]
    position = last
    while position.next.op == "placeholder":
        position = position.next
    args = _arguments_of(node)
    with graph.inserting_after(position):
        new = graph.call_function(target, (args, last))
    for user in users:
        user.replace_input_with(last, new)
    _keep(new)
    return new


def _hooks_after(node: fx.Node) -> list[fx.Node]:
    """The hooks that a node has, each of which takes the result of the one before."""
    for user in node.users:
        if isinstance(user.target, NodeHook) and user.args[1:] == (node,):
            return [user, *_hooks_after(user)]
    return []


def _arguments_of(node: Any) -> Any:
    """What a hook is shown as the node's arguments: for a module's end, the module's."""
    if node.op == "placeholder":
        return ()
    if node.target is not shims.leave:
        return node.args
    call, graph = node.args[0], node.graph
    with graph.inserting_before(call.next):
        args = [graph.call_function(operator.getitem, (call, i)) for i in range(len(call.args[1]))]
    for each in args:
        each.meta.update({_FOR_HOOK: True, nodes.PLUMBING: True})
    return tuple(args)


def put_before(node: Any, hook: Callable[..., object]) -> fx.Node:
    graph, target = node.graph, NodeHook(hook, node)
    receiver = node.args[0] if node.target is shims.leave else node
    given = node.args if receiver is node else receiver.args[1]
    with graph.inserting_before(receiver):
        new = graph.call_function(target, (given,))
        args = tuple(graph.call_function(operator.getitem, (new, i)) for i in range(len(given)))
    if receiver is node:
        node.args = args
        for each in _hooks_after(node):
            each.update_arg(0, args)
    else:
        receiver.update_arg(1, args)
    for each in args:
        each.meta[nodes.PLUMBING] = True
    _keep(new)
    return new


def put_on_keywords(node: fx.Node, hook: Callable[..., object]) -> fx.Node:
    """Show a hook the node's keyword arguments, as its one argument."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(NodeHook(hook, node), ((dict(node.kwargs),),))
    _keep(new)
    return new


def _keep(node: fx.Node) -> None:
    node.meta[nodes.PLUMBING] = True
    with node.graph.inserting_after(node):
        node.graph.call_function(guards.keep, (node,)).meta[_FOR_HOOK] = True


def take_out(node: Any) -> None:
    graph = node.graph
    graph.erase_node(next(user for user in node.users if _FOR_HOOK in user.meta))
    if len(node.args) == 2:
        node.replace_all_uses_with(node.args[1])
    for picked in list(node.users):
        swap = {picked: node.args[0][picked.args[1]]}
        for user in list(picked.users):
            user.args = fx.map_arg(user.args, lambda each, swap=swap: swap.get(each, each))  # type: ignore[misc]
        graph.erase_node(picked)
    inputs = node.all_input_nodes
    graph.erase_node(node)
    for each in inputs:
        if _FOR_HOOK in each.meta and each.op == "call_function" and not each.users:
            graph.erase_node(each)
