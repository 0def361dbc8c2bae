"""``--weights``: finding a model's state dict in a checkpoint, without running any of its code.

Training scripts save in many layouts, such as ``{"epoch": 3, "state_dict": {"module.fc.bias":
...}}``. One rule covers them: take the mapping, anywhere in the file, whose keys are the model's
after some common prefix.
"""

import copy
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from fxhooks.cli.usage import UsageError, library
from fxhooks.objects.nesting import children
from fxhooks.tables import counted, one_line

_State = dict[Any, Any]


class _Placeholder:
    """Stands for each class and function that a checkpoint names, such as its script's options."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def _placeholder_for(name: str) -> type:
    """The safe unpickler only puts items into plain containers, so a container gets a plain one."""
    plain = list if name.lower().endswith(("deque", "list")) else OrderedDict
    if plain is list or name.lower().endswith("dict"):
        return type("_Container", (), {"__new__": lambda *_: plain()})
    return _Placeholder


def load_weights(model: nn.Module, path: str) -> None:
    content, classes = _read(Path(path))
    own = model.state_dict(keep_vars=True)
    candidates = dict(_candidates(content, own, "the file"))
    problems = {name: _try_loading(model, own, state) for name, state in candidates.items()}
    fitting = [name for name, problem in problems.items() if not problem]
    if len(fitting) > 1:
        raise UsageError(
            f"--weights {path} has several sets of weights that fit: {'; '.join(fitting)}. "
            "Save the one that you want in a file of its own."
        )
    if not fitting:
        nearest = min(problems, key=lambda name: len(own.keys() - candidates[name]), default=None)
        cause = f"In {nearest}, {problems[nearest]}" if nearest else "It has no dict of tensors"
        unopened = f" Objects are not opened: {', '.join(classes)}." if classes else ""
        raise UsageError(
            f"--weights {path} holds no state dict of this {type(model).__name__}. {cause}."
            f"{unopened} Write one with torch.save(model.state_dict(), FILE)."
        )
    _try_loading(model, own, candidates[fitting[0]])  # a later candidate has overwritten a part


def _read(path: Path) -> tuple[object, list[str]]:
    """What the file holds, and the names of the classes that were replaced by placeholders."""
    classes: list[str] = []
    try:
        with path.open("rb") as file:
            start = file.read(40)
    except OSError as error:
        raise UsageError(f"Cannot read --weights {path}: {error.strerror}.") from error
    is_safetensors = path.suffix.lower() == ".safetensors"
    read_safetensors = library("safetensors.torch").load_file if is_safetensors else None
    try:
        if read_safetensors:
            return read_safetensors(path), []
        if zipfile.is_zipfile(path):  # files from before PyTorch 1.6 are not, and cannot be listed
            classes = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        with torch.serialization.safe_globals([(_placeholder_for(name), name) for name in classes]):
            return torch.load(path, map_location="cpu", weights_only=True), classes
    except Exception as error:
        # torch.load wraps the unpickler's error in advice to load the file unsafely.
        cause = one_line(error.__context__ or error)
        if not start:
            cause = "it is empty."
        elif classes:
            cause = f"it holds objects that may run code: {', '.join(classes)}."
        elif not (zipfile.is_zipfile(path) or "GLOBAL" in cause):  # then it names an object
            cause = f"it is cut off, damaged or of another format, and starts {start!r}. {cause}"
        raise UsageError(f"Cannot read --weights {path}: {cause}") from error


def _candidates(content: object, own: _State, name: str) -> Iterator[tuple[str, _State]]:
    """Each dict of tensors in ``content``, without each prefix that leaves the model's keys."""
    for key, item in (children(content) or {}).items():
        yield from _candidates(item, own, f"{name}[{key!r}]")
    if not isinstance(content, dict):
        return
    keys = [k for k in content if isinstance(k, str)]
    counts = Counter(key[:cut] for key in keys for cut in range(len(key)) if key[cut:] in own)
    tensors = {key for key in keys if torch.is_tensor(content[key])}
    # A prefix that fits leaves nearly all keys, so the rare ones are not worth a try.
    most = max(counts.values(), default=0)
    prefixes = [each for each in counts if 2 * counts[each] > most]
    for prefix in prefixes or ([""] if tensors else []):
        # A copy of the model may lie within it, as "ema.fc.bias" does beside "fc.bias".
        inner = tuple(each for each in prefixes if len(each) > len(prefix))
        state = copy.copy(content)  # which keeps the versions of the modules that saved it
        for key in content:
            is_weight = key in tensors and not key.startswith(inner)
            if not (str(key).startswith(prefix) and (is_weight or str(key)[len(prefix) :] in own)):
                del state[key]
        consume_prefix_in_state_dict_if_present(state, prefix)
        yield f"{name} under {prefix!r}" if prefix else name, state


def _try_loading(model: nn.Module, own: _State, state: _State) -> str:
    """Load ``state``, and say why it does not fit; nothing if it does.

    The model decides, since modules may convert the keys that their earlier versions saved.
    """
    try:
        missing, extra = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        return str(error).splitlines()[1].strip(" \t.")  # the first shape that differs
    loaded = {id(own[key]) for key in own.keys() - set(missing)}
    missing = [key for key in missing if id(own.get(key)) not in loaded]  # ties are stored once
    groups = {"missing": missing, "not the model's": extra}
    return "; ".join(
        f"{counted(len(keys), 'key is', 'keys are')} {what}, such as {keys[0]!r}"
        for what, keys in groups.items()
        if keys
    )
