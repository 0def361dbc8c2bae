"""A call carries on after a guard, whatever has happened to the leaves that ran before it."""

import pytest
from support import assert_equal, assert_same, data, leaves_of, module, twins
from torch import nn
from torch.nn.utils import parametrize

import fxhooks


def fills_a_list(self, x):
    if not self.seen:
        x = x.sin().cos()
    self.seen.append(1)
    return x


def grows_a_list(self, x):
    for each in self.seen:
        x = x * each
    self.seen.append(2)
    return x


def then_branches(self, x):
    y = self.child(x)
    return y + 1 if x.shape[0] > 1 else y - 1


@pytest.mark.parametrize("forward", [fills_a_list, grows_a_list])
def test_a_leaf_whose_state_has_changed(forward):
    model = module(then_branches, child=module(forward, seen=[]))
    eager, traced = twins(model, example_args=data())
    assert list(leaves_of(traced)) == ["child"]
    for x in (data(), data(1, 4), data(1, 4)):
        assert_equal(traced(x), eager(x))


def test_a_leaf_whose_code_has_changed():
    child = module(lambda self, x: x if x.sum() > 0 else -x)
    eager, traced = twins(module(then_branches, child=child), example_args=data())
    type(child).forward = lambda self, x: x * 2
    x = data(1, 4)
    assert_equal(traced(x), eager(x))


@pytest.mark.parametrize("is_added", [True, False])
def test_a_weight_that_has_gained_or_lost_a_parametrization(is_added):
    def forward(self, x):
        weight = self.fc.weight
        y = x @ weight
        return y if len(y) > 1 else y @ weight

    def add():
        parametrize.register_parametrization(model.fc, "weight", nn.Tanh())

    model = module(forward, fc=nn.Linear(4, 4))
    if not is_added:
        add()
    traced = fxhooks.symbolic_trace(model, example_args=data())
    add() if is_added else parametrize.remove_parametrizations(model.fc, "weight")
    assert_same(traced, model, data(1, 4))
