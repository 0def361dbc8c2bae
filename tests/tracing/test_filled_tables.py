"""The root reads a container that one of its methods, kept whole, has just filled."""

import copy

import pytest
import torch
from torch import nn

import fxhooks


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen, self.calls = {}, 0

    def count(self, x):
        self.seen["sum"] = self.seen.get("sum", 0) + x.sum().item()
        self.calls += 1

    def forward(self, x):
        self.count(x)
        return x * self.seen["sum"] / self.calls


class History(Counts):
    def __init__(self):
        super().__init__()
        self.seen = []

    def count(self, x):
        self.seen.append(x.sum().item())
        self.calls += 1

    def forward(self, x):
        self.count(x)
        return x * self.seen[-1] / self.calls


@pytest.mark.parametrize("examples", [None, torch.ones(2)], ids=["blind", "examples"])
@pytest.mark.parametrize("build", [Counts, History])
def test_the_first_entry_is_there_in_the_call(build, examples):
    model = build()
    eager, traced = copy.deepcopy(model), fxhooks.symbolic_trace(model, example_args=examples)
    assert not model.seen
    for x in torch.arange(6.0).view(3, 2):
        assert torch.equal(traced(x), eager(x))
    assert model.seen == eager.seen
