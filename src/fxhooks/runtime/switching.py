"""A traced module with a graph for each mode. This class's path is part of the saved format."""

from collections.abc import Mapping

from torch import fx, nn

from fxhooks.runtime.graphs import CompiledGraph
from fxhooks.runtime.module import TracedModule


class SwitchingModule(TracedModule):
    """Its first graph is for training, and its second for evaluation. ``graph`` follows the mode.

    The graphs are not the model's ``forward``, which never stands in for them.
    """

    def __init__(self, model: nn.Module, graphs: list[fx.Graph]) -> None:
        super().__init__(model, graphs, edited=True)

    @property
    def train_graph(self) -> fx.Graph:
        return self.graph_set().compiled[0].graph

    @property
    def eval_graph(self) -> fx.Graph:
        return self.graph_set().compiled[:2][-1].graph

    def _shown(self) -> CompiledGraph:
        compiled = self.graph_set().compiled
        if not self.training:
            compiled = [*compiled[1:], compiled[0]]
        return next((each for each in compiled if not each.check.broken_fact(self)), compiled[0])

    def _restore(self, model: nn.Module, graphs: list[fx.Graph], extra: Mapping) -> None:
        SwitchingModule.__init__(self, model, graphs)
