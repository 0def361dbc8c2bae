"""Keeping a tapped tensor and its original in step.

A tap returns a copy, where an eager hook that replaces nothing passes on the tensor itself. So a
change in place to one of the two has to reach the other, unless a hook replaced the tensor.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from fxhooks.nesting import leaves
from fxhooks.torch_private import mutation_count


@dataclass(eq=False)
class Link:
    """A tensor, the copy that a tap made of it, and a run-time flag: no hook replaced it."""

    source: torch.Tensor
    copy: torch.Tensor
    kept: torch.Tensor
    time: int
    counts: tuple[int, int] = (0, 0)

    def note_counts(self) -> None:
        self.counts = (mutation_count(self.source), mutation_count(self.copy))

    def synchronize(self) -> bool:
        """Carry a change across, and say whether there was one."""
        if mutation_count(self.source) != self.counts[0]:
            self.copy.copy_(torch.where(self.kept, self.source, self.copy))
        elif mutation_count(self.copy) != self.counts[1]:
            self.source.copy_(torch.where(self.kept, self.copy, self.source))
        else:
            return False
        self.note_counts()
        return True


class Aliases(TorchFunctionMode):
    """Follows the operations of one trace. The compiler drops the copies that nothing reads."""

    def __init__(self) -> None:
        super().__init__()
        self._links: list[Link] = []
        self._last_read: dict[StorageWeakRef, int] = {}
        self._time = 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # A branch of torch.cond, which changes nothing.
            return func(*args, **(kwargs or {}))
        operands = tensors_in((args, kwargs))
        before = [mutation_count(operand) for operand in operands]
        result = func(*args, **(kwargs or {}))
        changed = before != [mutation_count(operand) for operand in operands]
        if changed or tensors_in(result):  # Asking for a shape reads no values.
            self.note_reads(operands)
        while changed:
            changed = any([link.synchronize() for link in self._links])  # noqa: C419
        return result

    def note_reads(self, tensors: Iterable[torch.Tensor]) -> None:
        self._time += 1
        for tensor in tensors:
            self._last_read[_memory(tensor)] = self._time

    def link(
        self,
        sources: Sequence[torch.Tensor],
        copies: Sequence[torch.Tensor],
        kept: Sequence[torch.Tensor],
    ) -> list[Link]:
        links = [Link(*each, self._time) for each in zip(sources, copies, kept, strict=True)]
        for link in links:
            link.note_counts()
        self._links += links
        return links

    def is_shared(self, link: Link) -> bool:
        """Whether eager would read this tensor's memory after the tap, other than by the copy."""
        earlier = [each for each in self._links if each.time <= link.time and each is not link]
        memory = _memory(link.source)
        for each in reversed(earlier):
            if _memory(each.copy) == memory:
                memory = _memory(each.source)
        family = {memory}
        for each in earlier:
            if _memory(each.source) in family:
                family.add(_memory(each.copy))
        return any(self._last_read.get(member, 0) > link.time for member in family)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors of a nest, depth first."""
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def tensors_by_place(value: Any) -> dict[tuple[Any, ...], torch.Tensor]:
    return {place: leaf for place, leaf in leaves(value) if isinstance(leaf, torch.Tensor)}


def _memory(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
