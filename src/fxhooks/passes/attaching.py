"""``attach``: module hooks for a graph that another tracer has flattened.

The model is traced once more, with shims, which gives the *reference*. ``origins.py`` and
``Correspondence`` pair the foreign graph's nodes with the reference's, and ``Restoration`` copies
the reference's shims into the foreign graph. The result runs on the model's own layers and weights,
so the last part of this file checks that those equal the graph's.
"""

import dataclasses
import inspect
import itertools
import operator
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import fx, nn

from fxhooks.assumptions.facts import UNHOOKED, Fact, WithoutShims, lookup
from fxhooks.codegen.generator import HookCodeGen
from fxhooks.compat import fx_internals, nn_internals
from fxhooks.errors import HookError, TraceError, UnreachableHookWarning
from fxhooks.ir import guards, nodes, shim_edits
from fxhooks.ir.folding import without_shims
from fxhooks.ir.provenance import Provenance, provenance_or_blank
from fxhooks.ir.signature import Convention
from fxhooks.ir.traced_graph import modules_round
from fxhooks.objects import nesting, patterns
from fxhooks.objects.equality import identical
from fxhooks.objects.state import collector_paused
from fxhooks.objects.structures import LITERALS
from fxhooks.passes import exported, origins
from fxhooks.passes.correspondence import Correspondence
from fxhooks.passes.shim_restoration import Restoration
from fxhooks.runtime.module import TracedModule
from fxhooks.runtime.switching import SwitchingModule
from fxhooks.tracing.tracer import trace_like_stock


@collector_paused()
def attach(gm: fx.GraphModule, model: nn.Module) -> fx.GraphModule:
    """A new module that computes ``gm``'s graph on ``model``'s modules, and fires their hooks.

    Args:
        gm: a trace of ``model`` by stock FX or by torchvision's feature extractor, or the
            ``module()`` of its exported program.
        model: the model, which the result shares its children, weights and hooks with.

    Raises:
        HookError: the graph has other layers, settings or weights than the model, as after fusion.
            Or a module that gets no shims has a hook. For a later one, the call raises.

    Warns:
        UnreachableHookWarning: naming each module whose nodes the graph does not have whole.
    """
    if isinstance(gm, torch.export.ExportedProgram):
        raise TypeError("attach takes the module of an exported program. Pass program.module().")
    if not isinstance(gm, fx.GraphModule) or not isinstance(model, nn.Module):
        raise TypeError(
            f"attach takes a GraphModule and the nn.Module that it was traced from, not a "
            f"{type(gm).__name__} and a {type(model).__name__}."
        )
    is_view = isinstance(gm, TracedModule) and gm.viewed_model() is model
    hooks = [hook for table in nn_internals.hook_tables(gm).values() for hook in table.values()]
    if not is_view and not all(map(exported.is_own_hook, hooks)):
        raise HookError(
            f"The hooks on the root of this {type(gm).__name__} would not reach the new module. "
            "Remove them, and register them on the result of attach."
        )
    if exported.is_flattened(gm.graph):
        graphs = [_attach_exported(gm, model)]
    elif isinstance(getattr(gm, "train_graph", None), fx.Graph):  # an extractor
        sources = {True: nodes.fetch(gm, "train_graph"), False: nodes.fetch(gm, "eval_graph")}
        graphs = [_attach_stock(gm, source, model, mode) for mode, source in sources.items()]
    else:
        graphs = [_attach_stock(gm, gm.graph, model, None)]
    facts = (fact for graph in graphs for fact in provenance_or_blank(graph).assumptions.facts)
    lost = {fact.path: fact for fact in facts if isinstance(fact.pattern, WithoutShims)}
    for path, fact in lost.items():
        fact.holds(model.get_submodule(path), model)  # this raises if the module has a hook
    if lost:
        warnings.warn(
            f"The graph does not hold these modules exactly as {type(model).__name__} runs them, "
            f"so hooks on them cannot fire: {', '.join(map(repr, lost))}. For all hooks, trace "
            "with fxhooks.symbolic_trace or fxhooks.create_feature_extractor.",
            UnreachableHookWarning,
            stacklevel=2,
        )
    if len(graphs) > 1:
        return SwitchingModule(model, graphs)
    return TracedModule(model, graphs, edited=True)


def _attach_stock(
    gm: fx.GraphModule, source: fx.Graph, model: nn.Module, mode: bool | None
) -> fx.Graph:
    """A graph with shims, for one from stock FX or from torchvision's extractor.

    Args:
        mode: whether ``source`` was traced in train mode; ``None`` if that is not known.
    """
    for call in source.find_nodes(op="call_module"):
        _compare_layers(call.target, gm.get_submodule(call.target), model)
    if type(fx_internals.codegen_of(source)).process_outputs is not fx.CodeGen.process_outputs:
        raise HookError(
            f"This {type(gm).__name__} flattens its inputs, as after nested concrete_args, so it "
            "cannot be matched with the model. Use fxhooks.symbolic_trace."
        )
    graph = without_shims(source)
    _compare_attributes(gm, graph, model)
    alignment = _align(graph, model, mode)
    calls = [call for call in alignment.inside if call.path is not None]
    absent = {call.start for call in calls if alignment.is_absent(call)}
    present = (call for call in calls if call.start not in absent)
    changed = [str(call.path) for call in present if not alignment.is_intact(call, model)]
    known = {new: old for new, old in alignment.origins.items() if new.target is not getattr}
    match = Correspondence(alignment.reference, model, graph, gm, known)
    return _for_model(match, Restoration(match, changed, absent), mode, Convention())


