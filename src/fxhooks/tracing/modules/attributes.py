"""What the model's code gets when it reads an attribute of a module, and what that assumes."""

import sys
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any, NoReturn

import torch
from torch import nn

from fxhooks.assumptions import facts
from fxhooks.compat.nn_internals import CHILDREN, HOOK_STATE, MEMBER_TABLES
from fxhooks.ir import nodes
from fxhooks.objects import patterns, structures
from fxhooks.objects.patterns import MISSING, Pattern
from fxhooks.objects.selection import join
from fxhooks.tracing.catching.functions import CACHED, Functions, is_autograd_apply
from fxhooks.tracing.catching.surroundings import Surroundings
from fxhooks.tracing.catching.variables import Reach
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.cpython.frames import Origin
from fxhooks.tracing.cpython.profile import EVALUATING, PAUSED, TRACING
from fxhooks.tracing.examples.log import sketch
from fxhooks.tracing.examples.watcher import ModuleAttribute
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.modules.writes import UNCHANGED, Writes
from fxhooks.tracing.options import AnyFunction
from fxhooks.tracing.session import paused
from fxhooks.tracing.tables import AttributeTable, LargeTable, MemberTable
from fxhooks.tracing.values.knowledge import UNKNOWN, Knowledge
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import RecorderClient

_LARGE = 64  # entries of a dict
_ASK_PYTHON = object()  # the attribute is a method or a property, whose code is traced in turn


