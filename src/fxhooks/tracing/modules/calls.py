"""Calls of modules: a node for a leaf, or the module's own nodes between two shims."""

import contextlib
import itertools
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from fxhooks.assumptions import facts
from fxhooks.assumptions.facts import own_method
from fxhooks.compat import dispatcher, nn_internals
from fxhooks.ir import effects
from fxhooks.tracing.catching.context_variables import ContextVariables
from fxhooks.tracing.cpython.profile import PAUSED, TRACING
from fxhooks.tracing.examples.log import Diverged
from fxhooks.tracing.failures import Cause, Untraceable
from fxhooks.tracing.lines import stack_trace
from fxhooks.tracing.modules.attempts import Attempts
from fxhooks.tracing.modules.brackets import Brackets
from fxhooks.tracing.modules.own_hooks import OwnHooks
from fxhooks.tracing.numbering import IN_CHECKPOINT
from fxhooks.tracing.options import AnyFunction, Args, Kwargs
from fxhooks.tracing.session import ModuleStack, OpenCall, paused
from fxhooks.tracing.values.recorder import RecorderClient

_CHECKPOINT_OPTIONS = {"use_reentrant", "context_fn", "determinism_check", "debug", "early_stop"}
_CHECKPOINT_OPTIONS |= {"preserve_rng_state"}


