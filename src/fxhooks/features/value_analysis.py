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
from fxhooks.ir import effects, nodes
from fxhooks.ir.call_tree import CallTree
from fxhooks.ir.folding import REFILLS, Folding
from fxhooks.ir.memory import Memory
from fxhooks.ir.torchvision_names import node_names
from fxhooks.objects import structures
from fxhooks.objects.patterns import find_module

_READERS = (operator.getitem, getattr, structures.raw_item)
_BUILDERS = (structures.closure, structures.partial, structures.bind)
_ON_NUMBERS = (int, float, min, max)


class Contents(NamedTuple):
    """What the graph shows of a container. A part is a constant, a node, or ``...`` if unknown."""

    cls: type
    items: dict[Any, Any]
    attributes: dict[str, Argument]


class ValueAnalysis:
    """What kind of thing each value of a graph is: a tensor, a container, a size, a constant.

    It is made once, before the graph is cut, and serves all cuts from the last to the first.

    Args:
        constants: the arguments whose values the first stage checks, which need not cross.
        written: the paths of attributes that a call assigns to, which cannot be read again.

    Attributes:
        after: the nodes that follow the cut at hand, also those that are in later stages by now.
        names: what errors call each value.
        resolve: gives a value as it would be if no hook changed it.
    """

    def __init__(
        self,
        graph: fx.Graph,
        model: nn.Module,
        constants: dict[fx.Node, Argument],
        written: set[str],
    ) -> None:
        self.graph, self.model, self._written = graph, model, written
        self.constants, self.names = constants, node_names(graph)
        self.after: set[fx.Node] = set()
        self.resolve = Folding(graph).resolve
        self.calls = CallTree(graph)
        self._changes: dict[fx.Node, list[tuple[fx.Node, Any]]] = defaultdict(list)
        for node in graph.nodes:
            if nodes.target_in(node, REFILLS):
                container, *parts = self.resolve(node.args)
                self._changes[container].append((node, parts))

    @functools.cached_property
    def memory(self) -> Memory:
        return Memory(self.graph, self.model)

    def name(self, node: fx.Node) -> str:
        """What to call a value in an error."""
        known = self.resolve(node)
        if nodes.finishes_call(node):
            return str(nodes.entered_path(nodes.start_of(node)))
        if node not in self.names and isinstance(known, fx.Node):
            node = known
        calls = (user for user in node.users if nodes.starts_call(user))
        keywords = (k for call in calls for k, v in nodes.given_to(call)[1].items() if v is node)
        # A container that the graph builds has no name, but for the keyword by which it is passed.
        return self.names.get(node) or next(keywords, node.name)

    def is_tensor(self, node: fx.Node) -> bool:
        return node.meta.get(nodes.TENSOR) is True

    def is_stored(self, node: fx.Node) -> bool:
        """Whether this is a constant, an attribute of the model, or a part of one."""
        if node.op == "get_attr":
            path = str(node.target)
            return path not in self._written and not is_hook_weight(self.model, path)
        is_part = is_read(node) and (node.meta.get(nodes.PART) or node.args[-1] == "__self__")
        return _is_fixed(node) or bool(is_part and self.is_stored(node.all_input_nodes[0]))

    def can_repeat(self, node: fx.Node) -> bool:
        """Whether the tail can run this node again, and get the same value."""
        if self.is_stored(node) or nodes.target_in(node, _BUILDERS):
            return True
        package = getattr(node.target, "__module__", None)
        is_arithmetic = package in ("_operator", "math") or nodes.target_in(node, _ON_NUMBERS)
        return is_arithmetic and all(map(self._is_number, node.all_input_nodes))

    def _is_number(self, node: fx.Node) -> bool:
        if node.op == "get_attr" or isinstance(node.target, nodes.Constant):
            return node.meta.get(nodes.TENSOR) is False and self.can_repeat(node)
        return node in self.constants or is_metadata(node) or self.can_repeat(node)

    def contents(self, known: Argument) -> Contents | None:
        """The parts of a resolved value at the cut; ``None`` unless it is surely a container."""
        if isinstance(known, tuple):
            return Contents(type(known), dict(enumerate(known)), {})
        if not isinstance(known, fx.Node) or self.is_tensor(known):
            return None
        resolve, contents = self.resolve, None
        if known.target is structures.build and all(map(_is_fixed, nodes.nodes_in(known.args[0]))):
            cls, items, attributes = resolve(known.args)
            if isinstance(cls, fx.Node) and isinstance(cls.target, nodes.Constant):
                cls = cls.target.value
            contents = Contents(cls, dict(items), dict(attributes))
        elif known.target is list and isinstance(known.args[0], list | tuple):
            contents = Contents(list, dict(enumerate(resolve(known.args[0]))), {})
        elif known.target is dict and isinstance(known.args[0], dict):
            contents = Contents(dict, dict(resolve(known.args[0])), {})
        if contents is None:
            return self._unpacked_tuple(known)
        for node, (items, attributes) in self._changes.get(known, ()):
            if node not in self.after:
                if node.target is structures.amend and issubclass(contents.cls, list):
                    items = dict(enumerate([*contents.items.values(), *items.values()]))
                if node.target is structures.amend:
                    items, attributes = contents.items | items, contents.attributes | attributes
                contents = Contents(contents.cls, dict(items), dict(attributes))
        return contents

    def _unpacked_tuple(self, node: fx.Node) -> Contents | None:
        """The result of a leaf, if the tracer has seen it to be a tuple and taken it apart."""
        is_unpacked = any(user.target is len and nodes.is_plumbing(user) for user in node.users)
        reads = [user for user in node.users if is_read(user) and user.target is not len]
        keys = [read.args[1] for read in reads if is_unpacked or read.meta.get(nodes.PART)]
        is_passed_whole = any(not is_read(u) and u in self.after for u in node.users)
        if not (is_passed_whole and keys) or set(keys) != set(range(len(set(keys)))):
            return None
        return Contents(tuple, dict.fromkeys(range(len(set(keys))), ...), {})


