"""Sorting what ``capture`` is asked for into modules, and nodes of a graph."""

import dataclasses
import re
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from torch import fx, nn

from fxhooks.editing.node_hooks import graphs_of, hooks_for
from fxhooks.errors import FxHooksError, HookError, UnknownNameError
from fxhooks.graph.names import resolve
from fxhooks.runtime.hooks.table import Hook
from fxhooks.runtime.module import TracedModule
from fxhooks.selection import Selector, flatten, join, select

_NUMBERED = re.compile(r"_[0-9]+$")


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
        on_end: Callable[..., object],
        skipping: Container[str],
    ) -> list[Hook]:
        """Hooks that call these functions with the node's name before their own arguments."""
        if not self._hooks:
            self._resolve()
        hooks = []
        for hook in self._hooks:
            name = join(self.path, hook.site.name)
            if name not in skipping:  # two queries may match one node
                function = partial(on_start if hook.before else on_end, name)
                hooks.append(dataclasses.replace(hook, function=function))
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
    paths: set[str] = set()
    queries = []
    for part in flatten(where):
        try:
            found = select(model, part)
        except UnknownNameError as error:
            queries.append(_query(model, str(part), error))
            continue
        paths.update(found)
        if isinstance(part, str) and _NUMBERED.search(part) and isinstance(model, fx.GraphModule):
            _warn_of_other_reading(model, part)
    return select(model, lambda path, _: path in paths), queries


def _warn_of_other_reading(gm: fx.GraphModule, path: str) -> None:
    """The resolver warns if a path such as ``ln_1`` is also the name of another node."""
    if graphs := graphs_of(gm):
        with suppress(FxHooksError):  # it may lie in a leaf, where a module's hook still fires
            resolve(graphs, path, gm)


def _query(model: nn.Module, name: str, error: UnknownNameError) -> NodeQuery:
    """Ask the outermost graph on the way to the name, as in a wrapper round a traced module."""
    for path, module in model.named_modules():
        if isinstance(module, fx.GraphModule) and name.startswith(join(path, "")):
            return NodeQuery(module, path, name.removeprefix(join(path, "")))
    raise UnknownNameError(
        f"{error} For a value between modules, trace the model with fxhooks.symbolic_trace first."
    ) from None
