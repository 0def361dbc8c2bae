"""Making a tensor and its copy behave as the one tensor that they are in eager.

An eager hook that replaces nothing passes on the tensor itself. ``capture`` and ``export`` have
to pass on a copy, so a change in place to either of the two must be repeated on the other.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from fxhooks.errors import HookError
from fxhooks.objects.equality import identical
from fxhooks.objects.nesting import tensors_in
from fxhooks.recording.copies import version_of
from fxhooks.recording.transforms import layers

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_EXPORTS = frozenset({Tensor.numpy, Tensor.__array__, Tensor.__dlpack__})
_C_FUNCTIONS = {type(each) for each in (torch.add, Tensor.add, _SET_DATA, object.__init__)}
# The names of PyTorch's functions that write to an argument: add_, __iadd__, __setitem__, and those
# that update running statistics or renormalize a table
_WRITERS = re.compile(r"[^_]_$|^__(i|set)|(batch|instance)_norm|embedding")


@dataclass(eq=False)
class Link:
    """A tensor and its copy."""

    original: Tensor
    copy: Tensor

    def carry(self, changed: Tensor, other: Tensor) -> None:
        """Bring ``other`` up to date with ``changed``. One is the original, one the copy."""
        raise NotImplementedError

    def reshape(self, other: Tensor, operation: Callable[[Tensor], object]) -> None:
        """Repeat on ``other`` an operation that has changed a shape, such as ``unsqueeze_``."""
        operation(other)


class Aliases(TorchFunctionMode):
    """While active, repeats each in-place change of a tensor on the tensors linked to it.

    Between operations, the two tensors of each link hold the same values::

        y = fc(x)
        z = identity(y)  # in eager z is y; with a hook that passes on a copy, the two are linked
        z.mul_(2)        # z's version counter moves, so y is given z's new values

    A change is found by comparing the operands' version counters round each operation. Links are
    indexed by memory, so that a write through a view finds them too.
    """

    def __init__(self) -> None:
        super().__init__()
        self._new: list[Link] = []  # most models write nothing, so links are indexed when needed
        self._links: dict[object, list[tuple[Link, Tensor, Tensor]]] = defaultdict(list)
        self._exported: set[object] = set()  # the memory that another library was given

    def require_alike(self, links: Sequence[Link]) -> None:
        """Raise if another library has written to one tensor of a link, and so not to the other."""
        for link in links if self._exported else ():
            is_exported = not self._exported.isdisjoint(map(memory_of, (link.original, link.copy)))
            if is_exported and not identical(link.original, link.copy):
                raise HookError(
                    "A recorded tensor was written to from outside PyTorch's operators, as by "
                    "NumPy, and grads=True cannot follow that. Write to a clone of the tensor."
                )

    def add(self, link: Link) -> None:
        self._new.append(link)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        # Dynamo compiles the branches of torch.cond, which change nothing.
        if is_dynamo_compiling() or self.ignores(func, kwargs):
            return func(*args, **kwargs)
        if func in _EXPORTS:
            self._exported.add(memory_of(args[0]))
        if func == _SET_DATA:
            self._set_data(*args)
            return None
        operands = tensors_in((*args, *kwargs.values()))
        counts = list(map(_changes, operands))
        result = func(*args, **kwargs)
        changed = [each for each, n in zip(operands, counts, strict=True) if _changes(each) != n]
        self.note_call(operands, changed, result)
        for tensor in changed:
            self._spread(tensor, lambda other: func(other, *args[1:], **kwargs))
        return result

    def ignores(self, func: Callable[..., object], kwargs: dict[str, object]) -> bool:
        """Whether a call surely writes nothing."""
        return _only_reads(func) and not (kwargs and ("out" in kwargs or kwargs.get("inplace")))

    def note_call(self, operands: list[Tensor], changed: list[Tensor], result: object) -> None:
        """Called after each operation that is not ignored."""

    def _links_of(self, memory: object) -> list[tuple[Link, Tensor, Tensor]]:
        """Each link that has a tensor in this memory, with that tensor and then the other."""
        for link in self._new:
            for one, other in ((link.original, link.copy), (link.copy, link.original)):
                self._links[memory_of(one)].append((link, one, other))
        self._new.clear()
        return self._links.get(memory, [])

    def _set_data(self, tensor: Tensor, data: Tensor) -> None:
        """``tensor.data = data``, which PyTorch does not count as a change."""
        memory = memory_of(tensor)
        others = [other for _, one, other in self._links_of(memory) if one is tensor]
        tensor.data = data
        for other in others:
            if not other.is_set_to(data):
                self._set_data(other, data)

    def _spread(self, tensor: Tensor, operation: Callable[[Tensor], object]) -> None:
        """Carry a change to all that is linked to ``tensor``, directly or not."""
        pending = [memory_of(tensor)]
        up_to_date = set(pending)
        while pending:
            for link, changed, other in self._links_of(pending.pop()):
                if memory_of(other) in up_to_date:
                    continue
                if changed.shape == other.shape:
                    link.carry(changed, other)
                else:
                    link.reshape(other, operation)
                up_to_date.add(memory_of(other))
                pending.append(memory_of(other))


@functools.lru_cache(maxsize=1024)
def _only_reads(func: Callable[..., object]) -> bool:
    """The names of PyTorch's own functions show that."""
    is_pytorchs = type(func) in _C_FUNCTIONS or func.__module__ == "torch.nn.functional"
    return is_pytorchs and func not in _EXPORTS and not _WRITERS.search(func.__name__)


def memory_of(tensor: Tensor) -> object:
    """A key that a tensor shares with its views."""
    try:
        return StorageWeakRef(layers(tensor)[-1].untyped_storage())
    except (RuntimeError, NotImplementedError):  # a sparse tensor has no single storage
        return id(tensor)


def _changes(tensor: Tensor) -> int:
    return version_of(layers(tensor)[-1])
