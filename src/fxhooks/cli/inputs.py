"""Random inputs, from the notation ``[NAME=]2x3x224x224[:DTYPE]``."""

import re
from dataclasses import dataclass

import torch
from torch import nn

from fxhooks.cli.usage import UsageError
from fxhooks.nesting import Args, Kwargs

_NOTATION = re.compile(r"(?:(?P<name>\w+)=)?(?P<shape>[0-9]+(?:x[0-9]+)*)(?::(?P<dtype>[\w.]+))?")


@dataclass(frozen=True)
class InputSpec:
    text: str
    name: str | None
    shape: tuple[int, ...]
    dtype: torch.dtype | None


def parse_input(text: str) -> InputSpec:
    match = _NOTATION.fullmatch(text)
    if match is None:
        raise UsageError(
            f"--input must look like 2x3x224x224, 2x8:int64 or input_ids=2x8:int64, not {text!r}."
        )
    dtype = None
    if match["dtype"]:
        dtype = vars(torch).get(match["dtype"].removeprefix("torch."))
        if not isinstance(dtype, torch.dtype):
            raise UsageError(
                f"--input {text}: {match['dtype']!r} is not a dtype such as float32 or int64."
            )
    shape = tuple(map(int, match["shape"].split("x")))
    if 0 in shape:
        raise UsageError(f"--input {text}: every size must be at least 1.")
    return InputSpec(text, match["name"], shape, dtype)


def make_inputs(specs: list[InputSpec], model: nn.Module) -> tuple[Args, Kwargs]:
    names = [spec.name for spec in specs if spec.name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"--input gives {repeated[0]} twice.")
    args = tuple(_random_tensor(spec, model) for spec in specs if not spec.name)
    return args, {spec.name: _random_tensor(spec, model) for spec in specs if spec.name}


def _random_tensor(spec: InputSpec, model: nn.Module) -> torch.Tensor:
    floats = (each.dtype for each in model.parameters() if each.is_floating_point())
    dtype = spec.dtype or next(floats, torch.float32)
    if spec.name and spec.name.endswith("mask"):
        return torch.ones(spec.shape, dtype=dtype)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(spec.shape).to(dtype)
    # Below the size of the smallest table, so that they are valid whichever one they index.
    tables = [each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)]
    return torch.randint(2 if dtype == torch.bool else min([100, *tables]), spec.shape).to(dtype)
