"""Running one node on example values, so that the tracer knows its result."""

import contextlib
import contextvars
import itertools
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from fxhooks.compat import compilers, dispatcher, function_modes, fx_internals
from fxhooks.compat.tracing import without_function_modes
from fxhooks.objects import nesting, structures
from fxhooks.tracing.cpython.profile import EVALUATING, PAUSED, TRACING
from fxhooks.tracing.cpython.purity import is_unwatchable
from fxhooks.tracing.examples import memory
from fxhooks.tracing.examples.log import sketch
from fxhooks.tracing.examples.sandbox import CannotTry, Findings, address_of
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.options import AnyFunction, Args, Kwargs
from fxhooks.tracing.session import Session, SessionClient


class Outcome(NamedTuple):
    """What one operation did on the examples. With an ``error``, it has no value."""

    value: object
    findings: Findings
    containers: list[object]  # the containers among its arguments, as it has left them
    error: str | None = None
    exception: Exception | None = None


class OperationMode(TorchFunctionMode):
    """Sees operations with no proxy among their inputs, which would otherwise become constants."""

    def __init__(self, session: Session, record: Callable[[Any, Args, Kwargs], object]) -> None:
        self.session, self.record = session, record

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if self.session.phase is TRACING:
            return self.record(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def callee_of(op: str, target: Any, args: Args) -> tuple[AnyFunction, Args]:
    """The function that a node calls, and the positional arguments that it gets."""
    if op != "call_method":
        return target, args
    owner: Any = args[0]
    return owner if target == "__call__" else getattr(owner, target), args[1:]


def apply(op: str, target: Any, args: Args, kwargs: Kwargs) -> object:
    function, args = callee_of(op, target, args)
    return function(*args, **kwargs)


class Evaluator(SessionClient):
    """Runs operations and leaves on the example values, in the sandbox and through the log.

    An error there fails the running module, unless the example values are known to be unlike the
    real ones. Then, as for code that cannot be tried without an effect, the result is unknown.

    Attributes:
        has_skipped: whether a result has been left unknown in this pass.
        context_variables: gives the values that the graph would have set at this point.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.has_skipped = False
        self.context_variables: Callable[[], dict[contextvars.ContextVar[Any], object]] = dict

    def install(self) -> None:
        """Have ``Tensor.numpy`` copy a protected tensor: the sandbox misses writes to an array."""
        to_numpy = torch.Tensor.numpy

        def numpy(tensor: torch.Tensor, **options: bool) -> object:
            is_trying = self.session.current_phase() is EVALUATING
            is_shared = is_trying and self.watcher.sandbox.is_protected(tensor)
            return to_numpy(tensor.clone() if is_shared else tensor, **options)

        self.session.patcher.set_attribute(torch.Tensor, "numpy", numpy)

    def evaluate(
        self,
        op: str,
        target: object,
        args: Args,
        kwargs: Kwargs,
        unseen: bool = False,
        containers: list[object] | None = None,
    ) -> Outcome | None:
        """Run an operation in the sandbox; ``None`` if it cannot be tried without an effect.

        Code that is ``unseen`` is also watched for writes.
        """
        question = partial(self._try, (op, target, args, kwargs), unseen, containers or [])
        outcome = self.log.ask(question, _for_the_log)
        if outcome is not None and outcome.error is not None:
            raise self.session.flag(Cause.FAILS_ON_EXAMPLES, outcome.error) from outcome.exception
        return outcome

    def _try(self, call: tuple[Any, ...], unseen: bool, given: list[object]) -> Outcome | None:
        sandbox = self.watcher.sandbox
        findings = sandbox.findings = Findings()
        own_modes = function_modes.pop_modes(OperationMode)  # it would only pass each call on
        try:
            with sandbox:
                value = self._run_unseen(*call) if unseen else self._run_seen(*call)
            return Outcome(value, findings, given)
        except CannotTry:
            self.has_skipped = True
            return None
        except Exception as error:
            weight = itertools.islice(self.tree.root.parameters(), 1)
            is_meta = any(each.is_meta for each in (*nesting.tensors_in(call), *weight))
            if is_meta and (findings.read_data or findings.shaped_by_data):
                return None  # such a tensor has no data to read
            # The code may miss what an earlier leaf has put in a cache, since that was undone.
            may_read = unseen or any(isinstance(each, dict | list | deque) for each in call[2][:1])
            misses_a_write = may_read and any(e.was_written for e in self.watcher.entries.values())
            if self.options.ignores_errors or sandbox.has_made_up_data or misses_a_write:
                self.has_skipped = True
                return None
            reason = f"it raises {type(error).__name__} on the example inputs: {error}"
            return Outcome(None, findings, [], reason, error)
        finally:
            function_modes.push_modes(own_modes)
            while sandbox.overwritten:
                self.journal.on_rollback(partial(_put_back, *sandbox.overwritten.pop(0)))

    def _run_seen(self, op: str, target: Any, args: Args, kwargs: Kwargs) -> object:
        """Run one of PyTorch's operations, and see which of its inputs it changes or returns."""
        if (
            args
            and not isinstance(args[0], (torch.Tensor, tuple, list))
            and is_unwatchable(args[0])
        ):
            raise CannotTry  # as for `mapped[0] = 1`
        tensors = {i: each for i, each in enumerate(args) if isinstance(each, torch.Tensor)}
        with without_function_modes():  # a subclass may do anything when it is asked
            versions = {i: _version_of(each) for i, each in tensors.items()}
            memory.release_before_using(tensors.values())
        self.session.phase = EVALUATING  # an operation needs no profile function
        try:
            value = apply(op, target, args, kwargs)
        finally:
            self.session.phase = PAUSED
        with without_function_modes():
            changed = [index for index, x in tensors.items() if _version_of(x) != versions[index]]
            results = value if isinstance(value, tuple | list) else (value,)
            shared = {*map(address_of, tensors.values())} & {*map(address_of, results)} - {0}
        findings = self.watcher.sandbox.findings
        findings.changed_inputs, findings.shares_an_input = tuple(changed), bool(shared)
        return value

    def _run_unseen(self, op: str, target: Any, args: Args, kwargs: Kwargs) -> object:
        """Run a leaf or a whole function, with the profile function on, and undo its writes."""
        session, sandbox, context = self.session, self.watcher.sandbox, contextvars.copy_context()
        if is_unwatchable((target, args, kwargs)):
            raise CannotTry
        for variable, held in self.context_variables().items():
            context.run(variable.set, held)
        tensors = [each for each in args if isinstance(each, torch.Tensor) and not each.is_nested]
        memory.release_before_using(tensors)
        watched = [entry for call in session.calls for entry, _ in call.watched.values()]
        with self.watcher.undoing_writes(watched), contextlib.ExitStack() as stack:
            # As in eager, the code sees no tracer. And it is not compiled, even if it asks to be.
            stack.callback(fx_internals.set_fx_tracing, fx_internals.set_fx_tracing(False))
            if compilers.is_dynamo_loaded():
                stack.enter_context(compilers.without_compiling())
            if op == "call_method" and structures.contents(args[0]) is None:  # so it is no copy
                self.watcher.watch(args[0], "an object that it uses")
            function, args = session.run(EVALUATING, callee_of, op, target, args)
            session.report_call(function)
            value = context.run(session.run, EVALUATING, function, *args, **kwargs)
        if hasattr(function, "cache_info"):
            for tensor in nesting.tensors_in(value):  # the cache holds it, for later calls
                sandbox.protect(tensor)
        # A mixture of experts has shapes that follow data inside, but its result is shaped like its
        # input. So a result with an input's shape is taken not to follow data.
        if isinstance(value, torch.Tensor) and not value.is_nested and value.dim() > 1:
            sandbox.findings.shaped_by_data &= all(value.shape != each.shape for each in tensors)
        return value


def _put_back(tensor: torch.Tensor, before: torch.Tensor) -> None:
    if tensor.shape == before.shape:  # `out=` may have resized it
        with torch.inference_mode(tensor.is_inference()):
            tensor.copy_(before)


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else dispatcher.mutation_count(tensor)


def _for_the_log(outcome: Outcome | None) -> Outcome | None:
    if outcome is None:
        return None
    given = outcome.value, outcome.containers  # sketched together, as they may share parts
    value, containers = sketch(given) if outcome.containers else (sketch(outcome.value), [])
    return Outcome(value, outcome.findings, containers, outcome.error)
