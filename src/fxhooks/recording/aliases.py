"""Making a tensor and its copy behave as the one tensor that they are in eager.

An eager hook that replaces nothing passes on the tensor itself. ``capture`` and ``export`` have
to pass on a copy, so a change in place to either of the two must be repeated on the other.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from fxhooks.nesting import tensors_in
from fxhooks.recording.copies import version_of
from fxhooks.recording.transforms import layers


@dataclass(eq=False)
class Link:
    """A tensor and its copy."""

    original: torch.Tensor
    copy: torch.Tensor

    def carry(self, changed: torch.Tensor, other: torch.Tensor) -> None:
        """Bring ``other`` up to date with ``changed``. One is the original, one the copy."""
        raise NotImplementedError

    def reshape(self, other: torch.Tensor, operation: Callable[[torch.Tensor], object]) -> None:
        """Repeat on ``other`` an operation that has changed a shape, such as ``unsqueeze_``."""
        operation(other)


class Aliases(TorchFunctionMode):
    """While active, repeats each in-place change of a tensor on the tensors linked to it."""

    def __init__(self) -> None:
        super().__init__()
        self._links: dict[object, list[tuple[Link, torch.Tensor, torch.Tensor]]] = defaultdict(list)

    def add(self, link: Link) -> None:
        for one, other in ((link.original, link.copy), (link.copy, link.original)):
            self._links[memory_of(one)].append((link, one, other))

    def note_reads(self, tensors: Sequence[torch.Tensor]) -> None:
        """Called with the operands of each operation that reads values."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if torch.compiler.is_dynamo_compiling():  # A branch of torch.cond, which changes nothing.
            return func(*args, **(kwargs or {}))
        operands = tensors_in((args, kwargs))
        counts = [_changes(operand) for operand in operands]
        result = func(*args, **(kwargs or {}))
        changed = [each for each, n in zip(operands, counts, strict=True) if _changes(each) != n]
        if changed or tensors_in(result):  # Asking for a shape reads no values.
            self.note_reads(operands)
        for tensor in changed:
            self._spread(tensor, lambda other: func(other, *args[1:], **(kwargs or {})))
        return result

    def _spread(self, tensor: torch.Tensor, operation: Callable[[torch.Tensor], object]) -> None:
        """Carry a change to all that is linked to ``tensor``, directly or not."""
        pending = [memory_of(tensor)]
        up_to_date = set(pending)
        while pending:
            for link, changed, other in self._links.get(pending.pop(), ()):
                if memory_of(other) in up_to_date:
                    continue
                if changed.shape == other.shape:
                    link.carry(changed, other)
                else:
                    link.reshape(other, operation)
                up_to_date.add(memory_of(other))
                pending.append(memory_of(other))


def memory_of(tensor: torch.Tensor) -> object:
    """A key that a tensor shares with its views."""
    try:
        return StorageWeakRef(layers(tensor)[-1].untyped_storage())
    except (RuntimeError, NotImplementedError):  # a sparse tensor has no single storage
        return id(tensor)


def _changes(tensor: torch.Tensor) -> int:
    return version_of(layers(tensor)[-1])
