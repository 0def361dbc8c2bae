"""``create_feature_extractor`` and ``get_graph_node_names``, with torchvision's signatures."""

import math
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from torch import fx, nn

from fxhooks.errors import TraceError
from fxhooks.features import requests
from fxhooks.features.extractor import FeatureExtractor
from fxhooks.features.outputs import cut
from fxhooks.features.pruning import Pruning
from fxhooks.graph.torchvision_names import node_names
from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.assumptions.facts import Fact
from fxhooks.runtime.code.generator import HookCodeGen, provenance_or_blank
from fxhooks.runtime.entry import EntryCheck
from fxhooks.tracing.examples.shadows import copy_in_mode
from fxhooks.tracing.tracer import model_of, trace_like_stock

_MODE_NAMES = {True: "train", False: "eval"}


def get_graph_node_names(
    model: nn.Module,
    tracer_kwargs: dict[str, Any] | None = None,
    suppress_diff_warning: bool = False,
    concrete_args: dict[str, object] | None = None,
    *,
    example_args: object = None,
    example_kwargs: Mapping[str, object] | None = None,
) -> tuple[list[str], list[str]]:
    """The names that ``create_feature_extractor`` accepts, in train and in eval mode.

    The arguments are those of ``create_feature_extractor``.
    """
    traces = _Traces(model, tracer_kwargs or {}, concrete_args, example_args, example_kwargs)
    return traces.names(warn=not suppress_diff_warning)


def create_feature_extractor(
    model: nn.Module,
    return_nodes: list[str] | dict[str, str] | None = None,
    train_return_nodes: list[str] | dict[str, str] | None = None,
    eval_return_nodes: list[str] | dict[str, str] | None = None,
    tracer_kwargs: dict[str, Any] | None = None,
    suppress_diff_warning: bool = False,
    concrete_args: dict[str, object] | None = None,
    *,
    return_inputs: list[str] | dict[str, str] | None = None,
    output_key: str | None = None,
    example_args: object = None,
    example_kwargs: Mapping[str, object] | None = None,
) -> fx.GraphModule:
    """A module that runs ``model`` as far as needed, and returns a dict of its inner values.

    Args:
        model: the model, which is left as it is.
        return_nodes: names of nodes or paths of modules; or a dict from those to output keys.
        train_return_nodes: the same for train mode, instead of ``return_nodes``.
        eval_return_nodes: the same for eval mode.
        tracer_kwargs: arguments for ``HookTracer``, such as ``leaf_modules``.
        suppress_diff_warning: do not warn when the two modes have different nodes.
        concrete_args: values, by parameter name, that the graph may take as constant.
        return_inputs: as ``return_nodes``, for the inputs of modules.
        output_key: the key under which to return the model's own output.
        example_args: positional inputs, for a model that branches on shapes.
        example_kwargs: keyword inputs.

    Raises:
        ValueError: nothing is asked for, the arguments conflict, or a name is unknown.
    """
    if (train_return_nodes is None) != (eval_return_nodes is None):
        raise ValueError("Give both of train_return_nodes and eval_return_nodes, or neither.")
    if return_nodes is not None and train_return_nodes is not None:
        raise ValueError(
            "Give return_nodes, or train_return_nodes and eval_return_nodes, not both."
        )
    if all(each is None for each in (return_nodes, train_return_nodes, return_inputs, output_key)):
        raise ValueError("Give return_nodes, or train_return_nodes and eval_return_nodes.")
    inputs = requests.as_keys(return_inputs, "return_inputs")
    wanted = {
        mode: requests.make_wanted(
            requests.as_keys(return_nodes if names is None else names, "return_nodes"),
            inputs,
            output_key,
        )
        for mode, names in ((True, train_return_nodes), (False, eval_return_nodes))
    }
    traces = _Traces(model, tracer_kwargs or {}, concrete_args, example_args, example_kwargs)
    traces.names(warn=not suppress_diff_warning)
    return _assemble(traces, wanted)


