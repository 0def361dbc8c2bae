"""How close two models are, module by module."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import nn

from fxhooks.compat.nn_internals import child_table
from fxhooks.objects.equality import dense, shape_of
from fxhooks.objects.selection import Selector, select
from fxhooks.objects.state import collector_paused
from fxhooks.tables import counted, html_table, path_label, text_table
from fxhooks.validation.feeding import Feeder, nesting_levels
from fxhooks.validation.inputs import as_inputs
from fxhooks.validation.isolation import require_runnable
from fxhooks.validation.mismatches import pair_events
from fxhooks.validation.runs import END, START, Event, Run, Runner
from fxhooks.validation.snapshots import holds_values, tensors_of
from fxhooks.validation.user_hooks import unwatchable

_NUMBERS = ("SQNR (dB)", "Cosine", "Max error")
_HEADER = ("Module", *_NUMBERS)
_Pair = tuple[torch.Tensor, torch.Tensor]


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
        return f"{text_table(_HEADER, self._cells(), _NUMBERS)}\n\n{self._totals()}"

    def _repr_html_(self) -> str:
        return html_table(self._totals(), _HEADER, self._cells(), _NUMBERS)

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
    require_runnable(model, "model")
    require_runnable(other, "other")
    # A run knows a module that has two paths by the first, and the row by the one selected.
    first_path = {module: path for path, module in model.named_modules()}
    labels: dict[str, str] = {}
    for path, module in select(model, where).items():
        labels.setdefault(first_path[module], path)
    runner, removed = Runner(model, other, as_inputs(args, kwargs)), _removed_layers(model, other)

    def run(side: nn.Module, paths: Collection[str], feed: Feeder | None = None) -> Run:
        # After fusion, a convolution's path gives the output of the layers that followed it.
        skipped = {*unwatchable(side), *getattr(side, "fused_layers", ())}
        with torch.no_grad():
            result = runner.run(side, skipped.union(set(first_path.values()) - {*paths}), feed=feed)
        if result.error is not None:
            raise result.error
        return result

    reference = run(model, {*labels, *removed}).events
    outputs: dict[str, list[_Pair] | None] = {}
    for paths in nesting_levels(reference, labels) if isolate else [set(labels)]:
        feed = Feeder(reference) if isolate else None
        outputs |= _paired_outputs(reference, run(other, paths, feed).events, removed, feed)
    starts = (event.path for event in reference if event.what == START)
    called = [path for path in dict.fromkeys(starts) if path in labels]
    measured = [path for path in called if path in outputs and outputs[path] != []]
    rows = [_closeness(labels[path], outputs[path]) for path in measured]
    return Comparison(rows, [labels[path] for path in called if path not in outputs])


def _removed_layers(model: nn.Module, other: nn.Module) -> set[str]:
    """The paths of the layers that ``other`` lacks, or has replaced by ``nn.Identity``."""
    named = other.named_modules(remove_duplicate=False)
    kept = {path for path, module in named if type(module) is not nn.Identity}
    layers = (path for path, module in model.named_modules() if not child_table(module))
    return set(layers) - kept


def _paired_outputs(
    reference: list[Event], other: list[Event], removed: set[str], feed: Feeder | None
) -> dict[str, list[_Pair] | None]:
    """By path, the tensors that both sides return; ``None`` if a module could not be isolated."""
    outputs: dict[str, list[_Pair]] = {}
    fused, misfits = set(), set() if feed is None else feed.misfits
    for index, partner in pair_events(reference, other).items():
        event, found = reference[index], other[partner]
        if event.what != END:
            continue
        outputs.setdefault(event.path, []).extend(_paired_tensors(event, found))
        if _has_absorbed(reference, index, found, removed):
            fused.add(event.path)
        if feed is not None and event.occurrence != found.occurrence:  # it got another call's input
            misfits.add(event.path)
    return {path: None if path in misfits else outputs[path] for path in outputs.keys() - fused}


def _has_absorbed(reference: list[Event], end: int, found: Event, removed: set[str]) -> bool:
    """Whether a layer of the other side also does the work of the removed layers after it.

    Fusing ``conv, bn, relu`` leaves one layer at the path ``conv``. Its output is then nearer to
    that of the model's ``bn`` or ``relu`` than to that of the model's ``conv``.
    """
    if not removed or reference[end - 1].path != reference[end].path:  # it is a block
        return False
    later = (reference[index] for index in range(end + 1, len(reference)))
    followers = takewhile(lambda event: event.path in removed, later)
    ends = [each for each in followers if each.what == END]
    closeness = (_closeness("", _paired_tensors(each, found)) for each in ends)
    own = _closeness("", _paired_tensors(reference[end], found)).sqnr if ends else math.inf
    return any(each.sqnr > own for each in closeness)


def _paired_tensors(reference: Event, other: Event) -> list[_Pair]:
    expected, found = tensors_of(reference.results), tensors_of(other.results)
    return [(tensor, found[place]) for place, tensor in expected.items() if place in found]


def _closeness(path: str, pairs: list[_Pair] | None) -> Closeness:
    if not pairs or any(shape_of(a) != shape_of(b) for a, b in _with_values(pairs)):
        return Closeness(path, math.nan, math.nan, math.nan)
    pairs = _with_values(pairs)
    reference = torch.cat([_as_vector(left) for left, _ in pairs])
    other = torch.cat([_as_vector(right) for _, right in pairs])
    if reference.shape != other.shape:  # one side is complex
        return Closeness(path, math.nan, math.nan, math.nan)
    # The infinities of a mask are no error where both sides have them.
    if not math.isfinite(reference.sum()):
        counts = ~(reference.isinf() & (reference == other))
        reference, other = reference[counts], other[counts]
    if torch.equal(reference, other):
        return Closeness(path, math.inf, 1.0, 0.0)
    error = reference - other
    length, other_length = reference.norm(), other.norm()
    sqnr = 20 * torch.log10(length / error.norm())
    cosine = float(reference @ other / (length * other_length)) if length * other_length else 0.0
    return Closeness(path, float(sqnr), cosine, float(error.abs().max()))


def _with_values(pairs: list[_Pair]) -> list[_Pair]:
    """Without indices and lengths, which would swamp the values beside them."""
    return [pair for pair in pairs if holds_values(pair[0])] or pairs


def _as_vector(tensor: torch.Tensor) -> torch.Tensor:
    # Every rank makes the same rows, so all of them join in gathering a DTensor.
    values = dense(tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).cpu()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return values.flatten().double()
