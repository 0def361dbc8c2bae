"""What a function does that no proxy can notice, read from its bytecode."""

import bisect
import dataclasses
import enum
import functools
from collections import defaultdict
from itertools import takewhile
from types import CodeType

from fxhooks.tracing.cpython import instructions
from fxhooks.tracing.cpython.instructions import Step

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX", "CALL_METHOD")
_AUGMENTED = range(13, 26)  # from Python 3.11, arguments of BINARY_OP
_SUBSCRIPT = 26  # from Python 3.14, an argument of BINARY_OP
_COPIES = ("COPY", "DUP_TOP")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


class Test(enum.Flag):
    """How Python looks at a value without asking it."""

    NOTHING = 0
    NONE = enum.auto()  # `x is None`
    FLAG = enum.auto()  # `x is True`
    OBJECT = enum.auto()  # `x is y`
    STRUCTURE = enum.auto()  # `match x: case [a, b]`


@dataclasses.dataclass
class Scan:
    """The static analysis of one code object. It is cached, and must not be changed once made.

    An *offset* is a position in the bytecode, as ``frame.f_lasti`` gives. An *index* is a position
    in ``steps``, where one instruction may have become several steps.
    """

    steps: list[Step]
    offsets: list[int]
    globals_read: set[str] = dataclasses.field(default_factory=set)
    globals_written: set[str] = dataclasses.field(default_factory=set)
    called: set[str] = dataclasses.field(default_factory=set)  # globals and attributes
    # Those that are used otherwise than by calling them, their methods, or isinstance() on them
    used_as_values: set[str] = dataclasses.field(default_factory=set)
    nonlocal_writes: set[str] = dataclasses.field(default_factory=set)
    imports: set[str] = dataclasses.field(default_factory=set)
    stored: set[object] = dataclasses.field(default_factory=set)  # attributes and constant keys
    stores_anywhere: bool = False  # it assigns to an item whose key is computed
    augments: set[int] = dataclasses.field(default_factory=set)  # offsets of `+=` and its like
    callees: set[int] = dataclasses.field(default_factory=set)  # indices of steps
    owners_of_callees: set[int] = dataclasses.field(default_factory=set)
    results_tested: dict[int, Test] = dataclasses.field(default_factory=dict)  # by step
    locals_tested: dict[str, Test] = dataclasses.field(default_factory=dict)
    tests: Test = Test.NOTHING  # all that it makes
    compares_items: bool = False  # `values[0] is x`, where no proxy is made that could be checked
    matches_classes: bool = False
    may_return_true: bool = False
    unknown: list[str] = dataclasses.field(default_factory=list)  # opcodes of a newer Python
    recovering: list[range] = dataclasses.field(default_factory=list)  # offsets in a `try`
    cleanup_lines: set[int] = dataclasses.field(default_factory=set)  # those in a `finally`

    @property
    def needs_identity(self) -> bool:
        return Test.OBJECT in self.tests or "id" in self.globals_read

    def _index(self, offset: int) -> int:
        return max(bisect.bisect_right(self.offsets, offset) - 1, 0)

    def step_at(self, offset: int) -> Step:
        return self.steps[self._index(offset)]

    def is_callee(self, offset: int) -> bool:
        """Whether the instruction at ``offset`` loads something only to call it or its method."""
        index = self._index(offset)
        return index in self.callees or index in self.owners_of_callees

    def formats_for(self, offset: int, callee: str) -> bool:
        """Whether the instruction fills an f-string, in a statement that names ``callee``."""
        earlier = reversed(self.steps[: self._index(offset)])
        statement = takewhile(lambda step: step.name not in ("POP_TOP", "STORE"), earlier)
        is_field = self.step_at(offset).name.startswith(("FORMAT_", "CONVERT_VALUE"))
        return is_field and any(step.value == callee for step in statement)

    def discarded_call(self, offset: int) -> str | None:
        """The name of the callee, if the instruction is a call whose result is dropped at once."""
        index = self._index(offset)
        if self.steps[index].name not in _CALLS or self.steps[index + 1].name != "POP_TOP":
            return None
        return str(self.steps[instructions.callee_of(self.steps, index)].value)

    def may_read_later(self, variable: str, offset: int) -> bool:
        """Whether some path from the instruction at ``offset`` loads a local variable."""
        later = (
            self.steps[i] for i in instructions.reachable(self.steps, self.step_at(offset).offset)
        )
        return any(step.name == "LOCAL" and step.value == variable for step in later)

    def loop_headers(self, offset: int) -> list[int]:
        """The indices of the steps that made the iterator of each ``for`` loop round ``offset``."""
        found: list[int] = []
        for index, step in enumerate(self.steps):
            if step.name == "FOR_ITER" and step.offset < offset < (step.target or 0):
                while index > 0 and self.steps[index - 1].line >= step.line:
                    index -= 1
                    found.append(index)
        return found

    def still_to_read(self, offset: int) -> set[tuple[object, object]]:
        """The local variables that may be read from ``offset`` on, or that a loop is going over.

        Each comes with the attribute that is read from it at once, or with ``None``.
        """
        later = instructions.reachable(self.steps, self.step_at(offset).offset)
        pairs = (self.steps[index : index + 2] for index in (*later, *self.loop_headers(offset)))
        return {
            (load.value, after[0].value if after[0].name == "LOAD_ATTR" else None)
            for load, *after in pairs
            if load.name == "LOCAL"
        }

    def unpacks(self, offset: int) -> int | None:
        step = self.step_at(offset)
        return int(str(step.value)) if step.name == "UNPACK_SEQUENCE" else None

    def tests_on_result(self, offset: int) -> Test:
        """The tests that await the instruction's result, at once or in a variable."""
        if not self.tests:
            return Test.NOTHING
        index = self._index(offset)
        found = self.results_tested.get(index, Test.NOTHING)
        for step in self.steps[index + 1 :]:
            if step.name == "STORE":
                found |= self.locals_tested.get(str(step.value), Test.NOTHING)
            elif step.name not in (*_COPIES, "NOP", "UNPACK_SEQUENCE", "UNPACK_EX"):
                break
        return found


