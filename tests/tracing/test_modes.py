"""Branches on grad mode and autocast are assumptions, and checkpointed blocks keep their names."""

import copy

import pytest
import torch
from support import Block, assert_equal, module
from torch import nn
from torch.utils.checkpoint import checkpoint
from tracing.stories import count, either_way, follow, kept_whole, rows

import fxhooks


def under(context):
    def call(model, runner):
        with context():
            return runner(rows(3))

    return call


def child(forward):
    return lambda: nn.Sequential(module(forward, block=Block()))


@either_way
@pytest.mark.parametrize(
    ("question", "context"),
    [
        (lambda: torch.is_grad_enabled(), torch.no_grad),
        (lambda: torch.is_inference_mode_enabled(), torch.inference_mode),
        (lambda: torch.is_autocast_enabled("cpu"), lambda: torch.autocast("cpu")),
        (
            lambda: torch.get_autocast_dtype("cpu") == torch.float16,
            lambda: torch.autocast("cpu", dtype=torch.float16),
        ),
    ],
    ids=["grad", "inference", "autocast", "autocast dtype"],
)
def test_branch_on_the_callers_mode(question, context, examples):
    build = child(lambda self, x: self.block(x) if question() else -x)
    traced = follow(build, [rows(3), under(context)] * 2, examples)
    assert kept_whole(traced) == [] and count(traced) == 2


def test_question_after_a_guard_and_inside_a_region():
    def forward(self, x):
        with torch.set_grad_enabled(self.training):
            if x.shape[0] == 3:
                x = x * 2 if torch.is_grad_enabled() else x
        return self.block(x) if torch.is_grad_enabled() else -x

    def evaluate(model, runner):
        model.eval()

    calls = [rows(2), rows(3), under(torch.no_grad)]
    follow(child(forward), [*calls, evaluate, *calls])


def test_graph_that_was_traced_under_no_grad_serves_training():
    model = nn.Sequential(Block())
    with torch.no_grad():
        traced = fxhooks.symbolic_trace(model, example_args=rows(3))
    fxhooks.assert_parity(model, traced, rows(3), backward=True)
    assert count(traced) == 1


class Stack(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        self.stem, self.blocks = nn.Linear(4, 4), nn.ModuleList([Block(), Block()])
        self.reentrant, self.saves_memory = reentrant, True

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            if self.saves_memory and torch.is_grad_enabled():
                x = checkpoint(block, x, use_reentrant=self.reentrant)
            else:
                x = block(x)
        return x


@either_way
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks_run_again_in_backward(reentrant, examples):
    steps = [rows(3), under(torch.no_grad), rows(2)]
    assert kept_whole(follow(lambda: nn.Sequential(Stack(reentrant)), steps, examples)) == []


@either_way
@pytest.mark.parametrize("reentrant", [False, True])
def test_node_hook_in_a_checkpointed_block(reentrant, examples):
    model = Stack(reentrant)
    twin = copy.deepcopy(model)
    twin.blocks[1].fc.register_forward_hook(lambda _, args, out: out * 3)
    traced = fxhooks.symbolic_trace(model, example_args=rows(3) if examples else None)
    fxhooks.register_node_hook(traced, "blocks.1.mul", lambda node, args, out: out * 3)
    for net in (traced, twin):
        net(rows(3)).sum().backward()
    assert_equal(*([each.grad for each in net.parameters()] for net in (model, twin)))
    with torch.no_grad():
        assert_equal(traced(rows(3)), twin(rows(3)))


def test_node_hook_holds_when_checkpointing_is_switched_on():
    model = Stack()
    model.saves_memory = False
    traced = fxhooks.symbolic_trace(model)
    fxhooks.register_node_hook(traced, "blocks.0.mul_1", lambda node, args, out: out * 0)
    model.saves_memory = True
    assert_equal(traced(rows(3)), model.blocks[1](torch.zeros(3, 4)))


def test_feature_in_a_checkpointed_block():
    model, x = Stack(), rows(3)
    extractor = fxhooks.create_feature_extractor(model, {"blocks.1.mul": "gated"})
    block = model.blocks[1]
    assert_equal(extractor(x)["gated"], block.fc(model.blocks[0](model.stem(x))) * block.gain)


def test_every_name_gives_the_same_feature_with_and_without_checkpointing():
    model, plain = Stack(), Stack()
    plain.load_state_dict(model.state_dict())
    plain.saves_memory = False
    listed = fxhooks.get_graph_node_names(plain)[0]
    names = [name for name in listed if "blocks" in name and not name.endswith("_gain")]  # a weight
    got, want = (fxhooks.create_feature_extractor(each, names)(rows(3)) for each in (model, plain))
    assert len(want) > 8
    assert_equal(dict(sorted(got.items())), dict(sorted(want.items())))


def test_a_setting_that_is_asked_for_by_keyword():
    def forward(self, x):
        if torch.is_autocast_enabled(device_type="cpu"):
            return x.to(torch.get_autocast_dtype(device_type="cpu"))
        return x + 1

    model, x = module(forward), torch.ones(3)
    traced = fxhooks.symbolic_trace(model, example_args=(x,))
    assert_equal(traced(x), x + 1)
    with torch.autocast("cpu"):
        assert_equal(traced(x), x.bfloat16())
