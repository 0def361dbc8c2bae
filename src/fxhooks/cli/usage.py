"""The error that the command answers with status 2."""

from fxhooks.errors import FxHooksError


class UsageError(FxHooksError):
    """A bad argument: the command prints one line, and exits with status 2."""
