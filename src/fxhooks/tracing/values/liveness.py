"""Liveness: which values the model's code still holds.

A continuation can only use the values that the code held at the guard that missed. So generated
code keeps each of those until that guard, even if no node of its own graph uses the value.
"""

import bisect
import weakref
from collections.abc import Callable
from functools import partial

from torch import fx

from fxhooks.ir import nodes
from fxhooks.tracing.values.proxies import Value


class Liveness:
    """Watches each proxy through a weak reference, and notes the serial at which it is freed."""

    def __init__(self, serial: Callable[[], int]) -> None:
        self._serial = serial
        self._alive: dict[int, weakref.ref[Value]] = {}
        self._released: dict[fx.Node, int] = {}
        self._stale: set[fx.Node] = set()

    def add(self, proxy: Value) -> None:
        self._alive[id(proxy)] = weakref.ref(proxy, partial(self._release, id(proxy), proxy.node))

    def _release(self, key: int, node: fx.Node, _: object) -> None:
        self._alive.pop(key, None)
        self._released[node] = self._serial()

    def proxies(self) -> list[Value]:
        return [proxy for each in list(self._alive.values()) if (proxy := each()) is not None]

    def note_stale(self, node: fx.Node) -> None:
        """The container that this node has read from has changed, so it cannot be read again."""
        self._stale.add(node)

    def mark_held(self, graph: fx.Graph) -> None:
        """Set ``meta[nodes.HELD]`` of each node that is live at a guard to the end of its life.

        That end is a serial. A part of a container can be read again, so the container is held in
        its place.
        """
        branches = sorted(n.meta[nodes.BRANCH] for n in graph.nodes if nodes.BRANCH in n.meta)
        held = self._released | {proxy.node: self._serial() for proxy in self.proxies()}
        self._alive.clear()
        for node in reversed(graph.nodes) if branches else ():
            if node not in held:
                continue
            if node.meta.get(nodes.PART) and node not in self._stale:
                for container in node.all_input_nodes:
                    held[container] = max(held.get(container, 0), held[node])
                continue
            following = bisect.bisect_right(branches, node.meta[nodes.SERIAL])
            if following < len(branches) and branches[following] <= held[node]:
                node.meta[nodes.HELD] = held[node]
