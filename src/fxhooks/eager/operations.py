"""What a trace would call an operation that a torch function mode has seen."""

import dis
import functools
import math
import operator
from collections.abc import Callable
from types import FrameType, FunctionType

import torch

from fxhooks import lock
from fxhooks.compat import dispatcher
from fxhooks.eager.patches import SharedPatch
from fxhooks.eager.switches import OwnCodeMode
from fxhooks.ir.torchvision_names import without_number
from fxhooks.tracing.cpython.frames import Origin, origin_of
from fxhooks.tracing.cpython.patching import Patcher

_BINARY = "add sub mul truediv floordiv mod pow matmul lshift rshift and_ or_ xor".split()  # noqa: SIM905
_OTHERS = "eq ne lt le gt ge neg pos abs invert getitem setitem contains".split()  # noqa: SIM905
# For `2 - x`, the mode is given `__rsub__` with the arguments `(x, 2)`.
REFLECTED = {f"__r{name.rstrip('_')}__": name for name in _BINARY} | {"__rdiv__": "truediv"}
_SPECIAL_METHODS = (
    REFLECTED
    | {f"__i{name.rstrip('_')}__": name for name in _BINARY}
    | {f"__{name.rstrip('_')}__": name for name in (*_BINARY, *_OTHERS)}
)
# For `x / 2` and `x += 1` it is given the same as for `x.div(2)` and `x.add_(1)`.
_SPELLED_OUT = {f"{name}_": name for name in ("add", "sub", "mul", "pow")} | {
    "div": "truediv",
    "div_": "truediv",
    "remainder": "mod",
    "remainder_": "mod",
    "floor_divide_": "floordiv",
    "positive": "pos",
    "bitwise_and": "and_",
    "bitwise_or": "or_",
    "bitwise_xor": "xor",
}
_DISPATCHERS = ("handle_torch_function", "wrapped", "__torch_function__")

PROPERTIES = frozenset({"T", "mT", "H", "mH", "data", "real", "imag"})  # a trace says `getattr`
# After one of these the code holds a Python number, on which it may go on to compute.
GIVES_NUMBERS = frozenset(
    {"shape", "ndim", "size", "dim", "numel", "nelement", "stride", "item", "tolist"}
    | {"__len__", "__int__", "__float__", "__index__"}
)


def name_of(function: object, caller: FrameType) -> str:
    """The operation's name in a graph, without a number. A property goes by its own name."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        descriptor = function.__self__  # type: ignore[attr-defined]
        return getattr(descriptor, "__name__", None) or descriptor.fget.__name__
    if name in _SPELLED_OUT and _is_at_an_operator(caller):
        return _SPELLED_OUT[name]
    return _SPECIAL_METHODS.get(name) or name.replace(".", "_").lower()


def _is_at_an_operator(frame: FrameType) -> bool:
    while frame.f_back is not None and (
        frame.f_code.co_name in _DISPATCHERS
        or origin_of(frame.f_code.co_filename) is Origin.FXHOOKS
    ):
        frame = frame.f_back
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return instruction.startswith(("BINARY", "INPLACE", "UNARY", "CALL_INTRINSIC"))


@functools.cache
def stem_of(operation: str) -> str:
    """The name that is numbered: ``x.T`` and ``x.real`` give ``getattr`` and ``getattr_1``."""
    return "getattr" if operation in PROPERTIES else without_number(operation)


def stems_named(stem: str) -> tuple[str, ...]:
    """The stems under which a mode may see what a trace calls ``stem``."""
    return ("div", "truediv") if stem == "div" else (stem,)


@functools.cache
def also_applies_to_numbers(stem: str) -> bool:
    """Whether a trace may have a node of this name that computes on sizes alone."""
    return stem != "matmul" and (hasattr(operator, stem) or hasattr(math, stem) or stem == "round")


def _send_to_mode(function: FunctionType) -> Callable[[], None]:
    def call(original: FunctionType, /, *args: object, **kwargs: object) -> object:
        if isinstance(dispatcher.innermost_function_mode(), OwnCodeMode):
            return torch.overrides.handle_torch_function(function, (), *args, **kwargs)
        return original(*args, **kwargs)

    # Models import these functions by name, so it is their code that is replaced.
    patcher = Patcher()
    patcher.redirect(function, lambda original: functools.partial(call, original))
    return patcher.undo


# A trace in another thread replaces the same code, hence its lock.
as_operations = SharedPatch(_send_to_mode, lock.held).on
"""A context in which a mode sees each call of some Python functions as one operation.

It would otherwise see the reshapes and permutations that an einops call makes.
"""
