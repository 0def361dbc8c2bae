"""``split``: a graph as stages, which run one after another."""

import contextlib
import copy
import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import fx, nn
from torch.fx.node import Argument

from fxhooks.assumptions.facts import Fact
from fxhooks.codegen import retracing
from fxhooks.codegen.generator import HookCodeGen, make_savable
from fxhooks.compat import nn_internals
from fxhooks.compat.nn_internals import CALL_HOOK_STATE, PRE_HOOKS
from fxhooks.eager.hook import Hook
from fxhooks.errors import HookError, describe_path
from fxhooks.features import attention_parts
from fxhooks.features.boundary import Boundary, Cut, drop_unused
from fxhooks.features.extractor import FeatureExtractor, Layout
from fxhooks.features.pruning import Pruning, written_attributes
from fxhooks.features.sources import graphs_to_split
from fxhooks.features.value_analysis import ValueAnalysis
from fxhooks.ir import attention, nodes
from fxhooks.ir.call_tree import CallTree
from fxhooks.ir.provenance import Provenance, provenance_of, provenance_or_blank
from fxhooks.ir.signature import Convention
from fxhooks.ir.sites import Site, leaf_round
from fxhooks.objects.patterns import Equal
from fxhooks.objects.selection import join
from fxhooks.objects.structures import LITERALS
from fxhooks.passes.stripping import refuse_own_call
from fxhooks.runtime import insertion
from fxhooks.runtime.module import TracedModule


def split(gm: fx.GraphModule, at: str | Sequence[str]) -> list[fx.GraphModule]:
    """Cut a graph into stages, which share the model's weights and hold only those that they use.

    The first stage takes the model's arguments, and the last returns its result. Each other stage
    returns a tuple of tensors, with the named value first, which the next takes as ``*values``.
    A stage leaves these as they are, so it can be called on them again.

    Args:
        gm: a GraphModule, which is left as it is. A traced module gives its most general graph
            for the model as it is now, and the same for the other mode.
        at: the name of the value after which a stage ends; or a glob, or a list of these.

    Raises:
        HookError: a value that a later stage needs cannot be passed as tensors. Where the graph
            does not show that, the stage raises this when it is called. Or the root, or a module
            that is cut, has a forward or backward hook.
        ValueError: a name is unknown, or two names stand for one value.
    """
    if not isinstance(gm, fx.GraphModule):
        raise TypeError(
            f"A {type(gm).__name__} has no graph to split. Trace it first, with "
            "fxhooks.symbolic_trace."
        )
    if not isinstance(at, str | list | tuple):
        raise TypeError(f"at must be a name or a list of names, not a {type(at).__name__}.")
    if len(at) == 0:
        raise ValueError("Give at least one name at which to split.")
    refuse_own_call("split", gm)
    (source, *other_modes), sites = graphs_to_split(gm, [at] if isinstance(at, str) else at)
    first = _divide(gm, source, sites)
    _refuse_lost_hooks(gm, first.graphs)
    if not isinstance(gm, TracedModule):
        return [_plain_stage(gm, graph) for graph in first.graphs]
    versions = [first]
    for graph in other_modes:
        with contextlib.suppress(HookError):
            versions.append(_divide(gm, graph, sites))
    # A stage may be in another mode than the next, so each must pass on the same values in all.
    versions = [each for each in versions if each.crossing == first.crossing]
    if not gm.training:  # the graph for training comes first, as in an extractor
        versions[:2] = reversed(versions[:2])
    return _traced_stages(gm, versions, first.hooks)


def _refuse_lost_hooks(gm: fx.GraphModule, graphs: list[fx.Graph]) -> None:
    """A module that is cut never returns, so no stage could run its forward and backward hooks."""
    spans = (span for graph in graphs for span in CallTree(graph).spans if span.is_cut)
    paths = ["", *(str(span.path) for span in spans)]
    modules = [(path, gm.get_submodule(path)) for path in paths]
    # The first stage runs the pre-hooks of a traced module's root, but not those of an extractor.
    runs_pre_hooks = isinstance(gm, TracedModule) and not isinstance(gm, FeatureExtractor)
    if isinstance(gm, FeatureExtractor):
        modules.append(("", gm.viewed_model()))
    for path, module in modules:
        tables = nn_internals.hook_tables(module)
        if runs_pre_hooks or module is not gm:
            del tables["forward pre-hook"]
        if kind := next((kind for kind, table in tables.items() if table), None):
            raise HookError(
                f"Cannot split: {describe_path(path)} has a {kind}, which no stage could run, "
                "since the cut lies inside that module. Remove the hook, or register it on a stage "
                "or on a module that lies in one stage."
            )


class _Version(NamedTuple):
    """The graph of one mode, cut into one graph for each stage."""

    graphs: list[fx.Graph]
    known: Provenance
    facts: dict[str, list[Fact]]  # the assumptions in `known`, by the path of their module
    crossing: list[object]  # which values each stage returns
    hooks: list[Hook]  # the node hooks that are not nodes of the graphs


