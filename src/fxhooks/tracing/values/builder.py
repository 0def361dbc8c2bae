"""The graph under construction: adding nodes, and tidying up at the end."""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import fx, nn

from fxhooks import torch_private
from fxhooks.graph import effects
from fxhooks.graph.torchvision_names import assign_names
from fxhooks.runtime import guards, modes, nodes, structures
from fxhooks.runtime.retracing import mark_wrapped
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.journal import Journal
from fxhooks.tracing.session import Session
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.proxies import Recording, Value

_EFFECTS = (*nodes.OPENERS, *nodes.CLOSERS, guards.guard, structures.refill, modes.switch_grad)


class GraphBuilder:
    recording: Recording  # set by the recorder, which is built on this

    def __init__(self, tracer: fx.Tracer, session: Session, journal: Journal) -> None:
        self.tracer = tracer
        self.session = session
        self.journal = journal
        self.droppable: set[fx.Node] = set()  # they go in the end, unless something uses them
        # The module of each node that has a name, and that name if it is not the node's own
        self._named: dict[fx.Node, tuple[str, str | None]] = {}

    def add(
        self, op: str, target: Any, args: Any = (), kwargs: Any = None, annotation: object = None
    ) -> fx.Node:
        node = self.tracer.create_node(op, target, args, kwargs or {}, type_expr=annotation)
        if self.session.call.stack:
            node.meta["nn_module_stack"] = self.session.call.stack
        self.journal.on_rollback(partial(erase, node))
        return node

    def helper(self, target: Callable[..., object], *args: object) -> fx.Node:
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

    def proxy(self, node: fx.Node, known: Knowledge) -> Value:
        return Value(node, self.tracer, self.recording, known)

    def node_of(self, proxy: Value) -> fx.Node:
        if torch_private.is_erased(proxy.node) or proxy.fx_recording is not self.recording:
            reason = "it uses a value that another call left behind in Python state"
            self.session.fail(Cause.STATE, reason)
        return proxy.node

    def name(self, node: fx.Node, base: str | None = None) -> None:
        """Give a node one of the feature extractor's names, which also keeps it in the graph."""
        self.journal.set_default(self._named, node, (self.session.call.path, base))

    def name_attributes(self, used: Iterable[Value]) -> None:
        for proxy in used:
            for node in proxy.fx_known.unnamed:
                self.name(node)

    def finish(self, root: nn.Module) -> None:
        """Drop unused helpers, and give a user to each node that only matters for its effect."""
        graph = self.tracer.graph
        needed: set[fx.Node] = set()
        for node in reversed(graph.nodes):
            if not node.users and node in self.droppable and node not in self._named:
                graph.erase_node(node)
            elif node in needed or node.op == "output" or nodes.target_in(node, _EFFECTS):
                needed.update(node.all_input_nodes)
            elif _has_effect(node, root):
                needed.update(node.all_input_nodes)
                with graph.inserting_after(node):
                    graph.call_function(guards.keep, (node,)).meta[nodes.PLUMBING] = True
        assign_names((node, path, base) for node, (path, base) in self._named.items())


def erase(node: fx.Node) -> None:
    if not torch_private.is_erased(node):
        node.graph.erase_node(node)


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
