"""Node hooks that belong to an eager model, as its module hooks do.

The root and each module down to a hooked value get a ``Trigger`` as their ``forward``. The
outermost one that is called opens a ``Scope``, and the others then only pass the call on. A hook
therefore fires however its module is reached: through the root, a method, a wrapper or a replica.

It is ``forward`` that is replaced because Dynamo, and the entry check of a traced module, notice
that. They miss a module hook that is added after they have compiled.
"""

import functools
import threading
from collections.abc import Iterable

from torch import nn
from torch.compiler import is_dynamo_compiling

from fxhooks.compat.checkpoints import is_recomputing
from fxhooks.eager import switches
from fxhooks.eager.scope import Resolved, Scope
from fxhooks.eager.switches import Call, Wrappers
from fxhooks.eager.targets import targets_of
from fxhooks.errors import HookError
from fxhooks.graph.unseen import can_be_called, module_at
from fxhooks.runtime import nodes, retracing
from fxhooks.runtime.copies import OwnForward, forward_of
from fxhooks.runtime.hooks.table import Hook
from fxhooks.runtime.view import lock

_lock = threading.RLock()


class LastingHooks:
    """The node hooks that were registered on one root. It holds no module.

    So a copy of a part of the model takes its hooks along, and nothing else of the model.
    """

    def __init__(self) -> None:
        self._set(())

    def _set(self, hooks: tuple[Hook, ...]) -> None:
        self.hooks, self.targets = hooks, targets_of(hooks)
        self.resolved: Resolved = vars(self).get("resolved", Resolved()).keeping(hooks)

    def __getstate__(self) -> dict[str, object]:
        return {"hooks": [tuple(vars(each).values()) for each in self.hooks if not each.optional]}

    def __setstate__(self, state: dict[str, list[tuple]]) -> None:
        self._set(tuple(Hook(*fields) for fields in state["hooks"]))


class Trigger(OwnForward):
    """The ``forward`` of a module that holds a hooked value, or is above one.

    Attributes:
        paths: the module's path under each root on which hooks were registered.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.paths: dict[LastingHooks, str] = {}

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if is_dynamo_compiling():
            return lock.uncompiled(self, *args, **kwargs)
        call = self.__wrapped__
        for hooks, path in list(self.paths.items()):
            scope = switches.handler_of(hooks)
            is_handled = isinstance(scope, Scope) and self.module in scope.paths
            if path in hooks.targets and not is_handled and not lock.is_tracing():
                call = functools.partial(lock.uncompiled, self._open_scope, hooks, path, call)
        return call(*args, **kwargs)

    def _open_scope(
        self, hooks: LastingHooks, path: str, forward: Call, /, *args: object, **kwargs: object
    ) -> object:
        if retracing.has_proxies((*args, *kwargs.values())):
            raise HookError(
                f"The node hook on {hooks.hooks[0].site.name!r} would be lost in this trace. "
                "Remove it, and register it on the traced module."
            )
        if is_recomputing():  # a forward pass that had these hooks would have left a scope
            return forward(*args, **kwargs)
        targets, modules = hooks.targets, {path: self.module}
        for each in targets:
            if each != path and nodes.is_within(each, path):
                module = module_at(self.module, each[len(path) :].lstrip("."))
                if module is not None and (hooks in _paths(module) or not can_be_called(module)):
                    modules[each] = module

        def proceed(wrappers: Wrappers, /, *args: object, **kwargs: object) -> object:
            return switches.wrapped(forward, wrappers)(*args, **kwargs)

        scope = Scope(hooks, targets, modules, hooks.resolved)
        with scope.in_force():
            return scope.handle(self.module, proceed, (), args, kwargs)


def hooks_on(root: nn.Module) -> LastingHooks | None:
    return next((hooks for hooks, path in _paths(root).items() if not path), None)


def add(root: nn.Module, added: Iterable[Hook]) -> None:
    with _lock:
        hooks = hooks_on(root) or LastingHooks()
        hooks._set((*hooks.hooks, *added))
        for path in hooks.targets:
            module = module_at(root, path)
            if module is not None and (not path or can_be_called(module)):
                (trigger_of(module) or Trigger(module).install()).paths.setdefault(hooks, path)


def remove(root: nn.Module, gone: Iterable[Hook]) -> None:
    with _lock:
        if (hooks := hooks_on(root)) is None:
            return
        before, unwanted = hooks.targets, set(gone)
        hooks._set(tuple(hook for hook in hooks.hooks if hook not in unwanted))
        modules = [module_at(root, path) for path in before.keys() - hooks.targets.keys()]
        if not all(
            each is not None and (hooks in _paths(each) or not can_be_called(each))
            for each in modules
        ):
            modules = list(root.modules())  # some have been moved since
        for trigger in filter(None, map(trigger_of, modules)):
            if trigger.paths.get(hooks) not in hooks.targets:
                trigger.paths.pop(hooks, None)
            if not trigger.paths:
                trigger.uninstall()


def trigger_of(module: nn.Module | None) -> Trigger | None:
    found = None if module is None else forward_of(module)
    return found if isinstance(found, Trigger) else None


def _paths(module: nn.Module) -> dict[LastingHooks, str]:
    trigger = trigger_of(module)
    return {} if trigger is None else trigger.paths
