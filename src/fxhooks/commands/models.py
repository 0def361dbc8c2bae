"""Building the model that a MODEL argument names."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import nn

from fxhooks.analysis.tables import one_line
from fxhooks.commands import UsageError
from fxhooks.errors import suggest

FORMS = "torchvision:NAME, timm:NAME, hf:NAME or package.module:factory"


@dataclass
class LoadedModel:
    model: nn.Module
    # In the notation of --input; empty if the model's source does not say what it takes.
    default_inputs: list[str]


def load_model(spec: str, pretrained: bool) -> LoadedModel:
    source, _, name = spec.partition(":")
    if not source or not name:
        raise UsageError(f"MODEL must be {FORMS}, not {spec!r}.")
    try:
        if source in _LIBRARIES:
            return _LIBRARIES[source](name, pretrained)
        if pretrained:
            raise UsageError(
                "--pretrained is for torchvision, timm and hf; a factory loads its own."
            )
        return _from_factory(source, name)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot build {spec}: {one_line(error)}") from error


def _library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise UsageError(f"This model needs {name}: pip install {name}") from error


def _batch_of(*sizes: int) -> str:
    return "x".join(map(str, (2, *sizes)))


def _from_torchvision(name: str, pretrained: bool) -> LoadedModel:
    models = _library("torchvision").models
    if name.lower() not in models.list_models():
        raise UsageError(
            f"torchvision has no model {name!r}. {suggest(name, models.list_models())}"
        )
    build = models.get_model_builder(name)
    weights = getattr(models.get_model_weights(name), "DEFAULT", None)
    options = {"weights": "DEFAULT" if pretrained else None}
    if "weights_backbone" in inspect.signature(build).parameters:
        options["weights_backbone"] = None  # by default it is downloaded, even for random weights
    crop = getattr(weights.transforms(), "crop_size", [224]) if weights else [224]
    frames = [16] if ".video." in build.__module__ else []
    shape = _batch_of(3, *frames, crop[0], crop[-1])
    return LoadedModel(build(**options), [shape] * (2 if "optical_flow" in build.__module__ else 1))


def _from_timm(name: str, pretrained: bool) -> LoadedModel:
    timm = _library("timm")
    if ":" not in name and not timm.is_model(name):
        raise UsageError(f"timm has no model {name!r}. {suggest(name, timm.list_models())}")
    model = timm.create_model(name, pretrained=pretrained)
    return LoadedModel(model, [_batch_of(*model.pretrained_cfg["input_size"])])


def _from_transformers(name: str, pretrained: bool) -> LoadedModel:
    transformers = _library("transformers")
    config = transformers.AutoConfig.from_pretrained(name)
    kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    from_config = getattr(kind, "from_config", kind)
    model = kind.from_pretrained(name) if pretrained else from_config(config)
    return LoadedModel(model, _transformers_inputs(model))


def _transformers_inputs(model: Any) -> list[str]:
    accepted = inspect.signature(model.forward).parameters
    config = model.config
    inputs = []
    if "pixel_values" in accepted:
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        size = getattr(vision, "image_size", None) or 224
        sides = [size, size] if isinstance(size, int) else size
        inputs.append(f"pixel_values={_batch_of(getattr(vision, 'num_channels', 3), *sides)}")
    if "input_ids" in accepted:
        inputs.append("input_ids=2x8:int64")
    if "input_values" in accepted:
        inputs.append("input_values=2x16000")
    if "input_features" in accepted and hasattr(config, "num_mel_bins"):
        frames = 2 * config.max_source_positions
        inputs.append(f"input_features={_batch_of(config.num_mel_bins, frames)}")
    if inputs and "decoder_input_ids" in accepted:
        inputs.append("decoder_input_ids=2x8:int64")
    return inputs


def _from_factory(module_name: str, name: str) -> LoadedModel:
    if os.getcwd() not in sys.path:  # `python -m` puts it there, and a console script does not
        sys.path.insert(0, os.getcwd())
    found = functools.reduce(getattr, name.split("."), importlib.import_module(module_name))
    model = found() if callable(found) and not isinstance(found, nn.Module) else found
    if not isinstance(model, nn.Module):
        raise UsageError(f"{module_name}:{name} gives a {type(model).__name__}, not an nn.Module.")
    return LoadedModel(model, _inputs_of_first_layer(model))


def _inputs_of_first_layer(model: nn.Module) -> list[str]:
    for layer in model.modules():
        if isinstance(layer, nn.Embedding):
            return ["2x8:int64"]
        if isinstance(layer, nn.Linear):
            return [_batch_of(layer.in_features)]
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            sides = [16, 112, 112] if isinstance(layer, nn.Conv3d) else [224] * len(layer.stride)
            return [_batch_of(layer.in_channels, *sides)]
    return []


_LIBRARIES: dict[str, Callable[[str, bool], LoadedModel]] = {
    "torchvision": _from_torchvision,
    "timm": _from_timm,
    "hf": _from_transformers,
}
