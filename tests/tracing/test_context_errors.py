"""The handlers of a generator or a context manager see the errors that they see in eager."""

import contextlib
import sys

import pytest
import torch
from support import leaves_of, module
from torch import nn

import fxhooks

GOOD, BAD = torch.tensor([1]), torch.tensor([9])


class BadId(Exception):
    pass


def wrapping(x):
    try:
        yield x
    except IndexError as error:
        raise BadId from error


def suppressing(x):
    with contextlib.suppress(IndexError):
        yield x
        yield torch.ones(5)[x]


wraps = contextlib.contextmanager(wrapping)


@contextlib.contextmanager
def delegates(x):
    yield from wrapping(x)


class Quiet:
    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        pass


class Raises(Quiet):
    def __exit__(self, kind, error, traceback):
        if kind is IndexError:
            raise BadId from error


class CallsAHelper(Quiet):
    def __exit__(self, *error):
        self.check(error[1])

    def check(self, error):
        if error:
            raise BadId from error


class AsksPython(Quiet):
    def __exit__(self, *_):
        if sys.exc_info()[0]:
            raise BadId from sys.exc_info()[1]


class HandsOn:
    def __init__(self, inner):
        self.inner = inner

    def __enter__(self):
        self.inner.__enter__()

    def __exit__(self, *error):
        self.inner.__exit__(*error)


@contextlib.contextmanager
def holds_a_class():
    with Raises():
        yield


def inside(make):
    def forward(self, x):
        with make():
            return self.table(x)

    return forward


def on_a_stack(self, x):
    with contextlib.ExitStack() as stack:
        stack.enter_context(Raises())
        return self.table(x)


def after_an_inner_block(self, x):
    with Raises():
        with Raises():
            pass
        return self.table(x)


def after_the_block(self, x):
    with Raises():
        pass
    return self.table(x)


def with_an_inner_try(self, x):
    with wraps(None):
        try:
            return self.table(x)
        except IndexError as error:
            raise KeyError("inner") from error


FLAT = {
    "consumer": lambda self, x: [self.table(each) for each in wrapping(x)],
    "contextmanager": inside(lambda: wraps(None)),
    "yield from": inside(lambda: delegates(None)),
    "exit ignores the error": inside(Quiet),
    "exit hands it on": inside(lambda: HandsOn(Quiet())),
    "after the block": after_the_block,
}
WHOLE = {
    "exit raises": inside(Raises),
    "exit calls a helper": inside(CallsAHelper),
    "exit asks Python": inside(AsksPython),
    "inner exit raises": inside(lambda: HandsOn(Raises())),
    "class in a contextmanager": inside(holds_a_class),
    "stack": on_a_stack,
    "nested": after_an_inner_block,
    "inner try": with_an_inner_try,
    "resumed": lambda self, x: list(suppressing(x))[-1],
}


def outcome(runner):
    try:
        return runner(BAD).tolist()
    except Exception as error:
        return type(error), isinstance(error.__cause__, IndexError)


@pytest.mark.filterwarnings("ignore::fxhooks.EagerFallbackWarning")
@pytest.mark.parametrize("place", ["root", "child"])
@pytest.mark.parametrize("case", [*FLAT, *WHOLE])
def test_a_failed_operation_ends_as_in_eager(case, place):
    model = module((FLAT | WHOLE)[case], table=nn.Embedding(5, 4))
    model = model if place == "root" else nn.Sequential(model)
    traced = fxhooks.symbolic_trace(model, example_args=GOOD, auto_leaf=case in WHOLE)
    assert outcome(traced) == outcome(model)
    if place == "child":
        assert bool(leaves_of(traced)) is (case in WHOLE)
