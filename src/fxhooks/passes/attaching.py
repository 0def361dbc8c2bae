"""``attach``: module hooks for a graph that another tracer has flattened."""

import dataclasses
import inspect
import operator
import warnings

import torch
from torch import fx, nn

from fxhooks.assumptions.facts import UNHOOKED, Fact, WithoutShims, lookup
from fxhooks.codegen.generator import HookCodeGen
from fxhooks.compat import fx_internals, nn_internals
from fxhooks.errors import HookError, TraceError, UnreachableHookWarning
from fxhooks.ir import guards, nodes
from fxhooks.ir.provenance import Provenance, provenance_or_blank
from fxhooks.ir.signature import Convention
from fxhooks.objects import nesting, patterns
from fxhooks.objects.equality import identical
from fxhooks.objects.state import collector_paused
from fxhooks.objects.structures import LITERALS
from fxhooks.passes import exported, module_edges
from fxhooks.passes.alignment import Alignment, exported_origins
from fxhooks.passes.correspondence import Correspondence
from fxhooks.passes.shim_restoration import Restoration, restore_shims
from fxhooks.passes.stripping import without_shims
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
    lost: dict[str, None] = {}
    result: fx.GraphModule
    if exported.is_flattened(gm.graph):
        result = TracedModule(model, _attach_exported(gm, model, lost), edited=True)
    elif isinstance(getattr(gm, "train_graph", None), fx.Graph):  # an extractor
        graphs = {True: nodes.fetch(gm, "train_graph"), False: nodes.fetch(gm, "eval_graph")}
        result = SwitchingModule(
            model, [_attach(gm, graph, model, mode, lost) for mode, graph in graphs.items()]
        )
    else:
        result = TracedModule(model, _attach(gm, gm.graph, model, None, lost), edited=True)
    for path in lost:
        WithoutShims(path).matches(model.get_submodule(path), model)
    if lost:
        warnings.warn(
            f"The graph does not hold these modules exactly as {type(model).__name__} runs them, "
            f"so hooks on them cannot fire: {', '.join(map(repr, lost))}. For all hooks, trace "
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
    if type(fx_internals.codegen_of(source)).process_outputs is not fx.CodeGen.process_outputs:
        raise HookError(
            f"This {type(gm).__name__} flattens its inputs, as after nested concrete_args, so it "
            "cannot be matched with the model. Use fxhooks.symbolic_trace."
        )
    graph = without_shims(source)
    _compare_attributes(gm, graph, model)
    alignment = _align(graph, model, mode, leaves)
    absent = {call.start for call in alignment.inside if alignment.is_absent(call)}
    changed = {
        str(call.path)
        for call in alignment.inside
        if call.start not in absent and not alignment.is_intact(call, model)
    }
    # Stock FX records `x.shape` where it is first used, so its position tells nothing.
    origins = {new: old for new, old in alignment.origins.items() if new.target is not getattr}
    match = Correspondence(alignment.reference, model, graph, gm, origins)
    restoration = restore_shims(match, changed, absent)
    return _finish(gm, model, match, restoration, mode, lost, Convention())


def _attach_exported(gm: fx.GraphModule, model: nn.Module, lost: dict[str, None]) -> fx.Graph:
    graph = exported.unflattened(gm.graph)
    _compare_exported(gm, model)
    _compare_attributes(gm, graph, model)
    args, kwargs = exported.example_inputs(gm.graph)
    try:
        reference = trace_like_stock(
            model, None, False, None, example_args=args, example_kwargs=kwargs
        )
    except TraceError as error:
        raise HookError(f"Cannot find the modules of the model in this graph. {error}") from error
    recorded = exported.modules_with_recorded_hooks(graph, model)
    if "" in recorded:
        raise HookError(
            f"The hooks on the root of {type(model).__name__} ran when it was exported, so the "
            "graph holds their work, and they would run twice. Remove them, or export without them."
        )
    convention = exported.order_keywords(graph, gm.graph, reference)
    graphs = [each.graph for each in gm.modules() if isinstance(each, fx.GraphModule)]
    work = (node for each in graphs for node in each.nodes if exported.is_computation(node))
    busy = {path for node in work for path in exported.open_modules(node)}
    origins = exported_origins(graph, reference, model, busy | {""})
    for call in reference.find_nodes(op="call_module"):
        module_edges.add_shims(call)
    match = Correspondence(reference, model, graph, gm, origins)
    restoration = restore_shims(match, recorded)
    # A module need not show in any node: it may compute nothing, or only in a nested graph.
    called = [*filter(None, map(nodes.entered_path, reference.nodes)), *sorted(busy)]
    _note_unreachable(called, restoration.graph, model, lost)
    return _finish(gm, model, match, restoration, model.training, lost, convention)


def _note_unreachable(
    paths: list[str], graph: fx.Graph, model: nn.Module, lost: dict[str, None]
) -> None:
    reachable = {"", *map(nodes.entered_path, graph.nodes)}
    leaves = {str(node.target) for node in graph.find_nodes(op="call_module")}
    for path in dict.fromkeys(paths):
        is_module = patterns.find_module(model, path) is not None  # export makes some up
        is_in_leaf = not leaves.isdisjoint(nodes.prefixes([path]))
        if is_module and path not in reachable and not is_in_leaf:
            lost[path] = None


def _finish(
    gm: fx.GraphModule,
    model: nn.Module,
    match: Correspondence,
    restoration: Restoration,
    mode: bool | None,
    lost: dict[str, None],
    convention: Convention,
) -> fx.Graph:
    """Make the graph one for the model, and add the modules that have no shims to ``lost``."""
    graph = restoration.graph
    for node in restoration.copies.values():
        if node.op in ("get_attr", "call_module") and not _is_member(model, str(node.target)):
            _hold_in_graph(node, nodes.fetch(gm, str(node.target)))
    twins = (each for node in match.graph.nodes for each in (match.origins.get(node, node), node))
    called = [path for node in twins for path in exported.open_modules(node)]
    _note_unreachable(called, graph, model, lost)
    # What the model's own trace assumes, the other tracer has assumed without saying so.
    assumed = provenance_or_blank(match.reference).assumptions
    known = Provenance(dataclasses.replace(assumed, arguments={}), convention)
    facts = [] if mode is None else [Fact("", "training", patterns.Equal(mode))]
    facts += [Fact(path, UNHOOKED, WithoutShims(path)) for path in lost]
    graph.set_codegen(HookCodeGen(known.adding(facts)))
    return graph


def _is_member(model: nn.Module, target: str) -> bool:
    path, _, name = target.rpartition(".")
    owner = patterns.find_module(model, path)
    if owner is None or name.startswith("_tensor_constant"):  # stock FX leaves those on the model
        return False
    return lookup(owner, name) is not patterns.MISSING


def _hold_in_graph(node: fx.Node, value: object) -> None:
    """Replace a node that names something that a tracer has made, such as a constant tensor."""
    graph = node.graph
    with graph.inserting_before(node):
        new = graph.call_function(nodes.Constant(value))
        if node.op == "call_module":  # the check of an exported program's inputs
            new = graph.call_method("forward", (new, *node.args))
            graph.call_function(guards.keep, (new,))
    node.replace_all_uses_with(new)
    graph.erase_node(node)


def _compare_exported(gm: fx.GraphModule, model: nn.Module) -> None:
    """Raise unless the model has the program's weights and mode."""
    name = type(model).__name__
    own, weights = model.state_dict(), gm.state_dict()
    for key, value in weights.items():
        if not _is_member(model, key) or (key in own and own[key].shape != value.shape):
            raise HookError(
                f"The graph has a weight {key!r}, which this {name} does not have. Pass the model "
                "that was exported. If a pass has changed the weights, as quantization does, run "
                "that pass with fxhooks.transform."
            )
        if key in own and not _is_same_value(value, own[key]):
            raise _other_value(key, model)
    for node, is_training in exported.mode_flags(gm.graph).items():
        path = (exported.open_modules(node) or [""])[-1]
        layer = patterns.find_module(model, path)
        follows_mode = isinstance(layer, nn.Dropout) or getattr(layer, "track_running_stats", False)
        if layer is not None and follows_mode and layer.training != is_training:
            raise HookError(
                f"The graph was exported with `training` of module {path!r} set to {is_training}, "
                f"and cannot change that. Put the {name} in the same mode first."
            )


def _compare_layers(path: str, layer: nn.Module, model: nn.Module) -> None:
    """Raise unless the model has a layer that computes what the graph's does."""
    own, name = patterns.find_module(model, path), type(model).__name__
    if own is layer:
        return
    weights, own_weights = layer.state_dict(), {} if own is None else own.state_dict()
    shapes = {key: getattr(value, "shape", None) for key, value in weights.items()}
    own_shapes = {key: getattr(value, "shape", None) for key, value in own_weights.items()}
    if own is None or type(own) is not type(layer) or shapes != own_shapes:
        raise HookError(
            f"The graph calls a {type(layer).__name__} at {path!r}, which this {name} does not "
            "have. Pass the model that the graph was traced from; if a pass has replaced the "
            "layer, trace with fxhooks and run the pass on that."
        )
    own_parts = dict(own.named_modules(prefix=path))
    for where, part in layer.named_modules(prefix=path):
        twin = own_parts.get(where)
        if twin is None or type(twin) is not type(part):
            raise _other_value(where, model)
        own_values = _values_of(twin)
        for key, value in _values_of(part).items():
            if key in own_values and not _is_same_value(value, own_values[key]):
                raise _other_value(f"{where}.{key}", model)
        if _hook_count(part) > _hook_count(twin):
            raise HookError(
                f"The graph has its own copy of {where!r}, whose hooks would not reach the new "
                "module. Remove them, and register them on the result of attach."
            )
    for key, value in weights.items():  # a quantized layer has its weights nowhere else
        if not _is_same_value(value, own_weights[key]):
            raise _other_value(f"{path}.{key}", model)


def _compare_attributes(gm: fx.GraphModule, graph: fx.Graph, model: nn.Module) -> None:
    """Raise unless the model has the tensors that the graph reads outside its layers."""
    for node in graph.find_nodes(op="get_attr"):
        path, _, name = node.target.rpartition(".")
        owner = patterns.find_module(gm, path)
        if owner is not None and _is_member(model, node.target):
            value, own = lookup(owner, name), lookup(model.get_submodule(path), name)
            is_stored = isinstance(value, torch.Tensor) and not isinstance(own, property)
            if is_stored and not _is_same_value(value, own):
                raise _other_value(node.target, model)


def _values_of(layer: nn.Module) -> dict[str, object]:
    """Its settings, such as a stride, and its buffers, of which the state dict may lack some."""
    settings = {
        key: value
        for key, value in vars(layer).items()
        if not key.startswith("_") and key != "training"
        if all(type(each) in LITERALS for _, each in nesting.leaves(value))
    }
    return settings | dict(layer.named_buffers(recurse=False))


def _hook_count(layer: nn.Module) -> int:
    return sum(map(len, nn_internals.hook_tables(layer).values()))


def _other_value(path: str, model: nn.Module) -> HookError:
    return HookError(
        f"The graph has another {path!r} than this {type(model).__name__}, and would give another "
        "result on the model's. If a pass has changed it, as fusion does, run that pass with "
        "fxhooks.transform. If a copy was trained, load its state_dict into the model first."
    )


def _is_same_value(value: object, own: object) -> bool:
    """A model may have been moved or cast since it was traced."""
    if isinstance(value, torch.Tensor) and isinstance(own, torch.Tensor):
        return identical(value.to(own), own)
    return repr(value) == repr(own)


def _align(source: fx.Graph, model: nn.Module, mode: bool | None, leaves: list[str]) -> Alignment:
    """Trace the model, and return the trace that aligns best with ``source``.

    Stock FX does not note the mode or the optional inputs that it traced with, so each is tried.
    """
    functions = [node.target for node in source.nodes if node.meta.get("is_wrapped")]
    found, failure = [], None
    for training in (None, not model.training) if mode is None else (mode,):
        for optional_inputs in (True, False):
            try:
                reference = trace_like_stock(
                    model,
                    training,
                    optional_inputs,
                    _concrete_args(source, model),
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


def _concrete_args(graph: fx.Graph, model: nn.Module) -> dict[str, object]:
    """The ``concrete_args`` of a stock trace, from the assertions that it starts with.

    Stock FX renames such a parameter ``flag_1``, and asserts that it is ``None`` or that it
    equals the value.
    """
    found: dict[str, object] = {}
    parameters = inspect.signature(model.forward).parameters
    for node in graph.find_nodes(op="placeholder"):
        name = node.target.removesuffix("_1")
        if name not in parameters or node.target in parameters or len(node.users) != 1:
            continue
        (check,) = node.users
        if check.target is operator.eq:
            found[name] = check.args[1]
        elif check.op == "call_function" and not check.users:
            found[name] = None
    return found
