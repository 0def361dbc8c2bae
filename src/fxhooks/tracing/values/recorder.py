"""Recording one operation as a node."""

import operator
from collections.abc import (
    Callable,
    ItemsView,
    Iterator,
    MutableMapping,
    MutableSequence,
    ValuesView,
)
from typing import Any

import torch
from torch import fx

from fxhooks.compat import dispatcher
from fxhooks.errors import TraceError
from fxhooks.ir import draws, effects, guards
from fxhooks.ir.effects import IN_PLACE_OPERATORS
from fxhooks.objects import structures
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.examples import evaluation
from fxhooks.tracing.examples.evaluation import Evaluator
from fxhooks.tracing.examples.watcher import may_have
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.options import AnyFunction, Args, Kwargs
from fxhooks.tracing.session import Session, SessionClient, paused
from fxhooks.tracing.substitutes import Substitutes
from fxhooks.tracing.values import handlers, inference
from fxhooks.tracing.values.builder import GraphBuilder
from fxhooks.tracing.values.containers import Containers
from fxhooks.tracing.values.decisions import Decisions
from fxhooks.tracing.values.identity import Identity
from fxhooks.tracing.values.knowledge import IMMUTABLE, Knowledge
from fxhooks.tracing.values.operands import Operands
from fxhooks.tracing.values.proxies import Method, Value

_SHAPES = ("shape", "size", "dim", "ndim", "numel", "nelement")
_CHANGES = (*vars(MutableSequence), *vars(MutableMapping))  # `append`, `update` and their like
_ITEM_CHANGES = (operator.setitem, operator.delitem, operator.iadd, setattr)
_READS = (getattr, operator.getitem)
_STATEMENTS = (operator.setitem, operator.delitem, setattr, delattr)


class _Items(ItemsView[Any, Any]):
    """The items of a proxy for a dict. Each is read at its turn, as a hook may replace one."""

    _mapping: Any

    def __reversed__(self) -> Iterator[Any]:
        return ((key, self._mapping[key]) for key in list(self._mapping)[::-1])


class _Values(ValuesView[Any]):
    _mapping: Any

    def __reversed__(self) -> Iterator[Any]:
        return (value for _, value in reversed(_Items(self._mapping)))


