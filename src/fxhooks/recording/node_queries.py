"""Hearing of the graphs that a traced module adds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import fx

from fxhooks.runtime.module import TracedModule


@contextmanager
def on_new_graphs(gm: fx.GraphModule, listener: Callable[[fx.Graph], None]) -> Iterator[None]:
    """Call ``listener`` with each graph that ``gm`` traces, in time to hook it before it runs."""
    listeners = gm.graph_set().listeners if isinstance(gm, TracedModule) else []
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
