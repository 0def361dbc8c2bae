"""Node hooks as a module holds them: by site, so that they apply in each graph, and with none."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx, nn

from fxhooks import shims
from fxhooks.ir import attention, nodes
from fxhooks.ir.nodes import NodeHook
from fxhooks.ir.sites import Site
from fxhooks.objects import layouts
from fxhooks.objects.nesting import Args, Kwargs
from fxhooks.objects.patterns import find_module


@dataclasses.dataclass(frozen=True, eq=False)
class Hook:
    """A user's function at one site. Saved modules hold these fields, in this order.

    Attributes:
        before: whether it is a pre-hook.
        optional: whether it only records, for ``capture`` and the like. Such a hook is neither
            copied nor saved, and a call that cannot reach its site is no error.
        with_kwargs: whether the function takes the keyword arguments, after the others.
    """

    site: Site
    function: Callable[..., object]
    before: bool = False
    optional: bool = False
    with_kwargs: bool = False


@dataclasses.dataclass(eq=False)
class HookRequest:
    """Names that are resolved again when a traced module gets its first graph of a real call.

    Attributes:
        optional: as for a ``Hook``.
        is_glob: whether it also takes in what each later graph adds.
        hooks: what it stands for now.
    """

    resolve: Callable[[Sequence[fx.Graph], nn.Module], list[Hook]]
    optional: bool = False
    is_glob: bool = False
    hooks: list[Hook] = dataclasses.field(default_factory=list)


_NO_GRAPH = fx.Graph()  # it stays empty


def lone_node(name: str, op: str, target: Any) -> fx.Node:
    """A node to give to a hook, for a value that has none in any graph."""
    node = fx.Node(_NO_GRAPH, name.rpartition(".")[2], op, target, (), {})
    node.meta[nodes.FULL_NAME] = name
    return node


class AtNode:
    """The hooks on one node, which generated code calls in place of that node.

    Attributes:
        through: if set, the node's call is made as ``through(function, *args, **kwargs)``.
    """

    def __init__(
        self, node: fx.Node, hooks: Sequence[Hook], through: Callable[..., object] | None = None
    ) -> None:
        self.hooks, self.through = tuple(hooks), through
        self.node, self.op, self.target = node, node.op, node.target
        self._before: list[NodeHook] = []
        self._after: list[NodeHook] = []
        self._parts: list[tuple[str, attention.Visit]] = []
        for hook in hooks:
            if hook.site.inner is None:
                node.meta[nodes.FULL_NAME] = node.meta.get(nodes.FULL_NAME, hook.site.name)
                calls = self._before if hook.before else self._after
                calls.append(NodeHook(hook.function, node, hook.with_kwargs))
            else:
                part = lone_node(hook.site.name, node.op, node.target)
                call = NodeHook(hook.function, part, hook.with_kwargs)
                self._parts.append((hook.site.inner.part, call.on_part))

    def before(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        for call in self._before:
            args, kwargs = call.before(args, kwargs)
        return args, kwargs

    def after(self, args: Args, output: object, kwargs: Kwargs | None = None) -> object:
        for call in self._after:
            output = call.after(args, kwargs or {}, output)
        return output

    def around(self, function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        args, kwargs = self.before(args, kwargs)
        if self.through is not None:
            output = self.through(function, *args, **kwargs)
        elif not self._parts:
            output = function(*args, **kwargs)
        else:  # the node is the attention, or a reshape before it that may fold the heads
            output = attention.run(function, args, kwargs, self._parts)
            attention.note_call(function, args, output)
        return self.after(args, output, kwargs)

    def __call__(
        self, gm: nn.Module, args: Args, kwargs: Mapping[str, object] | None = None
    ) -> object:
        function = self.target
        if isinstance(function, str):
            is_method = self.op == "call_method"
            function = _Method(function) if is_method else find_module(gm, function)
        return self.around(function, args, dict(kwargs or {}))

    # A module that is traced through has its hooks round its shims.

    def start(
        self,
        module: nn.Module,
        args: Args,
        kwargs: Kwargs,
        path: str = "",
        layout: layouts.Layout = None,
    ) -> shims.Call:
        if not self._before:
            return shims.start(module, args, kwargs, path, layout)
        positional = layouts.outline_each(dict(enumerate(args)), layout and layout[0])
        keywords = layouts.outline_each(kwargs, layout and layout[1])
        call = shims.start(module, *self.before(args, dict(kwargs)), path, layout)
        change = layouts.change_in_any(positional, dict(enumerate(call.args)), "args")
        call.note("node pre-hook", change or layouts.change_in_any(keywords, call.kwargs, "kwargs"))
        return call

    def finish(self, call: shims.Call, output: object, layout: layouts.Layout = None) -> object:
        before = None if layout is None else layouts.outline(output, layout)
        output = shims.finish(call, output, layout)
        call.hooked = False  # the module's own hooks have run, whatever happens next
        output = self.after(call.args, output, call.kwargs)
        if before is not None:
            call.note("node hook", layouts.change(before, output, "the output"))
        return output


def hooked(call: Callable[..., object], node: fx.Node, hooks: list[Hook]) -> Callable[..., object]:
    """``call`` with these hooks round it, which are given ``node`` for it."""
    at_node = AtNode(node, hooks)
    return lambda *args, **kwargs: at_node.around(call, args, kwargs)


class _Method:
    """The target of a ``call_method`` node, as a function."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, owner: object, /, *args: object, **kwargs: object) -> object:
        return getattr(owner, self.__name__)(*args, **kwargs)
