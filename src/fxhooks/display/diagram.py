"""A graph as a reader wants to see it: operations in nested modules, with no shims.

Each operation lies in a chain of calls, from the root inwards. ``where`` cuts off the start of the
chain, and ``depth`` its end. What is left are the boxes round a node, and that node::

    root > layer1 > layer1.0 > layer1.0.conv1      where="layer1", depth=1:  layer1 > layer1.0
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import fx, nn

from fxhooks.compat.nn_internals import hook_tables
from fxhooks.hooks.node_hooks import graphs_of
from fxhooks.ir import effects, nodes
from fxhooks.ir.call_tree import CallTree, Span
from fxhooks.ir.folding import Folding
from fxhooks.ir.names import added_sites
from fxhooks.ir.provenance import provenance_or_blank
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


class Diagram:
    """The parts of one of ``gm``'s graphs, and the flow of tensors between them.

    A value that enters the shown modules gets an input, and all that leave them share one output.

    Args:
        depth: A module that is this many calls below those at ``paths`` becomes a single node.
        paths: The modules to show.
        shapes: The shapes that one call gave, by name. By default those of the example inputs.

    Attributes:
        parts: The inputs, the outermost modules and the output.
        edges: The (source, target) pairs of parts that a tensor flows between, at any depth.
    """

    def __init__(
        self,
        gm: fx.GraphModule,
        graph: fx.Graph,
        depth: int | None = None,
        paths: Collection[str] = ("",),
        shapes: dict[str, Shapes] | None = None,
    ) -> None:
        self._gm, self._depth, self._paths, self._shapes = gm, depth, paths, shapes
        self._provenance, self._tree = provenance_or_blank(graph), CallTree(graph)
        self._has_shims = bool(nodes.call_starts(graph))
        graphs = graphs_of(gm)
        known = (added_sites(graphs[: index + 1], gm) for index in range(len(graphs)))
        named = [site for sites in known for site in sites.values() if site.inner is None]
        self._names = {site.locate(graph): site.name for site in reversed(named)}
        hooks = gm.graph_set().hooks if isinstance(gm, TracedModule) else ()
        self._hooked = {getattr(hook.site.locate(graph), "name", None) for hook in hooks}
        self._hooked |= {n.target.subject for n in graph.nodes if type(n.target) is nodes.NodeHook}
        self._boxes: dict[object, Part] = {}  # by a span, or by a key of FX's module stack
        self._page, self._placed = Part("module", ""), set[Part]()
        self.edges = self._follow_tensors(graph, output := Part("output", "output"))
        inputs = dict.fromkeys(source for source, _ in self.edges if source.role == "input")
        self.parts = [*inputs, *self._page.parts, output]

    def _follow_tensors(self, graph: fx.Graph, output: Part) -> list[tuple[Part, Part]]:
        """Give each operation its part, and return the edges."""
        # A module with nothing to show inside is a node, and its result passes through it.
        work = (each for each in graph.nodes if nodes.starts_call(each) or _may_compute(each))
        busy = set(map(self._tree.innermost, work))
        empty = {each.end: each for each in self._tree.spans if each.path and each not in busy}
        folding = Folding(graph, kept={span.start for span in empty.values()})
        # The parts that make each node's value. One that is no tensor, as a size, has none.
        makers: dict[fx.Node, dict[Part, None]] = {}
        edges: dict[tuple[Part, Part], None] = {}
        for node in (each for each in graph.nodes if each not in folding.values):
            given = node.args[-1] if isinstance(node.target, nodes.NodeHook) else node.args
            operands = nodes.nodes_in(folding.resolve((given, node.kwargs)))
            sources = {part: None for each in operands for part in makers.get(each, ())}
            if node.op == "output":
                part = output
            elif node.op == "placeholder":
                part = self._describe(Part("input", str(node.target)), node)
            elif node in empty:
                part = self._place(node, self._box(empty[node]))
            elif not _may_compute(node):  # it packs, unpacks or checks other values
                makers[node] = sources if node.meta.get(nodes.TENSOR) is not False else {}
                continue
            elif self._gives_tensor(node, bool(sources)):
                part = self._place(node, self._operation(node))
            else:
                continue
            makers[node], target = {part: None}, output if part.role == "input" else part
            for source in sources:
                if source is not target and (source.role, target.role) != ("input", "output"):
                    edges[source, target] = None
        return list(edges)

    def _gives_tensor(self, node: fx.Node, takes_tensor: bool) -> bool:
        """Whether a node gives a tensor. Unless the tracer says so, sizes and constants do not."""
        if node.op == "get_attr":  # a weight that is only asked for its size would hang in the air
            is_used = not all(map(effects.reads_size, node.users))
            return is_used and isinstance(nodes.fetch(self._gm, str(node.target)), torch.Tensor)
        is_python = getattr(node.target, "__module__", "") in ("_operator", "builtins", "math")
        is_size = effects.reads_size(node) or (is_python and not takes_tensor)
        return node.meta.get(nodes.TENSOR) or not (is_size or type(node.target) is nodes.Constant)

    def _place(self, node: fx.Node, part: Part) -> Part:
        """Put a node's part into its boxes, and return the part that the picture has for it."""
        spans = list(self._tree.open_at(node))[::-1]
        part.modes = [str(span.start.args[0]) for span in spans if span.path is None]
        boxes = [self._box(span) for span in spans if span.path is not None]
        if not self._has_shims:  # stock FX notes on each node which modules are running
            for key, (path, traced_as) in node.meta.get("nn_module_stack", {}).items():
                if path and (node.op, node.target) != ("call_module", path):
                    boxes.append(self._call(key, path, traced_as))
        chain = [self._call(None, "", type(self._gm)), *boxes, part]
        while chain and not self._is_chosen(chain[0]):
            del chain[0]
        if not chain:
            return Part("input", part.name, hooks=part.hooks, shapes=part.shapes)
        shown = chain if self._depth is None else chain[: self._depth + 1]
        for outer, inner in pairwise([self._page, *shown]):
            if inner not in self._placed:
                self._placed.add(inner)
                outer.parts.append(inner)
        if any(each.hooks for each in chain[len(shown) :]):
            shown[-1].hooks = list(dict.fromkeys([*shown[-1].hooks, "hooks inside"]))
        return shown[-1]

    def _is_chosen(self, part: Part) -> bool:
        return part.role == "module" and not nodes.prefixes([part.name]).isdisjoint(self._paths)

    def _box(self, span: Span) -> Part:
        return self._call(span, str(span.path), nn.Module, span.end)

    def _call(self, key: object, path: str, traced_as: object, end: fx.Node | None = None) -> Part:
        """The part for one call of a module, whose output ``end`` gives. It is made only once."""
        if key not in self._boxes:
            part = Part("module", path, getattr(traced_as, "__name__", str(traced_as)))
            module = find_module(self._gm, path)
            if module is not None and type(module) is not nn.Module:  # else FX has dissolved it
                part.type = type(module).__name__
                part.hooks = [kind for kind, table in hook_tables(module).items() if table]
                part.leaf_reason = self._provenance.leaves.get(path, "")
            if end is not None and end.op == "call_module":
                part.name = self._names.get(end, path)  # a layer's later call has a number
            self._boxes[key] = part if end is None else self._describe(part, end)
        return self._boxes[key]

    def _operation(self, node: fx.Node) -> Part:
        if node.op == "get_attr":
            return self._describe(Part("tensor", str(node.target)), node)
        if node.op == "call_module":
            return self._call(node, str(node.target), nn.Module, node)
        name = self._names.get(node, node.name)
        return self._describe(Part("function", name, leaf_reason=self._why_whole(node)), node)

    def _describe(self, part: Part, node: fx.Node) -> Part:
        """Add to a part the node hooks and the shapes of the node that gives its value."""
        part.hooks += ["node hook"] if node.name in self._hooked else []
        part.shapes = example_shapes(node)
        if self._shapes is not None and node.op != "get_attr":
            part.shapes = self._shapes.get(part.name, [])
        return part

    def _why_whole(self, node: fx.Node) -> str:
        """The reason, if this node calls a function or a module's method that was kept whole."""
        owner = node.all_input_nodes[0] if node.op == "call_method" else node
        function = owner.target.value if isinstance(owner.target, nodes.Constant) else None
        if (path := effects.module_in(owner)) is not None:
            function = getattr(type(find_module(self._gm, path)), str(node.target), None)
        return self._provenance.functions.get(getattr(function, "__qualname__", ""), "")


def _may_compute(node: fx.Node) -> bool:
    """Whether a node is the model's own work, and is not known to give a size or a number."""
    is_bracket = nodes.target_in(node, (*nodes.OPENERS, *nodes.CLOSERS))
    is_ours = is_bracket or nodes.is_plumbing(node) or isinstance(node.target, nodes.NodeHook)
    return not is_ours and node.meta.get(nodes.TENSOR) is not False
