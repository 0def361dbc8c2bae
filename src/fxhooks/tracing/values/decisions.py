"""Giving Python the real value of a proxy, and guarding the path that it then takes."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from fxhooks import torch_private
from fxhooks.errors import describe_path
from fxhooks.runtime import guards, structures
from fxhooks.runtime.assumptions import patterns
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.failures import Cause, Untraceable
from fxhooks.tracing.ledger import Ledger
from fxhooks.tracing.options import Args
from fxhooks.tracing.session import paused
from fxhooks.tracing.values.builder import GraphBuilder
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.proxies import Value

_NOT_KNOWN = (
    Cause.NO_EXAMPLES,
    "its Python code depends on a value that is not known without example inputs",
)
_VARIES = (
    Cause.VARIES,
    "its Python code depends on a size or a setting that varies from call to call",
)
_SINGLETONS = (torch.dtype, torch.layout)


class _Tentative(NamedTuple):
    """A value was handed out, to something that may turn out not to depend on it."""

    proxy: Value
    frame: int
    position: int | None  # the instruction that asked for an index
    text: str | None  # or the text that was asked for
    where: str


class Decisions:
    def __init__(self, builder: GraphBuilder, ledger: Ledger) -> None:
        self.session = builder.session
        self.builder = builder
        self.ledger = ledger
        self._guarded: dict[tuple[fx.Node, str], bool] = {}
        self.tentative: list[_Tentative] = []

    def require(self, condition: fx.Node, what: str, where: str | None = None) -> None:
        message = (
            f"In {describe_path(self.session.call.path)}, the graph only covers inputs for which "
            f"{what}, at {where or frames.here()}. Trace with example inputs like these, or "
            "keep the module whole with leaf_modules=."
        )
        self.builder.helper(guards.guard, condition, message)

    def _guard(
        self, proxy: Value, what: str, test: Callable[[fx.Node], fx.Node], where: str | None = None
    ) -> None:
        if self.session.is_over or (proxy.node, what) in self._guarded:
            return
        node = self.builder.node_of(proxy)
        self.builder.journal.set(self._guarded, (node, what), True)
        self.require(test(node), what, where)

    def present(self, node: fx.Node, known: Knowledge) -> object:
        """A proxy for a node; or its value behind a guard, where no proxy can pass for it."""
        proxy = self.builder.proxy(node, known)
        if known.value is None or isinstance(known.value, str):
            known.from_data = False
            return self.fix(proxy)
        if known.kind is bool or known.kind in _SINGLETONS or known.uncertain:
            frame = frames.running_frame()
            scan = bytecode.scan(frame.f_code)
            if known.uncertain and scan.tests_for_none_at(frame.f_lasti):
                self.require_present(proxy)
            is_tested = scan.tests_flags if known.kind is bool else scan.tests_objects
            if is_tested and not known.uncertain:
                return self.fix(proxy)
        return proxy

    def _obstacle(self, proxy: Value, structural: bool = False) -> tuple[Cause, str] | None:
        """Why the model may not decide anything by this value, or by its structure alone."""
        known = proxy.fx_known
        if known.from_data and not structural:
            return Cause.DATA, "its Python code depends on the contents of a tensor"
        if not known.is_known:
            return _NOT_KNOWN
        # A guard would fail on ordinary calls. The root cannot be a leaf, so there it must do.
        if known.volatile and not self.session.in_root and not self.session.is_over:
            return _VARIES
        return None

    def _value(self, proxy: Value, structural: bool = False) -> Any:
        obstacle = self._obstacle(proxy, structural)
        if obstacle and not (self.session.is_over and proxy.fx_known.is_known):
            self.session.fail(*obstacle)
        return proxy.fx_known.value

    @paused
    def fix(self, proxy: Value, where: str | None = None) -> Any:
        """The value itself. The graph is then only for calls on which it is the same."""
        value, helper = self._value(proxy), self.builder.helper
        if proxy.fx_known.assume is not None:
            proxy.fx_known.assume()
            return value
        expected = value.tolist() if isinstance(value, torch.Tensor) else value
        if not _is_plain(expected):
            self.session.fail(
                Cause.UNSUPPORTED,
                f"its Python code depends on a {type(value).__name__} from the graph",
            )

        def test(node: fx.Node) -> fx.Node:
            if isinstance(value, torch.Tensor):
                node = self.builder.helper_method("tolist", node)
            return (
                helper(guards.is_none, node)
                if value is None
                else helper(operator.eq, node, expected)
            )

        self._guard(proxy, f"this value is {expected!r}", test, where)
        return value

    @paused
    def truth(self, proxy: Value) -> bool:
        known, helper = proxy.fx_known, self.builder.helper
        if known.assume is not None and known.kind is bool:
            return bool(self.fix(proxy))
        if isinstance(known.value, tuple | list | dict):
            return self.length(proxy) > 0
        answer = bool(self._value(proxy))

        def test(node: fx.Node) -> fx.Node:
            node = node if known.kind is bool else helper(bool, node)
            return node if answer else helper(guards.negation, node)

        self._guard(proxy, f"this condition is {answer}", test)
        return answer

    @paused
    def length(self, proxy: Value) -> int:
        known = proxy.fx_known
        if isinstance(known.value, torch.Size):  # a rank never follows data
            count = len(known.value)
        else:
            count = len(self._value(proxy, structural=True))
        self._guard_length(proxy, count)
        return count

    def _guard_length(self, proxy: Value, count: int) -> None:
        helper = self.builder.helper
        self._guard(
            proxy, f"this length is {count}", lambda n: helper(operator.eq, helper(len, n), count)
        )

    @paused
    def elements(self, proxy: Value) -> list[object]:
        if isinstance(proxy.fx_known.value, dict):
            return self.keys(proxy)
        frame = frames.running_frame()
        count = bytecode.scan(frame.f_code).unpacks.get(frame.f_lasti)
        if count is None or (proxy.fx_known.is_known and not proxy.fx_known.volatile):
            count = self.length(proxy)
        else:  # `a, b = value`: eager too would raise for any other length
            self._guard_length(proxy, count)
        return [proxy[index] for index in range(count)]

    @paused
    def keys(self, proxy: Value) -> list[object]:
        keys, helper = list(self._value(proxy, structural=True).keys()), self.builder.helper
        self._guard(
            proxy, f"these keys are {keys}", lambda n: helper(operator.eq, helper(list, n), keys)
        )
        return keys

    @paused
    def is_instance(self, proxy: Value, classes: Any) -> bool:
        known = proxy.fx_known
        if classes is fx.Proxy or (isinstance(classes, tuple) and fx.Proxy in classes):
            return True
        if not known.is_known and (known.uncertain or known.kind is float):
            self.session.fail(
                Cause.NO_EXAMPLES, "it asks for a type that is not known without example inputs"
            )
        is_guess = known.kind is None or (not known.is_known and not known.is_tensor)
        kind = known.kind = known.kind or torch.Tensor
        if proxy.node.op == "placeholder":
            if not known.is_known:
                self.ledger.assume_argument(str(proxy.node.target), patterns.TENSOR)
        elif known.foreign or is_guess:
            name = "Tensor" if known.is_tensor else kind.__name__
            test = lambda node: self.builder.helper(guards.has_type, node, name)  # noqa: E731
            self._guard(proxy, f"this value is a {name}", test)
        return isinstance(known.value, classes) if known.is_known else issubclass(kind, classes)

    @paused
    def has_attribute(self, proxy: Value, name: str) -> bool:
        known = proxy.fx_known
        self.is_instance(proxy, torch.Tensor)
        return hasattr(known.value if known.is_known else known.kind, name)

    def require_present(self, proxy: Value) -> None:
        """The model has asked whether this is ``None``, and a proxy never is."""
        source = proxy.node
        while source.op in ("call_function", "call_method") and source.all_input_nodes:
            source = source.all_input_nodes[0]
        if not (self.session.in_root and source.op == "placeholder"):  # the caller's own input
            self.session.flag(
                Cause.NO_EXAMPLES,
                "it tests for None a value that is not known without example inputs",
            )
        helper = self.builder.helper
        self._guard(
            proxy,
            "this value is not None",
            lambda n: helper(guards.negation, helper(guards.is_none, n)),
        )

    def require_distinct(self, left: Value, right: Value, names: tuple[str, str]) -> None:
        """The model may have asked whether two proxies are one object, and been told no."""
        values = left.fx_known.value, right.fx_known.value
        if values[0] is values[1] or not (left.fx_known.is_known and right.fx_known.is_known):
            self.session.flag(Cause.UNSUPPORTED, "it tests whether `{}` is `{}`".format(*names))
        elif left.fx_known.is_tensor:
            helper, what = self.builder.helper, "`{}` is not `{}`".format(*names)
            self._guard(
                left, what, lambda n: helper(guards.negation, helper(operator.is_, n, right.node))
            )

    @paused
    def index(self, proxy: Value) -> int:
        """The value as an index. PyTorch's argument parser asks for it only to test the type."""
        frame = frames.running_frame()
        self.tentative.append(_Tentative(proxy, id(frame), frame.f_lasti, None, frames.here()))
        if not proxy.fx_known.is_known:
            raise Untraceable(*self._obstacle(proxy) or _NOT_KNOWN)
        return proxy.fx_known.value

    def text(self, proxy: Value, write: Callable[[object], str]) -> str:
        """The value in a string, which is harmless if that only becomes an assertion's message."""
        known = proxy.fx_known
        if self.session.current_phase() is not Phase.TRACING:
            return f"Proxy({proxy.node.name})"
        text = f"Proxy({proxy.node.name})"
        if known.is_known and not known.from_data:
            text = self.session.run(Phase.PAUSED, write, known.value)
        self.builder.name_attributes([proxy])  # stock FX makes the node to print its name
        frame = id(frames.running_frame())
        self.tentative.append(_Tentative(proxy, frame, None, text, frames.here()))
        return text

    def settle(self, target: object = None, args: Args = ()) -> None:
        """Guard what was handed out tentatively, unless the operation at hand accounts for it."""
        if not self.tentative:
            return
        frame = frames.running_frame()
        is_check = target is torch_private.assert_true or target is torch_private.check_with
        pending, self.tentative = self.tentative, []
        for each in pending:
            if each.text is None:
                if target is None or (each.frame, each.position) != (id(frame), frame.f_lasti):
                    self._confirm(each)
            elif target is None:
                self._confirm(each)
            elif not (is_check and isinstance(args[-1], str) and each.text in args[-1]):
                self.tentative.append(each)

    def _confirm(self, each: _Tentative) -> None:
        obstacle = self._obstacle(each.proxy)
        if obstacle:
            raise self.session.flag(*obstacle, each.where)
        self.fix(each.proxy, each.where)


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, structures.LITERALS)
