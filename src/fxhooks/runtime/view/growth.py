"""Tracing further graphs while a traced module is being called, and knowing when not to."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import fx, nn

from fxhooks.errors import TraceError
from fxhooks.nesting import leaves
from fxhooks.runtime.assumptions.facts import Fact, lookup
from fxhooks.runtime.assumptions.patterns import Equal, find_module
from fxhooks.runtime.provenance import Attribute, Recipe

Result = TypeVar("Result")

_ATTEMPTS = 3  # how many kinds of input may fail to trace, at one place, before no more are tried
_VALUES_OF_A_SCHEDULE = 3  # an attribute that has had this many numbers is read live


def kind_of(inputs: object) -> Hashable:
    """What is the same about calls that will most likely fare the same in a trace."""
    return tuple((key, _kind_of_leaf(each)) for key, each in leaves(inputs))


def _kind_of_leaf(value: object) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, None if value.is_nested else tuple(value.shape)
    return value if isinstance(value, int | str) else type(value).__qualname__


class Growth:
    """A recipe, with what the traces so far have shown: what fails, and which numbers vary."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._failures: dict[Hashable, dict[Hashable, str]] = defaultdict(dict)
        self._numbers: dict[Attribute, set[object]] = defaultdict(set)

    def attempt(self, where: Hashable, kind: Hashable, trace: Callable[[], Result]) -> Result:
        """Call ``trace``, unless it is known to fail for this kind of input at this place.

        Raises:
            TraceError: it fails now, or has failed before.
        """
        failed = self._failures[where]
        if kind in failed or len(failed) >= _ATTEMPTS:
            raise TraceError(failed.get(kind) or next(iter(failed.values())))
        try:
            return trace()
        except TraceError as error:
            failed[kind] = str(error)
            raise

    def note_numbers(self, model: nn.Module, facts: Iterable[Fact]) -> None:
        """Remember the values of the numbers that a graph assumed, and that have since changed."""
        for fact in facts:
            if isinstance(fact.pattern, Equal) and type(fact.pattern.value) in (int, float):
                owner = find_module(model, fact.path)
                now = None if owner is None else lookup(owner, fact.name)
                if type(now) in (int, float) and now != fact.pattern.value:
                    self._numbers[fact.path, fact.name].update((fact.pattern.value, now))

    def trace(
        self, model: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> fx.Graph:
        varying = (key for key, seen in self._numbers.items() if len(seen) >= _VALUES_OF_A_SCHEDULE)
        return self.recipe.trace(model, tuple(args), kwargs, frozenset(varying))
