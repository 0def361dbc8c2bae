"""Calls of modules: a node for a leaf, or the module's own nodes between two shims."""

import contextvars
from functools import cached_property, partial
from typing import Protocol

from torch import nn

from fxhooks import torch_private
from fxhooks.graph import effects
from fxhooks.runtime.assumptions import facts
from fxhooks.tracing.cpython.frames import Origin, origin_of
from fxhooks.tracing.cpython.patching import Patcher
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.examples.shadows import Shadows
from fxhooks.tracing.failures import Cause, Untraceable
from fxhooks.tracing.ledger import Ledger
from fxhooks.tracing.modules.attempts import Attempts
from fxhooks.tracing.modules.brackets import Brackets
from fxhooks.tracing.options import AnyFunction, Args, Kwargs
from fxhooks.tracing.session import OpenCall, paused
from fxhooks.tracing.values.recorder import Recorder


class Chooser(Protocol):
    """The tracer, which calls back ``Calls.leaf`` or ``Calls.trace_through``."""

    def call_module(
        self, m: nn.Module, forward: AnyFunction, args: Args, kwargs: Kwargs
    ) -> object: ...


class Calls:
    def __init__(
        self,
        chooser: Chooser,
        recorder: Recorder,
        attempts: Attempts,
        brackets: Brackets,
        shadows: Shadows,
        ledger: Ledger,
        hookable: set[int] | None,
    ) -> None:
        self.session = recorder.session
        self.tree = shadows.tree
        self.chooser = chooser
        self.recorder = recorder
        self.attempts = attempts
        self.brackets = brackets
        self.shadows = shadows
        self.ledger = ledger
        self.failures: dict[str, Untraceable] = {}
        self._hookable = hookable
        self._counts: dict[str, int] = {}
        self._context = dict(contextvars.copy_context())

    def install(self, patcher: Patcher) -> None:
        overrides = {facts.call_override(each) for each in self.tree.modules.values()}
        for cls in (nn.Module, *filter(None, overrides)):
            patcher.set_attribute(cls, "__call__", self._patched_call(cls))

    def _patched_call(self, cls: type) -> AnyFunction:
        original, session = vars(cls)["__call__"], self.session

        def call(module: nn.Module, /, *args: object, **kwargs: object) -> object:
            phase = session.current_phase()
            if phase is Phase.TRACING and session.call.overriding is not module:
                return self._start(module, None if cls is nn.Module else original, args, kwargs)
            if phase is Phase.PAUSED or cls is not nn.Module:
                return original(module, *args, **kwargs)
            if phase is Phase.TRACING:
                return self._bracket(module, *args, **kwargs)
            return self._evaluate(module, args, kwargs)

        return call

    def _evaluate(self, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        """Run a module on example values, with none of the user's hooks."""
        if self.shadows.is_real(module):
            module = self.session.quietly(self.shadows.of, module)
        for hook in getattr(module, torch_private.PRE_HOOKS).values():
            if torch_private.is_weight_hook(hook):
                hook(module, args)
        output = module.forward(*args, **kwargs)
        with_kwargs = getattr(module, torch_private.HOOKS_WITH_KWARGS)
        for key, hook in list(getattr(module, torch_private.HOOKS).items()):
            if self._is_the_models_own(hook):
                result = hook(module, args, *([kwargs] if key in with_kwargs else []), output)
                output = output if result is None else result
        return output

    def _is_the_models_own(self, hook: AnyFunction) -> bool:
        """Whether the library that defines the model uses this hook, as to collect its outputs."""
        code = getattr(hook, "__code__", None)
        if code is None or origin_of(code.co_filename) is not Origin.INSTALLED:
            return False
        return str(hook.__module__).partition(".")[0] in self._packages

    @cached_property
    def _packages(self) -> set[str]:
        return {type(m).__module__.partition(".")[0] for m in self.tree.modules.values()}

    @paused
    def _start(
        self, module: nn.Module, override: AnyFunction | None, args: Args, kwargs: Kwargs
    ) -> object:
        self.recorder.decisions.settle()
        path = self.tree.path_of(module)
        if path is None:
            return self._call_outsider(module, args, kwargs)
        module = self.tree.modules[path]
        if torch_private.has_hooks(module):
            self._refuse_context_variables()
        forward = partial(self._bracket, module)
        if override is not None:
            forward = partial(self._run_override, override, module)
        return self.chooser.call_module(module, forward, args, kwargs)

    def _call_outsider(self, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        if self.shadows.is_real(module):
            return self._call_whole("__call__", module, args, kwargs)
        # Shims need a path. This module has none: it is held in a plain list, or forward has just
        # made it, as `self.layers[:2]` does.
        if torch_private.has_hooks(module):
            self.session.fail(Cause.STATE, "it puts hooks on a module that it makes")
        self.ledger.assume_no_global_hooks()
        return self.session.run(Phase.TRACING, module.forward, *args, **kwargs)

    def _call_whole(self, method: str, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        self._refuse_context_variables()
        return self.recorder.record("call_method", method, (module, *args), kwargs, unseen=True)

    def _refuse_context_variables(self) -> None:
        """Code that the graph calls would not find what the traced code has put there."""
        for variable, value in contextvars.copy_context().items():
            is_empty = value is None or (isinstance(value, dict | list) and not value)
            if not is_empty and value is not self._context.get(variable):
                reason = f"it sets the context variable {variable.name!r} around a hook or a leaf"
                self.session.fail(Cause.STATE, reason)

    def _run_override(
        self, override: AnyFunction, module: nn.Module, /, *args: object, **kwargs: object
    ) -> object:
        self.session.call.overriding = module
        return self.session.run(Phase.TRACING, override, module, *args, **kwargs)

    def _next_call(self, path: str, module: nn.Module) -> OpenCall:
        count = self._counts.get(path, 0)
        self.attempts.journal.set(self._counts, path, count + 1)
        key = f"{path}@{count}" if count else path
        return OpenCall(path, {**self.session.call.stack, key: (path, type(module))})

    def leaf(
        self, module: nn.Module, path: str, args: Args, kwargs: Kwargs, reason: str | None
    ) -> object:
        if not path:
            self.session.fail(Cause.UNSUPPORTED, "it calls the root module, which cannot be a leaf")
        if reason:
            self.ledger.note_leaf(path, reason)
        unseen = effects.layers_of(module) is None
        if unseen:
            self._refuse_context_variables()
        # The caller still runs, but the node is marked as the leaf's own.
        caller = self.session.call
        stack, caller.stack = caller.stack, self._next_call(path, module).stack
        try:
            return self.recorder.record("call_module", path, args, kwargs, unseen=unseen)
        finally:
            caller.stack = stack

    def trace_through(
        self, module: nn.Module, path: str, forward: AnyFunction, args: Args, kwargs: Kwargs
    ) -> object:
        """Record a module's own nodes. If that fails, take them back and make it a leaf."""
        open_call = partial(self._next_call, path, module)
        result = self.attempts.attempt(module, forward, args, kwargs, open_call)
        if not isinstance(result, Untraceable):
            return result
        self.failures[path] = result
        return self.leaf(module, path, args, kwargs, str(result))

    def method(self, module: nn.Module, name: str, /, *args: object, **kwargs: object) -> object:
        """The same for a method other than ``forward``, which becomes one node if it fails."""
        self.recorder.decisions.settle()
        body = partial(self.session.run, Phase.TRACING, getattr(module, name))
        open_call = partial(OpenCall, self.session.call.path, self.session.call.stack)
        result = self.attempts.attempt(module, body, args, kwargs, open_call)
        if not isinstance(result, Untraceable):
            return result
        if result.raised is not None:  # the caller may be waiting for it
            raise result.raised
        reason = f"its method `{name}` is called whole, because {result}"
        self.ledger.note_leaf(str(self.tree.path_of(module)), reason)
        return self._call_whole(name, module, args, kwargs)

    def forward_of(self, module: nn.Module, name: str = "forward") -> AnyFunction:
        """The module's ``forward``, read as the model's code would, so that it is assumed."""
        forward = self.session.run(Phase.TRACING, getattr, module, name)
        return partial(self.session.run, Phase.TRACING, forward)

    @paused
    def _bracket(self, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        """What ``nn.Module.__call__`` does for a module that is traced through."""
        call = self.session.call
        self.ledger.assume(call.path, facts.CALL, facts.CalledAs(facts.call_override(module)))
        overriding, call.overriding = call.overriding, None
        try:
            if self._hookable is None or id(module) in self._hookable:
                return self.brackets.run(call.path, self.forward_of(module), args, kwargs)
            self.ledger.assume(call.path, facts.UNHOOKED, facts.Unhooked())
            self.ledger.assume_no_global_hooks()
            return self.forward_of(module)(*args, **kwargs)
        finally:
            call.overriding = overriding
