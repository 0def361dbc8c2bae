"""A table of what one call of a model runs."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from fxhooks.analysis.inputs import copy_inputs
from fxhooks.analysis.isolation import preserved, require_runnable
from fxhooks.analysis.profiler import Row, profile
from fxhooks.analysis.tables import counted, html_table, path_label, text_table
from fxhooks.nesting import as_arguments

_HEADER = ("Name", "Type", "Input", "Output", "Parameters", "Time (ms)", "Hooks")
_NUMBERS = ("Parameters", "Time (ms)")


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
        return [
            (
                "  " * row.depth + path_label(row.name),
                row.type,
                _shapes(row.inputs),
                _shapes(row.outputs),
                f"{row.parameters:,}" if row.parameters else "",
                f"{row.seconds * 1000:.2f}",
                ", ".join(row.hooks),
            )
            for row in self.rows
        ]


def summary(model: nn.Module, args: object, kwargs: Mapping[str, object] | None = None) -> Summary:
    """Run ``model`` once, and list its modules and the functions between them.

    Each row has the shapes going in and out, the parameters, the time and the hooks present.
    The model may be eager or traced. It is left as it was, as are the inputs and the random
    generators; its hooks run once.

    Args:
        model: Any module.
        args: A tuple of positional arguments, or one tensor.
        kwargs: Keyword arguments.
    """
    require_runnable(model, "model")
    inputs = as_arguments(args), dict(kwargs or {})
    with preserved(model, inputs):
        args, kwargs, _ = copy_inputs(*inputs)
        rows = profile(model, args, kwargs)
    sizes = [(each.numel(), each.requires_grad) for each in model.parameters()]
    return Summary(rows, sum(size for size, _ in sizes), sum(size for size, on in sizes if on))


def _shapes(shapes: list[list[int]]) -> str:
    more = f" and {len(shapes) - 3} more" if len(shapes) > 3 else ""
    return ", ".join(map(str, shapes[:3])) + more
