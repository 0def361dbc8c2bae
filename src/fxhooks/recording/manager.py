"""Recording modules' inputs and outputs in an io_dict, with torchdistill's interface."""

import reprlib
import threading
from collections import UserDict
from collections.abc import Mapping, MutableMapping, Sequence
from operator import is_
from typing import Any

import torch
from torch import nn
from torch.nn.parallel.scatter_gather import gather
from torch.utils.hooks import RemovableHandle

from fxhooks.compat.checkpoints import is_recomputing
from fxhooks.compat.recording import compiled_attributes, hook_calls, inside_transform
from fxhooks.errors import HookError, describe_path
from fxhooks.hooks.observing import observe
from fxhooks.objects.nesting import Args, tensors_in
from fxhooks.recording import targets
from fxhooks.recording.copies import Copier, KeptValue
from fxhooks.recording.transforms import escaped_from_vmap

IoDict = dict[str, dict[str, Any]]


def get_device_index(data: object) -> int | str | None:
    """``"cpu"`` or the device index of the first tensor in ``data``, or ``None`` without one.

    As in torchdistill, mappings and sequences are searched, but lists are not.
    """
    if isinstance(data, torch.Tensor):
        return "cpu" if data.device.type == "cpu" else data.device.index
    if isinstance(data, Mapping):
        data = tuple(data.values())
    if isinstance(data, Sequence) and not isinstance(data, list | str | bytes):
        for item in data:
            if (index := get_device_index(item)) is not None:
                return index
    return None


def unwrap_single(value: object) -> object:
    """An io_dict holds the item of a one-element tuple, not the tuple."""
    return value[0] if isinstance(value, tuple) and len(value) == 1 else value


def register_forward_hook_with_dict(
    root_module: nn.Module,
    module_path: str,
    requires_input: bool,
    requires_output: bool,
    io_dict: IoDict,
    accumulates: bool = False,
) -> RemovableHandle:
    """Hook ``root_module`` so that each call fills ``io_dict[module_path][kind][device]``.

    Args:
        root_module: The module to hook.
        module_path: Its key in ``io_dict``.
        requires_input: Store the positional arguments, as the kind ``"input"``.
        requires_output: Store the result, as the kind ``"output"``.
        io_dict: Where to store them. They are not detached.
        accumulates: Keep a list with one item for each call, rather than the last call's value.
    """
    _require(root_module, nn.Module, "root_module", "an nn.Module")
    _require(io_dict, MutableMapping, "io_dict", "a dict")
    targets.require_forward(root_module, module_path)
    recorder = ModuleRecorder(module_path, requires_input, requires_output, accumulates)
    io_dict[module_path] = {}
    recorder.connect(io_dict, Copier())
    return recorder.attach(root_module)


class ModuleRecorder:
    """The hooks on one module, which fill its entry of an io_dict.

    A copy of the model has copies of its hooks. Those have no io_dict and record nothing, so that
    an averaged student cannot overwrite the student's values, and the model can be saved.
    """

    io_dict: IoDict | None = None

    def __init__(self, path: str, has_input: bool, has_output: bool, accumulates: bool) -> None:
        if not (has_input or has_output):
            raise ValueError("Either requires_input or requires_output should be True")
        self.path, self.has_input, self.has_output = path, has_input, has_output
        self.accumulates = accumulates

    def __getstate__(self) -> dict[str, object]:
        return {key: vars(self)[key] for key in ("path", "has_input", "has_output", "accumulates")}

    def connect(self, io_dict: IoDict, copier: Copier) -> None:
        self.io_dict, self._copier = io_dict, copier
        self._inputs: dict[int, tuple[Args, KeptValue]] = {}  # of the call that each thread is in
        self.saw_transform = False
        io_dict.setdefault(self.path, {})

    def attach(self, module: nn.Module) -> RemovableHandle:
        return hook_calls(module, self.before if self.has_input else None, self.after)

    def before(self, source: object, args: Args) -> None:
        """Copy the arguments now, since the module or the node may overwrite them."""
        if self.has_input and self.io_dict is not None and (thread := _thread()) is not None:
            self._inputs[thread] = args, KeptValue(unwrap_single(args), self._copier)

    def after(self, source: object, args: Args, output: object, is_patch: bool = False) -> None:
        """With ``is_patch``, take the module's output again, as a node hook has left it."""
        if self.io_dict is None or (thread := _thread()) is None:
            return
        self.saw_transform = self.saw_transform or inside_transform()
        values = {}
        if self.has_input and not is_patch:
            given, kept = self._inputs.pop(thread, ((), None))
            if kept is None or len(given) != len(args) or not all(map(is_, given, args)):
                kept = KeptValue(unwrap_single(args), self._copier)  # a pre-hook has replaced them
            values["input"] = kept
        if self.has_output:
            values["output"] = KeptValue(unwrap_single(output), self._copier)
        entry, device = self.io_dict.setdefault(self.path, {}), _device_key(output)
        for kind, kept in values.items():
            if kind not in entry:
                entry[kind] = ByDevice()
            if self.accumulates:
                calls = entry[kind].data.setdefault(device, [])
                if is_patch and calls:
                    calls.pop()
                calls.append(kept)
            else:
                entry[kind].data[device] = kept

    def observe(self, model: nn.Module, name: str, is_patch: bool = False) -> Any:
        """Hook the value of this name."""
        return observe(
            model,
            None if is_patch else lambda _, node, args, kwargs: self.before(node, args),
            lambda _, node, args, kwargs, output: self.after(node, args, output, is_patch),
            values=[name],
        )


