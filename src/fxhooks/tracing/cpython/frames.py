"""Whose code a file is, and where in the user's code something happened."""

import enum
import functools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, ModuleType

import torch

from fxhooks import errors
from fxhooks.assumptions.facts import GENERATED


class Origin(enum.IntEnum):
    """Whose code a file is. The order matters: all above ``TORCH`` counts as the model's code."""

    FXHOOKS = enum.auto()
    PYTHON = enum.auto()
    TORCH = enum.auto()
    INSTALLED = enum.auto()
    USER = enum.auto()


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
    return _origin_by_name(str(cls.__module__), sys.modules.get(cls.__module__))


def origin_of_module(module: ModuleType) -> Origin:
    return _origin_by_name(module.__name__, module)


def _origin_by_name(name: str, module: ModuleType | None) -> Origin:
    package = name.partition(".")[0]
    if package == "torch":
        return Origin.TORCH
    filename = getattr(module, "__dict__", {}).get("__file__")
    if filename is None or (package in sys.stdlib_module_names and "lib-dynload" in filename):
        return Origin.PYTHON if package in sys.stdlib_module_names else Origin.USER
    return origin_of(filename)


def all_running() -> list[FrameType]:
    """The frames inside the trace that are not the tracer's own, innermost first.

    A frame that held itself would keep the proxies of all its callers alive after they return.
    """
    running = []
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code is outermost.__code__:
            break
        if origin_of(frame.f_code.co_filename) is not Origin.FXHOOKS:
            running.append(frame)
    return running


def module_boundary(
    body: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    """Run a module's code. This frame marks where that call starts."""
    return body(*args, **kwargs)


def of_this_call(innermost: FrameType) -> Iterator[FrameType]:
    """A frame and its callers, as far as the start of the module's call that it is in."""
    frame: FrameType | None = innermost
    while frame is not None and frame.f_code is not module_boundary.__code__:
        yield frame
        frame = frame.f_back


def of_the_model() -> list[FrameType]:
    """The frames of the running module's call that are not the tracer's own, innermost first."""
    running = of_this_call(sys._getframe(1))
    return [each for each in running if origin_of(each.f_code.co_filename) is not Origin.FXHOOKS]


def is_the_models(frame: FrameType) -> bool:
    return origin_of(frame.f_code.co_filename) > Origin.TORCH


def enters_for_the_model(frame: FrameType) -> bool:
    """Whether the context that this frame enters is the model's, and not a library's own."""
    return is_the_models(frame) or frame.f_code.co_name == "enter_context"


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


def origin_of_error(error: BaseException) -> tuple[FrameType, int]:
    """The frame that has raised an error, and the offset of the instruction."""
    entry = error.__traceback__
    assert entry is not None
    while entry.tb_next is not None:
        entry = entry.tb_next
    return entry.tb_frame, entry.tb_lasti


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
