"""The root's arguments: a placeholder for each parameter, and what is assumed of its value.

A tensor or a number becomes a proxy. A container is rebuilt round its proxies, and its structure
is assumed. Anything else is handed to the model as it is, and assumed to stay equal.

A *label* is a string, a path, an array or a container of plain values, as a batch's file names are.
It differs at each call, and most models never look at it. So a label is a proxy too, and only its
class is assumed. If the model's code turns out to use one, the plan notes that, and the next pass
hands out the label itself.
"""

import contextlib
import inspect
import operator
import sys
import types
import typing
from collections.abc import Callable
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
from fxhooks.tracing.examples.shadows import Shadows
from fxhooks.tracing.examples.watcher import real_class
from fxhooks.tracing.failures import NeedsExamples
from fxhooks.tracing.ledger import Ledger
from fxhooks.tracing.options import AnyFunction, Args, Concrete, Kwargs, Options
from fxhooks.tracing.plan import Plan
from fxhooks.tracing.values.builder import GraphBuilder, erase
from fxhooks.tracing.values.knowledge import UNKNOWN, Knowledge
from fxhooks.tracing.values.operands import Operands
from fxhooks.tracing.values.proxies import Value

_MAX_SHARED = 12  # each shared part may double the places that an assumption has to check
_STARS: dict[object, str] = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}


