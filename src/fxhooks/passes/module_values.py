"""Modules that a plain graph uses as values: to write to them, or to hand them to a function.

A traced graph takes the model's own module there. A plain GraphModule is for passes, which replace
and delete the children of any module that they can reach, so it gets modules of its own.
"""

from collections.abc import Collection
from functools import partial

from torch import fx, nn

from fxhooks.compat import nn_internals
from fxhooks.ir import effects, nodes
from fxhooks.objects.copies import with_own_containers
from fxhooks.objects.patterns import find_module

_ATTRIBUTE_ACCESS = (getattr, setattr, delattr)


class WholeModule(nn.Module):
    """A leaf whose call returns a copy of the model's module at ``path``.

    The graph hands that result to a function that is kept whole, as in ``checkpoint(block, x)``.
    """

    def __init__(self, module: nn.Module, path: str) -> None:
        super().__init__()
        self.module, self.path, self.training = module, path, module.training

    def forward(self) -> nn.Module:
        return self.module

    def find(self, path: str) -> nn.Module | None:
        """The copy in here of the model's module at ``path``."""
        if not nodes.is_within(path, self.path):
            return None
        return find_module(self.module, path.removeprefix(self.path).lstrip("."))


def give_own_modules(graph: fx.Graph, model: nn.Module) -> dict[str, nn.Module]:
    """Point the graph away from the model's own modules. Returns the new members, by path.

    A module whose attributes the graph only reads and writes becomes a bare one with its buffers.
    One that is handed to other code is copied into a ``WholeModule``, and so is all inside it.
    """
    getters = graph.find_nodes(op="call_function", target=getattr)
    paths = {node: path for node in getters if (path := effects.module_in(node)) is not None}
    handed_on = {path for node, path in paths.items() if not _is_only_accessed(node)}
    outermost = sorted(path for path in handed_on if _outermost(path, handed_on) == path)
    wholes = {path: f"_whole{index}" for index, path in enumerate(outermost)}
    members: dict[str, nn.Module] = {
        name: WholeModule(with_own_containers(model.get_submodule(path)), path)
        for path, name in wholes.items()
    }

    def moved(target: str) -> str | None:
        """The path of a member in the ``WholeModule`` that holds it, if one does."""
        if (outer := _outermost(target, wholes)) is None:
            return None
        return f"{wholes[outer]}.module.{target.removeprefix(outer).lstrip('.')}".rstrip(".")

    of_root = set() if "" in wholes else root_state(graph)
    for node in graph.find_nodes(op="get_attr") if paths else ():
        owner, _, name = node.target.rpartition(".")
        if node.target in of_root:
            # A pass makes a new root, while the writes still go to the old one. So must the reads.
            with graph.inserting_before(node):
                root = nodes.add_module_value(partial(nodes.add_plumbing, graph), "")
            nodes.retarget(node, getattr, (root, node.target))
        elif (inside := moved(node.target)) and name != "training":
            # A function may assign to its module's attributes, so the graph reads them there too.
            is_weight = name in nn_internals.parameter_table(nodes.fetch(model, owner))
            node.target = node.target if is_weight else inside
    for node, path in paths.items():
        method, inside = node.all_input_nodes[0], moved(path)
        if path in wholes:
            nodes.retarget(node, wholes[path], (), op="call_module")
        elif path or inside:
            nodes.retarget(node, inside or path, (), op="get_attr")
        if path and not inside:
            members[path] = _with_buffers_of(model.get_submodule(path))
        if not method.users:
            graph.erase_node(method)
    return members


def root_state(graph: fx.Graph) -> set[str]:
    """The names of the root's attributes that the graph reads or writes through the root itself."""
    methods = filter(nodes.leads_to_root, graph.nodes)
    return {str(user.args[1]) for each in methods for root in each.users for user in root.users}


def _is_only_accessed(module: fx.Node) -> bool:
    """Whether a node that gives a module is only used to get, set or delete attributes."""
    return all(nodes.target_in(n, _ATTRIBUTE_ACCESS) and n.args[0] is module for n in module.users)


def _outermost(path: str, among: Collection[str]) -> str | None:
    """The shortest of some paths that is ``path`` or lies above it."""
    return min((each for each in ("", *nodes.prefixes([path])) if each in among), default=None)


def _with_buffers_of(module: nn.Module) -> nn.Module:
    """A bare module in which a write to one of the module's buffers stays a buffer."""
    result = nn.Module()
    for name, value in nn_internals.buffer_table(module).items():
        result.register_buffer(name, value, nn_internals.is_saved_buffer(module, name))
    return result
