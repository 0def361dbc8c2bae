"""The same calls on an eager model and on a trace of its twin, with all effects compared."""

import random

import numpy as np
import pytest
import torch
from support import assert_equal

import fxhooks
from fxhooks.objects.nesting import map_tensors, tensors_in

either_way = pytest.mark.parametrize("examples", [False, True], ids=["blind", "examples"])


def rows(count, sign=1):
    """An input with this many rows, all of whose numbers have this sign."""
    return sign * torch.linspace(0.25, 1.5, count * 4).view(count, 4)


def copied(value):
    return map_tensors(lambda each: each.detach().clone(), value)


def seed():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def story(model, runner, steps, look):
    """A step is an input, or a function of the model and of what runs it."""
    log = []
    for path, each in list(model.named_modules())[1:]:
        each.register_forward_pre_hook(lambda *_, path=path: log.append(f"in {path}"))
        each.register_forward_hook(lambda *_, path=path: log.append(f"out {path}"))
    seed()
    for step in steps:
        result = step(model, runner) if callable(step) else runner(step.clone())
        attached = [each for each in tensors_in(result) if each.requires_grad]
        if attached:
            sum(each.sum() for each in attached).backward()
        gradients = [each.grad for each in model.parameters()]
        log.append(copied([result, len(attached), gradients, dict(model.state_dict())]))
        log.append(copied([look(model), torch.rand(1), random.random(), np.random.rand()]))
    return log


def follow(build, steps, examples=True, look=lambda model: None, **options):
    """Assert that a trace of ``build()`` goes through the steps as in eager, and return it.

    The first step is the example. ``look`` reads further state of the model after each step.
    """
    seed()
    eager = build()
    want = story(eager, eager, steps, look)
    seed()
    model = build()
    if examples:
        options.setdefault("example_args", steps[0])
    traced = fxhooks.symbolic_trace(model, **options)
    assert_equal(story(model, traced, steps, look), want)
    return traced


def count(traced):
    return len(fxhooks.explain(traced).graphs)


def kept_whole(traced):
    """The leaves and whole functions of all graphs."""
    graphs = fxhooks.explain(traced).graphs
    return sorted({name for each in graphs for name in (*each.leaves, *each.functions)})
