"""The graph under construction: adding nodes, taking them back, and tidying up at the end."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from fxhooks import torch_private
from fxhooks.graph import effects
from fxhooks.graph.torchvision_names import assign_names
from fxhooks.runtime import guards, modes, nodes, structures
from fxhooks.runtime.retracing import mark_wrapped
from fxhooks.tracing.session import Session

_EFFECTS = (*nodes.OPENERS, *nodes.CLOSERS, guards.guard, structures.refill, modes.switch_grad)


class GraphBuilder:
    def __init__(self, tracer: fx.Tracer, session: Session) -> None:
        self.tracer = tracer
        self.session = session
        self.nodes: list[fx.Node] = []
        self.named: list[tuple[fx.Node, str, str | None]] = []  # with its module, and a name for it
        self.droppable: set[fx.Node] = set()

    def add(
        self, op: str, target: Any, args: Any = (), kwargs: Any = None, **options: Any
    ) -> fx.Node:
        node = self.tracer.create_node(op, target, args, kwargs or {}, **options)
        if self.session.frame.stack:
            node.meta["nn_module_stack"] = self.session.frame.stack
        self.nodes.append(node)
        return node

    def helper(self, target: Any, *args: Any) -> fx.Node:
        """A node that the model did not write. It is dropped if nothing comes to use it."""
        return self._mark(self.add("call_function", target, args))

    def helper_method(self, name: str, owner: fx.Node) -> fx.Node:
        return self._mark(self.add("call_method", name, (owner,)))

    def helper_attribute(self, target: str) -> fx.Node:
        return self._mark(self.add("get_attr", target))

    def _mark(self, node: fx.Node) -> fx.Node:
        node.meta[nodes.PLUMBING] = True
        if nodes.target_in(node, _EFFECTS):
            mark_wrapped(node)  # split_module hands it to stock code generation
        else:
            self.droppable.add(node)
        return node

    def name(self, node: fx.Node, base: str | None = None) -> None:
        self.named.append((node, self.session.frame.path, base))

    def checkpoint(self) -> Callable[[], None]:
        """A function that erases every node added from now on."""
        count, named = len(self.nodes), len(self.named)

        def roll_back() -> None:
            del self.named[named:]
            while len(self.nodes) > count:
                node = self.nodes.pop()
                if not torch_private.is_erased(node):
                    node.graph.erase_node(node)

        return roll_back

    def finish(self, root: nn.Module) -> None:
        """Drop unused helpers, and give a user to each node that only matters for its effect."""
        graph = self.tracer.graph
        needed: set[fx.Node] = set()
        for node in reversed(graph.nodes):
            if not node.users and node in self.droppable:
                graph.erase_node(node)
            elif node in needed or node.op == "output" or nodes.target_in(node, _EFFECTS):
                needed.update(node.all_input_nodes)
            elif _has_effect(node, root):
                needed.update(node.all_input_nodes)
                with graph.inserting_after(node):
                    graph.call_function(guards.keep, (node,)).meta[nodes.PLUMBING] = True
        assign_names(each for each in self.named if not torch_private.is_erased(each[0]))


def _has_effect(node: fx.Node, root: nn.Module) -> bool:
    if node.op in ("placeholder", "get_attr") or node.target is operator.getitem:
        return False
    return bool(
        node.op == "call_module"
        or effects.is_opaque(node, root)
        or effects.is_random(node)
        or effects.must_run(node)
        or effects.written_by(node, root)
    )
