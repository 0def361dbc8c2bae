"""A function's instructions, with the differences between Python versions evened out.

Each step also knows where its operands come from, by abstract interpretation of the stack: a slot
holds the set of steps that may have filled it. For ``(a if flag else b) is None``::

    step                  the stack before it
    1  LOCAL flag         []
    2  POP_JUMP to 5      [{1}]
    3  LOCAL a            []
    4  JUMP_FORWARD to 6  [{3}]
    5  LOCAL b            []
    6  LOAD_CONST None    [{3, 5}]        two paths meet, and their slots are joined
    7  IS_OP              [{3, 5}, {6}]   so both `a` and `b` are tested for None

One pass in the order of the code is enough, since no value crosses a loop's backward jump.
"""

import dataclasses
import dis
import operator
import sys
from types import CodeType

CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX", "CALL_METHOD")
COPIES = ("COPY", "DUP_TOP", "PUSH_NULL")  # a NULL beside a callee stands for that callee
_PREFIXES = ("EXTENDED_ARG", "PRECALL", "KW_NAMES")
_SKIPPED = ("NOP", "NOT_TAKEN", "TO_BOOL", "RESUME")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_GOTOS = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_NO_RESULT = ("NOP", "STORE", "DELETE", "POP_", "JUMP_", "MAKE_CELL", "COPY_FREE_VARS")
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
# The opcodes of Python 3.10 to 3.14 that have been checked against `bytecode.py`. A new one may
# test identity, read a global or catch an error in a way that the scan would miss.
_KNOWN_FAMILIES = (
    *("BINARY_", "INPLACE_", "UNARY_", "BUILD_", "ROT_", "DELETE_", "DICT_", "LIST_", "FORMAT_"),
    *("POP_JUMP_", "JUMP_IF_", "LOAD_FAST", "STORE_FAST", "UNPACK_", "IMPORT_"),
)
_KNOWN = {*CALLS, *COPIES, *_PREFIXES, *_SKIPPED, *_ENDS, *_GOTOS}.union(
    """BEFORE_WITH CALL_INTRINSIC_1 CALL_INTRINSIC_2 CHECK_EG_MATCH CHECK_EXC_MATCH CLEANUP_THROW
    COMPARE_OP CONTAINS_OP CONVERT_VALUE COPY_DICT_WITHOUT_KEYS COPY_FREE_VARS DUP_TOP_TWO END_FOR
    END_SEND FOR_ITER GEN_START GET_ITER GET_LEN GET_YIELD_FROM_ITER IS_OP LOAD_ASSERTION_ERROR
    LOAD_ATTR LOAD_BUILD_CLASS LOAD_CLASSDEREF LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST
    LOAD_DEREF LOAD_FROM_DICT_OR_DEREF LOAD_FROM_DICT_OR_GLOBALS LOAD_GLOBAL LOAD_LOCALS LOAD_METHOD
    LOAD_NAME LOAD_SMALL_INT LOAD_SPECIAL LOAD_SUPER_ATTR MAKE_CELL MAKE_FUNCTION MAP_ADD
    MATCH_CLASS MATCH_KEYS MATCH_MAPPING MATCH_SEQUENCE POP_BLOCK POP_EXCEPT POP_ITER POP_TOP
    PREP_RERAISE_STAR PRINT_EXPR PUSH_EXC_INFO RETURN_GENERATOR SEND SET_ADD SET_FUNCTION_ATTRIBUTE
    SET_UPDATE SETUP_ANNOTATIONS SETUP_FINALLY SETUP_WITH STORE_ATTR STORE_DEREF STORE_GLOBAL
    STORE_NAME STORE_SLICE STORE_SUBSCR SWAP WITH_EXCEPT_START YIELD_FROM YIELD_VALUE""".split()  # noqa: SIM905
)

Stack = tuple[frozenset["Step"], ...]


@dataclasses.dataclass(eq=False)
class Step:
    name: str  # an opname; or LOCAL or STORE, for any read or write of a local variable
    value: object
    offset: int
    line: int
    target: int | None  # the offset that it may jump to
    stack: Stack = dataclasses.field(repr=False)  # as it is before this step
    callee: "frozenset[Step]" = frozenset()  # for a call, the steps that load what it calls

    @property
    def falls_through(self) -> bool:
        return self.name not in _ENDS and self.name not in _GOTOS


