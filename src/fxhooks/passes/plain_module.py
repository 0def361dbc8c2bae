"""A GraphModule for a graph without shims: what ``strip`` returns, and what a pass is given."""

import copy
import operator
import os
import types
import typing
from collections.abc import Callable

import torch
from torch import fx, nn

from fxhooks.codegen import retracing
from fxhooks.codegen.plain_saving import reduce_plain, state_of
from fxhooks.compat import nn_internals
from fxhooks.errors import HookError
from fxhooks.ir import effects, nodes
from fxhooks.ir.nodes import Constant
from fxhooks.ir.provenance import Provenance
from fxhooks.objects import patterns, structures
from fxhooks.passes import module_values, shipping
from fxhooks.passes.transformed import Container, add_module, fix_attributes, imitate, is_bare

Members = dict[str, object]  # by path


class PlainModule(Container, fx.GraphModule):
    """A GraphModule that can be copied, pickled and scripted with fxhooks' helper nodes in it.

    Attributes:
        is_portable: whether what it saves must load without fxhooks.
    """

    is_portable = False

    def __deepcopy__(self, memo: dict[int, object]) -> fx.GraphModule:
        result = super().__deepcopy__(memo)
        vars(result).update(copy.deepcopy(state_of(self), memo))  # FX drops attributes and hooks
        return result

    def __reduce__(self) -> tuple[object, ...]:
        if self.is_portable:
            return shipping.reduce_portably(self._rewritten(shipping.replace_helpers))
        return reduce_plain(self, PlainModule)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript puts the result in this module's place in a parent, so avoid a copy."""
        rewritten = self._rewritten(shipping.make_scriptable)
        return self if rewritten.code == self.code else rewritten

    def to_folder(self, folder: str | os.PathLike[str], module_name: str = "FxModule") -> None:
        source = self._rewritten(shipping.replace_helpers) if self.is_portable else self
        shipping.write_folder(source, folder, module_name)

    def _rewritten(self, rewrite: Callable[[fx.Graph], Members]) -> fx.GraphModule:
        """A module with the same members, and with what ``rewrite`` returns for its graph."""
        result = fx.GraphModule(nn.Module(), fx.Graph(), type(self).__name__)
        vars(result).update(state_of(self))
        graph = nodes.copy_graph(self.graph)
        graph.owning_module = result
        vars(result).update(rewrite(graph))
        result.graph = graph
        return result


def plain_module(
    graph: fx.Graph,
    model: nn.Module,
    name: str,
    known: Provenance,
    copy_members: Callable[[Members], Members] = dict,
    is_portable: bool = False,
) -> fx.GraphModule:
    """A module for a graph that has no shims, with the members of ``model`` that it names.

    Stock FX would register each tensor as a saved buffer, even in a module that it shares with the
    model. So the tree of members is built here.
    """
    own = module_values.give_own_modules(graph, model)
    constants = _store_constants(graph, model)
    _suit_stock_code(graph, known)
    nodes.relink_node_hooks(graph)
    members = copy_members(_attributes(model, graph, own, constants)) | constants
    result = PlainModule(nn.Module(), fx.Graph(), name)
    shared = {path for path, each in members.items() if isinstance(each, nn.Module)}
    shared -= {path for path, each in own.items() if is_bare(each)}
    for path in sorted(members, key=lambda each: each.count(".")):
        if shared.isdisjoint(nodes.prefixes([path]) - {path}):
            _add_member(result, path, members[path], model)
    result.training, result.is_portable = model.training, is_portable
    for path, module in result.named_modules():
        original = patterns.find_module(model, path)
        if original is not None and shared.isdisjoint(nodes.prefixes([path])):
            module.training = original.training
            if module is result or not is_portable:
                imitate(module, original, lambda value: isinstance(value, int | float | str))
    fix_attributes(result, known)
    result.graph = graph
    return result


