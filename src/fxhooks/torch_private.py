"""Every use of PyTorch's private names, so that a release that moves one breaks one file."""

import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import fx, nn
from torch.fx import _symbolic_trace, graph_module
from torch.fx.graph import CodeGen, PythonCode
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.nn.modules import module as _module
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

Function = TypeVar("Function", bound=Callable[..., object])

# What a module keeps in its __dict__

CHILDREN = "_modules"
PARAMETERS = "_parameters"
BUFFERS = "_buffers"
PRE_HOOKS = "_forward_pre_hooks"
PRE_HOOKS_WITH_KWARGS = "_forward_pre_hooks_with_kwargs"
HOOKS = "_forward_hooks"
HOOKS_WITH_KWARGS = "_forward_hooks_with_kwargs"
HOOKS_ALWAYS_CALLED = "_forward_hooks_always_called"
BACKWARD_PRE_HOOKS = "_backward_pre_hooks"
BACKWARD_HOOKS = "_backward_hooks"
IS_FULL_BACKWARD_HOOK = "_is_full_backward_hook"
COMPILED_CALL = "_compiled_call_impl"
CALL_IMPL = "_call_impl"
MODULE_CALL = nn.Module._wrapped_call_impl
MODULE_CALL_IMPL = nn.Module._call_impl

MEMBER_TABLES = (PARAMETERS, BUFFERS, CHILDREN)
MODULE_STATE = tuple(vars(nn.Module()))
HOOK_STATE = tuple(name for name in MODULE_STATE if "hook" in name)
HOOK_TABLES = {
    "forward pre-hook": PRE_HOOKS,
    "forward hook": HOOKS,
    "backward pre-hook": BACKWARD_PRE_HOOKS,
    "backward hook": BACKWARD_HOOKS,
}
CALL_HOOK_STATE = tuple(name for name in HOOK_STATE if "state_dict" not in name)

# The tables of global hooks, by key. Code that clears them may put new ones in their place.
GLOBAL_TABLES = vars(_module)
GLOBAL_PRE_HOOKS = "_global_forward_pre_hooks"
GLOBAL_HOOKS = "_global_forward_hooks"
GLOBAL_BACKWARD_PRE_HOOKS = "_global_backward_pre_hooks"
GLOBAL_BACKWARD_HOOKS = "_global_backward_hooks"
GLOBAL_HOOKS_WITH_KWARGS = "_global_forward_hooks_with_kwargs"
GLOBAL_HOOKS_ALWAYS_CALLED = "_global_forward_hooks_always_called"


def global_hook_tables() -> dict[str, dict[int, Callable[..., object]]]:
    return {kind: GLOBAL_TABLES[f"_global{name}"] for kind, name in HOOK_TABLES.items()}


def hook_tables(module: nn.Module) -> dict[str, dict[int, Any]]:
    """A module's live hook tables, by kind of hook; each maps a handle's id to its hook."""
    return {kind: getattr(module, name) for kind, name in HOOK_TABLES.items()}


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def has_usual_call(cls: type[nn.Module]) -> bool:
    """Whether calling such a module only runs its hooks and its ``forward``."""
    return cls.__call__ is nn.Module.__call__ and cls._call_impl is MODULE_CALL_IMPL


