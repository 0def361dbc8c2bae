"""Sending the calls of some modules to a handler, for one thread and for a while."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from torch import nn
from torch.overrides import TorchFunctionMode

from fxhooks import lock, shims
from fxhooks.compat import nn_internals
from fxhooks.compat.function_modes import pop_modes, push_modes
from fxhooks.compat.nn_internals import CALL_IMPL, COMPILED_CALL
from fxhooks.objects.nesting import Args, Kwargs

Call = Callable[..., object]
# Each is called as `wrapper(forward, *args, **kwargs)`, inside the module's own hooks.
Wrappers = tuple[Call, ...]
# It goes on with a module's call, as `proceed(wrappers, *args, **kwargs)`.
Proceed = Call


class Handler(Protocol):
    def handle(
        self, module: nn.Module, proceed: Proceed, wrappers: Wrappers, args: Args, kwargs: Kwargs
    ) -> object:
        """Make the call through ``proceed``, with any wrappers added to those given."""


class OwnCodeMode(TorchFunctionMode):
    """A mode for one module's own code. It is closed while any switched module runs.

    Under any mode, PyTorch's layers leave their fast paths, and that can change their result.
    """

    def __torch_function__(
        self, func: Call, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return func(*args, **(kwargs or {}))


class _Handlers(threading.local):
    def __init__(self) -> None:
        self.handlers: dict[object, Handler] = {}  # by the owner of their hooks


_thread = _Handlers()
_lock = threading.Lock()


class Switch:
    """Stands in a module's ``__dict__`` for as long as any thread needs to see its calls.

    ``nn.Module.__call__`` looks up the method that runs the hooks on the instance, so this takes
    the place of that method. Graphs assume nothing about it, and so stay valid meanwhile.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.users = 0
        self.replaced = vars(module).get(name)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        handlers = () if lock.is_tracing() else tuple(dict.fromkeys(_thread.handlers.values()))
        popped = pop_modes(OwnCodeMode)
        try:
            return self._proceed(handlers, (), *args, **kwargs)
        finally:
            push_modes(popped)

    def _proceed(
        self, handlers: Sequence[Handler], wrappers: Wrappers, /, *args: object, **kwargs: object
    ) -> object:
        if handlers:
            proceed = functools.partial(self._proceed, handlers[1:])
            return handlers[0].handle(self.module, proceed, wrappers, args, kwargs)
        if wrappers and not nn_internals.overrides_the_call(self.module):
            forward = wrapped(self.module.forward, wrappers)
            return shims.call_with_hooks(self.module, forward, args, kwargs)
        return wrapped(self._original(), wrappers)(*args, **kwargs)

    def _original(self) -> Call:
        return self.replaced or getattr(type(self.module), CALL_IMPL).__get__(self.module)

    def __reduce__(self) -> tuple[object, ...]:
        # A copy of the module that is made meanwhile gets the method that it would have had.
        if self.replaced is not None:
            return functools.partial, (self.replaced,)
        return getattr, (self.module, CALL_IMPL)


def wrapped(function: Call, wrappers: Wrappers) -> Call:
    for wrapper in reversed(wrappers):
        function = functools.partial(wrapper, function)
    return function


def without_modes(function: Call, /, *args: object, **kwargs: object) -> object:
    """Call a function that is no part of the own code of the module that is running."""
    popped = pop_modes(OwnCodeMode)
    try:
        return function(*args, **kwargs)
    finally:
        push_modes(popped)


@contextlib.contextmanager
def switched(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Meanwhile the calls of these modules go to the calling thread's handlers."""
    switches = []
    try:
        with _lock:
            for module in modules:
                state = vars(module)
                name = COMPILED_CALL if state.get(COMPILED_CALL) is not None else CALL_IMPL
                switch = state.get(name)
                if not isinstance(switch, Switch) or switch.module is not module:
                    switch = state[name] = Switch(module, name)
                switch.users += 1
                switches.append(switch)
        yield
    finally:
        with _lock:
            for switch in switches:
                switch.users -= 1
                if not switch.users:
                    del vars(switch.module)[switch.name]
                    if switch.replaced is not None:
                        vars(switch.module)[switch.name] = switch.replaced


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
