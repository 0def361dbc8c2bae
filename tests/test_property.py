"""Random module trees with random hooks behave the same traced and eager, forward and backward.

Between calls, the hooks, modes, sizes, flags and attributes change.
Set FXHOOKS_EXAMPLES for a longer run.
"""

import copy
import os

import einops
import torch
from einops.layers.torch import Rearrange
from harness import Witness, assert_alike, snapshot
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import fxhooks
from fxhooks.objects.nesting import map_tensors


class Split(nn.Module):
    def forward(self, x, *, gain, extra=None):
        return x * gain, {"rest": x.cos() if extra is None else extra}


class Grow(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, items):
        items[0] = self.inner(items[0])
        items.append(items[0].sin())
        return items


class Node(nn.Module):
    def __init__(self, kind, left, right):
        super().__init__()
        self.kind, self.left, self.right = kind, left, right
        self.split, self.grow = Split(), Grow(right)
        self.gain = nn.Parameter(torch.randn(4))
        self.flag, self.factor, self.steps, self.last = True, 0.5, 0, None

    def forward(self, x):
        return getattr(self, self.kind)(x)

    def residual(self, x):
        out = self.left(x) * self.gain
        out += self.right(x)
        return out

    def twice(self, x):
        return self.left(self.left(x)) - x

    def in_place(self, x):
        out = self.left(x).clone()
        out[:, :2] *= 2
        out.mul_(0.5)
        return self.right(out)

    def tuples(self, x):
        first, named = self.split(self.left(x), gain=self.gain)
        return self.right(first) + self.split(named["rest"], gain=0.5, extra=x)[1]["rest"]

    def lists(self, x):
        return sum(self.grow([x, self.left(x)]))

    def einops(self, x):
        bias = einops.repeat(self.gain, "d -> b d", b=x.shape[0])
        return self.left(einops.rearrange(x, "b (h d) -> b (d h)", h=2) + bias)

    def by_shape(self, x):
        return self.left(x) if x.shape[-1] == 4 else self.right(x)

    def by_data(self, x):
        return self.left(x) if x.sum() > 0 else self.right(x)

    def no_grad(self, x):
        with torch.no_grad():
            scale = self.left(x)
        return self.right(x) * scale

    def by_batch(self, x):
        out = self.left(x)
        return self.right(out) + x if len(x) > 2 else out / len(x)

    def by_mode(self, x):
        return self.left(x) if self.training else self.right(x)

    def by_grad_mode(self, x):
        return self.left(x) if torch.is_grad_enabled() else self.right(x)

    def by_flag(self, x):
        return (self.left(x) if self.flag else self.right(x)) * self.factor

    def writes(self, x):
        self.steps += 1
        self.last = self.left(x).detach()
        return self.right(x) + self.last / self.steps


