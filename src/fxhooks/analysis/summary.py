"""Moved."""

from fxhooks.display.summary import summary  # noqa: F401
