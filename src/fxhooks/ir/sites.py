"""Sites: what a name stands for, in a form that holds in every graph of a model."""

import dataclasses
import functools
from collections import Counter, defaultdict
from typing import Any, cast

from torch import fx, nn

from fxhooks import shims
from fxhooks.autowrap import EINOPS
from fxhooks.compat import fx_internals, nn_internals
from fxhooks.errors import describe_path
from fxhooks.ir import attention, effects, nodes
from fxhooks.ir.attention import Weights
from fxhooks.ir.nodes import Address, Place
from fxhooks.ir.provenance import provenance_of, provenance_or_blank
from fxhooks.ir.torchvision_names import node_names
from fxhooks.objects.patterns import find_module

_INDEX = "_fxhooks_index"


@dataclasses.dataclass(frozen=True)
class Site:
    """One value of a model.

    Attributes:
        name: the name that resolves to it.
        module: the path of the module whose output it is, if it is one.
        call: which call of that module to take, in a graph that has no node at ``place``.
        place: where the model's code computes it.
        node: the name to look for in a graph that has no places, as those of other tracers.
        inner: set if the value is not the node's result, but is computed while the node runs.
        is_only: whether it is the weights of the one attention in its module's call. It then also
            stands for those on another branch, such as that for a call without a mask.
        address: where the model's own code computes it, if it is an operation on tensors.
        within: set if it was found without a graph. It is the path of the module whose own code
            computes the value, or makes the call.
        is_from_glob: whether a glob has led to it, so that it need not exist.
        is_by_alias: whether its name is a second path of ``module``.
    """

    name: str
    module: str | None = None
    call: int | None = None
    place: Place | None = None
    node: str | None = None
    inner: Weights | None = None
    is_only: bool = False
    address: Address | None = None
    within: str | None = None
    is_from_glob: bool = False
    is_by_alias: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Format 2 knew an operation under a checkpoint by a place that no graph has.
        if state.pop("hidden", False) and state["module"] is None:
            state = {**state, "within": state["place"].module}
        vars(self).update(state)

    @property
    def is_bare(self) -> bool:
        """Whether nothing but its name is known, which may end in a glob."""
        return self.within is not None and self.module is None

    @property
    def is_call(self) -> bool:
        """Whether it is one call of a module, known by its number."""
        return self.module is not None and self.call is not None

    @property
    def owner(self) -> str:
        """The path of the module that has to be watched for it, where no graph runs."""
        layer = self.module if self.is_call else self.inner and self.inner.layer
        found = (layer, self.within, self.place and self.place.module)
        return next((each for each in found if isinstance(each, str)), self.name.rpartition(".")[0])

    @property
    def ending(self) -> str:
        return self.name.removeprefix(f"{self.owner}.")

    def locate(self, graph: fx.Graph) -> fx.Node | None:
        """The node that computes this value; ``None`` if the graph takes a path without it."""
        index = index_of(graph)
        if self.place in index.by_place:
            return index.by_place[self.place]
        if self.is_only and (only := index.only_attention(self.place)) is not None:
            return only
        calls = index.calls.get(self.module or "", [])
        if self.call is not None and -len(calls) <= self.call < len(calls):
            return calls[self.call]
        if self.inner is not None and self.inner.layer is not None and self.call is not None:
            return index.first_leaf_round(self.inner.layer)
        if self.node is not None and (self.place is None or not index.by_place):
            return index.named(self.node)
        return None


def leaf_round(graph: fx.Graph, path: str) -> str | None:
    """In words, the leaf that is the module at ``path`` or holds it, and why that is a leaf."""
    reasons, calls = provenance_or_blank(graph).leaves, index_of(graph).calls
    for leaf in sorted(nodes.prefixes([path])):
        if any(node.op == "call_module" for node in calls.get(leaf, ())) or leaf in reasons:
            reason = reasons.get(leaf, "FX never looks into layers of this kind")
            return f"{describe_path(leaf)} is a leaf, because {reason}"
    return None


