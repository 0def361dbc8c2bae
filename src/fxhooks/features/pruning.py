"""The part of a model that an extractor holds."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import fx, nn

from fxhooks import torch_private
from fxhooks.errors import UnreachableHookWarning
from fxhooks.graph.effects import module_in
from fxhooks.runtime import nodes, shims
from fxhooks.runtime.assumptions.facts import Fact
from fxhooks.runtime.assumptions.patterns import find_module
from fxhooks.runtime.copies import shallow_copy
from fxhooks.selection import join
from fxhooks.torch_private import PRE_HOOKS, buffer_table, child_table, parameter_table


class Pruning:
    """Real modules where the graphs run them whole; elsewhere copies with only what is used.

    Args:
        seen: all the paths that the model has been seen to use, if the others are to be kept.

    Attributes:
        root: the copy of the model.
        copies: the path of each module that is a copy.
    """

    def __init__(
        self, model: nn.Module, graphs: list[fx.Graph], seen: set[str] | None = None
    ) -> None:
        self.model = model
        self._seen = seen
        self.copies: list[str] = []
        every = [node for graph in graphs for node in graph.nodes]
        self._used = used_paths(graphs)
        self._above = nodes.prefixes(self._used)
        self._cut = _ended_by(every, shims.abandon)
        self._whole = _ended_by(every, shims.leave) - self._cut
        self._whole.update(*map(whole_paths, graphs))
        self.root = self._copy("", model)
        self._give_own_hooks()

    def _keep(self, path: str, module: nn.Module) -> nn.Module:
        if "" in self._whole or path in self._whole:
            return module
        count, result = len(self.copies), self._copy(path, module)
        is_same = path not in self._cut and all(
            list(getattr(result, table)) == list(getattr(module, table))
            for table in torch_private.MEMBER_TABLES
        )
        if is_same and len(self.copies) == count + 1:  # such as a ModuleList that is all used
            self.copies.pop()
            return module
        if path in self._cut:
            shims.warn_if_unreachable(module, path)
            result.register_forward_hook = functools.partial(_register, result, path)  # type: ignore[method-assign]
        return result

    def _copy(self, path: str, module: nn.Module) -> nn.Module:
        self.copies.append(path)
        result, keeps_all = shallow_copy(module), "" in self._whole
        for name, child in child_table(module).items():
            if child is not None and (keeps_all or join(path, name) in self._above):
                child_table(result)[name] = self._keep(join(path, name), child)
            elif child is not None and not self._may_be_needed(path, name, child):
                del child_table(result)[name]
        # Pruning and weight norm compute a weight from others, in a pre-hook.
        if not (
            keeps_all or any(map(torch_private.is_weight_hook, getattr(module, PRE_HOOKS).values()))
        ):
            for table in (parameter_table(result), buffer_table(result)):
                for name in [k for k, v in table.items() if v is not None]:
                    if join(path, name) not in self._used and not self._is_unseen(path, name):
                        del table[name]
        return result

    def _may_be_needed(self, path: str, name: str, child: nn.Module) -> bool:
        if name == "parametrizations":
            return any(
                join(path, each) in self._used or self._is_unseen(path, each)
                for each in child_table(child)
            )
        return self._is_unseen(path, name)

    def _is_unseen(self, path: str, name: str) -> bool:
        return self._seen is not None and join(path, name) not in self._seen

    def _give_own_hooks(self) -> None:
        """The extractor's output is not the model's, so the model's root hooks are not its own."""
        vars(self.root).update(torch_private.fresh_hook_state())
        for hook in filter(torch_private.is_weight_hook, getattr(self.model, PRE_HOOKS).values()):
            self.root.register_forward_pre_hook(hook)
        warn_of_root_hooks(self.model)

    def still_applies(self, fact: Fact) -> bool:
        """Whether an assumption on the model can be checked on what is left of it."""
        owner = find_module(self.root, fact.path)
        if owner is None:
            return False
        if fact.name == "training" or fact.holds(owner, self.root):
            return True
        # It is either about what was cut away, or about the other mode.
        return fact.path not in self.copies and not fact.holds(owner, self.model)


def warn_of_root_hooks(model: nn.Module) -> None:
    hooks = (each for table in torch_private.hook_tables(model).values() for each in table.values())
    if not all(map(torch_private.is_weight_hook, hooks)):
        warnings.warn(
            f"The hooks on the root of {type(model).__name__} do not fire in an extractor or a "
            "stage. Register them on that module itself.",
            UnreachableHookWarning,
            stacklevel=3,
        )


def used_paths(graphs: list[fx.Graph]) -> set[str]:
    named = (n for graph in graphs for n in graph.nodes if n.op in ("get_attr", "call_module"))
    written = (each for graph in graphs for each in written_attributes(graph))
    used = {nodes.shim_path(node) or str(node.target) for node in named}
    return used | {join(path, name) for path, name in written}


def written_attributes(graph: fx.Graph) -> set[tuple[str, str]]:
    """The module's path and the name of each attribute that the graph assigns or deletes."""
    writes = (node for node in graph.nodes if nodes.target_in(node, (setattr, delattr)))
    pairs = ((module_in(node.args[0]), node.args[1]) for node in writes)
    return {(path, name) for path, name in pairs if path is not None and isinstance(name, str)}


def whole_paths(graph: fx.Graph) -> set[str]:
    """What the graph runs or hands on as it is. To assign to a module needs none of its members."""
    handed_on: dict[str | None, bool] = {}
    for node in graph.find_nodes(op="call_function", target=getattr):
        path, others = module_in(node), (u for u in node.users if not _assigns_to(u, node))
        handed_on[path] = handed_on.get(path, False) or any(True for _ in others)
    direct = {str(node.target) for node in graph.find_nodes(op="call_module")}
    return {
        path for path in nodes.whole_modules(graph) if path in direct or handed_on.get(path, True)
    }


def _assigns_to(user: fx.Node, module: fx.Node) -> bool:
    return nodes.target_in(user, (setattr, delattr)) and user.args[0] is module


def _ended_by(every: list[fx.Node], shim: object) -> set[str]:
    return {str(nodes.entered_path(n.all_input_nodes[0])) for n in every if n.target is shim}


def _register(
    module: nn.Module, path: str, /, hook: Callable[..., object], **options: bool
) -> torch.utils.hooks.RemovableHandle:
    handle = type(module).register_forward_hook(module, hook, **options)
    shims.warn_if_unreachable(module, path)
    return handle
