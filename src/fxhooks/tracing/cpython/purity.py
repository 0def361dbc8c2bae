"""Which calls into C are understood. The code that makes any other is kept whole.

The tracer sees Python's code run, but of a call into C it only learns the callee. So each callee
has to be in the table here to be trusted at all. Any other is ``IRREVERSIBLE``: it might
write a file, send a message or launch a kernel, and so never runs during a trace.

CPython does not report every such call. It leaves out constructors, slots (``mapped[0] = 1``),
Cython's and ctypes' functions, a pybind method that is given ``**kwargs``, and all that C calls by
itself, as in ``map(file.write, lines)``. So the tracer also looks at the values that the model's
code gets hold of. One that could do something irreversible in any of these ways is *unwatchable*.
"""

import collections
import ctypes
import datetime
import decimal
import enum
import functools
import io
import random
import re
import sys
import threading
import types
import weakref
from typing import Any

import torch

from fxhooks.compat.tracing import names_a_writer
from fxhooks.ir import effects
from fxhooks.objects import nesting, structures
from fxhooks.tracing.cpython import bytecode, frames


class CallIntoC(enum.Enum):
    PURE = enum.auto()  # it only computes, or changes an object that is watched
    GETTER = enum.auto()  # it reads a setting, of PyTorch or of Python
    SETTER = enum.auto()
    UNKNOWN = enum.auto()  # it may give another result next time, but is harmless to try
    IRREVERSIBLE = enum.auto()  # it must not even be tried on examples


LOCKS = (type(threading.Lock()), type(threading.RLock()))
_WATCHED_OWNERS = (random.Random, torch.Generator, io.StringIO, io.BytesIO, *LOCKS)
# The methods of these count as those of `builtins`, whichever module has defined a subclass.
_PURE_OWNERS: tuple[type, ...] = (
    *(str, bytes, int, float, complex, tuple, list, dict, set, frozenset, collections.deque),
    *(BaseException, property, re.Pattern, re.Match, weakref.ref, decimal.Decimal),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
    *(torch.Tensor, torch.dtype, torch.device),  # operations reach the recorder by themselves
)
_PURE_MODULES = (
    "(builtins|c?math|itertools|unicodedata|binascii|numpy|_(operator|functools|collections|abc|sre"
    "|struct|heapq|bisect|json|weakref|string|typing|statistics|hashlib|codecs|contextvars|opcode"
    r"|ast|warnings))\b"
)
_PYTHON = f"({'|'.join(sys.stdlib_module_names)})\\b"
_TORCH = r"torch\b"
# Each row has a pattern for the start of a callee's module, one for the start of its name, and the
# verdict. The first row that fits decides.
_TABLE = (
    # `_get_extobj_dict` is how NumPy reads its settings for errors.
    ("", "(globals|now|utcnow|today|fromfile|_get_extobj_dict)$", CallIntoC.UNKNOWN),
    ("numpy.random", "", CallIntoC.UNKNOWN),
    ("", r"(print|input|breakpoint|open|tofile|start_\w+_thread)$", CallIntoC.IRREVERSIBLE),
    ("", "__", CallIntoC.PURE),  # the methods of `object` and `type`, whatever they are bound to
    (_PURE_MODULES, "", CallIntoC.PURE),
    (_PYTHON, "(_getframe|exc_info|exception|intern|audit|fspath|_path_normpath)$", CallIntoC.PURE),
    ("sys$", "getrecursionlimit", CallIntoC.GETTER),
    ("(time|sys|gc|zlib|_random|_locale|_imp|_thread)$", "", CallIntoC.UNKNOWN),
    (_PYTHON, "get|is|l?stat|(list|scan)dir|cpu_count|urandom|loads", CallIntoC.UNKNOWN),
    (_PYTHON, "read|tell|seek|fileno|text_encoding", CallIntoC.UNKNOWN),
    (r"torch\._ops|torch\._C\._(nn|fft|linalg|special|nested|sparse)$", "", CallIntoC.PURE),
    (r"torch\..*distributed", "(rank|size|name|wait)$|_?(get|is|has)_", CallIntoC.UNKNOWN),
    (r"torch\..*distributed", "", CallIntoC.IRREVERSIBLE),
    (_TORCH, r"(?!.*torch_function)(_?set_|.*_push_|_\w+_set[A-Z_])", CallIntoC.SETTER),
    # With these PyTorch decides where to send a call. That picks a way to compute, not the result.
    (_TORCH, ".*(torch_function|dispatch|tracing|functorch|eval_frame|Capturing)", CallIntoC.PURE),
    (_TORCH, r".*(saved_tensors|_make_\w*subclass|_log_api_usage|_infer_size)", CallIntoC.PURE),
    (_TORCH, ".*_get_(operation|schema)", CallIntoC.PURE),
    (_TORCH, r"_?(get|is|has)_|_\w+_(get|is)[A-Z_]", CallIntoC.GETTER),
    (_TORCH, "(?!.*(save|write|export|dump|file|resize_))", CallIntoC.UNKNOWN),
)
# Code that names one of these can read any attribute of an object, without naming that.
REFLECTION = ("vars", "__dict__", "attrgetter")
_WRITERS = {"tofile", "write", "writelines"}
_STREAMS = {"stdout", "stderr", "__stdout__", "__stderr__"}
_HOLDERS = (tuple, list, dict, set, collections.deque, functools.partial, types.MethodType)
_IMMUTABLE_TYPE = 1 << 8  # a flag that no class statement can set
_HEAP_TYPE = 1 << 9  # a flag that no class of `builtins` has


