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
from fxhooks.ir import names, nodes, shim_edits
from fxhooks.ir.provenance import Provenance, provenance_or_blank
from fxhooks.ir.signature import Convention
from fxhooks.objects import patterns
from fxhooks.objects.state import collector_paused
from fxhooks.passes import dataflow, exported, leaving, origins, private_copy, stripping
from fxhooks.passes.correspondence import Correspondence
from fxhooks.passes.hook_transfer import HookTransfer
from fxhooks.passes.shim_restoration import Restoration
from fxhooks.passes.transformed import Transformed, TransformedView, take_over_state
from fxhooks.runtime.module import TracedModule

Pass = Callable[[fx.GraphModule], "nn.Module | torch.export.ExportedProgram | PassResult | None"]

# The keys of Node.meta that say which of the model's values a node gives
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
        take_over_state(plain, model)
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
    is_flattened = exported.is_flattened(result.graph)
    root.is_exported = is_flattened or (isinstance(model, Transformed) and model.is_exported)
    if is_flattened:
        _refuse_change_of_mode(reference, model, plain)
        graph, convention = exported.unflattened(result.graph, reference)
        if not graph.find_nodes(op="call_module", target=exported.INPUT_CHECK):
            nn_internals.child_table(root).pop(exported.INPUT_CHECK, None)
    else:
        graph = nodes.copy_graph(result.graph)
        old, new = ([n.target for n in g.find_nodes(op="placeholder")] for g in (reference, graph))
        convention = before.convention if old == new else Convention()
    if root.is_exported:
        flags = exported.mode_flags(graph).values()
        root.training = any(flags) if flags else plain.training
    exported.merge_repeated_dequantization(graph, root)
    match = _correspondence(reference, model, graph, root)
    restoration = Restoration(match)
    _name_nodes(match, restoration)

    # The result has no model to trace again, so it holds the model's attributes as constants. It
    # only goes on checking the modes, and the insides of nested attributes.
    graph, facts = restoration.graph, [*_fixed_modes(match, restoration)]
    if root.is_exported:
        facts = [Fact("", "training", patterns.Equal(root.training))]
    entered = nodes.entered_paths(graph)
    root.follow(model, before, [*entered, *_mode_owners(graph), *(fact.path for fact in facts)])
    facts = [*_facts_on_copies(before, root), *facts]
    assumed = dataclasses.replace(before.assumptions, facts=tuple(facts))
    called = nodes.whole_modules(graph)
    leaves = {path: reason for path, reason in before.leaves.items() if path in called}
    graph.set_codegen(HookCodeGen(Provenance(assumed, convention, leaves, before.functions)))

    transfer = HookTransfer(match, restoration)
    transfer.copy_module_hooks(gm, root)
    transfer.copy_weight_hooks(model, root)
    root.out_of_reach = transfer.out_of_reach()
    root.fused_layers = frozenset(transfer.fused).union(getattr(model, "fused_layers", ()))
    root.lost_modules = frozenset(transfer.lost).union(getattr(model, "lost_modules", ()))
    view = TransformedView(root, graph, edited=True)
    view.meta = result.meta
    transfer.copy_node_hooks(node_hooks, view)
    if transfer.unplaced:
        raise HookError(
            "The pass has fused, replaced or removed a value that these hooks need, so they would "
            f"not fire: {'; '.join(transfer.unplaced)}. Remove them, hook a module around each "
            "instead, or keep the pass off those modules."
        )
    return view


def _facts_on_copies(known: Provenance, root: Transformed) -> Iterator[Fact]:
    """The facts on nested attributes, such as a list or a config, that the result still checks.

    A ``Container`` refuses an assignment to such an attribute, but cannot see a change inside it.
    """
    for fact in known.assumptions.facts:
        owner = patterns.find_module(root, fact.path)
        is_nested = isinstance(fact.pattern, patterns.Parts | patterns.Entries)
        if is_nested and fact.name in getattr(owner, "fixed_names", ()) and fact.holds(owner, root):
            yield fact


def _fixed_modes(match: Correspondence, restoration: Restoration) -> Iterator[Fact]:
    """The modes that the trace has assumed, and those that the result holds as constants."""
    yield from filter(is_mode_fact, provenance_or_blank(match.reference).assumptions.facts)
    for node in match.reference.nodes if _mode_owners(match.reference) else ():
        is_fixed = node not in restoration.live_modes and node not in match.skipped
        if is_fixed and not match.folding.is_needless(node) and not leaving.mode_behind(node):
            modes = filter(None, map(leaving.mode_behind, match.inputs_of(node)))
            yield from (mode_fact(mode, match.model) for mode in modes)


def _mode_owners(graph: fx.Graph) -> list[str]:
    """The paths of the modules whose mode a graph reads."""
    return [n.target.rpartition(".")[0] for n in graph.find_nodes(op="get_attr") if is_mode(n)]


def _graph_module(result: object, plain: fx.GraphModule) -> fx.GraphModule:
    """What a pass has returned, as a GraphModule whose graph is all that it runs."""
    result = plain if result is None else result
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


def _refuse_change_of_mode(reference: fx.Graph, model: nn.Module, plain: nn.Module) -> None:
    """An export in another mode would mix that mode's layers with this mode's graph."""
    paths = [*leaving.assumed_modes(reference), *_mode_owners(reference)]
    if paths and plain.training != model.training:
        raise GuardError(
            f"The pass has changed the mode and then exported, but the graph holds the mode of "
            f"{describe_path(paths[0])} as it was. Set the mode before you call transform."
        )


def _correspondence(
    reference: fx.Graph, model: nn.Module, graph: fx.Graph, root: Transformed
) -> Correspondence:
    """Pair the result with the reference, after giving shims to each layer that is gone."""
    found = origins.after_pass(graph, root, reference)
    same = {new for new, old in found.items() if (new.op, new.target) == (old.op, old.target)}
    if root.is_exported:  # export also puts origins on its checks, and on each read of a weight
        same -= set(graph.find_nodes(op="get_attr"))
        found = {n: old for n, old in found.items() if n in same or exported.does_own_work(n)}
    called = set(map(found.get, same))
    for call in reference.find_nodes(op="call_module"):
        if call not in called and dataflow.conversion(call, model) is None:
            shim_edits.add_shims(call)
    return Correspondence(reference, model, graph, root, found)


def _name_nodes(match: Correspondence, restoration: Restoration) -> None:
    """Move each node name of the reference to the new node that gives the same value."""
    for node in restoration.copies.values():
        custom = {k: v for k, v in node.meta.pop("custom", {}).items() if k != origins.ORIGIN}
        node.meta = {key: value for key, value in node.meta.items() if key not in _IDENTITY}
        if custom:
            node.meta["custom"] = custom
    for old, new in match.values.items():
        restoration.copies[new].meta.update({k: old.meta[k] for k in _IDENTITY if k in old.meta})
