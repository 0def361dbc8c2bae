"""Hooks on single values of any module: an eager model, a traced module or a stock GraphModule."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import fx, nn

from fxhooks.codegen.writer import is_hookable
from fxhooks.eager import lasting
from fxhooks.eager.hook import Hook, HookRequest
from fxhooks.errors import HookError, UnknownNameError
from fxhooks.hooks import foreign_hooks
from fxhooks.ir import attention, names, nodes, unseen
from fxhooks.ir.sites import Site
from fxhooks.ir.torchvision_names import without_number
from fxhooks.ir.traced_graph import TracedGraph
from fxhooks.objects.selection import from_the_end, glob, join
from fxhooks.runtime.module import TracedModule

HookFunction = Callable[..., object]
Names = str | Sequence[str]
# Gives the hooks for some names, from a module's graphs (none if it is eager) and the module
Resolve = Callable[[Sequence[fx.Graph], nn.Module], list[Hook]]


class NodeHookHandle:
    """Takes node hooks out again, by ``remove()`` or at the end of a ``with`` block.

    Attributes:
        names: the full names of the values that are sure to be hooked.
        candidates: the other names that a glob may reach, where no graph shows that. Each may
            itself end in a glob.
        steps: what ``remove`` calls, from the last to the first.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self.candidates: list[str] = []
        self.steps: list[Callable[[], object]] = []

    def on_removal(self, module: nn.Module, undo: Callable[[Any], object]) -> None:
        """Have ``remove`` call ``undo(module)``. The handle does not keep the module alive."""
        reference = weakref.ref(module)
        self.steps.append(lambda: reference() is None or undo(reference()))

    def remove(self) -> None:
        while self.steps:
            self.steps.pop()()

    @contextlib.contextmanager
    def removed_on_error(self) -> Iterator[None]:
        """For adding several hooks, all or none."""
        try:
            yield
        except BaseException:
            self.remove()
            raise

    def __enter__(self) -> "NodeHookHandle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def register_node_hook(
    gm: nn.Module, name: Names, hook: HookFunction, *, with_kwargs: bool = False
) -> NodeHookHandle:
    """Call ``hook(node, args, output)`` after a node. A result other than None replaces the output.

    ``node.meta["name"]`` is the value's full name. On a traced module the hook holds in every
    graph, and wherever the model's own code runs in place of one.

    Args:
        gm: an eager model, or a GraphModule, whoever traced it.
        name: a name from ``summary``, a module's path, a glob, the name of an FX node, or a list.
        hook: runs after the hooks that the node already has.
        with_kwargs: whether to call ``hook(node, args, kwargs, output)``.

    Raises:
        UnknownNameError: a name matches nothing.
        HookError: what it names has no value that a hook could be given.
    """
    return _register(gm, name, hook, False, with_kwargs)


def register_node_pre_hook(
    gm: nn.Module, name: Names, hook: HookFunction, *, with_kwargs: bool = False
) -> NodeHookHandle:
    """Call ``hook(node, args)`` before a node. A result other than None replaces the arguments.

    With ``with_kwargs`` the call is ``hook(node, args, kwargs)``, and it may return ``(args,
    kwargs)``. The other arguments are those of ``register_node_hook``.
    """
    return _register(gm, name, hook, True, with_kwargs)


def _register(
    model: nn.Module, where: Names, hook: HookFunction, before: bool, with_kwargs: bool
) -> NodeHookHandle:
    if not callable(hook):
        raise TypeError(
            f"The hook for node {where!r} must be callable, not a {type(hook).__name__}."
        )

    def resolver(_: str, queries: list[str]) -> Resolve:
        return functools.partial(hooks_for, queries, hook, before, with_kwargs=with_kwargs)

    handle = NodeHookHandle()
    with handle.removed_on_error():
        add_by_name(model, where, resolver, handle)
    return handle


def add_by_name(
    model: nn.Module,
    where: Names,
    resolver: Callable[[str, list[str]], Resolve],
    handle: NodeHookHandle,
    optional: bool = False,
) -> None:
    """Add the hooks of some names, for ``handle`` to remove.

    Args:
        resolver: is given a module's path, and the names relative to that module. The module is
            the model, or a GraphModule inside it.
        optional: whether the hooks only observe, so that it is no error if one is never reached.
    """
    parts, errors = _by_graph_module(model, _as_list(model, where)), []
    for path, queries in parts.items():
        are_globs = ["*" in each for each in queries]
        request = HookRequest(resolver(path, queries), optional, any(are_globs))
        try:
            hooks = _add(unseen.module_at(model, path), request, handle)
        except UnknownNameError as error:
            errors.append(error)  # a glob need not match in each part
            if not all(are_globs):
                raise
            continue
        for site in {hook.site.name: hook.site for hook in hooks}.values():
            (handle.candidates if site.is_from_glob else handle.names).append(join(path, site.name))
    if len(errors) == len(parts):
        raise errors[0]


