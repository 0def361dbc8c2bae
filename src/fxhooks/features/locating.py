"""Where one graph computes each requested value: at a node, or inside code that it runs whole."""

import dataclasses
import functools
import itertools
from collections import Counter
from typing import Any

from torch import fx, nn
from torch.fx.node import Argument
from torch.utils.checkpoint import checkpoint

from fxhooks.assumptions.facts import call_override
from fxhooks.errors import TraceError
from fxhooks.features import attention_parts, taps
from fxhooks.features.requests import Request, same_values
from fxhooks.ir import attention, call_tree, names, node_ids, nodes, slices
from fxhooks.ir.sites import Site
from fxhooks.ir.torchvision_names import without_number
from fxhooks.ir.traced_graph import TracedGraph
from fxhooks.objects.patterns import find_module


@dataclasses.dataclass
class Feature:
    """A request as one graph answers it: by ``value``, or by a tap (see ``taps.py``).

    Attributes:
        number: that of its request, which is the same in every graph of one mode.
        end: the node after which it is complete.
        holders: if it has no node, those whose unseen code may compute it.
        kind: what the tap takes.
        path: the module from which it takes that.
    """

    number: int
    request: Request
    end: fx.Node
    value: Argument = None
    holders: list[fx.Node] = dataclasses.field(default_factory=list)
    kind: str = taps.NODE
    path: str | None = None


class Locator:
    """Finds the features of one graph, and adds the nodes that some of them need.

    | Request | In the graph |
    |---|---|
    | A node, a module's output, the model's output | That node |
    | A module's inputs | New nodes that read them after the pre-hooks |
    | A part of an attention that is a function | New nodes in place of that function |
    | A weight that only unseen code reads | A new node that reads it |
    | Any other value in unseen code | A tap |

    Attributes:
        features: in the order in which they are complete.
        lacks_some: whether the graph takes a path that skips a requested value.
    """

    def __init__(self, graph: fx.Graph, model: nn.Module, requests: list[Request]) -> None:
        self._graph, self._model = graph, model
        requests = [each for request in requests for each in self._with_nodes(request)]
        self.features = list(filter(None, itertools.starmap(self._find, enumerate(requests))))
        self.features.sort(key=lambda each: not each.request.is_input)
        self.features.sort(key=lambda each: each.end)  # nodes compare by their position
        self.lacks_some = len(self.features) < len(requests) or not requests
        self._open_nodes()
        for feature in self.features:
            if not feature.holders:
                _read(feature)

    @functools.cached_property
    def _callers(self) -> slices.Callers:
        return slices.Callers(self._graph, self._model)

    @functools.cached_property
    def _path_counts(self) -> Counter[nn.Module | None]:
        return Counter(each for _, each in self._model.named_modules(remove_duplicate=False))

    @functools.cached_property
    def _weights(self) -> dict[str, str]:
        """The path of each weight, by the name that FX gives to a node that reads it."""
        paths = (path for path, _ in self._model.named_parameters(remove_duplicate=False))
        return {fx.Graph().create_node("get_attr", path).name: path for path in paths}

    def _with_nodes(self, request: Request) -> list[Request]:
        """A value that lay in unseen code when it was asked for may have a node in this graph."""
        site, graph, model = request.site, self._graph, self._model
        if site is None or site.locate(graph) is not None:
            return [request]
        if site.inner is not None:
            return [request._replace(site=names.named_sites(graph, model).get(site.name, site))]
        found = [each for each, _ in names.nodes_for(site, graph, model)]
        if site.is_bare and not (found or site.is_from_glob or self._holders(site)):
            taps.warn_of_missing(site.name)
        keys = (each.name if "*" in site.name else request.key for each in found)
        return list(map(Request, keys, found)) or [request]

    def _find(self, number: int, request: Request) -> Feature | None:
        graph, site = self._graph, request.site
        if site is None:
            return Feature(number, request, graph.output_node())
        for alike in same_values(self._model, site, request.is_input):
            node = alike.locate(graph)
            if node is not None and (alike.inner is None or self._has_parts_to_show(node)):
                if alike.call == -1:
                    _hold_each_call(TracedGraph.of(graph).calls[str(alike.module)])
                return Feature(number, request, nodes.start_of(node) if request.is_input else node)
            holders, kind, path = self._tap_for(alike, node, request.is_input)
            if holders and kind == taps.NODE and (weight := self._weight_at(site)):
                with graph.inserting_before(holders[0]):
                    return Feature(number, request, nodes.add_plumbing(graph, weight))
            if holders:
                return Feature(number, request, holders[-1], None, holders, kind, path)
        if any(_lies_in(place, site.place) for place in TracedGraph.of(graph).by_place):
            raise TraceError(
                f"The feature {site.name!r} is the result of a function that was kept whole for "
                "lack of examples, and this graph opens. Give example inputs, and name one of its "
                "nodes."
            )
        return None

    def _has_parts_to_show(self, node: fx.Node) -> bool:
        is_fused = nodes.target_in(node, attention.FUSED)
        return is_fused or attention_parts.is_softmax(node, self._model)

    def _weight_at(self, site: Site) -> str | None:
        name = site.name.rpartition(".")[2]
        found = self._weights.get(name) or self._weights.get(without_number(name))
        return None if site.address or site.is_bare or site.inner else found

    def _tap_for(
        self, site: Site, node: fx.Node | None, is_input: bool
    ) -> tuple[list[fx.Node], str, str | None]:
        """The ``holders``, the ``kind`` and the ``path`` of a feature that has no node."""
        if site.inner is not None and node is not None:
            return [node], site.inner.part, site.inner.layer if node.op == "call_module" else None
        # A module hook sees every call, whoever makes it. It can only tell the first and the last.
        path = site.module
        has_one_path = path is not None and self._path_counts[find_module(self._model, path)] == 1
        if path is not None and (is_input or (has_one_path and site.call in (0, -1))):
            return self._callers.of(path), taps.INPUT if is_input else taps.OUTPUT, path
        return self._holders(site), taps.NODE, None

    def _holders(self, site: Site) -> list[fx.Node]:
        """The nodes that may call the site's module, or that run a part of its own code."""

        def may_compute(node: fx.Node) -> bool:
            place: Any = node.meta.get(nodes.PLACE)
            is_inside = not site.place or node.target is checkpoint or _lies_in(site.place, place)
            return node.op == "call_module" or (place.module == site.owner and is_inside)

        own = filter(may_compute, names.holders(self._graph, site.owner))
        return sorted({*own, *(self._callers.of(site.owner) if site.owner else ())})

    def _open_nodes(self) -> None:
        """Give nodes to the parts of attentions, and to a leaf's inputs after its pre-hooks."""
        held = {node for each in self.features for node in each.holders}
        placed = [each for each in self.features if not each.holders]
        values = [each for each in placed if not each.request.is_input]
        located = {each.request.site: each.end for each in values if each.request.site}
        exposed, wrapped = attention_parts.expose(located, self._model), dict[fx.Node, fx.Node]()
        for each in placed:
            site, leaf = each.request.site, each.end
            if not each.request.is_input:
                each.end = wrapped.get(leaf) or (exposed[site] if site else leaf)
            elif leaf in held:  # it stays one call, for the tap of another feature
                each.holders, each.kind, each.path = [leaf], taps.INPUT, str(leaf.target)
            elif leaf.op == "call_module" and not self._has_own_call(str(leaf.target)):
                wrapped[leaf] = wrapped.get(leaf) or call_tree.CallTree.wrap(leaf)
                each.end = nodes.start_of(wrapped[leaf])

    def _has_own_call(self, path: str) -> bool:
        return call_override(self._model.get_submodule(path)) is not None


