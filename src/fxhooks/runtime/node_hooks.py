"""The node hooks of one traced module, which hold in each of its graphs."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import fx, nn

from fxhooks.assumptions.facts import MODEL
from fxhooks.compat.checkpoints import is_composable_checkpoint, is_recomputing
from fxhooks.eager import recomputation
from fxhooks.eager.hook import Hook, HookRequest
from fxhooks.errors import UnknownNameError
from fxhooks.ir import nodes
from fxhooks.ir.unseen import module_at
from fxhooks.lock import held
from fxhooks.objects.selection import glob
from fxhooks.runtime.compiled import CompiledGraph
from fxhooks.runtime.firing import Firing
from fxhooks.runtime.placement import Placement, refuse_outside


class NodeHooks:
    """The hooks in the order of their registration. Each is placed in every graph, at all times.

    Attributes:
        all: the hooks. The tuple is replaced, never changed, so a running call keeps its own.
        graphs: the module's graphs, a list which its ``GraphSet`` keeps up to date.
        requests: the names whose sites may change with a new graph.
    """

    def __init__(self) -> None:
        self.all: tuple[Hook, ...] = ()
        self.graphs: list[CompiledGraph] = []
        self.requests: list[HookRequest] = []
        self.firing = Firing()
        self._is_restored = False  # the hooks are those of a pass that is being recomputed

    def __iter__(self) -> Iterator[Hook]:
        return iter(self.all)

    def __len__(self) -> int:
        return len(self.all)

    def change_results(self) -> bool:
        """Whether any hook may change a value. Those of ``capture`` and the like only record."""
        found: list[HookRequest | Hook] = [*self.requests, *self.all]
        return not all(each.optional for each in found)

    def add(self, gm: nn.Module, hooks: Iterable[Hook]) -> None:
        hooks = tuple(hooks)
        with held():
            self.all += hooks
            try:
                for graph in self.graphs:
                    self.install(gm, graph, hooks)
            except BaseException:
                self.remove(gm, hooks)
                raise

    def remove(self, gm: nn.Module, hooks: Iterable[Hook]) -> None:
        gone = set(hooks)
        with held():
            self.all = tuple(hook for hook in self.all if hook not in gone)
            for graph in self.graphs:
                graph.hooks.remove(gone)
            self.firing.forget(self.all)

    def install(self, gm: nn.Module, graph: CompiledGraph, hooks: Sequence[Hook]) -> None:
        """Place hooks in one graph, first writing the program that looks for them if need be."""
        if hooks and True not in graph.programs:
            graph.write(vars(gm)[MODEL], with_hooks=True)
        graph.hooks.add(hooks, gm)

    def insert_into(self, graph: fx.Graph, gm: nn.Module) -> None:
        """Put the hooks, as nodes, into a graph that leaves the traced module."""
        placement = Placement(graph)
        placement.add(self.all, gm)
        for hook in placement.elsewhere:
            if not hook.optional:
                refuse_outside(hook.site.name)
        placement.show()
        nodes.shield_from_node_hooks(graph)

    def is_checkpointed_by_hooks(self, model: nn.Module) -> bool:
        """Whether a module's own code will be recomputed, though a graph shows no checkpoint."""
        modules = (module_at(model, path) for path in self.firing.targets(self.all))
        return any(each is not None and is_composable_checkpoint(each) for each in modules)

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
        outer = self.all, self._is_restored
        try:
            self._switch_to(gm, hooks, True)
            return function()
        finally:
            self._switch_to(gm, *outer)

    def _switch_to(self, gm: nn.Module, hooks: tuple[Hook, ...], is_restored: bool) -> None:
        self._is_restored = is_restored
        if hooks != self.all:
            self.remove(gm, self.all)
            self.add(gm, hooks)