def _add_member(root: nn.Module, path: str, value: object, model: nn.Module) -> None:
    above, _, name = path.rpartition(".")
    if path.partition(".")[0] in ("graph", "code", "meta"):
        raise HookError(
            f"Cannot make a plain GraphModule of a model that has a member named "
            f"{path.partition('.')[0]!r}: FX uses that name itself. Rename it, or wrap the model, "
            "as in nn.Sequential(model)."
        )
    owner, original = add_module(root, above), patterns.find_module(model, above)
    is_tensor = isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter)
    if is_tensor or (original is not None and name in nn_internals.buffer_table(original)):
        is_saved = original is not None and nn_internals.is_saved_buffer(original, name)
        owner.register_buffer(name, value, persistent=is_saved)  # type: ignore[arg-type]
    else:
        setattr(owner, name, value)


def _store_constants(graph: fx.Graph, model: nn.Module) -> Members:
    """Make constants attributes, as stock FX has them, so that they pickle and script."""
    constants: Members = {}
    for node in list(graph.nodes):
        if isinstance(node.target, Constant) and not isinstance(node.target.value, nn.Module):
            name = f"_constant{len(constants)}"
            while hasattr(model, name):
                name += "_"
            constants[name] = node.target.value
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.create_node("get_attr", name), propagate_meta=True)
            graph.erase_node(node)
    return constants


def _suit_stock_code(graph: fx.Graph, known: Provenance) -> None:
    """Rewrite what stock code generation would get wrong."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    for node in list(graph.nodes):
        if effects.is_augmented_assignment(node) and not node.meta.get(nodes.TENSOR):
            # Stock FX writes `a += b`. If `a` is a number, its later users then get the sum.
            left = node.args[0]
            if not isinstance(left, fx.Node) or any(order[u] > order[node] for u in left.users):
                index, args = order[node], (node.target.__name__, *node.args)
                if node.meta.get(nodes.TENSOR) is False:
                    node = nodes.retarget(node, effects.IN_PLACE_OPERATORS[node.target])
                else:
                    node = nodes.retarget(node, structures.augment, args)
                order[node] = index
        elif node.target is operator.pow and not isinstance(node.args[0], fx.Node):
            # Stock FX writes (-2) ** x as -2 ** x.
            index, node = order[node], nodes.retarget(node, pow)
            order[node] = index
        elif node.op == "placeholder" and node.type is None:  # TorchScript would expect a tensor
            match known.assumptions.arguments.get(node.target):
                case _ if node.args == (None,):
                    node.type = torch.Tensor | None
                case patterns.OfType(type() as cls) if cls in (int, float):
                    node.type = cls
                case patterns.Equal(bool() | int() | float() | str() as value):
                    node.type = type(value)
        if isinstance(node.type, types.UnionType):  # PyTorch 2.9 cannot import `a | b` by name
            node.type = typing.Union[typing.get_args(node.type)]  # noqa: UP007
        retracing.mark_wrapped(node)


def _attributes(
    model: nn.Module, graph: fx.Graph, own: dict[str, nn.Module], constants: Members
) -> Members:
    """The value at each path that the graph names, except for the constants."""
    found: Members = {
        name: getattr(model, name) for name in _root_state(graph) if hasattr(model, name)
    }
    for node in graph.nodes:
        if node.op not in ("get_attr", "call_module") or node.target in constants:
            continue
        first = node.target.partition(".")[0]
        owner, _, name = node.target.rpartition(".")
        if node.target in own:
            found[node.target] = own[node.target]
        elif isinstance(own.get(first), module_values.WholeModule):
            found[first] = own[first]
        elif node.target == nodes.ROOT_METHOD:
            continue  # the new root has a method of its own
        elif nn.utils.parametrize.is_parametrized(nodes.fetch(model, owner), name):
            raise HookError(
                f"Stripping would freeze the parametrization of {node.target!r}. Remove it first, "
                f"or trace with leaf_modules={owner!r}."
            )
        else:  # the graph may be about to write it for the first time
            found[node.target] = getattr(nodes.fetch(model, owner), name, None)
    return found


def _root_state(graph: fx.Graph) -> set[str]:
    """The names of the root's attributes that the graph reads or writes through the root itself."""
    methods = graph.find_nodes(op="get_attr", target=nodes.ROOT_METHOD)
    roots = [root for method in methods for root in method.users]
    return {str(user.args[1]) for root in roots for user in root.users}
