"""Moved."""

from fxhooks.display.picture import draw  # noqa: F401
