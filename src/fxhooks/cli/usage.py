"""Faults in how the command was called, which it answers with one line and status 2."""

import importlib
from types import ModuleType

from fxhooks.errors import FxHooksError


class UsageError(FxHooksError):
    """A bad argument, a file that cannot be read, or a library that is not installed."""


def library(name: str) -> ModuleType:
    """Import a module of an optional package."""
    package = name.partition(".")[0]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise UsageError(f"This model needs {package}: pip install {package}") from error