def scan(code: CodeType) -> Scan:
    return _scan(id(code), code)  # equal code from two files differs in what it refers to


@functools.lru_cache(maxsize=4096)
def _scan(_: int, code: CodeType) -> Scan:
    steps = instructions.steps_of(code)
    found = Scan(steps, [step.offset for step in steps])
    _note_names(found, code)
    _note_calls(found)
    _note_tests(found)
    _note_handlers(found, code)
    return found


def _note_names(found: Scan, code: CodeType) -> None:
    for before, step in zip([found.steps[0], *found.steps], found.steps, strict=False):
        name = str(step.value)
        if step.name in ("LOAD_GLOBAL", "LOAD_NAME"):  # the second is in code that `eval` runs
            found.globals_read.add(name)
        elif step.name == "UNKNOWN":
            found.unknown.append(name)
        elif step.name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            found.globals_written.add(name)
            found.stored.add(name)
        elif step.name == "STORE" and name in code.co_freevars:
            found.nonlocal_writes.add(name)
        elif step.name == "IMPORT_NAME":
            found.imports.add(name)
        elif step.name in ("STORE_ATTR", "DELETE_ATTR"):
            found.stored.add(name)
        elif step.name in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
            if before.name == "LOAD_CONST" and isinstance(before.value, str):
                found.stored.add(before.value)
            else:
                found.stores_anywhere = True
        elif step.name.startswith("INPLACE_") or (
            step.name == "BINARY_OP" and step.value in _AUGMENTED
        ):
            adds_a_number = before.name in _CONSTANTS and isinstance(before.value, int | float)
            if not adds_a_number:  # `count += 1` extends no list
                found.augments.add(step.offset)
        elif step.name == "MATCH_CLASS":
            found.matches_classes = True
        elif step.name in ("RETURN_VALUE", "RETURN_CONST"):
            returned = before if step.name == "RETURN_VALUE" else step
            found.may_return_true |= "CONST" not in returned.name or bool(returned.value)


def _note_calls(found: Scan) -> None:
    steps = found.steps
    harmless: set[int] = set()
    for index, step in enumerate(steps):
        if step.name in _CALLS:
            callee = instructions.callee_of(steps, index)
            found.callees.add(callee)
            given = range(callee + 1, index)
            is_union = any(steps[each].name in ("BINARY_OP", "BINARY_OR") for each in given)
            if steps[callee].value == "isinstance" and not is_union:
                harmless.update(given)
            if steps[callee].name in (
                "LOAD_ATTR",
                "LOAD_METHOD",
            ):  # the `Tensor` of `Tensor.sum(x)`
                found.owners_of_callees.add(callee - 1)
    harmless |= found.owners_of_callees
    for index, step in enumerate(steps):
        if step.name in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
            if index in found.callees:
                found.called.add(str(step.value))
            elif index not in harmless:
                found.used_as_values.add(str(step.value))


