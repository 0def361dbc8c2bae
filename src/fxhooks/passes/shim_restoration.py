"""Copying a pass's result, with the shims of the model's own trace put back round its nodes."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import cast

from torch import fx
from torch.fx.node import Argument

from fxhooks.ir import effects, nodes
from fxhooks.ir.call_tree import CallTree, Span
from fxhooks.ir.folding import REFILLS, Folding
from fxhooks.passes import dataflow
from fxhooks.passes.correspondence import Correspondence
from fxhooks.passes.leaving import mode_behind

# A call of a module is identified by its ``enter`` node in the reference.
Calls = frozenset[fx.Node]


class _Unavailable(Exception):
    """The new graph does not have a value of the reference, or does not have it yet."""


def restore_shims(
    match: Correspondence, lost: Iterable[str] = (), absent: Iterable[fx.Node] = ()
) -> "Restoration":
    """The graph with shims round every module for which that works.

    Args:
        lost: the paths of modules that must not have shims.
        absent: calls that the graph is known not to make.
    """
    enclosing = _enclosing_calls(match.reference)
    has_nodes = {call for place in match.places.values() for call in enclosing[place]}
    did_work = {call for node in match.deleted for call in enclosing[node]}
    calls = set(nodes.call_starts(match.reference)) - set(absent)
    paths = set(lost) | _paths_of(calls & did_work - has_nodes)
    while True:
        kept = frozenset(call for call in calls if nodes.entered_path(call) not in paths)
        attempt = Restoration(match, enclosing, kept)
        if not attempt.failed & kept:
            return attempt
        # If one call of a module has no place, its hooks would fire too seldom, so none has one.
        paths |= _paths_of(attempt.failed)


def _paths_of(calls: Iterable[fx.Node]) -> set[str]:
    return {str(nodes.entered_path(call)) for call in calls}


def _enclosing_calls(reference: fx.Graph) -> dict[fx.Node, Calls]:
    """The calls that are open just after each node."""
    tree = CallTree(reference)
    open_in: dict[Span | None, Calls] = {None: frozenset()}
    for span in tree.spans:
        open_in[span] = open_in[span.parent] | ({span.start} if span.path is not None else set())
    found = {node: open_in[tree.innermost(node)] for node in reference.nodes}
    return found | {span.start: open_in[span] for span in tree.spans}


def _places_served(match: Correspondence) -> dict[fx.Node, list[fx.Node]]:
    """For each node of the pass's result, those of the reference whose work it does or feeds."""
    found: dict[fx.Node, list[fx.Node]] = {}
    for node in reversed(match.graph.nodes):
        if node in match.places:
            found[node] = [match.places[node]]
        else:
            found[node] = list(dict.fromkeys(place for user in node.users for place in found[user]))
    return found


def _stretches(match: Correspondence) -> dict[fx.Node, int]:
    """For each node, the number of writes and random operations up to it.

    Nodes with the same number have no such effect between them, and so may be reordered.
    """
    found: dict[fx.Node, int] = defaultdict(int)
    for node in match.graph.nodes:
        is_ordered = effects.is_random(node) or bool(effects.written_by(node, match.root))
        found[node] = found[node.prev] + is_ordered
    return found


