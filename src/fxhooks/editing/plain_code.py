"""The code of a graph without shims, and what another tracer makes of it.

Passes such as ``fuse`` and ``prepare_fx`` trace their input again. That would go into the leaves,
which they cannot trace, and lose what each node knows about itself. So the generated ``forward``
can start by looking for proxies, and then copies its nodes into that trace instead of running.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import fx, nn
from torch.fx.node import Argument

from fxhooks import torch_private
from fxhooks.graph import effects
from fxhooks.graph.memory import Memory
from fxhooks.nesting import leaves
from fxhooks.runtime import guards, nodes, retracing, structures
from fxhooks.runtime.code.exporting import in_order_of_placeholders
from fxhooks.runtime.code.generator import make_savable

_STORABLE = (torch.Tensor, *structures.LITERALS)  # what stock FX takes as a constant


class PlainCodeGen(torch_private.WatchfulCodeGen):
    """Stock code, with two additions.

    Args:
        keyword_only: the parameters that come after a ``*``.
        copies_nodes: whether another tracer is given the nodes as they are.
    """

    def __init__(self, keyword_only: Sequence[str], copies_nodes: bool) -> None:
        super().__init__()
        self.keyword_only = keyword_only
        self.copies_nodes = copies_nodes

    def before_writing(self, graph: fx.Graph) -> None:
        gm = graph.owning_module
        if gm is not None and has_untraceable_nodes(graph, gm):  # stock FX loads by tracing again
            make_savable(gm)

    def process_inputs(self, *args: object) -> tuple[object, ...]:
        return in_order_of_placeholders(args, inspect.currentframe())

    def gen_fn_def(self, free_vars: list[str], *args: Any, **kwargs: Any) -> str:
        names = [each.replace(":", " ").split()[0] for each in free_vars]
        starts = [index for index, name in enumerate(names) if name in self.keyword_only]
        if starts and not any(name.count("*") == 1 for name in names):
            free_vars.insert(starts[0], "*")
        header = super().gen_fn_def(free_vars, *args, **kwargs)
        inputs = [name.lstrip("*") for name in names if name != "self"]
        if not (self.copies_nodes and inputs):
            return header
        # TorchScript skips these lines. So do to_folder and pickle, whose module has no graph.
        has_proxy = " or ".join(f"isinstance({name}, torch.fx.Proxy)" for name in inputs)
        is_tracing, codegen = torch_private.source_for_retracing()
        return (
            f"{header}\n"
            "    if not torch.jit.is_scripting():\n"
            f"        if {is_tracing} and ({has_proxy}) and hasattr(self, 'graph'):\n"
            f"            return {codegen}.copy_into_trace(self, [{', '.join(inputs)}])"
        )

    def copy_into_trace(self, gm: fx.GraphModule, inputs: list[object]) -> object:
        """Add the nodes of ``gm`` to the trace that has called it, and return its result."""
        tracer = next(each.tracer for each in inputs if isinstance(each, fx.Proxy))
        assert isinstance(tracer, fx.Tracer)
        if gm is tracer.root:  # the next pass may trace the new graph in its turn
            tracer.graph.set_codegen(copy.copy(self))
            _detach_leaves(gm, tracer)
        graph = copy.deepcopy(gm.graph)
        write_out_augmented_assignments(graph, gm)
        constant = _constant_nodes(graph, gm)
        values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            if node in constant and constant.issuperset(node.all_input_nodes):
                values[node] = _evaluate(node, gm, values)
                if all(isinstance(each, _STORABLE) for _, each in leaves(values[node])):
                    continue
            constant.discard(node)
            values[node] = _record(node, gm, tracer, values)
        return _with_values(graph.output_node().args[0], values.__getitem__)


def has_untraceable_nodes(graph: fx.Graph, gm: nn.Module) -> bool:
    """Whether stock FX, tracing the graph's code, would go into a node or run it once for all."""
    for node in graph.nodes:
        if node.op not in ("call_function", "call_method"):
            continue
        is_check = nodes.target_in(node, (guards.guard, guards.keep, torch_private.assert_true))
        has_effect = node.is_impure() or nodes.target_in(node, (setattr, delattr))
        if (has_effect and not is_check) or effects.is_opaque(node, gm):
            return True
    return False


def _detach_leaves(gm: fx.GraphModule, tracer: fx.Tracer) -> None:
    """A pass may replace the children of a leaf, which must not happen in the user's model."""
    for path in {node.target for node in gm.graph.find_nodes(op="call_module")}:
        leaf = gm.get_submodule(path)
        if torch_private.child_table(leaf) and not tracer.is_leaf_module(leaf, path):
            owner, _, name = path.rpartition(".")
            own = retracing.leaf_for_pass(leaf, retracing.is_for_quantization(tracer))
            setattr(gm.get_submodule(owner), name, own)


def _with_values(arguments: object, value_of: Callable[[fx.Node], object]) -> Any:
    return fx.map_arg(cast(Argument, arguments), cast(Callable[[fx.Node], Argument], value_of))


def _constant_nodes(graph: fx.Graph, gm: nn.Module) -> set[fx.Node]:
    """The nodes that stock FX computes once, as they use no input and no parameter.

    Unlike stock FX, this leaves out those that are random or whose value something may change.
    """
    memory = Memory(graph, gm)
    written = {group for node in graph.nodes for group in memory.written_by(node)}
    whole = nodes.whole_modules(graph)
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op == "get_attr":
            value = nodes.fetch(gm, node.target)
            is_buffer = isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter)
            is_exposed = any(nodes.is_within(node.target, each) for each in whole - {node.target})
            is_fixed = is_buffer or isinstance(value, int | float)
            is_constant = is_mode(node) or (is_fixed and not is_exposed)
        elif node.op in ("call_function", "call_method"):
            has_effect = node.is_impure() or effects.is_random(node) or effects.is_opaque(node, gm)
            is_pure = node.target is guards.guard or not has_effect
            is_constant = is_pure and found.issuperset(node.all_input_nodes)
        else:
            is_constant = False
        if is_constant and (is_mode(node) or memory.group(node) not in written):
            found.add(node)
    return found


def is_mode(node: object) -> bool:
    """Whether this node reads a module's ``training``."""
    if not isinstance(node, fx.Node) or node.op != "get_attr":
        return False
    return str(node.target).rpartition(".")[2] == "training"


def _evaluate(node: fx.Node, gm: nn.Module, values: dict[fx.Node, object]) -> object:
    args, kwargs = _with_values((node.args, node.kwargs), values.__getitem__)
    if node.op == "get_attr":
        return nodes.fetch(gm, str(node.target))
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _record(
    node: fx.Node, gm: nn.Module, tracer: fx.Tracer, values: dict[fx.Node, object]
) -> fx.Proxy:
    args, kwargs = _with_values((node.args, node.kwargs), lambda n: tracer.create_arg(values[n]))
    target = node.target
    if gm is not tracer.root and node.op in ("get_attr", "call_module"):
        target = f"{tracer.path_of_module(gm)}.{target}"
    new = tracer.create_node(node.op, target, args, kwargs, node.name)
    retracing.mark_wrapped(new)
    if gm is tracer.root:
        new.meta.update(node.meta)
        # Quantization finds a node's settings by the path and the class of its module.
        for scope in node.meta.get("nn_module_stack", {}).values():
            tracer.node_name_to_scope[new.name] = scope
    return tracer.proxy(new)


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
