"""The graph that ``strip``, ``transform`` or ``split`` takes out of a traced module.

A traced module has a graph for each kind of call, and traces another when none fits. A *leaving*
graph cannot, so it must be as general as possible:

1. ``own_graph``: of the module's graphs, the best that fits the model's mode and attributes.
2. ``general_graph``: unless that was edited, it is traced again (see ``graph_for_leaving``).
3. ``graphs_for_other_modes`` gives its counterparts. ``split`` keeps them all. ``leaving_graph``
   makes one graph of two that differ only in constants.
"""

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fxhooks.codegen.entry import EntryCheck
from fxhooks.codegen.generator import HookCodeGen
from fxhooks.codegen.retracing import is_mode, is_mode_fact
from fxhooks.compat import fx_internals
from fxhooks.errors import GuardError, HookError, TraceError
from fxhooks.ir import guards, nodes
from fxhooks.ir.call_tree import CallTree
from fxhooks.ir.provenance import provenance_or_blank
from fxhooks.objects import patterns, structures
from fxhooks.objects.copies import own_forward_of
from fxhooks.objects.selection import join
from fxhooks.runtime.api import graph_for_leaving
from fxhooks.runtime.module import TracedModule
from fxhooks.tracing.recipe import Recipe


def own_graph(gm: TracedModule) -> fx.Graph:
    """The module's best graph for the model as it is now. If none fits, its best one anyway."""
    graphs = _whole_graphs(gm)
    return next((each for each in graphs if fits(each, gm)), graphs[0])


def general_graph(gm: TracedModule, verb: str, opens_hooked: bool = False) -> fx.Graph:
    """The most general graph for the model as it is now. It may be one of the module's own.

    Args:
        verb: what the user has asked for, for the error.
        opens_hooked: whether to trace through the modules that are leaves only for their hooks.

    Raises:
        GuardError: no graph fits, and none can be traced.
    """
    model, graph = gm.viewed_model(), own_graph(gm)
    if own_forward_of(model) is not None and not fits(graph, gm):
        raise HookError(
            f"Cannot {verb} {type(gm).__name__}: its model has node hooks of its own, which no "
            "graph fires. Remove them, and register them on the traced module."
        )
    if not gm.graph_set().is_edited():
        graph = _without_hooked_leaves(graph, gm) if opens_hooked else graph
        graph = graph_for_leaving(model, graph) or graph
    require_fit(graph, gm, verb)
    return graph


def graphs_for_other_modes(gm: TracedModule, graph: fx.Graph) -> Iterator[fx.Graph]:
    """Graphs for the same calls as ``graph``, one for each other choice of modes, on demand."""
    model, seen = gm.viewed_model(), [assumed_modes(graph)]
    modes = () if gm.graph_set().is_edited() else (not model.training, model.training)
    traced = filter(None, (graph_for_leaving(model, graph, mode) for mode in modes))
    arguments = provenance_or_blank(graph).assumptions.arguments
    for other in itertools.chain(traced, _whole_graphs(gm)) if seen[0] else ():
        rest = provenance_or_blank(other).assumptions.keeping(lambda f: not is_mode_fact(f))
        is_new = assumed_modes(other) not in seen and rest.arguments == arguments
        if is_new and EntryCheck(rest, []).broken_fact(gm) is None:
            seen.append(assumed_modes(other))
            yield other


def leaving_graph(
    gm: TracedModule, verb: str, for_pass: Callable[[fx.Graph], None] | None = None
) -> fx.Graph:
    """A copy of the general graph, without node hooks, which serves both modes if it can.

    Args:
        for_pass: edits the graph of each mode before the two are compared. With it, the modules
            that are leaves only for their hooks are traced through.
    """

    def prepared(graph: fx.Graph) -> fx.Graph:
        graph = nodes.copy_graph(graph)
        nodes.use_stand_ins(graph)
        if for_pass is not None:
            for_pass(graph)
        return graph

    graph = general_graph(gm, verb, opens_hooked=for_pass is not None)
    result = prepared(graph)
    for other in graphs_for_other_modes(gm, graph) if assumed_modes(result) else ():
        if _merge_modes(result, prepared(other)):
            break
    return result


def fits(graph: fx.Graph, gm: fx.GraphModule) -> bool:
    """Whether all that a graph assumes of the model and its surroundings holds now."""
    return _broken_fact(graph, gm) is None


