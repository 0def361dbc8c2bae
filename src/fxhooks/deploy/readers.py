"""Which tapped tensors other code still reads, so that a C++ hook may not change them in place."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fxhooks.objects.nesting import tensors_in
from fxhooks.recording.aliases import Aliases, Link, memory_of


@dataclass(eq=False)
class TapLink(Link):
    """A tensor and the copy that a tap made of it. The compiler drops copies that nothing reads."""

    kept: torch.Tensor  # a run-time flag: no hook replaced the tensor, so the two are still one
    time: int

    def carry(self, changed: torch.Tensor, other: torch.Tensor) -> None:
        other.copy_(torch.where(self.kept, changed, other))


class Readers(Aliases):
    """Also notes when the memory of each tensor was last read."""

    def __init__(self) -> None:
        super().__init__()
        self._taps: list[TapLink] = []
        self._last_read: dict[object, int] = {}
        self._time = 0

    def ignores(self, func: object, kwargs: object) -> bool:
        return False

    def note_call(
        self, operands: list[torch.Tensor], changed: list[torch.Tensor], result: object
    ) -> None:
        if changed or tensors_in(result):  # Asking for a shape reads no values.
            self.note_reads(operands)

    def note_reads(self, tensors: Sequence[torch.Tensor]) -> None:
        self._time += 1
        for tensor in tensors:
            self._last_read[memory_of(tensor)] = self._time

    def link(self, original: torch.Tensor, copy: torch.Tensor, kept: torch.Tensor) -> TapLink:
        link = TapLink(original, copy, kept, self._time)
        self._taps.append(link)
        self.add(link)
        return link

    def is_shared(self, link: TapLink) -> bool:
        """Whether eager would read this tensor's memory after the tap, other than by the copy."""
        earlier = [each for each in self._taps if each.time <= link.time and each is not link]
        memory = memory_of(link.original)
        for each in reversed(earlier):
            if memory_of(each.copy) == memory:
                memory = memory_of(each.original)
        family = {memory}
        for each in earlier:
            if memory_of(each.original) in family:
                family.add(memory_of(each.copy))
        return any(self._last_read.get(member, 0) > link.time for member in family)
