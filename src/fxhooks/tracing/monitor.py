"""A profile function that sees each function of the model start and end.

That is how the tracer finds, in any file, the names to patch, the state to watch, and the calls and
tests that never reach a proxy.
"""

import enum
import gc
import os
import random
import re
import sys
import time
import types
from typing import TYPE_CHECKING, Any

import torch

from fxhooks.runtime import structures
from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.assumptions.facts import ENVIRONMENT, AmbientFact, GlobalFact
from fxhooks.tracing import bytecode
from fxhooks.tracing.interception import is_autograd_apply
from fxhooks.tracing.locations import Origin, origin_of, origin_of_class
from fxhooks.tracing.proxies import Value
from fxhooks.tracing.session import Phase
from fxhooks.tracing.state import Entry, Source

if TYPE_CHECKING:
    from fxhooks.tracing.run import Trace

_CLOCKS = {id(each) for name, each in vars(time).items() if re.match("time|perf|mono|proc", name)}
_SETTERS = re.compile(r"(?!.*torch_function)(_?set_|.*_push_)")
_SEEDERS = ("manual_seed", "seed", "set_state", "set_offset")
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)
_READ_ENVIRONMENT = type(os.environ).__getitem__.__code__
_CLASS_OF_SELF = frozenset(("type", "__class__"))
_GLOBAL_DEPTH = 4


class _Function:
    """What was found about one code object in this trace."""

    def __init__(self, code: types.CodeType, origin: Origin) -> None:
        self.code = code
        self.origin = origin
        self.scan = bytecode.scan(code) if origin >= Origin.TORCH else None
        self.entries: list[Entry] = []
        self.variables: list[GlobalFact] = []


