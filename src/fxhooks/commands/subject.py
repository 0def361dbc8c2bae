"""The model that a command works on, with inputs that it is known to accept."""

from dataclasses import dataclass

import torch
from torch import fx, nn

from fxhooks.analysis.tables import one_line
from fxhooks.commands import UsageError
from fxhooks.commands.inputs import make_inputs, parse_input
from fxhooks.commands.models import load_model
from fxhooks.nesting import Args, Kwargs, map_tensors
from fxhooks.tracing.api import symbolic_trace


@dataclass
class Subject:
    name: str
    inputs: list[str]
    model: nn.Module
    args: Args
    kwargs: Kwargs

    def trace(self) -> fx.GraphModule:
        return symbolic_trace(self.model, example_args=self.args, example_kwargs=self.kwargs)


def prepare(name: str, inputs: list[str], *, pretrained: bool, train: bool) -> Subject:
    specs = [parse_input(text) for text in inputs]  # before the model, which may take long
    torch.manual_seed(0)
    loaded = load_model(name, pretrained)
    model = loaded.model.train(train)
    specs = specs or [parse_input(text) for text in loaded.default_inputs]
    if not specs:
        raise UsageError(f"Cannot tell what {name} takes. Give a shape, as in --input 2x3x224x224.")
    texts = [spec.text for spec in specs]
    try:
        args, kwargs = make_inputs(specs, model)
        # This call also completes lazy modules, and warms the kernels up for timing.
        trial_args, trial_kwargs = map_tensors(torch.clone, (args, kwargs))
        with torch.no_grad():
            model(*trial_args, **trial_kwargs)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"{name} does not run on {' and '.join(texts)}; give another --input. {one_line(error)}"
        ) from error
    return Subject(name, texts, model, args, kwargs)
