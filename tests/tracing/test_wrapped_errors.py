"""An ``except`` that only raises another error gives eager's error."""

import copy
import io
import sys

import pytest
import torch
from support import assert_same, data, leaves_of, module, nested
from torch import nn
from tracing.stories import either_way

import fxhooks


class BadShape(Exception):
    pass


class Wraps(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 4))

    def forward(self, x):
        try:
            try:
                y = self.inner(x)
            except KeyError:
                raise LookupError("no key") from None
            y = y * x.size(1)
        except (RuntimeError, LookupError) as error:
            text = f"bad: {error}"
            raise BadShape(text) from error
        return y.view(3, 4)


def outcome(runner, x):
    try:
        runner(x)
    except Exception as error:
        # Python 3.10 prints no notes, so there a graph's note stands in for a missing cause.
        is_note = sys.version_info < (3, 11) and type(error.__cause__) is fxhooks.FxHooksError
        return type(error), str(error), type(None if is_note else error.__cause__)
    pytest.fail("nothing was raised")


def reloaded(traced):
    file = io.BytesIO()
    torch.save(traced, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@either_way
@pytest.mark.parametrize("build", [Wraps, lambda: nn.Sequential(Wraps())], ids=["root", "child"])
@pytest.mark.parametrize("shape", [(3, 5), (4,), (2, 4)], ids=["layer", "size", "after the try"])
def test_the_graph_stays_flat_and_raises_eagers_error(shape, build, examples):
    model = build()
    traced = fxhooks.symbolic_trace(model, example_args=data() if examples else None, max_graphs=1)
    assert leaves_of(traced) == {}
    assert_same(traced, model, data())
    for each in (traced, copy.deepcopy(traced), reloaded(traced)):
        assert outcome(each, data(*shape)) == outcome(model, data(*shape))


@pytest.mark.parametrize("register", ["register_forward_pre_hook", "register_forward_hook"])
def test_a_hooks_error_passes_each_handler_in_turn(register):
    model = Wraps()
    traced = fxhooks.symbolic_trace(model)
    getattr(model.inner, register)(lambda *_: {}["missing"])
    assert outcome(traced, data()) == (BadShape, "bad: no key", LookupError)


def names_a_variable(self, x):
    try:
        return x.view(3, 4)
    except RuntimeError as error:
        raise BadShape(f"got {tuple(x.shape)}") from error


def extends_a_variable(self, x):
    text = "the view"
    try:
        return x.view(3, 4)
    except RuntimeError as error:
        text = text + " failed"
        raise BadShape(text) from error


class Translating:
    def __enter__(self):
        return self

    def __exit__(self, cls, error, traceback):
        if error is not None:
            raise BadShape("in the block") from error


def wraps_on_exit(self, x):
    with Translating():
        return x.view(3, 4)


def without_source():
    source = "def f(self, x):\n try: return x.view(3, 4)\n except RuntimeError: raise KeyError(1)"
    exec(source, namespace := {})
    return namespace["f"]


@pytest.mark.parametrize(
    "forward", [names_a_variable, extends_a_variable, wraps_on_exit, without_source()]
)
def test_a_handler_that_a_graph_cannot_run_is_kept_whole(forward):
    model = nested(forward)
    traced = fxhooks.symbolic_trace(model)
    assert list(leaves_of(traced)) == ["1"]
    assert outcome(traced, data(2, 4)) == outcome(model, data(2, 4))


def test_a_handler_that_raises_the_same_error_needs_nothing():
    def forward(self, x):
        try:
            return x.view(3, 4)
        except RuntimeError:
            raise

    graph = fxhooks.symbolic_trace(module(forward)).graph
    assert not any("fxhooks_handlers" in node.meta for node in graph.nodes)


def test_a_waiting_generator_does_not_catch_its_consumers_error():
    def parts(x):
        try:
            yield x + 1
        except RuntimeError as error:
            raise BadShape("in the generator") from error

    model = module(lambda self, x: [each.view(3, 4) for each in parts(x)])
    assert outcome(fxhooks.symbolic_trace(model), data(2, 4)) == outcome(model, data(2, 4))


class BadRank(Exception):
    def __init__(self, wanted):
        super().__init__(f"the rank must be {wanted}")


def raises_with_a_cause(self, x):
    if x.dim() != 2:
        raise BadRank(2) from KeyError("rank")
    return x


def unpacks(self, x):
    rows, _ = x.shape
    return x * rows


def indexes(self, x):
    return x * [each for each in x.shape][1]  # noqa: C416


@pytest.mark.parametrize("forward", [raises_with_a_cause, unpacks, indexes])
def test_an_input_that_misses_a_guard_raises_eagers_error(forward):
    model = nn.Sequential(module(forward))
    traced = fxhooks.symbolic_trace(model, example_args=data())
    for _ in range(2):
        assert outcome(traced, data(4)) == outcome(model, data(4))
    assert_same(traced, model, data())
