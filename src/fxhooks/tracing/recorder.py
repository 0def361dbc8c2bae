"""Recording one operation as a node, and working out what is known of its result."""

import copy
import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fxhooks.errors import TraceError
from fxhooks.graph import effects
from fxhooks.graph.effects import IN_PLACE_OPERATORS
from fxhooks.tracing import bytecode, evaluation, kinds, locations
from fxhooks.tracing.kinds import UNKNOWN, Knowledge
from fxhooks.tracing.proxies import Method, Value
from fxhooks.tracing.session import paused

if TYPE_CHECKING:
    from fxhooks.tracing.run import Trace

_IMMUTABLE = (*kinds.IMMUTABLE, tuple)
_SINGLETONS = (torch.dtype, torch.layout)
_LOOKUPS = ("getitem", "get", "pop")


class Recorder:
    def __init__(self, trace: "Trace") -> None:
        self.trace = trace
        self.session = trace.session

    def function(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.record("call_function", target, args, kwargs)

    @paused
    def method(self, name: str, owner: Value, /, *args: Any, **kwargs: Any) -> Any:
        known = owner.fx_known
        if name in ("items", "values") and not known.is_tensor and isinstance(known.value, dict):
            pairs = [(key, owner[key]) for key in self.trace.decisions.keys(owner)]
            return pairs if name == "items" else [value for _, value in pairs]
        return self.record("call_method", name, (owner, *args), kwargs)

    @paused
    def operator(self, target: Any, *operands: Any) -> Any:
        left = operands[0]
        if isinstance(left, Value):
            known = left.fx_known
            if known.kind in _IMMUTABLE:
                target = IN_PLACE_OPERATORS.get(target, target)
            is_flag = known.assume is not None and known.kind is bool
            if is_flag and target in (operator.eq, operator.ne):
                return target(self.trace.decisions.fix(left), operands[1])
        return self.record("call_function", target, operands, {})

    @paused
    def attribute(self, owner: Value, name: str) -> Any:
        known = owner.fx_known
        subject = known.value if known.is_known else known.kind or torch.Tensor
        is_sure = known.is_known or known.kind in kinds.IMMUTABLE
        if is_sure and name not in dir(type(subject) if known.is_known else subject):
            getattr(subject, name)  # raises AttributeError, as eager would
        # Methods of a tensor, but fields of what max() or sort() returns
        is_field = name in ("values", "indices") and not (known.is_known or known.is_tensor)
        if not is_field and callable(
            getattr(type(subject) if known.is_known else subject, name, None)
        ):
            return Method(owner, name)
        return self.record("call_function", getattr, (owner, name), {})

    @paused
    def call(self, function: Value, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        owner = self.trace.attribute_owners.get(function.node)
        if owner is None:
            return self.record("call_method", "__call__", (function, *args), kwargs, unseen=True)
        return self.record("call_method", function.node.args[1], (owner, *args), kwargs)

    @paused
    def copy(self, value: Value, deep: bool) -> Any:
        if value.fx_known.kind in _IMMUTABLE and not deep:
            return value
        return self.function(copy.deepcopy if deep else copy.copy, value)

    @paused
    def torch_function(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            owner, name = self.trace.lowering.lift(args[0]), _property_name(func.__self__)
            return (
                self.function(setattr, owner, name, args[1]) if args[1:] else getattr(owner, name)
            )
        if getattr(func, "__qualname__", "").startswith(("Tensor.", "TensorBase.")):
            owner = args[0] if isinstance(args[0], Value) else self.trace.lowering.lift(args[0])
            return getattr(owner, name)(*args[1:], **kwargs)
        if func is torch.device and not any(isinstance(each, Value) for each in args):
            return func(*args, **kwargs)
        if name.startswith("_set_"):
            self.session.fail(f"it changes PyTorch's settings with {name}")
        return self.record("call_function", func, args, kwargs)

    @paused
    def record(
        self,
        op: str,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        unseen: bool = False,
        run: bool = True,
    ) -> Any:
        """Add a node, and return what stands for its result.

        Args:
            unseen: the node runs code that the tracer does not see, and that may change anything.
            run: whether to run it on the example values.
        """
        trace = self.trace
        if self.session.is_over:
            return self._run_after_the_trace(op, target, args, kwargs)
        trace.decisions.settle(target, args, kwargs)
        for frame in self.session.frames if unseen else ():
            for entry in frame.watched.values():
                entry.settle()  # a write that is undone later would still be missed by this code
        inputs: list[Value] = []
        lower = trace.lowering.lower
        lowered = lower(args, unseen, inputs)
        keywords = {name: lower(each, unseen, inputs) for name, each in kwargs.items()}
        node = trace.graph.add(op, target, lowered, keywords)
        callee = trace.tree.modules[target] if op == "call_module" else target
        name = args[1] if target is getattr else effects.name_of(node)
        name = "" if op == "call_module" else name
        known = self._describe(node, callee, name, args, inputs, unseen)

        copies: dict[int, Any] | None = None
        can_run = run and all(each.fx_known.is_known for each in inputs)
        if can_run and (trace.has_examples or not (unseen or op == "call_module")):
            copies = {}
            real = evaluation.realize(trace, (args, tuple(kwargs.values())), copies)
            real_kwargs = dict(zip(kwargs, real[1], strict=True))
            known.value = evaluation.evaluate(trace, op, callee, real[0], real_kwargs, unseen)
            self._learn(known, unseen)
        self._classify(known, op, name, args, inputs)
        self._name(node, known, args, inputs)
        if known.is_tensor or known.kind is None:
            self.session.refuse_to_lose_a_handler()
        if unseen:
            trace.boundaries.absorb([*args, *kwargs.values()], copies)
        is_statement = not run or target in (operator.setitem, operator.delitem, setattr)
        if is_statement or (known.value is None and not known.foreign and target is not getattr):
            return None
        return self.result(node, known)

    def _describe(
        self, node: fx.Node, callee: Any, name: str, args: Any, inputs: list[Value], unseen: bool
    ) -> Knowledge:
        """What can be told of a result without running anything."""
        known = Knowledge()
        for each in inputs:
            known.visible |= each.fx_known.visible
            known.from_data |= each.fx_known.from_data
            known.volatile |= each.fx_known.volatile
        first = args[0].fx_known if args and isinstance(args[0], Value) else Knowledge()
        if node.op == "call_module" or unseen:
            known.from_data = known.foreign = True
            known.visible |= node.op == "call_module"
            if node.op == "call_module" and kinds.returns_one_tensor(callee):
                known.kind = torch.Tensor
            elif type(callee) is torch.nn.Identity:
                known.kind, known.uncertain = first.kind, first.uncertain
            else:
                known.uncertain = True
            return known
        classes = tuple(
            each.fx_known.kind if isinstance(each, Value) else type(each) for each in args
        )
        known.kind = kinds.guess(node.op, callee, name, classes)
        if (name in _LOOKUPS or callee is getattr) and not first.is_tensor and known.kind is None:
            known.foreign = first.foreign
            is_named = classes[1:2] == (str,) and (first.foreign or first.kind is torch.device)
            known.uncertain = first.uncertain or is_named
        if first.origin and (callee in IN_PLACE_OPERATORS or name.endswith("_")):
            known.origin = first.origin
        return known

    def _learn(self, known: Knowledge, unseen: bool) -> None:
        sandbox = self.trace.shadows.sandbox()
        known.kind, known.uncertain = type(known.value), False
        known.volatile |= sandbox.shaped_by_data
        known.from_data |= sandbox.drew_random
        if unseen:
            known.has_read_data = sandbox.read_data or known.volatile

    def _classify(
        self, known: Knowledge, op: str, name: str, args: Any, inputs: list[Value]
    ) -> None:
        """Tell the sizes of tensors, which a guard can cover, from their contents."""
        first = args[0].fx_known if args and isinstance(args[0], Value) else None
        if op == "call_module" or first is None:
            first = Knowledge()
        if known.is_tensor:
            # A size that was computed from data makes a tensor whose shape follows data.
            known.volatile |= any(
                each.fx_known.from_data and each.fx_known.kind is int for each in inputs
            )
            if name.endswith("_") or name == "setitem" or name[1:] in ("add", "sub", "mul"):
                first.from_data |= known.from_data
        elif name in kinds.SIZES:
            known.from_data = known.from_data and not first.is_tensor and first.kind is not None
        elif name in kinds.PROPERTIES:
            known.from_data = known.volatile = False
        elif name in kinds.CIRCUMSTANCES:
            known.from_data, known.volatile = False, True
        elif known.foreign and known.is_known:
            # Numbers that a leaf returns are sizes, unless it was seen to read data.
            known.has_read_data |= first.has_read_data
            known.from_data = known.has_read_data or known.kind not in kinds.IMMUTABLE

    def _name(self, node: fx.Node, known: Knowledge, args: Any, inputs: list[Value]) -> None:
        if node.target is getattr:
            self.trace.graph.droppable.add(node)
            self.trace.attribute_owners[node] = args[0]
            known.unnamed = (args[0].fx_known, node) if known.visible else None
        elif known.visible:
            self.name_attributes(inputs)
            # For stock FX a buffer on the left is a real tensor, whose / is its div method.
            is_div = node.target is operator.truediv and _is_constant_tensor(args[0])
            self.trace.graph.name(node, "div" if is_div else None)

    def name_attributes(self, inputs: list[Value]) -> None:
        for each in inputs:
            self._name_attribute(each.fx_known)

    def _name_attribute(self, known: Knowledge) -> None:
        if known.unnamed is not None and known.unnamed[1] not in self.trace.named_attributes:
            self._name_attribute(known.unnamed[0])
            self.session.remember(self.trace.named_attributes, known.unnamed[1], True)
            self.trace.graph.droppable.discard(known.unnamed[1])
            self.trace.graph.name(known.unnamed[1])

    def result(self, node: fx.Node, known: Knowledge) -> Any:
        """A proxy for a node; or its value behind a guard, where no proxy can pass for it."""
        proxy = Value(node, self.trace, known)
        if known.value is None or isinstance(known.value, str):
            known.from_data = False
            return self.trace.decisions.fix(proxy)
        if known.kind is bool or known.kind in _SINGLETONS or known.uncertain:
            frame = locations.running_frame()
            scan = bytecode.scan(frame.f_code)
            if known.uncertain and scan.tests_for_none_at(frame.f_lasti):
                self.trace.decisions.require_present(proxy)
            is_tested = scan.tests_flags if known.kind is bool else scan.tests_objects
            if is_tested and not known.uncertain:
                return self.trace.decisions.fix(proxy)
        return proxy

    def _run_after_the_trace(self, op: str, target: Any, args: Any, kwargs: Any) -> Any:
        """Let a proxy that ended up in some cache act as its example value."""

        def unwrap(value: Any) -> Any:
            if isinstance(value, Value) and value.fx_known.value is UNKNOWN:
                raise TraceError("A proxy was kept after its trace had ended, and has no value.")
            return value.fx_known.value if isinstance(value, Value) else value

        return evaluation.apply(op, target, *fx.node.map_aggregate((args, kwargs), unwrap))


def _is_constant_tensor(value: Any) -> bool:
    return isinstance(value, Value) and value.fx_known.is_tensor and not value.fx_known.visible


def _property_name(descriptor: Any) -> str:
    return str(getattr(descriptor, "__name__", None) or descriptor.fget.__name__)
