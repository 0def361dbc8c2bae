"""``TracedGraph``: the nodes of a graph by name, by place and by module."""

import functools
from collections import Counter, defaultdict
from typing import Any, cast

from torch import fx, nn

from fxhooks import shims
from fxhooks.autowrap import EINOPS
from fxhooks.compat import fx_internals, nn_internals
from fxhooks.ir import attention, effects, nodes
from fxhooks.ir.nodes import Address, Place
from fxhooks.ir.provenance import Provenance, provenance_of, provenance_or_blank
from fxhooks.ir.torchvision_names import node_names
from fxhooks.objects.patterns import find_module

_CACHE = "_fxhooks_traced_graph"  # the attribute of a graph that holds its TracedGraph


class TracedGraph:
    """An ``fx.Graph`` with all that is known of it. Get it with ``TracedGraph.of(graph)``.

    It is a set of indexes of the graph as it is now. ``of`` builds them again once an edit has
    erased a named node, or added or removed a leaf; adding and removing node hooks does neither.
    A graph from another tracer has names and calls, but a blank provenance and no places.

    Attributes:
        names: torchvision's name for each node that has one. ``by_name`` is the reverse.
        by_place: the node at each place in the model's source.
        calls: by a module's path, the node that gives the output of each of its calls.
        dissolved: the paths of modules that have work in the graph but no node for their output,
            as a ``ModuleList`` has, and any block in a graph from stock FX.
    """

    @classmethod
    def of(cls, graph: fx.Graph) -> "TracedGraph":
        """The indexes of a graph. They are cached on our own graphs, so adding a hook is cheap."""
        found: TracedGraph | None = vars(graph).get(_CACHE)
        if found is None or not found.is_current():
            found = cls(graph)
            if provenance_of(graph) is not None:
                vars(graph)[_CACHE] = found
        return found

    def __init__(self, graph: fx.Graph) -> None:
        self.version = fx_internals.graph_version(graph)
        self.names = node_names(graph)
        self.graph = graph
        self.by_name = {name: node for node, name in self.names.items()}
        self.by_place: dict[Place | None, fx.Node] = {
            place: node for node in self.names if (place := place_of(node)) is not None
        }
        self.calls: dict[str, list[fx.Node]] = defaultdict(list)
        for node in graph.nodes:
            if (path := module_ended_by(node)) is not None:
                self.calls[path].append(node)
        self._attention: dict[tuple[str, int], list[fx.Node]] = defaultdict(list)
        for place, node in self.by_place.items():
            if place is not None and attention.is_function(node):
                self._attention[place.module, place.call].append(node)
        around = {path for node in self.names for path in modules_round(node)}
        self.dissolved = nodes.prefixes({*around, *self.calls}) - {"", *self.calls}
        self._nodes = [*self.names, *(node for calls in self.calls.values() for node in calls)]
        self._leaf_count = _leaf_count(graph)
        # The caches of names.py: all the sites by name; what each glob matches; and the sites that
        # this graph adds to the graphs before it
        self.sites: dict[str, Any] | None = None
        self.matches: dict[str, list[Any]] = {}
        self.added: dict[tuple[TracedGraph, ...], dict[str, Any]] = {}

    def is_current(self) -> bool:
        """Whether all edits since, such as those for node hooks, have left the names alone."""
        version = fx_internals.graph_version(self.graph)
        if version != self.version:
            if _leaf_count(self.graph) != self._leaf_count or fx_internals.any_erased(self._nodes):
                return False
            self.version = version
        return True

    @property
    def provenance(self) -> Provenance:
        return provenance_or_blank(self.graph)

    def named(self, name: str) -> fx.Node | None:
        """The node to which torchvision, or else FX, gives this name."""
        if name in self.by_name:
            return self.by_name[name]
        return next((node for node in self.graph.nodes if node.name == name), None)

    @functools.cached_property
    def last_within(self) -> dict[str, fx.Node]:
        """For each name, and each path above a name, the last node there. A module's end counts."""
        named = ((self.names.get(node) or module_ended_by(node), node) for node in self.graph.nodes)
        return {path: node for name, node in named if name for path in nodes.prefixes([name])}

    @functools.cached_property
    def addresses(self) -> dict[fx.Node, Address]:
        """The address of each operation that a torch function mode would see, and each leaf's."""
        found, turns = {}, Counter[tuple[object, ...]]()
        has_examples = any("tensor_meta" in node.meta for node in self.names)
        for node in self.graph.nodes:
            place = place_of(node)
            operation = _operation_at(node, place, has_examples)
            if place is not None and operation is not None:
                lines = node.meta.get(nodes.LINES, cast(tuple, place.chain)[:-1])
                key = place.module, place.call, lines, operation
                found[node] = Address(*key, turns[key])
                turns[key] += 1
        return found

    @functools.cached_property
    def _unseen(self) -> dict[str, list[fx.Node]]:
        """Each leaf's calls by its path, and whole functions by the path of the calling module."""
        found = defaultdict(list)
        for node in self.graph.nodes:
            if node.op == "call_module":
                found[str(node.target)].append(node)
            elif (place := place_of(node)) is not None and _runs_unseen_code(node):
                found[place.module].append(node)
        return found

    def holders(self, path: str) -> list[fx.Node]:
        """The nodes that may run code of the module at ``path`` which has no nodes of its own."""
        ends = self.calls.get(path, [])
        is_open = not path or any(end.target is shims.leave for end in ends)
        above = [path] if is_open else ["", *nodes.prefixes([path])]
        return [node for each in above for node in self._unseen.get(each, ())]

    def only_attention(self, place: Place | None) -> fx.Node | None:
        """The attention in the module's call that holds ``place``, if there is just one."""
        found = [] if place is None else self._attention.get((place.module, place.call), [])
        return found[0] if len(found) == 1 else None

    def has_fused_attention(self, path: str) -> bool:
        return any(module == path for module, _ in self._attention)

    def has_unseen_code(self, root: nn.Module) -> bool:
        """Whether a leaf or a whole function hides values. A childless standard layer does not."""
        return any(
            node.op != "call_module"
            or (leaf := find_module(root, path)) is None
            or not effects.is_standard_layer(leaf)
            or nn_internals.child_table(leaf)
            for path, found in self._unseen.items()
            for node in found
        )

    def first_leaf_round(self, path: str) -> fx.Node | None:
        """The first call of a leaf that is the module at ``path``, or holds it."""
        above = (node for each in nodes.prefixes([path]) for node in self.calls.get(each, ()))
        leaves = [node for node in above if node.op == "call_module"]
        return min(leaves, default=None)  # nodes compare by their position