def _attach_exported(gm: fx.GraphModule, model: nn.Module) -> fx.Graph:
    """A graph with shims, for the module of an exported program."""
    _compare_exported(gm, model)
    _compare_attributes(gm, gm.graph, model)
    args, kwargs = exported.example_inputs(gm.graph)
    try:
        examples: dict[str, Any] = {"example_args": args, "example_kwargs": kwargs}
        reference = trace_like_stock(model, None, False, None, **examples)
    except TraceError as error:
        raise HookError(f"Cannot find the modules of the model in this graph. {error}") from error
    graph, convention = exported.unflattened(gm.graph, reference)
    recorded = set(exported.modules_with_recorded_hooks(graph, model))
    if "" in recorded:
        raise HookError(
            f"The hooks on the root of {type(model).__name__} ran when it was exported, so the "
            "graph holds their work, and they would run twice. Remove them, or export without them."
        )
    graphs = [each.graph for each in gm.modules() if isinstance(each, fx.GraphModule)]
    work = (node for each in graphs for node in each.nodes if exported.is_computation(node))
    busy = {path for node in work for path in modules_round(node)}
    known = origins.after_export(graph, reference, model, busy | {""})
    for call in reference.find_nodes(op="call_module"):
        shim_edits.add_shims(call)
    match = Correspondence(reference, model, graph, gm, known)
    # A module need not show in any node: it may compute nothing, or only in a nested graph.
    called = [*nodes.entered_paths(reference), *sorted(busy)]
    return _for_model(match, Restoration(match, recorded), model.training, convention, called)


def _for_model(
    match: Correspondence,
    restoration: Restoration,
    mode: bool | None,
    convention: Convention,
    also_called: Iterable[str] = (),
) -> fx.Graph:
    """Give the restored graph its assumptions, such as that modules without shims have no hooks.

    Args:
        mode: the mode that the graph assumes of the root; ``None`` for any.
        also_called: the paths of modules that the model calls, but that no node may show.
    """
    graph, model = restoration.graph, match.model
    for node in restoration.copies.values():
        if node.op in ("get_attr", "call_module") and not _is_member(model, str(node.target)):
            _hold_in_graph(node, nodes.fetch(match.root, str(node.target)))
    twins = (each for node in match.graph.nodes for each in (match.origins.get(node, node), node))
    called = dict.fromkeys([*also_called, *(path for n in twins for path in modules_round(n))])
    entered = {"", *nodes.entered_paths(graph)}
    leaves = {node.target for node in graph.find_nodes(op="call_module")}
    facts = [] if mode is None else [Fact("", "training", patterns.Equal(mode))]
    for path in called:
        is_reached = path in entered or not leaves.isdisjoint(nodes.prefixes([path]))
        # Export also notes paths that the model does not have.
        if not is_reached and patterns.find_module(model, path) is not None:
            facts.append(Fact(path, UNHOOKED, WithoutShims(path)))
    # What the model's own trace assumes, the other tracer has assumed without saying so.
    assumed = dataclasses.replace(provenance_or_blank(match.reference).assumptions, arguments={})
    graph.set_codegen(HookCodeGen(Provenance(assumed, convention).adding(facts)))
    return graph


