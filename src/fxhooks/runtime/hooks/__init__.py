"""Node hooks on a traced module."""
