"""Running operations without changing the model's tensors or the random generators."""

import dataclasses
from typing import Any

import torch

from fxhooks import torch_private
from fxhooks.tracing.options import Args, Kwargs

_RATES = ("p", "dropout", "dropout_p", "train")


def address_of(tensor: Any) -> int:
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (AttributeError, RuntimeError):  # not a tensor, or one with no plain storage
        return 0


@dataclasses.dataclass
class Findings:
    """What some operations did that makes their result depend on more than sizes."""

    drew_random: bool = False
    read_data: bool = False
    shaped_by_data: bool = False
    shares_an_input: bool = False
    changed_inputs: tuple[int, ...] = ()


class Sandbox(torch_private.DispatchMode):
    """Drops writes to the model's tensors, and draws random numbers from generators of its own.

    It also notes what tells the tracer which results depend on data.
    """

    def __init__(self) -> None:
        super().__init__()
        self._protected: set[int] = set()
        self._generators: dict[torch.device, torch.Generator] = {}
        self.findings = Findings()
        self.overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []  # each with what it held

    def protect(self, tensor: torch.Tensor) -> None:
        self._protected.add(address_of(tensor) or -1)

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        tags = getattr(func, "tags", None)
        if tags is None:
            return func(*args, **kwargs)
        self.findings.read_data |= torch.Tag.data_dependent_output in tags
        if torch.Tag.dynamic_output_shape in tags:
            self.findings.shaped_by_data |= func is not torch.ops.aten.index.Tensor or any(
                index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
            )
        named = list(torch_private.named_arguments(func, args, kwargs))
        written = [
            each
            for declared, value in named
            if declared.alias_info is not None and declared.alias_info.is_write
            for each in (value if isinstance(value, list) else [value])
            if isinstance(each, torch.Tensor)
        ]
        protected = [each for each in written if address_of(each) in self._protected]
        if protected and torch.Tag.inplace_view not in tags:
            return self._on_copies(func, args, kwargs, protected)
        # A counter or an index can make the code fail when it is tried again. Other numbers
        # cannot, and copies of activations would take too much memory.
        self.overwritten += [
            (each, each.clone())
            for each in written
            if not (each.is_floating_point() or each.is_complex() or torch.Tag.inplace_view in tags)
        ]
        is_off = "bernoulli" not in func.__name__ and any(
            declared.name in _RATES and value in (0, False)
            for declared, value in named
            if isinstance(value, int | float)
        )
        if torch.Tag.nondeterministic_seeded in tags and not is_off:
            return self._draw(func, args, kwargs)
        return func(*args, **kwargs)

    def _on_copies(
        self, func: Any, args: Args, kwargs: Kwargs, written: list[torch.Tensor]
    ) -> object:
        def swap(value: object, pairs: dict[int, torch.Tensor]) -> object:
            if isinstance(value, list | tuple):
                return type(value)(swap(each, pairs) for each in value)
            return pairs.get(id(value), value)

        copies = {id(each): each.clone() for each in written}
        keywords = {name: swap(value, copies) for name, value in kwargs.items()}
        result = self.__torch_dispatch__(func, (), swap(args, copies), keywords)
        return swap(result, {id(copies[id(each)]): each for each in written})

    def _draw(self, func: Any, args: Args, kwargs: Any) -> object:
        self.findings.drew_random = True
        tensor = next((each for each in args if isinstance(each, torch.Tensor)), None)
        device = torch.device(kwargs.get("device") or ("cpu" if tensor is None else tensor.device))
        if device.type == "meta":
            return func(*args, **kwargs)
        schemas = torch_private.schemas_of(func.overloadpacket)
        if any(each.name == "generator" for schema in schemas for each in schema.arguments):
            if device not in self._generators:
                self._generators[device] = torch.Generator(device)
            if any(isinstance(each, torch.Generator) for each in args):
                own = self._generators[device]
                return func(*(own if isinstance(a, torch.Generator) else a for a in args), **kwargs)
            return func.overloadpacket(*args, **{**kwargs, "generator": self._generators[device]})
        devices = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            return func(*args, **kwargs)