class Restoration:
    """One attempt to copy a pass's result with shims. It stands if no call in ``kept`` has failed.

    The graph's nodes keep their order and their names. Wherever the model's code reads a value
    through shims, the node that does the same work now reads it through copies of those shims.

    The two graphs are walked side by side. Before a node of the pass's result is copied, the shims
    that the reference has in front of that node's place are added::

        reference                pass's result       new graph
        call = enter(block, x)                       call = enter(block, x)
        a = conv(call[0])        b = conv(x)         b = conv(call[0])
        b = bn(a)
        y = leave(call, b)                           y = leave(call, b)

    A call *fails* if one of its shims needs a value that the result does not have, or if a value
    crosses its edge without going through a shim. ``restore_shims`` then tries again without it.

    Attributes:
        graph: the new graph.
        copies: its node for each of the pass's result.
        failed: the calls that turned out to have no place.
        live_modes: the nodes of the reference whose ``training`` argument is read at each call.
    """

    def __init__(self, match: Correspondence, enclosing: dict[fx.Node, Calls], kept: Calls) -> None:
        self.graph = fx.Graph()
        self.copies: dict[fx.Node, fx.Node] = {}
        self.failed: set[fx.Node] = set()
        self.live_modes: set[fx.Node] = set()
        self._match, self._enclosing = match, enclosing
        self._kept = kept
        self._folding = Folding(match.reference, self._kept)
        self._order = {node: index for index, node in enumerate(match.reference.nodes)}
        self._waiting = deque(match.reference.nodes)
        self._open: Calls = frozenset()
        self._added: dict[fx.Node, fx.Node] = {}  # copies of the reference's shims and plumbing
        self._places = _places_served(match)
        self._names = {node.name for node in match.graph.nodes}
        self._stretches = _stretches(match)
        for node in match.graph.nodes:
            self._stretch = self._stretches[node.prev]
            if node not in self.copies and not self._can_wait(node):
                self._emit(node)
        added = set(self._added.values())
        for node in reversed(self.graph.nodes):
            if node in added and not node.users and not node.is_impure():
                self.graph.erase_node(node)

    def node_for(self, node: fx.Node) -> fx.Node | None:
        """The new graph's node for a value of the reference, or for the end of a call."""
        value = self._match.values.get(node)
        return self._added.get(node) if value is None else self.copies[value]

    # The nodes of the pass's result

    def _can_wait(self, node: fx.Node) -> bool:
        """Whether a node that the pass has made can go just before its first user, in its call."""
        if node in self._match.floating:
            return True
        if node in self._match.places or not node.users:
            return False
        if node.op == "get_attr":  # a pre-hook may set it, as pruning does
            return True
        root = self._match.root
        others = (user for each in node.all_input_nodes[:1] for user in each.users)
        return dataflow.is_conversion(node, root) and not any(
            node.args[0] in effects.written_by(user, root)
            for user in others
            if not dataflow.is_conversion(user, root)
        )

    def _can_come_early(self, node: fx.Node) -> bool:
        """Whether a node that the pass has made can run now, with the inputs that it still lacks.

        ``replace_pattern`` puts its nodes just before their first user. That may be in the next
        module, behind some of that module's own nodes.
        """
        if node in self.copies or node in self._match.origins:
            return False
        lacking = (each for each in node.all_input_nodes if each not in self.copies)
        return self._stretches[node] == self._stretch and all(map(self._can_come_early, lacking))

    def _emit(self, node: fx.Node) -> None:
        place = self._match.places.get(node)
        if node.op == "output":
            self._add_plumbing(len(self._order))
        elif place is not None and node.op != "placeholder":
            self._add_plumbing(self._order[place])
            if self._match.origins.get(node) is place or place not in self._match.made_from:
                self.failed |= (self._enclosing[place] & self._kept) ^ self._open
        elif place is None and node.op != "placeholder":
            self._start_calls_of_user(node)
        self._copy(node)

    def _start_calls_of_user(self, node: fx.Node) -> None:
        """A node that a pass has put just before another belongs to the same module."""
        following = node.next
        while following not in self._match.places:
            following = following.next
        place = self._match.places[following]
        if place in self._places[node]:
            self._add_plumbing(self._order[place])

    def _copy(self, node: fx.Node) -> None:
        for each in node.all_input_nodes:
            if each not in self.copies:
                self._copy(each)
        places = self._places[node]
        given = nodes.nodes_in((node.args, node.kwargs))
        wanted = self._inputs_of(places) if given else {}
        for each in node.all_input_nodes:
            # Export goes on with the result of `x.to(x.dtype)` where the model goes on with `x`.
            if each not in wanted and dataflow.returns_its_input(each):
                wanted[each] = wanted.get(each.all_input_nodes[0], [])
        inputs = {
            each: iter(
                self._read(
                    node, places, each, wanted.get(self._first_read(each), []), given.count(each)
                )
            )
            for each in node.all_input_nodes
        }
        args = fx.map_arg(node.args, lambda each: next(inputs[each]))
        kwargs = fx.map_arg(node.kwargs, lambda each: next(inputs[each]))
        origin = self._match.origins.get(node)
        if node.op == "output":
            args = (self._in_own_container(args[0]),)
        elif origin is not None and origin.target == node.target:
            args, kwargs = self._with_live_modes(origin, args, kwargs)
        new = self.graph.create_node(node.op, node.target, args, kwargs, node.name, node.type)
        new.meta = dict(node.meta)
        self.copies[node] = new

    def _in_own_container(self, result: Argument) -> Argument:
        """The model's own container, where stock FX has made a plain dict or list of it."""
        match = self._match
        contents = match.folding.contents_of(match.folding.resolve(match.result))
        if contents is None or not isinstance(result, dict) or not isinstance(contents[0], dict):
            return result
        given = cast(dict[str, Argument], match.graph.output_node().args[0])
        values = {
            key: match.values.get(each) if isinstance(each, fx.Node) else each
            for key, each in contents[0].items()
        }
        if list(values.items()) == list(given.items()):
            with contextlib.suppress(_Unavailable):
                return self._translate(match.result)
        return result

    def _first_read(self, node: fx.Node) -> fx.Node:
        """The node itself; for one of several that read the same attribute, the first."""
        is_attribute = node.op == "get_attr" and node not in self._match.origins
        return self._match.attributes[node.target] if is_attribute else node

    def _inputs_of(self, places: list[fx.Node]) -> dict[fx.Node, list[fx.Node]]:
        """For each value that the work at these places takes in: how the reference reads it."""
        wanted: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        pending, seen = deque(places), set(places)
        while pending:
            place = pending.popleft()
            for each in nodes.nodes_in((place.args, place.kwargs)):
                source = self._match.source(each)
                if not isinstance(source, fx.Node):
                    continue
                if source in self._match.values:
                    wanted[self._match.values[source]].append(each)
                elif source not in self._match.made_from and source not in seen:
                    seen.add(source)  # its work has gone into the same node
                    pending.append(source)
        return wanted

    def _read(
        self, user: fx.Node, places: list[fx.Node], node: fx.Node, wanted: list[fx.Node], count: int
    ) -> list[fx.Node]:
        """What to give ``user`` for each of the ``count`` times that it takes ``node``."""
        direct = [self.copies[node]] * count
        if not wanted:
            self._check_direct_read(user, places, node)
            return direct
        try:
            found = [self._translate_node(each) for each in wanted]
        except _Unavailable:
            crossed = {nodes.start_of(shim) for each in wanted for shim in self._route(each)}
            if self.failed.isdisjoint(crossed):
                self.failed |= (crossed - self._added.keys()) or crossed
            return direct
        origin = self._match.origins.get(user)
        readers = [each for each in node.users if self._match.origins.get(each) is origin]
        if origin is not None and len(found) == count and len(readers) == 1:
            return found
        if len(set(found)) > 1:  # the pass has merged reads that hooks could tell apart
            routes = [self._route(each) for each in wanted]
            self.failed.update(map(nodes.start_of, set.union(*routes) - set.intersection(*routes)))
        return found[:1] * count

    def _check_direct_read(self, user: fx.Node, places: list[fx.Node], node: fx.Node) -> None:
        """Fail each call whose edge this value crosses without a shim, as hooks would miss it."""
        if node not in self._match.places or user.op == "output" or effects.reads_size(user):
            return
        start = self._enclosing[self._match.places[node]]
        for place in places:
            self.failed |= (start ^ self._enclosing[place]) & self._kept

    def _route(self, node: fx.Node) -> set[fx.Node]:
        """The ends of calls, and the arguments of calls, that a value comes through."""
        value = self._folding.resolve(node)
        found: set[fx.Node] = set()
        for each in nodes.nodes_in(value):
            if nodes.finishes_call(each):
                found |= {each}.union(*map(self._route, nodes.nodes_in(nodes.returned_at(each))))
            elif nodes.is_argument(each):
                found |= {each}.union(*map(self._route, nodes.nodes_in(nodes.given_argument(each))))
            elif each in self._match.skipped:
                found |= self._route(self._match.skipped[each])
            elif self._is_plumbing(each):
                found = found.union(*map(self._route, each.all_input_nodes))
        return found

    def _with_live_modes(
        self, origin: fx.Node, args: tuple[Argument, ...], kwargs: dict[str, Argument]
    ) -> tuple[tuple[Argument, ...], dict[str, Argument]]:
        """The pass saw ``self.training`` as a constant, as with stock FX. Read it again."""
        before: dict[int | str, Argument] = dict([*enumerate(origin.args), *origin.kwargs.items()])
        after: dict[int | str, Argument] = dict([*enumerate(args), *kwargs.items()])
        given = {key: self._match.folding.resolve(each) for key, each in before.items()}
        keys = [key for key, each in given.items() if mode_behind(each) is not None]
        if not keys or not all(isinstance(after.get(key), int | float) for key in keys):
            return args, kwargs
        try:
            after.update({key: self._translate(before[key]) for key in keys})
        except _Unavailable:
            return args, kwargs
        self.live_modes.add(origin)
        return tuple(after[i] for i in range(len(args))), {key: after[key] for key in kwargs}

    # The nodes of the reference

    def _is_plumbing(self, node: fx.Node) -> bool:
        """Whether a node is only there for hooks, so that the pass has not seen it."""
        if node in self._match.made_from:
            return False
        if node.op == "get_attr" or mode_behind(node) is not None:
            return mode_behind(node) is not None
        folding = self._match.folding
        return folding.is_needless(node) or folding.is_virtual(node)

    def _add_plumbing(self, end: int) -> None:
        """Add the shims, and what serves them, that the reference has up to this position."""
        while self._waiting and self._order[self._waiting[0]] <= end:
            node = self._waiting.popleft()
            for each in self._match.made_from.get(node, ()):
                if each in self._match.floating and each not in self.copies:
                    self._copy(each)
            value = self._match.values.get(node)
            if value is not None and self._order[node] < end and self._can_come_early(value):
                self._copy(value)
            if self._folding.is_needless(node) or not self._is_plumbing(node):
                continue
            if nodes.starts_call(node):
                self._open |= {node}
            elif nodes.target_in(node, nodes.CLOSERS):
                self._open -= {nodes.start_of(node)}
            try:
                self._add(node)
            except _Unavailable:
                if nodes.starts_call(node) or nodes.target_in(node, nodes.CLOSERS):
                    self.failed.add(nodes.start_of(node))
                elif nodes.target_in(node, REFILLS):
                    self._added.pop(self._folding.resolve(node.args[0]), None)

    def _add(self, node: fx.Node) -> fx.Node:
        if nodes.starts_call(node):
            args = (self._add(cast(fx.Node, node.args[0])), *map(self._translate, node.args[1:]))
        else:
            args = tuple(map(self._translate, node.args))
        name = node.name
        while name in self._names:
            name += "_"
        self._names.add(name)
        new = self._added[node] = self.graph.create_node(node.op, node.target, args, name=name)
        new.meta = {**node.meta, nodes.PLUMBING: True}
        return new

    def _translate(self, value: Argument) -> Argument:
        return fx.map_arg(self._folding.resolve(value), self._translate_node)

    def _translate_node(self, node: fx.Node) -> fx.Node:
        """The new graph's node for one of the reference."""
        node = self._folding.resolve(node)
        while node in self._match.skipped:
            node = self._folding.resolve(self._match.skipped[node])
        if node in self._added:
            return self._added[node]
        # The next attempt will be without a call that has failed, so that must not fail others.
        if nodes.finishes_call(node) and node.args[0] in self.failed:
            return cast(fx.Node, self._translate(nodes.returned_at(node)))
        if nodes.is_argument(node) and node.args[0] in self.failed:
            return cast(fx.Node, self._translate(nodes.given_argument(node)))
        value = self._match.values.get(node)
        if value is not None and value not in self.copies and value.op == "get_attr":
            self._copy(value)
        if value in self.copies:
            return self.copies[value]
        if value is None and isinstance(node.target, nodes.Constant):
            return self._add(node)
        raise _Unavailable