class Attributes(RecorderClient):
    """Patches attribute access on ``nn.Module`` for one pass. The model itself is never changed.

    While the model's code runs on proxies, a read of a tensor becomes a ``get_attr`` node, a read
    of a plain value or a child gives the object itself, and each adds a fact to the ledger. A write
    goes to ``Writes``. While real code runs on example values, reads and writes go to the module's
    shadow. In the tracer's own code and in other threads, the patches pass through.
    """

    def __init__(self, writes: Writes, functions: Functions, surroundings: Surroundings) -> None:
        super().__init__(writes.recorder)
        self.writes, self.functions, self.surroundings = writes, functions, surroundings
        self._described: dict[int, tuple[object, object, Pattern, Reach]] = {}
        self._named: dict[int, bool] = {}

    def install(self) -> None:
        session, shadows, get = self.session, self.shadows, object.__getattribute__

        def getattribute(module: nn.Module, name: str) -> object:
            if session.phase is PAUSED:  # by far the most frequent case
                return get(module, name)
            phase = session.current_phase()
            if name == "__class__":
                if phase is TRACING and name in sys._getframe(1).f_code.co_names:
                    session.quietly(self._assume_class, module)
                    session.quietly(self.surroundings.variables.use_class, type(module))
            elif phase is EVALUATING and shadows.is_real(module):
                module = session.quietly(shadows.of, module)
            elif phase is TRACING and shadows.is_real(module):
                value = self._read(module, name)
                return get(module, name) if value is _ASK_PYTHON else value
            return get(module, name)

        def fall_back(original: AnyFunction, module: nn.Module, name: str) -> object:
            if session.current_phase() is not TRACING or not shadows.is_real(module):
                return original(module, name)
            value = self._read(module, name)
            return _no_attribute(module, name) if value is _ASK_PYTHON else value

        def write(original: AnyFunction, module: nn.Module, name: str, *value: object) -> object:
            phase = session.current_phase()
            if phase is PAUSED or not shadows.is_real(module):
                return original(module, name, *value)
            if phase is EVALUATING:
                return original(session.quietly(shadows.of, module), name, *value)
            return self._write(module, name, *value)

        # Setting a special method updates every subclass, so those that exist are redirected.
        session.patcher.set_attribute(nn.Module, "__getattribute__", getattribute)
        patches = {"__getattr__": fall_back, "__setattr__": write, "__delattr__": write}
        for name, patch in patches.items():
            with_original = partial(partial, patch)  # gives `patch` its first argument
            session.patcher.redirect(vars(nn.Module)[name], with_original)

    def _assume_class(self, module: nn.Module) -> None:
        # The running module's own class is not assumed, since parametrize swaps it.
        if (path := self.tree.path_of(module)) and path != self.session.call.path:
            self.ledger.assume(path, facts.CLASS, patterns.OfType(type(module)))

    def _path_of(self, module: nn.Module, cause: Cause, action: str) -> str:
        if (path := self.tree.path_of(module)) is None:
            self.session.fail(cause, f"it {action} of a {type(module).__name__} outside the model")
        return path

    @paused
    def _write(self, module: nn.Module, name: str, value: object = MISSING) -> None:
        path = self._path_of(module, Cause.STATE, f"writes to `{name}`")
        setter = getattr(getattr(type(module), name, None), "fset", None)
        if setter is not None and value is not MISSING:
            self.session.run(TRACING, setter, module, value)
        else:
            self.writes.write(path, name, value)

    @paused
    def _read(self, module: nn.Module, name: str) -> object:
        if name.startswith("__") and name != "__dict__":
            return _ASK_PYTHON
        path = self._path_of(module, Cause.UNSUPPORTED, f"reads `{name}`")
        module = self.tree.modules[path]
        if name == "__dict__":
            return self._own_dict(path, module)
        if name in HOOK_STATE:
            self._refuse_hook_table(name)
        value: Any = facts.lookup(module, name)
        # What has run before a branch may have changed a setting since it was first read.
        is_setting = value is MISSING or isinstance(value, (*structures.ATOMS, cached_property))
        logged = self.log.ask(lambda: value if is_setting else UNCHANGED)
        value = value if logged is UNCHANGED else logged
        if name in MEMBER_TABLES:
            return self._table(path, name, value)
        if isinstance(value, cached_property):  # it runs at the first call, and is read at the rest
            self.ledger.note_write((path, name))
            return self.recorder.record("call_function", getattr, (module, name), {}, unseen=True)
        if (changed := self.writes.read((path, name), value)) is not UNCHANGED:
            return _no_attribute(module, name) if changed is MISSING else changed
        if isinstance(value, nn.Module):
            self._assume_child(path, name, value)
            return value
        if isinstance(value, torch.Tensor) or _is_parametrized(value):
            return self._tensor(path, module, name, value)
        if name == "training":
            assume = partial(self.ledger.assume, path, name, patterns.Equal(value))
            known = Knowledge(value, bool, assume=assume)
            return self.recorder.present(self.writes.proxy((path, name), known))
        if value is MISSING:
            self.ledger.assume(path, name, patterns.ABSENT)
            _no_attribute(module, name)
        if name not in vars(module) and (hasattr(value, "__get__") or callable(value)):
            return self._declared(path, module, name, value)
        return self._plain(path, name, value)

    def _own_dict(self, path: str, module: nn.Module) -> object:
        """``vars(module)``. Each key that is looked up is a read of that attribute."""

        def read(key: object) -> None:
            if (name := str(key)) in vars(module):
                dict.__setitem__(table, name, self._read(module, name))
            else:
                self.ledger.assume(path, name, self._pattern(facts.lookup(module, name)))

        reason = "it reaches into `__dict__` of a module"
        table = AttributeTable(vars(module))
        table.on_key = self._while_tracing(read)
        table.on_all = self._while_tracing(lambda: self.session.fail(Cause.UNSUPPORTED, reason))
        return table

    def _pattern(self, value: object) -> Pattern:
        return patterns.describe(value, self.tree.path_of)

    def _while_tracing(self, action: Callable[..., None]) -> Callable[..., None]:
        """Wrap ``action`` so that it only runs when the model's code on proxies is the caller.

        The result is a closure: through a bound method, the watcher would walk into the tracer.
        """

        def run(*args: object) -> None:
            if self.session.current_phase() is TRACING:
                self.session.run(PAUSED, action, *args)

        return run

    def _refuse_hook_table(self, name: str) -> NoReturn:
        """Fail code that reads a module's table of hooks, as ``register_forward_hook`` does.

        A hook that ``forward`` adds may change the variables of all the code round it. So the only
        suspect is the outermost function of an installed library, whose hooks are its own affair.
        """
        failure = self.session.flag(Cause.UNSUPPORTED, f"it reaches into `{name}` of a module")
        origins = ((frames.origin_of(each.code.co_filename), each) for each in failure.suspects)
        failure.suspects = [each for origin, each in origins if origin is Origin.INSTALLED][-1:]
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
        for key in present:
            if name != CHILDREN:
                self._assume_identity(path, key, table[key])
            elif self.tree.path_of(table[key]) != join(path, key):
                self._assume_child(path, key, table[key])
        return MemberTable(table, self.session, name)

    def _tensor(self, path: str, module: nn.Module, name: str, stored: Any) -> object:
        self.ledger.assume(path, name, patterns.TENSOR)
        # One graph serves a weight with and without a parametrization, so a replay may find either.
        logged = self.log.ask(lambda: stored, sketch)
        stored = stored if _is_parametrized(stored) == _is_parametrized(logged) else logged
        node = self.operands.attribute(path, name)
        node.meta[nodes.PLUMBING] = False
        self.builder.place(node, name, self.session.lines.running())
        known = Knowledge(UNKNOWN, torch.Tensor, from_data=True, origin=(path, name))
        if _is_parametrized(stored):
            self.builder.droppable.discard(node)  # reading it calls modules, which may have hooks
            evaluate = self.recorder.evaluator.evaluate
            outcome = evaluate("call_function", getattr, (module, name), {}, unseen=True)
            known.value, known.visible = UNKNOWN if outcome is None else outcome.value, True
            return self.builder.proxy(node, known)
        shadow = self.shadows.existing(module)
        known.value = self.shadows.tensor(stored) if shadow is None else getattr(shadow, name)
        known.visible, known.identity = isinstance(stored, nn.Parameter), id(stored)
        if known.visible and id(stored) not in self._named:
            self.journal.set(self._named, id(stored), True)
            self.builder.name(node)
        proxy = self.builder.proxy(node, known)
        if bytecode.scan(frames.running_frame().f_code).needs_identity:
            # The code uses `is` or `id`, so it gets the real tensor. Operations still become nodes.
            self.journal.set(self.operands.lifted, id(stored), proxy)
            self._assume_identity(path, name, stored)
            return stored
        return proxy

    def _assume_identity(self, path: str, name: str, tensor: object) -> None:
        self.ledger.assume_identity((path, name), tensor)
        if id(tensor) in self.tree.tensors:  # the graph reads it at its first place
            self.ledger.assume_identity(self.tree.tensors[id(tensor)][:2], tensor)

    def _declared(self, path: str, module: nn.Module, name: str, value: Any) -> object:
        cls = facts.declaring_class(type(module), name)
        if cls is not nn.Module:
            self.ledger.assume(path, name, patterns.Declared(cls, value))
            self.session.functions.note(value)
            self.session.watch(self.watcher.watch_function(value))
        if type(value) is CACHED:
            is_static = isinstance(vars(cls).get(name), staticmethod)
            call = partial(self.functions.cached, value, *(() if is_static else (module,)))
            return self.recorder.substitutes.make(getattr(module, name), call)
        return self.functions.substitute(value) if is_autograd_apply(value) else _ASK_PYTHON

    def _plain(self, path: str, name: str, value: object) -> object:
        if type(value) in structures.LITERALS:
            self.ledger.assume(path, name, patterns.Equal(value))
            return value
        if id(value) not in self._described:
            self._described[id(value)] = value, *self._describe(path, name, value)
        _, given, pattern, reach = self._described[id(value)]
        self.ledger.assume(path, name, pattern)
        self.session.watch(self.watcher.watch(given, f"`self.{name}`", ModuleAttribute(path, name)))
        self.surroundings.variables.use(reach, TRACING)
        return self.surroundings.substitute(given)

    def _describe(self, path: str, name: str, value: Any) -> tuple[object, Pattern, Reach]:
        """What the model gets for a value, its pattern, and the classes that it leads to."""
        reach, variables = Reach(), self.surroundings.variables
        if not self.watcher.is_understood(value):
            reason = f"it uses `self.{name}`, a {type(value).__name__} whose state is out of sight"
            failure = self.session.flag(Cause.STATE, reason)
            failure.attribute = path, name
            raise failure
        if type(value) is dict and len(value) > _LARGE:
            return self._large_table(path, name, value), patterns.OfType(dict), reach
        given = self.watcher.private(value)
        self.watcher.watch(given, f"`self.{name}`", ModuleAttribute(path, name))
        self.session.functions.note(value)
        if isinstance(value, type):
            variables.add_class(reach, value, None)
        variables.add_classes_in(reach, given)
        return given, variables.describe(reach, name, value, Origin.USER), reach

    def _large_table(self, path: str, name: str, value: dict[Any, object]) -> LargeTable:
        def assume(key: object) -> None:
            key = self.decisions.fix(key) if isinstance(key, Value) else key
            entry = key, self._pattern(value.get(key, MISSING))
            self.ledger.assume(path, name, patterns.Entries((entry,)), ("key", key))

        table, whole = LargeTable(value), cache(lambda: self._pattern(value))
        table.on_key = self._while_tracing(assume)
        table.on_all = self._while_tracing(lambda: self.ledger.assume(path, name, whole(), "all"))
        return table


def _is_parametrized(value: object) -> bool:
    getter = value.fget if isinstance(value, property) else None
    return getattr(getter, "__module__", None) == nn.utils.parametrize.__name__


def _no_attribute(module: nn.Module, name: str) -> NoReturn:
    raise AttributeError(f"{type(module).__name__!r} object has no attribute {name!r}")
