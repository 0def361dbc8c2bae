"""Node hooks on a GraphModule that is not a traced module, where they are nodes of its graph.

A hook on a value is a ``NodeHook`` node next to that value's node. A part of an attention has no
node, so a hook on one replaces the attention's node by a ``Watched`` node. That hides the node's
name from the resolver, so names are resolved, and graphs edited, inside ``unwatched``.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch import fx

from fxhooks.codegen.generator import make_savable
from fxhooks.compat import fx_internals
from fxhooks.eager.hook import Hook, lone_node
from fxhooks.eager.parts import watching
from fxhooks.errors import HookError
from fxhooks.ir import attention, nodes
from fxhooks.ir.sites import Site
from fxhooks.runtime import insertion
from fxhooks.runtime.module import TracedModule


def held_graphs(gm: fx.GraphModule) -> list[fx.Graph]:
    """The graph of ``gm``, and any other that it holds: torchvision's has one for each mode."""
    others = (each for each in vars(gm).values() if isinstance(each, fx.Graph))
    return list(dict.fromkeys([gm.graph, *others]))


def insert(gm: fx.GraphModule, hooks: list[Hook]) -> Callable[[fx.GraphModule], None]:
    """Put the hooks into each graph of ``gm``. Returns the function that takes them out."""
    targets: list[object] = []
    with unwatched(gm) as watched:
        found = [(hook, hook.site.locate(graph)) for hook in hooks for graph in held_graphs(gm)]
        for hook in hooks:
            if not hook.optional and not any(node for each, node in found if each is hook):
                raise HookError(
                    f"{hook.site.name!r} has no node in this {type(gm).__name__}. Hook it on the "
                    "traced module itself."
                )
        for hook, node in found:
            if node is not None and hook.site.inner is not None:
                watched.setdefault(node, []).append(hook)
            elif node is not None:
                node.meta[nodes.FULL_NAME] = hook.site.name
                put = insertion.put_before if hook.before else insertion.put_after
                targets.append(put(node, hook.function, hook.with_kwargs).target)
    # Our saved format has no place for the pytrees of an exported program.
    if not hasattr(fx_internals.codegen_of(gm.graph), "pytree_info"):
        make_savable(gm)
    gm.recompile()
    return functools.partial(_remove, hooks, targets)


def hooks_in(gm: fx.GraphModule) -> list[tuple[Hook, Callable[[], None]]]:
    """The hooks in the graph that ``gm`` runs, each with a function that takes it out."""
    found: list[tuple[Hook, Callable[[], None]]] = []
    for node in gm.graph.nodes:
        target = node.target
        if isinstance(target, Watched):
            found += [(each, functools.partial(_remove, [each], [], gm)) for each in target.hooks]
        elif isinstance(target, nodes.NodeHook):
            site = Site(target.name)
            hook = Hook(site, target.hook, len(node.args) == 1, with_kwargs=target.with_kwargs)
            found.append((hook, functools.partial(_remove, [], [target], gm)))
    return found


def _remove(hooks: list[Hook], targets: list[object], gm: fx.GraphModule) -> None:
    inserted = set(map(id, targets))
    with unwatched(gm) as watched:
        for node, held in watched.items():
            watched[node] = [hook for hook in held if hook not in hooks]
        for graph in held_graphs(gm):
            for node in [each for each in graph.nodes if id(each.target) in inserted]:
                insertion.take_out(node)
    gm.recompile()


class Watched:
    """The target of a node that runs another node's call, and shows hooks its attention's parts.

    The node's first argument is the leaf that is called, or ``None``.
    """

    __name__ = "watched"

    def __init__(self, node: fx.Node, hooks: list[Hook]) -> None:
        self.op, self.target, self.hooks = node.op, node.target, hooks

    def __call__(self, leaf: Any, /, *args: object, **kwargs: object) -> object:
        visits = []  # the hooks for the case that the node itself is the attention
        with contextlib.ExitStack() as stack:
            for hook in self.hooks:
                inner, node = hook.site.inner, lone_node(hook.site.name, self.op, self.target)
                assert inner is not None
                visit = nodes.NodeHook(hook.function, node, hook.with_kwargs).on_part
                if leaf is None or inner.layer is None:
                    visits.append((inner.part, visit))
                else:
                    layer = leaf.get_submodule(inner.layer[len(str(self.target)) + 1 :])
                    stack.enter_context(watching(layer, inner.part, visit, last=False))
            stack.enter_context(attention.catching(visits) if visits else contextlib.nullcontext())
            if self.op == "call_method":
                return getattr(args[0], str(self.target))(*args[1:], **kwargs)
            return (leaf if isinstance(self.target, str) else self.target)(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        raise HookError(
            f"Remove the hook on {self.hooks[0].site.name!r} before you save this graph."
        )


@contextlib.contextmanager
def unwatched(gm: fx.GraphModule) -> Iterator[dict[fx.Node, list[Hook]]]:
    """Inside this block, each ``Watched`` node is the plain call again, so that names lead to it.

    Yields:
        The hooks on parts, by that call. The caller may edit this: at the end of the block, each
        call that has hooks in it is watched.
    """
    graphs = [] if isinstance(gm, TracedModule) else held_graphs(gm)
    found = [node for graph in graphs for node in graph.nodes if isinstance(node.target, Watched)]
    watched: dict[fx.Node, list[Hook]] = {}
    for node in found:
        target, leaf = cast(Watched, node.target), node.args[0]
        watched[_replace(node, target.op, target.target, node.args[1:])] = target.hooks
        if isinstance(leaf, fx.Node):
            leaf.graph.erase_node(leaf)
    try:
        yield watched
    finally:
        for node, hooks in (each for each in watched.items() if each[1]):
            with node.graph.inserting_before(node):
                is_leaf = node.op == "call_module"
                leaf = node.graph.create_node("get_attr", node.target) if is_leaf else None
            _replace(node, "call_function", Watched(node, hooks), (leaf, *node.args))


def _replace(node: fx.Node, op: str, target: fx.node.Target, args: tuple[Any, ...]) -> fx.Node:
    """Replace a node and keep its name, by which hooks find it."""
    new = nodes.retarget(node, target, args, op)
    new.name = node.name
    return new
