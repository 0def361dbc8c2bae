"""Turning the model's Python values into the arguments of nodes."""

import contextvars
import enum
import functools
import logging
import operator
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fxhooks.compat import dispatcher, fx_internals
from fxhooks.ir import nodes
from fxhooks.ir.nodes import Constant
from fxhooks.objects import structures
from fxhooks.objects.equality import identical
from fxhooks.objects.selection import join
from fxhooks.objects.state import same_parts
from fxhooks.tracing.cpython import bytecode
from fxhooks.tracing.examples.shadows import Shadows
from fxhooks.tracing.examples.watcher import ModuleAttribute, ModuleVariable, Watcher
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.options import AnyFunction, Args, Kwargs
from fxhooks.tracing.substitutes import Substitutes
from fxhooks.tracing.values.builder import GraphBuilder
from fxhooks.tracing.values.decisions import Decisions
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.proxies import Method, Value

LITERAL_TYPES = frozenset(structures.LITERALS)
_CONVERT = "__fx_create_arg__"
_UNCHANGING = (
    *structures.ATOMS,
    type,
    torch.Size,
    types.BuiltinFunctionType,
    types.ModuleType,
    types.GenericAlias,
)
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, torch.finfo, torch.iinfo)


class Binding(NamedTuple):
    """A mutable container of the model's code, with the node that makes its twin at run time.

    ``parts`` is the contents that the twin has at this point of the graph.
    """

    container: object
    proxy: Value  # it keeps the node's value for later guards
    parts: structures.Parts

    @property
    def node(self) -> fx.Node:
        return self.proxy.node


def closure_of(function: types.FunctionType) -> tuple[Any, ...]:
    cells = tuple(map(structures.contents_of_cell, function.__closure__ or ()))
    return cells, function.__defaults__, function.__kwdefaults__


def _home_of(value: object) -> tuple[str, ...] | None:
    """The name of something that a process has only one of, and that must not be saved by value."""
    if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
        return (value.__name__,)
    for module, name in (("random", "_inst"), ("numpy.random.mtrand", "_rand")):
        if value is getattr(sys.modules.get(module), name, module):
            return module, name
    return None


def _is_member_of_a_c_enum(value: object) -> bool:
    members = getattr(type(value), "__members__", None)
    is_python = isinstance(value, enum.Enum)
    return not is_python and isinstance(members, dict) and getattr(value, "name", None) in members


def _additions(
    container: object, before: structures.Parts, now: structures.Parts
) -> structures.Parts | None:
    """The parts to set so that a container holds ``now``; ``None`` if that takes more."""
    for old, new in zip(before, now, strict=True):
        if list(new)[: len(old)] != list(old):
            return None
    items, attributes = (
        {key: each for key, each in new.items() if key not in old or old[key] is not each}
        for old, new in zip(before, now, strict=True)
    )
    if isinstance(container, list) and any(key in before[0] for key in items):
        return None
    return items, attributes