class Root(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.head = body, nn.Linear(4, 4)

    def forward(self, x, mask=None, *, twice=False):
        out = self.body(x if mask is None else x * mask)
        return self.head(self.head(out) if twice else out)


KINDS = ["sequential", *(name for name in vars(Node) if name[0] != "_" and name != "forward")]
LAYERS = {
    "linear": lambda: nn.Linear(4, 4),
    "tanh": nn.Tanh,
    "identity": nn.Identity,
    "dropout": nn.Dropout,
    "norm": lambda: nn.BatchNorm1d(4),
    "rearrange": lambda: Rearrange("b (h d) -> b (d h)", h=2),
}
trees = st.recursive(
    st.sampled_from([*LAYERS, "shared"]),
    lambda inner: st.tuples(st.sampled_from(KINDS), inner, inner),
    max_leaves=6,
)


def build(tree, made):
    if tree == "shared":
        return made[len(made) // 2] if made else nn.Tanh()
    if isinstance(tree, str):
        made.append(LAYERS[tree]())
    else:
        left, right = build(tree[1], made), build(tree[2], made)
        made.append(
            nn.Sequential(left, right) if tree[0] == "sequential" else Node(tree[0], left, right)
        )
    return made[-1]


def shifted(value):
    return map_tensors(lambda each: each * 0.9 + 0.1, value)


HOOKS = {
    "watch": ("register_forward_hook", {}, None),
    "watch kwargs": ("register_forward_hook", {"with_kwargs": True, "always_call": True}, None),
    "steer": ("register_forward_hook", {"prepend": True}, lambda args, out: shifted(out)),
    "pre": ("register_forward_pre_hook", {}, None),
    "pre steer": ("register_forward_pre_hook", {"prepend": True}, shifted),
    "pre kwargs": (
        "register_forward_pre_hook",
        {"with_kwargs": True},
        lambda a, k: (a, shifted(k)),
    ),
    "backward": ("register_full_backward_hook", {}, lambda grad_in, grad_out: shifted(grad_in)),
    "backward pre": ("register_full_backward_pre_hook", {}, shifted),
}
actions = st.lists(st.tuples(st.sampled_from([*HOOKS, "remove"]), st.integers(0, 99)), max_size=5)
SWITCHES = {
    "mode": lambda module: module.train(not module.training),
    "flag": lambda module: setattr(module, "flag", not getattr(module, "flag", True)),
    "factor": lambda module: setattr(module, "factor", getattr(module, "factor", 1) * 0.5),
    "steps": lambda module: setattr(module, "steps", 10),
    "freeze": lambda module: module.requires_grad_(False),
}
calls = st.fixed_dictionaries(
    {
        "hooks": actions,
        "switches": st.lists(
            st.tuples(st.sampled_from([*SWITCHES]), st.integers(0, 9)), max_size=3
        ),
        "batch": st.integers(2, 4),
        "with_mask": st.booleans(),
        "twice": st.booleans(),
        "with_grad": st.booleans(),
    }
)


class Side(Witness):
    """``runner`` is the model or its trace. It gets the hooks, the switches and the calls."""

    def __init__(self, model):
        super().__init__(model)
        self.runner, self.handles = model, []

    def act(self, steps):
        modules = list(self.runner.named_modules())
        for kind, number in steps:
            path, target = modules[number % len(modules)]
            if kind == "remove" and self.handles:
                self.handles.pop(number % len(self.handles)).remove()
            # A graph cannot follow a list that is replaced and then grown; it says so.
            elif kind != "remove" and not (isinstance(target, Grow) and kind == "pre steer"):
                self.handles.append(self.add(path, target, kind))

    def add(self, path, target, kind):
        register, options, change = HOOKS[kind]

        def hook(_, *seen):
            self.events.append((path, kind, snapshot(seen)))
            return change and change(*seen)

        return getattr(target, register)(hook, **options)

    def run(self, hooks, switches, batch, with_mask, twice, with_grad):
        self.act(hooks)
        nodes = [each for each in self.runner.modules() if isinstance(each, Node)]
        for kind, number in switches:
            SWITCHES[kind]([self.runner, *nodes][number % (len(nodes) + 1)])
        torch.manual_seed(1)
        x = torch.randn(batch, 4, requires_grad=True)
        mask = torch.rand(4) if with_mask else None

        def call():
            with torch.set_grad_enabled(with_grad):
                out = self.runner(x, mask, twice=twice)
            if out.requires_grad:
                out.square().sum().backward()
            return out

        self.observe("a call", call, (x, mask))


@settings(
    max_examples=int(os.environ.get("FXHOOKS_EXAMPLES", "150")),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    trees,
    actions,
    st.lists(calls, min_size=2, max_size=4),
    st.booleans(),
    st.sampled_from(["leaf", "inline"]),
)
def test_traced_equals_eager(tree, before, later, with_examples, hooked):
    torch.manual_seed(0)
    model = Root(build(tree, []))
    eager, traced = Side(copy.deepcopy(model)), Side(model)
    eager.act(before)
    traced.act(before)
    examples = torch.randn(2, 4) if with_examples else None
    traced.runner = fxhooks.symbolic_trace(model, example_args=examples, hooked=hooked)
    assert traced.events == []
    for call in later:
        traced.run(**call)
        eager.run(**call)
    assert_alike(traced.moments, eager.moments)
    assert not any(each.fell_back for each in traced.moments)
