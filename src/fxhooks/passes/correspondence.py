"""Where the values of a model's trace are, in the graph that a pass has made of it."""

import operator
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import fx, nn

from fxhooks.compat import pytrees
from fxhooks.ir import effects, nodes
from fxhooks.ir.folding import Folding
from fxhooks.objects.equality import identical
from fxhooks.passes import dataflow
from fxhooks.passes.containers import spell_out_containers
from fxhooks.passes.dataflow import Dataflow

# Passes fold these into the layer before them, even if they also replace the node after them.
_FOLDED_BACKWARD = ("batchnorm", "relu")
# When one of these is gone, it did nothing, or the pass meant it to do nothing.
_IDLE = ("identity", "dropout", "contiguous")
IDLE = "fxhooks_idle"  # in Node.meta: a leaf that gives back its input, in the mode that it is in


def hand_over(value: object) -> object:
    """The identity. As a node of the reference, it is the place of nodes that a pass has inserted.

    It stands after one module's ``leave`` shim and before the next one's ``enter``, so the inserted
    nodes run between the hooks of the two.
    """
    return value


class Correspondence:
    """Pairs the nodes of a pass's result with those of the reference, which is the model's trace.

    A node is *known* if it came through the pass with its origin on it, and is no ``get_attr``.
    The known nodes anchor the two graphs to each other. The other nodes are placed by their
    *position*: the nearest known nodes that they are computed from, and the nearest that they flow
    into (see ``Dataflow``). Nodes of the two graphs that have one position do the same part of the
    work. If ``add`` and ``relu`` are gone from between two convolutions, and there is a
    ``quantized.add_relu`` between the same two, then that gives the value of ``relu``, and the
    value of ``add`` exists no more. ``_match`` shows each case.

    The constructor does all the work:

    1. It *skips* each node of the reference that is gone and only passed its input on, such as a
       dropout or an observer. That input stands for the node.
    2. It groups the other nodes of both graphs by position, and matches each pair of groups. A
       group is only paired as a whole if no node outside it uses its inner values.
    3. It pairs the known nodes that are left, one at a time (``_match_alone``).

    A node of the reference that ends up in neither ``values`` nor ``skipped`` has no value in the
    result, so no hook can fire on it.

    Args:
        reference: the trace, with shims. It is edited: it gets ``hand_over`` nodes, and nodes that
            read the items of containers.
        model: the module whose paths the reference names.
        graph: the pass's result.
        root: the module whose paths ``graph`` names.
        origins: the node of the reference that each node of ``graph`` was made from, if known.

    Attributes:
        values: for a node of the reference, the node of the graph that gives the same value.
        places: for a node of the graph, the node of the reference whose work it does.
        skipped: the nodes of the reference that are gone, with the input that stands for each.
        deleted: those of them that did real work.
        floating: the nodes of the graph that only take an item, and need not be at their place.
        attributes: by path, the graph's first node that reads an attribute and has no origin.
        result: what the reference returns, with its containers whole.
    """

    def __init__(
        self,
        reference: fx.Graph,
        model: nn.Module,
        graph: fx.Graph,
        root: nn.Module,
        origins: Mapping[fx.Node, fx.Node],
    ) -> None:
        self.reference, self.model, self.graph, self.root = reference, model, graph, root
        self.origins = origins = dict(origins)
        for node in graph.output_node().all_input_nodes:
            if node.target is pytrees.unflatten:  # it only puts the result together
                origins[node] = reference.output_node()
        self.result = reference.output_node().args[0]
        spell_out_containers(reference, set(origins.values()))
        self.folding = Folding(reference)
        self.floating = _pair_parts(origins, graph, reference, self.folding, model)
        self.made_from: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node in graph.nodes:
            if node in origins:
                self.made_from[origins[node]].append(node)
        self.values: dict[fx.Node, fx.Node] = {}
        self.places = dict(origins)
        self.deleted: set[fx.Node] = set()
        self._new_names = {
            dataflow.operation_name(n, root) for n in graph.nodes if n not in origins
        }
        work = [node for node in reference.nodes if not self.folding.is_needless(node)]
        self.skipped: dict[fx.Node, fx.Node] = {
            node: node.all_input_nodes[0]
            for node in work
            if node not in self.made_from and node.all_input_nodes and self._is_idle(node)
        }
        work = [node for node in work if node not in self.skipped]
        known = {new: old for new, old in origins.items() if old.op != "get_attr"}
        self._before = Dataflow(work, self.inputs_of, {old: old for old in known.values()})
        self._after = Dataflow(list(graph.nodes), lambda node: node.all_input_nodes, known)
        self._handed_over: dict[fx.Node, list[fx.Node]] = {}
        for position, old in self._before.at.items():
            self._match(old, self._after.at.get(position, []))
        taken = set(self.values.values())
        for node in work:
            if node not in self.values and node in self.made_from:
                self._match_alone(node, taken)
        self.attributes: dict[object, fx.Node] = {}
        for node in graph.find_nodes(op="get_attr", sort=True):
            if node not in origins:
                self.attributes.setdefault(node.target, node)
        for node in reference.find_nodes(op="get_attr"):
            if node not in self.values and node.target in self.attributes:
                self.values[node] = self.attributes[node.target]
        for node, run in self._handed_over.items():
            marker = self._mark_hand_over(node)
            self.values[marker] = run[-1]
            self.places.update(dict.fromkeys(run, marker))
        self.folding = Folding(reference)

    def source(self, node: fx.Node) -> object:
        """What a node of the reference gives, seen through shims and through skipped nodes."""
        value = self.folding.resolve(node)
        while isinstance(value, fx.Node) and value in self.skipped:
            value = self.folding.resolve(self.skipped[value])
        return value

    def inputs_of(self, node: fx.Node) -> list[fx.Node]:
        resolved = nodes.nodes_in(self.folding.resolve((node.args, node.kwargs)))
        sources = [self.source(each) for each in resolved]
        return [each for each in sources if isinstance(each, fx.Node)]

    def _is_idle(self, node: fx.Node) -> bool:
        if node.meta.get(IDLE) or dataflow.is_conversion(node, self.model):
            return True
        name = dataflow.operation_name(node, self.model).rstrip("123d")
        return name in _IDLE and name not in self._new_names

    def _match(self, old: list[fx.Node], new: list[fx.Node]) -> None:
        """Pair the nodes that the two graphs have at one position.

        ``old`` has at most one node that came through the pass, the *survivor*, and it is first. In
        the examples here and below, the reference is on the left and the pass's result on the
        right, ``fc`` is the next known node, and ``*`` marks the node that gives a located value.

        First, nodes that have kept their names are paired from the end::

            a = conv(x)          a = quantized_conv(x)
            b = dropout(a)       b = quantized.dropout(a)   *
            c = fc(b)            c = fc(b)

        If what remains has no survivor, the last new node stands for the last old one. The
        values before it, such as the sum, exist no more::

            a = x + y
            b = relu(a)          b = quantized.add_relu(x, y)   *
            c = fc(b)            c = fc(b)

        A survivor whose weights have changed has taken in the nodes after it::

            a = conv(x)
            b = bn(a)            b = conv(x)   *
            c = fc(b)            c = fc(b)

        But if the next node was replaced too, it may have taken in some of that work. Then the
        survivor only stands for what passes fold into a layer, and the product has no value::

            a = bn(conv(x))      a = conv(x)   *
            b = a * 2
            c = b + y            c = quantized.add(a, y)
        """
        real = [node for node in new if not self._is_new_conversion(node)]
        while len(old) > 1 and len(real) > 1 and self._is_namesake(old[-1], real[-1]):
            start = new.index(real.pop())
            self.places[new[start]] = old[-1]
            self._locate(old[-1], new[start:])
            old, new = old[:-1], new[:start]
        if not real:
            return
        has_survivor, is_replaced = old[0] in self.made_from, real[-1] not in self.origins
        if has_survivor and self._is_unchanged(old[0]):
            if not self._match_unchanged(old, new, is_replaced):
                return
        elif has_survivor and not is_replaced and not self._has_known_users(old[-1]):
            old = [old[0], *_leading(old[1:], self.model)]
        end = new.index(real[-1]) + 1
        if self._before.is_funnel(old) and self._after.is_funnel(new[:end]):
            self.places.update({node: old[-1] for node in new[:end] if node not in self.origins})
            self._locate(old[-1], new[end - 1 :])

    def _match_unchanged(self, old: list[fx.Node], new: list[fx.Node], is_replaced: bool) -> bool:
        """Locate a survivor that is as it was, and say whether nodes after it remain to be paired.

        Nodes that the pass has added after it run between its module's hooks and the next one's::

            a = conv(x)          a = conv(x)   *
                                 b = clamp(a)
            c = fc(a)            c = fc(b)

        If the nodes after it were replaced, the survivor keeps its value, and those remain::

            a = conv(x)          a = conv(x)   *
            b = relu(a)          b = gelu(a)
            c = fc(b)            c = fc(b)

        If they were deleted, their users now get the survivor's value::

            a = conv(x)          a = conv(x)   *
            b = tanh(a)
            c = fc(b)            c = fc(a)
        """
        survivor, *gone = old
        own = self._exit_of(survivor)
        if own is None or own not in new:
            return False
        if gone and is_replaced:
            self.values[survivor] = own
            return True
        members = set(old)
        for node in gone if self._has_known_users(old[-1]) else ():
            inputs = (each for each in node.all_input_nodes if self.source(each) in members)
            if (first := next(inputs, None)) is not None:
                self.skipped[node] = first
                self.deleted.add(node)
        self._locate(survivor, new[new.index(own) :])
        return False

    def _has_known_users(self, node: fx.Node) -> bool:
        """Whether all the users of a node of the reference have come through the pass."""
        return all(user in self.made_from for user in self._before.users.get(node, ()))

    def _is_namesake(self, old: fx.Node, new: fx.Node) -> bool:
        name = dataflow.operation_name(old, self.model)
        return new not in self.origins and name == dataflow.operation_name(new, self.root)

    def _match_alone(self, node: fx.Node, taken: set[fx.Node]) -> None:
        """Locate a node that came through the pass, but that no position has matched.

        Either the output does not depend on the node, or the pass has changed much round it.
        """
        own = self._exit_of(node)
        if own is None or own in taken:
            return
        if self._has_known_users(node) or self._is_unchanged(node):
            self.values[node] = own

    def _locate(self, node: fx.Node, run: list[fx.Node]) -> None:
        """The first of ``run`` gives the node's value, and the others are the pass's own."""
        if not self._after.is_funnel(run):
            run = run[:1]
        # Rounding to the precision of an output is part of the operation that gives it.
        count = 1
        if len(run) > 1 and dataflow.is_observer(run[1], self.root):
            count = 2
        elif len(run) > 2 and dataflow.is_quantize(run[1]) and dataflow.is_dequantize(run[2]):
            count = 3
        if not self._after.is_funnel(run[:count]):
            count = 1
        self.values[node] = run[count - 1]
        self.places.update(dict.fromkeys(run[1:count], node))
        if run[count:]:
            self._handed_over[node] = run[count:]

    def _mark_hand_over(self, node: fx.Node) -> fx.Node:
        """Add a marker after the ends of all the modules that return this node's value."""
        while len(users := [each for each in node.users if not _is_spare(each)]) == 1:
            if not nodes.finishes_call(users[0]) and users[0] not in self.skipped:
                break
            if nodes.finishes_call(users[0]) and nodes.returned_at(users[0]) is not node:
                break
            node = users[0]
        position = node
        while position.next.op == "placeholder":
            position = position.next
        with self.reference.inserting_after(position):
            marker = self.reference.call_function(hand_over, (node,))
        node.replace_all_uses_with(marker, lambda user: user is not marker)
        self.skipped.update(
            {user: marker for user in marker.users if self.skipped.get(user) is node}
        )
        return marker

    def _is_new_conversion(self, node: fx.Node) -> bool:
        return node not in self.origins and dataflow.is_conversion(node, self.root)

    def _exit_of(self, node: fx.Node) -> fx.Node | None:
        """Of the nodes made from one of the reference, the one that gives its whole value."""
        group = self.made_from[node]
        is_exported = hasattr(group[0].target, "overloadpacket") and group[0].target != node.target
        if len(group) == 1 and not is_exported:
            return group[0]
        if self._is_unpacked(node):
            return None
        exits = [
            each
            for each in group
            if any(self.origins.get(user) is not node for user in self._after.users.get(each, ()))
        ]
        # A conversion that feeds another node of the group does not lead out of it.
        exits = [each for each in exits if each is exits[-1] or not self._feeds(each, node)]
        if not exits:
            return group[-1]
        return exits[0] if len(exits) == 1 else None

    def _feeds(self, node: fx.Node, origin: fx.Node) -> bool:
        return all(
            self.origins[user] is origin if user in self.origins else self._feeds(user, origin)
            for user in self._after.users[node]
        )

    def _is_unpacked(self, node: fx.Node) -> bool:
        """Whether a node gave a tuple, of which ``torch.export`` has kept only the items."""
        users = self._before.users.get(node, [])
        return any(
            u.target in (operator.getitem, getattr) and u not in self.made_from for u in users
        )

    def _is_unchanged(self, node: fx.Node) -> bool:
        """Whether a node that has come through still has the weights that it had."""
        group = self.made_from[node]
        if len(group) == 1 and group[0].op == node.op == "call_module":
            old = self.model.get_submodule(str(node.target))
            return _have_same_weights(old, self.root.get_submodule(str(group[0].target)))
        if self._exit_of(node) is None:
            return False
        for each in (each for member in group for each in member.all_input_nodes):
            if each.op == "get_attr":
                if not self._is_same_attribute(str(each.target)):
                    return False
            elif each not in self.origins and each not in self._after.position:
                return False  # a weight that the pass computes, or unpacks from integers
        return True

    def _is_same_attribute(self, target: str) -> bool:
        try:
            old = nodes.fetch(self.model, target)
        except AttributeError:
            return False
        new = nodes.fetch(self.root, target)
        return not isinstance(old, torch.Tensor) or _is_same_tensor(old, new)


