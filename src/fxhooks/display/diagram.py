"""A graph as a reader wants to see it: operations in nested modules, with no shims.

``_Builder`` turns the nodes into a tree of parts, and edges between its leaves. ``_cut`` then
keeps the modules that were asked for, and collapses those that lie too deep.
"""

import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from fxhooks.compat.nn_internals import hook_tables
from fxhooks.hooks.node_hooks import graphs_of
from fxhooks.ir import modes, nodes
from fxhooks.ir.effects import reads_size
from fxhooks.ir.names import added_sites
from fxhooks.ir.provenance import provenance_or_blank
from fxhooks.objects import structures
from fxhooks.objects.patterns import find_module
from fxhooks.runtime.listing import example_shapes
from fxhooks.runtime.module import TracedModule

Shapes = list[list[int]]


@dataclass(eq=False)
class Part:
    """One thing in the picture. It is a box if it has parts, and otherwise a node."""

    role: str  # "module", "function", "tensor", "input" or "output"
    name: str
    type: str = ""
    hooks: list[str] = field(default_factory=list)
    leaf_reason: str = ""
    modes: list[str] = field(default_factory=list)
    shapes: Shapes = field(default_factory=list)
    parts: list["Part"] = field(default_factory=list)


@dataclass
class Diagram:
    """The outermost parts of a picture, and the edges between the nodes at any depth."""

    parts: list[Part]
    edges: list[tuple[Part, Part]]


def lay_out(
    gm: fx.GraphModule,
    graph: fx.Graph,
    depth: int | None = None,
    paths: Collection[str] = ("",),
    shapes: dict[str, Shapes] | None = None,
) -> Diagram:
    """The parts of one of ``gm``'s graphs.

    Args:
        depth: A module that is this many calls below those at ``paths`` becomes a single node.
        paths: The modules to show.
        shapes: Those that one call has given, by name. By default they are the examples'.
    """
    builder = _Builder(gm, graph, shapes)
    for node in graph.nodes:
        builder.add(node)
    return _cut(builder.root, list(builder.edges), depth, paths)


def _cut(
    root: Part, edges: list[tuple[Part, Part]], depth: int | None, paths: Collection[str]
) -> Diagram:
    """Each value that enters the shown modules gets an input, and all that leave one output."""
    shown_by: dict[Part, Part] = {}
    sources = {source for source, _ in edges}

    def collapse(part: Part, level: int) -> None:
        shown_by[part] = part
        if level == depth:
            inside = list(_descendants(part))
            shown_by.update(dict.fromkeys(inside, part))
            part.hooks += ["hooks inside"] if any(each.hooks for each in inside) else []
            part.parts = []
        # A weight that is only asked for its size or its dtype would hang in the air.
        part.parts = [each for each in part.parts if each.role != "tensor" or each in sources]
        for inner in part.parts:
            collapse(inner, level + 1)

    tops = list(_outermost(root, lambda part: not nodes.prefixes([part.name]).isdisjoint(paths)))
    tops = [root] if "" in paths else tops
    for top in tops:
        collapse(top, 0)
    inputs: dict[Part, Part] = {}
    output = Part("output", "output")
    kept: dict[tuple[Part, Part], None] = {}
    for source, target in edges:
        if target in shown_by and source not in shown_by:
            given = Part("input", source.name, hooks=source.hooks, shapes=source.shapes)
            kept[inputs.setdefault(source, given), shown_by[target]] = None
        elif source in shown_by and shown_by[source] is not shown_by.get(target):
            kept[shown_by[source], shown_by.get(target, output)] = None
    return Diagram([*inputs.values(), *tops, output], list(kept))


def _outermost(part: Part, is_chosen: Callable[[Part], bool]) -> Iterator[Part]:
    for inner in part.parts:
        is_top = inner.role == "module" and is_chosen(inner)
        yield from [inner] if is_top else _outermost(inner, is_chosen)


def _descendants(part: Part) -> Iterator[Part]:
    for inner in part.parts:
        yield inner
        yield from _descendants(inner)


