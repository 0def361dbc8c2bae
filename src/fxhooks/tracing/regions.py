"""Recording ``no_grad``, ``autocast`` and their like as a pair of nodes."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fxhooks import torch_private
from fxhooks.runtime import modes
from fxhooks.tracing import evaluation
from fxhooks.tracing.proxies import Value
from fxhooks.tracing.session import Phase

if TYPE_CHECKING:
    from fxhooks.tracing.run import Trace


class Regions:
    """The contexts also take effect while tracing, so that example values have eager's dtypes."""

    def __init__(self, trace: "Trace") -> None:
        self.trace = trace
        self.session = trace.session
        self.has_switched = False
        self._arguments: dict[int, tuple[Any, tuple[Any, ...]]] = {}
        self._switches: dict[int, fx.Node] = {}
        self._open: list[tuple[Any, fx.Node]] = []

    def install(self) -> None:
        for name, cls in modes.CONTEXTS.items():
            self._patch(cls, "__enter__", self._enter, name)
            self._patch(cls, "__exit__", self._exit, name)
            if cls not in (torch.no_grad, torch.enable_grad):
                self._patch(cls, "__init__", self._initialise, name)

    def close_all(self) -> None:
        while self._open:
            self._open.pop()[0].__exit__(None, None, None)

    def _patch(self, cls: type, method: str, handler: Callable[..., Any], name: str) -> None:
        original, session = getattr(cls, method), self.session

        def patch(context: Any, *args: Any, **kwargs: Any) -> Any:
            if session.current_phase() is not Phase.TRACING:
                return original(context, *args, **kwargs)
            return session.run(Phase.PAUSED, handler, name, original, context, args, kwargs)

        self.trace.patcher.set_attribute(cls, method, patch)

    def _initialise(self, name: str, original: Any, context: Any, args: Any, kwargs: Any) -> None:
        bound = inspect.signature(original).bind(context, *args, **kwargs)
        bound.apply_defaults()
        given = bound.args[1:]
        if any(isinstance(each, Value) and not each.fx_known.is_known for each in given):
            self.session.fail(f"it gives {name} a value that is not known without example inputs")
        original(context, *evaluation.realize(self.trace, given, {}))
        self._arguments[id(context)] = context, given
        if name == "set_grad_enabled":  # it acts at once, whether or not it is then entered
            self.has_switched = True
            self._switches[id(context)] = self._node(modes.switch_grad, *given)

    def _enter(self, name: str, original: Any, context: Any, args: Any, kwargs: Any) -> Any:
        if id(context) in self._arguments:
            given = self._arguments[id(context)][1]
        elif name == "autocast":
            given = torch_private.autocast_arguments(context)
        else:
            given = (context.mode,) if hasattr(context, "mode") else ()
        switch = self._switches.pop(id(context), None)
        if switch is not None:
            switch.graph.erase_node(switch)
        self.has_switched = True
        self._open.append((context, self._node(modes.open_mode, name, *given)))
        return original(context)

    def _exit(self, name: str, original: Any, context: Any, args: Any, kwargs: Any) -> Any:
        result = original(context, *args, **kwargs)
        if not self._open or self._open[-1][0] is not context:
            self.session.fail(f"it leaves a {name} region that it did not enter last")
        self.trace.graph.helper(modes.close_mode, self._open.pop()[1])
        return result

    def _node(self, target: Any, *args: Any) -> fx.Node:
        return self.trace.graph.helper(target, *self.trace.lowering.lower(args, False, []))
