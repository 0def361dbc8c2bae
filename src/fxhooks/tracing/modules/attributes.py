"""What the model's code gets when it reads an attribute of a module, and what that assumes."""

import functools
import sys
import types
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NoReturn

import torch
from torch import nn

from fxhooks.assumptions import facts
from fxhooks.compat.nn_internals import CHILDREN, HOOK_STATE, MEMBER_TABLES
from fxhooks.ir import nodes
from fxhooks.objects import patterns, structures
from fxhooks.objects.patterns import MISSING
from fxhooks.objects.selection import join
from fxhooks.tracing.catching.functions import CACHED, Functions, is_autograd_apply
from fxhooks.tracing.catching.surroundings import Surroundings
from fxhooks.tracing.catching.variables import Reach
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.cpython.frames import Origin
from fxhooks.tracing.cpython.patching import Patcher
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.examples.log import sketch
from fxhooks.tracing.examples.shadows import Shadows
from fxhooks.tracing.examples.watcher import ModuleAttribute
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.ledger import Ledger
from fxhooks.tracing.modules.writes import UNCHANGED, Writes
from fxhooks.tracing.session import paused
from fxhooks.tracing.tables import AttributeTable, LargeTable, MemberTable
from fxhooks.tracing.values.knowledge import UNKNOWN, Knowledge
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import Recorder

_LARGE = 64  # entries of a dict
_ASK_PYTHON = object()  # the attribute is a method or a property, whose code is traced in turn


