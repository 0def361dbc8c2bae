"""Turning the model's Python values into the arguments of nodes."""

import contextvars
import enum
import logging
import operator
import sys
import types
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import fx, nn

from fxhooks.compat import dispatcher, fx_internals
from fxhooks.ir import nodes
from fxhooks.objects import structures
from fxhooks.objects.equality import identical
from fxhooks.objects.selection import join
from fxhooks.objects.state import same_parts
from fxhooks.objects.structures import Parts
from fxhooks.tracing.cpython import bytecode
from fxhooks.tracing.examples.watcher import ModuleAttribute, ModuleVariable
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.options import AnyFunction, Args, Kwargs
from fxhooks.tracing.session import SessionClient
from fxhooks.tracing.substitutes import Substitutes
from fxhooks.tracing.values.decisions import Decisions
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.proxies import Method, Value

LITERAL_TYPES = frozenset(structures.LITERALS)
_CONVERT = "__fx_create_arg__"
_UNCHANGING = (*structures.ATOMS, type, types.BuiltinFunctionType, types.ModuleType, torch.Size)
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.GenericAlias)
_CONSTANTS = (*_UNCHANGING, *_DESCRIPTORS, torch.finfo, torch.iinfo)


class Binding(NamedTuple):
    """A mutable container of the model's code, with the node that makes its twin at run time.

    ``parts`` is the contents that the twin has at this point of the graph.
    """

    container: object
    node: fx.Node
    proxy: Value  # it keeps the node's value for later guards
    parts: Parts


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


def _additions(container: object, before: Parts, now: Parts) -> Parts | None:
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