class Inputs:
    """Makes the placeholders, and the arguments with which the root's ``forward`` is traced.

    The model's code never gets the user's own tensors or containers, only copies. A container that
    appears twice in the examples is one object in the trace too, behind a guard.

    Attributes:
        convention: how a call's arguments map to the placeholders, once ``make`` has run.
    """

    def __init__(
        self,
        builder: GraphBuilder,
        operands: Operands,
        shadows: Shadows,
        ledger: Ledger,
        options: Options,
        plan: Plan,
    ) -> None:
        self.plan = plan
        self.builder = builder
        self.operands = operands
        self.shadows = shadows
        self.ledger = ledger
        self.log = operands.decisions.log
        self.options = options
        self.convention = Convention()
        self._copies: dict[int, object] = {}
        self._containers: dict[int, tuple[object, fx.Node, patterns.Pattern]] = {}
        self._distinct: fx.Node | None = None

    def make(self, forward: AnyFunction, concrete: Concrete) -> tuple[Args, Kwargs]:
        """Add the placeholders, and return the arguments to call ``forward`` with."""
        signature, given, self.convention = self._bind(forward, concrete)
        hints = _annotations(forward)
        inputs = []
        for name, parameter in signature.parameters.items():
            default = () if parameter.default is Parameter.empty else (parameter.default,)
            target = _STARS.get(parameter.kind, "") + name
            annotation = None if parameter.kind in _STARS else hints.get(name)
            inputs.append(self.builder.add("placeholder", target, default, annotation=annotation))
            self.builder.name(inputs[-1])
            self.builder.place(inputs[-1], name)
        values = []
        for node, (name, (value, is_fixed)) in zip(inputs, given.items(), strict=True):
            # A plain string is more often a setting than a label, until a call brings another.
            is_given = value is not signature.parameters[name].default and not is_fixed
            is_varied = type(value) is not str or self.log.ask(
                lambda: self.options.is_inside_a_call
            )
            place = (node.target,) if is_given and is_varied else None
            adopted: object
            if _is_tangled(value):
                adopted, pattern = self._whole(self.shadows.private_copy(value), node)
            else:
                adopted, pattern = self._adopt(value, lambda node=node: node, is_fixed, place)  # type: ignore[misc]
            if isinstance(adopted, Value):
                self._refine(adopted, hints.get(name))
            if not str(node.target).startswith("*"):  # the caller sees it, even after an error
                self.operands.note_stored(adopted)
            self.ledger.assume_argument(str(node.target), pattern)
            values.append(adopted)
        self._copies.clear()
        self._require_distinct()
        args, kwargs = self.convention.unbind(parameters_of(inputs), tuple(values))
        return tuple(args), kwargs

    def _refine(self, proxy: Value, annotation: object) -> None:
        known, name = proxy.fx_known, str(proxy.node.target)
        if known.kind in (int, float):
            pattern = patterns.Equal(known.value)
            known.assume = partial(self.ledger.assume_argument, name, pattern)
        elif annotation is torch.Tensor:
            known.kind = torch.Tensor

    def _bind(
        self, forward: AnyFunction, concrete: Any
    ) -> tuple[inspect.Signature, dict[str, tuple[object, bool]], Convention]:
        """The signature, and for each parameter its value and whether that is to be constant."""
        options = self.options
        args, kwargs = options.example_args or (), options.example_kwargs or {}
        declared: Any = getattr(type(root := self.shadows.tree.root), options.method, None)
        # An object that is set as `forward` may wrap the class's function, and pass `self` itself.
        # One that wraps the bound method, as accelerate's does, has lost `self` already.
        inner = inspect.unwrap(forward, stop=inspect.ismethod)
        if not inspect.isroutine(forward) and inner is inspect.unwrap(declared):
            signature = inspect.signature(types.MethodType(forward, root))
        else:
            signature = inspect.signature(forward)
        try:
            examples = signature.bind_partial(*args, **kwargs).arguments
        except TypeError as error:
            # A decorator may take more than the function that it wraps.
            signature = inspect.signature(forward, follow_wrapped=False)
            try:
                examples = signature.bind_partial(*args, **kwargs).arguments
            except TypeError:
                raise self._misfit(signature, str(error)) from None
        parameters = signature.parameters
        if isinstance(concrete, tuple):
            concrete = dict(zip(parameters, concrete, strict=False))
        concrete = {name.lstrip("*"): value for name, value in (concrete or {}).items()}
        extra = {name: value for name, value in concrete.items() if name not in parameters}
        rest = next((p.name for p in parameters.values() if p.kind is Parameter.VAR_KEYWORD), None)
        if extra and rest is None:
            raise self._misfit(signature, f"concrete_args names {', '.join(map(repr, extra))}")
        if extra and rest is not None:
            concrete[rest] = {**examples.get(rest, {}), **extra}
        given = {
            name: (concrete[name], True)
            if name in concrete
            else (self._value(signature, each, examples), False)
            for name, each in parameters.items()
        }
        positional = [p for p in parameters.values() if p.kind < Parameter.VAR_POSITIONAL]
        count = (
            len(args)
            if self.options.has_examples
            else sum(p.default is p.empty for p in positional)
        )
        count = max(count, sum(p.kind is Parameter.POSITIONAL_ONLY for p in positional))
        keyword_only = tuple(
            p.name for p in parameters.values() if p.kind is Parameter.KEYWORD_ONLY
        )
        return signature, given, Convention(keyword_only, count)

    def _value(
        self, signature: inspect.Signature, parameter: Parameter, examples: Kwargs
    ) -> object:
        if parameter.name in examples:
            return examples[parameter.name]
        if parameter.kind is Parameter.VAR_KEYWORD:
            return {}
        # A model is called with something, even if all its parameters are optional.
        is_input = (
            parameter.name == next(iter(signature.parameters)) and not self.options.has_examples
        )
        if parameter.kind is Parameter.VAR_POSITIONAL:
            return (UNKNOWN,) if is_input else ()
        if parameter.default is None and (is_input or self.options.optional_inputs):
            return UNKNOWN
        if parameter.default is not Parameter.empty:
            return parameter.default
        if self.options.has_examples:
            raise self._misfit(signature, f"there is no example for {parameter.name!r}")
        return UNKNOWN

    def _misfit(self, signature: inspect.Signature, cause: str) -> TraceError:
        # The examples are for the root's own __call__, if it has one, which may pass on others.
        is_called_otherwise = facts.call_override(self.shadows.tree.root) is not None
        return (NeedsExamples if is_called_otherwise else TraceError)(
            f"The arguments do not fit {type(self.shadows.tree.root).__name__}.forward"
            f"({', '.join(signature.parameters)}): {cause}. Check example_args, example_kwargs "
            "and concrete_args."
        )

    def _adopt(
        self, value: object, make_node: Callable[[], fx.Node], is_fixed: bool, place: Keys | None
    ) -> tuple[object, patterns.Pattern]:
        """What the model's code gets for an argument, and the pattern that later ones must fit."""
        cls = type(value)
        if value is UNKNOWN or isinstance(value, type(fx.PH)):
            known = Knowledge(visible=True, from_data=True, foreign=True)
            return self.builder.proxy(make_node(), known), patterns.PRESENT
        if isinstance(value, torch.Tensor):
            example = self.shadows.private_copy(value, self._copies)
            known = Knowledge(example, self.log.ask(lambda: cls), visible=True, from_data=True)
            return self.builder.proxy(make_node(), known), patterns.TENSOR
        if cls in (int, float) and not is_fixed:
            return self.builder.proxy(
                make_node(), Knowledge(value, cls, visible=True)
            ), patterns.OfType(cls)
        if id(value) in self._containers:
            adopted, first, pattern = self._containers[id(value)]
            self._require(self.builder.helper(operator.is_, make_node(), first), "are one object")
            return adopted, pattern
        is_spread = place and len(place) == 1 and str(place[0]).startswith("*")  # as `**kwargs` is
        if (
            place
            and not is_spread
            and _is_label(value)
            and not self.plan.labels.setdefault(place, False)
        ):
            on_read = partial(self.plan.note_read, [place])
            known = Knowledge(self.shadows.private_copy(value), cls, on_read=on_read)
            known.foreign = known.from_unseen = True
            return self.builder.proxy(make_node(), known), patterns.OfType(cls)
        if structures.storage_of(value) is None:
            return self._adopt_closed(value, make_node)
        node = make_node()
        groups = [
            {
                key: self._adopt(
                    each,
                    partial(self.operands.part, node, value, is_item, key),
                    is_fixed,
                    place and (*place, key),
                )
                for key, each in group.items()
            }
            for is_item, group in zip((True, False), structures.parts(value), strict=True)
        ]
        result = structures.build(cls, *({k: v[0] for k, v in group.items()} for group in groups))
        described = (tuple((key, each[1]) for key, each in group.items()) for group in groups)
        pattern = patterns.Parts(cls, *described)
        if not isinstance(value, tuple):
            self.operands.set_binding(result, node)
            self._containers[id(value)] = result, node, pattern
        return result, pattern

    def _adopt_closed(
        self, value: object, make_node: Callable[[], fx.Node]
    ) -> tuple[object, patterns.Pattern]:
        """The same for a value that cannot be rebuilt, such as a set, a file or a generator."""
        watcher = self.shadows.watcher
        if isinstance(value, structures.ATOMS):
            return value, patterns.Equal(value)
        node = make_node()
        # Each pass may get another copy of the value, so the plan knows it by its node.
        key = sys.intern(f"the argument at {node.meta[nodes.SERIAL]}")
        if self.log.ask(lambda: id(key) in self.plan.opaque) or not watcher.is_understood(value):
            return self._whole(self.shadows.private_copy(value), node)
        self.builder.droppable.discard(node)
        entries = watcher.watch(value, "an argument", node)
        for entry in entries:  # if the model writes to it, the next pass makes it a proxy
            entry.holder = key
            self.builder.session.call.watched[id(entry)] = entry, []
        return value, patterns.describe(value, lambda _: None)

    def _whole(self, example: object, node: fx.Node) -> tuple[Value, patterns.Pattern]:
        """One proxy for a whole object, each use of which is then a node."""
        cls = real_class(example)
        known = Knowledge(example, cls, foreign=True, stateful=True, from_unseen=True)
        return self.builder.proxy(node, known), patterns.OfType(cls)

    def _require(self, condition: fx.Node, what: str) -> fx.Node:
        message = f"The graph only covers calls in which two containers in the arguments {what}."
        return self.builder.helper(
            guards.guard, condition, f"{message} Trace with inputs like these."
        )

    def _require_distinct(self) -> None:
        """A change to one would otherwise be missed in the other."""
        by_class: dict[type, list[fx.Node]] = {}
        for container, node, _ in self._containers.values():
            if not str(node.target).startswith("*"):
                by_class.setdefault(type(container), []).append(node)
        alike = [node for group in by_class.values() if len(group) > 1 for node in group]
        if alike:
            self._distinct = self._require(
                self.builder.helper(guards.are_distinct, alike), "are apart"
            )

    def finish(self) -> None:
        is_changed = any(
            id(each) in self.operands.changed for each, *_ in self._containers.values()
        )
        if self._distinct is not None and not is_changed:
            erase(self._distinct)


def _is_label(value: object) -> bool:
    if type(value) not in (list, tuple, dict):
        is_object = structures.is_value(value) and not isinstance(value, structures.ATOMS)
        return type(value) in (str, bytes) or is_object or structures.is_array(value)
    inside = [each for _, each in nesting.leaves(value)]
    is_size = type(value) is tuple and not any(map(_is_label, inside))
    is_plain = all(isinstance(each, structures.ATOMS) or _is_label(each) for each in inside)
    return bool(inside) and is_plain and not is_size


def _is_tangled(value: object) -> bool:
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
    """Those of the annotations that TorchScript understands."""
    with contextlib.suppress(Exception):  # they may name anything
        return {k: v for k, v in typing.get_type_hints(forward).items() if _is_simple(v)}
    return {}


def _is_simple(annotation: object) -> bool:
    inside = typing.get_args(annotation)
    if inside:
        return all(map(_is_simple, inside))
    return annotation in (torch.Tensor, int, float, bool, str, type(None))
