"""From a running frame to its function, which Python keeps no way back to."""

import gc
import operator
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from fxhooks.objects.structures import UNSET, contents_of_cell


class FunctionIndex:
    """The function objects that a trace has come across, by their code.

    A frame only leads to its code, but a function's closure and defaults have to be assumed, and
    keeping it whole means patching it. Most are noted as the model's code loads them. For the rest
    the garbage collector is asked who refers to the code.
    """

    def __init__(self) -> None:
        self._local: dict[int, CodeType] = {}
        self._functions: dict[int, list[FunctionType]] = {}

    def is_local(self, code: CodeType) -> bool:
        """Whether functions with this code are made while the model runs, as its lambdas are."""
        return id(code) in self._local

    def note(self, value: Any) -> None:
        """Remember a function that the model may call, and those that it decorates."""
        is_bound = type(value) in (MethodType, staticmethod, classmethod)
        function = value.__func__ if is_bound else value
        if type(function) is FunctionType and function not in self.noted(function.__code__):
            self._functions.setdefault(id(function.__code__), []).append(function)
            # A decorator that does not use `wraps` has only its closure to show for it.
            for held in (*_captured(function), vars(function).get("__wrapped__")):
                self.note(held)

    def meet(self, frame: FrameType) -> None:
        """When a frame's code first runs, note its function and the code of its inner functions."""
        code = frame.f_code
        self._local.update((id(e), e) for e in code.co_consts if isinstance(e, CodeType))
        self.note(frame.f_globals.get(code.co_name))
        for cls in classes_of_first_argument(frame):
            self.note(vars(cls).get(code.co_name))
            self.note(vars(cls).get("forward"))  # its code may have another name

    def noted(self, code: CodeType) -> list[FunctionType]:
        return self._functions.get(id(code), [])

    def with_code(self, code: CodeType) -> list[FunctionType]:
        return self.noted(code) or self._search(code)

    def closure_of(self, frame: FrameType) -> FunctionType | None:
        """The function that is running, among those that share its code."""
        code, variables = frame.f_code, frame.f_locals

        def fits(function: FunctionType) -> bool:
            held = (variables.get(name, UNSET) for name in code.co_freevars)
            return all(map(operator.is_, held, _captured(function)))

        found = next(filter(fits, self.noted(code)), None)
        return found or next(filter(fits, self._search(code)), None)

    def _search(self, code: CodeType) -> list[FunctionType]:
        """Ask the garbage collector for the functions with this code. It visits every object."""
        for each in gc.get_referrers(code):
            self.note(each)
        return self.noted(code)


def classes_of_first_argument(frame: FrameType) -> tuple[type, ...]:
    """The class of ``self`` or ``cls`` with its bases, one of which declares a running method."""
    code = frame.f_code
    owner: Any = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    return (owner if issubclass(type(owner), type) else type(owner)).__mro__[:-1]


def _captured(function: FunctionType) -> list[object]:
    return [contents_of_cell(each) for each in function.__closure__ or ()]
