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
from typing import NamedTuple

from torch import fx
from torch.fx.node import Argument

from fxhooks.features import packing
from fxhooks.features.value_analysis import (
    Contents,
    ValueAnalysis,
    is_hook_weight,
    is_metadata,
    is_read,
    origin,
    uses_as_object,
)
from fxhooks.ir import call_tree, effects, guards, modes, nodes
from fxhooks.ir.memory import Memory
from fxhooks.objects import structures


class Cut(NamedTuple):
    """A stage ends after the node ``value``, and returns that first."""

    name: str
    value: fx.Node


class Boundary:
    """Ends the graph ``head`` at a cut, and moves all that follows to the new graph ``tail``.

    The constructor does all the work. Afterwards ``head`` returns a tuple of tensors, with the
    named value first, and ``tail`` has one placeholder for each, in the same order. The tail never
    writes to those inputs. A graph is cut from its last cut to its first, so that each node is
    moved only once.
    """

    def __init__(self, values: ValueAnalysis, cut: Cut) -> None:
        self.head, self.tail = values.graph, fx.Graph()
        self._values = values
        self._copies: dict[fx.Node, Argument] = {}  # what stands for each node in the tail
        self._containers: dict[fx.Node, Argument] = {}  # the same, for the nodes that build them
        self._sent: dict[fx.Node, fx.Node] = {}  # each result of the head, and its placeholder
        self._outlines: dict[fx.Node, tuple[fx.Node, fx.Node]] = {}
        self._added: set[fx.Node] = set()  # to the head
        self._after = dict.fromkeys(drop_unused(values, after=cut.value))  # the nodes to move
        self._end = next(iter(self._after))  # what is added to the head goes before this node
        values.after.update(self._after)
        self._divide(cut)

    def _divide(self, cut: Cut) -> None:
        self._hoist_reads(cut)
        self._send_named(cut)
        opened = [span.start for span in self._values.calls.open_at(cut.value)]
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
        output = self.head.output_node()
        output.args, output.type = (tuple(self._sent),), None
        call_tree.erase(self.head, [node for node in self._after if node is not output])

    def origins(self) -> list[object]:
        """What each result of the head is, in terms that hold in all graphs of the model."""
        return [origin(node) for node in self._sent]

    # Before anything crosses

    def _hoist_reads(self, cut: Cut) -> None:
        """Where only parts of an unknown value are needed later, read those before the cut."""
        hoisted: set[fx.Node] = set()
        for node in list(self._after):
            inputs = node.all_input_nodes
            if node.op == "get_attr":
                is_early = self._is_computed_by_hook(node)
            elif nodes.target_in(node, (operator.eq, guards.guard)):  # the check on a length
                is_early = nodes.is_plumbing(node) and hoisted.issuperset(inputs)
            else:
                is_early = is_read(node) and self._is_only_read(inputs[0], cut)
            if is_early:
                if inputs == [cut.value]:
                    self._add(packing.require_container, cut.value, cut.name)
                hoisted.add(node)
                self._hoist(node)

    def _is_only_read(self, source: fx.Node, cut: Cut) -> bool:
        users = [user for user in source.users if user in self._after]
        if (
            source in self._after
            or self._values.is_tensor(source)
            or self._values.is_stored(source)
        ):
            return False
        if not all(map(is_read, users)):
            return False
        if source is cut.value and any(user.target is getattr for user in users):
            return False  # it may be a tensor, whose replacement must take effect
        return self._values.contents(self._values.resolve(source)) is None

    def _hoist(self, node: fx.Node) -> None:
        del self._after[node]
        self._values.after.remove(node)
        if node is self._end:
            self._end = node.next
        else:
            self._end.prepend(node)

    def _is_computed_by_hook(self, node: fx.Node) -> bool:
        """Whether this is a pruned or normalized weight, of a module that the head has entered."""
        owner = str(node.target).rpartition(".")[0]
        return is_hook_weight(self._values.model, str(node.target)) and any(
            call.start not in self._values.after for call in self._values.calls.calls_of(owner)
        )

    def _send_named(self, cut: Cut) -> None:
        value = cut.value
        if any(user.target is packing.require_container for user in value.users):
            self._bring(self._parts_needed(value))
        elif self._values.contents(self._values.resolve(value)) is not None:
            self._bring(value)
        else:
            is_sure = self._values.is_tensor(value)
            sent = value if is_sure else self._add(packing.tensor, value, cut.name)
            self._copies[value] = self._send(sent)
        if not self._sent:
            packing.refuse(cut.name, "it holds no tensor")

    def _parts_needed(self, container: fx.Node) -> list[fx.Node]:
        parts = []
        for read in [user for user in container.users if is_read(user) and user.target is not len]:
            is_needed = any(user in self._after for user in read.users)
            parts += [read] if is_needed else self._parts_needed(read)
        return parts

    # From the head to the tail

    def _copy(self, node: fx.Node) -> fx.Node:
        args, kwargs = self._bring(node.args), self._bring(node.kwargs)
        assert isinstance(args, tuple) and isinstance(kwargs, dict)
        copy = self.tail.create_node(node.op, node.target, args, kwargs, node.name)
        copy.meta = dict(node.meta)
        return copy

    def _bring(self, value: Argument) -> Argument:
        return fx.map_arg(value, lambda node: self._carry(node, self._values.resolve(node)))

    def _carry(self, node: fx.Node, known: Argument) -> Argument:
        """What stands for ``node`` in the tail. ``known`` is its value when no hook changes it."""
        if node not in self._copies:
            self._copies[node] = self._cross(node, known)
        return self._copies[node]

    def _cross(self, node: fx.Node, known: Argument) -> Argument:
        name = self._values.name(node)
        if node in self._values.constants:
            return self._values.constants[node]
        if is_metadata(node):
            return self._read_outline(node)
        if self._values.can_repeat(node):
            return self._copy(node)
        if not isinstance(known, fx.Node | tuple) and known is not ...:
            self._add(packing.require_constant, node, name, known)
            return known
        if (
            isinstance(known, fx.Node)
            and self._values.is_stored(known)
            and not self._values.is_tensor(known)
        ):
            self._add(packing.require_constant, node, name, known)
            return self._bring(known)
        if (contents := self._values.contents(known)) is not None:
            if not isinstance(known, fx.Node):
                return self._rebuild(node, contents)
            if known not in self._containers:
                self._containers[known] = self._rebuild(node, contents)
            return self._containers[known]
        if self._values.is_tensor(node) or (
            isinstance(known, fx.Node) and self._values.is_tensor(known)
        ):
            return self._send(node)
        if any(uses_as_object(user, node) for user in node.users):
            packing.refuse(name, "it is an object that the graph does not build")
        placeholder = self._send(self._add(packing.pack, node, name))
        return self.tail.call_function(packing.unpack, (placeholder,))

    def _send(self, node: fx.Node) -> fx.Node:
        inputs = list(self._sent.values())
        with self.tail.inserting_after(inputs[-1]) if inputs else self.tail.inserting_before(None):
            placeholder = self.tail.placeholder(f"value_{len(inputs)}")
        node.meta[nodes.TENSOR] = placeholder.meta[nodes.TENSOR] = True
        self._sent[node] = placeholder
        return placeholder

    def _rebuild(self, node: fx.Node, contents: Contents) -> Argument:
        cls, name = contents.cls, self._values.name(node)
        keys = tuple(contents.items), tuple(contents.attributes)
        self._add(packing.require_parts, node, name, cls, *keys)

        def part(reader: Callable[..., object], key: object, known: Argument) -> Argument:
            existing = (u for u in node.users if u.target is reader and u.args[1:] == (key,))
            read = next((u for u in existing if u not in self._after and cls is tuple), None)
            read = read or self._add(reader, node, key)
            read.meta[nodes.PART] = True
            self._values.names.setdefault(
                read, f"{name}.{key}" if reader is getattr else f"{name}[{key!r}]"
            )
            return self._carry(read, self._values.resolve(read) if known is ... else known)

        reader = operator.getitem if cls in (tuple, list, dict) else structures.raw_item
        items = {key: part(reader, key, known) for key, known in contents.items.items()}
        attributes: dict[str, Argument] = {}
        for key, each in contents.attributes.items():
            # An output class may offer one tensor in both ways. A patch must reach both.
            is_item = isinstance(each, fx.Node) and contents.items.get(key) is each
            attributes[key] = items[key] if is_item else part(getattr, key, each)
        if cls is tuple:
            return tuple(items.values())
        built = self.tail.call_function(structures.build, (cls, items, attributes))  # type: ignore[arg-type]
        built.meta[nodes.PLUMBING] = True
        return built

    def _read_outline(self, node: fx.Node) -> fx.Node:
        """Read a size or a dtype again in the tail, from a tensor that is like its source."""
        source = node.all_input_nodes[0]
        if source not in self._outlines:
            self._outlines[source] = node, self.tail.call_function(packing.like, (None,))
        args = (self._outlines[source][1], *self._bring(node.args[1:]))  # type: ignore[misc]
        return self.tail.create_node(node.op, node.target, args, dict(node.kwargs), node.name)

    def _send_outlines(self) -> None:
        for source, (reader, like) in self._outlines.items():
            is_reshaped = any(effects.name_of(user).endswith("_") for user in source.users)
            if source in self._sent and not is_reshaped:
                like.replace_all_uses_with(self._sent[source])
                self.tail.erase_node(like)
                continue
            with self.head.inserting_before(reader):
                outline = self.head.call_function(
                    packing.outline, (source, self._values.name(source))
                )
            like.args = (self._send(outline),)

    def _protect_inputs(self) -> None:
        """Let the tail write only to copies of its inputs, so that it can run on them again."""
        in_tail = Memory(self.tail, self._values.model)
        writers = {n: in_tail.written_by(n) for n in self.tail.nodes if not effects.only_rebinds(n)}
        sure = (
            n for n, to in writers.items() if to and effects.writes_for_sure(n, self._values.model)
        )
        overwritten = {each for writer in sure for each in in_tail.sources(writer)}
        start = next(node for node in self.tail.nodes if node.op != "placeholder")
        for node, placeholder in self._sent.items():
            if not any(in_tail.group(placeholder) in groups for groups in writers.values()):
                continue
            if placeholder in overwritten:
                self._require_apart(node)
            users = list(placeholder.users)
            with self.tail.inserting_before(start):
                clone = self.tail.call_method("clone", (placeholder,))
            clone.meta[nodes.TENSOR] = True
            for user in users:
                user.replace_input_with(placeholder, clone)

    def _require_apart(self, node: fx.Node) -> None:
        memory = self._values.memory
        # The nodes that this cut has added read a part of another, and may share its memory.
        group = {n: memory.group(self._source_of(n)) for n in self._sent}
        others = [n for n in self._sent if group[n] == group[node]]
        if group[node] in memory.lasting:
            stored = (n for n in self.head.find_nodes(op="get_attr") if n not in self._after)
            others += [n for n in stored if memory.group(n) == group[node]]
        others.remove(node)
        if others:
            self._add(packing.require_apart, node, self._values.name(node), *others)

    def _source_of(self, node: fx.Node) -> fx.Node:
        while node in self._added:
            node = node.all_input_nodes[0]
        return node

    def _add(self, target: Callable[..., object], *args: object) -> fx.Node:
        with self.head.inserting_before(self._end):
            node = self.head.call_function(target, args)  # type: ignore[arg-type]
        node.meta[nodes.PLUMBING] = True
        self._added.add(node)
        return node


def drop_unused(values: ValueAnalysis, after: fx.Node | None = None) -> list[fx.Node]:
    """Erase the reads that only later stages used, and return the other nodes after ``after``."""
    left = []
    for node in reversed(values.graph.nodes):
        if node is after or node.op == "placeholder":
            break
        if not node.users and (values.can_repeat(node) or is_metadata(node)):
            values.graph.erase_node(node)
        else:
            left.append(node)
    return left[::-1]
