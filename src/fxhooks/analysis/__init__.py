"""Checking and looking at a model."""
