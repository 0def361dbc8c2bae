"""Node hooks as nodes of a graph: putting them in, and taking them out again."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from fxhooks.ir import guards, nodes
from fxhooks.ir.nodes import NodeHook

_FOR_HOOK = "fxhooks_for_hook"  # in Node.meta: this node goes when its hook goes


def put_after(node: fx.Node, hook: Callable[..., object], with_kwargs: bool = False) -> fx.Node:
    graph, target = node.graph, NodeHook(hook, node, with_kwargs)
    last = [node, *_hooks_after(node)][-1]
    users = [each for each in last.users if _FOR_HOOK not in each.meta]
    position = last
    while position.next.op == "placeholder":
        position = position.next
    args, kwargs = _arguments_of(node, with_kwargs)
    with graph.inserting_after(position):
        new = graph.call_function(target, (args, last), {"kwargs": kwargs} if kwargs else {})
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


def _arguments_of(node: Any, with_kwargs: bool) -> tuple[Any, dict[str, Any]]:
    """What a hook is shown as the node's arguments: for a module's end, the module's."""
    if node.op == "placeholder":
        return (), {}
    if not nodes.finishes_call(node):
        return node.args, node.kwargs if with_kwargs else {}
    call, graph = nodes.start_of(node), node.graph
    given, keywords = nodes.given_to(call)

    def read(key: int | str) -> fx.Node:
        item = graph.call_function(operator.getitem, (call, key))
        item.meta.update({_FOR_HOOK: True, nodes.PLUMBING: True})
        return item

    with graph.inserting_before(call.next):
        args = tuple(map(read, range(len(given))))
        return args, {key: read(key) for key in keywords if with_kwargs}


def put_before(node: Any, hook: Callable[..., object], with_kwargs: bool = False) -> fx.Node:
    graph, target = node.graph, NodeHook(hook, node, with_kwargs)
    receiver = nodes.start_of(node) if nodes.finishes_call(node) else node
    given, keywords = nodes.given_to(node)
    shown = keywords if with_kwargs else {}
    with graph.inserting_before(receiver):
        new = graph.call_function(target, (given,), {"kwargs": shown} if shown else {})
        count = len(given) + len(shown)
        items = tuple(graph.call_function(operator.getitem, (new, i)) for i in range(count))
    args = items[: len(given)]
    keywords = {**keywords, **dict(zip(shown, items[len(given) :], strict=True))}
    if receiver is node:
        node.args, node.kwargs = args, keywords
        for each in _hooks_after(node):
            each.update_arg(0, args)
            each.kwargs = {"kwargs": keywords} if each.kwargs else {}
    else:
        receiver.args = (receiver.args[0], args, keywords, *receiver.args[3:])
    for each in items:
        each.meta[nodes.PLUMBING] = True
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
    given = [*node.args[0], *node.kwargs.get("kwargs", {}).values()]
    for picked in list(node.users):
        swap = {picked: given[picked.args[1]]}
        for user in list(picked.users):
            old = user.args, user.kwargs
            user.args, user.kwargs = fx.map_arg(old, lambda each, swap=swap: swap.get(each, each))  # type: ignore[misc]
        graph.erase_node(picked)
    inputs = node.all_input_nodes
    graph.erase_node(node)
    for each in inputs:
        if _FOR_HOOK in each.meta and each.op == "call_function" and not each.users:
            graph.erase_node(each)
