"""What a function does that no proxy can notice, read from its bytecode."""

import dataclasses
import dis
import functools
import itertools
import re
from types import CodeType

_SKIPPED = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP", "NOT_TAKEN")
_LOCALS = ("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
_OPERATION_ERRORS = re.compile("^Exception$|(Runtime|Index|LinAlg|OutOfMemory)Error$")
_COMPARISONS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")


@dataclasses.dataclass
class Scan:
    globals_read: set[str] = dataclasses.field(default_factory=set)
    globals_written: set[str] = dataclasses.field(default_factory=set)
    nonlocal_writes: set[str] = dataclasses.field(default_factory=set)
    imports: set[str] = dataclasses.field(default_factory=set)
    unpacks: dict[int, int] = dataclasses.field(default_factory=dict)  # offset: length
    tests_flags: bool = False  # `... is True`
    tests_objects: bool = False  # `... is torch.float32`
    # Local variables, by how they are tested
    against_none: set[str] = dataclasses.field(default_factory=set)
    against_flags: set[str] = dataclasses.field(default_factory=set)
    against_objects: set[str] = dataclasses.field(default_factory=set)
    against_each_other: set[tuple[str, str]] = dataclasses.field(default_factory=set)
    by_type: set[str] = dataclasses.field(default_factory=set)  # `x.__class__ is ...`, `match x`
    recovering: list[range] = dataclasses.field(default_factory=list)  # offsets in a `try`
    stored_in_handlers: set[str] = dataclasses.field(default_factory=set)  # names of attributes
    none_tests: list[range] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def tests_locals(self) -> bool:
        return bool(
            self.against_none
            or self.against_flags
            or self.against_objects
            or self.against_each_other
            or self.by_type
        )

    @property
    def needs_identity(self) -> bool:
        return self.tests_objects or "id" in self.globals_read

    def tests_for_none_at(self, offset: int) -> bool:
        """Whether the result of the instruction at ``offset`` is at once compared with None."""
        return any(offset in each for each in self.none_tests)


@dataclasses.dataclass
class _Step:
    name: str
    value: object
    offset: int

    @property
    def local(self) -> str | None:
        return str(self.value) if self.name == "LOCAL" else None


def _steps(code: CodeType) -> list[_Step]:
    """The instructions, with the differences between Python versions evened out."""
    steps = []
    for each in dis.get_instructions(code):
        name, value = each.opname, each.argval
        if name.startswith(_LOCALS):
            names = value if isinstance(value, tuple) else (value,)
            steps += [
                _Step("LOCAL", local, each.offset) for local in names[name.startswith("STORE") :]
            ]
        elif name.startswith("POP_JUMP") and name.endswith("NONE"):
            steps += [_Step("LOAD_CONST", None, each.offset), _Step("IS_OP", 0, each.offset)]
        elif name not in _SKIPPED:
            steps.append(_Step(name, value, each.offset))
    return steps


def scan(code: CodeType) -> Scan:
    return _scan(id(code), code)  # equal code from two files differs in what it refers to


@functools.lru_cache(maxsize=4096)
def _scan(_: int, code: CodeType) -> Scan:
    found, steps = Scan(), _steps(code)
    for index, step in enumerate(steps):
        if step.name == "LOAD_GLOBAL":
            found.globals_read.add(str(step.value))
        elif step.name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            found.globals_written.add(str(step.value))
        elif step.name == "STORE_DEREF" and step.value in code.co_freevars:
            found.nonlocal_writes.add(str(step.value))
        elif step.name == "IMPORT_NAME":
            found.imports.add(str(step.value))
        elif step.name == "UNPACK_SEQUENCE":
            found.unpacks[step.offset] = int(str(step.value))
        elif step.name == "IS_OP":
            _note_identity_test(found, steps, index)
        elif step.name in ("MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"):
            found.by_type.update(
                filter(None, (each.local for each in steps[max(index - 6, 0) : index]))
            )
        if step.local and _is_compared_by_type(steps, index):
            found.by_type.add(step.local)
    found.recovering = [
        span for span, handler in _try_blocks(code, steps) if _recovers(steps, handler)
    ]
    return found


def _try_blocks(code: CodeType, steps: list[_Step]) -> list[tuple[range, int]]:
    """The offsets that each handler covers, and where it starts."""
    entries = getattr(dis.Bytecode(code), "exception_entries", None)
    if entries is not None:
        return [(range(each.start, each.end), each.target) for each in entries]
    starts = [(each.offset, int(str(each.value))) for each in steps if each.name == "SETUP_FINALLY"]
    return [(range(start, handler), handler) for start, handler in starts]  # Python 3.10


def _recovers(steps: list[_Step], handler: int) -> bool:
    """Whether a handler catches what a tensor operation raises, and carries on."""
    body = [each for each in steps if each.offset >= handler and each.name != "PUSH_EXC_INFO"]
    caught = itertools.takewhile(lambda each: "EXC_MATCH" not in each.name, body[:8])
    is_typed = any("EXC_MATCH" in each.name for each in body[:8])
    is_relevant = is_typed and any(_OPERATION_ERRORS.search(str(each.value)) for each in caught)
    ends = (each.name for each in body if each.name in ("POP_EXCEPT", "RAISE_VARARGS", "RERAISE"))
    return (is_relevant or body[0].name == "POP_TOP") and next(ends, None) == "POP_EXCEPT"


def _note_identity_test(found: Scan, steps: list[_Step], index: int) -> None:
    right, start = steps[index - 1], index - 1
    while steps[start].name == "LOAD_ATTR":
        start -= 1
    left = steps[start - 1]
    if right.name == "LOAD_CONST" and right.value is None:
        found.none_tests.append(range(left.offset, right.offset))
        found.against_none.update(filter(None, [left.local]))
    elif right.name == "LOAD_CONST":
        found.tests_flags = True
        found.against_flags.update(filter(None, [left.local]))
    else:
        found.tests_objects = True
        found.against_objects.update(filter(None, [left.local, right.local]))
        if left.local and right.local:
            found.against_each_other.add((left.local, right.local))


def _is_compared_by_type(steps: list[_Step], index: int) -> bool:
    following = steps[index + 1 : index + 8]
    if not following or following[0].value != "__class__":
        return False
    for step in following[1:]:
        if step.name in _COMPARISONS:
            return True
        if not step.name.startswith(("LOAD_", "BUILD_TUPLE", "BUILD_LIST")):
            break
    return False
