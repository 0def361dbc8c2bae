"""Questions and edits on any graph, with no tracer."""
