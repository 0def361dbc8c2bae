"""The graphs that extractors and stages are cut from: newly traced, or taken as they are."""

import contextlib
import dataclasses
import functools
import inspect
import math
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import fx, nn

from fxhooks.assumptions.facts import NOT_COMPILED, Fact
from fxhooks.codegen.entry import EntryCheck, stale_graph
from fxhooks.codegen.generator import HookCodeGen
from fxhooks.compat import fx_internals
from fxhooks.eager.hook import Hook
from fxhooks.errors import HookError, TraceError
from fxhooks.features.requests import MODE_NAMES
from fxhooks.ir import names, nodes
from fxhooks.ir.provenance import GraphSource, Provenance, provenance_of, provenance_or_blank
from fxhooks.ir.sites import Site
from fxhooks.ir.torchvision_names import listed_names
from fxhooks.objects import patterns
from fxhooks.passes.leaving import takes_optional_input
from fxhooks.runtime.api import graph_for_leaving
from fxhooks.runtime.module import TracedModule
from fxhooks.tracing.failures import NeedsExamples
from fxhooks.tracing.modules.inputs import Concrete
from fxhooks.tracing.tracer import HookTracer, method_of, model_of, trace_like_stock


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
        method_of: for a trace of a method, the module whose hooks run round that method.
    """

    model: nn.Module
    graphs: dict[bool, fx.Graph]
    recipe: GraphSource | None = None
    untraced: TraceError | None = None
    hooks: list[Hook] = dataclasses.field(default_factory=list)
    others: list[tuple[bool, fx.Graph]] = dataclasses.field(default_factory=list)
    method_of: nn.Module | None = None

    @property
    def hooked(self) -> nn.Module:
        """The module whose hooks a call of the graphs is to fire."""
        return self.model if self.method_of is None else self.method_of

    def names(self, warn: bool) -> tuple[list[str], list[str]]:
        train, evaluation = (
            listed_names(self.graphs[mode], self.model) if mode in self.graphs else []
            for mode in (True, False)
        )
        if warn and train != evaluation and len(self.graphs) == 2:
            warnings.warn(
                f"The nodes of {type(self.model).__name__} in train mode are different from those "
                "in eval mode. You may need train_return_nodes and eval_return_nodes.",
                stacklevel=3,
            )
        return train, evaluation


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
    options |= _with_defaults(tracer_kwargs)
    if isinstance(given, TracedModule):
        graph_set = given.graph_set()
        if graph_set.is_edited():
            source = _as_it_is(given)
        else:
            model = given.viewed_model()
            source = _traced(model, graph_set.method, concrete_args, for_calls, options)
        source.hooks = [hook for hook in graph_set.hooks if not hook.optional]
        if graph_set.method != "forward" and given.fx_is_instance:
            source.method_of = given
        return source
    if isinstance(given, fx.GraphModule) and _has_our_graph(given):
        return _from_a_pass(given)
    method = method_of(given)
    source = _traced(model_of(given), method or "forward", concrete_args, for_calls, options)
    source.method_of = nn.Module() if method not in (None, "forward") else None
    return source


def _traced(
    model: nn.Module, method: str, concrete_args: Concrete, for_calls: bool, options: dict[str, Any]
) -> Source:
    """Trace a model in both modes.

    Without examples, torchvision takes an argument such as ``mask=None`` as given, and its names
    come from that graph. The usual call leaves the argument out, and gets a second graph.
    """
    has_examples = any(options[name] is not None for name in ("example_args", "example_kwargs"))
    source, failures = Source(model, {}), {}
    for mode in (True, False):
        trace = functools.partial(
            trace_like_stock, model, mode, concrete_args=concrete_args, method=method, **options
        )
        if not has_examples:
            with contextlib.suppress(TraceError):  # it may not take all its optional inputs at once
                source.graphs[mode] = trace(optional_inputs=True)
        try:
            if mode not in source.graphs:
                source.graphs[mode] = trace(optional_inputs=False)
            elif for_calls and takes_optional_input(source.graphs[mode]):
                source.others.append((mode, trace(optional_inputs=False)))
        except TraceError as error:
            if mode not in source.graphs:
                failures[mode] = error
    failure = failures.get(model.training)
    if isinstance(failure, NeedsExamples) and for_calls and options["max_graphs"] != 1:
        return Source(model, {}, failure.recipe, failure)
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


def _as_it_is(gm: TracedModule) -> Source:
    """An edited or transformed module, or another extractor."""
    graph_set = gm.graph_set()
    recipe = None if graph_set.baseline.is_changed else graph_set.recipe
    if not graph_set.first:
        try:
            gm.fx_graphs()
        except TraceError as untraced:
            return Source(gm.viewed_model(), {}, recipe, untraced)
    graph_set.hide_hooks()
    first = [each.graph for each in graph_set.first]
    graphs = {True: nodes.copy_graph(first[0]), False: nodes.copy_graph(first[:2][-1])}
    others = [(mode, nodes.copy_graph(each)) for each in first[2:] for mode in _root_modes(each)]
    return Source(gm.viewed_model(), graphs, recipe, others=others)


def _root_modes(graph: fx.Graph) -> list[bool]:
    """The modes that a graph is for: the root's if it assumes that, or else those of its parts."""
    facts = [fact for fact in _modes(graph) if not fact.path] or _modes(graph)
    assumed = [fact.pattern for fact in facts]
    return [mode for mode in (True, False) if patterns.Equal(mode) in assumed] or [True, False]