class _Traces:
    """The graphs of one model, as torchvision's tracer would name them."""

    def __init__(
        self,
        model: nn.Module,
        options: dict[str, Any],
        concrete_args: object,
        args: object,
        kwargs: object,
    ) -> None:
        self.model = model_of(model)
        self._concrete_args = concrete_args
        self._options = {**_with_defaults(options), "example_args": args, "example_kwargs": kwargs}
        self._optional_inputs = args is None and kwargs is None
        self.graphs: dict[bool, fx.Graph] = {}
        failures = []
        for mode in (True, False):
            try:
                self.graphs[mode] = self._trace_somehow(mode)
            except TraceError as error:
                failures.append(error)
        if self.model.training not in self.graphs:
            raise failures[0 if self.model.training else -1]
        if failures:
            warnings.warn(
                f"{type(self.model).__name__} has no nodes in "
                f"{_MODE_NAMES[not self.model.training]} mode. {failures[0]}",
                stacklevel=3,
            )

    def trace(self, mode: bool | None, optional_inputs: bool) -> fx.Graph:
        return trace_like_stock(
            self.model, mode, optional_inputs, self._concrete_args, **self._options
        )

    def _trace_somehow(self, mode: bool) -> fx.Graph:
        if self._optional_inputs:
            try:
                return self.trace(mode, True)
            except TraceError:  # the model may not take all its optional inputs at once
                pass
        return self.trace(mode, False)

    def spares(self) -> list[tuple[bool | None, bool]]:
        """Further ways to trace, for ordinary calls that the two main graphs do not cover."""
        ways: list[tuple[bool | None, bool]] = []
        known = [provenance_or_blank(graph).assumptions for graph in self.graphs.values()]
        inputs = self.graphs[self.model.training].find_nodes(op="placeholder")
        defaults = [node for node in inputs if node.args == (None,)]
        has_optional = any(
            known[0].arguments[node.target] in (patterns.PRESENT, patterns.TENSOR)
            for node in defaults
        )
        has_optional &= self._optional_inputs
        if has_optional:
            ways += [(mode, False) for mode in self.graphs]
        current = provenance_or_blank(self.graphs[self.model.training]).assumptions
        if EntryCheck(current, []).broken_fact(self.model) is not None:  # its modes are mixed
            ways.append((None, False))
            if has_optional:
                ways.append((None, True))
        return ways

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


def _assemble(traces: _Traces, wanted: dict[bool, requests.Wanted]) -> FeatureExtractor:
    model, spares = traces.model, traces.spares()
    found = [
        (mode, graph, requests.resolve(graph, wanted[mode], _MODE_NAMES[mode]))
        for mode, graph in traces.graphs.items()
    ]
    for way in spares:
        mode = model.training if way[0] is None else way[0]
        try:
            graph = traces.trace(*way)
            found.append((mode, graph, requests.resolve(graph, wanted[mode], _MODE_NAMES[mode])))
        except ValueError:  # such a call then gets a GuardError
            continue
    for _, graph, asked in found:
        cut(graph, model, asked)

    graphs = [graph for _, graph, _ in found]
    pruning = Pruning(model, graphs)
    has_own_train = any(type(each).train is not nn.Module.train for each in model.modules())
    follows_root = has_own_train or wanted[True] != wanted[False] or len(traces.graphs) == 1
    for mode, graph, _ in found:
        known = provenance_or_blank(graph).keeping(pruning.still_applies)
        facts = [Fact("", "training", patterns.Equal(mode))] if follows_root else []
        graph.set_codegen(HookCodeGen(known.adding([*facts, *_out_of_place_layers(graph, model)])))
    exempt = {mode: _exempt(model, mode) if has_own_train else [] for mode in (True, False)}
    extractor = FeatureExtractor(pruning.root, graphs, pruning.copies, exempt)
    extractor.fx_follow(model)
    return extractor


def _out_of_place_layers(graph: fx.Graph, model: nn.Module) -> list[Fact]:
    """Features are only protected from the layers that work in place now."""
    paths = dict.fromkeys(str(node.target) for node in graph.find_nodes(op="call_module"))
    return [
        Fact(path, "inplace", patterns.Equal(False))
        for path in paths
        if vars(model.get_submodule(path)).get("inplace") is False
    ]


def _exempt(model: nn.Module, mode: bool) -> list[str]:
    return [
        path for path, each in copy_in_mode(model, mode).named_modules() if each.training != mode
    ]
