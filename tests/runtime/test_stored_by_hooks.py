"""A root that reads what its hooks store, which no trace has run."""

import pytest
from support import assert_same, data
from torch import nn

import fxhooks


class Matching(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.register_buffer("seen", None)
        self.fc.register_forward_hook(self.store)

    def store(self, module, args, output):
        self.seen = output.tanh()

    def forward(self, x):
        return self.fc(x) + 2 * self.seen


def eager(model):
    return lambda x: model.fc(x) + 2 * model.fc(x).tanh()


@pytest.mark.parametrize("examples", [None, (data(),)])
def test_the_second_call_is_traced(examples):
    model = Matching()
    traced = fxhooks.symbolic_trace(model, example_args=examples)
    for rows in (2, 2, 5):
        assert_same(traced, eager(model), data(rows, 4))
    assert "mul" in [node.name for node in traced.graph.nodes]


def test_a_second_failure_is_reported():
    model = Matching()
    model.register_forward_hook(lambda module, args, output: setattr(module, "seen", None))
    traced, x = fxhooks.symbolic_trace(model), data()
    want = model(x)
    assert_same(traced, lambda x: want, x)
    with pytest.warns(fxhooks.EagerFallbackWarning, match="NoneType"):
        assert_same(traced, lambda x: want, x)
