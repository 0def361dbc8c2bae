"""Drive real models through random steps, beside an eager twin: python tests/fuzzing/sequences.py

Each step changes both twins, or uses one function of fxhooks on the traced one, and is followed by
a call of both. Anything other than eager's behaviour or an error of fxhooks is a failure, whatever
was warned of. Failures are shrunk. The exit status is 1 if there is any.
"""

import argparse
import copy
import dataclasses
import io
import random
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import parametrize

sys.path.insert(0, str(Path(__file__).parents[1]))

from fuzzing.architectures import ARCHITECTURES

import fxhooks


@dataclasses.dataclass(frozen=True)
class Sequence:
    architecture: str
    has_examples: bool
    steps: tuple[tuple[str, int], ...]  # methods of `Twins`, each with the seed of its choices


def generate(seed):
    """Of each four seeds, two give examples, and two add hooks."""
    rng, names = random.Random(seed), list(ARCHITECTURES)
    kinds = CHANGES + USES + (HOOKS * 2 if seed // 2 % 2 else [])
    steps = [(rng.choice(kinds), rng.randrange(1000)) for _ in range(5)]
    return Sequence(names[seed // 4 % len(names)], seed % 2 == 1, (("start", seed), *steps))


def tensors(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def require_same(what, got, wanted):
    got, wanted = tensors(got), tensors(wanted)
    assert len(got) == len(wanted), f"{what} differ in number\n{len(got)} and {len(wanted)}"
    for ours, eagers in zip(got, wanted, strict=True):
        # Sums of large terms may round differently, so the tolerance follows the largest value.
        scale = max(1.0, eagers.detach().abs().nan_to_num().max().item()) if eagers.numel() else 1
        torch.testing.assert_close(
            ours,
            eagers,
            rtol=0,
            atol=1e-3 * scale,
            equal_nan=True,
            msg=f"{what} differ\n{{}}".format,
        )


def seeded(function, *args, **inputs):
    torch.manual_seed(0)
    return function(*args, **copy.deepcopy(inputs))


# Hooks and adapters, at the top level so that they can be pickled

SEEN = []


def look(module, args, output):
    SEEN.extend(each.detach().clone() for each in tensors(output))


def halve(module, args, output):
    return output * 0.5


def shift_input(module, args):
    return (args[0] + 0.25, *args[1:]) if args else None


def halve_gradient(module, grad_output):
    return (grad_output[0] * 0.5,)


class Squash(nn.Module):
    p = 0.0  # models read the rate of a dropout layer, whose place this may take

    def forward(self, x):
        return nn.functional.softsign(x)


class Adapter(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.gain = layer, nn.Parameter(torch.full((), 0.5))

    @property
    def weight(self):
        return self.layer.weight

    def forward(self, x):
        y = self.layer(x)
        return y + self.gain * y.tanh()


class Twins:
    """An eager model, and a trace of a copy of it, which are always changed in the same way."""

    def __init__(self, sequence, trace):
        self.sequence, self.trace = sequence, trace
        self.architecture = ARCHITECTURES[sequence.architecture]
        self.rng = random.Random()
        self.handles = []
        self.extractor = None  # the last one that was made, with its names
        self.refusals = Counter()

    def step(self, name, seed):
        self.rng.seed(seed)
        torch.manual_seed(seed)
        try:
            getattr(self, name)()
        except fxhooks.FxHooksError as error:
            if name not in USES:
                raise
            self.refusals[f"{name}: {type(error).__name__}: {str(error)[:150]}"] += 1
        # A use may have run only a part of the model, or only one twin.
        self.traced.load_state_dict(self.eager.state_dict())
        self.call()

    @property
    def both(self):
        return self.eager, self.traced

    def inputs(self):
        dtype = next(self.eager.parameters()).dtype
        return {
            key: value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value
            for key, value in self.architecture.inputs(self.rng).items()
        }

    def call(self):
        inputs, has_grad, seen = self.inputs(), self.rng.random() < 0.7, []
        for net in self.both:
            SEEN.clear()
            net.zero_grad()
            with torch.set_grad_enabled(has_grad):
                result = seeded(net, **inputs)
            if has_grad:
                tensors(result)[0].sin().sum().backward()
            gradients = [each.grad for each in net.parameters()]
            seen.append((result, list(SEEN), gradients, list(net.buffers()), torch.rand(1)))
        aspects = "results", "values in hooks", "gradients", "buffers", "random numbers"
        for aspect, wanted, got in zip(aspects, *seen, strict=True):
            require_same(aspect, got, wanted)

    def eager_values(self, names, inputs):
        """What plain hooks on the eager twin see, after the hooks that are there already."""
        found, modules = {}, dict(self.eager.named_modules())

        def keep(name):
            return lambda _, args, output: found.update({name: output.detach().clone()})

        handles = [
            modules[name].register_forward_hook(keep(name))
            if name in modules
            else fxhooks.register_node_hook(self.eager, name, keep(name))
            for name in names
        ]
        try:
            seeded(self.eager, **inputs)
        finally:
            for handle in handles:
                handle.remove()
        return [found[name] for name in names]

    def start(self):
        self.eager = self.architecture.build().train(self.rng.random() < 0.5)
        self.examples = self.inputs() if self.sequence.has_examples else None
        self.traced = self.trace(copy.deepcopy(self.eager), example_kwargs=self.examples)

    # Changes

    def switch_mode(self):
        path = self.rng.choice(["", "", "", *self.architecture.blocks])
        for net in self.both:
            part = net.get_submodule(path)
            part.train(not part.training)

    def switch_dtype(self):
        is_single = next(self.eager.parameters()).dtype is torch.float32
        for net in self.both:
            net.to(torch.float64 if is_single else torch.float32)

    def switch_checkpointing(self):
        enabled = self.rng.random() < 0.8
        for net in self.both:
            self.architecture.checkpoint(net, enabled)

    def _replace(self, kinds, make):
        self.extractor = None
        paths = [path for path, each in self.eager.named_modules() if isinstance(each, kinds)]
        path = self.rng.choice([each for each in paths if "parametrizations" not in each])
        for net in self.both:
            parent, _, name = path.rpartition(".")
            setattr(net.get_submodule(parent), name, seeded(make, net.get_submodule(path)))

    def swap_a_child(self):
        activations = (nn.ReLU, nn.GELU, nn.SiLU, nn.Dropout, nn.Identity)
        if any(isinstance(each, activations) for each in self.eager.modules()):
            self._replace(activations, lambda old: Squash())

    def add_an_adapter(self):
        self._replace(nn.Linear, Adapter)

    def parametrize_a_weight(self):
        self._replace(
            (nn.Linear, nn.Conv2d),
            lambda layer: parametrize.register_parametrization(layer, "weight", nn.Softsign()),
        )

    def _copy(self, make_copy):
        self.eager, self.traced = copy.deepcopy(self.eager), make_copy(self.traced)
        self.handles, self.extractor = [], None

    def deep_copy(self):
        self._copy(copy.deepcopy)

    def save_and_load(self):
        def through_a_file(net):
            torch.save(net, file := io.BytesIO())
            return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

        try:
            through_a_file(self.eager)
        except Exception:  # as for a parametrized weight, or a hook that a library has added
            return
        self._copy(through_a_file)

    def bad_input(self):
        inputs, errors = self.inputs(), []
        key, value = next(iter(inputs.items()))
        inputs[key] = self.rng.choice([value[..., None], value + 99, value[:, :1], value.bool()])
        for net in self.both:
            try:
                errors.append(type(seeded(net, **inputs)))
            except Exception as error:
                errors.append(type(error))
        is_refused = issubclass(errors[1], fxhooks.FxHooksError) and issubclass(
            errors[0], Exception
        )
        assert errors[1] is errors[0] or is_refused, (
            f"a bad input gives {errors[1]}, not {errors[0]}"
        )

    # Hooks

    def add_a_module_hook(self):
        path = self.rng.choice(self.architecture.blocks)
        kind, hook = self.rng.choice(
            [("forward", look), ("forward", halve), ("forward_pre", shift_input)] * 2
            + [("full_backward_pre", halve_gradient)] * (self.sequence.architecture != "resnet")
        )
        for net in self.both:
            self.handles.append(getattr(net.get_submodule(path), f"register_{kind}_hook")(hook))

    def add_a_node_hook(self):
        name, hook = self.rng.choice(self.architecture.nodes), self.rng.choice([look, halve])
        self.handles += [fxhooks.register_node_hook(net, name, hook) for net in self.both]
        self.extractor = None  # it has the node hooks that there were when it was made

    def remove_hooks(self):
        while self.handles:
            self.handles.pop().remove()
        self.extractor = None

    # Uses

    def _names(self):
        return self.rng.sample(self.architecture.blocks + self.architecture.nodes, 2)

    def capture(self):
        names, inputs = self._names(), self.inputs()
        wanted = self.eager_values(names, inputs)
        run = fxhooks.capture(self.traced, names, stop=self.rng.random() < 0.3)
        recorded = seeded(run, **inputs)[1]
        require_same("captured values", [recorded[name]["output"] for name in names], wanted)

    def extract(self):
        """Use the last extractor again, which must have followed its model, or make one."""
        if self.extractor is None:
            names = self._names()
            examples = self.inputs() if self.sequence.has_examples else None
            made = fxhooks.create_feature_extractor(self.traced, names, example_kwargs=examples)
            self.extractor = made, names
        extractor, names = self.extractor
        for each in (*self.both, extractor):
            each.train(self.eager.training)
        inputs = self.inputs()
        wanted = self.eager_values(names, inputs)
        features = seeded(extractor, **inputs)
        require_same("features", [features[name] for name in names], wanted)

    def _compare_derived(self, what, derive):
        inputs = self.inputs()
        seeded(self.traced, **inputs)  # so that it has a graph for the model as it is now
        derived = derive()
        for each in (inputs, self.inputs()):
            require_same(what, seeded(derived, **each), seeded(self.eager, **each))

    def split(self):
        def derive():
            first, second = fxhooks.split(self.traced, self.rng.choice(self.architecture.blocks))
            return lambda **inputs: second(*first(**inputs))

        self._compare_derived("results of stages", derive)

    def transform(self):
        def clean(plain):
            plain.graph.eliminate_dead_code()
            plain.recompile()

        self._compare_derived("transformed results", lambda: fxhooks.transform(self.traced, clean))

    def strip(self):
        self._compare_derived("stripped results", lambda: fxhooks.strip(self.traced))


CHANGES = [
    *("switch_mode", "switch_mode", "switch_dtype", "switch_checkpointing", "switch_checkpointing"),
    *("swap_a_child", "add_an_adapter", "parametrize_a_weight", "deep_copy", "save_and_load"),
    "bad_input",
]
HOOKS = ["add_a_module_hook", "add_a_node_hook"] * 2 + ["remove_hooks"]
USES = ["capture", "extract", "extract", "split", "transform", "strip"]


@dataclasses.dataclass
class Outcome:
    refusals: Counter
    symptom: str = ""  # the same for failures that look alike
    detail: str = ""


def run(sequence, trace=fxhooks.symbolic_trace):
    twins = Twins(sequence, trace)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, seed in sequence.steps:
            try:
                twins.step(name, seed)
            except Exception as error:
                # The model's own code can always stand in, so a refusal here is a failure too.
                symptom = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:60]}"
                return Outcome(twins.refusals, symptom, f"In {name}:\n{traceback.format_exc(-6)}")
    return Outcome(twins.refusals)


def shrink(sequence, outcome, trace=fxhooks.symbolic_trace):
    """The sequence without each step that its symptom does not need, and that one's outcome."""
    for index in reversed(range(1, len(sequence.steps))):
        steps = sequence.steps[:index] + sequence.steps[index + 1 :]
        shorter = dataclasses.replace(sequence, steps=steps)
        if (found := run(shorter, trace)).symptom == outcome.symptom:
            sequence, outcome = shorter, found
    return sequence, outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=300, help="how many sequences to run")
    options = parser.parse_args()
    torch.set_num_threads(1)
    symptoms, refusals, uses = Counter(), Counter(), 0
    for seed in range(options.start, options.start + options.count):
        outcome = run(sequence := generate(seed))
        refusals += outcome.refusals
        uses += sum(name in USES for name, _ in sequence.steps)
        if outcome.symptom:
            print(f"Seed {seed}: {outcome.symptom}", flush=True)
            symptoms[outcome.symptom] += 1
            if symptoms[outcome.symptom] == 1:
                sequence, outcome = shrink(sequence, outcome)
                print(f"{sequence}\n{outcome.detail}", flush=True)
    print(f"{symptoms.total()} of {options.count} sequences failed, in {len(symptoms)} ways.")
    print(f"Of {uses} uses, fxhooks refused {refusals.total()}.")
    for refusal, count in refusals.most_common():
        print(f"{count:4} x {refusal}")
    return int(bool(symptoms))


if __name__ == "__main__":
    sys.exit(main())
