"""The points at which a repeated trace takes over the values of a call that has missed a guard."""

import dataclasses
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx

from fxhooks import shims
from fxhooks.assumptions import facts
from fxhooks.compat import fx_internals
from fxhooks.ir import modes, node_ids, nodes
from fxhooks.objects import structures
from fxhooks.tracing.examples.log import Diverged, Log, sketch
from fxhooks.tracing.examples.shadows import Shadows
from fxhooks.tracing.values.builder import GraphBuilder
from fxhooks.tracing.values.knowledge import UNKNOWN


@dataclasses.dataclass(frozen=True)
class Branch:
    """The point where a continuation leaves its parent graph, as the id of the next node."""

    serial: int
    at_shim: bool  # a hook changed a constant there; otherwise a guard missed

    def __lt__(self, other: "Branch") -> bool:
        return (self.serial, not self.at_shim) < (other.serial, not other.at_shim)


@dataclasses.dataclass(frozen=True)
class Missed:
    """The call that waits for the rest of a graph."""

    graph: fx.Graph
    values: Mapping[node_ids.NodeId, object]


class Branching:
    """Tells a replay when it has reached the guard that missed, and switches it to real values.

    Up to that point the log answers every question, and nothing is computed. A continuation can
    itself miss a guard, so there may be several branches, in the order of their node ids. The
    last is the one that has just missed; the earlier ones are replayed from the log as well.
    """

    def __init__(
        self,
        builder: GraphBuilder,
        log: Log,
        shadows: Shadows,
        branches: tuple[Branch, ...],
        missed: Missed | None,
    ) -> None:
        self.builder = builder
        self.log = log
        self.shadows = shadows
        self.count = 0  # of the branches that have been passed
        self.on_last_branch: list[Callable[[], None]] = []
        self._pending = list(branches)
        self._missed = missed

    @property
    def has_branched(self) -> bool:
        return self.count > 0

    def is_here(self, at_shim: bool) -> bool:
        return bool(self._pending) and self._pending[0] == Branch(self.builder.serial, at_shim)

    def arrive(self, at_shim: bool = False) -> bool:
        """If a branch is here, give each live proxy its value in the missed call, and say so."""
        if not self.is_here(at_shim):
            return False
        self._pending.pop(0)
        if not self._pending:
            self._compare_prefix()
            self.log.is_replaying = False
            for callback in self.on_last_branch:
                callback()
        self.count += 1
        for call in self.builder.session.calls:
            call.has_started_for_real = True
        values = self.log.ask(self._real_values, sketch)
        for proxy in self.builder.liveness.proxies():
            known = proxy.fx_known
            known.value = values.get(proxy.node.meta[nodes.SERIAL], UNKNOWN)
            known.assume = None  # the entry check is long past
            if known.is_known:
                known.kind, known.uncertain = type(known.value), False
        return True

    def _real_values(self) -> dict[int, object]:
        """Copies, since the trace goes on to run code on them."""
        found = {}
        for proxy in self.builder.liveness.proxies():
            if (value := self._real_value(proxy.node)) is not UNKNOWN:
                found[proxy.node.meta[nodes.SERIAL]] = value
        return self.shadows.private_copy(found)

    def _real_value(self, node: fx.Node) -> object:
        assert self._missed is not None
        values, key = self._missed.values, node_ids.from_serial(node.meta[nodes.SERIAL])
        if fx_internals.is_erased(node):
            return UNKNOWN
        if key in values:
            value = values[key]
            if isinstance(value, modes.OpenMode):
                return True
            return _as_record(value) if isinstance(value, shims.Call) else value
        if node.op == "get_attr":
            path, _, name = str(node.target).rpartition(".")
            value = facts.lookup(self.shadows.tree.modules[path], name)
            return value if isinstance(value, (torch.Tensor, *structures.ATOMS)) else UNKNOWN
        if isinstance(node.target, nodes.Constant):
            return node.target.value
        if not node.meta.get(nodes.PART):
            return UNKNOWN
        container = self._real_value(node.all_input_nodes[0])
        read: Any = node.target
        try:
            return container if container is UNKNOWN else read(container, node.args[1])
        except (LookupError, AttributeError):  # a part that is gone, and that only a log holds
            return UNKNOWN

    def _compare_prefix(self) -> None:
        assert self._missed is not None
        again = {node.meta[nodes.SERIAL]: node for node in self.builder.tracer.graph.nodes}
        for node in self._missed.graph.nodes:
            serial = node.meta.get(nodes.SERIAL, self.builder.serial)
            if serial < self.builder.serial and nodes.PLACE in node.meta:
                twin = again.get(serial)
                if twin is None or twin.meta.get(nodes.PLACE) != node.meta[nodes.PLACE]:
                    raise Diverged

    def check_all_were_reached(self) -> None:
        if self._pending:
            raise Diverged


def _as_record(call: shims.Call) -> SimpleNamespace:
    return SimpleNamespace(module=call.module, args=call.args, kwargs=call.kwargs)
