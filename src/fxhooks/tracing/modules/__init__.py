"""The inputs, attributes and calls of modules."""
