"""The graph under construction: adding nodes, and tidying up at the end.

Each node gets an id, its *serial*, in ``meta[nodes.SERIAL]``: the number of nodes that the pass had
made before it. An id is never used again, even if its node is rolled back or dropped. Take::

    y = x.sin()
    return y.cos() if x.shape[0] > 1 else -y

    id   first graph          continuation, traced when a batch of one misses the guard
    0    x                    x
    1    sin                  sin             These are replayed, and are not run again. The
    2    x.shape              x.shape         stopped graph hands over {0: x, 1: y, ...}: the values
    3    shape[0]             shape[0]        that the model's code still held, by id.
    4    shape[0] > 1         shape[0] > 1
    5    guard                not             The decision began when 5 was the next id, so that is
    6    cos                  guard           the guard's ``meta[nodes.BRANCH]``. From there on, an
    7    output               neg             id means different nodes in the two graphs.

A replay runs the same code with the same answers, failed attempts included, so the ids before a
branch agree. A node's position or name would not: each graph drops other unused nodes at its end.
To find one operation in graphs that share no prefix, as hooks must, there is ``nodes.Place``.

A node that is added to a finished graph has no serial. ``ir/node_ids.py`` says how it gets an id.
"""

import functools
import itertools
import operator
import sys
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from types import CodeType, FrameType
from typing import Any, NoReturn

from torch import fx, nn

from fxhooks.codegen.retracing import mark_wrapped
from fxhooks.compat import fx_internals
from fxhooks.ir import effects, guards, modes, nodes
from fxhooks.ir.torchvision_names import assign_names
from fxhooks.objects import structures
from fxhooks.tracing.cpython import frames
from fxhooks.tracing.examples.metadata import describe_example
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.journal import Journal
from fxhooks.tracing.options import Until
from fxhooks.tracing.session import Session
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.liveness import Liveness
from fxhooks.tracing.values.proxies import RecorderOfProxies, Value

_EFFECTS = (
    *nodes.OPENERS,
    *nodes.CLOSERS,
    guards.guard,
    structures.refill,
    structures.amend,
    structures.throw,
    modes.switch_grad,
)


# A Llama of 126 layers has under 30,000 nodes. A trace must reach the limit, and say so, well
# before time or memory run out: each node takes about 3 kB and a third of a millisecond.
MAX_NODES = 100_000


class TooLarge(BaseException):
    """The pass has made ``MAX_NODES`` nodes. This ends the trace, and no attempt catches it."""


class Finished(BaseException):
    """Unwinds the model's code once the graph has its last needed node."""


