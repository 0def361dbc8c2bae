"""An error of the tracer names the real cause, and a step that the user has not yet taken."""

import pytest
import torch
from einops.layers.torch import Rearrange
from support import Net, assert_same, data, module, nested
from torch import nn

import fxhooks


@pytest.mark.parametrize(
    "options",
    [
        {"example_kwargs": [data()]},
        {"example_kwargs": {0: data()}},
        {"example_args": [data()]},
        {"autowrap_modules": torch},
        {"autowrap_modules": ("math",)},
        {"autowrap_functions": len},
        {"autowrap_functions": ["len"]},
        {"auto_leaf": "no"},
        {"leaf_modules": None},
        {"hookable": [nn.ReLU()]},
    ],
)
def test_an_option_of_a_wrong_type_is_named(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        fxhooks.HookTracer(**options).trace(Net())


@pytest.mark.parametrize("auto_leaf", [True, False])
def test_bad_examples_are_not_blamed_on_a_module(auto_leaf):
    with pytest.raises(fxhooks.TraceError, match="give other inputs") as caught:
        fxhooks.symbolic_trace(
            nested(lambda self, x: x.view(5)), example_args=data(), auto_leaf=auto_leaf
        )
    assert "leaf_modules" not in str(caught.value)


def test_a_bad_input_that_misses_a_guard_gets_the_models_own_error():
    model = module(lambda self, x: x if len(x) == 3 else self.net(x), net=Net())
    traced = fxhooks.symbolic_trace(model, example_args=data())
    with pytest.raises(RuntimeError, match="^mat1 and mat2 shapes"):
        traced(data(2, 5))
    assert_same(traced, model, data(2, 4))


def test_examples_are_not_asked_for_twice(tmp_path):
    def forward(self, x):
        x.numpy().tofile(tmp_path / "values")
        return x

    model = module(lambda self, x: x if self.child(x).dim() else -x, child=module(forward))
    with pytest.raises(fxhooks.TraceError, match=r"Call the traced module once[^.]*1\.$"):
        fxhooks.symbolic_trace(model, example_args=data(), max_graphs=1, leaf_modules="child")


def test_a_model_that_needs_its_own_write_is_not_said_to_fail():
    def forward(self, x):
        self.index.zero_()
        return x[self.index]

    model = module(forward, index=nn.Parameter(torch.tensor([9]), requires_grad=False))
    assert_same(fxhooks.symbolic_trace(model, example_args=data()), model, data())


def test_a_model_that_needs_a_global_hook_is_not_said_to_fail():
    model = nn.Sequential(nn.Linear(2, 2))
    with nn.modules.module.register_module_forward_pre_hook(lambda _, args: args[0][:, :2]):
        assert_same(fxhooks.symbolic_trace(model, example_args=data()), model, data())


def test_a_root_that_failed_for_want_of_examples_waits_for_its_first_call():
    model = module(lambda self, x: Rearrange("r (a b) -> r a b", a=x.shape[1] // 2)(x))
    assert_same(fxhooks.symbolic_trace(model), model, data())
