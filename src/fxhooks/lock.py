"""The lock that lets one thread at a time trace, or add a graph to a traced module."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from fxhooks.compat import compilers, dispatcher

Result = TypeVar("Result")


_REASON = "fxhooks cannot trace a graph, or fire node hooks without one, inside Dynamo"


class _Thread(threading.local):
    is_tracing = False
    seconds = 0.0


_thread = _Thread()
_locks = [threading.RLock()]

if hasattr(os, "register_at_fork"):  # the thread that holds the lock does not exist in the child
    os.register_at_fork(after_in_child=lambda: _locks.append(threading.RLock()))


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Held by the tracer, for the time of one trace."""
    was_tracing, origin = _thread.is_tracing, time.perf_counter() - _thread.seconds
    with _locks[-1]:
        try:
            _thread.is_tracing = True
            yield
        finally:
            _thread.is_tracing, _thread.seconds = was_tracing, time.perf_counter() - origin


def seconds_spent_tracing() -> float:
    """By this thread so far. A profiler takes it off the time of the call that needed the trace."""
    return _thread.seconds


def is_tracing() -> bool:
    return _thread.is_tracing


def may_trace() -> bool:
    """False inside a compiler or another tracer, which would record the run on examples too."""
    if torch.compiler.is_compiling() or _thread.is_tracing:
        return False
    return not dispatcher.is_recording_operations()


def held() -> contextlib.AbstractContextManager[object]:
    return _locks[-1]


def _call(function: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
    return function(*args, **kwargs)


_hidden_call: list[Callable[..., Any]] = []  # made when Dynamo is there, to avoid importing it


def uncompiled(function: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
    """Call ``function`` out of the sight of Dynamo."""
    if not compilers.is_dynamo_loaded():
        return function(*args, **kwargs)
    if not _hidden_call:
        _hidden_call.append(torch.compiler.disable(_call, reason=_REASON))
    return _hidden_call[0](function, *args, **kwargs)


def _call_locked(function: Callable[[], Result]) -> Result:
    with held():
        return function()


def exclusively(function: Callable[[], Result]) -> Result:
    """Run what may add a graph. Dynamo must not compile the tracer."""
    return uncompiled(_call_locked, function)
