"""Graphs that leave fxhooks and come back: ``strip``, ``attach`` and ``transform``."""
