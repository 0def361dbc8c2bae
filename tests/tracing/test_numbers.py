"""Numbers stay symbolic as long as they only flow into operations."""

import math

import numpy as np
import pytest
import torch
from support import module
from torch import nn
from torch.nn import functional
from tracing.stories import count, either_way, follow, kept_whole, rows

INPUTS = [rows(3), rows(5, -1), rows(2), rows(8), rows(1, -1)]
FLOWING = {
    "int": lambda x: x[: int(x.shape[0] * 0.7) + 1],
    "float": lambda x: x / float(x.size(0)) ** 0.5,
    "len": lambda x: x.reshape(len(x) * 2, -1),
    "range": lambda x: x[list(range(1))] + x[range(len(x)), 0].sum(),
    "tensor of a range": lambda x: x * torch.tensor(range(len(x)))[:, None],
    "min": lambda x: x.topk(min(3, x.shape[0]), dim=0).values,
    "max": lambda x: functional.pad(x, (0, max(0, 4 - len(x)))) * max(x.shape),
    "round": lambda x: x * round(x.shape[0] / 3) + abs(2 - x.shape[0]),
    "divmod": lambda x: x * divmod(x.shape[0], 3)[1] + pow(2, x.shape[0]),
    "math": lambda x: x * math.ceil(math.log2(len(x))) / math.prod(x.shape),
    "numpy": lambda x: x / np.sqrt(x.shape[0]) + np.log(len(x)),
    "numpy dtype": lambda x: x * torch.tensor([np.sqrt(x.shape[0])]),
    "numpy product": lambda x: x.reshape(int(np.prod(x.shape))),
    "item": lambda x: x / x.abs().max().item(),
    "item as a size": lambda x: x.new_ones(int(x.abs().sum().item()), 2),
    "float of a tensor": lambda x: x * math.exp(float(x.mean())),
    "comparison": lambda x: x * (x.shape[0] > 2),
    "interpolate": lambda x: functional.interpolate(x[None], size=int(len(x) * 1.5)),
}


@either_way
@pytest.mark.parametrize("is_root", [False, True], ids=["child", "root"])
@pytest.mark.parametrize("name", FLOWING)
def test_one_graph_serves_every_size(name, is_root, examples):
    function = FLOWING[name]

    def build():
        made = module(lambda self, x: function(x))
        return made if is_root else nn.Sequential(made)

    traced = follow(build, INPUTS, examples)
    assert count(traced) == 1
    assert not examples or kept_whole(traced) == []


def test_numbers_come_out_with_eagers_types():
    def forward(self, x):
        size = x.shape[0]
        found = size / 1, int(size / 2), min(size, 2.5), math.floor(size / 2), np.sqrt(size)
        return [(type(each).__name__, each) for each in found], x.sum().item(), round(size / 3, 1)

    follow(lambda: module(forward), INPUTS)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * {1: 5, 3: 6}.get(int(x.shape[0]), 7),
        lambda x: torch.stack([x] * min(len(x), 3)),
        lambda x: x * len("-" * len(x)),
        lambda x: x * (len(x) in (2, 3)),
        lambda x: x * sorted([len(x), 4])[0],
        lambda x: x * len(x).bit_length(),
    ],
    ids=["key", "repeat", "text", "in", "sorted", "method"],
)
def test_number_that_python_needs_is_guarded(function):
    follow(lambda: module(lambda self, x: function(x)), INPUTS)


@either_way
def test_attribute_under_a_schedule(examples):
    def forward(self, x):
        return functional.dropout(x / self.temperature, min(0.5, self.temperature / 9))

    def cool(model, runner):
        model[0].temperature *= 0.9
        return runner(rows(3))

    def build():
        return nn.Sequential(module(forward, temperature=5.0))

    assert count(follow(build, [rows(3), *[cool] * 40], examples)) <= 4


def test_schedule_that_passes_a_threshold():
    def forward(self, x):
        return x * self.step if self.step < 6 else -x / self.step

    def advance(model, runner):
        model.step += 1
        return runner(rows(3))

    assert count(follow(lambda: module(forward, step=0), [rows(3), *[advance] * 40])) <= 5


def test_number_as_an_argument():
    def build():
        return module(lambda self, x, step: x * math.cos(step / 10) + int(step))

    calls = [lambda model, runner, step=step: runner(rows(3), step) for step in range(40)]
    assert count(follow(build, calls, example_args=(rows(3), 0))) == 1
