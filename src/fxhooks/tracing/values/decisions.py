"""Giving Python the real value of a proxy, and guarding the path that it then takes.

Each decision starts with ``begin``, which is where a call that misses its guard carries on.
"""

import operator
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from fxhooks.compat import fx_internals
from fxhooks.errors import describe_path
from fxhooks.ir import guards, nodes
from fxhooks.objects import patterns, structures
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.failures import Cause, Untraceable
from fxhooks.tracing.ledger import Ledger
from fxhooks.tracing.session import paused
from fxhooks.tracing.values.branching import Branching
from fxhooks.tracing.values.builder import GraphBuilder, erase
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.proxies import Value

Obstacle = tuple[Cause, str]

_DATA = Cause.DATA, "its Python code depends on the contents of a tensor"
_NOT_KNOWN = (
    Cause.NO_EXAMPLES,
    "its Python code depends on a value that is not known without example inputs",
)
_VARIES = (
    Cause.VARIES,
    "its Python code depends on a size or a setting that varies from call to call",
)
_PINS_A_SIZE = Cause.VARIES, "it turns a size into a constant"


class _Tentative(NamedTuple):
    """A value was handed out, to something that may turn out not to depend on it."""

    position: tuple[int, int] | None  # the frame and the instruction that asked for an index
    text: str | None  # or the text that was asked for
    guard: fx.Node | None
    failure: Untraceable | None
    field: tuple[str, Value] | None = None  # where the text is made up: its format, and the value


