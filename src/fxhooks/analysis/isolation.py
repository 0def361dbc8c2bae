"""Moved."""

from fxhooks.validation.isolation import on_copied_tensors, preserved  # noqa: F401
