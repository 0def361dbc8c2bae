"""Catching what the code of a model does that never reaches a proxy."""
