"""Copying a flat graph, with the shims of the model's own trace put in around its nodes."""

import contextlib
import operator
from collections import deque
from typing import Any, TypeVar, cast

from torch import fx, nn
from torch.fx.node import Argument

from fxhooks import torch_private
from fxhooks.editing.alignment import Alignment, Region, is_operation, paired
from fxhooks.graph import effects
from fxhooks.nesting import make_tuple
from fxhooks.runtime import nodes, shims, structures
from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.nodes import Constant

_T = TypeVar("_T")


class _Unavailable(Exception):
    """The graph does not compute a value that a shim needs."""


class ShimInserter:
    """Builds a new graph from the nodes of ``source`` and the shims of the alignment's reference.

    ``lost`` lists the modules that are in ``source`` and could not be given shims.
    """

    def __init__(
        self, gm: fx.GraphModule, model: nn.Module, source: fx.Graph, alignment: Alignment
    ) -> None:
        self.gm, self.model, self.source, self.alignment = gm, model, source, alignment
        self.graph = fx.Graph()
        self.lost: list[str] = []
        # For a node of the source: its copy, and its value after the hooks that have had it
        self._copies: dict[fx.Node, fx.Node] = {}
        self._latest: dict[fx.Node, fx.Node] = {}
        # For a node of the reference: its copy, or the node that the source has in its place
        self._plumbing: dict[fx.Node, fx.Node] = {}
        self._substitutes: dict[fx.Node, fx.Node] = {}
        # The calls that get shims, by their ``enter`` node
        self._open: dict[fx.Node, Region] = {}
        # The shims that go next to each node of the source. None is the start, or the output.
        self._before: dict[fx.Node | None, deque[fx.Node]] = {}
        self._after: dict[fx.Node | None, list[fx.Node]] = {}
        self._plan()

    def _plan(self) -> None:
        """Choose the calls that can have shims, and the node that each shim goes next to."""
        alignment = self.alignment
        for region in alignment.regions:
            inputs = alignment.inputs(region)
            # Stock FX records the hooks that were there, and they must not run twice.
            is_hooked = torch_private.has_hooks(self.model.get_submodule(region.path))
            if inputs is None or (is_hooked and alignment.has_extra_nodes_at_edge(region, inputs)):
                if alignment.is_present(region):
                    self.lost.append(region.path)
            else:
                self._open[region.enter] = region
                self._substitutes.update(inputs)
        previous = None
        waiting: deque[fx.Node] = deque()
        for node in alignment.reference.nodes:
            if node in alignment.twins and is_operation(node) and node.target is not getattr:
                previous = alignment.twins[node]
                self._before[previous], waiting = waiting, deque()
            elif node in self._open or (waiting and self._is_wanted(node)):
                waiting.append(node)
            elif self._is_wanted(node):
                self._after.setdefault(previous, []).append(node)
        self._before[None] = waiting

    def _is_wanted(self, node: fx.Node) -> bool:
        is_end = node.target is shims.leave and node.args[0] in self._open
        return is_end or node.target is structures.refill

    def build(self) -> fx.Graph:
        for node in self.source.nodes:
            if node.op == "get_attr":
                continue  # read again at each use, which is after the pre-hooks that may set it
            for shim in self._before.get(None if node.op == "output" else node, ()):
                self._add_shim(shim)
            self._copies[node] = self._copy(node)
            for shim in self._after.get(node, ()):
                self._add_shim(shim)
        for node in reversed(self.graph.nodes):
            if node.meta.get(nodes.PLUMBING) and not node.users and not node.is_impure():
                self.graph.erase_node(node)
        return self.graph

    def _copy(self, node: fx.Node) -> fx.Node:
        origin = self.alignment.origins.get(node)
        if node.op == "output":
            origin = self.alignment.reference.output_node()
        args = self._rewire(origin and origin.args, node.args)
        kwargs = self._rewire(origin and origin.kwargs, node.kwargs)
        result = self.graph.create_node(node.op, node.target, args, kwargs, node.name, node.type)
        result.meta = {**(origin.meta if origin else {}), **node.meta}
        return result

    def _rewire(self, wanted: object, given: object) -> Any:
        """An argument of the source, read through the shims wherever the model's code does so.

        ``given`` is the argument, and ``wanted`` what the reference has at the same place.
        """
        root = self.alignment.folding.resolve(wanted)
        if isinstance(given, fx.Node):
            if self._twin(root) is given:
                with contextlib.suppress(_Unavailable):
                    return self._value_of(given) if root is wanted else self._translate(wanted)
            return self._latest.get(given) or self._value_of(given)
        if isinstance(given, bool) and isinstance(root, fx.Node) and root.op == "get_attr":
            return self._translate(root)  # `self.training`, which stock FX has baked in
        items = paired(self.alignment.folding.items_of(root), given)
        if items and all(b is not None and self._twin(a) is b for a, b in items):
            with contextlib.suppress(_Unavailable):  # stock FX has made it a plain dict or list
                return self._translate(wanted)
        pairs = paired(wanted, given)
        if pairs is None:  # a literal, or a container that the reference does not have
            return fx.map_arg(cast(Argument, given), lambda node: self._rewire(None, node))
        parts = [self._rewire(*pair) for pair in pairs]
        if isinstance(given, dict):
            return dict(zip(given, parts, strict=True))
        if isinstance(given, slice):
            return slice(*parts)
        return make_tuple(type(given), parts) if isinstance(given, tuple) else parts

    def _twin(self, node: object) -> fx.Node | None:
        if not isinstance(node, fx.Node):
            return None
        return self.alignment.twins.get(node) or self._substitutes.get(node)

    def _value_of(self, node: fx.Node) -> fx.Node:
        """The new graph's node for one of the source."""
        if node.op != "get_attr":
            if node not in self._copies:
                raise _Unavailable
            return self._copies[node]
        path, _, name = str(node.target).rpartition(".")
        owner = patterns.find_module(self.model, path)
        if owner is not None and not name.startswith("_tensor_constant") and name in dir(owner):
            return self.graph.create_node("get_attr", node.target)
        return self.graph.call_function(Constant(nodes.fetch(self.gm, str(node.target))))

    def _translate(self, value: _T) -> _T:
        return cast(_T, fx.map_arg(cast(Argument, value), self._translate_node))

    def _translate_node(self, node: fx.Node) -> Argument:
        """The new graph's value for a node of the reference."""
        if node in self._plumbing:
            return self._plumbing[node]
        twin = self._substitutes.get(node) or self.alignment.twins.get(node)
        if twin is not None and (twin in self._copies or node.target is not getattr):
            return self._value_of(twin)
        if node.target is shims.leave:  # of a module that has no shims
            return self._translate(node.args[1])
        if nodes.is_argument(node) and node.args[0] not in self._plumbing:
            return self._translate(nodes.given_argument(node))
        is_work = nodes.NAME in node.meta and node.op != "get_attr" and node.target is not getattr
        if is_work or node.op == "placeholder" or effects.is_random(node):
            raise _Unavailable
        return self._add(node)

    def _add(self, node: fx.Node) -> fx.Node:
        args, kwargs = self._translate((node.args, node.kwargs))
        result = self.graph.create_node(node.op, node.target, args, kwargs)
        result.meta = {**node.meta, nodes.PLUMBING: True}
        result.meta.pop(nodes.NAME, None)
        if node.op != "get_attr":
            self._plumbing[node] = result
        return result

    def _add_shim(self, shim: fx.Node) -> None:
        call = shim if shim.target is shims.enter else cast(fx.Node, shim.args[0])
        if shim.target is shims.leave and call not in self._plumbing:
            return
        try:
            result = self._add(shim)
        except _Unavailable:
            if call in self._open and self._open[call].inside:
                self.lost.append(self._open[call].path)
            if shim.target is shims.leave:
                self.graph.call_function(shims.abandon, (self._plumbing[call],))
            return
        if shim.target is shims.leave:
            self._publish(self.alignment.folding.resolve(shim.args[1]), result)

    def _publish(self, output: object, node: fx.Node) -> None:
        """Let nodes that the model does not have read a module's output after its hooks."""
        if isinstance(output, fx.Node) and output in self.alignment.twins:
            self._latest[self.alignment.twins[output]] = node
        elif isinstance(output, tuple):
            for index, each in enumerate(output):
                part = self.graph.call_function(operator.getitem, (node, index))
                part.meta[nodes.PLUMBING] = True
                self._publish(each, part)
