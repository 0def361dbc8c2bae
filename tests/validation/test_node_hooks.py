"""validate sets the node hooks of a graph beside the same hooks on the model's own code."""

import copy

import pytest
import torch
from support import module
from torch import nn

import fxhooks


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        first, second = self.fc(x).chunk(2, -1)
        mixed = nn.functional.scaled_dot_product_attention(first, first, second)
        return (mixed + second).abs()


def doubled(node, args, output):
    return output * 2


@pytest.fixture
def x():
    return torch.randn(2, 1, 3, 4)


@pytest.mark.parametrize("name", ["0.add", "0.fc", "0", "0.attention_weights", "*.a*"])
@pytest.mark.parametrize("source", [lambda model: model, copy.deepcopy], ids=["shared", "copy"])
def test_a_hook_on_the_graph_also_runs_on_the_model(x, source, name):
    model = nn.Sequential(Attends())
    traced, before = fxhooks.symbolic_trace(source(model), example_args=x), model(x)
    fxhooks.register_node_hook(traced, name, doubled)
    assert not torch.equal(traced(x), before)
    fxhooks.assert_parity(model, traced, x, backward=True)
    assert not fxhooks.list_hooks(model) and torch.equal(model(x), before)


@pytest.mark.parametrize("is_inherited", [False, True])
def test_a_hook_that_both_have_runs_once_a_call(x, is_inherited):
    model = nn.Sequential(Attends())
    traced = fxhooks.symbolic_trace(copy.deepcopy(model), example_args=x)
    fxhooks.register_node_hook(model, "0.add", doubled)
    if is_inherited:
        traced = fxhooks.symbolic_trace(model, example_args=x)
    else:
        assert not fxhooks.validate(model, traced, x)
        fxhooks.register_node_hook(traced, "0.add", doubled)
    fxhooks.assert_parity(model, traced, x)
    fxhooks.register_node_hook(traced, "0.add", doubled)
    fxhooks.assert_parity(model, traced, x)


def test_a_hook_that_sees_another_value_is_a_mismatch_though_the_result_is_the_same(x):
    model = module(lambda self, x: (x + x).abs())
    traced = fxhooks.symbolic_trace(module(lambda self, x: (-x + -x).abs()), example_args=x)
    assert fxhooks.validate(model, traced, x)
    fxhooks.register_node_hook(traced, "add", lambda *_: None)
    (mismatch,) = fxhooks.validate(model, traced, x).mismatches
    assert (mismatch.path, mismatch.kind) == ("add", "output")


def test_a_value_that_only_a_graph_has_is_no_error(x):
    model = nn.Sequential(Attends())
    traced = fxhooks.symbolic_trace(model, example_args=x)
    fxhooks.register_node_hook(traced, ["0.getitem", "input", "add"], lambda *_: None)
    fxhooks.assert_parity(model, traced, x)
