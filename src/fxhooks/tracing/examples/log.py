"""All that a trace has learned from real values, so that it can be repeated without them.

After a guard has missed, the model's code must run again up to that guard. What came before has
already happened, so nothing may be computed again: the log gives the same answers instead.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from fxhooks.objects import structures

Answer = TypeVar("Answer")


class Diverged(BaseException):
    """The model's code did not take the same steps again. The model must not catch this."""


class Log:
    """Each answer that real values gave, in order, with the next node's serial at that time.

    A replay must ask the same questions at the same serials, or it raises ``Diverged``. It stops
    replaying at the last branch, and logs all answers again, for a continuation of its own.
    """

    def __init__(self, serial: Callable[[], int], earlier: list[tuple[int, Any]] | None) -> None:
        self.answers: list[tuple[int, Any]] = []
        self.is_replaying = earlier is not None
        self._earlier = earlier or []
        self._serial = serial

    def ask(
        self, question: Callable[[], Answer], keep: Callable[[Answer], Answer] | None = None
    ) -> Answer:
        """Call ``question`` and log its answer; in a replay, return the logged answer instead.

        Args:
            keep: turns the answer into the form that is logged, as ``sketch`` drops tensors' data.
        """
        if not self.is_replaying:
            answer = question()
            self.answers.append((self._serial(), answer if keep is None else keep(answer)))
            return answer
        index = len(self.answers)
        if index == len(self._earlier) or self._earlier[index][0] != self._serial():
            raise Diverged
        self.answers.append(self._earlier[index])
        return self._earlier[index][1]

    def skip_to(self, position: int) -> None:
        """In a replay, go on as if this many questions had been asked."""
        if self.is_replaying:
            del self.answers[position:]
            self.answers += self._earlier[len(self.answers) : position]


def sketch(value: Answer) -> Answer:
    """A copy of a value with a *blank* for each tensor, so that the log keeps no data alive.

    A blank is an empty tensor on ``meta``. It only shows whether the tensor was a ``Parameter``.
    """
    return structures.copy_with(_sketch_of, value, {})


def is_blank(tensor: torch.Tensor) -> bool:
    return tensor is _sketch_of(tensor)


def _sketch_of(part: object) -> object:
    return _blank(type(part) is nn.Parameter) if isinstance(part, torch.Tensor) else part


@functools.cache
def _blank(is_weight: bool) -> torch.Tensor:
    with torch.inference_mode(False):
        blank = torch.empty(0, device="meta")
        return nn.Parameter(blank) if is_weight else blank
