"""Hooks on single nodes of any GraphModule."""

import operator
import weakref
from collections.abc import Callable
from typing import Any

from torch import fx

from fxhooks import torch_private
from fxhooks.errors import HookError, UnknownNameError, suggest
from fxhooks.graph.torchvision_names import known_names, matching_nodes, node_names
from fxhooks.runtime import guards, nodes, shims
from fxhooks.runtime.code.generator import make_savable
from fxhooks.runtime.module import TracedModule
from fxhooks.runtime.nodes import NodeHook

_FOR_HOOK = "fxhooks_for_hook"  # in Node.meta: this node goes when its hook goes


class NodeHookHandle:
    """Takes a node hook out again, by ``remove()`` or at the end of a ``with`` block."""

    def __init__(self, gm: fx.GraphModule, hooks: list[NodeHook]) -> None:
        self._gm = weakref.ref(gm)
        self._hooks = hooks

    def remove(self) -> None:
        gm, hooks, self._hooks = self._gm(), self._hooks, []
        if gm is None or not hooks:
            return
        for graph in _graphs_of(gm):
            for node in [each for each in graph.nodes if nodes.target_in(each, tuple(hooks))]:
                _take_out(node)
        gm.recompile()

    def __enter__(self) -> "NodeHookHandle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def register_node_hook(gm: fx.GraphModule, name: str, hook: Callable[..., Any]) -> NodeHookHandle:
    """Call ``hook(node, args, output)`` after a node. A result other than None replaces the output.

    Args:
        gm: a GraphModule, whoever traced it. Its graph is edited until the hook is removed.
        name: a name from ``get_graph_node_names``, a module's path, or the name of an FX node.
        hook: runs after the hooks that the node already has.
    """
    return _register(gm, name, hook, _put_after)


def register_node_pre_hook(
    gm: fx.GraphModule, name: str, hook: Callable[..., Any]
) -> NodeHookHandle:
    """Call ``hook(node, args)`` before a node. A result other than None replaces the arguments.

    The arguments are those of ``register_node_hook``.
    """
    return _register(gm, name, hook, _put_before)


def _graphs_of(gm: fx.GraphModule) -> list[fx.Graph]:
    if isinstance(gm, TracedModule):
        return gm.graph_set().graphs()
    # torchvision's extractor has a graph for each mode too.
    return list(
        dict.fromkeys([gm.graph, *(v for v in vars(gm).values() if isinstance(v, fx.Graph))])
    )


def _register(
    gm: fx.GraphModule, name: str, hook: Any, put: Callable[[fx.Node, Any], NodeHook]
) -> NodeHookHandle:
    if not isinstance(gm, fx.GraphModule):
        raise TypeError(
            f"A {type(gm).__name__} has no nodes. Trace it first, with fxhooks.symbolic_trace."
        )
    if not callable(hook):
        raise TypeError(
            f"The hook for node {name!r} must be callable, not a {type(hook).__name__}."
        )
    found = [
        node
        for graph in _graphs_of(gm)
        if (node := _find(graph, name, put is _put_before)) is not None
    ]
    if not found:
        known = [*known_names(gm.graph), *(node.name for node in gm.graph.nodes)]
        raise UnknownNameError(f"{type(gm).__name__} has no node {name!r}. {suggest(name, known)}")
    handle = NodeHookHandle(gm, [put(node, hook) for node in found])
    if type(torch_private.codegen_of(gm.graph)) is fx.CodeGen:
        make_savable(gm)
    gm.recompile()
    return handle


def _find(graph: fx.Graph, name: str, wants_input: bool) -> fx.Node | None:
    matches = matching_nodes(graph, name)
    if not matches:
        return next((node for node in graph.nodes if node.name == name), None)
    last = matches[-1]
    is_exact = name in (node_names(graph).get(last), last.target) or (
        last.target is shims.leave and nodes.entered_path(last.args[0]) == name  # type: ignore[arg-type]
    )
    # A graph that has kept no module paths only shows which layers were inside the module.
    stack = [path for path, _ in last.meta.get("nn_module_stack", {}).values()]
    has_end = any(nodes.is_within(path, name) for path in stack if path != last.target)
    if not is_exact and (wants_input or not has_end):
        raise HookError(
            f"Module {name!r} has no node of its own in this graph. Name one of its nodes, or give "
            "the graph its module boundaries with fxhooks.attach(gm, model)."
        )
    return last


def _refuse_unless_plain(node: fx.Node) -> None:
    special = (*nodes.OPENERS, *nodes.CLOSERS[1:], guards.guard, guards.keep)
    if node.op == "output" or nodes.target_in(node, special):
        raise HookError(
            f"Node {node.name!r} has no value to hook. Hook the node that it takes its value "
            "from, or put a forward hook on the module."
        )


def _put_after(node: fx.Node, hook: Any) -> NodeHook:
    _refuse_unless_plain(node)
    graph, target = node.graph, NodeHook(hook, node)
    last = node
    while later := [each for each in last.users if _is_hook_after(each, last)]:
        last = later[0]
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
    return target


def _is_hook_after(user: fx.Node, value: fx.Node) -> bool:
    return isinstance(user.target, NodeHook) and user.args[1:] == (value,)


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
        each.meta[_FOR_HOOK] = True
    return tuple(args)


def _put_before(node: Any, hook: Any) -> NodeHook:
    _refuse_unless_plain(node)
    if node.op in ("placeholder", "get_attr"):
        raise HookError(f"Node {node.name!r} has no arguments. Use register_node_hook instead.")
    graph, target = node.graph, NodeHook(hook, node)
    receiver = node.args[0] if node.target is shims.leave else node
    given = node.args if receiver is node else receiver.args[1]
    with graph.inserting_before(receiver):
        new = graph.call_function(target, (given,))
        args = tuple(graph.call_function(operator.getitem, (new, i)) for i in range(len(given)))
    if receiver is node:
        node.args = args
        for each in graph.nodes:
            if isinstance(each.target, NodeHook) and each.target.node is node and each.args[1:]:
                each.update_arg(0, args)
    else:
        receiver.update_arg(1, args)
    for each in args:
        each.meta[nodes.PLUMBING] = True
    _keep(new)
    return target


def _keep(node: fx.Node) -> None:
    node.meta[nodes.PLUMBING] = True
    with node.graph.inserting_after(node):
        node.graph.call_function(guards.keep, (node,)).meta[_FOR_HOOK] = True


def _take_out(node: Any) -> None:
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