class Calls(RecorderClient):
    """Stands in for ``nn.Module.__call__`` during a pass. What a call does depends on the phase.

    On proxies it becomes nodes, and on example values it runs the module's shadow. Neither fires
    the user's hooks. In the tracer's own code, and in other threads, it is an ordinary call.

    Attributes:
        leaves: by path, why a module is a leaf. After a failure, its later calls are not tried.
        own_hooks: the hooks of the model's own library, which do run on example values.
    """

    def __init__(self, attempts: Attempts, variables: ContextVariables) -> None:
        super().__init__(attempts.recorder)
        self.attempts, self.variables = attempts, variables
        self.brackets = Brackets(self.recorder)
        self.own_hooks = OwnHooks(self.tree.modules.values())
        chosen = self.tree.first_paths(self.options.leaves)
        self.leaves = dict.fromkeys(chosen, "it is in leaf_modules")
        self._hookable = self.options.hookable and self.tree.first_paths(self.options.hookable)
        self._function_modes = dispatcher.function_mode_count() + 1  # with the tracer's own
        self._counts: dict[str, int] = {}

    def install(self) -> None:
        overrides = {facts.call_override(each) for each in self.tree.modules.values()}
        for cls in (nn.Module, *filter(None, overrides)):
            patch = self.recorder.substitutes.note(self._patched_call(cls), vars(cls)["__call__"])
            self.session.patcher.set_attribute(cls, "__call__", patch)

    def _patched_call(self, cls: type) -> AnyFunction:
        original, session = vars(cls)["__call__"], self.session

        def call(module: nn.Module, /, *args: object, **kwargs: object) -> object:
            phase = session.current_phase()
            if phase is TRACING and session.call.overriding is not module:
                return self._start(module, None if cls is nn.Module else original, args, kwargs)
            if phase is PAUSED or cls is not nn.Module:
                return original(module, *args, **kwargs)
            if phase is TRACING:
                return self._bracket(module, *args, **kwargs)
            return self._evaluate(module, args, kwargs)

        return call

    def _evaluate(self, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        """Run a module on example values, with none of the user's hooks."""
        if self.shadows.is_real(module):
            module = self.session.quietly(self.shadows.of, module)
        for hook in getattr(module, nn_internals.PRE_HOOKS).values():
            if nn_internals.is_weight_hook(hook):
                hook(module, args)
        return self.own_hooks.run(module, args, kwargs, module.forward(*args, **kwargs))

    @paused
    def _start(
        self, module: nn.Module, override: AnyFunction | None, args: Args, kwargs: Kwargs
    ) -> object:
        """Record a call on proxies. ``override`` is the ``__call__`` of the module's own class."""
        self.decisions.settle()
        self.builder.stop_if_finished()
        self.operands.flush(only_stored=True)  # the module's hooks may read containers
        self.variables.catch_up()
        if self.variables.are_set():
            # Hooks come and go, so those that happen to be there at a later trace change nothing.
            is_later = self.options.is_inside_a_call
            is_hooked = self.own_hooks.has_any if is_later else nn_internals.has_hooks
            if self.log.ask(lambda: is_hooked(self.shadows.existing(module) or module)):
                self.variables.require()
        if self.session.in_root:
            self.journal.forget()  # the root is never rolled back
        if (path := self.tree.path_of(module)) is None:
            return self._call_outsider(module, args, kwargs)
        module = self.tree.modules[path]
        forward = partial(self._bracket, module)
        if override is not None:
            forward = partial(self._run_override, override, module)
        if dispatcher.function_mode_count() > self._function_modes:
            self.session.fail(Cause.SETTING, "it calls a module under a torch function mode")
        kept = self.containers.kept_elsewhere(given := [*args, *kwargs.values()])
        result = self.builder.tracer.call_module(module, forward, args, kwargs)
        self.containers.absorb(kept, {})
        self.containers.note_result(result, given)
        return self.recorder.identity.deliver(result)

    def _call_outsider(self, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        """Record a call of a module that is no descendant of the root."""
        if self.shadows.is_real(module):
            given = (module, *args)
            return self.recorder.record("call_method", "__call__", given, kwargs, unseen=True)
        # Shims need a path. This module has none: it is held in a plain list, or forward has just
        # made it, as `self.layers[:2]` does.
        if nn_internals.has_hooks(module):
            self.session.fail(Cause.STATE, "it puts hooks on a module that it makes")
        self.ledger.assume_no_global_hooks()
        return self.session.run(TRACING, module.forward, *args, **kwargs)

    def _run_override(
        self, override: AnyFunction, module: nn.Module, /, *args: object, **kwargs: object
    ) -> object:
        self.session.call.overriding, self.session.call.body = module, codes_of(override)
        return self.session.run(TRACING, override, module, *args, **kwargs)

    def _count_a_call(self, path: str, module: nn.Module) -> tuple[ModuleStack, int]:
        """The ``nn_module_stack`` inside a new call, and how many calls came before it."""
        count = self._counts.get(path, 0)
        self.journal.set(self._counts, path, count + 1)
        key = f"{path}@{count}" if count else path
        return {**self.session.call.stack, key: (path, type(module))}, count

    def _next_call(self, path: str, module: nn.Module) -> OpenCall:
        caller, lines = self.session.call, self.session.lines.running()
        line = next((each for each in lines if each.text), caller.line)
        callers = stack_trace(caller.stack_trace, lines)
        return OpenCall(module, path, *self._count_a_call(path, module), callers, line)

    def leaf(self, module: nn.Module, path: str, args: Args, kwargs: Kwargs, reason: str) -> object:
        if not path:
            self.session.fail(Cause.UNSUPPORTED, "it calls the root module, which cannot be a leaf")
        if reason:
            self.ledger.note_leaf(path, reason)
        unseen = self.log.ask(lambda: effects.layers_of(module) is None)
        # The caller still runs, but the node is marked as the leaf's own.
        caller = self.session.call
        stack, caller.stack = caller.stack, self._count_a_call(path, module)[0]
        try:
            return self.recorder.record("call_module", path, args, kwargs, unseen=unseen)
        finally:
            caller.stack = stack

    def trace_through(
        self, module: nn.Module, path: str, forward: AnyFunction, args: Args, kwargs: Kwargs
    ) -> object:
        """Record a module's own nodes. If that fails, take them back and make it a leaf."""
        open_call = partial(self._next_call, path, module)
        attempt = partial(self.attempts.attempt, open_call, forward, args, kwargs)
        # If the attempts fail, how they ended is filled in, for a replay to find.
        ending: list[Any] = self.log.ask(list)
        if ending:
            # The graph assumes nothing of a leaf, whose code or state may have changed since. So a
            # replay repeats the attempts only for their effects on the tracer, such as functions
            # kept whole, and then skips to the serial and the log position at which they ended.
            mark = self.attempts.begin(args, kwargs)
            with contextlib.suppress(Diverged, Exception):  # logged answers may not fit now
                attempt()
            self.attempts.take_back(mark)
        elif isinstance(result := attempt(), Untraceable):
            ending += [str(result), self.session.serial, len(self.log.answers)]
        else:
            return result
        self.leaves[path], self.session.serial, position = ending
        self.log.skip_to(position)
        return self.leaf(module, path, args, kwargs, self.leaves[path])

    def forward_of(self, module: nn.Module, name: str = "forward") -> AnyFunction:
        """The module's ``forward``, read as the model's code would, so that it is assumed."""
        forward = self.session.run(TRACING, getattr, module, name.partition(".")[0])
        if "." in name or (facts.has_traced_forward(module) and name == "forward"):
            forward = own_method(module, name)
        self.session.functions.note(forward)
        self.session.call.body = codes_of(forward)
        return partial(self.session.run, TRACING, forward)

    @paused
    def _bracket(self, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        """What ``nn.Module.__call__`` does for a module that is traced through."""
        call = self.session.call
        self.ledger.assume(call.path, facts.CALL, facts.CalledAs(facts.call_override(module)))
        overriding, call.overriding = call.overriding, None
        try:
            if self._hookable is None or call.path in self._hookable:
                output = self.brackets.run(call.path, self.forward_of(module), args, kwargs)
                if self.variables.are_set():
                    self._try_own_hooks(module, args, kwargs, output)
                return output
            self.ledger.assume(call.path, facts.UNHOOKED, facts.Unhooked())
            self.ledger.assume_no_global_hooks()
            return self.forward_of(module)(*args, **kwargs)
        finally:
            call.overriding = overriding

    def _try_own_hooks(self, module: nn.Module, *given: object) -> None:
        """Run the model's own hooks on the examples, to see what they add to a context variable."""
        module = self.shadows.existing(module) or module
        if self.log.ask(lambda: self.own_hooks.has_any(module)):
            args = module, *self.containers.examples_for(given, {})
            self.recorder.evaluator.evaluate("call_function", self.own_hooks.run, args, {}, True)

    def checkpoint(self, checkpoint: AnyFunction, /, *args: Any, **kwargs: object) -> object:
        """Record a checkpoint as one node. Only ``eager/naming.py`` traces through, for names."""
        if not getattr(self.builder.tracer, "opens_checkpoints", False):
            return self.recorder.record("call_function", checkpoint, args, kwargs, unseen=True)
        given = {name: each for name, each in kwargs.items() if name not in _CHECKPOINT_OPTIONS}
        start = len(self.builder.named)
        result = self.session.run(TRACING, *args, **given)
        for node, (path, _) in itertools.islice(self.builder.named.items(), start, None):
            if path == self.session.call.path:
                node.meta[IN_CHECKPOINT] = True
        return result


def codes_of(function: object) -> list[CodeType]:
    """The code of a function's decorators, and last its own."""
    codes: list[CodeType] = []
    while function is not None and len(codes) < 100:
        function = getattr(function, "func", None) or getattr(function, "__func__", function)
        codes += [function.__code__] if isinstance(function, FunctionType) else []
        function = getattr(function, "__wrapped__", None)
    return codes
