"""What another tracer gets of a graph without shims: the nodes that stock FX would have made.

Stock FX computes what depends on no input once, and records ``a += b`` as an addition. Passes
expect both, so both are done to the graph before it is replayed, where they change no result.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from fxhooks.codegen import retracing
from fxhooks.compat import dispatcher
from fxhooks.ir import effects, guards, nodes
from fxhooks.ir.memory import Memory
from fxhooks.objects import structures
from fxhooks.objects.nesting import leaves

_CHECKS = (guards.guard, guards.keep, dispatcher.assert_true)
_STORABLE = (torch.Tensor, *structures.LITERALS)  # what stock FX takes as a constant


class PlainCodeGen(retracing.FurnishingCodeGen):
    """The code generator of a stripped graph, and of the copy that a pass is given."""

    def __init__(self, keyword_only: Sequence[str], copies_nodes: bool) -> None:
        super().__init__()
        self.keyword_only = keyword_only
        self.copies_nodes = copies_nodes

    def simplify(self, graph: fx.Graph, gm: nn.Module) -> dict[str, object]:
        """Edit the graph to look as stock FX's would, and return its constants by node name."""
        write_out_augmented_assignments(graph, gm)
        return _constants(graph, gm)


def has_untraceable_nodes(graph: fx.Graph, gm: nn.Module) -> bool:
    """Whether stock FX, tracing the graph's code, would go into a node or run it once for all."""
    is_leaf = fx.Tracer().is_leaf_module

    def is_untraceable(node: Any) -> bool:
        if node.op == "call_module":
            return not is_leaf(gm.get_submodule(node.target), node.target)
        if not node.op.startswith("call_"):
            return retracing.is_mode(node)
        has_effect = node.is_impure() and not nodes.target_in(node, _CHECKS)
        is_hidden = nodes.target_in(node, (setattr, delattr, retracing.has_setting))
        return has_effect or is_hidden or effects.is_opaque(node, gm)

    return any(map(is_untraceable, graph.nodes))


def _constants(graph: fx.Graph, gm: nn.Module) -> dict[str, object]:
    """By name, the values of the nodes that use no input and no parameter.

    Unlike stock FX, this leaves out those that are random or whose value something may change.
    """
    memory = Memory(graph, gm)
    written = {group for node in graph.nodes for group in memory.written_by(node)}
    whole, interpreter = nodes.whole_modules(graph), fx.Interpreter(gm, False)
    found: dict[str, Any] = {}
    for node in graph.nodes:
        if retracing.is_mode(node):
            found[node.name] = nodes.fetch(gm, node.target)
        elif memory.group(node) in written:
            continue
        elif node.op == "get_attr":
            value = nodes.fetch(gm, node.target)
            is_exposed = not whole.isdisjoint({"", *nodes.prefixes([node.target])} - {node.target})
            is_plain = isinstance(value, torch.Tensor | int | float)
            if is_plain and not isinstance(value, nn.Parameter) and not is_exposed:
                found[node.name] = value
        elif _is_pure_call(node, gm) and all(each.name in found for each in node.all_input_nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: found[each.name])
            value = getattr(interpreter, node.op)(node.target, args, kwargs)
            if all(isinstance(each, _STORABLE) for _, each in leaves(value)):
                found[node.name] = value
    return found


def _is_pure_call(node: fx.Node, gm: nn.Module) -> bool:
    if node.op not in ("call_function", "call_method") or node.target is retracing.has_setting:
        return False
    has_effect = node.is_impure() or effects.is_random(node) or effects.is_opaque(node, gm)
    return node.target is guards.guard or not has_effect


def write_out_augmented_assignments(graph: fx.Graph, gm: nn.Module) -> None:
    """Turn ``a += b`` into ``a + b``, which is what passes look for, where no result changes.

    That holds if ``a`` is a number, or a tensor of this call whose memory no later node reads,
    other than through the sum.
    """
    if not any(map(effects.is_augmented_assignment, graph.nodes)):
        return
    memory, unobserved = Memory(graph, gm), []
    # For each group of values that share memory: the last node that reads one made so far.
    last_read: dict[object, fx.Node] = {}
    for node in graph.nodes:
        last = last_read.get(group := memory.group(node), node)
        is_private = group not in memory.lasting and last <= node
        is_number = node.meta.get(nodes.TENSOR) is False
        if (is_private or is_number) and effects.is_augmented_assignment(node):
            unobserved.append(node)
        last_read[group] = max([last, *node.users])
    for node in unobserved:
        nodes.retarget(node, effects.IN_PLACE_OPERATORS[node.target])
