"""Edits of a traced graph that change which modules are single nodes, and which have shims."""

import operator
from collections.abc import Collection, Iterable
from typing import Any

from torch import fx
from torch.fx.node import Argument

from fxhooks import shims
from fxhooks.ir import nodes
from fxhooks.ir.call_tree import Span
from fxhooks.ir.folding import REFILLS, Folding
from fxhooks.objects import layouts, stand_ins, structures
from fxhooks.objects.nesting import children
from fxhooks.objects.selection import join

IDLE = "fxhooks_idle"  # in Node.meta: the node returns its input, as dropout does in eval mode
# The keys of Node.meta that stay true when a node is copied into another module's graph
_PORTABLE_META = (nodes.PLUMBING, nodes.TENSOR, nodes.SOURCE, "stack_trace", "tensor_meta")


def replace_by(node: fx.Node, value: Argument) -> None:
    """Erase a node, and give its users a value instead, which need not be a node."""
    for user in list(node.users):
        given = user.args, user.kwargs
        user.args, user.kwargs = fx.map_arg(given, lambda each: value if each is node else each)
    node.graph.erase_node(node)


def make_leaf(span: Span) -> bool:
    """Replace the nodes of one call of a module by a call of it, and say whether that worked."""
    graph, inside = span.start.graph, [span.start]
    if span.end is None or span.is_cut:
        return False
    while inside[-1].next is not span.end:
        inside.append(inside[-1].next)
    if not {*inside, span.end}.issuperset(user for node in inside for user in node.users):
        return False  # an extractor or an edit takes a value from within
    module, output = span.start.all_input_nodes[0], nodes.returned_at(span.end)
    with graph.inserting_before(span.end):
        call = graph.create_node("call_module", str(span.path), *nodes.given_to(span.start))
    call.meta = {k: v for k, v in span.end.meta.items() if k in ("nn_module_stack", nodes.TENSOR)}
    is_argument = isinstance(output, fx.Node) and nodes.is_argument(output)
    call.meta[IDLE] = is_argument and len(nodes.nodes_in((call.args, call.kwargs))) == 1
    replace_by(span.end, call)
    for node in (*reversed(inside), module):
        if not node.users:
            graph.erase_node(node)
    return True


def add_shims(call: fx.Node) -> None:
    """Put shims round the call of a leaf.

    This is for a leaf that will not be called in the end, since a pass, ``torch.export`` or
    ``inline`` replaces it. The shims go on firing its hooks. With its call too, they would fire
    twice.
    """
    graph, path = call.graph, str(call.target)
    layout = tuple(map(_layout, call.args)), tuple(map(_layout, call.kwargs.values()))
    is_live = all(each == layouts.LIVE for group in layout for each in group)
    with graph.inserting_before(call):
        given = (graph.create_node("get_attr", path), call.args, dict(call.kwargs), path)
        enter = graph.call_function(shims.enter, given if is_live else (*given, layout))
        call.args = tuple(_read_through(enter, key, each) for key, each in enumerate(call.args))
        call.kwargs = {key: _read_through(enter, key, each) for key, each in call.kwargs.items()}
    with graph.inserting_after(call):
        leave = graph.call_function(shims.leave, (enter, call))
    call.replace_all_uses_with(leave, lambda user: user is not leave)


def _layout(value: Argument) -> Argument:
    """The layout (``objects/layouts.py``) of an argument: nodes are live, constants are fixed."""
    if isinstance(value, tuple) and nodes.nodes_in(value):
        return tuple(map(_layout, value)), ()
    return layouts.LIVE if isinstance(value, fx.Node) else layouts.FIXED


def _read_through(container: fx.Node, key: Argument, value: Any) -> Argument:
    """``value``, which is ``container[key]``, with each node in it read from the container."""
    if not nodes.nodes_in(value):
        return value
    part = nodes.add_plumbing(container.graph, operator.getitem, container, key)
    if (items := children(value)) is None:
        return part
    read = {key: _read_through(part, key, each) for key, each in items.items()}
    if isinstance(value, dict):
        return read
    return tuple(read.values()) if isinstance(value, tuple) else list(read.values())


def inline(call: fx.Node, inner: fx.Graph, arguments: Iterable[Any]) -> None:
    """Replace the call of a child by the nodes of the child's graph, with the parent's paths.

    Args:
        arguments: a value for each placeholder of ``inner``.
    """
    path, outer_stack = str(call.target), call.meta.get("nn_module_stack", {})
    copies = dict(zip(inner.find_nodes(op="placeholder"), arguments, strict=True))
    with call.graph.inserting_before(call):
        result = call.graph.graph_copy(inner, copies)
    for node in (copies[old] for old in inner.nodes if old.op not in ("placeholder", "output")):
        if (entered := nodes.shim_path(node)) is not None:
            node.target = stand_ins.target_for(join(path, entered))
        elif node.op in ("get_attr", "call_module"):
            node.target = join(path, str(node.target))
        elif nodes.starts_call(node):
            node.update_arg(3, join(path, str(node.args[3])))
        stack = node.meta.get("nn_module_stack", {}).items()
        inner_stack = {join(path, key): (join(path, each), cls) for key, (each, cls) in stack}
        node.meta = {key: node.meta[key] for key in _PORTABLE_META if key in node.meta}
        node.meta["nn_module_stack"] = outer_stack | inner_stack
    replace_by(call, result)


def spell_out_containers(graph: fx.Graph, present: Collection[fx.Node]) -> None:
    """Rewrite the nodes in ``present`` to take a container's items in place of the container.

    A traced graph passes a list through a shim whole, where other graphs only have its items::

        call = enter(join, (items,), {})        call = enter(join, (items,), {})
        y = cat(call[0])                        y = cat([call[0][0], call[0][1]])

    ``present`` has the nodes of ``graph`` that the other graph has too. A container that is not
    among them is then only there for hooks to see, like the shims that it goes through.
    """
    folding = Folding(graph)
    refilled_later: set[fx.Node] = set()

    def spell_out(node: fx.Node, value: Any) -> Argument:
        contents = folding.contents_of(value)
        if contents is None or value in present or value in refilled_later:
            if not isinstance(value, tuple | list | dict):
                return node
            contents = value, {}
        is_object = nodes.target_in(value, (structures.build,))
        reader: fx.node.Target = structures.raw_item if is_object else operator.getitem
        parts = children(contents[0])
        if not parts:
            parts, reader = contents[1], getattr
        live = [key for key, part in parts.items() if nodes.nodes_in(part)]
        return [spell_out(nodes.add_plumbing(graph, reader, node, key), parts[key]) for key in live]

    for user in reversed(list(graph.nodes)):
        if nodes.target_in(user, REFILLS):
            refilled_later.update(nodes.nodes_in(folding.resolve(user.args[0])))
        elif user in present:
            with graph.inserting_before(user):
                user.args, user.kwargs = fx.map_arg(
                    (user.args, user.kwargs), lambda node: spell_out(node, folding.resolve(node))
                )