def is_read(node: fx.Node) -> bool:
    if node.target is len:
        return isinstance(node.args[0], fx.Node)
    if not nodes.target_in(node, _READERS) or len(node.args) != 2:
        return False
    return isinstance(node.args[0], fx.Node) and isinstance(node.args[1], int | str)


def is_hook_weight(model: nn.Module, path: str) -> bool:
    """Whether a pre-hook computes this attribute at each call, as for pruning or weight norm."""
    above, _, name = path.rpartition(".")
    owner = find_module(model, above)
    if owner is None or not isinstance(vars(owner).get(name), torch.Tensor):
        return False
    return any(map(nn_internals.is_weight_hook, getattr(owner, nn_internals.PRE_HOOKS).values()))


def origin(node: fx.Node) -> object:
    """Which value this is, in terms that hold in all graphs of the model."""
    if node.op in ("placeholder", "get_attr") or nodes.starts_call(node):
        return nodes.entered_path(node) or node.target
    if nodes.PLACE in node.meta:
        return node.meta[nodes.PLACE]
    # Plumbing reads or wraps its first input; a node hook passes on its last.
    inputs = node.all_input_nodes
    source = inputs[-1:] if isinstance(node.target, nodes.NodeHook) else inputs[:1]
    key = node.args[1] if is_read(node) and node.target is not len else None
    return effects.name_of(node), key, [origin(each) for each in source]


def uses_as_object(user: fx.Node, node: fx.Node) -> bool:
    is_change = nodes.target_in(user, REFILLS)
    is_part = user.target is getattr and bool(user.meta.get(nodes.PART))
    return (is_change or is_part) and user.args[0] is node


def _is_fixed(node: fx.Node) -> bool:
    return isinstance(node.target, nodes.Constant)


def is_metadata(node: fx.Node) -> bool:
    """Whether the node reads a tensor's size, dtype or device, and none of its elements."""
    if node.target is len:
        return any(each.meta.get(nodes.TENSOR) for each in node.all_input_nodes)
    is_part = node.meta.get(nodes.PART) or not (node.args and isinstance(node.args[0], fx.Node))
    return node.target is packing.outline or (effects.reads_size(node) and not is_part)