class Operands:
    """Lowers the model's Python values to node arguments: literals, or nodes that make them.

    An operation that only reads a list or a dict gets it as a literal. A hook or a leaf may keep or
    change the container, so there it is *live*: one object in the graph, as in eager, which is
    refilled when the model's code has changed it.

    Attributes:
        bindings: the ``Binding`` of each live container, by id. A container has one twin at a time.
    """

    def __init__(
        self,
        builder: GraphBuilder,
        decisions: Decisions,
        shadows: Shadows,
        watcher: Watcher,
        substitutes: Substitutes,
    ) -> None:
        self.session = builder.session
        self.tree = watcher.tree
        self.builder = builder
        self.decisions = decisions
        self.shadows = shadows
        self.watcher = watcher
        self.substitutes = substitutes
        self.bindings: dict[int, Binding] = {}
        self.lifted: dict[int, Value] = {}  # the latest read of a tensor that was handed out bare
        self._made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # each with a copy
        self._stored: dict[int, object] = {}  # containers that a module or the caller holds
        self.changed: set[int] = set()  # the containers that the graph changes
        self.asks_the_tracer = False  # its class overrides create_arg
        self._operation: tuple[bool, list[Value]] | None = None
        self._open: set[int] = set()

    def lower(self, value: Any, live: bool, inputs: list[Value]) -> Any:
        """``value`` as an argument of a node. The proxies in it are added to ``inputs``."""
        if self._operation is None or not (self.asks_the_tracer or hasattr(type(value), _CONVERT)):
            return self._lower(value, live, inputs)
        tracer = self.builder.tracer
        return tracer.create_arg(value) if self.asks_the_tracer else self.lower_unconverted(value)

    def lower_operation(
        self, args: Args, kwargs: Kwargs, live: bool, inputs: list[Value]
    ) -> tuple[object, object]:
        """The arguments of an operation, which a tracer or an object may convert its own way."""
        outer, self._operation = self._operation, (live, inputs)
        try:
            return self._lower(args, live, inputs), self._lower_items(kwargs, live, inputs)
        finally:
            self._operation = outer

    def lower_unconverted(self, value: Any) -> Any:
        """What ``torch.fx.Tracer.create_arg`` does."""
        if hasattr(type(value), _CONVERT):
            return getattr(value, _CONVERT)(self.builder.tracer)
        return self._lower(value, *(self._operation or (False, [])))

    def _lower(self, value: Any, live: bool, inputs: list[Value]) -> Any:
        cls = type(value)
        if cls in LITERAL_TYPES:
            return value
        if cls is Value:
            inputs.append(value)
            return self.builder.node_of(value)
        if cls is tuple or (cls is torch.Size and not live):
            return tuple([self.lower(each, live, inputs) for each in value])
        if cls is list and not live:
            return [self.lower(each, live, inputs) for each in value]
        if cls is dict and not live:
            return self._lower_items(value, live, inputs)
        if cls is slice:
            return slice(*self.lower((value.start, value.stop, value.step), live, inputs))
        if isinstance(value, torch.Tensor):
            return self.lower(self.lift(value), live, inputs)
        return self._lower_object(value, inputs)

    def lower_output(self, value: Any, inputs: list[Value]) -> Any:
        """The root's result, written out as in a stock graph where nothing else holds it."""
        cls = type(value)
        is_held = id(value) in self.bindings or id(value) in self.watcher.sources
        if cls not in (tuple, list, dict) or is_held:
            return self.lower(value, True, inputs)
        if cls is dict:
            return {self._key(key): self.lower_output(each, inputs) for key, each in value.items()}
        return cls([self.lower_output(each, inputs) for each in value])

    def _lower_items(
        self, items: Mapping[Any, object], live: bool, inputs: list[Value]
    ) -> dict[object, object]:
        return {self._key(key): self.lower(each, live, inputs) for key, each in items.items()}

    def _key(self, key: object) -> object:
        if isinstance(key, Value):
            return self.decisions.fix(key)
        if type(key) is tuple:
            return tuple(map(self._key, key))
        if not isinstance(key, structures.ATOMS):
            self.session.fail(
                Cause.UNSUPPORTED, f"it passes on a dict whose key is a {type(key).__name__}"
            )
        return key

    def _lower_object(self, value: Any, inputs: list[Value]) -> object:
        helper = self.builder.helper
        value = self.substitutes.original(value)
        if isinstance(value, nn.Module) and (path := self.tree.path_of(value)) is not None:
            return self.module(path)
        if structures.is_numpy_scalar(value):
            return helper(Constant(value))
        if _is_member_of_a_c_enum(value):
            cls = type(value)
            name = cls.__qualname__ if "." in cls.__qualname__ else cls.__name__
            return helper(structures.enum_member, cls.__module__, name, value.name)
        if home := _home_of(value):
            return helper(structures.global_variable, *home)
        if id(value) in self.watcher.sources:
            return self.reach(value)
        if structures.is_value(value) or isinstance(value, logging.Logger | contextvars.ContextVar):
            return helper(Constant(value))
        if isinstance(value, _UNCHANGING + _DESCRIPTORS) or dispatcher.is_operator(value):
            return helper(Constant(value))
        if isinstance(value, Method):
            return helper(getattr, self.lower(value.owner, True, inputs), value.name)
        if structures.is_array(value):
            return self.builder.helper_method("copy", helper(Constant(value.copy())))
        if type(value) is set:
            return helper(set, self.lower(list(value), False, inputs))
        if id(value) in self._open:
            self.session.fail(
                Cause.UNSUPPORTED, f"it passes on a {type(value).__name__} that contains itself"
            )
        self._open.add(id(value))
        try:
            return self._lower_composite(value, inputs)
        finally:
            self._open.discard(id(value))

    def _lower_composite(self, value: object, inputs: list[Value]) -> fx.Node:
        helper = self.builder.helper
        if isinstance(value, types.MethodType):
            owner = self.lower(value.__self__, True, inputs)
            if getattr(type(value.__self__), value.__name__, None) is value.__func__:
                return helper(getattr, owner, value.__name__)
            return helper(structures.bind, self.lower(value.__func__, True, inputs), owner)
        if isinstance(value, functools.partial):
            head = self.lower((value.func, value.args), True, inputs)
            return helper(
                structures.partial, *head, self._lower_items(value.keywords, True, inputs)
            )
        if isinstance(value, types.FunctionType):
            return self._lower_function(value, inputs)
        if structures.storage_of(value) is None:
            self.session.fail(
                Cause.UNSUPPORTED,
                f"it passes on a {type(value).__name__}, which a graph cannot make",
            )
        return self._bind(value, inputs)

    def _lower_function(self, function: types.FunctionType, inputs: list[Value]) -> fx.Node:
        helper = self.builder.helper
        if not self.session.functions.is_local(function.__code__):
            return helper(Constant(function))
        if bytecode.scan(function.__code__).nonlocal_writes:
            self.session.fail(
                Cause.UNSUPPORTED, "it passes on a function that assigns to a nonlocal variable"
            )
        cells, defaults, keywords = closure_of(function)
        # The template must not hold on to this trace's proxies.
        template = structures.closure(function, (None,) * len(cells), None, None)
        captured = self.lower((cells, defaults), True, inputs)
        named = keywords and self._lower_items(keywords, True, inputs)
        return helper(structures.closure, helper(Constant(template)), *captured, named)

    def _bind(self, container: object, inputs: list[Value]) -> fx.Node:
        helper, cls = self.builder.helper, type(container)
        now = structures.parts(container)
        binding = self.bindings.get(id(container))
        changed = None if binding is None else _additions(container, binding.parts, now)
        for group in now if changed is not None else ():
            for each in group.values():  # containers in it may have changed, and are inputs too
                if not isinstance(each, structures.ATOMS):
                    self.lower(each, True, inputs)
        items, attributes = (self._lower_items(group, True, inputs) for group in changed or now)
        if binding is not None:
            node = binding.node
            if changed is None or any(changed):
                self.note_outdated(binding, now)
                self.changed.add(id(container))
                helper(
                    structures.refill if changed is None else structures.amend,
                    node,
                    items,
                    attributes,
                )
        elif cls is list or cls is dict:
            node = helper(cls, list(items.values()) if cls is list else items)
        else:
            node = helper(structures.build, helper(Constant(cls)), items, attributes)
        if not isinstance(container, tuple):
            self.set_binding(container, node)
        return node

    def set_binding(self, container: object, node: fx.Node) -> None:
        earlier = self.bindings.get(id(container))
        is_same = earlier is not None and earlier.node is node
        proxy = earlier.proxy if earlier and is_same else self.builder.proxy(node, Knowledge())
        binding = Binding(container, proxy, structures.parts(container))
        self.builder.journal.set(self.bindings, id(container), binding)
        self.session.call.containers[id(container)] = container

    def note_outdated(self, binding: Binding, now: structures.Parts | None = None) -> None:
        """Parts that have been replaced, or all of them, can no longer be read again."""
        for before, after in zip(binding.parts, now or ({}, {}), strict=True):
            for key, each in before.items():
                if each is not after.get(key):
                    held = each if isinstance(each, Value) else self.bindings.get(id(each))
                    if held is not None:
                        self.builder.liveness.note_stale(held.node)

    def note_stored(self, value: object) -> None:
        if id(value) in self.bindings:
            self.builder.journal.set(self._stored, id(value), value)

    def flush(self, only_stored: bool = False) -> None:
        """Bring up to date each container that hooks and leaves can reach.

        Those are the ones that a module holds, and that have passed through the running module.
        """
        passed = () if only_stored else self.session.call.containers.values()
        for container in [*self._stored.values(), *passed]:
            binding = self.bindings.get(id(container))
            if binding and not same_parts(binding.parts, structures.parts(container)):
                self.lower(container, True, [])

    def module(self, path: str) -> fx.Node:
        """A module as a value. FX has no node for the root, and passes adopt what a node names."""
        method = self.builder.helper_attribute(join(path, nodes.ROOT_METHOD))
        return self.builder.helper(getattr, method, "__self__")

    def attribute(self, path: str, name: str) -> fx.Node:
        if not path and (
            name in fx_internals.GRAPH_MODULE_STATE or name in ("graph", "code", "forward")
        ):
            return self.builder.helper(getattr, self.module(""), name)  # FX has its own
        return self.builder.helper_attribute(join(path, name))

    def part(self, node: fx.Node, container: object, is_item: bool, key: object) -> fx.Node:
        """The node for one item or attribute of ``container``, whose own node is ``node``."""
        read: AnyFunction = getattr
        if is_item:
            stored = getattr(structures.storage_of(container), "__getitem__", None)
            is_plain = stored in (None, getattr(type(container), "__getitem__", None))
            read = operator.getitem if is_plain else structures.raw_item
        part = self.builder.helper(read, node, self.lower(key, False, []))
        part.meta[nodes.PART] = len(part.all_input_nodes) == 1
        return part

    def reach(self, value: object) -> fx.Node:
        """The node for an object that was there before the trace."""
        source = self.watcher.sources[id(value)]
        if isinstance(source, ModuleAttribute):
            return self.attribute(*source)
        if isinstance(source, ModuleVariable):
            return self.builder.helper(getattr, self.lower(source.module, True, []), source.name)
        if isinstance(source, fx.Node):
            return source
        if source is None or isinstance(source.key, enum.Enum):
            return self.builder.helper(Constant(value))
        return self.part(self.reach(source.parent), source.parent, source.is_item, source.key)

    def as_proxy(self, value: Any) -> Value:
        return value if isinstance(value, Value) else self.lift(value)

    def lift(self, tensor: torch.Tensor) -> Value:
        """A proxy for a real tensor that the model's code got hold of."""
        graph = self.builder
        made = self._made.get(id(tensor))
        if made is not None and not identical(*made):
            self.session.fail(
                Cause.UNSUPPORTED, "it changes a tensor through an array that shares its memory"
            )
        if id(tensor) in self.lifted:
            return self.lifted[id(tensor)]
        known = Knowledge(self.shadows.tensor(tensor), torch.Tensor, from_data=True)
        place = self.tree.tensors.get(id(tensor))
        if place is not None:
            node = self.attribute(*place[:2])
        elif id(tensor) in self.watcher.sources:
            node = self.reach(tensor)
        elif tensor.requires_grad:
            node = graph.helper(Constant(tensor))
        else:
            # Eager would make it anew at each call, with from_numpy or a legacy constructor.
            plain = tensor.as_subclass(torch.Tensor)
            self._made[id(tensor)] = plain, plain.clone()
            node = graph.helper_method("clone", graph.helper(Constant(self._made[id(tensor)][1])))
            if type(tensor) is not torch.Tensor:
                node = graph.helper_method("as_subclass", node, self.lower(type(tensor), True, []))
            if vars(tensor):
                graph.helper(structures.amend, node, {}, self._lower_items(vars(tensor), True, []))
            self.builder.journal.set(self.lifted, id(tensor), self.builder.proxy(node, known))
        return self.builder.proxy(node, known)
