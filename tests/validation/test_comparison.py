"""compare measures what plain hooks on both sides would show."""

import copy
import math

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.optimization import fuse

import fxhooks
from fxhooks.compat.nn_internals import has_hooks


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 2)
        self.block = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout())
        self.act = self.again = nn.ReLU(inplace=True)
        self.idle = nn.Tanh()

    def forward(self, x, gain=1):
        return self.act(self.head(self.act(self.block(x.mul_(gain)))))


class Returns(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self):
        return self.value


def outputs_of(model, path, x):
    seen, module = [], model.get_submodule(path)
    with module.register_forward_hook(
        lambda m, a, out: seen.append(out.detach().flatten().clone())
    ):
        model(x.clone())
    return torch.cat(seen)


def row_for(reference, other):
    (row,) = fxhooks.compare(Returns(reference), Returns(other), (), where="").rows
    return row.sqnr, row.cosine, row.max_error


@pytest.mark.parametrize(
    "make", [lambda model: model, fxhooks.symbolic_trace], ids=["eager", "traced"]
)
def test_each_row_is_what_hooks_see_in_call_order(make):
    torch.manual_seed(0)
    model, x = Net().eval(), torch.randn(16, 4)
    other = copy.deepcopy(model)
    other.block[0].weight.data += 0.01
    rows = fxhooks.compare(model, make(other), x).rows
    assert [row.path for row in rows] == ["block", "block.0", "block.1", "block.2", "act", "head"]
    for row in rows:
        want, got = outputs_of(model, row.path, x), outputs_of(other, row.path, x)
        decibels = 10 * math.log10(want.square().sum() / (want - got).square().sum())
        assert row.sqnr == pytest.approx(decibels, abs=1e-3)
        assert row.cosine == pytest.approx(float(torch.cosine_similarity(want, got, 0)), abs=1e-5)
        assert row.max_error == pytest.approx(float((want - got).abs().max()))


def test_both_sides_draw_alike_and_are_left_as_they_were():
    model, x = Net(), torch.ones(3, 4)
    other, state = copy.deepcopy(model), torch.get_rng_state()
    rows = fxhooks.compare(model, other, x, {"gain": 2}, where=["", "again"]).rows
    assert [(r.path, r.sqnr, r.cosine, r.max_error) for r in rows] == [
        ("", math.inf, 1, 0),
        ("again", math.inf, 1, 0),
    ]
    assert torch.equal(x, torch.ones(3, 4)) and torch.equal(state, torch.get_rng_state())
    for side in (model, other):
        assert side.block[1].num_batches_tracked == 0 and not any(map(has_hooks, side.modules()))


def test_a_module_that_one_side_does_not_call_is_named_as_missing():
    model = Net()
    found = fxhooks.compare(model, fx.symbolic_trace(model), torch.ones(3, 4), where="*")
    assert [row.path for row in found.rows] == ["act", "head"] and found.missing == ["block"]
    assert str(found).splitlines()[2].split() == ["act", "inf", "1.00000", "0"]
    assert "1 that only the model calls" in str(found)
    assert found._repr_html_().count("<tr>") == 3


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_kinds_of_output():
    x = torch.tensor([3.0, 4.0])
    quantized = torch.quantize_per_tensor(torch.tensor([3.0, 4.5]), 0.5, 0, torch.quint8)
    assert row_for(x, quantized)[::2] == pytest.approx((20, 0.5))
    assert row_for({"a": x, "ids": torch.tensor(9)}, {"a": x, "ids": torch.tensor(0)})[2] == 0
    assert row_for(torch.tensor([3, 4]), torch.tensor([3, 6]))[2] == 2
    assert row_for(torch.tensor([-math.inf, 1]), torch.tensor([-math.inf, 1.5]))[2] == 0.5
    assert row_for(x * 1j, x * -1j)[1] == pytest.approx(-1)
    assert row_for(x * 0, x) == (-math.inf, 0, 4)
    assert all(map(math.isnan, row_for(x, x[:1]) + row_for(x, x * math.nan)))


def stack():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(3))
    return nn.Sequential(*blocks), torch.randn(5, 4)


@pytest.mark.parametrize("make", [lambda model: model, fxhooks.symbolic_trace])
def test_isolation_shows_the_own_error_of_a_layer_and_of_its_block(make):
    model, x = stack()
    other = copy.deepcopy(model)
    other[1][0].weight.data *= 2
    rows = fxhooks.compare(model, make(other), x, where=["", "**"], isolate=True).rows
    errors = {row.path: row.max_error for row in rows if row.max_error}
    assert len(rows) == 13 and list(errors) == ["", "1", "1.0"]
    given = model[0](x)
    assert errors["1"] == pytest.approx((model[1](given) - other[1](given)).abs().max().item())
    assert fxhooks.compare(model, other, x, where="2").rows[0].max_error > 0


def test_isolation_keeps_the_other_sides_number_format():
    class Doubles(nn.Sequential):
        def forward(self, x):
            return super().forward(x.double())

    model, x = stack()
    other = Doubles(*copy.deepcopy(model).double())
    other[0][0].bias.data += 1
    rows = fxhooks.compare(model, other, x, where="*", isolate=True).rows
    assert [row.max_error < 1e-6 for row in rows] == [False, True, True]


def test_a_layer_that_cannot_take_the_models_input_has_no_figures():
    model, x = stack()
    pruned = copy.deepcopy(model)
    pruned[0][0], pruned[0][2] = nn.Linear(4, 3), nn.Linear(3, 4)
    rows = fxhooks.compare(model, pruned, x, where=["0.2", "1"], isolate=True).rows
    assert math.isnan(rows[0].sqnr) and rows[1].sqnr == math.inf


@pytest.mark.filterwarnings("ignore:.*quantization")
def test_a_layer_that_a_bare_pass_has_fused_gets_no_row():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.Conv2d(2, 2, 1))
    model[1].running_mean += 1
    x = torch.randn(2, 1, 3, 3) * 5
    in_place = torch.ao.quantization.fuse_modules(model.eval(), ["0", "1", "2"])
    for other in (fuse(model), in_place):
        found = fxhooks.compare(model, other, x)
        assert found.missing == ["0", "1"] and all(row.sqnr > 100 for row in found.rows)
        assert fxhooks.compare(model, other, x, where="0").missing == ["0"]


def test_bad_arguments_and_a_side_that_raises():
    model = Net()
    with pytest.raises(TypeError, match="other must be an nn.Module"):
        fxhooks.compare(model, print, torch.ones(3, 4))
    with pytest.raises(fxhooks.FxHooksError, match="The nearest are 'block'"):
        fxhooks.compare(model, model, torch.ones(3, 4), where="blok")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fxhooks.compare(model, nn.Linear(5, 1), torch.ones(3, 4))
    assert not any(map(has_hooks, model.modules())) and model.block[1].num_batches_tracked == 0
