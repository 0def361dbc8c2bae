"""Telling the threads that work for one call from the threads of other callers.

A call is known by a context variable. Python does not hand context variables to a new thread, or to
a task in a pool. So for as long as any call is open, the two functions that start such work are
replaced by ones that do.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from fxhooks.eager.patches import wrapped_attributes

open_calls: ContextVar[Mapping[Hashable, object]] = ContextVar("fxhooks_calls", default={})  # noqa: B039
"""For each function, the innermost call of it for which this thread is working. Never mutated."""


@contextmanager
def working_for(function: Hashable, call: object) -> Iterator[None]:
    """This thread, and all work that it starts, belong to ``call`` within the context."""
    starters = (threading.Thread, "start", _inheriting), (ThreadPoolExecutor, "submit", _passing_on)
    with _inside({**open_calls.get(), function: call}), wrapped_attributes.on(starters):
        yield


@contextmanager
def _inside(calls: Mapping[Hashable, object]) -> Iterator[None]:
    token = open_calls.set(calls)
    try:
        yield
    finally:
        open_calls.reset(token)


def _inheriting(start: Callable[[threading.Thread], None]) -> object:
    def replacement(thread: threading.Thread) -> None:
        if calls := open_calls.get():
            vars(thread)["run"] = _inside(calls)(thread.run)
        start(thread)

    return replacement


def _passing_on(submit: Callable[..., object]) -> object:
    def replacement(pool: object, task: Any, /, *args: object, **kwargs: object) -> object:
        return submit(pool, _inside(open_calls.get())(task), *args, **kwargs)

    return replacement
