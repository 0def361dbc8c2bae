"""What each function of the model reaches outside the model: globals, closures and classes.

A name that holds something to catch is patched. What it holds is watched for writes, and assumed.
"""

import sys
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from fxhooks.assumptions.facts import ORIGINAL, AttributesOf
from fxhooks.objects import structures
from fxhooks.objects.patterns import MISSING, PRESENT, AbsentOr, Equal
from fxhooks.tracing.catching.builtins import Builtins
from fxhooks.tracing.catching.functions import Functions
from fxhooks.tracing.catching.variables import Reach, Variables
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.cpython.frames import Origin
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.examples.watcher import ModuleVariable
from fxhooks.tracing.session import SessionClient

# The modules of PyTorch whose globals are neither assumed nor watched. A graph must also fit inside
# a compiler, which changes them, and no trace can undo that a device was initialised.
_NOT_SETTINGS = ("torch.compiler", "torch._", "torch.jit", "torch.cuda")


class Surroundings(SessionClient):
    """Prepares the globals and the closure of each function, when that function first starts.

    The bytecode tells which names the function reads and writes. A name that holds a function
    with a rule gets its substitute, and one that holds a Python module gets a *view* that reports
    each attribute read. The module itself stays as it is.

    A class such as ``int`` has a stand-in too, but ``type(n) is int`` must find the real class. So
    its name is swapped round each call, by ``on_start`` and ``on_end``: a function gets the
    stand-in only if it does nothing but call it.
    """

    def __init__(self, functions: Functions) -> None:
        super().__init__(functions.session)
        self.functions, self.substitutes = functions, functions.substitutes
        self.variables = Variables(self.substitutes)
        self._builtins = Builtins(functions.recorder, self.variables).by_name()
        self._views: dict[int, ModuleType] = {}
        self._read: dict[tuple[int, str, int], tuple[object, Reach]] = {}
        self._closures: dict[FunctionType, Reach] = {}
        self._classes: dict[int, dict[str, type]] = {}  # those with a stand-in, by the id of code
        self._swapped: dict[FrameType, dict[str, object]] = {}

    def substitute(self, value: object) -> object:
        if not isinstance(value, ModuleType) or value in self.substitutes:
            return self.functions.substitute(value)
        if id(value) not in self._views:
            self._views[id(value)] = self.substitutes.note(self._view_of(value), value)
        return self._views[id(value)]

    def of_function(self, frame: FrameType, origin: Origin) -> Reach:
        """Patch the globals of a function of the model or of PyTorch, and say what it reaches."""
        code, namespace = frame.f_code, frame.f_globals
        reach, scan, home = Reach(), bytecode.scan(code), str(namespace.get("__name__"))
        if origin < Origin.TORCH or home.startswith(("torch.fx", "torch.overrides")):
            return reach
        for name in sorted(scan.globals_read):
            builtin = frame.f_builtins.get(name)
            value = self.substitutes.original(namespace.get(name, builtin))
            self._patch_global(frame, name, value)
            if origin > Origin.TORCH and value is builtin:  # a global may hide it later
                reach.assume(namespace, name, AbsentOr(value))
                reach.note_if_unwatchable(name, value, code)
            elif origin > Origin.TORCH:
                self.variables.add(reach, namespace, name, origin, code)
        for name in scan.imports:  # a local import skips any view, so the module is patched
            for module in filter(None, map(sys.modules.get, (name, name.partition(".")[0]))):
                self._patch_imported(reach, module, frame, set())
        written = scan.globals_written
        if origin > Origin.TORCH:
            self.variables.add_method(reach, frame)
        else:  # of PyTorch's globals, only the settings count
            named = set() if home.startswith(_NOT_SETTINGS) else scan.globals_read | written
            for name in sorted(named & namespace.keys()):
                _assume_settings(reach, namespace, name, code)
            written = {name for name in written & named if _is_a_setting(namespace.get(name))}
        reach.entries += [self.watcher.watch_variable(namespace, name) for name in written]
        return reach

    def _patch_global(self, frame: FrameType, name: str, value: Any) -> None:
        code, namespace, is_models = frame.f_code, frame.f_globals, frames.is_the_models(frame)
        if is_models and self.functions.stand_in(value):
            self._classes.setdefault(id(code), {})[name] = value
            return
        if value is frame.f_builtins.get(name) and name in self._builtins:
            # PyTorch's own functions ask for a type to decide whether to look for overrides.
            is_wanted = name not in ("type", "id") or "pytree" in str(namespace.get("__name__"))
            substitute = self._builtins[name]
        else:  # a view would only slow PyTorch's functions down, unless they call one with a rule
            calls_a_rule = not self.functions.names.isdisjoint(code.co_names)
            is_wanted = calls_a_rule or not isinstance(value, ModuleType)
            substitute = self.substitute(value)
        if (is_models or is_wanted) and substitute is not value:
            self.session.patcher.set_name(namespace, name, substitute)

    def _patch_imported(
        self, reach: Reach, module: ModuleType, frame: FrameType, seen: set[int]
    ) -> None:
        code, namespace, origin = frame.f_code, vars(module), frames.origin_of_module(module)
        seen.add(id(module))
        for name in sorted(namespace.keys() & set(code.co_names)):
            value = self.substitutes.original(namespace[name])
            if isinstance(value, ModuleType):
                if id(value) not in seen:
                    self._patch_imported(reach, value, frame, seen)
                continue
            if (substitute := self.functions.substitute(value)) is not value:
                self.session.patcher.set_name(namespace, name, substitute)
            elif callable(value) and frames.is_the_models(frame):
                reach.note_if_unwatchable(name, value, code)
            if origin > Origin.TORCH:
                self.variables.add(reach, namespace, name, origin, code)
                if name in bytecode.scan(code).stored:
                    reach.entries.append(self.watcher.watch_variable(namespace, name))

    def of_closure(self, frame: FrameType, origin: Origin) -> Reach:
        """Patch the cells of the running closure, and say what they reach.

        This is asked at each call, since closures that share their code have cells of their own.
        """
        code, function = frame.f_code, self.session.functions.closure_of(frame)
        if function is None:  # after `gc.freeze()`, a search finds nothing
            is_method = code.co_freevars == ("__class__",)
            return Reach(not_understood={} if is_method else {"__closure__": code})
        if function in self._closures:
            return self._closures[function]
        reach = self._closures[function] = Reach()
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            value = self.substitutes.original(frame.f_locals.get(name, MISSING))
            if name == "__class__" or value is MISSING:
                continue
            self.variables.add(reach, AttributesOf(cell, name), "cell_contents", origin, code)
            if name in bytecode.scan(code).nonlocal_writes:
                reach.entries.append(self.watcher.watch_cell(cell, name))
            elif (substitute := self.substitute(value)) is not value:
                self.session.patcher.set_free_variable(frame, cell, name, substitute)
        return reach

    def on_start(self, frame: FrameType, phase: Phase) -> None:
        for name, cls in self._classes.get(id(frame.f_code), {}).items():
            is_a_value = name in bytecode.scan(frame.f_code).globals_as_values
            wanted = (
                cls if is_a_value or phase is Phase.EVALUATING else self.functions.stand_in(cls)
            )
            current = frame.f_globals.get(name, cls)
            if wanted is not current and self.substitutes.original(current) is cls:
                self._swapped.setdefault(frame, {})[name] = current
                self.session.patcher.set_name(frame.f_globals, name, wanted)

    def on_end(self, frame: FrameType) -> None:
        for name, previous in self._swapped.pop(frame, {}).items():
            self.session.patcher.set_name(frame.f_globals, name, previous)

    # Views of Python modules

    def _view_of(self, module: ModuleType) -> ModuleType:
        """A stand-in that reports each read and write. For other threads it acts as the module."""
        session, read, before_write = self.session, self._read_from, self._before_write

        class View(ModuleType):
            def __getattribute__(self, name: str) -> object:
                phase = session.current_phase()
                if phase is Phase.PAUSED or name.startswith("__") or name == ORIGINAL:
                    return module if name == ORIGINAL else getattr(module, name)
                return session.quietly(read, module, name, frames.running_frame(), phase)

            def __setattr__(self, name: str, value: object) -> None:
                if session.current_phase() is not Phase.PAUSED:
                    session.quietly(before_write, module, name)
                setattr(module, name, value)

        return View(module.__name__)

    def _read_from(self, module: ModuleType, name: str, frame: FrameType, phase: Phase) -> object:
        code, is_models = frame.f_code, frames.is_the_models(frame)
        value = self.substitutes.original(getattr(module, name, MISSING))
        if is_models:
            key = id(module), name, id(code)
            if key not in self._read or self._read[key][0] is not value:
                self._read[key] = value, self._of_attribute(module, name, code)
            self.variables.use(self._read[key][1], phase)
        if value is MISSING:  # which has now been assumed
            return getattr(module, name)
        if isinstance(value, ModuleType) or bytecode.scan(code).is_callee(frame.f_lasti):
            return (is_models and self.functions.stand_in(value)) or self.substitute(value)
        return self.substitute(value) if is_models and phase is Phase.TRACING else value

    def _of_attribute(self, module: ModuleType, name: str, code: CodeType) -> Reach:
        reach, origin = Reach(), frames.origin_of_module(module)
        namespace = vars(module) if name in vars(module) else AttributesOf(module, name)
        self.variables.add(reach, namespace, name, origin, code, ModuleVariable(module, name))
        # `sys.modules` is too large to assume whole, so only the keys that the code names are.
        if namespace.get(name) is sys.modules:
            for key in (each for each in code.co_consts if isinstance(each, str)):
                reach.assume(sys.modules, key, PRESENT if sys.modules.get(key) else AbsentOr(None))
        return reach

    def _before_write(self, module: ModuleType, name: str) -> None:
        entry = self.watcher.watch_variable(vars(module), name)
        self.session.watch([entry])
        self.watcher.note_reached([entry])


def _assume_settings(reach: Reach, namespace: dict[str, object], name: str, code: CodeType) -> None:
    """Assume a global of PyTorch's that ``code`` names, if it is a setting.

    ``forward_ad._current_level`` is one. Or the global may be an object that holds one behind a
    property, as ``_world`` holds the default process group.
    """
    value = namespace[name]
    if _is_a_setting(value):
        reach.assume(namespace, name, Equal(value))
    elif structures.storage_of(value) is object:
        for key, each in structures.attributes_of(value).items():
            if key.lstrip("_") in code.co_names and _is_a_setting(each):
                reach.assume(AttributesOf(value, f"{name}.{key}"), key, Equal(each))


def _is_a_setting(value: object) -> bool:
    is_group = type(value).__name__ == "ProcessGroup"
    return is_group or isinstance(value, bool | int | float | str | None)
