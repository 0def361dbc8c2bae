"""One trace from start to end: building its parts, patching, and putting everything back."""

import contextlib
import dataclasses
import gc
import os
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import compiler, fx, nn

from fxhooks import lock
from fxhooks.assumptions.facts import COMPILER, AmbientFact, own_method
from fxhooks.compat import dispatcher, fx_internals
from fxhooks.errors import TraceError
from fxhooks.ir.provenance import Provenance
from fxhooks.tracing.catching.monitor import Monitor
from fxhooks.tracing.cpython import frames
from fxhooks.tracing.cpython.patching import Patcher
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.examples.evaluation import Evaluator
from fxhooks.tracing.examples.log import sketch
from fxhooks.tracing.ledger import Ledger
from fxhooks.tracing.modules.attempts import Attempts
from fxhooks.tracing.modules.attributes import Attributes
from fxhooks.tracing.modules.calls import Calls
from fxhooks.tracing.modules.checkpoints import Checkpoints
from fxhooks.tracing.modules.inputs import Inputs
from fxhooks.tracing.modules.whole_functions import WholeFunctions
from fxhooks.tracing.modules.writes import Writes
from fxhooks.tracing.numbering import number_items_last
from fxhooks.tracing.options import Args, Kwargs, Options
from fxhooks.tracing.plan import Plan
from fxhooks.tracing.session import Session
from fxhooks.tracing.substitutes import Substitutes
from fxhooks.tracing.values.branching import Branch, Branching, Missed
from fxhooks.tracing.values.builder import Finished, GraphBuilder
from fxhooks.tracing.values.containers import Containers
from fxhooks.tracing.values.decisions import Decisions
from fxhooks.tracing.values.identity import Identity
from fxhooks.tracing.values.operands import Operands
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import Recorder


@dataclasses.dataclass(frozen=True)
class Replay:
    """All that is needed to make a trace, or to repeat one.

    Attributes:
        answers: the log of the trace to repeat; ``None`` for a new trace.
        branches: where to take over a call's values, in order. A continuation of a continuation
            has two, and gets the values of the first from the log.
    """

    options: Options
    plan: Plan
    answers: list[tuple[int, object]] | None = None
    branches: tuple[Branch, ...] = ()


