"""Taking out of a stripped graph what a reader or a deployment has no use for."""

import operator

from torch import fx, nn

from fxhooks.ir import effects, guards, nodes
from fxhooks.ir.memory import Memory


def remove_guards(graph: fx.Graph) -> None:
    """Erase the guards, and the lines of source that say where on this machine the model is."""
    for node in list(graph.nodes):
        node.meta.pop("stack_trace", None)
        node.meta.pop(nodes.SOURCE, None)
        if nodes.target_in(node, (guards.guard, guards.check, guards.keep)):
            graph.erase_node(node)


def remove_noise(graph: fx.Graph, model: nn.Module) -> None:
    """Read each size once, and erase what is dead."""
    _merge_sizes(graph, model)
    for node in reversed(graph.nodes):
        if not node.users and not _has_effect(node, model):
            graph.erase_node(node)


def _merge_sizes(graph: fx.Graph, model: nn.Module) -> None:
    """Common subexpression elimination, for the sizes of tensors and all that follows from them."""
    memory = Memory(graph, model)
    last_write: dict[object, fx.Node] = {}  # a write such as unsqueeze_ changes a size
    first: dict[str, fx.Node] = {}
    sizes: set[fx.Node] = set()
    for node in list(graph.nodes):
        inputs = node.all_input_nodes
        last_write.update(dict.fromkeys(memory.written_by(node), node))
        follows_sizes = bool(inputs) and sizes.issuperset(inputs) and _is_arithmetic(node)
        if effects.reads_size(node) or follows_sizes:
            writes = [last_write.get(memory.group(each)) for each in inputs if each not in sizes]
            twin = first.setdefault(repr((node.target, node.args, node.kwargs, writes)), node)
            sizes.add(twin)
            if twin is not node:
                node.replace_all_uses_with(twin)
                graph.erase_node(node)


def _is_arithmetic(node: fx.Node) -> bool:
    """Whether a node that is given sizes gives an immutable value, or only checks them."""
    if any(isinstance(each, list) for each in node.args) or effects.is_augmented_assignment(node):
        return False
    is_operator = getattr(node.target, "__module__", None) == operator.add.__module__
    return is_operator or nodes.target_in(node, (guards.guard, guards.negation))


def _has_effect(node: fx.Node, model: nn.Module) -> bool:
    """A layer counts, since it may have hooks. So does a random number, for those after it."""
    if node.op == "call_module" or node.is_impure() or isinstance(node.target, nodes.NodeHook):
        return True
    if node.meta.get(nodes.PLUMBING) and not effects.must_run(node):
        return False
    is_hidden = effects.is_opaque(node, model) or effects.is_random(node)
    return is_hidden or effects.must_run(node) or bool(effects.written_by(node, model))
