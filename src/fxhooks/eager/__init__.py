"""Node hooks that are fired by the model's own code, with no graph."""
