"""Making a tapped copy and its original behave as the one tensor that they are in eager."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fxhooks.nesting import leaves
from fxhooks.recording.transforms import layers

_OPERATORS = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow")
_ASSIGNMENTS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
_KEEP_VALUES = {"requires_grad_", "detach_", "share_memory_", "rename_"}


class Aliases(TorchFunctionMode):
    """While active, repeats each in-place change of a tensor on the tensors linked to it."""

    def __init__(self) -> None:
        super().__init__()
        # By the memory of a source: (source, target, what is added on the way).
        self._links: dict[int, list[tuple[torch.Tensor, torch.Tensor, Any]]] = defaultdict(list)

    def link(self, original: torch.Tensor, copy: torch.Tensor, zero: torch.Tensor) -> None:
        """Declare that ``copy`` is ``original + zero``."""
        if _memory(original):
            self._links[_memory(original)].append((original, copy, zero))
            self._links[_memory(copy)].append((copy, original, None))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        for tensor in _written(func, args, kwargs):
            self._spread(_memory(tensor))
        return result

    def _spread(self, memory: int) -> None:
        pending, current = [memory], {memory}
        while pending:
            for source, target, zero in self._links.get(pending.pop(), ()):
                if _memory(target) not in current and source.shape == target.shape:
                    target.copy_(source if zero is None else source + zero)
                    current.add(_memory(target))
                    pending.append(_memory(target))


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    name = getattr(func, "__name__", "").partition(".")[0]  # as in aten's "add_.Tensor"
    by_name = name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES
    in_place = by_name or name in _ASSIGNMENTS or kwargs.get("inplace")
    written = (*args, *kwargs.values())[:1] if in_place else kwargs.get("out")
    return (each for _, each in leaves(written) if isinstance(each, torch.Tensor))


def _memory(tensor: torch.Tensor) -> int:
    """An address that a tensor shares with its views; 0 if it has no memory of its own."""
    try:
        return layers(tensor)[-1].untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return 0