def _has_our_graph(gm: fx.GraphModule) -> bool:
    has_shims = nodes.call_starts(gm.graph)
    return bool(has_shims) or provenance_of(gm.graph) is not None


def _from_a_pass(gm: fx.GraphModule) -> Source:
    """A plain GraphModule that a pass has built from a traced one."""
    model, known = nn.Module(), provenance_or_blank(gm.graph)
    state = {k: v for k, v in vars(gm).items() if k not in fx_internals.GRAPH_MODULE_STATE}
    vars(model).update(state)
    EntryCheck(known.assumptions, []).require(gm, ())

    def applies(fact: Fact) -> bool:  # the pass has kept only the members that the graph uses
        owner = patterns.find_module(model, fact.path)
        return owner is not None and fact.holds(owner, model)

    graphs = {mode: nodes.copy_graph(gm.graph) for mode in (True, False)}
    for graph in graphs.values():
        graph.set_codegen(HookCodeGen(known.keeping(applies)))
    return Source(model, graphs)


def graphs_to_split(
    gm: fx.GraphModule, queries: Sequence[str]
) -> tuple[list[fx.Graph], list[Site]]:
    """The graph that fits the model as it is now, then the same for other modes; and the cuts.

    A stage cannot trace again, so graphs that were traced for leaving come first. The names are
    still those of the user's own graphs, which serve if only they have the named values.
    """
    own = [gm.graph]
    general: list[fx.Graph] = []
    if isinstance(gm, TracedModule):
        graph_set = gm.graph_set()
        graph_set.hide_hooks()
        own += [each.graph for each in (*graph_set.first, *graph_set.later) if not each.resumption]
        for mode in () if graph_set.is_edited() else (None, True, False):
            start = general[0] if general else own[0]
            if (graph := graph_for_leaving(gm.viewed_model(), start, mode)) is not None:
                general.append(graph)
    elif type(fx_internals.codegen_of(gm.graph)).process_outputs is not fx.CodeGen.process_outputs:
        raise HookError(
            f"The graph of this {type(gm).__name__} flattens its inputs and outputs, which "
            "stages would not. Split the result of fxhooks.symbolic_trace instead."
        )

    def broken(graph: fx.Graph, ignoring_modes: bool = False) -> str | None:
        known = provenance_or_blank(graph).assumptions
        known = known.keeping(lambda fact: not (ignoring_modes and fact.name == "training"))
        return EntryCheck(known, []).broken_fact(gm) if isinstance(gm, TracedModule) else None

    graphs = list(dict.fromkeys([*general, *own]))
    fitting = [graph for graph in graphs if broken(graph) is None]
    if not fitting:
        advice = "Call the traced module once as the model is now, and then split it."
        raise stale_graph(str(broken(own[0])), advice)
    named = next((graph for graph in own if graph in fitting), fitting[0])
    sites = [site for query in queries for site in names.resolve([named], query, gm)]
    present = next((g for g in fitting if all(site.locate(g) for site in sites)), named)

    by_modes = {tuple(_modes(present)): present}
    arguments = provenance_or_blank(present).assumptions.arguments
    for graph in graphs:
        is_alike = provenance_or_blank(graph).assumptions.arguments == arguments
        if is_alike and broken(graph, ignoring_modes=True) is None:
            by_modes.setdefault(tuple(_modes(graph)), graph)
    return list(by_modes.values()), sites


def _modes(graph: fx.Graph) -> list[Fact]:
    return modes_assumed(provenance_or_blank(graph))


def modes_assumed(known: Provenance) -> list[Fact]:
    return [each for each in known.assumptions.facts if each.name == "training"]


def _with_defaults(tracer_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """The tracer's arguments plus torchvision's own. The caller's dict is left as it is."""
    if not isinstance(tracer_kwargs, Mapping | None):
        raise TypeError(
            f"tracer_kwargs must be a dict, such as {{'leaf_modules': [Block]}}, not a "
            f"{type(tracer_kwargs).__name__}."
        )
    options = {k: v for k, v in (tracer_kwargs or {}).items() if k != "hooked"}
    known = inspect.signature(HookTracer).parameters
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"tracer_kwargs has no {unknown[0]!r}. It takes {', '.join(known)}.")
    for name, fits in (("autowrap_modules", inspect.ismodule), ("autowrap_functions", callable)):
        given = options.get(name, ())
        if not (isinstance(given, Collection) and all(map(fits, given))):
            raise TypeError(
                f"tracer_kwargs[{name!r}] must be a list of {name.removeprefix('autowrap_')}, "
                f"not {given!r}."
            )
    modules, leaves = [math], []
    if operators := sys.modules.get("torchvision.ops"):  # no model can use it unless it is loaded
        modules.append(operators)
        classes = (each for each in vars(operators).values() if isinstance(each, type))
        leaves = [each for each in classes if issubclass(each, nn.Module)]
    options["autowrap_modules"] = (*options.get("autowrap_modules", ()), *modules)
    options["leaf_modules"] = [options.get("leaf_modules", ()), leaves]
    return options
