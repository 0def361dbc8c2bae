"""Moved."""

from fxhooks.display.explanation import explain  # noqa: F401
