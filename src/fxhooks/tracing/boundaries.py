"""Values that cross a module's edge, where a hook or a leaf may replace or change them."""

import functools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fxhooks.runtime import guards, structures
from fxhooks.runtime.layouts import FIXED, LIVE
from fxhooks.tracing.kinds import UNKNOWN, Knowledge
from fxhooks.tracing.lowering import LITERAL_TYPES, closure_of
from fxhooks.tracing.proxies import Method, Value

if TYPE_CHECKING:
    from fxhooks.tracing.run import Trace


class Boundaries:
    def __init__(self, trace: "Trace") -> None:
        self.trace = trace
        self.lowering = trace.lowering

    def is_structure(self, value: Any) -> bool:
        """Whether this is a container or object that the traced code made."""
        if type(value) in LITERAL_TYPES or type(value) in (Value, Method):
            return False
        is_new = type(value) is tuple or id(value) not in self.trace.watcher.sources
        return is_new and structures.storage_of(value) is not None

    def layout(self, value: Any) -> Any:
        if isinstance(value, Value):
            known = value.fx_known
            # A flag that the entry check may vouch for must stay what the check saw.
            return FIXED if known.assume and known.kind is bool else LIVE
        if isinstance(value, torch.Tensor):
            return LIVE
        if not self.is_structure(value):
            return FIXED
        items, attributes = (tuple(map(self.layout, g.values())) for g in structures.parts(value))
        is_constant = isinstance(value, tuple) and all(each == FIXED for each in items)
        return FIXED if is_constant else (items, attributes)

    def rebind(self, value: Any, layout: Any, make_node: Callable[[], fx.Node]) -> Any:
        """``value`` with each live part read from a new node. Mutable containers stay the same
        objects, so that the model's code sees them shared as in eager.
        """
        if layout == FIXED:
            return value
        node = make_node()
        if layout == LIVE:
            proxy = value if isinstance(value, Value) else self.lowering.lift(value)
            return Value(node, self.trace, proxy.fx_known.handed_on())
        items, attributes = (
            {
                key: self.rebind(
                    each, inner, functools.partial(self.lowering.part, node, value, how, key)
                )
                for (key, each), inner in zip(group.items(), layouts, strict=True)
            }
            for how, group, layouts in zip(
                ("item", "field"), structures.parts(value), layout, strict=True
            )
        )
        if isinstance(value, tuple):
            return structures.build(type(value), items, attributes)
        structures.refill(value, items, attributes)
        self.lowering.set_binding(value, node)
        return value

    def containers(self, values: Iterable[Any], nested: bool) -> Iterator[Any]:
        """The mutable containers in ``values``; with ``nested``, also those that they hold."""
        pending, seen = list(values), set()
        while pending:
            value = pending.pop()
            if type(value) in LITERAL_TYPES or type(value) is Value or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, types.FunctionType):
                if nested and self.trace.monitor.is_local(value.__code__):
                    pending += _captured(value)
                continue
            is_callable = isinstance(value, types.MethodType | functools.partial)
            if not (self.is_structure(value) or (nested and is_callable)):
                continue
            is_mutable = not (is_callable or isinstance(value, tuple))
            if is_mutable:
                yield value
            if nested or not is_mutable:
                items, attributes = structures.contents(value) or ({}, {})
                pending += [*items.values(), *attributes.values()]

    def save(self, values: Iterable[Any]) -> Callable[[], None]:
        """A function that puts the containers in ``values`` back as they are now."""
        saved = [(each, structures.parts(each)) for each in self.containers(values, nested=True)]

        def restore() -> None:
            for container, parts in saved:
                structures.refill(container, *parts)

        return restore

    def absorb(self, values: Iterable[Any], copies: dict[int, Any] | None) -> None:
        """Read the containers in ``values`` again, after unseen code has had them.

        ``copies`` holds, by a container's id, what that code made of it on example values.
        """
        found = [
            each for each in self.containers(values, True) if id(each) in self.lowering.bindings
        ]
        originals = {id(copies[id(each)]): each for each in found} if copies else {}
        for container in found:
            node = self.lowering.bindings[id(container)].node
            before = structures.parts(container)
            after = structures.parts(copies[id(container)]) if copies else before
            if isinstance(container, list | dict):
                size = self.trace.graph.helper(len, node)
                self.trace.decisions.require(
                    self.trace.graph.helper(operator.eq, size, len(after[0])),
                    f"a leaf leaves a {type(container).__name__} with {len(after[0])} items",
                )
            fresh: list[dict[Any, Any]] = [{}, {}]
            for how, old, new, result in zip(("item", "field"), before, after, fresh, strict=True):
                for key, each in new.items():
                    part = functools.partial(self.lowering.part, node, container, how, key)
                    if id(each) in originals:
                        result[key] = originals[id(each)]
                    else:
                        result[key] = self._reread(part, old.get(key), each if copies else UNKNOWN)
            structures.refill(container, *fresh)
            self.lowering.set_binding(container, node)

    def _reread(self, make_node: Callable[[], fx.Node], old: Any, example: Any) -> Any:
        if isinstance(old, torch.Tensor):
            old = self.lowering.lift(old)
        is_unchanged = example is UNKNOWN or example is old
        if isinstance(old, Value):
            known = old.fx_known.handed_on()
            known.from_data |= known.is_tensor
        elif is_unchanged and type(old) not in LITERAL_TYPES:
            return old
        else:
            known = Knowledge(from_data=isinstance(example, torch.Tensor), foreign=True)
            example = old if example is UNKNOWN else example
        if example is not UNKNOWN:
            known.value, known.kind = example, type(example)
        return self.trace.recorder.result(make_node(), known)

    def require_same(self, inner: fx.Node, outer: fx.Node) -> None:
        same = self.trace.graph.helper(operator.is_, inner, outer)
        self.trace.graph.helper(
            guards.guard,
            same,
            f"A pre-hook replaced a container that module {self.trace.session.frame.path!r} "
            "changes in place, which the graph cannot follow. Keep it whole with leaf_modules=.",
        )


def _captured(function: types.FunctionType) -> list[Any]:
    try:
        return list(closure_of(function))
    except ValueError:  # a variable that it closes over has no value yet
        return []
