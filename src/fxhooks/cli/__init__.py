"""The ``fxhooks`` command."""

from fxhooks.cli.arguments import main

__all__ = ["main"]
