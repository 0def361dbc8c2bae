"""The ways out of generated code before its end: a miss and an error.

A *miss* is a guard that fails, or a hook that has changed something the graph took as fixed. The
code then returns a ``Stop`` with its live values, from which another graph can carry on. After an
*error*, the module calls and regions that are open are ended, as eager's frames would end them,
and the exception is told which line of the model it comes from.
"""

import dataclasses
import importlib
import sys
from collections.abc import Mapping
from typing import Any

from torch import fx
from torch.compiler import is_dynamo_compiling

from fxhooks import shims
from fxhooks.errors import FxHooksError, GuardError, describe_path
from fxhooks.ir import guards, modes, node_ids, nodes

Opened = shims.Call | modes.OpenMode | None  # what a slot of generated code holds
Handlers = tuple[tuple[str, str], ...]  # as in ``nodes.HANDLERS``
# What a line of generated code runs: a node, or a compiled segment whose nodes have these handlers
Origin = fx.Node | Handlers


class Point:
    """A guard or shim at which code may miss. It is plain data, which Dynamo can follow.

    Args:
        slots: the variables of the open calls and regions, innermost first.
        live: the variable of each node whose value is there at this point.

    Attributes:
        branch: the node id from which another graph may differ.
        message: for a guard, the message of its error; ``None`` for a shim.
    """

    def __init__(
        self, node: fx.Node, position: int, slots: list[str], live: Mapping[fx.Node, str]
    ) -> None:
        self.node, self.position, self.slots = node, position, slots
        self.id, self.branch = node_ids.id_of(node) or node_ids.NO_ID, node_ids.branch_at(node)
        self.is_leave = nodes.finishes_call(node)
        self.message = str(node.args[1]) if node.target is guards.guard else None
        self.held = [(key, name) for each, name in live.items() if (key := node_ids.id_of(each))]

    def stop(self, frame: Mapping[str, Any]) -> "Stop":
        """Called with the local variables of the code that has missed here."""
        values = {key: frame[name] for key, name in self.held}
        return Stop(self, values, [frame[slot] for slot in self.slots])


@dataclasses.dataclass
class Stop:
    """A run that has missed at ``point``, with its module calls and regions still open.

    Attributes:
        opened: innermost first. At a shim, the first is the call whose hooks have made the change.
    """

    point: Point
    values: dict[node_ids.NodeId, object]
    opened: list[Any]

    def error(self) -> FxHooksError:
        """The error to raise if no continuation can take over."""
        message = self.point.message
        return self.opened[0].refusal() if message is None else GuardError(message)

    def assumption(self) -> str:
        """The assumption that has failed here, in words."""
        if self.point.message is None:
            return f"this does not happen: {self.opened[0].change}"
        return f"this guard holds: {self.point.message.partition('. Trace ')[0]}"

    def before_branch(self) -> dict[node_ids.NodeId, object]:
        """The values that another graph shares with this one."""
        return {key: value for key, value in self.values.items() if key < self.point.branch}

    def outcome(self) -> object:
        """At a shim, the arguments or the output as the hooks left them. At a guard, ``None``."""
        if self.point.message is not None or self.point.is_leave:
            return self.values.get(self.point.id)
        return self.opened[0].args, self.opened[0].kwargs


def unwind(error: BaseException, *opened: Opened) -> None:
    """End calls and regions in this order. As with nested ``with``, all end even if one raises."""
    for index, each in enumerate(opened):
        try:
            if each is not None:
                each.unwind(error)
        except BaseException as later:
            unwind(later, *opened[index + 1 :])
            raise


def fail(error: BaseException, origins: Mapping[int, Origin | None], *opened: Opened) -> None:
    """End open calls and regions, note the node that raised, and run the model's handlers.

    The ``except`` clause of generated code calls this, so the traceback starts at the failed line.

    Args:
        origins: what each line of that code runs, by the line's number.
    """
    unwind(error, *opened)
    # Dynamo's exceptions have no traceback.
    if is_dynamo_compiling() or not isinstance(error, Exception) or not error.__traceback__:
        return
    node = origins.get(error.__traceback__.tb_lineno)
    if not isinstance(node, fx.Node):
        return _run_handlers(error, node or ())
    path = nodes.entered_path(nodes.start_of(node)) or nodes.innermost_module(node)
    module = describe_path(str(node.target) if node.op == "call_module" else path)
    lines = f":\n{node.stack_trace.rstrip()}" if node.stack_trace else "."
    _add_note(error, f"Raised in {module}, at node {node.name!r} of its traced graph{lines}")
    _run_handlers(error, node.meta.get(nodes.HANDLERS, ()))


def _run_handlers(error: Exception, handlers: Handlers) -> None:
    """Raise what the model's ``except`` clauses make of ``error``. The innermost comes last.

    Each is the name of a Python module, and a ``try`` statement whose body raises ``__error__``.
    """
    for module, statement in handlers[-1:]:
        try:
            exec(statement, {**vars(importlib.import_module(module)), "__error__": error})
        except Exception as raised:
            _run_handlers(raised, handlers[:-1])
            raise


def _add_note(error: Exception, note: str) -> None:
    """``add_note``, which Python 3.10 lacks. Its tracebacks print a cause, but no notes."""
    earlier = getattr(error, "__notes__", [])
    if note not in earlier:
        vars(error)["__notes__"] = [*earlier, note]  # a copied exception shares the old list
    if sys.version_info < (3, 11) and error.__cause__ is None and error.__context__ is None:
        error.__cause__ = FxHooksError(note)
