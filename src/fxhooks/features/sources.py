"""The graphs that extractors and stages are cut from: newly traced, or taken as they are."""

import contextlib
import dataclasses
import functools
import math
import sys
import warnings
from typing import Any

from torch import fx, nn

from fxhooks import torch_private
from fxhooks.errors import HookError, TraceError
from fxhooks.features.requests import MODE_NAMES
from fxhooks.graph.torchvision_names import node_names
from fxhooks.runtime import nodes, shims
from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.assumptions.facts import NOT_COMPILED, Fact
from fxhooks.runtime.code.generator import HookCodeGen, provenance_of, provenance_or_blank
from fxhooks.runtime.entry import EntryCheck, stale_graph
from fxhooks.runtime.hooks.table import Hook
from fxhooks.runtime.module import TracedModule
from fxhooks.runtime.provenance import Recipe
from fxhooks.tracing.api import graph_for_leaving
from fxhooks.tracing.examples.shadows import copy_in_mode
from fxhooks.tracing.failures import NeedsExamples
from fxhooks.tracing.modules.inputs import Concrete
from fxhooks.tracing.plan import Plan
from fxhooks.tracing.recipe import Recipe as TracerRecipe
from fxhooks.tracing.run import Replay
from fxhooks.tracing.tracer import model_of, trace_like_stock


@dataclasses.dataclass
class Source:
    """A model, and graphs of it that the extractor may edit.

    Attributes:
        graphs: the graph of each mode, in which names are resolved.
        others: further graphs, each with its mode, such as for the usual call without optional
            inputs. That cannot wait to be traced, since a compiler may be the first to make it.
        recipe: how to trace further graphs; ``None`` if they would lack an edit.
        untraced: if there are no graphs, why the model needs examples.
        hooks: the node hooks of the module that was given.
    """

    model: nn.Module
    graphs: dict[bool, fx.Graph]
    recipe: Recipe | None = None
    untraced: TraceError | None = None
    hooks: list[Hook] = dataclasses.field(default_factory=list)
    others: list[tuple[bool, fx.Graph]] = dataclasses.field(default_factory=list)

    def names(self, warn: bool) -> tuple[list[str], list[str]]:
        train, evaluation = (
            list(node_names(self.graphs[mode]).values()) if mode in self.graphs else []
            for mode in (True, False)
        )
        if warn and train != evaluation and len(self.graphs) == 2:
            warnings.warn(
                f"The nodes of {type(self.model).__name__} in train mode are different from those "
                "in eval mode. You may need train_return_nodes and eval_return_nodes.",
                stacklevel=3,
            )
        return train, evaluation


def _takes_optional_input(graph: fx.Graph) -> bool:
    arguments = provenance_or_blank(graph).assumptions.arguments
    optional = (node for node in graph.find_nodes(op="placeholder") if node.args == (None,))
    return any(arguments[node.target] in (patterns.PRESENT, patterns.TENSOR) for node in optional)


def source_of(
    given: nn.Module,
    tracer_kwargs: dict[str, Any] | None,
    concrete_args: Concrete,
    for_calls: bool,
    **options: Any,
) -> Source:
    """The graphs of what the user has passed.

    Args:
        for_calls: whether they are to run, and not only to give names.
        options: further arguments of the tracer.
    """
    if isinstance(given, TracedModule):
        hooks = [hook for hook in given.graph_set().hooks if not hook.optional]
        if given.graph_set().is_edited():
            return _as_it_is(given, hooks)
        model = given.viewed_model()
    elif isinstance(given, fx.GraphModule) and _has_our_graph(given):
        return _from_a_pass(given)
    else:
        model, hooks = model_of(given), []

    options |= _with_defaults(tracer_kwargs or {})
    has_examples = any(options[name] is not None for name in ("example_args", "example_kwargs"))
    source, failures = Source(model, {}, hooks=hooks), {}
    for mode in (True, False):
        trace = functools.partial(
            trace_like_stock, model, mode, concrete_args=concrete_args, **options
        )
        if not has_examples:
            with contextlib.suppress(TraceError):  # it may not take all its optional inputs at once
                source.graphs[mode] = trace(optional_inputs=True)
        try:
            if mode not in source.graphs:
                source.graphs[mode] = trace(optional_inputs=False)
            elif for_calls and _takes_optional_input(source.graphs[mode]):
                source.others.append((mode, trace(optional_inputs=False)))
        except TraceError as error:
            if mode not in source.graphs:
                failures[mode] = error
    failure = failures.get(model.training)
    if isinstance(failure, NeedsExamples) and for_calls and options["max_graphs"] != 1:
        return Source(model, {}, failure.recipe, failure, hooks)
    if failure is not None:
        raise failure
    for mode, failure in failures.items():
        warnings.warn(
            f"{type(model).__name__} has no nodes in {MODE_NAMES[mode]} mode. {failure}",
            stacklevel=3,
        )
    source.recipe = provenance_or_blank(source.graphs[model.training]).recipe
    # Nothing can be traced inside a compiler, so its graphs are made now. Most models need none.
    for mode, graph in {**source.graphs, **dict(source.others)}.items() if for_calls else ():
        if NOT_COMPILED in provenance_or_blank(graph).assumptions.ambient:
            general = graph_for_leaving(model, graph, mode)
            if general is not None and general is not graph:
                source.others.append((mode, general))
    return source


