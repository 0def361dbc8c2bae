"""The outputs of an extractor's graph: the requested values, safe from later writes."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable
from typing import NamedTuple

from torch import fx, nn
from torch.fx.node import Argument

from fxhooks.errors import HookError
from fxhooks.features import taps
from fxhooks.features.requests import Request
from fxhooks.graph import attention, call_tree, slices
from fxhooks.graph.call_tree import CallTree
from fxhooks.graph.memory import Memory
from fxhooks.graph.sites import Site, index_of
from fxhooks.runtime import guards, modes, nodes, shims, structures
from fxhooks.runtime.assumptions.facts import call_override
from fxhooks.runtime.code.generator import provenance_or_blank


class Tapped(NamedTuple):
    """How to take a feature that has no node, while the nodes in ``holders`` run."""

    kind: str
    module: str | None
    holders: list[fx.Node]


@dataclasses.dataclass
class _Feature:
    number: int  # of its request, which is the same in every graph of one mode
    request: Request
    end: fx.Node  # the node after which it is complete
    value: Argument = None
    tapped: Tapped | None = None


def cut(
    graph: fx.Graph, model: nn.Module, requests: list[Request], resumed: Collection[object] = ()
) -> list[Site]:
    """Make ``graph`` return a dict of the requested values, and do nothing else.

    Args:
        resumed: for a graph that is entered midway, the serials of what the run already holds.

    Returns:
        The sites in checkpointed modules, which need a ``Delivery`` as their node hook.
    """
    found = [_find(graph, model, number, request) for number, request in enumerate(requests)]
    features = [each for each in found if each is not None]
    features.sort(key=lambda each: not each.request.is_input)
    features.sort(key=lambda each: each.end)  # nodes compare by their position
    _open_nodes(features, model)
    for feature in features:
        _read(feature)

    order, memory = list(graph.nodes)[:-1], Memory(graph, model)
    wanted = {n for each in features for n in (each.end, *nodes.nodes_in(each.value))}
    wanted.update(node for each in features if each.tapped for node in each.tapped.holders)
    # What is open must be closed, and a value that this path skips may lie past any later guard.
    # If the model raises before it has come to a value, so does the extractor.
    wanted.update(n for n in order if n.meta.get(nodes.SERIAL) in resumed and _is_opener(n))
    if len(features) < len(requests) or not requests:
        wanted.update(n for n in order if nodes.target_in(n, (guards.guard, structures.throw)))
    reached = order[: max((i for i, node in enumerate(order) if node in wanted), default=0) + 1]
    live = slices.needed_nodes(reached, wanted | slices.held_at_guards(reached), memory)

    values = {each.request.key: _protected(each, live, memory) for each in features}
    graph.output_node().args = (_with_taps(graph, features, values),)
    call_tree.erase(
        graph, [node for node in order if node not in live and node.op != "placeholder"]
    )
    delivered = (each for each in features if each.tapped and each.tapped.kind == taps.NODE)
    return [each.request.site for each in delivered if each.request.site is not None]


def _is_opener(node: fx.Node) -> bool:
    return nodes.target_in(node, nodes.OPENERS)


def _find(graph: fx.Graph, model: nn.Module, number: int, request: Request) -> _Feature | None:
    """Where a graph computes a requested value; ``None`` if it takes a path without it."""
    site = request.site
    if site is None:
        return _Feature(number, request, graph.output_node())
    node = site.locate(graph)
    if node is not None and (site.inner is None or nodes.target_in(node, attention.FUSED)):
        if site.call == -1:
            _hold_each_call(index_of(graph).calls[str(site.module)])
        is_entry = request.is_input and node.target is shims.leave
        return _Feature(number, request, node.all_input_nodes[0] if is_entry else node)
    tapped = _tapped(graph, model, request, site, node)
    if tapped is not None and tapped.holders:
        return _Feature(number, request, tapped.holders[-1], tapped=tapped)
    reason = site.kept_whole_in(graph)
    owner = "" if site.place is None else site.place.module
    if (
        reason is None
        and owner
        and owner not in index_of(graph).calls
        and slices.holders(graph, model, owner)
    ):
        reason = f"module {owner!r} is called by code that is kept whole"
    if reason is not None:
        raise HookError(
            f"The feature {site.name!r} has no node in the graph that this call needs, where "
            f"{reason}. Ask for a module's output instead."
        )
    return None


def _tapped(
    graph: fx.Graph, model: nn.Module, request: Request, site: Site, node: fx.Node | None
) -> Tapped | None:
    if site.inner is not None and node is not None:
        return Tapped(taps.WEIGHTS, site.inner.layer, [node])
    if site.module is not None:
        kind = taps.INPUT if request.is_input else taps.OUTPUT
        return Tapped(kind, site.module, slices.holders(graph, model, site.module))
    if site.place is not None and site.place in provenance_or_blank(graph).hidden.values():
        return Tapped(taps.NODE, None, slices.holders(graph, model, site.place.module))
    return None


def _hold_each_call(calls: list[fx.Node]) -> None:
    """Any call in a loop may turn out to be the last, when a guard before the next one fails."""
    for call, following in itertools.pairwise(calls):
        if nodes.SERIAL in following.meta:
            call.meta[nodes.HELD] = max(call.meta.get(nodes.HELD, 0), following.meta[nodes.SERIAL])


def _open_nodes(features: list[_Feature], model: nn.Module) -> None:
    """Give nodes of their own to attention weights, and to a leaf's inputs after its pre-hooks."""
    for feature in features:
        node, site = feature.end, feature.request.site
        if feature.tapped or site is None:
            continue
        if site.inner is not None and nodes.target_in(node, attention.FUSED):
            opened, result = attention.expose(node, site.name)
        elif feature.request.is_input and node.op == "call_module":
            if call_override(model.get_submodule(str(node.target))) is not None:
                continue
            result = CallTree.wrap(node)
            opened = result.all_input_nodes[0]
        else:
            continue
        for each in features:
            if each.tapped and node in each.tapped.holders:
                each.tapped.holders[each.tapped.holders.index(node)] = result.all_input_nodes[1]
            if each.end is node:
                is_inside = each.request.is_input or (each.request.site or site).inner is not None
                each.end = opened if is_inside and not each.tapped else result


