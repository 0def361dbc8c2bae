"""The node hooks of one traced module, which hold in each of its graphs."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import fx, nn

from fxhooks.compat.checkpoints import is_recomputing
from fxhooks.eager import recomputation
from fxhooks.eager.hook import Hook, HookRequest
from fxhooks.errors import UnknownNameError
from fxhooks.ir import nodes
from fxhooks.lock import held
from fxhooks.objects.safe_copies import kept_from_hooks, kept_safe
from fxhooks.objects.selection import glob
from fxhooks.runtime.compiled import CompiledGraph
from fxhooks.runtime.firing import Firing


class NodeHooks:
    """The hooks in the order of their registration. Each is placed in every graph, at all times.

    Args:
        graphs: gives the graphs that the module has now.
        on_change: is called with the traced module whenever the hooks have changed.

    Attributes:
        requests: the names whose sites may change with a new graph.
    """

    def __init__(
        self, graphs: Callable[[], list[CompiledGraph]], on_change: Callable[[nn.Module], None]
    ) -> None:
        self.all: tuple[Hook, ...] = ()
        self.requests: list[HookRequest] = []
        self.firing = Firing()
        self._graphs, self._on_change = graphs, on_change
        self._is_restored = False  # the hooks are those of a pass that is being recomputed

    def __iter__(self) -> Iterator[Hook]:
        return iter(self.all)

    def __len__(self) -> int:
        return len(self.all)

    def change_results(self) -> bool:
        """Whether any hook is a user's, and so may do more than record."""
        found: list[HookRequest | Hook] = [*self.requests, *self.all]
        return not all(each.optional for each in found)

    def add(self, gm: nn.Module, hooks: Iterable[Hook]) -> None:
        hooks = tuple(hooks)
        with held():
            self.all += hooks
            try:
                for compiled in self._graphs():
                    self._place(gm, compiled, hooks)
            except BaseException:
                self.remove(gm, hooks)
                raise
            self._changed(gm)

    def remove(self, gm: nn.Module, hooks: Iterable[Hook]) -> None:
        gone = set(hooks)
        with held():
            self.all = tuple(hook for hook in self.all if hook not in gone)
            for compiled in self._graphs():
                compiled.remove_hooks(gone)
            self._changed(gm)

    def install(self, gm: nn.Module, compiled: CompiledGraph) -> None:
        """Place the hooks in a new graph."""
        if self.all:
            self._place(gm, compiled, self.all)

    def insert_into(self, graph: fx.Graph, gm: nn.Module) -> None:
        """Put the hooks, as nodes, into a graph that leaves the traced module."""
        for node in graph.find_nodes(op="call_function", target=kept_from_hooks) if self else ():
            nodes.retarget(node, kept_safe, node.args[:1])  # a node hook may write to the feature
        compiled = CompiledGraph(graph, "", carry_on=lambda *_: None)
        compiled.add_hooks(self.all, gm)
        compiled.refuse_lost_hooks()
        compiled.show_hooks()

    def _place(self, gm: nn.Module, compiled: CompiledGraph, hooks: Iterable[Hook]) -> None:
        compiled.prepare(gm, with_hooks=True)
        compiled.add_hooks(hooks, gm)

    def _changed(self, gm: nn.Module) -> None:
        self.firing.forget(self.all)
        self._on_change(gm)

    # Names that cannot be resolved for good yet

    def add_request(self, gm: nn.Module, request: HookRequest, graphs: Sequence[fx.Graph]) -> None:
        with held():
            try:
                request.hooks = request.resolve(graphs, gm)
            except UnknownNameError:
                if graphs:  # with none, it may be a name that only a graph has
                    raise
            self.add(gm, request.hooks)
            self.requests = [*self.requests, request]

    def remove_request(self, gm: nn.Module, request: HookRequest) -> None:
        with held():
            self.requests = [each for each in self.requests if each is not request]
            self.remove(gm, request.hooks)

    def withdraw(self, gm: nn.Module, hook: Hook) -> None:
        """Remove one hook for good. If it came from a request, the others keep their sites."""
        self.requests = [each for each in self.requests if hook not in each.hooks]
        self.remove(gm, [hook])

    def resolve_requests(self, gm: nn.Module, graphs: Sequence[fx.Graph]) -> None:
        """Resolve each name anew. If one matches nothing, this raises and changes nothing."""
        resolved = [(request, request.resolve(graphs, gm)) for request in self.requests]
        self.requests = [request for request in self.requests if request.is_glob]
        for request, hooks in resolved:
            self.remove(gm, request.hooks)
            request.hooks = hooks
            self.add(gm, hooks)

    def extend_globs(self, gm: nn.Module, graphs: Sequence[fx.Graph]) -> None:
        """Hook what the globs match in the last of these graphs, which is new."""
        for request in self.requests:
            names = {hook.site.name for hook in request.hooks}
            patterns = [glob(name) for name in names if "*" in name]
            with contextlib.suppress(UnknownNameError):  # its values were in a graph that is gone
                found = (h for h in request.resolve(graphs, gm) if h.site.name not in names)
                new = [h for h in found if not any(p.fullmatch(h.site.name) for p in patterns)]
                request.hooks = request.hooks + new
                self.add(gm, new)

    # A checkpoint round the whole traced module

    def serving(self, gm: nn.Module, serve: Callable[[], object]) -> object:
        """Serve a call, such that a recomputation of it has the hooks that this call has."""
        if is_recomputing() and not self._is_restored:  # its forward pass had none
            return self._restored(gm, (), serve)
        recomputation.remember(self, lambda _: functools.partial(self._restored, gm, self.all))
        return serve()

    def _restored(
        self, gm: nn.Module, hooks: tuple[Hook, ...], function: Callable[[], object]
    ) -> object:
        with contextlib.ExitStack() as undo:
            if hooks != self.all:
                undo.callback(self._replace_all, gm, self.all)
                self._replace_all(gm, hooks)
            undo.callback(setattr, self, "_is_restored", self._is_restored)
            self._is_restored = True
            return function()

    def _replace_all(self, gm: nn.Module, hooks: tuple[Hook, ...]) -> None:
        self.remove(gm, self.all)
        self.add(gm, hooks)
