"""A write to a module's attribute is a node, and later reads see it."""

import pytest
import torch
from support import Block, assert_equal, data, module
from torch import nn
from tracing.stories import count, either_way, follow, kept_whole, rows

import fxhooks

INPUTS = [rows(3), rows(3, -1), rows(2), rows(3), rows(4, -1), rows(3)]
NAMES = ("seen", "mean", "index", "steps", "memory", "grid", "pair")


def holder(forward):
    made = module(forward, block=Block(), index=0, steps=0, seen=None, grid=None)
    made.mean, made.memory = nn.Buffer(torch.zeros(4)), nn.Buffer(torch.zeros(3, 4))
    return made


def written(model):
    return [[getattr(each, name, "absent") for name in NAMES] for each in model.modules()]


def keep_attention(self, x):
    self.seen = self.block(x).softmax(-1)
    return self.seen * x


def running_mean(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
    return x - self.mean


def ring(self, x):
    self.memory[self.index] = x[0].detach()
    self.index = (self.index + 1) % 3
    return x + self.memory.sum(0)


def warm_up(self, x):
    self.steps += 1
    return x * min(1.0, self.steps / 4)


def read_then_write(self, x):
    before, self.mean = self.mean, x.detach()[0]
    return x * before + self.mean


def write_twice(self, x):
    self.seen = x.sin()
    first = self.seen
    self.seen = self.block(first)
    return first + self.seen


def write_a_container(self, x):
    self.pair = (x.shape, {"sin": x.sin()})
    return self.pair[1]["sin"] / self.pair[0][0]


def write_to_a_child(self, x):
    self.block.scale = x.shape[0]
    return self.block(x)


def write_and_delete(self, x):
    self.pair = x.cos()
    y = self.pair + 1
    del self.pair
    return y * hasattr(self, "pair")


def swap_and_restore(self, x):
    before, self.block.scale = self.block.scale, 7
    y = self.block(x)
    self.block.scale = before
    return self.block(y)


@either_way
@pytest.mark.parametrize("is_root", [False, True], ids=["child", "root"])
@pytest.mark.parametrize(
    "forward",
    [
        *(keep_attention, running_mean, ring, warm_up, read_then_write, write_twice),
        *(write_a_container, write_to_a_child, write_and_delete, swap_and_restore),
    ],
)
def test_write_stays_flat(forward, is_root, examples):
    def build():
        return holder(forward) if is_root else nn.Sequential(holder(forward))

    traced = follow(build, INPUTS, examples, written)
    assert kept_whole(traced) == [] and count(traced) == 1


@either_way
def test_tracing_writes_nothing(examples):
    model = nn.Sequential(holder(keep_attention), holder(ring), holder(warm_up))
    before = [dict(vars(each)) for each in model]
    fxhooks.symbolic_trace(model, example_args=data() if examples else None)
    assert [dict(vars(each)) for each in model] == before and not model[1].memory.any()


@either_way
def test_parent_reads_what_a_child_has_written(examples):
    def forward(self, x):
        return self.child(x) + self.child(-x) * self.child.seen

    traced = follow(lambda: module(forward, child=holder(keep_attention)), INPUTS, examples)
    assert kept_whole(traced) == []


@either_way
def test_module_that_is_called_twice_counts_twice(examples):
    follow(lambda: nn.Sequential(*[holder(warm_up)] * 2), INPUTS, examples, written)


@either_way
@pytest.mark.parametrize("forward", [ring, warm_up, running_mean])
def test_user_resets_the_attribute_between_calls(forward, examples):
    def reset(model, runner):
        model.index, runner.steps, model.mean = 2, -2.5, torch.ones(4)

    follow(lambda: holder(forward), [*INPUTS[:2], reset, *INPUTS[2:]], examples, written)


@either_way
@pytest.mark.parametrize("name", ["seen", "steps"])
def test_hook_that_replaces_what_was_written(name, examples):
    def forward(self, x):
        self.seen, self.steps = x.sin(), 2
        return self.block(x) * self.seen * self.steps

    def interfere(model, runner):
        model.block.register_forward_hook(lambda *_: setattr(model, name, getattr(model, name) * 3))

    follow(lambda: holder(forward), [rows(3), interfere, rows(3), rows(2)], examples, written)


def test_hook_reads_what_was_just_written():
    model, seen = nn.Sequential(holder(keep_attention)), []
    traced = fxhooks.symbolic_trace(model)
    model[0].register_forward_hook(lambda child, *_: seen.append(child.seen))
    traced(rows(3))
    model(rows(3))
    assert_equal(seen[0], seen[1])


class Gridded(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.grid = Block(), None

    def grid_for(self, height):
        if self.grid is None or self.grid.shape[0] != height:
            self.grid = torch.rand(height, 1)
        return self.grid

    def forward(self, x):
        return self.block(x + self.grid_for(x.shape[0]))


@either_way
@pytest.mark.parametrize("is_root", [False, True], ids=["child", "root"])
def test_cached_grid_keeps_only_its_method_whole(is_root, examples):
    build = Gridded if is_root else lambda: nn.Sequential(Gridded())
    traced = follow(build, INPUTS, examples, written)
    assert kept_whole(traced) == ["Gridded.grid_for"] and count(traced) == 1


def every_other(self, x):
    self.steps += 1
    return self.block(x) if self.steps % 2 else x


def previous_input(self, x):
    y = x if self.seen is None else x + self.seen.mean()
    self.seen = x.detach()
    return y


def initialize_once(self, x):
    if not hasattr(self, "pair"):
        self.pair = x.detach().mean(0)
    return x - self.pair


def shared_list(self, x):
    self.pair = found = []
    found.append(self.block(x))
    self.pair.append(x)
    return sum(found)


@either_way
@pytest.mark.parametrize("is_root", [False, True], ids=["child", "root"])
@pytest.mark.parametrize("forward", [every_other, previous_input, initialize_once, shared_list])
def test_state_that_steers_forward(forward, is_root, examples):
    def build():
        return holder(forward) if is_root else nn.Sequential(holder(forward))

    assert count(follow(build, INPUTS, examples, written)) <= 2
