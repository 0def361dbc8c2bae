"""Hooks on single nodes of any GraphModule."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence

from torch import fx, nn

from fxhooks.editing import foreign_hooks
from fxhooks.errors import HookError
from fxhooks.graph import names
from fxhooks.graph.sites import Site, index_of
from fxhooks.runtime.code.writer import is_hookable
from fxhooks.runtime.hooks.table import Hook, Request
from fxhooks.runtime.module import TracedModule

HookFunction = Callable[..., object]


class NodeHookHandle:
    """Takes a node hook out again, by ``remove()`` or at the end of a ``with`` block."""

    def __init__(self, gm: fx.GraphModule, undo: Callable[..., None]) -> None:
        self._gm = weakref.ref(gm)
        self._undo: Callable[..., None] | None = undo

    def remove(self) -> None:
        gm, undo, self._undo = self._gm(), self._undo, None
        if gm is not None and undo is not None:
            undo(gm)

    def __enter__(self) -> "NodeHookHandle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def register_node_hook(gm: fx.GraphModule, name: str, hook: HookFunction) -> NodeHookHandle:
    """Call ``hook(node, args, output)`` after a node. A result other than None replaces the output.

    On a traced module the hook holds in every graph, also in those that are traced later.

    Args:
        gm: a GraphModule, whoever traced it. Its graph shows the hook until that is removed.
        name: a name from ``summary``, a module's path, a glob, or the name of an FX node.
        hook: runs after the hooks that the node already has.

    Raises:
        UnknownNameError: the name matches nothing.
        HookError: what it names has no value that a hook could be given.
    """
    return _register(gm, name, hook, before=False)


def register_node_pre_hook(gm: fx.GraphModule, name: str, hook: HookFunction) -> NodeHookHandle:
    """Call ``hook(node, args)`` before a node. A result other than None replaces the arguments.

    The arguments are those of ``register_node_hook``.
    """
    return _register(gm, name, hook, before=True)


def _register(gm: fx.GraphModule, name: str, hook: HookFunction, before: bool) -> NodeHookHandle:
    if not isinstance(gm, fx.GraphModule):
        raise TypeError(
            f"A {type(gm).__name__} has no nodes. Trace it first, with fxhooks.symbolic_trace."
        )
    if not isinstance(name, str):
        hint = f" Pass its name, {name.name!r}." if isinstance(name, fx.Node) else ""
        raise TypeError(f"A node is named by a string, not by a {type(name).__name__}.{hint}")
    if not callable(hook):
        raise TypeError(
            f"The hook for node {name!r} must be callable, not a {type(hook).__name__}."
        )
    if isinstance(gm, TracedModule) and not gm.graph_set().first:
        request = Request(functools.partial(hooks_for, name, hook, before))
        gm.graph_set().requests.append(request)
        return NodeHookHandle(gm, functools.partial(_withdraw, request))
    with foreign_hooks.unwatched(gm):
        hooks = hooks_for(name, hook, before, graphs_of(gm), gm)
    return add_hooks(gm, hooks)


def graphs_of(gm: fx.GraphModule) -> list[fx.Graph]:
    """The graphs to resolve names in. A module that is traced at its first call has none yet."""
    if isinstance(gm, TracedModule):
        return gm.graph_set().all_graphs()
    return foreign_hooks.graphs_of(gm)


def hooks_for(
    name: str, function: HookFunction, before: bool, graphs: Sequence[fx.Graph], root: nn.Module
) -> list[Hook]:
    """One hook for each site that a name stands for. Saved modules refer to this function."""
    sites = names.resolve(graphs, name, root)
    problems = [_problem(site, before, graphs) for site in sites]
    if all(problems):  # a glob may well match some that cannot take the hook
        raise HookError(problems[0])
    fitting = (site for site, problem in zip(sites, problems, strict=True) if problem is None)
    return [Hook(site, function, before) for site in fitting]


def _problem(site: Site, before: bool, graphs: Sequence[fx.Graph]) -> str | None:
    if before and site.inner is not None:
        return f"{site.name!r} has no arguments. Use register_node_hook instead."
    node = next(filter(None, map(site.locate, graphs)), None)
    if node is None:
        return None
    if not is_hookable(node):
        return (
            f"Node {node.name!r} has no value to hook. Hook the node that it takes its value "
            "from, or put a forward hook on the module."
        )
    if before and node.op in ("placeholder", "get_attr"):
        return f"Node {node.name!r} has no arguments. Use register_node_hook instead."
    if before and site.module != site.name and site.name in index_of(node.graph).dissolved:
        return (
            f"Module {site.name!r} has no node of its own in this graph. Name one of its nodes, or "
            "give the graph its module boundaries with fxhooks.attach(gm, model)."
        )
    return None


def add_hooks(gm: fx.GraphModule, hooks: Iterable[Hook]) -> NodeHookHandle:
    """Add hooks whose sites are known, with one handle and at most one compilation."""
    hooks = list(hooks)
    if not isinstance(gm, TracedModule):
        return NodeHookHandle(gm, foreign_hooks.insert(gm, hooks))
    gm.graph_set().add_hooks(gm, hooks)
    return NodeHookHandle(gm, lambda module: module.graph_set().remove_hooks(module, hooks))


def _withdraw(request: Request, gm: TracedModule) -> None:
    graph_set = gm.graph_set()
    graph_set.requests = [each for each in graph_set.requests if each is not request]
    graph_set.remove_hooks(gm, request.hooks)