def _as_list(model: nn.Module, where: Names) -> list[str]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"A {type(model).__name__} has no nodes. Pass an nn.Module.")
    queries = list(where) if isinstance(where, list | tuple) else [where]
    for name in queries:
        if not isinstance(name, str):
            hint = f" Pass its name, {name.name!r}." if isinstance(name, fx.Node) else ""
            raise TypeError(f"A node is named by a string, not by a {type(name).__name__}.{hint}")
    if not queries:
        raise ValueError("The list of names is empty, so the hook would never fire.")
    return queries  # type: ignore[return-value]


def _by_graph_module(model: nn.Module, queries: list[str]) -> dict[str, list[str]]:
    """Hand each name to the outermost GraphModule on its way, as in a wrapper round one.

    If ``inner`` is one, ``inner.fc`` gives ``{"inner": ["fc"]}``. A glob may match on both sides,
    so ``**.add`` gives ``{"inner": ["**.add"], "": ["**.add"]}``.
    """
    if isinstance(model, fx.GraphModule):
        return {"": queries}
    found: dict[str, list[str]] = {}
    for query in (from_the_end(model, each) for each in queries):
        steps = query.split(".")
        paths = dict(model.named_modules()) if "*" in query else nodes.prefixes([query]) - {query}
        inner = [p for p in paths if isinstance(unseen.module_at(model, p), fx.GraphModule)]
        for path in (each for each in inner if len(nodes.prefixes([each]) & set(inner)) == 1):
            for end in range(1, len(steps) + 1):
                rest = ["**"] * steps[end - 1].endswith("**") + steps[end:]
                if rest and glob(".".join(steps[:end])).fullmatch(path):
                    found.setdefault(path, []).append(".".join(rest))
                    break
        if "*" in query or not inner:
            found.setdefault("", []).append(query)
    return found


def _add(module: Any, request: HookRequest, handle: NodeHookHandle) -> list[Hook]:
    """Resolve a request in one module, and add its hooks.

    A traced module keeps the request itself if a later graph may give it further hooks.
    """
    if isinstance(module, TracedModule) and (request.is_glob or module.graph_set().is_tentative()):
        module.graph_set().hooks.add_request(module, request, graphs_of(module))
        handle.on_removal(module, lambda gm: gm.graph_set().hooks.remove_request(gm, request))
        return request.hooks
    if isinstance(module, fx.GraphModule):
        with foreign_hooks.unwatched(module):
            hooks = request.resolve(graphs_of(module), module)
    else:
        hooks = request.resolve([], module)
    add_hooks(module, hooks, handle)
    return hooks


def add_hooks(
    module: nn.Module, hooks: Iterable[Hook], handle: NodeHookHandle | None = None
) -> NodeHookHandle:
    """Add hooks whose sites are known, with one handle and at most one compilation."""
    hooks, handle = list(hooks), handle or NodeHookHandle()
    if isinstance(module, TracedModule):
        module.graph_set().hooks.add(module, hooks)
        handle.on_removal(module, lambda gm: gm.graph_set().hooks.remove(gm, hooks))
    elif isinstance(module, fx.GraphModule):
        handle.on_removal(module, foreign_hooks.insert(module, hooks))
    else:
        lasting.add(module, hooks)
        handle.on_removal(module, lambda root: lasting.remove(root, hooks))
    return handle


def graphs_of(gm: fx.GraphModule) -> list[fx.Graph]:
    """The graphs to resolve names in. A module that is traced at its first call has none yet."""
    if isinstance(gm, TracedModule):
        return gm.graph_set().all_graphs()
    return foreign_hooks.held_graphs(gm)


def hooks_for(
    where: Names,
    function: HookFunction,
    before: bool,
    graphs: Sequence[fx.Graph],
    root: nn.Module,
    with_kwargs: bool = False,
) -> list[Hook]:
    """One hook for each site that the names stand for. Saved modules refer to this function."""
    hooks: dict[str, Hook] = {}
    for name in [where] if isinstance(where, str) else where:
        sites = names.resolve(graphs, name, root, isinstance(root, TracedModule))
        problems = [why_not_hookable(site, before, graphs) for site in sites]
        if all(problems):  # a glob may well match some that cannot take the hook
            raise HookError(problems[0])
        for site, problem in zip(sites, problems, strict=True):
            if problem is None:
                hooks.setdefault(site.name, Hook(site, function, before, with_kwargs=with_kwargs))
    return list(hooks.values())


def why_not_hookable(site: Site, before: bool, graphs: Sequence[fx.Graph]) -> str | None:
    """The message for a site that cannot take a hook, or with ``before`` a pre-hook."""
    is_part = site.is_bare and without_number(site.ending) in attention.PARTS
    if before and (is_part or site.inner is not None):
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
    if before and site.module != site.name and site.name in TracedGraph.of(node.graph).dissolved:
        return (
            f"Module {site.name!r} has no node of its own in this graph. Name one of its nodes, or "
            "give the graph its module boundaries with fxhooks.attach(gm, model)."
        )
    return None
