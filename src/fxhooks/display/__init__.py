"""``summary``, ``draw`` and ``explain``: a model or a graph, for a person to read."""
