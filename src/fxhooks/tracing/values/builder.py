"""The graph under construction: adding nodes, and tidying up at the end.

Each node gets a *serial*, in ``meta[nodes.SERIAL]``: the number of nodes that the pass had made
before it. A serial is never used again, even if its node is rolled back or dropped. Take::

    y = x.sin()
    return y.cos() if x.shape[0] > 1 else -y

    #    first graph          continuation, traced when a batch of one misses the guard
    0    x                    x
    1    sin                  sin             These are replayed, and are not run again. The
    2    x.shape              x.shape         stopped graph hands over {0: x, 1: y, ...}: the values
    3    shape[0]             shape[0]        that the model's code still held.
    4    shape[0] > 1         shape[0] > 1
    5    guard                not             The decision began when 5 came next, so that is
    6    cos                  guard           the guard's ``meta[nodes.BRANCH]``. From there on, a
    7    output               neg             serial means different nodes in the two graphs.

The model's code held ``x`` and ``y`` at the guard, so both have ``meta[nodes.HELD]``. The first
graph has no use for ``x`` after node 2, but keeps it, since a continuation might.

A replay runs the same code with the same answers, failed attempts included, so the serials before a
branch agree. A node's position or name would not: each graph drops other unused nodes at its end.
To find one operation in graphs that share no prefix, as hooks must, there is ``nodes.Place``.

Values are handed over by *node id*, a tuple made from the serial. A node that is added to a
finished graph has no serial, unless it replaces another. ``ir/node_ids.py`` says how it gets an id.
"""

import operator
from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn

from torch import fx

from fxhooks.codegen.retracing import mark_wrapped
from fxhooks.compat import fx_internals
from fxhooks.ir import effects, guards, modes, nodes
from fxhooks.ir.torchvision_names import assign_names
from fxhooks.objects import structures
from fxhooks.tracing.cpython import frames
from fxhooks.tracing.examples.metadata import describe_example
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.lines import Line, stack_trace
from fxhooks.tracing.session import Session, SessionClient
from fxhooks.tracing.values.branching import Branching
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.proxies import RecorderOfProxies, Value

# The targets of plumbing nodes that stay though unused, by id: a target need not be hashable.
_EFFECTS = {*map(id, (*nodes.OPENERS, *nodes.CLOSERS, guards.guard, modes.switch_grad))}
_EFFECTS |= {*map(id, (structures.refill, structures.amend, structures.throw))}

# A Llama of 126 layers has under 30,000 nodes. A trace must reach the limit, and say so, well
# before time or memory run out: each node takes about 3 kB and a third of a millisecond.
MAX_NODES = 100_000


class TooLarge(BaseException):
    """The pass has made ``MAX_NODES`` nodes. This ends the trace, and no attempt catches it."""


class Finished(BaseException):
    """Unwinds the model's code once the graph has its last needed node."""


