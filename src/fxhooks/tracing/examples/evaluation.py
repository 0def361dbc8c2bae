"""Running one node on example values, so that the tracer knows its result."""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from fxhooks.compat import compilers, dispatcher, fx_internals
from fxhooks.compat.tracing import without_function_modes
from fxhooks.objects import nesting, structures
from fxhooks.tracing.cpython import purity
from fxhooks.tracing.cpython.patching import Patcher
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.examples import memory
from fxhooks.tracing.examples.log import sketch
from fxhooks.tracing.examples.sandbox import Findings, address_of
from fxhooks.tracing.examples.watcher import CannotTry
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.options import Args, Kwargs
from fxhooks.tracing.session import Session

Variables = dict[contextvars.ContextVar[Any], object]


class Outcome(NamedTuple):
    """What one operation did on the examples. With an ``error``, it has no value."""

    value: object
    findings: Findings
    containers: list[object]  # those that the code was given, as it has left them
    error: str | None = None
    exception: Exception | None = None


def apply(op: str, target: Any, args: Args, kwargs: Kwargs) -> object:
    if op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


class Evaluator:
    """Runs operations and leaves on the example values, in the sandbox and through the log.

    An error there fails the running module, unless the example values are known to be unlike the
    real ones. Then, as for code that cannot be tried without an effect, the result is unknown.

    Attributes:
        has_skipped: whether a result has been left unknown in this pass.
    """

    def __init__(self, session: Session, *_: object) -> None:
        shadows, log, journal = session.shadows, session.log, session.journal
        ignores_errors = session.options.ignores_errors
        self._ignores_errors = ignores_errors
        self.session = session
        self.journal = journal
        self.shadows = shadows
        self.watcher = shadows.watcher
        self.log = log
        self.has_skipped = False
        self.context_variables: Callable[[], Variables] = dict  # as the graph would have set them

    def install(self, patcher: Patcher) -> None:
        """Close the two ways to a weight's memory that pass no operator, and so no sandbox."""
        to_numpy, resize = torch.Tensor.numpy, torch.UntypedStorage.resize_

        def numpy(tensor: torch.Tensor, **options: bool) -> object:
            is_trying = self.session.current_phase() is Phase.EVALUATING
            is_shared = is_trying and self.shadows.sandbox().is_protected(tensor)
            return to_numpy(tensor.clone() if is_shared else tensor, **options)

        def resize_(storage: torch.UntypedStorage, size: int) -> object:
            if self.session.current_phase() is Phase.EVALUATING:
                raise CannotTry
            return resize(storage, size)

        patcher.set_attribute(torch.Tensor, "numpy", numpy)
        patcher.set_attribute(torch.UntypedStorage, "resize_", resize_)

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
        work = partial(self._apply_unseen if unseen else apply, op, target, args, kwargs)
        outcome = self.log.ask(
            partial(self._run, work, args, unseen, containers or []), _for_the_log
        )
        if outcome is not None and outcome.error is not None:
            raise self.session.flag(Cause.FAILS_ON_EXAMPLES, outcome.error) from outcome.exception
        return outcome

    def _run(
        self, work: Callable[[], object], args: Args, unseen: bool, given: list[object]
    ) -> Outcome | None:
        sandbox = self.shadows.sandbox()
        findings = sandbox.findings = Findings()
        tensors = {i: each for i, each in enumerate(args) if isinstance(each, torch.Tensor)}
        with without_function_modes():  # the tracer's own would be called for each question
            versions = {i: _version_of(each) for i, each in tensors.items()}
            memory.release_before_using(tensors.values())
        try:
            with sandbox:
                if unseen:
                    value = self._run_unseen(work)
                    # Routing by data, as to experts, gives a result that is shaped like the input.
                    shapes = [each.shape for each in tensors.values() if not each.is_nested]
                    if isinstance(value, torch.Tensor) and not value.is_nested:
                        findings.shaped_by_data &= value.dim() < 2 or value.shape not in shapes
                    return Outcome(value, findings, given)
                self.session.phase = Phase.EVALUATING  # an operation needs no profile function
                try:
                    value = work()
                finally:
                    self.session.phase = Phase.PAUSED
        except CannotTry:
            self.has_skipped = True
            return None
        except Exception as error:
            weight = itertools.islice(self.shadows.tree.root.parameters(), 1)
            is_meta = any(each.is_meta for each in (*nesting.tensors_in(args), *weight))
            if is_meta and (findings.read_data or findings.shaped_by_data):
                return None  # such a tensor has no data to read
            # The code may miss what an earlier leaf has put in a cache, since that was undone.
            misses_a_write = unseen and any(e.was_written for e in self.watcher.entries.values())
            if self._ignores_errors or sandbox.has_made_up_data or misses_a_write:
                self.has_skipped = True
                return None
            reason = f"it raises {type(error).__name__} on the example inputs: {error}"
            return Outcome(None, findings, [], reason, error)
        finally:
            for tensor, before in sandbox.overwritten:
                self.journal.on_rollback(partial(_put_back, tensor, before))
            sandbox.overwritten.clear()
        results = value if isinstance(value, tuple | list) else (value,)
        with without_function_modes():
            changed = (i for i, each in tensors.items() if _version_of(each) != versions[i])
            findings.changed_inputs = tuple(changed)
            given_at = set(map(address_of, tensors.values())) - {0}
            findings.shares_an_input = any(address_of(each) in given_at for each in results)
        return Outcome(value, findings, [])

    def _apply_unseen(self, op: str, target: Any, args: Args, kwargs: Kwargs) -> object:
        if self.session.quietly(purity.is_foreign, (target, args, kwargs), 4):
            raise CannotTry
        if op == "call_method":
            if structures.contents(args[0]) is None:  # it could not be copied, as a generator
                self.session.quietly(self.watcher.watch, args[0], "an object that it uses")
            target, args = args[0] if target == "__call__" else getattr(args[0], target), args[1:]
        self.session.report_call(target)
        result = target(*args, **kwargs)
        if hasattr(target, "cache_info"):  # the cache holds these very tensors, for later calls
            for tensor in self.session.quietly(nesting.tensors_in, result):
                self.session.quietly(self.shadows.sandbox().protect, tensor)
        return result

    def _run_unseen(self, work: Callable[[], object]) -> object:
        context = contextvars.copy_context()
        for variable, value in self.context_variables().items():
            context.run(variable.set, value)
        watched = [entry for call in self.session.calls for entry, _ in call.watched.values()]
        try:
            with _as_in_eager(), self.watcher.undoing_writes(watched):
                return context.run(self.session.run, Phase.EVALUATING, work)
        finally:
            self.session.forget_unwound_frames()


def _put_back(tensor: torch.Tensor, before: torch.Tensor) -> None:
    if tensor.shape == before.shape:  # `out=` may have resized it
        with torch.inference_mode(tensor.is_inference()):
            tensor.copy_(before)


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else dispatcher.mutation_count(tensor)


def _for_the_log(outcome: Outcome | None) -> Outcome | None:
    if outcome is None:
        return None
    value, containers = outcome.value, outcome.containers
    if containers:
        value, containers = sketch((value, containers))
    else:
        value = sketch(value)
    return Outcome(value, outcome.findings, containers, outcome.error)


@contextlib.contextmanager
def _as_in_eager() -> Iterator[None]:
    """Let a leaf see no tracer, and run without compiling if it is under ``torch.compile``."""
    with contextlib.ExitStack() as stack:
        stack.callback(fx_internals.set_fx_tracing, fx_internals.set_fx_tracing(False))
        if compilers.is_dynamo_loaded():
            stack.enter_context(compilers.without_compiling())
        yield
