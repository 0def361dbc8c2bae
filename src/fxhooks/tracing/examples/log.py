"""All that a trace has learned from real values, so that it can be repeated without them.

After a guard has missed, the model's code must run again up to that guard. What came before has
already happened, so nothing may be computed again: the log gives the same answers instead.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from fxhooks.objects import structures

Answer = TypeVar("Answer")


class Diverged(BaseException):
    """The model's code did not take the same steps again. The model must not catch this."""


class Log:
    """Each answer that real values gave, in order, with the id of the next node at that time.

    A replay must ask the same questions at the same ids, or it raises ``Diverged``. It stops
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
        logged: Answer = self._earlier[index][1]
        return logged

    def skip_to(self, position: int) -> None:
        """In a replay, go on as if this many questions had been asked."""
        if self.is_replaying:
            del self.answers[position:]
            self.answers += self._earlier[len(self.answers) : position]


_BLANKS: dict[type, torch.Tensor] = {}


def sketch(value: Answer) -> Answer:
    """A copy of a value with blanks for its tensors, which only tell their class."""
    return structures.copy_with(_blank, value, {})


def is_blank(tensor: torch.Tensor) -> bool:
    return any(tensor is each for each in _BLANKS.values())


def _blank(tensor: object) -> object:
    if not isinstance(tensor, torch.Tensor):
        return tensor
    cls = type(tensor)
    if cls not in _BLANKS:
        with torch.inference_mode(False):
            blank = torch.empty(0, device="meta")
            _BLANKS[cls] = nn.Parameter(blank) if cls is nn.Parameter else blank
    return _BLANKS[cls]
