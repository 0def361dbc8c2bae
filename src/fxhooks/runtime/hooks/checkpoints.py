"""Node hooks in a module whose ``forward`` is decorated to run under ``checkpoint``.

The checkpoint is given the function under the decorator, so no call of the module can be routed.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Mapping

from torch import fx, nn
from torch.utils.checkpoint import checkpoint

from fxhooks.errors import HookError, TraceError
from fxhooks.runtime import nodes
from fxhooks.runtime.assumptions.patterns import find_module
from fxhooks.runtime.hooks.routes import Children, Forward
from fxhooks.runtime.hooks.table import AtNode, Hook


@dataclasses.dataclass
class OwnCheckpoint:
    """A ``checkpoint`` node whose function is replaced by a graph of it that has these hooks."""

    path: str
    call: int
    hooks: list[Hook]
    children: Children

    @classmethod
    def at(cls, node: fx.Node, hooks: list[Hook], children: Children) -> "OwnCheckpoint | None":
        """``None`` if no hook is on an operation of the module that the node belongs to."""
        place = node.meta.get(nodes.PLACE)
        if place is None:
            return None
        own = [h for h in hooks if h.site.place and h.site.place[:2] == place[:2]]
        if all(hook.site.module for hook in own):  # the calls of modules are routed as usual
            return None
        below = [hook for hook in hooks if hook not in own and _lies_below(hook, place.module)]
        moved = [dataclasses.replace(h, site=h.site.relative_to(place.module)) for h in own + below]
        return cls(place.module, place.call, moved, children)

    def around(self, at_node: AtNode | None) -> Callable[..., object]:
        """What generated code calls for the node, which may have hooks of its own."""

        def run(gm: nn.Module, args: tuple, kwargs: Mapping | None = None) -> object:
            args = (self._on_a_graph(gm, args[0]), *args[1:])
            return at_node(gm, args, kwargs) if at_node else checkpoint(*args, **(kwargs or {}))

        return run

    def _on_a_graph(self, gm: nn.Module, given: Forward) -> Forward:
        bound = functools.partial(given)  # which takes another partial apart
        function, args, kwargs = bound.func, bound.args, bound.keywords
        if isinstance(function, types.MethodType):
            args = (function.__self__, *args)
            function = function.__func__
        module = find_module(gm.viewed_model(), self.path)  # type: ignore[operator]
        method = _name_under_forward(type(module), function)
        if method is None or not args or args[0] is not module:
            return given
        forward = self.children(self.path, self.call, self.hooks, method)

        def run(*more: object, **keywords: object) -> object:
            try:
                if forward is None:
                    raise TraceError("This traced module cannot trace further graphs.")
                return forward(*args[1:], *more, **{**kwargs, **keywords})
            except TraceError as error:
                name = self.hooks[0].site.name
                raise HookError(f"The node hook on {name!r} cannot fire. {error}") from error

        return run


def _lies_below(hook: Hook, path: str) -> bool:
    owner = hook.site.module or (hook.site.place.module if hook.site.place else path)
    return owner != path and nodes.is_within(owner, path)


def _name_under_forward(cls: type[nn.Module], function: object) -> str | None:
    name, found = "forward", cls.forward
    while found is not function:
        if not hasattr(found, "__wrapped__"):
            return None
        name, found = f"{name}.__wrapped__", found.__wrapped__
    return name
