"""``split``: a graph as stages, which run one after another."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from torch import fx, nn

from fxhooks.codegen import retracing
from fxhooks.codegen.generator import HookCodeGen, make_savable
from fxhooks.compat import fx_internals, nn_internals
from fxhooks.errors import HookError, describe_path
from fxhooks.features import attention_parts
from fxhooks.features.boundary import Boundary
from fxhooks.features.extractor import FeatureExtractor, Layout
from fxhooks.features.pruning import Pruning, used_paths, written_attributes
from fxhooks.features.recipe import tell_modes_apart
from fxhooks.features.sources import Source
from fxhooks.features.value_analysis import ValueAnalysis
from fxhooks.ir import attention, names, nodes
from fxhooks.ir.call_tree import CallTree
from fxhooks.ir.provenance import Provenance, provenance_or_blank
from fxhooks.ir.sites import Site, leaf_round
from fxhooks.objects.state import collector_paused
from fxhooks.passes import leaving
from fxhooks.passes.stripping import refuse_own_call
from fxhooks.runtime import insertion
from fxhooks.runtime.module import TracedModule


@collector_paused()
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
    graph, sites = _graph_with(gm, [at] if isinstance(at, str) else at)
    source = Source.viewed_by(gm) if isinstance(gm, TracedModule) else Source(gm, gm, gm)
    first = _Division(source, graph, sites)
    _refuse_lost_hooks(source, first.graphs)
    if not isinstance(gm, TracedModule):
        return [_plain_stage(gm, graph) for graph in first.graphs]
    divisions = [first]
    for other in leaving.graphs_for_other_modes(gm, graph):
        with contextlib.suppress(HookError):
            divisions.append(_Division(source, other, sites))
    # A stage may be in another mode than the next, so each must pass on the same values in all.
    divisions = [each for each in divisions if each.crossing == first.crossing]
    if not gm.training:  # the graph for training comes first, as in an extractor
        divisions[:2] = reversed(divisions[:2])
    return _traced_stages(dataclasses.replace(source, node_hooks=first.other_hooks), divisions)


def _graph_with(gm: fx.GraphModule, queries: Sequence[str]) -> tuple[fx.Graph, list[Site]]:
    """The graph to cut, and the sites at which to cut it.

    A stage cannot trace again, so that is the general graph. The names are still those of the
    module's own graph, which is cut instead if only it has the named values.
    """
    if isinstance(gm, TracedModule):
        general, own = leaving.general_graph(gm, "split"), leaving.own_graph(gm)
        own = own if leaving.fits(own, gm) else general
    elif type(fx_internals.codegen_of(gm.graph)).process_outputs is fx.CodeGen.process_outputs:
        general = own = gm.graph
    else:
        raise HookError(
            f"The graph of this {type(gm).__name__} flattens its inputs and outputs, which "
            "stages would not. Split the result of fxhooks.symbolic_trace instead."
        )
    sites = [site for query in queries for site in names.resolve([own], query, gm)]
    return general if all(site.locate(general) for site in sites) else own, sites


def _refuse_lost_hooks(source: Source, graphs: list[fx.Graph]) -> None:
    """A module that is cut never returns, so no stage could run its forward and backward hooks."""
    gm = source.given
    paths = (str(span.path) for graph in graphs for span in CallTree(graph).spans if span.is_cut)
    modules = [("", gm), ("", source.hooked), *((path, gm.get_submodule(path)) for path in paths)]
    # The first stage runs the pre-hooks of a traced module's root, but not those of an extractor.
    runs_pre_hooks = isinstance(gm, TracedModule) and not isinstance(gm, FeatureExtractor)
    for path, module in modules:
        for kind, table in nn_internals.hook_tables(module).items():
            is_run = kind == "forward pre-hook" and (runs_pre_hooks or module is not gm)
            if table and not is_run:
                raise HookError(
                    f"Cannot split: {describe_path(path)} has a {kind}, which no stage could run, "
                    "since the cut lies inside that module. Remove the hook, or register it on a "
                    "stage or on a module that lies in one stage."
                )


class _Division:
    """A copy of the graph of one mode, cut into one graph for each stage.

    Attributes:
        crossing: which values each stage returns, in terms that hold in every mode.
        resumed: for each stage, the paths of the modules in whose code it starts.
        uncalled: the modules of which the model only reads settings. The first stage holds them.
        other_hooks: the node hooks that have not become nodes of the graphs.
    """

    def __init__(self, source: Source, whole: fx.Graph, sites: list[Site]) -> None:
        graph = nodes.copy_graph(whole)
        copies = dict(zip(whole.nodes, graph.nodes, strict=True))
        self.graphs, self.crossing, self.other_hooks = [graph], [], []
        self.resumed: list[list[str]] = [[]]
        self._known = dataclasses.replace(provenance_or_blank(whole), recipe=None, replay=None)
        self._facts = defaultdict(list)  # by path, so that no stage looks through them all
        for fact in self._known.assumptions.facts:
            self._facts[fact.path].append(fact)
        settings = (fact for fact in self._known.assumptions.facts if fact.is_setting)
        self.uncalled = {fact.path for fact in settings} - used_paths([whole])
        for hook in source.node_hooks:
            node = hook.site.locate(whole)
            if node is None or hook.site.inner is not None:
                self.other_hooks.append(hook)
            else:  # as a node, it also fires at the end of a module that is cut
                put = insertion.put_before if hook.before else insertion.put_after
                put(copies[node], hook.function, hook.with_kwargs)

        ends = {site: copies[_node_to_cut_at(site, whole, source.model)] for site in sites}
        exposed = attention_parts.expose(ends, source.model)
        nodes.shield_from_node_hooks(graph)
        cuts = {_after_hooks(node): site.name for site, node in exposed.items()}
        if len(cuts) < len(sites):
            raise ValueError("Two of the names at which to split stand for one value.")
        values = ValueAnalysis(graph, source.model, self._known)
        for node in sorted(cuts, reverse=True):  # nodes compare by their position
            boundary = Boundary(values, node, cuts[node])
            self.graphs.insert(1, boundary.tail)
            self.resumed.insert(1, [span.path for span in values.calls.open_at(node) if span.path])
            self.crossing.append(boundary.origins())
        values.drop_unused()

    def give_provenance(self, number: int, pruning: Pruning) -> None:
        """Let a stage's graph assume what the whole graph did, as far as that concerns it."""
        graph, whole = self.graphs[number], self._known
        modules = pruning.root.named_modules(remove_duplicate=False)
        facts = filter(pruning.still_applies, (f for path, _ in modules for f in self._facts[path]))
        entry = Provenance() if number else whole  # only the first takes the model's arguments
        arguments, written = entry.assumptions.arguments, frozenset(written_attributes(graph))
        assumed = dataclasses.replace(whole.assumptions, facts=tuple(facts), arguments=arguments)
        known = dataclasses.replace(whole, assumptions=assumed, convention=entry.convention)
        graph.set_codegen(HookCodeGen(dataclasses.replace(known, written=written)))


