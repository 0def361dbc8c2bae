"""The module that a pass is given: a plain copy of a traced module, with no shims and no hooks."""

import copy
import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Collection

import torch
from torch import fx, nn

from fxhooks.codegen.generator import HookCodeGen
from fxhooks.codegen.retracing import is_mode_fact
from fxhooks.compat import fx_internals, nn_internals
from fxhooks.errors import HookError
from fxhooks.ir import nodes
from fxhooks.ir.call_tree import CallTree
from fxhooks.ir.provenance import provenance_or_blank
from fxhooks.objects.state import walk
from fxhooks.passes import exported, module_edges, stripping
from fxhooks.passes.leaving import mode_behind, value_in_mode
from fxhooks.passes.plain_code import PlainCodeGen, write_out_augmented_assignments
from fxhooks.passes.plain_module import plain_module
from fxhooks.passes.transformed import is_bare
from fxhooks.runtime.module import TracedModule

# In Node.meta["custom"], which FX's Transformer and torch.export both copy to the nodes they make
ORIGIN = "fxhooks_origin"
_DEPTH = 4  # how far into a module's attributes to look for the results of earlier calls


def choose_leaves(graph: fx.Graph, model: nn.Module, edited: Collection[str]) -> None:
    """Edit a traced graph so that its leaves are those that a pass should see.

    Args:
        edited: the paths of modules whose nodes differ from what their own ``forward`` does.
    """
    known = provenance_or_blank(graph)
    leaves = dict(known.leaves)
    for call in graph.find_nodes(op="call_module"):
        child = model.get_submodule(call.target)
        inner = module_edges.open_traced(call, child) if isinstance(child, TracedModule) else None
        if inner is not None:
            known = known.adding(inner.assumptions.facts)
            leaves.pop(call.target, None)
            leaves.update(inner.leaves)
    branching = {fact.path for fact in known.assumptions.facts if is_mode_fact(fact)}
    around_edits = nodes.prefixes(edited)
    whole: dict[str, bool] = {}
    for span in CallTree(graph).spans:
        path = span.path
        if path is None or fx_internals.is_erased(span.start):
            continue
        module = model.get_submodule(path)
        if is_bare(module) or path in around_edits:
            continue
        reason = None
        if path in branching and not list(module.parameters()):
            reason = "it branches on its mode"
        elif _computes_weights(module):
            reason = "it computes a weight at each call"
        if reason is not None:
            whole[path] = module_edges.make_leaf(span) and whole.get(path, True)
            if whole[path]:
                leaves[path] = reason
    made = {path for path, worked in whole.items() if worked}
    known = known.keeping(lambda fact: made.isdisjoint(nodes.prefixes([fact.path])))
    fx_internals.replace_codegen(graph, HookCodeGen(dataclasses.replace(known, leaves=leaves)))


def _computes_weights(module: nn.Module) -> bool:
    hooks = getattr(module, nn_internals.PRE_HOOKS).values()
    is_parametrized = nn.utils.parametrize.is_parametrized(module)
    return is_parametrized or any(map(nn_internals.is_weight_hook, hooks))


def private_copy(reference: fx.Graph, model: nn.Module, name: str) -> fx.GraphModule:
    """A GraphModule that shares nothing with the model, for a pass to edit.

    Each node has the name of its origin in ``reference`` under ``meta["custom"][ORIGIN]``.
    """
    if _computes_weights(model):
        raise HookError(
            f"Cannot transform {name}: its root module computes a weight at each call, as after "
            "pruning. Make that permanent first, or wrap the model, as in nn.Sequential(model)."
        )
    graph, known = stripping.without_shims(reference), provenance_or_blank(reference)
    for node in reversed(graph.nodes):
        node.meta["custom"] = {**node.meta.get("custom", {}), ORIGIN: node.name}
        if mode_behind(node) is not None:  # quantization would take it for a tensor
            module_edges.replace_by(node, value_in_mode(node, model))
    write_out_augmented_assignments(graph, model)
    graph.set_codegen(PlainCodeGen(known.convention.keyword_only, copies_nodes=True))
    memo = _memo_without_hooks(model)
    for node in list(graph.nodes):
        value = node.target.value if isinstance(node.target, nodes.Constant) else None
        if isinstance(value, torch.Tensor):  # such as a global, which the model reads too
            own = copy.deepcopy(value, memo) if value.is_leaf else value.detach().clone()
            nodes.retarget(node, nodes.Constant(own))
    return plain_module(graph, model, name, known, functools.partial(_copy_members, memo))


def _copy_members(memo: dict[int, object], members: dict[str, object]) -> dict[str, object]:
    copies = {}
    for path, member in members.items():
        try:
            copies[path] = copy.deepcopy(member, memo)
        except (TypeError, RuntimeError, copy.Error) as error:
            raise HookError(
                f"A pass runs on a copy, and {path!r} cannot be copied ({error}). Take the "
                "attribute that causes this off the module, or give its class a __deepcopy__."
            ) from error
    return copies


def _memo_without_hooks(model: nn.Module) -> dict[int, object]:
    """Tells ``deepcopy`` to leave out all hooks but those by which PyTorch computes weights."""
    memo: dict[int, object] = {}
    for module in model.modules():
        for name in nn_internals.CALL_HOOK_STATE:
            table = getattr(module, name)
            if not isinstance(table, dict):
                continue
            weight_hooks = {k: v for k, v in table.items() if nn_internals.is_weight_hook(v)}
            memo[id(table)] = OrderedDict(copy.deepcopy(weight_hooks))
        # deepcopy refuses a result of autograd, such as that weight or a cached activation.
        own = [v for k, v in vars(module).items() if k not in nn_internals.MODULE_STATE]
        own += nn_internals.buffer_table(module).values()
        for value, *_ in walk(own, lambda each: not isinstance(each, nn.Module), _DEPTH):
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return memo


def origins_in(graph: fx.Graph, reference: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each node of a pass's result that still shows it, the node that it was made from."""
    by_name = {node.name: node for node in reference.nodes}
    origins = {graph.output_node(): reference.output_node()}
    parameters = {node.target: node for node in reference.find_nodes(op="placeholder")}
    for node in graph.nodes:
        origin = by_name.get(node.meta.get("custom", {}).get(ORIGIN))
        if node.op == "placeholder":
            origin = parameters.get(node.target)
        if origin is not None and node.op != "output":
            origins[node] = origin
    # A pass that drops each node's meta still calls the layers by their paths.
    taken = set(origins.values())
    old_calls = exported.calls_by_path(reference)
    for path, new in exported.calls_by_path(graph).items():
        old = old_calls.get(path, [])
        if len(new) == len(old) and taken.isdisjoint(old) and origins.keys().isdisjoint(new):
            origins.update(zip(new, old, strict=True))
    if not any(old.op == "call_module" for old in origins.values()):
        origins = exported.origins_of_layers(graph, reference) | origins
    return origins
