"""The choice of a graph for each call of a traced module.

A call goes down this list until something serves it:

1. A whole graph whose entry check holds. The one that served last is tried first. Two kinds are
   passed over: one that is due to be traced again (``Standing.TO_RETRACE``) goes to step 2, which
   replaces it; one with a *dead end* for this kind of call goes to step 3, if that is possible.
2. A new graph, traced on this call's arguments and kept. That needs a recipe, room under
   ``max_graphs``, no edit by hand, and no compiler running. A replacement needs no room.
3. The model's own code. That warns once for each cause. It is silent if only a compiler prevented
   a trace, if the model itself has node hooks, or if a hooked module is checkpointed by hooks.
4. ``GuardError``, if the module has no such code, as when its graph was edited.

A graph that has started may stop at a guard. It is too late then for the list, since hooks and
writes must not happen twice. A *continuation* takes over the graph's values and finishes the call.
The first one kept there whose facts hold is used, and its own guard tests the value. Otherwise:

- If tracing one fails, this call raises, and the graph gets a dead end for such inputs.
- If there is no room to keep one, it finishes this call, and the dead end holds for all inputs.
- If none may be traced, as with ``max_graphs=1``, the call raises and leaves no dead end.

Take a ViT that was traced in eval mode on 224 pixels, with ``max_graphs=3``:

- Eval, 224 pixels. The entry check of the first graph, A, holds.
- Train, 224. A assumes that ``training`` is false, so step 2 traces graph B.
- Eval, 256. A's entry check holds, since it knows no sizes. Its guard before the position embedding
  misses, and continuation C is traced. Each further such call runs A up to that guard, then C.
- Eval, 288. A runs, then C, whose own guard misses. There is no room for a fourth graph, so the
  next continuation only finishes this call, and A gets a dead end.
- Eval, any size. A fits but has a dead end, so step 3 serves.

Two callers differ. Another tracer's proxies get a copy of a graph's nodes. A compiler avoids a
graph that *takes shortcuts*: the branches on data that the model would have spared a compiler.
"""

from collections.abc import Mapping
from functools import partial
from typing import cast

from torch.compiler import is_compiling, is_dynamo_compiling

from fxhooks.codegen import retracing
from fxhooks.codegen.entry import Values, stale_graph
from fxhooks.codegen.exits import Stop, unwind
from fxhooks.compat import compilers
from fxhooks.errors import GuardError, TraceError
from fxhooks.lock import exclusively, may_trace, uncompiled
from fxhooks.objects.copies import own_forward_of
from fxhooks.objects.nesting import Args, Kwargs
from fxhooks.runtime.compiled import Carried, CompiledGraph, Standing
from fxhooks.runtime.editing import EditableModule
from fxhooks.runtime.fallbacks import FALLBACKS, NoGraph, refuse_circle
from fxhooks.runtime.growth import GROWTH, Growth, continuation_for, kind_of
from fxhooks.tracing.failures import NeedsOneCall


