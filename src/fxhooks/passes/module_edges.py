"""Edits of a traced graph that change which modules are single nodes, and which have shims."""

import inspect
from typing import Any, cast

import torch
from torch import fx
from torch.fx.node import Argument

from fxhooks import shims
from fxhooks.assumptions.facts import Assumptions
from fxhooks.codegen.retracing import is_mode_fact
from fxhooks.errors import FxHooksError
from fxhooks.ir import nodes
from fxhooks.ir.call_tree import Span
from fxhooks.ir.provenance import Provenance, provenance_or_blank
from fxhooks.objects import layouts, patterns, stand_ins
from fxhooks.objects.selection import join
from fxhooks.passes import leaving, stripping
from fxhooks.passes.containers import read_part
from fxhooks.passes.correspondence import IDLE
from fxhooks.runtime.module import TracedModule

# The keys of Node.meta that hold no path, name or number of the graph that a node comes from
_PORTABLE_META = (nodes.PLUMBING, nodes.TENSOR, nodes.SOURCE, "stack_trace", "tensor_meta")


def make_leaf(span: Span) -> bool:
    """Replace the nodes of one call of a module by a call of it, and say whether that worked."""
    graph, path, enter, leave = span.start.graph, str(span.path), span.start, span.end
    if leave is None or span.is_cut:
        return False
    inside = [enter]
    while inside[-1].next is not leave:
        inside.append(inside[-1].next)
    if not {*inside, leave}.issuperset(user for node in inside for user in node.users):
        return False  # an extractor or an edit takes a value from within
    args, kwargs = cast(tuple[tuple[Argument, ...], dict[str, Argument]], enter.args[1:3])
    with graph.inserting_before(leave):
        call = graph.create_node("call_module", path, args, kwargs)
    call.meta = {k: v for k, v in leave.meta.items() if k in ("nn_module_stack", nodes.TENSOR)}
    output = leave.args[1]
    is_argument = isinstance(output, fx.Node) and nodes.is_argument(output)
    call.meta[IDLE] = is_argument and len(nodes.nodes_in((args, kwargs))) == 1
    module = cast(fx.Node, enter.args[0])
    leave.replace_all_uses_with(call)
    for node in (leave, *reversed(inside)):
        graph.erase_node(node)
    if not module.users:
        graph.erase_node(module)
    return True


def open_traced(call: fx.Node, child: TracedModule) -> Provenance | None:
    """Replace the call of a traced child, such as an extractor, by the nodes of its graph.

    Returns:
        What those nodes assume, by the parent's paths; ``None`` if the child must stay a leaf.
    """
    try:
        stripping.refuse_own_call("open", child)
        inner = leaving.leaving_graph(child, "open", for_pass=lambda graph: None)
    except FxHooksError:
        return None
    known, path = provenance_or_blank(inner), str(call.target)
    inputs = inner.find_nodes(op="placeholder", sort=True)

    def arguments() -> list[Any]:
        bound = inspect.signature(child.forward).bind(*call.args, **call.kwargs)
        bound.apply_defaults()
        return list(bound.arguments.values())

    def fits(node: fx.Node, value: Argument) -> bool:
        pattern = known.assumptions.arguments.get(str(node.target), patterns.ANYTHING)
        return pattern.matches(fx.map_arg(value, lambda _: torch.empty(0)), None)

    has_own_work = child.graph_set().hooks or stripping.runs_foreign_root_hooks(child)
    uses_root = inner.find_nodes(op="get_attr", target=nodes.ROOT_METHOD)
    if has_own_work or uses_root or not all(map(fits, inputs, arguments())):
        return None
    add_shims(call)
    copies = dict(zip(inputs, arguments(), strict=True))
    with call.graph.inserting_before(call):
        result = call.graph.graph_copy(inner, copies)
    for old in (node for node in inner.nodes if node.op not in ("placeholder", "output")):
        _move_under(path, copies[old], call)
    replace_by(call, result)
    modes = filter(is_mode_fact, known.assumptions.facts)
    facts = tuple(fact._replace(path=join(path, fact.path).rstrip(".")) for fact in modes)
    leaves = {join(path, leaf): reason for leaf, reason in known.leaves.items()}
    return Provenance(Assumptions(facts=facts), leaves=leaves)


def _move_under(path: str, node: fx.Node, call: fx.Node) -> None:
    """Turn the paths in a node of the child at ``path`` into those of the parent."""
    entered = nodes.shim_path(node)
    if entered is not None:
        node.target = stand_ins.target_for(join(path, entered))
    elif node.op in ("get_attr", "call_module"):
        node.target = join(path, str(node.target))
    elif nodes.starts_call(node):
        node.update_arg(3, join(path, str(node.args[3])))
    stack = node.meta.get("nn_module_stack", {}).items()
    inside = {join(path, key): (join(path, each), cls) for key, (each, cls) in stack}
    node.meta = {key: node.meta[key] for key in _PORTABLE_META if key in node.meta}
    node.meta["nn_module_stack"] = call.meta.get("nn_module_stack", {}) | inside


def replace_by(node: fx.Node, value: Argument) -> None:
    """Erase a node, and give its users a value instead, which need not be a node."""
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda each: value if each is node else each
        )
    node.graph.erase_node(node)


def add_shims(call: fx.Node) -> None:
    """Put shims round a call of a layer, for a graph in which the layer itself is not called."""
    graph, path = call.graph, str(call.target)
    args_layout = tuple(map(_layout, call.args)), tuple(map(_layout, call.kwargs.values()))
    is_live = all(each == layouts.LIVE for group in args_layout for each in group)
    with graph.inserting_before(call):
        given = (graph.create_node("get_attr", path), call.args, dict(call.kwargs), path)
        enter = graph.call_function(shims.enter, given if is_live else (*given, args_layout))
        call.args = tuple(read_part(enter, key, each) for key, each in enumerate(call.args))
        call.kwargs = {key: read_part(enter, key, each) for key, each in call.kwargs.items()}
    with graph.inserting_after(call):
        leave = graph.call_function(shims.leave, (enter, call))
    call.replace_all_uses_with(leave, lambda user: user is not leave)


def _layout(value: Argument) -> Argument:
    if isinstance(value, fx.Node):
        return layouts.LIVE
    if isinstance(value, tuple) and nodes.nodes_in(value):
        return tuple(map(_layout, value)), ()
    return layouts.FIXED
