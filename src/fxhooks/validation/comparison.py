"""How close two models are, module by module."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from fxhooks.nesting import as_arguments
from fxhooks.selection import Selector, select
from fxhooks.validation.isolation import require_runnable
from fxhooks.validation.mismatches import pair_events
from fxhooks.validation.runs import END, START, Run, record_run
from fxhooks.validation.snapshots import Camera, NestSnapshot, TensorSnapshot, dense, shape_of
from fxhooks.validation.tables import counted, html_table, path_label, text_table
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


def compare(
    model: nn.Module,
    other: nn.Module,
    args: object,
    kwargs: Mapping[str, object] | None = None,
    *,
    where: Selector = "**",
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
    """
    require_runnable(model, "model")
    require_runnable(other, "other")
    inputs = as_arguments(args), dict(kwargs or {})
    # A run knows a module that has two paths by the first, and the row by the one selected.
    first_path = {module: path for path, module in model.named_modules()}
    labels: dict[str, str] = {}
    for path, module in select(model, where).items():
        labels.setdefault(first_path[module], path)
    unwatched = {*(first_path.values() - labels.keys()), *unwatchable(model)}

    camera, runs = Camera(), []
    for side in (model, other):
        # After fusion, a convolution's path gives the output of the layers that followed it.
        skipped = unwatched.union(unwatchable(side), getattr(side, "fused_layers", ()))
        with torch.no_grad():
            run = record_run(
                model,
                side,
                *inputs,
                backward=False,
                input_gradients=False,
                unwatched=skipped,
                camera=camera,
            )
        if run.error is not None:
            raise run.error
        runs.append(run)
    outputs = _paired_outputs(*runs)
    called = dict.fromkeys(event.path for event in runs[0].events if event.what == START)
    rows = [_closeness(labels[path], outputs[path]) for path in called if outputs.get(path)]
    return Comparison(rows, [labels[path] for path in called if path not in outputs])


def _paired_outputs(reference: Run, other: Run) -> dict[str, list[_Pair]]:
    outputs: dict[str, list[_Pair]] = {}
    for index, partner in pair_events(reference.events, other.events).items():
        event = reference.events[index]
        if event.what == END:
            pairs = _paired_tensors(
                event.results["output"], other.events[partner].results["output"]
            )
            outputs.setdefault(event.path, []).extend(pairs)
    return outputs


def _paired_tensors(reference: object, other: object) -> Iterator[_Pair]:
    if isinstance(reference, TensorSnapshot) and isinstance(other, TensorSnapshot):
        yield reference.values, other.values
    elif isinstance(reference, NestSnapshot) and isinstance(other, NestSnapshot):
        for key, item in reference.items.items():
            yield from _paired_tensors(item, other.items.get(key))


def _closeness(path: str, pairs: list[_Pair]) -> Closeness:
    # Indices and lengths beside the values would swamp them.
    pairs = [pair for pair in pairs if _holds_values(pair[0])] or pairs
    if any(shape_of(left) != shape_of(right) for left, right in pairs):
        return Closeness(path, math.nan, math.nan, math.nan)
    reference = torch.cat([_as_vector(left) for left, _ in pairs])
    other = torch.cat([_as_vector(right) for _, right in pairs])
    if reference.shape != other.shape:  # one side is complex
        return Closeness(path, math.nan, math.nan, math.nan)
    # The infinities of a mask are no error where both sides have them.
    counts = ~(reference.isinf() & (reference == other))
    reference, other = reference[counts], other[counts]
    if torch.equal(reference, other):
        return Closeness(path, math.inf, 1.0, 0.0)
    error = reference - other
    sqnr = 20 * torch.log10(reference.norm() / error.norm())
    lengths = reference.norm() * other.norm()
    cosine = float(reference @ other / lengths) if lengths else 0.0
    return Closeness(path, float(sqnr), cosine, float(error.abs().max()))


def _holds_values(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized


def _as_vector(tensor: torch.Tensor) -> torch.Tensor:
    values = dense(tensor).cpu()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return values.flatten().double()
