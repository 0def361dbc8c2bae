"""Calls of modules: a node for a leaf, or the module's own nodes between two shims."""

import contextvars
import functools
import operator
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fxhooks import torch_private
from fxhooks.graph import effects
from fxhooks.runtime import layouts, shims
from fxhooks.runtime.assumptions import facts
from fxhooks.runtime.assumptions.facts import CALL, UNHOOKED, AmbientFact
from fxhooks.runtime.layouts import LIVE
from fxhooks.tracing import locations
from fxhooks.tracing.locations import Origin
from fxhooks.tracing.session import Frame, Phase, Untraceable, paused

if TYPE_CHECKING:
    from fxhooks.tracing.run import Trace


class Calls:
    def __init__(self, trace: "Trace") -> None:
        self.trace = trace
        self.session = trace.session
        self.failures: dict[str, Untraceable] = {}
        self._counts: Counter[str] = Counter()
        self._context = dict(contextvars.copy_context())

    def install(self) -> None:
        overrides = {facts.call_override(each) for each in self.trace.tree.modules.values()}
        for cls in (nn.Module, *filter(None, overrides)):
            self._patch(cls)

    def _patch(self, cls: type) -> None:
        original, session = vars(cls)["__call__"], self.session

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            phase = session.current_phase()
            if phase is Phase.TRACING and session.frame.overriding is not module:
                return self._start(module, None if cls is nn.Module else original, args, kwargs)
            if phase is Phase.PAUSED or cls is not nn.Module:
                return original(module, *args, **kwargs)
            if phase is Phase.TRACING:
                return self.bracket(module, *args, **kwargs)
            return self._evaluate(module, args, kwargs)

        self.trace.patcher.set_attribute(cls, "__call__", call)

    def _evaluate(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Run a module on example values, with none of the user's hooks."""
        if self.trace.shadows.is_real(module):
            module = self.trace.attributes.shadow(module)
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

    def _is_the_models_own(self, hook: Any) -> bool:
        """Whether the library that defines the model uses this hook, as to collect its outputs."""
        code = getattr(hook, "__code__", None)
        if code is None or locations.origin_of(code.co_filename) is not Origin.INSTALLED:
            return False
        return str(hook.__module__).partition(".")[0] in self._packages

    @functools.cached_property
    def _packages(self) -> set[str]:
        return {type(m).__module__.partition(".")[0] for m in self.trace.tree.modules.values()}

    @paused
    def _start(self, module: nn.Module, override: Any, args: Any, kwargs: Any) -> Any:
        trace = self.trace
        trace.decisions.settle()
        path = trace.tree.path_of(module)
        if path is None:
            return self._call_outsider(module, args, kwargs)
        module = trace.tree.modules[path]
        self._refuse_context_variables(module)
        forward = functools.partial(self.bracket, module)
        if override is not None:
            forward = functools.partial(self._run_override, override, module)
        return trace.tracer.call_module(module, forward, args, kwargs)

    def _call_outsider(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.trace.shadows.is_real(module):
            self._refuse_context_variables()
            record = self.trace.recorder.record
            return record("call_method", "__call__", (module, *args), kwargs, unseen=True)
        # It is bare, or made within forward as a slice of a Sequential is. Shims need a path.
        if torch_private.has_hooks(module):
            self.session.fail("it puts hooks on a module that it makes")
        self.session.ambient[UNHOOKED,] = AmbientFact(UNHOOKED, (), False)
        return self.session.run(Phase.TRACING, module.forward, *args, **kwargs)

    def _refuse_context_variables(self, if_hooked: nn.Module | None = None) -> None:
        """Code that the graph calls would not find what the traced code has put there."""
        for variable, value in contextvars.copy_context().items():
            is_empty = value is None or (isinstance(value, dict | list) and not value)
            if is_empty or value is self._context.get(variable):
                continue
            if if_hooked is None or torch_private.has_hooks(if_hooked):
                self.session.fail(
                    f"it sets the context variable {variable.name!r} around a hook or a leaf"
                )

    def _run_override(self, override: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.session.frame.overriding = module
        return self.session.run(Phase.TRACING, override, module, *args, **kwargs)

    def _push(self, path: str, module: nn.Module) -> Frame:
        count = self._counts[path]
        self.session.remember(self._counts, path, count + 1)
        key = f"{path}@{count}" if count else path
        frame = Frame(path, {**self.session.frame.stack, key: (path, type(module))})
        self.session.frames.append(frame)
        return frame

    def leaf(self, module: nn.Module, path: str, args: Any, kwargs: Any, reason: str | None) -> Any:
        if not path:
            self.session.fail("it calls the root module, which cannot be a leaf")
        if reason:
            self.session.leaves.setdefault(path, reason)
        unseen = effects.layers_of(module) is None
        if unseen:
            self._refuse_context_variables()
        # The caller still runs, but the node is marked as the leaf's own.
        frame = self.session.frame
        stack, frame.stack = frame.stack, self._push(path, module).stack
        self.session.frames.pop()
        try:
            return self.trace.recorder.record("call_module", path, args, kwargs, unseen=unseen)
        finally:
            frame.stack = stack

    def trace_through(
        self, module: nn.Module, path: str, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Record a module's own nodes. If that fails, take them back and make it a leaf."""
        result = self._attempt(module, forward, args, kwargs, lambda: self._push(path, module))
        if not isinstance(result, Untraceable):
            return result
        self.failures[path] = result
        return self.leaf(module, path, args, kwargs, str(result))

    def method(self, module: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """The same for a method other than ``forward``, which becomes one node if it fails."""
        session, bound = self.session, getattr(module, name)
        self.trace.decisions.settle()

        def push() -> Frame:
            session.frames.append(Frame(session.frame.path, session.frame.stack))
            return session.frame

        body = functools.partial(session.run, Phase.TRACING, bound)
        result = self._attempt(module, body, args, kwargs, push)
        if not isinstance(result, Untraceable):
            return result
        if result.raised is not None:  # the caller may be waiting for it
            raise result.raised
        self._refuse_context_variables()
        reason = f"its method `{name}` is called whole, because {result}"
        session.leaves.setdefault(str(self.trace.tree.path_of(module)), reason)
        return self.trace.recorder.record("call_method", name, (module, *args), kwargs, unseen=True)

    def _attempt(
        self, module: nn.Module, body: Any, args: Any, kwargs: Any, push: Callable[[], Frame]
    ) -> Any:
        """What ``body`` returns; or its failure, with all that it has recorded taken back."""
        trace, grad_mode = self.trace, torch.is_grad_enabled()
        undo = [trace.graph.checkpoint(), self.session.checkpoint()]
        undo.append(trace.boundaries.save([*args, *kwargs.values()]))
        frame = push()
        try:
            return self.run(module, body, args, kwargs)
        except Untraceable as error:
            failure = error
            if not trace.options.auto_leaf:
                self.session.frames[-2].failure = failure
                raise
        finally:
            self.session.frames.pop()
            self.session.frame.containers.update(frame.containers)
        trace.decisions.tentative.clear()
        torch.set_grad_enabled(grad_mode)
        for step in undo:
            step()
        return failure

    def run(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call ``forward`` for the frame that is open. Any failure comes out as ``Untraceable``."""
        frame, watcher, cls = self.session.frame, self.trace.watcher, type(module)
        entries = [watcher.watch_namespace(module, "an attribute of the module")]
        if locations.origin_of_class(cls) is Origin.USER:
            entries.append(watcher.watch_namespace(cls, f"the class {cls.__name__}"))
        frame.watch(entries)
        result = None
        try:
            result = forward(*args, **kwargs)
            self.trace.decisions.settle()
        except Untraceable as error:
            frame.failure = frame.failure or error
        except Exception as error:
            if frame.failure is None:
                cause = f"tracing it raises {type(error).__name__}: {error}"
                frame.failure = Untraceable(cause, locations.raised_at(error))
                frame.failure.raised = error
            frame.failure.__cause__ = frame.failure.__cause__ or error
        written = [each for each in frame.watched.values() if each.settle()]
        if written and frame.failure is None:
            cause = f"it depends on {written[0].name}, which is Python state that forward changes"
            frame.failure = Untraceable(cause, locations.definition_of(module.forward))
        if frame.failure is not None:
            if frame.failure.path is None:
                frame.failure.path = frame.path
            raise frame.failure
        return result

    def forward_of(self, module: nn.Module, name: str = "forward") -> Any:
        """The module's ``forward``, read as the model's code would, so that it is assumed."""
        forward = self.session.run(Phase.TRACING, getattr, module, name)
        return functools.partial(self.session.run, Phase.TRACING, forward)

    @paused
    def bracket(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """What ``nn.Module.__call__`` does for a module that is traced through."""
        frame = self.session.frame
        self.session.assume(frame.path, CALL, facts.CalledAs(facts.call_override(module)))
        overriding, frame.overriding = frame.overriding, None
        try:
            if self.trace.is_hookable(module):
                return self._between_shims(module, frame.path, args, kwargs)
            self.session.assume(frame.path, UNHOOKED, facts.Unhooked())
            self.session.ambient[UNHOOKED,] = AmbientFact(UNHOOKED, (), False)
            return self.forward_of(module)(*args, **kwargs)
        finally:
            frame.overriding = overriding

    def _between_shims(self, module: nn.Module, path: str, args: Any, kwargs: Any) -> Any:
        trace = self.trace
        helper, lowering, boundaries = trace.graph.helper, trace.lowering, trace.boundaries
        given = {**dict(enumerate(args)), **kwargs}
        lowered = [lowering.lower(each, True, []) for each in given.values()]
        shapes = [boundaries.layout(each) for each in given.values()]
        shared = [
            (each, lowering.bindings[id(each)].node, layouts.outline(each, boundaries.layout(each)))
            for each in boundaries.containers(given.values(), nested=False)
        ]
        count = len(args)
        layout = [(tuple(shapes[:count]), tuple(shapes[count:]))] if set(shapes) - {LIVE} else []
        keywords = dict(zip(kwargs, lowered[count:], strict=True))
        call = helper(
            shims.enter, lowering.module(path), tuple(lowered[:count]), keywords, path, *layout
        )
        inside = [
            boundaries.rebind(each, shape, functools.partial(helper, operator.getitem, call, key))
            for (key, each), shape in zip(given.items(), shapes, strict=True)
        ]
        received = [lowering.bindings[id(each)].node for each, *_ in shared]

        output = self.forward_of(module)(
            *inside[:count], **dict(zip(kwargs, inside[count:], strict=True))
        )

        trace.decisions.settle()
        lowering.flush()
        result, shape = lowering.lower(output, True, []), boundaries.layout(output)
        node = helper(shims.leave, call, result, *([] if shape == LIVE else [shape]))
        for (container, outer, before), inner in zip(shared, received, strict=True):
            # The caller goes on with its own container, whatever a pre-hook gave the module.
            if layouts.change(before, container, ""):
                boundaries.require_same(inner, outer)
            boundaries.rebind(container, boundaries.layout(container), lambda outer=outer: outer)  # type: ignore[misc]
        return boundaries.rebind(output, boundaries.layout(output), lambda: node)
