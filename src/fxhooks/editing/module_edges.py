"""Edits of a traced graph that change which modules are single nodes, and which have shims."""

from collections.abc import Iterable
from typing import cast

from torch import fx, nn
from torch.fx.node import Argument

from fxhooks.editing.containers import read_part
from fxhooks.editing.correspondence import IDLE
from fxhooks.errors import TraceError
from fxhooks.runtime import layouts, nodes, shims
from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.code.generator import provenance_or_blank
from fxhooks.runtime.provenance import Provenance
from fxhooks.tracing.tracer import HookTracer


def make_leaf(enter: fx.Node) -> bool:
    """Replace the nodes of one call of a module by a call of it, and say whether that worked."""
    graph, path = enter.graph, str(nodes.entered_path(enter))
    leave = next((user for user in enter.users if user.target is shims.leave), None)
    if leave is None:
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


def open_leaf(call: fx.Node, model: nn.Module, leaves: Iterable[str]) -> Provenance | None:
    """Replace a call of a leaf by its trace, and return what that assumes, if it can be traced."""
    graph = fx.Graph()
    inputs = {each: graph.placeholder(f"x{i}") for i, each in enumerate(call.all_input_nodes)}
    graph.output(graph.node_copy(call, inputs.__getitem__))
    caller = fx.GraphModule({str(call.target): model.get_submodule(str(call.target))}, graph)
    inside = [path for path in leaves if nodes.is_within(path, str(call.target))]
    try:
        inner = HookTracer(hooked="inline", leaf_modules=inside).trace(caller)
    except TraceError:
        return None
    known = provenance_or_blank(inner)
    assumed = known.assumptions.arguments.values()
    if call.target in known.leaves or any(isinstance(each, patterns.Equal) for each in assumed):
        return None
    copies = dict(zip(inner.find_nodes(op="placeholder"), inputs, strict=True))
    with call.graph.inserting_before(call):
        result = call.graph.graph_copy(inner, copies)
    around = {k: v for k, v in call.meta.get("nn_module_stack", {}).items() if v[0] != call.target}
    for old, new in copies.items():
        if old.op != "placeholder":
            new.meta["nn_module_stack"] = around | new.meta.get("nn_module_stack", {})
            if nodes.NAME in new.meta and nodes.NAME in call.meta:  # it goes where the leaf was
                new.meta[nodes.NAME] = call.meta[nodes.NAME][0], new.meta[nodes.NAME][1]
    replace_by(call, result)
    return known.keeping(lambda fact: nodes.is_within(fact.path, str(call.target)))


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
