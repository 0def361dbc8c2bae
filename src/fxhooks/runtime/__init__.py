"""The traced module, its set of graphs, and the choice between them at each call."""