def classify(builtin: types.BuiltinFunctionType) -> CallIntoC:
    owner: Any = builtin.__self__
    home = _home_of(owner if issubclass(type(owner), type) else type(owner))
    if builtin.__qualname__.startswith("_VariableFunctions"):  # such as `torch.add`
        home = "torch._ops"
    elif isinstance(owner, types.ModuleType | None) or builtin.__module__:
        home = builtin.__module__ or getattr(owner, "__name__", "torch")
    return _classify(type(owner), str(home), builtin.__name__)


def _home_of(cls: type) -> str:
    """The name of a class's module; empty for an extension's class that claims ``builtins``."""
    return (
        "" if cls.__module__ == "builtins" and cls.__flags__ & _HEAP_TYPE else str(cls.__module__)
    )


def _classify(owner: type, home: str, name: str) -> CallIntoC:
    if issubclass(owner, _WATCHED_OWNERS):
        return CallIntoC.UNKNOWN
    return _look_up("builtins" if issubclass(owner, _PURE_OWNERS) else home, name)


@functools.cache
def _look_up(home: str, name: str) -> CallIntoC:
    rows = (row for row in _TABLE if re.match(row[1], name) and re.match(row[0], home))
    return next((kind for _, _, kind in rows), CallIntoC.IRREVERSIBLE)


def parts_of(value: object) -> list[object]:
    """A value, and all that it holds as a container, a partial or a bound method."""
    is_flat = not _opened(value)  # as most are, for which a walk would take far longer
    return [value] if is_flat else [each.value for each in nesting.walk(value, _opened)]


def _opened(value: Any) -> dict[object, object] | None:
    if type(value) is staticmethod:
        return {"__func__": value.__func__}
    if not issubclass(type(value), _HOLDERS):
        return None
    items, attributes = structures.contents(value) or (dict(enumerate(value)), {})
    items.pop("__builtins__", None)  # `exec` leaves these in each dict that it runs in
    return {k: v for k, v in (items | attributes).items() if type(v) not in structures.LITERALS}


def is_unwatchable(value: object) -> bool:
    """Whether to use a value may do something irreversible, with no call that CPython reports.

    That holds for an irreversible function, for a class in C that has such methods, for its
    instances, and for whatever has one of these among its parts. ``print`` by itself is left out,
    since the model's code gets a substitute for it.
    """
    return value is not print and any(map(_is_unwatchable_itself, parts_of(value)))


