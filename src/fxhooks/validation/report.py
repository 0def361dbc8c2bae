"""What ``validate`` returns."""

from collections import defaultdict
from dataclasses import dataclass

from fxhooks.tables import counted, first_and_more, path_label, text_table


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
        if self.mismatches:
            parts.append(mismatch_table(self.mismatches))
        if self.notes:
            parts.append(notes_table(self.notes))
        return "\n\n".join(parts)


def mismatch_table(mismatches: list[Mismatch]) -> str:
    rows = [(path_label(each.path), each.kind, each.detail) for each in mismatches]
    return text_table(("Module", "Mismatch", "Detail"), rows)


def notes_table(notes: list[Mismatch]) -> str:
    """Notes as a table, with one row for a note that many modules share."""
    shared = defaultdict(list)
    for note in notes:
        shared[note.kind, note.detail].append(path_label(note.path))
    rows = [(first_and_more(paths), *note) for note, paths in shared.items()]
    return text_table(("Module", "Note", "Detail"), rows)
