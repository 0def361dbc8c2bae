"""Turning a graph into Python code."""