class Recorder(SessionClient):
    """Turns each operation on proxies into a node, and works out the ``Knowledge`` of its result.

    ``record`` does that in four steps:

    1. ``inference.before_running`` merges the flags of the inputs, and guesses the result's class.
       The result of a leaf or of unseen code starts as ``from_data``, whatever its inputs are.
    2. If all inputs have example values, ``_run_on_examples`` runs the operation on them, and
       notes the value and what the sandbox saw, such as a shape that follows data.
    3. ``inference.tell_sizes_from_data`` clears ``from_data`` for a size, and for a number from a
       leaf that read no data. A rank or a dtype loses ``volatile`` too. A stride gains it, as does
       a tensor sized by data. An in-place operation passes ``from_data`` to its first argument.
    4. ``present`` gives the model a proxy, or the value itself behind a guard if that is ``None``
       or a string. A known result of unseen code gets a guard that it is not ``None``. A discarded
       result of unseen code, or ``None`` from a plain operation, gets no proxy and no guard.

    The flag ``visible`` decides whether the node gets one of the feature extractor's names.
    ``from_data`` and ``volatile`` matter later, when Python needs a value and ``Decisions`` must
    choose between a guard and keeping the code whole. In a child, with ``x`` of shape (2, 4):

    =======================  =========  =========  ========  ==============================
    Expression               value      from_data  volatile  An ``if`` on it gives
    =======================  =========  =========  ========  ==============================
    ``x``                    a tensor   yes        no
    ``x.shape[0] == 2``      ``True``   no         no        a guard, which rarely misses
    ``x.sum() > 0``          a tensor   yes        no        a leaf: the answer follows data
    ``x[x > 0]``             a tensor   yes        yes
    ``len(x[x > 0]) == 2``   ``False``  no         yes       a leaf: this size follows data
    =======================  =========  =========  ========  ==============================

    Take the last row. Step 1 gives ``len`` both flags of its input. Step 2 finds the value 3, and
    step 3 clears ``from_data``, since a length is a size. ``volatile`` stays, and passes to ``==``.

    With no examples, each value that depends on an input is ``UNKNOWN``, only its class is
    guessed, and all three conditions give a leaf. Operations on weights and constants still run.
    The root cannot be a leaf, so there the conditions give guards, or wait for the first call.
    """

    def __init__(self, session: Session, tracer: fx.Tracer) -> None:
        super().__init__(session)
        self.substitutes = Substitutes(session)
        self.evaluator = Evaluator(session)
        self.builder = GraphBuilder(session, tracer, self)
        self.decisions = Decisions(self.builder)
        self.operands = Operands(self.decisions, self.substitutes)
        self.containers = Containers(self.operands)
        self.identity = Identity(self.decisions)
        self.class_for, self.note_key = self.identity.class_for, self.identity.note_key
        self.before_unseen_code: list[Callable[[], None]] = []

    def function(self, target: AnyFunction, /, *args: object, **kwargs: object) -> Any:
        return self.record("call_function", target, args, kwargs)

    @paused
    def method(self, name: str, owner: Value, /, *args: object, **kwargs: object) -> object:
        known = owner.fx_known
        if name in ("items", "values") and not known.is_tensor and isinstance(known.value, dict):
            return _Items(owner) if name == "items" else _Values(owner)
        if known.is_mutable and type(known.value) not in (list, dict, set):
            return self.record("call_method", name, (owner, *args), kwargs, unseen=True)
        return self._read(name, "call_method", name, (owner, *args), kwargs)

    @paused
    def operator(self, target: AnyFunction, /, *operands: object) -> object:
        left = operands[0]
        if isinstance(left, Value):
            known = left.fx_known
            if target in IN_PLACE_OPERATORS:
                self.watcher.note_arithmetic(frames.running_frame())
            if known.kind in (*IMMUTABLE, tuple):
                target = IN_PLACE_OPERATORS.get(target, target)
            if known.is_assumed_flag and target in (operator.eq, operator.ne):
                return target(self.decisions.fix(left), operands[1])
        return self.record("call_function", target, operands, {})

    @paused
    def attribute(self, owner: Value, name: str, /) -> object:
        known = owner.fx_known
        cls = known.value.__class__ if known.is_known else known.kind or torch.Tensor
        is_missing = (known.is_known or cls in IMMUTABLE) and not hasattr(cls, name)
        if is_missing and known.is_known:
            is_missing = not self.log.ask(lambda: may_have(known.value, name))
        if is_missing:
            if known.is_mutable or known.foreign or known.is_tensor:
                self.decisions.answer(owner, hasattr, name)
            raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
        # Methods of a tensor, but fields of what max() or sort() returns
        is_field = name in ("values", "indices") and not (known.is_known or known.is_tensor)
        if not is_field and callable(getattr(cls, name, None)):
            return Method(owner, name)
        return self._read(name, "call_function", getattr, (owner, name), {})

    def _read(self, name: str, op: str, target: object, args: Any, kwargs: Kwargs) -> object:
        """Record a method or an attribute, which ``param_shapes_constant`` may make a constant."""
        is_size = name in _SHAPES and args[0].fx_known.is_parameter
        is_constant = is_size and self.builder.tracer.param_shapes_constant
        result = self.record(op, target, args, kwargs, is_named=not is_constant)
        return self.decisions.fix(result) if is_constant and isinstance(result, Value) else result

    @paused
    def call(self, function: Value, args: Args, kwargs: Kwargs, /) -> object:
        owner = function.fx_known.owner
        if owner is None:
            return self.record("call_method", "__call__", (function, *args), kwargs, unseen=True)
        name, unseen = function.node.args[1], isinstance(owner, Value) and owner.fx_known.is_mutable
        return self.record("call_method", name, (owner, *args), kwargs, unseen=unseen)

    def call_whole(self, function: AnyFunction, name: str, args: Args, kwargs: Kwargs) -> object:
        """Record a call of a function that generated code could not import by name."""
        args = self.builder.proxy(self.builder.constant(function), Knowledge(function)), *args
        return self.record("call_method", "__call__", args, kwargs, unseen=True, name=name)

    @paused
    def refuse_to_enter(self) -> None:
        self.session.fail(Cause.HANDLER, "it enters a context manager that a node has made")

    @paused
    def torch_function(self, func: Any, args: Args, kwargs: Kwargs, /) -> object:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
            access: Any = getattr if len(args) == 1 else setattr
            return access(self.operands.as_proxy(args[0]), name, *args[1:])
        if getattr(func, "__qualname__", "").startswith(("Tensor.", "TensorBase.")):
            return getattr(self.operands.as_proxy(args[0]), name)(*args[1:], **kwargs)
        if id(func) == id(torch.device) and not any(isinstance(each, Value) for each in args):
            return func(*args, **kwargs)
        if name.startswith("_set_"):
            raise handlers.refuse_setting(self.session, name)
        return self.record("call_function", func, args, kwargs)

    @paused
    def record(
        self,
        op: str,
        target: Any,
        args: Args,
        kwargs: Kwargs,
        *,
        unseen: bool = False,
        run: bool = True,
        live: bool = False,
        name: str | None = None,
        is_named: bool = True,
    ) -> object:
        """Add a node, and return what stands for its result.

        Args:
            unseen: the node runs code that the tracer does not see, and that may change anything.
            run: whether to run it on the example values.
            live: whether it keeps the containers that it is given, as unseen code may.
            name: a name for the node, if its target would not tell what it does.
            is_named: whether it may have one of the feature extractor's names.
        """
        if self.session.is_over:
            return _run_after_the_trace(op, target, args, kwargs)
        self.session.interrupts.deliver()
        is_check = target is dispatcher.assert_true or target is guards.check
        if is_check and isinstance(args[-1], str):
            args = (*args[:-1], self.decisions.live_message(args[-1]))
        self.decisions.settle(target)
        given, containers = [*args, *kwargs.values()], self.containers
        if unseen:
            self._prepare_for_unseen_code()
        if may_change_a_container := self._may_change_what_was_given_away(op, target, args):
            self.operands.flush()
        # For a module, `Calls` looks after the containers that it may have kept.
        kept = containers.kept_elsewhere(given) if unseen and op != "call_module" else []

        inputs: list[Value] = []
        lowered, keywords = self.operands.lower_call(args, kwargs, live or unseen, inputs)
        for each in inputs:
            if each.fx_known.on_read and not unseen:
                each.fx_known.on_read()
        node = self.builder.add(op, target, lowered, keywords, name)
        lines = self.session.lines.running()
        name = name or (str(args[1]) if target is getattr else effects.name_of(node))
        self.builder.place(node, name.rpartition(".")[2] if op == "call_module" else name, lines)

        callee = self.tree.modules[target] if op == "call_module" else target
        first = args[0].fx_known if args and type(args[0]) is Value else Knowledge()
        knowns = [each.fx_known for each in inputs]
        operation = inference.Operation(op, callee, name, args, knowns, first, unseen)
        known = inference.before_running(operation)
        copies = self._run_on_examples(node, operation, kwargs, known) if run else {}
        inference.tell_sizes_from_data(known, operation)
        if is_named:
            self._name(node, known, args, inputs)
        if target is not getattr and any(line.is_cleaning_up for line in lines):
            handlers.refuse_to_lose_a_cleanup(self.session, node)
        may_fail = known.is_tensor or not (name in inference.SIZES or name in inference.PROPERTIES)
        handlers.follow_handlers(self.session, node, may_fail)

        is_nothing = known.value is None and not known.foreign and target not in _READS
        is_dropped = unseen and _is_a_statement(name.rpartition(".")[2])  # so it needs no guard
        is_statement = is_nothing or is_dropped or not (run or unseen) or target in _STATEMENTS
        result = None if is_statement else self.builder.proxy(node, known)
        if unseen:
            containers.absorb(given, copies)
            self.session.call.given_away += containers.mutable_in(given)
            containers.absorb(kept, {})
        if may_change_a_container:
            containers.absorb(self.session.call.given_away, {})
        if unseen or name == "register_hook":
            containers.note_closures(args, name in ("register_hook", "checkpoint"))
        return None if result is None else self.present(result)

    def _prepare_for_unseen_code(self) -> None:
        self.refuse_to_miss_a_device()
        self.operands.flush(only_stored=True)
        for callback in self.before_unseen_code:
            callback()
        for call in self.session.calls:
            for entry, _ in call.watched.values():
                entry.settle()  # that code would miss a write, even one that is undone later

    def _run_on_examples(
        self, node: fx.Node, operation: inference.Operation, kwargs: Kwargs, known: Knowledge
    ) -> dict[int, object]:
        """Add to ``known`` what a run shows; return what it made of each container, by id."""
        op, callee, name, args, inputs, _, unseen = operation
        has_branched = self.decisions.branching.has_branched
        # The copies that a branch has made of the call's values lead nowhere in autograd.
        is_cut_off = has_branched and name in ("grad", "backward") and callee is not getattr
        has_examples = self.options.has_examples or has_branched
        is_blind = (unseen or op == "call_module") and not has_examples
        if is_cut_off or is_blind or not all(each.is_known for each in inputs):
            return {}
        live = [k.value for k in inputs if k.is_mutable and (has_branched or k.stateful)]
        if len(live) > 0 and self.log.ask(lambda: bool(structures.resources_in(live))):
            return {}  # a file or the like cannot be copied, so a run would use the real one
        copies: dict[int, object] = {}
        real_args, real_kwargs = self.containers.examples_for((args, dict(kwargs)), copies)
        given = list(copies.values()) if unseen else None
        outcome = self.evaluator.evaluate(op, callee, real_args, real_kwargs, unseen, given)
        if outcome is None:
            return {}
        inference.learn(known, outcome, unseen)
        node.meta[draws.SEEN_TO_DRAW] = outcome.findings.drew_random
        if outcome.findings.shares_an_input:
            node.meta[effects.SEEN_TO_SHARE] = True
        if outcome.findings.changed_inputs:
            node.meta[effects.SEEN_TO_WRITE] = outcome.findings.changed_inputs
        return dict(zip(copies, outcome.containers, strict=False))

    def refuse_to_miss_a_device(self) -> None:
        """Fail the running module if ``with torch.device(...)`` is open round an opaque call.

        That context is a torch function mode, which the node would run without.
        """
        if type(dispatcher.innermost_function_mode()).__name__ == "DeviceContext":
            self.session.flag(Cause.SETTING, "it sets the default device", needs_own_forward=True)

    def present(self, proxy: Value) -> object:
        """The proxy for a new value, or a constant or an earlier proxy that must take its place."""
        return self.identity.deliver(self.decisions.present(proxy))

    def _may_change_what_was_given_away(self, op: str, target: object, args: Args) -> bool:
        """Whether an operation changes a proxy that may alias a container given to unseen code.

        Such code may return the very list that it was given, and the result has a proxy of its own.
        """
        if not (self.session.call.given_away and args and isinstance(args[0], Value)):
            return False
        known = args[0].fx_known
        is_change = target in _CHANGES if op == "call_method" else target in _ITEM_CHANGES
        return is_change and known.foreign and (known.is_mutable or known.kind is None)

    def _name(self, node: fx.Node, known: Knowledge, args: Args, inputs: list[Value]) -> None:
        first = args[0].fx_known if args and isinstance(args[0], Value) else None
        if node.target is getattr and first is not None:
            self.builder.droppable.add(node)
            known.unnamed = (*first.unnamed, node) if known.visible else ()
            if not (known.is_tensor or known.kind in IMMUTABLE):
                known.owner = args[0]
        elif known.visible:
            self.builder.name_attributes(inputs)
            # For stock FX a buffer on the left is a real tensor, whose / is its div method.
            is_buffer = first is not None and first.is_tensor and not first.visible
            is_div = is_buffer and node.target is operator.truediv
            self.builder.name(node, "div" if is_div else None)


def _is_a_statement(callee: str) -> bool:
    """Whether the running code calls something of this name, and drops the result."""
    frame = frames.running_frame()
    return bytecode.scan(frame.f_code).discarded_call(frame.f_lasti) == callee


def _run_after_the_trace(op: str, target: object, args: Args, kwargs: Kwargs) -> object:
    """Let a proxy that ended up in some cache act as its example value."""

    def unwrap(value: Any) -> Any:
        if isinstance(value, Value) and not value.fx_known.is_known:
            raise TraceError("A proxy was kept after its trace had ended, and has no value.")
        return value.fx_known.value if isinstance(value, Value) else value

    given: Any = args, kwargs
    real = fx.node.map_aggregate(given, unwrap)
    return evaluation.apply(op, target, *real)


class RecorderClient(SessionClient):
    """A part of the tracer that records nodes, with the recorder's own parts at hand."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder.session)
        self.recorder, self.builder, self.decisions = recorder, recorder.builder, recorder.decisions
        self.operands, self.containers = recorder.operands, recorder.containers
