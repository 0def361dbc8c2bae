"""Running a module's code on proxies, and rolling back what it has recorded if that fails.

A trace retries in four ways. Take this model::

    def positive(x):
        return x if x.sum() > 0 else -x         # a branch on data

    class Block(nn.Module):
        def forward(self, x):
            return self.fc(positive(x))

1. **Another attempt at a child.** The branch raises ``Untraceable``, whose suspects are the
   functions that were running: here ``positive``. ``Attempts.attempt`` rolls the journal back to
   the start of the block's call, has ``positive`` kept whole as one node, and runs
   ``Block.forward`` again. Each attempt blames one more function, from the inside out, unless
   the cause is ``FAILS_ON_EXAMPLES`` or ``SETTING``, which no whole function cures. Where a
   symbolic ``int(size)`` may have confused the code, one attempt first makes those constants.
2. **A leaf.** Had the branch been in ``Block.forward`` itself, there would be no function to blame.
   ``attempt`` returns the failure, and ``Calls`` records one node that calls the block.
3. **Another pass.** The root cannot be a leaf, and is not rolled back. If ``Block`` is the root,
   ``_learn`` writes "keep ``positive`` whole" into the ``Plan``, and ``HookTracer.trace_with``
   starts again with an empty graph. It does so until a pass adds nothing to the plan, at most
   ``_MAX_PASSES`` times. If only real values can help, it raises ``NeedsExamples``, and the first
   call traces again. Even a pass that succeeds may add to the plan, as when an attribute was read
   as a constant and written later.
   If a pass adds nothing and fails on the examples, it is repeated with autograd, and then, in a
   continuation or for a model with hooks or wrappers, with failed operations' results unknown.
4. **A continuation.** A branch on a size becomes a guard, as does one on data in the root's own
   ``forward``. When a call misses a guard, ``Recipe.trace_on`` replays the trace up to that guard,
   and traces on with the call's values.
   The modules that are open at the guard have begun to run for real, so they cannot become leaves
   either, and their failures lead to another pass, as in 3.

=================  ==========================  ===================  ============================
Way                Starts again from           Remembered in        Done by
=================  ==========================  ===================  ============================
1. An attempt      the start of a child        ``WholeFunctions``   ``Attempts.attempt``
2. A leaf          the same, with no attempt   ``Calls.leaves``     ``Calls.trace_through``
3. A pass          the start of the root       the ``Plan``         ``HookTracer.trace_with``
4. A continuation  the same, with the ``Log``  a ``Branch``         the traced module, in a call
=================  ==========================  ===================  ============================

The first three are steps within one trace, and none of the new nodes has run yet. The fourth is a
new trace in the middle of a call, which may itself take any of the first three. With
``auto_leaf=False``, no function is kept whole and no module becomes a leaf for a failure.
"""

import contextvars
import traceback
from collections.abc import Callable
from functools import partial
from types import FunctionType

import torch

from fxhooks.compat import nn_internals
from fxhooks.errors import GuardError
from fxhooks.ir import nodes
from fxhooks.objects import structures
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.cpython.frames import Origin
from fxhooks.tracing.cpython.patching import COPIES
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.failures import Cause, Untraceable
from fxhooks.tracing.modules.writes import Writes
from fxhooks.tracing.options import AnyFunction, Args, Kwargs
from fxhooks.tracing.session import OpenCall
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import RecorderClient

# In a module that cannot be a leaf, a method is not kept whole for these causes: that would hide
# the layers that it calls, while a guard or a later trace hides none.
_DECISIONS = (Cause.DATA, Cause.NO_EXAMPLES, Cause.VARIES, Cause.RAISES)
_EMPTY_SEQUENCE_ERRORS = (IndexError, StopIteration, ZeroDivisionError)


