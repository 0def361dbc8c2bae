"""What ``validate`` returns, and how two runs are turned into that."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from fxhooks.errors import describe_path
from fxhooks.tables import counted, first_and_more, one_line, path_label, text_table
from fxhooks.validation.runs import END, START, Event, Run, pair_events
from fxhooks.validation.snapshots import Tolerance, differences

# A mismatch's kind and detail, with the event at which it shows, and that event's time: its index
# among eager's events. Sorting by time puts a cause before its effects.
_Finding = tuple[float, Event, str, str]
_NOTE = "note"


@dataclass(frozen=True)
class Mismatch:
    """One difference between the eager run and the traced run.

    Attributes:
        path: The module's path in the model; ``""`` is the root.
        kind: ``"lost hook"``, ``"extra hook"``, ``"order"``, ``"input"``, ``"output"``,
            ``"gradient"``, ``"state"``, ``"error"`` or ``"fallback"``.
        detail: What differs, in one line.
    """

    path: str
    kind: str
    detail: str


@dataclass(frozen=True, repr=False)
class Report:
    """The outcome of ``validate``. It is true when there is no mismatch, and prints as a table.

    Attributes:
        mismatches: Every difference, earliest first.
        notes: Differences that do not count against parity, and what was not compared.
        calls: How many module calls hooks saw in the eager run.
        traced_calls: How many of those calls hooks also saw in the traced run.
    """

    mismatches: list[Mismatch]
    notes: list[Mismatch]
    calls: int
    traced_calls: int

    @property
    def ok(self) -> bool:
        return not self.mismatches

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "Parity" if self.ok else counted(len(self.mismatches), "mismatch", "mismatches")
        parts = [f"{verdict}: hooks saw {self.traced_calls:,} of {self.calls:,} module calls."]
        if rows := [(path_label(each.path), each.kind, each.detail) for each in self.mismatches]:
            parts.append(text_table(("Module", "Mismatch", "Detail"), rows))
        shared = defaultdict(list)  # a note that many modules have gets one row
        for note in self.notes:
            shared[note.kind, note.detail].append(path_label(note.path))
        if rows := [(first_and_more(paths), *note) for note, paths in shared.items()]:
            parts.append(text_table(("Module", "Note", "Detail"), rows))
        return "\n\n".join(parts)


def report_on(eager: Run, traced: Run, tolerance: Tolerance) -> Report:
    pairs = pair_events(eager.events, traced.events)
    mismatches = [
        Mismatch(path, "fallback", f"the model's forward ran, as the graph assumes that {cause}")
        for path, counter in traced.fallbacks.items()
        for cause in sorted(counter.causes)
    ]
    notes = {}
    findings = [*_event_findings(eager, traced, pairs)]
    findings += _value_findings(eager, traced, pairs, tolerance)
    for _, event, kind, detail in sorted(findings, key=lambda finding: finding[0]):
        call = f"call {event.occurrence}: " if event.occurrence > 1 else ""
        if kind == _NOTE:
            notes[event.path, detail] = Mismatch(event.path, "input", detail)
        else:
            mismatches.append(Mismatch(event.path, kind, call + detail))
    errors = [
        Mismatch(["", *run.open_calls][-1], "error", f"{name} raises {one_line(run.error)}")
        for name, run in (("the model", eager), ("the traced module", traced))
        if run.error is not None
    ]
    # After an error, gradients and state differ only because the run was cut short.
    mismatches += errors or _final_mismatches(eager, traced, tolerance)
    starts = {index for index, event in enumerate(eager.events) if event.what == START}
    return Report(mismatches, list(notes.values()), len(starts), len(starts.intersection(pairs)))


def _event_findings(eager: Run, traced: Run, pairs: dict[int, int]) -> Iterator[_Finding]:
    """The events that only one side has, and each stretch that the two order differently."""
    furthest = -1
    for (index, partner), due in zip(pairs.items(), sorted(pairs.values()), strict=True):
        if partner != due and furthest < due:
            steps = f"{_step(eager.events[index])} precedes {_step(traced.events[due])}"
            yield (
                index,
                eager.events[index],
                "order",
                f"{steps} in eager, and follows it when traced",
            )
        furthest = max(furthest, partner)
    for index, event in _unpaired(eager, pairs, traced):
        yield index, event, "lost hook", f"{_fires(event)} in eager, but not when traced"
    backwards = {partner: index for index, partner in pairs.items()}
    latest = list(accumulate((backwards.get(index, 0) for index in range(len(traced.events))), max))
    for index, event in _unpaired(traced, backwards, eager):
        time = latest[index] + 0.5  # just after the last event that both runs have had
        yield time, event, "extra hook", f"{_fires(event)} when traced, but not in eager"


def _unpaired(run: Run, paired: dict[int, int], other: Run) -> list[tuple[int, Event]]:
    """The events that only ``run`` has, until ``other`` raised. A call is listed by its start."""
    events = run.events if other.error is None else run.events[: max(paired, default=0)]
    alone = [(index, event) for index, event in enumerate(events) if index not in paired]
    ends = {(event.path, END) for _, event in alone if event.what == START}
    return [(index, event) for index, event in alone if (event.path, event.what) not in ends]


def _step(event: Event) -> str:
    preposition = "of" if event.what in (START, END) else "on"
    return f"the {event.what} {preposition} {describe_path(event.path)}"


def _fires(event: Event) -> str:
    return {START: "hooks fire", END: "forward hooks fire"}.get(event.what, f"{event.what} fires")


def _value_findings(
    eager: Run, traced: Run, pairs: dict[int, int], tolerance: Tolerance
) -> Iterator[_Finding]:
    reported = set()  # each hook of a call sees the call's values, and one row for each is enough
    for index, partner in pairs.items():
        event, others = eager.events[index], traced.events[partner].values
        for kind, name in event.values | others:
            expected, found = event.values.get((kind, name), {}), others.get((kind, name), {})
            details = [name + each for each in differences(expected, found, tolerance)]
            if not details or (event.path, event.occurrence, kind, name) in reported:
                continue
            reported.add((event.path, event.occurrence, kind, name))
            if kind == "input" and event.path and isinstance(expected.get(""), bool | None):
                # A model that sees it is being traced may spell out a mask that eager leaves
                # implicit. If that changes what the module computes, its output shows it.
                kind = _NOTE
            when = "after the call, " if (kind, event.what) == ("input", END) else ""
            yield from ((index, event, kind, when + detail) for detail in details)


def _final_mismatches(eager: Run, traced: Run, tolerance: Tolerance) -> Iterator[Mismatch]:
    """The differences in the gradients, and in the state that the runs have left."""
    for (path, name, call), expected in eager.gradients.items():
        if not call or eager.counts[path, END] == traced.counts[path, END]:  # else a hook is lost
            found = traced.gradients.get((path, name, call), {})
            for each in differences(expected, found, tolerance):
                yield Mismatch(path, "gradient", f"the gradient of {name}{each}")
    left, right = eager.changed_state, traced.changed_state
    for path, name in left | right:
        if (path, name) not in right:
            yield Mismatch(path, "state", f"{name} changes in eager, but not when traced")
        elif (path, name) not in left:
            yield Mismatch(path, "state", f"{name} changes when traced, but not in eager")
        else:
            for each in differences(left[path, name], right[path, name], tolerance):
                yield Mismatch(path, "state", f"after the run, {name}{each}")
    for name, generator in eager.pair.saved.generators.items():
        if not generator.same(eager.generators[name], traced.generators[name]):
            yield Mismatch("", "state", f"the runs draw differently on {name} random generator")
