"""The graphs of one traced module, and the choice between them at each call."""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Protocol, cast

import torch
from torch import fx, nn

from fxhooks.errors import FxHooksError, TraceError, UnreachableHookWarning
from fxhooks.runtime import guards, nodes, retracing
from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.assumptions.facts import NOT_COMPILED
from fxhooks.runtime.code.compiled import CompiledGraph, Program
from fxhooks.runtime.code.exits import Stop
from fxhooks.runtime.code.writer import Resumption
from fxhooks.runtime.entry import Values, stale_graph
from fxhooks.runtime.hooks.routes import Forward, ends_of_calls, routes_for
from fxhooks.runtime.hooks.routing import Route
from fxhooks.runtime.hooks.table import Hook, Request
from fxhooks.runtime.provenance import Recipe
from fxhooks.runtime.view.edits import Baseline
from fxhooks.runtime.view.fallbacks import FALLBACKS, own_method, refuse_circle
from fxhooks.runtime.view.growth import Growth, kind_of
from fxhooks.runtime.view.lock import exclusively, held, may_trace

GRAPHS = "_fxhooks_graphs"  # a key in a traced module's __dict__


class View(Protocol):
    """What the set needs of the traced module that is being called. Replicas share one set."""

    def viewed_model(self) -> nn.Module: ...

    def fx_adopt(self, graph: fx.Graph) -> fx.Graph: ...

    def fx_child(
        self, purpose: str, path: str, call: int, hooks: list[Hook], method: str = "forward"
    ) -> Forward | None: ...


def _view(gm: nn.Module) -> View:
    return cast(View, gm)


