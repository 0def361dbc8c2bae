"""Whose code a file is, and where in the user's code something happened."""

import enum
import functools
import gc
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from types import CellType, CodeType, FrameType, FunctionType

import torch

from fxhooks import errors


class Origin(enum.IntEnum):
    FXHOOKS = enum.auto()
    PYTHON = enum.auto()
    TORCH = enum.auto()
    INSTALLED = enum.auto()
    USER = enum.auto()


GENERATED = "<fxhooks>"
_OURS = os.path.dirname(errors.__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep


@functools.cache
def origin_of(filename: str) -> Origin:
    if filename.startswith(_OURS) or filename == GENERATED:
        return Origin.FXHOOKS
    if filename.startswith(_TORCH):
        return Origin.TORCH
    if "site-packages" in filename or "dist-packages" in filename:
        return Origin.INSTALLED
    return Origin.PYTHON if filename.startswith((_STDLIB, "<frozen")) else Origin.USER


def origin_of_class(cls: type) -> Origin:
    filename = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if filename is None:
        return Origin.PYTHON if cls.__module__ in sys.stdlib_module_names else Origin.USER
    return origin_of(filename)


class LocalCode:
    """The code of functions that are made while the model runs, such as its lambdas."""

    def __init__(self) -> None:
        self._ids: set[int] = set()

    def note_inner_functions(self, code: CodeType) -> None:
        self._ids.update(id(each) for each in code.co_consts if isinstance(each, CodeType))

    def __contains__(self, code: CodeType) -> bool:
        return id(code) in self._ids


def cells_of(code: CodeType, name: str) -> list[CellType]:
    """The cells of a free variable. A frame does not lead to its function, which holds them."""
    owners = [each for each in gc.get_referrers(code) if isinstance(each, FunctionType)]
    return [each.__closure__[code.co_freevars.index(name)] for each in owners if each.__closure__]


def outermost(function: Callable[..., object], *args: object) -> None:
    """Call a function. The frames of those who call this are not taken for the model's."""
    function(*args)


def running_frame() -> FrameType:
    """The innermost frame that is not the tracer's own."""
    frame = sys._getframe(1)
    while frame.f_back and origin_of(frame.f_code.co_filename) is Origin.FXHOOKS:
        frame = frame.f_back
    return frame


def here() -> str:
    """The line of the model that is being traced."""
    return _first_model_line(traceback.walk_stack(sys._getframe(1)))


def raised_at(error: BaseException) -> str:
    return _first_model_line(reversed(list(traceback.walk_tb(error.__traceback__))))


def _first_model_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    fallback = None
    for frame, line in frames:
        origin = origin_of(frame.f_code.co_filename)
        if origin >= Origin.INSTALLED:
            return _format(frame.f_code.co_filename, line)
        if origin is Origin.TORCH:
            fallback = fallback or _format(frame.f_code.co_filename, line)
        elif frame.f_code is outermost.__code__:
            break
    return fallback or "an unknown line"


def _format(filename: str, line: int) -> str:
    source = linecache.getline(filename, line).strip()
    return f"{filename}:{line}" + (f" (`{source}`)" if source else "")


def definition_of(function: object) -> str:
    """Where a function starts, for a fault that no single line can be blamed for."""
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = getattr(function, "__code__", None)
    return _format(code.co_filename, code.co_firstlineno) if code else "an unknown line"