def _note_tests(found: Scan) -> None:
    steps = found.steps
    by_step: dict[int, Test] = defaultdict(lambda: Test.NOTHING)
    for index, step in enumerate(steps):
        if step.name == "IS_OP":
            right = instructions.producer(steps, index, step.depth + 1)
            left = instructions.producer(steps, right, step.depth)
            constants = [steps[i].value for i in (left, right) if steps[i].name == "LOAD_CONST"]
            test = Test.OBJECT if not constants else Test.NONE if None in constants else Test.FLAG
            operands = [left, right]
            kinds = {"ITEM" if _is_subscript(steps[i]) else steps[i].name for i in operands}
            found.compares_items |= kinds in ({"ITEM"}, {"ITEM", "LOCAL"})
        elif step.name in ("MATCH_SEQUENCE", "MATCH_MAPPING"):
            test, operands = Test.STRUCTURE, [instructions.producer(steps, index, step.depth - 1)]
        else:
            continue
        found.tests |= test
        for operand in [*operands, *_other_branches(steps, operands)]:
            by_step[_original(steps, operand)] |= test
    found.results_tested = dict(by_step)
    tested = found.locals_tested
    for index, test in by_step.items():
        if steps[index].name in ("LOCAL", "STORE"):
            name = str(steps[index].value)
            tested[name] = tested.get(name, Test.NOTHING) | test
    for index, store in reversed(list(enumerate(steps))):
        if store.name == "STORE" and store.value in tested:  # `y = x` passes the tests on to `x`
            test = tested[str(store.value)]
            branches = _other_branches(steps, [index - 1])
            for branch in branches:
                found.results_tested[branch] = by_step[branch] | test
            for source in (steps[each] for each in (index - 1, *branches)):
                if source.name == "LOCAL":
                    tested[str(source.value)] = tested.get(str(source.value), Test.NOTHING) | test


def _other_branches(steps: list[Step], operands: list[int]) -> list[int]:
    """For the `b` of `a if flag else b`, the step that gives `a`."""
    ends = {steps[index + 1].offset for index in operands}
    jumps = (i for i, step in enumerate(steps) if step.target in ends and not step.falls_through)
    return [index - 1 for index in jumps]


def _is_subscript(step: Step) -> bool:
    return step.name == "BINARY_SUBSCR" or (step.name == "BINARY_OP" and step.value == _SUBSCRIPT)


def _original(steps: list[Step], index: int) -> int:
    """A ``match`` tests copies of its subject, each after the jumps of the cases before it."""
    depth = steps[index].depth
    if steps[index].name in _COPIES:
        depth -= 1
    elif steps[index].name not in ("POP_TOP", "RETURN_VALUE") and steps[index].target is None:
        return index
    copies = [i for i in range(1, index + 1) if steps[i].name in _COPIES]
    subjects = [
        i - 1 for i in copies if steps[i - 1].depth == depth and steps[i - 1].target is None
    ]
    return next((i for i in reversed(subjects) if steps[i].name != "POP_TOP"), index)


def _note_handlers(found: Scan, code: CodeType) -> None:
    steps = found.steps
    # The lines of a `finally` are compiled twice, so they are on the usual path too.
    usual = {steps[index].line for index in instructions.reachable(steps, 0)}
    for span, handlers in instructions.handlers_of(code, steps):
        for handler in handlers:
            body = instructions.reachable(steps, handler)
            names = [steps[index].name for index in body]
            if "WITH_EXCEPT_START" in names:
                continue
            if any(steps[i].name == "POP_EXCEPT" and steps[i + 1].name != "RERAISE" for i in body):
                found.recovering.append(span)
            elif any(_has_effect(found, i) and steps[i].line not in usual for i in body):
                found.recovering.append(span)  # `except: undo(); raise`
            elif "RERAISE" in names and not any("EXC_MATCH" in name for name in names):
                works = ("STORE_ATTR", "STORE_SUBSCR", "BINARY_OP", *_CALLS)
                found.cleanup_lines.update(steps[i].line for i in body if steps[i].name in works)


def _has_effect(found: Scan, index: int) -> bool:
    step = found.steps[index]
    is_store = step.name in ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL")
    raises_another = step.name == "RAISE_VARARGS" and step.value != 0
    return is_store or raises_another or found.discarded_call(step.offset) is not None
