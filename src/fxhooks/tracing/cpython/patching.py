"""Temporary changes to classes, namespaces and functions, all undone when a trace ends."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from fxhooks.assumptions.facts import GENERATED
from fxhooks.objects.patterns import MISSING

_HANDLER = "<handler>"
# The functions that `redirect` has made. Those of an earlier trace may await the collector.
COPIES: weakref.WeakSet[types.FunctionType] = weakref.WeakSet()


class Patcher:
    """Makes patches, and undoes them newest first.

    A patch is visible to all threads, so each replacement must pass through for the others.
    Patches of names can be suspended, since an import during the trace would copy them for good.
    """

    def __init__(self) -> None:
        stack = self._stack = contextlib.ExitStack()
        self._names: list[tuple[dict[str, object], str, object, object]] = []
        stack.callback(self.suspend)

    def undo(self) -> None:
        self._stack.close()

    def set_attribute(self, cls: type, name: str, value: object) -> None:
        if name in vars(cls):
            self._stack.callback(setattr, cls, name, vars(cls)[name])
        else:
            self._stack.callback(_delete_if_set, cls, name)
        setattr(cls, name, value)

    def set_name(self, namespace: dict[str, object], name: str, value: object) -> None:
        self._names.append((namespace, name, namespace.get(name, MISSING), value))
        namespace[name] = value

    def set_free_variable(
        self, frame: types.FrameType, cell: types.CellType, name: str, value: object
    ) -> None:
        """Change what a running closure, and others that share the variable, see under ``name``."""
        self._stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
        cell.cell_contents = value
        frame.f_locals[name] = value  # Python may write these back to the cells

    def suspend(self) -> None:
        """Put back every name, so that a module that is being imported copies no patch."""
        for namespace, name, original, patch in reversed(self._names):
            if namespace.get(name) is patch:
                namespace[name] = original
                if original is MISSING:
                    del namespace[name]

    def resume(self) -> None:
        for namespace, name, _, patch in self._names:
            namespace[name] = patch

    def redirect(
        self, function: types.FunctionType, make_handler: Callable[[types.FunctionType], object]
    ) -> None:
        """Send the calls of a Python function elsewhere, however its callers got hold of it.

        ``make_handler`` is given a function that does what the original did.
        """
        code = function.__code__
        original = types.FunctionType(
            code,
            function.__globals__,
            function.__name__,
            function.__defaults__,
            function.__closure__,
        )
        original.__kwdefaults__ = function.__kwdefaults__
        COPIES.add(original)
        # The collector cannot see into code, so a cycle through its constants would never be freed.
        handler = [make_handler(original)]
        self._stack.callback(handler.__setitem__, 0, original)
        trampoline = _trampoline(len(code.co_freevars))
        constants = tuple(handler if each == _HANDLER else each for each in trampoline.co_consts)
        self._stack.callback(setattr, function, "__code__", code)
        function.__code__ = trampoline.replace(co_consts=constants, co_name=code.co_name)


def _delete_if_set(cls: type, name: str) -> None:
    if name in vars(cls):
        delattr(cls, name)


@functools.cache
def _trampoline(cell_count: int) -> types.CodeType:
    """Code that calls one of its constants. It must have as many cells as the code it replaces."""
    cells = "".join(f"cell{index}, " for index in range(cell_count))
    source = (
        f"def outer({cells}):\n"
        "    def trampoline(*args, **kwargs):\n"
        f"        handler, _ = {_HANDLER!r}, [{cells}]\n"
        "        return handler[0](*args, **kwargs)\n"
        "    return trampoline\n"
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, GENERATED, "exec"), namespace)
    return namespace["outer"](*range(cell_count)).__code__
