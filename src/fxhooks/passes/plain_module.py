"""A GraphModule for a graph without shims: what ``strip`` returns, and what a pass is given."""

import copy
import operator
import os
import types
from collections.abc import Callable
from typing import Any, Union, get_args

import torch
from torch import fx, nn

from fxhooks.codegen import retracing
from fxhooks.codegen.plain_saving import reduce_plain, state_of
from fxhooks.compat import nn_internals
from fxhooks.errors import HookError
from fxhooks.ir import effects, nodes
from fxhooks.ir.provenance import Provenance
from fxhooks.objects import patterns, structures
from fxhooks.passes import module_values, shipping, transformed

Members = dict[str, object]  # by path


class PlainModule(transformed.Container, fx.GraphModule):
    """A GraphModule that can be copied, pickled and scripted with fxhooks' helper nodes in it.

    Attributes:
        is_portable: whether what it saves must load without fxhooks.
    """

    is_portable = False

    def __new__(cls, *args: object, **kwargs: object) -> "PlainModule":
        result = super().__new__(cls)
        # This is the instance's own class, which a trace of this module does not derive from.
        type(result).__call__ = transformed.call_with_warnings  # type: ignore[method-assign]
        return result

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
    copy_member: Callable[[str, object], object] = lambda path, member: member,
) -> PlainModule:
    """A module for a graph that has no shims, with the members of ``model`` that it names.

    Stock FX would register each tensor as a saved buffer, even in a module that it shares with the
    model. So the tree of members is built here.

    Args:
        graph: is edited, and becomes the result's own.
        name: the name of the result's class.
        copy_member: gives the value to hold for the model's member at a path.
    """
    own = module_values.give_own_modules(graph, model)
    constants = _store_constants(graph, model)
    _adapt_to_stock_codegen(graph, known)
    nodes.relink_node_hooks(graph)
    named = _members(model, graph, own, constants)
    members = {path: copy_member(path, each) for path, each in named.items()} | constants
    result = PlainModule(nn.Module(), fx.Graph(), name)
    shared = {path for path, each in members.items() if isinstance(each, nn.Module)}
    shared -= {path for path, each in own.items() if transformed.is_container(each)}
    for path in sorted(members, key=lambda each: each.count(".")):
        if shared.isdisjoint(nodes.prefixes([path]) - {path}):
            _add_member(result, path, members[path], model)
    result.training = model.training
    containers = transformed.imitate(result, model, known, _is_number_or_text, shared)
    result.out_of_reach, result.graph = tuple(containers), graph
    return result


def _is_number_or_text(value: object) -> bool:
    return isinstance(value, int | float | str)


def _add_member(root: nn.Module, path: str, value: Any, model: nn.Module) -> None:
    if (first := path.partition(".")[0]) in ("graph", "code", "meta"):
        raise HookError(
            f"Cannot make a plain GraphModule of a model that has a member named {first!r}: FX "
            "uses that name itself. Rename it, or wrap the model, as in nn.Sequential(model)."
        )
    above, _, name = path.rpartition(".")
    owner, original = transformed.add_module(root, above), patterns.find_module(model, above)
    is_buffer = original is not None and name in nn_internals.buffer_table(original)
    if is_buffer or (isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter)):
        is_saved = is_buffer and nn_internals.is_saved_buffer(original, name)
        owner.register_buffer(name, value, persistent=is_saved)
    else:
        setattr(owner, name, value)


def _store_constants(graph: fx.Graph, model: nn.Module) -> Members:
    """Make constants attributes, as stock FX has them, so that they pickle and script."""
    constants: Members = {}
    for node in graph.nodes:
        if isinstance(node.target, nodes.Constant) and not isinstance(node.target.value, nn.Module):
            name = f"_constant{len(constants)}"
            while hasattr(model, name):
                name += "_"
            constants[name] = node.target.value
            nodes.retarget(node, name, op="get_attr")
    return constants


def _adapt_to_stock_codegen(graph: fx.Graph, known: Provenance) -> None:
    """Rewrite what stock code generation would get wrong."""
    for node in list(graph.nodes):
        if effects.is_augmented_assignment(node) and not node.meta.get(nodes.TENSOR):
            # Stock FX writes `a += b`. If `a` is a number, its later users then get the sum.
            if not isinstance(left := node.args[0], fx.Node) or max(left.users) is not node:
                if node.meta.get(nodes.TENSOR) is False:
                    node = nodes.retarget(node, effects.IN_PLACE_OPERATORS[node.target])
                else:
                    args = node.target.__name__, *node.args
                    node = nodes.retarget(node, structures.augment, args)
        elif node.target is operator.pow and not isinstance(node.args[0], fx.Node):
            node = nodes.retarget(node, pow)  # stock FX writes (-2) ** x as -2 ** x
        elif node.op == "placeholder" and node.type is None:  # TorchScript would expect a tensor
            match known.assumptions.arguments.get(node.target):
                case _ if node.args == (None,):
                    node.type = torch.Tensor | None
                case patterns.OfType(type() as cls) if cls in (int, float):
                    node.type = cls
                case patterns.Equal(bool() | int() | float() | str() as value):
                    node.type = type(value)
        if isinstance(node.type, types.UnionType):  # PyTorch 2.9 cannot import `a | b` by name
            node.type = Union[get_args(node.type)]  # noqa: UP007
        retracing.mark_wrapped(node)


def _members(
    model: nn.Module, graph: fx.Graph, own: dict[str, nn.Module], constants: Members
) -> Members:
    """The value at each path that the graph names, except for the constants."""
    state = module_values.root_state(graph)
    found: Members = {name: getattr(model, name) for name in state if hasattr(model, name)}
    for node in (each for each in graph.nodes if each.op in ("get_attr", "call_module")):
        path = node.target
        first, (owner, _, name) = path.partition(".")[0], path.rpartition(".")
        key = first if isinstance(own.get(first), module_values.WholeModule) else path
        if key in own:
            found[key] = own[key]
        elif nn.utils.parametrize.is_parametrized(nodes.fetch(model, owner), name):
            raise HookError(
                f"Stripping would freeze the parametrization of {path!r}. Remove it first, or "
                f"trace with leaf_modules={owner!r}."
            )
        elif path not in constants and not nodes.leads_to_root(node):  # any root has that
            # The graph may be about to write it for the first time.
            found[path] = getattr(nodes.fetch(model, owner), name, None)
    return found
