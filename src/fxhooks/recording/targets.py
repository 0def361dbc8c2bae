"""Finding what is to be recorded, and making sure that a hook on it can fire."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import fx, nn

from fxhooks.compat.nn_internals import child_table
from fxhooks.errors import HookError, describe_path
from fxhooks.hooks.hook_list import node_hooks_of
from fxhooks.hooks.node_hooks import graphs_of
from fxhooks.ir.names import warn_of_other_reading
from fxhooks.ir.nodes import fires_hooks, prefixes
from fxhooks.ir.traced_graph import TracedGraph
from fxhooks.ir.unseen import can_be_called, module_at
from fxhooks.objects.selection import Selector, flatten, from_the_end, glob, join, select
from fxhooks.runtime.module import TracedModule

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


def sort_targets(
    modules: dict[str, nn.Module], where: Selector
) -> tuple[dict[str, nn.Module], list[str]]:
    """The modules that ``where`` selects, and the strings in it that match none and so name nodes.

    Args:
        modules: all those of the model, by path.
    """
    model, names = modules[""], []
    paths: set[str] = set()
    for part in flatten(where):
        if not isinstance(part, str):
            paths.update(select(model, part))
        elif (path := full_name(model, part)) in modules:
            require_callable(modules[path], part)
            paths.add(path)
            if isinstance(model, fx.GraphModule) and path == part:
                for graph in graphs_of(model)[:1]:
                    warn_of_other_reading(graph, path)
        elif found := list(filter(glob(path).fullmatch, filter(None, modules))):
            paths.update(found)
        else:
            names.append(path)
    return {path: module for path, module in modules.items() if path in paths}, names


def full_name(model: nn.Module, name: str) -> str:
    """``blocks.11`` for ``blocks.-1``, and ``ln_2`` for ``ln_2()``."""
    return from_the_end(model, name.removesuffix("()"))


def shared_callers(
    modules: dict[str, nn.Module], selected: dict[str, nn.Module]
) -> dict[str, dict[str, list[nn.Module]]]:
    """For each selected module that has several paths: the modules above it, along each path."""
    paths = defaultdict(list)
    for path, module in modules.items():
        paths[module].append(path)

    def above(path: str) -> list[nn.Module]:
        return [modules[each] for each in prefixes([path]) - {path, ""}]

    shared = {path: paths[module] for path, module in selected.items() if len(paths[module]) > 1}
    return {
        path: {alias: list(filter(can_be_called, above(alias))) for alias in aliases}
        for path, aliases in shared.items()
    }


def modules_along(root: nn.Module, path: str) -> tuple[list[nn.Module], nn.Module | None]:
    """The modules on the way along ``path``, and the one at its end, if that is a module.

    As in torchdistill, a path may skip parallel wrappers, count from the end, and lead through an
    attribute that is no module.
    """
    way: list[object] = [unwrap(root)]
    names = path.split(".") if path else []
    for index, name in enumerate(names):
        parent = way[-1]
        if _has_lost(parent, ".".join(names[index:])):
            raise _dissolved(path)
        child = _child(parent, name)
        if child is None and isinstance(parent, nn.Module):
            child = _child(unwrap(parent), name)
        way.append(child)
    modules = [each for each in way if isinstance(each, nn.Module)]
    return modules, modules[-1] if modules[-1] is way[-1] else None


def _has_lost(parent: Any, path: str) -> bool:
    """Whether stock FX has dissolved the module at ``path``, or the children that it counts."""
    if _is_foreign_graph(parent):
        return module_at(parent, path) is None and path in TracedGraph.of(parent.graph).dissolved
    return _is_husk(parent) and path.startswith("-")


def patches_of_outputs(owners: Iterable[nn.Module]) -> dict[nn.Module, tuple[nn.Module, str]]:
    """Each module on whose output one of ``owners`` has a node hook, with that owner and the name.

    Such a hook runs after the module's forward hooks, which therefore miss what it changes.
    """
    found = {}
    for owner in owners:
        may_have_some = "forward" in vars(owner) or isinstance(owner, fx.GraphModule)
        for hook, _ in node_hooks_of(owner) if may_have_some else ():
            if hook.site.module and not (hook.optional or hook.before or hook.site.inner):
                found[module_at(owner, hook.site.module)] = owner, hook.site.name
    return {module: patch for module, patch in found.items() if module is not None}


def ignore(*_: object) -> None:
    """A hook that does nothing."""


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


def _is_foreign_graph(module: object) -> bool:
    return isinstance(module, fx.GraphModule) and not isinstance(module, TracedModule)


def _child(parent: object, name: str) -> object:
    child = getattr(parent, name, None)
    is_index = name.removeprefix("-").isdecimal()
    if child is None and is_index and isinstance(parent, nn.Sequential | nn.ModuleList):
        children = list(child_table(parent).values())
        if -len(children) <= int(name) < len(children):
            return children[int(name)]
    return child
