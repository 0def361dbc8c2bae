"""The graphs that an extractor is cut from: newly traced, or taken as they are."""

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

from fxhooks.assumptions.facts import Fact
from fxhooks.codegen.entry import EntryCheck
from fxhooks.codegen.generator import HookCodeGen
from fxhooks.codegen.retracing import is_mode_fact
from fxhooks.compat import fx_internals
from fxhooks.eager.hook import Hook
from fxhooks.errors import TraceError, callers_level
from fxhooks.features.requests import MODE_NAMES
from fxhooks.ir import guards, nodes
from fxhooks.ir.provenance import GraphSource, provenance_of, provenance_or_blank
from fxhooks.ir.torchvision_names import listed_names
from fxhooks.objects.patterns import Equal
from fxhooks.passes.leaving import takes_optional_input
from fxhooks.runtime.api import graph_for_leaving
from fxhooks.runtime.module import TracedModule
from fxhooks.tracing.failures import NeedsExamples
from fxhooks.tracing.tracer import HookTracer, method_of, model_of, trace_like_stock


@dataclasses.dataclass
class Source:
    """A model, and graphs of it that the extractor may edit.

    Attributes:
        given: what the user has passed.
        hooked: the module whose hooks run round the graphs. It is not the model if they are those
            of one of its other methods.
        node_hooks: those of the module that was given.
        graphs: by mode. Names are resolved in the first. The others are for calls that cannot wait
            to be traced, since a compiler may be the first to make them.
        recipe: how to trace further graphs; ``None`` if they would lack an edit.
        untraced: if there are no graphs, why the model needs examples.
    """

    given: Any
    model: nn.Module
    hooked: nn.Module
    node_hooks: Sequence[Hook] = ()
    graphs: dict[bool, list[fx.Graph]] = dataclasses.field(default_factory=dict)
    recipe: GraphSource | None = None
    untraced: TraceError | None = None

    @classmethod
    def viewed_by(cls, gm: TracedModule) -> "Source":
        """The model and the hooks of a traced module, with no graphs yet."""
        model, graph_set = gm.viewed_model(), gm.graph_set()
        hooked = gm if graph_set.method != "forward" and gm.fx_is_instance else model
        return cls(gm, model, hooked, [hook for hook in graph_set.hooks if not hook.optional])

    @functools.cached_property
    def has_own_train(self) -> bool:
        return any(type(each).train is not nn.Module.train for each in self.model.modules())

    def in_order(self) -> list[tuple[bool, fx.Graph]]:
        """Each graph with its mode. The first graph of each mode comes before all the others."""
        others = [(mode, each) for mode, alike in self.graphs.items() for each in alike[1:]]
        return [(mode, alike[0]) for mode, alike in self.graphs.items()] + others

    def names(self, warn: bool) -> tuple[list[str], list[str]]:
        names = {mode: listed_names(alike[0], self.model) for mode, alike in self.graphs.items()}
        if warn and len(names) == 2 and names[True] != names[False]:
            warnings.warn(
                f"The nodes of {type(self.model).__name__} in train mode are different from those "
                "in eval mode. You may need train_return_nodes and eval_return_nodes.",
                stacklevel=callers_level(),
            )
        return names.get(True, []), names.get(False, [])


def source_of(given: nn.Module, tracer_kwargs: object, for_calls: bool, **options: Any) -> Source:
    """The graphs of what the user has passed.

    Args:
        for_calls: whether they are to run, and not only to give names.
        options: further arguments of the tracer.
    """
    options |= _with_defaults(tracer_kwargs)
    if isinstance(given, TracedModule):
        source, method = Source.viewed_by(given), given.graph_set().method
        if given.graph_set().is_edited():
            return _with_own_graphs(source, given)
    elif isinstance(given, fx.GraphModule) and (
        nodes.call_starts(given.graph) or provenance_of(given.graph)
    ):
        return _from_a_pass(given)
    else:
        model, method = model_of(given), method_of(given) or "forward"
        source = Source(given, model, model if method == "forward" else nn.Module())
    return _with_new_graphs(source, for_calls, method=method, **options)


def _with_new_graphs(source: Source, for_calls: bool, **options: Any) -> Source:
    model, failures = source.model, {}
    for mode in (True, False):
        earlier = source.graphs.get(True, [])
        try:
            if earlier and not source.has_own_train and all(map(_serves_both_modes, earlier)):
                source.graphs[mode] = list(map(nodes.copy_graph, earlier))
            else:
                source.graphs[mode] = _trace(model, mode, for_calls, options)
        except TraceError as error:
            failures[mode] = error
    failure = failures.get(model.training)
    if isinstance(failure, NeedsExamples) and for_calls and options["max_graphs"] != 1:
        return dataclasses.replace(source, graphs={}, recipe=failure.recipe, untraced=failure)
    if failure is not None:
        raise failure
    for mode, failure in failures.items():
        message = f"{type(model).__name__} has no nodes in {MODE_NAMES[mode]} mode. {failure}"
        warnings.warn(message, stacklevel=callers_level())
    source.recipe = provenance_or_blank(source.graphs[model.training][0]).recipe
    return source


