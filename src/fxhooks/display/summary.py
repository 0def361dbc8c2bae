"""A table of what one call of a model runs."""

import os
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from torch import fx, nn

from fxhooks.display.function_rows import CallRows, NodeRows
from fxhooks.display.profiler import Profiler, Row
from fxhooks.errors import EagerFallbackWarning, FxHooksError, UnknownNameError, suggest
from fxhooks.nesting import Args, Kwargs
from fxhooks.runtime.module import TracedModule
from fxhooks.selection import Predicate, Selector, flatten, glob, select
from fxhooks.tracing.api import symbolic_trace
from fxhooks.validation.inputs import as_inputs, copy_inputs
from fxhooks.validation.isolation import preserved, require_runnable
from fxhooks.validation.tables import counted, html_table, path_label, text_table

_HEADER = ("Name", "Type", "Input", "Output", "Parameters", "Time (ms)", "Hooks", "Source")
_NUMBERS = ("Parameters", "Time (ms)")
_Parts = list[str | type | Predicate]


@dataclass(frozen=True, repr=False)
class Summary:
    """What ``summary`` returns. It prints as a table, in a terminal and in a notebook.

    Attributes:
        rows: One for each call of a module or a function, in the order in which they start.
        parameters: How many the model has, counting shared ones once.
        trainable: How many of them require gradients.
    """

    rows: list[Row]
    parameters: int
    trainable: int

    def __repr__(self) -> str:
        return f"{text_table(_HEADER, self._cells(), _NUMBERS)}\n\n{self._totals()}"

    def _repr_html_(self) -> str:
        return html_table(self._totals(), _HEADER, self._cells(), _NUMBERS)

    def _totals(self) -> str:
        return f"{counted(self.parameters, 'parameter')}, {self.trainable:,} trainable"

    def _cells(self) -> list[tuple[str, ...]]:
        top = min((row.depth for row in self.rows), default=0)
        return [
            (
                "  " * (row.depth - top) + path_label(row.name),
                row.type,
                _shapes(row.inputs),
                _shapes(row.outputs),
                f"{row.parameters:,}" if row.parameters else "",
                f"{row.seconds * 1000:.2f}",
                ", ".join(row.hooks),
                _short(row.source),
            )
            for row in self.rows
        ]


def summary(
    model: nn.Module,
    args: object,
    kwargs: Mapping[str, object] | None = None,
    *,
    where: "Selector | None" = None,
) -> Summary:
    """Run ``model`` once, and list its modules and the functions between them.

    Each row has the name that node hooks and ``capture`` take, the shapes going in and out, the
    parameters, the time, the hooks present and the line of source. An eager model gets the names
    that its trace would have. The model is left as it was, as are the inputs and the random
    generators; its hooks run once.

    Args:
        model: Any module, eager or traced. It need not be traceable.
        args: A tuple of positional arguments, or one tensor.
        kwargs: Keyword arguments.
        where: The rows to keep. A name or a glob matches the names of all rows, as in
            ``"layers.1.**"``; a class or a predicate selects modules.

    Raises:
        UnknownNameError: A name or a glob in ``where`` matches no row.
    """
    require_runnable(model, "model")
    inputs = as_inputs(args, kwargs)
    parts = None if where is None else flatten(where)
    if isinstance(model, fx.GraphModule):
        profiler = _profile(model, inputs, {"": model}, parts)
    else:
        profiler = _profile_trace(model, inputs, parts) or _profile(model, inputs, {}, parts)
    rows = profiler.rows if parts is None else _selected(model, profiler, parts)
    total = sum(each.numel() for each in model.parameters())
    trainable = sum(each.numel() for each in model.parameters() if each.requires_grad)
    return Summary(rows, total, trainable)


def _profile(
    model: nn.Module,
    inputs: tuple[Args, Kwargs],
    graphs: Mapping[str, fx.GraphModule],
    parts: _Parts | None,
) -> Profiler:
    """Run the model. Its functions are the nodes of ``graphs``, or else PyTorch's calls."""

    def is_wanted(name: str) -> bool:
        return parts is None or any(_matches(part, name) for part in parts)

    with preserved(model, inputs), ExitStack() as watchers:
        args, kwargs, _ = copy_inputs(*inputs)
        profiler = Profiler(model)
        for path, gm in graphs.items():
            watchers.enter_context(NodeRows(profiler, gm, path, is_wanted).hooked())
        if not graphs:
            watchers.enter_context(CallRows(profiler))
        profiler.run(args, kwargs)
    return profiler


def _profile_trace(
    model: nn.Module, inputs: tuple[Args, Kwargs], parts: _Parts | None
) -> Profiler | None:
    """Profile a trace of an eager model; ``None`` if no trace can serve this call."""
    args, kwargs = inputs
    try:
        traced = symbolic_trace(model, example_args=args, example_kwargs=kwargs, hooked="inline")
    except Exception:  # if the fault is the call's, the model itself will say so
        return None
    # A traced module in a wrapper stays whole in the wrapper's trace, and has names of its own.
    inside = {path: each for path, each in model.named_modules() if isinstance(each, TracedModule)}
    with warnings.catch_warnings():
        warnings.simplefilter("error", EagerFallbackWarning)
        try:
            return _profile(traced, inputs, {"": traced, **inside}, parts)
        except (FxHooksError, EagerFallbackWarning):
            return None


def _matches(part: str | type | Predicate, name: str) -> bool:
    return isinstance(part, str) and (part == name or bool(name and glob(part).fullmatch(name)))


def _selected(model: nn.Module, profiler: Profiler, parts: _Parts) -> list[Row]:
    by_path = dict(model.named_modules(remove_duplicate=False))
    chosen: set[int] = set()
    for part in parts:
        found = {id(row) for row in profiler.rows if _matches(part, row.name)}
        if not isinstance(part, str) or part in by_path:  # all calls, under whichever name
            modules = set(select(model, part).values())
            if model in modules:
                modules.add(profiler.model)
            found.update(key for key, module in profiler.modules.items() if module in modules)
        if isinstance(part, str) and not found:
            known = dict.fromkeys(row.name for row in profiler.rows)
            raise UnknownNameError(
                f"Nothing that this call of {type(model).__name__} runs matches {part!r}. "
                f"{suggest(part, known)}"
            )
        chosen |= found
    return [row for row in profiler.rows if id(row) in chosen]


def _short(source: str) -> str:
    """A row's source without the file's folder."""
    place, separator, text = source.partition(": ")
    return os.path.basename(place) + separator + text


def _shapes(shapes: list[list[int]]) -> str:
    more = f" and {len(shapes) - 3} more" if len(shapes) > 3 else ""
    return ", ".join(map(str, shapes[:3])) + more
