"""Tracing further graphs while a traced module is being called, and knowing when not to."""

import functools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Protocol, TypeVar, cast

import torch
from torch import fx, nn

from fxhooks.assumptions.facts import Fact, lookup
from fxhooks.codegen.entry import Values
from fxhooks.codegen.exits import Stop
from fxhooks.codegen.writer import Resumption
from fxhooks.errors import TraceError
from fxhooks.ir import guards, node_ids, nodes
from fxhooks.ir.provenance import Attribute, GraphSource
from fxhooks.objects import patterns
from fxhooks.objects.nesting import Args, Kwargs, leaves
from fxhooks.objects.patterns import Equal, find_module
from fxhooks.runtime.compiled import CompiledGraph
from fxhooks.tracing.failures import NeedsOneCall

Result = TypeVar("Result")

_log = logging.getLogger("fxhooks")

_ATTEMPTS = 3  # how many kinds of input may fail to trace, at one place, before no more are tried
_BAD_INPUTS = 1000  # how many kinds of input on which the model itself raises are remembered
_VALUES_OF_A_SCHEDULE = 3  # an attribute that has had this many numbers is read live
_MISSES = 4  # after this many continuations of one graph, the modules that miss are kept whole


class View(Protocol):
    """The traced module that is being called. ``TracedModule`` describes these methods."""

    def viewed_model(self) -> nn.Module: ...
    def fx_adopt(self, graph: fx.Graph) -> fx.Graph: ...
    def fx_has_own_code(self) -> bool: ...
    def fx_own_code(self, args: Args, kwargs: Kwargs) -> object: ...


def kind_of(inputs: object) -> Hashable:
    """What is the same about calls that will most likely fare the same in a trace."""
    return tuple((key, _kind_of_leaf(each)) for key, each in leaves(inputs))


def _kind_of_leaf(value: object) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, None if value.is_nested else tuple(value.shape)
    return value if isinstance(value, int | str) else type(value).__qualname__


def assumption_in(stop: Stop) -> str:
    if stop.call is None:
        return f"this guard holds: {str(stop.error()).partition('. Trace ')[0]}"
    return f"this does not happen: {str(stop.error()).partition('. The graph ')[0]}"


def _guards_on_sizes(graph: fx.Graph) -> Iterator[fx.Node]:
    for guard in graph.find_nodes(op="call_function", target=guards.guard):
        tests = guard.all_input_nodes
        tested = [*tests, *(each for test in tests for each in test.all_input_nodes)]
        if any(each.meta.get(nodes.TENSOR) is False for each in tested):
            yield guard