class Trace:
    """One pass over a model. It builds and wires the tracer's parts, none of which refers to it.

    ``record`` can be called once. While it runs, this thread holds the tracing lock, and patches
    are in place on ``nn.Module`` and on the functions that the model names. All are gone when it
    returns or raises, also after Ctrl-C.
    """

    def __init__(
        self, tracer: fx.Tracer, root: nn.Module, replay: Replay, missed: Missed | None
    ) -> None:
        self.replay = replay
        self._has_stopped_the_collector = False
        self.options = options = replay.options
        plan = replay.plan
        self.session = session = Session(root, options, plan, replay.answers)
        self.patcher = patcher = session.patcher
        journal, shadows = session.journal, session.shadows
        self.substitutes = substitutes = Substitutes(session)
        self.ledger = ledger = session.ledger
        self.tree = tree = session.tree
        self.chosen_leaves = tree.ids_at(options.leaves)

        self.builder = builder = GraphBuilder(tracer, session, journal, options.until)
        self.log = log = session.log
        self.watcher = watcher = session.watcher
        self.evaluator = evaluator = Evaluator(session)

        self.branching = branching = Branching(builder, log, shadows, replay.branches, missed)
        branching.on_last_branch.append(ledger.start_again)
        self.decisions = decisions = Decisions(builder, branching, ledger, options.is_inside_a_call)
        self.operands = operands = Operands(builder, decisions, shadows, watcher, substitutes)
        containers = Containers(builder, decisions, operands, shadows, watcher)
        identity = Identity(decisions)
        self.recorder = recorder = Recorder(
            tree, builder, identity, operands, containers, evaluator, options.has_examples
        )

        self.monitor = monitor = Monitor(recorder)
        variables, functions = monitor.context_variables, monitor.functions
        surroundings = monitor.surroundings
        recorder.before_unseen_code.append(variables.require)

        self.writes = writes = Writes(recorder, shadows, ledger, plan)
        self.whole = whole = WholeFunctions(recorder, substitutes, patcher, ledger, writes, plan)
        self.attempts = attempts = Attempts(
            decisions, containers, whole, watcher, options.is_inside_a_call
        )
        if options.is_inside_a_call:
            session.before_failing = attempts.wait_for_the_value
        self.calls = Calls(tracer, recorder, attempts, shadows, ledger, variables, options.hookable)
        self.attributes = Attributes(recorder, writes, functions, surroundings, shadows, ledger)
        self.inputs = Inputs(builder, operands, shadows, ledger, options, plan)

    def record(self) -> Provenance:
        """Fill the tracer's graph. Raises ``Untraceable`` if the root cannot be traced."""
        root, options, plan = self.tree.root, self.options, self.replay.plan
        given = options.example_args, options.example_kwargs, options.concrete_args
        try:
            self.session.interrupts.hold_during(self._run_alone)
        except Finished:
            self.builder.end_early()
        finally:
            for attribute in self.writes.read_too_early:
                plan.written.setdefault(attribute, plan.start)
        self.inputs.finish()
        self.branching.check_all_were_reached()
        self.builder.finish(root)
        stock_leaves = options.leaves if options.like_stock else ()
        number_items_last(self.builder.tracer.graph, root, stock_leaves)
        # The log must not keep the examples or the model alive.
        args_again, kwargs_again, concrete = sketch(given)
        again = dataclasses.replace(
            options,
            example_args=args_again,
            example_kwargs=kwargs_again,
            concrete_args=concrete,
            original=None,
            until=None,
        )
        return Provenance(
            self.ledger.assumptions(),
            self.inputs.convention,
            self.ledger.leaves,
            self.ledger.functions,
            frozenset(self.ledger.written),
            branches_on_data=self.builder.branches_on_data,
            is_provisional=self.ledger.has_guessed and not options.is_inside_a_call,
            replay=Replay(again, plan, self.log.answers, self.replay.branches),
        )

    def _run_alone(self) -> None:
        with lock.tracing():
            if _running:
                raise TraceError("A model cannot be traced from inside another trace.")
            method = own_method(self.tree.root, self.options.method)
            args, kwargs = self.inputs.make(method, self.options.concrete_args)
            run = partial(self._run_patched, args, kwargs)
            _also_at_a_prompt(partial(self.session.in_place_of_any_other, run))

    def _run_patched(self, args: Args, kwargs: Kwargs) -> None:
        with contextlib.ExitStack() as stack:
            _running.append(self)
            stack.callback(_running.clear)
            stack.callback(self.put_back)
            self._install(stack)
            frames.outermost(self.attempts.run, self._run_root, args, kwargs)

    def put_back(self) -> None:
        """Undo the patches, the writes to watched state, and the pause of the garbage collector."""
        try:
            self.session.forget_unwound_frames()
            self.patcher.undo()
            self.watcher.restore()
        finally:
            if self._has_stopped_the_collector:
                gc.enable()

    def _install(self, stack: contextlib.ExitStack) -> None:
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        was_fx_tracing = fx_internals.set_fx_tracing(self.options.admits_to_tracing)
        stack.callback(fx_internals.set_fx_tracing, was_fx_tracing)
        if not self.replay.plan.keeps_autograd and dispatcher.saved_tensor_hooks_are_allowed():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_drop, _refuse_to_unpack))
        if gc.isenabled():
            # A collection runs others' finalizers, which would be taken for the model's code.
            self._has_stopped_the_collector = True
            gc.disable()
        self.attributes.install(self.patcher)
        self.calls.install(self.patcher, self.substitutes)
        self.whole.install()
        self.monitor.install(stack, Checkpoints(self.calls).record)
        if self.options.is_for_leaving:
            _pretend_to_compile(self.session, self.ledger, self.patcher)

    def _run_root(self, /, *args: object, **kwargs: object) -> None:
        forward = self.calls.forward_of(self.tree.root, self.options.method)
        if body := self.session.call.body:  # empty if `forward` is not written in Python
            args, named = self.recorder.identity.merge_arguments(body[-1], args, kwargs)
            kwargs = dict(named)
        output = forward(*args, **kwargs)
        self.decisions.settle()
        self.operands.flush()
        used: list[Value] = []
        result = self.operands.lower_output(output, used)
        self.builder.name_attributes(used)
        self.builder.add("output", "output", (result,))


_running: list[Trace] = []


def _after_fork() -> None:
    """The thread that was tracing does not exist in the child, and would never put things back."""
    if _running and not _running[0].session.is_this_threads():
        _running.pop().put_back()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _also_at_a_prompt(run: Callable[[], None]) -> None:
    """Call ``run`` with the profile function working, also at the prompt of a debugger.

    That prompt runs inside the debugger's own callback, where Python reports no calls to anyone.
    """
    events: list[object] = []
    if sys.gettrace() is not None:
        debugger = sys.gettrace()
        sys.settrace(lambda *event: events.append(event))
        try:
            (lambda: None)()
            if not events:
                sys.settrace(None)  # or the debugger would step into the tracer
                return sys.call_tracing(run, ())
        finally:
            sys.settrace(debugger)
    return run()


def _pretend_to_compile(session: Session, ledger: Ledger, patcher: Patcher) -> None:
    """Have PyTorch answer yes, but only to the model's code that becomes nodes of the graph.

    Leaves and hooks get the truth, since they ask again at each call. So do the decorators of a
    ``forward``: they prepare state for hooks, which must find it where eager code puts it.
    """

    def answer(ask_pytorch: Callable[[], bool]) -> bool:
        asker = sys._getframe(2)  # above the trampoline of `Patcher.redirect`
        if session.current_phase() is not Phase.TRACING or not frames.is_the_models(asker):
            return ask_pytorch()
        running = [frame.f_code for frame in frames.of_this_call(asker)]
        if session.call.body and session.call.body[-1] not in running:
            return ask_pytorch()
        session.quietly(ledger.assume_ambient, AmbientFact(COMPILER, (), True))
        return True

    for query in (compiler.is_compiling, compiler.is_dynamo_compiling, compiler.is_exporting):
        patcher.redirect(query, lambda original: partial(answer, original))  # type: ignore[arg-type]


def _drop(saved: torch.Tensor) -> None:
    """Example values need no backward pass, so what it would use can be freed at once."""


def _refuse_to_unpack(saved: None) -> torch.Tensor:
    raise RuntimeError("The example values have no autograd graph in this pass.")