def _read(feature: _Feature) -> None:
    node = feature.end
    if feature.tapped:
        return
    if node.op == "output":
        feature.value, feature.end = node.args[0], node.prev
    elif not feature.request.is_input:
        feature.value = node
    elif node.target is shims.enter:
        following = node.next
        with node.graph.inserting_before(following):
            feature.value = taps.as_one(*call_tree.read_arguments(node))  # type: ignore[assignment]
        feature.end = following.prev
        _number(nodes.nodes_in(feature.value), node, feature, first=1)
    else:
        feature.value = taps.as_one(node.args, dict(node.kwargs))  # type: ignore[assignment]
        feature.end = node.prev


def _protected(feature: _Feature, live: set[fx.Node], memory: Memory) -> Argument:
    """The value, with a copy of each node in it that a later node may overwrite."""
    order = list(feature.end.graph.nodes)
    later = [node for node in order[order.index(feature.end) + 1 :] if node.op != "placeholder"]
    copies: list[fx.Node] = []

    def protect(node: fx.Node) -> fx.Node:
        writers = [n for n in later if n in live and memory.group(node) in memory.written_by(n)]
        if not writers or node.meta.get(nodes.TENSOR) is False:
            return node
        # The copy comes after any guard, so that a graph which carries on from there makes its own.
        before_writer = later[: later.index(writers[0])]
        guard = next((n for n in reversed(before_writer) if n.target is guards.guard), None)
        start = later[0] if guard is None else later[later.index(guard) + 1]
        with node.graph.inserting_before(start):
            if not node.meta.get(nodes.TENSOR):
                copy = node.graph.call_function(structures.cloned, (node,))
            elif any(memory.surely_overwrites(writer, node) for writer in writers):
                copy = node.graph.call_function(structures.set_aside, (node,))
            else:
                copy = node.graph.call_method("clone", (node,))
        copies.append(copy)
        _number([copy], start, feature, first=len(copies))
        return copy

    return fx.map_arg(feature.value, protect)


def _with_taps(graph: fx.Graph, features: list[_Feature], values: Argument) -> Argument:
    """Open each tap round the nodes that hold its value, and add what it takes to the output."""
    for feature in features:
        if feature.tapped is None or feature.request.site is None:
            continue
        kind, path, holders = feature.tapped
        with graph.inserting_before(holders[0]):
            module = None if path is None else graph.create_node("get_attr", path)
            tap = graph.call_function(taps.Tap, (kind, feature.request.site.name, module))
        _number([tap], holders[0], feature, first=1)
        for holder in holders:
            with graph.inserting_before(holder):
                context = graph.call_function(taps.opened, (tap,))
                region = graph.call_function(modes.open_mode, ("context", context))
            with graph.inserting_after(holder):
                end = graph.call_function(modes.close_mode, (region,))
            _number([context, region, end], holder, feature, first=2)
        with graph.inserting_before(graph.output_node()):
            values = graph.call_function(taps.add_to, (values, feature.request.key, tap))
        _number([values], graph.output_node(), feature, first=1)
    return values


def _number(added: Iterable[fx.Node], beside: fx.Node, feature: _Feature, first: int) -> None:
    """Give new nodes serials next to a neighbour's, the same in each graph that has that one."""
    while nodes.SERIAL not in beside.meta and beside.op != "output":
        beside = beside.next
    for step, node in enumerate(added, first):
        node.meta[nodes.PLUMBING] = True
        if nodes.SERIAL in beside.meta:
            fraction = (feature.number * 2**8 + step) / 2**26
            node.meta[nodes.SERIAL] = beside.meta[nodes.SERIAL] + (
                fraction if node > beside else -fraction
            )