class Growth:
    """Traces graphs by a recipe, and learns from each trace how to need fewer.

    It remembers which traces fail, which numbers on the model keep changing, and which modules'
    guards keep missing. Each method that traces raises ``TraceError`` if it cannot.
    """

    def __init__(self, recipe: GraphSource) -> None:
        self.recipe = recipe
        # The message of each failed trace, by where it was needed and by the kind of input
        self._failures: dict[Hashable, dict[Hashable, str]] = defaultdict(dict)
        self._bad_inputs: dict[Hashable, dict[Hashable, str]] = defaultdict(dict)
        self._numbers: dict[Attribute, set[object]] = defaultdict(set)
        self._whole_classes: set[type] = set()
        self._has_waited_for_hooks = False

    def first_graph(self, view: View, args: Args, kwargs: Kwargs) -> fx.Graph:
        trace = functools.partial(self._trace, view, args, kwargs)
        try:
            return self._attempt(None, kind_of((args, kwargs)), trace, "the first call")
        except NeedsOneCall as error:
            if self._has_waited_for_hooks:
                raise TraceError(str(error)) from error.__cause__
            self._has_waited_for_hooks = True
            del self._failures[None], self._bad_inputs[None]  # so the next call tries again
            raise

    def whole_graph(
        self, gm: nn.Module, first: CompiledGraph, others: Iterable[CompiledGraph],
        values: Values, cause: str, reason: str,
    ) -> CompiledGraph:  # fmt: skip
        """A graph for a call that none of ``others`` serves, since they assume ``cause``."""
        view = cast(View, gm)
        for each in others:
            self._note_numbers(view.viewed_model(), each.provenance.assumptions.facts)

        def trace() -> CompiledGraph:
            args, kwargs = first.unbind(values)
            new = CompiledGraph(self._trace(view, tuple(args), kwargs), reason, first.carry_on)
            if new.check.names != first.check.names:
                raise TraceError("Its forward has other parameters now.")
            if broken := new.check.broken_argument(values) or new.check.broken_fact(gm):
                raise TraceError(f"The new graph assumes that {broken}, which fails too.")
            return new

        return self._attempt(cause, kind_of(values), trace, reason)

    def general_graph(self, gm: nn.Module, like: CompiledGraph) -> CompiledGraph:
        """A graph for the calls of ``like``, without the shortcuts that compilers are spared."""
        view, reason = cast(View, gm), "the module is being compiled"
        trace = functools.partial(self.recipe.trace_for_leaving, view.viewed_model(), like.graph)
        graph = self._attempt(like, None, trace, reason)
        return CompiledGraph(view.fx_adopt(graph), reason, like.carry_on)

    def continuation(self, gm: nn.Module, stopped: CompiledGraph, stop: Stop) -> CompiledGraph:
        """A graph that takes over the values of ``stopped``, and finishes the call."""
        view, point = cast(View, gm), stop.point
        model, reason = view.viewed_model(), f"an earlier graph assumes that {assumption_in(stop)}"
        stopped.hide_hooks()
        values = cast(Mapping, stop.values)
        trace = functools.partial(self.recipe.trace_on, model, stopped.graph, point.node, values)
        graph = view.fx_adopt(self._attempt(point.node, kind_of(stop.inputs), trace, reason))
        ids = (node_ids.id_of(node) or point.branch for node in graph.nodes)
        earlier = [index for index, key in enumerate(ids) if key < point.branch]
        given = {key for key in values if key < point.branch}
        resumption = Resumption(max(earlier, default=-1) + 1, given, point.id)
        new = CompiledGraph(graph, reason, stopped.carry_on, stopped, resumption)
        if stop.call is not None:
            paths = {id(module): path for path, module in model.named_modules()}
            new.fits = patterns.describe(stop.outcome(), lambda module: paths.get(id(module)))
        return new

    def learns_to_keep_whole(self, model: nn.Module, root: CompiledGraph, stop: Stop) -> bool:
        """Take note of a missed guard, and say whether ``root`` had better be traced again.

        Each guard that can go both ways doubles the number of paths. A Swin has several in each
        layer, on whether the image needs padding, so it would never have a graph for every size.
        """
        if stop.call is None:
            root.missed.append(nodes.innermost_module(stop.point.node))
        if len(root.missed) < (1 if self._whole_classes else _MISSES) or not any(root.missed):
            return False
        # The other guards on sizes would miss next, at two traces for each class of module.
        varying = {*root.missed, *map(nodes.innermost_module, _guards_on_sizes(root.graph))}
        classes = {type(find_module(model, path)) for path in varying if path}
        if classes <= self._whole_classes:
            return False
        self._whole_classes |= classes
        paths = (path for path, each in model.named_modules() if path and type(each) in classes)
        self.recipe = self.recipe.keeping_whole(frozenset(paths))
        return True

    def _trace(self, view: View, args: Args, kwargs: Kwargs) -> fx.Graph:
        varying = (key for key, seen in self._numbers.items() if len(seen) >= _VALUES_OF_A_SCHEDULE)
        graph = self.recipe.trace(view.viewed_model(), args, kwargs, frozenset(varying))
        return view.fx_adopt(graph)

    def _attempt(
        self, where: Hashable, kind: Hashable, trace: Callable[[], Result], reason: str
    ) -> Result:
        """Call ``trace``, unless it is known to fail for this kind of input at this place."""
        failed, bad = self._failures[where], self._bad_inputs[where]
        if kind in failed or kind in bad or len(failed) >= _ATTEMPTS:
            raise TraceError(bad.get(kind) or failed.get(kind) or next(iter(failed.values())))
        start = time.perf_counter()
        try:
            return trace()
        except TraceError as error:
            # The model's own error on a bad input says nothing about other inputs.
            is_the_models = isinstance(error.__cause__, Exception) and len(bad) < _BAD_INPUTS
            (bad if is_the_models else failed)[kind] = str(error)
            raise
        finally:
            _log.info("Traced for %.2f s in a call: %s", time.perf_counter() - start, reason)

    def _note_numbers(self, model: nn.Module, facts: Iterable[Fact]) -> None:
        """Remember the values of the numbers that a graph assumed, and that have since changed."""
        for fact in facts:
            if isinstance(fact.pattern, Equal) and type(fact.pattern.value) in (int, float):
                owner = find_module(model, fact.path)
                now = None if owner is None else lookup(owner, fact.name)
                if type(now) in (int, float) and now != fact.pattern.value:
                    self._numbers[fact.path, fact.name].update((fact.pattern.value, now))
