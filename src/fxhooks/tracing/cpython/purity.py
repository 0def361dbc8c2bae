"""Which calls into C are understood. The code that makes any other is kept whole.

The tracer sees Python's code run, but of a call into C it only learns the callee. So each callee
has to be listed here to be trusted at all. One that is not listed is ``IRREVERSIBLE``: it might
write a file, send a message or launch a kernel, and so never runs during a trace.

CPython does not report every such call. It leaves out constructors, slots (``mapped[0] = 1``),
Cython's and ctypes' functions, a pybind method that is given ``**kwargs``, and all that C calls by
itself, as in ``map(file.write, lines)``. So the tracer also looks at the values that the model's
code gets hold of. One that could do something irreversible in any of these ways is *foreign*.
"""

import collections
import contextvars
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

import torch

from fxhooks.compat.tracing import names_a_writer
from fxhooks.ir import effects
from fxhooks.objects import structures
from fxhooks.tracing.cpython import bytecode


class CallIntoC(enum.Enum):
    PURE = enum.auto()  # it only computes, or changes an object that is watched
    GETTER = enum.auto()  # it reads a setting, of PyTorch or of Python
    SETTER = enum.auto()
    UNKNOWN = enum.auto()  # it may give another result next time, but is harmless to try
    IRREVERSIBLE = enum.auto()  # it must not even be tried on examples


LOCKS = (type(threading.Lock()), type(threading.RLock()))
_PURE_MODULES = frozenset(
    """builtins math cmath _operator itertools _functools _collections _abc _struct _sre _heapq
    _bisect _json _weakref unicodedata _string _typing _statistics _hashlib _codecs binascii
    _contextvars _opcode _ast _warnings numpy""".split()  # noqa: SIM905
)
_PURE_OWNERS: tuple[type, ...] = (
    *(str, bytes, int, float, complex, tuple, list, dict, set, frozenset, range, slice, property),
    *(collections.deque, types.MappingProxyType, types.FunctionType, types.CodeType),
    *(types.GeneratorType, BaseException, re.Pattern, re.Match, weakref.ref, decimal.Decimal),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
    *(contextvars.ContextVar, contextvars.Context),  # context_variables.py follows these
    *(torch.Tensor, torch.dtype, torch.device),  # operations reach the recorder by themselves
)
_WATCHED_OWNERS = (random.Random, torch.Generator, io.StringIO, io.BytesIO, *LOCKS)
_PURE_NAMES = frozenset(
    "_getframe exc_info exception intern audit fspath _path_normpath".split()  # noqa: SIM905
)
# Exceptions to the lists above. `_get_extobj_dict` is how NumPy reads its settings for errors.
_CHANGING_NAMES = ("globals", "now", "utcnow", "today", "fromfile", "_get_extobj_dict")
_IRREVERSIBLE_NAMES = re.compile("print|input|breakpoint|open|tofile|start_(new|joinable)_thread")
_HARMLESS_MODULES = ("time", "sys", "gc", "zlib", "_random", "_locale", "_imp", "_thread")
_QUESTIONS = re.compile(
    "get|l?stat|listdir|scandir|cpu_count|urandom|read|tell|seek|is|fileno|loads|text_encoding"
)

# PyTorch's operators, and the functions with which it decides where to send a call
_OPERATORS = re.compile(r"torch\._ops|torch\._C\._(nn|fft|linalg|special|nested|sparse)$")
_DISPATCHING = re.compile(
    "torch_function|dispatch|tracing|functorch|eval_frame|saved_tensors|_make_(wrapper_)?subclass"
    "|_log_api_usage|_jit_get_operation|_get_operation_overload|_get_schema|_infer_size"
    "|StreamCapturing"  # as with a compiler, the answer picks a way to compute and not the result
)
_SETTERS = re.compile(r"(?!.*torch_function)(_?set_|.*_push_|_\w+_set[A-Z_])")
_GETTERS = re.compile(r"_?(get|is|has)_|_\w+_(get|is)[A-Z_]")
_WRITERS = re.compile("save|write|export|dump|file")
_IMMUTABLE_TYPE = 1 << 8  # a flag that no class statement can set


