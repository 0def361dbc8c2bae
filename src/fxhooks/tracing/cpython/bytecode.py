"""What a function does that no proxy can notice, read from its bytecode."""

import bisect
import enum
import functools
import inspect
from itertools import pairwise, takewhile
from types import CodeType

from fxhooks.tracing.cpython import instructions
from fxhooks.tracing.cpython.instructions import CALLS, COPIES, Step

_AUGMENTED = range(13, 26)  # from Python 3.11, arguments of BINARY_OP
_SUBSCRIPT = 26  # from Python 3.14, an argument of BINARY_OP
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_BLOCKS = ("GET_ITER", "BEFORE_WITH", "SETUP_WITH")  # their results stay for a whole block
_MAX_SCANS = 4096


class Test(enum.Flag):
    """The tests that call no method of the tested value, so that no proxy can notice them."""

    NOTHING = 0
    NONE = enum.auto()  # `x is None`
    FLAG = enum.auto()  # `x is True`
    OBJECT = enum.auto()  # `x is y`
    STRUCTURE = enum.auto()  # `match x: case [a, b]`


class Scan:
    """The static analysis of one code object. It is cached, and must not be changed once made.

    An *offset* is a position in the bytecode, as ``frame.f_lasti`` gives. An *index* is a position
    in ``steps``, where one instruction may have become several steps.

    Attributes:
        unknown: the opcodes of a newer Python that the code has.
        stored: the globals, attributes and constant keys that the code assigns to.
        stores_anywhere: whether it assigns to an item whose key is computed.
        augments: the offset of each ``+=`` or its like that could extend a list.
        called: the globals and attributes that it calls.
        used_as_values: the globals and attributes that it may store or pass on, each with its first
            line. A call, a method call and an ``isinstance`` test do not count, nor ``self.x``.
        globals_as_values: only the globals among those.
        tests: all the tests that it makes. ``locals_tested`` has them by variable.
        compares_items: whether it tests ``values[0] is x``, where no proxy is made to check.
        recovering: the offsets in each ``try`` whose handler does more than pass the error on.
        cleanup_lines: the lines in a ``finally`` that do some work.
    """

    def __init__(self, code: CodeType) -> None:
        self.code, self.steps = code, instructions.steps_of(code)
        self._offsets = [step.offset for step in self.steps]
        self.unknown = sorted(self._names("UNKNOWN"))
        self.globals_read = self._names("LOAD_GLOBAL", "LOAD_NAME")  # the second is in `eval`
        self.globals_written = self._names("STORE_GLOBAL", "DELETE_GLOBAL")
        self.nonlocal_writes = self._names("STORE").intersection(code.co_freevars)
        self.imports = self._names("IMPORT_NAME")
        self.matches_classes = bool(self._names("MATCH_CLASS"))
        self.augments = {step.offset for step in self.steps if _may_extend_a_list(step)}
        writes = self._named("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
        keys = {_constant_text(key) for step in writes for key in step.stack[-1] or [step]}
        self.stored = (
            self.globals_written | self._names("STORE_ATTR", "DELETE_ATTR") | keys - {None}
        )
        self.stores_anywhere = None in keys
        self._find_calls()
        self._find_tests()
        self._find_handlers()
        self.needs_identity = Test.OBJECT in self.tests or "id" in self.globals_read

    def _named(self, *opnames: str) -> list[Step]:
        return [step for step in self.steps if step.name in opnames]

    def _names(self, *opnames: str) -> set[str]:
        return {str(step.value) for step in self._named(*opnames)}

    def _find_calls(self) -> None:
        callees = {each for step in self.steps for each in step.callee}
        owners = {each for step in callees if step.name in _ATTRIBUTES for each in step.stack[-1]}
        self._only_called = callees | owners
        harmless = set(self._only_called)
        for index, step in enumerate(self.steps):
            for callee in (each for each in step.callee if each.value == "isinstance"):
                given = self.steps[self._index(callee.offset) : index]
                is_union = any(each.name in ("BINARY_OP", "BINARY_OR") for each in given)
                harmless.update(() if is_union else given)
        loads = self._named("LOAD_GLOBAL", "IMPORT_FROM", *_ATTRIBUTES)
        self.called = {str(step.value) for step in loads if step in callees}
        values = [step for step in loads if step not in harmless and not self._reads_self(step)]
        self.used_as_values = {str(step.value): step.line for step in reversed(values)}
        self.globals_as_values = {step.value for step in values if step.name == "LOAD_GLOBAL"}

    def _reads_self(self, step: Step) -> bool:
        return step.name in _ATTRIBUTES and any(each.value == "self" for each in step.stack[-1])

    def _find_tests(self) -> None:
        self.tests, self.compares_items = Test.NOTHING, False
        self.locals_tested: dict[str, Test] = {}
        self._results_tested: dict[Step, Test] = {}
        for step in self._named("MATCH_SEQUENCE", "MATCH_MAPPING"):
            self._note_test(step.stack[-1], Test.STRUCTURE)
        for step in self._named("IS_OP"):
            operands = step.stack[-2] | step.stack[-1]
            sides = (side for side in step.stack[-2:] if len(side) == 1)
            constants = [each.value for (each,) in sides if each.name == "LOAD_CONST"]
            test = Test.OBJECT if not constants else Test.NONE if None in constants else Test.FLAG
            self._note_test(operands, test)
            kinds = {"ITEM" if _is_subscript(each) else each.name for each in operands}
            self.compares_items |= kinds in ({"ITEM"}, {"ITEM", "LOCAL"})
        for step in reversed(self._named("STORE")):  # `y = x` passes the tests of `y` on to `x`
            if step.value in self.locals_tested:
                self._note_test(step.stack[-1], self.locals_tested[str(step.value)])

    def _note_test(self, operands: frozenset[Step], test: Test) -> None:
        self.tests |= test
        for step in operands:
            self._results_tested[step] = self._results_tested.get(step, test) | test
            if step.name in ("LOCAL", "STORE"):
                name = str(step.value)
                self.locals_tested[name] = self.locals_tested.get(name, test) | test

    def _find_handlers(self) -> None:
        self.recovering: list[range] = []
        self.cleanup_lines: set[int] = set()
        # The lines of a `finally` are compiled twice, so they are on the usual path too.
        usual = {step.line for step in self._reachable(0)}
        ends = (pair for pair in pairwise(self.steps) if pair[0].name == "POP_EXCEPT")
        carry_on = {end for end, after in ends if after.name != "RERAISE"}
        for span, handler in instructions.handlers_of(self.code, self.steps):
            body = self._reachable(handler)
            names = [step.name for step in body]
            if "WITH_EXCEPT_START" in names:
                continue
            own_steps = (step for step in body if step.line not in usual)
            if carry_on.intersection(body) or any(map(self._has_effect, own_steps)):
                self.recovering.append(span)
            elif "RERAISE" in names and not any("EXC_MATCH" in name for name in names):
                works = ("STORE_ATTR", "STORE_SUBSCR", "BINARY_OP", *CALLS)
                self.cleanup_lines.update(step.line for step in body if step.name in works)

    def _has_effect(self, step: Step) -> bool:
        is_store = step.name in ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL")
        raises_another = step.name == "RAISE_VARARGS" and step.value != 0
        return is_store or raises_another or self.discarded_call(step.offset) is not None

    def _index(self, offset: int) -> int:
        return max(bisect.bisect_right(self._offsets, offset) - 1, 0)

    def _reachable(self, offset: int) -> list[Step]:
        return [self.steps[index] for index in instructions.reachable(self.steps, offset)]

    def acts_on_an_error(self) -> bool:
        """For an ``__exit__``: whether it may swallow its error, or reads that at all.

        It may hand the error on to another ``__exit__``, which is judged by itself.
        """
        has_varargs = bool(self.code.co_flags & inspect.CO_VARARGS)
        error = self.code.co_varnames[1 : self.code.co_argcount + has_varargs]
        reads = not self._names("LOCAL", "LOAD_CLOSURE").isdisjoint(error)
        reads |= not self.called.isdisjoint(("exc_info", "exception"))
        only_hands_on = "__exit__" in self.called and not self._named("RAISE_VARARGS")
        return any(map(_may_return_true, self.steps)) or (reads and not only_hands_on)

    def step_at(self, offset: int) -> Step:
        return self.steps[self._index(offset)]

    def is_callee(self, offset: int) -> bool:
        """Whether the instruction at ``offset`` loads something only to call it or its method."""
        return self.step_at(offset) in self._only_called

    def formats_for(self, offset: int, callee: str) -> bool:
        """Whether the instruction fills an f-string, in a statement that names ``callee``."""
        earlier = reversed(self.steps[: self._index(offset)])
        statement = takewhile(lambda step: step.name not in ("POP_TOP", "STORE"), earlier)
        is_field = self.step_at(offset).name.startswith(("FORMAT_", "CONVERT_VALUE"))
        return is_field and any(step.value == callee for step in statement)

    def discarded_call(self, offset: int) -> str | None:
        """The name of the callee, if the instruction is a call whose result is dropped at once."""
        index = self._index(offset)
        names = sorted(str(each.value) for each in self.steps[index].callee)
        return names[0] if names and self.steps[index + 1].name == "POP_TOP" else None

    @functools.lru_cache(_MAX_SCANS)  # noqa: B019 - scans are cached anyway
    def under_way(self, offset: int, running: str = "") -> list[int]:
        """The indices of the steps whose results may be on the stack at ``offset``.

        They are the unfinished expression so far, and the header of each ``for`` loop round it.
        If the call there names the Python function that is ``running``, its arguments are left out,
        since that function's own variables hold them.
        """
        called = [self.steps.index(s) for s in self.step_at(offset).callee if s.value == running]
        start = end = min(called, default=self._index(offset))
        blocks = self._named(*_BLOCKS)
        while held := set().union(*self.steps[start].stack).difference(blocks):
            start = min(map(self.steps.index, held))
        return [*range(start, end), *self.loop_headers(offset)]

    def loop_headers(self, offset: int) -> list[int]:
        """The indices of the steps that made the iterator of each ``for`` loop round ``offset``."""
        found: list[int] = []
        for index, step in enumerate(self.steps):
            if step.name == "FOR_ITER" and step.offset < offset < (step.target or 0):
                # In an inlined comprehension, the steps just before have its first line.
                first = min(each.line for each in self.steps[max(index - 2, 0) : index + 1])
                while index > 0 and self.steps[index - 1].line >= first:
                    index -= 1
                    found.append(index)
        return found

    @functools.lru_cache(_MAX_SCANS)  # noqa: B019 - scans are cached anyway
    def still_to_read(self, offset: int, running: str = "") -> set[tuple[object, object]]:
        """The local variables that may be read from ``offset`` on, or that are on the stack there.

        Each comes with the attribute that is read from it at once, or with ``None``.
        """
        later = instructions.reachable(self.steps, self.step_at(offset).offset)
        pairs = (self.steps[i : i + 2] for i in (*later, *self.under_way(offset, running)))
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
        index = self._index(offset)
        found = self._results_tested.get(self.steps[index], Test.NOTHING)
        for step in self.steps[index + 1 :] if self.tests else ():
            if step.name == "STORE":
                found |= self.locals_tested.get(str(step.value), Test.NOTHING)
            elif step.name not in (*COPIES, "NOP", "UNPACK_SEQUENCE", "UNPACK_EX"):
                break
        return found


# By the id of the code, which each scan keeps alive. Equal code of two files is not the same code.
_scans: dict[int, Scan] = {}


def scan(code: CodeType) -> Scan:
    if len(_scans) > _MAX_SCANS:
        _scans.clear()
    return _scans.get(id(code)) or _scans.setdefault(id(code), Scan(code))


def _constant_text(step: Step) -> object:
    return step.value if step.name == "LOAD_CONST" and isinstance(step.value, str) else None


def _may_return_true(step: Step) -> bool:
    results = step.stack[-1] if step.name == "RETURN_VALUE" else {step}
    is_false = results and all("CONST" in each.name and not each.value for each in results)
    return step.name in ("RETURN_VALUE", "RETURN_CONST") and not is_false


def _may_extend_a_list(step: Step) -> bool:
    is_augmented = step.name == "BINARY_OP" and step.value in _AUGMENTED
    constants = ("LOAD_CONST", "LOAD_SMALL_INT")
    numbers = (x.name in constants and isinstance(x.value, int | float) for x in step.stack[-1])
    return (is_augmented or step.name.startswith("INPLACE_")) and not all(numbers)


def _is_subscript(step: Step) -> bool:
    return step.name == "BINARY_SUBSCR" or (step.name == "BINARY_OP" and step.value == _SUBSCRIPT)
