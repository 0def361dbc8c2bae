"""Modules that a plain graph uses as values: to write to them, or to hand them to a function.

A traced graph takes the model's own module there. A plain GraphModule is for passes, which replace
and delete the children of any module that they can reach, so it gets modules of its own.
"""

from torch import fx, nn

from fxhooks.compat import nn_internals
from fxhooks.ir import nodes
from fxhooks.objects.copies import with_own_containers
from fxhooks.objects.patterns import find_module
from fxhooks.objects.selection import join

_ATTRIBUTE_ACCESS = (getattr, setattr, delattr)


class WholeModule(nn.Module):
    """A leaf that gives the module from ``path``, for a function that is kept whole to use."""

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
    """Point the graph away from the model's own modules. Returns the new members, by path."""
    by_path: dict[str, list[fx.Node]] = {}
    for node in graph.find_nodes(op="get_attr"):
        path, _, name = node.target.rpartition(".")
        if name == nodes.ROOT_METHOD:  # its one user takes the method's `__self__`
            by_path.setdefault(path, []).extend(node.users)
    members: dict[str, nn.Module] = {}
    wholes: dict[str, str] = {}
    for path, values in sorted(by_path.items()):
        uses = [(user, value) for value in values for user in value.users]
        is_state = all(nodes.target_in(u, _ATTRIBUTE_ACCESS) and u.args[0] is v for u, v in uses)
        outer = next((each for each in wholes if nodes.is_within(path, each)), None)
        if outer is None and not is_state:
            outer, name = path, f"_whole{len(wholes)}"
            wholes[path] = name
            members[name] = WholeModule(with_own_containers(model.get_submodule(path)), path)
        if outer is None and not path:
            _read_through_root(graph, {user.args[1] for user, _ in uses})
            continue
        for value in values:
            with graph.inserting_before(value):
                if outer is None:
                    new = graph.create_node("get_attr", path)
                elif outer == path:
                    new = graph.create_node("call_module", wholes[path])
                else:
                    new = graph.create_node("get_attr", _moved(path, outer, wholes[outer]))
            method = value.all_input_nodes[0]
            value.replace_all_uses_with(new, propagate_meta=True)
            graph.erase_node(value)
            if not method.users:
                graph.erase_node(method)
        if outer is None:
            members[path] = _bare(model.get_submodule(path))
    _read_from_wholes(graph, model, wholes)
    return members


def _bare(module: nn.Module) -> nn.Module:
    """A container with the module's buffers, so that a write to one of them stays a buffer."""
    result = nn.Module()
    for name, value in nn_internals.buffer_table(module).items():
        result.register_buffer(name, value, nn_internals.is_saved_buffer(module, name))
    return result


def _moved(target: str, path: str, name: str) -> str:
    return join(f"{name}.module", target.removeprefix(path).lstrip(".")).rstrip(".")


def _read_from_wholes(graph: fx.Graph, model: nn.Module, wholes: dict[str, str]) -> None:
    """A function may assign to its module's attributes, so the graph reads them there too."""
    for node in graph.find_nodes(op="get_attr"):
        path = next((each for each in wholes if nodes.is_within(node.target, each)), None)
        if path is None or node.target.partition(".")[0] in wholes.values():
            continue
        owner, _, name = node.target.rpartition(".")
        if name not in ("training", *nn_internals.parameter_table(nodes.fetch(model, owner))):
            node.target = _moved(node.target, path, wholes[path])


def _read_through_root(graph: fx.Graph, names: set[object]) -> None:
    """A pass makes a new root, while the writes still go to the old one. So must the reads."""
    for node in graph.find_nodes(op="get_attr"):
        if node.target in names:
            with graph.inserting_before(node):
                method = graph.create_node("get_attr", nodes.ROOT_METHOD)
                root = graph.call_function(getattr, (method, "__self__"))
                new = graph.call_function(getattr, (root, node.target))
            node.replace_all_uses_with(new, propagate_meta=True)
            graph.erase_node(node)
