"""Copying a pass's result, with the shims of the model's own trace put back round its nodes."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from torch import fx

from fxhooks.ir import effects, nodes
from fxhooks.ir.call_tree import CallTree
from fxhooks.ir.folding import REFILLS, Folding, call_at, handed_on
from fxhooks.passes import exported
from fxhooks.passes.correspondence import Correspondence
from fxhooks.passes.dataflow import conversion
from fxhooks.passes.leaving import mode_behind


class _Unavailable(Exception):
    """The new graph does not have a value of the reference, or does not have it yet."""


class Restoration:
    """A copy of a pass's result, with shims round every module for which that works.

    The graph's nodes keep their order and their names. Wherever the model's code reads a value
    through shims, the node that does the same work now reads it through copies of those shims.

    The two graphs are walked side by side. Before a node of the pass's result is copied, the shims
    that the reference has in front of that node's place are added::

        reference                pass's result       new graph
        call = enter(block, x)                       call = enter(block, x)
        a = conv(call[0])        b = conv(x)         b = conv(call[0])
        b = bn(a)
        y = leave(call, b)                           y = leave(call, b)

    A call, which is identified by its ``enter`` node in the reference, *fails* if one of its shims
    needs a value that the result does not have, or if a value crosses its edge without going
    through a shim. The copy is then made again, without the shims of that module.

    Args:
        lost: the paths of modules that must not have shims.
        absent: calls that the graph is known not to make.

    Attributes:
        graph: the new graph.
        copies: its node for each of the pass's result.
        live_modes: the nodes of the reference whose ``training`` argument is read at each call.
    """

    def __init__(
        self, match: Correspondence, lost: Iterable[str] = (), absent: Iterable[fx.Node] = ()
    ) -> None:
        self._match, reference, tree = match, match.reference.nodes, CallTree(match.reference)
        self._order = {node: index for index, node in enumerate(reference)}
        # The starts of the calls and regions that are open at each node of the reference
        self._enclosing = {n: {each.start for each in tree.open_at(n)} for n in reference}
        self._plumbing = set(filter(self._is_plumbing, reference))
        # For each node of the result: its place in the reference, or failing that its users' places
        self._served: dict[fx.Node, list[fx.Node]] = {}
        for node in reversed(match.graph.nodes):
            fed = dict.fromkeys(place for user in node.users for place in self._served[user])
            self._served[node] = [match.places[node]] if node in match.places else list(fed)
        # For each node of the result: how many writes and random operations there are up to it. Two
        # nodes with the same count have none between them, and so may be reordered.
        self._stretches: dict[fx.Node, int] = defaultdict(int)
        for node in match.graph.nodes:
            is_ordered = effects.is_random(node) or bool(effects.written_by(node, match.root))
            self._stretches[node] = self._stretches[node.prev] + is_ordered

        paths = {start: nodes.entered_path(start) for start in nodes.call_starts(match.reference)}
        calls = paths.keys() - set(absent)
        # A call whose whole work the pass has deleted gets no shims, though its values exist.
        emptied = {call for node in match.deleted for call in self._enclosing[node]}
        emptied.difference_update(*(self._enclosing[place] for place in match.places.values()))
        # If one call of a module has no shims, its hooks would fire too seldom, so none gets any.
        shimless = {*lost, *(paths[call] for call in calls & emptied)}
        while failed := self._attempt({call for call in calls if paths[call] not in shimless}):
            shimless.update(paths[call] for call in failed)
        for node in reversed(self._added.values()):
            if not node.users and not node.is_impure():
                self.graph.erase_node(node)

    def node_for(self, node: fx.Node) -> fx.Node | None:
        """The new graph's node for a value of the reference, or for the end of a call."""
        value = self._match.values.get(node)
        return self._added.get(node) if value is None else self.copies[value]

    def _attempt(self, kept: set[fx.Node]) -> set[fx.Node]:
        """Make the graph with shims for these calls, and return those of them that fail."""
        self.graph = fx.Graph()
        self.copies: dict[fx.Node, fx.Node] = {}
        self.live_modes: set[fx.Node] = set()
        self._kept, self._folding = kept, Folding(self._match.reference, kept)
        self._failed: set[fx.Node | None] = set()
        self._open: set[fx.Node] = set()  # the calls that the new graph has started and not ended
        self._waiting = deque(self._match.reference.nodes)  # those that the walk has yet to reach
        self._added: dict[fx.Node, fx.Node] = {}  # copies of the reference's shims and plumbing
        self._names = {node.name for node in self._match.graph.nodes}
        for node in self._match.graph.nodes:
            self._stretch = self._stretches[node.prev]
            if node not in self.copies and not self._can_wait(node):
                self._catch_up_with(node)
                self._copy(node)
        return kept & self._failed

    # The nodes of the pass's result

    def _can_wait(self, node: fx.Node) -> bool:
        """Whether a node that the pass has made can go just before its first user, in its call."""
        if node in self._match.places or not node.users:
            return node in self._match.floating
        if not conversion(node, root := self._match.root):
            return node.op == "get_attr"  # a pre-hook may set it, as pruning does
        users = (user for each in node.all_input_nodes[:1] for user in each.users)
        others = (user for user in users if not conversion(user, root))
        return not any(node.args[0] in effects.written_by(user, root) for user in others)

    def _can_come_early(self, node: fx.Node) -> bool:
        """Whether a node that the pass has made can run now, with the inputs that it still lacks.

        ``replace_pattern`` puts its nodes just before their first user. That may be in the next
        module, behind some of that module's own nodes.
        """
        if node in self.copies or node in self._match.origins:
            return False
        lacking = (each for each in node.all_input_nodes if each not in self.copies)
        return self._stretches[node] == self._stretch and all(map(self._can_come_early, lacking))

    def _catch_up_with(self, node: fx.Node) -> None:
        """Add the shims that precede a node, and fail the calls that it is on the wrong side of."""
        match, placed = self._match, node
        while placed not in match.places:  # a node that is put before another is in that one's call
            placed = placed.next
        place = match.places[placed]
        if node.op != "placeholder" and place in self._served[node]:
            self._add_plumbing(self._order[place])
            does_its_work = match.origins.get(node) is place or place not in match.made_from
            if placed is node and does_its_work:
                self._failed |= (self._enclosing[place] & self._kept) ^ self._open

    def _copy(self, node: fx.Node) -> None:
        """Copy a node of the pass's result, reading each input as the reference does."""
        for each in node.all_input_nodes:
            if each not in self.copies:
                self._copy(each)
        reads = self._reads_at(self._served[node]) if node.all_input_nodes else {}
        inputs = {each: iter(self._inputs(node, each, reads)) for each in node.all_input_nodes}
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: next(inputs[each]))
        origin = self._match.origins.get(node)
        with contextlib.suppress(_Unavailable):
            if node.op == "output" and self._is_unwrapped(node.args[0]):
                args = (self._translate(self._match.result),)
            elif node.op != "output" and origin is not None and origin.target == node.target:
                args, kwargs = self._with_live_modes(origin, args, kwargs)
        new = self.graph.create_node(node.op, node.target, args, kwargs, node.name, node.type)
        new.meta, self.copies[node] = dict(node.meta), new

    def _is_unwrapped(self, result: object) -> bool:
        """Whether stock FX has made a plain dict of a container that the model returns."""
        match = self._match
        items, _ = match.folding.contents_of(match.folding.resolve(match.result)) or (None, None)
        if not isinstance(result, dict) or not isinstance(items, dict):
            return False
        values = {k: match.values.get(v) if isinstance(v, fx.Node) else v for k, v in items.items()}
        return list(values.items()) == list(result.items())

    def _with_live_modes(self, origin: fx.Node, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The pass saw ``self.training`` as a constant, as with stock FX. Read it again."""
        before = dict([*enumerate(origin.args), *origin.kwargs.items()])
        after = dict([*enumerate(args), *kwargs.items()])
        keys = [key for key in before if mode_behind(self._match.folding.resolve(before[key]))]
        if keys and all(isinstance(after.get(key), int | float) for key in keys):
            after |= {key: self._translate(before[key]) for key in keys}
            self.live_modes.add(origin)
        return tuple(after[i] for i in range(len(args))), {key: after[key] for key in kwargs}

    def _reads_at(self, places: list[fx.Node]) -> dict[fx.Node, list[fx.Node]]:
        """How the reference reads each value that the work at these places takes in.

        Returns:
            By a node of the pass's result, the reference's nodes for its value. Those may be
            shims, or arguments of shims.
        """
        match, reads = self._match, defaultdict(list)
        pending, seen = list(places), set(places)
        for place in pending:
            for each in nodes.nodes_in((place.args, place.kwargs)):
                if not isinstance(source := match.source(each), fx.Node):
                    continue
                if source in match.values:
                    reads[match.values[source]].append(each)
                elif source not in match.made_from and source not in seen:
                    seen.add(source)  # its work has gone into the same node
                    pending.append(source)
        return reads

    def _inputs(
        self, user: fx.Node, node: fx.Node, reads: dict[fx.Node, list[fx.Node]]
    ) -> list[fx.Node]:
        """What to give ``user`` for each time that it takes ``node``."""
        match, count = self._match, nodes.nodes_in((user.args, user.kwargs)).count(node)
        value, direct = node, [self.copies[node]] * count
        if node.op == "get_attr" and node not in match.origins:
            value = match.attributes[node.target]
        elif node not in reads and exported.returns_its_input(node):
            # Export goes on with the result of `x.to(x.dtype)` where the model goes on with `x`.
            value = node.all_input_nodes[0]
        if value not in reads:
            # Fail each call whose edge the value crosses without a shim, as hooks would miss it.
            if node in match.places and user.op != "output" and not effects.reads_size(user):
                for place in self._served[user]:
                    self._failed |= self._enclosing[match.places[node]] ^ self._enclosing[place]
            return direct
        try:
            found = [self._translate(each) for each in reads[value]]
        except _Unavailable:
            crossed = {call_at(shim) for each in reads[value] for shim in self._route(each)}
            if self._failed.isdisjoint(crossed):
                self._failed |= (crossed - self._added.keys()) or crossed
            return direct
        origin = match.origins.get(user)
        readers = [each for each in node.users if match.origins.get(each) is origin]
        if origin is not None and len(found) == count and len(readers) == 1:
            return found
        if len(set(found)) > 1:  # the pass has merged reads that hooks could tell apart
            routes = [self._route(each) for each in reads[value]]
            self._failed.update(map(call_at, set.union(*routes) - set.intersection(*routes)))
        return found[:1] * count

    def _route(self, value: Any) -> set[fx.Node]:
        """The ends of calls, and the arguments of calls, that a value comes through."""
        found: set[fx.Node] = set()
        for node in nodes.nodes_in(self._folding.resolve(value)):
            if nodes.finishes_call(node) or nodes.is_argument(node):
                found |= {node, *self._route(handed_on(node))}
            elif node in self._match.skipped or node in self._plumbing:
                found |= self._route(self._match.skipped.get(node, node.all_input_nodes))
        return found

    # The nodes of the reference

    def _is_plumbing(self, node: fx.Node) -> bool:
        """Whether a node is only there for hooks or for a mode, and so was not in the copy."""
        folding = self._match.folding
        is_hidden = folding.is_needless(node) or folding.is_virtual(node) or mode_behind(node)
        return bool(is_hidden) and node not in self._match.made_from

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
            if node not in self._plumbing or self._folding.is_needless(node):
                continue
            call = {nodes.start_of(node)} if nodes.is_shim(node) else set()
            self._open ^= call
            try:
                self._add(node)
            except _Unavailable:
                self._failed |= call
                if nodes.target_in(node, REFILLS):
                    self._added.pop(self._folding.resolve(node.args[0]), None)

    def _add(self, node: fx.Node) -> fx.Node:
        """Copy a node of the reference into the new graph, as plumbing."""
        args, name = self._translate(node.args), node.name
        while name in self._names:
            name += "_"
        self._names.add(name)
        new = self._added[node] = self.graph.create_node(node.op, node.target, args, name=name)
        new.meta = {**node.meta, nodes.PLUMBING: True}
        return new

    def _translate(self, value: Any) -> Any:
        """A value of the reference, in terms of the new graph's nodes."""
        return fx.map_arg(self._folding.resolve(value), self._translate_node)

    def _translate_node(self, node: fx.Node) -> Any:
        node = self._match.source(node, self._folding)
        if node in self._added:
            return self._added[node]
        # The next attempt will be without a call that has failed, so that must not fail others.
        if call_at(node) in self._failed and not nodes.starts_call(node):
            return self._translate(handed_on(node))
        value = self._match.values.get(node)
        if value is not None and value not in self.copies and value.op == "get_attr":
            self._copy(value)
        if value in self.copies:
            return self.copies[value]
        is_fixed = isinstance(node.target, nodes.Constant) or nodes.shim_path(node) is not None
        if value is None and is_fixed:
            return self._add(node)
        raise _Unavailable
