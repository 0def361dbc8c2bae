"""The ways out of generated code before its end: a guard that fails, or a hook that the graph
cannot follow."""

import dataclasses
from collections.abc import Callable, Mapping

from torch import fx, nn

from fxhooks.errors import FxHooksError, GuardError
from fxhooks.runtime import modes, nodes, shims
from fxhooks.runtime.entry import Values

Opened = shims.Call | modes.OpenMode | None
Serial = float  # nodes that are added to a traced graph lie between the tracer's whole numbers


class Miss(Exception):
    """Raised and caught within one generated function. It holds the position of its node."""


def unwind(error: BaseException, *opened: Opened) -> None:
    for each in opened:
        if each is not None:
            each.unwind(error)


@dataclasses.dataclass
class Stop:
    """A run that has stopped at ``point``, with its module calls and modes still open."""

    point: fx.Node
    inputs: Values
    values: dict[Serial, object]
    opened: list[Opened]  # innermost first
    error: FxHooksError  # for the user, if no other graph can take over

    def outcome(self) -> object:
        """What the hooks have made of the values at a shim. At a guard, nothing."""
        value = self.values.get(self.point.meta.get(nodes.SERIAL, -1))
        return (value.args, value.kwargs) if isinstance(value, shims.Call) else value

    def give_up(self, error: BaseException) -> BaseException:
        unwind(error, *self.opened)
        return error


class Exits:
    """Reads the variables of one generated function when it has stopped early.

    Attributes:
        carry_on: finishes the call in another graph. A plain GraphModule has no other.
    """

    def __init__(self, order: list[fx.Node], variables: Mapping[fx.Node, str]) -> None:
        self.order = order
        self.variables = variables
        self.last_use: dict[fx.Node, int] = {}
        self.open_at: dict[int, list[fx.Node]] = {}
        self.inputs: list[str] | str = []  # a variable for each, or one for all
        self.carried = ""  # the variable that holds what earlier graphs of this call computed
        self.start = 0
        self.carry_on: Callable[[nn.Module, Stop], object] | None = None
        self._held: dict[int, list[tuple[Serial, str]]] = {}

    def take(self, gm: nn.Module, position: int, frame: Mapping[str, object]) -> object:
        stop = self._stop(position, frame)
        if self.carry_on is None:
            raise stop.give_up(stop.error)
        return self.carry_on(gm, stop)

    def _stop(self, position: int, frame: Mapping) -> Stop:
        point = self.order[position]
        opened = [frame[self.variables[node]] for node in reversed(self.open_at[position])]
        if point.target is shims.enter or point.target is shims.leave:
            error: FxHooksError = opened[0].refusal()
        else:
            error = GuardError(point.args[1])
        if point.target is shims.leave:
            opened.pop(0)
        if position not in self._held:
            self._held[position] = self._find_held(position)
        values = dict(frame.get(self.carried, ()))
        for serial, variable in self._held[position]:
            values[serial] = frame[variable]
        names = self.inputs
        inputs = frame[names] if isinstance(names, str) else tuple(frame[each] for each in names)
        return Stop(point, inputs, values, opened, error)

    def _find_held(self, position: int) -> list[tuple[Serial, str]]:
        held = [
            node for node in self.order[self.start : position] if self.last_use[node] >= position
        ]
        held += self.open_at[position]
        if self.order[position].target is shims.leave:
            held.append(self.order[position])
        numbered = (node for node in held if nodes.SERIAL in node.meta)
        return [(node.meta[nodes.SERIAL], self.variables[node]) for node in numbered]