class ByDevice(UserDict[Any, Any]):
    """The recorded values of one kind. It holds snapshots, and reads them when it is asked."""

    def __init__(self) -> None:
        self.data = {}

    def __getitem__(self, device: object) -> object:
        held = self.data[device]
        return list(map(_read, held)) if isinstance(held, list) else _read(held)

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return repr(dict(self))


def _read(held: object) -> object:
    return held.read() if isinstance(held, KeptValue) else held


def is_idle(hook: object) -> bool:
    """Whether this is the copy of a manager's hook, which does nothing."""
    recorder = getattr(hook, "__self__", None)
    return isinstance(recorder, ModuleRecorder) and recorder.io_dict is None


def _thread() -> int | None:
    """A key for this thread; ``None`` while a checkpoint repeats what is recorded already."""
    if torch.compiler.is_dynamo_compiling():
        return 0
    return None if is_recomputing() else threading.get_ident()


def _require(value: object, kind: type, name: str, wanted: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")


def _as_device(device: Any, name: str) -> torch.device:
    try:
        return torch.device(device)
    except (TypeError, RuntimeError) as error:
        kind = ValueError if isinstance(device, str | int) else TypeError
        raise kind(
            f"{name} must be a torch.device, or a string such as 'cpu' or 'cuda:0', not "
            f"{reprlib.repr(device)}."
        ) from error


def _device_key(output: object) -> int | str | None:
    key = get_device_index(output)
    if key is not None:
        return key
    # DataParallel's replicas would all write a list or a dataclass under the one key None.
    return next((tensor.device.index for tensor in tensors_in(output)), None)


class ForwardHookManager:
    """Records the inputs and outputs of chosen modules, on eager and on traced models.

    As a context manager it removes its hooks, and drops what is not popped, on exit::

        with ForwardHookManager("cpu") as manager:
            manager.add_hook(model, "layer2")
            model(images)
            features = manager.pop_io_dict()["layer2"]["output"]

    Each record is the value as it was computed, whatever the model later does in place.

    Args:
        target_device: Where values recorded on several GPUs are gathered.
    """

    def __init__(self, target_device: torch.device | str) -> None:
        self.target_device = _as_device(target_device, "target_device")
        self.uses_cuda = self.target_device.type == "cuda"
        self.hook_list: list[tuple[str, Any]] = []
        self._records: IoDict = {}
        self._recorders: list[ModuleRecorder] = []
        self._copier = Copier()
        # These two have torchdistill's names, which code written for it reads.
        self._accumulating_module_paths: set[str] = set()
        self._stacking_module_paths: set[str] = set()

    def __getstate__(self) -> dict[str, object]:
        # The hooks on values between modules do not go along with a model's copy.
        hooks = [each for each in self.hook_list if isinstance(each[1], RemovableHandle)]
        return vars(self) | {"hook_list": hooks, "_records": {}, "_copier": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        """A manager that is copied along with its model records that model's copy."""
        vars(self).update(state, _copier=Copier())
        self.io_dict = {}

    def __enter__(self) -> "ForwardHookManager":
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    @property
    def io_dict(self) -> IoDict:
        """What has been recorded and not popped, as ``io_dict[path][kind][device]``."""
        suspects = dict.fromkeys(each.path for each in self._recorders if each.saw_transform)
        escaped = [path for path in suspects if escaped_from_vmap(self._records.get(path))]
        if escaped:
            self._drop_values()
            raise HookError(
                f"What was recorded of {', '.join(map(describe_path, escaped))} escaped from "
                "torch.vmap, which only batches what its function returns, so all recorded values "
                "were dropped. Use fxhooks.capture, which returns them: "
                f"result, io_dict = torch.vmap(fxhooks.capture(model, {escaped!r}))(samples)"
            )
        return self._records

    @io_dict.setter
    def io_dict(self, records: IoDict) -> None:
        self._records = records
        for recorder in self._recorders:
            recorder.connect(records, self._copier)

    def add_hook(
        self,
        root_module: nn.Module,
        module_path: str,
        requires_input: bool = True,
        requires_output: bool = True,
        accumulates: bool = False,
        stacks_accumulated: bool = False,
    ) -> None:
        """Start recording the module at ``module_path``, or the value of that name.

        Args:
            root_module: The model, which may be wrapped in DataParallel, DDP or FSDP.
            module_path: A dotted path, such as ``"layer4.-1.conv2"``; ``""`` is the root.
                Or the name of a value between modules, such as ``"layer4.1.add"``.
            requires_input: Record the module's positional arguments.
            requires_output: Record its result.
            accumulates: Keep every call until the next pop, rather than the last.
            stacks_accumulated: Pop the calls as one stacked tensor, rather than a list.

        Raises:
            FxHooksError: The path is unknown, or a graph has dissolved that module.
        """
        if stacks_accumulated and not accumulates:
            raise ValueError("stacks_accumulated=True requires accumulates=True")
        _require(root_module, nn.Module, "root_module", "an nn.Module")
        _require(module_path, str, "module_path", "a string such as 'layer1.0'")
        recorder = ModuleRecorder(module_path, requires_input, requires_output, accumulates)
        way, module = targets.modules_along(root_module, module_path)
        if module is None and "*" in module_path:
            raise ValueError(
                f"add_hook takes one path or name, and {module_path!r} is a glob. Call it for "
                "each, or use fxhooks.capture."
            )
        if module is None:
            handles = [recorder.observe(way[0], module_path)]
        else:
            targets.require_hookable(way, {module_path: module})
            targets.require_forward(module, module_path)
            handles = [recorder.attach(module)]
            if patch := targets.patches_of_outputs(way).get(module):
                handles.append(recorder.observe(*patch, is_patch=True))
        if compiled_attributes(way):
            torch.compiler.reset()  # Code that is compiled already would not notice the hook.
        self._records[module_path] = {}
        recorder.connect(self._records, self._copier)
        self._recorders.append(recorder)
        self.hook_list += [(module_path, handle) for handle in handles]
        if accumulates:
            self._accumulating_module_paths.add(module_path)
        if stacks_accumulated:
            self._stacking_module_paths.add(module_path)

    def pop_io_dict(self) -> IoDict:
        """Take what was recorded, as ``{path: {"input": value, "output": value}}``.

        The hooks stay. A module that has not run since the last pop maps to ``{}``.
        """
        popped = {
            path: {kind: self._merge(path, values) for kind, values in entry.items() if values}
            for path, entry in self.io_dict.items()
        }
        self._drop_values()
        return popped

    def pop_io_dict_from_device(self, device: torch.device | str) -> IoDict:
        """Take what was recorded on one device, with no gathering and no stacking.

        Raises:
            KeyError: A module that ran has no value on ``device``. Nothing is taken.
        """
        device = _as_device(device, "device")
        wanted = ("cpu", None) if device.type == "cpu" else (device.index,)
        keys = {}
        for path, entry in self.io_dict.items():
            for kind, values in entry.items():
                held = [key for key in wanted if key in values]
                if not held:
                    raise KeyError(f"No {kind} of {describe_path(path)} is recorded on {device}.")
                keys[path, kind] = held[0]
        return {
            path: {kind: values.pop(keys[path, kind]) for kind, values in entry.items()}
            for path, entry in self._records.items()
        }

    def change_target_device(self, target_device: torch.device | str) -> None:
        """Gather on another device. If it is of another type, recorded values are dropped."""
        target_device = _as_device(target_device, "target_device")
        if target_device.type != self.target_device.type:
            self._drop_values()
        self.target_device = target_device
        self.uses_cuda = target_device.type == "cuda"

    def clear(self) -> None:
        """Remove every hook, and drop what was recorded."""
        while self.hook_list:
            self.hook_list.pop()[1].remove()
        self._recorders.clear()
        self._records.clear()
        self._accumulating_module_paths.clear()
        self._stacking_module_paths.clear()

    def _drop_values(self) -> None:
        for entry in self._records.values():
            entry.clear()

    def _merge(self, path: str, by_device: dict[int | str | None, Any]) -> object:
        keys = sorted(by_device, key=lambda key: key if isinstance(key, int) else float("inf"))
        values = [by_device[key] for key in keys]
        if len(values) == 1 or not self.uses_cuda:
            merged = values[0]
        elif path in self._accumulating_module_paths:
            merged = [gather(step, self.target_device) for step in zip(*values, strict=True)]
        else:
            merged = gather(values, self.target_device)
        return torch.stack(merged) if path in self._stacking_module_paths else merged
