"""How close two models are, module by module."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from fxhooks.objects.equality import dense, shape_of
from fxhooks.objects.nesting import Args, Kwargs, children, map_tensors
from fxhooks.objects.selection import Selector, select
from fxhooks.objects.state import collector_paused
from fxhooks.tables import counted, html_table, path_label, text_table
from fxhooks.validation.isolation import Inputs, checked_inputs, holds_values
from fxhooks.validation.runs import (
    END,
    START,
    Event,
    Feed,
    Pair,
    Run,
    named_inputs,
    pair_events,
    unwatchable,
)
from fxhooks.validation.snapshots import TensorCopy, places_in

_HEADER = ("Module", "SQNR (dB)", "Cosine", "Max error")


@dataclass(frozen=True)
class Closeness:
    """How close one module's outputs are, over all its calls. All is NaN if their shapes differ.

    Attributes:
        path: The module's path in the model.
        sqnr: The power of the model's output over that of the difference, in dB. It is infinite
            if the two are equal.
        cosine: The cosine of the angle between the two outputs, each taken as one vector.
        max_error: The largest absolute difference.
    """

    path: str
    sqnr: float
    cosine: float
    max_error: float


@dataclass(frozen=True, repr=False)
class Comparison:
    """What ``compare`` returns. It prints as a table, in a terminal and in a notebook.

    Attributes:
        rows: One for each module that both sides call, in the order in which the model calls them.
        missing: The paths of the modules that the model calls, and the other side does not
            call, or has fused with the layers after them.
    """

    rows: list[Closeness]
    missing: list[str]

    def __repr__(self) -> str:
        return f"{text_table(_HEADER, self._cells(), _HEADER[1:])}\n\n{self._totals()}"

    def _repr_html_(self) -> str:
        return html_table(self._totals(), _HEADER, self._cells(), _HEADER[1:])

    def _totals(self) -> str:
        compared = f"{counted(len(self.rows), 'module')} compared"
        if not self.missing:
            return compared
        return f"{compared}; {len(self.missing):,} that only the model calls are in .missing"

    def _cells(self) -> list[tuple[str, ...]]:
        return [
            (path_label(row.path), f"{row.sqnr:.1f}", f"{row.cosine:.5f}", f"{row.max_error:.3g}")
            for row in self.rows
        ]


@collector_paused()
def compare(
    model: nn.Module,
    other: nn.Module,
    args: object,
    kwargs: Mapping[str, object] | None = None,
    *,
    where: Selector = "**",
    isolate: bool = False,
) -> Comparison:
    """Run two models on the same inputs, and measure how close each module's outputs are.

    ::

        print(fxhooks.compare(model, quantized, images, where="layer*"))

    Quantized values are dequantized. Both sides start from the same random state, and both are
    left as they were, as are the inputs. Their hooks run once.

    Args:
        model: The reference.
        other: A module with the same paths, such as a fused, quantized or retrained copy.
        args: A tuple of positional arguments, or one tensor.
        kwargs: Keyword arguments.
        where: A selector of the model's modules. The default is all but the root, which is ``""``.
        isolate: Give each of ``other``'s modules the input that the model's got, so that its row
            shows its own error, and not what has built up before it. ``other`` then runs once for
            each level to which the selected modules are nested in each other.
    """
    pair = Pair(model, other, checked_inputs(args, kwargs, model=model, other=other))
    # A run knows a module that has two paths by the first, and the row by the one selected.
    selected = select(model, where)
    labels = {pair.paths[model][selected[path]]: path for path in reversed(selected)}
    # The layers that `other` lacks, or has replaced by nn.Identity, as a fusing pass does
    modules = other.named_modules(remove_duplicate=False)
    kept = {path for path, module in modules if type(module) is not nn.Identity}
    removed = {path for path, each in model.named_modules() if not [*each.children()]} - kept

    reference = _events(pair, model, {*labels, *removed})
    starts = [event for event in reference if event.what == START and event.path in labels]
    # A block and a layer in it cannot be isolated in one run: giving the layer the model's input
    # would wipe out the error that the block has made so far. So each depth has its own run.
    depths = {event.path: event.depth for event in sorted(starts, key=lambda each: each.depth)}
    levels = [{path for path in depths if depths[path] == each} for each in set(depths.values())]
    misfits: set[str] = set()  # the modules that could not be given the model's input
    feed = partial(_fed, {(each.path, each.occurrence): each for each in starts}, misfits)
    outputs: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    fused = set()
    for paths in levels if isolate else [labels]:
        events = _events(pair, other, paths, feed if isolate else None)
        for index, partner in pair_events(reference, events).items():
            event, found = reference[index], events[partner]
            if event.what == END:
                outputs[event.path] += _paired_outputs(event, found)
                if _has_absorbed(reference, index, found, removed):
                    fused.add(event.path)
                if isolate and event.occurrence != found.occurrence:  # it got another call's input
                    misfits.add(event.path)
    result = Comparison([], [])
    for path in dict.fromkeys(event.path for event in starts):
        if path in fused or path not in outputs:
            result.missing.append(labels[path])
        elif outputs[path] or path in misfits:
            result.rows.append(_closeness(labels[path], [] if path in misfits else outputs[path]))
    return result


def _events(
    pair: Pair, side: nn.Module, paths: Collection[str], feed: Feed | None = None
) -> list[Event]:
    # After fusion, a convolution's path gives the output of the layers that followed it.
    skipped = {*unwatchable(side), *getattr(side, "fused_layers", ())}
    with torch.no_grad():
        run = Run(pair, side, set(paths) - skipped, feed)
    if run.error is not None:
        raise run.error
    return run.events


def _has_absorbed(reference: list[Event], end: int, found: Event, removed: set[str]) -> bool:
    """Whether a layer of the other side also does the work of the removed layers after it.

    Fusing ``conv, bn, relu`` leaves one layer at the path ``conv``. Its output is then nearer to
    that of the model's ``bn`` or ``relu`` than to that of the model's ``conv``.
    """

    def sqnr_to(event: Event) -> float:
        return _closeness("", _paired_outputs(event, found)).sqnr

    is_layer = reference[end - 1].path == reference[end].path
    later = map(reference.__getitem__, range(end + 1, len(reference)))
    ends = (each for each in takewhile(lambda e: e.path in removed, later) if each.what == END)
    return is_layer and any(sqnr_to(each) > sqnr_to(reference[end]) for each in ends)


def _tensors_of(event: Event, kind: str) -> dict[str, Tensor]:
    """An event's inputs or outputs, by places such as ``args[0]['mask']``."""
    named = ((name, snapshot) for (each, name), snapshot in event.values.items() if each == kind)
    places = ((name + at, each) for name, snapshot in named for at, each in snapshot.items())
    return {place: each.values for place, each in places if isinstance(each, TensorCopy)}


