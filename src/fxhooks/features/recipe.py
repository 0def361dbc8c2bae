"""How an extractor traces further graphs: its model is made whole, traced, and the graph cut."""

import dataclasses
import weakref
from collections import Counter
from collections.abc import Callable, Mapping

from torch import fx, nn

from fxhooks.assumptions.facts import Fact
from fxhooks.codegen.generator import HookCodeGen
from fxhooks.features import requests
from fxhooks.features.outputs import Resumed, cut
from fxhooks.features.remainder import Remainder
from fxhooks.features.requests import Request, Wanted
from fxhooks.ir import call_tree, nodes
from fxhooks.ir.call_tree import CallTree
from fxhooks.ir.node_ids import NodeId
from fxhooks.ir.provenance import Attribute, GraphSource, provenance_or_blank
from fxhooks.ir.sites import Site
from fxhooks.ir.traced_graph import module_ended_by
from fxhooks.objects import structures
from fxhooks.objects.patterns import Absent, Equal, find_module
from fxhooks.tracing.options import Until


@dataclasses.dataclass
class ExtractorRecipe:
    """A ``GraphSource`` for a pruned model, whose graphs return features.

    Each trace runs on the pruned model completed with stand-ins, and stops at the last feature.
    The graph is then cut, and the pruned model gets back any dropped member that the graph uses.

    Attributes:
        whole: the recipe of the model before it was pruned.
        wanted: the names that were asked for, in each mode.
        found: their sites, in each mode that has had a graph.
        follows_root: whether a graph is only for the root's mode in which it was traced.
        deliver: is given the sites that need a node hook in a new graph.
    """

    whole: GraphSource
    remainder: Remainder
    wanted: dict[bool, Wanted]
    found: dict[bool, list[Request]]
    follows_root: bool
    deliver: "weakref.WeakMethod[Callable[[list[Site]], None]] | None" = None

    @property
    def max_graphs(self) -> int:
        return self.whole.max_graphs

    @property
    def method(self) -> str:
        return getattr(self.whole, "method", "forward")

    def trace(
        self,
        model: nn.Module,
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
        live: frozenset[Attribute] = frozenset(),
        until: Until | None = None,
    ) -> fx.Graph:
        completed = self.remainder.completed(model)
        graph = self.whole.trace(completed, args, kwargs, live, self._until(model))
        return self._finish(graph, model, completed)

    def trace_on(
        self,
        model: nn.Module,
        graph: fx.Graph,
        point: fx.Node,
        values: Mapping[NodeId, object],
        until: Until | None = None,
    ) -> fx.Graph:
        completed = self.remainder.completed(model)
        following = self.whole.trace_on(completed, graph, point, values, self._until(model))
        return self._finish(following, model, completed, Resumed.at(point, values))

    def keeping_whole(self, paths: frozenset[str]) -> "ExtractorRecipe":
        """A module that has lost members cannot run whole, so it stays open."""
        whole = self.whole.keeping_whole(paths - self.remainder.copies())
        return dataclasses.replace(self, whole=whole)

    def trace_for_leaving(
        self, model: nn.Module, graph: fx.Graph, until: Until | None = None
    ) -> fx.Graph:
        completed = self.remainder.completed(model)
        general = self.whole.trace_for_leaving(completed, graph, self._until(model))
        return self._finish(general, model, completed)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "deliver": None}

    def _until(self, model: nn.Module) -> Until | None:
        """Ends a trace at the last feature. What follows, such as a head, may not fit the input."""
        if model.training not in self.found:
            return None
        return _HasAll([request.site for request in self.found[model.training]])

    def _finish(
        self,
        graph: fx.Graph,
        model: nn.Module,
        completed: nn.Module,
        resumed: Resumed | None = None,
    ) -> fx.Graph:
        mode = model.training
        for span in CallTree(graph).open_at(graph.output_node()):  # the trace has stopped early
            call_tree.close(span.start, graph.output_node())
        raises = graph.find_nodes(op="call_function", target=structures.throw)
        if mode not in self.found and not raises:
            self.found[mode] = requests.resolve(graph, completed, self.wanted[mode], mode)
        lacking = self.remainder.lacking(model)
        unseen = cut(graph, completed, self.found.get(mode, []), resumed, lacking)
        self.remainder.put_back(model, graph)
        if self.deliver is not None and (deliver := self.deliver()) is not None:
            deliver(unseen)

        def is_about_pruned_model(fact: Fact) -> bool:
            owner = find_module(model, fact.path)
            return owner is not None and fact.holds(owner, model)

        assume(graph, model, is_about_pruned_model, mode if self.follows_root else None)
        return graph


class _HasAll:
    """The ``until`` of a trace: called with each node, and true once all the sites have come."""

    def __init__(self, sites: list[Site | None]) -> None:
        # The model's output never comes, nor does a module's last call.
        self._all = {site and (site.place or (site.module, site.call)) for site in sites}
        self._pending: set[object] = set()
        self._graph: fx.Graph | None = None
        self._calls: Counter[str] = Counter()

    def __call__(self, node: fx.Node) -> bool:
        if node.graph is not self._graph:  # the tracer has begun another pass
            self._graph, self._pending, self._calls = node.graph, set(self._all), Counter()
        if nodes.PLACE in node.meta:
            self._pending.discard(node.meta[nodes.PLACE])
        if (ended := module_ended_by(node)) is not None:
            self._pending.discard((ended, self._calls[ended]))
            self._calls[ended] += 1
        return not self._pending


def assume(
    graph: fx.Graph, model: nn.Module, applies: Callable[[Fact], bool], mode: bool | None
) -> None:
    """Keep the assumptions of a cut graph that apply, and add those that its features rest on."""
    facts = [] if mode is None else [Fact("", "training", Equal(mode))]
    # Features are only protected from the layers that work in place now.
    for path in dict.fromkeys(str(node.target) for node in graph.find_nodes(op="call_module")):
        layer = model.get_submodule(path)
        if vars(layer).get("inplace") is False:
            facts.append(Fact(path, "inplace", Equal(False)))
        elif not hasattr(layer, "inplace") and not any(True for _ in layer.parameters()):
            facts.append(Fact(path, "inplace", Absent()))  # another activation may take its place
    graph.set_codegen(HookCodeGen(provenance_or_blank(graph).keeping(applies).adding(facts)))
