"""A quick seeded run of the fuzzer, and checks that it can tell right from wrong."""

import functools

import pytest
import torch
from fuzzing import fuzz, programs, twins


def compare_with(wrap):
    """Compare eager with ``wrap(model)``, which stands in for a tracer."""
    return functools.partial(twins.compare, trace=lambda model, **options: wrap(model))


@pytest.mark.parametrize("start", range(0, 300, 100))
def test_traced_models_do_what_eager_does_or_say_why_not(start):
    outcomes, kinds = fuzz.fuzz(range(start, start + 100), max_kinds=3)
    if kinds:
        pytest.fail("\n".join(map(str, kinds)), pytrace=False)
    # Refusing everything would pass the test above.
    assert sum(each.verdict == twins.SAME for each in outcomes.values()) >= 50


def test_a_model_is_the_same_as_its_twin():
    outcomes, _ = fuzz.fuzz(range(150), max_kinds=0, compare=compare_with(lambda model: model))
    assert {each.verdict for each in outcomes.values()} == {twins.SAME}


def _drawing(model):
    return lambda x, **kwargs: (model(x, **kwargs), torch.rand(1))[0]


def _writing(model):
    return lambda x, **kwargs: (model(x, **kwargs), setattr(model, "stray", 1))[0]


def _raising(model):
    return lambda x, **kwargs: {}["missing"]


def _hiding_hooks(model):
    def call(x, **kwargs):
        for module in model.modules():
            module._forward_hooks.clear()
        return model(x, **kwargs)

    return call


@pytest.mark.parametrize(
    ("wrap", "symptom"),
    [
        (lambda model: lambda x, **kwargs: model(x + 1, **kwargs), "call differs in result"),
        (_hiding_hooks, "call differs in hook calls and other events"),
        (_drawing, "call differs in random generators"),
        (_writing, "call differs in module state"),
        (_raising, "call raises KeyError where eager raises nothing"),
        (lambda model: model.eval(), "tracing differs in module state"),
    ],
)
def test_a_fault_is_noticed(wrap, symptom):
    outcomes, _ = fuzz.fuzz(range(10), max_kinds=0, compare=compare_with(wrap))
    assert symptom in {each.symptom for each in outcomes.values()}


def test_failures_are_shrunk_and_grouped():
    _, (kind,) = fuzz.fuzz(range(3), max_kinds=1, compare=compare_with(_writing))
    assert kind.seeds == [0, 1, 2]
    assert programs.templates(kind.program) == set()
    assert "seed 0" in str(kind) and "class Root" in str(kind)