def _node_to_cut_at(site: Site, graph: fx.Graph, model: nn.Module) -> fx.Node:
    node = site.locate(graph)
    if node is None:
        problem = "the graph has no node for it"
    elif node.op == "output" or nodes.target_in(node, (*nodes.OPENERS, *nodes.CLOSERS[1:])):
        problem = "that node has no value"
    elif site.inner is None or attention_parts.is_softmax(node, model):
        return node
    elif node.target is attention.MULTI_HEAD or node.op == "call_method":
        problem = "it lies inside a function of PyTorch"
    elif site.inner.layer not in (None, node.target):
        problem = str(leaf_round(graph, str(node.target)))
    else:
        return node
    raise HookError(f"Cannot split at {site.name!r}: {problem}.")


def _after_hooks(node: fx.Node) -> fx.Node:
    """The value as the node's hooks leave it."""
    for user in node.users:
        if isinstance(user.target, nodes.NodeHook) and user.args[1:] == (node,):
            return _after_hooks(user)
    return node


def _traced_stages(source: Source, divisions: list[_Division]) -> list[fx.GraphModule]:
    layout, stages = Layout.of(source), list[fx.GraphModule]()
    for number in range(len(divisions[0].graphs)):
        graphs = [each.graphs[number] for each in divisions]
        hooked = _with_weight_hooks(source.hooked) if number else source.hooked
        consulted = () if number else divisions[0].uncalled
        pruning = Pruning(source.model, graphs, hooked, (), consulted, divisions[0].resumed[number])
        for each in divisions:
            each.give_provenance(number, pruning)
        tell_modes_apart(graphs)  # a module in an earlier stage may have chosen a constant
        stages.append(FeatureExtractor.cut_from(source, pruning, layout))
        if any(map(written_attributes, graphs)):  # the other stages get those through the model
            vars(stages[-1])["_fxhooks_kept_alive"] = source.model
    return stages


def _with_weight_hooks(root: nn.Module) -> nn.Module:
    """The first stage runs all the root's pre-hooks, and the others those that compute a weight."""
    holder = nn.Module()
    for hook in filter(nn_internals.is_weight_hook, getattr(root, nn_internals.PRE_HOOKS).values()):
        holder.register_forward_pre_hook(hook)
    return holder


def _plain_stage(gm: nn.Module, graph: fx.Graph) -> fx.GraphModule:
    for node in graph.nodes:
        retracing.mark_wrapped(node)
    stage = fx.GraphModule(gm, graph, type(gm).__name__)
    make_savable(stage)
    return stage
