"""The module that a pass is given: a plain copy of a traced module, with no shims and no hooks."""

import copy
import dataclasses
import functools
import inspect
from collections import OrderedDict
from collections.abc import Collection
from typing import Any

import torch
from torch import fx, nn

from fxhooks.codegen.generator import HookCodeGen
from fxhooks.codegen.retracing import is_mode_fact
from fxhooks.compat import fx_internals, nn_internals
from fxhooks.errors import FxHooksError, HookError
from fxhooks.ir import nodes, shim_edits
from fxhooks.ir.call_tree import CallTree
from fxhooks.ir.folding import without_shims
from fxhooks.ir.provenance import Provenance, provenance_or_blank
from fxhooks.objects import patterns
from fxhooks.objects.selection import join
from fxhooks.objects.state import walk
from fxhooks.passes import leaving, origins, plain_code, stripping
from fxhooks.passes.plain_module import plain_module
from fxhooks.passes.transformed import is_container
from fxhooks.runtime.module import TracedModule

_DEPTH = 4  # how far into a module's attributes to look for the results of earlier calls


def choose_leaves(graph: fx.Graph, model: nn.Module, edited: Collection[str]) -> None:
    """Edit a traced graph so that its leaves are those that a pass should see.

    A child that is itself a traced module is inlined. A module that computes a weight at each call,
    or has no parameters and branches on its mode, becomes a leaf, so that it goes on doing so.

    Args:
        edited: the paths of modules whose nodes differ from what their own ``forward`` does.
    """
    known = provenance_or_blank(graph)
    leaves = dict(known.leaves)
    for call in graph.find_nodes(op="call_module"):
        path, child = call.target, model.get_submodule(call.target)
        if isinstance(child, TracedModule) and (inner := _open_traced(call, child)):
            modes = filter(is_mode_fact, inner.assumptions.facts)
            known = known.adding(f._replace(path=join(path, f.path).rstrip(".")) for f in modes)
            leaves.pop(path, None)
            leaves.update((join(path, leaf), reason) for leaf, reason in inner.leaves.items())
    branching = {fact.path for fact in known.assumptions.facts if is_mode_fact(fact)}
    around_edits = nodes.prefixes(edited)
    whole: dict[str, bool] = {}  # by path: whether each of its calls has become one node
    for span in CallTree(graph).spans:
        path = span.path
        if path is None or path in around_edits or fx_internals.is_erased(span.start):
            continue
        module = model.get_submodule(path)
        branches = path in branching and not list(module.parameters())
        if (branches or _computes_weights(module)) and not is_container(module):
            whole[path] = shim_edits.make_leaf(span) and whole.get(path, True)
            if whole[path]:
                habit = "branches on its mode" if branches else "computes a weight at each call"
                leaves[path] = f"it {habit}"
    if made := {path for path, worked in whole.items() if worked}:
        known = known.keeping(lambda fact: made.isdisjoint(nodes.prefixes([fact.path])))
    fx_internals.replace_codegen(graph, HookCodeGen(dataclasses.replace(known, leaves=leaves)))


def _open_traced(call: fx.Node, child: TracedModule) -> Provenance | None:
    """Replace the call of a traced child, such as an extractor, by the nodes of its graph.

    Returns:
        The provenance of that graph; ``None`` if the child must stay a leaf.
    """
    try:
        stripping.refuse_own_call("open", child)
        # Any `for_pass` has the child traced through the leaves that it only keeps for hooks.
        inner = leaving.leaving_graph(child, "open", for_pass=lambda graph: None)
    except FxHooksError:
        return None
    known = provenance_or_blank(inner)

    def arguments() -> list[Any]:
        bound = inspect.signature(child.forward).bind(*call.args, **call.kwargs)
        bound.apply_defaults()
        return list(bound.arguments.values())

    has_own_work = child.graph_set().hooks or stripping.runs_foreign_root_hooks(child)
    if has_own_work or any(map(nodes.leads_to_root, inner.nodes)):
        return None
    examples = fx.map_arg(arguments(), lambda _: torch.empty(0))
    for node, value in zip(inner.find_nodes(op="placeholder"), examples, strict=True):
        if not known.assumptions.arguments.get(node.target, patterns.ANYTHING).matches(value, None):
            return None
    shim_edits.add_shims(call)
    shim_edits.inline(call, inner, arguments())  # bound again: they now come out of the shim
    return known


def _computes_weights(module: nn.Module) -> bool:
    """Whether a module makes a weight anew at each call, as under pruning or ``weight_norm``."""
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
    graph, known = without_shims(reference), provenance_or_blank(reference)
    memo = _memo_without_hooks(model)
    for node in reversed(list(graph.nodes)):
        node.meta["custom"] = {**node.meta.get("custom", {}), origins.ORIGIN: node.name}
        value = node.target.value if isinstance(node.target, nodes.Constant) else None
        if leaving.mode_behind(node):  # quantization would take it for a tensor
            shim_edits.replace_by(node, leaving.value_in_mode(node, model))
        elif isinstance(value, torch.Tensor):  # such as a global, which the model reads too
            own = copy.deepcopy(value, memo) if value.is_leaf else value.detach().clone()
            nodes.retarget(node, nodes.Constant(own))
    plain_code.write_out_augmented_assignments(graph, model)
    graph.set_codegen(plain_code.PlainCodeGen(known.convention.keyword_only, copies_nodes=True))
    return plain_module(graph, model, name, known, functools.partial(_copy_member, memo))


def _copy_member(memo: dict[int, object], path: str, member: object) -> object:
    try:
        return copy.deepcopy(member, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise HookError(
            f"A pass runs on a copy, and {path!r} cannot be copied ({error}). Take the attribute "
            "that causes this off the module, or give its class a __deepcopy__."
        ) from error


def _memo_without_hooks(model: nn.Module) -> dict[int, object]:
    """Tells ``deepcopy`` to leave out all hooks but those by which PyTorch computes weights."""
    memo: dict[int, object] = {}
    for module in model.modules():
        tables = (getattr(module, name) for name in nn_internals.CALL_HOOK_STATE)
        for table in (each for each in tables if isinstance(each, dict)):
            weight_hooks = {k: v for k, v in table.items() if nn_internals.is_weight_hook(v)}
            memo[id(table)] = OrderedDict(weight_hooks and copy.deepcopy(weight_hooks))
        # deepcopy refuses a result of autograd, such as that weight or a cached activation.
        own = [v for k, v in vars(module).items() if k not in nn_internals.MODULE_STATE]
        own += nn_internals.buffer_table(module).values()
        for value, *_ in walk(own, lambda each: not isinstance(each, nn.Module), _DEPTH):
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return memo
