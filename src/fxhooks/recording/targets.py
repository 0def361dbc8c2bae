"""Finding the module to record, and making sure that a hook on it can fire."""

from collections.abc import Iterable

from torch import fx, nn

from fxhooks.errors import HookError, UnknownNameError, describe_path, suggest
from fxhooks.runtime.module import TracedModule
from fxhooks.runtime.nodes import fires_hooks
from fxhooks.selection import join
from fxhooks.torch_private import child_table

_WRAPPERS = {"DataParallel", "DistributedDataParallel", "FullyShardedDataParallel"}
_USE_ATTACH = (
    "Give the graph its modules back with fxhooks.attach(gm, model), or trace the model with "
    "fxhooks.symbolic_trace."
)


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside DataParallel, DistributedDataParallel or FullyShardedDataParallel."""
    while _is_wrapper(type(module)):
        module = module.get_submodule("module")
    return module


def _is_wrapper(cls: type) -> bool:
    # By name, since importing FSDP is slow, and fails where torch.distributed is not built.
    return any(
        base.__name__ in _WRAPPERS and base.__module__.startswith("torch.") for base in cls.__mro__
    )


def modules_along(root: nn.Module, path: str) -> list[nn.Module]:
    """The modules on the way from ``root`` to the one at ``path``, which is the last.

    As in torchdistill, a path may skip parallel wrappers, count from the end, and lead through an
    attribute that is no module.
    """
    way: list[object] = [root, unwrap(root)]
    for name in path.split(".") if path else ():
        parent = way[-1]
        child = _child(parent, name)
        if child is None and isinstance(parent, nn.Module):
            child = _child(unwrap(parent), name)
        way.append(child)
    modules = [each for each in way if isinstance(each, nn.Module)]
    if modules[-1] is way[-1]:
        return modules
    known = dict(modules[1].named_modules(remove_duplicate=False))
    message = f"{type(modules[1]).__name__} has no module {path!r}. {suggest(path, known)}"
    if _is_husk(modules[-1]) or _is_foreign_graph(modules[-1]):
        message += f" Tracing may have dissolved it. {_USE_ATTACH}"
    raise UnknownNameError(message)


def require_hookable(round_them: Iterable[nn.Module], targets: dict[str, nn.Module]) -> None:
    """Raise if a graph among the modules round ``targets`` has dissolved one into its nodes."""
    for gm in round_them:
        if not isinstance(gm, fx.GraphModule):
            continue
        # A graph that is as it was traced runs the model's own forward rather than lose a hook.
        if not isinstance(gm, TracedModule) or gm.is_edited():
            dissolved = _dissolved_modules(gm, set(targets.values()))
            for path, target in targets.items():
                if target in dissolved:
                    raise _dissolved(path)


def require_callable(module: nn.Module, path: str) -> None:
    """Raise for a container such as a ``ModuleList``, and name the values nearest to it."""
    if can_be_called(module):
        return
    require_forward(module, path)
    items = [join(path, name) for name, _ in module.named_children()]
    advice = "It is empty."
    if items:
        advice = (
            f"Name what it holds: {join(path, '*')!r} for all of that, {items[0]!r} for the first, "
            f"or {items[-1]!r} for the last."
        )
    raise HookError(
        f"The {type(module).__name__} at {path!r} is never called, so it has no input and no "
        f"output. {advice}"
    )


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


def _child(parent: object, name: str) -> object:
    child = getattr(parent, name, None)
    is_index = name.removeprefix("-").isdecimal()
    if child is None and is_index and isinstance(parent, nn.Sequential | nn.ModuleList):
        children = list(child_table(parent).values())
        if -len(children) <= int(name) < len(children):
            return children[int(name)]
    return child
