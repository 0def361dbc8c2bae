"""What the scan of a function's bytecode finds, on whichever Python runs the tests."""

import os

import pytest
import torch
from support import assert_same, data, module

import fxhooks
from fxhooks.tracing.cpython import bytecode


def either(a, b, flag):
    return (a if flag else b) is None


def renamed(a, b, flag):
    other = a
    return other is b


def walrus(a, b, flag):
    return (result := flag(a)) is b and result


def unpacked(a, b, flag):
    first, second = a
    return first if second is None else b


@pytest.mark.parametrize(
    ("function", "tested"),
    [
        (either, {"a", "b"}),
        (renamed, {"a", "b", "other"}),
        (walrus, {"b", "result"}),
        (unpacked, {"second"}),
    ],
)
def test_the_variables_that_reach_an_identity_test(function, tested):
    assert set(bytecode.scan(function.__code__).locals_tested) == tested


def test_a_callee_is_told_from_a_value():
    def function(self, paths):
        os.mkdir(self.write)
        return isinstance(paths, list) and tuple(map(os.remove, paths))

    scan = bytecode.scan(function.__code__)
    assert {"mkdir", "isinstance", "map"} <= scan.called
    assert scan.used_as_values.keys() & {"mkdir", "remove", "write", "list"} == {"remove"}


def test_a_dtype_named_float_leaves_a_size_symbolic():
    model = module(lambda self, x: x.to(torch.float) * float(x.shape[0]))
    traced = fxhooks.symbolic_trace(model, example_args=data(), max_graphs=1)
    assert_same(traced, model, data(5, 4))
