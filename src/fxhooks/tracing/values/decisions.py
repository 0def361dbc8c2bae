"""Giving Python the real value of a proxy, and guarding the path that it then takes.

Each decision starts with ``begin``, which is where a call that misses its guard carries on.
"""

import operator
import re
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import fx

from fxhooks.compat import fx_internals
from fxhooks.errors import describe_path
from fxhooks.ir import guards, nodes
from fxhooks.objects import nesting, patterns, structures
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.cpython.frames import Origin, origin_of
from fxhooks.tracing.cpython.instructions import Step
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.failures import Cause, Untraceable
from fxhooks.tracing.session import SessionClient, paused
from fxhooks.tracing.values.builder import GraphBuilder, erase
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.proxies import Value

Obstacle = tuple[Cause, str]
# One step from a value to a guard's condition: a function or a method's name, and any arguments
# that follow the value. The steps `(len,), (operator.eq, 2)` give `len(value) == 2`.
Probe = tuple[Any, ...]

_DEPENDS = "its Python code depends on"
_DATA = Cause.DATA, f"{_DEPENDS} the contents of a tensor"
_NOT_KNOWN = Cause.NO_EXAMPLES, f"{_DEPENDS} a value that is not known without example inputs"
_VARIES = Cause.VARIES, f"{_DEPENDS} a size or a setting that varies from call to call"
_PINS_A_SIZE = Cause.VARIES, "it turns a size into a constant"
_NOT = (guards.negation,)
_ADVICE = "with example inputs like these, or keep the module whole with leaf_modules="


class _Tentative(NamedTuple):
    """An index or a string that Python got from a proxy, and that the model may never use."""

    failure: Untraceable | None  # what to raise if the model does use it
    guard: fx.Node | None = None
    position: tuple[int, int] | None = None  # for an index: the frame and instruction that asked
    field: tuple[str, Value] | None = None  # for a made-up text: its format, and the value


