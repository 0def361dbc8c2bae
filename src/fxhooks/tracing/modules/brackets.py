"""The pair of shims round a module that is traced through."""

import operator
from functools import partial
from typing import Any

from torch import fx

from fxhooks.runtime import guards, layouts, shims
from fxhooks.runtime.layouts import LIVE
from fxhooks.tracing.options import AnyFunction, Args, Kwargs
from fxhooks.tracing.values.builder import GraphBuilder
from fxhooks.tracing.values.containers import Containers
from fxhooks.tracing.values.decisions import Decisions
from fxhooks.tracing.values.operands import Operands


class Brackets:
    def __init__(
        self,
        builder: GraphBuilder,
        decisions: Decisions,
        operands: Operands,
        containers: Containers,
    ) -> None:
        self.builder = builder
        self.decisions = decisions
        self.operands = operands
        self.containers = containers

    def run(self, path: str, forward: AnyFunction, args: Args, kwargs: Kwargs) -> object:
        """Trace ``forward`` on what the pre-hooks will give it, and return what the hooks will."""
        helper, operands, containers = self.builder.helper, self.operands, self.containers
        given: dict[Any, object] = {**dict(enumerate(args)), **kwargs}
        lowered = [operands.lower(each, True, []) for each in given.values()]
        shapes = [containers.layout(each) for each in given.values()]
        shared = [
            (each, operands.bindings[id(each)].node, layouts.outline(each, containers.layout(each)))
            for each in containers.mutable_in(given.values(), nested=False)
        ]
        count = len(args)
        layout = [(tuple(shapes[:count]), tuple(shapes[count:]))] if set(shapes) - {LIVE} else []
        keywords = dict(zip(kwargs, lowered[count:], strict=True))
        call = helper(
            shims.enter, operands.module(path), tuple(lowered[:count]), keywords, path, *layout
        )
        inside = [
            containers.rebind(each, shape, partial(helper, operator.getitem, call, key))
            for (key, each), shape in zip(given.items(), shapes, strict=True)
        ]
        received = [operands.bindings[id(each)].node for each, *_ in shared]

        output = forward(*inside[:count], **dict(zip(kwargs, inside[count:], strict=True)))

        self.decisions.settle()
        operands.flush()
        result, shape = operands.lower(output, True, []), containers.layout(output)
        node = helper(shims.leave, call, result, *([] if shape == LIVE else [shape]))
        for (container, outer, before), inner in zip(shared, received, strict=True):
            # The caller goes on with its own container, whatever a pre-hook gave the module.
            if layouts.change(before, container, ""):
                self._require_same(path, inner, outer)
            containers.rebind(container, containers.layout(container), outer)
        return containers.rebind(output, containers.layout(output), node)

    def _require_same(self, path: str, inner: fx.Node, outer: fx.Node) -> None:
        self.builder.helper(
            guards.guard,
            self.builder.helper(operator.is_, inner, outer),
            f"A pre-hook replaced a container that module {path!r} changes in place, which the "
            "graph cannot follow. Keep it whole with leaf_modules=.",
        )
