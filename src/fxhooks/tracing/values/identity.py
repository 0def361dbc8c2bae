"""``is``, ``match`` and ``__class__``: the questions that Python answers without asking a proxy.

Where a value is made, the bytecode shows whether such a test awaits it. The model can then still be
handed something that passes the test as the real value would.
"""

import itertools
import operator
import weakref
from types import CodeType, FrameType

import torch

from fxhooks.ir import effects, nodes
from fxhooks.objects import nesting
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.cpython.bytecode import Test
from fxhooks.tracing.cpython.frames import Origin
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.options import Args, Kwargs
from fxhooks.tracing.values.decisions import Decisions
from fxhooks.tracing.values.proxies import Value

_SINGLETONS = (torch.dtype, torch.layout)


class Identity:
    """Makes identity tests on proxies come out as they would on the real values.

    ``deliver`` runs as a value is made, and can still hand out the constant itself, or the earlier
    proxy for the same tensor. The ``check_`` methods run when it is too late for that, and blame
    the running function if one of its tests would come out wrong.
    """

    def __init__(self, decisions: Decisions) -> None:
        self.session = decisions.session
        self.decisions = decisions
        self.is_in_isinstance = False  # the running call into C is that function, by any name
        self._keys: list[weakref.ref[Value]] = []  # the tensors that the model has hashed

    def class_for(self, proxy: Value, frame: FrameType) -> type:
        """What ``proxy.__class__`` gives. C code must never be told that a proxy is a tensor."""
        if self.session.current_phase() is not Phase.TRACING:
            return Value
        origin = frames.origin_of(frame.f_code.co_filename)
        if origin in (Origin.FXHOOKS, Origin.TORCH):
            return Value
        step = self.session.quietly(bytecode.scan, frame.f_code).step_at(frame.f_lasti)
        is_read = step.name.startswith("LOAD") and step.value == "__class__"
        if is_read or step.name == "MATCH_CLASS" or (self.is_in_isinstance and "CALL" in step.name):
            self.is_in_isinstance = False
            return self.decisions.class_of(proxy, True)  # the class that it is tested for is unseen
        return Value

    def note_key(self, proxy: Value, frame: FrameType) -> None:
        """A dict or a set finds a tensor by its identity, and two proxies may be one tensor."""
        if self.session.current_phase() is Phase.TRACING:
            self.session.run(Phase.PAUSED, self._compare_keys, proxy, frame)

    def _compare_keys(self, proxy: Value, frame: FrameType) -> None:
        if not frames.is_the_models(frame):
            return
        earlier = [each for key in self._keys if (each := key()) is not None]
        if any(each is proxy for each in earlier):
            return
        self.decisions.builder.journal.append(self._keys, weakref.ref(proxy))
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
        if known.kind is bool and Test.FLAG in scan.tests:
            return self.decisions.fix(value)
        if known.kind in _SINGLETONS and Test.OBJECT in scan.tests:
            return self.decisions.fix(value)
        tests = scan.tests_on_result(frame.f_lasti)
        if Test.STRUCTURE in tests and isinstance(known.value, tuple | list):
            return (list if known.kind is list else tuple)(self.decisions.elements(value))
        if Test.OBJECT in tests and self._may_be_another(value):
            for other in self._tested_tensors(frame).values():
                if other is not value and self._are_one(value, other):
                    return other
        self._check(value, tests, "a value")
        return value

    def merge_arguments(self, code: CodeType, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """One proxy for the arguments that are one tensor, if the method tests `query is key`."""
        tested, distinct = bytecode.scan(code).locals_tested, list[Value]()

        def merged(name: str, value: object) -> object:
            is_tested = Test.OBJECT in tested.get(name, Test.NOTHING)
            if not (is_tested and type(value) is Value and value.fx_known.is_tensor):
                return value
            for other in distinct:
                if self._are_one(value, other):
                    return other
            distinct.append(value)
            return value

        names = itertools.chain(code.co_varnames[1 : code.co_argcount], itertools.repeat(""))
        return tuple(map(merged, names, args)), {k: merged(k, v) for k, v in kwargs.items()}

    def check_locals(self, frame: FrameType) -> None:
        """At the start and the end of a function. It is too late to hand out something else."""
        scan = bytecode.scan(frame.f_code)
        tested = scan.locals_tested
        if not (tested or scan.compares_items):
            return
        for name, value in frame.f_locals.items():
            if type(value) is Value and name in tested:
                self._check(value, tested[name], f"`{name}`")
        tensors = list(self._tested_tensors(frame).items())
        if scan.compares_items and frames.is_the_models(frame):
            tensors += _tensors_in_containers(frame)
        for index, (name, left) in enumerate(tensors):
            for other, right in tensors[:index]:
                may_be_one = self._may_be_another(left) and self._may_be_another(right)
                if left is not right and may_be_one and self._are_one(left, right):
                    self.session.flag(Cause.UNSUPPORTED, f"it tests whether `{other}` is `{name}`")

    def check_returned(self, value: object, caller: FrameType | None) -> None:
        if type(value) is Value and caller is not None and frames.is_the_models(caller):
            tests = bytecode.scan(caller.f_code).tests_on_result(caller.f_lasti)
            self._check(value, tests, "what a function returns")
            if Test.OBJECT in tests and self._may_be_another(value):
                for name, other in self._tested_tensors(caller).items():
                    if other is not value and self._are_one(value, other):
                        self.session.flag(
                            Cause.UNSUPPORTED, f"it tests whether a result is `{name}`"
                        )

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
            self.decisions.guard_not_none(proxy, can_carry_on=False)
        else:
            reason = "it tests for None a value that is not known without example inputs"
            self.session.flag(Cause.NO_EXAMPLES, reason)

    def _tested_tensors(self, frame: FrameType) -> dict[str, Value]:
        tested = bytecode.scan(frame.f_code).locals_tested
        return {
            name: value
            for name, value in frame.f_locals.items()
            if type(value) is Value
            and Test.OBJECT in tested.get(name, Test.NOTHING)
            and (value.fx_known.is_tensor or value.fx_known.kind is None)
        }

    def _may_be_another(self, proxy: Value) -> bool:
        """Whether this may be the very tensor that another proxy stands for, or a new one."""
        return proxy.fx_known.is_tensor or proxy.fx_known.kind is None

    def _are_one(self, left: Value, right: Value) -> bool:
        newer = max(left, right, key=lambda each: each.node.meta[nodes.SERIAL])
        is_fresh = newer.node.op in ("call_function", "call_method") and not newer.fx_known.foreign
        if is_fresh and not effects.shared_with(newer.node, self.session.calls[0].module):
            return False
        if not (left.fx_known.is_known and right.fx_known.is_known):
            self.session.flag(Cause.NO_EXAMPLES, "it tests whether two values are one object")
            return False
        return self.decisions.answer(left, operator.is_, right)


def _tensors_in_containers(frame: FrameType) -> list[tuple[str, Value]]:
    return [
        (f"{name}[...]", each)
        for name, container in frame.f_locals.items()
        if type(container) in (list, tuple, dict)
        for _, each in nesting.leaves(container)
        if type(each) is Value
    ]