def _broken_fact(graph: fx.Graph, gm: fx.GraphModule) -> str | None:
    return EntryCheck(provenance_or_blank(graph).assumptions, []).broken_fact(gm)


def require_fit(graph: fx.Graph, gm: fx.GraphModule, verb: str) -> None:
    if (cause := _broken_fact(graph, gm)) is not None:
        advice = "Put that back, or trace the model again as it is now"
        if isinstance(gm, TracedModule) and not gm.graph_set().is_edited():
            advice = "Call it once as it is now, which traces a graph for that"
        raise GuardError(
            f"Cannot {verb} {type(gm).__name__}: its graph assumes that {cause}, which no longer "
            f"holds. {advice}."
        )


def _whole_graphs(gm: TracedModule) -> list[fx.Graph]:
    """The graphs that a call can start in, the most useful first."""
    shown, graph_set = gm.graph, gm.graph_set()
    graph_set.hide_hooks()
    whole = [each.graph for each in (*graph_set.first, *graph_set.later) if each.resumption is None]
    whole.sort(key=lambda each: (provenance_or_blank(each).is_provisional, each is not shown))
    if not (graph_set.is_model or graph_set.baseline.is_changed):
        # An extractor shows torchvision's graph, but the usual call leaves optional inputs out.
        whole.sort(key=lambda each: provenance_or_blank(each).assumptions.takes_shortcuts)
        whole.sort(key=takes_optional_input)
    return whole


def takes_optional_input(graph: fx.Graph) -> bool:
    """Whether a graph that was traced without examples takes a ``mask=None`` as given."""
    arguments = provenance_or_blank(graph).assumptions.arguments
    optional = [node for node in graph.find_nodes(op="placeholder") if node.args == (None,)]
    guessed = (node for node in optional if "tensor_meta" not in node.meta)
    return any(arguments.get(n.target) in (patterns.PRESENT, patterns.TENSOR) for n in guessed)


def _without_hooked_leaves(graph: fx.Graph, gm: TracedModule) -> fx.Graph:
    """A trace through the modules that are leaves only for their hooks, or else ``graph``."""
    known = provenance_or_blank(graph)
    if isinstance(known.recipe, Recipe) and not known.recipe.hooked.isdisjoint(known.leaves):
        recipe = dataclasses.replace(known.recipe, hooked=frozenset(), max_graphs=2)
        with contextlib.suppress(TraceError):
            opened = recipe.trace_for_leaving(gm.viewed_model(), graph)
            # The made-up data may have led down a branch that the user's inputs never take.
            if not (provenance_or_blank(opened).branches_on_data and fits(graph, gm)):
                return opened
    return graph


def assumed_modes(graph: fx.Graph) -> dict[str, Any]:
    """The mode that the graph assumes of each module, by path."""
    facts = filter(is_mode_fact, provenance_or_blank(graph).assumptions.facts)
    return {fact.path: fact.pattern.value for fact in facts}  # type: ignore[attr-defined]