def steps_of(code: CodeType) -> list[Step]:
    steps: list[Step] = []
    unknown: Stack = (frozenset(),) * (code.co_stacksize + 1)  # as where a handler starts
    stack, start, arriving = unknown, None, dict[int, Stack]()
    lines, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for each in dis.get_instructions(code):
        line, start = lines.get(each.offset) or line, each.offset if start is None else start
        jumped = arriving.get(each.offset, stack)
        stack = jumped if stack is unknown else _joined(stack, jumped)
        target = each.argval if each.opcode in _JUMPS else None
        if target is not None:
            taken = _resized(stack, dis.stack_effect(each.opcode, each.arg, jump=True))
            arriving[target] = _joined(taken, arriving.get(target, taken))
        effect = dis.stack_effect(each.opcode, each.arg, jump=False)
        if each.opname in _PREFIXES:
            stack = _resized(stack, effect)
            continue
        for name, value, change in _plain_steps(each, effect):
            step = Step(name, value, start, line, None, stack)
            steps.append(step)
            stack = _after(step, change)
        step.target, start = target, None
        if step.name in CALLS:
            takes_two_slots = sys.version_info >= (3, 11) or step.name == "CALL_METHOD"
            step.callee = step.stack[len(stack) - 1 + takes_two_slots]
        stack = stack if step.falls_through else unknown
    return steps


def _plain_steps(each: dis.Instruction, effect: int) -> list[tuple[str, object, int]]:
    """The name, the value and the stack effect of each step that an instruction stands for."""
    name, value = each.opname, each.argval
    if name not in _KNOWN and not name.startswith(_KNOWN_FAMILIES):
        return [("UNKNOWN", name, effect)]
    if "_FAST" in name or name in ("LOAD_DEREF", "STORE_DEREF"):  # from 3.13, on two variables
        actions = {"LOAD": ("LOCAL", 1), "STORE": ("STORE", -1), "DELETE": ("DELETE", 0)}
        found = (actions[word] for word in name.split("_") if word in actions)
        variables = value if isinstance(value, tuple) else (value,)
        return [(kind, local, n) for (kind, n), local in zip(found, variables, strict=True)]
    if name.startswith("POP_JUMP") and name.endswith("NONE"):
        return [("LOAD_CONST", None, 1), ("IS_OP", 0, -1), ("POP_JUMP", None, -1)]
    return [("NOP" if name in _SKIPPED else name, value, effect)]


def _after(step: Step, effect: int) -> Stack:
    if step.name in COPIES:
        return (*step.stack, step.stack[-int(str(step.value or 1))])
    stack = _resized(step.stack, effect)
    if step.name == "STORE" and stack[-1] & step.stack[-1]:  # `(y := f(x))` leaves a copy
        return (*stack[:-1], stack[-1] | {step})
    if step.name.startswith("UNPACK_"):  # `Scan.tests_on_result` follows the items
        return _resized(step.stack[:-1], effect + 1)
    return stack if step.name.startswith(_NO_RESULT) else (*stack[:-1], frozenset([step]))


def _resized(stack: Stack, change: int) -> Stack:
    return stack[:change] if change < 0 else stack + (frozenset(),) * change


def _joined(one: Stack, other: Stack) -> Stack:
    return one if one is other else tuple(map(operator.or_, one, other))


def handlers_of(code: CodeType, steps: list[Step]) -> list[tuple[range, int]]:
    """Each span of offsets in a ``try`` or ``with``, with each handler that its errors pass."""
    entries = getattr(dis.Bytecode(code), "exception_entries", None)
    if entries is None:  # Python 3.10
        blocks = [(each.offset, each.target or 0) for each in steps if each.name == "SETUP_FINALLY"]
        return [(range(start, handler), handler) for start, handler in blocks]
    found = [(range(each.start, each.end), each.target) for each in entries]
    for span, handler in found:  # the list grows by the handlers round each handler
        outer = [(span, each.target) for each in entries if each.start <= handler < each.end]
        found += [each for each in outer if each not in found]
    return found


def reachable(steps: list[Step], offset: int) -> list[int]:
    """The indices of the steps that control flow can reach from ``offset``.

    A path ends at ``POP_EXCEPT``, so from the start of a handler these are the handler's own steps.
    """
    first_at = {step.offset: index for index, step in reversed(list(enumerate(steps)))}
    pending, seen = [first_at.get(offset, len(steps))], {len(steps)}
    while pending:
        if (index := pending.pop()) not in seen:
            seen.add(index)
            step = steps[index]
            if step.falls_through and step.name != "POP_EXCEPT":
                pending.append(index + 1)
            if step.target is not None and not step.name.startswith("SETUP_"):
                pending.append(first_at.get(step.target, len(steps)))
    return sorted(seen)[:-1]
