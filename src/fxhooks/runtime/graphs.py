"""The graphs of one traced module, and the choice between them at each call."""

import sys
import traceback
import warnings

from torch import fx, nn

from fxhooks import torch_private
from fxhooks.errors import EagerFallbackWarning
from fxhooks.runtime.assumptions.check import MODEL
from fxhooks.runtime.code.generator import provenance_or_blank
from fxhooks.runtime.entry import EntryCheck, Values, stale_graph

# Keys in a traced module's __dict__
GRAPHS = "_fxhooks_graphs"
FALLBACKS = "_fxhooks_fallbacks"


class CompiledGraph:
    """A graph with its generated ``forward``, and the entry check that this begins with."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.provenance = provenance_or_blank(graph)
        self.code = graph.python_code("self")
        self.forward = torch_private.compile_forward(self.code)
        self.check = next(v for v in self.code.globals.values() if isinstance(v, EntryCheck))
        self.inputs = graph.find_nodes(op="placeholder")

    def unbind(self, values: Values) -> tuple[list[object], dict[str, object]]:
        """The arguments of a call, from the value of each parameter."""
        return self.provenance.convention.unbind(self.inputs, values)


class GraphSet:
    """Serves the calls that the first graph's entry check has turned away."""

    def __init__(self, graphs: list[fx.Graph], edited: bool) -> None:
        self.compile(graphs)
        self.pristine = None if edited else self._sources()

    def compile(self, graphs: list[fx.Graph]) -> None:
        self.compiled = [CompiledGraph(graph) for graph in graphs]
        self.compiled[0].check.serve = self.serve

    def graphs(self) -> list[fx.Graph]:
        return [each.graph for each in self.compiled]

    def _sources(self) -> list[str]:
        return [each.code.src for each in self.compiled]

    def is_edited(self) -> bool:
        return self.pristine != self._sources()

    def serve(self, gm: nn.Module, cause: str, values: Values) -> object:
        for each in self.compiled[1:]:
            if each.check.holds(gm, values):
                args, kwargs = each.unbind(values)
                return each.forward(gm, *args, **kwargs)
        if self.is_edited():
            raise stale_graph(cause)
        model = vars(gm)[MODEL]
        vars(gm)[FALLBACKS].note(model, cause)
        args, kwargs = self.compiled[0].unbind(values)
        return model.forward(*args, **kwargs)


class Fallbacks:
    """Counts the calls that the model's own ``forward`` serves, and warns once of each cause."""

    def __init__(self) -> None:
        self.count = 0
        self.causes: set[str] = set()

    def note(self, model: nn.Module, cause: str) -> None:
        self.count += 1
        if cause not in self.causes:
            warnings.warn(
                f"{type(model).__name__} was traced on the assumption that {cause}. That no "
                "longer holds, so its own forward runs instead of the graph. Trace it again.",
                EagerFallbackWarning,
                stacklevel=_callers_level(),
            )
            self.causes.add(cause)


def _callers_level() -> int:
    """The ``stacklevel`` of the user's call, above the frames of fxhooks and PyTorch."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    packages = (str(frame.f_globals.get("__name__", "torch")).partition(".")[0] for frame in frames)
    return next((i for i, name in enumerate(packages, 1) if name not in ("fxhooks", "torch")), 1)


def fallback_count(gm: nn.Module) -> int:
    """How many calls of ``gm`` have run the model's own ``forward``."""
    fallbacks = vars(gm).get(FALLBACKS)
    return fallbacks.count if fallbacks else 0
