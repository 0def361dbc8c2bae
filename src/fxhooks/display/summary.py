"""A table of what one call of a model runs."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from fxhooks import tables
from fxhooks.display.profiler import FUNCTION, CallProfiler, Row
from fxhooks.errors import UnknownNameError, suggest
from fxhooks.objects.selection import Selector, flatten, from_the_end, glob, select
from fxhooks.objects.state import collector_paused
from fxhooks.validation.isolation import checked_inputs

_HEADER = ("Name", "Type", "Input", "Output", "Parameters", "ms", "Hooks", "Source")
_NUMBERS = ("Parameters", "ms")
_SCREEN = 120  # columns of a terminal
_LEAST_ROOM = 30  # for the last column, below which the inputs are left out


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
        """A table that fits on a screen: a module's type and a function's source share a column."""
        rows = [["Name", "Input", "Output", "Parameters", "ms"]]
        rows += [self._cells(row, 1) for row in self.rows]
        if _room_after(rows) < _LEAST_ROOM:
            rows = [[name, *others] for name, _, *others in rows]
        room = _room_after(rows)
        notes = ["Type or source"[:room], *(_note(row, room) for row in self.rows)]
        header, *body = ([*cells, note] for cells, note in zip(rows, notes, strict=True))
        return f"{tables.text_table(header, body, _NUMBERS)}\n\n{self._totals()}"

    def _repr_html_(self) -> str:
        rows = []
        for row in self.rows:
            name, *figures = self._cells(row, 3)
            rows.append(
                [name, row.type, *figures, ", ".join(row.hooks), tables.short_source(row.source)]
            )
        return tables.html_table(self._totals(), _HEADER, rows, _NUMBERS)

    def _totals(self) -> str:
        return f"{tables.counted(self.parameters, 'parameter')}, {self.trainable:,} trainable"

    def _cells(self, row: Row, most_shapes: int) -> list[str]:
        return [
            " " * (row.depth - self.rows[0].depth) + tables.path_label(row.name),
            tables.describe_shapes(row.inputs, most_shapes),
            tables.describe_shapes(row.outputs, most_shapes),
            f"{row.parameters:,}" if row.parameters else "",
            f"{row.seconds * 1000:.2f}",
        ]


def _room_after(rows: list[list[str]]) -> int:
    return _SCREEN - sum(width + 2 for width in tables.column_widths(rows))


def _note(row: Row, room: int) -> str:
    """A row's hooks, and its type or its source, in at most ``room`` characters."""
    subject = tables.short_source(row.source) if row.type == FUNCTION else row.type
    hooks = f"[{', '.join(row.hooks)}] " if row.hooks else ""
    # Of "file.py:7: y = f(x)", the place goes first and then the variable.
    for separator in (": ", " = "):
        if len(hooks + subject) > room:
            subject = subject.split(separator, 1)[-1]
    note = hooks + subject
    return note if len(note) <= room else note[: max(room - 3, 0)] + "..."


@collector_paused()
def summary(
    model: nn.Module,
    args: object,
    kwargs: Mapping[str, object] | None = None,
    *,
    where: "Selector | None" = None,
) -> Summary:
    """Run ``model`` once, and list its modules and the functions between them.

    Each row has the name that node hooks and ``capture`` take, the shapes going in and out, the
    parameters, the time, the hooks present and the line of source. The model is left as it was,
    as are the inputs and the random generators; its hooks run once.

    Args:
        model: Any module, eager or traced. It need not be traceable.
        args: A tuple of positional arguments, or one tensor.
        kwargs: Keyword arguments.
        where: The rows to keep. A name or a glob matches the names of all rows, as in
            ``"layers.1.**"``; a class or a predicate selects modules.

    Raises:
        UnknownNameError: A name or a glob in ``where`` matches no row.
    """
    inputs = checked_inputs(args, kwargs, model=model)
    selectors = None if where is None else flatten(where)
    profiler = CallProfiler(model, inputs)
    rows = profiler.rows
    if selectors is not None:
        chosen = {id(row) for each in selectors for row in _selected(model, profiler, each)}
        rows = [row for row in rows if id(row) in chosen]
    sizes = [(each.numel(), each.requires_grad) for each in model.parameters()]
    return Summary(rows, sum(n for n, _ in sizes), sum(n for n, trains in sizes if trains))


def _selected(model: nn.Module, profiler: CallProfiler, selector: Selector) -> list[Row]:
    """The rows whose names match, and all calls of the selected modules, under whichever name."""
    if not isinstance(selector, str):
        return [row for each in select(model, selector).values() for row in profiler.calls[each]]
    name = from_the_end(model, selector)
    matches = glob(name).fullmatch
    found = [row for row in profiler.rows if row.name and matches(row.name)]
    found += profiler.calls[dict(model.named_modules(remove_duplicate=False)).get(name)]
    if not found:
        nearest = suggest(name, {row.name for row in profiler.rows})
        raise UnknownNameError(
            f"Nothing that this call of {type(model).__name__} runs matches {name!r}. {nearest}"
        )
    return found
