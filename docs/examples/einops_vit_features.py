"""Features from a ViT written with einops, which torchvision's extractor cannot trace."""

import torch
from einops import einsum, rearrange, repeat
from einops.layers.torch import Rearrange
from torch import nn

import fxhooks


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())

    def forward(self, x):
        q, k, v = rearrange(self.qkv(self.norm(x)), "b n (part h d) -> part b h n d", part=3, h=4)
        scores = einsum(q, k, "b h i d, b h j d -> b h i j") * q.shape[-1] ** -0.5
        x = x + rearrange(scores.softmax(-1) @ v, "b h n d -> b n (h d)")
        return x + self.mlp(x)


class ViT(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        patches = Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=8, q=8)
        self.embed = nn.Sequential(patches, nn.Linear(192, width))
        self.token = nn.Parameter(torch.randn(1, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(3)))
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        token = repeat(self.token, "n d -> b n d", b=images.shape[0])
        return self.head(self.blocks(torch.cat([token, self.embed(images)], dim=1))[:, 0])


model = ViT().eval()
# The attention map is no module's output, so no hook could reach it.
extractor = fxhooks.create_feature_extractor(
    model,
    {"blocks.1.softmax": "attention", "blocks.2": "tokens"},
    return_inputs={"head": "class token"},
    output_key="logits",
)
images = torch.randn(5, 3, 32, 32)
features = extractor(images)
for name, value in features.items():
    print(f"{name}: {list(value.shape)}")

assert features["attention"].shape == (5, 4, 17, 17)
torch.testing.assert_close(features["logits"], model(images))
