"""Collecting the inputs, outputs and gradients of modules."""
