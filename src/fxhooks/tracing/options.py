"""What a trace is asked to do."""

import dataclasses
from collections.abc import Callable

from torch import nn

from fxhooks.selection import Selector

Args = tuple[object, ...]
Kwargs = dict[str, object]
AnyFunction = Callable[..., object]


@dataclasses.dataclass
class Options:
    example_args: Args | None = None
    example_kwargs: Kwargs | None = None
    leaf_modules: Selector = ()
    hooked: str = "leaf"
    hookable: "Selector | None" = None
    auto_leaf: bool = True
    autowrap: tuple[AnyFunction, ...] = ()
    optional_inputs: bool = False  # take a parameter that defaults to None as given, as FX does
    like_stock: bool = False  # keep every node that stock FX would have
    run_examples: bool = True  # if not, examples only give the structure of the arguments
    original: nn.Module | None = None  # the model, where a copy of it is traced

    @property
    def has_examples(self) -> bool:
        return self.example_args is not None or self.example_kwargs is not None
