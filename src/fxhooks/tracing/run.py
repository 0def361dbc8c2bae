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
from fxhooks.assumptions.facts import COMPILER, AmbientFact
from fxhooks.compat import dispatcher, fx_internals
from fxhooks.errors import TraceError
from fxhooks.ir.provenance import Provenance
from fxhooks.tracing.catching.monitor import Monitor
from fxhooks.tracing.cpython import frames
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.examples.log import Diverged, sketch
from fxhooks.tracing.modules.attempts import Attempts
from fxhooks.tracing.modules.attributes import Attributes
from fxhooks.tracing.modules.calls import Calls
from fxhooks.tracing.modules.inputs import Inputs
from fxhooks.tracing.modules.writes import Writes
from fxhooks.tracing.numbering import number_items_last
from fxhooks.tracing.options import Args, Kwargs
from fxhooks.tracing.plan import Replay
from fxhooks.tracing.session import Session
from fxhooks.tracing.values.builder import Finished
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import Recorder, RecorderClient


class Trace(RecorderClient):
    """One pass over a model. It builds and wires the tracer's parts, none of which refers to it.

    ``record`` can be called once. While it runs, this thread holds the tracing lock, and patches
    are in place on ``nn.Module`` and on the functions that the model names. All are gone when it
    returns or raises, also after Ctrl-C.
    """

    def __init__(self, tracer: fx.Tracer, root: nn.Module, replay: Replay) -> None:
        super().__init__(Recorder(Session(root, replay), tracer))
        self.monitor = Monitor(self.recorder)
        self.recorder.before_unseen_code.append(self.monitor.context_variables.require)
        self.writes = Writes(self.recorder)
        self.attempts = Attempts(self.writes)
        self.calls = Calls(self.attempts, self.monitor.context_variables)
        self.inputs = Inputs(self.recorder)
        # Undoes what other threads can see: the patches, and the writes to watched state.
        self.shared = contextlib.ExitStack()

    def record(self) -> Provenance:
        """Fill the tracer's graph. Raises ``Untraceable`` if the root cannot be traced."""
        options, plan, ledger = self.options, self.plan, self.ledger
        try:
            with contextlib.suppress(Finished):
                self.session.interrupts.hold_during(self._run_alone)
        finally:
            for attribute in self.writes.read_too_early:
                plan.written.setdefault(attribute, plan.start)
        if self.decisions.branching.pending:
            raise Diverged
        self.inputs.finish()
        self.builder.finish()
        stock_leaves = options.leaves if options.like_stock else ()
        number_items_last(self.builder.tracer.graph, self.tree.root, stock_leaves)
        # The log must not keep the examples or the model alive.
        again = dataclasses.replace(options, **sketch(options.inputs), original=None, until=None)
        return Provenance(
            ledger.assumptions(),
            self.inputs.convention,
            ledger.leaves,
            ledger.functions,
            frozenset(ledger.written),
            branches_on_data=self.decisions.branches_on_data,
            is_provisional=ledger.has_guessed and not options.is_inside_a_call,
            replay=Replay(again, plan, self.log.answers, self.session.replay.branches),
        )

    def _run_alone(self) -> None:
        with lock.tracing():
            if _running:
                raise TraceError("A model cannot be traced from inside another trace.")
            run = partial(self._run_patched, *self.inputs.make())
            _run_with_profile_events(partial(self.session.in_place_of_any_other, run))

    def _run_patched(self, args: Args, kwargs: Kwargs) -> None:
        with contextlib.ExitStack() as stack:
            _running.append(self)
            stack.callback(_running.clear)
            self._install(stack)
            frames.outermost(self.attempts.run, self._run_root, args, kwargs)

    def _install(self, stack: contextlib.ExitStack) -> None:
        stack.push(self.shared)
        if gc.isenabled():
            # A collection runs others' finalizers, which would be taken for the model's code.
            self.shared.callback(gc.enable)
            gc.disable()
        self.shared.callback(self.watcher.restore)
        self.shared.callback(self.session.patcher.undo)
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        was_fx_tracing = fx_internals.set_fx_tracing(self.options.admits_to_tracing)
        stack.callback(fx_internals.set_fx_tracing, was_fx_tracing)
        if not self.plan.keeps_autograd and dispatcher.saved_tensor_hooks_are_allowed():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_drop, _refuse_to_unpack))
        Attributes(self.writes, self.monitor.functions, self.monitor.surroundings).install()
        self.calls.install()
        for function in self.plan.whole:
            self.attempts.whole.catch(function)
        self.monitor.install(stack, self.calls.checkpoint)
        if self.options.is_for_leaving:
            _pretend_to_compile(self.session)

    def _run_root(self, /, *args: object, **kwargs: object) -> None:
        forward = self.calls.forward_of(self.tree.root, self.options.method)
        if body := self.session.call.body:  # empty if `forward` is not written in Python
            args, kwargs = self.recorder.identity.merge_arguments(body[-1], args, kwargs)
        output = forward(*args, **kwargs)
        self.decisions.settle()
        self.operands.flush()
        used: list[Value] = []
        result = self.operands.lower_output(output, used)
        self.builder.name_attributes(used)
        self.builder.add("output", "output", (result,))


_running: list[Trace] = []


def _after_fork() -> None:
    """Undo the patches in a forked child, which lacks the tracing thread that would undo them."""
    if _running and not _running[0].session.is_this_threads():
        _running.pop().shared.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _run_with_profile_events(run: Callable[[], None]) -> None:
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


def _pretend_to_compile(session: Session) -> None:
    """Have ``is_compiling()`` and its like return ``True``, but only to code that becomes nodes.

    Leaves and hooks get the truth, since they ask again at each call. So do the decorators of a
    ``forward``: they prepare state for hooks, which must find it where eager code puts it.
    """

    def answer(ask_pytorch: Callable[[], bool]) -> bool:
        asker = sys._getframe(2)  # above the trampoline of `Patcher.redirect`
        is_traced = session.current_phase() is Phase.TRACING and frames.is_the_models(asker)
        running = {each.f_code for each in frames.of_this_call(asker)} if is_traced else set()
        if not (is_traced and running.issuperset(session.call.body[-1:])):
            return ask_pytorch()
        session.quietly(session.ledger.assume_ambient, AmbientFact(COMPILER, (), True))
        return True

    for query in (compiler.is_compiling, compiler.is_dynamo_compiling, compiler.is_exporting):
        session.patcher.redirect(query, lambda original: partial(answer, original))


def _drop(saved: torch.Tensor) -> None:
    """Example values need no backward pass, so what it would use can be freed at once."""


def _refuse_to_unpack(saved: None) -> torch.Tensor:
    raise RuntimeError("The example values have no autograd graph in this pass.")
