"""The lock that lets one thread at a time trace, or add a graph to a traced module."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from fxhooks import torch_private

Result = TypeVar("Result")


class _Thread(threading.local):
    is_tracing = False


_thread = _Thread()
_locks = [threading.RLock()]

if hasattr(os, "register_at_fork"):  # the thread that holds the lock does not exist in the child
    os.register_at_fork(after_in_child=lambda: _locks.append(threading.RLock()))


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Held by the tracer, for the time of one trace."""
    was_tracing = _thread.is_tracing
    with _locks[-1]:
        try:
            _thread.is_tracing = True
            yield
        finally:
            _thread.is_tracing = was_tracing


def may_trace() -> bool:
    """False inside a compiler, and inside a trace that runs a traced module on its examples."""
    return not (torch.compiler.is_compiling() or _thread.is_tracing)


def held() -> contextlib.AbstractContextManager[object]:
    return _locks[-1]


def exclusively(function: Callable[[], Result]) -> Result:
    """Run what may add a graph, out of the sight of Dynamo, which would compile the tracer."""
    if torch_private.is_dynamo_loaded():
        function = torch.compiler.disable(function)
    with _locks[-1]:
        return function()