class GraphBuilder(SessionClient):
    """Adds all nodes of a pass to the tracer's graph, each through the journal.

    Attributes:
        droppable: the nodes that ``finish`` erases, unless something uses them.
        named: the nodes that get one of the feature extractor's names, each with its module's
            path, and with the name's stem if that is not the node's own.
    """

    def __init__(self, session: Session, tracer: fx.Tracer, recording: RecorderOfProxies) -> None:
        super().__init__(session)
        self.tracer, self.recording = tracer, recording
        self.branching = Branching(session, tracer.graph)
        self.droppable: set[fx.Node] = set()
        self.named: dict[fx.Node, tuple[str, str | None]] = {}
        self._held: list[Value] = []
        self._has_all = False  # `Options.until` has accepted a node, or `stop` has been called
        self._finished_at = 0

    def add(self, op: str, target: Any, args: Any = (), kwargs: Any = None, *more: Any) -> fx.Node:
        """``more`` holds the node's name and type, as ``create_node`` takes them."""
        session = self.session
        if session.serial == MAX_NODES:
            raise TooLarge(f"it makes more than {MAX_NODES:,} nodes, at {frames.here()}")
        node = self.tracer.create_node(op, target, args, kwargs or {}, *more)
        node.meta[nodes.SERIAL] = session.serial
        session.serial += 1
        if session.call.stack:
            node.meta["nn_module_stack"] = session.call.stack
        self.journal.on_rollback(partial(erase, node))
        return node

    def helper(self, target: Any, *args: object) -> fx.Node:
        """Add a plumbing node. ``finish`` drops it if it is unused, unless it is in ``_EFFECTS``.

        ``target`` is a function, the name of a method, or with no ``args`` an attribute's path.
        """
        op = "call_function" if callable(target) else "call_method" if args else "get_attr"
        node = self.add(op, target, args)
        node.meta[nodes.PLUMBING] = True
        if id(target) in _EFFECTS:
            mark_wrapped(node)  # split_module hands it to stock code generation
        else:
            self.droppable.add(node)
        return node

    def constant(self, value: object) -> fx.Node:
        return self.helper(nodes.Constant(value))

    def place(self, node: fx.Node, operation: str, lines: list[Line]) -> None:
        """Note which operation of the model a node is, in terms that hold in every graph.

        ``lines`` are those that the running module's call is at, innermost first.
        """
        call = self.session.call
        # The decorators of a `forward` may reach it in several ways, so they do not count.
        ends = (n for n, line in enumerate(lines, 1) if call.body and line.code is call.body[-1])
        own = lines[: next(ends, None)][::-1]
        chain = (*[line.position for line in own], operation)
        turn = call.turns.get(chain, 0)
        self.journal.set(call.turns, chain, turn + 1)
        node.meta[nodes.PLACE] = nodes.Place(call.path, call.count, chain, turn)
        if len(address := [line.position for line in own if line.is_in_address]) < len(own):
            node.meta[nodes.LINES] = tuple(address)
        # The end of a module has no line of its own, so it gets that of the call.
        source = next((line for line in lines if line.text), lines[0] if lines else call.line)
        if source is not None:
            node.meta[nodes.SOURCE] = source.code.co_filename, source.number
            node.stack_trace = stack_trace(call.stack_trace, lines)
        if self.options.until and not self._has_all and self.options.until(node):
            self._has_all = True
            self.journal.on_rollback(partial(setattr, self, "_has_all", False))

    def proxy(self, node: fx.Node, known: Knowledge) -> Value:
        proxy = Value(node, self.tracer, self.recording, known)
        self.branching.liveness.add(proxy)
        if known.is_known:
            describe_example(node, known.value)
        return proxy

    def hold(self, node: fx.Node) -> None:
        """Keep a value for every later guard, though no proxy of the model's stands for it."""
        self._held.append(self.proxy(node, Knowledge()))

    def node_of(self, proxy: Value) -> fx.Node:
        if fx_internals.is_erased(proxy.node) or proxy.fx_recording is not self.recording:
            reason = "it uses a value that another call left behind in Python state"
            self.session.fail(Cause.STATE, reason)
        return proxy.node

    def name(self, node: fx.Node, stem: str | None = None) -> None:
        """Give a node one of the feature extractor's names, which also keeps it in the graph."""
        self.journal.set_default(self.named, node, (self.session.call.path, stem))

    def name_attributes(self, used: Iterable[Value]) -> None:
        for proxy in used:
            for node in proxy.fx_known.unnamed:
                self.name(node)

    def stop_if_finished(self) -> None:
        """End the trace if its last needed node is there. Guards and calls of modules ask this."""
        if self._has_all and not self.session.is_over:
            self.stop()

    def stop(self) -> NoReturn:
        """End the graph here by raising ``Finished``. Open calls get no closing shim."""
        self._has_all, self._finished_at = True, self._finished_at or self.session.serial
        raise Finished

    def finish(self) -> None:
        """Drop unused plumbing, and give a ``keep`` user to each node that has an effect.

        Without a user, FX's dead code elimination would erase such a node.
        """
        graph, needed = self.tracer.graph, set[fx.Node]()
        if self._finished_at:
            for node in reversed(graph.nodes):  # `finally` blocks may have recorded more
                if node.meta[nodes.SERIAL] >= self._finished_at:
                    erase(node)
            self.add("output", "output", (None,))
        self.branching.liveness.mark_held(graph)
        for node in reversed(graph.nodes):
            is_wanted = node.users or node in self.named or nodes.HELD in node.meta
            if not is_wanted and node in self.droppable:
                graph.erase_node(node)
            elif node in needed or node.op == "output" or id(node.target) in _EFFECTS:
                needed.update(node.all_input_nodes)
            elif self._has_effect(node):
                needed.update(node.all_input_nodes)
                with graph.inserting_after(node):
                    graph.call_function(guards.keep, (node,)).meta[nodes.PLUMBING] = True
        assign_names((node, *name) for node, name in self.named.items())

    def _has_effect(self, node: fx.Node) -> bool:
        if node.op in ("placeholder", "get_attr") or node.target is operator.getitem:
            return False
        if node.op == "call_module" or effects.is_random(node) or effects.must_run(node):
            return True
        root = self.tree.root
        return bool(effects.is_opaque(node, root) or effects.written_by(node, root))


def erase(node: fx.Node) -> None:
    if not fx_internals.is_erased(node):
        node.graph.erase_node(node)
