"""Which calls into C are understood. The code that makes any other is kept whole."""

import collections
import contextvars
import datetime
import decimal
import enum
import io
import random
import re
import socket
import sys
import threading
import types
import weakref

import torch


class Call(enum.Enum):
    PURE = enum.auto()  # it only computes, or changes an object that is watched
    GETTER = enum.auto()  # it reads a setting, of PyTorch or of Python
    SETTER = enum.auto()
    UNKNOWN = enum.auto()  # it may give another result next time
    IRREVERSIBLE = enum.auto()  # and it must not even be tried on examples


_PURE_MODULES = frozenset(
    """builtins math cmath _operator itertools _functools _collections _abc _struct _sre _heapq
    _bisect _json _weakref unicodedata _string _typing _statistics _hashlib _codecs binascii
    _contextvars _opcode _ast _warnings _thread numpy""".split()  # noqa: SIM905
)
_PURE_OWNERS: tuple[type, ...] = (
    *(str, bytes, int, float, complex, tuple, list, dict, set, frozenset, range, slice, property),
    *(collections.deque, types.MappingProxyType, types.FunctionType, types.CodeType),
    *(types.GeneratorType, BaseException, re.Pattern, re.Match, weakref.ref, decimal.Decimal),
    *(datetime.date, datetime.timedelta, type(threading.Lock()), type(threading.RLock())),
    *(contextvars.ContextVar, contextvars.Context),  # context_variables.py follows these
    *(type({}.keys()), type({}.items())),
)
_PURE_NAMES = frozenset(
    "_getframe exc_info exception intern audit fspath _path_normpath".split()  # noqa: SIM905
)
# `_get_extobj_dict` is how NumPy reads its settings for errors.
_IMPURE_NAMES = frozenset(
    """input breakpoint globals now utcnow today fromfile tofile start_new_thread
    _get_extobj_dict""".split()  # noqa: SIM905
)
_SYSTEM = ("posix", "nt", "_posixsubprocess", "_socket", "_sqlite3", "_multiprocessing")
_READS = re.compile(
    "get|l?stat|listdir|scandir|cpu_count|urandom|read|tell|is|fileno|acquire|release"
)
_SETTERS = re.compile(r"(?!.*torch_function)(_?set_|.*_push_|_\w+_set[A-Z_])")
_GETTERS = re.compile(r"_?get_|_?is_\w+_enabled")
_OF_THE_TRACER = re.compile("torch_function|dispatch|tracing|functorch|eval_frame|saved_tensors")


def classify(builtin: types.BuiltinFunctionType) -> Call:
    owner, name = builtin.__self__, builtin.__name__
    is_function = owner is None or isinstance(owner, types.ModuleType)
    is_class_method = issubclass(type(owner), type)
    home = str(getattr(owner if is_class_method else type(owner), "__module__", ""))
    if is_function or builtin.__module__:
        home = builtin.__module__ or getattr(owner, "__name__", "torch")
    package = str(home).partition(".")[0]
    if isinstance(owner, random.Random | torch.Generator) or home.startswith("numpy.random"):
        return Call.UNKNOWN
    if package == "torch":
        return _classify_torchs(name) if is_function or builtin.__module__ else Call.PURE
    if builtin is sys.getrecursionlimit:
        return Call.GETTER
    if name in _PURE_NAMES:
        return Call.PURE
    if package in _SYSTEM or name == "open" or isinstance(owner, io.IOBase | socket.socket):
        return Call.UNKNOWN if _READS.match(name) else Call.IRREVERSIBLE
    if name in _IMPURE_NAMES:
        return Call.IRREVERSIBLE if name in ("input", "tofile") else Call.UNKNOWN
    # Those of `object` and `type`, such as __setattr__ and __new__, whatever they are bound to
    if package in _PURE_MODULES or name.startswith("__") or isinstance(owner, _PURE_OWNERS):
        return Call.PURE
    return Call.UNKNOWN


def _classify_torchs(name: str) -> Call:
    """Operations reach the recorder by themselves."""
    if _SETTERS.match(name):
        return Call.SETTER
    return Call.GETTER if _GETTERS.match(name) and not _OF_THE_TRACER.search(name) else Call.PURE
