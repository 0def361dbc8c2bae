"""A traced graph: its special nodes, its provenance, its calls and the names of its values."""
