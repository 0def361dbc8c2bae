"""A quick seeded run of the stateful fuzzer, and checks that it can tell right from wrong."""

import pytest
from fuzzing import sequences

import fxhooks

for library in ("timm", "transformers", "diffusers"):
    pytest.importorskip(library)


@pytest.mark.parametrize("seed", [1, 2, 4, 7, 8, 11, 13, 14, 16, 19])  # two for each model
def test_a_traced_model_keeps_up_with_its_eager_twin(seed):
    outcome = sequences.run(sequence := sequences.generate(seed))
    assert not outcome.symptom, f"{sequence}\n{outcome.detail}"


def test_half_of_the_sequences_have_examples_and_half_may_add_hooks():
    made = [sequences.generate(seed) for seed in range(100)]
    hooked = [any(name in sequences.HOOKS for name, _ in each.steps) for each in made]
    assert sum(each.has_examples for each in made) == 50
    assert 40 <= sum(hooked) <= 50
    assert {each.architecture for each in made} == set(sequences.ARCHITECTURES)


def test_a_fault_is_noticed_and_shrunk():
    def trace_that_ignores_modes(model, **options):
        traced = fxhooks.symbolic_trace(model, **options)
        vars(traced)["train"] = lambda mode=True: traced
        return traced

    steps = (("start", 0), ("switch_dtype", 0), ("switch_mode", 1), ("bad_input", 0))
    sequence = sequences.Sequence("resnet", True, steps)
    outcome = sequences.run(sequence, trace_that_ignores_modes)
    assert outcome.symptom == "AssertionError: results differ"
    shrunk, _ = sequences.shrink(sequence, outcome, trace_that_ignores_modes)
    assert [name for name, _ in shrunk.steps] == ["start", "switch_mode"]
