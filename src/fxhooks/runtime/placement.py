"""Where a traced module's node hooks are in one of its graphs."""

import dataclasses
import functools
from collections.abc import Collection, Iterable

from torch import fx, nn

from fxhooks.codegen.writer import is_hookable
from fxhooks.compat import fx_internals
from fxhooks.eager.hook import AtNode, Hook
from fxhooks.eager.scope import Scope
from fxhooks.errors import HookError
from fxhooks.ir import attention, names, nodes
from fxhooks.ir.traced_graph import TracedGraph
from fxhooks.runtime import insertion


class Placement:
    """The node hooks of one graph, in the table that its program looks them up in.

    Adding a hook only changes that table, so it generates no code. For code that reads or copies
    the graph, ``show`` also puts the hooks into it as nodes, and ``hide`` takes those out again.

    Attributes:
        order: the graph's nodes, without any that show hooks. A *position* is an index into it.
        active: the hooks by position. It is replaced, never changed, so a call keeps its own.
        elsewhere: the hooks whose values may lie in code that the graph runs whole.
        placed: for each hook, its nodes. Each comes with the hook to fire there, which for a glob
            is a copy that has the node's own name.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.order = graph, list(graph.nodes)
        self.positions = {node: position for position, node in enumerate(self.order)}
        self.active: dict[int, AtNode] = {}
        self.elsewhere: list[Hook] = []
        self.placed: dict[Hook, list[tuple[Hook, fx.Node]]] = {}
        self._shown: dict[Hook, fx.Node] = {}

    def add(self, hooks: Iterable[Hook], root: nn.Module) -> None:
        changed: dict[fx.Node, list[Hook]] = {}
        for hook in hooks:
            self.placed[hook] = self._place(hook, root)
            for own, node in self.placed[hook]:
                changed.setdefault(node, self._hooks_on(node)).append(own)
        self._set(changed)

    def _place(self, hook: Hook, root: nn.Module) -> list[tuple[Hook, fx.Node]]:
        found = names.nodes_for(hook.site, self.graph, root)
        # A multi-head layer is a leaf, whose own code has to be watched for the parts.
        at_nodes = [(site, node) for site, node in found if not (site.inner and site.inner.layer)]
        is_missing = not found and TracedGraph.of(self.graph).holders(hook.site.owner)
        if is_missing or len(at_nodes) < len(found):
            self.elsewhere = [*self.elsewhere, hook]
        placed = []
        for site, node in at_nodes:
            if node not in self.positions:
                raise HookError(
                    f"Node {node.name!r} was added to the graph after its code was generated. Call "
                    "recompile() before you hook it."
                )
            if not (hook.before and site.inner):
                own = dataclasses.replace(hook, site=site) if site is not hook.site else hook
                before = attention.reshapes_before(node) if site.inner else []
                placed += [(own, each) for each in (*before, node)]
        return placed

    def remove(self, gone: set[Hook]) -> None:
        self.elsewhere = [hook for hook in self.elsewhere if hook not in gone]
        placed = [each for hook in gone for each in self.placed.pop(hook, ())]
        gone = gone | {own for own, _ in placed}
        self.hide(gone)
        self._set({node: [h for h in self._hooks_on(node) if h not in gone] for _, node in placed})

    def _hooks_on(self, node: fx.Node) -> list[Hook]:
        found = self.active.get(self.positions[node])
        return list(found.hooks) if found else []

    def _set(self, changed: dict[fx.Node, list[Hook]]) -> None:
        active = dict(self.active)
        for node, hooks in changed.items():
            for each in {nodes.start_of(node), node}:  # a module has its hooks at both shims
                active[self.positions[each]] = AtNode(node, hooks)
                if not hooks:
                    del active[self.positions[each]]
        self.active = active

    def within(self, scope: Scope) -> dict[int, AtNode]:
        """The table for one call: ``active``, plus entries that run whole functions in ``scope``.

        The scope fires the hooks of ``elsewhere`` whose values lie inside those functions.
        """
        hooked, index = dict(self.active), TracedGraph.of(self.graph)
        for path, target in scope.targets.items():
            for node in index.holders(path) if target.watches_own_code else ():
                place = node.meta[nodes.PLACE] if node.op != "call_module" else None
                if place is not None and place.module == path and is_hookable(node):
                    lines = node.meta.get(nodes.LINES, place.chain[:-1])
                    through = functools.partial(scope.run_whole_function, path, place.call, lines)
                    hooked[self.positions[node]] = AtNode(node, self._hooks_on(node), through)
        return hooked

    def show(self) -> None:
        """Insert each hook as a node. For one whose value has no node, insert a node that raises.

        Hooks that only record are left out.
        """
        placed = [(hook, at.node) for at in self.active.values() for hook in at.hooks]
        for hook, node in [*placed, *((hook, self.order[0]) for hook in self.elsewhere)]:
            if hook in self._shown or hook.optional or fx_internals.is_erased(node):
                continue
            if hook.site.inner or hook in self.elsewhere:
                refusal = functools.partial(refuse_outside, hook.site.name)
                self._shown[hook] = insertion.put_after(node, refusal)
            else:
                put = insertion.put_before if hook.before else insertion.put_after
                self._shown[hook] = put(node, hook.function, hook.with_kwargs)

    def hide(self, hooks: Collection[Hook] | None = None) -> None:
        for hook in list(self._shown) if hooks is None else hooks:
            node = self._shown.pop(hook, None)
            if node is not None and not fx_internals.is_erased(node):
                insertion.take_out(node)


def refuse_outside(name: str, *_: object) -> None:
    raise HookError(
        f"The hook on {name!r} is on a value that has no node, so only the traced module itself "
        "can fire it. Remove the hook before you hand the graph to another tool."
    )