def _trace(
    model: nn.Module, mode: bool, for_calls: bool, options: dict[str, Any]
) -> list[fx.Graph]:
    """The graphs of one mode.

    Without examples, torchvision takes an argument such as ``mask=None`` as given, and its names
    come from that graph. The usual call leaves the argument out, and gets a second graph. A model
    that asks whether it is being compiled gets another, for compilers.
    """
    trace, graphs = functools.partial(trace_like_stock, model, mode, **options), []
    if options["example_args"] is None and options["example_kwargs"] is None:
        with contextlib.suppress(TraceError):  # it may not take all its optional inputs at once
            graphs.append(trace(optional_inputs=True))
            if for_calls and takes_optional_input(graphs[0]):
                graphs.append(trace(optional_inputs=False))
    graphs = graphs or [trace(optional_inputs=False)]
    if for_calls and provenance_or_blank(graphs[-1]).assumptions.takes_shortcuts:
        graphs.append(graph_for_leaving(model, graphs[-1], mode) or graphs[-1])
    return list(dict.fromkeys(graphs))


def _serves_both_modes(graph: fx.Graph) -> bool:
    """Whether a copy will do for the other mode. A guard may follow the mode of a leaf."""
    return not (mode_facts(graph) or graph.find_nodes(op="call_function", target=guards.guard))


def mode_facts(graph: fx.Graph) -> list[Fact]:
    return list(filter(is_mode_fact, provenance_or_blank(graph).assumptions.facts))


def _with_own_graphs(source: Source, gm: TracedModule) -> Source:
    """For an edited or transformed module, or another extractor."""
    graph_set = gm.graph_set()
    source.recipe = None if graph_set.baseline.is_changed else graph_set.recipe
    try:
        graphs = gm.fx_graphs()
    except TraceError as untraced:
        return dataclasses.replace(source, untraced=untraced)
    graph_set.hide_hooks()
    for mode, first in ((True, graphs[0]), (False, graphs[:2][-1])):
        others = (each for each in graphs[2:] if _is_for_mode(each, mode))
        source.graphs[mode] = [nodes.copy_graph(each) for each in (first, *others)]
    return source


def _is_for_mode(graph: fx.Graph, mode: bool) -> bool:
    """By the root's mode if the graph assumes that, or else by those of the root's parts."""
    facts = [fact for fact in mode_facts(graph) if not fact.path] or mode_facts(graph)
    return not facts or any(fact.pattern == Equal(mode) for fact in facts)


def _from_a_pass(gm: fx.GraphModule) -> Source:
    """A plain GraphModule that a pass has built from a traced one."""
    model, known = nn.Module(), provenance_or_blank(gm.graph)
    vars(model).update(
        {k: v for k, v in vars(gm).items() if k not in fx_internals.GRAPH_MODULE_STATE}
    )
    EntryCheck(known.assumptions, []).require(gm, ())
    graph = nodes.copy_graph(gm.graph)
    # The pass has kept only the members that the graph uses.
    graph.set_codegen(HookCodeGen(known.keeping(lambda fact: fact.holds_in(model))))
    return Source(gm, model, model, (), {True: [graph], False: [nodes.copy_graph(graph)]})


def _with_defaults(given: object) -> dict[str, Any]:
    """The user's ``tracer_kwargs``, checked, and with torchvision's own added."""
    if not isinstance(given, Mapping | None):
        raise TypeError(
            f"tracer_kwargs must be a dict, such as {{'leaf_modules': [Block]}}, not a "
            f"{type(given).__name__}."
        )
    options = {name: value for name, value in (given or {}).items() if name != "hooked"}
    known = inspect.signature(HookTracer).parameters
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"tracer_kwargs has no {unknown[0]!r}. It takes {', '.join(known)}.")
    for kind, fits in (("modules", inspect.ismodule), ("functions", callable)):
        value = options.get(name := f"autowrap_{kind}", ())
        if not (isinstance(value, Collection) and all(map(fits, value))):
            raise TypeError(f"tracer_kwargs[{name!r}] must be a list of {kind}, not {value!r}.")
    modules, leaves = [math], []
    if operators := sys.modules.get("torchvision.ops"):  # no model can use it unless it is loaded
        modules.append(operators)
        classes = (each for each in vars(operators).values() if isinstance(each, type))
        leaves = [each for each in classes if issubclass(each, nn.Module)]
    options["autowrap_modules"] = (*options.get("autowrap_modules", ()), *modules)
    options["leaf_modules"] = [options.get("leaf_modules", ()), leaves]
    return options
