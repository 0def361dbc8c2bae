"""validate, compare, summary, draw, explain and the command, on 24 and 240 transformer blocks.

    python benchmarks/inspecting.py [JOB ...]

Each job is timed beside its nearest peer, in one interleaved run for both sizes.
"""

import contextlib
import copy
import io
import statistics
import sys
import tempfile
from pathlib import Path

import torch
import torchinfo
from measuring import interleave, milliseconds, ratio
from torch import nn

import fxhooks
from fxhooks.cli import main as command

SIZES = (24, 240)
PEERS = {
    "validate": "two hooked calls",
    "compare": "two hooked calls",
    "compare, isolated": "two hooked calls",
    "summary, traced": "torchinfo",
    "summary, eager": "torchinfo",
    "draw": "FX's print_readable",
    "explain": "FX's print_readable",
    "print_readable": "FX's print_readable",
    "fxhooks check": "two hooked calls",
    "fxhooks summary": "torchinfo",
    "fxhooks draw": "FX's print_readable",
}


class Block(nn.Module):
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
        mixed = nn.functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2])
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


def blocks(count):
    return nn.Sequential(*(Block() for _ in range(count))).eval()


def hooked_call(model, x):
    """What one would write by hand: keep each module's output."""
    outputs = []
    hooks = [m.register_forward_hook(lambda m, a, y: outputs.append(y)) for m in model.modules()]
    model(x)
    for hook in hooks:
        hook.remove()


def jobs(count, folder):
    model, x = blocks(count), torch.randn(2, 16, 32)
    traced, stock = fxhooks.symbolic_trace(model, example_args=x), torch.fx.symbolic_trace(model)
    rounded, picture = copy.deepcopy(model).half().float(), str(Path(folder, "model.dot"))

    def run(name, *options):
        with contextlib.redirect_stdout(io.StringIO()):
            assert command([name, f"inspecting:blocks({count})", "--input=2x16x32", *options]) == 0

    return {
        "two hooked calls": lambda: (hooked_call(model, x), hooked_call(model, x)),
        "torchinfo": lambda: str(torchinfo.summary(model, input_data=x, depth=9, verbose=0)),
        "FX's print_readable": lambda: stock.print_readable(print_output=False),
        "validate": lambda: fxhooks.assert_parity(model, traced, x),
        "compare": lambda: fxhooks.compare(model, rounded, x),
        "compare, isolated": lambda: fxhooks.compare(model, rounded, x, where="*", isolate=True),
        "summary, traced": lambda: str(fxhooks.summary(traced, x)),
        "summary, eager": lambda: str(fxhooks.summary(model, x)),
        "draw": lambda: fxhooks.draw(traced, picture),
        "explain": lambda: str(fxhooks.explain(traced)),
        "print_readable": lambda: traced.print_readable(print_output=False),
        "fxhooks check": lambda: run("check"),
        "fxhooks summary": lambda: run("summary"),
        "fxhooks draw": lambda: run("draw", "-o", picture),
    }


def main(names):
    torch.set_num_threads(1)
    small, large = SIZES
    print(f"| Job | Peer | ms, {small} | To peer, {small} | To peer, {large} | Growth |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        by_size = {size: jobs(size, folder) for size in SIZES}
        for name in names:
            peer = PEERS[name]
            runs = {(job, size): by_size[size][job] for job in (name, peer) for size in SIZES}
            times = interleave(runs, seconds=2, min_rounds=5)
            ratios = [ratio(times, (name, size), (peer, size)) for size in SIZES]
            growth = statistics.mean(times[name, large]) / statistics.mean(times[name, small])
            cells = [name, peer, milliseconds(times, (name, small)), *ratios, f"{growth:.1f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or PEERS)
