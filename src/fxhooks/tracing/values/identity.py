"""``is``, ``match`` and ``__class__``: the questions that Python answers without asking a proxy.

Where a value is made, the bytecode shows whether such a test awaits it. The model can then still be
handed something that passes the test as the real value would.
"""

import itertools
import operator
import weakref
from types import CodeType, FrameType
from typing import TypeGuard

import torch

from fxhooks.ir import effects, nodes
from fxhooks.objects import nesting
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.cpython.bytecode import Test
from fxhooks.tracing.cpython.frames import Origin
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.options import Args, Kwargs
from fxhooks.tracing.session import SessionClient, paused
from fxhooks.tracing.values.decisions import Decisions
from fxhooks.tracing.values.proxies import Value

Named = tuple[str, Value]  # a variable, and the proxy in it

_SINGLETONS = (torch.dtype, torch.layout)


class Identity(SessionClient):
    """Makes identity tests on proxies come out as they would on the real values.

    ``deliver`` runs as a value is made, and can still hand out the constant itself, or the earlier
    proxy for the same tensor. The ``check_`` methods run when it is too late for that, and blame
    the running function if one of its tests would come out wrong.
    """

    def __init__(self, decisions: Decisions) -> None:
        super().__init__(decisions.session)
        self.decisions = decisions
        self.is_in_isinstance = False  # the running call into C is that function, by any name
        self._keys: list[weakref.ref[Value]] = []  # the tensors that the model has hashed

    def class_for(self, proxy: Value, frame: FrameType) -> type:
        """What ``proxy.__class__`` gives. C code must never be told that a proxy is a tensor."""
        is_library = frames.origin_of(frame.f_code.co_filename) in (Origin.FXHOOKS, Origin.TORCH)
        if is_library or self.session.current_phase() is not Phase.TRACING:
            return Value
        step = self.session.quietly(bytecode.scan, frame.f_code).step_at(frame.f_lasti)
        is_read = step.name.startswith("LOAD") and step.value == "__class__"
        if is_read or step.name == "MATCH_CLASS" or (self.is_in_isinstance and "CALL" in step.name):
            self.is_in_isinstance = False
            return self.decisions.class_of(proxy, True)  # exact: the tested class is not known
        return Value

    def note_key(self, proxy: Value, frame: FrameType) -> None:
        """Fail code that hashes two proxies for one tensor: in eager they would be one key."""
        if self.session.current_phase() is Phase.TRACING and frames.is_the_models(frame):
            self._compare_keys(proxy)

    @paused
    def _compare_keys(self, proxy: Value) -> None:
        earlier = [each for key in self._keys if (each := key()) is not None]
        if any(each is proxy for each in earlier):
            return
        self.journal.append(self._keys, weakref.ref(proxy))
        if proxy.fx_known.identity:  # two weights already hash as their tensors do
            earlier = [each for each in earlier if not each.fx_known.identity]
        if any(self._are_one(proxy, each) for each in earlier):
            self.session.fail(Cause.UNSUPPORTED, "it looks a tensor up by another name for it")

    def deliver(self, value: object) -> object:
        """What to hand the running code for a value that has just been made."""
        if type(value) is not Value:
            return value
        frame, known = frames.running_frame(), value.fx_known
        scan = bytecode.scan(frame.f_code)
        if not scan.tests:
            return value
        is_flag = known.kind is bool and Test.FLAG in scan.tests
        if is_flag or (known.kind in _SINGLETONS and Test.OBJECT in scan.tests):
            return self.decisions.fix(value)
        tests = scan.tests_on_result(frame.f_lasti)
        if Test.STRUCTURE in tests and isinstance(known.value, tuple | list):
            return (list if known.kind is list else tuple)(self.decisions.elements(value))
        if Test.OBJECT in tests and (alias := self._alias(value, _tested_tensors(frame))):
            return alias[1]
        self._check(value, tests, "a value")
        return value

    def merge_arguments(self, code: CodeType, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """One proxy for the arguments that are one tensor, if the method tests `query is key`."""
        tested, distinct = bytecode.scan(code).locals_tested, list[Named]()

        def merged(name: str, value: object) -> object:
            is_tested = Test.OBJECT in tested.get(name, Test.NOTHING)
            if is_tested and type(value) is Value and value.fx_known.is_tensor:
                if alias := self._alias(value, distinct):
                    return alias[1]
                distinct.append((name, value))
            return value

        names = itertools.chain(code.co_varnames[1 : code.co_argcount], itertools.repeat(""))
        return tuple(map(merged, names, args)), {k: merged(k, v) for k, v in kwargs.items()}

    def check_locals(self, frame: FrameType) -> None:
        """As a function starts or ends, blame it if a test of a variable may differ from eager."""
        scan = bytecode.scan(frame.f_code)
        if not (scan.locals_tested or scan.compares_items):
            return
        tensors = _tested_tensors(frame)
        has_items = scan.compares_items and frames.is_the_models(frame)
        for name, value in frame.f_locals.items():
            if type(value) is Value and name in scan.locals_tested:
                self._check(value, scan.locals_tested[name], f"`{name}`")
            elif has_items and type(value) in (list, tuple, dict):
                inside = (each for _, each in nesting.leaves(value))
                tensors += [(f"{name}[...]", each) for each in inside if _may_be_a_tensor(each)]
        for index, (name, value) in enumerate(tensors):
            if alias := self._alias(value, tensors[:index]):
                self.session.flag(Cause.UNSUPPORTED, f"it tests whether `{alias[0]}` is `{name}`")

    def check_returned(self, value: object, caller: FrameType | None) -> None:
        if type(value) is Value and caller is not None and frames.is_the_models(caller):
            tests = bytecode.scan(caller.f_code).tests_on_result(caller.f_lasti)
            self._check(value, tests, "what a function returns")
            if Test.OBJECT in tests and (alias := self._alias(value, _tested_tensors(caller))):
                self.session.flag(Cause.UNSUPPORTED, f"it tests whether a result is `{alias[0]}`")

    def _check(self, proxy: Value, tests: Test, name: str) -> None:
        known = proxy.fx_known
        may_be_flag = known.kind is bool or (known.kind is None and known.foreign)
        if Test.NONE in tests and known.uncertain:
            self._require_present(proxy)
        if Test.FLAG in tests and may_be_flag:
            self.session.flag(Cause.UNSUPPORTED, f"it tests {name} with `is True` or `is False`")
        if Test.OBJECT in tests and known.kind in _SINGLETONS:
            self.session.flag(Cause.UNSUPPORTED, f"it tests the identity of {name}")
        if Test.STRUCTURE in tests and not (known.is_tensor or known.kind in (int, float, bool)):
            cause = Cause.UNSUPPORTED if known.is_known else Cause.NO_EXAMPLES
            self.session.flag(cause, f"it matches {name} against a pattern")

    def _require_present(self, proxy: Value) -> None:
        source = proxy.node
        while source.op in ("call_function", "call_method") and source.all_input_nodes:
            source = source.all_input_nodes[0]
        if self.session.in_root and source.op == "placeholder":  # the caller's own input
            if guard := self.decisions.guard_not_none(proxy):
                del guard.meta[nodes.BRANCH]  # no continuation: the model already holds the proxy
        else:
            reason = "it tests for None a value that is not known without example inputs"
            self.session.flag(Cause.NO_EXAMPLES, reason)

    def _alias(self, proxy: Value, others: list[Named]) -> Named | None:
        """The first of ``others`` that is another proxy for the very same tensor."""
        found = (each for each in others if each[1] is not proxy and self._are_one(proxy, each[1]))
        return next(found, None) if _may_be_a_tensor(proxy) else None

    def _are_one(self, left: Value, right: Value) -> bool:
        newer = max(left, right, key=lambda each: each.node.meta[nodes.SERIAL])
        is_fresh = newer.node.op in ("call_function", "call_method") and not newer.fx_known.foreign
        if is_fresh and not effects.shared_with(newer.node, self.tree.root):
            return False
        if not (left.fx_known.is_known and right.fx_known.is_known):
            self.session.flag(Cause.NO_EXAMPLES, "it tests whether two values are one object")
            return False
        return self.decisions.answer(left, operator.is_, right)


def _may_be_a_tensor(value: object) -> TypeGuard[Value]:
    return type(value) is Value and (value.fx_known.is_tensor or value.fx_known.kind is None)


def _tested_tensors(frame: FrameType) -> list[Named]:
    """The local variables that hold a tensor, and that the function compares with ``is``."""
    tested = bytecode.scan(frame.f_code).locals_tested
    found = (each for each in frame.f_locals.items() if _may_be_a_tensor(each[1]))
    return [each for each in found if Test.OBJECT in tested.get(each[0], Test.NOTHING)]
