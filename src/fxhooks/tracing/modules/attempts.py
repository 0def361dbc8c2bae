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
   ``Block.forward`` again. Each attempt blames one more function, from the inside out. Where a
   symbolic ``int(size)`` may have confused the code, one attempt first makes those constants.
2. **A leaf.** Had the branch been in ``Block.forward`` itself, there would be no function to blame.
   ``attempt`` returns the failure, and ``Calls`` records one node that calls the block.
3. **Another pass.** The root cannot be a leaf, and is not rolled back. If ``Block`` is the root,
   ``_learn`` writes "keep ``positive`` whole" into the ``Plan``, and ``HookTracer.trace_with``
   starts again with an empty graph. It does so until a pass adds nothing to the plan. Even a pass
   that succeeds may add to it, as when an attribute was read as a constant and written later.
   If a pass adds nothing and fails on the examples, it is repeated with autograd, and then, in a
   continuation or for a model with hooks or wrappers, with failed operations' results unknown.
4. **A continuation.** A branch in the root's own ``forward`` becomes a guard. When a call misses
   it, ``Recipe.trace_on`` replays the trace up to the guard, and traces on with the call's values.
   The modules that are open at the guard have begun to run for real, so they cannot become leaves
   either, and their failures lead to another pass, as in 3.

The first three are steps within one trace, and none of the new nodes has run yet. The fourth is a
new trace in the middle of a call, which may itself take any of the first three. With
``auto_leaf=False``, no function is kept whole and no module becomes a leaf for a failure.
"""

import contextvars
import copy
import traceback
from collections.abc import Callable

import torch

from fxhooks.errors import GuardError
from fxhooks.ir import nodes
from fxhooks.ir.nodes import Constant
from fxhooks.objects import structures
from fxhooks.tracing.cpython import bytecode, frames
from fxhooks.tracing.cpython.frames import Origin
from fxhooks.tracing.examples.watcher import Watcher
from fxhooks.tracing.failures import Cause, Untraceable
from fxhooks.tracing.modules.whole_functions import WholeFunctions
from fxhooks.tracing.options import AnyFunction, Args, Kwargs
from fxhooks.tracing.session import OpenCall
from fxhooks.tracing.values.containers import Containers
from fxhooks.tracing.values.decisions import Decisions
from fxhooks.tracing.values.proxies import Value


class Attempts:
    """Runs the code of each module's call, and decides what follows if that cannot be recorded.

    When ``attempt`` returns a failure, the graph, the assumptions and the containers that the call
    was given are as they were before it. Only the ids of its nodes are used up.

    Attributes:
        is_inside_a_call: whether a real call waits for this graph. An error that the model raises
            on purpose is then the call's result, and ends the graph with a node that raises it.
    """

    def __init__(
        self,
        decisions: Decisions,
        containers: Containers,
        whole: WholeFunctions,
        watcher: Watcher,
        is_inside_a_call: bool,
    ) -> None:
        self.session = decisions.session
        self.journal = decisions.builder.journal
        self.decisions = decisions
        self.containers = containers
        self.whole = whole
        self.watcher = watcher
        self.is_inside_a_call = is_inside_a_call
        self._raised: Exception | None = None
        self._has_ended = False

    def attempt(
        self, open_call: Callable[[], OpenCall], body: AnyFunction, args: Args, kwargs: Kwargs
    ) -> object:
        """What ``body`` returns; or its failure, with all that it has recorded taken back.

        While a function can be blamed for the failure, it tries again with that one kept whole.
        """
        caller = self.session.call
        while True:
            mark = self.begin(args, kwargs)
            call = open_call()
            self.session.open(call)
            try:
                return self.run(body, args, kwargs)
            except Untraceable as failure:
                if call.has_started_for_real or not self.session.auto_leaf:
                    caller.failure = failure
                    raise
                self.take_back(mark)
                self.decisions.ledger.has_guessed |= failure.cause is Cause.NO_EXAMPLES
                if not (self._pin_numbers(failure) or self.whole.blame_a_function(failure)):
                    return failure.with_traceback(None)
            finally:
                self.session.close()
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

    def wait_for_the_value(self, cause: Cause) -> None:
        """End the graph at a decision by a value that the examples could not give.

        That is the result of a custom operator, say, or of a layer whose weights are sharded. The
        last guard always misses, so each call carries on from there with its real values.
        """
        builder, session = self.decisions.builder, self.session
        is_stuck = not (session.can_keep_whole or session.has_a_helper_to_keep_whole())
        has_waited = self.whole.plan.start == builder.serial
        if cause is not Cause.NO_EXAMPLES or not is_stuck or has_waited or session.is_over:
            return
        builder.stop_if_finished()
        self._refuse_changed_state(contextvars.Context())
        plan = session.plan
        if any(call.failure for call in session.calls) or (plan.pins_numbers and not plan.start):
            return  # the trace has failed here or further on, so a call could not be finished
        never = builder.helper(bool)
        guard = self.decisions.require(never, "a value is known that the trace lacked")
        if guard.meta[nodes.BRANCH] == never.meta[nodes.SERIAL]:  # a continuation can start here
            builder.helper(structures.throw, builder.helper(Constant(GuardError("No graph."))))
            builder.stop()

    def begin(self, args: Args, kwargs: Kwargs) -> int:
        """Mark the journal, and have a rollback restore the grad mode and the given containers."""
        mark, grad_mode = self.journal.mark(), torch.is_grad_enabled()
        self.journal.on_rollback(lambda: torch.set_grad_enabled(grad_mode))
        self.journal.on_rollback(self.containers.save([*args, *kwargs.values()]))
        return mark

    def take_back(self, mark: int) -> None:
        self.decisions.tentative.clear()
        self.session.forget_unwound_frames()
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
        except Untraceable as error:
            self.decisions.builder.stop_if_finished()
            call.failure = call.failure or error
        except Exception as error:
            self.decisions.builder.stop_if_finished()  # an error after the last feature is no fault
            if call.failure is None and self._is_the_calls_own_end(error):
                self._raised = error
                if not self.session.in_root:
                    raise
                self._end_with(error)
            elif call.failure is None:
                call.failure = self._failure_for(error)
            if call.failure is not None:
                call.failure.__cause__ = call.failure.__cause__ or error
        if self._raised is not None and call.failure is None and not self._has_ended:
            call.failure = Untraceable(Cause.UNSUPPORTED, "it catches an error of a child's")
        self._refuse_changed_state(context)
        if call.failure is None:
            return result
        if call.failure.path is None:
            call.failure.path = call.path
            if call.has_started_for_real:
                self._learn(call.failure)
        raise call.failure

    def _is_the_calls_own_end(self, error: Exception) -> bool:
        """Whether the model raises on purpose, in a call that has to be answered."""
        if not (self.is_inside_a_call and self.session.call.has_started_for_real):
            return False
        frame, offset = frames.origin_of_error(error)
        is_meant = bytecode.scan(frame.f_code).step_at(offset).name == "RAISE_VARARGS"
        is_sure = all(each.failure is None for each in self.decisions.tentative)
        has_proxies = any(isinstance(each, Value) for each in error.args)
        return is_meant and is_sure and frames.is_the_models(frame) and not has_proxies

    def _end_with(self, error: Exception) -> None:
        builder = self.decisions.builder
        self.containers.operands.flush()
        builder.helper(structures.throw, builder.helper(Constant(copy.copy(error))))
        builder.add("output", "output", (None,))
        self._has_ended = True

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
        call = self.session.call
        watched = list(call.watched.values())
        written = [index for index, (entry, _) in enumerate(watched) if entry.settle()]
        # A leaf may have done the writing, and a repeated trace runs no leaves.
        index = self.decisions.log.ask(lambda: written[0] if written else None)
        where = frames.definition_of(getattr(type(call.module), "forward", None))
        if call.failure is None and index is not None:
            entry, suspects = watched[min(index, len(watched) - 1)]
            reason = f"it depends on {entry.name}, which is Python state that forward changes"
            call.failure = Untraceable(Cause.STATE, reason, where)
            call.failure.suspects, call.failure.attribute = suspects, entry.attribute
            call.failure.opaque = entry.holder
        if call.failure is None and self.containers.has_a_closure_changed():
            reason = "it assigns to a variable that a function for the backward pass still reads"
            call.failure = Untraceable(Cause.UNSUPPORTED, reason, where)
        for variable, value in context.items():
            if call.failure is None and value is not variable.get(context):
                reason = f"it leaves the context variable {variable.name!r} changed"
                call.failure = Untraceable(Cause.SETTING, reason, where)

    def _learn(self, failure: Untraceable) -> None:
        """Add a remedy to the plan, since the running module cannot be rolled back."""
        plan = self.whole.plan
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