class Decisions(SessionClient):
    """Answers Python when it needs a real value: for an ``if``, a loop, an index or a string.

    Each answer comes from the example, through the log, and has one of three outcomes:

    - The entry check can vouch for it (``Knowledge.assume``), as for ``self.training``.
    - A guard checks it at each call, as for ``x.dim() == 3``.
    - A guard would miss on ordinary calls, as for ``x.sum() > 0``, or there is no example. Then
      the running code fails, and is kept whole. ``_obstacle`` makes that choice.

    Attributes:
        tentative: answers whose guards ``settle`` may still take back, since the asker may only
            have been testing the value's type or writing an assertion's message.
    """

    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__(builder.session)
        self.builder, self.branching = builder, builder.branching
        self.tentative: list[_Tentative] = []
        self.branches_on_data = False  # a guard has been made from the contents of an example
        self.failed_unpacking: Step | None = None  # where a proxy's length may raise ValueError
        self._guards: dict[tuple[fx.Node, str], fx.Node] = {}
        self._began, self._arrived = 0, -1  # the serials of the last decision and the last branch

    def begin(self) -> bool:
        """Start a decision, and say whether the proxies have just been given new values."""
        self._began = self.session.serial
        if not self.session.is_over and self.branching.is_here(at_guard=True):
            self.branching.arrive()
            self._arrived = self._began
        return self._arrived == self._began  # an earlier decision here may have added no node

    def require(self, node: fx.Node, what: str, *probes: Probe, advice: str = _ADVICE) -> fx.Node:
        """Add a guard on ``node``. A continuation starts where the decision began."""
        for target, *args in probes:
            node = self.builder.helper(target, node, *args)
        message = (
            f"In {describe_path(self.session.call.path)}, the graph only covers inputs for which "
            f"{what}, at {frames.here()}. Trace {advice}."
        )
        guard = self.builder.helper(guards.guard, node, message)
        guard.meta[nodes.BRANCH] = self._began
        return guard

    def guard(self, proxy: Value, what: str, *probes: Probe) -> fx.Node | None:
        """Add a guard and return it, unless the graph has it already."""
        if proxy.fx_known.on_read:
            proxy.fx_known.on_read()
        self.builder.stop_if_finished()
        earlier = self._guards.get((proxy.node, what))
        if self.session.is_over or (earlier and not fx_internals.is_erased(earlier)):
            return None
        guard = self.require(self.builder.node_of(proxy), what, *probes)
        # An operation in place may change all of a tensor but its class.
        asks_for_class = bool(probes) and probes[0][0] in (guards.is_none, guards.has_type)
        if not proxy.fx_known.is_mutable and (asks_for_class or not proxy.fx_known.is_tensor):
            self._guards[proxy.node, what] = guard
        return guard

    def guard_not_none(self, proxy: Value) -> fx.Node | None:
        return self.guard(proxy, "this value is not None", (guards.is_none,), _NOT)

    def present(self, proxy: Value) -> object:
        """What to give the model: the proxy, or behind a guard its value if that is None or a str.

        No proxy can pass for those: ``is None``, and the string functions in C, never consult it.
        """
        self.begin()
        known = proxy.fx_known
        if known.on_read and known.value is not None:  # a label: see modules/inputs.py
            return proxy
        if known.value is None or isinstance(known.value, str):
            known.from_data = False
            return self.fix(proxy)
        if known.from_unseen and known.is_known:
            self.guard_not_none(proxy)  # nothing would see a later `is None`
        elif known.may_be_a_constant and self.options.is_inside_a_call:
            # A call in which it is anything else carries on from here, where the model's code can
            # still be given the value itself. At a later guard, that code holds the proxy already.
            self.guard(proxy, "this value is a Tensor", (guards.has_type, "Tensor"))
            known.kind, known.uncertain = torch.Tensor, False
        elif known.may_be_a_constant:
            self.ledger.has_guessed = True
        return proxy

    def _obstacle(self, known: Knowledge, structural: bool = False) -> Obstacle | None:
        """Why the model may not decide anything by this value, or by its structure alone."""
        session, by_data = self.session, known.from_data and not structural
        if not known.is_known:
            return _DATA if by_data and session.can_keep_whole else _NOT_KNOWN
        # The guard would miss on ordinary calls, so keeping the code whole is cheaper.
        if by_data and (session.can_keep_whole or session.has_a_helper_to_keep_whole()):
            return _DATA
        self.branches_on_data |= by_data
        if (known.volatile or known.stateful) and session.can_keep_whole:
            if known.kind is not bool or known.volatile:
                return _VARIES
            # A flag has only two paths, which is cheaper than a leaf that hides whole blocks.
            inside = list(session.call.module.modules())[1:]
            has_blocks = any(not type(each).__module__.startswith("torch.nn") for each in inside)
            return None if has_blocks else _VARIES
        return _VARIES if known.stateful and session.has_a_helper_to_keep_whole() else None

    def _ask(self, proxy: Value, question: Callable[[Any], Any], structural: bool) -> Any:
        if obstacle := self._obstacle(proxy.fx_known, structural):
            self.session.fail(*obstacle)
        return self.log.ask(lambda: question(proxy.fx_known.value))

    def _pin(self, proxy: Value) -> tuple[Any, fx.Node | None, Obstacle | None]:
        """The example value, with either the guard that pins it or the obstacle to such a guard."""
        known = proxy.fx_known
        value, obstacle = self.log.ask(lambda: known.value), self._obstacle(known)
        is_tensor = isinstance(value, torch.Tensor)
        expected = value.tolist() if is_tensor and not obstacle else value
        if obstacle := obstacle or self._obstacle_to_pinning(known, expected):
            return value, None, obstacle
        probes: list[Probe] = [(guards.is_none,) if value is None else (operator.eq, expected)]
        if is_tensor:
            probes.insert(0, ("tolist",))
        elif known.from_unseen and value is not None:  # it may be a tensor in another call
            probes = [(guards.is_constant, expected)]
        return value, self.guard(proxy, f"this value is {expected!r}", *probes), None

    def _obstacle_to_pinning(self, known: Knowledge, value: object) -> Obstacle | None:
        inside = [visit.value for visit in nesting.walk(value, _items) if visit.is_leaf]
        literals = (*structures.LITERALS, range)
        if not all(isinstance(v, literals) or structures.is_numpy_scalar(v) for v in inside):
            return Cause.UNSUPPORTED, f"{_DEPENDS} a {type(known.value).__name__} from the graph"
        are_discrete = all(isinstance(v, range | None) or hasattr(v, "__index__") for v in inside)
        if known.from_data and not are_discrete:
            return _DATA  # no two calls would pass the same guard
        # One of PyTorch's functions in Python is better kept whole than tied to one size.
        is_in_pytorch = known.kind is int and _is_torchs(frames.running_frame().f_code)
        found = self.session.suspects() if is_in_pytorch and self.options.auto_leaf else []
        return _PINS_A_SIZE if found and _is_torchs(found[0].code) else None

    @paused
    def fix(self, proxy: Value, /) -> Any:
        """The value itself. The graph is then only for calls on which it is the same."""
        self.begin()
        known = proxy.fx_known
        if known.assume is not None:
            known.assume()
            return known.value
        value, _, obstacle = self._pin(proxy)
        if obstacle and not (self.session.is_over and known.is_known):
            self.session.fail(*obstacle)
        return value

    @paused
    def truth(self, proxy: Value, /) -> bool:
        self.begin()
        known = proxy.fx_known
        if known.is_assumed_flag:
            return bool(self.fix(proxy))
        answer: bool = self._ask(proxy, bool, isinstance(known.value, tuple | list | dict))
        probes: list[Probe] = [] if known.kind is bool else [(bool,)]
        if known.is_tensor and not known.from_data:
            probes = [(guards.truth, answer)]
        self.guard(proxy, f"this condition is {answer}", *probes, *([] if answer else [_NOT]))
        return answer

    @paused
    def length(self, proxy: Value, expected: int | None = None, /) -> int:
        """The length; ``expected`` if the example cannot tell, and eager raises for any other."""
        self.begin()
        known = proxy.fx_known
        if isinstance(known.value, torch.Size):  # a rank never follows data
            count = len(known.value)
        elif expected is not None and self._obstacle(known, structural=True):
            count = expected
        else:
            count = self._ask(proxy, len, structural=known.kind is not range)
        self.guard(proxy, f"this length is {count}", (len,), (operator.eq, count))
        return count

    @paused
    def elements(self, proxy: Value, /) -> Iterator[object]:
        self.begin()
        known = proxy.fx_known
        if isinstance(known.value, dict) or known.kind is range:
            return iter(self.fix(proxy) if known.kind is range else self.keys(proxy))
        if known.kind in (int, float, bool):
            raise TypeError(f"{known.kind.__name__!r} object is not iterable")
        if known.is_known and not hasattr(known.kind, "__getitem__"):
            if not hasattr(known.kind, "__len__"):
                reason = "it loops over an iterator that it has not made, whose length is not known"
                self.session.fail(Cause.UNSUPPORTED, reason)
            return iter(list(proxy.fx_recording.function(list, proxy)))
        frame = frames.running_frame()
        scan = bytecode.scan(frame.f_code)
        count = self.length(proxy, expected := scan.unpacks(frame.f_lasti))
        step = scan.step_at(frame.f_lasti)
        self.failed_unpacking = (
            step if step.name.startswith("UNPACK_") and count != expected else None
        )
        items = self._one_by_one(proxy, count)
        return items if known.kind is list else iter(list(items))

    def _one_by_one(self, proxy: Value, count: int) -> Iterator[object]:
        """Read each item at its turn, since a hook may change a list while a loop goes over it."""
        index = 0
        while index < count:
            item, before = proxy[index], self.session.serial
            yield item
            index, count = index + 1, self.length(proxy) if self.session.serial > before else count

    @paused
    def keys(self, proxy: Value, /) -> list[object]:
        self.begin()
        keys: list[object] = self._ask(proxy, lambda value: list(value.keys()), structural=True)
        self.guard(proxy, f"these keys are {keys}", (list,), (operator.eq, keys))
        return list(keys)

    @paused
    def class_of(self, proxy: Value, is_exact: bool) -> type:
        """The class of a value. Unless ``is_exact``, any class of tensor does for another."""
        self.begin()
        known = proxy.fx_known
        if not known.is_known and (known.uncertain or known.kind is float):
            reason = "it asks for a type that is not known without example inputs"
            self.session.fail(Cause.NO_EXAMPLES, reason)
        self.ledger.has_guessed |= not known.is_known
        is_guess = known.kind is None or (not known.is_known and not known.is_tensor)
        kind = known.kind = known.kind or torch.Tensor
        is_exact = is_exact and known.is_tensor
        if is_exact and known.is_known:
            kind = self.log.ask(lambda: type(known.value))
        name = "Tensor" if known.is_tensor and not is_exact else kind.__name__
        if proxy.node.op == "placeholder" and not self.branching.has_branched:
            if is_exact or not known.is_known:
                pattern = patterns.OfType(kind) if is_exact else patterns.TENSOR
                self.ledger.assume_argument(str(proxy.node.target), pattern)
        elif is_exact:
            self.guard(proxy, f"the class of this value is {name}", (guards.has_exact_type, name))
        elif known.foreign or is_guess:
            self.guard(proxy, f"this value is a {name}", (guards.has_type, name))
        return kind

    @paused
    def answer(self, proxy: Value, question: Callable[[Any, Any], bool], other: object) -> bool:
        """What ``question(value, other)`` says, as for ``hasattr``, behind a guard.

        A tensor with no example is taken to have the attributes of a plain one.
        """
        self.begin()
        asks_a_tensor = question is hasattr and proxy.fx_known.is_tensor
        real = other.fx_known.value if isinstance(other, Value) else other
        if asks_a_tensor and not proxy.fx_known.is_known:
            answer = question(torch.Tensor, other)
        else:
            answer = self._ask(proxy, lambda value: question(value, real), structural=True)
        shown = other.node.name if isinstance(other, Value) else str(other)
        if isinstance(other, Value):
            other = self.builder.node_of(other)
        elif not isinstance(other, str):
            other = self.builder.constant(other)
        probe = guards.has_attribute if asks_a_tensor else question, other
        what = f"{question.__name__}(this value, {shown}) is {answer}"
        self.guard(proxy, what, probe, *([] if answer else [_NOT]))
        return answer

    @paused
    def index(self, proxy: Value, /) -> int:
        """The value as an index. PyTorch's argument parser asks for it only to test the type."""
        value, tentative = self._hand_out(proxy)
        self.tentative.append(tentative._replace(position=_position()))
        if not proxy.fx_known.is_known:
            raise TypeError(str(tentative.failure))
        return operator.index(value)

    def text(self, proxy: Value, field: str, /) -> str:
        """The value as ``field.format`` writes it; or a made-up text, for ``live_message``."""
        is_tracing = self.session.current_phase() is Phase.TRACING
        return self._text(proxy, field) if is_tracing else _made_up(proxy)

    @paused
    def _text(self, proxy: Value, field: str) -> str:
        self.builder.name_attributes([proxy])  # stock FX makes the node to print its name
        tentative = _Tentative(None)
        if not _is_in_a_message():
            value, tentative = self._hand_out(proxy)
            if tentative.failure is None:
                return field.format(value)
        self.tentative.append(tentative._replace(field=(field, proxy)))
        return _made_up(proxy)

    def _hand_out(self, proxy: Value) -> tuple[Any, _Tentative]:
        """The example value, and the record with which ``settle`` can withdraw its guard.

        The guard cannot wait for ``settle``, since a continuation must start at this point.
        """
        self.begin()
        value, guard, obstacle = self._pin(proxy)
        failure = self.session.failure(*obstacle) if obstacle and not self.session.is_over else None
        return value, _Tentative(failure, guard)

    def live_message(self, message: str) -> object:
        """An assertion's message, as a node that writes each call's own values into it."""
        used = [t for t in self.tentative if t.field and _made_up(t.field[1]) in message]
        if not (fields := {_made_up(t.field[1]): t.field for t in used if t.field}):
            return message
        self.tentative = [each for each in self.tentative if id(each) not in map(id, used)]
        pieces = re.split(f"({'|'.join(map(re.escape, fields))})", message)
        template = (fields[p][0] if p in fields else re.sub("([{}])", r"\1\1", p) for p in pieces)
        values = (self.builder.node_of(fields[each][1]) for each in pieces if each in fields)
        node = self.builder.helper("format", "".join(template), *values)
        return self.builder.proxy(node, Knowledge(message, str))

    def settle(self, target: object = None) -> None:
        """Confirm or withdraw the tentative answers, before the tracer records anything else.

        If the instruction that asked for an index is now recording ``target``, then PyTorch's
        argument parser was only testing a type, and the guard is erased. A made-up text stays
        pending while operations are recorded, as it may yet go into an assertion's message. Any
        other answer was really used: its guard stays, or its failure is raised.
        """
        pending, self.tentative = self.tentative, []
        for each in pending:
            if target is not None and each.position == _position():
                if each.guard is not None:
                    erase(each.guard)
            elif target is not None and each.field is not None:
                self.tentative.append(each)
            elif each.failure is not None:
                raise self.session.blame(each.failure)


def _position() -> tuple[int, int]:
    frame = frames.running_frame()
    return id(frame), frame.f_lasti


def _items(value: object) -> dict[int, object] | None:
    return dict(enumerate(value)) if isinstance(value, tuple | list) else None


def _is_torchs(code: CodeType) -> bool:
    return origin_of(code.co_filename) is Origin.TORCH


def _made_up(proxy: Value) -> str:
    return f"Proxy({proxy.node.name})"


def _is_in_a_message() -> bool:
    """Whether the running code writes the message of ``torch._assert`` or ``torch._check``."""
    frame, *callers = frames.of_the_model()
    if callers and callers[0].f_code.co_name.startswith("_check"):
        return not frames.is_the_models(callers[0])
    return bytecode.scan(frame.f_code).formats_for(frame.f_lasti, "_assert")
