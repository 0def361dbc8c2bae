"""Recording modules' inputs and outputs in an io_dict, with torchdistill's interface."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel.scatter_gather import gather
from torch.utils.hooks import RemovableHandle

from fxhooks.errors import HookError, describe_path
from fxhooks.nesting import Args, tensors_in
from fxhooks.recording.targets import find_module, require_forward, require_hookable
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
        io_dict: Where to store them. They are neither cloned nor detached.
        accumulates: Keep a list with one item for each call, rather than the last call's value.
    """
    required = {"input": requires_input, "output": requires_output}
    kinds = [kind for kind in required if required[kind]]
    if not kinds:
        raise ValueError("Either requires_input or requires_output should be True")
    require_forward(root_module, module_path)

    def record(module: nn.Module, args: Args, output: object) -> None:
        values = {"input": unwrap_single(args), "output": unwrap_single(output)}
        device = _device_key(values["output"] if requires_output else output)
        for kind in kinds:
            by_device = io_dict.setdefault(module_path, {}).setdefault(kind, {})
            if accumulates:
                by_device.setdefault(device, []).append(values[kind])
            else:
                by_device[device] = values[kind]

    handle = root_module.register_forward_hook(record)
    io_dict[module_path] = {}
    return handle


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

    Args:
        target_device: Where values recorded on several GPUs are gathered.
    """

    def __init__(self, target_device: torch.device | str) -> None:
        self.target_device = torch.device(target_device)
        self.uses_cuda = self.target_device.type == "cuda"
        self.hook_list: list[tuple[str, RemovableHandle]] = []
        self._records: IoDict = {}
        # These two have torchdistill's names, which code written for it reads.
        self._accumulating_module_paths: set[str] = set()
        self._stacking_module_paths: set[str] = set()

    def __enter__(self) -> "ForwardHookManager":
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    @property
    def io_dict(self) -> IoDict:
        """What has been recorded and not popped, as ``io_dict[path][kind][device]``."""
        escaped = [path for path, entry in self._records.items() if escaped_from_vmap(entry)]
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

    def add_hook(
        self,
        root_module: nn.Module,
        module_path: str,
        requires_input: bool = True,
        requires_output: bool = True,
        accumulates: bool = False,
        stacks_accumulated: bool = False,
    ) -> None:
        """Start recording the module at ``module_path``.

        Args:
            root_module: The model, which may be wrapped in DataParallel, DDP or FSDP.
            module_path: A dotted path, such as ``"layer4.-1.conv2"``; ``""`` is the root.
            requires_input: Record the module's positional arguments.
            requires_output: Record its result.
            accumulates: Keep every call until the next pop, rather than the last.
            stacks_accumulated: Pop the calls as one stacked tensor, rather than a list.

        Raises:
            FxHooksError: The path is unknown, or a graph has dissolved that module.
        """
        if stacks_accumulated and not accumulates:
            raise ValueError("stacks_accumulated=True requires accumulates=True")
        module = find_module(root_module, module_path)
        require_hookable(root_module, {module_path: module})
        handle = register_forward_hook_with_dict(
            module, module_path, requires_input, requires_output, self._records, accumulates
        )
        self.hook_list.append((module_path, handle))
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
        device = torch.device(device)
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
        target_device = torch.device(target_device)
        if target_device.type != self.target_device.type:
            self._drop_values()
        self.target_device = target_device
        self.uses_cuda = target_device.type == "cuda"

    def clear(self) -> None:
        """Remove every hook, and drop what was recorded."""
        while self.hook_list:
            self.hook_list.pop()[1].remove()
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
