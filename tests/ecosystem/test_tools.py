"""Tools that are built on hooks run unchanged on a traced module."""

import copy

import pytest
import torch
from support import Net, assert_equal, data, seeded, twins
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.module_tracker import ModuleTracker

import fxhooks

X = torch.linspace(-1, 1, 12).view(3, 4)


def captum(model):
    attr = pytest.importorskip("captum.attr")
    return attr.LayerConductance(model, model.blocks[1]).attribute(X, target=0, n_steps=4)


def torchinfo(model):
    rows = pytest.importorskip("torchinfo").summary(model, input_data=X, verbose=0).summary_list
    return [(row.class_name, row.output_size, row.num_params) for row in rows]


def opacus(model):
    pytest.importorskip("opacus").GradSampleModule(model)(X).sum().backward()
    return [each.grad_sample for each in model.parameters()]


def flops(model):
    with FlopCounterMode(display=False) as counter:
        model(X).sum().backward()
    return {path: sum(counts.values()) for path, counts in counter.get_flop_counts().items()}


def tracker(model):
    seen = []
    with ModuleTracker() as tracking:
        model.blocks[1].fc.register_forward_hook(lambda *_: seen.append(sorted(tracking.parents)))
        model(X)
    return seen


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("tool", [captum, torchinfo, opacus, flops, tracker])
def test_tool(tool):
    want, got = map(tool, twins(Net()))
    assert len(want) > 0
    assert_equal(got, want)


def test_grad_cam():
    cam = pytest.importorskip("pytorch_grad_cam")
    stage = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())
    model, image = nn.Sequential(stage, nn.Flatten(), nn.Linear(144, 3)), data(1, 3, 8, 8)
    want, got = (cam.GradCAM(each, [each[0]])(image, None) for each in twins(model))
    assert want.any() and (got == want).all()


class Weighted(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return self.inner(x @ self.weight)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("path", ["", "inner"])
@pytest.mark.parametrize("when", ["before", "before, inline", "after"])
@pytest.mark.parametrize(
    "apply",
    [
        lambda m: prune.l1_unstructured(m, "weight", 0.5),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.spectral_norm,
        lambda m: parametrize.register_parametrization(m, "weight", nn.Tanh()),
    ],
)
def test_reparametrized_weight_trains_as_in_eager(apply, when, path):
    def train(net):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            net(X).square().mean().backward()
            optimizer.step()
        return dict(net.state_dict())

    model = Weighted(Weighted(nn.Tanh()))
    eager = copy.deepcopy(model)
    seeded(apply, eager.get_submodule(path))
    if when != "after":
        seeded(apply, model.get_submodule(path))
    traced = fxhooks.symbolic_trace(
        model, example_args=X, hooked="inline" if "," in when else "leaf"
    )
    if when == "after":
        seeded(apply, traced.get_submodule(path))
    assert_equal(train(traced), train(eager))
    assert_equal(model(X), eager(X))
