"""The one graph that ``strip`` and ``transform`` take out of a traced module: the *leaving* graph.

A traced module has a graph for each kind of call, and traces another when none fits. A graph that
has left it cannot, so it must be as general as possible:

1. Of the module's graphs, the first that fits the model's present mode and attributes is chosen.
2. Unless it was edited, it is traced again for leaving (see ``graph_for_leaving``).
3. If the graph of the other mode differs from it only in constants, the two become one.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fxhooks.assumptions.facts import NOT_COMPILED
from fxhooks.codegen.entry import EntryCheck
from fxhooks.codegen.generator import HookCodeGen
from fxhooks.codegen.retracing import is_mode, is_mode_fact
from fxhooks.compat import fx_internals
from fxhooks.errors import GuardError, HookError
from fxhooks.ir import guards, nodes
from fxhooks.ir.call_tree import CallTree
from fxhooks.ir.provenance import provenance_or_blank
from fxhooks.objects import patterns, structures
from fxhooks.objects.copies import forward_of
from fxhooks.objects.selection import join
from fxhooks.runtime.api import graph_for_leaving
from fxhooks.runtime.module import TracedModule
from fxhooks.tracing.recipe import Recipe


def leaving_graph(
    gm: TracedModule, verb: str, for_pass: Callable[[fx.Graph], None] | None = None
) -> fx.Graph:
    """A new graph for the model as it is now, with shims and without node hooks.

    Args:
        verb: what the user has asked for, for the error.
        for_pass: edits the graph of each mode before the two are compared. With it, the modules
            that are leaves only for their hooks are traced through.

    Raises:
        GuardError: no graph fits, and none can be traced.
    """

    def prepared(graph: fx.Graph) -> fx.Graph:
        graph = nodes.copy_graph(graph)
        nodes.use_stand_ins(graph)
        if for_pass is not None:
            for_pass(graph)
        return graph

    model, graphs = gm.viewed_model(), _whole_graphs(gm)
    can_trace = not gm.graph_set().is_edited()
    graph = next((each for each in graphs if broken_fact(each, gm) is None), None)
    if graph is None and forward_of(model) is not None:
        raise HookError(
            f"Cannot {verb} {type(gm).__name__}: its model has node hooks of its own, which no "
            "graph fires. Remove them, and register them on the traced module."
        )
    graph = graph or graphs[0]
    if can_trace:
        start = graph if for_pass is None else _without_hooked_leaves(graph)
        general = graph_for_leaving(model, start)
        graph = graph if general in (None, start) else general
    require_fit(graph, gm, verb)
    result = prepared(graph)
    if not _modes(result):
        return result
    if can_trace:
        graphs = [graph_for_leaving(model, graph, not model.training) or graph]
    for other in (each for each in graphs if each is not graph):
        settings = provenance_or_blank(other).assumptions.keeping(lambda f: not is_mode_fact(f))
        fits = EntryCheck(settings, []).broken_fact(gm) is None
        if fits and _merge_modes(result, prepared(other)):
            break
    return result


def broken_fact(graph: fx.Graph, gm: fx.GraphModule) -> str | None:
    return EntryCheck(provenance_or_blank(graph).assumptions, []).broken_fact(gm)


def require_fit(graph: fx.Graph, gm: fx.GraphModule, verb: str) -> None:
    cause = broken_fact(graph, gm)
    if cause is None:
        return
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
        whole.sort(key=lambda each: (takes_optional_input(each), _takes_shortcuts(each)))
    return whole


def takes_optional_input(graph: fx.Graph) -> bool:
    """Whether a graph that was traced without examples takes a ``mask=None`` as given."""
    arguments = provenance_or_blank(graph).assumptions.arguments
    optional = [node for node in graph.find_nodes(op="placeholder") if node.args == (None,)]
    guessed = (node for node in optional if "tensor_meta" not in node.meta)
    return any(arguments.get(n.target) in (patterns.PRESENT, patterns.TENSOR) for n in guessed)


def _takes_shortcuts(graph: fx.Graph) -> bool:
    return NOT_COMPILED in provenance_or_blank(graph).assumptions.ambient


def _without_hooked_leaves(graph: fx.Graph) -> fx.Graph:
    """A request to ``graph_for_leaving`` to trace through modules that are leaves for their hooks.

    The request is an empty graph whose recipe has no such leaves, and which claims ``NOT_COMPILED``
    so that it is traced again. A graph without such leaves is returned as it is.
    """
    known = provenance_or_blank(graph)
    if not isinstance(known.recipe, Recipe) or known.recipe.hooked.isdisjoint(known.leaves):
        return graph
    recipe = dataclasses.replace(known.recipe, hooked=frozenset(), max_graphs=2)
    assumptions = dataclasses.replace(known.assumptions, ambient=(NOT_COMPILED,))
    request = fx.Graph()
    request.set_codegen(
        HookCodeGen(dataclasses.replace(known, recipe=recipe, assumptions=assumptions))
    )
    return request


def _modes(graph: fx.Graph) -> dict[str, Any]:
    """The mode that the graph assumes of each module, by path."""
    facts = filter(is_mode_fact, provenance_or_blank(graph).assumptions.facts)
    return {fact.path: fact.pattern.value for fact in facts}  # type: ignore[attr-defined]


def _merge_modes(graph: fx.Graph, other: fx.Graph) -> bool:
    """Make ``graph`` serve the mode of ``other`` too, if that is possible, and say whether it was.

    For ``p = 0.1 if self.training else 0.0`` in module ``attn``::

        graph:   y = dropout(x, 0.0)      # assumes that attn.training is False
        other:   y = dropout(x, 0.1)      # assumes that it is True
        merged:  y = dropout(x, [0.0, 0.1][int(attn.training)])

    A constant follows the innermost module round its node whose mode the graphs assume. That
    is certain if each such module has a constant, and none lies inside another. If not, two traces
    cannot tell whose mode a constant follows, and guards require that all switch together.
    """
    known, others = provenance_or_blank(graph), provenance_or_blank(other).assumptions
    modes, other_modes = _modes(graph), _modes(other)
    switched = [path for path in modes if modes[path] != other_modes.get(path)]
    is_same_call = known.assumptions.arguments == others.arguments
    if not (switched and is_same_call and modes.keys() == other_modes.keys()):
        return False
    twins = dict(zip(graph.nodes, other.nodes, strict=False))
    if not all(_differs_only_in_constants(node, twin, twins) for node, twin in twins.items()):
        return False
    tree, owners = CallTree(graph), {}
    for node, twin in twins.items():
        if not all(_is_same(own, theirs, twins) for own, theirs in _operands(node, twin)):
            around = [*(span.path for span in tree.open_at(node)), ""]
            owners[node] = next((path for path in around if path in switched), switched[0])

    def helper(function: Any, *args: Any) -> fx.Node:
        node = graph.call_function(function, args)
        node.meta.update({nodes.PLUMBING: True, nodes.TENSOR: False})
        return node

    def read_mode(path: str) -> fx.Node:
        return graph.create_node("get_attr", join(path, "training"))

    def choose(path: str, own: Any, theirs: Any) -> Any:
        if _is_same(own, theirs, twins):
            return own
        if {type(own), type(theirs)} == {int, float}:  # TorchScript's lists have one type
            own, theirs = float(own), float(theirs)
        by_mode = [theirs, own] if modes[path] else [own, theirs]
        return helper(operator.getitem, by_mode, helper(int, read_mode(path)))

    for node, path in owners.items():
        with graph.inserting_before(node):
            chosen = iter([choose(path, *pair) for pair in _operands(node, twins[node])])
        # `next` takes the old operand as its default, which it never needs.
        replace = functools.partial(next, chosen)
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), replace)
    above = {"", *nodes.prefixes(path.rpartition(".")[0] for path in switched)}
    is_certain = set(owners.values()) == set(switched) and above.isdisjoint(switched)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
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


def _differs_only_in_constants(node: fx.Node, twin: fx.Node, twins: dict[fx.Node, fx.Node]) -> bool:
    if isinstance(node.target, nodes.Constant) and isinstance(twin.target, nodes.Constant):
        return _is_same(node.target.value, twin.target.value, twins)
    outlines = (fx.node.map_aggregate((n.args, n.kwargs), lambda _: None) for n in (node, twin))
    if (node.op, node.target) != (twin.op, twin.target) or operator.ne(*outlines):
        return False
    return all(
        _is_same(own, theirs, twins) or {type(own), type(theirs)} <= {bool, int, float}
        for own, theirs in _operands(node, twin)
    )


def _operands(node: fx.Node, twin: fx.Node) -> Iterator[tuple[Any, Any]]:
    """The nodes and constants in the arguments of two nodes, side by side."""
    found: tuple[list[Any], list[Any]] = [], []
    for each, operands in zip((node, twin), found, strict=True):
        fx.node.map_aggregate((each.args, each.kwargs), operands.append)
    return zip(*found, strict=True)


def _is_same(own: Any, theirs: Any, twins: dict[fx.Node, fx.Node]) -> bool:
    if isinstance(own, fx.Node):
        return twins[own] is theirs
    if isinstance(own, torch.Tensor) and isinstance(theirs, torch.Tensor):
        return own is theirs or (own.dtype == theirs.dtype and torch.equal(own, theirs))
    return structures.is_same_constant(own, theirs)


def mode_behind(node: object) -> fx.Node | None:
    """The read of a mode that a node is, or by which it chooses one of two constants."""
    while nodes.target_in(node, (operator.getitem, int)):
        assert isinstance(node, fx.Node)
        node = node.args[-1] if len(node.all_input_nodes) == 1 else None
    return node if isinstance(node, fx.Node) and is_mode(node) else None


def value_in_mode(node: fx.Node, root: torch.nn.Module) -> Any:
    """What a node with a mode behind it gives now."""
    if node.op == "get_attr":
        return nodes.fetch(root, str(node.target))
    assert callable(node.target)
    return node.target(*fx.map_arg(node.args, lambda each: value_in_mode(each, root)))
