"""Moved."""

from fxhooks.validation.parity import assert_parity, validate  # noqa: F401
