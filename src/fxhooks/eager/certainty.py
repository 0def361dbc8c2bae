"""Whether counting a module's operations is sure to give the numbers that a trace gives them."""

from collections.abc import Iterable
from types import CodeType
from typing import Any

from torch import nn

from fxhooks.compat.nn_internals import buffer_table, parameter_table
from fxhooks.eager import operations
from fxhooks.ir import effects
from fxhooks.objects.nesting import Args, Kwargs, leaves


class Certainty:
    """Follows one call of a module's own code, for the two ways in which a trace counts otherwise.

    A trace gives no name to ``self.table.exp()`` on a buffer, which a mode sees. And it names the
    ``rows * 2`` on a size, which a mode does not see. A doubt only costs a trace, so this errs
    towards it.

    Args:
        call: which call of the module this is. An earlier one may have computed on sizes.
        body: the code of its ``forward``.
        callers: the modules whose calls are under way.

    Attributes:
        live: the ids of the tensors that surely depend on an input or a weight.
        holds_numbers: whether the code may have a size at hand.
    """

    def __init__(
        self,
        module: nn.Module,
        call: int,
        body: CodeType | None,
        callers: Iterable[nn.Module],
        given: list[object],
    ) -> None:
        self.live = set(map(id, (*given[:1], *parameter_table(module).values())))
        for each in callers:
            self.live.difference_update(
                map(id, (*buffer_table(each).values(), *vars(each).values()))
            )
        # Sizes also come as attributes, such as an `H` that the parent has just set.
        holders = [getattr(each, "__dict__", {}) for each in (module, *given)]
        held = [each[name] for each in holders if body for name in each.keys() & body.co_names]
        sizes = [each for each in held if type(each) is not float]
        self.holds_numbers = call > 0 or _has_numbers([*given, *sizes])

    def is_live(self, args: Args, kwargs: Kwargs) -> bool:
        return not self.live.isdisjoint(map(id, _flat((*args, *kwargs.values()))))

    def doubts(self, name: str, args: Args, is_live: bool) -> tuple[str, ...]:
        """The operations whose counts may be off from this operation on."""
        if name == "truediv" and id(args[0]) not in self.live:  # on a buffer, FX says `div`
            return name, "div"
        may_be_shifted = self.holds_numbers and operations.also_applies_to_numbers(name)
        is_item = name == "getitem" or name in operations.PROPERTIES
        return (name,) if may_be_shifted or is_item or not is_live else ()

    def note(self, result: object, is_live: bool, gives_numbers: bool) -> None:
        self.holds_numbers |= gives_numbers
        # An id may be that of an earlier tensor, which has been freed.
        (self.live.update if is_live else self.live.difference_update)(map(id, _flat([result])))

    def note_child(self, child: nn.Module, args: Args, kwargs: Kwargs, result: object) -> None:
        is_layer = effects.is_standard_layer(child)
        gives_numbers = _has_numbers(result) or (is_layer and type(result) is tuple)
        self.note(result, is_layer or self.is_live(args, kwargs), gives_numbers)


def _flat(values: Iterable[Any]) -> list[Any]:
    """The values, with the items of each tuple, list or dict in its place."""
    found: list[Any] = []
    for each in values:
        if isinstance(each, (tuple, list, dict)):
            found += each.values() if isinstance(each, dict) else each
        else:
            found.append(each)
    return found


def _has_numbers(value: object) -> bool:
    return any(type(each) in (int, float) for _, each in leaves(value))
