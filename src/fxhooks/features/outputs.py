"""The outputs of an extractor's graph: the requested values, safe from later writes."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from torch import fx, nn
from torch.fx.node import Argument
from torch.utils.checkpoint import checkpoint

from fxhooks.assumptions.facts import call_override
from fxhooks.errors import TraceError
from fxhooks.features import attention_parts, sequences, taps
from fxhooks.features.requests import Request, same_values
from fxhooks.ir import attention, call_tree, guards, modes, names, node_ids, nodes, slices
from fxhooks.ir.call_tree import CallTree
from fxhooks.ir.memory import Memory
from fxhooks.ir.node_ids import NodeId, id_of
from fxhooks.ir.sites import Site
from fxhooks.ir.traced_graph import TracedGraph, module_ended_by
from fxhooks.objects import safe_copies, stand_ins, structures
from fxhooks.objects.patterns import find_module

_COPY_OF = "fxhooks_copy_of"  # a key of Node.meta: which value of which request a node sets aside


class Resumed(NamedTuple):
    """Where a run enters a graph midway, after a guard of an earlier graph has missed.

    Attributes:
        open: the ids of the calls and regions that the run has opened, and so must close.
        branch: the id of the first node that has not run.
        copies: the ids of the features that the run has set aside already.
    """

    open: frozenset[object] = frozenset()
    branch: NodeId = node_ids.from_serial(0)
    copies: Mapping[object, NodeId | None] = {}

    @classmethod
    def at(cls, point: fx.Node, values: Mapping[NodeId, object]) -> "Resumed":
        spans = CallTree(point.graph).spans
        opened = (span.start for span in spans if span.end and span.start <= point <= span.end)
        branch = point.meta.get(nodes.BRANCH, point.meta.get(nodes.SERIAL, 0) + 1)
        held = (node for node in point.graph.nodes if id_of(node) in values)
        copies = {node.meta[_COPY_OF]: id_of(node) for node in held if _COPY_OF in node.meta}
        return cls(
            frozenset(filter(None, map(id_of, opened))), node_ids.from_serial(branch), copies
        )


class Tapped(NamedTuple):
    """How to take a feature that has no node, while the nodes in ``holders`` run."""

    kind: str
    module: str | None
    holders: list[fx.Node]


@dataclasses.dataclass
class _Feature:
    """A request as one graph answers it: by ``value``, or by a tap."""

    number: int  # of its request, which is the same in every graph of one mode
    request: Request
    end: fx.Node  # the node after which it is complete
    value: Argument = None
    tapped: Tapped | None = None

    @property
    def site(self) -> Site:
        assert self.request.site is not None
        return self.request.site

    @property
    def module(self) -> str:
        """The path of the module whose call computes it."""
        return (self.tapped and self.tapped.module) or self.site.owner


def cut(
    graph: fx.Graph,
    model: nn.Module,
    requests: list[Request],
    resumed: Resumed | None = None,
    lacking: Collection[str] = (),
) -> list[Site]:
    """Make ``graph`` return a dict of the requested values, and do nothing else.

    1. Find each value's node, or else the nodes whose unseen code computes it.
    2. Slice: keep the nodes that those need, and what a continuation after a guard may need.
    3. Copy each value that a node of the slice, or a hook, may overwrite.
    4. Open a tap round unseen code, and erase the rest. A call that is left open is abandoned.

    Args:
        lacking: the paths of members that the extractor has dropped.

    Returns:
        The sites without a node that need a ``Delivery`` as their node hook.
    """
    resumed = resumed or Resumed()
    sequences.narrow(graph)
    requests = [each for request in requests for each in _with_nodes(graph, model, request)]
    found = [_find(graph, model, number, request) for number, request in enumerate(requests)]
    features = [each for each in found if each is not None]
    features.sort(key=lambda each: not each.request.is_input)
    features.sort(key=lambda each: each.end)  # nodes compare by their position
    _open_nodes(features, model)
    for feature in features:
        _read(feature)

    order = list(graph.nodes)[:-1]
    wanted = {n for each in features for n in (each.end, *nodes.nodes_in(each.value))}
    wanted.update(node for each in features if each.tapped for node in each.tapped.holders)
    # What is open must be closed, and a value that this path skips may lie past any later guard.
    # If the model raises before it has come to a value, so does the extractor.
    wanted.update(n for n in order if id_of(n) in resumed.open)
    if len(features) < len(requests) or not requests:
        wanted.update(n for n in order if nodes.target_in(n, (guards.guard, structures.throw)))
    reached = order[: max((i for i, node in enumerate(order) if node in wanted), default=0) + 1]
    if all(each.tapped for each in features if each.end is reached[-1]):
        sequences.stop_after(reached[-1], [each.module for each in features if each.tapped])
    memory = Memory(graph, model)
    live = slices.needed_nodes(reached, wanted | slices.held_at_guards(reached, lacking), memory)

    protection = _Protection([node for node in reached if node in live], memory, resumed)
    values = {each.request.key: protection.apply(each) for each in features}
    graph.output_node().args = (_with_taps(graph, features, values),)
    call_tree.erase(
        graph, [node for node in order if node not in live and node.op != "placeholder"]
    )
    delivered = (each for each in features if each.tapped and each.tapped.kind == taps.NODE)
    return [each.request.site for each in delivered if each.request.site is not None]


def _with_nodes(graph: fx.Graph, model: nn.Module, request: Request) -> list[Request]:
    """The requests that stand for ``request`` in this graph.

    A value that lay in a leaf or a whole function when it was asked for may have a node here.
    """
    site = request.site
    if site is None or site.locate(graph) is not None:
        return [request]
    if site.inner is not None:
        return [request._replace(site=names.named_sites(graph, model).get(site.name, site))]
    found = [each for each, _ in names.nodes_for(site, graph, model)]
    if site.is_bare and not (found or site.is_from_glob or _holders(graph, model, site)):
        taps.warn_of_missing(site.name)
    keys = (each.name if "*" in site.name else request.key for each in found)
    return list(map(Request, keys, found)) or [request]


def _find(graph: fx.Graph, model: nn.Module, number: int, request: Request) -> _Feature | None:
    """Where a graph computes a requested value; ``None`` if it takes a path without it."""
    site = request.site
    if site is None:
        return _Feature(number, request, graph.output_node())
    paths = [None] if site.module is None else same_values(model, site.module, request.is_input)
    for path in paths:
        alike = site if path == site.module else Site(site.name, path, -1)
        node = alike.locate(graph)
        if node is not None and (alike.inner is None or _can_expose(node, model)):
            if alike.call == -1:
                _hold_each_call(TracedGraph.of(graph).calls[str(path)])
            is_entry = request.is_input and nodes.finishes_call(node)
            return _Feature(number, request, node.all_input_nodes[0] if is_entry else node)
        tapped = _tapped(graph, model, request, alike, node)
        if tapped.holders:
            return _Feature(number, request, tapped.holders[-1], tapped=tapped)
    if any(_lies_in(place, site.place) for place in TracedGraph.of(graph).by_place):
        raise TraceError(
            f"The feature {site.name!r} is the result of a function that was kept whole for lack "
            "of examples, and this graph opens. Give example inputs, and name one of its nodes."
        )
    return None


def _can_expose(node: fx.Node, model: nn.Module) -> bool:
    return nodes.target_in(node, attention.FUSED) or attention_parts.is_softmax(node, model)


def _lies_in(place: nodes.Place | None, call: nodes.Place | None) -> bool:
    """Whether an operation is part of the function that is called at another place."""
    if place is None or call is None or place[:2] != call[:2]:
        return False
    inner, outer = (each.chain if isinstance(each.chain, tuple) else () for each in (place, call))
    return len(inner) > len(outer) > 0 and inner[: len(outer) - 1] == outer[:-1]


def _tapped(
    graph: fx.Graph, model: nn.Module, request: Request, site: Site, node: fx.Node | None
) -> Tapped:
    if site.inner is not None and node is not None:
        return Tapped(site.inner.part, site.inner.layer, [node])
    if site.module is not None and (request.is_input or _is_any_call(model, site)):
        kind = taps.INPUT if request.is_input else taps.OUTPUT
        return Tapped(kind, site.module, slices.holders(graph, model, site.module))
    return Tapped(taps.NODE, None, _holders(graph, model, site))


def _is_any_call(model: nn.Module, site: Site) -> bool:
    """Whether a site is a module's first or last call, whoever makes it, as a module hook sees."""
    module = find_module(model, str(site.module))
    paths = (path for path, each in model.named_modules(remove_duplicate=False) if each is module)
    return site.call in (0, -1) and len(list(itertools.islice(paths, 2))) == 1


