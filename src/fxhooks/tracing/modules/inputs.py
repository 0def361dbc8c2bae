"""The root's arguments: a placeholder for each parameter, and what is assumed of its value.

A tensor or a number becomes a proxy. A container is rebuilt round its proxies, and its structure
is assumed. Anything else is handed to the model as it is, and assumed to stay equal.

A *label* is a string, a path, an array or a container of plain values, as a batch's file names are.
It differs at each call, and most models never look at it. So a label is a proxy too, and only its
class is assumed. If the model's code turns out to use one, the plan notes that, and the next pass
hands out the label itself.
"""

import collections
import contextlib
import inspect
import operator
import sys
import types
import typing
from collections.abc import Callable, Hashable
from functools import partial
from inspect import Parameter
from typing import Any

import torch
from torch import fx

from fxhooks.assumptions import facts
from fxhooks.errors import TraceError
from fxhooks.ir import guards, nodes
from fxhooks.ir.signature import Convention, parameters_of
from fxhooks.objects import nesting, patterns, structures
from fxhooks.objects.nesting import Keys
from fxhooks.objects.patterns import Pattern
from fxhooks.tracing.examples.watcher import real_class
from fxhooks.tracing.failures import NeedsExamples
from fxhooks.tracing.options import AnyFunction, Args, Concrete, Kwargs
from fxhooks.tracing.values.builder import erase
from fxhooks.tracing.values.knowledge import UNKNOWN, Knowledge
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import Recorder, RecorderClient

Adopted = tuple[object, Pattern]  # what the model's code gets, and what later arguments must fit

_MAX_SHARED = 12  # each shared part may double the places that an assumption has to check
_STARS: dict[object, str] = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}


