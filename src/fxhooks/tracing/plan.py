"""What earlier passes over a model have learned, for the next pass to do differently."""

import dataclasses
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import NamedTuple

from torch import fx

from fxhooks.ir.node_ids import NodeId
from fxhooks.ir.provenance import Attribute
from fxhooks.objects.nesting import Keys
from fxhooks.tracing.options import Options


@dataclasses.dataclass
class Plan:
    """Decisions that one pass hands to the next, such as "keep this function whole".

    A continuation traces the model again from the start, and must reproduce the nodes that have
    already run. So each entry of ``written``, ``whole`` and ``opaque`` records the first serial at
    which it applies. A plan only grows, and the tracer repeats the pass until ``size`` stays the
    same.
    """

    start: int = 0  # the serial from which new decisions apply: 0, or a continuation's branch
    scheduled: frozenset[Attribute] = frozenset()  # numbers that change between calls
    written: dict[Attribute, int] = dataclasses.field(default_factory=dict)  # read, then changed
    # The root's functions to keep whole, with the reason
    whole: dict[FunctionType, tuple[int, str]] = dataclasses.field(default_factory=dict)
    # By id, what the root's own body calls or enters and the tracer does not understand
    opaque: dict[int, tuple[int, object]] = dataclasses.field(default_factory=dict)
    # Whether the model's code reads each label, by its keys in the arguments. A label is a string
    # or an array that is a proxy until it is read: see `modules/inputs.py`.
    labels: dict[Keys, bool] = dataclasses.field(default_factory=dict)
    pins_numbers: bool = False  # whether `int(size)` in the root gives a constant
    keeps_autograd: bool = False  # whether example values need a graph, as for a backward pass

    def copy(self, start: int) -> "Plan":
        tables = {name: getattr(self, name).copy() for name in ("written", "whole", "opaque")}
        return dataclasses.replace(self, start=start, **tables)

    def note_read(self, labels: Iterable[Keys]) -> bool:
        """Have the next pass give the model these labels with no proxy; say whether that is new."""
        new = [] if self.start else [each for each in labels if not self.labels[each]]
        self.labels.update(dict.fromkeys(new, True))
        return bool(new)

    def size(self) -> int:
        switches = self.pins_numbers, self.keeps_autograd, *self.labels.values()
        return len(self.written) + len(self.whole) + len(self.opaque) + sum(switches)


class Branch(NamedTuple):
    """The point where a continuation leaves its parent graph. Branches sort as they are met."""

    serial: int  # of the next node
    at_guard: bool  # a guard missed there; otherwise a hook changed a constant at a shim


class Replay(NamedTuple):
    """All that is needed to make a trace, or to repeat one.

    Attributes:
        answers: the log of the trace to repeat; ``None`` for a new trace.
        branches: where to take over a call's values, in order. A continuation of a continuation
            has two, and gets the values of the first from the log.
        stopped: the nodes of the graph in which a call waits, at the last branch.
        values: what that call has computed.
    """

    options: Options
    plan: Plan
    answers: list[tuple[int, object]] | None = None
    branches: tuple[Branch, ...] = ()
    stopped: Iterable[fx.Node] = ()
    values: Mapping[NodeId, object] = {}