def classify(builtin: types.BuiltinFunctionType) -> CallIntoC:
    owner = builtin.__self__
    home = (owner if issubclass(type(owner), type) else type(owner)).__module__
    if isinstance(owner, types.ModuleType | None) or builtin.__module__:
        home = builtin.__module__ or getattr(owner, "__name__", "torch")
    if builtin is sys.getrecursionlimit:
        return CallIntoC.GETTER
    if builtin.__qualname__.startswith("_VariableFunctions"):
        return CallIntoC.PURE
    return _classify(type(owner), str(home), builtin.__name__)


def _classify(owner: type, home: str, name: str) -> CallIntoC:
    package = home.partition(".")[0]
    is_changing = name in _CHANGING_NAMES or home.startswith("numpy.random")
    if is_changing or issubclass(owner, _WATCHED_OWNERS):
        return CallIntoC.UNKNOWN
    if _IRREVERSIBLE_NAMES.fullmatch(name):
        return CallIntoC.IRREVERSIBLE
    # The dunder methods are those of `object` and `type`, whatever they are bound to.
    is_listed = name in _PURE_NAMES or name.startswith("__") or package in _PURE_MODULES
    if is_listed or issubclass(owner, _PURE_OWNERS):
        return CallIntoC.PURE
    if package == "torch":
        return _classify_torchs(home, name)
    is_question = package in sys.stdlib_module_names and _QUESTIONS.match(name)
    is_harmless = is_question or package in _HARMLESS_MODULES
    return CallIntoC.UNKNOWN if is_harmless else CallIntoC.IRREVERSIBLE


def _classify_torchs(home: str, name: str) -> CallIntoC:
    if _OPERATORS.match(home):
        return CallIntoC.PURE
    if "distributed" in home:
        is_question = name in ("rank", "size", "name", "wait") or _GETTERS.match(name)
        return CallIntoC.UNKNOWN if is_question else CallIntoC.IRREVERSIBLE
    if _SETTERS.match(name):
        return CallIntoC.SETTER
    if _DISPATCHING.search(name):
        return CallIntoC.PURE
    if _GETTERS.match(name):
        return CallIntoC.GETTER
    return CallIntoC.IRREVERSIBLE if _WRITERS.search(name) else CallIntoC.UNKNOWN


def is_foreign(value: object, depth: int = 3) -> bool:
    """Whether to use a value may do something irreversible, with no call that CPython reports.

    That holds for an irreversible function, for a class in C that has such methods, for its
    instances, and for a container, a partial or a bound method that holds any of these.
    """
    if type(value) in structures.LITERALS:
        return False
    if isinstance(value, types.BuiltinFunctionType):
        return classify(value) is CallIntoC.IRREVERSIBLE
    if isinstance(value, tuple | list | dict | functools.partial | types.MethodType):
        items, attributes = structures.contents(value) or ({}, {})
        items.pop("__builtins__", None)  # `exec` leaves these in each dict that it runs in
        parts = (*items.values(), *attributes.values())
        return depth > 0 and any(is_foreign(each, depth - 1) for each in parts)
    cls = value if isinstance(value, type) else type(value)
    if not any(_acts_outside(base) for base in cls.__mro__[:-1] if _is_written_in_c(base)):
        return issubclass(cls, ctypes.CDLL)
    # Their classes derive from pybind's and Cython's. `writes_unreported` knows their few writers.
    return str(getattr(value, "__module__", "")).partition(".")[0] not in ("torch", "numpy")


def _is_written_in_c(cls: type) -> bool:
    has_own_constructor = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return has_own_constructor or bool(cls.__flags__ & _IMMUTABLE_TYPE)


@functools.cache
def _acts_outside(cls: type) -> bool:
    """Whether a class in C is that of an extension, or one of Python's that writes or sends."""
    home = str(cls.__module__)
    package = home.partition(".")[0]
    if package not in sys.stdlib_module_names or package == "_ctypes":
        return package not in ("torch", "numpy")
    if package == "functools" or cls in (*io.BytesIO.__mro__, *io.StringIO.__mro__):
        return False
    methods = (k for k, v in vars(cls).items() if isinstance(v, types.MethodDescriptorType))
    return any(_classify(cls, home, name) is CallIntoC.IRREVERSIBLE for name in methods)


def writes_unreported(code: types.CodeType) -> bool:
    """Whether code may write a file through an object that is not foreign.

    Those are arrays, the standard streams and TorchScript's objects, whose other uses are fine.
    """
    hands_on_a_writer = {"tofile", "write", "writelines"} & bytecode.scan(code).used_as_values
    return bool(hands_on_a_writer) or names_a_writer(code.co_names)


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
