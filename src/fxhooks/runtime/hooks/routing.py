"""Firing node hooks in modules that ordinary Python calls, and not a graph.

That happens when a method such as ``forward_features`` runs on a traced module, and under
``checkpoint``. For that time and that thread, the calls of a module that has a hooked site are
sent to a function that fires the hooks.
"""

import copy
import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import TypeVar

from torch import nn

from fxhooks import torch_private
from fxhooks.runtime.assumptions.patterns import find_module
from fxhooks.runtime.view.lock import uncompiled
from fxhooks.torch_private import CALL_IMPL

# It is given the module, the number of its earlier calls, and the arguments of this one.
Route = Callable[[nn.Module, int, tuple[object, ...], dict[str, object]], object]
Result = TypeVar("Result")


class Scope:
    """The routes that hold in one thread, for the time of one call."""

    def __init__(self, root: nn.Module, routes: Mapping[str, Route]) -> None:
        found = ((find_module(root, path), route) for path, route in routes.items())
        self.root, self.source = root, routes
        self.routes = {id(module): (module, route) for module, route in found if module is not None}
        self.calls: Counter[int] = Counter()


class _Current(threading.local):
    scope: Scope | None = None


class _Switch:
    """Stands in a module's ``__dict__`` for as long as any thread has a route for it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.users = 0
        self.replaced = vars(module).get(CALL_IMPL)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        scope, key = _current.scope, id(self.module)
        if scope is None or key not in scope.routes:
            return call_unrouted(self.module, *args, **kwargs)
        _route_recomputations(scope)
        scope.calls[key] += 1
        return scope.routes[key][1](self.module, scope.calls[key] - 1, args, kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        # A copy of the module that is made meanwhile gets the method that it would have had.
        if self.replaced is not None:
            return functools.partial, (self.replaced,)
        return getattr, (self.module, CALL_IMPL)


_current = _Current()
_lock = threading.Lock()


def call_unrouted(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    own = vars(module).get(CALL_IMPL)
    if isinstance(own, _Switch):
        own = own.replaced
    if own is None:
        return torch_private.class_call(module, args, kwargs)
    return own(*args, **kwargs)


def is_active() -> bool:
    return _current.scope is not None


def _run_in(
    scope: Scope,
    function: Callable[..., Result],
    args: Iterable[object],
    kwargs: Mapping[str, object],
) -> Result:
    outer, switches = _current.scope, []
    try:
        with _lock:
            for module, _ in scope.routes.values():
                switch = vars(module).get(CALL_IMPL)
                if not isinstance(switch, _Switch):
                    switch = vars(module)[CALL_IMPL] = _Switch(module)
                switch.users += 1
                switches.append(switch)
        _current.scope = scope
        return function(*args, **kwargs)
    finally:
        _current.scope = outer
        with _lock:
            for switch in switches:
                switch.users -= 1
                if not switch.users:
                    del vars(switch.module)[CALL_IMPL]
                    if switch.replaced is not None:
                        vars(switch.module)[CALL_IMPL] = switch.replaced


class _Recomputation:
    """What ``checkpoint`` runs in the backward pass, with the routes of the forward pass."""

    def __init__(self, function: Callable[..., object], scope: Scope) -> None:
        self.function, self.scope, self.calls = function, scope, scope.calls.copy()

    def __call__(self, *args: object) -> object:
        scope = copy.copy(self.scope)
        scope.calls = self.calls.copy()
        return _run_in(scope, self.function, args, {})


def _route_recomputations(scope: Scope) -> None:
    """Have each checkpoint that was opened within the scope fire the same hooks a second time."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _run_in.__code__:
        found = torch_private.recomputation_in(frame)
        if found is not None and not isinstance(getattr(*found), _Recomputation):
            setattr(*found, _Recomputation(getattr(*found), scope))
        frame = frame.f_back


def run(
    root: nn.Module,
    routes: Mapping[str, Route],
    function: Callable[..., Result],
    args: Iterable[object],
    kwargs: Mapping[str, object],
) -> Result:
    """Call ``function`` with these routes in place of those that hold now."""
    outer = _current.scope
    if not routes:
        _current.scope = None
        try:
            return function(*args, **kwargs)
        finally:
            _current.scope = outer
    if outer is not None and outer.source is routes:
        return function(*args, **kwargs)
    # Dynamo would go straight into the modules, past their switches.
    return uncompiled(_run_in, Scope(root, routes), function, args, kwargs)
