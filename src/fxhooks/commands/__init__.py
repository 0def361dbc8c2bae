"""What the ``fxhooks`` command does, apart from reading its arguments."""

from fxhooks.errors import FxHooksError


class UsageError(FxHooksError):
    """A bad argument: the command prints one line, and exits with status 2."""
