"""The mark of the nodes inside a checkpoint."""

from fxhooks.tracing.numbering import IN_CHECKPOINT  # noqa: F401
