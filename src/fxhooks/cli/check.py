"""``fxhooks check``: stock FX and fxhooks, validated side by side."""

import contextlib
import dataclasses
import io
import warnings
from collections.abc import Callable

import torch
from torch import fx

from fxhooks.cli.subject import Subject
from fxhooks.tables import one_line, path_label, text_table
from fxhooks.validation.isolation import preserved
from fxhooks.validation.parity import validate
from fxhooks.validation.report import Report, mismatch_table, notes_table

Outcome = Report | str  # a report, or why the model could not be traced
_TITLES = ("stock FX", "fxhooks")
_QUESTIONS = ("Traces", "Module calls that fire hooks", "Mismatches", "Parity with eager")


def check(
    subject: Subject, *, backward: bool, rtol: float | None, atol: float | None
) -> tuple[Outcome, Outcome]:
    """The outcomes of stock FX and of fxhooks."""

    def attempt(trace: Callable[[], fx.GraphModule]) -> Outcome:
        try:
            traced = trace()
        except Exception as error:
            return one_line(error)
        inputs = subject.args, subject.kwargs
        with torch.no_grad():
            return validate(subject.model, traced, *inputs, backward=backward, rtol=rtol, atol=atol)

    def trace_with_stock_fx() -> fx.GraphModule:
        with preserved(subject.model):  # it leaves proxies and constants on the model
            return fx.symbolic_trace(subject.model)

    ours = attempt(subject.trace)
    # A stock graph prints its own traceback when it raises, which the report already covers.
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return attempt(trace_with_stock_fx), ours


def has_parity(outcome: Outcome) -> bool:
    return isinstance(outcome, Report) and outcome.ok


def as_json(subject: Subject, stock: Outcome, ours: Outcome) -> dict[str, object]:
    result = {"model": subject.name, "inputs": subject.inputs, "ok": has_parity(ours)}
    for key, outcome in (("stock", stock), ("fxhooks", ours)):
        report, error = (
            (Report([], [], 0, 0), outcome) if isinstance(outcome, str) else (outcome, None)
        )
        result[key] = {
            "ok": has_parity(outcome),
            "trace_error": error,
            **dataclasses.asdict(report),
        }
    return result


def as_text(subject: Subject, stock: Outcome, ours: Outcome) -> str:
    answers = list(zip(_QUESTIONS, _answers(stock), _answers(ours), strict=True))
    parts = [
        f"{subject.name} on {' and '.join(subject.inputs)}",
        text_table(("", *_TITLES), answers),
    ]
    # By path, the kinds of mismatch on each side.
    kinds: dict[str, tuple[dict[str, None], ...]] = {}
    for side, outcome in enumerate((stock, ours)):
        for mismatch in outcome.mismatches if isinstance(outcome, Report) else ():
            kinds.setdefault(path_label(mismatch.path), ({}, {}))[side][mismatch.kind] = None
    if kinds:
        clean = ["-" if isinstance(outcome, str) else "ok" for outcome in (stock, ours)]
        rows = [
            (path, ", ".join(a) or clean[0], ", ".join(b) or clean[1])
            for path, (a, b) in kinds.items()
        ]
        parts.append(text_table(("Module", *_TITLES), rows))
    for title, outcome in zip(_TITLES, (stock, ours), strict=True):
        if isinstance(outcome, str):
            parts.append(f"{title} cannot trace it: {outcome}")
    if isinstance(ours, Report) and ours.mismatches:
        parts.append(f"Mismatches of fxhooks:\n{mismatch_table(ours.mismatches)}")
    if isinstance(ours, Report) and ours.notes:
        parts.append(f"Notes on fxhooks:\n{notes_table(ours.notes)}")
    return "\n\n".join(parts)


def _answers(outcome: Outcome) -> list[str]:
    if isinstance(outcome, str):
        return ["no", "-", "-", "no"]
    calls = f"{outcome.traced_calls:,} of {outcome.calls:,}"
    return ["yes", calls, f"{len(outcome.mismatches):,}", "yes" if outcome.ok else "no"]