def _read(feature: Feature) -> None:
    """Set the value of a feature that has a node, and move its end to where that is complete."""
    node, following = feature.end, feature.end.next
    if node.op == "output":
        feature.value, feature.end = node.args[0], node.prev
    elif not feature.request.is_input:
        feature.value = node
    elif nodes.starts_call(node):
        with node.graph.inserting_before(following):
            feature.value = taps.as_one(*call_tree.read_arguments(node))
        feature.end = following.prev
        node_ids.number(nodes.nodes_in(feature.value), node, feature.number)
    else:
        feature.value, feature.end = taps.as_one(node.args, dict(node.kwargs)), node.prev


def _hold_each_call(calls: list[fx.Node]) -> None:
    """Any call in a loop may turn out to be the last, when a guard before the next one fails."""
    for call, following in itertools.pairwise(calls):
        if nodes.SERIAL in following.meta:
            call.meta[nodes.HELD] = max(call.meta.get(nodes.HELD, 0), following.meta[nodes.SERIAL])


def _lies_in(place: nodes.Place | None, call: nodes.Place | None) -> bool:
    """Whether an operation is part of the function that is called at another place."""
    if place is None or call is None or place[:2] != call[:2]:
        return False
    inner, outer = (each.chain if isinstance(each.chain, tuple) else () for each in (place, call))
    return len(inner) > len(outer) > 0 and inner[: len(outer) - 1] == outer[:-1]
