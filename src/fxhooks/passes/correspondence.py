"""Where the values of a model's trace are, in the graph that a pass has made of it."""

import contextlib
import itertools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn

from fxhooks.compat import pytrees
from fxhooks.ir import effects, nodes, shim_edits
from fxhooks.ir.folding import Folding
from fxhooks.objects.equality import identical
from fxhooks.passes import dataflow
from fxhooks.passes.dataflow import Dataflow, conversion, operation_name

# Passes fold these into the layer before them, even if they also replace the node after them.
_FOLDED_BACKWARD = ("batchnorm", "relu")
# If a pass removes one of these, the node's input stands for its output.
_IDLE_NAMES = ("identity", "dropout", "contiguous")
# The runs of conversions that round a value, before and after a model is converted
_ROUNDINGS = ([dataflow.OBSERVE], [dataflow.QUANTIZE, dataflow.DEQUANTIZE])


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
    work. ``_match`` shows each case.

    The constructor does all the work:

    1. It *skips* each node of the reference that is gone and only passed its input on, such as a
       dropout or an observer. That input stands for the node.
    2. It groups the other nodes of both graphs by position, and matches each pair of groups. A
       group is only paired as a whole if no node outside it uses its inner values.
    3. It pairs what is left, one node at a time: each read of a weight, and each known node whose
       users or weights are as they were. Either the output does not depend on such a node, or the
       pass has changed much round it.
    4. Where the pass has put nodes of its own after a value, it marks their place in the reference.

    Here is a residual block before and after quantization, with ``x`` and both layers known::

        reference        position                result
        a = conv(x)      {conv} to {fc}          a = quantized_conv(x)
        b = bn(a)        {conv} to {fc}
        c = dropout(b)   skipped
        d = c + x        {conv, x} to {fc}
        e = relu(d)      {conv, x} to {fc}       e = quantized.add_relu(a, x)
        f = fc(e)        {fc} to {output}        f = quantized_fc(e)

    ``values`` pairs ``b`` with the new ``a``, and ``e`` and ``f`` with their namesakes. So a block
    that ends in ``e`` keeps its hooks, and ``conv`` and the sum have no output to show to theirs.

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
        values: for a node of the reference, the node of the graph that stands for it, whose numbers
            may differ. Look up ``source(node)``, since shims and skipped nodes have no entry.
        made_from: for a node of the reference, the nodes of the graph that have it as their origin.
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
        self.result = reference.output_node().args[0]
        # Export's last node only puts the result together.
        last = [n for n in graph.output_node().all_input_nodes if n.target is pytrees.unflatten]
        self.origins = {**origins, **dict.fromkeys(last, reference.output_node())}
        shim_edits.spell_out_containers(reference, set(self.origins.values()))
        self.folding = Folding(reference)
        self.floating = self._pair_parts()
        self.made_from: dict[fx.Node, list[fx.Node]] = {}
        for node in filter(self.origins.__contains__, graph.nodes):
            self.made_from.setdefault(self.origins[node], []).append(node)
        self.values: dict[fx.Node, fx.Node] = {}
        self.places = dict(self.origins)
        self.deleted: set[fx.Node] = set()
        self._handed_over: dict[fx.Node, list[fx.Node]] = {}

        # Step 1
        added = {operation_name(node, root) for node in graph.nodes if node not in self.origins}
        work = [node for node in reference.nodes if not self.folding.is_needless(node)]
        gone = (node for node in work if node not in self.made_from and node.all_input_nodes)
        self.skipped = {n: n.all_input_nodes[0] for n in gone if self._is_idle(n, added)}
        work = [node for node in work if node not in self.skipped]

        # Step 2
        known = {new: old for new, old in self.origins.items() if old.op != "get_attr"}
        self._before = Dataflow(work, self.inputs_of, {old: old for old in known.values()})
        self._after = Dataflow(list(graph.nodes), lambda node: node.all_input_nodes, known)
        for position, old in self._before.at.items():
            self._match(old, self._after.at[position])

        # Step 3
        taken = set(self.values.values())
        for node in (each for each in work if each in self.made_from and each not in self.values):
            own = self._exit_of(node)
            if own and own not in taken and (self._has_known_users(node) or self._is_intact(node)):
                self.values[node] = own
        reads = reversed(graph.find_nodes(op="get_attr"))
        self.attributes = {node.target: node for node in reads if node not in self.origins}
        for node in reference.find_nodes(op="get_attr"):
            if node.target in self.attributes:
                self.values.setdefault(node, self.attributes[node.target])

        # Step 4
        for node, run in self._handed_over.items():
            marker = self._mark_hand_over(node)
            self.values[marker] = run[-1]
            self.places.update(dict.fromkeys(run, marker))
        self.folding = Folding(reference) if self._handed_over else self.folding

    def source(self, node: fx.Node, folding: Folding | None = None) -> Any:
        """What a node of the reference gives, seen through shims and through skipped nodes."""
        resolve = (folding or self.folding).resolve
        value = resolve(node)
        while isinstance(value, fx.Node) and value in self.skipped:
            value = resolve(self.skipped[value])
        return value

    def inputs_of(self, node: fx.Node) -> list[fx.Node]:
        """The nodes whose values a node of the reference uses, each as ``source`` gives it."""
        sources = map(self.source, nodes.nodes_in(self.folding.resolve(node.all_input_nodes)))
        return [each for each in sources if isinstance(each, fx.Node)]

    def _is_idle(self, node: fx.Node, added: set[str]) -> bool:
        """Whether a node of the reference that is gone only passed its input on.

        Args:
            added: the names of the pass's new operations. If ``dropout`` is among them, a dropout
                that is gone may have been replaced, and not removed.
        """
        name = operation_name(node, self.model).rstrip("123d")
        is_by_name = name in _IDLE_NAMES and name not in added
        return bool(is_by_name or node.meta.get(shim_edits.IDLE) or conversion(node, self.model))

    def _pair_parts(self) -> set[fx.Node]:
        """Find the origins of the nodes that read a part of a value, and return those nodes.

        They are not where the model's code has them: export takes apart nested inputs and tuples
        at once, and stock FX records ``x.shape`` only where it is first used.
        """
        present, parts = set(self.origins.values()), set()
        reads: dict[tuple[object, ...], fx.Node] = {}
        for old in filter(_reads_part, self.reference.nodes):
            whole = self.folding.resolve(old.args[0])
            if isinstance(whole, fx.Node) and not (old in present or self.folding.is_needless(old)):
                reads.setdefault((old.target, whole, old.args[1]), old)
        for new in filter(_reads_part, self.graph.nodes):
            whole, origin = self.origins.get(new.args[0]), self.origins.get(new)
            if whole is None or (key := (new.target, whole, new.args[1])) not in reads:
                continue
            # The tuple of a layer or of a user's function need not be that of its last operation.
            is_operation = whole.op != "call_module" and not effects.is_opaque(whole, self.model)
            is_same_node = origin is None and new.args[0].op == whole.op
            if is_same_node or (origin is whole and is_operation):
                self.origins[new] = reads.pop(key)
                parts.add(new)
        return parts

    def _match(self, old: list[fx.Node], new: list[fx.Node]) -> None:
        """Pair the nodes that the two graphs have at one position.

        ``old`` has at most one node that came through the pass, the *survivor*, and it is first. In
        the examples here and below, the reference is on the left and the pass's result on the
        right, ``fc`` is the next known node, and ``*`` marks the node that gives a located value.

        First, nodes with the same ``operation_name`` are paired from the end, while both sides
        have more than one left::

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
        real = [node for node in new if node in self.origins or not conversion(node, self.root)]
        while len(old) > 1 and len(real) > 1 and self._is_namesake(old[-1], real[-1]):
            start = new.index(real.pop())
            self.places[new[start]] = old[-1]
            self._locate(old[-1], new[start:])
            old, new = old[:-1], new[:start]
        if not real:
            return
        has_survivor, is_replaced = old[0] in self.made_from, real[-1] not in self.origins
        if has_survivor and self._is_intact(old[0]):
            if not self._match_intact(old, new, is_replaced):
                return
        elif has_survivor and not is_replaced and not self._has_known_users(old[-1]):
            old = [old[0], *itertools.takewhile(self._folds_backward, old[1:])]
        end = new.index(real[-1]) + 1
        if self._before.is_funnel(old) and self._after.is_funnel(new[:end]):
            self.places.update({node: old[-1] for node in new[:end] if node not in self.origins})
            self._locate(old[-1], new[end - 1 :])

    def _match_intact(self, old: list[fx.Node], new: list[fx.Node], is_replaced: bool) -> bool:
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
        return all(user in self.made_from for user in self._before.users[node])

    def _is_namesake(self, old: fx.Node, new: fx.Node) -> bool:
        """Whether ``new`` is a node of the pass's own, for an operation of the same name."""
        name = operation_name(old, self.model)
        return new not in self.origins and name == operation_name(new, self.root)

    def _folds_backward(self, node: fx.Node) -> bool:
        return operation_name(node, self.model).startswith(_FOLDED_BACKWARD)

    def _locate(self, node: fx.Node, run: list[fx.Node]) -> None:
        """Note that the first node of ``run`` gives the value of ``node``.

        The rest of ``run`` are nodes that the pass has put after it. A rounding among them counts
        as part of the operation, and any others are handed over (see ``hand_over``).
        """
        run = run if self._after.is_funnel(run) else run[:1]
        kinds = [conversion(each, self.root) for each in run[1:3]]
        count = 1 + next((len(each) for each in _ROUNDINGS if kinds[: len(each)] == each), 0)
        count = count if self._after.is_funnel(run[:count]) else 1
        self.values[node] = run[count - 1]
        self.places.update(dict.fromkeys(run[1:count], node))
        if run[count:]:
            self._handed_over[node] = run[count:]

    def _mark_hand_over(self, node: fx.Node) -> fx.Node:
        """Add a marker after the ends of all the modules that return this node's value."""
        while len(users := [each for each in node.users if not _is_spare(each)]) == 1:
            if users[0] not in self.skipped and nodes.returned_at(users[0]) is not node:
                break
            node = users[0]
        position = node
        while position.next.op == "placeholder":
            position = position.next
        with self.reference.inserting_after(position):
            marker = self.reference.call_function(hand_over, (node,))
        node.replace_all_uses_with(marker, lambda user: user is not marker)
        self.skipped |= {user: marker for user in marker.users if self.skipped.get(user) is node}
        return marker

    def _exit_of(self, node: fx.Node) -> fx.Node | None:
        """Of the nodes made from one of the reference, the one that gives its whole value."""
        group, users = self.made_from[node], self._after.users
        is_exported = hasattr(group[0].target, "overloadpacket") and group[0].target != node.target
        if len(group) == 1 and not is_exported:
            return group[0]
        gone = (user for user in self._before.users[node] if user not in self.made_from)
        if any(user.target in (operator.getitem, getattr) for user in gone):
            return None  # it gave a tuple, of which export has kept only the items
        exits = [n for n in group if any(self.origins.get(user) is not node for user in users[n])]
        # A conversion that feeds another node of the group does not lead out of it.
        if not all(self._feeds(each, node) for each in exits[:-1]):
            return None
        return (exits or group)[-1]

    def _feeds(self, node: fx.Node, origin: fx.Node) -> bool:
        """Whether each known node that first takes this node's value has this origin."""
        return all(
            self.origins[user] is origin if user in self.origins else self._feeds(user, origin)
            for user in self._after.users[node]
        )

    def _is_intact(self, node: fx.Node) -> bool:
        """Whether a node that has come through still has the weights that it had."""
        group = self.made_from[node]
        if len(group) == 1 and group[0].op == node.op == "call_module":
            return self._has_same_member(node, group[0])
        inputs = [each for member in group for each in member.all_input_nodes]
        weights = [each for each in inputs if each.op == "get_attr"]
        # An input with no position is a weight that the pass computes, or unpacks from integers.
        is_plain = all(n in weights or n in self.origins or n in self._after.placed for n in inputs)
        has_exit = self._exit_of(node) is not None
        return has_exit and is_plain and all(map(self._has_same_member, weights, weights))

    def _has_same_member(self, old: fx.Node, new: fx.Node) -> bool:
        """Whether the model has, at the path of ``old``, what the result has at that of ``new``."""
        with contextlib.suppress(AttributeError):
            before = nodes.fetch(self.model, str(old.target))
            return _has_same_weights(before, nodes.fetch(self.root, str(new.target)))
        return False


def _has_same_weights(old: Any, new: Any) -> bool:
    if type(old) is type(new) and isinstance(old, nn.Module):
        before, after = dict(old.named_parameters()), dict(new.named_parameters())
        pairs = ((value, after[name]) for name, value in before.items())
        return before.keys() == after.keys() and all(itertools.starmap(_has_same_weights, pairs))
    return type(old) is type(new) and (not isinstance(old, torch.Tensor) or identical(old, new))


def _reads_part(node: fx.Node) -> bool:
    is_read = node.target is operator.getitem or node.target is getattr
    return is_read and isinstance(node.args[0], fx.Node) and isinstance(node.args[1], int | str)


def _is_spare(node: fx.Node) -> bool:
    """Whether a node is a check or an unused read, which may as well come after a conversion."""
    return not node.users and not nodes.finishes_call(node) and node.op != "output"
