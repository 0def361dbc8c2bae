"""``fxhooks check``: stock FX and fxhooks, validated side by side."""

import argparse
import contextlib
import dataclasses
import io
import json
import warnings
from collections.abc import Callable

import torch
from torch import fx

from fxhooks.cli.subject import Subject
from fxhooks.tables import one_line, path_label, text_table
from fxhooks.validation.isolation import SavedState
from fxhooks.validation.parity import validate
from fxhooks.validation.report import Report

Outcome = Report | str  # a report, or why the model could not be traced
_QUESTIONS = ("Traces", "Module calls that fire hooks", "Mismatches", "Parity with eager")


def check(subject: Subject, options: argparse.Namespace) -> tuple[int, str]:
    """The exit status, and what to print."""

    def attempt(trace: Callable[[], fx.GraphModule]) -> Outcome:
        try:
            traced = trace()
        except Exception as error:
            return one_line(error)
        settings = {name: getattr(options, name) for name in ("backward", "rtol", "atol")}
        with torch.no_grad():
            return validate(subject.model, traced, *subject.inputs, **settings)

    def trace_with_stock_fx() -> fx.GraphModule:
        with SavedState(subject.model):  # it leaves proxies and constants on the model
            return fx.symbolic_trace(subject.model)

    ours = attempt(subject.trace)
    # A stock graph prints its own traceback when it raises, which the report already covers.
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stock = attempt(trace_with_stock_fx)
    ok = isinstance(ours, Report) and ours.ok
    if options.json:
        result = {"model": options.model, "inputs": subject.shapes, "ok": ok}
        text = json.dumps(result | {"stock": _as_dict(stock), "fxhooks": _as_dict(ours)}, indent=2)
    else:
        text = f"{options.model} on {' and '.join(subject.shapes)}\n\n{_as_text(stock, ours)}"
    return 0 if ok else 1, text


def _as_dict(outcome: Outcome) -> dict[str, object]:
    if isinstance(outcome, str):
        return _as_dict(Report([], [], 0, 0)) | {"ok": False, "trace_error": outcome}
    return {"ok": outcome.ok, "trace_error": None, **dataclasses.asdict(outcome)}


def _as_text(stock: Outcome, ours: Outcome) -> str:
    sides = {"stock FX": stock, "fxhooks": ours}
    answers = zip(_QUESTIONS, _answers(stock), _answers(ours), strict=True)
    parts = [text_table(("", *sides), list(answers))]
    kinds: dict[str, dict[str, dict[str, None]]] = {}  # of mismatch, by path and by side
    for side, outcome in sides.items():
        for each in outcome.mismatches if isinstance(outcome, Report) else ():
            kinds.setdefault(path_label(each.path), {}).setdefault(side, {})[each.kind] = None
    clean = {side: ["-" if isinstance(each, str) else "ok"] for side, each in sides.items()}
    if rows := [(path, *map(", ".join, (clean | found).values())) for path, found in kinds.items()]:
        parts.append(text_table(("Module", *sides), rows))
    parts += [f"{side} cannot trace it: {why}" for side, why in sides.items() if type(why) is str]
    if isinstance(ours, Report) and (ours.mismatches or ours.notes):
        parts.append(f"The report on fxhooks. {ours}")
    return "\n\n".join(parts)


def _answers(outcome: Outcome) -> list[str]:
    if isinstance(outcome, str):
        return ["no", "-", "-", "no"]
    calls = f"{outcome.traced_calls:,} of {outcome.calls:,}"
    return ["yes", calls, f"{len(outcome.mismatches):,}", "yes" if outcome.ok else "no"]