def _paired_outputs(reference: Event, other: Event) -> list[tuple[Tensor, Tensor]]:
    expected, found = _tensors_of(reference, "output"), _tensors_of(other, "output")
    return [(tensor, found[place]) for place, tensor in expected.items() if place in found]


def _closeness(path: str, pairs: list[tuple[Tensor, Tensor]]) -> Closeness:
    # Indices and lengths would swamp the values beside them.
    pairs = [each for each in pairs if holds_values(each[0])] or pairs
    fit = (shape_of(a) == shape_of(b) and a.is_complex() == b.is_complex() for a, b in pairs)
    if not (pairs and all(fit)):
        return Closeness(path, math.nan, math.nan, math.nan)
    reference, other = (torch.cat([*map(_as_vector, side)]) for side in zip(*pairs, strict=True))
    if not math.isfinite(reference.sum()):  # a mask's infinities are no error where both have them
        counts = ~(reference.isinf() & (reference == other))
        reference, other = reference[counts], other[counts]
    if torch.equal(reference, other):
        return Closeness(path, math.inf, 1.0, 0.0)
    error = reference - other
    length, other_length = reference.norm(), other.norm()
    sqnr = 20 * torch.log10(length / error.norm())
    cosine = float(reference @ other / (length * other_length)) if length * other_length else 0.0
    return Closeness(path, float(sqnr), cosine, float(error.abs().max()))


def _as_vector(tensor: Tensor) -> Tensor:
    # Every rank makes the same rows, so all of them join in gathering a DTensor.
    values = dense(tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).cpu()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return values.flatten().double()


def _fed(
    starts: dict[tuple[str, int], Event], misfits: set[str], call: Event, args: Args, kwargs: Kwargs
) -> Inputs:
    """The arguments of one of the other side's calls, with the tensors that the model's call got.

    The call's path is added to ``misfits`` if a tensor does not fit, as after pruning channels.
    """
    named = named_inputs(args, kwargs).items()
    given = {name + at: each for name, value in named for at, each in places_in(value).items()}
    start, substitutes = starts.get((call.path, call.occurrence)), {}
    for place, wanted in _tensors_of(start, "input").items() if start else ():
        own = given.get(place)
        if isinstance(own, Tensor) and (converted := _converted(wanted, own)) is not None:
            substitutes[id(own)] = converted
        elif holds_values(wanted):  # a mask may well be spelled in another way
            misfits.add(call.path)
    return tuple(_substituted(list(args), substitutes)), _substituted(kwargs, substitutes)


def _converted(values: Tensor, like: Tensor) -> Tensor | None:
    """A copy of ``values`` in the number format of ``like`` and on its device, if they fit."""
    is_convertible = values.dtype == like.dtype or (holds_values(values) and holds_values(like))
    if not is_convertible or shape_of(values) != shape_of(like):
        return None
    values = (values.dequantize() if values.is_quantized else values).to(like.device)
    if not like.is_quantized:
        return values.to(like.dtype, copy=True)
    return torch.quantize_per_tensor(
        values.float(), like.q_scale(), like.q_zero_point(), like.dtype
    )


def _substituted(value: Any, substitutes: dict[int, Tensor], levels: int = 2) -> Any:
    """An argument that is a list or a dict is changed in place: the module may write to it."""
    if not levels or type(value) not in (list, dict):
        return map_tensors(lambda each: substitutes.get(id(each), each), value)
    for key, item in (children(value) or {}).items():
        value[key] = _substituted(item, substitutes, levels - 1)
    return value