class Attributes:
    """Patches attribute access on ``nn.Module`` for one pass. The model itself is never changed.

    While the model's code runs on proxies, a read of a tensor becomes a ``get_attr`` node, a read
    of a plain value or a child gives the object itself, and each adds a fact to the ledger. A write
    goes to ``Writes``. While real code runs on example values, reads and writes go to the module's
    shadow. In the tracer's own code and in other threads, the patches pass through.
    """

    def __init__(
        self,
        recorder: Recorder,
        writes: Writes,
        functions: Functions,
        surroundings: Surroundings,
        shadows: Shadows,
        ledger: Ledger,
    ) -> None:
        self.session = recorder.session
        self.builder = recorder.builder
        self.operands = recorder.operands
        self.tree = shadows.tree
        self.watcher = shadows.watcher
        self.recorder = recorder
        self.writes = writes
        self.functions = functions
        self.surroundings = surroundings
        self.shadows = shadows
        self.ledger = ledger
        self._described: dict[int, tuple[object, object, patterns.Pattern | None, Reach]] = {}
        self._named: dict[int, bool] = {}

    def install(self, patcher: Patcher) -> None:
        session, shadows = self.session, self.shadows
        get, fall_back = object.__getattribute__, nn.Module.__getattr__

        def getattribute(module: nn.Module, name: str) -> object:
            if session.phase is Phase.PAUSED:
                return get(module, name)
            if name == "__class__":
                self._on_class_read(module, sys._getframe(1))
                return get(module, name)
            phase = session.current_phase()
            if phase is Phase.PAUSED or not shadows.is_real(module):
                return get(module, name)
            if phase is Phase.EVALUATING:
                return get(self.session.quietly(self.shadows.of, module), name)
            value = self.read(module, name)
            return get(module, name) if value is _ASK_PYTHON else value

        def getattr_(module: nn.Module, name: str) -> object:
            if session.current_phase() is not Phase.TRACING or not shadows.is_real(module):
                return fall_back(module, name)
            value = self.read(module, name)
            if value is _ASK_PYTHON:
                raise _no_attribute(module, name)
            return value

        patcher.set_attribute(nn.Module, "__getattribute__", getattribute)
        patcher.set_attribute(nn.Module, "__getattr__", getattr_)
        self._patch_writer(patcher, "__setattr__")
        self._patch_writer(patcher, "__delattr__")

    def _on_class_read(self, module: nn.Module, frame: types.FrameType) -> None:
        if self.session.current_phase() is Phase.TRACING and "__class__" in frame.f_code.co_names:
            self.session.quietly(self._assume_class, module)
            self.session.quietly(self.surroundings.variables.use_class, type(module))

    def _assume_class(self, module: nn.Module) -> None:
        path = self.tree.path_of(module)
        # The running module's own class is not assumed, since parametrize swaps it.
        if path and path != self.session.call.path:
            self.ledger.assume(path, facts.CLASS, patterns.OfType(type(module)))

    def _patch_writer(self, patcher: Patcher, method: str) -> None:
        original = getattr(nn.Module, method)

        def write(module: nn.Module, name: str, *value: object) -> None:
            phase = self.session.current_phase()
            if phase is Phase.PAUSED or not self.shadows.is_real(module):
                original(module, name, *value)
            elif phase is Phase.EVALUATING:
                original(self.session.quietly(self.shadows.of, module), name, *value)
            else:
                self.write(module, name, *value)

        patcher.set_attribute(nn.Module, method, write)

    @paused
    def write(self, module: nn.Module, name: str, value: object = MISSING) -> None:
        path = self.tree.path_of(module)
        if path is None:
            reason = f"it writes to `{name}` of a {type(module).__name__} outside the model"
            self.session.fail(Cause.STATE, reason)
        setter = getattr(getattr(type(module), name, None), "fset", None)
        if setter is not None and value is not MISSING:
            self.session.run(Phase.TRACING, setter, module, value)
        else:
            self.writes.write(path, self.tree.modules[path], name, value)

    @paused
    def read(self, module: nn.Module, name: str) -> object:
        path, assume = self.tree.path_of(module), self.ledger.assume
        if name.startswith("__") and name != "__dict__":
            return _ASK_PYTHON
        if path is None:
            self.session.fail(
                Cause.UNSUPPORTED,
                f"it reads `{name}` of a {type(module).__name__} outside the model",
            )
        if name == "__dict__":
            return self._own_dict(path)
        if name in HOOK_STATE:
            self._refuse_hook_table(name)
        module = self.tree.modules[path]
        value: Any = facts.lookup(module, name)
        # What has run before a branch may have changed a setting since it was first read.
        is_setting = value is MISSING or isinstance(value, (*structures.ATOMS, cached_property))
        logged = self.recorder.decisions.log.ask(lambda: value if is_setting else UNCHANGED)
        value = value if logged is UNCHANGED else logged
        if name in MEMBER_TABLES:
            return self._table(path, name, value)
        if isinstance(value, cached_property):  # it runs at the first call, and is read at the rest
            self.ledger.note_write((path, name))
            return self.recorder.record("call_function", getattr, (module, name), {}, unseen=True)
        changed = self.writes.read(path, module, name, value)
        if changed is MISSING:
            raise _no_attribute(module, name)
        if changed is not UNCHANGED:
            return changed
        if isinstance(value, nn.Module):
            self._assume_child(path, name, value)
            return value
        if isinstance(value, torch.Tensor) or _is_parametrized(value):
            return self._tensor(path, module, name, value)
        if name == "training":
            return self._training(path, value)
        if value is MISSING:
            assume(path, name, patterns.ABSENT)
            raise _no_attribute(module, name)
        if name not in vars(module) and (hasattr(value, "__get__") or callable(value)):
            return self._declared(path, module, name, value)
        return self._plain(path, name, value)

    def _own_dict(self, path: str) -> object:
        """``vars(module)``. Each key that is looked up is a read of that attribute."""
        module = self.tree.modules[path]

        def read(name: object) -> None:
            if name not in vars(module):
                self.ledger.assume(
                    path,
                    str(name),
                    patterns.describe(facts.lookup(module, str(name)), self.tree.path_of),
                )
            else:
                dict.__setitem__(table, name, self.read(module, str(name)))

        def refuse() -> None:
            self.session.fail(Cause.UNSUPPORTED, "it reaches into `__dict__` of a module")

        table = AttributeTable(vars(module))
        table.on_key, table.on_all = self._while_tracing(read), self._while_tracing(refuse)
        return table

    def _while_tracing(self, action: Callable[..., None]) -> Callable[..., None]:
        """A plain function: through a bound method, the watcher would walk into the tracer."""

        def run(*args: object) -> None:
            if self.session.current_phase() is Phase.TRACING:
                self.session.run(Phase.PAUSED, action, *args)

        return run

    def _refuse_hook_table(self, name: str) -> NoReturn:
        """A hook that forward adds may change the variables of all the code round it.

        So only a library's function that installs hooks of its own is kept whole by itself.
        """
        failure = self.session.flag(Cause.UNSUPPORTED, f"it reaches into `{name}` of a module")
        failure.suspects = [
            each
            for each in failure.suspects
            if frames.origin_of(each.code.co_filename) is Origin.INSTALLED
        ][-1:]
        raise failure

    def _assume_child(self, path: str, name: str, child: nn.Module) -> None:
        home = self.tree.path_of(child)
        if home is None:
            self.watcher.watch(child, f"`self.{name}`", ModuleAttribute(path, name))
        if bytecode.scan(frames.running_frame().f_code).matches_classes:
            self._assume_class(child)
        # A second name for a module must still lead to it, as the graph uses the first.
        is_alias = home is not None and home != join(path, name)
        self.ledger.assume(path, name, patterns.ModuleAt(home) if is_alias else patterns.MODULE)

    def _table(self, path: str, name: str, table: dict[str, Any]) -> object:
        present = tuple(key for key, each in table.items() if each is not None)
        self.ledger.assume(path, name, patterns.Names(present))
        for key in present if name == CHILDREN else ():
            if self.tree.path_of(table[key]) != join(path, key):
                self._assume_child(path, key, table[key])
        for key in present if name != CHILDREN else ():
            self._assume_identity(path, key, table[key])
        return MemberTable(table, self.session, name)

    def _tensor(self, path: str, module: nn.Module, name: str, stored: Any) -> object:
        self.ledger.assume(path, name, patterns.TENSOR)
        # One graph serves a weight with and without a parametrization, so a replay may find either.
        logged = self.recorder.decisions.log.ask(lambda: stored, sketch)
        stored = stored if _is_parametrized(stored) == _is_parametrized(logged) else logged
        node = self.operands.attribute(path, name)
        node.meta[nodes.PLUMBING] = False
        self.builder.place(node, name)
        known = Knowledge(UNKNOWN, torch.Tensor, from_data=True, origin=(path, name))
        if _is_parametrized(stored):
            self.builder.droppable.discard(node)  # reading it calls modules, which may have hooks
            evaluate = self.recorder.evaluator.evaluate
            outcome = evaluate("call_function", getattr, (module, name), {}, unseen=True)
            known.value = UNKNOWN if outcome is None else outcome.value
            known.visible = True
            return self.builder.proxy(node, known)
        shadow = self.shadows.existing(module)
        known.value = self.shadows.tensor(stored) if shadow is None else getattr(shadow, name)
        known.visible, known.identity = isinstance(stored, nn.Parameter), id(stored)
        if known.visible and id(stored) not in self._named:
            self.builder.journal.set(self._named, id(stored), True)
            self.builder.name(node)
        proxy = self.builder.proxy(node, known)
        if bytecode.scan(frames.running_frame().f_code).needs_identity:
            # Only the tensor itself is `is` itself. Operations on it still become nodes.
            self.builder.journal.set(self.operands.lifted, id(stored), proxy)
            self._assume_identity(path, name, stored)
            return stored
        return proxy

    def _assume_identity(self, path: str, name: str, tensor: object) -> None:
        self.ledger.assume_identity((path, name), tensor)
        if id(tensor) in self.tree.tensors:  # the graph reads it at its first place
            self.ledger.assume_identity(self.tree.tensors[id(tensor)][:2], tensor)

    def _training(self, path: str, mode: bool) -> object:
        assume = partial(self.ledger.assume, path, "training", patterns.Equal(mode))
        node, known = (
            self.operands.attribute(path, "training"),
            Knowledge(mode, bool, assume=assume),
        )
        return self.recorder.present(self.builder.proxy(node, known))

    def _declared(self, path: str, module: nn.Module, name: str, value: Any) -> object:
        cls = facts.declaring_class(type(module), name)
        if cls is not nn.Module:
            self.ledger.assume(path, name, patterns.Declared(cls, value))
            self.session.functions.note(value)
            self.session.watch(self.watcher.watch_function(value))
        if type(value) is CACHED:
            is_static = isinstance(vars(cls).get(name), staticmethod)
            bound = () if is_static else (module,)
            call = partial(self.functions.cached, value, *bound)
            return self.functions.substitutes.make(getattr(module, name), call)
        is_apply = is_autograd_apply(value)
        return self.functions.substitute(value) if is_apply else _ASK_PYTHON

    def _plain(self, path: str, name: str, value: object) -> object:
        if id(value) not in self._described:
            self._described[id(value)] = self._describe(path, name, value)
        _, given, pattern, reach = self._described[id(value)]
        if pattern is None:
            reason = f"it uses `self.{name}`, a {type(value).__name__} whose state is out of sight"
            failure = self.session.flag(Cause.STATE, reason)
            failure.attribute = path, name
            raise failure
        self.ledger.assume(path, name, pattern)
        self.session.watch(self.watcher.watch(given, f"`self.{name}`", ModuleAttribute(path, name)))
        self.surroundings.variables.use(reach, Phase.TRACING)
        return self.surroundings.substitute(given)

    def _describe(
        self, path: str, name: str, value: object
    ) -> tuple[object, object, patterns.Pattern | None, Reach]:
        """The value, what the model gets for it, its pattern, and the classes that it leads to."""
        reach, variables = Reach(), self.surroundings.variables
        if type(value) in structures.LITERALS:
            return value, value, patterns.Equal(value), reach
        if not self.watcher.is_understood(value):
            return value, value, None, reach
        if type(value) is dict and len(value) > _LARGE:
            return value, self._large_table(path, name, value), patterns.OfType(dict), reach
        given = self.watcher.private(value)
        self.watcher.watch(given, f"`self.{name}`", ModuleAttribute(path, name))
        self.session.functions.note(value)
        if isinstance(value, type):
            variables.add_class(reach, value, None)
        variables.add_classes_in(reach, given)
        return value, given, variables.describe(reach, name, value, Origin.USER), reach

    def _large_table(self, path: str, name: str, value: dict[Any, object]) -> LargeTable:
        def assume(key: object) -> None:
            key = self.recorder.decisions.fix(key) if isinstance(key, Value) else key
            inner = patterns.describe(value.get(key, MISSING), self.tree.path_of)
            self.ledger.assume(path, name, patterns.Entries(((key, inner),)), ("key", key))

        @functools.cache
        def whole() -> patterns.Pattern:
            return patterns.describe(value, self.tree.path_of)

        table = LargeTable(value)
        table.on_key = self._while_tracing(assume)
        table.on_all = self._while_tracing(lambda: self.ledger.assume(path, name, whole(), "all"))
        return table


def _is_parametrized(value: object) -> bool:
    getter = value.fget if isinstance(value, property) else None
    return getattr(getter, "__module__", None) == nn.utils.parametrize.__name__


def _no_attribute(module: nn.Module, name: str) -> AttributeError:
    return AttributeError(f"{type(module).__name__!r} object has no attribute {name!r}")
