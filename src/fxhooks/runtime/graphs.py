"""The graphs of one traced module, and the choice between them at each call.

A call goes down this list until something serves it:

1. The generated ``forward`` runs the first graph if its entry check holds. It skips this step while
   the module has node hooks or a compiler, or the first graph has a continuation, has a dead end
   or is not ``Standing.SERVING``. The first graph then takes part in step 2.
2. A whole graph whose entry check holds runs. The one that served last is tried first, then those
   traced on demand, then the first graphs. If the one that fits is ``TO_RETRACE``, the call goes to
   step 3, which replaces it. If it has a *dead end* for this kind of call (a guard after which no
   continuation could be traced or kept), the call goes to step 4, where that is possible.
3. A new graph is traced on this call's arguments, and kept. That needs a recipe, room under
   ``max_graphs``, no edit by hand, and no compiler running.
4. The model's own code runs. That warns if ``NoGraph.obstacle`` is set.
5. ``GuardError``, if the module has no such code.

Two callers take other paths. Another tracer's proxies get a copy of a graph's nodes (``_replay``).
A compiler avoids a graph with branches on data that the model would spare it (``serve``).

A graph that has started may stop at a guard. A *continuation* then takes over its values, and
finishes the call. Take a ViT that was traced in eval mode on 224 pixels. In training, ``training is
False`` fails at the entry, so step 3 adds a whole graph. On 256 pixels the entry check holds, since
it knows no sizes. The guard before the position embedding misses, and a continuation is added.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import cast

import torch
from torch import fx, nn

from fxhooks.assumptions.facts import NOT_COMPILED, own_method
from fxhooks.codegen import retracing
from fxhooks.codegen.entry import Values, stale_graph
from fxhooks.codegen.exits import Stop
from fxhooks.compat import compilers, fx_internals
from fxhooks.eager.hook import Hook
from fxhooks.errors import FxHooksError, GuardError, TraceError, UnreachableHookWarning
from fxhooks.ir import guards
from fxhooks.ir.provenance import GraphSource
from fxhooks.lock import exclusively, may_trace, uncompiled
from fxhooks.objects.copies import forward_of
from fxhooks.objects.nesting import Args, Kwargs
from fxhooks.runtime.compiled import CompiledGraph, Program, Standing
from fxhooks.runtime.edits import Baseline
from fxhooks.runtime.fallbacks import FALLBACKS, refuse_circle
from fxhooks.runtime.growth import Growth, View, assumption_in, kind_of
from fxhooks.runtime.node_hooks import NodeHooks
from fxhooks.tracing.failures import NeedsOneCall

GRAPHS = "_fxhooks_graphs"  # a key in a traced module's __dict__


@dataclasses.dataclass(frozen=True)
class NoGraph:
    """Why no graph serves a call.

    Attributes:
        cause: what the nearest graph assumes in vain.
        obstacle: why none is traced, as a sentence; ``None`` if that is nothing to warn of.
    """

    cause: str
    obstacle: str | None = None


class GraphSet:
    """Holds the graphs and the node hooks of a traced module. Its replicas share one set.

    The module's ``forward`` is the first graph's code, and hands ``serve`` every call that needs
    more. Lists here are replaced, never changed, so a call in another thread needs no lock.

    Attributes:
        first: the graphs that the module was made with. Users can reach and edit only these.
        later: those that were traced on demand, continuations included.
        is_model: whether the graphs were made to compute what the model's own method does.
    """

    def __init__(self, recipe: GraphSource | None, is_model: bool) -> None:
        self.recipe, self.is_model = recipe, is_model
        self.method = "forward" if recipe is None else getattr(recipe, "method", "forward")
        self.first: list[CompiledGraph] = []
        self.later: list[CompiledGraph] = []
        self.code: list[fx.graph.PythonCode] = []  # of each of the first graphs
        self.hooks = NodeHooks(self._every, self._refresh)
        self.baseline = Baseline()
        self.compiler: Callable[..., Program | None] | None = None  # see `fxhooks.compile`
        self._growth = None if recipe is None else Growth(recipe)
        self._whole: list[CompiledGraph] = []  # those that a call can start in
        self._for_compilers: list[CompiledGraph] = []  # the same, the most general first
        self._last: CompiledGraph | None = None  # the one that served the last call

    # The graphs

    def compile(self, gm: nn.Module, graphs: list[fx.Graph]) -> None:
        """Make these the first graphs."""
        self.hide_hooks()
        first = [CompiledGraph(each, "the first trace", self._carry_on) for each in graphs]
        code = [each.write_forward() for each in first]
        placed = self._placed_hooks()
        if self.first:  # someone may still hold the old `forward`
            self.first[0].check.is_open = False
        self.first, self.later, self.code = first, [], code
        self.baseline.compare(graphs, [each.src for each in code])
        first[0].check.serve = self.serve
        for each in first:
            if self._can_grow() and (each.provenance.is_provisional or _cannot_carry_on(each)):
                each.standing = Standing.TO_RETRACE
            self._make_ready(gm, each, needs_program=each is not first[0])
        self._refresh(gm)
        for hook in placed - self._placed_hooks():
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
        """The graphs and continuations in which names are found."""
        return [each.graph for each in self._every() if each.root.standing is not Standing.GONE]

    def descriptions(self) -> list[tuple[fx.Graph, str]]:
        """Each graph that can serve calls, with why it was traced."""
        return [(each.graph, each.reason) for each in self._every() if each.root in self._whole]

    def is_edited(self) -> bool:
        """Whether the graphs, node hooks aside, may differ from what the model does."""
        return not self.is_model or self.baseline.is_changed

    def mark_edited(self, gm: nn.Module, modules: set[str]) -> None:
        """Take note that the graphs were edited by hand before they were copied or saved."""
        self.baseline.mark_changed(modules)
        for each in self.first:
            each.standing = Standing.SERVING
        self._refresh(gm)

    def mark_loaded(self, gm: nn.Module) -> None:
        """Take note that the graphs were saved. The model's code may have changed since."""
        for each in self.first if self._can_grow() else ():
            each.standing = Standing.TO_RETRACE
        self._refresh(gm)

    def use_compiler(self, gm: nn.Module, compiler: Callable[..., Program | None]) -> None:
        """From now on, ask ``compiler`` for the program of each graph that is about to run."""
        self.compiler = compiler
        self._refresh(gm)

    def is_simple(self, gm: nn.Module) -> bool:
        """Whether the first graph is all that a call is known to need now."""
        first = self.first[0] if self.first else None
        if first is None or first.continuations or first.elsewhere:
            return False
        return not first.check.is_closed_to_compilers and first.check.broken_fact(gm) is None

    def is_tentative(self) -> bool:
        """Whether the names may yet change, as no graph has been traced on real values."""
        due = Standing.TO_RETRACE
        return all(each.standing is due and each.provenance.is_provisional for each in self._whole)

    def _every(self) -> list[CompiledGraph]:
        return [*self.first, *self.later]

    def _can_grow(self) -> bool:
        has_recipe = self.recipe is not None and self.recipe.max_graphs > 1
        return has_recipe and not self.baseline.is_changed

    def _make_ready(self, gm: nn.Module, new: CompiledGraph, needs_program: bool = True) -> None:
        self.hooks.install(gm, new)
        if needs_program:
            new.prepare(gm, with_hooks=bool(self.hooks))
        new.note_modules(cast(View, gm).viewed_model())

    def _add(self, gm: nn.Module, new: CompiledGraph) -> None:
        self._make_ready(gm, new)
        self.later = [*self.later, new]

    def _refresh(self, gm: nn.Module) -> None:
        """Follow a change. ``forward`` runs its own graph, unless the set must see every call."""
        if not self.first:
            return
        first, can_start = self.first[0], (Standing.SERVING, Standing.TO_RETRACE)
        self.later = [each for each in self.later if each.root.standing is not Standing.GONE]
        # Later graphs come first, or a first graph that fits too would hide one's replacement.
        every = (*self.later, *self.first)
        self._whole = [e for e in every if e.root is e and e.standing in can_start]
        self._for_compilers, self._last = sorted(self._whole, key=_takes_shortcuts), None
        # `forward` has a variable for each node, which makes stopping at a guard slow.
        is_plain = first.standing is Standing.SERVING and not (
            first.dead_ends or first.continuations
        )
        is_open = is_plain and not self.hooks and self.compiler is None
        if not is_open or _takes_shortcuts(first):
            first.prepare(gm, with_hooks=bool(self.hooks))
        first.check.is_open, first.check.is_closed_to_compilers = is_open, _takes_shortcuts(first)

    # Serving a call

    def serve(self, gm: nn.Module, values: Values) -> object:
        """Answer a call that ``forward`` has not run its own graph for."""
        is_compiling = torch.compiler.is_compiling()
        if is_compiling and self.first[0].check.is_closed_to_compilers:
            if not (self.hooks.all or self.is_edited()):
                return self._fall_back(gm, values, NoGraph(""))
            # Dynamo leaves the model as it is, so a graph can be traced. torch.export has made
            # the weights fake, but can run the model's own code with the hooks.
            is_dynamo = torch.compiler.is_dynamo_compiling()
            if is_dynamo:
                self.add_general_graphs()
            prefers_own_code = not is_dynamo and cast(View, gm).fx_has_own_code()
            for each in self._for_compilers:
                is_passed_over = prefers_own_code and _takes_shortcuts(each)
                if not is_passed_over and each.check.holds(gm, values):
                    return self._run(gm, each, values, {})
            if prefers_own_code:
                return self._fall_back(gm, values, NoGraph(""))
        if self.hooks.all and not is_compiling:
            return self.hooks.serving(gm, functools.partial(self._serve_hooked, gm, values))
        return self._serve(gm, values)

    def _serve_hooked(self, gm: nn.Module, values: Values) -> object:
        model = cast(View, gm).viewed_model()
        if self.hooks.firing.is_checkpointed_by_hooks(model, self.hooks.all):
            return self._fall_back(gm, values, NoGraph("no hooked module is checkpointed by hooks"))
        return self._serve(gm, values)

    def _serve(self, gm: nn.Module, values: Values) -> object:
        chosen = self._choose(gm, values)
        if chosen is not None and chosen.standing is Standing.SERVING and not chosen.dead_ends:
            return self._run(gm, chosen, values, {})
        if retracing.has_proxies(values):
            return self._replay(gm, values)
        found = self._second_choice(gm, values, chosen)
        if isinstance(found, NoGraph):
            return self._fall_back(gm, values, found)
        return self._run(gm, found, values, {})

    def _choose(self, gm: nn.Module, values: Values) -> CompiledGraph | None:
        """A graph that fits, other than the one that ``forward`` has tried."""
        last, first = self._last, self.first[0]
        tried = first if first.check.is_open else None
        if last is not None and last is not tried and last.check.holds(gm, values):
            return last
        for each in self._whole:
            if each is not tried and each is not last and each.check.holds(gm, values):
                if not torch.compiler.is_compiling():
                    self._last = each
                return each
        return None

    def _second_choice(
        self, gm: nn.Module, values: Values, chosen: CompiledGraph | None
    ) -> CompiledGraph | NoGraph:
        """For a call that no graph fits, or only one that has something against it."""
        view = cast(View, gm)
        if forward_of(view.viewed_model()) is not None:  # only its own code fires them
            return NoGraph("the model itself has no node hooks")
        if not may_trace():
            if chosen is not None:
                return chosen
            if view.fx_has_own_code() and self._can_grow():  # a trace would have found a graph
                return NoGraph("")
            advice = "Call the module once like this outside the compiler, or trace it again."
            return NoGraph(self._cause(gm, values), advice)
        found: CompiledGraph | NoGraph | None = chosen
        if chosen is None or chosen.standing is Standing.TO_RETRACE:
            found = exclusively(functools.partial(self._trace_for, gm, values))
        if isinstance(found, CompiledGraph) and found.dead_ends and view.fx_has_own_code():
            why = found.dead_ends.get(None) or found.dead_ends.get(kind_of(values))
            return found if why is None else NoGraph(*why)
        return cast(CompiledGraph | NoGraph, found)

    def _run(
        self, gm: nn.Module, compiled: CompiledGraph, values: Values, carried: Mapping
    ) -> object:
        program = compiled.program(gm, self.compiler)
        may_be_watched = self.hooks.all or self.baseline.is_changed  # if a method is the caller
        if not compiled.elsewhere and (not may_be_watched or torch.compiler.is_compiling()):
            return program(gm, values, compiled.active, carried)
        run = functools.partial(self.hooks.firing.run_graph, gm, self.method, compiled, program)
        return uncompiled(run, values, carried) if compiled.elsewhere else run(values, carried)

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
        return self._fall_back(gm, values, NoGraph(self._cause(gm, values), obstacle))

    # The model's own code

    def _fall_back(self, gm: nn.Module, values: Values, why: NoGraph) -> object:
        if not cast(View, gm).fx_has_own_code():
            raise stale_graph(why.cause, why.obstacle)
        args, kwargs = self.first[0].unbind(values)
        return self._run_own_code(gm, tuple(args), kwargs, why)

    def _run_own_code(self, gm: nn.Module, args: Args, kwargs: Kwargs, why: NoGraph) -> object:
        model = cast(View, gm).viewed_model()
        if why.obstacle is not None and not torch.compiler.is_compiling():
            refuse_circle(model)
        result = cast(View, gm).fx_own_code(args, kwargs)
        if why.obstacle is not None:  # only now, since a call that the model refuses needs no graph
            vars(gm)[FALLBACKS].note(model, why.cause, why.obstacle)
        return result

    def run_model(self, model: nn.Module, method: str, args: Args, kwargs: Kwargs) -> object:
        """Call the model's own method in place of a graph, and fire the node hooks in it."""
        if not self.hooks.all:
            return own_method(model, method)(*args, **kwargs)
        return uncompiled(self.hooks.firing.run_model, model, method, self.hooks.all, args, kwargs)

    def run_method(
        self, gm: nn.Module, method: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        """Call another of the model's methods on the traced module, and fire the hooks in it."""
        state = self.hooks.all, self.baseline, self.all_graphs()
        return uncompiled(self.hooks.firing.run_method, gm, method, *state, args, kwargs)

    # Tracing a whole graph

    def serve_first_call(
        self, gm: nn.Module, args: Args, kwargs: Kwargs, adopt: Callable[[fx.Graph], None]
    ) -> object:
        """Serve a call of a module that has no graph yet, and give ``adopt`` its first one."""
        view, obstacle = cast(View, gm), None
        if may_trace() and forward_of(view.viewed_model()) is None:
            try:
                exclusively(functools.partial(self._trace_first, gm, args, kwargs, adopt))
            except TraceError as error:
                if not view.fx_has_own_code():
                    raise
                # A root may read what its hooks store, which is there from the second call on.
                obstacle = None if isinstance(error, NeedsOneCall) else str(error)
            else:
                return type(gm).forward(gm, *args, **kwargs)
        if not view.fx_has_own_code():
            raise GuardError(
                f"This {type(gm).__name__} is traced at its first call, which cannot be inside a "
                "compiler. Call it once outside, or trace it with example inputs."
            )
        for request in self.hooks.requests:
            if not request.hooks:  # this raises, as only a graph could have had its name
                request.resolve([], gm)
        return self._run_own_code(gm, args, kwargs, NoGraph("a call can be traced", obstacle))

    def _trace_first(
        self, gm: nn.Module, args: Args, kwargs: Kwargs, adopt: Callable[[fx.Graph], None]
    ) -> None:
        if self._growth is not None and not self.first:  # another thread may have been quicker
            graph = self._growth.first_graph(cast(View, gm), args, kwargs)
            self.hooks.resolve_requests(gm, [graph])
            adopt(graph)

    def _trace_for(self, gm: nn.Module, values: Values) -> CompiledGraph | NoGraph:
        # Another thread may have been quicker, or the caller may hold a `forward` of earlier code.
        found = next((each for each in self._whole if each.check.holds(gm, values)), None)
        if found is not None:
            found.prepare(gm, with_hooks=bool(self.hooks))
            if found.standing is Standing.SERVING:
                return found
        cause = self._cause(gm, values)
        self._drop_dead_graphs(gm)
        obstacle = None if found else self._obstacle()
        if obstacle is not None or self._growth is None:
            return NoGraph(cause, obstacle)
        reason = found.reason if found else f"an earlier graph assumes that {cause}"
        try:
            new = self._growth.whole_graph(gm, self.first[0], self._whole, values, cause, reason)
        except TraceError as error:
            # The model's own code is right, where a guess or a loaded graph may not be.
            if found is None or cast(View, gm).fx_has_own_code():
                cause = "a call can be traced" if found else cause
                return NoGraph(cause, f"Tracing it for this call failed. {error}")
            return found
        if self.is_tentative():
            others = [each.graph for each in self._whole if each is not found]
            self.hooks.resolve_requests(gm, [new.graph, *others])
        self._add(gm, new)
        if found is not None:  # a guess may have numbered its nodes in another way
            found.standing = Standing.GONE if found.provenance.is_provisional else Standing.REPLACED
        self._refresh(gm)
        self.hooks.extend_globs(gm, self.all_graphs())
        return new

    @compilers.constant_for_dynamo
    def add_general_graphs(self) -> None:
        """Trace for leaving in place of each graph that takes shortcuts, and fits the model now."""
        gm = fx_internals.codegen_of(self.first[0].graph).owner()  # type: ignore[attr-defined]
        fitting = [each for each in self._whole if each.check.broken_fact(gm) is None]
        served = [each.check.arguments for each in fitting if not _takes_shortcuts(each)]
        for each in fitting if self._growth and self._obstacle() is None else ():
            if each.check.arguments not in served and not each.provenance.is_provisional:
                with contextlib.suppress(TraceError):
                    self._add(gm, cast(Growth, self._growth).general_graph(gm, each))
        self._refresh(gm)

    def _obstacle(self) -> str | None:
        """Why no further graph may be traced, as a sentence of a message."""
        if self.baseline.is_changed:
            return "An edit by hand belongs to one graph. Trace the model again, and repeat it."
        if self.recipe is None:
            return "Trace the model again as it is now, with example inputs like these."
        if self.recipe.max_graphs == 1 or len(self.descriptions()) >= self.recipe.max_graphs:
            return (
                f"The module has max_graphs={self.recipe.max_graphs} graphs already. Raise that, "
                "or keep the module that reads what varies whole, with leaf_modules=."
            )
        return None

    def _drop_dead_graphs(self, gm: nn.Module) -> None:
        """Drop each graph that does not fit, and was made while a module lived that is gone."""
        stale = [each for each in self._whole if each.check.broken_fact(gm) is not None]
        for each in self._every():
            if each.root in stale or each.root not in self._whole:
                each.check.state.snapshot = None  # it would keep replaced modules alive
        for each in stale if self._can_grow() else ():
            if each.has_lost_a_module():
                each.standing = Standing.GONE
        self._refresh(gm)

    # Carrying on after a guard or a hook has stopped a graph

    def _carry_on(self, stopped: CompiledGraph, gm: nn.Module, stop: Stop) -> object:
        try:
            following = stopped.continuation_for(gm, stop) or exclusively(
                functools.partial(self._trace_on, stopped, gm, stop)
            )
        except BaseException as error:
            stop.give_up(error)
            raise
        branch = stop.point.branch
        carried = {key: value for key, value in stop.values.items() if key < branch}
        return self._run(gm, following, stop.inputs, carried)

    def _trace_on(self, stopped: CompiledGraph, gm: nn.Module, stop: Stop) -> CompiledGraph:
        if (found := stopped.continuation_for(gm, stop)) is not None:
            return found
        is_possible = self._can_grow() and stopped.provenance.replay is not None
        if self._growth is None or not is_possible or not may_trace():
            raise stop.error()
        root, cause, obstacle = stopped.root, assumption_in(stop), self._obstacle()
        if obstacle is not None and not cast(View, gm).fx_has_own_code():
            raise _with_reason(stop.error(), obstacle)
        try:
            new = self._growth.continuation(gm, stopped, stop)
        except TraceError as error:
            failure = f"Tracing on from there failed. {error}"
            root.dead_ends[kind_of(stop.inputs)] = cause, failure
            self._refresh(gm)
            raise _with_reason(stop.error(), failure) from error
        if obstacle is not None:
            # One last graph finishes this call. Later ones go to the model before anything runs.
            root.dead_ends[None] = cause, obstacle
            self._make_ready(gm, new)
        else:
            self._add(gm, new)
            self.hooks.extend_globs(gm, self.all_graphs())
            others = stopped.continuations.get(stop.point.position, [])
            stopped.continuations[stop.point.position] = [*others, new]
        if self._growth.learns_to_keep_whole(cast(View, gm).viewed_model(), root, stop):
            root.standing = Standing.TO_RETRACE
        self._refresh(gm)
        return new

    # Node hooks

    def add_hooks(self, gm: nn.Module, hooks: Iterable[Hook]) -> None:
        self.hooks.add(gm, hooks)

    def hide_hooks(self) -> None:
        """Take the nodes that show the hooks out of the graphs."""
        for each in self._every():
            each.hide_hooks()

    def _placed_hooks(self) -> set[Hook]:
        return {hook for hook in self.hooks if any(e.has_place_for(hook) for e in self.first)}


def _takes_shortcuts(compiled: CompiledGraph) -> bool:
    """Whether a graph has the branches on data that the model would spare a compiler."""
    return NOT_COMPILED in compiled.provenance.assumptions.ambient


def _cannot_carry_on(compiled: CompiledGraph) -> bool:
    """A continuation replays the trace that made a graph, and a copy has lost that trace's log."""
    has_guards = compiled.graph.find_nodes(op="call_function", target=guards.guard)
    return bool(has_guards) and compiled.provenance.replay is None


def _with_reason(error: FxHooksError, reason: str) -> FxHooksError:
    return type(error)(f"{error} {reason}")
