"""Finding what is to be recorded, and making sure that a hook on it can fire."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import fx, nn

from fxhooks.compat import recording as compat
from fxhooks.compat.nn_internals import child_table
from fxhooks.eager.patches import wrapped_attributes
from fxhooks.errors import HookError, describe_path
from fxhooks.hooks.hook_list import node_hooks_of
from fxhooks.hooks.node_hooks import graphs_of
from fxhooks.hooks.observing import observe
from fxhooks.ir.names import warn_of_other_reading
from fxhooks.ir.nodes import fires_hooks, prefixes
from fxhooks.ir.traced_graph import TracedGraph
from fxhooks.ir.unseen import can_be_called, module_at
from fxhooks.objects.selection import Selector, flatten, from_the_end, glob, join, select
from fxhooks.runtime.module import TracedModule


class Selection:
    """What a selector stands for in a model, once it is sure that hooks there can fire.

    Attributes:
        members: all the modules of the model.
        modules: those that are selected, by path.
        names: the strings that match no module, and so name values between modules.
        spellings: each path or name that was given in full, and how it was written.
        shared: for a selected module with several paths, the modules above it along each of them.
        callers: all those modules, by path.
    """

    def __init__(self, model: nn.Module, where: Selector) -> None:
        everything = dict(model.named_modules(remove_duplicate=False))
        self.model, self.members = model, list(everything.values())
        self.names: list[str] = []
        self.spellings: dict[str, str] = {}
        chosen = {path for part in flatten(where) for path in self._match(part, everything)}
        self.modules = {path: module for path, module in everything.items() if path in chosen}
        self._graph_modules = [each for each in self.members if isinstance(each, fx.GraphModule)]
        require_hookable(self._graph_modules, self.modules)
        observe(model, None, None, values=self.names).remove()  # to refuse an unknown name at once
        paths = defaultdict(list)
        for path, module in everything.items():
            paths[module].append(path)
        self.callers: dict[str, nn.Module] = {}
        self.shared = {
            path: {alias: self._callers_of(alias, everything) for alias in paths[module]}
            for path, module in self.modules.items()
            if len(paths[module]) > 1
        }

    def _match(self, part: Any, everything: dict[str, nn.Module]) -> Iterable[str]:
        if not isinstance(part, str):
            return select(self.model, part)
        path = from_the_end(self.model, part.removesuffix("()"))
        if "*" not in part:
            self.spellings[path] = part
        if path in everything:
            _require_callable(everything[path], part)
            if isinstance(self.model, fx.GraphModule) and path == part:
                for graph in graphs_of(self.model)[:1]:
                    warn_of_other_reading(graph, path)
            return [path]
        found = list(filter(glob(path).fullmatch, filter(None, everything)))
        self.names += [] if found else [path]
        return found

    def _callers_of(self, path: str, everything: dict[str, nn.Module]) -> list[nn.Module]:
        above = [each for each in prefixes([path]) - {path, ""} if can_be_called(everything[each])]
        self.callers.update({each: everything[each] for each in above})
        return [everything[each] for each in above]

    def patches(self) -> dict[Any, tuple[nn.Module, str]]:
        """``patches_of_outputs`` for all the members, most of which cannot have node hooks."""
        eager = [each for each in self.members if "forward" in each.__dict__]
        return patches_of_outputs([*self._graph_modules, *eager])

    def compiled_attributes(self) -> list[tuple[object, str, object]]:
        """The subjects of ``wrapped_attributes`` with which no call reaches compiled code."""
        found = [(*each, compat.uncompiled) for each in compat.compiled_attributes(self.members)]
        # Those that another call has replaced do not look compiled, but that call may end first.
        held = [each for each in list(wrapped_attributes.held) if each[2] is compat.uncompiled]
        owners = {*self.members, *map(type, self.members)} if held else ()
        return found + [each for each in held if each[0] in owners]


def modules_along(root: nn.Module, path: str) -> tuple[list[nn.Module], nn.Module | None]:
    """The modules on the way along ``path``, and the one at its end, if that is a module.

    As in torchdistill, a path may skip parallel wrappers, count from the end, and lead through an
    attribute that is no module.
    """
    way: list[Any] = [_unwrap(root)]
    names = path.split(".") if path else []
    for name in names:
        child = _child(way[-1], name)
        way.append(_child(_unwrap(way[-1]), name) if child is None else child)
    modules = [each for each in way if isinstance(each, nn.Module)]
    if modules[-1] is way[-1]:
        return modules, way[-1]
    if any(_has_lost(way[index], ".".join(names[index:])) for index in range(len(names))):
        raise _dissolved(path)
    return modules, None


def _unwrap(module: Any) -> Any:
    """The module inside DataParallel, DistributedDataParallel or FullyShardedDataParallel."""
    # By name, since importing FSDP is slow, and fails where torch.distributed is not built.
    for base in type(module).__mro__:
        if base.__name__.endswith("DataParallel") and base.__module__.startswith("torch."):
            return _unwrap(module.get_submodule("module"))
    return module


def _child(parent: object, name: str) -> object:
    children = child_table(parent) if isinstance(parent, nn.Module) else {}
    if name in children:
        return children[name]
    is_index = name.removeprefix("-").isdecimal() and -len(children) <= int(name) < len(children)
    if is_index and isinstance(parent, nn.Sequential | nn.ModuleList):
        return list(children.values())[int(name)]
    return getattr(parent, name, None)


def _has_lost(parent: Any, path: str) -> bool:
    """Whether stock FX has dissolved the module at ``path``, or the children that it counts."""
    if isinstance(parent, fx.GraphModule) and not isinstance(parent, TracedModule):
        return module_at(parent, path) is None and path in TracedGraph.of(parent.graph).dissolved
    return _is_husk(parent) and path.startswith("-")


def patches_of_outputs(owners: Iterable[nn.Module]) -> dict[Any, tuple[nn.Module, str]]:
    """Each module on whose output one of ``owners`` has a node hook, with that owner and the name.

    Such a hook runs after the module's forward hooks, which therefore miss what it changes.
    """
    return {
        module_at(owner, hook.site.module): (owner, hook.site.name)
        for owner in owners
        if "forward" in owner.__dict__ or isinstance(owner, fx.GraphModule)  # a quick test first
        for hook, _ in node_hooks_of(owner)
        if hook.site.module and not (hook.optional or hook.before or hook.site.inner)
    }


def require_hookable(round_them: Iterable[nn.Module], targets: dict[str, nn.Module]) -> None:
    """Raise if a graph among the modules round ``targets`` has dissolved one into its nodes."""
    for gm in round_them:
        # A graph that is as it was traced runs the model's own forward rather than lose a hook.
        if isinstance(gm, fx.GraphModule) and (not isinstance(gm, TracedModule) or gm.is_edited()):
            paths = {target: path for path, target in reversed(targets.items())}
            # A module that never runs has not been dissolved.
            stacks = (node.meta.get("nn_module_stack", {}) for node in gm.graph.nodes)
            used = [str(n.target) for n in gm.graph.nodes if n.op in ("call_module", "get_attr")]
            at_work = {path for stack in stacks for path, _ in stack.values()}
            at_work |= prefixes(each.rpartition(".")[0] for each in used) - {""}
            for own, module in gm.named_modules(remove_duplicate=False):
                has_code = _is_husk(module) or can_be_called(module)
                if module in paths and own in at_work and has_code and not fires_hooks(gm, own):
                    raise _dissolved(paths[module])


def _require_callable(module: nn.Module, path: str) -> None:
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


def require_forward(module: nn.Module, path: str) -> None:
    if _is_husk(module):
        raise _dissolved(path)


def _dissolved(path: str) -> HookError:
    return HookError(
        f"A hook on {describe_path(path)} would never fire: the graph does not call it, since "
        "tracing dissolved it into its operations. Give the graph its modules back with "
        "fxhooks.attach(gm, model), or trace the model with fxhooks.symbolic_trace."
    )


def _is_husk(module: nn.Module) -> bool:
    """Stock FX leaves a bare ``nn.Module`` in the place of each module that it traces through."""
    return type(module) is nn.Module and "forward" not in vars(module)
