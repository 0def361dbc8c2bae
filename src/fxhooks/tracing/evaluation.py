"""Running one node on example values, so that the tracer knows its result."""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from fxhooks import torch_private
from fxhooks.runtime import structures
from fxhooks.tracing.lowering import LITERAL_TYPES, closure_of
from fxhooks.tracing.proxies import Method, Value
from fxhooks.tracing.session import Phase

if TYPE_CHECKING:
    from fxhooks.tracing.run import Trace


FAILS_ON_EXAMPLES = "on the example inputs"


def realize(trace: "Trace", value: Any, copies: dict[int, Any]) -> Any:
    """``value`` with example values for its proxies. Containers are copied, and noted by id."""
    cls = type(value)
    if cls in LITERAL_TYPES:
        return value
    if cls is Value:
        return value.fx_known.value
    if id(value) in copies:
        return copies[id(value)]

    def inner(each: Any) -> Any:
        return realize(trace, each, copies)

    if isinstance(value, torch.Tensor):
        return trace.shadows.tensor(value)
    if cls is tuple:
        return tuple([inner(each) for each in value])
    if cls is slice:
        return slice(inner(value.start), inner(value.stop), inner(value.step))
    if cls is Method:
        return getattr(inner(value.owner), value.name)
    if cls is types.MethodType:
        return structures.bind(inner(value.__func__), inner(value.__self__))
    if cls is functools.partial:
        return structures.partial(inner(value.func), inner(value.args), inner(value.keywords))
    if cls is types.FunctionType and trace.monitor.is_local(value.__code__):
        return structures.closure(value, *map(inner, closure_of(value)))
    if cls in (list, dict) or trace.boundaries.is_structure(value):
        groups = ({inner(k): inner(v) for k, v in g.items()} for g in structures.parts(value))
        copies[id(value)] = structures.build(cls, *groups)
        return copies[id(value)]
    return value


def apply(op: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


@contextlib.contextmanager
def _as_in_eager() -> Iterator[None]:
    """Let a leaf see no tracer, and run without compiling if it is under ``torch.compile``."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch_private.set_fx_tracing, torch_private.set_fx_tracing(False))
        if torch_private.is_dynamo_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def evaluate(trace: "Trace", op: str, target: Any, args: Any, kwargs: Any, unseen: bool) -> Any:
    """Run an operation in the sandbox. Code that is ``unseen`` is also watched for writes."""
    session = trace.session
    sandbox = trace.shadows.sandbox()
    sandbox.reset()
    try:
        with sandbox:
            if unseen:
                with _as_in_eager():
                    return session.run(Phase.EVALUATING, apply, op, target, args, kwargs)
            session.phase = Phase.EVALUATING
            return apply(op, target, args, kwargs)
    except Exception as error:
        session.phase = Phase.PAUSED
        raise session.flag(
            f"it raises {type(error).__name__} {FAILS_ON_EXAMPLES}: {error}"
        ) from error
    finally:
        session.phase = Phase.PAUSED
        if unseen:
            trace.watcher.restore()
