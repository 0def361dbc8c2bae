"""What each function of the model reaches outside the model: globals, closures and classes.

A name that holds something to catch is patched. What it holds is watched for writes, and assumed.
"""

import dataclasses
import sys
import types
from collections.abc import Mapping

from fxhooks.assumptions.facts import AttributesOf, GlobalFact
from fxhooks.objects import structures
from fxhooks.objects.patterns import MISSING, PRESENT, AbsentOr, Equal
from fxhooks.tracing.catching import views
from fxhooks.tracing.catching.functions import Functions
from fxhooks.tracing.catching.variables import Reach, Variables
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.cpython.frames import Origin, origin_of
from fxhooks.tracing.cpython.patching import Patcher
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.examples.watcher import ModuleVariable

# A graph is also for use inside a compiler, and no trace can undo that a device was initialised.
_NOT_SETTINGS = ("torch.compiler", "torch._", "torch.jit", "torch.cuda")


@dataclasses.dataclass
class Globals:
    """What was found when a function first ran."""

    reach: Reach
    # Classes such as `int`, by name. A stand-in is there only while code runs that just calls it.
    classes: dict[str, type] = dataclasses.field(default_factory=dict)


class Surroundings:
    """Prepares the globals and the closure of each function, when that function first starts.

    The bytecode tells which names the function reads and writes. A name that holds a function
    with a rule gets its substitute, and one that holds a Python module gets a view that reports
    each attribute read. Every patch goes through the ``Patcher``, except the stand-ins for classes
    such as ``int``: those are swapped in and out round each call, in ``on_start`` and ``on_end``.
    """

    def __init__(
        self,
        functions: Functions,
        variables: Variables,
        builtins: Mapping[str, object],
        patcher: Patcher,
    ) -> None:
        self.session = functions.session
        self.substitutes = functions.substitutes
        self.watcher = variables.watcher
        self.functions = functions
        self.variables = variables
        self.builtins = builtins
        self.patcher = patcher
        self._views: dict[int, types.ModuleType] = {}
        self._read: dict[tuple[int, str, int], tuple[object, Reach]] = {}
        self._closures: dict[types.FunctionType, Reach] = {}
        self._swapped: list[tuple[types.FrameType, dict[str, object], str, object]] = []

    def substitute(self, value: object) -> object:
        if not isinstance(value, types.ModuleType) or value in self.substitutes:
            return self.functions.substitute(value)
        if id(value) not in self._views:
            view = views.module_view(value, self.session, self._read_from, self._before_write)
            self._views[id(value)] = self.substitutes.note(view, value)
        return self._views[id(value)]

    def of_function(self, frame: types.FrameType, origin: Origin) -> Globals:
        code, namespace = frame.f_code, frame.f_globals
        found, scan, home = Globals(Reach()), bytecode.scan(code), str(namespace.get("__name__"))
        if home.startswith(("torch.fx", "torch.overrides")):
            return found
        is_models = origin > Origin.TORCH
        calls_a_rule = not self.functions.names.isdisjoint(code.co_names)
        for name in sorted(scan.globals_read):
            current = namespace.get(name, frame.f_builtins.get(name))
            value = self.substitutes.original(current)
            substitute = value
            if is_models or calls_a_rule or not isinstance(value, types.ModuleType):
                substitute = self.substitute(value)
            # PyTorch's own functions ask for a type to decide whether to look for overrides.
            if value is frame.f_builtins.get(name) and name in self.builtins:
                is_wanted = is_models or name not in ("type", "id") or "pytree" in home
                substitute = self.builtins[name] if is_wanted else value
            if is_models and isinstance(value, type) and self.functions.stand_in(value):
                found.classes[name] = value
            elif substitute is not value and substitute is not current:
                self.patcher.set_name(namespace, name, substitute)
            if is_models and name in namespace and value is not frame.f_builtins.get(name):
                self.variables.add(found.reach, namespace, name, origin, code)
            elif is_models:  # a global of that name may be defined later
                found.reach.facts.append(GlobalFact(namespace, name, AbsentOr(value), True))
                if substitute is value:
                    self.variables.note_if_foreign(found.reach, name, value, code)
            elif name in namespace and not home.startswith(_NOT_SETTINGS):
                found.reach.facts += _settings_in(namespace, name, code)
        for name in scan.imports:  # no view can come between, so the module itself is patched
            for module in filter(None, map(sys.modules.get, (name, name.partition(".")[0]))):
                self._patch_imported(found.reach, module, code, set())
        if is_models:
            self.variables.add_method(found.reach, frame)
        for name in scan.globals_written:
            if is_models or (
                _is_a_setting(namespace.get(name)) and not home.startswith(_NOT_SETTINGS)
            ):
                found.reach.entries.append(self.watcher.watch_variable(namespace, name))
                if not is_models and name in namespace:  # a write of the same value is not seen
                    found.reach.facts += _settings_in(namespace, name, code)
        return found

    def _patch_imported(
        self, reach: Reach, module: types.ModuleType, code: types.CodeType, seen: set[int]
    ) -> None:
        namespace = vars(module)
        seen.add(id(module))
        for name in sorted(namespace.keys() & set(code.co_names)):
            value = self.substitutes.original(namespace[name])
            if isinstance(value, types.ModuleType):
                if id(value) not in seen:
                    self._patch_imported(reach, value, code, seen)
                continue
            if (substitute := self.functions.substitute(value)) is not value:
                self.patcher.set_name(namespace, name, substitute)
            elif callable(value) and origin_of(code.co_filename) > Origin.TORCH:
                self.variables.note_if_foreign(reach, name, value, code)
            if (origin := frames.origin_of_module(module)) > Origin.TORCH:
                self.variables.add(reach, namespace, name, origin, code)
                if name in bytecode.scan(code).stored:
                    reach.entries.append(self.watcher.watch_variable(namespace, name))

    def of_closure(self, frame: types.FrameType, origin: Origin) -> Reach:
        """Called at each call, since functions that share their code have cells of their own."""
        code, function = frame.f_code, self.session.functions.closure_of(frame)
        if function is None:  # after `gc.freeze()`, a search finds nothing
            is_method = code.co_freevars == ("__class__",)
            return Reach(not_understood=[] if is_method else [("its closure", code)])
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
                self.patcher.set_free_variable(frame, cell, name, substitute)
        return reach

    def _read_from(
        self, module: types.ModuleType, name: str, frame: types.FrameType, phase: Phase
    ) -> object:
        value = self.substitutes.original(getattr(module, name, MISSING))
        is_models = origin_of(frame.f_code.co_filename) > Origin.TORCH
        if is_models:
            key = id(module), name, id(frame.f_code)
            known = self._read.get(key)
            if known is None or known[0] is not value:
                known = self._read[key] = value, Reach()
                namespace = vars(module) if name in vars(module) else AttributesOf(module, name)
                origin, source = frames.origin_of_module(module), ModuleVariable(module, name)
                self.variables.add(known[1], namespace, name, origin, frame.f_code, source)
            self.variables.use(known[1], phase)
        if (
            is_models and value is sys.modules
        ):  # too large to assume, but for the keys that it names
            keys = [each for each in frame.f_code.co_consts if isinstance(each, str)]
            found = [
                GlobalFact(sys.modules, k, PRESENT if sys.modules.get(k) else AbsentOr(None), True)
                for k in keys
            ]
            self.variables.use(Reach(facts=found), phase)
        if value is MISSING:  # which has now been assumed
            return getattr(module, name)
        if isinstance(value, types.ModuleType):
            return self.substitute(value)
        if bytecode.scan(frame.f_code).is_callee(frame.f_lasti):
            stand_in = isinstance(value, type) and is_models and self.functions.stand_in(value)
            return stand_in or self.substitute(value)
        return self.substitute(value) if is_models and phase is Phase.TRACING else value

    def _before_write(self, module: types.ModuleType, name: str) -> None:
        entry = self.watcher.watch_variable(vars(module), name)
        self.session.watch([entry])
        self.watcher.note_reached([entry])

    def on_start(self, frame: types.FrameType, found: Globals, phase: Phase) -> None:
        namespace, as_values = frame.f_globals, bytecode.scan(frame.f_code).used_as_values
        for name, cls in found.classes.items():
            is_safe = phase is Phase.TRACING and name not in as_values
            wanted, current = (
                self.functions.stand_in(cls) if is_safe else cls,
                namespace.get(name, cls),
            )
            if wanted is not current and self.substitutes.original(current) is cls:
                self._swapped.append((frame, namespace, name, namespace.get(name, MISSING)))
                namespace[name] = wanted

    def on_end(self, frame: types.FrameType) -> None:
        while self._swapped and self._swapped[-1][0] is frame:
            self._swap_back()

    def forget_unwound_frames(self) -> None:
        running = set(frames.all_running()) if self._swapped else set()
        while self._swapped and self._swapped[-1][0] not in running:
            self._swap_back()

    def _swap_back(self) -> None:
        _, namespace, name, previous = self._swapped.pop()
        namespace[name] = previous
        if previous is MISSING:
            del namespace[name]


def _settings_in(namespace: dict[str, object], name: str, code: types.CodeType) -> list[GlobalFact]:
    """What to assume of a global of PyTorch's that ``code`` reads.

    It may be a setting, as ``forward_ad._current_level`` is. Or it may be an object that holds
    one behind a property, as ``_world`` holds the default process group.
    """
    value = namespace[name]
    if _is_a_setting(value):
        return [GlobalFact(namespace, name, Equal(value), True)]
    held = structures.attributes_of(value) if structures.storage_of(value) is object else {}
    return [
        GlobalFact(AttributesOf(value, f"{name}.{key}"), key, Equal(each), True)
        for key, each in held.items()
        if key.lstrip("_") in code.co_names and _is_a_setting(each)
    ]


def _is_a_setting(value: object) -> bool:
    is_group = type(value).__name__ == "ProcessGroup"
    return is_group or isinstance(value, bool | int | float | str | None)
