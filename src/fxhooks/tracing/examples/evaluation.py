"""Running one node on example values, so that the tracer knows its result."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fxhooks import torch_private
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.examples.sandbox import Findings
from fxhooks.tracing.examples.shadows import Shadows
from fxhooks.tracing.examples.watcher import Watcher
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.options import Args, Kwargs
from fxhooks.tracing.session import Session


class Outcome(NamedTuple):
    value: object
    findings: Findings


def apply(op: str, target: Any, args: Args, kwargs: Kwargs) -> object:
    if op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


class Evaluator:
    def __init__(self, session: Session, shadows: Shadows, watcher: Watcher) -> None:
        self.session = session
        self.shadows = shadows
        self.watcher = watcher

    def evaluate(
        self, op: str, target: object, args: Args, kwargs: Kwargs, unseen: bool = False
    ) -> Outcome:
        """Run an operation in the sandbox. Code that is ``unseen`` is also watched for writes."""
        session, sandbox = self.session, self.shadows.sandbox()
        findings = sandbox.findings = Findings()
        try:
            with sandbox, _as_in_eager() if unseen else contextlib.nullcontext():
                if unseen:
                    session.switch(Phase.EVALUATING)
                session.phase = Phase.EVALUATING  # an operation needs no profile function
                try:
                    return Outcome(apply(op, target, args, kwargs), findings)
                finally:
                    session.switch(Phase.PAUSED)
        except Exception as error:
            reason = f"it raises {type(error).__name__} on the example inputs: {error}"
            raise session.flag(Cause.FAILS_ON_EXAMPLES, reason) from error
        finally:
            if unseen:
                self.watcher.restore()


@contextlib.contextmanager
def _as_in_eager() -> Iterator[None]:
    """Let a leaf see no tracer, and run without compiling if it is under ``torch.compile``."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch_private.set_fx_tracing, torch_private.set_fx_tracing(False))
        if torch_private.is_dynamo_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