class Operands(SessionClient):
    """Lowers the model's Python values to node arguments: literals, or nodes that make them.

    An operation that only reads a list or a dict gets it as a literal. A hook or a leaf may keep or
    change the container, so there it is *live*: one object in the graph, as in eager, which is
    refilled when the model's code has changed it.

    Attributes:
        bindings: the ``Binding`` of each live container, by id. A container has one twin at a time.
    """

    def __init__(self, decisions: Decisions, substitutes: Substitutes) -> None:
        super().__init__(decisions.session)
        self.builder, self.decisions, self.substitutes = decisions.builder, decisions, substitutes
        self.bindings: dict[int, Binding] = {}
        self.lifted: dict[int, Value] = {}  # by id, the proxy for each real tensor the model holds
        self._made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # each with a copy
        self._stored: dict[int, object] = {}  # containers that a module or the caller holds
        self.changed: set[int] = set()  # the containers that the graph changes
        self.asks_the_tracer = False  # its class overrides create_arg
        self._operation: tuple[bool, list[Value]] | None = None
        self._open: set[int] = set()

    def lower(self, value: Any, live: bool, inputs: list[Value]) -> Any:
        """``value`` as an argument of a node. The proxies in it are added to ``inputs``."""
        if self._operation and (self.asks_the_tracer or hasattr(type(value), _CONVERT)):
            return self.builder.tracer.create_arg(value)
        return self._lower(value, live, inputs)

    def lower_call(self, args: Args, kwargs: Kwargs, live: bool, inputs: list[Value]) -> Args:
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

    def _lower_items(self, items: dict[Any, Any], live: bool, inputs: list[Value]) -> Kwargs:
        return {self._key(key): self.lower(each, live, inputs) for key, each in items.items()}

    def _key(self, key: object) -> Any:
        if type(key) is tuple:
            return tuple(map(self._key, key))
        if isinstance(key, Value):
            return self.decisions.fix(key)
        if not isinstance(key, structures.ATOMS):
            self._refuse(f"a dict whose key is a {type(key).__name__}")
        return key

    def _refuse(self, what: str) -> NoReturn:
        self.session.fail(Cause.UNSUPPORTED, f"it passes on {what}")

    def _lower_object(self, value: Any, inputs: list[Value]) -> object:
        helper, constant = self.builder.helper, self.builder.constant
        cls = type(value := self.substitutes.original(value))
        if isinstance(value, nn.Module) and (path := self.tree.path_of(value)) is not None:
            return self.module(path)
        if structures.is_numpy_scalar(value):
            return constant(value)
        if _is_member_of_a_c_enum(value):
            name = cls.__qualname__ if "." in cls.__qualname__ else cls.__name__
            return helper(structures.enum_member, cls.__module__, name, value.name)
        if home := _home_of(value):
            return helper(structures.global_variable, *home)
        if id(value) in self.watcher.sources:
            return self.reach(value)
        is_constant = isinstance(value, (*_CONSTANTS, logging.Logger, contextvars.ContextVar))
        if is_constant or structures.is_value(value) or dispatcher.is_operator(value):
            return constant(value)
        if isinstance(value, Method):
            return helper(getattr, self.lower(value.owner, True, inputs), value.name)
        if structures.is_array(value):
            return helper("copy", constant(value.copy()))
        if cls is set:
            return helper(set, self.lower(list(value), False, inputs))
        if id(value) in self._open:
            self._refuse(f"a {cls.__name__} that contains itself")
        self._open.add(id(value))
        try:
            return self._lower_composite(value, inputs)
        finally:
            self._open.discard(id(value))

    def _lower_composite(self, value: object, inputs: list[Value]) -> fx.Node:
        helper, constant = self.builder.helper, self.builder.constant
        if isinstance(value, types.MethodType):
            owner = self.lower(value.__self__, True, inputs)
            if getattr(type(value.__self__), value.__name__, None) is value.__func__:
                return helper(getattr, owner, value.__name__)
            return helper(structures.bind, self.lower(value.__func__, True, inputs), owner)
        if isinstance(value, partial):
            keywords = self._lower_items(value.keywords, True, inputs)
            head = self.lower((value.func, value.args), True, inputs)
            return helper(structures.partial, *head, keywords)
        if not isinstance(value, types.FunctionType):
            return self._bind(value, inputs)
        if not self.session.functions.is_local(value.__code__):
            return constant(value)
        if bytecode.scan(value.__code__).nonlocal_writes:
            self._refuse("a function that assigns to a nonlocal variable")
        cells, defaults, keywords = closure_of(value)
        # The template must not hold on to this trace's proxies.
        template = structures.closure(value, (None,) * len(cells), None, None)
        captured = self.lower((cells, defaults), True, inputs)
        named = keywords and self._lower_items(keywords, True, inputs)
        return helper(structures.closure, constant(template), *captured, named)

    def _bind(self, container: object, inputs: list[Value]) -> fx.Node:
        """The node of a container's twin, which is made or brought up to date."""
        helper, cls = self.builder.helper, type(container)
        if structures.storage_of(container) is None:
            self._refuse(f"a {cls.__name__}, which a graph cannot make")
        if structures.has_finalizer(container):
            reason = f"it passes on a {cls.__name__}, whose __del__ would also run on copies of it"
            self.session.fail(Cause.UNSUPPORTED, reason, needs_own_forward=True)
        now, binding = structures.parts(container), self.bindings.get(id(container))
        added = binding and _additions(container, binding.parts, now)
        for each in (*now[0].values(), *now[1].values()) if added else ():
            if not isinstance(each, structures.ATOMS):  # it may have changed, and is an input too
                self.lower(each, True, inputs)
        items, attributes = (self._lower_items(group, True, inputs) for group in added or now)
        if binding is not None:
            node = binding.node
            if added is None or any(added):
                self.note_outdated(binding, now)
                self.changed.add(id(container))
                helper(structures.amend if added else structures.refill, node, items, attributes)
        elif cls is list or cls is dict:
            node = helper(cls, list(items.values()) if cls is list else items)
        else:
            node = helper(structures.build, self.builder.constant(cls), items, attributes)
        if not isinstance(container, tuple):
            self.set_binding(container, node)
        return node

    def set_binding(self, container: object, node: fx.Node) -> None:
        earlier = self.bindings.get(id(container))
        is_same = earlier and earlier.node is node
        proxy = earlier.proxy if earlier and is_same else self.builder.proxy(node, Knowledge())
        binding = Binding(container, node, proxy, structures.parts(container))
        self.journal.set(self.bindings, id(container), binding)
        self.session.call.containers[id(container)] = container

    def note_outdated(self, binding: Binding, now: Parts | None = None) -> None:
        """Tell liveness that the parts which differ in ``now``, or else all, have left the twin.

        A continuation cannot read such a part from the container, so the part itself must be held.
        """
        for before, after in zip(binding.parts, now or ({}, {}), strict=True):
            for key, each in before.items():
                held = each if type(each) is Value else self.bindings.get(id(each))
                if held is not None and each is not after.get(key):
                    self.builder.branching.liveness.stale.add(held.node)

    def note_stored(self, value: object) -> None:
        if id(value) in self.bindings:
            self.journal.set(self._stored, id(value), value)

    def flush(self, only_stored: bool = False) -> None:
        """Bring up to date each container that hooks and leaves can reach.

        Those are the containers that a module or the caller holds and, unless ``only_stored``,
        those that have passed through the running module.
        """
        passed = () if only_stored else self.session.call.containers.values()
        for container in [*self._stored.values(), *passed]:
            binding = self.bindings.get(id(container))
            if binding and not same_parts(binding.parts, structures.parts(container)):
                self.lower(container, True, [])

    def module(self, path: str) -> fx.Node:
        """The node for a module that the model's code passes on as a value."""
        return nodes.add_module_value(self.builder.helper, path)

    def attribute(self, path: str, name: str) -> fx.Node:
        if not path and name in (*fx_internals.GRAPH_MODULE_STATE, "graph", "code", "forward"):
            return self.builder.helper(getattr, self.module(""), name)  # FX has its own
        return self.builder.helper(join(path, name))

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

    def map_parts(self, container: object, node: fx.Node, convert: AnyFunction) -> Parts:
        """The parts of a container, each as ``convert(part, read, key)`` gives it.

        ``read()`` adds the node that reads that part from ``node``.
        """
        result: Parts = {}, {}
        for index, group in enumerate(structures.parts(container)):
            for key, each in group.items():
                read = partial(self.part, node, container, index == 0, key)
                result[index][key] = convert(each, read, key)
        return result

    def reach(self, value: object) -> fx.Node:
        """The node for an object that was there before the trace."""
        source = self.watcher.sources.get(id(value))
        if isinstance(source, ModuleAttribute):
            return self.attribute(*source)
        if isinstance(source, ModuleVariable):
            return self.builder.helper(getattr, self.lower(source.module, True, []), source.name)
        if isinstance(source, fx.Node):
            return source
        if source is None or isinstance(source.key, enum.Enum):
            return self.builder.constant(value)
        return self.part(self.reach(source.parent), source.parent, source.is_item, source.key)

    def as_proxy(self, value: Any) -> Value:
        return value if isinstance(value, Value) else self.lift(value)

    def lift(self, tensor: torch.Tensor) -> Value:
        """A proxy for a real tensor that the model's code got hold of."""
        builder, key = self.builder, id(tensor)
        if key in self._made and not identical(*self._made[key]):
            reason = "it changes a tensor through an array that shares its memory"
            self.session.fail(Cause.UNSUPPORTED, reason)
        if key in self.lifted:
            return self.lifted[key]
        known = Knowledge(self.shadows.tensor(tensor), torch.Tensor, from_data=True)
        if key in self.tree.tensors:
            return builder.proxy(self.attribute(*self.tree.tensors[key][:2]), known)
        if key in self.watcher.sources or tensor.requires_grad:
            return builder.proxy(self.reach(tensor), known)
        # Eager would make it anew at each call, with from_numpy or a legacy constructor.
        plain = tensor.as_subclass(torch.Tensor)
        self._made[key] = plain, plain.clone()
        node = builder.helper("clone", builder.constant(self._made[key][1]))
        if type(tensor) is not torch.Tensor:
            node = builder.helper("as_subclass", node, self.lower(type(tensor), True, []))
        if vars(tensor):
            builder.helper(structures.amend, node, {}, self._lower_items(vars(tensor), True, []))
        self.journal.set(self.lifted, key, builder.proxy(node, known))
        return self.lifted[key]
