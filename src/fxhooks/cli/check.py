"""``fxhooks check``: stock FX and fxhooks, validated side by side."""

import contextlib
import dataclasses
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from fxhooks.cli.subject import Subject
from fxhooks.tables import one_line, path_label, text_table
from fxhooks.validation.isolation import preserved
from fxhooks.validation.parity import validate
from fxhooks.validation.report import Report, mismatch_table, notes_table

_TITLES = ("stock FX", "fxhooks")


@dataclass
class Outcome:
    """A report, or why the model could not be traced."""

    report: Report | None = None
    trace_error: str | None = None

    def as_json(self) -> dict[str, object]:
        report = Report([], [], 0, 0) if self.report is None else self.report
        outcome = {"ok": bool(self.report), "trace_error": self.trace_error}
        return outcome | dataclasses.asdict(report)

    def column(self) -> list[str]:
        if self.report is None:
            return ["no", "-", "-", "no"]
        calls = f"{self.report.traced_calls:,} of {self.report.calls:,}"
        return ["yes", calls, f"{len(self.report.mismatches):,}", "yes" if self.report else "no"]

    def kinds_by_path(self) -> dict[str, list[str]]:
        kinds: dict[str, list[str]] = {}
        for mismatch in [] if self.report is None else self.report.mismatches:
            if mismatch.kind not in kinds.setdefault(mismatch.path, []):
                kinds[mismatch.path].append(mismatch.kind)
        return kinds


@dataclass
class Check:
    """The outcomes of both tracers on one model. It prints as the command's report."""

    subject: Subject
    stock: Outcome
    ours: Outcome

    @property
    def ok(self) -> bool:
        return bool(self.ours.report)

    def as_json(self) -> dict[str, object]:
        return {
            "model": self.subject.name,
            "inputs": self.subject.inputs,
            "ok": self.ok,
            "stock": self.stock.as_json(),
            "fxhooks": self.ours.as_json(),
        }

    def __str__(self) -> str:
        labels = ["Traces", "Module calls that fire hooks", "Mismatches", "Parity with eager"]
        rows = list(zip(labels, self.stock.column(), self.ours.column(), strict=True))
        parts = [
            f"{self.subject.name} on {' and '.join(self.subject.inputs)}",
            text_table(("", *_TITLES), rows),
        ]
        if modules := self._module_rows():
            parts.append(text_table(("Module", *_TITLES), modules))
        for title, outcome in zip(_TITLES, (self.stock, self.ours), strict=True):
            if outcome.trace_error:
                parts.append(f"{title} cannot trace it: {outcome.trace_error}")
        report = self.ours.report
        if report is not None and report.mismatches:
            parts.append(f"Mismatches of fxhooks:\n{mismatch_table(report.mismatches)}")
        if report is not None and report.notes:
            parts.append(f"Notes on fxhooks:\n{notes_table(report.notes)}")
        return "\n\n".join(parts)

    def _module_rows(self) -> list[tuple[str, ...]]:
        sides = [
            (outcome.kinds_by_path(), "-" if outcome.report is None else "ok")
            for outcome in (self.stock, self.ours)
        ]
        return [
            (path_label(path), *(", ".join(kinds.get(path, [clean])) for kinds, clean in sides))
            for path in sides[0][0] | sides[1][0]
        ]


def check(subject: Subject, *, backward: bool, rtol: float | None, atol: float | None) -> Check:
    def attempt(trace: Callable[[], fx.GraphModule]) -> Outcome:
        try:
            traced = trace()
        except Exception as error:
            return Outcome(trace_error=one_line(error))
        inputs = subject.args, subject.kwargs
        with torch.no_grad():
            return Outcome(
                validate(subject.model, traced, *inputs, backward=backward, rtol=rtol, atol=atol)
            )

    def trace_with_stock_fx() -> fx.GraphModule:
        with preserved(subject.model):  # it leaves proxies and constants on the model
            return fx.symbolic_trace(subject.model)

    ours = attempt(subject.trace)
    # A stock graph prints its own traceback when it raises, which the report already covers.
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stock = attempt(trace_with_stock_fx)
    return Check(subject, stock, ours)