def _leaf_count(graph: fx.Graph) -> int:
    return len(graph.find_nodes(op="call_module", sort=False))


def place_of(node: fx.Node) -> Place | None:
    return None if node.op == "placeholder" else node.meta.get(nodes.PLACE)


def _runs_unseen_code(node: fx.Node) -> bool:
    """Whether this calls a function that is kept whole. ``node`` must not be a leaf's call."""
    return not nodes.is_plumbing(node) and effects.is_opaque(node, nn.Module())


def _operation_at(node: fx.Node, place: Place | None, has_examples: bool) -> str | None:
    """The name under which a torch function mode sees this operation; ``None`` if none does."""
    last = None if place is None else cast(tuple, place.chain)[-1]
    if not isinstance(last, str) or node.op == "get_attr" or node.target is shims.leave:
        return None
    if node.op == "call_module":
        return last
    if _runs_unseen_code(node) and effects.name_of(node) not in EINOPS:
        return None
    home = getattr(node.target, "__module__", None)
    if node.op == "call_method" or home in ("_operator", "builtins", "math"):
        # A mode only sees these on tensors, and they also take sizes and tuples. A tuple has no
        # `TENSOR` mark, so after a run on examples, indexing an unmarked value does not count.
        is_binary = home == "_operator" and last not in ("getitem", "setitem")
        operands = nodes.nodes_in(node.args) if is_binary else node.args[:1]
        found = (each.meta for each in operands if isinstance(each, fx.Node))
        may_be_one = not has_examples or last not in ("getitem", "setitem", "contains")
        if not any(meta.get(nodes.TENSOR, may_be_one) for meta in found):
            return None
    if node.target is getattr:
        return last if node.meta.get(nodes.TENSOR, not has_examples) else None
    plain = effects.IN_PLACE_OPERATORS.get(node.target) if home == "_operator" else None
    return plain.__name__ if plain else last.replace(".", "_").lower()


def modules_round(node: fx.Node) -> list[str]:
    """The paths of the modules that were running when the node was made, outermost first."""
    return [str(path) for path, _ in (node.meta.get("nn_module_stack") or {}).values()]


def module_ended_by(node: fx.Node) -> str | None:
    """The path of the module whose output this node is."""
    if node.op == "call_module":
        return str(node.target)
    return nodes.entered_path(node.all_input_nodes[0]) if node.target is shims.leave else None
