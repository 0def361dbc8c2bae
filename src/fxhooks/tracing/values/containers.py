"""Values that cross a module's edge, where a hook or a leaf may replace or change them."""

import functools
import gc
import operator
import types
from collections.abc import Callable, Iterable, Iterator, MappingView
from functools import partial
from typing import Any

import torch
from torch import fx

from fxhooks.objects import nesting, structures
from fxhooks.objects.layouts import FIXED, LIVE
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.examples.shadows import Shadows
from fxhooks.tracing.examples.watcher import Watcher
from fxhooks.tracing.values.builder import GraphBuilder
from fxhooks.tracing.values.decisions import Decisions
from fxhooks.tracing.values.knowledge import UNKNOWN, Knowledge
from fxhooks.tracing.values.operands import LITERAL_TYPES, Operands, closure_of
from fxhooks.tracing.values.proxies import Method, Value


class Containers:
    """Keeps the lists, dicts and objects of the model's code in step with those of the graph.

    The model's code holds a real container with proxies in it. Once that crosses a module's edge,
    a node makes its twin at run time (``Operands.bindings``). The model's changes flow to the twin
    as ``amend`` or ``refill`` nodes. The changes of hooks and leaves flow back when ``rebind`` or
    ``absorb`` replaces each proxy in the container with a new read of the twin.
    """

    def __init__(
        self,
        builder: GraphBuilder,
        decisions: Decisions,
        operands: Operands,
        shadows: Shadows,
        watcher: Watcher,
    ) -> None:
        self.builder = builder
        self.decisions = decisions
        self.operands = operands
        self.shadows = shadows
        self.watcher = watcher
        self.is_local = builder.session.functions.is_local
        self._exposed: dict[int, object] = {}  # by id, those that a hook or a leaf has seen

    def is_structure(self, value: object) -> bool:
        """Whether this is a container or object that the traced code made."""
        if type(value) in LITERAL_TYPES or type(value) in (Value, Method):
            return False
        if value in self.operands.substitutes:
            return False
        is_new = type(value) is tuple or id(value) not in self.watcher.sources
        return is_new and structures.storage_of(value) is not None

    def layout(self, value: object) -> object:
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

    def rebind(self, value: object, layout: Any, source: fx.Node | Callable[[], fx.Node]) -> object:
        """``value`` with each live part read from a new node. Mutable containers stay the same
        objects, so that the model's code sees them shared as in eager.
        """
        if layout == FIXED:
            return value
        node = source if isinstance(source, fx.Node) else source()
        if layout == LIVE:
            proxy = self.operands.as_proxy(value)
            return self.builder.proxy(node, proxy.fx_known.handed_on())
        items, attributes = (
            {
                key: self.rebind(
                    each, inner, partial(self.operands.part, node, value, is_item, key)
                )
                for (key, each), inner in zip(group.items(), layouts, strict=True)
            }
            for is_item, group, layouts in zip(
                (True, False), structures.parts(value), layout, strict=True
            )
        )
        if isinstance(value, tuple):
            return structures.build(type(value), items, attributes)
        structures.refill(value, items, attributes)
        self._expose(value, node)
        return value

    def mutable_in(self, values: Iterable[object], nested: bool) -> Iterator[object]:
        """The mutable containers in ``values``; with ``nested``, also those that they hold."""
        pending, seen = list(values), set()
        while pending:
            value = pending.pop()
            if type(value) in LITERAL_TYPES or type(value) is Value or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, types.FunctionType):
                if nested and self.is_local(value.__code__):
                    pending += closure_of(value)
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

    def save(self, values: Iterable[object]) -> Callable[[], None]:
        """A function that puts the containers in ``values`` back as they are now."""
        saved = [(each, structures.parts(each)) for each in self.mutable_in(values, nested=True)]

        def restore() -> None:
            for container, parts in saved:
                structures.refill(container, *parts)

        return restore

    def absorb(self, values: Iterable[object], copies: dict[int, object]) -> None:
        """Read the containers in ``values`` again, after unseen code has had them.

        ``copies`` holds, by a container's id, what that code made of it on example values.
        """
        found = [
            each for each in self.mutable_in(values, True) if id(each) in self.operands.bindings
        ]
        for container in found:
            self._absorb(container, found, copies)

    def kept_elsewhere(self, given: Iterable[object]) -> list[object]:
        """The containers to ``absorb`` after a call, besides those that it is ``given``.

        A hook or a leaf may have kept a list that it saw earlier, and change it during this call.
        That matters for each such list or dict that the running code may go on to read.
        """
        running = frames.of_the_model() if self._exposed else ()
        roots = [each for frame in running for each in self._still_to_read(frame)]
        reached = (visit.value for visit in nesting.walk(roots, self._seen_through))
        found = {id(each): each for each in reached if id(each) in self._exposed}
        for each in self.mutable_in(given, nested=True) if found else ():
            found.pop(id(each), None)
        self.operands.lower(tuple(found.values()), True, [])  # that code must find them up to date
        return list(found.values())

    def note_result(self, result: object) -> None:
        """Remember where a module's result was made, since a loop may hold it with no variable."""
        for frame in frames.of_the_model() if self.is_structure(result) else ():
            step = bytecode.scan(frame.f_code).step_at(frame.f_lasti)
            self.builder.session.call.results[id(step)] = [*self.mutable_in([result], nested=True)]

    def _still_to_read(self, frame: types.FrameType) -> Iterator[object]:
        scan, variables = bytecode.scan(frame.f_code), frame.f_locals
        for name, attribute in scan.still_to_read(frame.f_lasti):
            yield (value := variables.get(str(name)))
            if attribute and self.is_structure(value):
                yield structures.attributes_of(value).get(str(attribute))
        for index in scan.loop_headers(frame.f_lasti):
            yield self.builder.session.call.results.get(id(scan.steps[index]))

    def _seen_through(self, value: object) -> dict[object, object] | None:
        """What a plain container or an iterator holds. An exposed one is absorbed as a whole."""
        is_plain = isinstance(value, tuple | list | dict | Iterator | MappingView)
        if not is_plain or id(value) in self._exposed or id(value) in self.watcher.sources:
            return None
        return dict(enumerate(gc.get_referents(value)))

    def _expose(self, container: object, node: fx.Node) -> None:
        self.operands.set_binding(container, node)
        if isinstance(container, list | dict):
            self.builder.journal.set(self._exposed, id(container), container)

    def note_closures(self, values: Iterable[object], is_for_later: bool) -> None:
        """The graph gives a closure its variables as they are now, so they must stay that way.

        That matters for one that the backward pass calls, or that waits for a variable to be set.
        """
        for each in values:
            if isinstance(each, types.FunctionType) and self.is_local(each.__code__):
                cells = list(closure_of(each)[0])
                if is_for_later or any(cell is structures.UNSET for cell in cells):
                    self.builder.session.call.kept_closures.append((each, cells))

    def has_a_closure_changed(self) -> bool:
        return any(
            now is not before
            for function, cells in self.builder.session.call.kept_closures
            for now, before in zip(closure_of(function)[0], cells, strict=True)
        )

    def confirm(self, stored: object) -> None:
        """Check a container that a module holds, since a hook may have added to it."""
        self.operands.flush(only_stored=True)
        if id(stored) in self.operands.bindings and isinstance(stored, list | dict):
            if self.decisions.begin():
                self.absorb([stored], self.paired(stored, self._real(stored)))
            else:
                self._require_length(stored, len(stored))

    def _real(self, container: object) -> object:
        return self.operands.bindings[id(container)].proxy.fx_known.value

    def paired(self, container: object, example: object) -> dict[int, object]:
        """By the id of each container in this one, what stands at the same place in ``example``."""
        if type(example) is not type(container) or not self.is_structure(container):
            return {}
        pairs = {id(container): example}
        for own, other in zip(structures.parts(container), structures.parts(example), strict=True):
            for key in own.keys() & other.keys():
                pairs |= self.paired(own[key], other[key])
        return pairs

    def _require_length(self, container: object, count: int) -> None:
        size = self.builder.helper(len, self.operands.bindings[id(container)].node)
        self.decisions.require(
            self.builder.helper(operator.eq, size, count),
            f"a leaf leaves a {type(container).__name__} with {count} items",
        )

    def _absorb(self, container: object, found: list[object], copies: dict[int, object]) -> None:
        if self.decisions.begin():
            copies.clear()
            for each in found:
                copies.update(self.paired(each, self._real(each)))
        binding, is_known = self.operands.bindings[id(container)], id(container) in copies
        originals = {id(copies[id(each)]): each for each in found if id(each) in copies}
        node, before = binding.node, structures.parts(container)
        after = structures.parts(copies[id(container)]) if is_known else before
        self.operands.note_outdated(binding)
        if isinstance(container, list | dict):
            self._require_length(container, len(after[0]))
        fresh: list[dict[Any, Any]] = [{}, {}]
        for is_item, old, new, result in zip((True, False), before, after, fresh, strict=True):
            for key, each in new.items():
                part = partial(self.operands.part, node, container, is_item, key)
                if id(each) in originals:
                    result[key] = originals[id(each)]
                else:
                    result[key] = self._reread(part, old.get(key), each if is_known else UNKNOWN)
        if isinstance(container, dict) and list(map(list, fresh)) == list(map(list, before)):
            structures.amend(container, *fresh)  # a loop over an OrderedDict survives this
        else:
            structures.refill(container, *fresh)
        self._expose(container, node)

    def _reread(self, make_node: Callable[[], fx.Node], old: object, example: object) -> object:
        if isinstance(old, torch.Tensor):
            old = self.operands.lift(old)
        if isinstance(old, Value):
            known = old.fx_known.handed_on()
            known.from_data |= known.is_tensor
        elif type(old) not in LITERAL_TYPES and self.decisions.log.ask(
            lambda: example is UNKNOWN or example is old
        ):
            return old
        else:
            known = Knowledge(from_data=isinstance(example, torch.Tensor), foreign=True)
            known.from_unseen = not known.from_data
            example = old if example is UNKNOWN else example
        if example is not UNKNOWN:
            known.value, known.kind = example, type(example)
        return self.decisions.present(self.builder.proxy(make_node(), known))

    def examples_for(self, value: Any, copies: dict[int, object]) -> Any:
        """``value`` with example values for its proxies. Containers are copied, and noted by id."""
        cls = type(value)
        if cls in LITERAL_TYPES:
            return value
        if cls is Value:
            return value.fx_known.value
        if value in self.operands.substitutes and not isinstance(value, types.FunctionType):
            value = self.operands.substitutes.original(value)
        if id(value) in copies:
            return copies[id(value)]

        def inner(each: object) -> Any:
            return self.examples_for(each, copies)

        if isinstance(value, torch.Tensor):
            return self.shadows.tensor(value)
        if isinstance(value, Iterator):
            return self.watcher.private(value)
        if cls is tuple:
            return tuple([inner(each) for each in value])
        if cls is slice:
            return slice(inner(value.start), inner(value.stop), inner(value.step))
        if cls is Method:
            return getattr(inner(value.owner), value.name)
        if cls is types.MethodType:
            return structures.bind(inner(value.__func__), inner(value.__self__))
        if cls is functools.partial:
            return structures.partial(inner(value.func), inner(value.args), inner(value.keywords))
        if cls is types.FunctionType and self.is_local(value.__code__):
            return structures.closure(value, *map(inner, closure_of(value)))
        if cls in (list, dict) or self.is_structure(value):
            groups = ({inner(k): inner(v) for k, v in g.items()} for g in structures.parts(value))
            copies[id(value)] = structures.build(cls, *groups)
            return copies[id(value)]
        return value