class Dispatch:
    """One call of a traced module, with the value of each parameter of its ``forward``.

    Dynamo follows this code under ``torch.compile``, so there it must not write to the graphs.
    """

    def __init__(self, gm: EditableModule, values: Values) -> None:
        self.gm, self.values, self.graphs = gm, values, gm.graph_set()
        self.growth: Growth = gm.__dict__[GROWTH]

    def serve(self) -> object:
        if self.graphs.hooks.all and not is_compiling():
            return self.graphs.hooks.serving(self.gm, self._serve)
        return self._serve()

    def _serve(self) -> object:
        found = self._choose_for_compiler() if is_compiling() else self._choose()
        if not isinstance(found, CompiledGraph) and retracing.has_proxies(self.values):
            return self._replay()
        if found is None or (isinstance(found, CompiledGraph) and not found.is_ready()):
            found = self._second_choice(found)
        if isinstance(found, NoGraph):
            return _fall_back(self.gm, *self.graphs.first[0].unbind(self.values), found)
        return self._run(found, {})

    def _choose(self) -> CompiledGraph | NoGraph | None:
        graphs, last = self.graphs, self.graphs.last
        if graphs.hooks.all and graphs.hooks.is_checkpointed_by_hooks(self.gm.viewed_model()):
            return NoGraph("no hooked module is checkpointed by hooks")
        if last is not None and last.check.holds(self.gm, self.values):
            return last
        for each in graphs.whole:
            if each is not last and each.check.holds(self.gm, self.values):
                graphs.last = each
                return each
        return None

    def _choose_for_compiler(self) -> CompiledGraph | NoGraph | None:
        graphs, prefers_own_code = self.graphs, False
        if is_dynamo_compiling():
            compilers.guard_hook_tables()
        if graphs.first[0].takes_shortcuts:
            # Dynamo cannot fire node hooks in the model's own code, but leaves the model as it is,
            # so a graph can be traced. torch.export can fire them, but has made the weights fake.
            if is_dynamo_compiling() and (graphs.hooks.all or graphs.is_edited()):
                self.growth.add_general_graphs()
            else:
                prefers_own_code = self.gm.fx_has_own_code()
        for each in graphs.general_first:
            is_passed_over = prefers_own_code and each.takes_shortcuts
            if not is_passed_over and each.check.holds(self.gm, self.values):
                return each
        return NoGraph("") if prefers_own_code else None

    def _second_choice(self, chosen: CompiledGraph | None) -> CompiledGraph | NoGraph:
        """Steps 2 to 4: no graph fits, or ``chosen`` is due to be retraced or has dead ends."""
        gm, values = self.gm, self.values
        if own_forward_of(gm.viewed_model()) is not None:  # node hooks on the eager model
            return NoGraph("the model itself has no node hooks")
        if not may_trace():
            if chosen is not None:
                return chosen
            if gm.fx_has_own_code() and self.graphs.can_grow():  # a trace would have found a graph
                return NoGraph("")
            advice = "Call the module once like this outside the compiler, or trace it again."
            return NoGraph(self.graphs.cause(gm, values), advice)
        found: CompiledGraph | NoGraph | None = chosen
        if chosen is None or chosen.standing is Standing.TO_RETRACE:
            found = exclusively(partial(self.growth.whole_graph, gm, values))
        if isinstance(found, CompiledGraph) and found.dead_ends and gm.fx_has_own_code():
            return found.dead_ends.get(None) or found.dead_ends.get(kind_of(values), found)
        return cast(CompiledGraph, found)

    def _replay(self) -> object:
        """Serve another tracer's proxies, by copying a graph that fits the model into its trace."""
        gm, values = self.gm, self.values
        for each in (*self.graphs.first, *self.graphs.whole):
            if each.check.broken_fact(gm) is None:
                each.hooks.show()
                return retracing.replay(gm, each.graph, each.provenance.assumptions, values)
        obstacle = "Call the module once as it is now, before another tracer does."
        why = NoGraph(self.graphs.cause(gm, values), obstacle)
        return _fall_back(gm, *self.graphs.first[0].unbind(values), why)

    def _run(self, graph: CompiledGraph, carried: Carried) -> object:
        """Run a graph, hiding the ``Scope`` of any calling method so that no hook fires twice."""
        graphs, elsewhere = self.graphs, graph.hooks.elsewhere
        if not elsewhere and (not graphs.watches_methods() or is_compiling()):
            return self._run_to_end(graph, carried, graph.hooks.active)
        fire, run = graphs.hooks.firing.run_graph, partial(self._run_to_end, graph, carried)
        given = self.gm.viewed_model(), graphs.method, graph, self.values, run
        return uncompiled(fire, *given) if elsewhere else fire(*given)

    def _run_to_end(self, graph: CompiledGraph, carried: Carried, hooked: Mapping) -> object:
        """Run a graph's program, and a continuation if that stops."""
        gm, compiler = self.gm, self.graphs.compiler
        program = (None if compiler is None else compiler(graph, gm)) or graph.program()
        stop = program(gm, self.values, hooked, carried)
        if not isinstance(stop, Stop):
            return stop
        stop.values = {**carried, **stop.values}
        try:
            trace = partial(self.growth.continuation, gm, graph, stop, self.values)
            following = continuation_for(gm, graph, stop) or exclusively(trace)
        except BaseException as error:
            unwind(error, *stop.opened)
            raise
        return self._run(following, stop.before_branch())


def serve_first_call(gm: EditableModule, args: Args, kwargs: Kwargs) -> object:
    """Serve a call of a module that was made with no graph, as its model needs examples."""
    graphs, obstacle = gm.graph_set(), None
    if graphs.recipe is None:
        gm.fx_graphs()  # this raises the error of the trace
    if not graphs.first and may_trace() and own_forward_of(gm.viewed_model()) is None:
        try:
            exclusively(partial(vars(gm)[GROWTH].first_graph, gm, args, kwargs))
        except TraceError as error:
            if not gm.fx_has_own_code():
                raise
            # A root may read what its hooks store, which is there from the second call on.
            obstacle = None if isinstance(error, NeedsOneCall) else str(error)
    if graphs.first:
        return type(gm).forward(gm, *args, **kwargs)
    if not gm.fx_has_own_code():
        raise GuardError(
            f"This {type(gm).__name__} is traced at its first call, which cannot be inside a "
            "compiler. Call it once outside, or trace it with example inputs."
        )
    for request in graphs.hooks.requests:
        if not request.hooks:  # this raises, as only a graph could have had its name
            request.resolve([], gm)
    return _fall_back(gm, args, kwargs, NoGraph("a call can be traced", obstacle))


def _fall_back(gm: EditableModule, args: Args, kwargs: Kwargs, why: NoGraph) -> object:
    if not gm.fx_has_own_code():
        raise stale_graph(why.cause, why.obstacle)
    model = gm.viewed_model()
    if why.obstacle is not None and not is_compiling():
        refuse_circle(model)
    result = gm.fx_own_code(args, kwargs)
    if why.obstacle is not None:  # only now, since a call that the model refuses needs no graph
        vars(gm)[FALLBACKS].note(model, why)
    return result
