"""Node hooks as nodes of a graph: putting them in, and taking them out again."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from fxhooks.ir import guards, nodes
from fxhooks.ir.nodes import NodeHook

_FOR_HOOK = "fxhooks_for_hook"  # in Node.meta: this node goes when its hook goes


def put_after(node: fx.Node, hook: Callable[..., object], with_kwargs: bool = False) -> fx.Node:
    """Add ``hook(args, output)`` after the node's other hooks, and give its users the result."""
    graph, last = node.graph, [node, *_hooks_after(node)][-1]
    users = [each for each in last.users if _FOR_HOOK not in each.meta]
    position = last
    while position.next.op == "placeholder":
        position = position.next
    args, kwargs = _arguments_of(node, with_kwargs)
    with graph.inserting_after(position):
        new = _add(NodeHook(hook, node, with_kwargs), (args, last), kwargs)
    for user in users:
        user.replace_input_with(last, new)
    return new


def _hooks_after(node: fx.Node) -> list[fx.Node]:
    """The hook nodes that follow ``node``, each of which takes the result of the one before."""
    for user in node.users:
        if isinstance(user.target, NodeHook) and user.args[1:] == (node,):
            return [user, *_hooks_after(user)]
    return []


def _arguments_of(node: fx.Node, with_kwargs: bool) -> tuple[Any, dict[str, Any]]:
    """The arguments that a hook on ``node`` gets. On a ``leave`` shim they are the module's."""
    args, kwargs = ((), {}) if node.op == "placeholder" else nodes.given_to(node)
    kwargs = kwargs if with_kwargs else {}
    if not nodes.finishes_call(node):
        return args, kwargs
    call = nodes.start_of(node)
    with node.graph.inserting_before(call.next):  # as the module's pre-hooks have left them
        return tuple(_item(call, i) for i in range(len(args))), {k: _item(call, k) for k in kwargs}


def put_before(node: Any, hook: Callable[..., object], with_kwargs: bool = False) -> fx.Node:
    """Add ``hook(args)`` before the node, which then takes the items of the hook's result."""
    receiver, (given, keywords) = nodes.start_of(node), nodes.given_to(node)
    shown = keywords if with_kwargs else {}
    with node.graph.inserting_before(receiver):
        new = _add(NodeHook(hook, node, with_kwargs), (given,), shown)
        args = tuple(_item(new, index) for index in range(len(given)))
        keywords = {**keywords, **{key: _item(new, i) for i, key in enumerate(shown, len(args))}}
    if receiver is not node:
        receiver.args = (receiver.args[0], args, keywords, *receiver.args[3:])
        return new
    node.args, node.kwargs = args, keywords
    for each in _hooks_after(node):
        each.update_arg(0, args)
        each.kwargs = {"kwargs": keywords} if each.kwargs else {}
    return new


def _add(target: NodeHook, args: tuple[Any, ...], shown: dict[str, Any]) -> fx.Node:
    """A hook's node, with a user that keeps it from being taken for dead code."""
    graph = target.node.graph
    new = graph.call_function(target, args, {"kwargs": shown} if shown else {})
    new.meta[nodes.PLUMBING] = True
    with graph.inserting_after(new):
        graph.call_function(guards.keep, (new,)).meta[_FOR_HOOK] = True
    return new


def _item(container: fx.Node, key: int | str) -> fx.Node:
    item = container.graph.call_function(operator.getitem, (container, key))
    item.meta[nodes.PLUMBING] = True
    if nodes.is_shim(container):
        item.meta[_FOR_HOOK] = True
    return item


def take_out(node: Any) -> None:
    """Undo ``put_after`` or ``put_before``, given the hook's node, in that graph or in a copy."""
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
