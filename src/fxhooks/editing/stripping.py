"""``strip``: a plain GraphModule, for tools that cannot take shims."""

import keyword
import operator
from typing import Any

import torch
from torch import fx, nn

from fxhooks import torch_private
from fxhooks.errors import HookError, describe_path
from fxhooks.graph.effects import is_augmented_assignment
from fxhooks.graph.folding import Folding
from fxhooks.runtime import guards, nodes, retracing, structures
from fxhooks.runtime.code.generator import make_savable, provenance_of
from fxhooks.runtime.code.signature import Convention
from fxhooks.runtime.entry import EntryCheck
from fxhooks.runtime.module import TracedModule
from fxhooks.runtime.nodes import Constant


def strip(gm: fx.GraphModule) -> fx.GraphModule:
    """A new, plain GraphModule with no shims, which shares the layers and weights that it uses.

    Hooks on those layers still fire. Assumptions on arguments and modes become guard nodes.

    Raises:
        HookError: a module that would be dissolved has a hook.
        GuardError: the model has changed since it was traced.
    """
    if not isinstance(gm, fx.GraphModule):
        raise TypeError(f"Cannot strip a {type(gm).__name__}: it is not a GraphModule.")
    _refuse_live_hooks(gm)
    known = provenance_of(gm.graph)
    graph = without_shims(gm.graph)
    if known is not None:
        EntryCheck(known.assumptions, []).require(gm, ())
        retracing.add_entry_guards(graph, known.assumptions)
        graph.set_codegen(
            _KeywordCodeGen(known.convention) if known.convention.keyword_only else fx.CodeGen()
        )
    else:
        graph.set_codegen(torch_private.codegen_of(gm.graph))
    constants = _store_constants(graph)
    _suit_stock_code(graph)
    nodes.relink_node_hooks(graph)
    result = fx.GraphModule(_attributes(gm, graph, constants), graph, type(gm).__name__)
    for path, module in result.named_modules():
        if type(module) is nn.Module or module is result:
            module.training = getattr(nodes.fetch(gm, path), "training", gm.training)
    if isinstance(gm, TracedModule):  # such as the `out_channels` that a detector reads
        for name, value in vars(gm.viewed_model()).items():
            if isinstance(value, int | float | str) and not hasattr(result, name):
                setattr(result, name, value)
    for path in [*constants, *dict(result.named_buffers())]:
        _match_persistence(gm, result, path)
    if any(isinstance(node.target, nodes.NodeHook | Constant) for node in graph.nodes):
        make_savable(result)
    return result


class _KeywordCodeGen(fx.CodeGen):
    """Stock code, with the ``*`` that keyword-only parameters need."""

    def __init__(self, convention: Convention) -> None:
        super().__init__()
        self.first = convention.keyword_only[0]

    def gen_fn_def(self, free_vars: list[str], *args: Any, **kwargs: Any) -> str:
        names = [each.replace(":", " ").split()[0] for each in free_vars]
        if self.first in names and not any(name.count("*") == 1 for name in names):
            free_vars.insert(names.index(self.first), "*")
        return super().gen_fn_def(free_vars, *args, **kwargs)


def _refuse_live_hooks(gm: fx.GraphModule) -> None:
    entered = filter(None, map(nodes.entered_path, gm.graph.nodes))
    dissolved = ["", *dict.fromkeys(entered)]
    hooked = [path for path in dissolved if torch_private.has_hooks(gm.get_submodule(path))]
    if hooked:
        raise HookError(
            f"Stripping would silently drop the hooks of {', '.join(map(describe_path, hooked))}. "
            "Remove them first, or trace with the hooked modules as leaves."
        )
    if torch_private.has_global_hooks() and len(dissolved) > 1:
        raise HookError(
            f"Stripping would hide {describe_path(dissolved[1])} and others from the global module "
            "hooks that are registered. Remove them first."
        )


def without_shims(source: fx.Graph) -> fx.Graph:
    """A copy of a graph that computes what the graph does when no module has a hook."""
    folding, graph = Folding(source), fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in source.nodes:
        args, kwargs = folding.resolve((node.args, node.kwargs))
        if folding.is_needless(node) or (node.target is guards.guard and args[0] is True):
            continue
        args, kwargs = fx.map_arg((args, kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, node.name, node.type)
        copies[node].meta = dict(node.meta)
    helpers = {copies[node] for node in copies if nodes.is_plumbing(node)}
    for node in reversed(graph.nodes):
        if node in helpers and not node.users and not node.is_impure() and node.op != "placeholder":
            graph.erase_node(node)
    return graph


def _store_constants(graph: fx.Graph) -> dict[str, object]:
    """Make constants attributes, as stock FX has them, so that they pickle and script."""
    constants: dict[str, object] = {}
    for node in list(graph.nodes):
        if isinstance(node.target, Constant) and not isinstance(node.target.value, nn.Module):
            name = f"_constant{len(constants)}"
            constants[name] = node.target.value
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.create_node("get_attr", name))
            graph.erase_node(node)
    return constants


def _suit_stock_code(graph: fx.Graph) -> None:
    """Rewrite what stock code generation would get wrong."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    for node in list(graph.nodes):
        if is_augmented_assignment(node) and not node.meta.get(nodes.TENSOR):
            # Stock FX writes `a += b`. If `a` is a number, its later users then get the sum.
            left = node.args[0]
            if not isinstance(left, fx.Node) or any(order[u] > order[node] for u in left.users):
                index, args = order[node], (node.target.__name__, *node.args)
                node = nodes.retarget(node, structures.augment, args)
                order[node] = index
        elif node.target is operator.pow and not isinstance(node.args[0], fx.Node):
            # Stock FX writes (-2) ** x as -2 ** x.
            index, node = order[node], nodes.retarget(node, pow)
            order[node] = index
        elif node.op == "placeholder" and node.args == (None,) and node.type is None:
            node.type = torch.Tensor | None  # TorchScript would take it for a tensor
        retracing.mark_wrapped(node)
        if node.op in ("get_attr", "call_module"):
            _refuse_unwritable(str(node.target))


def _refuse_unwritable(path: str) -> None:
    if any(keyword.iskeyword(name) or set(name) & set('"\\') for name in path.split(".")):
        raise HookError(
            f"Cannot strip: stock FX cannot write code for the name {path!r}. Rename that module."
        )


def _attributes(
    gm: fx.GraphModule, graph: fx.Graph, constants: dict[str, object]
) -> dict[str, object]:
    """The value at each path that the graph names."""
    targets = [str(n.target) for n in graph.nodes if n.op in ("get_attr", "call_module")]
    for target in targets:
        owner, _, name = target.rpartition(".")
        if nn.utils.parametrize.is_parametrized(nodes.fetch(gm, owner), name):
            raise HookError(
                f"Stripping would freeze the parametrization of {target!r}. Remove it first, or "
                f"trace with leaf_modules={owner!r}."
            )
    return {each: nodes.fetch(gm, each) for each in targets if each not in constants} | constants


def _match_persistence(gm: fx.GraphModule, result: fx.GraphModule, path: str) -> None:
    """FX makes a persistent buffer of every tensor; keep those out that the model does not save."""
    owner, _, name = path.rpartition(".")
    holder, value = result.get_submodule(owner), nodes.fetch(result, path)
    is_made_by_fx = holder is result or type(holder) is nn.Module
    is_buffer = isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter)
    if is_made_by_fx and is_buffer and holder is not nodes.fetch(gm, owner):
        persistent = torch_private.is_saved_buffer(nodes.fetch(gm, owner), name)
        holder.register_buffer(name, value, persistent=persistent)
