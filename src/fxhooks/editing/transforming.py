"""``transform``: run a pass on a copy of a traced module, and keep the hooks."""

import copy
import dataclasses
import warnings
from collections.abc import Callable

import torch
from torch import fx, nn
from torch.fx.passes.infra.pass_base import PassResult

from fxhooks import torch_private
from fxhooks.editing import dataflow, exported, module_edges, private_copy, stripping, transformed
from fxhooks.editing.correspondence import Correspondence
from fxhooks.editing.hook_transfer import HookTransfer
from fxhooks.editing.plain_code import is_mode
from fxhooks.editing.private_copy import Reference, is_mode_fact
from fxhooks.editing.shim_restoration import Restoration, restore_shims
from fxhooks.editing.transformed import Transformed, TransformedView
from fxhooks.errors import GuardError, UnreachableHookWarning, describe_path
from fxhooks.runtime import nodes
from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.assumptions.facts import Fact
from fxhooks.runtime.code.generator import HookCodeGen, provenance_or_blank
from fxhooks.runtime.code.signature import Convention
from fxhooks.runtime.entry import EntryCheck
from fxhooks.runtime.module import TracedModule
from fxhooks.runtime.provenance import Provenance
from fxhooks.runtime.switching import SwitchingModule

Pass = Callable[[fx.GraphModule], "nn.Module | torch.export.ExportedProgram | PassResult | None"]

_IDENTITY = (nodes.NAME, nodes.PLACE, nodes.SOURCE)


def transform(gm: fx.GraphModule, fn: Pass) -> fx.GraphModule:
    """Run a pass on a private copy of ``gm``, and return its result with hooks that fire.

    The pass sees what stock FX would give it: no shims and no hooks. Afterwards each module whose
    input and output are still in the graph gets its shims back, and a copy of the model's hooks.
    Neither ``gm`` nor its model is changed, and the result shares no weight with them.

    Args:
        gm: a traced module, an extractor, or an earlier result of ``transform``.
        fn: takes a GraphModule. It returns a GraphModule, an exported program or a
            ``PassResult``, or ``None`` if it has edited its argument.

    Raises:
        GuardError: none of the graphs of ``gm`` fits its model as that is now.

    Warns:
        UnreachableHookWarning: for each hook that has no place in the result.
    """
    if not isinstance(gm, TracedModule):
        raise TypeError(
            f"transform takes a module that fxhooks has traced, not a {type(gm).__name__}. Pass "
            "fxhooks.symbolic_trace(model), or fxhooks.attach(gm, model) for a stock graph."
        )
    if not callable(fn):
        raise TypeError(f"The pass must be callable, not a {type(fn).__name__}.")
    model = gm.viewed_model()
    stripping.refuse_own_call("transform", gm)
    reference = _fitting_reference(gm)
    if reference.unopened:
        warnings.warn(
            f"The pass cannot see into {', '.join(map(describe_path, reference.unopened))}: a "
            "module that had hooks when it was traced is a leaf, which is opened only as far as "
            "that needs no example inputs. Trace with hooked='inline', or hook it after tracing.",
            stacklevel=2,
        )
    node_hooks = {
        hook: hook.site.locate(reference.graph)
        for hook in gm.graph_set().hooks
        if not hook.optional
    }
    plain = private_copy.private_copy(reference, model, type(gm).__name__)
    if isinstance(model, Transformed):  # convert_fx reads what prepare_fx has left there
        plain.meta = copy.copy(gm.meta)
        transformed.take_over_state(plain, model)

    result = _graph_module(fn(plain), plain)

    root = Transformed(result)
    root.is_exported = isinstance(model, Transformed) and model.is_exported
    convention = reference.known.convention
    if exported.is_flattened(result.graph):
        _refuse_change_of_mode(reference, model, plain)
        graph, root.is_exported = exported.unflattened(result.graph), True
        convention = exported.order_keywords(graph, result.graph, reference.graph)
        if not graph.find_nodes(op="call_module", target=exported.INPUT_CHECK):
            torch_private.child_table(root).pop(exported.INPUT_CHECK, None)
    else:
        graph = nodes.copy_graph(result.graph)
        if _parameters(graph) != _parameters(reference.graph):
            convention = Convention()
    if root.is_exported:
        flags = exported.mode_flags(graph).values()
        root.training = any(flags) if flags else plain.training
    exported.merge_repeated_dequantization(graph)
    match = _correspondence(reference.graph, model, graph, root)
    restoration = restore_shims(match)
    _name_nodes(match, restoration)
    known = _provenance(reference, match, restoration, root, convention)
    restoration.graph.set_codegen(HookCodeGen(known))

    needed = [*map(nodes.entered_path, restoration.graph.nodes)]
    needed += [*map(_owner_of, filter(is_mode, restoration.graph.nodes))]
    needed += [fact.path for fact in known.assumptions.facts]
    root.add_containers(filter(None, needed), model)
    transfer = HookTransfer(match, restoration)
    transfer.copy_module_hooks(gm, root)
    transfer.copy_weight_hooks(model, root)
    root.follow_modes(model)
    root.out_of_reach = transfer.out_of_reach(root)
    root.fused_layers = frozenset(transfer.fused).union(getattr(model, "fused_layers", ()))
    root.lost_modules = frozenset(transfer.lost).union(getattr(model, "lost_modules", ()))
    new = TransformedView(root, restoration.graph, edited=True)
    new.meta = result.meta
    transfer.copy_node_hooks(node_hooks, new)
    for hook in transfer.homeless:
        warnings.warn(
            f"The {hook} will not fire in the transformed module: the pass has fused, replaced or "
            "removed a value that it needs. Hook a module around it, or keep the pass off it.",
            UnreachableHookWarning,
            stacklevel=2,
        )
    return new


