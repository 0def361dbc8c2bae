"""Values that cross a module's edge, where a hook or a leaf may replace or change them."""

import gc
import operator
import types
from collections.abc import Callable, Iterable, Iterator, MappingView
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import fx

from fxhooks.objects import nesting, structures
from fxhooks.objects.layouts import FIXED, LIVE
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.session import SessionClient
from fxhooks.tracing.values.knowledge import IMMUTABLE, UNKNOWN, Knowledge
from fxhooks.tracing.values.operands import LITERAL_TYPES, Operands, closure_of
from fxhooks.tracing.values.proxies import Method, Value

_NO_STRUCTURES = LITERAL_TYPES | {Value, Method}


class Containers(SessionClient):
    """Keeps the lists, dicts and objects of the model's code in step with those of the graph.

    The model's code holds a real container with proxies in it. Once that crosses a module's edge,
    a node makes its twin at run time (``Operands.bindings``). The model's changes flow to the twin
    as ``amend`` or ``refill`` nodes. The changes of hooks and leaves flow back when ``rebind`` or
    ``absorb`` replaces each proxy in the container with a new read of the twin.
    """

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands.session)
        self.operands, self.builder, self.decisions = operands, operands.builder, operands.decisions
        self._exposed: dict[int, object] = {}  # by id, those that a hook or a leaf has seen
        self._returned: dict[int, object] = {}  # those that a module has made for its result

    def is_structure(self, value: object) -> bool:
        """Whether this is a container or object that the traced code made."""
        if type(value) in _NO_STRUCTURES or value in self.operands.substitutes:
            return False
        is_new = type(value) is tuple or id(value) not in self.watcher.sources
        return is_new and structures.storage_of(value) is not None

    def _is_closure(self, value: object) -> TypeGuard[types.FunctionType]:
        """Whether this is a function that the traced code made, which may hold proxies."""
        return type(value) is types.FunctionType and self.session.functions.is_local(value.__code__)

    def _is_fixed(self, value: object) -> bool:
        if type(value) is Value:
            return value.fx_known.is_assumed_flag  # it must stay what the entry check saw
        if not self.is_structure(value):
            return not isinstance(value, torch.Tensor)
        return isinstance(value, tuple) and all(map(self._is_fixed, tuple.__iter__(value)))

    def layout(self, value: object) -> object:
        """Which parts of a value the graph reads at each call: see ``objects/layouts.py``."""
        if self._is_fixed(value):
            return FIXED
        if not self.is_structure(value):
            return LIVE
        return tuple(tuple(map(self.layout, group.values())) for group in structures.parts(value))

    def rebind(self, value: object, source: fx.Node | Callable[[], fx.Node], *_: object) -> object:
        """``value`` with each live part taken from a node, or from one that is added if needed.

        Mutable containers stay the same objects, so the model's code sees them shared as in eager.
        """
        if self._is_fixed(value):
            return value
        node = source if isinstance(source, fx.Node) else source()
        if not self.is_structure(value):
            return self.builder.proxy(node, self.operands.as_proxy(value).fx_known.handed_on())
        parts = self.operands.map_parts(value, node, self.rebind)
        if isinstance(value, tuple):
            return structures.build(type(value), *parts)
        self._refill(value, node, parts)
        return value

    def _refill(self, container: object, node: fx.Node, parts: structures.Parts) -> None:
        has_same_keys = list(map(list, parts)) == list(map(list, structures.parts(container)))
        # A loop over an OrderedDict would not survive a `refill`.
        in_place = has_same_keys and not isinstance(container, list)
        (structures.amend if in_place else structures.refill)(container, *parts)
        self.operands.set_binding(container, node)
        self.expose(container)

    def expose(self, container: object) -> None:
        """Note that a hook or a leaf may hold this container from now on."""
        self.journal.set_default(self._exposed, id(container), container)

    def mutable_in(self, values: Iterable[object], nested: bool = True) -> Iterator[object]:
        """The mutable containers in ``values``; with ``nested``, also those that they hold."""
        pending, seen = list(values), set()
        while pending:
            value = pending.pop()
            if type(value) in _NO_STRUCTURES or id(value) in seen:
                continue
            seen.add(id(value))
            is_callable = nested and isinstance(value, types.MethodType | partial)
            if nested and self._is_closure(value):
                pending += closure_of(value)
            elif is_callable or self.is_structure(value):
                if not (is_callable or isinstance(value, tuple)):
                    yield value
                if nested or isinstance(value, tuple):
                    items, attributes = structures.contents(value) or ({}, {})
                    pending += [*items.values(), *attributes.values()]

    def absorb(self, values: Iterable[object], copies: dict[int, object]) -> None:
        """Read the containers in ``values`` again, after unseen code has had them.

        ``copies`` holds, by a container's id, what that code made of it on example values.
        """
        found = [each for each in self.mutable_in(values) if id(each) in self.operands.bindings]
        for container in found:
            if self.decisions.begin():  # a guard has missed here, so the call's own values count
                copies = {k: v for each in found for k, v in self._paired_with_real(each).items()}
            originals = {id(copies[id(each)]): each for each in found if id(each) in copies}
            self._absorb(container, copies.get(id(container), UNKNOWN), originals)

    def _absorb(self, container: object, example: object, originals: dict[int, object]) -> None:
        binding, before = self.operands.bindings[id(container)], structures.parts(container)
        after = before if example is UNKNOWN else structures.parts(example)
        self.operands.note_outdated(binding)
        self._require_length(container, len(after[0]))
        fresh: structures.Parts = {}, {}
        for is_item, old, new, result in zip((True, False), before, after, fresh, strict=True):
            for key, each in new.items():
                read = partial(self.operands.part, binding.node, container, is_item, key)
                if id(each) in originals:
                    result[key] = originals[id(each)]
                else:
                    result[key] = self._reread(read, old.get(key), example if new is old else each)
        self._refill(container, binding.node, fresh)

    def _reread(self, read: Callable[[], fx.Node], old: object, example: object) -> object:
        if isinstance(old, Value | torch.Tensor):
            known = self.operands.as_proxy(old).fx_known.handed_on()
            known.from_data |= known.is_tensor
        else:
            is_object = type(old) not in LITERAL_TYPES
            if is_object and self.log.ask(lambda: example is UNKNOWN or example is old):
                return old
            is_tensor = isinstance(example, torch.Tensor)
            known = Knowledge(from_data=is_tensor, foreign=True, from_unseen=not is_tensor)
            example = old if example is UNKNOWN else example
        if example is not UNKNOWN:
            known.value, known.kind = example, type(example)
        proxy = self.builder.proxy(read(), known)
        # Nothing would see `options["flag"] is True`. With no example, a leaf may well set a flag.
        is_singleton = type(old) in (bool, torch.dtype) and known.kind is type(old)
        self.ledger.has_guessed |= is_singleton and not self.options.has_examples
        is_pinned = is_singleton and self.options.has_examples
        return self.decisions.fix(proxy) if is_pinned else self.decisions.present(proxy)

    def _require_length(self, container: object, count: int) -> None:
        if isinstance(container, list | dict):
            node = self.operands.bindings[id(container)].node
            what = (
                f"a {type(container).__name__} that a hook or a leaf may change has {count} items"
            )
            advice = "with the code that reads it inside a module that is in leaf_modules="
            self.decisions.require(node, what, (len,), (operator.eq, count), advice=advice)

    def kept_elsewhere(self, given: Iterable[object]) -> list[object]:
        """The containers to ``absorb`` after a call, besides those that it is ``given``.

        A hook or a leaf may have kept a list that it saw earlier, and change it during this call.
        That matters for each such container that the running code may go on to read.
        """
        running = frames.of_the_model() if self._exposed else ()
        callees = ("", *(frame.f_code.co_name for frame in running))
        found = {id(v): v for each in map(self._still_to_read, running, callees) for v in each}
        for each in self.mutable_in(given) if found else ():
            found.pop(id(each), None)
        for each in found.values():
            self.operands.lower(each, True, [])  # that code must find it up to date
        return list(found.values())

    def note_result(self, result: object, given: list[object]) -> None:
        """Remember the containers in a module's result, by the instruction that called the module.

        In ``f(self.a(x), self.b(x))`` the first result is only on the interpreter's stack, which
        ``_still_to_read`` cannot inspect.
        """
        found = list(self.mutable_in([result]))
        for frame in frames.of_the_model() if found else ():
            step = bytecode.scan(frame.f_code).step_at(frame.f_lasti)
            self.session.call.results[id(step)] = found
        old = set(map(id, self.mutable_in(given))) if found else set()
        for each in found:
            if id(each) not in old:
                self.journal.set_default(self._returned, id(each), each)

    def _still_to_read(self, frame: types.FrameType, callee: str) -> Iterator[object]:
        """The exposed containers that a function's variables and its stack lead to."""
        scan, variables = bytecode.scan(frame.f_code), frame.f_locals
        steps = (id(scan.steps[index]) for index in scan.under_way(frame.f_lasti, callee))
        roots: list[object] = list(map(self.session.call.results.get, steps))
        for name, attribute in sorted(scan.still_to_read(frame.f_lasti, callee), key=str):
            roots.append(value := variables.get(str(name)))
            if attribute and self.is_structure(value):
                roots.append(structures.attributes_of(value).get(str(attribute)))
                if type(roots[-1]) is Value and id(value) in self._exposed:
                    yield value
        for each in (visit.value for visit in nesting.walk(roots, self._plain_contents)):
            if id(each) in self._exposed and self._is_worth_reading_again(each):
                yield each

    def _is_worth_reading_again(self, container: object) -> bool:
        """False for an object that is handed from call to call and holds no tensor itself.

        A language model's cache is one. To read all of it after each layer would cost too much.
        """
        if id(container) in self._returned or isinstance(container, list | dict):
            return True
        held = structures.attributes_of(container).values()
        return any(type(each) is Value and each.fx_known.kind not in IMMUTABLE for each in held)

    def _plain_contents(self, value: object) -> dict[object, object] | None:
        """What a plain container or an iterator holds; ``None`` where the walk should stop.

        It stops at an exposed container, since ``absorb`` reads all of that again.
        """
        is_plain = isinstance(value, tuple | list | dict | Iterator | MappingView)
        if not is_plain or id(value) in self._exposed or id(value) in self.watcher.sources:
            return None
        return dict(enumerate(gc.get_referents(value)))

    def note_closures(self, values: Iterable[object], is_for_later: bool) -> None:
        """Remember the variables of the closures in ``values``, for ``has_a_closure_changed``.

        The graph copies a closure's variables as they are now, and would miss a later assignment.
        That matters if the backward pass calls the closure, or if a variable is still unset.
        """
        for each in filter(self._is_closure, values):
            cells = closure_of(each)[0]
            if is_for_later or any(cell is structures.UNSET for cell in cells):
                self.session.call.kept_closures.append((each, cells))

    def has_a_closure_changed(self) -> bool:
        kept = self.session.call.kept_closures
        return not all(all(map(operator.is_, closure_of(each)[0], cells)) for each, cells in kept)

    def confirm(self, stored: object) -> None:
        """Guard the length of a container that a module holds, since a hook may add to it."""
        self.operands.flush(only_stored=True)
        if id(stored) in self.operands.bindings and isinstance(stored, list | dict):
            if self.decisions.begin():
                self.absorb([stored], {})
            else:
                self._require_length(stored, len(stored))

    def _paired_with_real(self, container: object) -> dict[int, object]:
        return self.paired(container, self.operands.bindings[id(container)].proxy.fx_known.value)

    def paired(self, container: object, example: object) -> dict[int, object]:
        """By the id of each container in this one, what stands at the same place in ``example``."""
        if type(example) is not type(container) or not self.is_structure(container):
            return {}
        pairs = {id(container): example}
        for own, other in zip(structures.parts(container), structures.parts(example), strict=True):
            for key in own.keys() & other.keys():
                pairs |= self.paired(own[key], other[key])
        return pairs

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
        inner = partial(self.examples_for, copies=copies)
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
        if cls is partial:
            return structures.partial(inner(value.func), inner(value.args), inner(value.keywords))
        if self._is_closure(value):
            return structures.closure(value, *map(inner, closure_of(value)))
        if cls in (list, dict) or self.is_structure(value):
            groups = ({inner(k): inner(v) for k, v in g.items()} for g in structures.parts(value))
            copies[id(value)] = structures.build(cls, *groups)
            return copies[id(value)]
        return value
