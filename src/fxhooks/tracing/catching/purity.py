"""Which calls into C are understood. The code that makes any other is kept whole.

The tracer sees Python's code run, but of a call into C it only learns the callee. So each callee
has to be listed here to be trusted at all. One that is not listed is ``IRREVERSIBLE``: it might
write a file, send a message or launch a kernel, and so never runs during a trace.
"""

import collections
import contextvars
import datetime
import decimal
import enum
import io
import mmap
import random
import re
import sys
import threading
import types
import weakref

import torch

from fxhooks.ir import effects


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
    *(datetime.date, datetime.timedelta, type({}.keys()), type({}.items())),
    *(contextvars.ContextVar, contextvars.Context),  # context_variables.py follows these
    *(torch.Tensor, torch.dtype, torch.device),  # operations reach the recorder by themselves
)
_PURE_NAMES = frozenset(
    "_getframe exc_info exception intern audit fspath _path_normpath".split()  # noqa: SIM905
)
# Exceptions to the lists above. `_get_extobj_dict` is how NumPy reads its settings for errors.
_CHANGING_NAMES = ("globals", "now", "utcnow", "today", "fromfile", "_get_extobj_dict")
_IRREVERSIBLE_NAMES = re.compile("input|breakpoint|open|tofile|start_(new|joinable)_thread")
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


def classify(builtin: types.BuiltinFunctionType) -> CallIntoC:
    owner, name = builtin.__self__, builtin.__name__
    is_function = owner is None or isinstance(owner, types.ModuleType)
    is_class_method = issubclass(type(owner), type)
    home = str(getattr(owner if is_class_method else type(owner), "__module__", ""))
    if is_function or builtin.__module__:
        home = builtin.__module__ or getattr(owner, "__name__", "torch")
    package = str(home).partition(".")[0]
    if isinstance(owner, (random.Random, torch.Generator, io.StringIO, io.BytesIO, *LOCKS)):
        return CallIntoC.UNKNOWN
    if name in _CHANGING_NAMES or home.startswith("numpy.random"):
        return CallIntoC.UNKNOWN
    if _IRREVERSIBLE_NAMES.fullmatch(name):
        return CallIntoC.IRREVERSIBLE
    if builtin is sys.getrecursionlimit:
        return CallIntoC.GETTER
    # The dunder methods are those of `object` and `type`, whatever they are bound to.
    is_listed = name in _PURE_NAMES or name.startswith("__") or package in _PURE_MODULES
    if is_listed or issubclass(type(owner), _PURE_OWNERS):
        return CallIntoC.PURE
    if package == "torch":
        return _classify_torchs(builtin, home)
    is_question = package in sys.stdlib_module_names and _QUESTIONS.match(name)
    return (
        CallIntoC.UNKNOWN if is_question or package in _HARMLESS_MODULES else CallIntoC.IRREVERSIBLE
    )


def _classify_torchs(builtin: types.BuiltinFunctionType, home: str) -> CallIntoC:
    name = builtin.__name__
    if _OPERATORS.match(home) or builtin.__qualname__.startswith("_VariableFunctions"):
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


def is_unreported(value: object) -> bool:
    """Whether this is foreign code whose calls Python does not report to a profile function.

    Those are the functions of Cython and ctypes, and the classes that open a file as they are made.
    The system's functions count too, since C may call them, as in ``map(os.remove, paths)``.
    """
    if isinstance(value, types.BuiltinFunctionType) and value.__module__ in ("posix", "nt"):
        return classify(value) is CallIntoC.IRREVERSIBLE
    kinds = [each.__name__ for each in type(value).__mro__]
    if "cython_function_or_method" in kinds:
        return not str(value.__module__).startswith("numpy")
    return "CFuncPtr" in kinds or "CDLL" in kinds or value is io.FileIO or value is mmap.mmap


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
