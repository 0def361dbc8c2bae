"""Where a trace is: its phase, and the calls of modules that are open."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable
from itertools import chain
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, GeneratorType
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

from torch import nn

from fxhooks.compat import nn_internals
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.cpython.frames import Origin, origin_of
from fxhooks.tracing.cpython.functions import FunctionIndex
from fxhooks.tracing.cpython.patching import Patcher
from fxhooks.tracing.cpython.profile import PAUSED, Phase, Profiler
from fxhooks.tracing.examples.log import Log
from fxhooks.tracing.examples.shadows import Shadows
from fxhooks.tracing.examples.watcher import Entry, Watcher
from fxhooks.tracing.failures import Cause, Suspect, Untraceable
from fxhooks.tracing.journal import Journal
from fxhooks.tracing.ledger import Ledger
from fxhooks.tracing.lines import Line, Lines
from fxhooks.tracing.options import Args
from fxhooks.tracing.plan import Replay
from fxhooks.tracing.tree import Tree

ModuleStack = dict[str, tuple[str, type]]  # as in a node's nn_module_stack

_CONTEXT_METHODS = ("__enter__", "__exit__")
_WHOLE_DUNDERS = ("__init__", "__post_init__", "__call__")


@dataclasses.dataclass
class OpenCall:
    """One call of a module that is being traced through."""

    module: nn.Module
    path: str
    stack: ModuleStack
    count: int = 0  # how often the module has been called before
    stack_trace: str = ""  # the model's lines that have led to this call
    line: Line | None = None  # the last of those
    # The module is the root, or was running when a guard missed. So it cannot become a leaf.
    has_started_for_real: bool = False
    # How often each chain of source lines has made a node, for `nodes.Place`
    turns: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    # The outside state that its code has read, with the functions that were running then
    watched: dict[int, tuple[Entry, list[Suspect]]] = dataclasses.field(default_factory=dict)
    # The lists, dicts and objects that have passed through it, by id, which hooks may hold
    containers: dict[int, object] = dataclasses.field(default_factory=dict)
    # The containers in the latest result of each call of a child, by the id of that call's `Step`
    results: dict[int, list[object]] = dataclasses.field(default_factory=dict)
    given_away: list[object] = dataclasses.field(
        default_factory=list
    )  # containers passed to a node
    # Functions that the backward pass will call, with what their variables held when handed over
    kept_closures: list[tuple[FunctionType, Args]] = dataclasses.field(default_factory=list)
    # Running functions with a `try` that recovers, and the offsets that it covers
    recovering: dict[FrameType, list[range]] = dataclasses.field(default_factory=dict)
    # Kept here as well as raised, since the model may swallow the exception.
    failure: Untraceable | None = None
    has_symbolic_numbers: bool = False  # a conversion such as `int(size)` has become a node
    overriding: nn.Module | None = None  # the module whose own __call__ is running
    body: list[CodeType] = dataclasses.field(default_factory=list)  # forward, decorators first


class Session(Profiler):
    """The state that all parts of a pass share: the phase, the open calls, and the records.

    A failure is raised and also stored on the running call, so that the model cannot swallow it:
    ``flag`` only stores one, and ``fail`` raises it too.

    Attributes:
        serial: the serial of the next node. It only grows, unless a replay skips to a logged one.
        journal: the undo log. ``ledger`` has the assumptions, and ``log`` the answers of examples.
        watcher: notices writes to Python state. ``shadows`` has the copies that real code runs on.
        calls: the open calls, the root first. ``call`` is the last of them, which is running.
        paths_that_pin_numbers: the modules in which ``int(size)`` gives a constant behind a guard.
        before_failing: is told the cause of each ``fail``, and may end the trace instead.
    """

    def __init__(self, root: nn.Module, replay: Replay) -> None:
        self.patcher = Patcher()
        super().__init__(self.patcher)
        self.replay, self.options, self.plan = replay, replay.options, replay.plan
        self.functions = FunctionIndex()
        self.lines = Lines()
        self.serial = 0
        self.journal = Journal()
        self.ledger = Ledger(self.journal)
        self.log = Log(lambda: self.serial, replay.answers)
        self.tree = Tree(root, self.options.original)
        self.watcher = Watcher(self.tree)
        self.shadows = Shadows(self.tree, self.watcher)
        self.paths_that_pin_numbers: set[str] = set()
        self.calls = [OpenCall(root, "", {}, has_started_for_real=True)]
        self.call = self.calls[0]
        self.before_failing: Callable[[Cause], None] = lambda cause: None

    @property
    def in_root(self) -> bool:
        return len(self.calls) == 1

    @property
    def can_keep_whole(self) -> bool:
        """Whether the running module can still become a leaf."""
        return not (self.call.has_started_for_real or self.is_over)

    def has_a_helper_to_keep_whole(self) -> bool:
        """Whether a running function could be one node, and hide none of the module's layers."""
        return self.options.auto_leaf and any(not each.has_module for each in self.suspects())

    def suspects(self, running: Iterable[FrameType] | None = None) -> list[Suspect]:
        """The running functions that could each be one node, innermost first.

        Inside Python's or PyTorch's library, only the outermost function counts. An ``__enter__``
        or ``__exit__`` never counts, nor does what it calls: a node would hold half of the block.
        """
        found: list[Suspect] = []
        in_library = False
        for frame in frames.of_this_call(sys._getframe(1)) if running is None else running:
            code = frame.f_code
            origin, name = origin_of(code.co_filename), code.co_name
            if origin is Origin.FXHOOKS:
                if in_library:  # the tracer has called that library, and not the model
                    found.clear()
                continue
            if code in self.call.body:
                break
            is_local = self.functions.is_local(code)  # as is what `torch.func.grad(f)` returns
            if name in _CONTEXT_METHODS or (in_library and origin <= Origin.TORCH and not is_local):
                found.clear()
            in_library = origin <= Origin.TORCH and (in_library or not found)
            is_special = name.startswith("__") and name not in _WHOLE_DUNDERS
            is_generator = code.co_flags & inspect.CO_GENERATOR
            if not (is_special or is_generator or is_local):
                given = [frame.f_locals.get(each) for each in code.co_varnames[: code.co_argcount]]
                if not any(type(each) is GeneratorType for each in given):  # no node could take it
                    has_module = any(each is self.call.module for each in given)
                    found.append(Suspect(code, has_module and not self._only_keeps_state(code)))
        return found

    def _only_keeps_state(self, code: CodeType) -> bool:
        """Whether a method assigns to its module, and names no layer or other method of it."""
        module = self.call.module
        own = vars(module).keys() | nn_internals.buffer_table(module).keys()
        if own.isdisjoint(bytecode.scan(code).stored):
            return False
        classes = (vars(base) for base in type(module).__mro__ if base not in nn.Module.__mro__)
        return set(code.co_names).isdisjoint(chain(nn_internals.child_table(module), *classes))

    def watch(self, entries: Iterable[Entry]) -> None:
        """Note state that the running call reads. If that changes, the call cannot be recorded."""
        new = [each for each in entries if id(each) not in self.call.watched]
        suspects = self.suspects() if new else []
        self.call.watched.update({id(each): (each, suspects) for each in new})

    def report_call(self, callee: object) -> None:
        """Tell the listener of a call into C that the tracer is about to make for unseen code.

        The profile function would not, since it ignores the events of the tracer's own frames.
        """
        if isinstance(callee, BuiltinFunctionType):
            self.quietly(self.listener.on_builtin, frames.running_frame(), callee, Phase.EVALUATING)

    def failure(
        self, cause: Cause, reason: str, running: Iterable[FrameType] | None = None
    ) -> Untraceable:
        failure = self.quietly(Untraceable, cause, reason)
        failure.suspects = self.quietly(self.suspects, running)
        return failure

    def blame(self, failure: Untraceable) -> Untraceable:
        """Mark the running module as untraceable, and let it carry on."""
        self.call.failure = self.call.failure or failure
        return failure

    def flag(
        self, cause: Cause, reason: str, opaque: object = None, needs_own_forward: bool = False
    ) -> Untraceable:
        failure = self.failure(cause, reason)
        failure.opaque = opaque
        failure.needs_own_forward |= needs_own_forward
        return self.blame(failure)

    def fail(self, cause: Cause, reason: str, **remedies: Any) -> NoReturn:
        self.quietly(self.before_failing, cause)
        raise self.flag(cause, reason, **remedies)


class SessionClient:
    """A part of the tracer, with the state that all parts share at hand."""

    def __init__(self, session: Session) -> None:
        self.session, self.options, self.plan = session, session.options, session.plan
        self.journal, self.ledger, self.log = session.journal, session.ledger, session.log
        self.tree, self.watcher, self.shadows = session.tree, session.watcher, session.shadows


Owner = TypeVar("Owner", bound=SessionClient)
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def paused(
    method: Callable[Concatenate[Owner, Parameters], Result],
) -> Callable[Concatenate[Owner, Parameters], Result]:
    """Decorate a method that the model's code calls, so that it runs in ``Phase.PAUSED``."""

    @functools.wraps(method)
    def wrapper(self: Owner, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        previous = self.session.switch(PAUSED)
        try:
            return method(self, *args, **kwargs)
        finally:
            self.session.switch(previous)

    return wrapper
