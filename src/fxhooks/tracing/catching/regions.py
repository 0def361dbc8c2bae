"""Recording ``no_grad``, ``autocast`` and their like as a pair of nodes."""

import contextlib
import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import fx

from fxhooks.compat import dispatcher
from fxhooks.compat.attention import save_priority
from fxhooks.ir import modes
from fxhooks.objects import structures
from fxhooks.tracing.cpython import frames
from fxhooks.tracing.cpython.frames import Origin
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.options import AnyFunction, Args, Kwargs
from fxhooks.tracing.values import handlers
from fxhooks.tracing.values.builder import erase
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import Recorder, RecorderClient

_NO_ERROR = (None, None, None)


class Regions(RecorderClient):
    """Turns a ``with`` block into an ``open_mode`` node and a ``close_mode`` node.

    A context that has a rule, such as ``autocast``, also takes effect while tracing, so that the
    example values have eager's dtypes. Those close in the reverse of the order in which they
    opened. An *unknown* context is only recorded, since its effects are not known, and only in
    code that cannot be kept whole. The handlers here get the patched method as ``original``.

    Attributes:
        switches: the nodes that have changed a setting so far.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.switches: list[fx.Node] = []
        self._classes: tuple[type, ...] = ()
        self._arguments: dict[int, tuple[object, Args, Kwargs]] = {}  # each context's, by its id
        self._unentered: dict[int, fx.Node] = {}
        self._open: list[tuple[Any, fx.Node]] = []
        self._unknown: dict[int, list[fx.Node]] = {}  # a reentrant lock may be open twice

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Catch the unknown classes of the plan, and afterwards close what is still open."""
        for _, cls in self.plan.opaque.values():
            if isinstance(cls, type) and hasattr(cls, "__exit__"):
                self._patch(cls, __enter__=self._enter_unknown, __exit__=self.close_unknown)
        restore_priority = save_priority()
        try:
            yield
        finally:
            while self._open:
                self._open.pop()[0].__exit__(*_NO_ERROR)
            restore_priority()

    def catch(self, target: Any) -> None:
        """Record a class of contexts, or a function under ``contextlib.contextmanager``."""
        name = target.__name__
        if not isinstance(target, type):
            handler = partial(self._from_function, name)
            return self.session.patcher.redirect(target, partial(self._substitute, handler))
        self._classes += (target,)
        self._patch(target, __enter__=partial(self._enter, name), __exit__=self._exit)
        if target not in (torch.no_grad, torch.enable_grad):
            self._patch(target, __init__=partial(self._initialise, name))

    def _patch(self, cls: type, **methods: AnyFunction) -> None:
        for name, handler in methods.items():
            substitute = self._substitute(handler, getattr(cls, name))
            self.session.patcher.set_attribute(cls, name, substitute)

    def _substitute(self, handler: AnyFunction, original: AnyFunction) -> AnyFunction:
        return self.recorder.substitutes.make(original, partial(handler, original))

    def understands(self, context: object) -> bool:
        return isinstance(context, self._classes) or origin_of_generator(context) is Origin.FXHOOKS

    # Contexts with a rule

    def _from_function(self, name: str, make: AnyFunction, /, *args: Any, **kwargs: Any) -> object:
        real_args, real_kwargs = self._examples_for(name, (args, kwargs))
        paused: Any = partial(self.session.run, Phase.PAUSED)

        @contextlib.contextmanager
        def region() -> Iterator[object]:
            context = paused(make, *real_args, **real_kwargs)
            self._arguments[id(context)] = context, args, kwargs
            entered = paused(self._enter, name, type(context).__enter__, context)
            try:
                yield entered
            finally:
                paused(self._exit, type(context).__exit__, context)

        return region()

    def _initialise(self, name: str, original: AnyFunction, /, *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        context, given = bound.args[0], bound.args[1:]
        original(context, *self._examples_for(name, given))
        self._arguments[id(context)] = context, given, {}
        if name == "set_grad_enabled":  # it acts at once, whether or not it is then entered
            (mode,) = self.operands.lower(given, False, [])
            node = self._unentered[id(context)] = self._switch(modes.switch_grad, mode)
            handlers.refuse_to_lose_a_cleanup(self.session, node)

    def _examples_for(self, name: str, given: Args) -> Any:
        inputs: list[Value] = []
        self.operands.lower(given, False, inputs)
        if not all(each.fx_known.is_known for each in inputs):
            reason = f"it gives {name} a value that is not known without example inputs"
            self.session.fail(Cause.NO_EXAMPLES, reason)
        return self.containers.examples_for(given, {})

    def _enter(self, name: str, original: AnyFunction, context: Any) -> object:
        args: Args = (context.mode,) if hasattr(context, "mode") else ()
        kwargs: Kwargs = {}
        if id(context) in self._arguments:
            _, args, kwargs = self._arguments[id(context)]
        elif name in ("device", "StreamContext", "record_function"):
            self.session.fail(Cause.UNSUPPORTED, f"it enters a {name} that it has not made")
        elif name == "autocast":
            args = dispatcher.autocast_arguments(context)
        if id(context) in self._unentered:
            erase(self._unentered.pop(id(context)))
        args, kwargs = self.operands.lower((args, kwargs), False, [])
        node = self._switch(modes.open_mode, name, *args)
        node.kwargs = kwargs
        self._open.append((context, node))
        return original(context)

    def _exit(self, original: AnyFunction, context: object, *error: object) -> object:
        result = original(context, *(error or _NO_ERROR))
        if not self._open or self._open[-1][0] is not context:
            reason = f"it leaves a {type(context).__name__} region that it did not enter last"
            self.session.fail(Cause.UNSUPPORTED, reason)
        self.builder.helper(modes.close_mode, self._open.pop()[1])
        return result

    def _switch(self, target: AnyFunction, *args: object) -> fx.Node:
        node = self.builder.helper(target, *args)
        self.builder.hold(node)
        self.journal.append(self.switches, node)
        return node

    # Unknown contexts

    def _enter_unknown(self, original: AnyFunction, context: Any) -> object:
        origin = origin_of_generator(context)
        is_traced = origin not in (None, Origin.PYTHON, Origin.TORCH)
        is_the_models = frames.enters_for_the_model(frames.running_frame())
        if is_traced or self.session.can_keep_whole or not is_the_models:
            return self.session.run(Phase.TRACING, original, context)
        if origin is None:
            return self.open_unknown(context, context)
        call = self.operands.lower((context.func, context.args, {**context.kwds}), True, [])
        return self.open_unknown(context, self.builder.helper(structures.context_from, *call))

    def open_unknown(self, context: object, made: object) -> object:
        """Have the graph enter ``made``, which is ``context`` or a node that makes one like it."""
        if self.session.can_keep_whole:
            self.session.fail(Cause.EFFECT, f"it enters a {type(context).__name__}")
        node = made if isinstance(made, fx.Node) else self.operands.lower(made, True, [])
        opened = self._switch(modes.open_mode, "context", node)
        self._unknown.setdefault(id(context), []).append(opened)
        entered = self.builder.helper(getattr, opened, "entered")
        return self.builder.proxy(entered, Knowledge(foreign=True, uncertain=True))

    def close_unknown(self, original: AnyFunction, context: object, *error: object) -> object:
        if not self._unknown.get(id(context)):
            return self.session.run(Phase.TRACING, original, context, *error)
        self.builder.helper(modes.close_mode, self._unknown[id(context)].pop())
        return None


def origin_of_generator(context: object) -> Origin | None:
    """Whose function has made a context, if that is under ``contextlib.contextmanager``."""
    code = getattr(getattr(context, "gen", None), "gi_code", None)
    return code and frames.origin_of(code.co_filename)
