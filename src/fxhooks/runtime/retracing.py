"""Handing a graph to code that knows nothing of the entry check, such as another tracer."""

import dataclasses
import operator
from typing import Any

from torch import fx, nn

from fxhooks import torch_private
from fxhooks.nesting import leaves
from fxhooks.runtime import guards, nodes
from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.assumptions.facts import Assumptions, Fact, describe_argument
from fxhooks.runtime.copies import shallow_copy, with_own_containers
from fxhooks.runtime.structures import LITERALS
from fxhooks.runtime.view import stand_ins
from fxhooks.selection import join

_SHIELDED = "_fxhooks_shielded"


def add_entry_guards(graph: fx.Graph, assumptions: Assumptions) -> None:
    """Turn the assumptions on flags, numbers and modes into guard nodes."""
    inputs = {node.target: node for node in graph.nodes if node.op == "placeholder"}
    first = next(node for node in graph.nodes if node.op != "placeholder")

    def require(node: fx.Node, expected: Any, assumption: str) -> None:
        if expected is None:
            condition = graph.call_function(guards.is_none, (node,))
        else:
            condition = graph.call_function(operator.eq, (node, expected))
        condition.meta[nodes.PLUMBING] = True
        message = f"This graph was traced on the assumption that {assumption}. Trace again."
        graph.call_function(guards.guard, (condition, message))

    with graph.inserting_before(first):
        for name, pattern in assumptions.arguments.items():
            if (
                name in inputs
                and isinstance(pattern, patterns.Equal)
                and type(pattern.value) in LITERALS
            ):
                require(inputs[name], pattern.value, describe_argument(name, pattern))
        for fact in assumptions.facts:
            if fact.name == "training" and isinstance(fact.pattern, patterns.Equal):
                target = join(fact.path, "training")
                require(graph.create_node("get_attr", target), fact.pattern.value, str(fact))


def mark_wrapped(node: fx.Node) -> None:
    """Have stock code generation declare a function opaque, so that it survives a retrace."""
    module = str(getattr(node.target, "__module__", ""))
    is_traceable = module.partition(".")[0] in ("torch", "_operator", "None")
    if node.op == "call_function" and not is_traceable and node.target not in (getattr, list, dict):
        node.meta["is_wrapped"] = True


def has_proxies(values: tuple[object, ...]) -> bool:
    return any(isinstance(each, fx.Proxy) for _, each in leaves(values))


def is_for_quantization(tracer: fx.Tracer) -> bool:
    return hasattr(tracer, "skipped_module_classes")


def leaf_for_pass(leaf: nn.Module, is_quantization: bool) -> nn.Module:
    """A copy of a leaf, in which a pass can replace layers without changing the user's model."""
    return _kept_in_floats(leaf) if is_quantization else with_own_containers(leaf)


def _kept_in_floats(module: nn.Module) -> nn.Module:
    """A shallow copy that FX quantization leaves alone, as it does a non-traceable module.

    Otherwise it gives the layers in there fake quantizers for training, and never converts them.
    """
    result = shallow_copy(module)
    vars(result)["qconfig"] = None
    children = torch_private.child_table(result)
    children.update({k: _kept_in_floats(v) for k, v in children.items() if v is not None})
    return result


class FurnishingCodeGen(torch_private.WatchfulCodeGen):
    """Stock code, for a graph with stand-ins. Its GraphModules take hooks at the usual paths.

    Attributes:
        in_floats: the paths of leaves that FX quantization would have traced through.
    """

    in_floats: frozenset[str] = frozenset()

    def before_writing(self, graph: fx.Graph) -> None:
        if graph.owning_module is not None:
            stand_ins.furnish(graph.owning_module)
            _shield_leaves(graph.owning_module, graph, self.in_floats)


def _shield_leaves(gm: nn.Module, graph: fx.Graph, in_floats: frozenset[str]) -> None:
    """Copy the leaves that stock FX would have dissolved, since a pass may swap layers in them."""
    for node in graph.find_nodes(op="call_module"):
        above, _, name = node.target.rpartition(".")
        owner, leaf = patterns.find_module(gm, above), patterns.find_module(gm, node.target)
        is_husk = owner is gm or type(owner) in (nn.Module, stand_ins.StandIn)
        has_children = leaf is not None and torch_private.child_table(leaf)
        if not (is_husk and has_children) or isinstance(leaf, fx.GraphModule):
            continue
        if _SHIELDED not in vars(leaf) and not fx.Tracer().is_leaf_module(leaf, node.target):
            copy = leaf_for_pass(leaf, node.target in in_floats)
            vars(copy)[_SHIELDED] = True
            torch_private.child_table(owner)[name] = copy


def _note_float_leaves(gm: nn.Module, graph: fx.Graph, tracer: fx.Tracer, prefix: str) -> None:
    """The quantizer's own leaves, such as its custom modules, keep the settings given to them."""
    codegen = torch_private.codegen_of(tracer.graph)
    if isinstance(codegen, FurnishingCodeGen) and is_for_quantization(tracer):
        for node in graph.find_nodes(op="call_module"):
            if not tracer.is_leaf_module(gm.get_submodule(node.target), prefix + node.target):
                codegen.in_floats |= {prefix + node.target}


def _is_mode(node: fx.Node) -> bool:
    return str(node.target).rpartition(".")[2] == "training"


def replay(
    gm: nn.Module, graph: fx.Graph, assumptions: Assumptions, values: tuple[object, ...]
) -> object:
    """Copy a graph, shims included, into the trace that has called it with proxies."""
    tracer: Any = next(each.tracer for _, each in leaves(values) if isinstance(each, fx.Proxy))
    if type(torch_private.codegen_of(tracer.graph)) is fx.CodeGen:
        tracer.graph.set_codegen(FurnishingCodeGen())
    graph = nodes.copy_graph(graph)
    # Stock FX takes a mode as a constant, and quantization would observe one that is a node.
    modes = [node for node in graph.find_nodes(op="get_attr") if _is_mode(node)]
    current = {node: nodes.fetch(gm, node.target) for node in modes}
    fixed = [
        Fact(n.target.rpartition(".")[0], "training", patterns.Equal(v)) for n, v in current.items()
    ]
    facts = tuple(dict.fromkeys([*fixed, *(f for f in assumptions.facts if f.name == "training")]))
    add_entry_guards(graph, dataclasses.replace(assumptions, facts=facts))
    prefix = "" if gm is tracer.root else f"{tracer.path_of_module(gm)}."
    _note_float_leaves(gm, graph, tracer, prefix)
    arguments = iter(values)
    env: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        if node.op == "placeholder":
            env[node] = next(arguments)
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), env.__getitem__)
        if node.op == "output":
            return args[0]
        if node in current:
            env[node] = current[node]
            continue
        target = prefix + node.target if node.op in ("get_attr", "call_module") else node.target
        env[node] = tracer.create_proxy(node.op, target, args, kwargs)
        mark_wrapped(env[node].node)
    return None
