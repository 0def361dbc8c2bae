"""Signals that arrive during a trace: Ctrl-C, a timeout, a notice of preemption."""

import functools
import signal
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from fxhooks.tracing.cpython import frames


class _Interrupted(BaseException):
    """Unwinds the trace in place of a handler's exception, which could pass for the model's own."""


class Interrupts:
    """Wraps each signal handler that is written in Python, for the time of a trace.

    A handler runs at once, as code that is no part of the model. What it raises is held back until
    it cannot leave a patch or a mode behind, and then comes out of the trace as it is.

    Args:
        way_in: the tracer's function that calls the model's code.
        quietly: calls a function with every patch passing through.
    """

    def __init__(self, way_in: CodeType, quietly: Callable[..., object]) -> None:
        self._way_in = way_in
        self._quietly = quietly
        self._raised: BaseException | None = None

    def hold_during(self, function: Callable[[], None]) -> None:
        is_main = threading.current_thread() is threading.main_thread()  # only it runs handlers
        handlers = {each: signal.getsignal(each) for each in signal.Signals if is_main}
        wrappers = {
            n: functools.partial(self._handle, h) for n, h in handlers.items() if callable(h)
        }
        try:
            for number, wrapper in wrappers.items():
                signal.signal(number, wrapper)
            function()
        finally:
            for number, wrapper in wrappers.items():
                if signal.getsignal(number) is wrapper:  # a handler may have set another
                    signal.signal(number, handlers[number])
            if self._raised is not None:
                raise self._raised from None

    def _handle(self, handler: Any, number: int, frame: FrameType | None) -> None:
        try:
            self._quietly(handler, number, frame)
        except BaseException as error:
            self._raised = error
        while frame is not None and _may_be_unwound(frame):
            frame = frame.f_back
        if frame is not None and frame.f_code is self._way_in:  # the model may be in a long loop
            self.deliver()

    def deliver(self) -> None:
        """Called where it is safe to unwind."""
        if self._raised is not None:
            raise _Interrupted


def _may_be_unwound(frame: FrameType) -> bool:
    """PyTorch's code may be between two steps of opening a mode. Python's may sleep or wait."""
    origin = frames.origin_of(frame.f_code.co_filename)
    return origin not in (frames.Origin.FXHOOKS, frames.Origin.TORCH)
