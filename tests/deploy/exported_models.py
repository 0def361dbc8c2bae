"""Models that are hard to export with hooks."""

from dataclasses import dataclass

import torch
from einops import rearrange, reduce
from einops.layers.torch import Rearrange
from torch import nn

from fxhooks.objects.nesting import tensors_in, with_tensors


@dataclass
class Halves:
    low: torch.Tensor
    high: dict


class Split(nn.Module):
    def forward(self, pair, scale=1.0, *, bias):
        mixed = pair[0] * scale + pair[1] + bias
        return Halves(mixed[:, :2], {"count": 2, "values": mixed[:, 2:]})


class Append(nn.Module):
    def forward(self, found):
        found.append(found[0].cos())


class Zoo(nn.Module):
    """Most of the hard cases in one model, since each compilation takes long."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 4)
        self.act = nn.ReLU(inplace=True)
        self.branch = nn.Linear(4, 4)
        self.other_name = self.branch
        self.same = nn.Identity()
        self.split = Split()
        self.append = Append()
        self.unused = nn.Tanh()
        self.layers = nn.ModuleList([Rearrange("b (h w) -> b w h", h=2)])

    def forward(self, x, extra):
        y = self.stem(x)
        self.act(y)  # Its result is reached only through y.
        y = self.branch(self.branch(y)) + y
        alias = self.same(y)
        alias[:, :2] += 1
        self.unused(y)
        halves = self.split([y, alias], 0.5, bias=extra["bias"])
        found = [halves.low]
        self.append(found)
        grid = self.layers[0](torch.cat([found[1], halves.high["values"]], 1))
        flat = grid.transpose(1, 2).view(-1, 4)  # Needs the strides that Rearrange left.
        means = reduce(rearrange(flat, "b (h w) -> b h w", h=2), "b h w -> b h", "mean")
        return flat, {"means": means, "nothing": None}


class Trainee(nn.Module):
    """Has state, draws random numbers, changes its input and squeezes a batch of one away."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)
        self.drop = nn.Dropout(0.5)
        self.table = nn.Embedding(3, 3, max_norm=0.5)  # Changes its own weight.

    def forward(self, x):
        x += self.table(torch.arange(2))
        return self.drop(self.norm(x)).sum(2).squeeze(), self.norm.running_mean * 1


def replace_all(tensors):
    return [tensor * 2 + 1 for tensor in tensors]


def register_flat_hook(module, side, hook):
    """Register in Python what a C++ hook is: a function of the flat list of tensors."""

    def apply(nest):
        replacements = hook(tensors_in(nest))
        return None if replacements is None else with_tensors(nest, replacements)

    if side == "pre":
        return module.register_forward_pre_hook(lambda _, *nest: apply(nest), with_kwargs=True)
    return module.register_forward_hook(lambda _, args, output: apply(output))
