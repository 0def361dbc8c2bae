"""The part of a model that an extractor or a stage holds."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable
from typing import Any

import torch
from torch import fx, nn

from fxhooks import shims
from fxhooks.assumptions.facts import CALL, Fact, lookup
from fxhooks.compat import nn_internals
from fxhooks.ir import guards, nodes
from fxhooks.ir.call_tree import CallTree
from fxhooks.ir.effects import module_in
from fxhooks.ir.provenance import provenance_or_blank
from fxhooks.objects.copies import own_forward_of, shallow_copy
from fxhooks.objects.patterns import find_module
from fxhooks.objects.selection import join


class Pruning:
    """A model with only the weights that some graphs use. The model itself is left as it is.

    - A leaf, or a module that the graphs hand to other code, is kept as it is.
    - So is a module that they run to its end, unless it has a trainable weight that they do not
      use, for whose gradient DDP would wait. It is then a copy without that weight.
    - A module that they stop in, or only reach into, is a copy with only the members that they use.

    A copy shares its original's hook tables, so a hook on either is on both.

    Args:
        hooked: the module whose tables of hooks on calls the root is to share.
        seen: for graphs that can carry on after a guard, all the paths that the model has been seen
            to use. A module whose own code has a guard keeps its other members, since the branch
            that was not taken may use them.
        consulted: modules that the graphs do not call, but on whose modes or attributes they rest.
            Each stays, perhaps as an empty copy, so that a change to it is noticed.
        resumed: for a stage, those in whose code it starts. They stay too, and count as cut.

    Attributes:
        root: the copy of the model.
        copies: the path of each module that is a copy.
    """

    def __init__(
        self,
        model: nn.Module,
        graphs: list[fx.Graph],
        hooked: nn.Module,
        seen: Container[str] = (),
        consulted: Collection[str] = (),
        resumed: Collection[str] = (),
    ) -> None:
        self.graphs, self.model, self.seen = graphs, model, seen
        self._used: dict[str, set[str]] = defaultdict(set)  # names, by the path of their module
        for path in used_paths(graphs) | nodes.prefixes([*consulted, *resumed]):
            self._used[path.rpartition(".")[0]].add(path.rpartition(".")[2])
        self.copies: list[str] = []
        self._whole = {path for graph in graphs for path in whole_paths(graph)}
        trees = list(map(CallTree, graphs))
        self._called = {"", *(span.path for tree in trees for span in tree.spans)}
        self._cut = {span.path for tree in trees for span in tree.spans if span.is_cut}
        self._cut.update(resumed)
        self._branching = set() if graphs else {""}
        for graph, tree in zip(graphs, trees, strict=True):
            found = graph.find_nodes(op="call_function", target=guards.guard)
            self._branching.update(map(tree.module_at, found))
        whole = (_member_at(model, path) for path in self._whole)
        self._used_weights = {id(each) for member in whole for each in weights_of(member)}
        self.root = self._copy("", model, is_ended=False)
        # The model's hooks for saving and loading may well need what has been dropped.
        shared = {name: getattr(hooked, name) for name in nn_internals.CALL_HOOK_STATE}
        vars(self.root).update(nn_internals.fresh_hook_state() | shared)

    def _keep(self, path: str, module: nn.Module, is_ended: bool) -> nn.Module:
        """The module itself if it loses nothing, and otherwise a pruned copy.

        ``is_ended`` says that the graphs run a module round this one to its end.
        """
        if path in self._called:
            is_ended = path not in self._cut
        may_use_all = is_ended and nn_internals.has_hooks(module)  # a hook may read any member
        if "" in self._whole or path in self._whole or may_use_all:
            return module
        result = self._copy(path, module, is_ended)
        if path in self._cut:
            shims.warn_if_unreachable(module, path)
            vars(result)["register_forward_hook"] = functools.partial(_register, result, path)
        elif _member_ids(result) == _member_ids(module):
            self.copies.pop()
            return module
        return result

    def _copy(self, path: str, module: nn.Module, is_ended: bool) -> nn.Module:
        self.copies.append(path)
        result, keeps_all, used = shallow_copy(module), "" in self._whole, self._used[path]
        keeps_unseen = self.seen and self._caller_of(path) in self._branching
        # Pruning and weight norm compute a weight from others, in a pre-hook. One on the root
        # often normalizes the input, with a buffer.
        pre_hooks = getattr(module, nn_internals.PRE_HOOKS).values()
        reads_weights = any(not path or nn_internals.is_weight_hook(each) for each in pre_hooks)

        def is_needed(name: str, member: Any) -> bool:
            if name == "parametrizations":  # its children have the names of the weights
                return any(is_needed(*each) for each in nn_internals.child_table(member).items())
            if name in used or (keeps_unseen and join(path, name) not in self.seen):
                return True
            return is_ended and all(
                id(each) in self._used_weights for each in weights_of(member) if each.requires_grad
            )

        for table in member_tables(result):
            holds_modules = table is nn_internals.child_table(result)
            for name, member in list(table.items()):
                if member is None or (not holds_modules and (keeps_all or reads_weights)):
                    continue
                if holds_modules and (keeps_all or name in used):
                    table[name] = self._keep(join(path, name), member, is_ended)
                elif not is_needed(name, member):
                    del table[name]
        return result

    def _caller_of(self, path: str) -> str:
        """The module whose code uses the members at ``path``: itself, unless it is never called."""
        while path not in self._called:
            path = path.rpartition(".")[0]
        return path

    def borrow_weights_beyond(self, essential: "Pruning") -> None:
        """Turn each weight that ``essential`` lacks into a buffer that is not saved.

        A side branch that stays for its random draws must run, but gets no gradient. Such a buffer
        shares the weight's memory and moves with the extractor, while DDP, an optimizer and a
        ``state_dict`` do not count it.
        """
        for path, module in list(self.root.named_modules(remove_duplicate=False)):
            owner = find_module(essential.root, path)
            if owner is module or isinstance(module, torch.jit.ScriptModule):
                continue
            owned = {} if owner is None else _own_weights(owner)
            for name, weight in _own_weights(module).items():
                if name not in owned and not nn.parameter.is_lazy(weight):
                    copy = self._copy_at(path)
                    delattr(copy, name)
                    copy.register_buffer(name, weight.data, persistent=False)

    def _copy_at(self, path: str) -> nn.Module:
        if path not in self.copies:
            above, _, name = path.rpartition(".")
            children = nn_internals.child_table(self._copy_at(above))
            children[name] = shallow_copy(self.root.get_submodule(path))
            self.copies.append(path)
        return self.root.get_submodule(path)

    def still_applies(self, fact: Fact) -> bool:
        """Whether an assumption on the model can be checked on what is left of it."""
        if (module := find_module(self.root, fact.path)) is None:
            return False
        if fact.name == "forward" and own_forward_of(module) is not None:
            return True  # it fails while the model has node hooks, which only its own code fires
        if fact.name == "training" or fact.holds_in(self.root):
            return True
        # It is either about what was cut away, or about the other mode.
        return fact.path not in self.copies and not fact.holds_in(self.model)


def member_tables(module: nn.Module) -> list[dict[str, Any]]:
    """A module's parameters, its buffers and its children."""
    return [getattr(module, name) for name in nn_internals.MEMBER_TABLES]


