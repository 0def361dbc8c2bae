"""One boundary between two stages: which values cross it, and in what form."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.fx.node import Argument

from fxhooks import torch_private
from fxhooks.features import carriers
from fxhooks.graph import effects, slices
from fxhooks.graph.folding import Folding
from fxhooks.graph.memory import Memory
from fxhooks.graph.torchvision_names import node_names
from fxhooks.runtime import guards, modes, nodes, shims, structures
from fxhooks.runtime.assumptions.patterns import find_module

_READERS = (operator.getitem, getattr, structures.raw_item)
_BUILDERS = (structures.closure, structures.partial, structures.bind)
_METADATA = ("shape", "dtype", "device", "ndim", "size", "dim", "ndimension", "numel")


class Cut(NamedTuple):
    """A stage ends after the node ``last``, and returns ``value`` first."""

    name: str
    last: fx.Node
    value: Argument


class _Contents(NamedTuple):
    """What the graph shows of a container. A part is a constant, a node, or ``...`` if unknown."""

    cls: type
    items: dict[Any, Any]
    attributes: dict[str, Argument]


class Boundary:
    """Ends ``head`` at a cut, and moves all that follows to the new graph ``tail``.

    Args:
        constants: the arguments whose values the first stage checks, which need not cross.
        written: the paths of attributes that a call assigns to, which cannot be read again.
    """

    def __init__(
        self,
        head: fx.Graph,
        model: nn.Module,
        constants: dict[fx.Node, Argument],
        written: set[str],
    ) -> None:
        self.head, self.tail = head, fx.Graph()
        self._model, self._constants, self._written = model, constants, written
        self._folding, self._names = Folding(head), node_names(head)
        self._end = head.output_node()  # what is added to the head goes before this node
        self._after: dict[fx.Node, None] = {}
        self._copies: dict[fx.Node, Argument] = {}  # what stands for each node in the tail
        self._containers: dict[fx.Node, Argument] = {}  # the same, for the nodes that build them
        self._sent: dict[fx.Node, fx.Node] = {}  # each result of the head, and its placeholder
        self._outlines: dict[fx.Node, tuple[fx.Node, fx.Node]] = {}

    def divide(self, cut: Cut, later: list[Cut]) -> list[Cut]:
        """Make the two graphs, and return the later cuts as they lie in the tail."""
        order, last = list(self.head.nodes), cut.last
        while last.next.op == "placeholder":
            last = last.next
        self._end = last.next
        self._after = dict.fromkeys(order[order.index(self._end) :])
        self._hoist_reads(cut)
        before = [node for node in self.head.nodes if node not in self._after]
        opened = [
            node
            for node in before
            if nodes.target_in(node, nodes.OPENERS)
            and any(nodes.target_in(u, nodes.CLOSERS) and u in self._after for u in node.users)
        ]
        self._send_named(cut)
        for node in opened:
            if node.target is modes.open_mode:
                self._copies[node] = self._copy(node)
        ends = {}
        for node in self._after:
            if nodes.target_in(node, (shims.leave, shims.abandon)) and node.args[0] in opened:
                self._copies[node] = self._bring(node.args[1]) if node.args[1:] else None
            elif node.target is not guards.keep or node.args[0] in self._after:
                self._copies[node] = self._copy(node)
            ends[node] = next(iter(reversed(self.tail.nodes)))
        first = next(iter(self.tail.nodes))
        values = [self._bring(each.value) for each in later]
        self._send_outlines()
        clones = self._protect_inputs()
        self._close_head()
        values = fx.map_arg(values, lambda node: clones.get(node, node))
        earliest = max(clones.values(), default=first)  # nodes compare by their position
        return [
            Cut(each.name, max(ends.get(each.last, first), earliest), value)
            for each, value in zip(later, values, strict=True)
        ]

    def origins(self) -> list[object]:
        """What each result of the head is, in terms that hold in all graphs of the model."""
        return [_origin(node) for node in self._sent]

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
                is_early = _is_read(node) and self._is_only_read(inputs[0], cut)
            if is_early:
                if inputs == [cut.value]:
                    self._add(carriers.require_container, cut.value, cut.name)
                hoisted.add(node)
                self._hoist(node)

    def _is_only_read(self, source: fx.Node, cut: Cut) -> bool:
        users = [user for user in source.users if user in self._after]
        if source in self._after or self._is_tensor(source) or self._is_stored(source):
            return False
        if not all(map(_is_read, users)):
            return False
        if source is cut.value and any(user.target is getattr for user in users):
            return False  # it may be a tensor, whose replacement must take effect
        return self._contents(self._folding.resolve(source)) is None

    def _hoist(self, node: fx.Node) -> None:
        del self._after[node]
        if node is self._end:
            self._end = node.next
        else:
            self._end.prepend(node)

    def _is_computed_by_hook(self, node: fx.Node) -> bool:
        """Whether this is a pruned or normalized weight, of a module that the head has entered."""
        owner = str(node.target).rpartition(".")[0]
        calls = self.head.find_nodes(op="call_function", target=shims.enter, sort=False)
        return _is_hook_weight(self._model, str(node.target)) and any(
            nodes.entered_path(call) == owner and call not in self._after for call in calls
        )

    def _send_named(self, cut: Cut) -> None:
        value = cut.value
        if isinstance(value, fx.Node):
            checks = [user for user in value.users if user.target is carriers.require_container]
            if checks:
                self._bring(self._parts_needed(value))
            elif self._contents(self._folding.resolve(value)) is not None:
                self._bring(value)
            else:
                is_sure = self._is_tensor(value)
                sent = value if is_sure else self._add(carriers.tensor, value, cut.name)
                self._copies[value] = self._send(sent)
        else:
            self._bring(value)
        if not self._sent:
            carriers.refuse(cut.name, "it holds no tensor")

    def _parts_needed(self, container: fx.Node) -> list[fx.Node]:
        parts = []
        for read in [user for user in container.users if _is_read(user) and user.target is not len]:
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
        return fx.map_arg(value, lambda node: self._carry(node, self._folding.resolve(node)))

    def _carry(self, node: fx.Node, known: Argument) -> Argument:
        """What stands for ``node`` in the tail. ``known`` is its value when no hook changes it."""
        if node not in self._copies:
            self._copies[node] = self._cross(node, known)
        return self._copies[node]

    def _cross(self, node: fx.Node, known: Argument) -> Argument:
        name = self._name(node)
        if node in self._constants:
            return self._constants[node]
        if _is_metadata(node):
            return self._read_outline(node)
        if self._can_repeat(node):
            return self._copy(node)
        if not isinstance(known, fx.Node | tuple) and known is not ...:
            self._add(carriers.require_constant, node, name, known)
            return known
        if isinstance(known, fx.Node) and self._is_stored(known) and not self._is_tensor(known):
            self._add(carriers.require_constant, node, name, known)
            return self._bring(known)
        if (contents := self._contents(known)) is not None:
            if not isinstance(known, fx.Node):
                return self._rebuild(node, contents)
            if known not in self._containers:
                self._containers[known] = self._rebuild(node, contents)
            return self._containers[known]
        if self._is_tensor(node) or (isinstance(known, fx.Node) and self._is_tensor(known)):
            return self._send(node)
        if any(_uses_as_object(user, node) for user in node.users):
            carriers.refuse(name, "it is an object that the graph does not build")
        placeholder = self._send(self._add(carriers.pack, node, name))
        unpacked = self.tail.call_function(carriers.unpack, (placeholder,))
        self._names[unpacked] = name
        return unpacked

    def _send(self, node: fx.Node) -> fx.Node:
        inputs = list(self._sent.values())
        with self.tail.inserting_after(inputs[-1]) if inputs else self.tail.inserting_before(None):
            placeholder = self.tail.placeholder(f"value_{len(inputs)}")
        placeholder.meta[nodes.TENSOR] = True
        self._sent[node] = placeholder
        return placeholder

    def _rebuild(self, node: fx.Node, contents: _Contents) -> Argument:
        cls, name = contents.cls, self._name(node)
        keys = tuple(contents.items), tuple(contents.attributes)
        self._add(carriers.require_parts, node, name, cls, *keys)

        def part(reader: Callable[..., object], key: object, known: Argument) -> Argument:
            existing = (u for u in node.users if u.target is reader and u.args[1:] == (key,))
            read = next((u for u in existing if u not in self._after and cls is tuple), None)
            read = read or self._add(reader, node, key)
            read.meta[nodes.PART] = True
            self._names.setdefault(
                read, f"{name}.{key}" if reader is getattr else f"{name}[{key!r}]"
            )
            return self._carry(read, self._folding.resolve(read) if known is ... else known)

        reader = operator.getitem if cls in (tuple, list, dict) else structures.raw_item
        items = {key: part(reader, key, known) for key, known in contents.items.items()}
        attributes = {key: part(getattr, key, each) for key, each in contents.attributes.items()}
        if cls is tuple:
            return tuple(items.values())
        built = self.tail.call_function(structures.build, (cls, items, attributes))  # type: ignore[arg-type]
        built.meta[nodes.PLUMBING] = True
        return built

    def _read_outline(self, node: fx.Node) -> fx.Node:
        """Read a size or a dtype again in the tail, from a tensor that is like its source."""
        source = node.all_input_nodes[0]
        if source not in self._outlines:
            self._outlines[source] = node, self.tail.call_function(carriers.like, (None,))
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
                outline = self.head.call_function(carriers.outline, (source, self._name(source)))
            like.args = (self._send(outline),)

    def _protect_inputs(self) -> dict[fx.Node, fx.Node]:
        """Let the tail write only to copies of its inputs, so that it can run on them again."""
        in_tail = Memory(self.tail, self._model)
        writers = {node: in_tail.written_by(node) for node in self.tail.nodes}
        start = next(node for node in self.tail.nodes if node.op != "placeholder")
        clones = {}
        for node, placeholder in self._sent.items():
            writing = [w for w, groups in writers.items() if in_tail.group(placeholder) in groups]
            if not writing:
                continue
            if any(effects.writes_for_sure(each, self._model) for each in writing):
                self._require_apart(node)
            users = list(placeholder.users)
            with self.tail.inserting_before(start):
                clones[placeholder] = self.tail.call_method("clone", (placeholder,))
            clones[placeholder].meta[nodes.TENSOR] = True
            for user in users:
                user.replace_input_with(placeholder, clones[placeholder])
        return clones

    def _require_apart(self, node: fx.Node) -> None:
        memory = Memory(self.head, self._model)
        stored = [n for n in self.head.find_nodes(op="get_attr") if n not in self._after]
        others = [n for n in (*self._sent, *stored) if memory.group(n) == memory.group(node)]
        others.remove(node)
        if others:
            self._add(carriers.require_apart, node, self._name(node), *others)

    def _close_head(self) -> None:
        self.head.output_node().args = (tuple(self._sent),)
        self.head.output_node().type = None
        slices.erase(self.head, [node for node in self._after if node.op != "output"])
        for node in reversed(self.head.nodes):
            if not node.users and (self._can_repeat(node) or _is_metadata(node)):
                self.head.erase_node(node)

    # What is known of a value

    def _add(self, target: Callable[..., object], *args: object) -> fx.Node:
        with self.head.inserting_before(self._end):
            node = self.head.call_function(target, args)  # type: ignore[arg-type]
        node.meta[nodes.PLUMBING] = True
        return node

    def _name(self, node: fx.Node) -> str:
        known = self._folding.resolve(node)
        if node.target is shims.leave:
            return str(nodes.entered_path(node.all_input_nodes[0]))
        if node not in self._names and isinstance(known, fx.Node):
            node = known
        calls = (user for user in node.users if user.target is shims.enter)
        keywords = (k for call in calls for k, v in dict(call.args[2]).items() if v is node)  # type: ignore[arg-type]
        # A container that the graph builds has no name, but for the keyword by which it is passed.
        return self._names.get(node) or next(keywords, node.name)

    def _is_tensor(self, node: fx.Node) -> bool:
        return node.meta.get(nodes.TENSOR) is True

    def _is_stored(self, node: fx.Node) -> bool:
        """Whether this is a constant, an attribute of the model, or a part of one."""
        if node.op == "get_attr":
            path = str(node.target)
            return path not in self._written and not _is_hook_weight(self._model, path)
        is_part = _is_read(node) and (node.meta.get(nodes.PART) or node.args[-1] == "__self__")
        return _is_fixed(node) or bool(is_part and self._is_stored(node.all_input_nodes[0]))

    def _can_repeat(self, node: fx.Node) -> bool:
        """Whether the tail can run this node again, and get the same value."""
        if self._is_stored(node) or nodes.target_in(node, _BUILDERS):
            return True
        package = getattr(node.target, "__module__", None)
        is_arithmetic = package in ("_operator", "math") or nodes.target_in(
            node, (int, float, min, max)
        )
        return is_arithmetic and all(map(self._is_number, node.all_input_nodes))

    def _is_number(self, node: fx.Node) -> bool:
        if node.op == "get_attr" or isinstance(node.target, nodes.Constant):
            return node.meta.get(nodes.TENSOR) is False and self._can_repeat(node)
        return node in self._constants or _is_metadata(node) or self._can_repeat(node)

    def _contents(self, known: Argument) -> _Contents | None:
        if isinstance(known, tuple):
            return _Contents(type(known), dict(enumerate(known)), {})
        if not isinstance(known, fx.Node) or self._is_tensor(known):
            return None
        resolve, contents = self._folding.resolve, None
        if known.target is structures.build and all(map(_is_fixed, nodes.nodes_in(known.args[0]))):
            cls, items, attributes = resolve(known.args)
            if isinstance(cls, fx.Node) and isinstance(cls.target, nodes.Constant):
                cls = cls.target.value
            contents = _Contents(cls, dict(items), dict(attributes))
        elif known.target is list and isinstance(known.args[0], list | tuple):
            contents = _Contents(list, dict(enumerate(resolve(known.args[0]))), {})
        elif known.target is dict and isinstance(known.args[0], dict):
            contents = _Contents(dict, dict(resolve(known.args[0])), {})
        if contents is None:
            return self._unpacked_tuple(known)
        for node in self.head.nodes:
            is_change = nodes.target_in(node, (structures.refill, structures.amend))
            if is_change and node not in self._after and resolve(node.args[0]) is known:
                items, attributes = resolve(node.args[1:])
                if node.target is structures.amend and issubclass(contents.cls, list):
                    items = dict(enumerate([*contents.items.values(), *items.values()]))
                if node.target is structures.amend:
                    items, attributes = contents.items | items, contents.attributes | attributes
                contents = _Contents(contents.cls, dict(items), dict(attributes))
        return contents

    def _unpacked_tuple(self, node: fx.Node) -> _Contents | None:
        """The result of a leaf, if the tracer has seen it to be a tuple and taken it apart."""
        is_unpacked = any(user.target is len and nodes.is_plumbing(user) for user in node.users)
        reads = [user for user in node.users if _is_read(user) and user.target is not len]
        keys = [read.args[1] for read in reads if is_unpacked or read.meta.get(nodes.PART)]
        is_passed_whole = any(not _is_read(u) and u in self._after for u in node.users)
        if not (is_passed_whole and keys) or set(keys) != set(range(len(set(keys)))):
            return None
        return _Contents(tuple, dict.fromkeys(range(len(set(keys))), ...), {})


def _is_read(node: fx.Node) -> bool:
    if node.target is len:
        return isinstance(node.args[0], fx.Node)
    if not nodes.target_in(node, _READERS) or len(node.args) != 2:
        return False
    return isinstance(node.args[0], fx.Node) and isinstance(node.args[1], int | str)


def _is_hook_weight(model: nn.Module, path: str) -> bool:
    """Whether a pre-hook computes this attribute at each call, as for pruning or weight norm."""
    above, _, name = path.rpartition(".")
    owner = find_module(model, above)
    if owner is None or not isinstance(vars(owner).get(name), torch.Tensor):
        return False
    return any(map(torch_private.is_weight_hook, getattr(owner, torch_private.PRE_HOOKS).values()))


def _origin(node: fx.Node) -> object:
    if node.op in ("placeholder", "get_attr") or node.target is shims.enter:
        return nodes.entered_path(node) or node.target
    if nodes.PLACE in node.meta:
        return node.meta[nodes.PLACE]
    # Plumbing reads or wraps its first input; a node hook passes on its last.
    inputs = node.all_input_nodes
    source = inputs[-1:] if isinstance(node.target, nodes.NodeHook) else inputs[:1]
    key = node.args[1] if _is_read(node) and node.target is not len else None
    return effects.name_of(node), key, [_origin(each) for each in source]


def _uses_as_object(user: fx.Node, node: fx.Node) -> bool:
    is_change = nodes.target_in(user, (structures.refill, structures.amend))
    is_part = user.target is getattr and bool(user.meta.get(nodes.PART))
    return (is_change or is_part) and user.args[0] is node


def _is_fixed(node: fx.Node) -> bool:
    return isinstance(node.target, nodes.Constant)


def _is_metadata(node: fx.Node) -> bool:
    if node.target is len:
        return any(each.meta.get(nodes.TENSOR) for each in node.all_input_nodes)
    if node.target is getattr and not node.meta.get(nodes.PART):
        return isinstance(node.args[0], fx.Node) and node.args[1] in _METADATA[:4]
    return node.op == "call_method" and node.target in _METADATA