class GraphSet:
    """The module's ``forward`` is the first graph's, and hands over every call that needs more.

    Attributes:
        first: the graphs that the module was made with. Users can reach and edit only these.
        later: those that were traced on demand, continuations included.
        hooks: the node hooks, which hold in all of them.
        listeners: each is called with a new graph before that runs.
        is_model: whether the graphs were made to compute what the model's own method does.
    """

    def __init__(self, recipe: Recipe | None, is_model: bool) -> None:
        self.recipe, self.is_model = recipe, is_model
        self.method = "forward" if recipe is None else getattr(recipe, "method", "forward")
        self.first: list[CompiledGraph] = []
        self.later: list[CompiledGraph] = []
        self.code: list[fx.graph.PythonCode] = []  # of each of the first graphs
        self.hooks: dict[Hook, None] = {}
        self.requests: list[Request] = []
        self.listeners: list[Callable[[fx.Graph], object]] = []
        self.baseline = Baseline()
        self.compiler: Callable[..., Program | None] | None = None  # see `fxhooks.compile`
        self._growth = None if recipe is None else Growth(recipe)
        self._whole: list[CompiledGraph] = []  # those that a call can start in
        self._for_compilers: list[CompiledGraph] = []  # the same, the most general first
        self._last: CompiledGraph | None = None  # the one that served the last call
        self._routes: dict[str, Route] | None = None
        self._ends = functools.cache(ends_of_calls)
        self._outdated: list[CompiledGraph] = []  # to trace again at the first call that fits
        # Calls that would stop for good in mid-graph, by graph and kind of input (None for all).
        self._hopeless: dict[tuple[CompiledGraph, Hashable], tuple[str, str]] = {}

    # The graphs

    def compile(self, gm: nn.Module, graphs: list[fx.Graph]) -> None:
        """Make these the first graphs."""
        self.hide_hooks()
        first = [CompiledGraph(each, "the first trace", self._carry_on) for each in graphs]
        code = [each.write_forward() for each in first]
        placed = _placed_hooks(self.first)
        if self.first:  # someone may still hold the old `forward`
            self.first[0].check.is_open = False
        self.first, self.code, self._last = first, code, None
        self._ends.cache_clear()
        self.baseline.compare(graphs, [each.src for each in code])
        self.later, self._whole, self._hopeless, self._routes = [], first, {}, None
        self._outdated = [each for each in first if self._can_grow() and _is_outdated(each)]
        first[0].check.serve = self.serve
        for each in first:
            self._install_hooks(gm, each, is_needed=each is not first[0])
        self._open_or_close(gm)
        for hook in placed - _placed_hooks(first):
            warnings.warn(
                f"The node hook on {hook.site.name!r} no longer fires, since an edit has removed "
                "its node. Register it again, on the node that replaces it.",
                UnreachableHookWarning,
                stacklevel=4,
            )

    def graphs(self) -> list[fx.Graph]:
        """The first graphs, with the node hooks in them as nodes."""
        for each in self.first:
            each.show_hooks()
        return [each.graph for each in self.first]

    def all_graphs(self) -> list[fx.Graph]:
        """Every graph and continuation, for finding names in."""
        return [each.graph for each in (*self.first, *self.later)]

    def descriptions(self) -> list[tuple[fx.Graph, str]]:
        """Each graph that can serve calls, with why it was traced."""
        live = (each for each in (*self.first, *self.later) if each.root in self._whole)
        return [(each.graph, each.reason) for each in live]

    def is_edited(self) -> bool:
        """Whether the graphs, node hooks aside, may differ from what the model does."""
        return not self.is_model or self.baseline.is_changed

    def mark_edited(self, gm: nn.Module, modules: set[str]) -> None:
        """Take note that the graphs were edited by hand before they were copied or saved."""
        self.baseline.mark_changed(modules)
        self._outdated = []
        self._open_or_close(gm)

    def use_compiler(self, gm: nn.Module, compiler: Callable[..., Program | None]) -> None:
        """From now on, ask ``compiler`` for the program of each graph that is about to run."""
        self.compiler = compiler
        if self.first:
            self._open_or_close(gm)

    def is_simple(self, gm: nn.Module) -> bool:
        """Whether the first graph is all that a call is known to need now."""
        first = self.first[0] if self.first else None
        if first is None or first.continuations or first.elsewhere:
            return False
        return not first.check.is_closed_to_compilers and first.check.broken_fact(gm) is None

    def needs_hooks(self) -> bool:
        return bool(self.requests) or any(not hook.optional for hook in self.hooks)

    def _can_grow(self) -> bool:
        has_recipe = self.recipe is not None and self.recipe.max_graphs > 1
        return has_recipe and not self.baseline.is_changed

    def _is_full(self) -> bool:
        return self.recipe is None or len(self.descriptions()) >= self.recipe.max_graphs

    def _can_fall_back(self) -> bool:
        return not (self.is_edited() or self.needs_hooks())

    def _open_or_close(self, gm: nn.Module) -> None:
        """Let ``forward`` run its own graph, unless the set has to see every call."""
        first = self.first[0]
        # `forward` has a variable for each node, which makes stopping at a guard slow.
        is_open = not (self.hooks or self._hopeless or self._outdated or first.continuations)
        is_open &= self.compiler is None
        if not is_open or first not in self._whole or _takes_shortcuts(first):
            first.prepare(gm, with_hooks=bool(self.hooks))
        first.check.is_open = is_open and first in self._whole
        self._for_compilers = sorted(self._whole, key=_takes_shortcuts)
        first.check.is_closed_to_compilers = _takes_shortcuts(first)

    def _add(self, gm: nn.Module, compiled: CompiledGraph) -> CompiledGraph:
        self._install_hooks(gm, compiled, is_needed=True)
        self.later, self._routes = [*self.later, compiled], None
        self.announce(compiled.graph)
        return compiled

    def announce(self, graph: fx.Graph) -> None:
        for listener in list(self.listeners):
            listener(graph)

    # Serving a call

    def serve(self, gm: nn.Module, values: Values) -> object:
        """Answer a call that ``forward`` has not run its own graph for."""
        if self.first[0].check.is_closed_to_compilers and torch.compiler.is_compiling():
            if self._can_fall_back():
                return self._fall_back(gm, values, "", None)
            for each in self._for_compilers:
                if each.serves(gm, values):
                    return self._run(gm, each, values, {})
        chosen = self._choose(gm, values)
        if chosen is not None and not (self._hopeless or self._outdated):
            return self._run(gm, chosen, values, {})
        if retracing.has_proxies(values):
            return self._replay(gm, values)
        if not may_trace():
            if chosen is not None:
                return self._run(gm, chosen, values, {})
            return self._fall_back(gm, values, *self._under_compiler(gm, values))
        if chosen is None or chosen in self._outdated:
            found = exclusively(functools.partial(self._trace_for, gm, values))
            if isinstance(found, str):
                return self._fall_back(gm, values, self._cause(gm, values), found)
            chosen = found
        if self._hopeless and self._can_fall_back():
            excuse = self._hopeless.get((chosen, None)) or self._hopeless.get(
                (chosen, kind_of(values))
            )
            if excuse is not None:
                return self._fall_back(gm, values, *excuse)
        return self._run(gm, chosen, values, {})

    def _choose(self, gm: nn.Module, values: Values) -> CompiledGraph | None:
        """A graph that fits and fires every hook, other than the one ``forward`` has tried."""
        last, first = self._last, self.first[0]
        tried = first if first.check.is_open else None
        if last is not None and last is not tried and last.serves(gm, values):
            return last
        for each in self._whole:
            if each is not tried and each is not last and each.serves(gm, values):
                if not torch.compiler.is_compiling():
                    self._last = each
                return each
        return None

    def _run(
        self, gm: nn.Module, compiled: CompiledGraph, values: Values, carried: Mapping
    ) -> object:
        if compiled.elsewhere and compiled.routes is None:
            children = functools.partial(_view(gm).fx_child, "checkpoints")
            compiled.watch_checkpoints(children)
            compiled.routes = self._make_routes(gm, "checkpoints", compiled.elsewhere, ())
        return compiled.run(gm, values, carried, self.compiler)

    def _cause(self, gm: nn.Module, values: Values) -> str:
        """What the first graph, or else the one that comes nearest, assumes in vain."""
        for each in self.first:
            if each.check.broken_fact(gm) is None and each.check.broken_argument(values):
                return str(each.check.broken_argument(values))
        return self.first[0].check.broken_fact(gm) or "nothing changes"

    def _replay(self, gm: nn.Module, values: Values) -> object:
        """Another tracer is calling, with proxies."""
        for each in (*self.first, *self._whole):
            if each.check.broken_fact(gm) is None:
                each.show_hooks()
                return retracing.replay(gm, each.graph, each.provenance.assumptions, values)
        obstacle = "Call the module once as it is now, before another tracer does."
        return self._fall_back(gm, values, self._cause(gm, values), obstacle)

    def _under_compiler(self, gm: nn.Module, values: Values) -> tuple[str, str | None]:
        """Nothing is traced there. That no graph fits is then no fault to warn of."""
        if self._can_fall_back() and self._can_grow():
            return "", None
        advice = "Call the module once like this outside the compiler, or trace the model again."
        return self._cause(gm, values), advice

    def _fall_back(self, gm: nn.Module, values: Values, cause: str, obstacle: str | None) -> object:
        if not self._can_fall_back():
            raise stale_graph(cause, obstacle)
        model = _view(gm).viewed_model()
        if obstacle is not None:
            if not torch.compiler.is_compiling():
                refuse_circle(model)
        args, kwargs = self.first[0].unbind(values)
        result = own_method(model, self.method)(*args, **kwargs)
        if obstacle is not None:  # only now, since a call that the model refuses needs no graph
            vars(gm)[FALLBACKS].note(model, cause, obstacle)
        return result

    def _obstacle(self) -> str | None:
        """Why no further graph may be traced, as a sentence of a message."""
        if self.baseline.is_changed:
            return "An edit by hand belongs to one graph. Trace the model again, and repeat it."
        if self.recipe is None:
            return "Trace the model again as it is now, with example inputs like these."
        if self._is_full():
            return (
                f"The module has max_graphs={self.recipe.max_graphs} graphs already. Raise that, "
                "or keep the module that reads what varies whole, with leaf_modules=."
            )
        return None

    def _trace_for(self, gm: nn.Module, values: Values) -> CompiledGraph | str:
        """A graph for this call, or why there is none."""
        # Another thread may have been quicker, or the caller may hold a `forward` of earlier code.
        fitting = [each for each in self._whole if each.check.holds(gm, values)]
        found = min(fitting, key=lambda each: bool(each.lost), default=None)
        if found is not None:
            found.prepare(gm, with_hooks=bool(self.hooks))
        replaced = found if found in self._outdated else None
        is_good = found is not None and replaced is None and not found.lost
        obstacle = None if replaced else self._obstacle()
        if obstacle is not None or self._growth is None or is_good:
            return found or str(obstacle)
        model, cause = _view(gm).viewed_model(), self._cause(gm, values)
        for each in self._whole:
            self._growth.note_numbers(model, each.provenance.assumptions.facts)
        reason = replaced.reason if replaced else f"an earlier graph assumes that {cause}"
        # A graph that keeps a hooked place whole may cover this call, though another need not.
        needed = list(found.lost) if found else []
        trace = functools.partial(self._trace, gm, values, reason, needed)
        try:
            new = self._growth.attempt((cause, *needed), kind_of(values), trace)
        except TraceError as error:
            result: CompiledGraph | str = f"Tracing it for this call failed. {error}"
            if replaced and replaced.provenance.is_provisional and self._can_fall_back():
                return result
            result = found or result
        else:
            result = self._last = self._add(gm, new)
            self._whole = [*(each for each in self._whole if each is not replaced), new]
        self._outdated = [each for each in self._outdated if each is not replaced]
        self._open_or_close(gm)
        return result

    def _trace(
        self, gm: nn.Module, values: Values, reason: str, needed: list[Hook]
    ) -> CompiledGraph:
        assert self._growth is not None
        view = _view(gm)
        graph = self._growth.trace(view.viewed_model(), *self.first[0].unbind(values))
        new = CompiledGraph(view.fx_adopt(graph), reason, self._carry_on)
        if new.check.names != self.first[0].check.names:
            raise TraceError("Its forward has other parameters now.")
        broken = new.check.broken_argument(values) or new.check.broken_fact(gm)
        if broken is not None:
            raise TraceError(f"The new graph assumes that {broken}, which does not hold either.")
        if any(hook.site.kept_whole_in(graph) for hook in needed):
            raise TraceError("The new graph keeps a hooked place whole too.")
        return new

    # Carrying on after a guard or a hook has stopped a graph

    def _carry_on(self, stopped: CompiledGraph, gm: nn.Module, stop: Stop) -> object:
        branch = stop.point.branch
        try:
            following = self._continuation(stopped, gm, stop)
            if following is None:
                trace = functools.partial(self._trace_on, stopped, gm, stop)
                following = exclusively(trace)
            following.refuse_lost_hooks()
        except BaseException as error:
            stop.give_up(error)
            raise
        carried = {serial: value for serial, value in stop.values.items() if serial < branch}
        return self._run(gm, following, stop.inputs, carried)

    def _continuation(
        self, stopped: CompiledGraph, gm: nn.Module, stop: Stop
    ) -> CompiledGraph | None:
        for each in stopped.continuations.get(stop.point.position, ()):
            fits = each.fits.matches(stop.outcome(), _view(gm).viewed_model())
            if fits and each.check.broken_fact(gm) is None:
                return each
        return None

    def _trace_on(self, stopped: CompiledGraph, gm: nn.Module, stop: Stop) -> CompiledGraph:
        found = self._continuation(stopped, gm, stop)
        if found is not None:
            return found
        is_possible = self._can_grow() and stopped.provenance.replay is not None
        if self._growth is None or not is_possible or not may_trace():
            raise stop.error()
        cause, kind, obstacle = _assumption_in(stop), kind_of(stop.inputs), self._obstacle()
        if obstacle is not None:
            if not self._can_fall_back():
                raise _with_reason(stop.error(), obstacle)
            # One last graph finishes this call. Later ones go to the model before anything runs.
            self._hopeless[stopped.root, None] = cause, obstacle
            self._open_or_close(gm)
        trace = functools.partial(self._trace_continuation, stopped, gm, stop)
        try:
            new = self._growth.attempt(stop.point.node, kind, trace)
        except TraceError as error:
            obstacle = f"Tracing on from there failed. {error}"
            self._hopeless[stopped.root, kind] = cause, obstacle
            self._open_or_close(gm)
            raise _with_reason(stop.error(), obstacle) from error
        if obstacle is not None:
            self._install_hooks(gm, new, is_needed=True)
            return new
        others = stopped.continuations.get(stop.point.position, [])
        stopped.continuations[stop.point.position] = [*others, self._add(gm, new)]
        self._open_or_close(gm)
        return new

    def _trace_continuation(
        self, stopped: CompiledGraph, gm: nn.Module, stop: Stop
    ) -> CompiledGraph:
        assert self.recipe is not None
        view, branch = _view(gm), stop.point.branch
        model = view.viewed_model()
        stopped.hide_hooks()
        graph = self.recipe.trace_on(
            model, stopped.graph, stop.point.node, cast(Mapping, stop.values)
        )
        order = list(view.fx_adopt(graph).nodes)
        earlier = [
            i for i, node in enumerate(order) if node.meta.get(nodes.SERIAL, branch) < branch
        ]
        given = {serial for serial in stop.values if serial < branch}
        resumption = Resumption(max(earlier, default=-1) + 1, given, stop.point.serial)
        reason = f"an earlier graph assumes that {_assumption_in(stop)}"
        new = CompiledGraph(graph, reason, self._carry_on, stopped, resumption)
        if stop.call is not None:
            paths = {id(module): path for path, module in model.named_modules()}
            new.fits = patterns.describe(stop.outcome(), lambda module: paths.get(id(module)))
        new.prepare(gm, with_hooks=bool(self.hooks))
        return new

    # Node hooks

    def add_hooks(self, gm: nn.Module, hooks: Iterable[Hook]) -> None:
        hooks = list(hooks)
        with held():
            self.hooks = self.hooks | dict.fromkeys(hooks)
            try:
                for each in (*self.first, *self.later):
                    each.prepare(gm, with_hooks=True)
                    for hook in hooks:
                        each.add_hook(hook)
            except BaseException:
                self.remove_hooks(gm, hooks)
                raise
            self._hooks_changed(gm)

    def remove_hooks(self, gm: nn.Module, hooks: Iterable[Hook]) -> None:
        gone = set(hooks)
        with held():
            self.hooks = {hook: None for hook in self.hooks if hook not in gone}
            for each in (*self.first, *self.later):
                each.remove_hooks(gone)
            self._hooks_changed(gm)

    def _hooks_changed(self, gm: nn.Module) -> None:
        self._routes = None
        if self.first:
            self._open_or_close(gm)

    def _install_hooks(self, gm: nn.Module, compiled: CompiledGraph, is_needed: bool) -> None:
        if self.hooks or is_needed:
            compiled.prepare(gm, with_hooks=bool(self.hooks))
        for hook in self.hooks:
            compiled.add_hook(hook)

    def hide_hooks(self) -> None:
        """Take the nodes that show the hooks out of the graphs."""
        for each in (*self.first, *self.later):
            each.hide_hooks()

    def routes(self, gm: nn.Module) -> Mapping[str, Route]:
        """The routes for the time that one of the model's methods runs."""
        if self._routes is None:
            self._routes = self._make_routes(
                gm, "methods", self.hooks, self.baseline.changed_modules
            )
        return self._routes

    def _make_routes(
        self, gm: nn.Module, purpose: str, hooks: Iterable[Hook], edited: Iterable[str]
    ) -> dict[str, Route]:
        view = _view(gm)
        model, children = view.viewed_model(), functools.partial(view.fx_child, purpose)
        return exclusively(
            functools.partial(
                routes_for, model, hooks, self.all_graphs(), edited, children, self._ends
            )
        )


def _takes_shortcuts(compiled: CompiledGraph) -> bool:
    """Whether a graph has the branches on data that the model would spare a compiler."""
    return NOT_COMPILED in compiled.provenance.assumptions.ambient


def _placed_hooks(graphs: list[CompiledGraph]) -> set[Hook]:
    return {hook for each in graphs for at in each.active.values() for hook in at.hooks}


def _is_outdated(compiled: CompiledGraph) -> bool:
    """Whether a graph rests on a guess, or was loaded and so cannot carry on after a guard."""
    if compiled.provenance.is_provisional:
        return True
    has_guards = compiled.graph.find_nodes(op="call_function", target=guards.guard)
    return bool(has_guards) and compiled.provenance.replay is None


def _assumption_in(stop: Stop) -> str:
    if stop.call is None:
        return f"this guard holds: {str(stop.error()).partition('. Trace ')[0]}"
    return f"this does not happen: {str(stop.error()).partition('. The graph ')[0]}"


def _with_reason(error: FxHooksError, reason: str) -> FxHooksError:
    return type(error)(f"{error} {reason}")
