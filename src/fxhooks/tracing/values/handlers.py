"""Code that runs after an error: ``except``, ``finally`` and ``__exit__``.

A graph is the path on which nothing raises, so it holds no handler. Where that would show, the
function with the handler is kept whole, or else its module. If that is the root, the traced module
has no graph and the model's own ``forward`` runs.

The exception is a handler that only wraps the error in another::

    try:
        y = self.table(ids)
    except IndexError as error:
        raise ValueError("An id is out of range.") from error

It needs nothing but the error and the globals, so each node inside the ``try`` keeps its source
in ``meta[nodes.HANDLERS]``, and generated code runs that if the node raises.
"""

import ast
import contextlib
import functools
import linecache
import sys
from types import CodeType

from torch import fx

from fxhooks.ir import effects, nodes
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.failures import Cause, Untraceable
from fxhooks.tracing.session import Session


def follow_handlers(session: Session, node: fx.Node, may_fail: bool = True) -> None:
    """Note on ``node`` each ``except`` round it that a graph can run, and blame any other."""
    for call in session.calls:
        for frame, spans in call.recovering.items():
            if not any(frame.f_lasti in span for span in spans):
                continue
            home = frame.f_globals.get("__name__")
            is_importable = getattr(sys.modules.get(str(home)), "__dict__", None) is frame.f_globals
            is_a_try = is_importable and spans is bytecode.scan(frame.f_code).recovering
            if is_a_try and (statement := _wrapping_try(frame.f_code, frame.f_lineno)):
                node.meta[nodes.HANDLERS] = (*node.meta.get(nodes.HANDLERS, ()), (home, statement))
            elif may_fail and call.failure is None:
                inner, session.call = session.call, call
                reason = "it catches the errors of a tensor operation"
                call.failure = session.failure(Cause.HANDLER, reason, frames.of_this_call(frame))
                session.call = inner


@functools.lru_cache(maxsize=256)
def _wrapping_try(code: CodeType, line: int) -> str | None:
    """The source of the ``try`` statements round a line, with ``raise __error__`` as their body.

    It is ``None`` unless each handler only raises, and reads no variable of the function.
    """
    body: list[ast.stmt] = ast.parse("raise __error__").body
    variables = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    for each in reversed(_tries_in(code.co_filename)):
        if code.co_firstlineno <= each.lineno <= line < each.handlers[0].lineno:
            if not all(_only_raises(handler, variables) for handler in each.handlers):
                return None
            body = [ast.Try(body, each.handlers, [], [])]
    return ast.unparse(body[0]) if isinstance(body[0], ast.Try) else None


def _tries_in(filename: str) -> list[ast.Try]:
    """The ``try`` statements of a file that have an ``except``, each before those inside it."""
    with contextlib.suppress(SyntaxError):  # the file may have been edited since it was imported
        tree = ast.parse("".join(linecache.getlines(filename)))
        return [each for each in ast.walk(tree) if isinstance(each, ast.Try) and each.handlers]
    return []


def _only_raises(handler: ast.ExceptHandler, variables: set[str]) -> bool:
    """Whether a handler ends in ``raise``, after only assignments, and needs no ``variables``."""
    *before, last = handler.body
    targets = [t for each in before for t in getattr(each, "targets", [None])]
    if not (isinstance(last, ast.Raise) and all(isinstance(each, ast.Name) for each in targets)):
        return False
    unset = variables - {handler.name}
    for part in filter(None, (handler.type, *handler.body)):
        names = [each for each in ast.walk(part) if isinstance(each, ast.Name)]
        if any(each.id in unset and isinstance(each.ctx, ast.Load) for each in names):
            return False
        unset -= {each.id for each in getattr(part, "targets", ())}
    return True


def refuse_to_lose_a_cleanup(session: Session, node: fx.Node) -> None:
    """Blame a ``finally`` or an ``__exit__`` round ``node``: after an error, a graph would skip it.

    The decorators of a root often restore attributes there, which only the failed call has read.
    So they cost the root its graph only for a write to a tensor or to a setting.
    """
    running = frames.of_the_model()
    for index, line in enumerate(session.lines.running()):
        if line.is_cleaning_up:
            reason = "it has work to do even after an error"
            failure = session.failure(Cause.HANDLER, reason, running[index:])
            can_be_whole = not session.in_root or (session.options.auto_leaf and failure.suspects)
            is_harmless = line.code in session.call.body[:-1] and effects.only_rebinds(node)
            writes = effects.written_by(node, session.tree.root)
            if can_be_whole or effects.must_run(node) or (writes and not is_harmless):
                session.blame(failure)


def refuse_setting(session: Session, setter: str) -> Untraceable:
    """Blame the running code for changing a setting of PyTorch, which no node can do."""
    failure = session.flag(Cause.SETTING, f"it changes PyTorch's settings with {setter}")
    codes = [each.f_code for each in frames.of_the_model() if frames.is_the_models(each)]
    is_restored = any(bytecode.scan(c).cleanup_lines or c.co_name == "__enter__" for c in codes)
    failure.needs_own_forward = is_restored and session.in_root
    return failure
