"""One trace from start to end: building its parts, patching, and putting everything back."""

import contextlib
import gc

import torch
from torch import fx, nn

from fxhooks import torch_private
from fxhooks.errors import TraceError
from fxhooks.runtime.assumptions import facts
from fxhooks.runtime.provenance import Provenance
from fxhooks.runtime.view import lock
from fxhooks.selection import select
from fxhooks.tracing.catching.builtins import Builtins
from fxhooks.tracing.catching.functions import Functions, OperationMode
from fxhooks.tracing.catching.monitor import Monitor
from fxhooks.tracing.catching.regions import Regions
from fxhooks.tracing.catching.surroundings import Surroundings
from fxhooks.tracing.cpython import frames
from fxhooks.tracing.cpython.patching import Patcher
from fxhooks.tracing.examples.evaluation import Evaluator
from fxhooks.tracing.examples.shadows import Shadows
from fxhooks.tracing.examples.watcher import Watcher
from fxhooks.tracing.journal import Journal
from fxhooks.tracing.ledger import Ledger
from fxhooks.tracing.modules.attempts import Attempts
from fxhooks.tracing.modules.attributes import Attributes
from fxhooks.tracing.modules.brackets import Brackets
from fxhooks.tracing.modules.calls import Calls
from fxhooks.tracing.modules.inputs import Concrete, Inputs
from fxhooks.tracing.options import Options
from fxhooks.tracing.session import Session
from fxhooks.tracing.substitutes import Substitutes
from fxhooks.tracing.tree import Tree
from fxhooks.tracing.values.builder import GraphBuilder
from fxhooks.tracing.values.containers import Containers
from fxhooks.tracing.values.decisions import Decisions
from fxhooks.tracing.values.operands import Operands
from fxhooks.tracing.values.proxies import Value
from fxhooks.tracing.values.recorder import Recorder


class Trace:
    """Builds the parts of a trace, each from those above it. No part knows this class."""

    def __init__(self, tracer: fx.Tracer, root: nn.Module, options: Options) -> None:
        self.options = options
        self.method = tracer.traced_func_name
        self.chosen_leaves = set(map(id, select(root, options.leaf_modules).values()))
        hookable = None
        if options.hookable is not None:
            hookable = set(map(id, select(root, options.hookable).values()))

        self._stack = contextlib.ExitStack()
        self.patcher = patcher = Patcher(self._stack)
        self.session = session = Session(patcher)
        journal, local, substitutes = Journal(), frames.LocalCode(), Substitutes(session)
        self.ledger = ledger = Ledger(journal)
        self.tree = tree = Tree(root, options.original)

        self.watcher = watcher = Watcher(tree)
        shadows = Shadows(tree, watcher)
        evaluator = Evaluator(session, shadows, watcher)

        self.builder = builder = GraphBuilder(tracer, session, journal)
        self.decisions = decisions = Decisions(builder, ledger)
        self.operands = operands = Operands(
            builder, decisions, shadows, watcher, substitutes, local
        )
        containers = Containers(builder, decisions, operands, shadows, watcher, local)
        self.recorder = recorder = Recorder(
            tree, builder, decisions, operands, containers, evaluator, options.has_examples
        )

        self.regions = regions = Regions(builder, operands, containers, patcher)
        self.functions = functions = Functions(
            recorder, regions, substitutes, patcher, watcher, ledger, options.autowrap
        )
        builtins = Builtins(recorder, substitutes, ledger).by_name()
        surroundings = Surroundings(functions, builtins, patcher, watcher, ledger)
        session.listener = Monitor(decisions, surroundings, watcher, ledger, local)

        self.attempts = Attempts(decisions, containers, watcher, journal, options.auto_leaf)
        brackets = Brackets(builder, decisions, operands, containers)
        self.calls = Calls(tracer, recorder, self.attempts, brackets, shadows, ledger, hookable)
        self.attributes = Attributes(
            recorder, self.calls, functions, surroundings, shadows, ledger, options
        )
        self.inputs = Inputs(builder, operands, shadows, ledger, options)

    def record(self, concrete_args: Concrete) -> Provenance:
        """Fill the tracer's graph. Raises ``Untraceable`` if the root cannot be traced."""
        root = self.tree.root
        with lock.tracing():
            if "__getattribute__" in vars(nn.Module):
                raise TraceError("A model cannot be traced from inside another trace.")
            if facts.call_override(root) is not None:
                raise TraceError(
                    f"Cannot trace {type(root).__name__}: it overrides __call__, and a traced root "
                    "would skip that. Wrap it, as in nn.Sequential(model), and trace the wrapper."
                )
            args, kwargs = self.inputs.make(getattr(root, self.method), concrete_args)
            with self._stack:
                self._install()
                frames.outermost(self.attempts.run, root, self._run_root, args, kwargs)
        self.builder.finish(root)
        return Provenance(self.ledger.assumptions(), self.inputs.convention, self.ledger.leaves)

    def _install(self) -> None:
        stack = self._stack
        stack.callback(self.watcher.restore)
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        stack.callback(self.regions.close_all)
        stack.callback(torch_private.set_fx_tracing, torch_private.set_fx_tracing(True))
        if not self.options.has_examples and gc.isenabled():
            # Nodes make no garbage, and collections while they pile up are a fifth of the time.
            stack.callback(gc.enable)
            gc.disable()
        self.attributes.install(self.patcher)
        self.calls.install(self.patcher)
        self.functions.install()
        stack.enter_context(OperationMode(self.recorder))
        stack.callback(self.session.end)
        self.session.start()

    def _run_root(self, /, *args: object, **kwargs: object) -> None:
        output = self.calls.forward_of(self.tree.root, self.method)(*args, **kwargs)
        self.decisions.settle()
        self.operands.flush()
        used: list[Value] = []
        result = self.operands.lower_output(output, used)
        self.builder.name_attributes(used)
        self.builder.add("output", "output", (result,))
