"""``sdpa_kernel`` is recorded as a region, which sets and restores the backends as in eager."""

import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import attention
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxhooks
from fxhooks.ir import modes


def flags():
    cuda = torch.backends.cuda
    return (
        cuda.math_sdp_enabled(),
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        torch._C._get_sdp_priority_order(),
    )


class Positional(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.inside, self.after = (nn.Linear(4, 4) for _ in range(3))

    def region(self):
        return sdpa_kernel(SDPBackend.MATH)

    def forward(self, x):
        x = self.before(x)
        with self.region():
            x = self.inside(F.scaled_dot_product_attention(x, x, x))
        return self.after(x)


class Keyword(Positional):
    def region(self):
        return attention.sdpa_kernel(backends=SDPBackend.MATH)


class Listed(Positional):
    def region(self):
        return sdpa_kernel([SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION])


class Prioritised(Positional):
    def region(self):
        backends = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
        return torch.nn.attention.sdpa_kernel(backends=backends, set_priority=True)


@pytest.fixture(params=[Positional, Keyword, Listed, Prioritised])
def block(request):
    return request.param()


@pytest.fixture(params=["root", "child"])
def model(request, block):
    return block if request.param == "root" else nn.Sequential(block)


@pytest.fixture
def x():
    return torch.randn(1, 2, 3, 4)


@pytest.fixture(params=["examples", "no examples"])
def traced(request, model, x):
    before = flags()
    options = {"example_args": (x,)} if request.param == "examples" else {}
    result = fxhooks.symbolic_trace(model, **options)
    assert flags() == before
    assert [each.args[0] for each in result.graph.nodes if each.target is modes.open_mode] == [
        "sdpa_kernel"
    ]
    return result


def observe(model, x, fail=False):
    """The output, and the flags at each layer and after the call."""
    seen, output = [], None
    order = torch._C._get_sdp_priority_order()

    def note(layer, args):
        seen.append(flags())
        if fail and len(seen) == 2:
            raise ValueError("inside the region")

    layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
    handles = [each.register_forward_pre_hook(note) for each in layers]
    if fail:
        # Keeping the error keeps its frames, so the collector cannot end the region for us.
        with pytest.raises(ValueError, match="inside the region") as _error:
            model(x)
    else:
        output = model(x).tolist()
    seen.append(flags())
    for each in handles:
        each.remove()
    torch._C._set_sdp_priority_order(order)  # even eager does not restore all of it
    return output, seen


def assert_as_eager(traced, model, x, fail=False):
    for outer in ([SDPBackend.FLASH_ATTENTION], [SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
        with sdpa_kernel(outer):
            before = flags()
            output, seen = observe(traced, x, fail)
            assert seen[1] != before
            assert seen[-1][:4] == before[:4]
            expected = observe(model, x, fail)
            assert output == expected[0]
            assert seen == expected[1]


def test_each_call_sets_and_restores_the_backends(traced, model, x):
    assert_as_eager(traced, model, x)


def test_an_error_restores_the_backends(traced, model, x):
    assert_as_eager(traced, model, x, fail=True)


def test_the_region_survives_pickling(traced, model, x):
    loaded = pickle.loads(pickle.dumps(traced))
    assert_as_eager(loaded, model, x)
    assert_as_eager(loaded, model, x, fail=True)


def test_the_region_survives_saving(traced, model, x):
    file = io.BytesIO()
    torch.save(traced, file)
    file.seek(0)
    assert_as_eager(torch.load(file, weights_only=False), model, x)
