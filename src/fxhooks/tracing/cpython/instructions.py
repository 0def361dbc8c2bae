"""A function's instructions, with the differences between Python versions evened out."""

import dataclasses
import dis
import sys
from types import CodeType

_PREFIXES = ("EXTENDED_ARG", "PRECALL", "KW_NAMES")
_SKIPPED = ("PUSH_NULL", "NOP", "NOT_TAKEN", "TO_BOOL", "RESUME")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_GOTOS = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
# The opcodes of Python 3.10 to 3.14 that have been checked against `bytecode.py`. A new one may
# test identity, read a global or catch an error in a way that the scan would miss.
_KNOWN_FAMILIES = ("BINARY_", "INPLACE_", "UNARY_", "BUILD_", "ROT_", "DELETE_")
_KNOWN = frozenset(
    """BEFORE_WITH CALL CALL_FUNCTION CALL_FUNCTION_EX CALL_FUNCTION_KW CALL_INTRINSIC_1
    CALL_INTRINSIC_2 CALL_KW CALL_METHOD CHECK_EG_MATCH CHECK_EXC_MATCH CLEANUP_THROW COMPARE_OP
    CONTAINS_OP CONVERT_VALUE COPY COPY_DICT_WITHOUT_KEYS COPY_FREE_VARS DICT_MERGE DICT_UPDATE
    DUP_TOP DUP_TOP_TWO END_FOR END_SEND EXTENDED_ARG FORMAT_SIMPLE FORMAT_VALUE FORMAT_WITH_SPEC
    FOR_ITER GEN_START GET_ITER GET_LEN GET_YIELD_FROM_ITER IMPORT_FROM IMPORT_NAME IMPORT_STAR
    IS_OP JUMP_ABSOLUTE JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD JUMP_IF_FALSE_OR_POP
    JUMP_IF_NOT_EXC_MATCH JUMP_IF_TRUE_OR_POP KW_NAMES LIST_APPEND LIST_EXTEND LIST_TO_TUPLE
    LOAD_ASSERTION_ERROR LOAD_ATTR LOAD_BUILD_CLASS LOAD_CLASSDEREF LOAD_CLOSURE
    LOAD_COMMON_CONSTANT LOAD_CONST LOAD_DEREF LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW
    LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST LOAD_FROM_DICT_OR_DEREF
    LOAD_FROM_DICT_OR_GLOBALS LOAD_GLOBAL LOAD_LOCALS LOAD_METHOD LOAD_NAME LOAD_SMALL_INT
    LOAD_SPECIAL LOAD_SUPER_ATTR MAKE_CELL MAKE_FUNCTION MAP_ADD MATCH_CLASS MATCH_KEYS
    MATCH_MAPPING MATCH_SEQUENCE NOP NOT_TAKEN POP_BLOCK POP_EXCEPT POP_ITER
    POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE
    POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_NONE
    POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE
    POP_JUMP_IF_NOT_NONE POP_JUMP_IF_TRUE POP_TOP PRECALL PREP_RERAISE_STAR PRINT_EXPR PUSH_EXC_INFO
    PUSH_NULL RAISE_VARARGS RERAISE RESUME RETURN_CONST RETURN_GENERATOR RETURN_VALUE SEND
    SETUP_ANNOTATIONS SETUP_FINALLY SETUP_WITH SET_ADD SET_FUNCTION_ATTRIBUTE SET_UPDATE STORE_ATTR
    STORE_DEREF STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST STORE_GLOBAL STORE_NAME
    STORE_SLICE STORE_SUBSCR SWAP TO_BOOL UNPACK_EX UNPACK_SEQUENCE WITH_EXCEPT_START YIELD_FROM
    YIELD_VALUE""".split()  # noqa: SIM905
)


@dataclasses.dataclass
class Step:
    name: str  # an opname; or LOCAL or STORE, for any read or write of a local variable
    value: object
    offset: int
    depth: int  # of the stack after it
    line: int
    target: int | None = None  # where it may jump to

    @property
    def falls_through(self) -> bool:
        return self.name not in _ENDS and self.name not in _GOTOS


