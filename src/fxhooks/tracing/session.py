"""The state of one trace: what is running, which calls are open, and what has been assumed."""

import dataclasses
import enum
import functools
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NoReturn, TypeVar

from torch import nn

from fxhooks.runtime.assumptions.facts import AmbientFact, Fact, GlobalFact
from fxhooks.runtime.assumptions.patterns import Pattern
from fxhooks.tracing import locations

Method = TypeVar("Method", bound=Callable[..., Any])


class Phase(enum.Enum):
    TRACING = enum.auto()  # the model's code runs on proxies
    EVALUATING = enum.auto()  # an operation or a leaf runs on example values
    PAUSED = enum.auto()  # the tracer's own code runs, and every patch passes through


class Untraceable(Exception):
    """The running module did something that a graph cannot hold."""

    def __init__(self, cause: str, where: str | None = None) -> None:
        self.cause = cause
        self.where = where or locations.here()
        self.path: str | None = None
        self.raised: Exception | None = None  # the model's own exception, if it is one
        super().__init__(f"{cause}, at {self.where}")


@dataclasses.dataclass
class Frame:
    """One open call of a module that is being traced through."""

    path: str
    stack: dict[str, tuple[str, type]]
    watched: dict[int, Any] = dataclasses.field(default_factory=dict)
    containers: dict[int, Any] = dataclasses.field(default_factory=dict)
    # Running functions with a `try` that recovers, and the offsets that it covers
    recovering: dict[FrameType, list[range]] = dataclasses.field(default_factory=dict)
    # Kept here as well as raised, since the model may swallow the exception.
    failure: Untraceable | None = None
    overriding: nn.Module | None = None  # the module whose own __call__ is running

    def watch(self, entries: Iterable[Any]) -> None:
        self.watched.update({id(each): each for each in entries})


class Session:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.phase = Phase.PAUSED
        self.is_over = False
        self.monitor: Any = None
        self.frames = [Frame("", {})]
        self.undo: list[Callable[[], Any]] = []
        self.arguments: dict[str, Pattern] = {}
        self.facts: dict[tuple[str, str, Any], Fact] = {}
        self.variables: dict[tuple[int, str], GlobalFact] = {}
        self.ambient: dict[tuple[Any, ...], AmbientFact] = {}
        self.leaves: dict[str, str] = {}

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @property
    def in_root(self) -> bool:
        return len(self.frames) == 1

    def current_phase(self) -> Phase:
        """The phase as the calling thread must see it."""
        return self.phase if threading.get_ident() == self.thread else Phase.PAUSED

    def switch(self, phase: Phase) -> Phase:
        previous = self.phase
        if previous is not phase and not self.is_over:
            self.phase = phase
            sys.setprofile(None if phase is Phase.PAUSED else self.monitor)
        return previous

    def end(self) -> None:
        self.switch(Phase.PAUSED)
        self.is_over = True

    def run(self, phase: Phase, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        previous = self.switch(phase)
        try:
            return function(*args, **kwargs)
        finally:
            self.switch(previous)

    def flag(self, cause: str, where: str | None = None) -> Untraceable:
        """Mark the running module as untraceable, and let it carry on."""
        failure = Untraceable(cause, where)
        self.frame.failure = self.frame.failure or failure
        return failure

    def fail(self, cause: str) -> NoReturn:
        raise self.flag(cause)

    def refuse_to_lose_a_handler(self) -> None:
        """An operation that raised in a graph would find no ``except`` to recover from it."""
        for frame in self.frames[1:]:  # the root cannot be a leaf, and stock FX loses it too
            for running, spans in frame.recovering.items():
                if frame.failure is None and any(running.f_lasti in span for span in spans):
                    frame.failure = Untraceable("it catches the errors of a tensor operation")

    def assume(self, path: str, name: str, pattern: Pattern, variant: Any = None) -> None:
        key = path, name, variant
        if key not in self.facts:
            self.facts[key] = Fact(path, name, pattern)

    def remember(self, table: dict[Any, Any], key: Any, value: Any) -> None:
        """Set an entry that a rollback puts back."""
        if key in table:
            self.undo.append(functools.partial(table.__setitem__, key, table[key]))
        else:
            self.undo.append(functools.partial(table.pop, key, None))
        table[key] = value

    def checkpoint(self) -> Callable[[], None]:
        """A function that forgets all that is assumed or remembered from now on."""
        tables: list[dict[Any, Any]] = [
            self.facts,
            self.variables,
            self.ambient,
            self.leaves,
        ]
        sizes, steps = [len(table) for table in tables], len(self.undo)

        def roll_back() -> None:
            while len(self.undo) > steps:
                self.undo.pop()()
            for table, size in zip(tables, sizes, strict=True):
                while len(table) > size:
                    table.popitem()

        return roll_back


def paused(method: Method) -> Method:
    """Mark a way into the tracer from the model's code."""

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        session = self.session
        previous = session.switch(Phase.PAUSED)
        try:
            return method(self, *args, **kwargs)
        finally:
            session.switch(previous)

    return wrapper  # type: ignore[return-value]
