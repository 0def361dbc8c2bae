"""Noticing that a user has edited a traced module's graphs, and where."""

import warnings
from collections.abc import Iterable

from torch import fx

from fxhooks.ir import nodes


class Baseline:
    """The code and nodes of the first graphs as first compiled, against which edits are found.

    Attributes:
        is_changed: whether any has been edited since. Undoing the edit makes it false again.
        changed_modules: the paths of the modules whose nodes were edited.
        changed_methods: the names of the root's methods whose nodes were edited.
    """

    def __init__(self) -> None:
        self.is_changed = False
        self.changed_modules: frozenset[str] = frozenset()
        self.changed_methods: frozenset[str] = frozenset()
        self._is_forced = False
        self._sources: list[str] = []
        self._nodes: dict[fx.Node, tuple] = {}  # the target and the arguments of each

    def mark_changed(self, modules: Iterable[str] = ()) -> None:
        """Take note of an edit that the code does not show, such as one made before saving."""
        self.is_changed = self._is_forced = True
        self.changed_modules |= set(modules)

    def compare(self, graphs: list[fx.Graph], sources: list[str]) -> None:
        """Update the attributes after a recompilation. The first call sets the baseline."""
        now = {
            node: (node.target, node.args, node.kwargs) for graph in graphs for node in graph.nodes
        }
        if not self._sources:
            self._sources, self._nodes = sources, now
        changed = [new != old for new, old in zip(sources, self._sources, strict=True)]
        self.is_changed = self._is_forced or any(changed)
        if not self._is_forced:
            self.changed_modules = self.changed_methods = frozenset()
        if any(changed):
            # By name, since a pass may have built the graph anew.
            before = {(node.name, str(each)) for node, each in self._nodes.items()}
            edited = [n for n, each in now.items() if (n.name, str(each)) not in before]
            self.changed_modules |= set(map(nodes.innermost_module, edited)) - {""}
            places = filter(None, map(_place_near, edited))
            own = (nodes.functions_in(place) for place in places if not place.module)
            self.changed_methods = self.changed_methods.union(*own)
        if changed[:2] in ([True, False], [False, True]):
            warnings.warn(
                f"Only the graph for {'train' if changed[0] else 'eval'} mode was edited, so the "
                "other mode runs without the edit. Edit both train_graph and eval_graph.",
                stacklevel=5,
            )


def _place_near(node: fx.Node) -> nodes.Place | None:
    """A node that a pass has added has no place, and is taken to lie where its inputs do."""
    near = (each.meta.get(nodes.PLACE) for each in (node, *node.all_input_nodes))
    return next(filter(None, near), None)