def _hold_in_graph(node: fx.Node, value: object) -> None:
    """Replace a node by a constant: it names a member that the tracer added, not the model's."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(nodes.Constant(value))
        if node.op == "call_module":  # the check of an exported program's inputs
            new = node.graph.call_method("forward", (new, *node.args))
            node.graph.call_function(guards.keep, (new,))
    shim_edits.replace_by(node, new)


def _align(graph: fx.Graph, model: nn.Module, mode: bool | None) -> origins.Alignment:
    """Trace the model, and return the trace that aligns best with ``graph``.

    Stock FX does not note the mode or the optional inputs that it traced with, so each is tried.
    """
    options: dict[str, Any] = {
        "leaf_modules": [node.target for node in graph.find_nodes(op="call_module")],
        "autowrap_functions": tuple(n.target for n in graph.nodes if n.meta.get("is_wrapped")),
    }
    parameters = inspect.signature(model.forward).parameters
    optional = (True, False) if any(p.default is None for p in parameters.values()) else (True,)
    modes = (None, not model.training) if mode is None else (mode,)
    found, failure, concrete = [], None, _concrete_args(graph, parameters)
    for choice in itertools.product(modes, optional):
        try:
            reference = trace_like_stock(model, *choice, concrete, **options)
        except TraceError as error:
            failure = error
        else:
            found.append(origins.Alignment(graph, reference))
            if not found[-1].extra:
                return found[-1]
    if not found:
        raise HookError(f"Cannot find the modules of the model in this graph. {failure}")
    return max(found, key=lambda each: len(each.twins))


def _concrete_args(graph: fx.Graph, parameters: Collection[str]) -> dict[str, object]:
    """The ``concrete_args`` of a stock trace, from the assertions that it starts with.

    Stock FX renames such a parameter ``flag_1``, and asserts that it is ``None`` or that it
    equals the value.
    """
    found: dict[str, object] = {}
    for node in graph.find_nodes(op="placeholder"):
        name = node.target.removesuffix("_1")
        if name in parameters and node.target not in parameters and len(node.users) == 1:
            (check,) = node.users
            if check.target is operator.eq or (check.op == "call_function" and not check.users):
                found[name] = check.args[1] if check.target is operator.eq else None
    return found


# The result runs on the model's members, so those must compute what the graph's own do.


def _is_member(model: nn.Module, target: str) -> bool:
    """Whether the model has this attribute, other than as a constant that stock FX left on it."""
    return _stored(model, target) is not patterns.MISSING and "_tensor_constant" not in target


def _stored(root: nn.Module, target: str) -> object:
    path, _, name = target.rpartition(".")
    owner = patterns.find_module(root, path)
    return patterns.MISSING if owner is None else lookup(owner, name)


def _compare_exported(gm: fx.GraphModule, model: nn.Module) -> None:
    """Raise unless the model has the program's weights and mode."""
    name, own = type(model).__name__, model.state_dict()
    for key, value in gm.state_dict().items():
        if not _is_member(model, key) or own.get(key, value).shape != value.shape:
            raise HookError(
                f"The graph has a weight {key!r}, which this {name} does not have. Pass the model "
                "that was exported. If a pass has changed the weights, as quantization does, run "
                "that pass with fxhooks.transform."
            )
        _compare_values(key, value, own.get(key, value), model)
    for node, is_training in exported.mode_flags(gm.graph).items():
        layer = patterns.find_module(model, path := nodes.innermost_module(node))
        follows_mode = isinstance(layer, nn.Dropout) or getattr(layer, "track_running_stats", False)
        if follows_mode and layer.training != is_training:
            raise HookError(
                f"The graph was exported with `training` of module {path!r} set to {is_training}, "
                f"and cannot change that. Put the {name} in the same mode first."
            )


def _compare_layers(path: str, layer: nn.Module, model: nn.Module) -> None:
    """Raise unless the model has a layer that computes what the graph's does."""
    if (own := patterns.find_module(model, path)) is layer:
        return
    if own is None or _classes_and_shapes(own) != _classes_and_shapes(layer):
        raise HookError(
            f"The graph calls a {type(layer).__name__} at {path!r}, which this "
            f"{type(model).__name__} does not have. Pass the model that the graph was traced "
            "from; if a pass has replaced the layer, trace with fxhooks and run the pass on that."
        )
    for (where, part), twin in zip(layer.named_modules(prefix=path), own.modules(), strict=True):
        own_values = _values_of(twin)
        for key, value in _values_of(part).items():
            _compare_values(f"{where}.{key}", value, own_values.get(key, value), model)
        if _hook_count(part) > _hook_count(twin):
            raise HookError(
                f"The graph has its own copy of {where!r}, whose hooks would not reach the new "
                "module. Remove them, and register them on the result of attach."
            )


def _hook_count(layer: nn.Module) -> int:
    return sum(map(len, nn_internals.hook_tables(layer).values()))


def _classes_and_shapes(layer: nn.Module) -> object:
    shapes = {key: getattr(value, "shape", None) for key, value in layer.state_dict().items()}
    return [(path, type(part)) for path, part in layer.named_modules()], shapes


def _values_of(layer: nn.Module) -> dict[str, object]:
    """A layer's settings, such as a stride, its buffers, saved or not, and its weights."""
    settings = {
        key: value
        for key, value in vars(layer).items()
        if not key.startswith("_") and key != "training"
        if all(type(each) in LITERALS for _, each in nesting.leaves(value))
    }
    return settings | dict(layer.named_buffers(recurse=False)) | layer.state_dict()


def _compare_attributes(gm: fx.GraphModule, graph: fx.Graph, model: nn.Module) -> None:
    """Raise unless the model has the tensors that the graph reads outside its layers."""
    for target in (node.target for node in graph.find_nodes(op="get_attr")):
        value, own = _stored(gm, target), _stored(model, target)
        if torch.is_tensor(value) and _is_member(model, target) and not isinstance(own, property):
            _compare_values(target, value, own, model)


def _compare_values(path: str, value: object, own: object, model: nn.Module) -> None:
    if isinstance(value, torch.Tensor) and isinstance(own, torch.Tensor):
        is_same = value is own or identical(value.to(own), own)  # a model may be moved or cast
    else:
        is_same = repr(value) == repr(own)
    if not is_same:
        raise HookError(
            f"The graph has another {path!r} than this {type(model).__name__}, and would give "
            "another result on the model's. If a pass has changed it, as fusion does, do so with "
            "fxhooks.transform. If a copy was trained, load its state_dict into the model first."
        )
