"""What is done as each function of the model starts and ends, and at each call into C."""

import contextvars
import os
import random
import re
import time
from types import BuiltinFunctionType, FrameType

import torch

from fxhooks.runtime.assumptions.facts import ENVIRONMENT, AmbientFact
from fxhooks.tracing.catching.context_variables import ContextVariables
from fxhooks.tracing.catching.functions import is_autograd_apply
from fxhooks.tracing.catching.surroundings import Reach, Surroundings
from fxhooks.tracing.cpython import bytecode
from fxhooks.tracing.cpython.frames import Origin
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.examples.watcher import Watcher
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.ledger import Ledger
from fxhooks.tracing.values.decisions import Decisions
from fxhooks.tracing.values.proxies import Value

_CLOCKS = {id(each) for name, each in vars(time).items() if re.match("time|perf|mono|proc", name)}
_SETTERS = re.compile(r"(?!.*torch_function)(_?set_|.*_push_)")
_SEEDERS = ("manual_seed", "seed", "set_state", "set_offset")
_READ_ENVIRONMENT = type(os.environ).__getitem__.__code__
_CLASS_OF_SELF = frozenset(("type", "__class__"))


class Monitor:
    def __init__(
        self,
        decisions: Decisions,
        surroundings: Surroundings,
        watcher: Watcher,
        ledger: Ledger,
        variables: ContextVariables,
    ) -> None:
        self.session = decisions.session
        self.decisions = decisions
        self.surroundings = surroundings
        self.watcher = watcher
        self.ledger = ledger
        self.variables = variables
        self.functions = self.session.functions
        self._met: dict[int, Reach] = {}

    def forget_unwound_frames(self) -> None:
        pass

    def on_error(self, error: Exception) -> None:
        reason = f"the tracer could not follow it ({type(error).__name__}: {error})"
        self.session.flag(Cause.UNSUPPORTED, reason)

    def on_call(self, frame: FrameType, origin: Origin, phase: Phase) -> None:
        code = frame.f_code
        if id(code) not in self._met:
            self.functions.meet(frame)
            self._met[id(code)] = Reach(code, origin)
            if origin >= Origin.TORCH:
                self._met[id(code)] = self.surroundings.of_function(
                    frame, origin, self.functions.is_local(code)
                )
        if origin is Origin.PYTHON:
            self._on_standard_library(frame, phase)
            return
        reached = [self._met[id(code)]]
        if code.co_freevars and origin > Origin.TORCH and not self.functions.is_local(code):
            reached.append(self.surroundings.of_closure(frame, origin))
        if phase is not Phase.TRACING:
            return
        for reach in reached:
            self.session.watch(reach.entries)
            for fact in reach.variables:
                self.ledger.assume_variable(fact)
        if origin > Origin.TORCH and (spans := bytecode.scan(code).recovering):
            self.session.call.recovering[frame] = spans
        if origin is Origin.USER and not _CLASS_OF_SELF.isdisjoint(code.co_names):
            owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            self.surroundings.assume_class(type(owner), code.co_names)
        self._check_locals(frame, origin)

    def on_return(self, frame: FrameType) -> None:
        self.session.call.recovering.pop(frame, None)
        reach = self._met.get(id(frame.f_code))
        if reach is not None and reach.origin >= Origin.TORCH:
            self._check_locals(frame, reach.origin)

    def _on_standard_library(self, frame: FrameType, phase: Phase) -> None:
        if frame.f_code.co_name == "dispatch" and frame.f_locals.get("cls") is Value:
            self.session.flag(Cause.UNSUPPORTED, "it dispatches on the class of a value")
        elif frame.f_code is _READ_ENVIRONMENT and phase is Phase.TRACING:
            key = frame.f_locals["key"]
            self.ledger.assume_ambient(AmbientFact(ENVIRONMENT, (key,), os.environ.get(key)))

    def _check_locals(self, frame: FrameType, origin: Origin) -> None:
        """Catch ``is``, ``__class__`` and ``match``, which proxies cannot answer rightly."""
        scan = bytecode.scan(frame.f_code)
        if not scan.tests_locals:
            return
        proxies = {name: each for name, each in frame.f_locals.items() if type(each) is Value}
        for name, proxy in proxies.items():
            known = proxy.fx_known
            may_be_flag = known.kind is bool or (known.kind is None and known.foreign)
            if name in scan.against_none and known.uncertain:
                self._require_present(proxy)
            if name in scan.by_type and origin > Origin.TORCH:
                self.session.flag(Cause.UNSUPPORTED, f"it tests the exact class of `{name}`")
            if name in scan.against_flags and may_be_flag:
                reason = f"it tests `{name}` with `is True` or `is False`"
                self.session.flag(Cause.UNSUPPORTED, reason)
            if name in scan.against_objects and known.kind in (torch.dtype, torch.layout):
                self.session.flag(Cause.UNSUPPORTED, f"it tests the identity of `{name}`")
        for left, right in scan.against_each_other:
            if left in proxies and right in proxies and _may_be_same(proxies[left], proxies[right]):
                self._require_distinct(proxies[left], proxies[right], (left, right))

    def _require_present(self, proxy: Value) -> None:
        self.session.flag(
            Cause.NO_EXAMPLES, "it tests for None a value that is not known without example inputs"
        )

    def _require_distinct(self, left: Value, right: Value, names: tuple[str, str]) -> None:
        self.session.flag(Cause.UNSUPPORTED, "it tests whether `{}` is `{}`".format(*names))

    def on_builtin(self, frame: FrameType, builtin: BuiltinFunctionType, phase: Phase) -> None:
        owner, name = getattr(builtin, "__self__", None), builtin.__name__
        is_seeding = isinstance(owner, torch.Generator) and name in _SEEDERS
        reason = None
        if isinstance(owner, contextvars.ContextVar) and name == "reset" and phase is Phase.TRACING:
            self.variables.before_reset(owner)
        if is_seeding or isinstance(owner, random.Random):
            self.watcher.watch(owner, "a random generator")
            reason = "it uses a random generator in a way that a graph cannot repeat"
        elif id(builtin) in _CLOCKS or name in ("urandom", "input"):
            reason = None if frame.f_globals.get("__name__") == "logging" else f"it calls {name}()"
        elif is_autograd_apply(builtin):
            reason = "it calls an autograd Function through an alias that the tracer cannot reach"
        elif name == "clear" and id(owner) in self.watcher.entries:
            self.watcher.entries[id(owner)].was_written = True
        elif str(builtin.__module__).startswith("torch") and _SETTERS.match(name):
            reason = f"it changes PyTorch's settings with {name}"
        if reason and phase is Phase.TRACING:
            self.session.flag(Cause.EFFECT, reason)


def _may_be_same(left: Value, right: Value) -> bool:
    is_foreign = left.fx_known.foreign or right.fx_known.foreign
    is_passed_on = left.fx_known.is_known and left.fx_known.value is right.fx_known.value
    is_input = left.node.op == right.node.op == "placeholder"
    return left is not right and (is_foreign or is_passed_on or is_input)
