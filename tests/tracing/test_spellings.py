"""What the tracer does not understand it keeps whole, wherever the model's code lies."""

import argparse
import collections
import importlib.util
import itertools
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from support import module
from torch import nn
from tracing import spellings
from tracing.stories import either_way, follow, rows

import fxhooks

CASES = [
    name
    for name, each in vars(spellings).items()
    if isinstance(each, type) and spellings.Case in each.__mro__[1:]
]
RECOVERING = [name for name in CASES if getattr(spellings, name).recovers]
LEAVES = [name for name in CASES if getattr(spellings, name).needs_a_leaf]
NUMBERS = itertools.count()


@pytest.fixture(scope="module", params=["project", "site-packages"])
def source(request, tmp_path_factory):
    if request.param == "project":
        return Path(spellings.__file__)
    folder = tmp_path_factory.mktemp("environment") / "site-packages"
    folder.mkdir()
    return Path(shutil.copy(spellings.__file__, folder))


@pytest.fixture
def load(source, monkeypatch):
    def load(case):
        spec = importlib.util.spec_from_file_location(f"spellings_{next(NUMBERS)}", source)
        loaded = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, loaded)
        spec.loader.exec_module(loaded)
        return getattr(loaded, case)()

    return load


def steps(case_of):
    def change(model, runner):
        case_of(model).change()

    return [rows(3), rows(3), change, rows(3), rows(2, -1), change, rows(3)]


@either_way
@pytest.mark.parametrize("case", CASES)
def test_in_a_child(case, examples, load):
    follow(lambda: nn.Sequential(load(case)), steps(lambda model: model[0]), examples)


@pytest.mark.parametrize("case", [name for name in CASES if name not in RECOVERING + LEAVES])
def test_in_the_root(case, load):
    follow(lambda: load(case), steps(lambda model: model))


@pytest.mark.parametrize("case", LEAVES)
def test_root_that_would_have_to_be_a_leaf_is_refused(case, load):
    with pytest.raises(fxhooks.TraceError, match="The root cannot be a leaf"):
        fxhooks.symbolic_trace(load(case), example_args=rows(3))


@pytest.mark.parametrize("case", CASES)
def test_after_a_missed_guard(case, load):
    """The child's call is open by then, so it is too late to make it a leaf."""

    def build():
        made = load(case)

        class Late(type(made)):
            def forward(self, x):
                return x + 1 if x.shape[0] == 1 else super().forward(x)

        made.__class__ = Late
        return nn.Sequential(made)

    is_refused = case == "CellThatChangesAfterAHookIsAdded"
    with pytest.raises(fxhooks.GuardError, match="leaf_modules") if is_refused else nullcontext():
        follow(build, [rows(1), *steps(lambda model: model[0])])


class Batch:
    def __init__(self, x):
        self._x = x

    @property
    def x(self):
        return self._x


PACKINGS = {
    "property": (Batch, lambda batch: batch.x),
    "namespace": (lambda x: argparse.Namespace(x=[x]), lambda batch: batch.x[0]),
    "userdict": (lambda x: collections.UserDict(x=x), lambda batch: sum(batch.values())),
    "userlist": (lambda x: collections.UserList([x, x]), sum),
    "deque": (lambda x: collections.deque([x]), lambda batch: batch.popleft()),
    "iterator": (lambda x: iter([x, -x, x]), lambda batch: next(batch) * next(batch)),
    "generator": (lambda x: (each for each in x), lambda batch: next(batch) - next(batch)),
    "closure": (lambda x: lambda: x, lambda batch: batch()),
    "view": (lambda x: {"x": x}.values(), sum),
    "array": (lambda x: x.numpy(), lambda batch: torch.from_numpy(batch)),
}


@either_way
@pytest.mark.parametrize("kind", PACKINGS)
def test_object_as_an_argument(kind, examples):
    pack, unpack = PACKINGS[kind]

    def build():
        return module(lambda self, batch: self.fc(unpack(batch)), fc=nn.Linear(4, 4))

    calls = [lambda model, runner, x=x: runner(pack(x)) for x in (rows(3), rows(3, -1), rows(2))]
    options = {"example_args": (pack(rows(3) * 9),)} if examples else {}
    follow(build, calls, False, **options)


def test_loop_over_a_generator_needs_a_leaf():
    def build():
        return module(lambda self, batch: self.fc(sum(batch)), fc=nn.Linear(4, 4))

    with pytest.raises(fxhooks.TraceError, match="loops over an iterator"):
        fxhooks.symbolic_trace(build(), example_args=((each for each in rows(3)),))
    calls = [lambda model, runner, n=n: runner(each for each in rows(n)) for n in (3, 2)]
    follow(lambda: nn.Sequential(build()), calls, False)


@pytest.mark.parametrize(
    ("read", "change"),
    [
        (lambda: len(sys.argv), lambda patch: patch.setattr(sys, "argv", [*sys.argv, "--more"])),
        (lambda: len(np.geterr()["divide"]), lambda patch: np.seterr(divide="ignore")),
    ],
)
def test_state_of_a_library(read, change, monkeypatch):
    model = nn.Sequential(module(lambda self, x: x * read()))
    with np.errstate(divide="warn"):
        traced, before = fxhooks.symbolic_trace(model), model(rows(3))
        change(monkeypatch)
        assert torch.equal(traced(rows(3)), model(rows(3)))
        assert not torch.equal(traced(rows(3)), before)


def test_iterator_that_the_root_and_a_leaf_share_is_not_advanced():
    ticks = itertools.count()
    child = module(lambda self, x: x * next(ticks))
    model = module(lambda self, x: self.child(x) + next(ticks), child=child)
    fxhooks.symbolic_trace(model, example_args=rows(3))
    assert next(ticks) == 0
