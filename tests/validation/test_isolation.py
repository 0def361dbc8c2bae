"""Both sides of a validation start from one state, and that state is left as it was."""

import copy
import random
from collections import UserDict

import pytest
import torch
from torch import nn
from torch.nn.utils import prune, spectral_norm
from torch.utils.checkpoint import checkpoint

import fxhooks
from fxhooks.compat.nn_internals import has_hooks


class Slots:
    __slots__ = ("count", "last")


class Stateful(nn.Module):
    """Changes every kind of state that it can reach, and its output depends on each."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 4, max_norm=0.1)
        self.fc = spectral_norm(nn.Linear(4, 4))
        self.norm = nn.BatchNorm1d(4)
        self.drop = nn.Dropout()
        self.scale = nn.Parameter(torch.ones(()))
        self.register_buffer("rebound", torch.zeros(4))
        self.register_buffer("growing", torch.zeros(1))
        self.register_buffer("running", torch.zeros(()))
        self.register_buffer("late", None)
        self.generator = torch.Generator().manual_seed(1)
        self.history = {"sizes": []}
        self.slots = Slots()
        self.slots.count = self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.slots.count += 1
        self.slots.last = self.last = self.late = x.detach()
        self.history["sizes"].append(len(x))
        self.rebound = self.rebound + 1
        self.growing.resize_(len(self.growing) + 1).fill_(1)
        self.scale.data = self.scale.data * 2
        x.mul_(2)
        noise = torch.rand(4, generator=self.generator) + random.random()
        counts = self.calls + self.slots.count + len(self.history["sizes"]) + self.growing.sum()
        x = self.drop(self.norm(self.fc(x + self.table(torch.arange(3)))))
        self.running += x.sum()
        return x * self.scale + self.rebound + noise + counts + self.running


def stateful():
    torch.manual_seed(0)
    return Stateful()


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_the_next_call_is_as_if_there_had_been_no_validation(shared, backward):
    model, untouched, x = stateful(), stateful(), torch.randn(3, 4)
    traced = model if shared else stateful()
    given = x.clone()
    tensors = [*model.parameters(), *model.buffers()]
    generators = torch.get_rng_state(), random.getstate()

    fxhooks.assert_parity(model, traced, given, backward=backward)

    assert torch.equal(given, x) and not given.requires_grad
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert list(map(id, tensors)) == list(map(id, [*model.parameters(), *model.buffers()]))
    assert vars(model).keys() == vars(untouched).keys() and not hasattr(model.slots, "last")
    assert not model.running.requires_grad
    assert [name for name, module in model.named_modules() if has_hooks(module)] == ["fc"]
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    outputs = []
    for each in (model, untouched):
        torch.manual_seed(1), random.seed(1)
        outputs.append(each(x.clone()))
    assert torch.equal(*outputs)


def test_numpy_generators_and_arrays_are_isolated():
    numpy = pytest.importorskip("numpy")

    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator, self.counts = numpy.random.default_rng(0), numpy.zeros(2)

        def forward(self, x):
            self.counts += 1
            return x + numpy.random.rand() + self.generator.random(), self.counts

    model = Noisy()
    numpy.random.seed(0)
    assert fxhooks.validate(model, model, torch.ones(2)).ok
    assert numpy.random.rand() == numpy.random.RandomState(0).rand()
    assert model.generator.random() == numpy.random.default_rng(0).random()
    assert not model.counts.any()


def test_a_slot_behind_a_read_only_property_is_left_alone():
    class Fixed(Slots):
        count = property(lambda _: 1)

    model = nn.Identity()
    model.constant = Fixed()
    assert fxhooks.validate(model, model, torch.ones(2)).ok


def test_gradients_in_and_outside_the_model_are_kept():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    x, steering = torch.randn(3, 4, requires_grad=True), torch.ones(4, requires_grad=True)
    direction = steering.exp()
    model[0].register_forward_hook(lambda _, args, output: output + direction)
    existing = model[0].weight.grad = torch.ones(4, 4)
    fxhooks.assert_parity(model, copy.deepcopy(model), x, backward=True)
    assert model[0].weight.grad is existing and torch.equal(existing, torch.ones(4, 4))
    assert model[0].bias.grad is None and x.grad is None and steering.grad is None


def test_a_backward_pass_that_is_still_to_come_is_unharmed():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    prune.l1_unstructured(model[0], "weight", 0.5)
    x = torch.randn(3, 4)
    loss = model(x).square().sum()
    expected = torch.autograd.grad(loss, model[0].weight_orig, retain_graph=True)[0]
    fxhooks.assert_parity(model, model, x, backward=True)
    loss.backward()
    assert torch.equal(model[0].weight_orig.grad, expected)


def test_an_argument_that_the_model_fills_is_emptied_again():
    class Cache:
        def __init__(self):
            self.keys = []

    class Decoder(nn.Module):
        def forward(self, x, *, cache, log):
            cache.keys.append(x), log.append(1)
            return torch.cat(cache.keys) * len(log)

    model, cache, log = Decoder(), Cache(), []
    assert fxhooks.validate(model, model, torch.ones(2), {"cache": cache, "log": log}).ok
    assert cache.keys == log == []


def test_one_tensor_given_twice_stays_one_tensor():
    class Same(nn.Module):
        def forward(self, left, right):
            assert left is right
            return left

    x = torch.ones(2)
    assert fxhooks.validate(Same(), Same(), (x, x), backward=True).ok


class Tagged(torch.Tensor):
    pass


class Untouched(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("kind", [torch.Tensor, nn.Parameter, Tagged, Untouched])
def test_an_input_keeps_its_class_and_its_attributes(kind, backward):
    seen, model = [], nn.Tanh()
    model.register_forward_pre_hook(lambda _, args: seen.append((type(args[0]), args[0].unit)))
    x = nn.Parameter(torch.ones(2)) if kind is nn.Parameter else torch.ones(2).as_subclass(kind)
    x.unit = "metres"
    fxhooks.assert_parity(model, model, x, backward=backward)
    assert seen == [(kind, "metres")] * 4 and x.grad is None


def test_an_output_of_another_class_is_a_mismatch():
    other = nn.Identity()
    other.forward = lambda x: x.as_subclass(Tagged)
    (mismatch,) = fxhooks.validate(nn.Identity(), other, torch.ones(2)).mismatches
    assert mismatch.detail == "output has class Tensor in eager, Tagged when traced"


def test_inputs_that_share_a_container_or_memory_still_do():
    class Shares(nn.Module):
        def forward(self, whole, part, first, second, batch):
            whole += 1
            assert part.tolist() == [1] and first is second["inner"] and batch.source == "train"

    x, shared, batch = torch.zeros(2), [torch.ones(1)], UserDict(x=torch.ones(1))
    batch.source = "train"
    fxhooks.assert_parity(Shares(), Shares(), (x, x[1:], shared, {"inner": shared}, batch))
    assert not x.any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_modules_validate_backward(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    model = Checkpointed(nn.Linear(4, 4), nn.Dropout(), nn.Tanh())
    assert fxhooks.validate(model, copy.deepcopy(model), torch.randn(3, 4), backward=True).ok
    assert model[0].weight.grad is None


@pytest.mark.parametrize("backward", [False, True])
def test_validation_works_in_inference_mode(backward):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    with torch.inference_mode():
        assert fxhooks.validate(model, model, torch.randn(3, 4), backward=backward).ok
    assert not model[1].running_mean.any() and not model[1].running_mean.is_inference()


@pytest.mark.parametrize("backward", [False, True])
def test_a_parameter_as_input_in_inference_mode_and_a_result_with_no_gradient(backward):
    model, x = nn.Identity(), nn.Parameter(torch.ones(2))
    model.forward = torch.argmax
    with torch.inference_mode():
        assert fxhooks.validate(model, model, x, backward=backward).ok


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_part_is_isolated_and_noted():
    model = nn.Sequential(torch.jit.script(nn.BatchNorm1d(4)))
    report = fxhooks.assert_parity(model, model, torch.randn(3, 4))
    assert [(note.path, note.kind) for note in report.notes] == [("0", "not compared")]
    assert model[0].num_batches_tracked == 0


def test_state_is_restored_after_an_interrupt():
    def interrupt(*_):
        raise KeyboardInterrupt("by the user")

    model = nn.Sequential(nn.BatchNorm1d(4), nn.Tanh())
    handle = model[1].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt, match="by the user"):
        fxhooks.validate(model, model, torch.randn(3, 4))
    handle.remove()
    assert model[0].num_batches_tracked == 0
    assert not any(map(has_hooks, model.modules()))
