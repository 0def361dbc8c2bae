"""How an extractor traces further graphs: its model is made whole, traced, and the graph cut."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx, nn

from fxhooks.assumptions.facts import Fact
from fxhooks.codegen.generator import HookCodeGen
from fxhooks.features import requests
from fxhooks.features.outputs import cut
from fxhooks.features.remainder import Remainder
from fxhooks.features.sources import mode_facts
from fxhooks.ir import call_tree, nodes
from fxhooks.ir.provenance import GraphSource, provenance_or_blank
from fxhooks.ir.traced_graph import module_ended_by
from fxhooks.objects import structures
from fxhooks.objects.patterns import Equal


@dataclasses.dataclass
class ExtractorRecipe:
    """A ``GraphSource`` for a pruned model, whose graphs return features.

    Each trace runs on the pruned model completed with stand-ins, and stops at the last feature.
    The graph is then cut, and the pruned model gets back any dropped member that the graph uses.

    Attributes:
        whole: the recipe of the model before it was pruned. It is given each method's arguments.
        wanted: the names that were asked for, in each mode.
        found: their sites, in each mode that has had a graph.
        follows_root: whether a graph is only for the root's mode in which it was traced.
    """

    whole: GraphSource
    remainder: Remainder
    wanted: dict[bool, requests.Wanted]
    found: dict[bool, list[requests.Request]]
    follows_root: bool

    @property
    def max_graphs(self) -> int:
        return self.whole.max_graphs

    @property
    def method(self) -> str:
        return getattr(self.whole, "method", "forward")

    def trace(self, model: nn.Module, *args: Any, **options: Any) -> fx.Graph:
        return self._trace(self.whole.trace, model, args, options)

    def trace_for_leaving(self, model: nn.Module, *args: Any, **options: Any) -> fx.Graph:
        return self._trace(self.whole.trace_for_leaving, model, args, options)

    def trace_on(self, model: nn.Module, *args: Any, **options: Any) -> fx.Graph:
        *_, carried = args
        return self._trace(self.whole.trace_on, model, args, options, carried)

    def keeping_whole(self, paths: frozenset[str]) -> "ExtractorRecipe":
        """A module that has lost members cannot run whole, so it stays open."""
        whole = self.whole.keeping_whole(paths - self.remainder.copies())
        return dataclasses.replace(self, whole=whole)

    def _trace(
        self, trace: Callable, model: nn.Module, args: tuple, options: dict, carried: Mapping = {}
    ) -> fx.Graph:
        whole, mode = self.remainder.completed(model), model.training
        # What follows the last feature, such as a head, may not fit the input.
        until = _HasAll(self.found[mode]) if mode in self.found else None
        graph = trace(whole, *args, **options | {"until": until})
        for span in call_tree.CallTree(graph).open_at(graph.output_node()):
            call_tree.close(span.start, graph.output_node())
        raises = graph.find_nodes(op="call_function", target=structures.throw)
        if mode not in self.found and not raises:
            self.found[mode] = requests.resolve(graph, whole, self.wanted[mode], mode)
        lacking = {path for path, _, _ in self.remainder.missing(model)}
        needs = cut(graph, whole, self.found.get(mode, []), None, carried, lacking)
        self.remainder.put_back(model, graph, needs.essential)
        assume(graph, lambda fact: fact.holds_in(model), mode, self.follows_root)
        return graph


class _HasAll:
    """The ``until`` of a trace: called with each node, and true once all the features have come."""

    def __init__(self, found: list[requests.Request]) -> None:
        # The model's output never comes, nor does a module's last call.
        self._all = {site and (site.place or (site.module, site.call)) for _, site, _ in found}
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
    graph: fx.Graph, applies: Callable[[Fact], bool], mode: bool, follows_root: bool
) -> None:
    """Keep the assumptions of a cut graph that still apply, and perhaps add the root's mode.

    The root's mode also takes the place of those of dropped modules. One of those may have chosen
    a constant, and no other assumption would tell the graphs of the two modes apart.
    """
    known, modes = provenance_or_blank(graph).keeping(applies), mode_facts(graph)
    if follows_root or (modes and not any(map(applies, modes))):
        known = known.adding([Fact("", "training", Equal(mode))])
    graph.set_codegen(HookCodeGen(known))


def tell_modes_apart(graphs: list[fx.Graph]) -> None:
    """If the graphs for training and evaluation assume no modes, let each assume the root's."""
    if len(graphs) > 1 and not any(map(mode_facts, graphs[:2])):
        assume(graphs[0], lambda _: True, mode=True, follows_root=True)
        assume(graphs[1], lambda _: True, mode=False, follows_root=True)