class WholeFunctions(RecorderClient):
    """Chooses the functions to keep whole, and records each call of one as a single node.

    A failure lists the functions that were running, innermost first. Each attempt blames the first
    that has not been blamed, so the unit that is kept whole grows until the trace succeeds. For a
    child the choice holds under that module's path. For the root it goes into the plan, since the
    root can only be tried again by another pass.
    """

    def __init__(self, writes: Writes) -> None:
        super().__init__(writes.recorder)
        self.writes = writes
        self._reasons: dict[tuple[str, FunctionType], str] = {}  # by the path of the caller
        self._caught: set[FunctionType] = set()

    def blame_a_function(self, failure: Untraceable) -> bool:
        """Keep whole the innermost suspect that is still traced through; say if there was one."""
        call = self.session.call
        if failure.may_be_due_to_a_proxy and self.plan.note_read(self.plan.labels):
            return False  # code in C may have turned away a proxy for a string
        if failure.cause in (Cause.FAILS_ON_EXAMPLES, Cause.SETTING) or not self.options.auto_leaf:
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
                    self.catch(function)
                    return True
        return False

    def catch(self, function: FunctionType) -> None:
        """Have each call of ``function`` ask whether it is kept whole there."""
        if function not in self._caught:
            self._caught.add(function)
            self.session.patcher.redirect(function, partial(self._substitute, function))

    def _substitute(self, function: FunctionType, body: FunctionType) -> object:
        return self.recorder.substitutes.make(body, partial(self._call, function, body))

    def _call(
        self, function: FunctionType, body: FunctionType, /, *args: object, **kwargs: object
    ) -> object:
        call, name = self.session.call, function.__name__
        since, reason = self.plan.whole.get(function, (0, None))
        if not (reason and call.has_started_for_real and since <= self.session.serial):
            reason = self._reasons.get((call.path, function))
        if reason is None:
            return self.session.run(Phase.TRACING, body, *args, **kwargs)
        self._expect_writes(bytecode.scan(body.__code__), args)
        self.ledger.note_function(function.__qualname__, reason)
        owner = self.tree.path_of(args[0]) if args else None
        is_method = owner is not None and getattr(type(args[0]), name, None) is function
        if is_method and owner and owner != call.path:
            self.ledger.note_leaf(owner, f"its method `{name}` is called whole, because {reason}")
        if is_method and not hasattr(torch.Tensor, name):
            return self.recorder.record("call_method", name, args, kwargs, unseen=True)
        result = self.recorder.call_whole(function, name, args, kwargs)
        return None if name == "__init__" else result

    def _expect_writes(self, scan: bytecode.Scan, args: Args) -> None:
        """Take each store in a whole function's bytecode as a write to the arguments.

        A run on the examples would only show the writes on one path through the function.
        """
        for each in args:
            if (path := self.tree.path_of(each)) is not None:
                for name in sorted(scan.stored & vars(self.tree.modules[path]).keys()):
                    self.writes.note_change((path, name))
            elif scan.stores_anywhere and isinstance(each, list | dict):
                self.watcher.expect_write(each)


