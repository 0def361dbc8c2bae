"""Temporary changes to classes, namespaces and functions, all undone when a trace ends."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from fxhooks.assumptions.facts import GENERATED
from fxhooks.objects.patterns import MISSING

_HANDLER = "<handler>"
# The copies of functions that `redirect` has made. A search by code finds these too, even those of
# an earlier trace that are not yet collected, and must not take them for the model's functions.
COPIES: weakref.WeakSet[FunctionType] = weakref.WeakSet()


def assign(namespace: dict[str, object], name: str, value: object) -> None:
    """Set a variable, or delete it if ``value`` is ``MISSING``."""
    namespace[name] = value
    if value is MISSING:
        del namespace[name]


class Patcher:
    """Makes patches, and undoes them newest first.

    A patch is visible to all threads, so each replacement must pass through for the others.
    Patches of names can be suspended, since an import during the trace would copy them for good.
    """

    def __init__(self) -> None:
        stack = contextlib.ExitStack()
        self._on_undo, self.undo = stack.callback, stack.close
        # By namespace and name: that namespace, what the name first held, and the patch
        self._names: dict[tuple[int, str], tuple[dict[str, object], object, object]] = {}
        self._on_undo(self.suspend)

    def set_attribute(self, cls: type, name: str, value: object) -> None:
        undo = (setattr, cls, name, vars(cls)[name]) if name in vars(cls) else (delattr, cls, name)
        setattr(cls, name, value)
        self._on_undo(*undo)

    def set_name(self, namespace: dict[str, object], name: str, value: object) -> None:
        earlier = self._names.get((id(namespace), name))
        original = earlier[1] if earlier else namespace.get(name, MISSING)
        self._names[id(namespace), name] = namespace, original, value
        namespace[name] = value

    def set_free_variable(self, frame: FrameType, cell: CellType, name: str, value: object) -> None:
        """Change what a running closure, and others that share the variable, see under ``name``."""
        self._on_undo(setattr, cell, "cell_contents", cell.cell_contents)
        cell.cell_contents = frame.f_locals[name] = value  # Python may write f_locals to the cells

    def suspend(self) -> None:
        """Put back every name, so that a module that is being imported copies no patch."""
        for (_, name), (namespace, original, patch) in self._names.items():
            if namespace.get(name) is patch:
                assign(namespace, name, original)

    def resume(self) -> None:
        for (_, name), (namespace, _, patch) in self._names.items():
            namespace[name] = patch

    def redirect(self, function: Any, make_handler: Callable[[FunctionType], object]) -> None:
        """Send the calls of a Python function elsewhere, however its callers got hold of it.

        ``make_handler`` is given a function that does what the original did.
        """
        code, defaults, cells = function.__code__, function.__defaults__, function.__closure__
        original = FunctionType(code, function.__globals__, function.__name__, defaults, cells)
        original.__kwdefaults__ = function.__kwdefaults__
        COPIES.add(original)
        # The collector cannot see into code, so a cycle through its constants would never be freed.
        handler = [make_handler(original)]
        self._on_undo(handler.__setitem__, 0, original)
        trampoline = _trampoline(len(code.co_freevars))
        constants = tuple(handler if each == _HANDLER else each for each in trampoline.co_consts)
        self._on_undo(setattr, function, "__code__", code)
        function.__code__ = trampoline.replace(co_consts=constants, co_name=code.co_name)


@functools.cache
def _trampoline(cell_count: int) -> CodeType:
    """Code that calls one of its constants. It must have as many cells as the code it replaces."""
    cells = "".join(f"cell{index}, " for index in range(cell_count))
    call = f"(handler := {_HANDLER!r}, {cells})[0][0](*args, **kwargs)"  # := stops constant folding
    source = f"lambda {cells}: lambda *args, **kwargs: {call}"
    return eval(compile(source, GENERATED, "eval"))(*range(cell_count)).__code__
