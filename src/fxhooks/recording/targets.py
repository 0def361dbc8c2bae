"""Finding the module to record, and making sure that a hook on it can fire."""

from torch import fx, nn

from fxhooks.errors import HookError, UnknownNameError, describe_path, suggest
from fxhooks.runtime.module import TracedModule
from fxhooks.runtime.nodes import fires_hooks
from fxhooks.torch_private import child_table

_USE_ATTACH = (
    "Give the graph its modules back with fxhooks.attach(gm, model), or trace the model with "
    "fxhooks.symbolic_trace."
)


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside DataParallel, DistributedDataParallel or FullyShardedDataParallel."""
    # By name, since importing FSDP is slow, and fails where torch.distributed is not built.
    wrappers = {"DataParallel", "DistributedDataParallel", "FullyShardedDataParallel"}
    while any(
        kind.__name__ in wrappers and kind.__module__.startswith("torch.")
        for kind in type(module).__mro__
    ):
        module = module.get_submodule("module")
    return module


def find_module(root: nn.Module, path: str) -> nn.Module:
    """The module at ``path``, which may skip parallel wrappers and count from the end."""
    if not isinstance(path, str):
        raise TypeError(f"A module path is a string such as 'layer1.0', not {path!r}.")
    module = root = unwrap(root)
    for name in path.split(".") if path else ():
        child = _child(module, name)
        if child is None:
            child = _child(unwrap(module), name)
        if child is None:
            known = dict(root.named_modules(remove_duplicate=False))
            message = f"{type(root).__name__} has no module {path!r}. {suggest(path, known)}"
            if _is_husk(module) or _is_foreign_graph(module):
                message += f" Tracing may have dissolved it. {_USE_ATTACH}"
            raise UnknownNameError(message)
        module = child
    return module


def require_hookable(root: nn.Module, targets: dict[str, nn.Module]) -> None:
    """Raise if a graph under ``root`` has dissolved one of ``targets`` into its nodes."""
    for gm in root.modules():
        if not isinstance(gm, fx.GraphModule):
            continue
        # A graph that is as it was traced runs the model's own forward rather than lose a hook.
        if not isinstance(gm, TracedModule) or gm.is_edited():
            dissolved = _dissolved_modules(gm, set(targets.values()))
            for path, target in targets.items():
                if target in dissolved:
                    raise _dissolved(path)


def _dissolved_modules(gm: fx.GraphModule, among: set[nn.Module]) -> set[nn.Module]:
    """The modules whose work ``gm`` does without calling them. One that never runs is not one."""
    at_work: set[str] = set()
    for node in gm.graph.nodes:
        at_work.update(path for path, _ in node.meta.get("nn_module_stack", {}).values())
        if node.op in ("call_module", "get_attr"):
            names = str(node.target).split(".")
            at_work.update(".".join(names[:end]) for end in range(1, len(names)))
    return {
        module
        for path, module in gm.named_modules(remove_duplicate=False)
        if module in among
        and path in at_work
        and (_is_husk(module) or can_be_called(module))
        and not fires_hooks(gm, path)
    }


def can_be_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def require_forward(module: nn.Module, path: str) -> None:
    if _is_husk(module):
        raise _dissolved(path)


def _dissolved(path: str) -> HookError:
    return HookError(
        f"A hook on {describe_path(path)} would never fire: the graph does not call it, since "
        f"tracing dissolved it into its operations. {_USE_ATTACH}"
    )


def _is_husk(module: nn.Module) -> bool:
    """Stock FX leaves a bare ``nn.Module`` in the place of each module that it traces through."""
    return type(module) is nn.Module and "forward" not in vars(module)


def _is_foreign_graph(module: nn.Module) -> bool:
    return isinstance(module, fx.GraphModule) and not isinstance(module, TracedModule)


def _child(module: nn.Module, name: str) -> nn.Module | None:
    child = getattr(module, name, None)
    if isinstance(child, nn.Module):
        return child
    if isinstance(module, nn.Sequential | nn.ModuleList) and name.removeprefix("-").isdecimal():
        children = list(child_table(module).values())
        if -len(children) <= int(name) < len(children):
            return children[int(name)]
    return None
