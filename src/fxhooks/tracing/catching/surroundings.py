"""What each function of the model reaches outside the model: globals, closures and classes.

Those names are patched if they hold a function to catch, and otherwise watched and assumed.
"""

import dataclasses
import enum
import sys
import types
from collections.abc import Collection, Mapping

import torch

from fxhooks.runtime import structures
from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.assumptions.facts import GlobalFact
from fxhooks.tracing.catching.functions import Functions
from fxhooks.tracing.cpython import bytecode
from fxhooks.tracing.cpython.frames import Origin, origin_of, origin_of_class
from fxhooks.tracing.cpython.patching import Patcher
from fxhooks.tracing.examples.watcher import Entry, Watcher
from fxhooks.tracing.ledger import Ledger
from fxhooks.tracing.values.proxies import Value

_GLOBAL_DEPTH = 4


@dataclasses.dataclass
class Reach:
    """What one function reaches."""

    code: types.CodeType
    origin: Origin
    entries: list[Entry] = dataclasses.field(default_factory=list)
    variables: list[GlobalFact] = dataclasses.field(default_factory=list)


class Surroundings:
    def __init__(
        self,
        functions: Functions,
        builtins: Mapping[str, object],
        patcher: Patcher,
        watcher: Watcher,
        ledger: Ledger,
    ) -> None:
        self.functions = functions
        self.builtins = builtins
        self.patcher = patcher
        self.watcher = watcher
        self.ledger = ledger
        self._classes: dict[type, list[GlobalFact]] = {}

    def of_function(self, frame: types.FrameType, origin: Origin, is_local: bool) -> Reach:
        """Called once for each function, when it first runs."""
        code, namespace = frame.f_code, frame.f_globals
        reach, scan, home = Reach(code, origin), bytecode.scan(code), str(namespace.get("__name__"))
        if home.startswith(("torch.fx", "torch.overrides")):
            return reach
        # PyTorch's own functions ask for a type to decide whether to look for overrides.
        asks_type = origin > Origin.TORCH or "pytree" in home
        for name in scan.globals_read & frame.f_builtins.keys() - namespace.keys():
            original = frame.f_builtins[name]
            substitute = self.builtins.get(name) or self.functions.substitute(original)
            if substitute is not original and (asks_type or name != "type"):
                self.patcher.set_name(namespace, name, substitute)
        seen: set[int] = set()
        self._visit(reach, namespace, scan.globals_read, seen)
        for name in scan.imports:
            for module in filter(None, map(sys.modules.get, (name, name.partition(".")[0]))):
                self._visit(reach, vars(module), set(code.co_names), seen)
        if origin > Origin.TORCH:
            for name in scan.globals_written:
                reach.entries.append(self.watcher.watch_variable(namespace, name))
            for name in () if is_local else scan.nonlocal_writes:
                cells = [
                    each.__closure__[code.co_freevars.index(name)]
                    for each in self.functions.session.functions.with_code(code)
                ]
                reach.entries += [self.watcher.watch_cell(cell, name) for cell in cells]
        return reach

    def of_closure(self, frame: types.FrameType, origin: Origin) -> Reach:
        """Called at each call, since functions that share their code have cells of their own."""
        reach, variables = Reach(frame.f_code, origin), frame.f_locals
        for name in frame.f_code.co_freevars:
            value = variables.get(name)
            substitute = self.functions.substitute(value)
            if substitute is not value:
                self.patcher.set_free_variable(
                    frame,
                    self.functions.session.functions.closure_of(frame).__closure__[
                        frame.f_code.co_freevars.index(name)
                    ],
                    name,
                    substitute,
                )
            elif isinstance(value, types.ModuleType):
                self._visit(reach, {name: value}, {name}, set())
            elif name != "__class__" and not isinstance(value, (*structures.ATOMS, Value)):
                self._watch(reach, origin, {name: value}, name)
        return reach

    def _visit(
        self, reach: Reach, namespace: dict[str, object], names: set[str], seen: set[int]
    ) -> None:
        """Patch or watch what the function may reach through ``names``, also inside modules."""
        home = origin_of(str(namespace.get("__file__") or reach.code.co_filename))
        origin = min(reach.origin, home)
        is_builtin = namespace.get("__name__") in sys.builtin_module_names
        for name in names & namespace.keys():
            value = namespace[name]
            if isinstance(value, types.ModuleType):
                if id(value) not in seen:
                    seen.add(id(value))
                    self._visit(reach, vars(value), set(reach.code.co_names), seen)
            elif (substitute := self.functions.substitute(value)) is not value:
                self.patcher.set_name(namespace, name, substitute)
            elif value in self.functions.substitutes or is_builtin or name.startswith("__"):
                continue
            elif origin > Origin.TORCH:
                self._watch(reach, origin, namespace, name)

    def _watch(self, reach: Reach, origin: Origin, namespace: dict[str, object], name: str) -> None:
        value, watcher = namespace[name], self.watcher
        if isinstance(value, type) and origin_of_class(value) is Origin.USER:
            reach.entries.append(watcher.watch_namespace(value, f"the class {value.__name__}"))
            for key in set(reach.code.co_names) & vars(value).keys():
                reach.entries += watcher.watch(vars(value)[key], f"`{name}.{key}`")
            reach.variables += self._class_facts(value, reach.code.co_names)
        reach.entries += watcher.watch_function(value)
        if isinstance(value, structures.CODE):
            return
        reach.entries += watcher.watch(value, f"`{name}`", depth=_GLOBAL_DEPTH)
        if origin is not Origin.USER:
            return
        pattern: patterns.Pattern = patterns.Identical(value)
        if not (isinstance(value, torch.Tensor) or id(value) in watcher.modules):
            pattern = patterns.describe(value, watcher.tree.path_of)
        reach.variables.append(GlobalFact(namespace, name, pattern))

    def assume_class(self, cls: type, names: Collection[str] | None = None) -> None:
        for fact in self._class_facts(cls, names):
            self.ledger.assume_variable(fact)

    def _class_facts(self, cls: type, names: Collection[str] | None) -> list[GlobalFact]:
        """The settings that one of the user's classes holds, or those of them in ``names``."""
        for base in cls.__mro__[:-1]:
            if base not in self._classes:
                is_users = origin_of_class(base) is Origin.USER and not issubclass(base, enum.Enum)
                namespace: Mapping[str, object] = vars(base) if is_users else {}
                self._classes[base] = [
                    GlobalFact(namespace, name, patterns.describe(value, self.watcher.tree.path_of))
                    for name, value in namespace.items()
                    if name[0] != "_" and isinstance(value, (*structures.ATOMS, tuple, list, dict))
                ]
        facts = (fact for base in cls.__mro__[:-1] for fact in self._classes[base])
        return [fact for fact in facts if names is None or fact.name in names]
