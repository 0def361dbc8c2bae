import functools
import pickle

import einops
import pytest
import torch
from einops import rearrange as shuffle
from einops import repeat
from einops.layers.torch import EinMix, Rearrange, Reduce
from support import assert_same, data, leaves_of, module
from torch import nn

import fxhooks

split_heads = functools.partial(einops.rearrange, pattern="b n (h d) -> b h n d", h=2)


def local_import(self, x):
    from einops import reduce

    return reduce(x, "b n d -> b d", "max")


def packing(self, x):
    packed, layout = einops.pack([x, x[:, 0]], "b * d")
    tokens, first = einops.unpack(packed.cumsum(1), layout, "b * d")
    flat = shuffle(tokens, "b n d -> (b n) d")
    return shuffle(flat, "(b n) d -> n b d", **einops.parse_shape(x, "b n _")), first


@pytest.mark.parametrize("examples", [None, data(2, 3, 4)], ids=["blind", "examples"])
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: repeat(self.latents, "l d -> b l d", b=x.shape[0]),
        lambda self, x: shuffle([x, x * 2], "k b n d -> b (k n) d"),
        lambda self, x: einops.einsum(x, self.latents, "b n d, l d -> b n l"),
        lambda self, x: split_heads(x),
        lambda self, x: self.stored(x, "b n d -> d n b"),
        local_import,
        packing,
    ],
)
def test_functions_however_imported(forward, examples):
    model = module(forward, latents=nn.Parameter(data(5, 4)), stored=shuffle)
    traced = fxhooks.symbolic_trace(model, example_args=examples)
    assert "einops_" in traced.code
    for shape in ((2, 3, 4), (5, 1, 4)):
        assert_same(traced, model, data(*shape))


class Perceiver(nn.Module):
    def __init__(self):
        super().__init__()
        self.latents = nn.Parameter(data(3, 8))
        self.patches = nn.Sequential(
            Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=2, q=2),
            EinMix("b n i -> b n o", weight_shape="i o", i=12, o=8),
        )
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.head = nn.Sequential(Reduce("b n d -> b d", "mean"), nn.Linear(8, 2))

    def forward(self, images):
        tokens = self.patches(images)
        latents = repeat(self.latents, "l d -> b l d", b=images.shape[0])
        return self.head(latents + self.attention(latents, tokens, tokens)[0])


def test_perceiver_validates_at_two_batch_sizes():
    model = Perceiver()
    traced = fxhooks.symbolic_trace(model)
    called = [node.target for node in traced.graph.find_nodes(op="call_module")]
    assert called == ["patches.0", "patches.1", "attention", "head.0", "head.1"]
    assert leaves_of(traced) == {}
    for batch in (1, 4):
        fxhooks.assert_parity(model, traced, torch.randn(batch, 3, 4, 4), backward=True)
    assert_same(pickle.loads(pickle.dumps(traced)), model, torch.randn(2, 3, 4, 4))
