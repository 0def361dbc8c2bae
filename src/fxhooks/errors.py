"""The errors and warnings of fxhooks."""

import difflib
import sys
import traceback
from collections.abc import Iterable

from torch.fx import proxy


class FxHooksError(Exception):
    """Base class of every error that fxhooks defines."""


class TraceError(FxHooksError, proxy.TraceError):
    """A model cannot be recorded as a graph that behaves as it does."""


class GuardError(FxHooksError):
    """A traced module was called in a situation that its graph does not cover."""


class HookError(FxHooksError):
    """A hook cannot be placed, would be lost, or did something that a graph cannot follow."""


class ParityError(FxHooksError, AssertionError):
    """A traced module and its model behaved differently."""

    report: object  # what ``validate`` returned


class UnknownNameError(FxHooksError, ValueError):
    """A path, glob or node name matches nothing."""


class UnreachableHookWarning(UserWarning):
    """A hook sits, or could be put, where the graph will not fire it."""


class EagerFallbackWarning(UserWarning):
    """A traced module ran the model's own ``forward``, as its graph no longer applies."""


def describe_path(path: str) -> str:
    """Name the module at ``path`` in a message."""
    return f"module {path!r}" if path else "the root module"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that lists the known names nearest to ``name``."""
    nearest = difflib.get_close_matches(name, [each for each in known if each], n=3, cutoff=0)
    return f"The nearest are {', '.join(map(repr, nearest))}." if nearest else "There are none."


def callers_level() -> int:
    """The ``stacklevel`` of the user's call, above the frames of fxhooks and PyTorch."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    packages = (str(frame.f_globals.get("__name__", "torch")).partition(".")[0] for frame in frames)
    return next((i for i, name in enumerate(packages, 1) if name not in ("fxhooks", "torch")), 1)
