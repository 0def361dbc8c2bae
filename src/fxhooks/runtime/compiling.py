"""``compile``: a traced module whose graphs run compiled, with a cut wherever a hook is.

This file decides where the cuts are. ``codegen/segments.py`` writes the code between them.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, cast

import torch
from torch import fx, nn
from torch.utils.hooks import RemovableHandle

from fxhooks.codegen.segments import Segment, SegmentWriter
from fxhooks.codegen.writer import PROGRAM
from fxhooks.compat import codegen as stock
from fxhooks.compat import fx_internals
from fxhooks.compat.compilers import count_compiled_calls
from fxhooks.compat.nn_internals import child_table, has_global_hooks, has_hooks, hook_tables
from fxhooks.errors import UnknownNameError
from fxhooks.ir import names, nodes
from fxhooks.ir.traced_graph import TracedGraph
from fxhooks.lock import held, may_trace
from fxhooks.objects.patterns import find_module
from fxhooks.objects.selection import Selector, flatten, select
from fxhooks.runtime.api import symbolic_trace
from fxhooks.runtime.compiled import CompiledGraph, Program
from fxhooks.runtime.module import SERVER, TracedModule


def compile(
    model: nn.Module | Callable[..., object], *, where: Selector = (), **options: Any
) -> fx.GraphModule:
    """``torch.compile``, with hooks that stay ordinary Python and may come and go.

    The result is a traced module. Its graphs are cut at each place that has had a hook, and the
    nodes between the cuts run compiled. A hook at a new place compiles the code round it again,
    once. Adding, changing or removing a hook at an existing cut compiles nothing.

    Args:
        model: anything that ``symbolic_trace`` takes, or a traced module, which is left as it is.
        where: places to cut ahead of time: modules, or the names that node hooks take.
        options: for ``torch.compile``, such as ``backend``, ``mode`` and ``dynamic``.

    Raises:
        UnknownNameError: at the first call, if a name in ``where`` matches nothing.
    """
    torch.compile(len, **options)  # so that a wrong option raises here, and not in a call
    is_traced = isinstance(model, TracedModule)
    gm = cast(
        TracedModule, copy.copy(model) if is_traced else symbolic_trace(model, hooked="inline")
    )
    compiler = Compiler(options)
    for part in flatten(where):
        try:
            compiler.paths |= select(gm.viewed_model(), part).keys()
        except UnknownNameError:
            compiler.node_names.append(str(part))
    vars(gm)[SERVER].compiler = compiler
    return gm


class Compiler:
    """Gives each graph of one traced module a program whose cuts cover the hooks of this call.

    Cuts are only ever added, so that a hook which comes and goes costs one compilation.

    Attributes:
        paths: the modules that have had a hook, or were named in ``where``.
        node_names: the other names in ``where``. They are resolved once there is a graph to run.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self.paths: frozenset[str] = frozenset()
        self.node_names: list[str] = []

    def __call__(self, graph: CompiledGraph, gm: TracedModule) -> Program | None:
        """``None`` inside another compiler or tracer, which has to see the ordinary code."""
        if not may_trace() or fx_internals.body_transformer(graph.graph) is not None:
            return None
        hooked = {*graph.hooks.active}
        for path in {hook.site.owner for hook in graph.hooks.elsewhere}:
            # These hooks are inside leaves and whole functions.
            hooked |= {graph.hooks.positions[n] for n in TracedGraph.of(graph.graph).holders(path)}
        if graph.resumption is None:
            count_compiled_calls(1)
        cuts: _Cuts | None = graph.cuts
        if cuts is None or not (cuts.positions >= hooked and cuts.scan(gm.viewed_model())):
            with held():
                cuts = graph.cuts = self._cut(graph, gm, hooked, cuts)
        return cuts.program

    def _cut(
        self, graph: CompiledGraph, gm: TracedModule, hooked: set[int], earlier: "_Cuts | None"
    ) -> "_Cuts":
        order, model = graph.hooks.order, gm.viewed_model()
        modules = model.named_modules(remove_duplicate=False)
        self.paths |= {path for path, module in modules if path and has_hooks(module)}
        if earlier is None:
            graphs = gm.graph_set().all_graphs()
            sites = [site for name in self.node_names for site in names.resolve(graphs, name, gm)]
            named = {site.locate(graph.graph) for site in sites}
            named |= {nodes.start_of(each) for each in named if each}
            earlier = _Cuts(self.paths, {i for i, node in enumerate(order) if node in named}, {})
        cuts = _Cuts(self.paths, earlier.positions | hooked, earlier.segments)
        found = {*(order[each] for each in cuts.positions), *_callers(order, model, self.paths)}
        writer = SegmentWriter(
            order, graph.provenance, model, found, cuts.covers, cuts.segments, self.options
        )
        cuts.program = stock.define(*writer.program(graph.resumption)).globals[PROGRAM]
        return cuts


class _Cuts:
    """One graph's program, with the modules and the positions of nodes that it is cut for.

    A hook on any other module would not fire, so each call scans the model for one.
    """

    program: Program

    def __init__(
        self, paths: frozenset[str], positions: set[int], segments: dict[range, Segment]
    ) -> None:
        self.paths, self.positions, self.segments = paths, positions, segments
        self._handles = -1  # the count of hook handles in the process, when the model was walked
        self._tables: list[object] = []  # the hook tables of the other modules
        self._families: list[Iterable[object]] = []  # a live view of each module's children
        self._children: list[object] = []  # what those views held

    def scan(self, model: nn.Module) -> bool:
        """Whether no other module has a hook. This walks the model only after a change."""
        if RemovableHandle.next_id != self._handles or self._children != [*chain(*self._families)]:
            handles = RemovableHandle.next_id
            modules = dict(model.named_modules(remove_duplicate=False))
            others = (each for path, each in modules.items() if path and path not in self.paths)
            self._tables = [table for each in others for table in hook_tables(each).values()]
            self._families = [child_table(each).values() for each in modules.values()]
            self._handles, self._children = handles, [*chain(*self._families)]
        return not any(self._tables)

    def covers(self, model: nn.Module) -> bool:
        """Asked before each segment, since a hook may have registered another in this call."""
        if RemovableHandle.next_id != self._handles and not self.scan(model):
            self._handles = -1  # so that the next segment asks again
            return False
        return not has_global_hooks()


def _callers(order: list[fx.Node], model: nn.Module, paths: frozenset[str]) -> Iterator[fx.Node]:
    """The nodes that may call one of these modules: shims, leaves, and code that is kept whole."""
    above = {"", *nodes.prefixes(paths)} if paths else set()
    holders: set[fx.Node] = set()  # values through which such a module can be reached
    for node in order:
        if nodes.starts_call(node):
            path = nodes.entered_path(node)
            if path in paths or not path:  # no scan looks at the root, which may call itself
                yield node
        elif node.op == "get_attr":
            path = str(node.target).removesuffix(nodes.ROOT_METHOD).rstrip(".")
            if path in above and find_module(model, path) is not None:
                holders.add(node)
        elif not nodes.finishes_call(node):
            is_leaf_round = node.op == "call_module" and node.target in above
            if is_leaf_round or not holders.isdisjoint(node.all_input_nodes):
                yield node
                if not is_leaf_round and nodes.TENSOR not in node.meta:  # such as a closure
                    holders.add(node)
