"""From two observed runs to a report."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from itertools import accumulate

from fxhooks.errors import describe_path
from fxhooks.tables import one_line
from fxhooks.validation.differences import ABSENT, EXACT, Tolerance, differences, is_unset
from fxhooks.validation.report import Mismatch, Report
from fxhooks.validation.runs import END, START, Event, Run
from fxhooks.validation.snapshots import Snapshot


def report_on(eager: Run, traced: Run, tolerance: Tolerance) -> Report:
    return _Reporter(eager, traced, tolerance).report()


def pair_events(eager: list[Event], traced: list[Event]) -> dict[int, int]:
    """For each eager event that the traced run has too, its index there.

    Events of a kind that both runs have equally often are paired in order, and serve as landmarks
    for the rest. If eager calls ``act, fc, act`` and the traced run ``fc, act``, then ``fc`` is a
    landmark, so the traced ``act`` is paired with eager's second. What is left is paired in order.
    """
    sides = [[(event.path, event.what) for event in events] for events in (eager, traced)]
    if sides[0] == sides[1]:
        return {index: index for index in range(len(eager))}
    eager_counts, traced_counts = map(Counter, sides)
    complete = {key for key, count in eager_counts.items() if traced_counts[key] == count}

    def placed(keys: list[tuple[str, str]]) -> Iterator[Hashable]:
        landmarks = 0
        for key in keys:
            landmarks += key in complete
            yield key if key in complete else (key, landmarks)

    pairs: dict[int, int] = {}
    for eager_keys, traced_keys in (map(placed, sides), sides):
        taken, waiting = set(pairs.values()), defaultdict(list)
        for index, key in reversed(list(enumerate(traced_keys))):
            if index not in taken:
                waiting[key].append(index)
        for index, key in enumerate(eager_keys):
            if index not in pairs and waiting[key]:
                pairs[index] = waiting[key].pop()
    return dict(sorted(pairs.items()))


def _step(event: Event) -> str:
    preposition = "of" if event.what in (START, END) else "on"
    return f"the {event.what} {preposition} {describe_path(event.path)}"


class _Reporter:
    """Collects the mismatches of two runs, each with the time at which it shows.

    A time is an index into the eager run's events. Sorting by it puts a cause before its effects.

    Attributes:
        pairs: For each eager event that the traced run has too, its index there.
    """

    def __init__(self, eager: Run, traced: Run, tolerance: Tolerance) -> None:
        self.eager, self.traced, self.tolerance = eager, traced, tolerance
        self.pairs = pair_events(eager.events, traced.events)
        self.notes: dict[Mismatch, None] = {}
        self.timed: list[tuple[float, Mismatch]] = []

    def report(self) -> Report:
        self._compare_order()
        self._find_unpaired()
        self._compare_values()
        failures = list(self._failures())
        mismatches = [
            Mismatch(path, "fallback", f"the model's forward ran, as the graph assumes that {why}")
            for path, why in self.traced.fallbacks
        ]
        mismatches += [mismatch for _, mismatch in sorted(self.timed, key=lambda each: each[0])]
        # After a failure, gradients and state differ only because the run was cut short.
        mismatches += failures or [*self._gradient_mismatches(), *self._state_mismatches()]
        starts = [index for index, event in enumerate(self.eager.events) if event.what == START]
        kept = sum(index in self.pairs for index in starts)
        return Report(mismatches, list(self.notes), len(starts), kept)

    def _add(self, time: float, event: Event, kind: str, detail: str) -> None:
        call = f"call {event.occurrence}: " if event.occurrence > 1 else ""
        self.timed.append((time, Mismatch(event.path, kind, call + detail)))

    def _compare_order(self) -> None:
        """One mismatch for each stretch of events that the two runs order differently."""
        in_traced_order = sorted(self.pairs.values())
        furthest = -1
        for (index, partner), found in zip(self.pairs.items(), in_traced_order, strict=True):
            if partner != found and furthest < found:
                event, other = self.eager.events[index], self.traced.events[found]
                detail = (
                    f"{_step(event)} precedes {_step(other)} in eager, and follows it when traced"
                )
                self._add(index, event, "order", detail)
            furthest = max(furthest, partner)

    def _find_unpaired(self) -> None:
        backwards = {partner: index for index, partner in self.pairs.items()}
        for index, event in _unpaired(self.eager.events, self.pairs, self.traced.error is not None):
            self._add(index, event, "lost hook", f"{_fires(event)} in eager, but not when traced")
        latest = list(
            accumulate((backwards.get(i, 0) for i in range(len(self.traced.events))), max)
        )
        for index, event in _unpaired(self.traced.events, backwards, self.eager.error is not None):
            time = latest[index] + 0.5  # just after the last event that both runs have had
            self._add(time, event, "extra hook", f"{_fires(event)} when traced, but not in eager")

    def _compare_values(self) -> None:
        reported: dict[str, set[str]] = defaultdict(set)  # by path, for the call in progress
        for index, partner in self.pairs.items():
            event, other = self.eager.events[index], self.traced.events[partner]
            for kind, name, details in self._event_differences(event, other):
                # Every hook of a call sees its values, and one row for each value is enough.
                if details and (kind == "gradient" or name not in reported[event.path]):
                    reported[event.path].add(name)
                    for detail in details:
                        self._add(index, event, kind, detail)
            if event.what == END:
                reported[event.path].clear()

    def _event_differences(
        self, event: Event, other: Event
    ) -> Iterator[tuple[str, str, list[str]]]:
        for name in {**event.arguments, **other.arguments}:
            expected, found = event.arguments.get(name, ABSENT), other.arguments.get(name, ABSENT)
            details = list(differences(name, expected, found, self.tolerance))
            if event.path and is_unset(expected):
                # A model that sees it is being traced may spell out a mask that eager leaves
                # implicit. If that changes what the module computes, its output shows it.
                self.notes.update({Mismatch(event.path, "input", each): None for each in details})
            elif event.what == END:
                yield "input", name, [f"after the call, {each}" for each in details]
            else:
                yield "input", name, details
        for name, expected in event.results.items():
            details = list(differences(name, expected, other.results[name], self.tolerance))
            if name == "output":
                yield "output", name, details
            else:
                yield "gradient", name, [f"in the {event.what}, {each}" for each in details]

    def _failures(self) -> Iterator[Mismatch]:
        for name, side in (("the model", self.eager), ("the traced module", self.traced)):
            if side.error is not None:
                yield Mismatch(side.error_path, "error", f"{name} raises {one_line(side.error)}")

    def _gradient_mismatches(self) -> Iterator[Mismatch]:
        for (index, name), expected in self.eager.output_gradients.items():
            if index in self.pairs:
                found = self.traced.output_gradients.get((self.pairs[index], name), ABSENT)
                yield from self._gradient(self.eager.events[index].path, name, expected, found)
        for (path, name), expected in self.eager.leaf_gradients.items():
            yield from self._gradient(path, name, expected, self.traced.leaf_gradients[path, name])

    def _gradient(
        self, path: str, name: str, expected: Snapshot, found: Snapshot
    ) -> Iterator[Mismatch]:
        for detail in differences(f"the gradient of {name}", expected, found, self.tolerance):
            yield Mismatch(path, "gradient", detail)

    def _state_mismatches(self) -> Iterator[Mismatch]:
        eager, traced = self.eager.changed_state, self.traced.changed_state
        for key in {**eager, **traced}:
            path, name = key
            if key not in traced:
                yield Mismatch(path, "state", f"{name} changes in eager, but not when traced")
            elif key not in eager:
                yield Mismatch(path, "state", f"{name} changes when traced, but not in eager")
            else:
                for detail in differences(name, eager[key], traced[key], self.tolerance):
                    yield Mismatch(path, "state", f"after the run, {detail}")
        for name, expected in self.eager.generators.items():
            if any(differences(name, expected, self.traced.generators[name], EXACT)):
                yield Mismatch("", "state", f"the runs draw differently on {name} random generator")


def _fires(event: Event) -> str:
    return {START: "hooks fire", END: "forward hooks fire"}.get(event.what, f"{event.what} fires")


def _unpaired(
    events: list[Event], paired: dict[int, int], other_side_failed: bool
) -> Iterator[tuple[int, Event]]:
    """The events that only this side has, with the start of a call standing for its end too."""
    last = max(paired, default=-1) if other_side_failed else len(events)
    unpaired_starts: Counter[str] = Counter()
    for index, event in enumerate(events):
        if index in paired or index > last:
            continue
        if event.what == END and unpaired_starts[event.path]:
            unpaired_starts[event.path] -= 1
        else:
            unpaired_starts[event.path] += event.what == START
            yield index, event
