"""Random inputs, from the notation ``[NAME=]2x3x224x224[:DTYPE]``."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from fxhooks.cli.usage import UsageError
from fxhooks.objects.nesting import Args, Kwargs, tensors_in
from fxhooks.validation.gradients import is_differentiable

# One separator throughout, and no leading zero, so that 2x1,024 is not read as three sizes.
_SHAPE = r"(?P<shape>\d+(?:(?P<by>[x\N{MULTIPLICATION SIGN}*,])(?!0\d)\d+(?:(?P=by)(?!0\d)\d+)*)?)"
_NOTATION = re.compile(
    rf"(?:(?P<name>\w+)=)?(?:torch\.Size)?[(\[]*{_SHAPE},?[)\]]*(?::(?P<dtype>[\w.]+))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class InputSpec:
    """One ``--input``. With a name it is a keyword argument."""

    name: str | None
    shape: tuple[int, ...]
    dtype: torch.dtype | None


def parse_input(text: str) -> InputSpec:
    match = _NOTATION.fullmatch(
        re.sub(r"(?<!\d)\s+|\s+(?![\d\s])", "", text)
    )  # spaces round the numbers
    if match is None:
        raise UsageError(
            f"--input must look like 2x3x224x224, 2x8:int64 or input_ids=2x8:int64, not {text!r}."
        )
    dtype = None
    if match["dtype"]:
        dtype = vars(torch).get(match["dtype"].lower().removeprefix("torch."))
        if not isinstance(dtype, torch.dtype):
            raise UsageError(
                f"--input {text}: {match['dtype']!r} is not a dtype such as float32 or int64."
            )
    shape = tuple(map(int, re.findall(r"\d+", match["shape"])))
    if 0 in shape:
        raise UsageError(f"--input {text}: every size must be at least 1.")
    return InputSpec(match["name"], shape, dtype)


def make_inputs(specs: list[InputSpec], model: nn.Module) -> tuple[Args, Kwargs]:
    names = [spec.name for spec in specs if spec.name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"--input gives {repeated[0]} twice.")
    args = tuple(_tensor(spec, model) for spec in specs if not spec.name)
    kwargs = {spec.name: _tensor(spec, model) for spec in specs if spec.name}
    unmasked = [*args, *(value for name, value in kwargs.items() if not _is_mask(name))]
    if tokens := [each for each in unmasked if not is_differentiable(each)]:
        _draw_tokens(tokens, model, partial(model, *args, **kwargs))
    return args, {**kwargs}


def _is_mask(name: str | None) -> bool:
    return str(name).lower().endswith("mask")


def _tensor(spec: InputSpec, model: nn.Module) -> torch.Tensor:
    """Ones for a mask, random values for floats, and zeros for tokens, which are drawn later."""
    floats = (each.dtype for each in model.parameters() if each.is_floating_point())
    dtype = spec.dtype or next(floats, torch.float32)
    if _is_mask(spec.name):
        return torch.ones(spec.shape, dtype=dtype)
    make = torch.randn if dtype.is_floating_point or dtype.is_complex else torch.zeros
    return make(spec.shape).to(dtype)


def _draw_tokens(tokens: list[torch.Tensor], model: nn.Module, call: Callable[[], object]) -> None:
    """Fill each tensor with random indices over all of the embedding table that it is looked up in.

    A model has several tables, such as words, positions and segments. One call on zeros, which are
    valid in any of them, shows which table each input reaches.
    """
    tables = [each for each in model.modules() if isinstance(each, nn.Embedding)]
    sizes = defaultdict(list)  # by the memory of the indices, which a view of an input shares

    def note(table: nn.Embedding, args: Args) -> None:
        for indices in tensors_in(args):
            sizes[indices.untyped_storage().data_ptr()].append(table.num_embeddings)

    with ExitStack() as hooks, torch.no_grad(), suppress(Exception):  # the next call reports it
        for table in tables:
            hooks.push(table.register_forward_pre_hook(note))
        call()
    unknown = [100, *(each.num_embeddings for each in tables if each.num_embeddings > 1)]
    for each in tokens:
        limit = min(sizes.get(each.untyped_storage().data_ptr(), unknown))
        each.random_(2 if each.dtype == torch.bool else limit)
