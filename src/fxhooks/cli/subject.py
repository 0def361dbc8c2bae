"""The model that a command works on, with inputs that it is known to accept."""

from dataclasses import dataclass

import torch
from torch import fx, nn

from fxhooks.cli.inputs import make_inputs, parse_input
from fxhooks.cli.models import load_model
from fxhooks.cli.usage import UsageError
from fxhooks.cli.weights import load_weights
from fxhooks.objects.nesting import Args, Kwargs, map_tensors
from fxhooks.runtime.api import symbolic_trace
from fxhooks.tables import one_line


@dataclass
class Subject:
    """A model with its inputs. ``name`` and ``inputs`` are as the command line gives them."""

    name: str
    inputs: list[str]
    model: nn.Module
    args: Args
    kwargs: Kwargs

    def trace(self) -> fx.GraphModule:
        return symbolic_trace(self.model, example_args=self.args, example_kwargs=self.kwargs)


def prepare(
    name: str, inputs: list[str], *, pretrained: bool, weights: str | None, train: bool
) -> Subject:
    for text in inputs:
        parse_input(text)  # before the model, which may take long
    torch.manual_seed(0)
    loaded = load_model(name, pretrained)
    if weights is not None:
        load_weights(loaded.model, weights)
    loaded.model.train(train)
    failures = []
    for texts in [inputs] if inputs else loaded.guesses:
        try:
            return _tried(name, texts, loaded.model)
        except UsageError:
            raise
        except Exception as error:
            failures.append((" and ".join(texts), error))
    if not failures:
        raise UsageError(f"Cannot tell what {name} takes. Give a shape, as in --input 2x3x224x224.")
    tried, cause = failures[0]
    raise UsageError(
        f"{name} does not run on {tried}; give another --input. {one_line(cause)}"
    ) from cause


def _tried(name: str, texts: list[str], model: nn.Module) -> Subject:
    args, kwargs = make_inputs([parse_input(text) for text in texts], model)
    # This call also completes lazy modules, and warms the kernels up for timing.
    trial_args, trial_kwargs = map_tensors(torch.clone, (args, kwargs))
    with torch.no_grad():
        model(*trial_args, **trial_kwargs)
    return Subject(name, texts, model, args, kwargs)
