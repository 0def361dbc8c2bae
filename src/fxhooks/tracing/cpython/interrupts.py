"""Ctrl-C, held back until it cannot leave a patch or a mode behind."""

import signal
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from fxhooks.tracing.cpython import frames

Result = TypeVar("Result")


class Interrupts:
    """Replaces the handler of SIGINT during a trace, and runs the old one at safe points."""

    def __init__(self, way_in: CodeType) -> None:
        """``way_in`` is the tracer's function that calls the model's code."""
        self._way_in = way_in
        self._handler: Any = None
        self.is_pending = False

    def hold_during(self, function: Callable[[], Result]) -> Result:
        self._handler = signal.getsignal(signal.SIGINT)
        if not callable(self._handler) or threading.current_thread() is not threading.main_thread():
            return function()
        try:
            signal.signal(signal.SIGINT, self._on_signal)
            return function()
        finally:
            signal.signal(signal.SIGINT, self._handler)
            self.deliver()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.is_pending = True
        while frame is not None and frames.is_the_models(frame):
            frame = frame.f_back
        if frame is not None and frame.f_code is self._way_in:  # the model may be in a long loop
            self.deliver()

    def deliver(self) -> None:
        if self.is_pending:
            self.is_pending = False
            self._handler(signal.SIGINT, None)
