"""``HookTracer``: the ``torch.fx.Tracer`` that keeps hooks alive."""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import fx, nn

from fxhooks import torch_private
from fxhooks.errors import TraceError, describe_path
from fxhooks.graph import effects
from fxhooks.nesting import as_arguments
from fxhooks.runtime.code.generator import HookCodeGen, provenance_of
from fxhooks.runtime.module import TracedModule
from fxhooks.selection import Selector
from fxhooks.tracing.examples.shadows import copy_in_mode
from fxhooks.tracing.failures import Cause, Untraceable
from fxhooks.tracing.modules.inputs import Concrete
from fxhooks.tracing.options import AnyFunction, Args, Kwargs, Options
from fxhooks.tracing.run import Trace


class Function(nn.Module):
    """The model of a traced function."""

    def __init__(self, function: AnyFunction) -> None:
        super().__init__()
        self.forward = function


def model_of(root: object) -> nn.Module:
    """The module to trace for what the user has passed."""
    if isinstance(root, TracedModule) and not root.is_edited():
        return root.viewed_model()
    if isinstance(root, fx.GraphModule) and provenance_of(root.graph) is not None:
        raise TraceError(
            f"This {type(root).__name__} was traced by fxhooks and its graph has been changed "
            "since. Trace the model itself, or fxhooks.strip() of this module."
        )
    if isinstance(root, torch.jit.ScriptModule | type) or not callable(root):
        kind = (
            f"the class {root.__name__}" if isinstance(root, type) else f"a {type(root).__name__}"
        )
        raise TypeError(f"Cannot trace {kind}. Pass an nn.Module written in Python, or a function.")
    return root if isinstance(root, nn.Module) else Function(root)


