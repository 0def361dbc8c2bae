"""How the time of ``attach``, ``transform`` and ``strip`` grows with the model.

python benchmarks/growth.py
"""

import functools
import statistics
import time

import torch
from torch import fx, nn
from torch.nn import functional

import fxhooks

DEPTHS = (24, 240)
ROUNDS = 3


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        rate = 0.1 if self.training else 0.0
        x = x + functional.scaled_dot_product_attention(q, k, v, dropout_p=rate).view(x.shape)
        return x + self.mlp(x)


def forget_origins(plain):
    """As ``convert_fx`` does, which leaves ``transform`` the most to work out."""
    for node in plain.graph.nodes:
        node.meta.clear()


def jobs(depth):
    model = nn.Sequential(*(Block() for _ in range(depth))).eval()
    traced = fxhooks.symbolic_trace(model, example_args=(torch.randn(2, 3, 8),))
    return {
        "attach": functools.partial(fxhooks.attach, fx.symbolic_trace(model), model),
        "transform": functools.partial(fxhooks.transform, traced, forget_origins),
        "strip": functools.partial(fxhooks.strip, traced),
    }


def seconds(job):
    started = time.process_time()
    job()
    return time.process_time() - started


def main():
    torch.set_num_threads(1)
    small, large = map(jobs, DEPTHS)
    print(f"| Job | {DEPTHS[0]} blocks, s | {DEPTHS[1]} blocks, s | Ratio |\n|---|---|---|---|")
    for name in small:
        small[name]()
        rounds = [(seconds(small[name]), seconds(large[name])) for _ in range(ROUNDS)]
        short, long = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(b / a for a, b in rounds)
        print(f"| `{name}` | {short:.2f} | {long:.2f} | {ratio:.1f} |")


if __name__ == "__main__":
    main()
