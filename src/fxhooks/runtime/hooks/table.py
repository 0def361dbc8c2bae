"""Node hooks as a traced module holds them: by site, so that they apply in each of its graphs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import fx, nn

from fxhooks.runtime import layouts, shims
from fxhooks.runtime.assumptions.patterns import find_module
from fxhooks.runtime.nodes import NodeHook, Place

Arguments = tuple[object, ...]


class Inner(Protocol):
    """A value that is computed while a node runs, such as the weights of fused attention."""

    @property
    def layer(self) -> str | None: ...

    def watch(
        self, root: nn.Module, visit: Callable[[torch.Tensor], Any]
    ) -> contextlib.AbstractContextManager[None]: ...


class Site(Protocol):
    """One value of a model. ``fxhooks.graph.sites`` has the class, and describes its members."""

    @property
    def name(self) -> str: ...

    @property
    def module(self) -> str | None: ...

    @property
    def place(self) -> Place | None: ...

    @property
    def inner(self) -> Inner | None: ...

    def locate(self, graph: fx.Graph) -> fx.Node | None: ...

    def kept_whole_in(self, graph: fx.Graph) -> str | None: ...

    def relative_to(self, path: str) -> "Site": ...


@dataclasses.dataclass(frozen=True, eq=False)
class Hook:
    """A user's function at one site.

    Attributes:
        before: whether it is a pre-hook.
        optional: whether a call may skip it, as when the site lies in a leaf. Such hooks only look.
        keywords: whether it is an optional pre-hook whose one argument is the node's keywords.
    """

    site: Site
    function: Callable[..., object]
    before: bool = False
    optional: bool = False
    keywords: bool = False

    @classmethod
    def on_keywords(cls, site: Site, function: Callable[..., object]) -> "Hook":
        return cls(site, function, before=True, optional=True, keywords=True)


@dataclasses.dataclass(eq=False)
class Request:
    """A hook that was registered before the first trace, when its name could not be resolved."""

    resolve: Callable[[Sequence[fx.Graph], nn.Module], list[Hook]]
    hooks: list[Hook] = dataclasses.field(default_factory=list)


class AtNode:
    """The hooks on one node, which generated code calls in place of that node."""

    def __init__(self, node: fx.Node, hooks: Sequence[Hook]) -> None:
        self.hooks = tuple(hooks)
        self.node, self.op, self.target = node, node.op, node.target
        calls = [(hook, NodeHook(hook.function, node)) for hook in hooks]
        self._before = [call for hook, call in calls if hook.before and not hook.keywords]
        self._on_keywords = [call for hook, call in calls if hook.keywords]
        self._after = [call for hook, call in calls if not hook.before and not hook.site.inner]
        self._inside = [
            (hook.site.inner, functools.partial(hook.function, node, ()))
            for hook in hooks
            if hook.site.inner
        ]

    def before(self, args: Arguments, kwargs: Mapping[str, object]) -> Arguments:
        for call in self._before:
            args = call(args)
        for call in self._on_keywords if kwargs else ():
            call((dict(kwargs),))
        return args

    def after(self, args: Arguments, output: object) -> object:
        for call in self._after:
            output = call(args, output)
        return output

    def around(
        self,
        root: nn.Module,
        function: Callable[..., object],
        args: Arguments,
        kwargs: Mapping[str, object],
    ) -> object:
        args = self.before(args, kwargs)
        if not self._inside:
            return self.after(args, function(*args, **kwargs))
        with contextlib.ExitStack() as stack:
            for inner, visit in self._inside:
                stack.enter_context(inner.watch(root, visit))
            output = function(*args, **kwargs)
        return self.after(args, output)

    def __call__(
        self, gm: nn.Module, args: Arguments, kwargs: Mapping[str, object] | None = None
    ) -> object:
        function = self.target
        if isinstance(function, str):
            is_method = self.op == "call_method"
            function = _method(function) if is_method else find_module(gm, function)
        return self.around(gm, function, args, kwargs or {})

    # A module that is traced through has its hooks round its shims.

    def start(
        self,
        module: nn.Module,
        args: Arguments,
        kwargs: dict[str, object],
        path: str = "",
        layout: layouts.Layout = None,
    ) -> shims.Call:
        if not self._before:
            return shims.start(module, args, kwargs, path, layout)
        before = layouts.outline_each(dict(enumerate(args)), layout and layout[0])
        call = shims.start(module, self.before(args, kwargs), kwargs, path, layout)
        call.note(
            "node pre-hook", layouts.change_in_any(before, dict(enumerate(call.args)), "args")
        )
        return call

    def finish(self, call: shims.Call, output: object, layout: layouts.Layout = None) -> object:
        before = None if layout is None else layouts.outline(output, layout)
        output = shims.finish(call, output, layout)
        call.hooked = False  # the module's own hooks have run, whatever happens next
        output = self.after(call.args, output)
        if before is not None:
            call.note("node hook", layouts.change(before, output, "the output"))
        return output


def _method(name: str) -> Callable[..., object]:
    return lambda owner, /, *args, **kwargs: getattr(owner, name)(*args, **kwargs)