def _as_it_is(gm: TracedModule, hooks: list[Hook]) -> Source:
    """An edited or transformed module, or another extractor."""
    graph_set = gm.graph_set()
    recipe = None if graph_set.baseline.is_changed else graph_set.recipe
    if not graph_set.first:
        try:
            gm.fx_graphs()
        except TraceError as untraced:
            return Source(gm.viewed_model(), {}, recipe, untraced, hooks)
    graph_set.hide_hooks()
    first = [each.graph for each in graph_set.first]
    graphs = {True: nodes.copy_graph(first[0]), False: nodes.copy_graph(first[:2][-1])}
    others = [(mode, nodes.copy_graph(each)) for each in first[2:] for mode in _root_modes(each)]
    return Source(gm.viewed_model(), graphs, recipe, None, hooks, others)


def _root_modes(graph: fx.Graph) -> list[bool]:
    """The modes that a graph is for: the root's if it assumes that, or else those of its parts."""
    facts = [fact for fact in _modes(graph) if not fact.path] or _modes(graph)
    assumed = [fact.pattern for fact in facts]
    return [mode for mode in (True, False) if patterns.Equal(mode) in assumed] or [True, False]


def _has_our_graph(gm: fx.GraphModule) -> bool:
    has_shims = gm.graph.find_nodes(op="call_function", target=shims.enter)
    return bool(has_shims) or provenance_of(gm.graph) is not None


def _from_a_pass(gm: fx.GraphModule) -> Source:
    """A plain GraphModule that a pass has built from a traced one."""
    model, known = nn.Module(), provenance_or_blank(gm.graph)
    state = {k: v for k, v in vars(gm).items() if k not in torch_private.GRAPH_MODULE_STATE}
    vars(model).update(state)
    EntryCheck(known.assumptions, []).require(gm, ())

    def applies(fact: Fact) -> bool:  # the pass has kept only the members that the graph uses
        owner = patterns.find_module(model, fact.path)
        return owner is not None and fact.holds(owner, model)

    graphs = {mode: nodes.copy_graph(gm.graph) for mode in (True, False)}
    for graph in graphs.values():
        graph.set_codegen(HookCodeGen(known.keeping(applies)))
    return Source(model, graphs)


def graphs_to_split(gm: fx.GraphModule) -> list[fx.Graph]:
    """The graph that fits the model as it is now, and then the same for other modes."""
    if not isinstance(gm, TracedModule):
        codegen = type(torch_private.codegen_of(gm.graph))
        if codegen.process_outputs is not fx.CodeGen.process_outputs:
            raise HookError(
                f"The graph of this {type(gm).__name__} flattens its inputs and outputs, which "
                "stages would not. Split the result of fxhooks.symbolic_trace instead."
            )
        return [gm.graph]
    shown, graph_set = gm.graph, gm.graph_set()
    graph_set.hide_hooks()
    whole = (each.graph for each in (*graph_set.first, *graph_set.later) if each.resumption is None)
    graphs = list(dict.fromkeys([shown, *whole]))
    if not graph_set.is_edited():
        graphs += _in_other_modes(gm, graphs)

    def broken(graph: fx.Graph, ignoring_modes: bool = False) -> str | None:
        known = provenance_or_blank(graph).assumptions
        known = known.keeping(lambda fact: not (ignoring_modes and fact.name == "training"))
        return EntryCheck(known, []).broken_fact(gm)

    present = next((graph for graph in graphs if broken(graph) is None), None)
    if present is None:
        advice = "Call the traced module once as the model is now, and then split it."
        raise stale_graph(str(broken(shown)), advice)
    arguments = provenance_or_blank(present).assumptions.arguments
    alike = (g for g in graphs if provenance_or_blank(g).assumptions.arguments == arguments)
    others = [g for g in alike if _modes(g) != _modes(present) and broken(g, True) is None]
    return [present, *others]


def _modes(graph: fx.Graph) -> list[Fact]:
    return [
        each for each in provenance_or_blank(graph).assumptions.facts if each.name == "training"
    ]


def _in_other_modes(gm: TracedModule, graphs: list[fx.Graph]) -> list[fx.Graph]:
    """New graphs for the modes that have none, if the model was traced without examples."""
    known, model = provenance_or_blank(graphs[0]), gm.viewed_model()
    replay, recipe = known.replay, known.recipe
    if not (isinstance(replay, Replay) and isinstance(recipe, TracerRecipe) and _modes(graphs[0])):
        return []
    if replay.options.has_examples or replay.options.concrete_args or recipe.max_graphs == 1:
        return []
    traced: list[fx.Graph] = []
    for root in (model, copy_in_mode(model, True), copy_in_mode(model, False)):
        if any(_fits_modes(graph, root) for graph in (*graphs, *traced)):
            continue
        options = dataclasses.replace(replay.options, original=model)
        with contextlib.suppress(TraceError):
            traced.append(recipe.make_tracer().trace_with(root, Replay(options, Plan()), recipe))
    return traced


def _fits_modes(graph: fx.Graph, model: nn.Module) -> bool:
    owners = ((fact, patterns.find_module(model, fact.path)) for fact in _modes(graph))
    return all(owner is not None and fact.holds(owner, model) for fact, owner in owners)


def _with_defaults(tracer_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The tracer's arguments plus torchvision's own. The caller's dict is left as it is."""
    options = {k: v for k, v in tracer_kwargs.items() if k != "hooked"}
    modules, leaves = [math], []
    if operators := sys.modules.get("torchvision.ops"):  # no model can use it unless it is loaded
        modules.append(operators)
        classes = (each for each in vars(operators).values() if isinstance(each, type))
        leaves = [each for each in classes if issubclass(each, nn.Module)]
    options["autowrap_modules"] = (*options.get("autowrap_modules", ()), *modules)
    options["leaf_modules"] = [options.get("leaf_modules", ()), leaves]
    return options
