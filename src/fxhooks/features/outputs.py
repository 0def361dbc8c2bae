"""Cutting a graph down to the requested values, which it returns safe from later writes."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from torch import fx, nn
from torch.fx.node import Argument
from torch.utils.checkpoint import checkpoint

from fxhooks.assumptions.facts import Fact
from fxhooks.codegen.generator import HookCodeGen
from fxhooks.compat.nn_internals import child_table
from fxhooks.features import sequences, taps
from fxhooks.features.locating import Feature, Locator
from fxhooks.features.pruning import consulted_paths
from fxhooks.features.requests import Request
from fxhooks.ir import call_tree, draws, guards, modes, node_ids, nodes, slices
from fxhooks.ir.memory import Memory
from fxhooks.ir.provenance import provenance_or_blank
from fxhooks.ir.traced_graph import module_ended_by
from fxhooks.objects import safe_copies, stand_ins, structures
from fxhooks.objects.patterns import Absent, Equal


class Needs(NamedTuple):
    """What a cut graph needs of its model.

    Attributes:
        essential: the graph without the side branches that stay only for their random draws. The
            extractor must own the weights that this uses, and may borrow the others.
        consulted: the modules on whose settings the graph rests, whether or not it calls them.
    """

    essential: fx.Graph
    consulted: set[str]


def cut(
    graph: fx.Graph,
    model: nn.Module,
    requests: list[Request],
    mode: bool | None = None,
    carried: Collection[node_ids.NodeId] = (),
    lacking: Collection[str] = (),
) -> Needs:
    """Make ``graph`` return a dict of the requested values, and do nothing else.

    1. Find each value's node, or else the nodes whose unseen code computes it.
    2. Slice: keep the nodes that those need, and what a continuation after a guard may need.
       Random draws before them stay too, or the same seed would give other features.
    3. Copy each value that a node of the slice, or a hook, may overwrite.
    4. Open a tap round unseen code, and erase the rest. A call that is left open is abandoned.

    Args:
        mode: the graph's mode; ``None`` if it was traced inside a call, on the model as it is.
        carried: for a continuation, the ids of the values that the stopped call hands over.
        lacking: the paths of members that the extractor has dropped.
    """
    sequences.narrow(graph)
    located = Locator(graph, model, requests)
    features, order = located.features, list(graph.nodes)[:-1]
    wanted = set(nodes.nodes_in([(each.end, each.holders, each.value) for each in features]))
    # What the stopped call has opened must be closed.
    opened = (span.start for span in call_tree.CallTree(graph).spans) if carried else ()
    wanted.update(node for node in opened if node_ids.id_of(node) in carried)
    if located.lacks_some:  # the value may lie past any later guard, or the model may raise first
        wanted.update(n for n in order if nodes.target_in(n, (guards.guard, structures.throw)))
    reached = order[: max((i for i, node in enumerate(order) if node in wanted), default=0) + 1]
    if all(each.holders for each in features if each.end is reached[-1]):
        tapped = [(each.path, each.request.site) for each in features if each.holders]
        sequences.stop_after(reached[-1], [path or site.owner for path, site in tapped if site])

    memory = Memory(graph, model)
    live = slices.needed_nodes(reached, wanted | slices.held_at_guards(reached, lacking), memory)
    is_whole = any(request.site is None for request in requests)
    side = _side_draws(reached, live, model, is_whole)
    layers = (path for node in side for path in draws.random_layers(node, model))
    essential, consulted = graph, consulted_paths(reached).union(layers)
    drawing = {node for node in side if _assume_whether_it_draws(node, model, mode)}
    if lacking:  # a borrowed weight is good enough for a guard
        results = slices.needed_nodes(reached, wanted, memory, with_checks=False)
        essential = _copy_with_only(graph, results)
    elif drawing:
        essential = _copy_with_only(graph, live)
    if drawing:
        live = slices.needed_nodes(reached, live | drawing, memory)
    protection = _Protection([node for node in reached if node in live], memory, model)
    values: Argument = {each.request.key: protection.apply(each) for each in features}
    for feature in features:
        values = _with_tap(feature, values) if feature.holders else values
    graph.output_node().args = (values,)
    call_tree.erase(graph, [n for n in order if n not in live and n.op != "placeholder"])
    known = provenance_or_blank(graph).adding(_not_in_place(graph, model))
    graph.set_codegen(HookCodeGen(known))
    return Needs(essential, consulted)


def _side_draws(
    order: list[fx.Node], live: set[fx.Node], model: nn.Module, is_whole: bool
) -> list[fx.Node]:
    """The nodes that no feature needs, but which may draw random numbers before a live node does.

    With ``is_whole`` the graph stands for a whole call of the model, so every draw counts.
    """

    def may_draw(node: fx.Node) -> bool:
        return draws.draws(node, model) is not False or bool(draws.random_layers(node, model))

    side = [node for node in order if node not in live and may_draw(node)]
    if side and not is_whole:
        last = next((n for n in reversed(order) if n in live and may_draw(n)), order[0])
        side = [node for node in side if node < last]
    return side


def _assume_whether_it_draws(node: fx.Node, model: nn.Module, mode: bool | None) -> bool:
    """Whether a node draws. Its graph now assumes the modes or the rates that decide this.

    Unseen code that no example has run is taken to draw, until the first call traces again.
    """
    known, is_drawing = provenance_or_blank(node.graph), draws.draws(node, model)
    if is_drawing is None and mode is not None and known.recipe:
        known = dataclasses.replace(known, is_provisional=True)
    for path, rates in draws.random_layers(node, model).items():
        if any(0 < rate < 1 for rate in rates.values()):
            training = model.get_submodule(path).training if mode is None else mode
            known = known.adding([Fact(path, "training", Equal(training))])
            is_drawing = training or is_drawing
        else:
            known = known.adding(Fact(path, name, Equal(rate)) for name, rate in rates.items())
    node.graph.set_codegen(HookCodeGen(known))
    return is_drawing is not False


def _copy_with_only(graph: fx.Graph, live: set[fx.Node]) -> fx.Graph:
    result = nodes.copy_graph(graph)
    twins = dict(zip(graph.nodes, result.nodes, strict=True))
    del twins[graph.output_node()]
    result.output_node().args = (None,)
    call_tree.erase(result, [twin for node, twin in twins.items() if node not in live])
    return result


def _not_in_place(graph: fx.Graph, model: nn.Module) -> Iterator[Fact]:
    """Features are only protected from the layers that work in place now, so no other may."""
    for path in dict.fromkeys(str(node.target) for node in graph.find_nodes(op="call_module")):
        layer = model.get_submodule(path)
        if vars(layer).get("inplace") is False:
            yield Fact(path, "inplace", Equal(False))
        elif not hasattr(layer, "inplace") and next(layer.parameters(), None) is None:
            yield Fact(path, "inplace", Absent())  # another activation may take its place


class _Protection:
    """Gives a feature a copy of each of its values that later code may overwrite.

    Alias analysis (``Memory``) groups the values that may share memory. If a later node writes to
    the feature's group, the copy is always made. If later nodes only read the group, a hook on one
    of them might write. The copy is then made while a module that gets the group has a hook, or
    the extractor has a node hook.

    Args:
        live: the nodes that stay in the graph, in order.
    """

    def __init__(self, live: list[fx.Node], memory: Memory, model: nn.Module) -> None:
        self._memory = memory
        self._writers: dict[object, list[fx.Node]] = defaultdict(list)
        self._readers: dict[object, list[fx.Node]] = defaultdict(list)
        for node in live:
            groups = set(map(memory.group, node.all_input_nodes))
            # Hooks on the layers inside a leaf go unseen, so such a leaf counts as writing.
            leaf = model.get_submodule(str(node.target)) if node.op == "call_module" else None
            has_layers = leaf is not None and child_table(leaf)
            for group in groups if has_layers else memory.written_by(node):
                self._writers[group].append(node)
            for group in groups:
                self._readers[group].append(node)

    def apply(self, feature: Feature) -> Argument:
        # Each value has two ids, so a continuation never takes a copy that is only made for hooks
        # in place of an unconditional one.
        steps = itertools.count(0, 2)
        return fx.map_arg(feature.value, lambda node: self._protect(node, feature, next(steps)))

    def _protect(self, node: fx.Node, feature: Feature, step: int) -> fx.Node:
        graph, group, end = node.graph, self._memory.group(node), feature.end
        writers = [each for each in self._writers[group] if each > end]
        readers = writers or [each for each in self._readers[group] if each > end]
        if not readers or node.meta.get(nodes.TENSOR) is False:
            return node
        while end.next.op == "placeholder":
            end = end.next
        # The copy comes at once, so that all later uses send their gradients through it.
        with graph.inserting_before(end.next):
            if writers:
                is_sure = any(self._memory.surely_overwrites(each, node) for each in writers)
                is_tensor = is_sure and node.meta.get(nodes.TENSOR)
                function = structures.set_aside if is_tensor else safe_copies.kept_safe
                copy = nodes.add_plumbing(graph, function, node)
            else:
                paths = dict.fromkeys(module_ended_by(n) or nodes.entered_path(n) for n in readers)
                targets = map(stand_ins.target_for, filter(None, paths))
                modules = [nodes.add_plumbing(graph, target) for target in targets]
                copy = nodes.add_plumbing(graph, safe_copies.kept_from_hooks, node, *modules)
                node.meta[nodes.HELD] = math.inf  # the other side of a later guard may write to it
        # A continuation takes the copy over by its id, or else makes it as it starts.
        while node_ids.id_of(end) is None and end.op != "root":
            end = end.prev
        node_ids.number([copy], end, feature.number, step + bool(writers))
        copy.meta[nodes.PART] = True
        return copy


def _with_tap(feature: Feature, values: Argument) -> fx.Node:
    """Open a tap round each node that holds a feature, and add what it takes to ``values``."""
    graph, holders, (key, site, _) = feature.end.graph, feature.holders, feature.request
    assert site is not None
    with graph.inserting_before(holders[0]):
        module = None if feature.path is None else nodes.add_plumbing(graph, feature.path)
        options = site.name, module, site.call != 0, site.is_from_glob
        tap = nodes.add_plumbing(graph, taps.Tap, feature.kind, *options)
    node_ids.number([tap], holders[0], feature.number)
    if feature.kind == taps.NODE:
        tap.meta[taps.SITE] = site
    for holder in holders:
        with graph.inserting_before(holder):
            context = nodes.add_plumbing(graph, taps.opened, tap)
            start = nodes.add_plumbing(graph, modes.open_mode, "context", context)
        end = call_tree.close(start, holder.next)
        node_ids.number([context, start, end], holder, feature.number, 2)
    last = feature.end
    is_reentrant = last.target is checkpoint and last.kwargs.get("use_reentrant") is not False
    with graph.inserting_before(graph.output_node()):
        reentrant = last if is_reentrant else None
        return nodes.add_plumbing(graph, taps.add_to, values, key, tap, reentrant)
