"""Building the model that a MODEL argument names."""

import inspect
import itertools
import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from fxhooks.cli import factories
from fxhooks.cli.usage import UsageError, library
from fxhooks.errors import suggest
from fxhooks.tables import one_line

FORMS = (
    "torchvision:NAME, timm:NAME, hf:NAME, file.py, file.py:Name, 'file.py:Name(width=7)' "
    "or package.module:Name"
)
_FILE = re.compile(r"(?P<path>.+?\.py)(?::(?P<call>.*))?", re.DOTALL | re.IGNORECASE)
_SIZE_NAMES = ("image_size", "img_size")
_IMAGE_SIDES = (224, 32, 28, 64, 96, 128, 256)
# A model, and what it may take, likeliest first. Each guess has one --input for each argument.
Loaded = tuple[nn.Module, list[list[str]]]


def load_model(spec: str, pretrained: bool) -> Loaded:
    source, _, name = spec.partition(":")
    libraries = {"torchvision": _from_torchvision, "timm": _from_timm, "hf": _from_transformers}
    try:
        if source.lower() in libraries and name:
            return libraries[source.lower()](name, pretrained)
        if file := _FILE.fullmatch(spec):
            source, name = file["path"], file["call"]
        elif not source or not name:
            raise UsageError(f"MODEL must be {FORMS}, not {spec!r}.")
        if pretrained:
            raise UsageError(
                "--pretrained is for torchvision, timm and hf; a factory loads its own, or takes "
                "--weights FILE."
            )
        model = factories.build(source, name)
        return model, [[shape] for shape in _shapes_for_first_layer(model)]
    except UsageError:
        raise
    except (Exception, SystemExit) as error:  # a script may parse arguments when it is imported
        raise UsageError(f"Cannot build {spec}: {one_line(error)}") from error


def _batch_of(*sizes: int) -> str:
    return "x".join(map(str, (2, *sizes)))


def _from_torchvision(name: str, pretrained: bool) -> Loaded:
    models = library("torchvision").models
    if name.lower() not in models.list_models():
        nearest = suggest(name, models.list_models())
        raise UsageError(f"torchvision has no model {name!r}. {nearest}")
    build = models.get_model_builder(name)
    weights = getattr(models.get_model_weights(name), "DEFAULT", None)
    options = {"weights": "DEFAULT" if pretrained else None}
    if "weights_backbone" in inspect.signature(build).parameters:
        options["weights_backbone"] = None  # by default it is downloaded, even for random weights
    model = build(**options)
    # The default weights may be for another size than a model that is built without them.
    crop = getattr(weights.transforms(), "crop_size", 224) if weights else 224
    frames = [16] if ".video." in build.__module__ else []
    shape = _batch_of(3, *frames, *_sides(getattr(model, "image_size", None) or crop))
    images = 2 if "optical_flow" in build.__module__ else 1
    return model, [[shape] * images]


def _sides(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


def _from_timm(name: str, pretrained: bool) -> Loaded:
    timm = library("timm")
    name = name if ":" in name else name.lower()  # with a colon it is a repository or a folder
    if ":" not in name and not timm.is_model(name):
        raise UsageError(f"timm has no model {name!r}. {suggest(name, timm.list_models())}")
    model = timm.create_model(name, pretrained=pretrained)
    return model, [[_batch_of(*model.pretrained_cfg["input_size"])]]


def _from_transformers(name: str, pretrained: bool) -> Loaded:
    transformers = library("transformers")
    config = transformers.AutoConfig.from_pretrained(name)
    kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    from_config = getattr(kind, "from_config", kind)
    model = kind.from_pretrained(name) if pretrained else from_config(config)
    accepted, shapes = inspect.signature(model.forward).parameters, _transformers_shapes(config)
    options = [[f"{key}={each}" for each in shapes[key]] for key in shapes if key in accepted]
    options = [each for each in options if each]
    if options and "decoder_input_ids" in accepted:
        options.append(["decoder_input_ids=2x8:int64"])
    guesses = [list(each) for each in itertools.product(*options)] if options else []
    # A model that can take images beside its text may need them to match special tokens.
    alone = [[each] for option in options for each in option if each.startswith("input_ids=")]
    return model, guesses + [each for each in alone if each not in guesses]


def _transformers_shapes(config: Any) -> dict[str, list[str]]:
    """For each of transformers' names of inputs, the shapes that this configuration suggests."""
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    channels = getattr(vision, "num_channels", 3)
    sides = _sides(getattr(vision, "image_size", None) or 224)
    frames = getattr(vision, "num_frames", None) or getattr(vision, "frames_per_clip", None)
    videos = [_batch_of(frames, channels, *sides)] if frames else []
    shapes = {
        "pixel_values": [*videos, _batch_of(channels, *sides)],
        "pixel_values_videos": videos,
        "input_ids": ["2x8:int64"],
        "input_values": ["2x16000", "2x1x16000"],
    }
    if bins := getattr(config, "num_mel_bins", None):
        if length := getattr(config, "max_source_positions", None):
            shapes["input_features"] = [_batch_of(bins, 2 * length)]
        elif length := getattr(config, "max_length", None):
            shapes["input_values"] = [_batch_of(length, bins)]
    return shapes


def _shapes_for_first_layer(model: nn.Module) -> list[str]:
    for layer in model.modules():
        if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
            break  # it takes any size, so it says nothing
        if isinstance(layer, nn.Embedding):
            return ["2x8:int64"]
        if isinstance(layer, nn.Linear):
            return [_batch_of(layer.in_features), _batch_of(8, layer.in_features)]
        if isinstance(layer, nn.RNNBase):
            return [_batch_of(8, layer.input_size)]
        if isinstance(layer, nn.MultiheadAttention):
            return [_batch_of(8, layer.embed_dim)]
        if isinstance(layer, nn.Conv3d):
            return [_batch_of(layer.in_channels, 16, 112, 112)]
        if isinstance(layer, nn.Conv1d | nn.Conv2d):
            named = (vars(each).get(name) for each in model.modules() for name in _SIZE_NAMES)
            declared = [size for size in named if size and isinstance(size, int | tuple | list)]
            sizes = map(_sides, [*declared[:1], *_IMAGE_SIDES])
            return [_batch_of(layer.in_channels, *size[: len(layer.stride)]) for size in sizes]
    return []