class Inputs(RecorderClient):
    """Makes the placeholders, and the arguments with which the root's ``forward`` is traced.

    The model's code never gets the user's own tensors or containers, only copies. A container that
    appears twice in the examples is one object in the trace too, behind a guard.

    Attributes:
        convention: how a call's arguments map to the placeholders, once ``make`` has run.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self.convention = Convention()
        self._copies: dict[int, object] = {}
        self._containers: dict[int, tuple[object, fx.Node, Pattern]] = {}
        self._distinct: fx.Node | None = None

    def make(self) -> tuple[Args, Kwargs]:
        """Add the placeholders, and return the arguments to call the root's method with."""
        forward = facts.own_method(self.tree.root, self.options.method)
        signature, examples = self._bind(forward)
        fixed, hints = self._concrete(signature, examples), _annotations(forward)
        inputs, values = [], []
        for name, parameter in signature.parameters.items():
            default = () if parameter.default is Parameter.empty else (parameter.default,)
            target = _STARS.get(parameter.kind, "") + name
            hint = None if parameter.kind in _STARS else hints.get(name)
            inputs.append(self.builder.add("placeholder", target, default, {}, None, hint))
            self.builder.name(inputs[-1])
            self.builder.place(inputs[-1], name, [])
        for node, (name, parameter) in zip(inputs, signature.parameters.items(), strict=True):
            given = fixed if name in fixed else examples
            value = given[name] if name in given else self._assumed_value(signature, parameter)
            values.append(self._argument(node, value, name in fixed, value is parameter.default))
        self._copies.clear()
        self._require_distinct()
        self.convention = self._convention(list(signature.parameters.values()))
        args, kwargs = self.convention.unbind(parameters_of(inputs), tuple(values))
        return tuple(args), kwargs

    def _bind(self, forward: AnyFunction) -> tuple[inspect.Signature, dict[str, Any]]:
        """The signature, and the examples by the names of its parameters."""
        args, kwargs = self.options.example_args or (), self.options.example_kwargs or {}
        declared: Any = getattr(type(self.tree.root), self.options.method, None)
        # An object that is set as `forward` may wrap the class's function, and pass `self` itself.
        # One that wraps the bound method, as accelerate's does, has lost `self` already.
        inner = inspect.unwrap(forward, stop=inspect.ismethod)
        takes_self = not inspect.isroutine(forward) and inner is inspect.unwrap(declared)
        bound = types.MethodType(forward, self.tree.root) if takes_self else forward
        try:
            signature = inspect.signature(bound)
            return signature, signature.bind_partial(*args, **kwargs).arguments
        except TypeError as error:
            # A decorator may take more than the function that it wraps.
            signature = inspect.signature(forward, follow_wrapped=False)
            with contextlib.suppress(TypeError):
                return signature, signature.bind_partial(*args, **kwargs).arguments
            raise self._misfit(signature, str(error)) from None

    def _concrete(self, signature: inspect.Signature, examples: dict[str, Any]) -> Kwargs:
        """The values that are to be constants, by the names of their parameters."""
        concrete: Concrete = self.options.concrete_args
        parameters = signature.parameters
        if isinstance(concrete, tuple):
            concrete = dict(zip(parameters, concrete, strict=False))
        fixed = {name.lstrip("*"): value for name, value in (concrete or {}).items()}
        if extra := {name: value for name, value in fixed.items() if name not in parameters}:
            rest = [each.name for each in parameters.values() if each.kind is each.VAR_KEYWORD]
            if not rest:
                raise self._misfit(signature, f"concrete_args names {', '.join(map(repr, extra))}")
            fixed[rest[0]] = {**examples.get(rest[0], {}), **extra}
        return fixed

    def _convention(self, parameters: list[Parameter]) -> Convention:
        required = sum(p.default is p.empty for p in parameters if p.kind < p.VAR_POSITIONAL)
        count = len(self.options.example_args or ()) if self.options.has_examples else required
        count = max(count, sum(p.kind is p.POSITIONAL_ONLY for p in parameters))
        return Convention(tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY), count)

    def _assumed_value(self, signature: inspect.Signature, parameter: Parameter) -> object:
        """What a parameter with no example is taken to be. ``UNKNOWN`` gives a proxy."""
        # A model is called with something, even if all its parameters are optional.
        is_first = parameter.name == next(iter(signature.parameters))
        is_input = is_first and not self.options.has_examples
        if parameter.kind in _STARS:
            return {} if parameter.kind is Parameter.VAR_KEYWORD else (UNKNOWN,) * is_input
        if parameter.default is None and (is_input or self.options.optional_inputs):
            return UNKNOWN
        if parameter.default is Parameter.empty and self.options.has_examples:
            raise self._misfit(signature, f"there is no example for {parameter.name!r}")
        return UNKNOWN if parameter.default is Parameter.empty else parameter.default

    def _misfit(self, signature: inspect.Signature, cause: str) -> TraceError:
        # The examples are for the root's own __call__, if it has one, which may pass on others.
        return (NeedsExamples if facts.call_override(self.tree.root) else TraceError)(
            f"The arguments do not fit {type(self.tree.root).__name__}.{self.options.method}"
            f"({', '.join(signature.parameters)}): {cause}. Check example_args, example_kwargs "
            "and concrete_args."
        )

    def _argument(self, node: fx.Node, value: object, is_fixed: bool, is_default: bool) -> object:
        """What the model's code gets for a parameter, whose pattern is then assumed."""
        name = str(node.target)
        # A plain string is more often a setting than a label, until a call brings another.
        is_varied = type(value) is not str or self.log.ask(lambda: self.options.is_inside_a_call)
        place = (name,) if is_varied and not (is_fixed or is_default) else None
        whole = self._whole(value, node) if _is_far_from_a_tree(value) else None
        adopted, pattern = whole or self._adopt(value, lambda: node, is_fixed, place)
        if isinstance(adopted, Value) and adopted.fx_known.kind in (int, float):
            pinned = patterns.Equal(value)
            adopted.fx_known.assume = partial(self.ledger.assume_argument, name, pinned)
        elif isinstance(adopted, Value) and node.type is torch.Tensor:
            adopted.fx_known.kind = torch.Tensor
        if not name.startswith("*"):  # the caller sees it, even after an error
            self.operands.note_stored(adopted)
        self.ledger.assume_argument(name, pattern)
        return adopted

    def _adopt(
        self, value: object, read: Callable[[], fx.Node], is_fixed: bool, place: Keys | None
    ) -> Adopted:
        """What the model's code gets for an argument or a part of one, and the pattern to assume.

        Args:
            read: adds the node of this part, if one is needed.
            is_fixed: whether the argument is in ``concrete_args``.
            place: the keys that lead to this part; ``None`` if it must not be taken for a label.
        """
        cls, proxy = type(value), self.builder.proxy
        if value is UNKNOWN or isinstance(value, type(fx.PH)):
            known = Knowledge(visible=True, from_data=True, foreign=True)
            return proxy(read(), known), patterns.PRESENT
        if isinstance(value, torch.Tensor):
            example = self.shadows.private_copy(value, self._copies)
            known = Knowledge(example, self.log.ask(lambda: cls), visible=True, from_data=True)
            return proxy(read(), known), patterns.TENSOR
        if cls in (int, float) and not is_fixed:
            return proxy(read(), Knowledge(value, cls, visible=True)), patterns.OfType(cls)
        if id(value) in self._containers:
            adopted, first, pattern = self._containers[id(value)]
            self._require(self.builder.helper(operator.is_, read(), first), "are one object")
            return adopted, pattern
        is_spread = place and len(place) == 1 and str(place[0]).startswith("*")  # as `**kwargs` is
        is_label = place and not is_spread and _is_label(value)
        if place and is_label and not self.plan.labels.setdefault(place, False):
            known = Knowledge(self.shadows.private_copy(value), cls, foreign=True, from_unseen=True)
            known.on_read = partial(self.plan.note_read, [place])
            return proxy(read(), known), patterns.OfType(cls)
        if isinstance(value, structures.ATOMS):
            return value, patterns.Equal(value)
        if structures.storage_of(value) is None:
            return self._adopt_closed(value, read())
        if structures.has_finalizer(value):
            return self._whole(value, read())

        def adopt_part(part: object, read: Callable[[], fx.Node], key: Hashable) -> Adopted:
            return self._adopt(part, read, is_fixed, place and (*place, key))

        groups = self.operands.map_parts(value, node := read(), adopt_part)
        result = structures.build(cls, *({k: v[0] for k, v in group.items()} for group in groups))
        described = (tuple((key, each[1]) for key, each in group.items()) for group in groups)
        pattern = patterns.Parts(cls, *described)
        if not isinstance(value, tuple):
            self.operands.set_binding(result, node)
            if not str(node.target).startswith("*"):
                self.containers.expose(result)  # a hook may have it from the caller
            self._containers[id(value)] = result, node, pattern
        return result, pattern

    def _adopt_closed(self, value: object, node: fx.Node) -> Adopted:
        """``_adopt`` for a value that cannot be rebuilt, such as a set, a file or a generator."""
        # Each pass may get another copy of the value, so the plan knows it by its node.
        key = sys.intern(f"the argument at {node.meta[nodes.SERIAL]}")
        is_opaque = self.log.ask(lambda: id(key) in self.plan.opaque)
        if is_opaque or not self.watcher.is_understood(value):
            return self._whole(value, node)
        self.builder.droppable.discard(node)
        for entry in self.watcher.watch(value, "an argument", node):
            entry.holder = key  # if the model writes to it, the next pass makes it a proxy
            self.session.call.watched[id(entry)] = entry, []
        return value, patterns.describe(value, lambda _: None)

    def _whole(self, value: object, node: fx.Node) -> Adopted:
        """One proxy for a whole object, each use of which is then a node."""
        cls = real_class(example := self.shadows.private_copy(value))
        known = Knowledge(example, cls, foreign=True, stateful=True, from_unseen=True)
        return self.builder.proxy(node, known), patterns.OfType(cls)

    def _require(self, condition: fx.Node, what: str) -> fx.Node:
        message = f"The graph only covers calls in which two containers in the arguments {what}."
        advice = "Trace with inputs like these."
        return self.builder.helper(guards.guard, condition, f"{message} {advice}")

    def _require_distinct(self) -> None:
        """Guard that containers which are distinct in the examples are distinct in each call.

        If a call passed one list twice, the graph would miss a change to one in the other.
        """
        own = [(v, node) for v, node, _ in self._containers.values() if str(node.target)[0] != "*"]
        counts = collections.Counter(type(container) for container, _ in own)
        if alike := [node for container, node in own if counts[type(container)] > 1]:
            are_distinct = self.builder.helper(guards.are_distinct, alike)
            self._distinct = self._require(are_distinct, "are apart")

    def finish(self) -> None:
        """Erase the guard of ``_require_distinct`` if the graph changes none of the containers."""
        containers = (id(each) for each, _, _ in self._containers.values())
        if self._distinct is not None and self.operands.changed.isdisjoint(containers):
            erase(self._distinct)


