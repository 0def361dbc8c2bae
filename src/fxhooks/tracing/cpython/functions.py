"""From a running frame to its function, which Python keeps no way back to."""

import gc
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, MethodType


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

    def note(self, value: object) -> None:
        """Remember a function that the model may call, and those that it decorates."""
        is_bound = type(value) in (MethodType, staticmethod, classmethod)
        function = getattr(value, "__func__", None) if is_bound else value
        while isinstance(function, FunctionType):
            known = self._functions.setdefault(id(function.__code__), [])
            if function in known:
                return
            known.append(function)
            for _, held in _captured(function, function.__code__):  # a decorator's, without wraps
                self.note(held)
            function = vars(function).get("__wrapped__")

    def meet(self, frame: FrameType) -> None:
        """Called when some code first runs."""
        code = frame.f_code
        self._local.update((id(e), e) for e in code.co_consts if isinstance(e, CodeType))
        self.note(frame.f_globals.get(code.co_name))
        for cls in classes_of_first_argument(frame):
            self.note(vars(cls).get(code.co_name))
            self.note(vars(cls).get("forward"))  # its code may have another name

    def noted(self, code: CodeType) -> list[FunctionType]:
        return self._functions.get(id(code), [])

    def with_code(self, code: CodeType) -> list[FunctionType]:
        return self._functions.get(id(code)) or self._search(code)

    def closure_of(self, frame: FrameType) -> FunctionType | None:
        """The function that is running, among those that share its code."""
        code, variables = frame.f_code, frame.f_locals

        def fits(function: FunctionType) -> bool:
            return all(variables.get(name) is value for name, value in _captured(function, code))

        found = next(filter(fits, self._functions.get(id(code), ())), None)
        return found or next(filter(fits, self._search(code)), None)

    def _search(self, code: CodeType) -> list[FunctionType]:
        """The slow way, through every object of the process."""
        for each in gc.get_referrers(code):
            if isinstance(each, FunctionType):
                self.note(each)
        return self._functions.get(id(code), [])


def classes_of_first_argument(frame: FrameType) -> tuple[type, ...]:
    """Where the running function is declared, if it is a method."""
    code = frame.f_code
    if not code.co_argcount:
        return ()
    owner = frame.f_locals.get(code.co_varnames[0])
    return (owner if issubclass(type(owner), type) else type(owner)).__mro__[:-1]  # type: ignore[union-attr]


def _captured(function: FunctionType, code: CodeType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=False):
        try:
            yield name, cell.cell_contents
        except ValueError:  # it has no value yet
            continue
