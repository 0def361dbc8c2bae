"""``observe``: module hooks and node hooks under one interface, for fxhooks' own tools."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import fx, nn

from fxhooks.compat.recording import hook_calls
from fxhooks.eager.hook import Hook
from fxhooks.hooks.node_hooks import NodeHookHandle, add_by_name, why_not_hookable
from fxhooks.ir import names, nodes, unseen
from fxhooks.ir.sites import Site
from fxhooks.objects.selection import join
from fxhooks.runtime.module import TracedModule

Observer = Callable[..., object] | None

EVERY_VALUE = ("**",)
"""For ``values``: each value that is not a module's output. A plain ``"**"`` matches modules."""


def observe(
    model: nn.Module,
    on_start: Observer,
    on_end: Observer,
    *,
    modules: Mapping[str, nn.Module] = {},
    values: Sequence[str] = (),
) -> NodeHookHandle:
    """Show two functions each call of some modules, and each computation of some values.

    Both are given a name and a *subject*, which is the module, or the node of the value. Hooks on
    values that are added here are neither copied nor saved, and need not be reached.

    Args:
        on_start: is called as ``on_start(name, subject, args, kwargs)``, and may return other
            ``(args, kwargs)``. A value that has no arguments, such as an input, has no start.
        on_end: is called as ``on_end(name, subject, args, kwargs, output)``, and may return
            another output.
        modules: by the name to report for each.
        values: names and globs in ``model``, or ``EVERY_VALUE``.

    Raises:
        UnknownNameError: one of ``values`` matches nothing.
    """

    def resolve(
        path: str, queries: list[str], graphs: Sequence[fx.Graph], root: nn.Module
    ) -> list[Hook]:
        find = _every_site if values is EVERY_VALUE else partial(_named_sites, queries)
        return [
            Hook(site, partial(_report, observer, path), before, optional=True, with_kwargs=True)
            for site in find(graphs, root)
            for observer, before in ((on_end, False), (on_start, True))
            if observer is not None and why_not_hookable(site, before, graphs) is None
        ]

    handle = NodeHookHandle()
    with handle.removed_on_error():
        for name, module in modules.items():
            start, end = on_start and partial(on_start, name), on_end and partial(on_end, name)
            handle.steps.append(hook_calls(module, start, end, with_kwargs=True).remove)
        if values:
            add_by_name(model, values, lambda *where: partial(resolve, *where), handle, True)
    return handle


def _report(observer: Callable[..., object], path: str, node: fx.Node, *call: object) -> object:
    return observer(join(path, node.meta[nodes.FULL_NAME]), node, *call)


def _named_sites(queries: list[str], graphs: Sequence[fx.Graph], root: nn.Module) -> list[Site]:
    """Names may overlap, and a site then counts once."""
    with_unseen = isinstance(root, TracedModule)
    found = (site for each in queries for site in names.resolve(graphs, each, root, with_unseen))
    return list({site.name: site for site in found}.values())


def _every_site(graphs: Sequence[fx.Graph], root: nn.Module) -> list[Site]:
    later = (names.added_sites(graphs[: end + 1], root) for end in range(len(graphs)))
    found = [site for table in later for site in table.values() if not names.is_path(site)]
    if isinstance(root, TracedModule) or not graphs:
        found += names.only_unseen(graphs, unseen.operations(root, "**"), root)
    return found
