"""``attach``: module hooks for a graph that another tracer has flattened."""

import dataclasses
import warnings

import torch
from torch import fx, nn

from fxhooks import torch_private
from fxhooks.editing.alignment import Alignment
from fxhooks.editing.shim_insertion import ShimInserter
from fxhooks.editing.stripping import without_shims
from fxhooks.errors import HookError, TraceError, UnreachableHookWarning
from fxhooks.runtime import nodes
from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.assumptions.facts import Fact
from fxhooks.runtime.code.generator import HookCodeGen, provenance_or_blank
from fxhooks.runtime.module import TracedModule
from fxhooks.runtime.provenance import Provenance
from fxhooks.runtime.switching import SwitchingModule
from fxhooks.tracing.tracer import trace_like_stock


def attach(gm: fx.GraphModule, model: nn.Module) -> fx.GraphModule:
    """A new module that computes ``gm``'s graph on ``model``'s modules, and fires their hooks.

    Args:
        gm: a trace of ``model`` by stock FX or by torchvision's feature extractor.
        model: the model, which the result shares its children, weights and hooks with.

    Warns:
        UnreachableHookWarning: naming each module whose nodes the graph does not have whole.
    """
    if not isinstance(gm, fx.GraphModule) or not isinstance(model, nn.Module):
        raise TypeError(
            f"attach takes a GraphModule and the nn.Module that it was traced from, not a "
            f"{type(gm).__name__} and a {type(model).__name__}."
        )
    is_view = isinstance(gm, TracedModule) and gm.viewed_model() is model
    if torch_private.has_hooks(gm) and not is_view:
        raise HookError(
            f"The hooks on the root of this {type(gm).__name__} would not reach the new module. "
            "Remove them, and register them on the result of attach."
        )
    lost: dict[str, None] = {}
    if isinstance(getattr(gm, "train_graph", None), fx.Graph):  # an extractor
        graphs = {True: nodes.fetch(gm, "train_graph"), False: nodes.fetch(gm, "eval_graph")}
        result: fx.GraphModule = SwitchingModule(
            model, [_attach(gm, graph, model, mode, lost) for mode, graph in graphs.items()]
        )
    else:
        result = TracedModule(model, _attach(gm, gm.graph, model, None, lost), edited=True)
    if lost:
        warnings.warn(
            f"The graph does not hold these modules exactly as {type(model).__name__} runs them, "
            f"so their hooks will not fire: {', '.join(map(repr, lost))}. For all hooks, trace "
            "with fxhooks.symbolic_trace or fxhooks.create_feature_extractor.",
            UnreachableHookWarning,
            stacklevel=2,
        )
    return result


def _attach(
    gm: fx.GraphModule, source: fx.Graph, model: nn.Module, mode: bool | None, lost: dict[str, None]
) -> fx.Graph:
    leaves = [str(node.target) for node in source.find_nodes(op="call_module")]
    for path in leaves:
        _compare_layers(path, gm.get_submodule(path), model)
    if any(map(nodes.entered_path, source.nodes)):
        source = without_shims(source)
    alignment = _align(gm, source, model, mode, leaves)
    inserter = ShimInserter(gm, model, source, alignment)
    graph = inserter.build()
    dissolved = {
        path for node in source.nodes for path, _ in node.meta.get("nn_module_stack", {}).values()
    }
    unseen = dissolved - {region.path for region in alignment.regions} - {"", *leaves}
    lost.update(dict.fromkeys([*inserter.lost, *sorted(unseen)]))
    # What the model's own trace assumes, stock FX has assumed without saying so.
    assumed = provenance_or_blank(alignment.reference).assumptions
    known = Provenance(dataclasses.replace(assumed, arguments={}))
    facts = [] if mode is None else [Fact("", "training", patterns.Equal(mode))]
    graph.set_codegen(HookCodeGen(known.adding(facts)))
    return graph


def _compare_layers(path: str, layer: nn.Module, model: nn.Module) -> None:
    """Raise unless the model has a layer like the graph's, and warn if its weights differ."""
    own, name = patterns.find_module(model, path), type(model).__name__
    if own is layer:
        return
    weights, own_weights = layer.state_dict(), {} if own is None else own.state_dict()
    shapes = {key: getattr(value, "shape", None) for key, value in weights.items()}
    own_shapes = {key: getattr(value, "shape", None) for key, value in own_weights.items()}
    if type(own) is not type(layer) or shapes != own_shapes:
        raise HookError(
            f"The graph calls a {type(layer).__name__} at {path!r}, which this {name} does not "
            "have. Pass the model that the graph was traced from; if a pass has replaced the "
            "layer, trace with fxhooks and run the pass on that."
        )
    tensors = [(v, own_weights[k]) for k, v in weights.items() if isinstance(v, torch.Tensor)]
    if not all(torch.equal(left.to(right), right) for left, right in tensors):
        warnings.warn(
            f"The graph has other weights than this {name}, as after fusion or training a copy. "
            "The result uses the model's.",
            stacklevel=4,
        )


def _align(
    gm: fx.GraphModule, source: fx.Graph, model: nn.Module, mode: bool | None, leaves: list[str]
) -> Alignment:
    """Stock FX does not note the mode or the optional inputs that it traced with, so try each."""
    if type(torch_private.codegen_of(source)) not in (fx.CodeGen, HookCodeGen):
        raise HookError(
            f"This {type(gm).__name__} flattens its inputs, as after torch.export or nested "
            "concrete_args, so it cannot be matched with the model. Use fxhooks.symbolic_trace."
        )
    functions = [node.target for node in source.nodes if node.meta.get("is_wrapped")]
    found, failure = [], None
    for training in (None, not model.training) if mode is None else (mode,):
        for optional_inputs in (True, False):
            try:
                reference = trace_like_stock(
                    model,
                    training,
                    optional_inputs,
                    _concrete_args(source),
                    leaf_modules=leaves,
                    autowrap_functions=tuple(functions),
                )
            except TraceError as error:
                failure = error
                continue
            found.append(Alignment(source, reference))
            if found[-1].is_complete():
                return found[-1]
            if not any(node.args == (None,) for node in reference.find_nodes(op="placeholder")):
                break  # the model has no optional input, so the other choice is the same trace
    if not found:
        raise HookError(f"Cannot find the modules of the model in this graph. {failure}")
    return max(found, key=lambda each: len(each.twins))


def _concrete_args(graph: fx.Graph) -> dict[str, object]:
    """The ``concrete_args`` of a stock trace, from the assertions that it starts with.

    Stock FX renames such a parameter ``flag_1``, and asserts that it is ``None`` or that it
    equals the value, with a message that has the word "specialized" in it.
    """
    found: dict[str, object] = {}
    for node in graph.find_nodes(op="placeholder"):
        name = node.target.removesuffix("_1")
        if name == node.target:
            continue
        for user in node.users:
            if "specialized" in str(user.args[-1:]):
                found[name] = None
            elif any("specialized" in str(check.args[-1:]) for check in user.users):
                found[name] = user.args[1]
    return found
