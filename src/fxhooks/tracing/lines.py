"""The lines of the model's code that are running."""

import sys
import traceback
from types import CodeType, FrameType
from typing import NamedTuple

from fxhooks.tracing.cpython import bytecode, frames


class Line(NamedTuple):
    """What each node records of a running frame. It is cached for each instruction, for speed."""

    code: CodeType
    number: int
    position: tuple[str, int]  # the function's name, and the line's offset in it
    text: str  # as in a traceback; empty unless the code is the model's
    is_in_address: bool  # it counts in an operation's `Address`: see the function of this name
    is_cleaning_up: bool  # it is in a `finally` or an `__exit__` of the model's


class Lines(dict[tuple[int, int], Line]):
    """The lines that a pass has met, by the id of their code and an instruction's offset."""

    def running(self) -> list[Line]:
        """The current line of each frame in the running module's call, innermost first."""
        return [self.get((id(f.f_code), f.f_lasti)) or self._add(f) for f in frames.of_the_model()]

    def _add(self, frame: FrameType) -> Line:
        code, number, text, cleans_up = frame.f_code, frame.f_lineno or 0, "", False
        if frames.is_the_models(frame):
            text = traceback.format_list([(code.co_filename, number, code.co_name, None)])[0]
            cleans_up = code.co_name == "__exit__" or number in bytecode.scan(code).cleanup_lines
        position = code.co_name, number - code.co_firstlineno
        line = Line(code, number, position, text, is_in_address(frame), cleans_up)
        return self.setdefault((id(code), frame.f_lasti), line)


def stack_trace(callers: str, lines: list[Line]) -> str:
    """The text ``callers``, and then these lines, the last first. Equal texts share memory."""
    return sys.intern(callers + "".join([line.text for line in reversed(lines)]))


def is_in_address(frame: FrameType) -> bool:
    """Whether a frame is the model's, or in a Python library of PyTorch's that acts as its helper.

    The other frames only dispatch an operation, and differ between proxies and tensors.
    """
    libraries = ("torch.distributions", "torch.nn.utils")
    return frames.is_the_models(frame) or frame.f_globals.get("__name__", "").startswith(libraries)