def _pair_parts(
    origins: dict[fx.Node, fx.Node],
    graph: fx.Graph,
    reference: fx.Graph,
    folding: Folding,
    model: nn.Module,
) -> set[fx.Node]:
    """Find the origins of the nodes that read a part of a value, and return those nodes.

    They are not where the model's code has them: export takes apart nested inputs and tuples
    at once, and stock FX records ``x.shape`` only where it is first used.
    """
    present = set(origins.values())
    reads: dict[tuple[object, ...], fx.Node] = {}
    for old in reference.nodes:
        if _reads_part(old) and old not in present and not folding.is_needless(old):
            whole = folding.resolve(old.args[0])
            if isinstance(whole, fx.Node):
                reads.setdefault((old.target, whole, old.args[1]), old)
    parts = set()
    for new in filter(_reads_part, graph.nodes):
        whole = origins.get(new.all_input_nodes[0])
        if whole is None or (new.target, whole, new.args[1]) not in reads:
            continue
        # The tuple of a layer or of a user's function need not be that of its last operation.
        is_operation = whole.op != "call_module" and not effects.is_opaque(whole, model)
        is_same_node = origins.get(new) is None and new.all_input_nodes[0].op == whole.op
        if is_same_node or (origins.get(new) is whole and is_operation):
            origins[new] = reads.pop((new.target, whole, new.args[1]))
            parts.add(new)
    return parts


def _reads_part(node: fx.Node) -> bool:
    is_read = nodes.target_in(node, (operator.getitem, getattr))
    return is_read and isinstance(node.args[0], fx.Node) and isinstance(node.args[1], int | str)


def _is_spare(node: fx.Node) -> bool:
    """Whether a node is a check or an unused read, which may as well come after a conversion."""
    return not node.users and not nodes.finishes_call(node) and node.op != "output"


def _leading(gone: list[fx.Node], model: nn.Module) -> list[fx.Node]:
    """The longest prefix of ``gone`` that passes fold into a layer: batch norms and ReLUs."""
    found = []
    for node in gone:
        if not dataflow.operation_name(node, model).startswith(_FOLDED_BACKWARD):
            break
        found.append(node)
    return found


def _have_same_weights(old: nn.Module, new: nn.Module) -> bool:
    if type(old) is not type(new):
        return False
    before, after = dict(old.named_parameters()), dict(new.named_parameters())
    return before.keys() == after.keys() and all(
        _is_same_tensor(value, after[name]) for name, value in before.items()
    )


def _is_same_tensor(old: torch.Tensor, new: object) -> bool:
    return isinstance(new, torch.Tensor) and type(old) is type(new) and identical(old, new)
