"""Code that runs after an error: ``except``, ``finally`` and ``__exit__``.

A graph is the path on which nothing raises, so it holds no handler. Where that would show, the
function with the handler is kept whole, or else its module. If that is the root, the traced module
has no graph and the model's own ``forward`` runs.
"""

from types import FrameType

from torch import fx

from fxhooks.ir import effects
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.failures import Cause, Untraceable
from fxhooks.tracing.session import Session


def refuse_to_lose_a_handler(session: Session) -> None:
    """Fail each open call that has an ``except`` round the operation just recorded.

    If that node raised in a graph, no handler would recover.
    """
    inner = session.call
    for call in session.calls:
        for running, spans in call.recovering.items():
            if call.failure is None and any(running.f_lasti in span for span in spans):
                failure = Untraceable(Cause.HANDLER, "it catches the errors of a tensor operation")
                session.call = call
                failure.suspects = session.suspects(frames.of_this_call(running))
                session.call, call.failure = inner, failure


def refuse_to_lose_a_cleanup(session: Session, node: fx.Node) -> None:
    """After an error, a graph would not run ``node`` if it is in a ``finally`` or an ``__exit__``.

    The decorators of a root often restore attributes there, which only the failed call has read.
    So they cost the root its graph only for a write to a tensor or to a setting.
    """
    running = frames.of_the_model()
    for index, frame in enumerate(running):
        if frames.is_the_models(frame) and _is_cleaning_up(frame):
            failure = Untraceable(Cause.HANDLER, "it has work to do even after an error")
            failure.suspects = session.suspects(running[index:])
            can_be_whole = not session.in_root or (session.auto_leaf and failure.suspects)
            is_harmless = frame.f_code in session.call.body[:-1] and effects.only_rebinds(node)
            writes = effects.written_by(node, session.calls[0].module)
            if can_be_whole or effects.must_run(node) or (writes and not is_harmless):
                session.blame(failure)


def refuse_setting(session: Session, setter: str) -> Untraceable:
    """Blame the running code for changing a setting of PyTorch, which no node can do."""
    models = [each for each in frames.of_the_model() if frames.is_the_models(each)]
    is_restored = session.in_root and any(
        bytecode.scan(each.f_code).cleanup_lines or each.f_code.co_name == "__enter__"
        for each in models
    )
    failure = session.flag(Cause.SETTING, f"it changes PyTorch's settings with {setter}")
    failure.needs_own_forward = is_restored
    return failure


def _is_cleaning_up(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_name == "__exit__" or frame.f_lineno in bytecode.scan(code).cleanup_lines
