"""The rows of a summary that are functions: a graph's nodes, or an eager model's calls."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile

from torch import fx, nn
from torch.overrides import TorchFunctionMode

from fxhooks.display.profiler import Profiler, calling_line, shapes_in
from fxhooks.editing.node_hooks import add_hooks, graphs_of
from fxhooks.graph.names import added_sites
from fxhooks.graph.sites import Site, index_of
from fxhooks.nesting import Args, Kwargs
from fxhooks.recording.node_queries import on_new_graphs
from fxhooks.runtime import nodes
from fxhooks.runtime.code.writer import is_hookable
from fxhooks.runtime.hooks.table import Hook
from fxhooks.runtime.module import TracedModule
from fxhooks.selection import join
from fxhooks.tables import describe_line
from fxhooks.validation.user_hooks import hook_label


class NodeRows:
    """Watches a GraphModule through node hooks, so that each row has a name that a hook takes.

    ``path`` is where the profiled model holds ``gm``.
    """

    def __init__(
        self, profiler: Profiler, gm: fx.GraphModule, path: str, is_wanted: Callable[[str], bool]
    ) -> None:
        self.profiler, self.is_wanted = profiler, is_wanted
        self.gm, self.path = gm, path
        self.starts: dict[str, float] = {}
        self.keywords: dict[str, list[list[int]]] = {}  # the shapes of their tensors
        self.labels: dict[str, list[str]] = defaultdict(list)
        if isinstance(self.gm, TracedModule):
            for hook in self.gm.graph_set().hooks:
                kind = "node pre-hook" if hook.before else "node hook"
                self.labels[hook.site.name].append(hook_label(kind, hook.function))

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as handles:

            def hook_graph(graph: fx.Graph) -> None:
                with self.profiler.paused():
                    hooks = [
                        hook for site in self._new_sites(graph) for hook in self._hooks(site, graph)
                    ]
                    handles.push(add_hooks(self.gm, [*self._hooks_on_blocks(graph), *hooks]))

            for graph in graphs_of(self.gm):
                hook_graph(graph)
            handles.enter_context(on_new_graphs(self.gm, hook_graph))
            yield

    def _new_sites(self, graph: fx.Graph) -> list[Site]:
        earlier = takewhile(lambda each: each is not graph, graphs_of(self.gm))
        return list(added_sites([*earlier, graph], self.gm).values())

    def _hooks_on_blocks(self, graph: fx.Graph) -> list[Hook]:
        """Only the last call of a block has a name, but each has a line of source."""
        index = index_of(graph)
        ends = (node for calls in index.calls.values() for node in calls[:-1])
        sites = (index.site_of(node, "") for node in ends if node.op != "call_module")
        return [Hook(site, partial(self._on_block_end, site), optional=True) for site in sites]

    def _hooks(self, site: Site, graph: fx.Graph) -> list[Hook]:
        node = site.locate(graph)
        if node is not None and (node.op in ("placeholder", "get_attr") or not is_hookable(node)):
            return []
        if site.inner is not None:  # computing attention weights takes time and memory
            end = partial(self._on_end, site)
            return (
                [Hook(site, end, optional=True)]
                if self.is_wanted(join(self.path, site.name))
                else []
            )
        if site.module is not None:
            return [Hook(site, partial(self._on_module_end, site), optional=True)]
        return [
            Hook(site, partial(self._on_start, site), before=True, optional=True),
            Hook.on_keywords(site, partial(self._on_keywords, site)),
            Hook(site, partial(self._on_end, site), optional=True),
        ]

    def _note_graph(self, node: fx.Node) -> None:
        if not self.path:
            self.profiler.graph = node.graph

    def _on_start(self, site: Site, node: fx.Node, args: Args) -> None:
        with self.profiler.paused() as now:
            self.starts[site.name] = now

    def _on_keywords(self, site: Site, node: fx.Node, args: Args) -> None:
        with self.profiler.paused():
            self.keywords[site.name] = shapes_in(args)

    def _on_end(self, site: Site, node: fx.Node, args: Args, output: object) -> None:
        if node.op == "get_attr":  # under a checkpoint, that only shows now
            return
        with self.profiler.paused() as now:
            self._note_graph(node)
            inputs = shapes_in(args) + self.keywords.pop(site.name, [])
            if row := self.profiler.add_function(join(self.path, site.name), inputs, output):
                row.seconds = now - self.starts.get(site.name, now)
                row.hooks, row.source = self.labels[site.name], _source_of(node)
                if site.inner is not None and site.inner.layer and self.profiler.open_calls:
                    # The node may be a leaf round the layer, whose own call says more.
                    row.source = self.profiler.open_calls[-1][1].source or row.source

    def _on_block_end(self, site: Site, node: fx.Node, args: Args, output: object) -> None:
        row = self.profiler.last_ended
        if row and self.profiler.modules[id(row)] is self.gm.get_submodule(str(site.module)):
            row.source = _source_of(node)

    def _on_module_end(self, site: Site, node: fx.Node, args: Args, output: object) -> None:
        """The module's own hooks have made its row. A second call has a name of its own."""
        self._note_graph(node)
        row, self.profiler.last_ended = self.profiler.last_ended, None
        if row and self.profiler.modules[id(row)] is self.gm.get_submodule(str(site.module)):
            row.name, row.source = join(self.path, site.name), _source_of(node) or row.source
            row.hooks += self.labels[site.name]


def _source_of(node: fx.Node) -> str:
    source = node.meta.get(nodes.SOURCE)
    return describe_line(*source) if source else ""


class CallRows(TorchFunctionMode):
    """Watches PyTorch's functions in a model that has no graph, and names them as a trace might."""

    def __init__(self, profiler: Profiler) -> None:
        super().__init__()
        self.profiler = profiler
        self.names: Counter[str] = Counter()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        kwargs, profiler = kwargs or {}, self.profiler
        if profiler.muted or not profiler.open_calls or _is_layer(profiler.open_calls[-1][0]):
            return func(*args, **kwargs)
        with profiler.paused() as started:
            inputs = shapes_in((args, kwargs))
        result = func(*args, **kwargs)
        with profiler.paused() as ended:
            name = join(profiler.open_calls[-1][1].name, _function_name(func))
            repeats = self.names[name]
            if row := profiler.add_function(
                f"{name}_{repeats}" if repeats else name, inputs, result
            ):
                self.names[name] += 1
                row.seconds, row.source = ended - started, calling_line()
        return result


def _is_layer(module: nn.Module) -> bool:
    """Whether the module's own row says it all, as for ``Linear``, which only calls ``linear``."""
    defined_in = getattr(module.forward, "__module__", None) or ""
    return defined_in.startswith("torch.nn.") and next(module.children(), None) is None


def _function_name(func: object) -> str:
    name = getattr(func, "__name__", type(func).__name__)
    if name == "__get__":  # a property such as .T
        name = getattr(getattr(func, "__self__", None), "__name__", name)
    return name.strip("_")
