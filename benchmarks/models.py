"""The models that are timed. Each factory returns a model and its input."""

import einops
import torch
from einops.layers.torch import Rearrange, Reduce
from torch import nn


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.fc = nn.Linear(width, width)
        self.act = nn.ReLU()

    def forward(self, x):
        return x + self.act(self.fc(self.norm(x)))


def tiny(depth):
    blocks = nn.Sequential(*(Residual(16) for _ in range(depth)))
    return nn.Sequential(nn.Linear(16, 16), blocks, nn.Linear(16, 4)), torch.randn(1, 16)


def resnet50():
    from torchvision import models

    return models.resnet50(), torch.randn(1, 3, 224, 224)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = einops.rearrange(self.qkv(self.norm(x)), "b n (k h d) -> k b h n d", k=3, h=3)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        x = x + self.out(einops.rearrange(mixed, "b h n d -> b n (h d)"))
        return x + self.mlp(x)


def einops_vit():
    patches = Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=16, q=16)
    stem = nn.Sequential(patches, nn.Linear(768, 192))
    blocks = nn.Sequential(*(Attention(192) for _ in range(12)))
    head = nn.Sequential(Reduce("b n d -> b d", "mean"), nn.Linear(192, 1000))
    return nn.Sequential(stem, blocks, head), torch.randn(1, 3, 224, 224)


class Block(nn.Module):
    """A small transformer block, with no einops, so that stock FX can trace it too."""

    def __init__(self, width=32, heads=4):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        qkv = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        rate = 0.1 if self.training else 0.0
        mixed = nn.functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], dropout_p=rate)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


def blocks(count):
    return nn.Sequential(*(Block() for _ in range(count))).eval()


def small_vit(depth):
    patches = Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=8, q=8)
    stem = nn.Sequential(patches, nn.Linear(192, 48))
    body = nn.Sequential(*(Attention(48) for _ in range(depth)))
    head = nn.Sequential(Reduce("b n d -> b d", "mean"), nn.Linear(48, 10))
    return nn.Sequential(stem, body, head), torch.randn(8, 3, 32, 32)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(use_cache=False)), torch.randint(50257, (1, 32))


# Each model's factory, and the block that gets the single hook or is extracted
MODELS = {
    "tiny-48": (lambda: tiny(48), "1.24"),
    "tiny-480": (lambda: tiny(480), "1.240"),
    "resnet50": (resnet50, "layer3"),
    "einops-vit": (einops_vit, "1.6"),
    "gpt2": (gpt2, "transformer.h.6"),
}


def tiny_llama(layers=12, **options):
    """Layers so narrow that overhead is most of their time."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=layers, **sizes, **options)
    return LlamaForCausalLM(config).eval()


class Gate(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def gates(count):
    return nn.Sequential(*(Gate() for _ in range(count)))


class Remember(nn.Module):
    def forward(self, x, memory):
        memory.append(x)
        return x.sin()


class Collector(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.blocks = nn.ModuleList(Remember() for _ in range(count))

    def forward(self, x):
        memory = []
        for block in self.blocks:
            x = block(x, memory)
        return torch.stack(memory)
