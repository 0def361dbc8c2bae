"""``compare(isolate=True)``: giving the modules of the other side the inputs of the model."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch

from fxhooks.objects.equality import shape_of
from fxhooks.objects.nesting import Args, Kwargs, children, map_tensors
from fxhooks.validation.inputs import named_arguments
from fxhooks.validation.runs import END, START, Event
from fxhooks.validation.snapshots import holds_values, places_in, tensors_of


def nesting_levels(events: list[Event], selected: Collection[str]) -> list[set[str]]:
    """The selected modules in groups, such that none is called inside another of its group.

    A block and a layer in it cannot be isolated in one run: giving the layer the model's input
    would wipe out the error that the block has made so far.
    """
    depths: dict[str, int] = defaultdict(int)
    open_calls: list[str] = []
    for event in events:
        if event.what == START and event.path in selected:
            depth = depths[open_calls[-1]] + 1 if open_calls else 0
            depths[event.path] = max(depth, depths[event.path])
            open_calls.append(event.path)
        elif event.what == END and event.path in open_calls:
            del open_calls[open_calls.index(event.path) :]
    return [{path for path in depths if depths[path] == level} for level in set(depths.values())]


class Feeder:
    """Replaces the tensors in a module's arguments by those at the same places in the model's run.

    Attributes:
        misfits: The paths at which that was not possible, as in a model with pruned channels.
    """

    def __init__(self, events: list[Event]) -> None:
        starts = (each for each in events if each.what == START)
        self._inputs = {(each.path, each.occurrence): each.arguments for each in starts}
        self.misfits: set[str] = set()

    def __call__(self, path: str, call: int, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        named = named_arguments(args, kwargs).items()
        given = {name + at: each for name, value in named for at, each in places_in(value).items()}
        substitutes = {}
        for place, wanted in tensors_of(self._inputs.get((path, call), {})).items():
            own = given.get(place)
            if isinstance(own, torch.Tensor) and _can_replace(wanted, own):
                substitutes[id(own)] = _converted(wanted, own)
            elif holds_values(wanted):  # a mask may well be spelled in another way
                self.misfits.add(path)
        return tuple(_substituted(list(args), substitutes)), _substituted(kwargs, substitutes)


def _can_replace(wanted: torch.Tensor, own: torch.Tensor) -> bool:
    is_convertible = wanted.dtype == own.dtype or (holds_values(wanted) and holds_values(own))
    return is_convertible and shape_of(wanted) == shape_of(own)


def _converted(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A copy of ``values`` in the number format of ``like``, and on its device."""
    values = (values.dequantize() if values.is_quantized else values).to(like.device)
    if not like.is_quantized:
        return values.to(like.dtype, copy=True)
    scale, zero_point = like.q_scale(), like.q_zero_point()
    return torch.quantize_per_tensor(values.float(), scale, zero_point, like.dtype)


def _substituted(value: Any, substitutes: dict[int, torch.Tensor], levels: int = 2) -> Any:
    """An argument that is a list or a dict is changed in place: the module may write to it."""
    if not levels or type(value) not in (list, dict):
        return map_tensors(lambda each: substitutes.get(id(each), each), value)
    for key, item in (children(value) or {}).items():
        value[key] = _substituted(item, substitutes, levels - 1)
    return value
