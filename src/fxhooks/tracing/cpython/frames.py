"""Whose code a file is, and where in the user's code something happened."""

import enum
import functools
import inspect
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from fxhooks import errors
from fxhooks.assumptions.facts import GENERATED
from fxhooks.objects.nesting import Args, Kwargs


class Origin(enum.IntEnum):
    """Whose code a file is. The order matters: all above ``TORCH`` counts as the model's code."""

    FXHOOKS = enum.auto()
    PYTHON = enum.auto()
    TORCH = enum.auto()
    INSTALLED = enum.auto()
    USER = enum.auto()


# For loops over frames. Python 3.11 is slow to find an enum's member by name.
OURS, _TORCHS = Origin.FXHOOKS, Origin.TORCH
_OUR_FOLDER = os.path.dirname(errors.__file__) + os.sep
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep


@functools.cache
def origin_of(filename: str) -> Origin:
    if filename.startswith(_OUR_FOLDER) or filename == GENERATED:
        return Origin.FXHOOKS
    if filename.startswith(_TORCH_FOLDER):
        return Origin.TORCH
    if "site-packages" in filename or "dist-packages" in filename:
        return Origin.INSTALLED
    return Origin.PYTHON if filename.startswith((_STDLIB, "<frozen")) else Origin.USER


def origin_of_class(cls: type) -> Origin:
    return origin_of_module(sys.modules.get(cls.__module__) or ModuleType(str(cls.__module__)))


def origin_of_module(module: ModuleType) -> Origin:
    package = str(getattr(module, "__name__", "")).partition(".")[0]
    filename = getattr(module, "__dict__", {}).get("__file__")  # a lazy module would import
    if package == "torch":
        return Origin.TORCH
    if package in sys.stdlib_module_names and (filename is None or "lib-dynload" in filename):
        return Origin.PYTHON
    return origin_of(filename or "")


def outermost(function: Callable[..., object], *args: object) -> None:
    """Call a function. This frame marks where the trace starts: no caller of it is the model's."""
    function(*args)


# From 3.11, CPython keeps frames in chunks of 16 kB, and frees one when its first frame returns.
# A trace is deep, so its inner calls may cross the end of a chunk thousands of times, with a system
# call and a page fault at each. A frame of 256 kB gets a chunk twice that size, with room for all.
outermost.__code__ = outermost.__code__.replace(co_stacksize=2**15)


def module_boundary(body: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    """Run a module's code. This frame marks where that call starts."""
    return body(*args, **kwargs)


def of_this_call(
    frame: FrameType | None, start: CodeType = module_boundary.__code__
) -> list[FrameType]:
    """A frame and its callers, as far as the start of the module's call that it is in."""
    found = []
    while frame is not None and frame.f_code is not start:
        found.append(frame)
        frame = frame.f_back
    return found


def of_the_model(start: CodeType = module_boundary.__code__) -> list[FrameType]:
    """The frames of the running module's call that are not the tracer's own, innermost first."""
    running = of_this_call(sys._getframe(1), start)
    return [each for each in running if origin_of(each.f_code.co_filename) is not OURS]


def all_running() -> list[FrameType]:
    """As ``of_the_model``, but through the calls of all running modules, up to the root."""
    return of_the_model(outermost.__code__)


def is_the_models(frame: FrameType) -> bool:
    return origin_of(frame.f_code.co_filename) > _TORCHS


def enters_for_the_model(frame: FrameType) -> bool:
    """Whether the context that this frame enters is the model's, and not a library's own."""
    return is_the_models(frame) or frame.f_code.co_name == "enter_context"


def running_frame() -> FrameType:
    """The innermost frame that is not the tracer's own."""
    frame = sys._getframe(1)
    while frame.f_back and origin_of(frame.f_code.co_filename) is OURS:
        frame = frame.f_back
    return frame


def origin_of_error(error: BaseException) -> tuple[FrameType, int]:
    """The frame that has raised an error, and the offset of the instruction."""
    entry: Any = error.__traceback__
    while entry.tb_next is not None:
        entry = entry.tb_next
    return entry.tb_frame, entry.tb_lasti


def here() -> str:
    """The line of the model that is being traced."""
    return innermost_line([(each.f_code, each.f_lineno) for each in all_running()])


def raised_at(error: BaseException) -> str:
    return innermost_line([(f.f_code, n) for f, n in traceback.walk_tb(error.__traceback__)][::-1])


def definition_of(function: Any) -> str:
    """Where a function starts, for a fault that no single line can be blamed for."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return innermost_line([(code, code.co_firstlineno)] if code else [])


def innermost_line(lines: list[tuple[CodeType, int]]) -> str:
    """The first of these lines that is the model's, or else the first that is PyTorch's."""
    for lowest in (Origin.INSTALLED, Origin.TORCH):
        for code, line in lines:
            if origin_of(code.co_filename) >= lowest:
                source = linecache.getline(code.co_filename, line).strip()
                return f"{code.co_filename}:{line}" + (f" (`{source}`)" if source else "")
    return "an unknown line"
