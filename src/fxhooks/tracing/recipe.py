"""How a traced module traces further graphs. A recipe is saved with each graph."""

import dataclasses
import gc
import math
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

from torch import fx, nn

from fxhooks import shims
from fxhooks.errors import TraceError
from fxhooks.ir import node_ids, nodes
from fxhooks.ir.provenance import Attribute, provenance_or_blank
from fxhooks.objects import structures
from fxhooks.tracing.examples import specs
from fxhooks.tracing.options import AnyFunction, Args, Options, Until
from fxhooks.tracing.plan import Branch, Plan, Replay

_MATH = [each for name, each in vars(math).items() if name[0] != "_" and callable(each)]
# The fields of `Options` that are the same in each trace of a model
SETTINGS = ("method", "leaves", "hooked", "hookable", "auto_leaf", "autowrap", "like_stock")


class Tracing(Protocol):
    def trace_with(self, model: nn.Module, replay: Replay, recipe: "Recipe", /) -> fx.Graph: ...


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The user's options, with paths in place of selectors.

    Each graph has a recipe of its own, which differs from the others' in ``inputs`` alone: the
    fields of ``Options`` that describe the call which was traced, with no data in their tensors.
    """

    make_tracer: Callable[[], Tracing]
    method: str
    max_graphs: int
    leaves: frozenset[str]
    hooked: frozenset[str]  # the modules that were leaves for their hooks at the first trace
    hookable: frozenset[str] | None
    auto_leaf: bool
    autowrap: tuple[AnyFunction, ...]
    like_stock: bool
    inputs: Mapping[str, Any] | None = None

    def _trace(self, model: nn.Module, plan: Plan, **options: Any) -> fx.Graph:
        options |= {name: getattr(self, name) for name in SETTINGS}
        return self.make_tracer().trace_with(model, Replay(Options(**options), plan), self)

    def trace(
        self,
        model: nn.Module,
        args: Args,
        kwargs: Mapping[str, object],
        live: frozenset[Attribute] = frozenset(),
        until: Until | None = None,
    ) -> fx.Graph:
        """A graph from the start of ``forward``, for a call that no existing graph fits.

        Args:
            live: the attributes whose numbers the graph must read at each call, and not assume.
        """
        examples = {"example_args": tuple(args), "example_kwargs": dict(kwargs)}
        plan = Plan(scheduled=live)
        return self._trace(model, plan, **examples, is_inside_a_call=True, until=until)

    def trace_for_leaving(
        self,
        model: nn.Module,
        graph: fx.Graph,
        until: Until | None = None,
        original: nn.Module | None = None,
    ) -> fx.Graph:
        """Trace the call that ``graph`` was traced on, and tell the model that it is compiled."""
        saved = getattr(provenance_or_blank(graph).recipe, "inputs", None)
        if saved is None:
            raise TraceError("The inputs of the trace could not be saved with its graph.")
        trace = partial(self._trace, model, until=until, original=original, is_for_leaving=True)
        try:  # zeros are valid as indices and labels
            return trace(Plan(), **specs.examples_from(saved, model, 0))
        except TraceError:  # and ones as lengths and counts
            return trace(Plan(), **specs.examples_from(saved, model, 1))

    def trace_on(
        self,
        model: nn.Module,
        graph: fx.Graph,
        point: fx.Node,
        values: Mapping[node_ids.NodeId, object],
        until: Until | None = None,
    ) -> fx.Graph:
        """A continuation of ``graph``, for a call that has stopped at a guard or a shim.

        The model's code runs again from its start, with the logged answers of the trace that made
        ``graph``, and so makes the same nodes. At ``point`` it gets ``values`` and traces on.
        """
        replay = provenance_or_blank(graph).replay
        if nodes.is_shim(point) and nodes.SERIAL in point.meta:
            branch = Branch(point.meta[nodes.SERIAL] + 1, at_guard=False)
        else:
            branch = Branch(point.meta.get(nodes.BRANCH, -1), at_guard=True)
        if not isinstance(replay, Replay) or branch.serial < 0:
            raise TraceError(f"No other graph of {type(model).__name__} can start at this point.")
        options = dataclasses.replace(replay.options, is_inside_a_call=True, until=until)
        branches = (*(each for each in replay.branches if each < branch), branch)
        plan = replay.plan.copy(start=branch.serial)
        again = Replay(options, plan, replay.answers, branches, graph.nodes, values)
        result = self.make_tracer().trace_with(model, again, self)
        if structures.resources_in([v for v in values.values() if not isinstance(v, shims.Call)]):
            # The tracer's reference cycles would keep a file open after the call has dropped it.
            del again
            gc.collect()
        return result

    def keeping_whole(self, paths: frozenset[str]) -> "Recipe":
        return dataclasses.replace(self, leaves=self.leaves | paths)

    def __deepcopy__(self, memo: dict[int, object]) -> "Recipe":
        return self

    def __getstate__(self) -> dict[str, object]:
        # Each version of Python has other functions in `math`, so those are not saved by name.
        # A function that cannot be saved is traced through after loading, which computes the same.
        own = [each for each in self.autowrap if each not in _MATH and _can_be_saved(each)]
        wraps_math = all(each in self.autowrap for each in _MATH)
        is_safe = specs.holds_no_data(self.inputs) and _can_be_saved(self.inputs)
        inputs = self.inputs if is_safe else None
        return {**vars(self), "autowrap": tuple(own), "wraps_math": wraps_math, "inputs": inputs}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if vars(self).pop("wraps_math"):
            vars(self)["autowrap"] = (*_MATH, *self.autowrap)


def _can_be_saved(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True