class GraphBuilder:
    """Adds all nodes of a pass to the tracer's graph, each through the journal.

    Attributes:
        serial: the id of the next node. It grows, except where a replay skips to a logged id.
        liveness: which values the model's code holds, and so a continuation may need.
        droppable: the nodes that ``finish`` erases, unless something uses them.
        branches_on_data: whether a guard has been made from the contents of an example.
    """

    recording: RecorderOfProxies  # set by the recorder, which is built on this

    def __init__(
        self, tracer: fx.Tracer, session: Session, journal: Journal, until: Until | None
    ) -> None:
        self.tracer = tracer
        self.session = session
        self.journal = journal
        self.liveness = Liveness(lambda: self.serial)
        self._until = until  # accepts the last node that is needed, as an extractor's last feature
        self._finished_at: int | None = None
        self._has_all = False
        self.branches_on_data = False
        self._held: list[Value] = []
        self.droppable: set[fx.Node] = set()
        # The module of each node that has a name, and that name if it is not the node's own
        self._named: dict[fx.Node, tuple[str, str | None]] = {}

    @property
    def serial(self) -> int:
        return self.session.serial

    def add(
        self,
        op: str,
        target: Any,
        args: Any = (),
        kwargs: Any = None,
        name: str | None = None,
        annotation: object = None,
    ) -> fx.Node:
        if self.serial == MAX_NODES:
            raise TooLarge(frames.here())
        node = self.tracer.create_node(op, target, args, kwargs or {}, name, annotation)
        node.meta[nodes.SERIAL] = self.serial
        self.session.serial += 1
        if self.session.call.stack:
            node.meta["nn_module_stack"] = self.session.call.stack
        self.journal.on_rollback(partial(erase, node))
        return node

    def place(self, node: fx.Node, operation: str) -> None:
        """Note which operation of the model a node is, in terms that hold in every graph."""
        call = self.session.call
        running = [] if node.op == "placeholder" else frames.of_the_model()
        chain: list[object] = [operation]
        for frame in running:
            code = frame.f_code
            chain.append((code.co_name, (frame.f_lineno or 0) - code.co_firstlineno))
            if call.body and code is call.body[-1]:  # its decorators may reach it in several ways
                break
        key = tuple(reversed(chain))
        turn = call.turns.get(key, 0)
        self.journal.set(call.turns, key, turn + 1)
        node.meta[nodes.PLACE] = nodes.Place(call.path, call.count, key, turn)
        own = map(is_in_address, running)
        if (own_lines := tuple(itertools.compress(chain[1:], own))[::-1]) != key[:-1]:
            node.meta[nodes.LINES] = own_lines
        # The end of a module has no line of its own, so it gets that of the call.
        lines = running or ([] if node.op == "placeholder" else frames.all_running())
        source = next(filter(frames.is_the_models, lines), running[0] if running else None)
        if source is not None:
            node.meta[nodes.SOURCE] = source.f_code.co_filename, source.f_lineno
            node.stack_trace = stack_trace(call.stack_trace, running)
        if self._until is not None and not self._has_all and self._until(node):
            self._has_all = True
            self.journal.on_rollback(partial(setattr, self, "_has_all", False))

    def stop_if_finished(self) -> None:
        """End the trace if its last needed node is there. Guards and calls of modules ask this."""
        if self._has_all and not self.session.is_over:
            self.stop()

    def stop(self) -> NoReturn:
        """End the graph here by raising ``Finished``. Open calls get no closing shim."""
        self._has_all, self._finished_at = True, self._finished_at or self.serial
        raise Finished

    def end_early(self) -> None:
        """Erase the nodes that ``finally`` blocks recorded after ``stop``, and add the output."""
        for node in reversed(self.tracer.graph.nodes):
            if node.meta[nodes.SERIAL] >= (self._finished_at or self.serial):
                erase(node)
        self.add("output", "output", (None,))

    def helper(self, target: Callable[..., object], *args: object) -> fx.Node:
        """A node that the model did not write. It is dropped if nothing comes to use it."""
        return self._mark(self.add("call_function", target, args))

    def helper_method(self, name: str, owner: object, *args: object) -> fx.Node:
        return self._mark(self.add("call_method", name, (owner, *args)))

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
        proxy = Value(node, self.tracer, self.recording, known)
        self.liveness.add(proxy)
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

    def name(self, node: fx.Node, base: str | None = None) -> None:
        """Give a node one of the feature extractor's names, which also keeps it in the graph."""
        self.journal.set_default(self._named, node, (self.session.call.path, base))

    def names_since(self, serial: int) -> list[tuple[fx.Node, str, str | None]]:
        """The named nodes from ``serial`` on, each with its module's path and its base name."""
        newest_first = reversed(self._named.items())
        recent = itertools.takewhile(
            lambda each: each[0].meta[nodes.SERIAL] >= serial, newest_first
        )
        return [(node, path, base) for node, (path, base) in recent][::-1]

    def name_attributes(self, used: Iterable[Value]) -> None:
        for proxy in used:
            for node in proxy.fx_known.unnamed:
                self.name(node)

    def finish(self, root: nn.Module) -> None:
        """Drop unused helpers, and give a user to each node that only matters for its effect."""
        graph = self.tracer.graph
        needed: set[fx.Node] = set()
        self.liveness.mark_held(graph)
        for node in reversed(graph.nodes):
            is_wanted = node.users or node in self._named or nodes.HELD in node.meta
            if not is_wanted and node in self.droppable:
                graph.erase_node(node)
            elif node in needed or node.op == "output" or nodes.target_in(node, _EFFECTS):
                needed.update(node.all_input_nodes)
            elif _has_effect(node, root):
                needed.update(node.all_input_nodes)
                with graph.inserting_after(node):
                    graph.call_function(guards.keep, (node,)).meta[nodes.PLUMBING] = True
        assign_names(self.names_since(0))


def stack_trace(callers: str, running: list[FrameType]) -> str:
    """The text ``callers``, and then the model's lines among ``running``, as in a traceback.

    ``running`` starts with the innermost frame. Equal texts share their memory.
    """
    own = filter(frames.is_the_models, reversed(running))
    lines = (_line(each.f_code.co_filename, each.f_lineno, each.f_code) for each in own)
    return sys.intern(callers + "".join(lines))


@functools.lru_cache(maxsize=4096)
def _line(filename: str, number: int, code: CodeType) -> str:
    # The code is part of the key because a file may be edited and imported again.
    return traceback.format_list([(filename, number, code.co_name, None)])[0]


def is_in_address(frame: FrameType) -> bool:
    """Whether a frame is the model's, or in a Python library of PyTorch's that acts as its helper.

    The other frames only dispatch an operation, and differ between proxies and tensors.
    """
    libraries = ("torch.distributions", "torch.nn.utils")
    return frames.is_the_models(frame) or frame.f_globals.get("__name__", "").startswith(libraries)


def erase(node: fx.Node) -> None:
    if not fx_internals.is_erased(node):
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
