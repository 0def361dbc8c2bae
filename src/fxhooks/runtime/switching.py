"""A traced module with several graphs, such as one for training and one for evaluation."""

from typing import Any

from torch import fx, nn

from fxhooks.runtime.entry import EntryCheck, stale_graph
from fxhooks.runtime.module import TracedModule
from fxhooks.torch_private import CODE, GRAPH

_VARIANTS = "_fxhooks_variants"


class SwitchingModule(TracedModule):
    """Runs the first of its graphs whose assumptions hold. None is ever the model's ``forward``.

    The first graph is the one for training, and the second the one for evaluation.
    """

    def __init__(self, model: nn.Module, graphs: list[fx.Graph]) -> None:
        super().__init__(model, fx.Graph(), edited=True)
        # Each graph is compiled once, by a view of its own.
        vars(self)[_VARIANTS] = [TracedModule(model, graph, edited=True) for graph in graphs]
        self.fx_select()

    def fx_variants(self) -> list[TracedModule]:
        return vars(self).get(_VARIANTS, [])

    @property
    def train_graph(self) -> fx.Graph:
        return self.fx_variants()[0].graph

    @property
    def eval_graph(self) -> fx.Graph:
        return self.fx_variants()[:2][-1].graph

    def fx_select(self) -> None:
        """Show the graph that suits the model as it is now."""
        variants = self.fx_variants()
        if not self.training:
            variants = [*variants[1:], variants[0]]
        fitting = (each for each in variants if _check_of(each).broken_fact(self) is None)
        chosen = next(fitting, variants[0])
        vars(self).update({key: vars(chosen)[key] for key in (GRAPH, CODE)})
        type(self).forward = type(chosen).forward

    @property
    def graph(self) -> fx.Graph:
        if self.fx_variants():
            self.fx_select()
        return vars(self)[GRAPH]

    @graph.setter
    def graph(self, graph: fx.Graph) -> None:
        if not self.fx_variants():
            TracedModule.graph.fset(self, graph)  # type: ignore[attr-defined]
            return
        shown = self.graph
        next(each for each in self.fx_variants() if each.graph is shown).graph = graph
        self.fx_select()

    def recompile(self) -> Any:
        if not self.fx_variants():
            return super().recompile()
        shown = self.graph
        compiled = {id(each.graph): each.recompile() for each in self.fx_variants()}
        self.fx_select()
        return compiled[id(shown)]

    def train(self, mode: bool = True) -> Any:
        super().train(mode)
        self.fx_select()
        return self

    def serve_without_graph(self, check: EntryCheck, cause: str, values: tuple[Any, ...]) -> Any:
        for variant in self.fx_variants():
            other = _check_of(variant)
            if other is not check and other.holds(self, values):
                args, kwargs = variant.fx_unbind(values)
                return type(variant).forward(self, *args, **kwargs)
        raise stale_graph(cause)

    def _graphs(self) -> list[fx.Graph]:
        return [variant.graph for variant in self.fx_variants()]

    def _restore(self, model: nn.Module, graphs: list[fx.Graph], extra: dict[str, Any]) -> None:
        SwitchingModule.__init__(self, model, graphs)


def _check_of(gm: TracedModule) -> EntryCheck:
    namespace = type(gm).forward.__globals__
    return next(value for value in namespace.values() if isinstance(value, EntryCheck))