def _merge_modes(graph: fx.Graph, other: fx.Graph) -> bool:
    """Make ``graph`` serve the mode of ``other`` too, if that is possible, and say whether it was.

    For ``p = 0.1 if self.training else 0.0`` in module ``attn``::

        graph:   y = dropout(x, 0.0)      # assumes that attn.training is False
        other:   y = dropout(x, 0.1)      # assumes that it is True
        merged:  y = dropout(x, [0.0, 0.1][int(attn.training)])

    Each constant that differs is taken to follow the mode of the innermost module round its node,
    among the modules whose assumed mode differs. That is certain if each of those modules gets a
    constant, and none lies inside another. Otherwise two traces cannot tell whose mode a constant
    follows, so guards are added which require that those modules switch together.
    """
    known, others = provenance_or_blank(graph), provenance_or_blank(other).assumptions
    modes, other_modes = assumed_modes(graph), assumed_modes(other)
    switched = [path for path in modes if modes[path] != other_modes.get(path)]
    is_same_call = known.assumptions.arguments == others.arguments
    if not (switched and is_same_call and modes.keys() == other_modes.keys()):
        return False
    twins, tree, owners = dict(zip(graph.nodes, other.nodes, strict=False)), CallTree(graph), {}
    for node, twin in twins.items():
        if not _has_same_outline(node, twin, twins):
            return False
        pairs = zip(_operands(node), _operands(twin), strict=True)
        kinds = {type(each) for pair in pairs if not _is_same(*pair, twins) for each in pair}
        if not kinds <= {bool, int, float}:
            return False
        if kinds:
            around = [*(span.path for span in tree.open_at(node)), ""]
            owners[node] = next((path for path in around if path in switched), switched[0])

    def helper(function: Any, *args: Any) -> fx.Node:
        node = nodes.add_plumbing(graph, function, *args)
        node.meta[nodes.TENSOR] = False
        return node

    def read_mode(path: str) -> fx.Node:
        return graph.create_node("get_attr", join(path, "training"))

    def choose(path: str, others: Iterator[Any], own: Any) -> Any:
        if _is_same(own, theirs := next(others), twins):
            return own
        if {type(own), type(theirs)} == {int, float}:  # TorchScript's lists have one type
            own, theirs = float(own), float(theirs)
        by_mode = [theirs, own] if modes[path] else [own, theirs]
        return helper(operator.getitem, by_mode, helper(int, read_mode(path)))

    for node, path in owners.items():
        with graph.inserting_before(node):
            chosen = functools.partial(choose, path, iter(_operands(twins[node])))
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), chosen)
    above = {"", *nodes.prefixes(path.rpartition(".")[0] for path in switched)}
    is_certain = set(owners.values()) == set(switched) and above.isdisjoint(switched)
    with graph.inserting_before(nodes.first_of_body(graph)):
        for first, second in itertools.pairwise(switched if owners and not is_certain else []):
            test = operator.eq if modes[first] == modes[second] else operator.ne
            message = (
                f"This graph needs modules {first!r} and {second!r} to change their mode together. "
                "Put the model in the modes that you need, and make the graph again."
            )
            helper(guards.guard, helper(test, read_mode(first), read_mode(second)), message)
    assumed = {(fact.path, fact.name) for fact in known.assumptions.facts}
    merged = known.adding(fact for fact in others.facts if (fact.path, fact.name) not in assumed)
    merged = merged.keeping(lambda fact: not (is_mode_fact(fact) and fact.path in switched))
    fx_internals.replace_codegen(graph, HookCodeGen(merged))
    return True


def _has_same_outline(node: fx.Node, twin: fx.Node, twins: dict[fx.Node, fx.Node]) -> bool:
    """Whether two nodes do the same operation, on arguments that are nested in the same way."""
    if isinstance(node.target, nodes.Constant) and isinstance(twin.target, nodes.Constant):
        return _is_same(node.target.value, twin.target.value, twins)
    own, theirs = (fx.node.map_aggregate((n.args, n.kwargs), lambda _: None) for n in (node, twin))
    return (node.op, node.target, own) == (twin.op, twin.target, theirs)


def _operands(node: fx.Node) -> list[Any]:
    """The nodes and the constants in a node's arguments."""
    found: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), found.append)
    return found


def _is_same(own: Any, theirs: Any, twins: dict[fx.Node, fx.Node]) -> bool:
    """Whether two operands are twin nodes or equal constants."""
    if isinstance(own, fx.Node):
        return twins[own] is theirs
    if isinstance(own, torch.Tensor) and isinstance(theirs, torch.Tensor):
        return own is theirs or (own.dtype == theirs.dtype and torch.equal(own, theirs))
    return structures.is_same_constant(own, theirs)


def mode_behind(node: object) -> fx.Node | None:
    """The node that reads ``training``, if ``node`` is that read or a constant that it chooses.

    The second case is the ``[a, b][int(training)]`` that ``_merge_modes`` writes.
    """
    while nodes.target_in(node, (operator.getitem, int)):
        assert isinstance(node, fx.Node)
        node = node.args[-1] if len(node.all_input_nodes) == 1 else None
    return node if isinstance(node, fx.Node) and is_mode(node) else None


def value_in_mode(node: fx.Node, root: torch.nn.Module) -> Any:
    """The present value of a node for which ``mode_behind`` finds a mode."""
    if node.op == "get_attr":
        return nodes.fetch(root, str(node.target))
    assert callable(node.target)
    return node.target(*fx.map_arg(node.args, lambda each: value_in_mode(each, root)))
