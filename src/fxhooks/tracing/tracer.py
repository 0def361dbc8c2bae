"""``HookTracer``: the ``torch.fx.Tracer`` that keeps hooks alive."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import fx, nn

from fxhooks.assumptions.facts import MODEL
from fxhooks.codegen.generator import HookCodeGen
from fxhooks.compat import nn_internals
from fxhooks.compat.tracing import out_of_the_callers_sight
from fxhooks.errors import TraceError, describe_path
from fxhooks.ir import effects
from fxhooks.ir.provenance import provenance_of
from fxhooks.objects.copies import without_own_forwards
from fxhooks.objects.nesting import as_arguments
from fxhooks.objects.selection import Selector, flatten, select
from fxhooks.tracing.examples import specs
from fxhooks.tracing.examples.log import Diverged
from fxhooks.tracing.examples.sandbox import CannotTry
from fxhooks.tracing.examples.shadows import copy_in_mode, is_parallel
from fxhooks.tracing.failures import Cause, NeedsExamples, NeedsOneCall, Untraceable
from fxhooks.tracing.modules.own_hooks import OwnHooks
from fxhooks.tracing.options import AnyFunction, Args, Concrete, Kwargs, Options
from fxhooks.tracing.plan import Plan, Replay
from fxhooks.tracing.recipe import SETTINGS, Recipe
from fxhooks.tracing.run import Trace
from fxhooks.tracing.values.builder import TooLarge

_MAX_PASSES = 24
# What ends a trace for good. The fields are the name of the model's class, and the error.
_ENDINGS = {
    CannotTry: "Cannot trace {} without advancing an iterator of its own.",
    Diverged: "{} did not take the same steps when run again.",
    TooLarge: "Cannot trace {}: {}. Keep the module that loops there whole, with leaf_modules=.",
}


class Function(nn.Module):
    """The model of a traced function."""

    def __init__(self, function: AnyFunction) -> None:
        super().__init__()
        self.forward = function


def method_of(root: object) -> str | None:
    """The name of the method, if this is one of a module's own."""
    if not isinstance(root, MethodType) or not isinstance(root.__self__, nn.Module):
        return None
    return root.__name__ if getattr(root.__self__, root.__name__, None) == root else None


def model_of(root: Any) -> nn.Module:
    """The module to trace for what the user has passed."""
    root = root if method_of(root) is None else root.__self__
    if _is_traced(root) and MODEL in vars(root) and not root.is_edited():
        return vars(root)[MODEL]
    if _is_traced(root):
        raise TraceError(
            f"This {type(root).__name__} was traced by fxhooks and its graph has been changed "
            "since. Trace the model itself, or fxhooks.strip() of this module."
        )
    if isinstance(root, torch.jit.ScriptModule | type) or not callable(root):
        is_class = isinstance(root, type)
        kind = f"the class {root.__name__}" if is_class else f"a {type(root).__name__}"
        raise TypeError(f"Cannot trace {kind}. Pass an nn.Module written in Python, or a function.")
    if isinstance(root, nn.Module) and is_parallel(root):
        raise TraceError(
            f"Cannot trace a {type(root).__name__}, which works with other processes or devices. "
            "Trace the model inside it, and then wrap the traced module."
        )
    return root if isinstance(root, nn.Module) else Function(root)


def _is_traced(module: object) -> bool:
    """Whether this is a traced module, or a plain GraphModule that holds a graph of one."""
    if not isinstance(module, fx.GraphModule):
        return False
    return MODEL in vars(module) or provenance_of(module.graph) is not None


def _paths(model: nn.Module, name: str, selector: Selector) -> frozenset[str]:
    try:
        parts = flatten(selector)
    except TypeError as error:
        raise TypeError(f"In {name}: {error}") from None
    return frozenset(select(model, parts))


