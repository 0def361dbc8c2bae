"""What happens when ordinary Python calls a module that has node hooks or edits inside it."""

import dataclasses
import functools
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from torch import fx, nn

from fxhooks.errors import HookError, TraceError, UnreachableHookWarning
from fxhooks.runtime import nodes, shims
from fxhooks.runtime.code.generator import provenance_or_blank
from fxhooks.runtime.hooks.routing import Route, call_unrouted
from fxhooks.runtime.hooks.table import Arguments, AtNode, Hook

Forward = Callable[..., object]
Ends = Callable[[fx.Graph], dict[str, list[fx.Node]]]  # `ends_of_calls`, with a cache


class Children(Protocol):
    def __call__(
        self, path: str, call: int, hooks: list[Hook], method: str = "forward"
    ) -> Forward | None:
        """A graph to run as that module's ``forward``; ``None`` if none can be traced."""


@dataclasses.dataclass(frozen=True)
class _Placed:
    """A hook, with the module that has to be routed for it."""

    hook: Hook
    path: str
    call: int  # the one of the module's calls that it belongs to
    calls: int  # how many there are in one pass
    node: fx.Node | None  # set if the hook is on the module's call as a whole


def routes_for(
    root: nn.Module,
    hooks: Iterable[Hook],
    graphs: Sequence[fx.Graph],
    edited: Iterable[str],
    children: Children,
    ends: Ends,
) -> dict[str, Route]:
    placed = [found for hook in hooks if (found := _place(hook, graphs, ends)) is not None]
    routes: dict[str, Route] = {
        path: _ModuleRoute(root, path, placed, children)
        for path in {each.path for each in placed} - {""}
    }
    for path in edited:
        routes[path] = functools.partial(_warn_of_edit, path, routes.get(path))
    return routes


def ends_of_calls(graph: fx.Graph) -> dict[str, list[fx.Node]]:
    """The node that gives the output of each call, by the path of the module."""
    ends = defaultdict(list)
    for node in graph.nodes:
        if node.op == "call_module" or node.target is shims.leave:
            ends[_ended_by(node)].append(node)
    return ends


def _ended_by(node: fx.Node) -> str:
    is_leaf = node.op == "call_module"
    return str(node.target if is_leaf else nodes.entered_path(node.all_input_nodes[0]))


def _place(hook: Hook, graphs: Sequence[fx.Graph], ends: Ends) -> _Placed | None:
    site = hook.site
    node = next(filter(None, map(site.locate, graphs)), None)
    if node is not None:
        if node.op == "call_module" or node.target is shims.leave:
            path = _ended_by(node)
            calls = ends(node.graph)[path]
            return _Placed(hook, path, calls.index(node), len(calls), node)
        path = nodes.innermost_module(node) if site.place is None else site.place.module
        call, count = site.place.call if site.place else 0, len(ends(node.graph).get(path, ()))
        return _Placed(hook, path, call, max(count, call + 1), None)
    layer = site.module or (site.inner and site.inner.layer)
    if layer:  # under a checkpoint. The hook is given a node that describes the call
        return _Placed(hook, layer, 0, 1, fx.Graph().call_module(layer))
    if site.place is None:
        return None
    hidden = (place for graph in graphs for place in provenance_or_blank(graph).hidden.values())
    calls_made = [
        place.call for place in (site.place, *hidden) if place.module == site.place.module
    ]
    return _Placed(hook, site.place.module, site.place.call, max(calls_made) + 1, None)


class _ModuleRoute:
    def __init__(self, root: nn.Module, path: str, placed: list[_Placed], children: Children):
        self.root, self.path = root, path
        own = [each for each in placed if each.path == path]
        below = [each for each in placed if each.path != path and nodes.is_within(each.path, path)]
        self.calls = max(each.calls for each in own)
        self.is_ambiguous = self.calls > 1 and bool(below)
        self.around: dict[int, AtNode] = {}
        self.forwards: dict[int, Forward | None] = {}
        for call in {each.call for each in own}:
            here = [each for each in own if each.call == call]
            whole = [(each.node, each.hook) for each in here if each.node is not None]
            if whole:
                self.around[call] = AtNode(whole[0][0], [hook for _, hook in whole])
            if inside := [each.hook for each in here if each.node is None]:
                # The graph goes through the modules below, whose own routes then never apply.
                hooks = [*inside, *(each.hook for each in below)]
                moved = [dataclasses.replace(h, site=h.site.relative_to(path)) for h in hooks]
                self.forwards[call] = children(path, call, moved)

    def __call__(
        self, module: nn.Module, earlier: int, args: Arguments, kwargs: dict[str, object]
    ) -> object:
        call = earlier % self.calls
        function = functools.partial(self._call, module, call)
        if call in self.around:
            return self.around[call].around(self.root, function, args, kwargs)
        return function(*args, **kwargs)

    def _call(self, module: nn.Module, call: int, /, *args: object, **kwargs: object) -> object:
        forward = self.forwards.get(call)
        if forward is None:
            if call in self.forwards:
                _warn(f"The node hooks in module {self.path!r} do not fire")
            return call_unrouted(module, *args, **kwargs)
        if self.is_ambiguous:
            raise HookError(
                f"Module {self.path!r} runs several times in one pass, and is now called outside "
                "the graph, so the node hooks in its children cannot be matched to their calls. "
                "Remove those, or call the traced module itself."
            )
        try:
            return shims.call_with_hooks(module, forward, args, kwargs)
        except TraceError as error:
            raise HookError(
                f"Module {self.path!r} has a node hook, and cannot be traced for this call. {error}"
            ) from error


def _warn_of_edit(
    path: str,
    route: Route | None,
    module: nn.Module,
    earlier: int,
    args: Arguments,
    kwargs: dict[str, object],
) -> object:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    if not any(frame.f_code.co_filename.startswith("<eval_with_key>") for frame in frames):
        _warn(f"The edits to the nodes of module {path!r} have no effect")
    if route is None:
        return call_unrouted(module, *args, **kwargs)
    return route(module, earlier, args, kwargs)


def warn_of_own_operations(method: str, hooks: Iterable[Hook]) -> None:
    """A method that ``forward`` also calls runs as plain Python when it is called by itself."""
    for hook in hooks:
        place = hook.site.place
        is_roots = place is not None and not (place.module or hook.site.module or hook.optional)
        if place is not None and is_roots and method in nodes.functions_in(place)[1:]:
            warnings.warn(
                f"The node hook on {hook.site.name!r} does not fire here: `{method}` computes that "
                "value itself, outside the graph. Call the traced module, trace that method, or "
                "hook a node inside a child.",
                UnreachableHookWarning,
                stacklevel=3,
            )


def _warn(consequence: str) -> None:
    warnings.warn(
        f"{consequence} here: a method of the model calls that module directly, and not through "
        "the graph. Call the traced module itself, or put a forward hook on a module.",
        UnreachableHookWarning,
        stacklevel=2,
    )