class HookTracer(fx.Tracer):
    """Records a model as a graph in which every module's hooks still fire.

    The keyword arguments are those of ``symbolic_trace``; the others are ``torch.fx.Tracer``'s.
    Subclasses may override ``is_leaf_module``, ``call_module`` and ``create_node``.
    """

    def __init__(
        self,
        autowrap_modules: tuple[ModuleType, ...] = (math,),
        autowrap_functions: tuple[AnyFunction, ...] = (),
        param_shapes_constant: bool = False,
        *,
        example_args: object = None,
        example_kwargs: Mapping[str, object] | None = None,
        leaf_modules: Selector = (),
        hooked: str = "leaf",
        hookable: "Selector | None" = None,
        auto_leaf: bool = True,
    ) -> None:
        super().__init__((), (), param_shapes_constant)  # type: ignore[arg-type]
        if hooked not in ("leaf", "inline"):
            raise ValueError(f"hooked must be 'leaf' or 'inline', not {hooked!r}.")
        if not isinstance(example_kwargs, Mapping | None):
            raise TypeError(
                f"example_kwargs must be a dict, not a {type(example_kwargs).__name__}."
            )
        public = [v for each in autowrap_modules for k, v in vars(each).items() if k[0] != "_"]
        functions = [each for each in public if callable(each) and not isinstance(each, type)]
        self._options = Options(
            None if example_args is None else as_arguments(example_args, "example_args"),
            None if example_kwargs is None else dict(example_kwargs),
            leaf_modules,
            hooked,
            hookable,
            auto_leaf,
            (*functions, *autowrap_functions),
        )
        self._trace: Trace | None = None

    def trace(self, root: nn.Module | AnyFunction, concrete_args: Concrete = None) -> fx.Graph:
        """The graph of ``root``, whose targets are paths in ``self.root``."""
        self.root = model_of(root)
        try:
            return self._record(concrete_args, self._options)
        except Untraceable as failure:
            # Hooks do not run on the examples, so a model that needs them to fit fails there.
            is_hooked = any(map(torch_private.has_hooks, self.root.modules()))
            if is_hooked and failure.cause is Cause.FAILS_ON_EXAMPLES:
                with contextlib.suppress(Untraceable):
                    blind = dataclasses.replace(self._options, run_examples=False)
                    return self._record(concrete_args, blind)
            raise TraceError(
                f"Cannot trace {describe_path(failure.path or '')} of {type(self.root).__name__}: "
                f"{failure}. {failure.advice(self._options.has_examples)}."
            ) from failure.__cause__

    def _record(self, concrete_args: Concrete, options: Options) -> fx.Graph:
        self.graph = fx.Graph()
        self._trace = Trace(self, self.root, options)
        try:
            codegen = HookCodeGen(self._trace.record(concrete_args))
        finally:
            self._trace = None
        codegen.model = weakref.ref(self.root)
        self.graph.set_codegen(codegen)
        return self.graph

    @property
    def _running(self) -> Trace:
        if self._trace is None:
            raise TraceError("A HookTracer only records from inside its trace method.")
        return self._trace

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return (
            effects.is_standard_layer(m) or self._leaf_reason(m, module_qualified_name) is not None
        )

    def _leaf_reason(self, module: nn.Module, path: str) -> str | None:
        trace = self._trace
        if trace is not None and id(module) in trace.chosen_leaves:
            return "it is in leaf_modules"
        if trace is not None and path in trace.calls.failures:
            return str(trace.calls.failures[path])
        if isinstance(module, torch.jit.ScriptModule):
            return "it is compiled by TorchScript"
        if isinstance(module, fx.GraphModule) and provenance_of(module.graph) is not None:
            return "it is already traced by fxhooks"
        forward = vars(module).get("forward")
        is_own_method = trace and trace.tree.path_of(getattr(forward, "__self__", None)) == path
        if forward is not None and not (self._options.like_stock and is_own_method):
            return "it has a forward set on the instance"
        if self._options.hooked == "leaf" and torch_private.has_hooks(module):
            return "it had hooks when it was traced"
        return None

    def path_of_module(self, mod: nn.Module) -> str:
        path = self._trace.tree.path_of(mod) if self._trace else None
        return super().path_of_module(mod) if path is None else str(path)

    def call_module(
        self,
        m: nn.Module,
        forward: AnyFunction,
        args: Args,
        kwargs: Kwargs,
    ) -> object:
        path, calls = self.path_of_module(m), self._running.calls
        if not self.is_leaf_module(m, path):
            return calls.trace_through(m, path, forward, args, kwargs)
        if effects.is_standard_layer(m):
            return calls.leaf(m, path, args, kwargs, None)
        return calls.leaf(
            m, path, args, kwargs, self._leaf_reason(m, path) or "is_leaf_module says so"
        )

    def create_proxy(
        self, kind: str, target: object, args: Args, kwargs: Kwargs, *_: object, **__: object
    ) -> Any:
        is_unseen = kind == "call_function" and not effects.is_library_function(target)
        return self._running.recorder.record(kind, target, tuple(args), kwargs, unseen=is_unseen)

    def create_node(
        self,
        kind: str,
        target: fx.node.Target,
        args: Any,
        kwargs: Any,
        name: str | None = None,
        type_expr: object = None,
    ) -> fx.Node:
        if self.record_stack_traces or self.check_mutable_operations:
            return super().create_node(kind, target, args, kwargs, name, type_expr)
        # Graph.create_node searches its arguments for SymInts, which is most of its cost.
        if name is None and isinstance(target, str) and target.islower():
            name = target.strip("_") if kind == "call_method" and target[:2] == "__" else target
        node = self.graph.create_node(kind, target, None, None, name, type_expr)
        if args:
            node.args = args
        if kwargs:
            node.kwargs = kwargs
        return node


def trace_like_stock(
    model: nn.Module,
    training: bool | None,
    optional_inputs: bool,
    concrete_args: Any,
    **options: Any,
) -> fx.Graph:
    """A graph that goes through hooked modules, as stock FX and torchvision do.

    Args:
        training: the mode to trace a copy of the model in; ``None`` traces the model as it is.
        optional_inputs: whether parameters that default to ``None`` are taken as given.
        options: the arguments of ``HookTracer``.
    """
    tracer = HookTracer(hooked="inline", **options)
    tracer._options.like_stock, tracer._options.optional_inputs = True, optional_inputs
    if training is None:
        return tracer.trace(model, concrete_args)
    tracer._options.original = model
    return tracer.trace(copy_in_mode(model, training), concrete_args)
