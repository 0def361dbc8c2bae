"""Node hooks that belong to an eager model, as its module hooks do.

The root and each module down to a hooked value get a ``Trigger`` as their ``forward``. The
outermost one that is called opens a ``Scope``, and the others then only pass the call on. A hook
therefore fires however its module is reached: through the root, a method, a wrapper or a replica.

It is ``forward`` that is replaced because Dynamo, and the entry check of a traced module, notice
that. They miss a module hook that is added after they have compiled.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import fx, nn
from torch.compiler import is_dynamo_compiling

from fxhooks import lock
from fxhooks.compat.checkpoints import is_recomputing
from fxhooks.compat.function_modes import FX_TRACE, GET_NAME, called_module, is_stock_tracing
from fxhooks.eager import switches
from fxhooks.eager.hook import Hook
from fxhooks.eager.scope import Resolved, Scope, modules_below
from fxhooks.eager.switches import Call, Wrappers
from fxhooks.eager.targets import targets_of
from fxhooks.errors import HookError
from fxhooks.ir import nodes
from fxhooks.ir.unseen import can_be_called
from fxhooks.objects.copies import OwnForward, own_forward_of, rebound

_lock = threading.RLock()


class LastingHooks:
    """The node hooks that were registered on one root. It holds no module.

    So a copy of a part of the model takes its hooks along, and nothing else of the model.
    """

    def __init__(self) -> None:
        self._set(())

    @functools.cached_property
    def triggers(self) -> "weakref.WeakSet[Trigger]":
        return weakref.WeakSet()

    def _set(self, hooks: tuple[Hook, ...]) -> None:
        self.hooks, self.targets = hooks, targets_of(hooks)
        self.resolved: Resolved = vars(self).get("resolved", Resolved()).keeping(hooks)

    def __getstate__(self) -> dict[str, Any]:
        kept = [tuple(vars(each).values()) for each in self.hooks if not each.optional]
        return {"hooks": kept, "pins": self.resolved.pins}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set(tuple(Hook(*fields) for fields in state["hooks"]))
        self.resolved.pins = state["pins"]


class Trigger(OwnForward):
    """The ``forward`` of a module that holds a hooked value, or is above one.

    Attributes:
        paths: the module's path under each root on which hooks were registered.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.paths: dict[LastingHooks, str] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for hooks in self.paths:
            hooks.triggers.add(self)

    def install(self) -> Any:
        vars(self.module)[GET_NAME] = self.class_name
        return super().install()

    def uninstall(self) -> None:
        vars(self.module).pop(GET_NAME, None)
        super().uninstall()

    def class_name(self) -> str:
        """Stock FX takes its root's ``forward`` from the class, but first asks for this name."""
        if sys._getframe(1).f_code is FX_TRACE and not lock.is_tracing():
            for hooks, path in self.paths.items():
                if path in hooks.targets and hooks.targets[path].watches_own_code:
                    raise _lost_in_trace(hooks)
        return getattr(type(self.module), GET_NAME)(self.module)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if is_dynamo_compiling():
            return lock.uncompiled(self, *args, **kwargs)
        caller = called_module(sys._getframe(1))
        if caller is not None and caller is not self.module and vars(caller).get("forward") is self:
            return rebound(caller).forward(*args, **kwargs)  # `copy.copy` has made that module
        call = self.__wrapped__
        for hooks, path in () if lock.is_tracing() else list(self.paths.items()):
            scope = switches.handler_of(hooks)
            if path not in hooks.targets:  # this is a copy, and those hooks were not copied
                self.leave(hooks)
            elif not (isinstance(scope, Scope) and self.module in scope.paths):
                call = functools.partial(lock.uncompiled, self._open_scope, hooks, path, call)
            elif not scope.is_entered(self.module):  # `forward` was called directly
                call = functools.partial(self._enter, scope, call)
        return call(*args, **kwargs)

    def leave(self, hooks: LastingHooks) -> None:
        with _lock:
            if self.paths.get(hooks) not in hooks.targets:
                self.paths.pop(hooks, None)
                hooks.triggers.discard(self)
            if not self.paths and own_forward_of(self.module) is self:
                self.uninstall()

    def _enter(self, scope: Scope, forward: Call, /, *args: object, **kwargs: object) -> object:
        wrappers: Wrappers = []
        call = functools.partial(switches.call_wrapped, forward, wrappers)
        return scope.handle(self.module, call, wrappers, *args, **kwargs)

    def _open_scope(
        self, hooks: LastingHooks, path: str, forward: Call, /, *args: object, **kwargs: object
    ) -> object:
        if is_stock_tracing() or any(isinstance(each, fx.Proxy) for each in args):
            raise _lost_in_trace(hooks)
        if is_recomputing():  # a forward pass that had these hooks would have left a scope
            return forward(*args, **kwargs)
        # A module that has taken the place of a hooked one has no trigger, and none of its hooks.
        found = modules_below(self.module, hooks.targets, path)
        modules = {p: m for p, m in found.items() if hooks in _paths(m) or not can_be_called(m)}
        modules[path] = self.module
        scope = Scope(hooks, hooks.targets, modules, hooks.resolved, is_lasting=True)
        with scope.in_force():
            return self._enter(scope, forward, *args, **kwargs)


def _lost_in_trace(hooks: LastingHooks) -> HookError:
    return HookError(
        f"The node hook on {hooks.hooks[0].site.name!r} would be lost in this trace. "
        "Remove it, and register it on the traced module."
    )


def sets_on(root: nn.Module) -> list[LastingHooks]:
    """The hooks that were registered on this module: one set, unless modules have moved."""
    return [hooks for hooks, path in _paths(root).items() if not path]


def inherited_by(module: nn.Module) -> Iterator[Hook]:
    """The hooks inside a module that were registered above it, or above its original."""
    for hooks, path in _paths(module).items():
        yield from (each for each in hooks.hooks if path and nodes.is_within(each.site.owner, path))


def add(root: nn.Module, added: Iterable[Hook]) -> None:
    with _lock:
        # A hook stays with its module. If that has moved, its old path now means another.
        hooks = (sets_on(root) or [LastingHooks()])[-1]
        if not all(hooks in _paths(module) for module in _holders(root, hooks).values()):
            hooks = LastingHooks()
        hooks._set((*hooks.hooks, *added))
        for path, module in _holders(root, hooks).items():
            trigger: Any = own_forward_of(module) or Trigger(module).install()
            trigger.paths.setdefault(hooks, path)
            hooks.triggers.add(trigger)


def remove(root: nn.Module, gone: Iterable[Hook]) -> None:
    unwanted = set(gone)
    with _lock:
        for hooks in list(_paths(root)):
            hooks._set(tuple(hook for hook in hooks.hooks if hook not in unwanted))
            for trigger in list(hooks.triggers):
                trigger.leave(hooks)


def _holders(root: nn.Module, hooks: LastingHooks) -> dict[str, nn.Module]:
    """The modules that need a trigger, by path."""
    found = modules_below(root, hooks.targets)
    return {path: module for path, module in found.items() if not path or can_be_called(module)}


def _paths(module: nn.Module) -> dict[LastingHooks, str]:
    trigger = own_forward_of(module)
    return trigger.paths if isinstance(trigger, Trigger) else {}
