"""Tracing further graphs while a traced module is being called, and knowing when not to."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, cast

import torch
from torch import fx, nn

from fxhooks.assumptions.facts import MODEL, lookup
from fxhooks.codegen.entry import TRACE_AGAIN, Values
from fxhooks.codegen.exits import Stop
from fxhooks.codegen.writer import Resumption
from fxhooks.compat import compilers, fx_internals
from fxhooks.errors import TraceError
from fxhooks.ir import guards, node_ids, nodes
from fxhooks.ir.provenance import Attribute, GraphSource
from fxhooks.lock import may_trace
from fxhooks.objects.nesting import Args, Kwargs, leaves
from fxhooks.objects.patterns import Equal, describe, find_module
from fxhooks.runtime.compiled import CompiledGraph, Standing
from fxhooks.runtime.editing import EditableModule
from fxhooks.runtime.fallbacks import NoGraph
from fxhooks.runtime.graphs import GraphSet
from fxhooks.tracing.failures import NeedsOneCall

GROWTH = "_fxhooks_growth"  # a key in a traced module's __dict__

_ATTEMPTS = 3  # how many kinds of input may fail to trace, at one place, before no more are tried
_BAD_INPUTS = 1000  # how many kinds of input on which the model itself raises are remembered
_VALUES_OF_A_SCHEDULE = 3  # an attribute that has had this many numbers is read live
_MISSES = 4  # after this many continuations of one graph, the modules that miss are kept whole


def kind_of(inputs: object) -> Hashable:
    """A key for inputs that will likely trace alike: their structure, shapes, dtypes and flags."""
    return tuple((key, _kind_of_leaf(each)) for key, each in leaves(inputs))


def _kind_of_leaf(value: object) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, None if value.is_nested else tuple(value.shape)
    return value if isinstance(value, int | str) else type(value).__qualname__


def continuation_for(gm: nn.Module, stopped: CompiledGraph, stop: Stop) -> CompiledGraph | None:
    """A kept continuation of ``stopped`` that fits this miss and the model as it is now."""
    for each in stopped.continuations.get(stop.point.position, ()):
        fits = each.fits.matches(stop.outcome(), vars(gm)[MODEL])
        if fits and each.check.broken_fact(gm) is None:
            return each
    return None


class Growth:
    """Adds graphs to a set by its recipe, and learns from each trace how to need fewer.

    It remembers which traces fail, which numbers on the model keep changing, and which modules'
    guards keep missing. Its methods run under the lock. Each first looks whether another thread
    has added the graph meanwhile.
    """

    def __init__(self, graphs: GraphSet) -> None:
        self.graphs, self.recipe = graphs, cast(GraphSource, graphs.recipe)
        # The message of each failed trace, by where it was needed and by the kind of input
        self._failures: dict[Hashable, dict[Hashable, str]] = defaultdict(dict)
        self._bad_inputs: dict[Hashable, dict[Hashable, str]] = defaultdict(dict)
        self._numbers: dict[Attribute, set[object]] = defaultdict(set)
        self._whole_classes: set[type] = set()
        self._has_waited_for_hooks = False

    def first_graph(self, gm: EditableModule, args: Args, kwargs: Kwargs) -> None:
        if self.graphs.first:
            return
        try:
            with self._attempt(None, kind_of((args, kwargs)), "the first call"):
                graph = self.recipe.trace(gm.viewed_model(), args, kwargs)
        except NeedsOneCall as error:
            if self._has_waited_for_hooks:
                raise TraceError(str(error)) from error.__cause__
            self._has_waited_for_hooks = True
            del self._failures[None], self._bad_inputs[None]  # so the next call tries again
            raise
        self.graphs.hooks.resolve_requests(gm, [graph])
        gm._compile([graph])

    def whole_graph(self, gm: EditableModule, values: Values) -> CompiledGraph | NoGraph:
        """A graph for a call that none fits, or that fits one which is due to be traced again."""
        graphs, first, model = self.graphs, self.graphs.first[0], gm.viewed_model()
        old = next((each for each in graphs.whole if each.check.holds(gm, values)), None)
        if old is not None and old.standing is Standing.SERVING:
            return old
        cause = graphs.cause(gm, values)
        self._drop_dead_graphs(gm)
        if old is None and (obstacle := self._obstacle()):
            return NoGraph(cause, obstacle)
        reason = old.reason if old else f"an earlier graph assumes that {cause}"
        try:
            with self._attempt(cause, kind_of(values), reason):
                graph = self.recipe.trace(model, *first.unbind(values), self._scheduled(model))
                new = CompiledGraph(gm, gm.fx_adopt(graph), reason)
                if new.check.names != first.check.names:
                    raise TraceError("Its forward has other parameters now.")
                if broken := new.check.broken_argument(values) or new.check.broken_fact(gm):
                    raise TraceError(f"The new graph assumes that {broken}, which fails too.")
        except TraceError as error:
            # The model's own code is right, where a guess or a loaded graph may not be.
            if old is not None and not gm.fx_has_own_code():
                return old
            failure = f"Tracing it for this call failed. {error}"
            return NoGraph("a call can be traced" if old else cause, failure)
        if graphs.is_tentative():
            others = [each.graph for each in graphs.whole if each is not old]
            graphs.hooks.resolve_requests(gm, [new.graph, *others])
        self._prepare(gm, new)
        if old is not None:  # a guess may have numbered its nodes in another way
            old.standing = Standing.GONE if old.provenance.is_provisional else Standing.REPLACED
        return self._keep(gm, new)

    def continuation(
        self, gm: EditableModule, stopped: CompiledGraph, stop: Stop, values: Values
    ) -> CompiledGraph:
        """A graph that takes over the values of ``stopped``, and finishes the call."""
        if (found := continuation_for(gm, stopped, stop)) is not None:
            return found
        if not (self.graphs.can_grow() and stopped.provenance.replay and may_trace()):
            raise stop.error()
        root, obstacle, error_type = stopped.root, self._obstacle(), type(stop.error())
        if obstacle is not None and not gm.fx_has_own_code():
            raise error_type(f"{stop.error()} {obstacle}")
        try:
            new = self._trace_on(gm, stopped, stop, values)
        except TraceError as error:
            failure = f"Tracing on from there failed. {error}"
            root.dead_ends[kind_of(values)] = NoGraph(stop.assumption(), failure)
            raise error_type(f"{stop.error()} {failure}") from error
        if obstacle is not None:
            # One last graph finishes this call. Later ones go to the model before anything runs.
            root.dead_ends[None] = NoGraph(stop.assumption(), obstacle)
        else:
            others = stopped.continuations.get(stop.point.position, [])
            stopped.continuations[stop.point.position] = [*others, self._keep(gm, new)]
        if stop.point.message is not None:
            root.missed.append(nodes.innermost_module(stop.point.node))
        if self._learns_to_keep_whole(gm.viewed_model(), root):
            self.graphs.set_standing([root], Standing.TO_RETRACE)
        return new

    def _trace_on(
        self, gm: EditableModule, stopped: CompiledGraph, stop: Stop, values: Values
    ) -> CompiledGraph:
        model, point = gm.viewed_model(), stop.point
        reason = f"an earlier graph assumes that {stop.assumption()}"
        stopped.hooks.hide()
        with self._attempt(point.node, kind_of(values), reason):
            graph = self.recipe.trace_on(model, stopped.graph, point.node, cast(Any, stop.values))
            ids = (node_ids.id_of(node) or point.branch for node in gm.fx_adopt(graph).nodes)
            start = max((i + 1 for i, key in enumerate(ids) if key < point.branch), default=0)
            resumption = Resumption(start, set(stop.before_branch()), point.id)
            new = self._prepare(gm, CompiledGraph(gm, graph, reason, stopped, resumption))
        if point.message is None:
            paths = {id(module): path for path, module in model.named_modules()}
            new.fits = describe(stop.outcome(), lambda module: paths.get(id(module)))
        return new

    @compilers.constant_for_dynamo
    def add_general_graphs(self) -> None:
        """For Dynamo, add a graph without shortcuts beside each one that has them and fits now."""
        gm = cast(Any, fx_internals.codegen_of(self.graphs.first[0].graph)).owner()
        reason = "the module is being compiled"
        fitting = [each for each in self.graphs.whole if each.check.broken_fact(gm) is None]
        served = [each.check.arguments for each in fitting if not each.takes_shortcuts]
        for each in fitting if self._obstacle() is None else ():
            if each.check.arguments not in served and not each.provenance.is_provisional:
                with contextlib.suppress(TraceError), self._attempt(each, None, reason):
                    graph = self.recipe.trace_for_leaving(gm.viewed_model(), each.graph)
                    self._keep(gm, self._prepare(gm, CompiledGraph(gm, gm.fx_adopt(graph), reason)))

    def _prepare(self, gm: EditableModule, new: CompiledGraph) -> CompiledGraph:
        new.write(gm.viewed_model(), with_hooks=bool(self.graphs.hooks))
        self.graphs.hooks.install(gm, new, self.graphs.hooks.all)
        return new

    def _keep(self, gm: EditableModule, new: CompiledGraph) -> CompiledGraph:
        self.graphs.later = [*self.graphs.later, new]
        self.graphs.refresh()
        self.graphs.hooks.extend_globs(gm, self.graphs.all_graphs())
        return new

    # When not to trace

    def _obstacle(self) -> str | None:
        """Why no further graph may be traced, as a sentence of a message."""
        if self.graphs.baseline.is_changed:
            return "An edit by hand belongs to one graph. Trace the model again, and repeat it."
        if self.graphs.recipe is None:
            return TRACE_AGAIN
        if self.recipe.max_graphs == 1 or len(self.graphs.descriptions()) >= self.recipe.max_graphs:
            return (
                f"The module has max_graphs={self.recipe.max_graphs} graphs already. Raise that, "
                "or keep the module that reads what varies whole, with leaf_modules=."
            )
        return None

    @contextlib.contextmanager
    def _attempt(self, where: Hashable, kind: Hashable, reason: str) -> Iterator[None]:
        """Wrap a trace, and remember its failure so that later calls do not pay for it again.

        Args:
            where: what needs the trace, such as a broken assumption or a guard's node.
            kind: ``kind_of`` the inputs.
            reason: for the log.

        Raises:
            TraceError: on entry, if this kind of input, or too many kinds, failed at ``where``.
        """
        failed, bad = self._failures[where], self._bad_inputs[where]
        if kind in failed or kind in bad or len(failed) >= _ATTEMPTS:
            raise TraceError(bad.get(kind) or failed.get(kind) or next(iter(failed.values())))
        start = time.perf_counter()
        try:
            yield
        except TraceError as error:
            # The model's own error on a bad input says nothing about other inputs.
            is_the_models = isinstance(error.__cause__, Exception) and len(bad) < _BAD_INPUTS
            (bad if is_the_models else failed)[kind] = str(error)
            raise
        finally:
            seconds = time.perf_counter() - start
            logging.getLogger("fxhooks").info("Traced for %.2f s in a call: %s", seconds, reason)

    def _drop_dead_graphs(self, gm: nn.Module) -> None:
        """Drop each graph that does not fit, and was made while a module lived that is gone."""
        graphs = self.graphs
        stale = [each for each in graphs.whole if each.check.broken_fact(gm) is not None]
        for each in graphs.every:
            if each.root in stale or each.root not in graphs.whole:
                each.check.state.snapshot = None  # it would keep replaced modules alive
        dead = [each for each in stale if any(module() is None for module in each.modules)]
        graphs.set_standing(dead if graphs.can_grow() else (), Standing.GONE)

    # How to need fewer graphs

    def _scheduled(self, model: nn.Module) -> frozenset[Attribute]:
        """The numeric attributes that keep changing, which the next graph should read live.

        A graph that assumed such a value, as of an annealed temperature, would serve only once.
        """
        for fact in (fact for each in self.graphs.whole for fact in each.check.state.facts):
            if isinstance(fact.pattern, Equal) and type(fact.pattern.value) in (int, float):
                owner = find_module(model, fact.path)
                now = None if owner is None else lookup(owner, fact.name)
                if type(now) in (int, float) and now != fact.pattern.value:
                    self._numbers[fact.path, fact.name].update((fact.pattern.value, now))
        numbers = self._numbers.items()
        return frozenset(key for key, seen in numbers if len(seen) >= _VALUES_OF_A_SCHEDULE)

    def _learns_to_keep_whole(self, model: nn.Module, root: CompiledGraph) -> bool:
        """Whether ``root`` had better be traced again, with the modules that miss as leaves.

        Each guard that can go both ways doubles the number of paths. A Swin has several in each
        layer, on whether the image needs padding, so it would never have a graph for every size.
        """
        if len(root.missed) < (1 if self._whole_classes else _MISSES) or not any(root.missed):
            return False
        # The other guards on sizes would miss next, at two traces for each class of module.
        checks = root.graph.find_nodes(op="call_function", target=guards.guard)
        varying = {*root.missed, *map(nodes.innermost_module, filter(_tests_a_size, checks))}
        classes = {type(find_module(model, path)) for path in varying if path}
        if classes <= self._whole_classes:
            return False
        self._whole_classes |= classes
        paths = (path for path, each in model.named_modules() if path and type(each) in classes)
        self.recipe = self.recipe.keeping_whole(frozenset(paths))
        return True


def _tests_a_size(guard: fx.Node) -> bool:
    tested = (each for test in guard.all_input_nodes for each in (test, *test.all_input_nodes))
    return any(each.meta.get(nodes.TENSOR) is False for each in tested)
