"""Signals that arrive during a trace: Ctrl-C, a timeout, a notice of preemption."""

import signal
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from fxhooks.tracing.cpython.frames import Origin, origin_of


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
        self._handlers: dict[int, Any] = {}
        self._raised: BaseException | None = None

    def hold_during(self, function: Callable[[], None]) -> None:
        is_main = threading.current_thread() is threading.main_thread()  # only it runs handlers
        try:
            for number in signal.Signals if is_main else ():
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._handle)
            function()
        finally:
            for each, handler in self._handlers.items():
                if signal.getsignal(each) == self._handle:  # a handler may have set another
                    signal.signal(each, handler)
            if self._raised is not None:
                raise self._raised from None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        try:
            self._quietly(self._handlers[number], number, frame)
        except BaseException as error:
            self._raised = error
        # The model may be in a long loop or asleep. PyTorch's code may have half opened a mode.
        while frame and origin_of(frame.f_code.co_filename) not in (Origin.FXHOOKS, Origin.TORCH):
            frame = frame.f_back
        if frame and frame.f_code is self._way_in:
            self.deliver()

    def deliver(self) -> None:
        """Unwind the trace if a handler has raised. Call this only where no patch is half made."""
        if self._raised is not None:
            raise _Interrupted