def _holders(graph: fx.Graph, model: nn.Module, site: Site) -> list[fx.Node]:
    """The nodes whose unseen code may compute a value."""
    owner = site.owner
    found = slices.holders(graph, model, owner) if owner else []
    for node in names.holders(graph, owner):
        if node.op == "call_module" or (
            node.meta[nodes.PLACE].module == owner
            and (
                site.place is None
                or nodes.function_round(site.place, node)
                or node.target is checkpoint
            )
        ):
            found.append(node)
    return sorted(set(found))


def _hold_each_call(calls: list[fx.Node]) -> None:
    """Any call in a loop may turn out to be the last, when a guard before the next one fails."""
    for call, following in itertools.pairwise(calls):
        if nodes.SERIAL in following.meta:
            call.meta[nodes.HELD] = max(call.meta.get(nodes.HELD, 0), following.meta[nodes.SERIAL])


def _open_nodes(features: list[_Feature], model: nn.Module) -> None:
    """Give nodes of their own to parts of attention, and to a leaf's inputs after its pre-hooks."""
    placed = [each for each in features if each.request.site and not each.tapped]
    values = {each.site: each.end for each in placed if not each.request.is_input}
    values = attention_parts.expose(values, model)
    for feature in placed:
        feature.end = feature.end if feature.request.is_input else values[feature.site]
    for node in dict.fromkeys(each.end for each in placed if each.request.is_input):
        if node.op != "call_module" or call_override(model.get_submodule(str(node.target))):
            continue
        end = CallTree.wrap(node)
        start, work = end.all_input_nodes
        for each in features:
            if each.tapped and node in each.tapped.holders:
                each.tapped.holders[each.tapped.holders.index(node)] = work
            if each.end is node:
                each.end = start if each.request.is_input and not each.tapped else end


