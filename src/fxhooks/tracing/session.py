"""Where a trace is: its phase, and the calls of modules that are open."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Concatenate, NoReturn, ParamSpec, Protocol, TypeVar

from torch import nn

from fxhooks.tracing.cpython.patching import Patcher
from fxhooks.tracing.cpython.profile import Phase, Profiler
from fxhooks.tracing.examples.watcher import Entry
from fxhooks.tracing.failures import Cause, Untraceable


@dataclasses.dataclass
class OpenCall:
    """One call of a module that is being traced through."""

    path: str
    stack: dict[str, tuple[str, type]]  # as in a node's nn_module_stack
    watched: dict[int, Entry] = dataclasses.field(default_factory=dict)
    containers: dict[int, object] = dataclasses.field(default_factory=dict)
    # Running functions with a `try` that recovers, and the offsets that it covers
    recovering: dict[FrameType, list[range]] = dataclasses.field(default_factory=dict)
    # Kept here as well as raised, since the model may swallow the exception.
    failure: Untraceable | None = None
    overriding: nn.Module | None = None  # the module whose own __call__ is running

    def watch(self, entries: Iterable[Entry]) -> None:
        self.watched.update({id(each): each for each in entries})


class Session(Profiler):
    def __init__(self, patcher: Patcher) -> None:
        super().__init__(patcher)
        self.calls = [OpenCall("", {})]

    @property
    def call(self) -> OpenCall:
        return self.calls[-1]

    @property
    def in_root(self) -> bool:
        return len(self.calls) == 1

    def flag(self, cause: Cause, reason: str, where: str | None = None) -> Untraceable:
        """Mark the running module as untraceable, and let it carry on."""
        failure = Untraceable(cause, reason, where)
        self.call.failure = self.call.failure or failure
        return failure

    def fail(self, cause: Cause, reason: str) -> NoReturn:
        raise self.flag(cause, reason)

    def refuse_to_lose_a_handler(self) -> None:
        """An operation that raised in a graph would find no ``except`` to recover from it."""
        for call in self.calls[1:]:  # the root cannot be a leaf, and stock FX loses it too
            for running, spans in call.recovering.items():
                if call.failure is None and any(running.f_lasti in span for span in spans):
                    reason = "it catches the errors of a tensor operation"
                    call.failure = Untraceable(Cause.UNSUPPORTED, reason)


class _Part(Protocol):
    session: Session


Part = TypeVar("Part", bound=_Part)
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def paused(
    method: Callable[Concatenate[Part, Parameters], Result],
) -> Callable[Concatenate[Part, Parameters], Result]:
    """Mark a way into the tracer from the model's code."""

    @functools.wraps(method)
    def wrapper(self: Part, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        previous = self.session.switch(Phase.PAUSED)
        try:
            return method(self, *args, **kwargs)
        finally:
            self.session.switch(previous)

    return wrapper
