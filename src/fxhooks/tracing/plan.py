"""What earlier passes over a model have learned, for the next pass to do differently."""

import dataclasses
from collections.abc import Iterable
from types import FunctionType

from fxhooks.ir.provenance import Attribute
from fxhooks.objects.nesting import Keys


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
    # By place, the texts and arrays in the arguments, and whether the model's code reads them
    labels: dict[Keys, bool] = dataclasses.field(default_factory=dict)
    pins_numbers: bool = False  # whether `int(size)` in the root gives a constant
    keeps_autograd: bool = False  # whether example values need a graph, as for a backward pass

    def copy(self, start: int) -> "Plan":
        return dataclasses.replace(
            self,
            start=start,
            written=dict(self.written),
            whole=dict(self.whole),
            opaque=dict(self.opaque),
        )

    def note_read(self, labels: Iterable[Keys]) -> bool:
        """Have the next pass hand the model these labels themselves; say whether that is new."""
        new = [] if self.start else [each for each in labels if not self.labels[each]]
        self.labels.update(dict.fromkeys(new, True))
        return bool(new)

    def size(self) -> int:
        switches = self.pins_numbers, self.keeps_autograd, *self.labels.values()
        return len(self.written) + len(self.whole) + len(self.opaque) + sum(switches)
