"""What a trace is asked to do."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx, nn

Args = tuple[object, ...]
Kwargs = dict[str, object]
AnyFunction = Callable[..., object]
Concrete = Mapping[str, object] | Args | None
Until = Callable[[fx.Node], bool]


@dataclasses.dataclass
class Options:
    """The arguments of ``HookTracer`` with paths in place of selectors, and who wants the graph."""

    example_args: Args | None = None
    example_kwargs: Kwargs | None = None
    concrete_args: Concrete = None
    leaves: frozenset[str] = frozenset()
    hooked: frozenset[str] = frozenset()  # the modules that are leaves for their hooks
    hookable: frozenset[str] | None = None
    auto_leaf: bool = True
    autowrap: tuple[AnyFunction, ...] = ()
    method: str = "forward"
    optional_inputs: bool = False  # take a parameter that defaults to None as given, as FX does
    like_stock: bool = False  # keep every node that stock FX would have
    ignores_errors: bool = False  # an operation that fails on the examples has an unknown result
    original: nn.Module | None = None  # the model, where a copy of it is traced
    is_inside_a_call: bool = False  # a call of the traced module is waiting for this graph
    is_for_leaving: bool = False  # for strip, transform or split: `is_compiling()` says yes
    until: Until | None = None  # the trace may end once this has accepted a node

    @property
    def inputs(self) -> dict[str, Any]:
        """The fields that describe one call."""
        names = "example_args", "example_kwargs", "concrete_args", "optional_inputs"
        return {name: getattr(self, name) for name in names}

    @property
    def has_examples(self) -> bool:
        return self.example_args is not None or self.example_kwargs is not None

    @property
    def admits_to_tracing(self) -> bool:
        """Whether a model that asks is told that it is being traced.

        It is told no, so that it does what it does in eager, unless the graph must have the nodes
        that stock FX would give it. That graph is provisional.
        """
        return self.like_stock and not self.has_examples