def class_call(module: nn.Module, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Call a module as its class does, with its hooks."""
    return type(module)._call_impl(module, *args, **kwargs)


def recomputation_in(frame: FrameType) -> tuple[object, str] | None:
    """If ``checkpoint`` runs its function from this frame, where it keeps it for later."""
    if frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        return None
    local = frame.f_locals
    if "ctx" in local and "run_function" in local:
        return local["ctx"], "run_function"
    steps = getattr(local.get("gen"), "gi_frame", None)
    if steps is not None and "new_frame" in steps.f_locals:
        return steps.f_locals["new_frame"], "recompute_fn"
    return None


def is_recording_operations() -> bool:
    """Whether ``torch.jit.trace`` or ``make_fx`` is running in this thread."""
    proxy_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return bool(torch._C._get_tracing_state()) or proxy_mode is not None


def is_watching_module_calls() -> bool:
    """Whether the JIT tracer or the profiler is on, which both note the module that is running."""
    return bool(torch._C._get_tracing_state() or torch.autograd.profiler._is_profiler_enabled)


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    return name in module._buffers and name not in module._non_persistent_buffers_set


def fresh_hook_state() -> dict[str, Any]:
    """The hook tables of a module that has no hooks."""
    return {name: None if name == IS_FULL_BACKWARD_HOOK else OrderedDict() for name in HOOK_STATE}


def is_weight_hook(hook: Any) -> bool:
    """Whether this is one of PyTorch's own pre-hooks that recompute a weight."""
    return isinstance(hook, prune.BasePruningMethod | SpectralNorm | WeightNorm)


def backward_hooks(module: nn.Module) -> tuple[list[Any], list[Any], list[Any]]:
    """The backward pre-hooks, full hooks and legacy hooks of one call, global ones first."""
    return module._get_backward_pre_hooks(), *module._get_backward_hooks()


def attach_legacy_backward_hooks(
    module: nn.Module, hooks: Sequence[Any], args: Any, output: Any, grad_fn: Any
) -> None:
    for hook in hooks:
        grad_fn.register_hook(_module._WrappedHook(hook, module))
    module._maybe_warn_non_full_backward_hook(args, output, grad_fn)


# FX

assert_true = torch._assert
assert_later = torch._assert_async
check_with = torch._check_with


def fx_wrapped_names() -> list[tuple[dict[str, Any], str]]:
    """Each namespace and name that was given to ``torch.fx.wrap``."""
    wrapped = _symbolic_trace._wrapped_fns_to_patch.copy()
    return [(namespace, name) for (_, name), namespace in wrapped.items()]


_FX_WRAPPER = _symbolic_trace._create_wrapped_func(len).__code__


def without_fx_wrapper(value: Any) -> Any:
    """While stock FX or ``torch.export`` traces, wrappers stand in for some functions."""
    while getattr(value, "__code__", None) is _FX_WRAPPER:
        value = value.__wrapped__
    return value


is_fx_tracing = _symbolic_trace.is_fx_symbolic_tracing
ASKS_FOR_FX = (is_fx_tracing.__code__, _symbolic_trace.is_fx_tracing.__code__)


def set_fx_tracing(active: bool) -> bool:
    """Set what ``is_fx_symbolic_tracing`` answers in this thread, and return the old answer."""
    if not hasattr(_symbolic_trace, "_get_is_fx_tracing"):  # before 2.14 it is one for all threads
        previous = vars(_symbolic_trace)["_is_fx_tracing_flag"]
        vars(_symbolic_trace)["_is_fx_tracing_flag"] = active
        return bool(previous)
    previous = _symbolic_trace._get_is_fx_tracing()
    _symbolic_trace._set_is_fx_tracing(active)
    return previous


def is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def without_compiling() -> AbstractContextManager[object]:
    """Run code that is under ``torch.compile`` as it is written."""
    return torch.compiler.set_stance("force_eager")


def constant_for_dynamo(function: Function) -> Function:
    """Have Dynamo call a function while it compiles, and keep the result. This does not load it."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_for_dynamo
def guard_hook_tables() -> None:
    """Have Dynamo compile again when a module that had no hooks gets one.

    By default it puts no guard on an empty hook table, and so never sees a late hook. The setting
    cannot be limited to one call: after a graph break, Dynamo compiles the model's own functions
    one by one, whenever they first run.
    """
    torch._dynamo.config.skip_nnmodule_hook_guards = False


def function_mode_count() -> int:
    return torch._C._len_torch_function_stack()


def overrides_the_call(module: nn.Module) -> bool:
    """Whether a module's class has its own version of the method that runs the hooks."""
    return any(
        getattr(type(module), name) is not getattr(nn.Module, name)
        for name in ("_call_impl", "_wrapped_call_impl")
    )


def saved_tensor_hooks_are_allowed() -> bool:
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def codegen_of(graph: fx.Graph) -> CodeGen:
    return graph._codegen


def body_transformer(graph: fx.Graph) -> Callable[[list[str]], list[str]] | None:
    return graph._codegen._body_transformer


def replace_codegen(graph: fx.Graph, codegen: CodeGen) -> None:
    """Set a graph's code generator, and keep what ``on_generate_code`` has registered."""
    codegen._body_transformer = body_transformer(graph)
    graph.set_codegen(codegen)


def compile_forward(source: str, namespace: dict[str, object]) -> Callable[..., object]:
    """The function ``forward`` in generated code, with its source shown in tracebacks."""
    return graph_module._forward_from_src(source, namespace)


def graph_version(graph: fx.Graph) -> tuple[int, int]:
    """A value that changes whenever a node is added to the graph, or erased from it."""
    return len(graph.nodes), len(graph._graph_namespace._used_names)


def is_made_by_stock_tracer(graph: fx.Graph) -> bool:
    """False also for a graph that a pass has built anew."""
    return graph._tracer_cls is not None


def any_erased(nodes: Iterable[fx.Node]) -> bool:
    return any(map(operator.attrgetter("_erased"), nodes))


def is_erased(node: fx.Node) -> bool:
    return node._erased


class CustomCodeGen(CodeGen):
    """A code generator that writes the whole function itself."""

    def write(
        self, nodes: Iterable[fx.Node], transform: Callable[[list[str]], list[str]] | None
    ) -> tuple[str, dict[str, Any]]:
        """The source of ``forward`` and its globals."""
        raise NotImplementedError

    def _gen_python_code(
        self, nodes: Any, root_module: str, namespace: Any, **options: Any
    ) -> PythonCode:
        if options.get("verbose"):  # print_readable wants one annotated line for each node
            return super()._gen_python_code(nodes, root_module, namespace, **options)
        return PythonCode(*self.write(nodes, self._body_transformer), _lineno_map=None)


GRAPH = "_graph"
CODE = "_code"
GRAPH_MODULE_STATE = frozenset(
    {*vars(fx.GraphModule(nn.Module(), fx.Graph())), COMPILED_CALL, "_in_spec", "_out_spec"}
) - frozenset(MODULE_STATE)


class InnermostCall(nn.Module):
    """The last base of a traced module: the model's own ``__call__`` and its like run round it."""

    def _call_impl(self, /, *args: object, **kwargs: object) -> object:
        view: Any = self
        if torch.compiler.is_dynamo_compiling():
            guard_hook_tables()
        if has_hooks(self):
            return view.fx_call_with_hooks(args, kwargs)
        return MODULE_CALL_IMPL(self, *args, **kwargs)


class ModuleView(fx.GraphModule):
    """A GraphModule whose private module methods act on the model that it views."""

    def viewed_model(self) -> nn.Module:
        raise NotImplementedError

    def view_of(self, model: nn.Module) -> Any:
        """This module with its compiled code, as a view of another model."""
        raise NotImplementedError

    def _recompile_submodules(self) -> list[Any]:
        return []  # they are the model's

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.viewed_model()._apply(*args, **kwargs)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.viewed_model()._load_from_state_dict(*args, **kwargs)

    def _replicate_for_data_parallel(self) -> Any:
        return self.view_of(self.viewed_model()._replicate_for_data_parallel())


# What transform needs

STATE_DICT_HOOK_STATE = tuple(name for name in HOOK_STATE if "state_dict" in name)
unflatten = _pytree.tree_unflatten


def flatten_with_keys(value: object) -> tuple[list[tuple[Any, Any]], _pytree.TreeSpec]:
    """Each leaf of a nest with the steps to it, as (is it an attribute?, key); and the nesting."""

    def step(key: Any) -> tuple[bool, object]:
        if isinstance(key, _pytree.GetAttrKey):
            return True, key.name
        return False, key.idx if isinstance(key, _pytree.SequenceKey) else key.key

    found, spec = _pytree.tree_flatten_with_path(value)
    return [(tuple(map(step, keys)), leaf) for keys, leaf in found], spec


def copy_hooks(old: nn.Module, new: nn.Module, kind: str, keys: Iterable[int]) -> None:
    """Register on ``new`` some hooks of one kind that ``old`` has, with their options."""
    options = (PRE_HOOKS_WITH_KWARGS, HOOKS_WITH_KWARGS, HOOKS_ALWAYS_CALLED)
    for key in keys:
        for name in (HOOK_TABLES[kind], *options):
            if key in getattr(old, name):
                getattr(new, name)[key] = getattr(old, name)[key]
    if HOOK_TABLES[kind] == BACKWARD_HOOKS:
        new._is_full_backward_hook = old._is_full_backward_hook


def flattening_of(graph: fx.Graph) -> tuple[list[str], _pytree.TreeSpec, _pytree.TreeSpec] | None:
    """For an exported graph: its parameters' names, and how its arguments and result are nested."""
    info = getattr(graph._codegen, "pytree_info", None)
    if info is None or info.out_spec is None or info.in_spec.type is not tuple:
        return None
    is_exported = [child.type for child in info.in_spec.children()] == [tuple, dict]
    return (info.orig_args, info.in_spec, info.out_spec) if is_exported else None


def has_only_builtin_containers(spec: _pytree.TreeSpec) -> bool:
    is_builtin = spec.is_leaf() or spec.type in (tuple, list, dict, immutable_list, immutable_dict)
    return is_builtin and all(map(has_only_builtin_containers, spec.children()))


# Operators

enter_autocast = torch.amp._enter_autocast
exit_autocast = torch.amp._exit_autocast
enter_inference_mode = torch.autograd.grad_mode._enter_inference_mode
exit_inference_mode = torch.autograd.grad_mode._exit_inference_mode


def autocast_arguments(context: Any) -> tuple[Any, ...]:
    """The arguments that would make a ``torch.autocast`` like this one."""
    return context.device, context.fast_dtype, context._enabled, context._cache_enabled


def innermost_function_mode() -> object:
    return torch.overrides._get_current_function_mode()


def is_operator(target: Any) -> bool:
    """Whether this is something from ``torch.ops``."""
    return isinstance(target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def schemas_of(target: Any) -> list[Any]:
    """The schema of each overload of something from ``torch.ops``."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return list(target._schemas.values())
    return [target._schema] if isinstance(target, torch._ops.OpOverload) else []


def named_arguments(op: Any, args: Any, kwargs: Any) -> Iterator[tuple[Any, Any]]:
    """Each argument of an operator's call, with its entry in the schema."""
    for index, declared in enumerate(op._schema.arguments):
        if index < len(args):
            yield declared, args[index]
        elif declared.name in kwargs:
            yield declared, kwargs[declared.name]


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first use does not import Dynamo."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# Devices


def cuda_devices_in_use() -> list[int]:
    """The GPUs that this process has touched. Waiting for another would claim memory on it."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [index for index in range(count) if torch._C._cuda_hasPrimaryContext(index)]  # type: ignore[attr-defined]


# Ahead-of-time compilation


def mutation_count(tensor: torch.Tensor) -> int:
    """A number that grows when the tensor, or a view of it, is changed in place."""
    return tensor._version


def compile_ahead_of_time(
    module: torch.fx.GraphModule, args: Sequence[torch.Tensor], options: dict[str, Any]
) -> Any:
    """Compile with AOTInductor, and return the files that belong in a package."""
    from torch._inductor import aot_compile

    return aot_compile(module, tuple(args), options={"aot_inductor.package": True, **options})


def write_package(path: str, files_by_name: dict[str, Any]) -> None:
    from torch._inductor.package import package_aoti

    package_aoti(path, files_by_name)


def load_package(path: str, name: str) -> Any:
    from torch._inductor.package import load_package

    return load_package(path, name)


# Hooks on tensors


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[[torch.Tensor], object]]:
    return list((tensor._backward_hooks or {}).values())


def post_accumulate_hooks(tensor: torch.Tensor) -> list[Callable[[torch.Tensor], object]]:
    return list((tensor._post_accumulate_grad_hooks or {}).values())


# The callers of a code generator


def exported_call(frame: FrameType | None) -> tuple[fx.GraphModule, dict[str, object]] | None:
    """The module and its keyword inputs, if ``torch.export`` is interpreting its graph.

    Args:
        frame: that of a code generator's ``process_inputs``.
    """
    for _ in range(3):  # Graph.process_inputs, Interpreter.run and then its caller
        frame = frame and frame.f_back
        if frame and str(frame.f_globals.get("__name__")).startswith("torch.export"):
            gm, kwargs = frame.f_locals.get("mod"), frame.f_locals.get("kwargs")
            if isinstance(gm, fx.GraphModule) and kwargs:
                return gm, kwargs
    return None
