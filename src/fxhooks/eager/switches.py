"""Sending the calls of some modules to a handler, for one thread and for a while."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Protocol

from torch import nn
from torch.overrides import TorchFunctionMode

from fxhooks import lock, shims
from fxhooks.compat import nn_internals
from fxhooks.compat.function_modes import pop_modes, push_modes
from fxhooks.compat.nn_internals import CALL_IMPL, COMPILED_CALL
from fxhooks.eager.patches import SharedPatch

Call = Callable[..., object]
# Each is called as `wrapper(forward, *args, **kwargs)`, inside the module's own hooks.
Wrappers = list[Call]


class Handler(Protocol):
    def handle(
        self, module: nn.Module, call: Call, wrappers: Wrappers, /, *args: object, **kwargs: object
    ) -> object:
        """Go on with the module's call through ``call``, after adding any ``wrappers``."""


class OwnCodeMode(TorchFunctionMode):
    """A mode for one module's own code. It is closed while any switched module runs.

    Under any mode, PyTorch's layers leave their fast paths, and that can change their result.
    """


class _Handlers(threading.local):
    def __init__(self) -> None:
        self.handlers: dict[object, Handler] = {}  # by the owner of their hooks


_thread = _Handlers()


class Switch:
    """Stands in a module's ``__dict__`` for as long as any thread needs to see its calls.

    ``nn.Module.__call__`` looks up the method that runs the hooks on the instance, so this takes
    the place of that method. Graphs assume nothing about it, and so stay valid meanwhile.
    """

    def __init__(self, module: nn.Module) -> None:
        state = vars(module)
        self.name = CALL_IMPL if state.get(COMPILED_CALL) is None else COMPILED_CALL
        self.module, self.replaced = module, state.get(self.name)
        state[self.name] = self

    def remove(self) -> None:
        del vars(self.module)[self.name]
        if self.replaced is not None:
            vars(self.module)[self.name] = self.replaced

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        wrappers: Wrappers = []
        call: Call = functools.partial(self._call_module, wrappers)
        handlers = {} if lock.is_tracing() else dict.fromkeys(_thread.handlers.values())
        for handler in reversed(handlers):
            call = functools.partial(handler.handle, self.module, call, wrappers)
        popped = pop_modes(OwnCodeMode)
        try:
            return call(*args, **kwargs)
        finally:
            push_modes(popped)

    def _call_module(self, wrappers: Wrappers, /, *args: object, **kwargs: object) -> object:
        if wrappers and not nn_internals.overrides_the_call(self.module):
            forward = functools.partial(call_wrapped, self.module.forward, wrappers)
            return shims.call_with_hooks(self.module, forward, args, kwargs)
        original = self.replaced or getattr(type(self.module), CALL_IMPL).__get__(self.module)
        return call_wrapped(original, wrappers, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        # A copy of the module that is made meanwhile gets the method that it would have had.
        if self.replaced is not None:
            return functools.partial, (self.replaced,)
        return getattr, (self.module, CALL_IMPL)


switched = SharedPatch(lambda module: Switch(module).remove).on
"""A context in which the calls of some modules go to the calling thread's handlers."""


def call_wrapped(function: Call, wrappers: Wrappers, /, *args: object, **kwargs: object) -> object:
    for wrapper in reversed(wrappers):
        function = functools.partial(wrapper, function)
    return function(*args, **kwargs)


def without_modes(function: Call, /, *args: object, **kwargs: object) -> object:
    """Call a function that is no part of the own code of the module that is running."""
    popped = pop_modes(OwnCodeMode)
    try:
        return function(*args, **kwargs)
    finally:
        push_modes(popped)


def handler_of(owner: object) -> Handler | None:
    return _thread.handlers.get(owner)


@contextlib.contextmanager
def handled_by(owner: object, handler: Handler | None) -> Iterator[None]:
    """In this thread, put ``handler`` in the place of the one that ``owner`` has now."""
    outer = _thread.handlers
    others = {key: each for key, each in outer.items() if key is not owner}
    try:
        _thread.handlers = others if handler is None else {**others, owner: handler}
        yield
    finally:
        _thread.handlers = outer
