"""Static analysis of the values that have to cross from one stage to the next."""

import functools
import operator
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.fx.node import Argument

from fxhooks.compat import nn_internals
from fxhooks.features import packing
from fxhooks.ir import call_tree, effects, folding, nodes, slices
from fxhooks.ir.memory import Memory
from fxhooks.ir.provenance import Provenance
from fxhooks.ir.torchvision_names import node_names
from fxhooks.objects import structures
from fxhooks.objects.patterns import Equal, find_module

_READERS = (operator.getitem, getattr, structures.raw_item)
_LITERALS: dict[object, Any] = {list: list | tuple, dict: dict}  # what each is built from


class Contents(NamedTuple):
    """What the graph shows of a container. A part is a constant, a node, or ``...`` if unknown."""

    cls: type
    items: dict[Any, Any]
    attributes: dict[str, Argument]


class ValueAnalysis:
    """What kind of thing each value of a graph is: a tensor, a container, a size, a constant.

    It is made once, before the graph is cut, and serves all cuts from the last to the first.

    Attributes:
        after: the nodes that follow the cut at hand, also those that are in later stages by now.
        constants: the arguments whose values the first stage checks, which need not cross.
        names: what errors call each value.
        resolve: gives a value as it would be if no hook changed it.
    """

    def __init__(self, graph: fx.Graph, model: nn.Module, known: Provenance) -> None:
        self.graph, self.model, self._written = graph, model, known.written
        self.names, self.calls = node_names(graph), call_tree.CallTree(graph)
        self.resolve = folding.Folding(graph).resolve
        self.after: set[fx.Node] = set()
        self.constants: dict[fx.Node, Any] = {}
        self._changes: dict[fx.Node, list[fx.Node]] = defaultdict(list)  # of each container
        for node in graph.nodes:
            pattern = node.op == "placeholder" and known.assumptions.arguments.get(node.target)
            if isinstance(pattern, Equal) and type(pattern.value) in structures.LITERALS:
                self.constants[node] = pattern.value
            elif nodes.target_in(node, folding.REFILLS):
                self._changes[self.resolve(node.args[0])].append(node)

    @functools.cached_property
    def memory(self) -> Memory:
        return Memory(self.graph, self.model)

    def name(self, node: fx.Node) -> str:
        """What to call a value in an error."""
        if nodes.finishes_call(node):
            return str(nodes.entered_path(nodes.start_of(node)))
        if node not in self.names and isinstance(known := self.resolve(node), fx.Node):
            node = known
        calls = filter(nodes.starts_call, node.users)
        keywords = (k for call in calls for k, v in nodes.given_to(call)[1].items() if v is node)
        # A container that the graph builds has no name, but for the keyword by which it is passed.
        return self.names.get(node) or next(keywords, node.name)

    def is_stored(self, node: fx.Node) -> bool:
        """Whether this is a constant, a part of one, or an attribute that no call assigns to."""
        if node.op == "get_attr":
            path, _, name = str(node.target).rpartition(".")
            return (path, name) not in self._written and not self.is_hook_weight(node)
        if is_read(node) and (node.meta.get(nodes.PART) or effects.module_in(node) is not None):
            return self.is_stored(node.all_input_nodes[0])
        return isinstance(node.target, nodes.Constant)

    def is_hook_weight(self, node: fx.Node) -> bool:
        """Whether a pre-hook computes this attribute at each call, as for pruning."""
        path, _, name = str(node.target).rpartition(".")
        owner = find_module(self.model, path)
        if owner is None or not isinstance(vars(owner).get(name), torch.Tensor):
            return False
        return any(map(nn_internals.is_weight_hook, vars(owner)[nn_internals.PRE_HOOKS].values()))

    def can_repeat(self, node: fx.Node) -> bool:
        """Whether the tail can run this node again, and get the same value."""
        if self.is_stored(node) or nodes.target_in(node, slices.CALLABLES):
            return True
        is_arithmetic = getattr(node.target, "__module__", None) in ("_operator", "math")
        is_arithmetic |= nodes.target_in(node, (int, float, min, max))
        return is_arithmetic and all(map(self._is_number, node.all_input_nodes))

    def _is_number(self, node: fx.Node) -> bool:
        if node.op == "get_attr" or isinstance(node.target, nodes.Constant):
            return node.meta.get(nodes.TENSOR) is False and self.can_repeat(node)
        return node in self.constants or is_metadata(node) or self.can_repeat(node)

    def contents(self, known: Argument) -> Contents | None:
        """The parts of a resolved value at the cut; ``None`` unless it is surely a container."""
        if isinstance(known, tuple):
            return Contents(type(known), dict(enumerate(known)), {})
        if not isinstance(known, fx.Node) or is_tensor(known):
            return None
        first, *others = self.resolve(known.args) or [None]
        if known.target is structures.build:
            cls = getattr(first.target, "value", None) if isinstance(first, fx.Node) else first
            items, attributes = others
        elif isinstance(first, _LITERALS.get(known.target, ())):
            cls, items, attributes = known.target, first, {}
        else:
            return self._unpacked_tuple(known)
        items = dict(items if isinstance(items, dict) else enumerate(items))
        for change in (each for each in self._changes[known] if each not in self.after):
            if change.target is structures.refill:
                items, attributes = {}, {}
            _, new_items, new_attributes = self.resolve(change.args)
            items, attributes = {**items, **new_items}, {**attributes, **new_attributes}
        return Contents(cls, items, attributes) if cls else None

    def _unpacked_tuple(self, node: fx.Node) -> Contents | None:
        """The result of a leaf, if the tracer has seen it to be a tuple and taken it apart."""
        is_unpacked = any(user.target is len and nodes.is_plumbing(user) for user in node.users)
        reads = filter(reads_part, node.users)
        keys = {read.args[1] for read in reads if is_unpacked or read.meta.get(nodes.PART)}
        is_passed_whole = any(not is_read(user) and user in self.after for user in node.users)
        if not (is_passed_whole and keys) or keys != set(range(len(keys))):
            return None
        return Contents(tuple, dict.fromkeys(range(len(keys)), ...), {})

    def drop_unused(self, after: fx.Node | None = None) -> list[fx.Node]:
        """Erase the reads that only later stages used. Returns the other nodes after ``after``."""
        left = []
        for node in reversed(self.graph.nodes):
            if node is after or node.op == "placeholder":
                break
            if not node.users and (self.can_repeat(node) or is_metadata(node)):
                self.graph.erase_node(node)
            else:
                left.append(node)
        return left[::-1]


def is_tensor(value: object) -> bool:
    return isinstance(value, fx.Node) and value.meta.get(nodes.TENSOR) is True


def reads_part(node: fx.Node) -> bool:
    """Whether the node reads one item or attribute of another, by a constant key."""
    if not nodes.target_in(node, _READERS) or len(node.args) != 2:
        return False
    return isinstance(node.args[0], fx.Node) and isinstance(node.args[1], int | str)


def is_read(node: fx.Node) -> bool:
    return reads_part(node) or (node.target is len and isinstance(node.args[0], fx.Node))


def is_metadata(node: fx.Node) -> bool:
    """Whether the node reads a tensor's size, dtype or device, and none of its elements."""
    if node.target is len:
        return is_tensor(node.args[0])
    is_part = node.meta.get(nodes.PART) or not (node.args and isinstance(node.args[0], fx.Node))
    return node.target is packing.outline or (effects.reads_size(node) and not is_part)