class Decisions:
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

    def __init__(
        self, builder: GraphBuilder, branching: Branching, ledger: Ledger, is_inside_a_call: bool
    ) -> None:
        self.is_inside_a_call = is_inside_a_call
        self.session = builder.session
        self.builder = builder
        self.branching = branching
        self.log = branching.log
        self.ledger = ledger
        self.tentative: list[_Tentative] = []
        self._guards: dict[tuple[fx.Node, str], fx.Node] = {}
        self._began = 0
        self._arrived: int | None = None

    def begin(self) -> bool:
        """Start a decision, and say whether the proxies have just been given new values."""
        self._began = self.builder.serial
        if not self.session.is_over and self.branching.arrive():
            self._arrived = self._began
        return (
            self._arrived == self._began
        )  # an earlier decision at this point may have added no node

    def require(self, condition: fx.Node, what: str) -> fx.Node:
        """Add a guard on ``condition``. A continuation starts where the decision began."""
        message = (
            f"In {describe_path(self.session.call.path)}, the graph only covers inputs for which "
            f"{what}, at {frames.here()}. Trace with example inputs like these, or "
            "keep the module whole with leaf_modules=."
        )
        guard = self.builder.helper(guards.guard, condition, message)
        guard.meta[nodes.BRANCH] = self._began
        return guard

    def guard(self, proxy: Value, what: str, test: Callable[[fx.Node], fx.Node]) -> fx.Node | None:
        """Add a guard and return it, unless the graph has it already."""
        if proxy.fx_known.on_read:
            proxy.fx_known.on_read()
        self.builder.stop_if_finished()
        earlier = self._guards.get((proxy.node, what))
        if self.session.is_over or not (earlier is None or fx_internals.is_erased(earlier)):
            return None
        guard = self.require(test(self.builder.node_of(proxy)), what)
        if not proxy.fx_known.is_mutable:
            self._guards[proxy.node, what] = guard
        return guard

    def present(self, proxy: Value) -> object:
        """The proxy; or its value behind a guard, where no proxy can pass for it."""
        self.begin()
        known = proxy.fx_known
        if known.on_read and known.value is not None:  # a label, which only a use pins down
            return proxy
        if known.value is None or isinstance(known.value, str):
            known.from_data = False
            return self.fix(proxy)
        if known.from_unseen and known.is_known:
            self.guard_not_none(proxy)  # nothing would see a later `is None`
        elif known.may_be_a_constant and self.is_inside_a_call:
            # A call in which it is anything else carries on from here, where the model's code can
            # still be given the value itself. At a later guard, that code holds the proxy already.
            test = partial(self._has_class, guards.has_type, "Tensor")
            self.guard(proxy, "this value is a Tensor", test)
            known.kind, known.uncertain = torch.Tensor, False
        elif known.may_be_a_constant:
            self.ledger.has_guessed = True
        return proxy

    def guard_not_none(self, proxy: Value, can_carry_on: bool = True) -> None:
        helper = self.builder.helper
        guard = self.guard(
            proxy,
            "this value is not None",
            lambda node: helper(guards.negation, helper(guards.is_none, node)),
        )
        if guard is not None and not can_carry_on:  # the model already holds the proxy
            del guard.meta[nodes.BRANCH]

    def _obstacle(self, known: Knowledge, structural: bool = False) -> Obstacle | None:
        """Why the model may not decide anything by this value, or by its structure alone."""
        by_data = known.from_data and not structural
        if not known.is_known:
            return _DATA if by_data and self.session.can_keep_whole else _NOT_KNOWN
        # The guard would miss on ordinary calls, so keeping the code whole is cheaper.
        if by_data and (self.session.can_keep_whole or self.session.has_a_helper_to_keep_whole()):
            return _DATA
        self.builder.branches_on_data |= by_data
        if (known.volatile or known.stateful) and self.session.can_keep_whole:
            is_flag = known.kind is bool and not known.volatile  # so there are only two paths
            return None if is_flag and self.session.holds_blocks() else _VARIES
        if known.stateful and self.session.has_a_helper_to_keep_whole():
            return _VARIES
        return None

    def _ask(self, proxy: Value, question: Callable[[Any], Any], structural: bool = False) -> Any:
        if obstacle := self._obstacle(proxy.fx_known, structural):
            self.session.fail(*obstacle)
        return self.log.ask(lambda: question(proxy.fx_known.value))

    def _constant(self, proxy: Value) -> tuple[Any, fx.Node | None, Obstacle | None]:
        """The example value, with either the guard that pins it or the obstacle to such a guard."""
        known, helper = proxy.fx_known, self.builder.helper
        if obstacle := self._obstacle(known):
            return self.log.ask(lambda: known.value), None, obstacle
        value = self.log.ask(lambda: known.value)
        expected = value.tolist() if isinstance(value, torch.Tensor) else value
        if not _is_plain(expected):
            reason = f"its Python code depends on a {type(value).__name__} from the graph"
            return value, None, (Cause.UNSUPPORTED, reason)
        if known.from_data and not _is_discrete(expected):
            return value, None, _DATA  # no two calls would pass the same guard
        if known.kind is int and self.session.is_in_library():
            return value, None, _PINS_A_SIZE

        def test(node: fx.Node) -> fx.Node:
            if value is None:
                return helper(guards.is_none, node)
            if isinstance(value, torch.Tensor):
                node = self.builder.helper_method("tolist", node)
            elif known.from_unseen:  # it may be a tensor in another call
                return helper(guards.is_constant, node, expected)
            return helper(operator.eq, node, expected)

        return value, self.guard(proxy, f"this value is {expected!r}", test), None

    @paused
    def fix(self, proxy: Value, /) -> Any:
        """The value itself. The graph is then only for calls on which it is the same."""
        self.begin()
        known = proxy.fx_known
        if known.assume is not None:
            known.assume()
            return known.value
        value, _, obstacle = self._constant(proxy)
        if obstacle and not (self.session.is_over and known.is_known):
            self.session.fail(*obstacle)
        return value

    @paused
    def truth(self, proxy: Value, /) -> bool:
        self.begin()
        known, helper = proxy.fx_known, self.builder.helper
        if known.assume is not None and known.kind is bool:
            return bool(self.fix(proxy))
        answer: bool = self._ask(proxy, bool, isinstance(known.value, tuple | list | dict))

        def test(node: fx.Node) -> fx.Node:
            if known.is_tensor and not known.from_data:
                node = helper(guards.truth, node, answer)
            elif known.kind is not bool:
                node = helper(bool, node)
            return node if answer else helper(guards.negation, node)

        self.guard(proxy, f"this condition is {answer}", test)
        return answer

    @paused
    def length(self, proxy: Value, /) -> int:
        self.begin()
        known = proxy.fx_known
        if isinstance(known.value, torch.Size):  # a rank never follows data
            count = len(known.value)
        else:
            count = self._ask(proxy, len, structural=known.kind is not range)
        self._guard_length(proxy, count)
        return count

    def _guard_length(self, proxy: Value, count: int) -> None:
        helper = self.builder.helper
        self.guard(
            proxy, f"this length is {count}", lambda n: helper(operator.eq, helper(len, n), count)
        )

    def iterate(self, proxy: Value) -> Iterator[object]:
        if proxy.fx_known.kind is list and proxy.fx_known.is_known:
            return self._one_by_one(proxy)
        return iter(self.elements(proxy))

    def _one_by_one(self, proxy: Value) -> Iterator[object]:
        """Read each item of a list at its turn, since a hook may change the list in between."""
        index, count = 0, self.length(proxy)
        while index < count:
            item, before = proxy[index], self.session.serial
            yield item
            index += 1
            if self.session.serial > before:
                count = self.length(proxy)

    @paused
    def elements(self, proxy: Value, /) -> list[object]:
        self.begin()
        known = proxy.fx_known
        if isinstance(known.value, dict):
            return self.keys(proxy)
        if known.kind is range:
            return list(self.fix(proxy))
        if known.kind in (int, float, bool):
            raise TypeError(f"{known.kind.__name__!r} object is not iterable")
        if known.is_known and not hasattr(known.kind, "__getitem__"):
            if not hasattr(known.kind, "__len__"):
                reason = "it loops over an iterator that it has not made, whose length is not known"
                self.session.fail(Cause.UNSUPPORTED, reason)
            return list(proxy.fx_recording.function(list, proxy))  # type: ignore[call-overload]
        frame = frames.running_frame()
        count = bytecode.scan(frame.f_code).unpacks(frame.f_lasti)
        if count is None or (known.is_known and self._obstacle(known, structural=True) is None):
            count = self.length(proxy)
        else:  # `a, b = value`: eager too would raise for any other length
            self._guard_length(proxy, count)
        return [proxy[index] for index in range(count)]

    @paused
    def keys(self, proxy: Value, /) -> list[object]:
        self.begin()
        keys: list[object] = self._ask(proxy, lambda value: list(value.keys()), structural=True)
        helper = self.builder.helper
        self.guard(
            proxy, f"these keys are {keys}", lambda n: helper(operator.eq, helper(list, n), keys)
        )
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
        is_input = proxy.node.op == "placeholder" and not self.branching.has_branched
        is_exact = is_exact and known.is_tensor
        if is_exact and known.is_known:
            kind = self.log.ask(lambda: type(known.value))
        if is_input and (is_exact or not known.is_known):
            pattern = patterns.OfType(kind) if is_exact else patterns.TENSOR
            self.ledger.assume_argument(str(proxy.node.target), pattern)
        elif not is_input and is_exact:
            test = partial(self._has_class, guards.has_exact_type, kind.__name__)
            self.guard(proxy, f"the class of this value is {kind.__name__}", test)
        elif not is_input and (known.foreign or is_guess):
            name = "Tensor" if known.is_tensor else kind.__name__
            test = partial(self._has_class, guards.has_type, name)
            self.guard(proxy, f"this value is a {name}", test)
        return kind

    def _has_class(self, test: Callable[..., bool], name: str, node: fx.Node) -> fx.Node:
        return self.builder.helper(test, node, name)

    @paused
    def answer(self, proxy: Value, question: Callable[..., bool], *args: object) -> bool:
        """What a function such as ``hasattr`` says of a value, behind a guard.

        A tensor with no example is taken to have the attributes of a plain one.
        """
        self.begin()
        real = [each.fx_known.value if isinstance(each, Value) else each for each in args]
        if question is hasattr and proxy.fx_known.is_tensor and not proxy.fx_known.is_known:
            answer = hasattr(torch.Tensor, str(args[0]))
        else:
            answer = self._ask(proxy, lambda value: question(value, *real), structural=True)

        def test(node: fx.Node) -> fx.Node:
            given = [self._operand(each) for each in args]
            is_of_a_tensor = question is hasattr and proxy.fx_known.is_tensor
            ask = guards.has_attribute if is_of_a_tensor else question
            node = self.builder.helper(ask, node, *given)
            return node if answer else self.builder.helper(guards.negation, node)

        shown = [each.node.name if isinstance(each, Value) else str(each) for each in args]
        self.guard(proxy, f"{question.__name__}(this value, {', '.join(shown)}) is {answer}", test)
        return answer

    def _operand(self, value: object) -> object:
        if isinstance(value, Value):
            return self.builder.node_of(value)
        return value if isinstance(value, str) else self.builder.helper(nodes.Constant(value))

    @paused
    def index(self, proxy: Value, /) -> int:
        """The value as an index. PyTorch's argument parser asks for it only to test the type."""
        frame = frames.running_frame()
        value, failure = self._hand_out(proxy, (id(frame), frame.f_lasti), None)
        if not proxy.fx_known.is_known:
            raise TypeError(str(failure))
        return operator.index(value)

    def text(self, proxy: Value, field: str, /) -> str:
        """The value as ``field.format`` writes it; or a made-up text, for ``live_message``."""
        if self.session.current_phase() is not Phase.TRACING:
            return _made_up(proxy)
        self.builder.name_attributes([proxy])  # stock FX makes the node to print its name
        if self.session.quietly(_is_in_a_message):
            self.tentative.append(_Tentative(None, _made_up(proxy), None, None, (field, proxy)))
        else:
            self.session.run(Phase.PAUSED, self._hand_out, proxy, None, field)
        return str(self.tentative[-1].text)

    def live_message(self, message: str) -> object:
        """An assertion's message, as a node that writes each call's own values into it."""
        fields = {str(each.text): each.field for each in self.tentative if each.field}
        fields = {text: field for text, field in fields.items() if text in message}
        if not fields:
            return message
        self.tentative = [each for each in self.tentative if each.text not in fields]
        template, values = "", []
        for piece in re.split(f"({'|'.join(map(re.escape, fields))})", message):
            if piece in fields:
                template += fields[piece][0]
                values.append(self.builder.node_of(fields[piece][1]))
            else:
                template += piece.replace("{", "{{").replace("}", "}}")
        node = self.builder.helper_method("format", template, *values)
        return self.builder.proxy(node, Knowledge(message, str))

    def _hand_out(
        self, proxy: Value, position: tuple[int, int] | None, field: str | None
    ) -> tuple[Any, Untraceable | None]:
        """Give a tentative answer, and add its guard now, since a continuation must start here."""
        self.begin()
        value, guard, obstacle = self._constant(proxy)
        failure = self.session.failure(*obstacle) if obstacle else None
        if failure and self.session.is_over:
            failure = None
        if field is not None and failure:
            self.tentative.append(_Tentative(None, _made_up(proxy), None, failure, (field, proxy)))
        else:
            self.tentative.append(
                _Tentative(position, field and field.format(value), guard, failure)
            )
        return value, failure

    def settle(self, target: object = None) -> None:
        """Confirm or withdraw the tentative answers, before the tracer records anything else.

        If the instruction that asked for an index is now recording ``target``, then PyTorch's
        argument parser was only testing a type, and the guard is erased. A made-up text stays
        pending while operations are recorded, as it may yet go into an assertion's message. Any
        other answer was really used: its guard stays, or its failure is raised.
        """
        if not self.tentative:
            return
        frame = frames.running_frame()
        pending, self.tentative = self.tentative, []
        for each in pending:
            if target is not None and each.position == (id(frame), frame.f_lasti):
                if each.guard is not None:
                    erase(each.guard)
            elif each.field is not None and target is not None:
                self.tentative.append(each)
            elif each.failure is not None:
                raise self.session.blame(each.failure)


def _made_up(proxy: Value) -> str:
    return f"Proxy({proxy.node.name})"


def _is_in_a_message() -> bool:
    """Whether the running code writes the message of ``torch._assert`` or ``torch._check``."""
    frame, *callers = frames.of_the_model()
    if callers and callers[0].f_code.co_name.startswith("_check"):
        return not frames.is_the_models(callers[0])
    return bytecode.scan(frame.f_code).formats_for(frame.f_lasti, "_assert")


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, (*structures.LITERALS, range)) or structures.is_numpy_scalar(value)


def _is_discrete(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_discrete, value))
    return isinstance(value, int | range | None) or hasattr(value, "__index__")
