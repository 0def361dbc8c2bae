"""``compile``: a traced module whose graphs run compiled, with a cut wherever a hook is.

This file decides where the cuts are. ``codegen/segments.py`` writes the code between them.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, cast

import torch
from torch import fx, nn
from torch.utils.hooks import RemovableHandle

from fxhooks.codegen.segments import Segment, SegmentWriter
from fxhooks.compat import fx_internals
from fxhooks.compat.compilers import count_compiled_calls
from fxhooks.compat.nn_internals import child_table, has_global_hooks, has_hooks
from fxhooks.errors import UnknownNameError
from fxhooks.ir import names, nodes
from fxhooks.lock import held, may_trace
from fxhooks.objects.patterns import find_module
from fxhooks.objects.selection import Selector, flatten, join, select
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
    gm.graph_set().use_compiler(gm, compiler)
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

    def __call__(
        self, compiled: CompiledGraph, gm: TracedModule, hooked: Collection[int]
    ) -> Program | None:
        """``None`` inside another compiler or tracer, which has to see the ordinary code.

        Args:
            hooked: the positions of the nodes that have node hooks.
        """
        if not may_trace() or fx_internals.body_transformer(compiled.graph) is not None:
            return None
        if compiled.elsewhere:  # node hooks inside leaves and whole functions
            owners = {hook.site.owner for hook in compiled.elsewhere}
            holders = {node for path in owners for node in names.holders(compiled.graph, path)}
            hooked = {*hooked, *(i for i, node in enumerate(compiled.order) if node in holders)}
        if compiled.resumption is None:
            count_compiled_calls(1)
        cuts: _Cuts | None = compiled.cuts
        if cuts is None or not (cuts.positions.issuperset(hooked) and cuts.scan(gm)):
            with held():
                cuts = compiled.cuts = self._cut(compiled, gm, hooked, cuts)
        return cuts.program

    def _cut(
        self,
        compiled: CompiledGraph,
        gm: TracedModule,
        hooked: Collection[int],
        earlier: "_Cuts | None",
    ) -> "_Cuts":
        order, model = compiled.order, gm.viewed_model()
        self.paths |= frozenset(_hooked_paths(model))
        if earlier is None:
            graphs = gm.graph_set().all_graphs()
            sites = [site for name in self.node_names for site in names.resolve(graphs, name, gm)]
            named = {site.locate(compiled.graph) for site in sites}
            named |= {nodes.start_of(each) for each in named if each}
            earlier = _Cuts(self.paths, {i for i, node in enumerate(order) if node in named}, {})
        cuts = _Cuts(self.paths, {*earlier.positions, *hooked}, earlier.segments)
        found = {*(order[each] for each in cuts.positions), *_callers(order, model, self.paths)}
        writer = SegmentWriter(
            order, compiled.provenance, gm, found, cuts.covers, cuts.segments, self.options
        )
        cuts.program = compiled.load(writer.program(None, compiled.resumption))
        return cuts


class _Cuts:
    """One graph's program, with the modules and the positions of nodes that it is cut for."""

    program: Program

    def __init__(
        self, paths: frozenset[str], positions: set[int], segments: dict[range, Segment]
    ) -> None:
        self.paths, self.positions, self.segments = paths, positions, segments
        self._covered_at = -1  # the count of hook handles in the process, at the last good scan

    def scan(self, gm: TracedModule) -> bool:
        """Whether no other module has a hook."""
        count = RemovableHandle.next_id
        is_covered = self.paths.issuperset(_hooked_paths(gm.viewed_model()))
        self._covered_at = count if is_covered else -1
        return is_covered

    def covers(self, gm: TracedModule) -> bool:
        """Asked before each segment, since a hook may have registered another in this call."""
        is_unchanged = RemovableHandle.next_id == self._covered_at
        return (is_unchanged or self.scan(gm)) and not has_global_hooks()


def _hooked_paths(module: nn.Module) -> list[str]:
    """The modules below this one that have hooks. It runs in each call, so it builds few paths."""
    found = []
    for name, child in child_table(module).items():
        if child is not None:
            if has_hooks(child):
                found.append(name)
            if child_table(child):
                found += [join(name, path) for path in _hooked_paths(child)]
    return found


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