def _own_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    parameters, buffers, _ = member_tables(module)
    return {name: each for name, each in (parameters | buffers).items() if each is not None}


def weights_of(member: object) -> Iterable[torch.Tensor]:
    if isinstance(member, nn.Module):
        return member.parameters()
    return [member] if isinstance(member, torch.Tensor) else []


def _member_at(model: nn.Module, path: str) -> object:
    above, _, name = path.rpartition(".")
    owner = find_module(model, above)
    return owner if owner is None or not name else lookup(owner, name)


def _member_ids(module: nn.Module) -> list[int]:
    return [id(each) for table in member_tables(module) for each in table.values()]


def members_used(graphs: list[fx.Graph]) -> list[str]:
    """The paths of the layers and attributes that some graphs use, in the order of first use."""
    named = (n for graph in graphs for n in graph.nodes if n.op in ("get_attr", "call_module"))
    return list(dict.fromkeys(str(node.target) for node in named if nodes.shim_path(node) is None))


def used_paths(graphs: list[fx.Graph]) -> set[str]:
    """The paths of all that some graphs use, enter or assign to, and of the modules above."""
    entered = (nodes.shim_path(n) for graph in graphs for n in graph.find_nodes(op="get_attr"))
    written = (join(*each) for graph in graphs for each in written_attributes(graph))
    return nodes.prefixes(["", *members_used(graphs), *filter(None, entered), *written])


def consulted_paths(reached: list[fx.Node]) -> set[str]:
    """The modules whose settings the model's code has read by the end of a prefix of a graph.

    In ``self.head(self.fc(x * self.head.scale))``, up to ``fc``, that is ``head``. Assumptions
    are listed as the trace made them, and one named ``CALL`` marks where it entered a module.
    """
    facts = provenance_or_blank(reached[0].graph).assumptions.facts
    members = (node for node in reached if node.op in ("get_attr", "call_module"))
    passed = nodes.prefixes(nodes.shim_path(node) or str(node.target) for node in members) | {""}
    entries = {fact.path: index for index, fact in enumerate(facts) if fact.name == CALL}
    last = max((index for path, index in entries.items() if path in passed), default=-1)
    end = min((index for index in entries.values() if index > last), default=len(facts))
    return {fact.path for fact in facts[:end] if fact.is_setting}


def written_attributes(graph: fx.Graph) -> set[tuple[str, str]]:
    """The module's path and the name of each attribute that the graph assigns or deletes."""
    writes = (node for node in graph.nodes if nodes.target_in(node, (setattr, delattr)))
    pairs = ((module_in(node.args[0]), node.args[1]) for node in writes)
    return {(path, name) for path, name in pairs if path is not None and isinstance(name, str)}


def whole_paths(graph: fx.Graph) -> set[str]:
    """What the graph runs or hands on as it is. To assign to a module needs none of its members."""
    modules = graph.find_nodes(op="call_function", target=getattr)
    handed_on = (n for n in modules if not all(_assigns_to(user, n) for user in n.users))
    called = {node.target for node in graph.find_nodes(op="call_module")}
    only_assigned = set(map(module_in, modules)) - set(map(module_in, handed_on)) - called
    return nodes.whole_modules(graph) - only_assigned


def _assigns_to(user: fx.Node, module: fx.Node) -> bool:
    return nodes.target_in(user, (setattr, delattr)) and user.args[0] is module


def _register(
    module: nn.Module, path: str, /, hook: Callable[..., object], **options: bool
) -> torch.utils.hooks.RemovableHandle:
    handle = type(module).register_forward_hook(module, hook, **options)
    shims.warn_if_unreachable(module, path)
    return handle
