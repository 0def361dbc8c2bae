"""The graphs of one traced module. ``serving.py`` chooses between them, ``growth.py`` adds more."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import fx, nn

from fxhooks.compat.module_view import ModuleView
from fxhooks.eager.hook import Hook
from fxhooks.errors import UnreachableHookWarning
from fxhooks.ir import guards
from fxhooks.ir.provenance import GraphSource
from fxhooks.runtime.compiled import CompiledGraph, Program, Standing
from fxhooks.runtime.edits import Baseline
from fxhooks.runtime.node_hooks import NodeHooks


class GraphSet:
    """Holds the graphs and the node hooks of a traced module. Its replicas share one set.

    Each graph in it has a program, and each node hook is placed in each graph. The lists are
    replaced, never changed, so a call in another thread needs no lock.

    Attributes:
        is_model: whether the graphs were made to compute what the model's own method does.
        first: the graphs that the module was made with. Users can reach and edit only these.
        code: the generated code of each of the first graphs.
        later: those that were traced on demand, continuations included.
        every: the first graphs, then the later ones.
        whole: those that a call can start in, in the order in which they are tried.
        general_first: the same, with those that take no shortcuts in front, for a compiler.
        last: the one that served the last call.
        compiler: for ``fxhooks.compile``, gives a graph's compiled program if that may run now.
    """

    def __init__(self, recipe: GraphSource | None, is_model: bool) -> None:
        self.recipe, self.is_model = recipe, is_model
        self.method: str = getattr(recipe, "method", "forward")
        self.first: list[CompiledGraph] = []
        self.code: list[fx.graph.PythonCode] = []
        self.later: list[CompiledGraph] = []
        self.hooks = NodeHooks()
        self.baseline = Baseline()
        self.compiler: Callable[[CompiledGraph, Any], Program | None] | None = None
        self.refresh()

    def refresh(self) -> None:
        """Rebuild the derived lists, after a change to the graphs or to the standing of one."""
        self.later = [each for each in self.later if each.root.standing is not Standing.GONE]
        self.hooks.graphs = self.every = [*self.first, *self.later]
        # The first graph of another mode may fit too, and must not hide a later replacement.
        leading = [each for each in self.first[:1] if each.standing is Standing.SERVING]
        order = dict.fromkeys([*leading, *self.later, *self.first])
        can_start = (Standing.SERVING, Standing.TO_RETRACE)
        self.whole = [each for each in order if each.root is each and each.standing in can_start]
        self.general_first = sorted(self.whole, key=lambda each: each.takes_shortcuts)
        self.last: CompiledGraph | None = None

    def compile(self, gm: ModuleView, graphs: list[fx.Graph]) -> None:
        """Make these the first graphs."""
        self.hide_hooks()
        first = [CompiledGraph(gm, graph, "the first trace") for graph in graphs]
        code = [each.write(gm.viewed_model(), with_hooks=False) for each in first]
        placed = self._placed_hooks()
        self.first, self.later, self.code = first, [], code
        self.baseline.compare(graphs, [each.src for each in code])
        for each in first:
            # A continuation replays the trace that made a graph, and a copy has lost that log.
            has_guards = each.graph.find_nodes(op="call_function", target=guards.guard)
            is_stuck = has_guards and each.provenance.replay is None
            if self.can_grow() and (each.provenance.is_provisional or is_stuck):
                each.standing = Standing.TO_RETRACE
            self.hooks.install(gm, each, self.hooks.all)
        self.refresh()
        for hook in placed - self._placed_hooks():
            warnings.warn(
                f"The node hook on {hook.site.name!r} no longer fires, since an edit has removed "
                "its node. Register it again, on the node that replaces it.",
                UnreachableHookWarning,
                stacklevel=4,
            )

    def _placed_hooks(self) -> set[Hook]:
        return {hook for each in self.first for hook, at in each.hooks.placed.items() if at}

    def graphs(self) -> list[fx.Graph]:
        """The first graphs, with the node hooks in them as nodes."""
        for each in self.first:
            each.hooks.show()
        return [each.graph for each in self.first]

    def hide_hooks(self) -> None:
        """Take the nodes that show the hooks out of the graphs."""
        for each in self.every:
            each.hooks.hide()

    def all_graphs(self) -> list[fx.Graph]:
        """The graphs and continuations in which names are found."""
        return [each.graph for each in self.every if each.root.standing is not Standing.GONE]

    def descriptions(self) -> list[tuple[fx.Graph, str]]:
        """Each graph that can serve calls, with why it was traced."""
        return [(each.graph, each.reason) for each in self.every if each.root in self.whole]

    def is_edited(self) -> bool:
        """Whether the graphs, node hooks aside, may differ from what the model does."""
        return not self.is_model or self.baseline.is_changed

    def watches_methods(self) -> bool:
        """Whether the model's other methods must fire node hooks, or raise on edited code."""
        return len(self.hooks.all) > 0 or self.baseline.is_changed

    def is_tentative(self) -> bool:
        """Whether node names may yet change, as no graph has been traced on real values."""
        due = Standing.TO_RETRACE
        return all(each.standing is due and each.provenance.is_provisional for each in self.whole)

    def can_grow(self) -> bool:
        has_recipe = self.recipe is not None and self.recipe.max_graphs > 1
        return has_recipe and not self.baseline.is_changed

    def mark_edited(self, modules: Iterable[str]) -> None:
        """Take note that the graphs were edited by hand before they were copied or saved."""
        self.baseline.mark_changed(modules)
        self.set_standing(self.first, Standing.SERVING)

    def set_standing(self, graphs: Iterable[CompiledGraph], standing: Standing) -> None:
        for each in graphs:
            each.standing = standing
        self.refresh()

    def cause(self, gm: nn.Module, values: tuple[object, ...]) -> str:
        """The assumption that this call breaks, in words, for a warning or an error.

        It is about an argument if one of the first graphs fits the model, and else about the model.
        """
        for each in self.first:
            broken = each.check.broken_argument(values)
            if broken is not None and each.check.broken_fact(gm) is None:
                return broken
        return self.first[0].check.broken_fact(gm) or "nothing changes"
