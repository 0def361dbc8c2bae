"""``split``: a graph as stages, which run one after another."""

import dataclasses
from collections.abc import Sequence

from torch import fx, nn
from torch.fx.node import Argument

from fxhooks import torch_private
from fxhooks.errors import HookError
from fxhooks.features.boundary import Boundary, Cut
from fxhooks.features.extractor import FeatureExtractor, Layout
from fxhooks.features.pruning import Pruning
from fxhooks.graph import attention, names
from fxhooks.graph.sites import Site, leaf_round
from fxhooks.runtime import nodes, retracing
from fxhooks.runtime.assumptions.patterns import Equal
from fxhooks.runtime.code.generator import HookCodeGen, make_savable, provenance_of
from fxhooks.runtime.code.signature import Convention
from fxhooks.runtime.entry import EntryCheck, stale_graph
from fxhooks.runtime.hooks import insertion
from fxhooks.runtime.hooks.table import Hook
from fxhooks.runtime.module import TracedModule
from fxhooks.runtime.provenance import Provenance
from fxhooks.runtime.structures import LITERALS
from fxhooks.selection import join


def split(gm: fx.GraphModule, at: str | Sequence[str]) -> list[fx.GraphModule]:
    """Cut a graph into stages, which share the model's weights and hold only those that they use.

    The first stage takes the model's arguments, and the last returns its result. Each other stage
    returns a tuple of tensors, with the named value first, which the next takes as ``*values``.
    A stage leaves these as they are, so it can be called on them again.

    Args:
        gm: a GraphModule, which is left as it is. Of a traced module's graphs, the first that
            fits the model's present mode and settings is cut.
        at: the name of the value after which a stage ends; or a glob, or a list of these.

    Raises:
        HookError: a value that a later stage needs cannot be passed as tensors. Where the graph
            does not show that, the stage raises this when it is called.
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
    model = gm.viewed_model() if isinstance(gm, TracedModule) else gm
    source = _present_graph(gm)
    queries = [at] if isinstance(at, str) else at
    sites = [site for query in queries for site in names.resolve([source], query, gm)]
    graph, known = nodes.copy_graph(source), provenance_of(source) or Provenance()
    copies = dict(zip(source.nodes, graph.nodes, strict=True))
    inner_hooks = []
    for hook in gm.graph_set().hooks if isinstance(gm, TracedModule) else ():
        node = hook.site.locate(source)
        if hook.site.inner is not None or node is None:
            inner_hooks.append(hook)
        elif not hook.optional:  # as a node, it also fires at the end of a module that is cut
            (insertion.put_before if hook.before else insertion.put_after)(
                copies[node], hook.function
            )
    cuts = _cuts(graph, {site: copies.get(site.locate(source)) for site in sites}, len(sites))

    graphs, written = [graph], {join(*each) for each in known.written}
    while cuts:
        boundary = Boundary(graphs[-1], model, _constants(graphs[-1], known), written)
        cuts = boundary.divide(cuts[0], cuts[1:])
        graphs.append(boundary.tail)
    if isinstance(gm, TracedModule):
        return _traced_stages(gm, graphs, known, [h for h in inner_hooks if not h.optional])
    return [_plain_stage(gm, each) for each in graphs]


def _present_graph(gm: fx.GraphModule) -> fx.Graph:
    if not isinstance(gm, TracedModule):
        if (
            type(torch_private.codegen_of(gm.graph)).process_outputs
            is not fx.CodeGen.process_outputs
        ):
            raise HookError(
                f"The graph of this {type(gm).__name__} flattens its inputs and outputs, which "
                "stages would not. Split the result of fxhooks.symbolic_trace instead."
            )
        return gm.graph
    causes, compiled = [], (*gm.graph_set().first, *gm.graph_set().later)
    graphs = [gm.graph, *(each.graph for each in compiled if each.resumption is None)]
    gm.graph_set().hide_hooks()
    for graph in graphs:
        known = provenance_of(graph) or Provenance()
        causes.append(EntryCheck(known.assumptions, []).broken_fact(gm))
        if causes[-1] is None:
            return graph
    raise stale_graph(str(causes[0]))


def _cuts(graph: fx.Graph, located: dict[Site, fx.Node | None], count: int) -> list[Cut]:
    """A cut after each site, in the order of the graph."""
    ends: dict[Site, fx.Node] = {}
    for site, node in located.items():
        if node is None:
            raise HookError(f"Cannot split at {site.name!r}: it lies in a checkpointed module.")
        if node.op == "output" or nodes.target_in(node, (*nodes.OPENERS, *nodes.CLOSERS[1:])):
            raise HookError(f"Cannot split at {site.name!r}: that node has no value.")
        if site.inner is not None and node.target is attention.MULTI_HEAD:
            raise HookError(f"Cannot split at {site.name!r}: it lies inside a function of PyTorch.")
        if site.inner is not None and site.inner.layer not in (None, node.target):
            raise HookError(
                f"Cannot split at {site.name!r}: {leaf_round(graph, str(node.target))}."
            )
        ends[site] = node
    if len({(node, site.inner) for site, node in ends.items()}) < count:
        raise ValueError("Two of the names at which to split stand for one value.")
    for site in [each for each in ends if each.inner is not None]:
        fused = ends[site]
        weights, result = attention.expose(fused, site.name)
        ends = {each: result if node is fused else node for each, node in ends.items()}
        ends[site] = weights
    cuts = [Cut(site.name, _after_hooks(node), _after_hooks(node)) for site, node in ends.items()]
    return sorted(cuts, key=lambda cut: cut.last)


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
    gm: TracedModule, graphs: list[fx.Graph], known: Provenance, hooks: list[Hook]
) -> list[fx.GraphModule]:
    model = gm.viewed_model()
    layout = Layout.of(gm, model, [], [])
    known = dataclasses.replace(known, recipe=None, replay=None)
    stages: list[fx.GraphModule] = []
    for graph in graphs:
        pruning = Pruning(model, [graph])
        graph.set_codegen(HookCodeGen(known.keeping(pruning.still_applies)))
        copies = [*layout.copies, *pruning.copies]
        stage = FeatureExtractor(pruning.root, [graph], layout._replace(copies=copies))
        stage.fx_follow(model, pruning.copies)
        stage.fx_take_hooks(hooks)
        stages.append(stage)
        # Only the first stage takes the model's arguments.
        assumptions = dataclasses.replace(known.assumptions, arguments={})
        known = dataclasses.replace(known, assumptions=assumptions, convention=Convention())
    return stages


def _plain_stage(gm: nn.Module, graph: fx.Graph) -> fx.GraphModule:
    for node in graph.nodes:
        retracing.mark_wrapped(node)
    stage = fx.GraphModule(gm, graph, type(gm).__name__)
    make_savable(stage)
    return stage
