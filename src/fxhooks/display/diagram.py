"""A graph as a reader wants to see it: operations in nested modules, with no shims."""

import operator
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from fxhooks.graph.names import sites
from fxhooks.runtime import modes, nodes, shims, structures
from fxhooks.runtime.assumptions.patterns import find_module
from fxhooks.runtime.code.generator import provenance_of
from fxhooks.torch_private import hook_tables


@dataclass(eq=False)
class Part:
    """One thing in the picture. It is a box if it has parts, and otherwise a node."""

    role: str  # "module", "function", "tensor", "input" or "output"
    name: str
    type: str = ""
    hooks: list[str] = field(default_factory=list)
    leaf_reason: str = ""
    modes: list[str] = field(default_factory=list)
    parts: list["Part"] = field(default_factory=list)


@dataclass
class Diagram:
    parts: list[Part]
    edges: list[tuple[Part, Part]]


def lay_out(gm: fx.GraphModule, depth: int | None) -> Diagram:
    """``gm``'s parts, with each module that is ``depth`` calls below the root as a single node."""
    builder = _Builder(gm, depth)
    for node in gm.graph.nodes:
        builder.add(node)
    used = {source for source, _ in builder.edges}
    inputs = [part for part in builder.inputs if part in used]
    return Diagram([*inputs, *builder.top], list(builder.edges))


class _Builder:
    def __init__(self, gm: fx.GraphModule, depth: int | None) -> None:
        self.gm, self.depth = gm, depth
        provenance = provenance_of(gm.graph)
        self.leaves = provenance.leaves if provenance else {}
        self.functions = provenance.functions if provenance else {}
        named = [site for site in sites(gm.graph, gm) if site.inner is None]
        self.names = {site.locate(gm.graph): site.name for site in named}
        self.has_shims = any(node.target is shims.enter for node in gm.graph.nodes)
        self.hooked_nodes = {
            node.target.subject
            for node in gm.graph.nodes
            if isinstance(node.target, nodes.NodeHook)
        }
        root = self._module_part("", type(gm))
        self.inputs: list[Part] = []
        self.top = [root]
        self.edges: dict[tuple[Part, Part], None] = {}
        # Each open call, with the shim or the name that stands for it.
        self.calls: list[tuple[object, Part]] = [(None, root)]
        self.modes: list[str] = []
        # For each node, the part that makes its value, or a nest of such parts.
        self.makers: dict[fx.Node, Any] = {}

    def add(self, node: fx.Node) -> None:
        args: Any = fx.map_arg(node.args, self.makers.get)
        path = nodes.entered_path(node)
        if path is not None:
            self._open(node, path, nn.Module)
            self.makers[node] = dict(enumerate(args[1])) | args[2]
        elif nodes.target_in(node, (shims.leave, shims.abandon)):
            self.calls[-1][1].hooks += self._node_hooks(node)
            self.makers[node] = self._close(args[1] if len(args) > 1 else None)
        elif node.target is modes.open_mode:
            self.modes.append(args[0])
        elif node.target is modes.close_mode:
            del self.modes[-1:]
        elif node.op == "placeholder":
            self.inputs.append(Part("input", str(node.target), hooks=self._node_hooks(node)))
            self.makers[node] = self.inputs[-1]
        elif node.op == "output":
            self.top.append(Part("output", "output"))
            self._connect(args, self.top[-1])
        elif isinstance(node.target, nodes.NodeHook):
            self.makers[node] = args[-1]
        elif nodes.is_plumbing(node):
            self.makers[node] = _passed_on(node, args)
        else:
            self._follow_module_stack(node)
            self.makers[node] = self._place(self._operation(node))
            self._connect((args, fx.map_arg(node.kwargs, self.makers.get)), self.makers[node])

    def _operation(self, node: fx.Node) -> Part:
        if node.op == "call_module":
            part = self._module_part(str(node.target), nn.Module)
            part.name = self.names.get(node, part.name)  # a later call has a number
        elif node.op == "get_attr":
            part = Part("tensor", str(node.target))
        else:
            part = Part("function", self.names.get(node, node.name))
            part.leaf_reason = self._why_whole(node)
        part.hooks += self._node_hooks(node)
        part.modes = list(self.modes)
        return part

    def _why_whole(self, node: fx.Node) -> str:
        """The reason, if this node calls a function or a module's method that was kept whole."""
        owner = node.args[0] if node.op == "call_method" else None
        if not isinstance(owner, fx.Node):
            return ""
        if isinstance(owner.target, nodes.Constant):
            return self.functions.get(getattr(owner.target.value, "__qualname__", ""), "")
        if owner.target is not getattr or owner.args[1] != "__self__":
            return ""
        path = str(owner.all_input_nodes[0].target).removesuffix(nodes.ROOT_METHOD).rstrip(".")
        method = getattr(type(find_module(self.gm, path)), str(node.target), None)
        return self.functions.get(getattr(method, "__qualname__", ""), "")

    def _node_hooks(self, node: fx.Node) -> list[str]:
        return ["node hook"] if node.name in self.hooked_nodes else []

    def _module_part(self, path: str, traced_as: object) -> Part:
        module = find_module(self.gm, path)
        if module is None or type(module) is nn.Module:  # dissolved by stock FX
            return Part("module", path, getattr(traced_as, "__name__", str(traced_as)))
        hooks = [kind for kind, table in hook_tables(module).items() if table]
        return Part("module", path, type(module).__name__, hooks, self.leaves.get(path, ""))

    def _place(self, part: Part) -> Part:
        """Put ``part`` in the open call, and return what shows it: itself or a collapsed call."""
        if self.depth is None or len(self.calls) <= self.depth:
            self.calls[-1][1].parts.append(part)
            return part
        collapsed = self.calls[self.depth][1]
        if part.hooks and "hooks inside" not in collapsed.hooks:
            collapsed.hooks.append("hooks inside")
        return collapsed

    def _open(self, key: object, path: str, traced_as: object) -> None:
        part = self._module_part(path, traced_as)
        self._place(part)
        self.calls.append((key, part))

    def _close(self, result: object) -> object:
        if len(self.calls) == 1:
            return result
        _, part = self.calls.pop()
        if part.parts or (self.depth is not None and len(self.calls) > self.depth):
            return result
        # A module with nothing to show inside is a node, and its result passes through it.
        if any(source is part for source in _parts_in(result)):
            return result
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
        self.edges.update(
            {(part, target): None for part in _parts_in(makers) if part is not target}
        )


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