def _require(name: str, value: object, cls: Any, wanted: str) -> None:
    if not isinstance(value, cls):
        raise TypeError(f"{name} must be {wanted}, not a {type(value).__name__}.")


def _require_each(name: str, values: Collection[object], cls: Any, wanted: str) -> None:
    _require(name, values, Collection, f"a tuple of {wanted}")
    for each in values:
        _require(name, each, cls, f"given {wanted}")


def _has_hooks_or_wrapper(module: nn.Module) -> bool:
    """Whether code that a trace does not run may gather a module's weights or change its inputs."""
    return nn_internals.has_hooks(module) or "forward" in vars(module) or is_parallel(module)


class HookTracer(fx.Tracer):
    """Records a model as a graph in which every module's hooks still fire.

    The keyword arguments are those of ``symbolic_trace``; the others are ``torch.fx.Tracer``'s.
    Subclasses may override ``is_leaf_module``, ``call_module``, ``create_node``, ``create_arg``,
    ``to_bool``, ``iter`` and ``keys``.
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
        max_graphs: int = 32,
    ) -> None:
        super().__init__((), (), param_shapes_constant)  # type: ignore[arg-type]
        if hooked not in ("leaf", "inline"):
            raise ValueError(f"hooked must be 'leaf' or 'inline', not {hooked!r}.")
        _require("example_kwargs", example_kwargs, Mapping | None, "a dict")
        _require_each("example_kwargs", list(example_kwargs or ()), str, "parameter names as keys")
        _require_each("autowrap_modules", autowrap_modules, ModuleType, "Python modules")
        _require_each("autowrap_functions", autowrap_functions, Callable, "functions")
        _require("auto_leaf", auto_leaf, bool, "True or False")
        if type(max_graphs) is not int or max_graphs < 1:
            raise ValueError(f"max_graphs must be a whole number from 1 up, not {max_graphs!r}.")
        public = [v for each in autowrap_modules for k, v in vars(each).items() if k[0] != "_"]
        functions = [each for each in public if callable(each) and not isinstance(each, type)]
        self._options = Options(
            None if example_args is None else as_arguments(example_args, "example_args"),
            None if example_kwargs is None else dict(example_kwargs),
            auto_leaf=auto_leaf,
            autowrap=(*functions, *autowrap_functions),
        )
        self._leaf_modules, self._hookable = leaf_modules, hookable
        self._hooked, self._max_graphs = hooked, max_graphs
        self._trace: Trace | None = None

    def trace(self, root: nn.Module | AnyFunction, concrete_args: Concrete = None) -> fx.Graph:
        """The graph of ``root``, whose targets are paths in ``self.root``."""
        wanted = "a dict by parameter name (give example inputs as example_args=(...))"
        _require("concrete_args", concrete_args, Mapping | tuple | None, wanted)
        self._refuse_ignored_overrides()
        model = self.root = model_of(root)
        modules = dict(model.named_modules()) if self._hooked == "leaf" else {}
        has_others = OwnHooks(modules.values()).has_others
        options = dataclasses.replace(
            self._options,
            concrete_args=concrete_args,
            leaves=_paths(model, "leaf_modules", self._leaf_modules),
            hooked=frozenset(path for path, each in modules.items() if path and has_others(each)),
            hookable=None if self._hookable is None else _paths(model, "hookable", self._hookable),
            method=method_of(root) or self.traced_func_name,
        )
        settings = {name: getattr(options, name) for name in SETTINGS}
        self.recipe = Recipe(HookTracer, max_graphs=self._max_graphs, **settings)
        return self.trace_with(model, Replay(options, Plan()), self.recipe)

    @out_of_the_callers_sight()
    def trace_with(self, model: nn.Module, replay: Replay, recipe: Recipe) -> fx.Graph:
        """Pass over the model until a pass adds nothing to the plan. This is not for users.

        A child that fails is tried again within a pass. The root cannot be, so its failure ends
        the pass, and the next starts with an empty graph: see ``modules/attempts.py``.
        """
        self.root, name, options, plan = model, type(model).__name__, replay.options, replay.plan
        lacked_values = False
        for _ in range(_MAX_PASSES):
            # The model's own node hooks are no part of its code. No graph fits while it has any.
            root = without_own_forwards(model)
            if root is not model and options.original is None:
                options.original = model
            learned, self.graph = plan.size(), fx.Graph()
            trace = self._trace = Trace(self, root, replay)
            trace.operands.asks_the_tracer = type(self).create_arg is not HookTracer.create_arg
            try:
                known = trace.record()
            except Untraceable as failure:
                is_blind = trace.recorder.evaluator.has_skipped or not options.has_examples
                lacked_values |= is_blind and failure.cause is Cause.NO_EXAMPLES
                if plan.size() == learned:
                    self._after_failure(failure, replay, lacked_values)
                continue
            except (CannotTry, Diverged, TooLarge) as error:
                raise TraceError(_ENDINGS[type(error)].format(name, error)) from None
            finally:
                self._trace = None
            if plan.size() == learned:
                if not replay.branches:
                    inputs = specs.specs_of(options.inputs, model)
                    recipe = dataclasses.replace(recipe, inputs=inputs)
                codegen = HookCodeGen(dataclasses.replace(known, recipe=recipe))
                codegen.model = weakref.ref(model)
                self.graph.set_codegen(codegen)
                return self.graph
        raise TraceError(
            f"Cannot trace the root module of {name}: each pass over it meets something new that "
            "a graph cannot hold. Move that code into a child module, or wrap the model."
        )

    def _after_failure(self, failure: Untraceable, replay: Replay, lacked_values: bool) -> None:
        """Change the settings for another pass, after one that failed and learned nothing.

        Raises:
            NeedsExamples: no pass can succeed now, but the traced module can wait for a call.
            TraceError: nothing is left to try.
        """
        options = replay.options
        fails_on_examples = failure.cause is Cause.FAILS_ON_EXAMPLES
        may_need_autograd = fails_on_examples or isinstance(failure.raised, RuntimeError)
        if may_need_autograd and not replay.plan.keeps_autograd:
            replay.plan.keeps_autograd = True
            return
        is_helped = nn_internals.has_global_hooks() or any(
            map(_has_hooks_or_wrapper, self.root.modules())
        )
        # The error may be due to a hook or a wrapper that no trace runs. And a continuation's call
        # is half done, so it cannot fall back. If the error is real, the graph raises it too.
        if fails_on_examples and (is_helped or replay.branches) and not options.ignores_errors:
            options.ignores_errors = True
            return
        may_help = lacked_values or (failure.examples_may_help and not options.has_examples)
        misses_hooks = failure.examples_may_help and is_helped  # it may read what hooks store
        is_wrapped = "forward" in vars(self.root) and not isinstance(self.root, Function)
        needs_own_forward = failure.needs_own_forward or is_wrapped  # as it is for offloading
        waits = may_help or (options.auto_leaf and needs_own_forward)
        advice = failure.advice(options)
        if may_help and not options.is_inside_a_call:
            advice = "Call the traced module once, with max_graphs above 1"
            advice += "." if options.has_examples else ", or pass example_args."
        error_class = NeedsExamples if waits else TraceError
        raise (NeedsOneCall if misses_hooks else error_class)(
            f"Cannot trace {describe_path(failure.path or '')} of {type(self.root).__name__}: "
            f"{failure}. {advice}"
        ) from failure.__cause__

    @property
    def _running(self) -> Trace:
        if self._trace is None:
            raise TraceError("A HookTracer only records from inside its trace method.")
        return self._trace

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return effects.is_standard_layer(m) or bool(self._leaf_reason(m, module_qualified_name))

    def _leaf_reason(self, module: nn.Module, path: str) -> str | None:
        """Why a module is called whole, as ``explain`` words it; ``None`` to trace through it."""
        trace, forward = self._trace, vars(module).get("forward")
        if trace is None:
            is_hooked = self._hooked == "leaf" and nn_internals.has_hooks(module)
        elif path in trace.calls.leaves:
            return trace.calls.leaves[path]
        else:
            is_hooked = path in trace.options.hooked
            is_own_method = trace.tree.path_of(getattr(forward, "__self__", None)) == path
            forward = None if trace.options.like_stock and is_own_method else forward
        reasons = {
            "it is compiled by TorchScript": isinstance(module, torch.jit.ScriptModule),
            "it works with other processes or devices": is_parallel(module),
            "it is already traced by fxhooks": _is_traced(module),
            "its compile method has been called": nn_internals.COMPILED_CALL in vars(module),
            "its class runs hooks in a way of its own": nn_internals.overrides_the_call(module),
            "it has a forward set on the instance": forward is not None,
            "it had hooks when it was traced": is_hooked,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def path_of_module(self, mod: nn.Module) -> str:
        path = self._trace.tree.path_of(mod) if self._trace else None
        return super().path_of_module(mod) if path is None else str(path)

    def call_module(self, m: nn.Module, forward: AnyFunction, args: Args, kwargs: Kwargs) -> object:
        path, calls = self.path_of_module(m), self._running.calls
        # A graph serves any module at a leaf's path, so a replay may find another one there.
        if not self._running.log.ask(lambda: self.is_leaf_module(m, path)):
            return calls.trace_through(m, path, forward, args, kwargs)
        is_layer = effects.is_standard_layer(m)
        reason = "" if is_layer else self._leaf_reason(m, path) or "is_leaf_module says so"
        return calls.leaf(m, path, args, kwargs, reason)

    def to_bool(self, obj: Any) -> bool:
        return bool(obj.fx_recording.decisions.truth(obj))

    def iter(self, obj: Any) -> Iterator[Any]:
        return obj.fx_recording.decisions.elements(obj)

    def keys(self, obj: Any) -> Any:
        return obj.fx_recording.decisions.keys(obj)

    def create_arg(self, a: object) -> Any:
        return self._running.operands.lower_unconverted(a)

    def _refuse_ignored_overrides(self) -> None:
        for name in ("getattr", "proxy", "create_proxy", "create_args_for_root"):
            if getattr(getattr(self, name), "__func__", None) is not getattr(HookTracer, name):
                raise TraceError(
                    f"{type(self).__name__} overrides `{name}`, which HookTracer never calls: it "
                    "makes its own proxies. Override is_leaf_module, call_module, create_node, "
                    "create_arg, to_bool, iter or keys instead."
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
        if self.check_mutable_operations and target not in (list, dict, getattr):
            return super().create_node(kind, target, args, kwargs, name, type_expr)
        # Graph.create_node spends most of its time on making a name, and on looking for SymInts.
        label = target if isinstance(target, str) else getattr(target, "__name__", "")
        if name is None and label.islower():
            name = label[2:-2] if label[:2] == label[-2:] == "__" else label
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
    method: str = "forward",
    **options: Any,
) -> fx.Graph:
    """A graph that goes through hooked modules, as stock FX and torchvision do.

    Args:
        training: the mode to trace a copy of the model in; ``None`` traces the model as it is.
        optional_inputs: whether parameters that default to ``None`` are taken as given.
        method: the name of the model's method to trace.
        options: the arguments of ``HookTracer``.
    """
    tracer = HookTracer(hooked="inline", **options)
    tracer.traced_func_name = method
    tracer._options.like_stock, tracer._options.optional_inputs = True, optional_inputs
    if training is None:
        return tracer.trace(model, concrete_args)
    tracer._options.original = model
    try:
        return tracer.trace(copy_in_mode(model, training), concrete_args)
    except NeedsExamples as error:
        error.recipe = tracer.recipe
        raise
