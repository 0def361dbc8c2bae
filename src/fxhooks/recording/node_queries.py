"""Sorting what ``capture`` is asked for into modules, and nodes of a graph."""

import dataclasses
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from torch import fx, nn

from fxhooks.editing.node_hooks import graphs_of, hooks_for
from fxhooks.errors import HookError, UnknownNameError, suggest
from fxhooks.graph.names import warn_of_other_reading
from fxhooks.runtime.hooks.table import Hook
from fxhooks.runtime.module import TracedModule
from fxhooks.selection import Selector, flatten, glob, join, select


class NodeQuery:
    """A name or a glob of nodes, in the GraphModule ``gm`` that the model holds at ``path``."""

    def __init__(self, gm: fx.GraphModule, path: str, query: str) -> None:
        self.gm, self.path, self.query = gm, path, query
        self._hooks: list[Hook] = []
        if graphs_of(gm):  # otherwise it is traced at its first call
            self._resolve()

    def names(self) -> list[str]:
        return [join(self.path, hook.site.name) for hook in self._hooks if not hook.before]

    def hooks(
        self,
        on_start: Callable[..., object],
        on_keywords: Callable[..., object],
        on_end: Callable[..., object],
        skipping: Container[str],
    ) -> list[Hook]:
        """Hooks that call these functions with the node's name before their own arguments."""
        if not self._hooks:
            self._resolve()
        hooks = []
        for hook in self._hooks:
            name = join(self.path, hook.site.name)
            if name in skipping:  # two queries may match one node
                continue
            function = partial(on_start if hook.before else on_end, name)
            hooks.append(dataclasses.replace(hook, function=function))
            if hook.before:
                hooks.append(Hook.on_keywords(hook.site, partial(on_keywords, name)))
        return hooks

    def _resolve(self) -> None:
        graphs = graphs_of(self.gm)
        hooks = hooks_for(self.query, _placeholder, False, graphs, self.gm)
        with suppress(HookError):  # an input, a parameter or attention weights: no arguments
            hooks += hooks_for(self.query, _placeholder, True, graphs, self.gm)
        self._hooks = hooks


def _placeholder() -> None:
    """Stands for the function of a hook, which each call of the captured function brings."""


@contextmanager
def on_new_graphs(gm: fx.GraphModule, listener: Callable[[fx.Graph], None]) -> Iterator[None]:
    """Call ``listener`` with each graph that ``gm`` traces, in time to hook it before it runs."""
    listeners = gm.graph_set().listeners if isinstance(gm, TracedModule) else []
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


def sort_targets(model: nn.Module, where: Selector) -> tuple[dict[str, nn.Module], list[NodeQuery]]:
    """The modules that ``where`` selects, and a query for each string in it that matches none."""
    modules = dict(model.named_modules(remove_duplicate=False))
    paths: set[str] = set()
    queries = []
    for part in flatten(where):
        if not isinstance(part, str):
            paths.update(select(model, part))
        elif part in modules:
            paths.add(part)
            for graph in graphs_of(model)[:1] if isinstance(model, fx.GraphModule) else ():
                warn_of_other_reading(graph, part)
        elif found := list(filter(glob(part).fullmatch, filter(None, modules))):
            paths.update(found)
        else:
            queries.append(_query(modules, part))
    return {path: module for path, module in modules.items() if path in paths}, queries


def _query(modules: dict[str, nn.Module], name: str) -> NodeQuery:
    """Ask the outermost graph on the way to the name, as in a wrapper round a traced module."""
    for path, module in modules.items():
        if isinstance(module, fx.GraphModule) and name.startswith(join(path, "")):
            return NodeQuery(module, path, name.removeprefix(join(path, "")))
    raise UnknownNameError(
        f"No module of {type(modules['']).__name__} matches {name!r}. {suggest(name, modules)} "
        "For a value between modules, trace the model with fxhooks.symbolic_trace first."
    )
