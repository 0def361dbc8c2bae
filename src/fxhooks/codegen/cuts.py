"""Where compiled code must be cut for hooks to fire, and whether that still covers them."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from torch import fx, nn
from torch.utils.hooks import RemovableHandle

from fxhooks.compat.nn_internals import child_table, has_global_hooks, hook_tables
from fxhooks.ir import nodes
from fxhooks.objects.patterns import find_module

Segment = Callable[..., object]  # returns the position of a miss or None, and its variables


class Cuts:
    """The hooks that one program of a graph is cut for. Any other would not fire in it.

    Attributes:
        paths: the modules that may have hooks.
        hooked: the positions of the nodes that may have node hooks.
        segments: the graph's compiled segments, by their range of positions. A later program of
            the graph takes over those that its new cuts do not divide.
    """

    program: Callable[..., Any]

    def __init__(
        self, paths: frozenset[str], hooked: set[int], segments: dict[range, Segment]
    ) -> None:
        self.paths, self.hooked, self.segments = paths, hooked, segments
        self._handles = -1  # the count of hook handles in the process, when the model was walked
        self._tables: list[object] = []  # must stay empty: other hook tables, layers' children
        self._families: list[Iterable[object]] = []  # a live view of each module's children
        self._children: list[object] = []  # what those views held

    def scan(self, model: nn.Module) -> bool:
        """Whether only modules in ``paths`` have hooks, the root aside.

        This walks the model only if a hook was registered anywhere, or a child has changed.
        """
        handles = RemovableHandle.next_id
        if handles != self._handles or self._children != [*chain(*self._families)]:
            modules = dict(model.named_modules(remove_duplicate=False))
            others = (each for path, each in modules.items() if path and path not in self.paths)
            self._tables = [table for each in others for table in hook_tables(each).values()]
            families = list(map(child_table, modules.values()))
            self._tables += [table for table in families if not table]
            self._families = [table.values() for table in families if table]
            self._children = [*chain(*self._families)]
        self._handles = -1 if any(self._tables) else handles
        return self._handles == handles

    def covers(self, model: nn.Module) -> bool:
        """Whether the next segment may run compiled: a hook may have added another in this call."""
        is_unchanged = RemovableHandle.next_id == self._handles
        return (is_unchanged or self.scan(model)) and not has_global_hooks()

    def nodes_in(self, order: list[fx.Node], model: nn.Module) -> Iterator[fx.Node]:
        """The hooked nodes, and each shim, leaf or function that may call a hooked module."""
        yield from (order[position] for position in self.hooked)
        # The hooked modules and their ancestors
        above = {"", *nodes.prefixes(self.paths)} if self.paths else set()
        holders: set[fx.Node] = set()  # values through which such a module can be reached
        for node in order:
            if nodes.starts_call(node):
                # `scan` skips the root's hooks, so where the root calls itself there is a cut.
                path = nodes.entered_path(node)
                if path in self.paths or not path:
                    yield node
            elif node.op == "get_attr":
                path = str(node.target).removesuffix(nodes.ROOT_METHOD).rstrip(".")
                if path in above and find_module(model, path) is not None:
                    holders.add(node)
            elif not nodes.finishes_call(node):
                is_hooked_leaf = node.op == "call_module" and node.target in above
                if is_hooked_leaf or not holders.isdisjoint(node.all_input_nodes):
                    yield node
                    if not is_hooked_leaf and nodes.TENSOR not in node.meta:  # such as a closure
                        holders.add(node)
