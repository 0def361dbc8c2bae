"""All that the tracer knows about a graph, beyond its nodes."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from torch import fx, nn

from fxhooks.assumptions.facts import Assumptions, Fact
from fxhooks.compat import fx_internals
from fxhooks.ir.node_ids import NodeId
from fxhooks.ir.signature import Convention

Attribute = tuple[str, str]  # a module's path, and the name of one of its attributes


class GraphSource(Protocol):
    """How to trace further graphs of a model. Each method that traces may raise ``TraceError``.

    ``tracing/recipe.py`` and ``features/recipe.py`` implement it. This folder cannot import them.
    """

    @property
    def max_graphs(self) -> int: ...

    def trace(
        self,
        model: nn.Module,
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
        live: frozenset[Attribute] = frozenset(),
        until: Callable[[fx.Node], bool] | None = None,
    ) -> fx.Graph:
        """A graph for this call, which reads the numbers in ``live`` and does not assume them.

        The trace may end early, with calls left open, once ``until`` has been true of a node.
        """

    def trace_on(
        self,
        model: nn.Module,
        graph: fx.Graph,
        point: fx.Node,
        values: Mapping[NodeId, object],
        until: Callable[[fx.Node], bool] | None = None,
    ) -> fx.Graph:
        """A graph that is ``graph`` up to the guard or shim that missed, and then fits this call.

        ``values`` holds what the missed run has computed, by the id of its node.
        """

    def trace_for_leaving(
        self, model: nn.Module, graph: fx.Graph, until: Callable[[fx.Node], bool] | None = None
    ) -> fx.Graph:
        """A graph for the calls of ``graph``, in which the model is told that it is compiled."""

    def keeping_whole(self, paths: frozenset[str]) -> "GraphSource":
        """The same options, with the modules at these paths as leaves too."""


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What a graph assumes, what it keeps whole, and how to trace more graphs like it.

    The graph's code generator carries it, so that it follows the graph into FX's copies.
    """

    assumptions: Assumptions = dataclasses.field(default_factory=Assumptions)
    convention: Convention = dataclasses.field(default_factory=Convention)
    leaves: dict[str, str] = dataclasses.field(default_factory=dict)  # reasons, by path
    functions: dict[str, str] = dataclasses.field(default_factory=dict)  # kept whole, with reasons
    written: frozenset[Attribute] = frozenset()  # the attributes that the graph assigns to
    branches_on_data: bool = False  # the examples' values decided a branch; never saved
    # The trace had to guess, or to keep code whole, for want of real values. A traced module
    # replaces such a graph at the first call that it would serve.
    is_provisional: bool = False
    recipe: GraphSource | None = None  # None if no further graph may be traced
    replay: object = None  # what trace_on needs of the trace that made the graph; never saved

    def adding(self, facts: Iterable[Fact]) -> "Provenance":
        assumptions = dataclasses.replace(self.assumptions, facts=(*facts, *self.assumptions.facts))
        return dataclasses.replace(self, assumptions=assumptions)

    def keeping(self, wanted: Callable[[Fact], bool]) -> "Provenance":
        return dataclasses.replace(self, assumptions=self.assumptions.keeping(wanted))


def provenance_or_blank(graph: fx.Graph) -> Provenance:
    """The graph's provenance; for a graph from another tracer, an empty one."""
    return provenance_of(graph) or Provenance()


def provenance_of(graph: fx.Graph) -> Provenance | None:
    """``None`` for another tracer's graph. It is on the code generator, which FX's copies keep."""
    found = getattr(fx_internals.codegen_of(graph), "provenance", None)
    return found if isinstance(found, Provenance) else None