class Monitor:
    def __init__(self, trace: "Trace") -> None:
        self.trace = trace
        self.session = trace.session
        self._functions: dict[int, _Function] = {}
        self._classes: dict[type, list[GlobalFact]] = {}
        self._local: set[int] = set()
        self._import: tuple[types.FrameType, Phase] | None = None

    def is_local(self, code: types.CodeType) -> bool:
        """Whether functions with this code are made while the model runs."""
        return id(code) in self._local

    def observe(self, frame: types.FrameType, event: str, arg: Any) -> None:
        session = self.session
        phase = session.phase
        if phase is Phase.PAUSED:
            if self._import is not None and event == "return" and frame is self._import[0]:
                self.trace.patcher.resume()
                session.phase, self._import = self._import[1], None
            return
        function = self._functions.get(id(frame.f_code))
        if event == "c_return" or (function is not None and function.origin is Origin.FXHOOKS):
            return
        session.phase = Phase.PAUSED
        try:
            if event == "call":
                self._on_call(frame, function or self._meet(frame), phase)
            elif event == "c_call":
                self._on_builtin(arg, phase)
            elif event == "return" and function is not None and phase is Phase.TRACING:
                session.frame.recovering.pop(frame, None)
                self._check_locals(frame, function)
        except Exception as error:  # raising would switch the profile function off
            session.flag(f"the tracer could not follow it ({type(error).__name__}: {error})")
        finally:
            if self._import is None:
                session.phase = phase

    def _meet(self, frame: types.FrameType) -> _Function:
        code = frame.f_code
        function = self._functions[id(code)] = _Function(code, origin_of(code.co_filename))
        if function.origin is not Origin.FXHOOKS:
            self._local.update(
                id(each) for each in code.co_consts if isinstance(each, types.CodeType)
            )
        scan, namespace = function.scan, frame.f_globals
        if scan is None or str(namespace.get("__name__")).startswith(
            ("torch.fx", "torch.overrides")
        ):
            return function
        # PyTorch's own functions ask for a type to decide whether to look for overrides.
        asks_type = function.origin > Origin.TORCH or "pytree" in str(namespace.get("__name__"))
        names = scan.globals_read if asks_type else scan.globals_read - {"type"}
        self.trace.interception.add_builtins(namespace, names)
        seen: set[int] = set()
        self._visit(function, namespace, scan.globals_read, seen)
        for name in scan.imports:
            for module in filter(None, map(sys.modules.get, (name, name.partition(".")[0]))):
                self._visit(function, vars(module), set(code.co_names), seen)
        if function.origin > Origin.TORCH:
            watcher = self.trace.watcher
            function.entries += [watcher.watch_variable(namespace, n) for n in scan.globals_written]
            if scan.nonlocal_writes and not self.is_local(code):
                for name in scan.nonlocal_writes:
                    function.entries += [watcher.watch_cell(c, name) for c in _cells(code, name)]
        return function

    def _visit(
        self, function: _Function, namespace: dict[str, Any], names: set[str], seen: set[int]
    ) -> None:
        """Patch or watch what the function may reach through ``names``, also inside modules."""
        origin = min(
            function.origin, origin_of(str(namespace.get("__file__") or function.code.co_filename))
        )
        for name in names & namespace.keys():
            value = namespace[name]
            if isinstance(value, types.ModuleType):
                if id(value) not in seen:
                    seen.add(id(value))
                    self._visit(function, vars(value), set(function.code.co_names), seen)
            elif not self.trace.interception.replace(namespace, name) and origin > Origin.TORCH:
                is_builtin = namespace.get("__name__") in sys.builtin_module_names
                if not is_builtin and not name.startswith("__"):
                    self._watch(function, origin, namespace, name)

    def _watch(
        self, function: _Function, origin: Origin, namespace: dict[str, Any], name: str
    ) -> None:
        value, watcher = namespace[name], self.trace.watcher
        if isinstance(value, type) and origin_of_class(value) is Origin.USER:
            function.entries.append(watcher.watch_namespace(value, f"the class {value.__name__}"))
            for key in set(function.code.co_names) & vars(value).keys():
                member = vars(value)[key]
                function.entries += watcher.watch(Source(member, "constant"), f"`{name}.{key}`")
            function.variables += self._class_facts(value, function.code.co_names)
        function.entries += watcher.watch_function(value)
        if isinstance(value, _CODE):
            return
        function.entries += watcher.watch(Source(value, "constant"), f"`{name}`", _GLOBAL_DEPTH)
        if origin is Origin.USER:
            is_handle = isinstance(value, torch.Tensor) or id(value) in watcher.modules
            pattern = (
                patterns.Identical(value)
                if is_handle
                else patterns.describe(value, self.trace.tree.path_of)
            )
            function.variables.append(GlobalFact(namespace, name, pattern))

    def assume_class(self, cls: type, names: Any = None) -> None:
        for fact in self._class_facts(cls, names):
            self.session.variables.setdefault(_key(fact), fact)

    def _class_facts(self, cls: type, names: Any) -> list[GlobalFact]:
        """The settings that one of the user's classes holds, or those of them in ``names``."""
        for base in cls.__mro__[:-1]:
            if base not in self._classes:
                is_users = origin_of_class(base) is Origin.USER and not issubclass(base, enum.Enum)
                namespace: Any = vars(base) if is_users else {}
                self._classes[base] = [
                    GlobalFact(namespace, name, patterns.describe(value, self.trace.tree.path_of))
                    for name, value in namespace.items()
                    if name[0] != "_" and isinstance(value, (*structures.ATOMS, tuple, list, dict))
                ]
        facts = (fact for base in cls.__mro__[:-1] for fact in self._classes[base])
        return [fact for fact in facts if names is None or fact.name in names]

    def _on_call(self, frame: types.FrameType, function: _Function, phase: Phase) -> None:
        code = frame.f_code
        if function.origin is Origin.PYTHON:
            if (
                code.co_name == "_find_and_load"
            ):  # what a module does on import is no part of forward
                self.trace.patcher.suspend()
                self._import = frame, phase
            elif code.co_name == "dispatch" and frame.f_locals.get("cls") is Value:
                self.session.flag("it dispatches on the class of a value")
            elif code is _READ_ENVIRONMENT and phase is Phase.TRACING:
                key = frame.f_locals["key"]
                setting = AmbientFact(ENVIRONMENT, (key,), os.environ.get(key))
                self.session.ambient.setdefault(setting[:2], setting)
            return
        found = [function]
        if code.co_freevars and function.origin > Origin.TORCH and not self.is_local(code):
            found.append(self._closure(frame, function))
        if phase is Phase.TRACING:
            for each in found:
                self.session.frame.watch(each.entries)
                for fact in each.variables:
                    self.session.variables.setdefault(_key(fact), fact)
            if function.scan and function.scan.recovering and function.origin > Origin.TORCH:
                self.session.frame.recovering[frame] = function.scan.recovering
            if function.origin is Origin.USER and not _CLASS_OF_SELF.isdisjoint(code.co_names):
                owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
                self.assume_class(type(owner), code.co_names)
            self._check_locals(frame, function)

    def _closure(self, frame: types.FrameType, function: _Function) -> _Function:
        found, variables = _Function(function.code, function.origin), frame.f_locals
        for name in function.code.co_freevars:
            value = variables.get(name)
            patch = self.trace.interception.substitute(value)
            if patch is not value:
                for cell in _cells(function.code, name):
                    if cell.cell_contents is value:
                        self.trace.patcher.set_cell(cell, patch)
                variables[name] = patch  # Python may write these back to the cells
            elif isinstance(value, types.ModuleType):
                self._visit(found, {name: value}, {name}, set())
            elif name != "__class__" and not isinstance(value, (*structures.ATOMS, Value)):
                self._watch(found, function.origin, {name: value}, name)
        return found

    def _check_locals(self, frame: types.FrameType, function: _Function) -> None:
        """Catch ``is``, ``__class__`` and ``match``, which proxies cannot answer rightly."""
        scan = function.scan
        if scan is None or not scan.tests_locals:
            return
        proxies = {name: each for name, each in frame.f_locals.items() if type(each) is Value}
        for name, proxy in proxies.items():
            known = proxy.fx_known
            if name in scan.against_none and known.uncertain:
                self.trace.decisions.require_present(proxy)
            if name in scan.by_type and function.origin > Origin.TORCH:
                self.session.flag(f"it tests the exact class of `{name}`")
            if name in scan.against_flags and (
                known.kind is bool or (known.kind is None and known.foreign)
            ):
                self.session.flag(f"it tests `{name}` with `is True` or `is False`")
            if name in scan.against_objects and known.kind in (torch.dtype, torch.layout):
                self.session.flag(f"it tests the identity of `{name}`")
        for left, right in scan.against_each_other:
            if left in proxies and right in proxies and _may_be_same(proxies[left], proxies[right]):
                self.trace.decisions.require_distinct(proxies[left], proxies[right], (left, right))

    def _on_builtin(self, builtin: Any, phase: Phase) -> None:
        owner, name = getattr(builtin, "__self__", None), builtin.__name__
        cause = None
        if isinstance(owner, random.Random) or (
            isinstance(owner, torch.Generator) and name in _SEEDERS
        ):
            self.trace.watcher.watch(Source(owner, "constant"), "a random generator")
            cause = "it uses a random generator in a way that a graph cannot repeat"
        elif id(builtin) in _CLOCKS or name in ("urandom", "input"):
            caller = sys._getframe(2).f_globals.get("__name__")
            cause = None if caller == "logging" else f"it calls {name}()"
        elif is_autograd_apply(builtin):
            cause = "it calls an autograd Function through an alias that the tracer cannot reach"
        elif name == "clear" and id(owner) in self.trace.watcher.entries:
            self.trace.watcher.entries[id(owner)].was_written = True
        elif str(builtin.__module__).startswith("torch") and _SETTERS.match(name):
            cause = f"it changes PyTorch's settings with {name}"
        if cause and phase is Phase.TRACING:
            self.session.flag(cause)


def _cells(code: types.CodeType, name: str) -> list[types.CellType]:
    """The cells of a free variable. A frame does not lead to its function, which holds them."""
    owners = [each for each in gc.get_referrers(code) if isinstance(each, types.FunctionType)]
    return [each.__closure__[code.co_freevars.index(name)] for each in owners if each.__closure__]


def _key(fact: GlobalFact) -> tuple[int, str]:
    is_closure = type(fact.namespace) is dict and "__name__" not in fact.namespace
    return id(fact.namespace[fact.name] if is_closure else fact.namespace), fact.name


def _may_be_same(left: Value, right: Value) -> bool:
    is_foreign = left.fx_known.foreign or right.fx_known.foreign
    is_passed_on = left.fx_known.is_known and left.fx_known.value is right.fx_known.value
    is_input = left.node.op == right.node.op == "placeholder"
    return left is not right and (is_foreign or is_passed_on or is_input)
