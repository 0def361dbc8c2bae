"""Adding hooks to, and taking shims from, a graph that exists."""
