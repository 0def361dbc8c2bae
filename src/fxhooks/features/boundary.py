"""One boundary between two stages: which values cross it, and in what form.

Only tensors may cross, so that a pipeline can send them. For this code, cut after ``fc``::

    batch = x.size(0)
    state = State(seen=[x])
    y = self.fc(x)
    return self.use(y, state).view(batch, -1)

| The second stage needs | The first returns | The second then |
|---|---|---|
| A tensor, ``y`` | ``y`` | takes it |
| A container that the graph builds, ``state`` | its tensors, ``x`` | builds it again |
| A size, ``batch`` | ``x``, or else an empty tensor of its shape | reads the size again |
| A weight or a constant | nothing | reads it again |
| A value of unknown type, such as a leaf's result | what ``pack`` makes of it | unpacks it |

The first stage checks that each value is what the graph took it for, since a hook may replace it.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.fx.node import Argument

from fxhooks.features import packing, value_analysis
from fxhooks.features.value_analysis import is_read, is_tensor, reads_part
from fxhooks.ir import call_tree, effects, folding, guards, modes, nodes
from fxhooks.ir.memory import Memory
from fxhooks.objects import structures


class Boundary:
    """Ends the graph ``head`` after the node ``value``, and moves the rest to the graph ``tail``.

    The constructor does all the work. Afterwards ``head`` returns a tuple of tensors, with the
    named value first, and ``tail`` has one placeholder for each, in the same order. The tail never
    writes to those inputs. A graph is cut from its last cut to its first, so that each node is
    moved only once.
    """

    def __init__(self, values: value_analysis.ValueAnalysis, value: fx.Node, name: str) -> None:
        self.head, self.tail = values.graph, fx.Graph()
        self._values, self._value, self._name = values, value, name
        self._copies: dict[fx.Node, Argument] = {}  # what stands for each node in the tail
        self._sent: dict[fx.Node, fx.Node] = {}  # each result of the head, and its placeholder
        # For each tensor whose size the tail reads: the first such read, and its stand-in there
        self._outlines: dict[fx.Node, tuple[fx.Node, fx.Node]] = {}
        self._sources: dict[fx.Node, fx.Node] = {}  # for each node added to the head, what it reads
        self._after = dict.fromkeys(values.drop_unused(after=value))  # the nodes to move
        values.after.update(self._after)
        self._send_named(self._hoist_reads())
        opened = [span.start for span in values.calls.open_at(value)]
        for node in reversed(opened):  # a region starts again in the tail, and a call is not ended
            if node.target is modes.open_mode:
                self._copies[node] = self._copy(node)
        for node in self._after:
            if nodes.ends_call(node) and nodes.start_of(node) in opened:
                self._copies[node] = self._bring(nodes.returned_at(node))
            elif node.target is not guards.keep or node.args[0] in self._after:
                self._copies[node] = self._copy(node)
        self._send_outlines()
        self._protect_inputs()
        *moved, output = self._after
        output.args, output.type = (tuple(self._sent),), None
        call_tree.erase(self.head, moved)

    def origins(self) -> list[object]:
        """What each result of the head is, in terms that hold in all graphs of the model."""
        return list(map(_origin, self._sent))

    # Before anything crosses

    def _hoist_reads(self) -> bool:
        """Where only parts of an unknown value are needed later, read those before the cut.

        Returns whether the named value is such a value.
        """
        hoisted: set[fx.Node] = set()
        for node in list(self._after):
            inputs = node.all_input_nodes
            if node.op == "get_attr":  # a pruned weight is computed where its module is entered
                calls = self._values.calls.calls_of(str(node.target).rpartition(".")[0])
                is_entered = any(call.start not in self._values.after for call in calls)
                is_early = is_entered and self._values.is_hook_weight(node)
            elif nodes.target_in(node, (operator.eq, guards.guard)):  # the check on a length
                is_early = nodes.is_plumbing(node) and hoisted.issuperset(inputs)
            else:
                is_early = is_read(node) and self._is_only_read(inputs[0])
            if is_early:
                if inputs == [self._value]:
                    self._add(packing.require_container, self._value, self._name)
                hoisted.add(node)
                del self._after[node]
                self._values.after.remove(node)
                if (first := next(iter(self._after))) < node:
                    first.prepend(node)
        return not hoisted.isdisjoint(self._value.users)

    def _is_only_read(self, source: fx.Node) -> bool:
        values, users = self._values, [user for user in source.users if user in self._after]
        if source in self._after or is_tensor(source) or values.is_stored(source):
            return False
        if source is self._value and any(user.target is getattr for user in users):
            return False  # it may be a tensor, whose replacement must take effect
        return all(map(is_read, users)) and values.contents(values.resolve(source)) is None

    def _send_named(self, is_taken_apart: bool) -> None:
        value = self._value
        if is_taken_apart:
            self._bring(self._parts_needed(value))
        elif self._values.contents(self._values.resolve(value)) is not None:
            self._bring(value)
        else:
            sent = value if is_tensor(value) else self._add(packing.tensor, value, self._name)
            self._copies[value] = self._send(sent)
        if not self._sent:
            packing.refuse(self._name, "it holds no tensor")

    def _parts_needed(self, container: fx.Node) -> list[fx.Node]:
        parts = []
        for read in filter(reads_part, container.users):
            is_needed = any(user in self._after for user in read.users)
            parts += [read] if is_needed else self._parts_needed(read)
        return parts

    # From the head to the tail

    def _copy(self, node: fx.Node) -> fx.Node:
        return self.tail.node_copy(node, self._bring)

    def _bring(self, value: Any) -> Any:
        return fx.map_arg(value, lambda node: self._carry(node, self._values.resolve(node)))

    def _carry(self, node: fx.Node, known: Argument) -> Argument:
        """What stands for ``node`` in the tail. ``known`` is its value when no hook changes it."""
        if node not in self._copies:
            self._copies[node] = self._cross(node, known)
        return self._copies[node]

    def _cross(self, node: fx.Node, known: Any) -> Argument:
        values, is_node = self._values, isinstance(known, fx.Node)
        if node in values.constants:
            return values.constants[node]
        if value_analysis.is_metadata(node):
            return self._read_outline(node)
        if values.can_repeat(node):
            return self._copy(node)
        is_setting = is_node and values.is_stored(known) and not is_tensor(known)
        if is_setting or not (is_node or isinstance(known, tuple)):
            self._add(packing.require_constant, node, values.name(node), known)
            return self._bring(known)
        if (contents := values.contents(known)) is not None:
            container = known if is_node else node  # all that pass it on get the same one
            if container not in self._copies:
                self._copies[container] = self._rebuild(node, *contents)
            return self._copies[container]
        if is_tensor(node) or is_tensor(known):
            return self._send(node)
        if any(_uses_as_object(user) and user.args[0] is node for user in node.users):
            packing.refuse(values.name(node), "it is an object that the graph does not build")
        placeholder = self._send(self._add(packing.pack, node, values.name(node)))
        return self.tail.call_function(packing.unpack, (placeholder,))

    def _send(self, node: fx.Node) -> fx.Node:
        inputs = list(self._sent.values())
        with self.tail.inserting_after(inputs[-1]) if inputs else self.tail.inserting_before(None):
            self._sent[node] = placeholder = self.tail.placeholder(f"value_{len(inputs)}")
        node.meta[nodes.TENSOR] = placeholder.meta[nodes.TENSOR] = True
        return placeholder

    def _rebuild(self, node: fx.Node, cls: type, items: dict, attributes: dict) -> Argument:
        """Send the parts of a container, and build another of them in the tail."""
        name = self._values.name(node)
        self._add(packing.require_parts, node, name, cls, tuple(items), tuple(attributes))

        def part(reader: Callable[..., object], key: object, known: Argument) -> Argument:
            existing = (u for u in node.users if u.target is reader and u.args[1:] == (key,))
            read = next((u for u in existing if u not in self._after and cls is tuple), None)
            read = read or self._add(reader, node, key)
            read.meta[nodes.PART] = True
            step = f".{key}" if reader is getattr else f"[{key!r}]"
            self._values.names.setdefault(read, name + step)
            return self._carry(read, self._values.resolve(read) if known is ... else known)

        reader = operator.getitem if cls in (tuple, list, dict) else structures.raw_item
        new_items = {key: part(reader, key, known) for key, known in items.items()}
        if cls is tuple:
            return tuple(new_items.values())
        new_attributes = {}
        for key, known in attributes.items():
            # An output class may offer one tensor in both ways. A patch must reach both.
            is_item = isinstance(known, fx.Node) and items.get(key) is known
            new_attributes[key] = new_items[key] if is_item else part(getattr, key, known)
        return nodes.add_plumbing(self.tail, structures.build, cls, new_items, new_attributes)

    def _read_outline(self, node: fx.Node) -> fx.Node:
        """Read a size or a dtype again in the tail, from a tensor that is like its source."""
        source = node.all_input_nodes[0]
        if source not in self._outlines:
            self._outlines[source] = node, self.tail.call_function(packing.like, (None,))
        args = (self._outlines[source][1], *self._bring(node.args[1:]))
        return self.tail.create_node(node.op, node.target, args, dict(node.kwargs), node.name)

    def _send_outlines(self) -> None:
        for source, (reader, like) in self._outlines.items():
            is_reshaped = any(effects.name_of(user).endswith("_") for user in source.users)
            if source in self._sent and not is_reshaped:
                like.replace_all_uses_with(self._sent[source])
                self.tail.erase_node(like)
            else:
                outline = self._add(packing.outline, source, self._values.name(source))
                reader.prepend(outline)
                like.args = (self._send(outline),)

    def _protect_inputs(self) -> None:
        """Let the tail write only to copies of its inputs, so that it can run on them again."""
        model = self._values.model
        in_tail = Memory(self.tail, model)
        writers = [
            n for n in self.tail.nodes if in_tail.written_by(n) and not effects.only_rebinds(n)
        ]
        written = set().union(*map(in_tail.written_by, writers))
        sure = (node for node in writers if effects.writes_for_sure(node, model))
        overwritten = set().union(*map(in_tail.sources, sure))
        start = next(node for node in self.tail.nodes if node.op != "placeholder")
        for node, placeholder in self._sent.items():
            if placeholder in overwritten:
                self._require_apart(node)
            if in_tail.group(placeholder) in written:
                with self.tail.inserting_before(start):
                    clone = self.tail.call_method("clone")
                placeholder.replace_all_uses_with(clone)
                clone.args, clone.meta[nodes.TENSOR] = (placeholder,), True

    def _require_apart(self, node: fx.Node) -> None:
        """Check at each call that no other value would have seen a write to this one."""
        memory = self._values.memory
        group = {each: memory.group(self._sources.get(each, each)) for each in self._sent}
        others = [each for each in self._sent if group[each] == group[node] and each is not node]
        if group[node] in memory.lasting:
            stored = (n for n in self.head.find_nodes(op="get_attr") if n not in self._after)
            others += [each for each in stored if memory.group(each) == group[node]]
        if others:
            self._add(packing.require_apart, node, self._values.name(node), *others)

    def _add(self, target: Callable[..., object], value: fx.Node, *others: object) -> fx.Node:
        """A new last node of the head."""
        with self.head.inserting_before(next(iter(self._after))):
            node = nodes.add_plumbing(self.head, target, value, *others)
        self._sources[node] = self._sources.get(value, value)
        return node


def _origin(node: fx.Node) -> object:
    if node.op in ("placeholder", "get_attr") or nodes.starts_call(node):
        return nodes.entered_path(node) or node.target
    if nodes.PLACE in node.meta:
        return node.meta[nodes.PLACE]
    # Plumbing reads or wraps its first input; a node hook passes on its last.
    inputs = node.all_input_nodes
    source = inputs[-1:] if isinstance(node.target, nodes.NodeHook) else inputs[:1]
    return effects.name_of(node), reads_part(node) and node.args[1], list(map(_origin, source))


def _uses_as_object(node: fx.Node) -> bool:
    is_part = node.target is getattr and nodes.PART in node.meta
    return is_part or nodes.target_in(node, folding.REFILLS)