def _is_label(value: object) -> bool:
    if type(value) not in (list, tuple, dict):
        is_object = structures.is_value(value) and not isinstance(value, structures.ATOMS)
        return type(value) in (str, bytes) or is_object or structures.is_array(value)
    inside = [each for _, each in nesting.leaves(value)]
    is_size = type(value) is tuple and not any(map(_is_label, inside))
    is_plain = all(isinstance(each, structures.ATOMS) or _is_label(each) for each in inside)
    return bool(inside) and is_plain and not is_size


def _is_far_from_a_tree(value: object) -> bool:
    """Whether an argument leads back to itself, or shares so many parts that it is no tree.

    Raises:
        ValueError: it is nested too deeply.
    """
    on_the_way: list[object] = []  # the containers that lead to the one being visited
    skipped = 1  # parts that the walk did not visit again
    for visit in nesting.walk(value, _raw_parts):
        on_the_way[len(visit.keys) :] = [visit.value]
        inside = (_raw_parts(visit.value) or {}).values()
        skipped += len(inside) - 1
        if not set(map(id, inside)).isdisjoint(map(id, on_the_way)):
            return True
    return skipped > _MAX_SHARED


def _raw_parts(value: object) -> dict[object, object] | None:
    return operator.or_(*structures.parts(value)) if structures.storage_of(value) else None


def _annotations(forward: AnyFunction) -> Kwargs:
    """The annotations of ``forward`` that TorchScript understands, by parameter name."""
    with contextlib.suppress(Exception):  # they may name anything
        return {k: v for k, v in typing.get_type_hints(forward).items() if _is_simple(v)}
    return {}


def _is_simple(annotation: object) -> bool:
    if inside := typing.get_args(annotation):
        return all(map(_is_simple, inside))
    return annotation in (torch.Tensor, int, float, bool, str, type(None))
