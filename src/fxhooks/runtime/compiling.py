"""``compile``: a traced module whose graphs run compiled, with a cut wherever a hook is.

This file decides when a graph must be cut anew. ``codegen/cuts.py`` finds the nodes to cut at, and
``codegen/segments.py`` writes the code between them.
"""

import copy
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import fx, nn

from fxhooks.codegen.cuts import Cuts
from fxhooks.codegen.segments import SegmentWriter
from fxhooks.codegen.writer import PROGRAM
from fxhooks.compat import codegen as stock
from fxhooks.compat import fx_internals
from fxhooks.compat.compilers import count_compiled_calls
from fxhooks.compat.nn_internals import has_hooks
from fxhooks.errors import UnknownNameError
from fxhooks.ir import names, nodes
from fxhooks.ir.traced_graph import TracedGraph
from fxhooks.lock import held, may_trace
from fxhooks.objects.selection import Selector, flatten, select
from fxhooks.runtime.api import symbolic_trace
from fxhooks.runtime.compiled import CompiledGraph, Program
from fxhooks.runtime.module import TracedModule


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
    gm.graph_set().compiler = compiler
    return gm


class Compiler:
    """Gives each graph of one traced module a program whose cuts cover the hooks of this call.

    Cuts are only ever added, so that a hook which comes and goes costs one compilation.

    Attributes:
        paths: the modules that have had a hook, or were named in ``where``.
        node_names: the other names in ``where``. They are resolved once there is a graph to run.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.paths: frozenset[str] = frozenset()
        self.node_names: list[str] = []

    def __call__(self, graph: CompiledGraph, gm: TracedModule) -> Program | None:
        """The graph's compiled program, or ``None`` if the ordinary program must run.

        Another compiler or tracer has to see the ordinary code, as does an ``on_generate_code``
        transformer.
        """
        if not may_trace() or fx_internals.body_transformer(graph.graph) is not None:
            return None
        hooked = {*graph.hooks.active}
        for path in {hook.site.owner for hook in graph.hooks.elsewhere}:
            # These hooks are inside leaves and whole functions.
            hooked |= {graph.hooks.positions[n] for n in TracedGraph.of(graph.graph).holders(path)}
        if graph.resumption is None:
            count_compiled_calls(1)
        cuts: Cuts | None = graph.cuts
        if cuts is None or not (cuts.hooked >= hooked and cuts.scan(gm.viewed_model())):
            with held():
                cuts = graph.cuts = self._cut(graph, gm, hooked)
        return cuts.program

    def _cut(self, graph: CompiledGraph, gm: TracedModule, hooked: set[int]) -> Cuts:
        order, model = graph.hooks.order, gm.viewed_model()
        modules = model.named_modules(remove_duplicate=False)
        self.paths |= {path for path, module in modules if path and has_hooks(module)}
        if graph.cuts is None:
            graphs = gm.graph_set().all_graphs()
            sites = [site for name in self.node_names for site in names.resolve(graphs, name, gm)]
            named = filter(None, (site.locate(graph.graph) for site in sites))
            ends = (each for node in named for each in (node, nodes.start_of(node)))
            cuts = Cuts(self.paths, hooked | {graph.hooks.positions[each] for each in ends}, {})
        else:
            cuts = Cuts(self.paths, hooked | graph.cuts.hooked, graph.cuts.segments)
        writer = SegmentWriter(order, graph.provenance, model, cuts, self.options)
        cuts.program = stock.define(*writer.program(graph.resumption)).globals[PROGRAM]
        return cuts
