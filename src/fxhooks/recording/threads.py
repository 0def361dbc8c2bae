"""Telling the threads that work for one call from the threads of other callers.

A call is known by a context variable. Python does not hand context variables to a new thread, or to
a task in a pool. So for as long as any call is open, the two functions that start such work are
replaced by ones that do.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

_NO_CALLS: Mapping[Hashable, object] = MappingProxyType({})
_open_calls = ContextVar("fxhooks_open_calls", default=_NO_CALLS)

_lock = threading.Lock()
_replaced: dict[tuple[int, str], tuple[object, int]] = {}  # the original, and the number of users


def open_calls() -> Mapping[Hashable, object]:
    """For each function, the innermost call of it for which this thread is working."""
    return _open_calls.get()


@contextmanager
def working_for(function: Hashable, call: object) -> Iterator[None]:
    """This thread, and all work that it starts, belong to ``call`` within the context."""
    token = _open_calls.set({**_open_calls.get(), function: call})
    try:
        with (
            replacing(threading.Thread, "start", _start_that_inherits),
            replacing(ThreadPoolExecutor, "submit", _submit_that_inherits),
        ):
            yield
    finally:
        _open_calls.reset(token)


@contextmanager
def replacing(owner: object, name: str, replace: Callable[[Any], object]) -> Iterator[None]:
    """Replace an attribute from when the first thread enters until the last one leaves."""
    key = id(owner), name
    with _lock:
        original, users = _replaced.get(key) or (vars(owner)[name], 0)
        if not users:
            setattr(owner, name, replace(original))
        _replaced[key] = original, users + 1
    try:
        yield
    finally:
        with _lock:
            _, users = _replaced.pop(key)
            if users > 1:
                _replaced[key] = original, users - 1
            else:
                setattr(owner, name, original)


def is_replaced(owner: object, name: str) -> bool:
    return (id(owner), name) in _replaced


def _start_that_inherits(start: Callable[[threading.Thread], None]) -> object:
    def replacement(thread: threading.Thread) -> None:
        if calls := _open_calls.get():
            vars(thread)["run"] = functools.partial(_run_for, calls, thread.run)
        start(thread)

    return replacement


def _submit_that_inherits(submit: Callable[..., object]) -> object:
    def replacement(pool: object, task: object, /, *args: object, **kwargs: object) -> object:
        return submit(pool, _run_for, _open_calls.get(), task, *args, **kwargs)

    return replacement


def _run_for(
    calls: Mapping[Hashable, object],
    task: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    token = _open_calls.set(calls)
    try:
        return task(*args, **kwargs)
    finally:
        _open_calls.reset(token)
