"""Moved."""

from fxhooks.validation.comparison import compare  # noqa: F401
