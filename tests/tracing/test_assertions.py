"""An assertion in a graph reports the values of the call that fails it."""

import pytest
import torch
from support import assert_same, data, leaves_of, nested

import fxhooks


def in_an_f_string(self, x):
    torch._assert(x.shape[0] == 3, f"{{3}} rows, not {x.shape[0]} of {x.shape!r} ({x.dim():02})")
    return x + 1


def in_a_function(self, x):
    torch._check(x.shape[0] == 3, lambda: f"3 rows, not {x.shape[0]}")
    return x + 1


@pytest.mark.parametrize("examples", [None, (data(),)])
@pytest.mark.parametrize("forward", [in_an_f_string, in_a_function])
def test_the_message_is_eagers(forward, examples):
    model = nested(forward)
    traced = fxhooks.symbolic_trace(model, example_args=examples, max_graphs=1)
    assert not leaves_of(traced)
    assert_same(traced, model, data())
    messages = set()
    for each in (model, traced, fxhooks.strip(traced)):
        with pytest.raises((AssertionError, RuntimeError), match="rows, not 5") as caught:
            each(data(5, 4))
        messages.add(str(caught.value))
    assert len(messages) == 1