def _fitting_reference(gm: TracedModule) -> Reference:
    """The first of the module's graphs that is right for its model in the mode that it is in."""
    causes, baseline = [], gm.graph_set().baseline
    graphs = list(stripping.whole_graphs(gm, with_hooks=False))
    if isinstance(gm, SwitchingModule) and not baseline.is_changed:
        # An extractor shows torchvision's graph, but the usual call leaves optional inputs out.
        graphs.sort(key=_takes_optional_input)
    for graph in graphs:
        reference = private_copy.reference_for(graph, gm.viewed_model(), baseline.changed_modules)
        cause = EntryCheck(reference.known.assumptions, []).broken_fact(gm)
        if cause is None:
            return reference
        causes.append(cause)
    raise stripping.no_graph_fits("transform", gm, causes[0])


def _takes_optional_input(graph: fx.Graph) -> bool:
    """Whether a graph that was traced without examples takes a ``mask=None`` as given."""
    arguments = provenance_or_blank(graph).assumptions.arguments
    optional = (node for node in graph.find_nodes(op="placeholder") if node.args == (None,))
    return any(arguments.get(node.target) == patterns.PRESENT for node in optional)


def _parameters(graph: fx.Graph) -> list[object]:
    return [node.target for node in graph.find_nodes(op="placeholder")]


def _owner_of(attribute: fx.Node) -> str:
    return str(attribute.target).rpartition(".")[0]


def _graph_module(result: object, plain: fx.GraphModule) -> fx.GraphModule:
    if result is None:
        return plain
    if isinstance(result, PassResult):
        result = result.graph_module
    if isinstance(result, torch.export.ExportedProgram):
        result = result.module()
    if not isinstance(result, fx.GraphModule):
        raise TypeError(
            f"The pass returned a {type(result).__name__}. It must return a GraphModule or an "
            "exported program, or None if it has edited the module that it was given."
        )
    # The first class is the one that FX makes for each GraphModule.
    for cls in type(result).__mro__[1:]:
        if (
            cls is not fx.GraphModule
            and issubclass(cls, fx.GraphModule)
            and "__call__" in vars(cls)
        ):
            warnings.warn(
                f"The pass returned a {cls.__name__}, which has a __call__ of its own. The "
                "transformed module only runs its graph, so do that call's work in the pass.",
                stacklevel=3,
            )
    return result


def _refuse_change_of_mode(reference: Reference, model: nn.Module, plain: nn.Module) -> None:
    """An export in another mode would mix that mode's layers with this mode's graph."""
    paths = [fact.path for fact in reference.known.assumptions.facts if is_mode_fact(fact)]
    paths += map(_owner_of, filter(is_mode, reference.graph.nodes))
    if paths and plain.training != model.training:
        raise GuardError(
            f"The pass has changed the mode and then exported, but the graph holds the mode of "
            f"{describe_path(paths[0])} as it was. Set the mode before you call transform."
        )


def _correspondence(
    reference: fx.Graph, model: nn.Module, graph: fx.Graph, root: Transformed
) -> Correspondence:
    origins = private_copy.origins_in(graph, reference)
    if root.is_exported:
        origins = {
            new: old
            for new, old in origins.items()
            if exported.is_operation(new)
            or (new.op == old.op != "get_attr" and new.target == old.target)
        }
    called = {old for new, old in origins.items() if new.op == old.op and new.target == old.target}
    for call in reference.find_nodes(op="call_module"):
        if call not in called and not dataflow.is_observer(call, model):
            module_edges.add_shims(call)
    return Correspondence(reference, model, graph, root, origins)


def _name_nodes(match: Correspondence, restoration: Restoration) -> None:
    """A name goes with a value: the node that gives it has the name, and no other node."""
    for node in restoration.copies.values():
        custom = {k: v for k, v in node.meta.pop("custom", {}).items() if k != private_copy.ORIGIN}
        node.meta = {key: value for key, value in node.meta.items() if key not in _IDENTITY}
        if custom:
            node.meta["custom"] = custom
    for old, new in match.values.items():
        restoration.copies[new].meta.update({k: old.meta[k] for k in _IDENTITY if k in old.meta})


def _provenance(
    reference: Reference,
    match: Correspondence,
    restoration: Restoration,
    root: Transformed,
    convention: Convention,
) -> Provenance:
    """What the result still assumes: the model's other attributes are now part of the graph."""
    known = reference.known
    facts = list(filter(is_mode_fact, known.assumptions.facts))
    for node in match.reference.nodes:
        is_fixed = node not in restoration.live_modes and node not in match.skipped
        if is_fixed and not match.folding.is_needless(node):
            for mode in filter(is_mode, match.inputs_of(node)):
                value = nodes.fetch(match.model, str(mode.target))
                facts.append(Fact(_owner_of(mode), "training", patterns.Equal(value)))
    if root.is_exported:
        facts = [Fact("", "training", patterns.Equal(root.training))]
    called = nodes.whole_modules(restoration.graph)
    return Provenance(
        dataclasses.replace(known.assumptions, facts=tuple(facts)),
        convention,
        {path: reason for path, reason in known.leaves.items() if path in called},
        known.functions,
    )