def _read(feature: _Feature) -> None:
    node = feature.end
    if feature.tapped:
        return
    if node.op == "output":
        feature.value, feature.end = node.args[0], node.prev
    elif not feature.request.is_input:
        feature.value = node
    elif nodes.starts_call(node):
        following = node.next
        with node.graph.inserting_before(following):
            feature.value = taps.as_one(*call_tree.read_arguments(node))  # type: ignore[assignment]
        feature.end = following.prev
        _number(nodes.nodes_in(feature.value), node, feature, first=1)
    else:
        feature.value = taps.as_one(node.args, dict(node.kwargs))  # type: ignore[assignment]
        feature.end = node.prev


class _Protection:
    """Gives a feature a copy of each of its values that a later node may overwrite.

    Alias analysis (``Memory``) groups the values that may share memory. If a later node writes to
    the feature's group, the copy is always made. If the group only reaches later calls of modules,
    the copy is made only while one of those modules has a hook, which might write.

    Args:
        live: the nodes that stay in the graph, in order.
    """

    def __init__(self, live: list[fx.Node], memory: Memory, resumed: Resumed) -> None:
        self._memory, self._resumed = memory, resumed
        self._writers: dict[object, list[fx.Node]] = defaultdict(list)
        self._calls: dict[object, list[fx.Node]] = defaultdict(list)  # whose hooks see a group
        for node in live:
            for group in memory.written_by(node):
                self._writers[group].append(node)
            if node.op == "call_module" or nodes.is_shim(node):
                for group in set(map(memory.group, node.all_input_nodes)):
                    self._calls[group].append(node)

    def apply(self, feature: _Feature) -> Argument:
        count = itertools.count(1)
        return fx.map_arg(feature.value, lambda node: self._protect(node, feature, next(count)))

    def _protect(self, node: fx.Node, feature: _Feature, index: int) -> fx.Node:
        group = self._memory.group(node)
        writers = [each for each in self._writers[group] if each > feature.end]
        calls = [each for each in self._calls[group] if each > feature.end]
        if not (writers or calls) or node.meta.get(nodes.TENSOR) is False:
            return node
        function: Callable[..., object] = (
            safe_copies.kept_safe if writers else safe_copies.kept_from_hooks
        )
        is_sure = any(self._memory.surely_overwrites(writer, node) for writer in writers)
        if is_sure and node.meta.get(nodes.TENSOR):
            function = structures.set_aside
        purpose = feature.number, index, id_of(node), bool(writers)
        if not writers:  # the other side of a later guard may write to it, and need a real copy
            node.meta[nodes.HELD] = math.inf

        # The copy comes at once, so that all later uses send their gradients through it. But a run
        # that enters midway cannot go back: unless it has made the copy, it does so as it enters.
        near = max(_id_before(feature.end), self._resumed.branch)
        key = self._resumed.copies.get(purpose) or node_ids.beside(
            near, True, feature.number, index
        )
        with node.graph.inserting_before(_place_for(key[0], feature.end)):
            paths = dict.fromkeys(module_ended_by(n) or nodes.entered_path(n) for n in calls)
            targets = [] if writers else [stand_ins.target_for(str(path)) for path in paths]
            modules = [node.graph.create_node("get_attr", target) for target in targets]
            copy = node.graph.call_function(function, (node, *modules))
        for each in modules:
            each.meta[nodes.PLUMBING] = True
        copy.meta = {nodes.PLUMBING: True, nodes.ADDED_ID: key, _COPY_OF: purpose}
        return copy


