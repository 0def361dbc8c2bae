"""The profile function, which reports each call that the model makes, and the phase it is in."""

import enum
import sys
import threading
import warnings
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType
from typing import Any, Protocol, TypeVar

from fxhooks.tracing.cpython.frames import OURS, Origin, origin_of
from fxhooks.tracing.cpython.interrupts import Interrupts
from fxhooks.tracing.cpython.patching import Patcher

Result = TypeVar("Result")


class Phase(enum.Enum):
    TRACING = enum.auto()  # the model's code runs on proxies
    EVALUATING = enum.auto()  # an operation or a leaf runs on example values
    PAUSED = enum.auto()  # the tracer's own code runs, and every patch passes through


# For code that runs at each event. Python 3.11 is slow to find an enum's member by name.
TRACING, EVALUATING, PAUSED = Phase


class Listener(Protocol):
    def on_call(self, frame: FrameType, origin: Origin, phase: Phase) -> None: ...

    def on_return(self, frame: FrameType, result: object, origin: Origin, phase: Phase) -> None: ...

    def on_builtin(self, frame: FrameType, builtin: BuiltinFunctionType, phase: Phase) -> None: ...

    def on_error(self, error: Exception) -> None: ...


class Profiler:
    """Owns the interpreter's profile function (``sys.setprofile``) during a trace, and the phase.

    The function is installed while the model's code runs, and removed while the tracer's own does,
    for speed. It passes each event to ``listener`` with the phase set to ``PAUSED``. Events in the
    tracer's own frames, in imports, in finalizers and in signal handlers are not passed on.
    """

    listener: Listener

    def __init__(self, patcher: Patcher) -> None:
        self.phase = PAUSED
        self.is_over = False
        self._patcher = patcher
        self._thread = threading.get_ident()
        # The frame of the import or finalizer that is running, and the phase to go back to after it
        self._import: tuple[FrameType, Phase] | None = None
        self.interrupts = Interrupts(Profiler.run.__code__, self.quietly)

    def in_place_of_any_other(self, function: Callable[[], Result]) -> Result:
        """Call ``function`` with any other profiler removed, and put that back afterwards.

        Both changes are made in this one frame, so a profiler in Python sees balanced events.
        """
        previous: Any = sys.getprofile()
        sys.setprofile(None)
        try:
            return function()
        finally:
            self.phase, self.is_over = PAUSED, True
            sys.setprofile(None)
            if hasattr(previous, "enable"):  # cProfile is not a function that can be set
                previous.enable()
            elif callable(previous):
                sys.setprofile(previous)
            elif previous is not None:
                warnings.warn(
                    "Tracing has stopped a profiler in C from recording Python's calls, and cannot "
                    "start that again. Call the traced module once before profiling it.",
                    stacklevel=2,
                )

    def is_this_threads(self) -> bool:
        return threading.get_ident() == self._thread

    def current_phase(self) -> Phase:
        """The phase as the calling thread must see it."""
        return self.phase if threading.get_ident() == self._thread else PAUSED

    def switch(self, phase: Phase) -> Phase:
        previous = self.phase
        if previous is not phase and not self.is_over:
            self.phase = phase
            sys.setprofile(None if phase is PAUSED else self._observe)
        return previous

    def run(
        self, phase: Phase, function: Callable[..., Result], /, *args: object, **kwargs: object
    ) -> Result:
        previous = self.switch(phase)
        try:
            return function(*args, **kwargs)
        finally:
            self.switch(previous)

    def quietly(self, function: Callable[..., Result], *args: object) -> Result:
        """Run a short step of the tracer's own, without the cost of moving the profile function."""
        previous, self.phase = self.phase, PAUSED
        try:
            return function(*args)
        finally:
            self.phase = previous

    def _observe(self, frame: FrameType, event: str, arg: Any) -> None:
        phase = self.phase
        if phase is PAUSED:
            if self._import is not None and event == "return" and frame is self._import[0]:
                self._patcher.resume()
                self.phase, self._import = self._import[1], None
            return
        is_an_end = event == "c_return" or event == "c_exception"
        if is_an_end or (origin := origin_of(frame.f_code.co_filename)) is OURS:
            return
        self.phase = PAUSED
        try:
            if event == "c_call":
                self.listener.on_builtin(frame, arg, phase)
            elif event == "return":
                self.listener.on_return(frame, arg, origin, phase)
            elif frame.f_code.co_name in ("_find_and_load", "__del__"):
                # An import or a finalizer is no part of forward, and must copy no patch.
                self._patcher.suspend()
                self._import = frame, phase
            else:
                self.listener.on_call(frame, origin, phase)
        except Exception as error:  # only a failure of the trace may abort the model's call
            self.listener.on_error(error)
        except BaseException:
            self._resume_after_error(frame if event == "c_call" else frame.f_back or frame)
            raise
        finally:
            if self._import is None:
                self.phase = phase

    def _resume_after_error(self, frame: FrameType) -> None:
        """Python drops a profile function that raises, yet `finally` blocks must be watched too.

        A ``sys.settrace`` function hears of the error before they run, and reinstalls ours.
        """
        previous, previous_in_frame = sys.gettrace(), frame.f_trace

        def set_again(*_: object) -> None:
            sys.settrace(previous)
            frame.f_trace = previous_in_frame
            sys.setprofile(None if self.phase is PAUSED else self._observe)

        frame.f_trace = set_again
        sys.settrace(set_again)
