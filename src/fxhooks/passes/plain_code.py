"""What another tracer gets of a graph without shims: the nodes that stock FX would have made.

Stock FX computes what depends on no input once, and records ``a += b`` as an addition. Passes
expect both, so both are done to the graph before it is replayed, where they change no result.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from fxhooks.assumptions.facts import Assumptions
from fxhooks.codegen import retracing
from fxhooks.codegen.retracing import is_mode
from fxhooks.compat import dispatcher
from fxhooks.ir import effects, guards, nodes
from fxhooks.ir.memory import Memory
from fxhooks.objects import structures
from fxhooks.objects.nesting import leaves

_STORABLE = (torch.Tensor, *structures.LITERALS)  # what stock FX takes as a constant


class PlainCodeGen(retracing.FurnishingCodeGen):
    """The code generator of a stripped graph, and of the copy that a pass is given."""

    def __init__(self, keyword_only: Sequence[str], copies_nodes: bool) -> None:
        super().__init__()
        self.keyword_only = keyword_only
        self.copies_nodes = copies_nodes

    def copy_into_trace(self, gm: fx.GraphModule, inputs: list[object]) -> object:
        graph = nodes.copy_graph(gm.graph)
        write_out_augmented_assignments(graph, gm)
        return retracing.replay(gm, graph, Assumptions(), tuple(inputs), _constants(graph, gm))


def has_untraceable_nodes(graph: fx.Graph, gm: nn.Module) -> bool:
    """Whether stock FX, tracing the graph's code, would go into a node or run it once for all."""
    tracer = fx.Tracer()
    for node in graph.nodes:
        if node.op == "call_module":
            if not tracer.is_leaf_module(gm.get_submodule(node.target), node.target):
                return True
        elif is_mode(node) or node.target is retracing.has_setting:
            return True
        elif node.op in ("call_function", "call_method"):
            checks = (guards.guard, guards.keep, dispatcher.assert_true)
            has_effect = node.is_impure() or nodes.target_in(node, (setattr, delattr))
            if (has_effect and not nodes.target_in(node, checks)) or effects.is_opaque(node, gm):
                return True
    return False


def _constants(graph: fx.Graph, gm: nn.Module) -> dict[str, object]:
    """By name, the values of the nodes that use no input and no parameter.

    Unlike stock FX, this leaves out those that are random or whose value something may change.
    """
    memory = Memory(graph, gm)
    written = {group for node in graph.nodes for group in memory.written_by(node)}
    whole = nodes.whole_modules(graph)
    found: dict[str, Any] = {}
    for node in graph.nodes:
        if not is_mode(node) and memory.group(node) in written:
            continue
        if node.op == "get_attr":
            value = nodes.fetch(gm, node.target)
            is_buffer = isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter)
            is_exposed = not whole.isdisjoint(nodes.prefixes([node.target]) - {node.target})
            is_fixed = (is_buffer or isinstance(value, int | float)) and not is_exposed
            if is_mode(node) or (is_fixed and "" not in whole):
                found[node.name] = value
        elif _is_pure_call(node, gm) and all(each.name in found for each in node.all_input_nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: found[each.name])
            if node.op == "call_method":
                value = getattr(args[0], node.target)(*args[1:], **kwargs)
            else:
                value = node.target(*args, **kwargs)
            if all(isinstance(each, _STORABLE) for _, each in leaves(value)):
                found[node.name] = value
    return found


def _is_pure_call(node: fx.Node, gm: nn.Module) -> bool:
    if node.op not in ("call_function", "call_method") or node.target is retracing.has_setting:
        return False
    has_effect = node.is_impure() or effects.is_random(node) or effects.is_opaque(node, gm)
    return node.target is guards.guard or not has_effect


def write_out_augmented_assignments(graph: fx.Graph, gm: nn.Module) -> None:
    """Turn ``a += b`` into ``a + b``, which is what passes look for, where nothing can tell."""
    memory = Memory(graph, gm)
    order = {node: index for index, node in enumerate(graph.nodes)}
    # For each group of values that share memory: the last node that reads one made so far.
    last_read: dict[object, int] = {}
    unobserved = []
    for node in graph.nodes:
        group = memory.group(node)
        if effects.is_augmented_assignment(node):
            is_private = group not in memory.lasting and last_read.get(group, 0) <= order[node]
            if is_private or node.meta.get(nodes.TENSOR) is False:
                unobserved.append(node)
        last_read[group] = max([last_read.get(group, 0), *(order[user] for user in node.users)])
    for node in unobserved:
        nodes.retarget(node, effects.IN_PLACE_OPERATORS[node.target])