def _place_for(serial: int, earliest: fx.Node) -> fx.Node:
    """The first node from this serial on that follows ``earliest``, or the plumbing before it."""
    last, node = earliest, earliest.next
    while node.op != "output":
        key = id_of(node)
        if node.op == "placeholder" or (key and key < node_ids.from_serial(serial)):
            last = node
        elif key:
            break
        node = node.next
    return last.next


def _id_before(node: fx.Node) -> NodeId:
    while not id_of(node) and node.op != "root":
        node = node.prev
    return id_of(node) or node_ids.NO_ID


def _with_taps(graph: fx.Graph, features: list[_Feature], values: Argument) -> Argument:
    """Open each tap round the nodes that hold its value, and add what it takes to the output."""
    for feature in features:
        if feature.tapped is None or feature.request.site is None:
            continue
        site, (kind, path, holders) = feature.site, feature.tapped
        with graph.inserting_before(holders[0]):
            module = None if path is None else graph.create_node("get_attr", path)
            tap = graph.call_function(
                taps.Tap, (kind, site.name, module, site.call != 0, site.is_from_glob)
            )
        _number([tap], holders[0], feature, first=1)
        for holder in holders:
            with graph.inserting_before(holder):
                context = graph.call_function(taps.opened, (tap,))
                region = graph.call_function(modes.open_mode, ("context", context))
            with graph.inserting_after(holder):
                end = graph.call_function(modes.close_mode, (region,))
            _number([context, region, end], holder, feature, first=2)
        with graph.inserting_before(graph.output_node()):
            last = holders[-1]
            is_reentrant = (
                last.target is checkpoint and last.kwargs.get("use_reentrant") is not False
            )
            given = (values, feature.request.key, tap, *([last] if is_reentrant else []))
            values = graph.call_function(taps.add_to, given)
        _number([values], graph.output_node(), feature, first=1)
    return values


def _number(added: list[fx.Node], beside: fx.Node, feature: _Feature, first: int) -> None:
    """Mark new nodes as plumbing, with ids next to that of the nearest node that has one."""
    while not id_of(beside) and beside.op != "output":
        beside = beside.next
    node_ids.number(added, beside, feature.number, first)
    for node in added:
        node.meta[nodes.PLUMBING] = True
