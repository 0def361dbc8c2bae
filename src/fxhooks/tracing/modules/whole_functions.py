"""Functions that are one node each, so that the module which calls them can stay flat."""

from functools import partial
from types import FunctionType

import torch

from fxhooks.ir.nodes import Constant
from fxhooks.tracing.cpython import bytecode
from fxhooks.tracing.cpython.patching import COPIES, Patcher
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.failures import Cause, Untraceable
from fxhooks.tracing.ledger import Ledger
from fxhooks.tracing.modules.writes import Writes
from fxhooks.tracing.options import Args
from fxhooks.tracing.plan import Plan
from fxhooks.tracing.substitutes import Substitutes
from fxhooks.tracing.values.knowledge import Knowledge
from fxhooks.tracing.values.recorder import Recorder

# Where the module cannot be a leaf, a guard or a later trace handles these, and hides no layers.
_DECISIONS = (Cause.DATA, Cause.NO_EXAMPLES, Cause.VARIES, Cause.RAISES)


class WholeFunctions:
    """Chooses the functions to keep whole, and records each call of one as a single node.

    A failure lists the functions that were running, innermost first. Each attempt blames the first
    that has not been blamed, so the unit that is kept whole grows until the trace succeeds. For a
    child the choice holds under that module's path. For the root it goes into the plan, since the
    root can only be tried again by another pass.
    """

    def __init__(
        self,
        recorder: Recorder,
        substitutes: Substitutes,
        patcher: Patcher,
        ledger: Ledger,
        writes: Writes,
        plan: Plan,
    ) -> None:
        self.session = recorder.session
        self.recorder = recorder
        self.substitutes = substitutes
        self.patcher = patcher
        self.ledger = ledger
        self.writes = writes
        self.plan = plan
        self._reasons: dict[tuple[str, FunctionType], str] = {}  # by the path of the caller
        self._caught: set[FunctionType] = set()

    def install(self) -> None:
        for function in self.plan.whole:
            self._catch(function)

    def blame_a_function(self, failure: Untraceable) -> bool:
        """Keep whole the innermost suspect that is still traced through; say if there was one."""
        call = self.session.call
        if failure.may_be_due_to_a_proxy and self.plan.note_read(self.plan.labels):
            return False  # code in C may have turned away a proxy for a string
        if failure.cause in (Cause.FAILS_ON_EXAMPLES, Cause.SETTING) or not self.session.auto_leaf:
            return False
        for code, has_module in failure.suspects:
            if call.has_started_for_real and has_module and failure.cause in _DECISIONS:
                return False
            for function in self.session.functions.with_code(code):
                if function in COPIES:
                    continue
                if call.has_started_for_real and function not in self.plan.whole:
                    self.plan.whole[function] = self.plan.start, str(failure)
                    return True
                if not call.has_started_for_real and (call.path, function) not in self._reasons:
                    self._reasons[call.path, function] = str(failure)
                    self._catch(function)
                    return True
        return False

    def _catch(self, function: FunctionType) -> None:
        if function not in self._caught:
            self._caught.add(function)
            self.patcher.redirect(function, partial(self._substitute, function))

    def _substitute(self, function: FunctionType, body: FunctionType) -> object:
        return self.substitutes.make(body, partial(self._call, function, body))

    def _reason(self, function: FunctionType) -> str | None:
        call = self.session.call
        since, reason = self.plan.whole.get(function, (0, None))
        if reason and call.has_started_for_real and since <= self.recorder.builder.serial:
            return reason
        return self._reasons.get((call.path, function))

    def _call(
        self, function: FunctionType, body: FunctionType, /, *args: object, **kwargs: object
    ) -> object:
        reason, name = self._reason(function), function.__name__
        if reason is None:
            return self.session.run(Phase.TRACING, body, *args, **kwargs)
        self._expect_writes(bytecode.scan(body.__code__), args)
        self.ledger.note_function(function.__qualname__, reason)
        owner = self.recorder.tree.path_of(args[0]) if args else None
        is_method = owner is not None and getattr(type(args[0]), name, None) is function
        if is_method and owner and owner != self.session.call.path:
            self.ledger.note_leaf(owner, f"its method `{name}` is called whole, because {reason}")
        if is_method and not hasattr(torch.Tensor, name):
            return self.recorder.record("call_method", name, args, kwargs, unseen=True)
        builder = self.recorder.builder
        callee = builder.proxy(builder.helper(Constant(function)), Knowledge(function))
        result = self.recorder.record(
            "call_method", "__call__", (callee, *args), kwargs, unseen=True, name=name
        )
        return None if name == "__init__" else result

    def _expect_writes(self, scan: bytecode.Scan, args: Args) -> None:
        """A run on the examples does not show all that the function may do to its arguments."""
        for each in args:
            if (path := self.recorder.tree.path_of(each)) is not None:
                self.writes.note_possible_writes(path, scan.stored)
            elif scan.stores_anywhere and isinstance(each, list | dict):
                self.recorder.operands.watcher.expect_write(each)