class Attempts(RecorderClient):
    """Runs the code of each module's call, and decides what follows if that cannot be recorded.

    When ``attempt`` returns a failure, the graph, the assumptions and the containers that the call
    was given are as they were before it. Only the serials of its nodes are used up.

    Inside a real call, an error that the model raises in eager too is no failure. It is the call's
    result, and ends the graph with a node that raises it.
    """

    def __init__(self, writes: Writes) -> None:
        super().__init__(writes.recorder)
        self.whole = WholeFunctions(writes)
        if self.options.is_inside_a_call:
            self.session.before_failing = self._wait_for_the_value
        self._is_raising = False  # an error that eager raises too is on its way to the root

    def attempt(
        self, open_call: Callable[[], OpenCall], body: AnyFunction, args: Args, kwargs: Kwargs
    ) -> object:
        """What ``body`` returns; or its failure, with all that it has recorded taken back.

        While a function can be blamed for the failure, it tries again with that one kept whole.
        """
        caller = self.session.call
        while True:
            mark = self.begin(args, kwargs)
            call = self.session.call = open_call()
            self.session.calls.append(call)
            try:
                return self.run(body, args, kwargs)
            except Untraceable as failure:
                if call.has_started_for_real or not self.options.auto_leaf:
                    caller.failure = failure
                    raise
                self.take_back(mark)
                self.ledger.has_guessed |= failure.cause is Cause.NO_EXAMPLES
                if not (self._pin_numbers(failure) or self.whole.blame_a_function(failure)):
                    return failure.with_traceback(None)
            finally:
                self.session.calls.pop()
                self.session.call = caller
                caller.containers.update(call.containers)

    def _pin_numbers(self, failure: Untraceable) -> bool:
        """Make ``int(size)`` a constant in this module, if a proxy there may explain the failure.

        Returns:
            Whether that is a change, so that another attempt may succeed.
        """
        call, pinned = self.session.call, self.session.paths_that_pin_numbers
        if not (failure.may_be_due_to_a_proxy and call.has_symbolic_numbers) or call.path in pinned:
            return False
        pinned.add(call.path)
        return True

    def _wait_for_the_value(self, cause: Cause) -> None:
        """End the graph at a decision by a value that the examples could not give.

        That is the result of a custom operator, say, or of a layer whose weights are sharded. The
        last guard always misses, so each call carries on from there with its real values.
        """
        builder, session, plan = self.builder, self.session, self.plan
        has_just_waited = plan.start == session.serial
        if cause is not Cause.NO_EXAMPLES or has_just_waited or session.is_over:
            return
        if session.can_keep_whole or session.has_a_helper_to_keep_whole():
            return
        builder.stop_if_finished()
        self._refuse_changed_state(contextvars.Context())
        if any(call.failure for call in session.calls) or (plan.pins_numbers and not plan.start):
            return  # the trace has failed here or further on, so a call could not be finished
        never = builder.helper(bool)
        guard = self.decisions.require(never, "a value is known that the trace lacked")
        if guard.meta[nodes.BRANCH] == never.meta[nodes.SERIAL]:  # a continuation can start here
            builder.helper(structures.throw, builder.constant(GuardError("No graph.")))
            builder.stop()

    def begin(self, args: Args, kwargs: Kwargs) -> int:
        """Mark the journal, and have a rollback restore the grad mode and the given containers."""
        mark = self.journal.mark()
        self.journal.on_rollback(partial(torch.set_grad_enabled, torch.is_grad_enabled()))
        for each in self.containers.mutable_in([*args, *kwargs.values()]):
            self.journal.on_rollback(partial(structures.refill, each, *structures.parts(each)))
        return mark

    def take_back(self, mark: int) -> None:
        self.decisions.tentative.clear()
        self.journal.roll_back(mark)

    def run(self, body: AnyFunction, args: Args, kwargs: Kwargs) -> object:
        """Call ``body`` for the call that is open. Any failure comes out as ``Untraceable``."""
        call, cls = self.session.call, type(self.session.call.module)
        entries = [self.watcher.watch_namespace(call.module, "the module", is_patched=True)]
        if frames.origin_of_class(cls) > Origin.TORCH:
            entries.append(self.watcher.watch_namespace(cls, f"the class {cls.__name__}"))
        call.watched.update({id(each): (each, []) for each in entries})
        result, context = None, contextvars.copy_context()
        try:
            result = context.run(frames.module_boundary, body, args, kwargs)
            self.decisions.settle()
        except (Untraceable, Exception) as error:
            self.builder.stop_if_finished()  # an error after the last feature is no fault
            if isinstance(error, Untraceable):
                call.failure = call.failure or error
            elif call.failure or not self._eager_raises_too(error):
                call.failure = call.failure or self._failure_for(error)
                call.failure.__cause__ = call.failure.__cause__ or error
            elif self.session.in_root:
                self._end_with(error)
            else:
                self._is_raising = True
                raise
        if self._is_raising and call.failure is None:
            call.failure = Untraceable(Cause.UNSUPPORTED, "it catches an error of a child's")
        self._refuse_changed_state(context)
        if call.failure is None:
            return result
        if call.failure.path is None:
            call.failure.path = call.path
            if call.has_started_for_real:
                self._learn(call.failure)
        raise call.failure

    def _eager_raises_too(self, error: Exception) -> bool:
        """Whether a real call is waiting for this graph, and eager would raise this error too."""
        if not (self.options.is_inside_a_call and self.session.call.has_started_for_real):
            return False
        frame, offset = frames.origin_of_error(error)
        step = bytecode.scan(frame.f_code).step_at(offset)
        is_meant = step.name == "RAISE_VARARGS" or step is self.decisions.failed_unpacking
        # A proxy causes no such error. A hook may: no trace runs it, so a list it fills is empty.
        if self.session.replay.branches and isinstance(error, _EMPTY_SEQUENCE_ERRORS):
            has_hooks = any(map(nn_internals.has_hooks, self.tree.modules.values()))
            is_meant |= not (has_hooks or nn_internals.has_global_hooks())
        is_sure = all(each.failure is None for each in self.decisions.tentative)
        has_proxies = any(isinstance(each, Value) for each in error.args)
        return is_meant and is_sure and frames.is_the_models(frame) and not has_proxies

    def _end_with(self, error: Exception) -> None:
        self.operands.flush()
        self.builder.helper(
            structures.throw, self.builder.constant(structures.copy_of_error(error))
        )
        self.builder.add("output", "output", (None,))
        self._is_raising = False

    def _failure_for(self, error: Exception) -> Untraceable:
        for each in self.decisions.tentative:  # the model may have stumbled over a made-up text
            if each.failure is not None and each.failure.cause is Cause.NO_EXAMPLES:
                return each.failure
        reason = f"tracing it raises {type(error).__name__}: {error}"
        failure = Untraceable(Cause.RAISES, reason, frames.raised_at(error))
        failure.raised = error
        running = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        failure.suspects = self.session.suspects(reversed(running))
        return failure

    def _refuse_changed_state(self, context: contextvars.Context) -> None:
        """Undo the running call's writes to Python state, and fail it if there were any."""
        call = self.session.call
        watched = list(call.watched.values())
        written = [index for index, (entry, _) in enumerate(watched) if entry.settle()]
        # A leaf may have done the writing, and a replay runs no leaves.
        index = self.log.ask(lambda: written[0] if written else None)
        left_set = [each.name for each, value in context.items() if value is not each.get(context)]
        if call.failure is not None:
            if call.failure.raised and index is not None:  # it may have read the state as it was
                call.failure.attribute = watched[min(index, len(watched) - 1)][0].attribute
            return
        if index is not None:
            entry, suspects = watched[min(index, len(watched) - 1)]
            reason = f"it depends on {entry.name}, which is Python state that forward changes"
            failure = self._blame_forward(Cause.STATE, reason)
            failure.suspects = suspects
            failure.attribute, failure.opaque = entry.attribute, entry.holder
        elif self.containers.has_a_closure_changed():
            reason = "it assigns to a variable that a function for the backward pass still reads"
            self._blame_forward(Cause.UNSUPPORTED, reason)
        elif left_set:
            reason = f"it leaves the context variable {left_set[0]!r} changed"
            self._blame_forward(Cause.SETTING, reason)

    def _blame_forward(self, cause: Cause, reason: str) -> Untraceable:
        where = frames.definition_of(getattr(type(self.session.call.module), "forward", None))
        return self.session.blame(Untraceable(cause, reason, where))

    def _learn(self, failure: Untraceable) -> None:
        """Add a remedy to the plan, since the running module cannot be rolled back."""
        plan = self.plan
        if self.session.in_root and not plan.start and self._pin_numbers(failure):
            plan.pins_numbers = True
            return
        has_helper = any(not each.has_module for each in failure.suspects)
        if has_helper and self.whole.blame_a_function(failure):
            return
        if failure.attribute is not None and failure.attribute not in plan.written:
            plan.written[failure.attribute] = plan.start
        elif failure.opaque is not None and id(failure.opaque) not in plan.opaque:
            plan.opaque[id(failure.opaque)] = plan.start, failure.opaque
        else:
            self.whole.blame_a_function(failure)