class Index:
    """The nodes of one graph, by all that a site may know of them."""

    def __init__(self, graph: fx.Graph) -> None:
        self.version = fx_internals.graph_version(graph)
        self.names = node_names(graph)
        self.graph = graph
        self.by_name = {name: node for node, name in self.names.items()}
        self.by_place: dict[Place | None, fx.Node] = {
            place: node for node in self.names if (place := _place_of(node)) is not None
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
        # The modules that have work in the graph, but no node for their output
        self.dissolved = nodes.prefixes({*around, *self.calls}) - {"", *self.calls}
        self._nodes = [*self.names, *(node for calls in self.calls.values() for node in calls)]
        self._leaf_count = _leaf_count(graph)
        # What the resolver has worked out: all the sites by name; what each glob matches; and the
        # sites that this graph adds to the graphs before it
        self.sites: dict[str, Site] | None = None
        self.matches: dict[str, list[Site]] = {}
        self.added: dict[tuple[Index, ...], dict[str, Site]] = {}

    def is_current(self) -> bool:
        """Whether all edits since, such as those for node hooks, have left the names alone."""
        version = fx_internals.graph_version(self.graph)
        if version != self.version:
            if _leaf_count(self.graph) != self._leaf_count or fx_internals.any_erased(self._nodes):
                return False
            self.version = version
        return True

    def named(self, name: str) -> fx.Node | None:
        """The node to which torchvision, or else FX, gives this name."""
        if name in self.by_name:
            return self.by_name[name]
        return next((node for node in self.graph.nodes if node.name == name), None)

    def site_of(self, node: fx.Node, name: str) -> Site:
        """The site of a node of this graph, under the given name."""
        path, own = module_ended_by(node), self.names.get(node, node.name)
        place = _place_of(node) if node in self.names else None
        address = self.addresses.get(node)
        if path is None:
            return Site(name, place=place, node=own, address=address)
        calls = self.calls[path]
        if node.target is shims.leave:
            return Site(name, path, calls.index(node))
        # A layer that is called once is that layer wherever another graph calls it from.
        return Site(name, path, 0 if len(calls) == 1 else None, place, own, address=address)

    @functools.cached_property
    def addresses(self) -> dict[fx.Node, Address]:
        """The address of each operation that a torch function mode would see, and each leaf's."""
        found, turns = {}, Counter[tuple[object, ...]]()
        has_examples = any("tensor_meta" in node.meta for node in self.names)
        for node in self.graph.nodes:
            place = _place_of(node)
            operation = _operation_at(node, place, has_examples)
            if place is not None and operation is not None:
                lines = node.meta.get(nodes.LINES, cast(tuple, place.chain)[:-1])
                key = place.module, place.call, lines, operation
                found[node] = Address(*key, turns[key])
                turns[key] += 1
        return found

    @functools.cached_property
    def _unseen(self) -> dict[str, list[fx.Node]]:
        found = defaultdict(list)
        for node in self.graph.nodes:
            if node.op == "call_module":
                found[str(node.target)].append(node)
            elif (place := _place_of(node)) is not None and _runs_unseen_code(node):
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
        """Whether the graph runs anything whole but layers without children."""
        return any(
            node.op != "call_module"
            or (leaf := find_module(root, path)) is None
            or not effects.is_standard_layer(leaf)
            or nn_internals.child_table(leaf)
            for path, found in self._unseen.items()
            for node in found
        )

    def first_leaf_round(self, path: str) -> fx.Node | None:
        above = (node for each in nodes.prefixes([path]) for node in self.calls.get(each, ()))
        leaves = [node for node in above if node.op == "call_module"]
        return min(leaves, default=None)  # nodes compare by their position


def _leaf_count(graph: fx.Graph) -> int:
    return len(graph.find_nodes(op="call_module", sort=False))


def _place_of(node: fx.Node) -> Place | None:
    return None if node.op == "placeholder" else node.meta.get(nodes.PLACE)


def _runs_unseen_code(node: fx.Node) -> bool:
    """Whether this calls a function that is kept whole. A leaf is not asked about."""
    return not nodes.is_plumbing(node) and effects.is_opaque(node, nn.Module())


def _operation_at(node: fx.Node, place: Place | None, has_examples: bool) -> str | None:
    """The name under which a mode sees the node's operation; ``None`` if it sees nothing."""
    last = None if place is None else cast(tuple, place.chain)[-1]
    if not isinstance(last, str) or node.op == "get_attr" or node.target is shims.leave:
        return None
    if node.op == "call_module":
        return last
    if _runs_unseen_code(node) and effects.name_of(node) not in EINOPS:
        return None
    home = getattr(node.target, "__module__", None)
    if node.op == "call_method" or home in ("_operator", "builtins", "math"):
        # Such a function also takes sizes and tuples. A tuple is not marked as one.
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
    return [str(path) for path, _ in node.meta.get("nn_module_stack", {}).values()]


def module_ended_by(node: fx.Node) -> str | None:
    """The path of the module whose output this node is."""
    if node.op == "call_module":
        return str(node.target)
    return nodes.entered_path(node.all_input_nodes[0]) if node.target is shims.leave else None


def index_of(graph: fx.Graph) -> Index:
    """The index of a graph as it is now. A traced graph keeps it, to make adding hooks cheap."""
    index: Index | None = vars(graph).get(_INDEX)
    if index is None or not index.is_current():
        index = Index(graph)
        if provenance_of(graph) is not None:
            vars(graph)[_INDEX] = index
    return index
