"""The points at which a repeated trace takes over the values of a call that has missed a guard.

A continuation can only use the values that the model's code held at that guard. ``Liveness`` notes
which those are, and generated code keeps each until that guard, even if no node of its own graph
uses the value. ``Branching`` hands them to the proxies of the repeated trace.
"""

import bisect
import weakref
from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx

from fxhooks import shims
from fxhooks.assumptions import facts
from fxhooks.compat import fx_internals
from fxhooks.ir import modes, node_ids, nodes
from fxhooks.objects import structures
from fxhooks.tracing.examples.log import Diverged, sketch
from fxhooks.tracing.session import Session, SessionClient
from fxhooks.tracing.values.knowledge import UNKNOWN
from fxhooks.tracing.values.proxies import Value


class Liveness:
    """Watches each proxy through a weak reference, and notes the serial at which it is freed."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.stale: set[fx.Node] = set()  # parts of containers that have changed since the read
        self._alive: dict[int, weakref.ref[Value]] = {}
        self._released: dict[fx.Node, int] = {}

    def add(self, proxy: Value) -> None:
        self._alive[id(proxy)] = weakref.ref(proxy, partial(self._release, id(proxy), proxy.node))

    def _release(self, key: int, node: fx.Node, _: object) -> None:
        self._alive.pop(key, None)
        self._released[node] = self.session.serial

    def proxies(self) -> list[Value]:
        return [proxy for each in list(self._alive.values()) if (proxy := each()) is not None]

    def mark_held(self, graph: fx.Graph) -> None:
        """Set ``meta[nodes.HELD]`` of each node that is live at a guard to the end of its life.

        That end is a serial. A part of a container can be read again, so the container is held in
        its place.
        """
        branches = sorted(n.meta[nodes.BRANCH] for n in graph.nodes if nodes.BRANCH in n.meta)
        held = self._released | {proxy.node: self.session.serial for proxy in self.proxies()}
        self._alive.clear()
        for node in reversed(graph.nodes) if branches else ():
            if node in held and node.meta.get(nodes.PART) and node not in self.stale:
                for container in node.all_input_nodes:
                    held[container] = max(held.get(container, 0), held[node])
            elif node in held:
                following = bisect.bisect_right(branches, node.meta[nodes.SERIAL])
                if following < len(branches) and branches[following] <= held[node]:
                    node.meta[nodes.HELD] = held[node]


class _Released:
    """Stands in the log for an object with a finalizer, and tells only its class."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "cls" if name == "__class__" else name)


def _for_the_log(values: dict[int, object]) -> Any:
    """A copy of ``values`` with no tensor data, and with no object that has a finalizer.

    The log outlives the call, so a file in the log would never be closed and flushed.
    """
    released: dict[int, object] = {
        id(v): _Released(type(v)) for v in structures.resources_in(values)
    }
    return structures.copy_with(sketch, values, released)


class Branching(SessionClient):
    """Tells a replay when it has reached the guard that missed, and switches it to real values.

    Up to that point the log answers every question, and nothing is computed. A continuation can
    itself miss a guard, so there may be several branches, in the order of their serials. The
    last is the one that has just missed; the earlier ones are replayed from the log as well.

    Attributes:
        pending: the branches that are still ahead.
        count: how many have been passed.
    """

    def __init__(self, session: Session, graph: fx.Graph) -> None:
        super().__init__(session)
        self.graph, self.replay, self.liveness = graph, session.replay, Liveness(session)
        self.pending = list(self.replay.branches)
        self.count = 0

    @property
    def has_branched(self) -> bool:
        return self.count > 0

    def is_here(self, at_guard: bool) -> bool:
        return self.pending[:1] == [(self.session.serial, at_guard)]

    def arrive(self) -> None:
        """Pass the next branch, and give each live proxy its value in the missed call."""
        del self.pending[0]
        self.count += 1
        if not self.pending:
            self._compare_prefix()
            self.log.is_replaying = False
            self.ledger.start_again()
        for call in self.session.calls:
            call.has_started_for_real = True
        values = self.log.ask(self._real_values, _for_the_log)
        for proxy in self.liveness.proxies():
            known = proxy.fx_known
            known.value = values.get(proxy.node.meta[nodes.SERIAL], UNKNOWN)
            known.assume = None  # the entry check is long past
            if known.is_known:
                known.kind, known.uncertain = known.value.__class__, False

    def _real_values(self) -> dict[int, object]:
        """Copies, by serial, since the trace goes on to run code on them."""
        live = [proxy.node for proxy in self.liveness.proxies()]
        return self.shadows.private_copy({n.meta[nodes.SERIAL]: self._real_value(n) for n in live})

    def _real_value(self, node: fx.Node) -> object:
        if fx_internals.is_erased(node):
            return UNKNOWN
        value = self.replay.values.get(node_ids.from_serial(node.meta[nodes.SERIAL]), UNKNOWN)
        if isinstance(value, shims.Call):
            return SimpleNamespace(module=value.module, args=value.args, kwargs=value.kwargs)
        if value is not UNKNOWN:
            return True if isinstance(value, modes.OpenMode) else value
        if node.op == "get_attr":
            path, _, name = str(node.target).rpartition(".")
            value = facts.lookup(self.tree.modules[path], name)
            return value if isinstance(value, (torch.Tensor, *structures.ATOMS)) else UNKNOWN
        if not node.meta.get(nodes.PART):
            return node.target.value if isinstance(node.target, nodes.Constant) else UNKNOWN
        container = self._real_value(node.all_input_nodes[0])
        read: Any = node.target
        try:
            return container if container is UNKNOWN else read(container, node.args[1])
        except (LookupError, AttributeError):  # a part that is gone, and that only a log holds
            return UNKNOWN

    def _compare_prefix(self) -> None:
        """Raise ``Diverged`` unless the replay has made each operation that the call has run."""

        def places(order: Iterable[fx.Node]) -> set[tuple[int, nodes.Place]]:
            placed = (n.meta for n in order if {nodes.SERIAL, nodes.PLACE} <= n.meta.keys())
            return {(meta[nodes.SERIAL], meta[nodes.PLACE]) for meta in placed}

        missing = places(self.replay.stopped) - places(self.graph.nodes)
        if any(serial < self.session.serial for serial, _ in missing):
            raise Diverged
