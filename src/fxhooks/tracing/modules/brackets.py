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

from torch import fx

from fxhooks import shims
from fxhooks.ir import guards
from fxhooks.objects import layouts
from fxhooks.objects.layouts import LIVE
from fxhooks.objects.structures import run_entered
from fxhooks.tracing.options import AnyFunction, Args, Kwargs
from fxhooks.tracing.values.handlers import follow_handlers
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import RecorderClient

_REPLACED = (
    "A pre-hook replaced a container that module {!r} changes in place, which the graph cannot "
    "follow. Keep it whole with leaf_modules=."
)


class Brackets(RecorderClient):
    """Adds the ``enter`` and ``leave`` shims of one call at a time, and holds no state of its own.

    Each proxy in the arguments or the result is replaced by one that reads from the shim, so no
    value crosses the module's edge without passing its hooks. Mutable containers keep their
    identity, and are refilled with the new proxies.
    """

    def run(self, path: str, forward: AnyFunction, args: Args, kwargs: Kwargs) -> object:
        """Trace ``forward`` on what the pre-hooks will give it, and return what the hooks will."""
        helper, bindings, containers = self.builder.helper, self.operands.bindings, self.containers
        lowered = [self.operands.lower(each, True, []) for each in (args, *kwargs.values())]
        shapes = [tuple(map(containers.layout, each)) for each in (args, kwargs.values())]
        layout = [tuple(shapes)] if {*shapes[0], *shapes[1]} - {LIVE} else []
        # The containers that the caller shares with the module. `outer` has the caller's twin of
        # each, and `inner` the one that the pre-hooks have left for the module.
        shared = list(containers.mutable_in([*args, *kwargs.values()], nested=False))
        outer = [(bindings[id(v)], layouts.outline(v, containers.layout(v))) for v in shared]
        keywords = dict(zip(kwargs, lowered[1:], strict=True))
        call = helper(shims.enter, helper(path), lowered[0], keywords, path, *layout)
        if (entered := self._pass_shim(call)) is not None:
            self.ledger.note_leaf(path, "a pre-hook changes a constant that it is given")
            given, inner = (entered, [*args, *kwargs.values()]), []
            output = self.recorder.call_whole(run_entered, "forward", given, {})
        else:
            read = partial(helper, operator.getitem, call)
            args = tuple(containers.rebind(v, partial(read, key)) for key, v in enumerate(args))
            kwargs = {key: containers.rebind(v, partial(read, key)) for key, v in kwargs.items()}
            inner = [bindings[id(each)] for each in shared]
            output = forward(*args, **kwargs)
            self.decisions.settle()
            self.operands.flush()

        result, shape = self.operands.lower(output, True, []), containers.layout(output)
        end = helper(shims.leave, call, result, *([] if shape == LIVE else [shape]))
        self.builder.place(end, "<result>", self.session.lines.running())
        changed = self._pass_shim(end)
        # The caller goes on with its own containers, whatever a pre-hook gave the module.
        for (own, before), received in zip(outer, inner, strict=False):
            if layouts.change(before, own.container, ""):
                is_same = helper(operator.is_, received.node, own.node)
                helper(guards.guard, is_same, _REPLACED.format(path))
            containers.rebind(own.container, own.node)
        return containers.rebind(output, end) if changed is None else self.recorder.present(changed)

    def _pass_shim(self, shim: fx.Node) -> Value | None:
        """If a continuation starts at this shim, a proxy for the value that the hooks left."""
        follow_handlers(self.session, shim)  # a hook may raise
        if not self.decisions.branching.is_here(at_guard=False):
            return None
        known = Knowledge(visible=True, from_data=True, foreign=True, from_unseen=True)
        proxy = self.builder.proxy(shim, known)
        self.decisions.branching.arrive()
        return proxy
