"""What every generated file imports: libraries, small modules, hooks, and the log of events."""

# ruff: noqa: F401 (the generated source uses these imports)
import argparse
import bisect
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import fractions
import functools
import heapq
import io
import itertools
import logging
import math
import operator
import os
import queue
import random
import re
import statistics
import threading
import types
import warnings

import einops
import numpy as np
import torch
from harness import Remark as Remark
from harness import settings, snapshot
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fxhooks

EVENTS = []  # what hooks, context managers and the logger have seen during the current call
TRACED = []  # the traced module of the twin that is running, once it has one
NODE_HOOKS = []  # that twin's handles

Pair = collections.namedtuple("Pair", "left right")
Level = enum.Enum("Level", "LOW HIGH")


@dataclasses.dataclass
class Record:
    t: torch.Tensor
    gain: float = 1.0

    @property
    def scaled(self):
        return self.t * self.gain


def tensor(rows, seed):
    """Values whose sum changes sign with the seed. No generator is drawn from."""
    values = [
        [math.sin(seed + row * 4 + i) + seed % 3 - 1 for i in range(4)] for row in range(rows)
    ]
    return torch.tensor(values)


# Modules


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 2.0

    @property
    def doubled(self):
        return self.gain * 2

    def twice(self, z):
        return z * 2


class Shift(nn.Module):
    by = 1

    def forward(self, x):
        return x + self.by


class Both(nn.Module):
    def forward(self, x):
        return x, x * 2


class Maybe(nn.Module):
    def forward(self, x):
        return x * 2 if x.sum() > 0 else None


class Nothing(nn.Module):
    """A leaf, as it looks at data, which returns what the code that makes a mask often does."""

    def forward(self, x):
        return x if x.isinf().all() else None


class Sign(nn.Module):
    def forward(self, x):
        return bool(x.sum() > 0)


class ByData(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Picky(nn.Module):
    def forward(self, x):
        if x.sum() < 0:
            raise ValueError("negative")
        return x


class Push(nn.Module):
    def forward(self, items):
        items.append(items[0] * 2)


class Call(nn.Module):
    def forward(self, function, x):
        return function(x)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


# Functions and context managers


@functools.singledispatch
def by_class(value):
    return value


by_class.register(torch.Tensor, lambda value: value * 2)


def twice_over(x):
    yield x
    yield x * 2


def make_counter():
    count = 0

    def counter():
        nonlocal count
        count += 1
        return count

    return counter


def make_cell(value):
    def write(new):
        nonlocal value
        value = new

    return lambda: value, write


class Noting:
    def __init__(self, name):
        self.name = name

    def __enter__(self):
        EVENTS.append(("enter", self.name))

    def __exit__(self, kind, error, traceback):
        EVENTS.append(("exit", self.name, kind and kind.__name__))


@contextlib.contextmanager
def raised_gain(module):
    before, module.gain = module.gain, 5.0
    try:
        yield
    finally:
        module.gain = before


@contextlib.contextmanager
def variable_set(variable, value):
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class _NotingHandler(logging.Handler):
    def emit(self, record):
        EVENTS.append(("logged", record.getMessage()))


def noting_logger():
    logger = logging.Logger("fuzzed")
    logger.addHandler(_NotingHandler())
    return logger


# Hooks


def double_output(module, args, output):
    return output * 2


def double_input(module, args):
    return (args[0] * 2, *args[1:])


def flip_flag(module, args, kwargs):
    return args, {**kwargs, "flag": not kwargs["flag"]} if "flag" in kwargs else kwargs


def note_end(module, args, output):
    EVENTS.append(("end", snapshot(output)))


def note_gradient(module, grad_input, grad_output):
    EVENTS.append(("gradient", snapshot(grad_output)))


def note_calls(model):
    for path, module in model.named_modules():
        if path:  # the root of a trace may get a keyword argument by position
            module.register_forward_hook(functools.partial(_note_call, path), with_kwargs=True)


def _note_call(path, module, args, kwargs, output):
    EVENTS.append((path, snapshot((args, kwargs, output)), settings()))


def hook_node(model, name, hook, before=False):
    """Hook a value: on the traced module for one twin, and on the eager model for the other."""
    register = fxhooks.register_node_pre_hook if before else fxhooks.register_node_hook
    NODE_HOOKS.append(register(TRACED[0] if TRACED else model, name, hook))


def note_node(node, args, output):
    EVENTS.append((node.meta["name"], snapshot((args, output)), settings()))


def remove_hooks(model):
    while NODE_HOOKS:
        NODE_HOOKS.pop().remove()
    for module in model.modules():
        module._forward_hooks.clear()
        module._forward_pre_hooks.clear()
