"""One trace from start to end: its parts, its patches, and putting everything back."""

import contextlib
import dataclasses
import gc
import sys
import threading
import weakref
from typing import Any

import torch
from torch import fx, nn

from fxhooks import torch_private
from fxhooks.errors import TraceError, describe_path
from fxhooks.runtime.assumptions import facts
from fxhooks.runtime.assumptions.facts import Assumptions
from fxhooks.runtime.code.generator import HookCodeGen
from fxhooks.runtime.provenance import Provenance
from fxhooks.selection import Selector, select
from fxhooks.tracing.arguments import Arguments
from fxhooks.tracing.attributes import Attributes
from fxhooks.tracing.boundaries import Boundaries
from fxhooks.tracing.building import GraphBuilder
from fxhooks.tracing.calls import Calls
from fxhooks.tracing.decisions import Decisions
from fxhooks.tracing.evaluation import FAILS_ON_EXAMPLES
from fxhooks.tracing.interception import Interception, OperationMode
from fxhooks.tracing.lowering import Lowering
from fxhooks.tracing.monitor import Monitor
from fxhooks.tracing.patching import Patcher
from fxhooks.tracing.proxies import Value
from fxhooks.tracing.recorder import Recorder
from fxhooks.tracing.regions import Regions
from fxhooks.tracing.session import Session, Untraceable
from fxhooks.tracing.shadow import Shadows
from fxhooks.tracing.state import Watcher
from fxhooks.tracing.tree import Tree

_LOCK = threading.RLock()


@dataclasses.dataclass
class Options:
    example_args: tuple[Any, ...] | None = None
    example_kwargs: dict[str, Any] | None = None
    leaf_modules: Selector = ()
    hooked: str = "leaf"
    hookable: "Selector | None" = None
    auto_leaf: bool = True
    autowrap: set[int] = dataclasses.field(default_factory=set)
    optional_inputs: bool = False  # take a parameter that defaults to None as given, as FX does
    like_stock: bool = False  # keep every node that stock FX would have
    run_examples: bool = True  # if not, examples only give the structure of the arguments
    original: nn.Module | None = None  # the model, where a copy of it is traced


class Trace:
    """The parts of a trace, which reach each other through this object."""

    def __init__(self, tracer: fx.Tracer, root: nn.Module, options: Options) -> None:
        self.tracer: Any = tracer
        self.options = options
        self.has_examples = options.example_args is not None or options.example_kwargs is not None
        self.tree = Tree(root, options.original)
        self.chosen_leaves = set(map(id, select(root, options.leaf_modules).values()))
        hookable = None if options.hookable is None else select(root, options.hookable)
        self._hookable = None if hookable is None else set(map(id, hookable.values()))
        self.attribute_owners: dict[fx.Node, Value] = {}
        self.named_attributes: dict[fx.Node, bool] = {}

        self._stack = contextlib.ExitStack()
        self.session = Session()
        self.patcher = Patcher(self._stack)
        self.watcher = Watcher(self.tree)
        self.shadows = Shadows(self.tree, self.watcher)
        self.graph = GraphBuilder(tracer, self.session)
        self.lowering = Lowering(self)
        self.boundaries = Boundaries(self)
        self.recorder = Recorder(self)
        self.decisions = Decisions(self)
        self.attributes = Attributes(self)
        self.calls = Calls(self)
        self.regions = Regions(self)
        self.arguments = Arguments(self)
        self.monitor = Monitor(self)
        self.interception = Interception(self, options.autowrap)
        self.session.monitor = self.monitor.observe

    def is_hookable(self, module: nn.Module) -> bool:
        return self._hookable is None or id(module) in self._hookable

    def record(self, concrete_args: Any) -> None:
        """Fill the tracer's graph."""
        root, session = self.tree.root, self.session
        with _LOCK:
            if "__getattribute__" in vars(nn.Module):
                raise TraceError("A model cannot be traced from inside another trace.")
            if facts.call_override(root) is not None:
                raise TraceError(
                    f"Cannot trace {type(root).__name__}: it overrides __call__, and a traced root "
                    "would skip that. Wrap it, as in nn.Sequential(model), and trace the wrapper."
                )
            args, kwargs = self.arguments.make(
                getattr(root, self.tracer.traced_func_name), concrete_args
            )
            try:
                with self._stack:
                    self._install()
                    self.calls.run(root, self._run_root, args, kwargs)
            except Untraceable as failure:
                raise self._explain(failure) from failure.__cause__
        self.graph.finish(root)
        known = Assumptions(
            session.arguments,
            tuple(session.facts.values()),
            tuple(session.ambient.values()),
            tuple(session.variables.values()),
        )
        provenance = Provenance(known, self.arguments.convention, session.leaves)
        codegen = HookCodeGen(provenance)
        codegen.model = weakref.ref(root)
        self.tracer.graph.set_codegen(codegen)

    def _install(self) -> None:
        stack = self._stack
        stack.callback(self.watcher.restore)
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        stack.callback(self.regions.close_all)
        stack.callback(torch_private.set_fx_tracing, torch_private.set_fx_tracing(True))
        if not self.has_examples and gc.isenabled():
            # Nodes make no garbage, and collections while they pile up are a fifth of the time.
            stack.callback(gc.enable)
            gc.disable()
        for part in (self.attributes, self.calls, self.regions, self.interception):
            part.install()
        stack.enter_context(OperationMode(self))
        stack.callback(self._end, sys.getprofile())
        sys.setprofile(None)

    def _end(self, profiler: Any) -> None:
        self.session.end()
        if hasattr(profiler, "enable"):  # cProfile is not a function that can be set
            profiler.enable()
        else:
            sys.setprofile(profiler)

    def _run_root(self, /, *args: Any, **kwargs: Any) -> None:
        output = self.calls.forward_of(self.tree.root, self.tracer.traced_func_name)(
            *args, **kwargs
        )
        self.decisions.settle()
        self.lowering.flush()
        inputs: list[Value] = []
        result = self.lowering.lower_output(output, inputs)
        self.recorder.name_attributes(inputs)
        self.graph.add("output", "output", (result,))

    def _explain(self, failure: Untraceable) -> TraceError:
        if failure.path:
            fix = "Let it be a leaf, with auto_leaf=True or leaf_modules="
        elif FAILS_ON_EXAMPLES in failure.cause:
            fix = "Check that the model itself runs on them, and does so without its hooks"
        elif "Python state" in failure.cause:
            fix = (
                "The root cannot be a leaf: move this code into a child module, or, if it only "
                "fills a cache, call the model once before tracing"
            )
        else:
            fix = "The root cannot be a leaf: move this code into a child, or wrap the model"
        if not self.has_examples:
            fix += ", or pass example_args if it only depends on shapes, types or arguments"
        return TraceError(
            f"Cannot trace {describe_path(failure.path or '')} of {type(self.tree.root).__name__}: "
            f"{failure}. {fix}."
        )
