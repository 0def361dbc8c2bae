"""Small models, and short ways to compare one call with eager's. ``harness`` compares more."""

import contextlib
import copy
import inspect
import sys

import torch
from harness import first_difference
from torch import nn

import fxhooks
from fxhooks.objects.nesting import leaves, map_tensors


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.act = nn.Tanh()
        self.gain = nn.Parameter(torch.randn(4))
        self.scale = 2

    def forward(self, x):
        out = self.fc(x) * self.gain
        out += x
        return self.act(out) * self.scale


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 4)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu"):
            return self.fc(x)


def module(forward, **members):
    """A module of a new class, whose ``forward`` is the given function."""
    result = type("Custom", (nn.Module,), {"forward": forward})()
    for name, value in members.items():
        setattr(result, name, value)
    return result


def nested(forward, **members):
    """The same as the child ``1`` of a model, where it can become a leaf."""
    return nn.Sequential(nn.Linear(4, 4), module(forward, **members))


def data(*shape):
    return torch.randn(shape or (3, 4))


def assert_equal(got, want):
    assert type(got) is type(want)
    difference = first_difference(dict(leaves(want)), dict(leaves(got)))
    assert not difference, f"The results differ at {difference}"


def seeded(function, *args, **kwargs):
    args, kwargs = map_tensors(torch.clone, (args, kwargs))
    torch.manual_seed(7)
    return function(*args, **kwargs)


def assert_same(traced, model, *args, **kwargs):
    assert_equal(seeded(traced, *args, **kwargs), seeded(model, *args, **kwargs))


def twins(model, **options):
    """An eager copy of the model, and a trace of it, with nothing shared between them."""
    return copy.deepcopy(model), fxhooks.symbolic_trace(model, **options)


def leaves_of(traced):
    return fxhooks.explain(traced).leaves


def record(model, log=None):
    """Log every module's call: its path, and copies of its arguments and its result."""
    log = [] if log is None else log
    for path, each in model.named_modules():
        each.register_forward_hook(
            lambda _, *seen, path=path: log.append((path, map_tensors(torch.clone, seen))),
            with_kwargs=True,
        )
    return log


@contextlib.contextmanager
def never_runs(*modules):
    """Fail if the Python ``forward`` of one of these modules starts, eagerly or to be traced."""
    watched = {inspect.unwrap(type(each).forward).__code__ for each in modules}
    started, previous = [], sys.gettrace()
    sys.settrace(
        lambda frame, *_: started.append(frame.f_code) if frame.f_code in watched else None
    )
    try:
        yield
    finally:
        sys.settrace(previous)
    assert not started
