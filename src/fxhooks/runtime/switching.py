"""A traced module with a graph for each mode."""

from collections.abc import Mapping

from torch import fx, nn

from fxhooks.errors import TraceError
from fxhooks.ir.provenance import GraphSource
from fxhooks.runtime.module import TracedModule


class SwitchingModule(TracedModule):
    """Its first graph is for training, and its second for evaluation. ``graph`` follows the mode.

    The graphs are not the model's ``forward``, which never stands in for them, and the module is
    no instance of the model's class.
    """

    fx_is_instance = False

    def __init__(
        self,
        model: nn.Module,
        graphs: list[fx.Graph],
        recipe: GraphSource | None = None,
        untraced: TraceError | None = None,
    ) -> None:
        super().__init__(model, graphs, edited=True, recipe=recipe, untraced=untraced)

    @property
    def train_graph(self) -> fx.Graph:
        return self.fx_graphs()[0]

    @property
    def eval_graph(self) -> fx.Graph:
        return self.fx_graphs()[:2][-1]

    def fx_shown(self) -> int:
        """The index of the present mode's graph if that fits the model, else of any that does."""
        first = self.graph_set().first
        order = list(range(len(first)))
        if not self.training:
            order = [*order[1:], 0]
        return next((i for i in order if first[i].check.broken_fact(self) is None), order[0])

    def _restore(self, model: nn.Module, graphs: list[fx.Graph], extra: Mapping) -> None:
        SwitchingModule.__init__(self, model, graphs)