def is_unwatchable_to(code: types.CodeType | None, name: str, value: object) -> bool:
    """``is_unwatchable`` for a variable, unless CPython reports each use of it in ``code``."""
    if code is not None and name in code.co_names and isinstance(value, structures.CODE):
        scan = bytecode.scan(code)
        if not (name in scan.used_as_values or (isinstance(value, type) and name in scan.called)):
            return False
    return is_unwatchable(value)


def _is_unwatchable_itself(value: object) -> bool:
    if isinstance(value, types.BuiltinFunctionType):
        return classify(value) is CallIntoC.IRREVERSIBLE
    cls = value if isinstance(value, type) else type(value)
    if _home_of(cls) in ("builtins", "torch"):
        return False
    if issubclass(type(value), io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
        return True  # a file in Python, as gzip's, changes its own state before it calls into C
    if not any(_acts_outside(base) for base in cls.__mro__[:-1] if _is_written_in_c(base)):
        return issubclass(cls, ctypes.CDLL)
    # Classes of PyTorch and NumPy derive from pybind's and Cython's, and yet are watchable:
    # `unreported_write` knows their few methods that write.
    return str(getattr(value, "__module__", "")).partition(".")[0] not in ("torch", "numpy")


def _is_written_in_c(cls: type) -> bool:
    has_own_constructor = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return has_own_constructor or bool(cls.__flags__ & _IMMUTABLE_TYPE)


@functools.cache
def _acts_outside(cls: type) -> bool:
    """Whether a class in C is that of an extension, or one of Python's that writes or sends."""
    home = _home_of(cls)
    package = home.partition(".")[0]
    if package not in sys.stdlib_module_names or package == "_ctypes":
        return package not in ("torch", "numpy")
    if package == "functools" or cls in (*io.BytesIO.__mro__, *io.StringIO.__mro__):
        return False
    methods = (k for k, v in vars(cls).items() if isinstance(v, types.MethodDescriptorType))
    return any(_classify(cls, home, name) is CallIntoC.IRREVERSIBLE for name in methods)


def unreported_write(frame: types.FrameType) -> str | None:
    """The line, if any, at which a starting function may write a file with no reported call.

    Arrays, the standard streams and TorchScript's objects do not count as unwatchable, since most
    of their uses are harmless. So their methods that write are found by name, in the bytecode.
    ``write`` is a common name, and only counts while a running function names a standard stream,
    or the starting function is given a stream.
    """
    if names_a_writer(names := frame.f_code.co_names):
        return frames.here()
    if _WRITERS.isdisjoint(names) and _STREAMS.isdisjoint(names):
        return None
    running = [each.f_code for each in frames.of_the_model()]
    is_given_one = any(issubclass(type(each), io.IOBase) for each in frame.f_locals.values())
    has_a_stream = is_given_one or any(_STREAMS.intersection(each.co_names) for each in running)
    for code in running:
        for name, line in bytecode.scan(code).used_as_values.items():
            if name == "tofile" or (has_a_stream and name in _WRITERS):
                return frames.innermost_line([(code, line)])
    return None


def is_irreversible(builtin: types.BuiltinFunctionType, caller: types.FrameType) -> bool:
    """Whether a trace must not make this call, even on example values."""
    home, name = str(caller.f_globals.get("__name__")), caller.f_code.co_name
    if home.endswith("distributed_c10d") and effects.COLLECTIVES.match(name):
        return name == "monitored_barrier"  # the others go through operators, and so the sandbox
    if builtin.__name__ == "open":
        # Arguments are not reported, but `Path.open`, `gzip.open` and their like have a `mode`.
        is_wrapper = home.partition(".")[0] in ("torch", *sys.stdlib_module_names)
        mode = caller.f_locals.get("mode") if is_wrapper else None
        return home != "tokenize" and mode not in ("r", "rb", "rt")
    return classify(builtin) is CallIntoC.IRREVERSIBLE
