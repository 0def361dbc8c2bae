"""Recording ``no_grad``, ``autocast`` and their like as a pair of nodes."""

import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from fxhooks.compat import dispatcher
from fxhooks.compat.attention_priority import save_priority
from fxhooks.ir import modes
from fxhooks.objects import structures
from fxhooks.tracing.cpython import frames
from fxhooks.tracing.cpython.frames import Origin, origin_of
from fxhooks.tracing.cpython.patching import Patcher
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.options import AnyFunction, Args
from fxhooks.tracing.values import handlers
from fxhooks.tracing.values.builder import GraphBuilder, erase
from fxhooks.tracing.values.containers import Containers
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.operands import Operands
from fxhooks.tracing.values.proxies import Value

Context = contextlib.AbstractContextManager[object]


class Regions:
    """Turns a ``with`` block into an ``open_mode`` node and a ``close_mode`` node.

    A context that has a rule, such as ``autocast``, also takes effect while tracing, so that the
    example values have eager's dtypes. An unknown one is only recorded, and only where its
    function cannot be kept whole. Regions close in the reverse of the order in which they opened.
    """

    def __init__(
        self, builder: GraphBuilder, operands: Operands, containers: Containers, patcher: Patcher
    ) -> None:
        self.session = builder.session
        self.builder = builder
        self.operands = operands
        self.containers = containers
        self.patcher = patcher
        self.switches: list[fx.Node] = []  # the nodes that have changed a setting so far
        self._arguments: dict[int, tuple[Context, Args]] = {}
        self._restore_priority = save_priority()
        self._classes: list[type] = []
        self._unknown: dict[int, list[fx.Node]] = {}  # a reentrant lock may be open twice
        self._unentered: dict[int, fx.Node] = {}
        self._open: list[tuple[Context, fx.Node]] = []

    def catch(self, target: Any) -> None:
        """Record a class of contexts, or a function under ``contextlib.contextmanager``."""
        name = target.__name__
        if not isinstance(target, type):
            handler = partial(self._from_function, name)
            self.patcher.redirect(target, lambda original: self._while_tracing(original, handler))
            return
        self._classes.append(target)
        methods: dict[str, AnyFunction] = {"__enter__": self._enter, "__exit__": self._exit}
        if target not in (torch.no_grad, torch.enable_grad):
            methods["__init__"] = self._initialise
        for method, each in methods.items():
            patch = self._while_tracing(getattr(target, method), partial(each, name))
            self.patcher.set_attribute(target, method, patch)

    def understands(self, context: object) -> bool:
        generator = getattr(getattr(context, "gen", None), "gi_code", None)
        is_ours = generator is not None and origin_of(generator.co_filename) is Origin.FXHOOKS
        return is_ours or isinstance(context, tuple(self._classes))

    def catch_unknown(self, cls: Any) -> None:
        """Record each context of a class that has no rule as a pair of nodes, in the root's body.

        That body cannot be kept whole. The context is not entered while tracing, since its effects
        are not known.
        """
        for method, handler in (
            ("__enter__", self._enter_unknown),
            ("__exit__", self.close_unknown),
        ):
            self.patcher.set_attribute(
                cls, method, self._while_tracing(getattr(cls, method), handler)
            )

    def _enter_unknown(self, original: AnyFunction, context: Any) -> object:
        generator = getattr(getattr(context, "gen", None), "gi_code", None)
        is_traced = generator is not None and origin_of(generator.co_filename) not in (
            Origin.PYTHON,
            Origin.TORCH,
        )
        is_the_models = frames.enters_for_the_model(frames.running_frame())
        if is_traced or self.session.can_keep_whole or not is_the_models:
            return self.session.run(Phase.TRACING, original, context)
        if generator is None:
            return self.open_unknown(context, context)
        given = self.operands.lower((context.func, context.args, dict(context.kwds)), True, [])
        return self.open_unknown(context, self.builder.helper(structures.context_from, *given))

    def open_unknown(self, context: object, made: object) -> object:
        """Have the graph enter ``made``, which is ``context`` or a node that makes one like it."""
        if self.session.can_keep_whole:
            self.session.fail(Cause.EFFECT, f"it enters a {type(context).__name__}")
        node = made if isinstance(made, fx.Node) else self.operands.lower(made, True, [])
        opened = self.builder.helper(modes.open_mode, "context", node)
        self._unknown.setdefault(id(context), []).append(opened)
        self.builder.hold(opened)
        self.builder.journal.append(self.switches, opened)
        entered = self.builder.helper(getattr, opened, "entered")
        return self.builder.proxy(entered, Knowledge(foreign=True, uncertain=True))

    def close_unknown(self, original: AnyFunction, context: object, *error: object) -> object:
        if not self._unknown.get(id(context)):
            return self.session.run(Phase.TRACING, original, context, *error)
        self.builder.helper(modes.close_mode, self._unknown[id(context)].pop())
        return None

    def close_all(self) -> None:
        while self._open:
            self._open.pop()[0].__exit__(None, None, None)
        self._restore_priority()

    def _while_tracing(self, original: AnyFunction, handler: AnyFunction) -> AnyFunction:
        def patch(*args: object, **kwargs: object) -> object:
            if self.session.current_phase() is not Phase.TRACING:
                return original(*args, **kwargs)
            return self.session.run(Phase.PAUSED, handler, original, *args, **kwargs)

        return patch

    def _from_function(
        self, name: str, make: Callable[..., Context], /, *args: object, **kwargs: object
    ) -> Context:
        real_args, real_kwargs = self._examples_for(name, (args, kwargs))

        @contextlib.contextmanager
        def region() -> Any:
            context = self.session.run(Phase.PAUSED, make, *real_args, **real_kwargs)
            self.session.run(Phase.PAUSED, self._open_node, context, name, args, kwargs)
            try:
                yield self.session.run(Phase.PAUSED, context.__enter__)
            finally:
                self.session.run(Phase.PAUSED, self._exit, name, type(context).__exit__, context)

        return region()

    def _initialise(
        self, name: str, original: AnyFunction, context: Context, /, *args: object, **kwargs: object
    ) -> None:
        bound = inspect.signature(original).bind(context, *args, **kwargs)
        bound.apply_defaults()
        given = bound.args[1:]
        original(context, *self._examples_for(name, given))
        self._arguments[id(context)] = context, given
        if name == "set_grad_enabled":  # it acts at once, whether or not it is then entered
            node = self._unentered[id(context)] = self._switch(modes.switch_grad, *given)
            handlers.refuse_to_lose_a_cleanup(self.session, node)

    def _examples_for(self, name: str, given: Args) -> Any:
        inputs: list[Value] = []
        self.operands.lower(given, False, inputs)
        if not all(each.fx_known.is_known for each in inputs):
            reason = f"it gives {name} a value that is not known without example inputs"
            self.session.fail(Cause.NO_EXAMPLES, reason)
        return self.containers.examples_for(given, {})

    def _enter(self, name: str, original: AnyFunction, context: Context) -> object:
        if id(context) in self._arguments:
            given = self._arguments[id(context)][1]
        elif name in ("device", "StreamContext", "record_function"):
            self.session.fail(Cause.UNSUPPORTED, f"it enters a {name} that it has not made")
        elif name == "autocast":
            given = dispatcher.autocast_arguments(context)
        else:
            given = (context.mode,) if hasattr(context, "mode") else ()
        if id(context) in self._unentered:
            erase(self._unentered.pop(id(context)))
        self._open_node(context, name, given, {})
        return original(context)

    def _open_node(
        self, context: Context, name: str, args: Args, kwargs: dict[str, object]
    ) -> None:
        keywords = self.operands.lower(kwargs, False, [])
        node = self._switch(modes.open_mode, name, *args)
        node.kwargs = keywords
        self._open.append((context, node))

    def _exit(self, name: str, original: AnyFunction, context: Context, *error: object) -> object:
        result = original(context, *(error or (None, None, None)))
        if not self._open or self._open[-1][0] is not context:
            reason = f"it leaves a {name} region that it did not enter last"
            self.session.fail(Cause.UNSUPPORTED, reason)
        self.builder.helper(modes.close_mode, self._open.pop()[1])
        return result

    def _switch(self, target: AnyFunction, *args: object) -> fx.Node:
        node = self.builder.helper(target, *self.operands.lower(args, False, []))
        self.builder.hold(node)
        self.builder.journal.append(self.switches, node)
        return node
