"""The ways out of generated code before its end: a miss and an error.

A *miss* is a guard that fails, or a hook that has changed something the graph took as fixed. The
code raises ``Miss``, catches it itself, and hands its live values to a graph that can carry on.
After an *error*, the module calls and regions that are open are ended, as eager's frames would end
them, and the exception is told which line of the model it comes from.
"""

import dataclasses
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence

from torch import fx, nn
from torch.compiler import is_dynamo_compiling

from fxhooks import shims
from fxhooks.codegen.entry import Values
from fxhooks.errors import FxHooksError, GuardError, describe_path
from fxhooks.ir import guards, modes, node_ids, nodes

Opened = shims.Call | modes.OpenMode | None


class Miss(Exception):
    """Raised and caught within one generated function. It holds the arguments of ``Exits.take``."""


def unwind(error: BaseException, *opened: Opened) -> None:
    """End calls and regions in this order. As with nested ``with``, one that raises spares none."""
    for index, each in enumerate(opened):
        try:
            if each is not None:
                each.unwind(error)
        except BaseException as later:
            unwind(later, *opened[index + 1 :])
            raise


def describe_origin(node: fx.Node) -> str:
    """The module that a node belongs to, and the model's own lines that led to it."""
    if node.op == "call_module":
        path = str(node.target)
    else:
        opener = node.all_input_nodes[0] if node.target is shims.leave else node
        path = nodes.entered_path(opener) or nodes.innermost_module(node)
    where = f"Raised in {describe_path(path)}, at node {node.name!r} of its traced graph"
    return f"{where}:\n{node.stack_trace.rstrip()}" if node.stack_trace else f"{where}."


def _add_note(error: Exception, note: str) -> None:
    """``add_note``, which Python 3.10 lacks. Its tracebacks print a cause, but no notes."""
    earlier = getattr(error, "__notes__", [])
    if note not in earlier:
        vars(error)["__notes__"] = [*earlier, note]  # a copied exception shares the old list
    if sys.version_info < (3, 11) and error.__cause__ is None and error.__context__ is None:
        error.__cause__ = FxHooksError(note)


def _run_handlers(error: Exception, handlers: Sequence[tuple[str, str]]) -> None:
    """Raise what the model's ``except`` clauses make of ``error``. The innermost comes last.

    Each is the name of a Python module, and a ``try`` statement whose body raises ``__error__``.
    """
    for module, statement in handlers[-1:]:
        try:
            exec(statement, {**vars(importlib.import_module(module)), "__error__": error})
        except Exception as raised:
            _run_handlers(raised, handlers[:-1])
            raise


class Point:
    """A guard or shim at which code may stop. It is plain data, which Dynamo can follow.

    Attributes:
        branch: the node id from which another graph may differ.
        message: for a guard, that of its error.
        slots: the variables of the open calls and modes, innermost first.
        held: the node id and the variable of each value that is there at this point.
    """

    def __init__(self, node: fx.Node, position: int, slots: list[str]) -> None:
        self.node, self.position, self.slots = node, position, slots
        self.id = node_ids.id_of(node) or node_ids.NO_ID
        self.is_leave = node.target is shims.leave
        self.message = str(node.args[1]) if node.target is guards.guard else None
        self.branch = node_ids.branch_at(node)
        self.held: list[tuple[node_ids.NodeId, str]] = []


@dataclasses.dataclass
class Stop:
    """A run that has stopped at ``point``, with its module calls and modes still open."""

    point: Point
    inputs: Values
    values: dict[node_ids.NodeId, object]
    opened: list[Opened]
    call: shims.Call | None  # at a shim, the call whose hooks have changed something

    def error(self) -> FxHooksError:
        """For the user, if no other graph can take over."""
        return GuardError(self.point.message) if self.call is None else self.call.refusal()

    def outcome(self) -> object:
        """What the hooks have made of the values at a shim. At a guard, nothing."""
        if self.call is None or self.point.is_leave:
            return self.values.get(self.point.id)
        return self.call.args, self.call.kwargs

    def give_up(self, error: BaseException) -> BaseException:
        """End the open calls and regions with ``error``, and return it for the caller to raise."""
        unwind(error, *self.opened)
        return error


class Exits:
    """Takes over from one generated function when that has stopped early.

    The writer fills it in while it writes the function, and it does not change afterwards.

    Attributes:
        last_use: for each node, the position after which its variable is cleared.
        points: the places where the function may miss, by the position of their node.
        origins: the node that each line of the function belongs to, by the line's number.
        alive: the nodes whose variables hold a value at the latest point.
        start: the position of the function's first node.
        carry_on: finishes the call in another graph. A plain GraphModule has no other.
    """

    def __init__(self, order: list[fx.Node], variables: Mapping[fx.Node, str]) -> None:
        self.order = order
        self.variables = variables
        self.last_use: dict[fx.Node, int] = {}
        self.points: dict[int, Point] = {}
        self.origins: dict[int, fx.Node | None] = {}
        self.inputs: list[str] | str = []  # a variable for each, or one for all
        self.carried = ""  # the variable that holds what earlier graphs of this call computed
        self.start = 0
        self.carry_on: Callable[[nn.Module, Stop], object] | None = None
        self.alive: list[fx.Node] = []
        self._scanned = 0

    def add(self, position: int, opened: list[fx.Node]) -> None:
        """Note the next point, with the nodes whose calls and modes are open there."""
        node = self.order[position]
        point = Point(node, position, [self.variables[each] for each in reversed(opened)])
        new = self.order[max(self.start, self._scanned) : position]
        alive = (each for each in (*self.alive, *new) if self.last_use[each] >= position)
        self.alive, self._scanned = list(alive), position
        held = [*self.alive, *opened, *([node] if point.is_leave else [])]
        point.held = [(key, self.variables[n]) for n in held if (key := node_ids.id_of(n))]
        self.points[position] = point

    def fail(self, error: BaseException, *opened: Opened) -> None:
        """Called by the function's own handler, so the traceback starts at the line that raised."""
        unwind(error, *opened)
        # Dynamo's exceptions have no traceback.
        if is_dynamo_compiling() or not isinstance(error, Exception) or not error.__traceback__:
            return
        node = self.origins.get(error.__traceback__.tb_lineno)
        if node is not None:
            _add_note(error, describe_origin(node))
            _run_handlers(error, node.meta.get(nodes.HANDLERS, ()))

    def take(
        self, gm: nn.Module, frame: Mapping, position: int, segment: Mapping | None = None
    ) -> object:
        """Finish a call that has missed at ``position``.

        Args:
            frame: the function's local variables.
            segment: those of the compiled segment that has missed, if one has.
        """
        frame = {**frame, **segment} if segment else frame
        point, names = self.points[position], self.inputs
        opened = [frame[slot] for slot in point.slots]
        values = dict(frame[self.carried]) if self.carried else {}
        for serial, variable in point.held:
            values[serial] = frame[variable]
        inputs = frame[names] if isinstance(names, str) else tuple([frame[each] for each in names])
        call = None if point.message is not None else opened[0]
        stop = Stop(point, inputs, values, opened[1:] if point.is_leave else opened, call)
        if self.carry_on is None:
            raise stop.give_up(stop.error())
        return self.carry_on(gm, stop)
