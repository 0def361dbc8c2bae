"""The pair of shims round a module that is traced through.

For ``self.block(x, scale=2)`` the graph gets::

    call = enter(block, (x,), {"scale": 2}, "block")    # runs the pre-hooks
    x_1 = call[0]                                       # what they have made of `x`
    ...                                                 # the nodes of `block.forward(x_1, scale=2)`
    y_1 = leave(call, y)                                # runs the forward hooks

A hook may replace any tensor, so the model's code goes on with the proxies ``x_1`` and ``y_1``.
The constant ``2`` has no node. If a hook changes it, the shim stops the graph as a guard would,
and the trace of the continuation takes the hook's value over at that shim.
"""

import operator
from functools import partial
from typing import Any

from torch import fx

from fxhooks import shims
from fxhooks.ir import guards
from fxhooks.ir.nodes import Constant
from fxhooks.objects import layouts
from fxhooks.objects.layouts import LIVE
from fxhooks.objects.structures import forward_of
from fxhooks.tracing.options import AnyFunction, Args, Kwargs
from fxhooks.tracing.values.handlers import follow_handlers
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import Recorder


class Brackets:
    """Adds the ``enter`` and ``leave`` shims of one call at a time, and holds no state of its own.

    Each proxy in the arguments or the result is replaced by one that reads from the shim, so no
    value crosses the module's edge without passing its hooks. Mutable containers keep their
    identity, and are refilled with the new proxies.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.builder = recorder.builder
        self.decisions = recorder.decisions
        self.operands = recorder.operands
        self.containers = recorder.containers
        self.recorder = recorder

    def run(self, path: str, forward: AnyFunction, args: Args, kwargs: Kwargs) -> object:
        """Trace ``forward`` on what the pre-hooks will give it, and return what the hooks will."""
        helper, operands, containers = self.builder.helper, self.operands, self.containers
        given: dict[Any, object] = {**dict(enumerate(args)), **kwargs}
        lowered = [operands.lower(each, True, []) for each in given.values()]
        shapes = [containers.layout(each) for each in given.values()]
        shared = [
            (
                each,
                operands.bindings[id(each)].proxy,
                layouts.outline(each, containers.layout(each)),
            )
            for each in containers.mutable_in(given.values(), nested=False)
        ]
        count = len(args)
        layout = [(tuple(shapes[:count]), tuple(shapes[count:]))] if set(shapes) - {LIVE} else []
        keywords = dict(zip(kwargs, lowered[count:], strict=True))
        module = self.builder.helper_attribute(path)
        call = helper(shims.enter, module, tuple(lowered[:count]), keywords, path, *layout)
        follow_handlers(self.builder.session, call)  # a hook may raise
        if self.decisions.branching.is_here(at_shim=True):
            return self._finish_whole(call, [*given.values()])
        inside = [
            containers.rebind(each, shape, partial(helper, operator.getitem, call, key))
            for (key, each), shape in zip(given.items(), shapes, strict=True)
        ]
        received = [operands.bindings[id(each)].proxy for each, *_ in shared]

        output = forward(*inside[:count], **dict(zip(kwargs, inside[count:], strict=True)))

        self.decisions.settle()
        operands.flush()
        node, changed = self._leave(call, output)
        for (container, outer, before), inner in zip(shared, received, strict=True):
            # The caller goes on with its own container, whatever a pre-hook gave the module.
            if layouts.change(before, container, ""):
                self._require_same(path, inner.node, outer.node)
            containers.rebind(container, containers.layout(container), outer.node)
        return self._result(output, node, changed)

    def _leave(self, call: fx.Node, output: object) -> tuple[fx.Node, Value | None]:
        """Add the closing shim. With it comes its proxy, if a hook has changed a constant there."""
        result, shape = self.operands.lower(output, True, []), self.containers.layout(output)
        node = self.builder.helper(shims.leave, call, result, *([] if shape == LIVE else [shape]))
        self.builder.place(node, "<result>")
        follow_handlers(self.builder.session, node)
        return node, self._take_over(node)

    def _result(self, output: object, shim: fx.Node, changed: Value | None) -> object:
        """What the caller gets: ``output`` with each tensor read from the closing shim."""
        if changed is not None:
            return self.recorder.present(changed)
        return self.containers.rebind(output, self.containers.layout(output), shim)

    def _take_over(self, shim: fx.Node) -> Value | None:
        """If a continuation starts at this shim, a proxy for the value that the hooks left."""
        if not self.decisions.branching.is_here(at_shim=True):
            return None
        known = Knowledge(visible=True, from_data=True, foreign=True, from_unseen=True)
        proxy = self.builder.proxy(shim, known)
        self.decisions.branching.arrive(at_shim=True)
        return proxy

    def _finish_whole(self, call: fx.Node, given: list[object]) -> object:
        """A pre-hook has changed a constant, so the module runs whole on what the hook gave."""
        entered = self._take_over(call)
        path = self.builder.session.call.path
        self.decisions.ledger.note_leaf(path, "a pre-hook changes a constant that it is given")
        run = self.builder.proxy(self.builder.helper(Constant(forward_of)), Knowledge(forward_of))
        output = self.recorder.record(
            "call_method", "__call__", (run, entered, given), {}, unseen=True, name="forward"
        )
        return self._result(output, *self._leave(call, output))

    def _require_same(self, path: str, inner: fx.Node, outer: fx.Node) -> None:
        self.builder.helper(
            guards.guard,
            self.builder.helper(operator.is_, inner, outer),
            f"A pre-hook replaced a container that module {path!r} changes in place, which the "
            "graph cannot follow. Keep it whole with leaf_modules=.",
        )
