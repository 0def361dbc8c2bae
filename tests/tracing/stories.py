"""What the tracer's tests share: inputs, and questions about a traced module."""

import pytest
import torch
from harness import follow as follow

import fxhooks

either_way = pytest.mark.parametrize("examples", [False, True], ids=["blind", "examples"])


def rows(count, sign=1):
    """An input with this many rows, all of whose numbers have this sign."""
    return sign * torch.linspace(0.25, 1.5, count * 4).view(count, 4)


def count(traced):
    return len(fxhooks.explain(traced).graphs)


def kept_whole(traced):
    """The leaves and whole functions of all graphs."""
    graphs = fxhooks.explain(traced).graphs
    return sorted({name for each in graphs for name in (*each.leaves, *each.functions)})