def _divide(gm: fx.GraphModule, source: fx.Graph, sites: list[Site]) -> _Version:
    graph = nodes.copy_graph(source)
    copies = dict(zip(source.nodes, graph.nodes, strict=True))
    known = dataclasses.replace(provenance_or_blank(source), recipe=None, replay=None)
    version = _Version([graph], known, defaultdict(list), [], [])
    for fact in known.assumptions.facts:
        version.facts[fact.path].append(fact)
    hooks = gm.graph_set().hooks if isinstance(gm, TracedModule) else ()
    for hook in (each for each in hooks if not each.optional):
        node = hook.site.locate(source)
        if node is None or hook.site.inner is not None:
            version.hooks.append(hook)
        else:  # as a node, it also fires at the end of a module that is cut
            put = insertion.put_before if hook.before else insertion.put_after
            put(copies[node], hook.function, hook.with_kwargs)

    model = gm.viewed_model() if isinstance(gm, TracedModule) else gm
    cuts = _cuts(
        graph, model, {site: copies.get(site.locate(source)) for site in sites}, len(sites)
    )
    written = {join(*each) for each in known.written}
    values = ValueAnalysis(graph, model, _constants(graph, known), written)
    for cut in reversed(cuts):
        boundary = Boundary(values, cut)
        version.graphs.insert(1, boundary.tail)
        version.crossing.append(boundary.origins())
    drop_unused(values)
    return version


def _cuts(
    graph: fx.Graph, model: nn.Module, located: dict[Site, fx.Node | None], count: int
) -> list[Cut]:
    """A cut after each site, in the order of the graph."""
    ends: dict[Site, fx.Node] = {}
    for site, node in located.items():
        if node is None:
            raise HookError(f"Cannot split at {site.name!r}: the graph has no node for it.")
        if node.op == "output" or nodes.target_in(node, (*nodes.OPENERS, *nodes.CLOSERS[1:])):
            raise HookError(f"Cannot split at {site.name!r}: that node has no value.")
        is_whole = node.target is attention.MULTI_HEAD or node.op == "call_method"
        if site.inner is not None and is_whole and not attention_parts.is_softmax(node, model):
            raise HookError(f"Cannot split at {site.name!r}: it lies inside a function of PyTorch.")
        if site.inner is not None and site.inner.layer not in (None, node.target):
            raise HookError(
                f"Cannot split at {site.name!r}: {leaf_round(graph, str(node.target))}."
            )
        ends[site] = node
    ends = attention_parts.expose(ends, model)
    if len(set(ends.values())) < count:
        raise ValueError("Two of the names at which to split stand for one value.")
    cuts = [Cut(site.name, _after_hooks(node)) for site, node in ends.items()]
    return sorted(cuts, key=lambda cut: cut.value)


def _after_hooks(node: fx.Node) -> fx.Node:
    """The value as the node's hooks leave it."""
    for user in node.users:
        if isinstance(user.target, nodes.NodeHook) and user.args[1:] == (node,):
            return _after_hooks(user)
    return node


def _constants(graph: fx.Graph, known: Provenance) -> dict[fx.Node, Argument]:
    constants: dict[fx.Node, Argument] = {}
    for node in graph.find_nodes(op="placeholder"):
        pattern = known.assumptions.arguments.get(str(node.target))
        if isinstance(pattern, Equal) and type(pattern.value) in LITERALS:
            constants[node] = pattern.value  # type: ignore[assignment]
    return constants if provenance_of(graph) is not None else {}


def _traced_stages(
    gm: TracedModule, versions: list[_Version], hooks: list[Hook]
) -> list[fx.GraphModule]:
    model = gm.viewed_model()
    layout = Layout.of(gm, model, [], [])
    stages: list[fx.GraphModule] = []
    for number in range(len(versions[0].graphs)):
        graphs = [version.graphs[number] for version in versions]
        pruning = Pruning(model, graphs)
        paths = [path for path, _ in pruning.root.named_modules(remove_duplicate=False)]
        _give_root_hooks(pruning.root, model if isinstance(gm, FeatureExtractor) else gm, number)
        for graph, version in zip(graphs, versions, strict=True):
            about_stage = (fact for path in paths for fact in version.facts.get(path, ()))
            facts = tuple(filter(pruning.still_applies, about_stage))
            assumptions = dataclasses.replace(version.known.assumptions, facts=facts)
            known = dataclasses.replace(version.known, written=frozenset(written_attributes(graph)))
            if number > 0:  # only the first stage takes the model's arguments
                assumptions = dataclasses.replace(assumptions, arguments={})
                known = dataclasses.replace(known, convention=Convention())
            graph.set_codegen(HookCodeGen(dataclasses.replace(known, assumptions=assumptions)))
        copies = [*layout.copies, *pruning.copies]
        stage = FeatureExtractor(pruning.root, graphs, layout._replace(copies=copies))
        stage.meta = copy.copy(gm.meta)  # convert_fx reads what prepare_fx has left there
        stage.fx_follow(gm, model, pruning.copies)
        stage.fx_be_stage(model)
        stage.fx_take_hooks(hooks)
        stages.append(stage)
    return stages


def _give_root_hooks(root: nn.Module, hooked: nn.Module, number: int) -> None:
    """The first stage runs the hooks of ``hooked``. Others only those that compute a weight."""
    tables = vars(nn.Module()) if number else {k: getattr(hooked, k) for k in CALL_HOOK_STATE}
    vars(root).update({name: tables[name] for name in CALL_HOOK_STATE})
    for hook in getattr(hooked, PRE_HOOKS).values() if number else ():
        if nn_internals.is_weight_hook(hook):
            root.register_forward_pre_hook(hook)


def _plain_stage(gm: nn.Module, graph: fx.Graph) -> fx.GraphModule:
    for node in graph.nodes:
        retracing.mark_wrapped(node)
    stage = fx.GraphModule(gm, graph, type(gm).__name__)
    make_savable(stage)
    return stage