def steps_of(code: CodeType) -> list[Step]:
    steps: list[Step] = []
    depth, start = 0, None
    depths_at_targets: dict[int, int] = {}
    lines, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for each in dis.get_instructions(code):
        name, value, line = each.opname, each.argval, lines.get(each.offset) or line
        before = depths_at_targets.get(each.offset, depth)
        depth = before + dis.stack_effect(each.opcode, each.arg, jump=False)
        start = each.offset if start is None else start
        target = value if each.opcode in _JUMPS else None
        if target is not None:
            depths_at_targets[target] = before + dis.stack_effect(each.opcode, each.arg, jump=True)
        if name not in _KNOWN and not name.startswith(_KNOWN_FAMILIES):
            steps.append(Step("UNKNOWN", name, start, depth, line, target))
        elif name in _PREFIXES:
            continue
        elif "_FAST" in name or name in ("LOAD_DEREF", "STORE_DEREF"):
            steps += _variable_steps(name, value, start, before, line)
        elif name.startswith("POP_JUMP") and name.endswith("NONE"):
            steps.append(Step("LOAD_CONST", None, start, before + 1, line))
            steps.append(Step("IS_OP", 0, start, before, line))
            steps.append(Step("POP_JUMP", None, start, depth, line, target))
        else:
            steps.append(
                Step("NOP" if name in _SKIPPED else name, value, start, depth, line, target)
            )
        start = None
    return steps


def _variable_steps(name: str, value: object, offset: int, depth: int, line: int) -> list[Step]:
    """From Python 3.13, one instruction may read or write two variables."""
    actions = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
    steps = []
    for action, local in zip(
        actions, value if isinstance(value, tuple) else (value,), strict=False
    ):
        depth += {"LOAD": 1, "STORE": -1}.get(action, 0)
        steps.append(Step("LOCAL" if action == "LOAD" else action, local, offset, depth, line))
    return steps


def producer(steps: list[Step], before: int, depth: int) -> int:
    """The index of the last step before another that leaves a value at this depth of the stack."""
    for index in range(before - 1, 0, -1):
        step = steps[index]
        if step.depth <= depth and step.target is None and step.name != "NOP":
            return index
    return 0


def callee_of(steps: list[Step], call: int) -> int:
    """The index of the step that loads what a call calls."""
    takes_two_slots = sys.version_info >= (3, 11) or steps[call].name == "CALL_METHOD"
    return producer(steps, call, steps[call].depth + takes_two_slots)


def handlers_of(code: CodeType, steps: list[Step]) -> list[tuple[range, list[int]]]:
    """Each span of offsets in a ``try`` or ``with``, and the handlers that its errors pass."""
    entries = getattr(dis.Bytecode(code), "exception_entries", None)
    if entries is None:  # Python 3.10
        blocks = [each for each in steps if each.name == "SETUP_FINALLY"]
        return [(range(b.offset, b.target or 0), [b.target or 0]) for b in blocks]
    found = []
    for entry in entries:
        chain = [entry.target]
        while outer := [e.target for e in entries if e.start <= chain[-1] < e.end]:
            if outer[0] in chain:
                break
            chain.append(outer[0])
        found.append((range(entry.start, entry.end), chain))
    return found


def reachable(steps: list[Step], offset: int) -> list[int]:
    """The indices of the steps that control flow can reach from ``offset``.

    A path ends at ``POP_EXCEPT``, so from the start of a handler these are the handler's own steps.
    """
    first_at: dict[int, int] = {}
    for index, step in enumerate(steps):
        first_at.setdefault(step.offset, index)
    pending, seen = [first_at.get(offset, len(steps))], set()
    while pending:
        index = pending.pop()
        if index in seen or index >= len(steps):
            continue
        seen.add(index)
        step = steps[index]
        if step.falls_through and step.name != "POP_EXCEPT":
            pending.append(index + 1)
        if step.target is not None and not step.name.startswith("SETUP_"):
            pending.append(first_at.get(step.target, len(steps)))
    return sorted(seen)