class _Builder:
    """Reads a graph's nodes in order, and follows each tensor past the shims and the containers.

    Attributes:
        calls: The calls of modules that are open, from the root on, each with the shim or the
            name that stands for it.
        makers: For each node, the part that makes its value, or a nest of such parts. A value that
            is no tensor, such as a size, has none, and so gets no edge.
    """

    def __init__(
        self, gm: fx.GraphModule, graph: fx.Graph, shapes: dict[str, Shapes] | None
    ) -> None:
        self.gm, self.shapes, self.provenance = gm, shapes, provenance_or_blank(graph)
        graphs = graphs_of(gm)
        known = (added_sites(graphs[: index + 1], gm) for index in range(len(graphs)))
        named = [site for sites in known for site in sites.values() if site.inner is None]
        self.names = {site.locate(graph): site.name for site in reversed(named)}
        self.has_shims = bool(nodes.call_starts(graph))
        hooks = gm.graph_set().hooks if isinstance(gm, TracedModule) else ()
        self.hooked = {getattr(hook.site.locate(graph), "name", None) for hook in hooks}
        self.hooked |= {n.target.subject for n in graph.nodes if type(n.target) is nodes.NodeHook}
        self.root = self._module_part("", type(gm))
        self.edges: dict[tuple[Part, Part], None] = {}
        self.calls: list[tuple[object, Part]] = [(None, self.root)]
        self.modes: list[str] = []
        self.makers: dict[fx.Node, Any] = {}

    def add(self, node: fx.Node) -> None:
        args: Any = fx.map_arg(node.args, self.makers.get)
        path = nodes.entered_path(node)
        if path is not None:
            self._open(node, path, nn.Module)
            self.makers[node] = dict(enumerate(args[1])) | args[2]
        elif nodes.ends_call(node):
            self._describe(self.calls[-1][1], node)
            self.makers[node] = self._close(args[1] if len(args) > 1 else None)
        elif node.target is modes.open_mode:
            self.modes.append(args[0])
        elif node.target is modes.close_mode:
            del self.modes[-1:]
        elif node.op == "placeholder":
            self.makers[node] = self._describe(Part("input", str(node.target)), node)
        elif node.op == "output":
            self._connect(args, Part("output", "output"))
        elif isinstance(node.target, nodes.NodeHook):
            self.makers[node] = args[-1]
        elif nodes.is_plumbing(node):
            self.makers[node] = _passed_on(node, args)
        elif self._gives_tensor(node, args):
            self._follow_module_stack(node)
            part = self.makers[node] = self._describe(self._operation(node), node)
            part.modes = list(self.modes)
            self.calls[-1][1].parts.append(part)
            self._connect((args, fx.map_arg(node.kwargs, self.makers.get)), part)

    def _gives_tensor(self, node: fx.Node, args: Any) -> bool:
        """The tracer has mostly noted that. Else sizes, and arithmetic on them alone, do not."""
        if node.meta.get(nodes.TENSOR) is not None or node.op == "call_module":
            return node.meta.get(nodes.TENSOR) is not False
        if node.op == "get_attr":
            return isinstance(nodes.fetch(self.gm, str(node.target)), torch.Tensor)
        is_python = getattr(node.target, "__module__", "") in ("_operator", "builtins", "math")
        is_size = reads_size(node) or (is_python and not _parts_in(args))
        return not (is_size or isinstance(node.target, nodes.Constant))

    def _operation(self, node: fx.Node) -> Part:
        if node.op == "get_attr":
            return Part("tensor", str(node.target))
        if node.op != "call_module":
            name = self.names.get(node, node.name)
            return Part("function", name, leaf_reason=self._why_whole(node))
        part = self._module_part(str(node.target), nn.Module)
        part.name = self.names.get(node, part.name)  # a later call has a number
        return part

    def _describe(self, part: Part, node: fx.Node) -> Part:
        """Add to a part the hooks and the shapes of the node that gives its value."""
        part.hooks += ["node hook"] if node.name in self.hooked else []
        is_measured = self.shapes is not None and node.op != "get_attr"
        part.shapes = (
            (self.shapes or {}).get(part.name, []) if is_measured else example_shapes(node)
        )
        return part

    def _why_whole(self, node: fx.Node) -> str:
        """The reason, if this node calls a function or a module's method that was kept whole."""
        owner = node.args[0] if node.op == "call_method" else None
        if not isinstance(owner, fx.Node):
            return ""
        if isinstance(owner.target, nodes.Constant):
            return self.provenance.functions.get(
                getattr(owner.target.value, "__qualname__", ""), ""
            )
        if owner.target is not getattr or owner.args[1] != "__self__":
            return ""
        path = str(owner.all_input_nodes[0].target).removesuffix(nodes.ROOT_METHOD).rstrip(".")
        method = getattr(type(find_module(self.gm, path)), str(node.target), None)
        return self.provenance.functions.get(getattr(method, "__qualname__", ""), "")

    def _module_part(self, path: str, traced_as: object) -> Part:
        module = find_module(self.gm, path)
        if module is None or type(module) is nn.Module:  # dissolved by stock FX
            return Part("module", path, getattr(traced_as, "__name__", str(traced_as)))
        hooks = [kind for kind, table in hook_tables(module).items() if table]
        return Part(
            "module", path, type(module).__name__, hooks, self.provenance.leaves.get(path, "")
        )

    def _open(self, key: object, path: str, traced_as: object) -> None:
        part = self._module_part(path, traced_as)
        self.calls[-1][1].parts.append(part)
        self.calls.append((key, part))

    def _close(self, result: object) -> object:
        if len(self.calls) == 1:
            return result
        _, part = self.calls.pop()
        if part.parts:
            return result
        # A module with nothing to show inside is a node, and its result passes through it.
        self._connect(result, part)
        return part

    def _follow_module_stack(self, node: fx.Node) -> None:
        """Without shims, open and close calls as stock FX's record of each node's modules says."""
        if self.has_shims:
            return
        stack = list(node.meta.get("nn_module_stack", {}).items())
        if node.op == "call_module":
            stack = [call for call in stack if call[1][0] != node.target]
        stack = [call for call in stack if call[1][0]]
        for level, (key, (path, traced_as)) in enumerate(stack, start=1):
            if level >= len(self.calls) or self.calls[level][0] != key:
                del self.calls[level:]
                self._open(key, path, traced_as)
        del self.calls[len(stack) + 1 :]

    def _connect(self, makers: object, target: Part) -> None:
        self.edges.update({(part, target): None for part in _parts_in(makers)})


def _passed_on(node: fx.Node, args: Any) -> object:
    """What makes the value of a node that only packs, unpacks or checks other values."""
    if node.target is structures.build:
        return {**args[1], **args[2]}
    if nodes.target_in(node, (operator.getitem, structures.raw_item, getattr)):
        try:
            return args[0][args[1]]
        except (LookupError, TypeError):  # the value is made whole, by one part
            return args[0]
    return args


def _parts_in(makers: Any) -> list[Part]:
    found: list[object] = []
    fx.node.map_aggregate(makers, found.append)
    return [each for each in found if isinstance(each, Part)]
