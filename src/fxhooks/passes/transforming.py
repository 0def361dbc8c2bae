"""``transform``: run a pass on a copy of a traced module, and keep the hooks."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator

import torch
from torch import fx, nn
from torch.fx.passes.infra.pass_base import PassResult

from fxhooks.assumptions.facts import Fact
from fxhooks.codegen.generator import HookCodeGen
from fxhooks.codegen.retracing import is_mode, is_mode_fact, mode_fact
from fxhooks.compat import nn_internals
from fxhooks.errors import GuardError, HookError, describe_path
from fxhooks.ir import names, nodes
from fxhooks.ir.provenance import Provenance, provenance_or_blank
from fxhooks.ir.signature import Convention
from fxhooks.objects import patterns
from fxhooks.objects.state import collector_paused
from fxhooks.passes import (
    dataflow,
    exported,
    leaving,
    module_edges,
    private_copy,
    stripping,
    transformed,
)
from fxhooks.passes.correspondence import Correspondence
from fxhooks.passes.hook_transfer import HookTransfer
from fxhooks.passes.leaving import mode_behind
from fxhooks.passes.shim_restoration import Restoration, restore_shims
from fxhooks.passes.transformed import Transformed, TransformedView
from fxhooks.runtime.module import TracedModule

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
        HookError: the pass has left no place for one of the hooks that ``gm`` has now.
    """
    if not isinstance(gm, TracedModule):
        raise TypeError(
            f"transform takes a module that fxhooks has traced, not a {type(gm).__name__}. Pass "
            "fxhooks.symbolic_trace(model), or fxhooks.attach(gm, model) for a stock graph."
        )
    if not callable(fn):
        raise TypeError(f"The pass must be callable, not a {type(fn).__name__}.")
    stripping.refuse_own_call("transform", gm)
    with collector_paused():
        model, edited = gm.viewed_model(), gm.graph_set().baseline.changed_modules
        prepare = functools.partial(private_copy.choose_leaves, model=model, edited=edited)
        reference = leaving.leaving_graph(gm, "transform", for_pass=prepare)
        plain = private_copy.private_copy(reference, model, type(gm).__name__)
    if isinstance(model, Transformed):  # convert_fx reads what prepare_fx has left there
        plain.meta = copy.copy(gm.meta)
        transformed.take_over_state(plain, model)
    return _with_hooks(gm, reference, plain, _graph_module(fn(plain), plain))


@collector_paused()
def _with_hooks(
    gm: TracedModule, reference: fx.Graph, plain: fx.GraphModule, result: fx.GraphModule
) -> TransformedView:
    """A traced module that computes what a pass has made of ``plain``, with the hooks of ``gm``.

    Args:
        reference: the graph that ``plain`` was made from, with its shims.
    """
    model, hooks = gm.viewed_model(), [hook for hook in gm.graph_set().hooks if not hook.optional]
    node_hooks = {hook: names.nodes_for(hook.site, reference, gm) for hook in hooks}
    root, before = Transformed(result), provenance_or_blank(reference)
    root.is_exported = isinstance(model, Transformed) and model.is_exported
    convention = before.convention
    if exported.is_flattened(result.graph):
        _refuse_change_of_mode(reference, before, model, plain)
        graph, root.is_exported = exported.unflattened(result.graph), True
        convention = exported.order_keywords(graph, result.graph, reference)
        if not graph.find_nodes(op="call_module", target=exported.INPUT_CHECK):
            nn_internals.child_table(root).pop(exported.INPUT_CHECK, None)
    else:
        graph = nodes.copy_graph(result.graph)
        if _parameters(graph) != _parameters(reference):
            convention = Convention()
    if root.is_exported:
        flags = exported.mode_flags(graph).values()
        root.training = any(flags) if flags else plain.training
    exported.merge_repeated_dequantization(graph)
    match = _correspondence(reference, model, graph, root)
    restoration = restore_shims(match)
    _name_nodes(match, restoration)
    known = _provenance(before, match, restoration, root, convention)

    needed = [*map(nodes.entered_path, restoration.graph.nodes)]
    needed += [*map(_owner_of, filter(is_mode, restoration.graph.nodes))]
    needed += [fact.path for fact in known.assumptions.facts]
    root.add_containers(filter(None, needed), model)
    transformed.fix_attributes(root, before)
    restoration.graph.set_codegen(HookCodeGen(known.adding(_facts_on_copies(before, root))))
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
    if transfer.homeless:
        raise HookError(
            "The pass has fused, replaced or removed a value that these hooks need, so they would "
            f"not fire: {'; '.join(transfer.homeless)}. Remove them, hook a module around each "
            "instead, or keep the pass off those modules."
        )
    return new


def _facts_on_copies(known: Provenance, root: Transformed) -> Iterator[Fact]:
    """The facts on nested attributes, such as a list or a config, that the result still checks.

    A ``Container`` refuses an assignment to such an attribute, but cannot see a change inside it.
    """
    for fact in known.assumptions.facts:
        owner = patterns.find_module(root, fact.path)
        is_nested = isinstance(fact.pattern, patterns.Parts | patterns.Entries)
        if is_nested and fact.name in getattr(owner, "fixed_names", ()) and fact.holds(owner, root):
            yield fact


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
    if callable(fold := getattr(result, "run_folding", None)):  # its __call__ would do this once
        fold()
        return result
    # The first class is the one that FX makes for each GraphModule.
    for cls in type(result).__mro__[1 : type(result).__mro__.index(fx.GraphModule)]:
        if "__call__" in vars(cls):
            raise HookError(
                f"The pass returned a {cls.__name__}, whose own __call__ would not run. Do that "
                "call's work in the pass, and return torch.fx.GraphModule(result, result.graph)."
            )
    return result


def _refuse_change_of_mode(
    reference: fx.Graph, known: Provenance, model: nn.Module, plain: nn.Module
) -> None:
    """An export in another mode would mix that mode's layers with this mode's graph."""
    paths = [fact.path for fact in known.assumptions.facts if is_mode_fact(fact)]
    paths += map(_owner_of, filter(is_mode, reference.nodes))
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
    """Move each node name of the reference to the new node that gives the same value."""
    for node in restoration.copies.values():
        custom = {k: v for k, v in node.meta.pop("custom", {}).items() if k != private_copy.ORIGIN}
        node.meta = {key: value for key, value in node.meta.items() if key not in _IDENTITY}
        if custom:
            node.meta["custom"] = custom
    for old, new in match.values.items():
        restoration.copies[new].meta.update({k: old.meta[k] for k in _IDENTITY if k in old.meta})


def _provenance(
    known: Provenance,
    match: Correspondence,
    restoration: Restoration,
    root: Transformed,
    convention: Convention,
) -> Provenance:
    """What the result still assumes: the model's other attributes are now part of the graph."""
    facts = list(filter(is_mode_fact, known.assumptions.facts))
    for node in match.reference.nodes:
        is_fixed = node not in restoration.live_modes and node not in match.skipped
        if is_fixed and not match.folding.is_needless(node) and mode_behind(node) is None:
            modes = filter(None, map(mode_behind, match.inputs_of(node)))
            facts += [mode_fact(mode, match.model) for mode in modes]
    if root.is_exported:
        facts = [Fact("", "training", patterns.Equal(root.training))]
    called = nodes.whole_modules(restoration.graph)
    return Provenance(
        dataclasses.replace(known.assumptions, facts=tuple(facts)),
        convention,
        {path: reason for path, reason in known.leaves.items() if path in called},
        known.functions,
    )
