"""The model that a command works on, with random inputs that it is known to accept."""

import argparse
import re
from collections import defaultdict
from contextlib import suppress

import torch
from torch import fx, nn

from fxhooks.cli.models import load_model
from fxhooks.cli.usage import UsageError
from fxhooks.cli.weights import load_weights
from fxhooks.hooks.observing import observe
from fxhooks.objects.nesting import tensors_in
from fxhooks.recording.aliases import memory_of
from fxhooks.runtime.api import symbolic_trace
from fxhooks.tables import one_line
from fxhooks.validation.isolation import Inputs, copy_inputs, holds_values

# One separator throughout, and no leading zero, so that 2x1,024 is not read as three sizes.
_SHAPE = r"(?P<shape>\d+(?:(?P<by>[x\N{MULTIPLICATION SIGN}*,])(?!0\d)\d+(?:(?P=by)(?!0\d)\d+)*)?)"
_INPUT = rf"(?i)(?:(?P<name>\w+)=)?(?:torch\.Size)?[(\[]*{_SHAPE},?[)\]]*(?::(?P<dtype>[\w.]+))?"
_SPACES = r"(?<!\d)\s+|\s+(?![\d\s])"  # all but those between two numbers


class Subject:
    """The model that the options name, built and called once.

    Attributes:
        shapes: Its inputs as ``--input`` spells them: the user's, or the first guess that runs.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        for text in options.input or ():
            parse_input(text)  # before the model, which may take long
        torch.manual_seed(0)
        self.model, guesses = load_model(options.model, options.pretrained)
        if options.weights is not None:
            load_weights(self.model, options.weights)
        self.model.train(options.train)
        failures = []
        for self.shapes in [options.input] if options.input else guesses:
            try:
                self.inputs = make_inputs(self.shapes, self.model)
                # This call also completes lazy modules, and warms the kernels up for timing.
                args, kwargs = copy_inputs(self.inputs)
                with torch.no_grad():
                    self.model(*args, **kwargs)
                return
            except UsageError:
                raise
            except Exception as error:
                failures.append(
                    f"{' and '.join(self.shapes)}; give another --input. {one_line(error)}"
                )
        if failures:
            raise UsageError(f"{options.model} does not run on {failures[0]}")
        raise UsageError(
            f"Cannot tell what {options.model} takes. Give a shape, as in --input 2x3x224x224."
        )

    def trace(self) -> fx.GraphModule:
        args, kwargs = self.inputs
        return symbolic_trace(self.model, example_args=args, example_kwargs=kwargs)


def parse_input(text: str) -> tuple[str | None, list[int], torch.dtype | None]:
    """The name, the shape and the dtype in ``[NAME=]2x3x224x224[:DTYPE]``."""
    match = re.fullmatch(_INPUT, re.sub(_SPACES, "", text))
    if match is None:
        raise UsageError(
            f"--input must look like 2x3x224x224, 2x8:int64 or input_ids=2x8:int64, not {text!r}."
        )
    shape, word = [int(size) for size in re.findall(r"\d+", match["shape"])], match["dtype"]
    dtype = vars(torch).get(word.lower().removeprefix("torch.")) if word else None
    if word and not isinstance(dtype, torch.dtype):
        raise UsageError(f"--input {text}: {word!r} is not a dtype such as float32 or int64.")
    if 0 in shape:
        raise UsageError(f"--input {text}: every size must be at least 1.")
    return match["name"], shape, dtype


def make_inputs(texts: list[str], model: nn.Module) -> Inputs:
    """Ones for a mask, random values for floats, and random tokens for integers."""
    floats = (each.dtype for each in model.parameters() if each.is_floating_point())
    usual_dtype = next(floats, torch.float32)
    args, tokens = [], []
    kwargs: dict[str, object] = {}
    for name, shape, dtype in map(parse_input, texts):
        tensor = torch.zeros(shape, dtype=dtype or usual_dtype)
        if name and name.lower().endswith("mask"):
            tensor.fill_(1)
        elif holds_values(tensor):
            tensor.copy_(torch.randn(shape))
        else:
            tokens.append(tensor)
        if name in kwargs:
            raise UsageError(f"--input gives {name} twice.")
        if name:
            kwargs[name] = tensor
        else:
            args.append(tensor)
    if tokens:
        _draw_tokens(tokens, model, (tuple(args), kwargs))
    return tuple(args), kwargs


def _draw_tokens(tokens: list[torch.Tensor], model: nn.Module, inputs: Inputs) -> None:
    """Fill each tensor with random indices over all of the embedding table that it is looked up in.

    A model has several tables, such as words, positions and segments. One call on zeros, which are
    valid in any of them, shows which table each input reaches.
    """
    tables = {path: each for path, each in model.named_modules() if isinstance(each, nn.Embedding)}
    sizes = defaultdict(list)  # by the memory of the indices, which a view of an input shares

    def note(_: str, table: nn.Embedding, *given: object) -> None:
        for indices in tensors_in(given):
            sizes[memory_of(indices)].append(table.num_embeddings)

    with observe(model, note, None, modules=tables), torch.no_grad(), suppress(Exception):
        model(*inputs[0], **inputs[1])  # the next call reports an error
    unknown = [100, *(each.num_embeddings for each in tables.values() if each.num_embeddings > 1)]
    for each in tokens:
        each.random_(2 if each.dtype == torch.bool else min(sizes.get(memory_of(each), unknown)))
