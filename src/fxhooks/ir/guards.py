"""Nodes that stop a graph on inputs for which the model would have gone another way.

They are written so that TorchScript can compile them.
"""

from typing import Any

import torch
from torch import fx

from fxhooks.compat import dispatcher
from fxhooks.errors import GuardError


@fx.has_side_effect
def guard(condition: bool, message: str) -> None:
    if not condition:
        raise GuardError(message)


def is_none(value: Any) -> bool:
    if torch.jit.is_scripting():  # there, `is None` is always false for a value of type Any
        return not isinstance(value, (torch.Tensor, int, float, bool, str, list, tuple))
    else:
        return value is None


def negation(condition: bool) -> bool:
    return not condition


def truth(value: torch.Tensor, expected: bool) -> bool:
    """``bool(value)`` for a tensor that follows from sizes. An exported program asserts it."""
    if torch.jit.is_scripting():
        return bool(value)
    else:
        if not torch.compiler.is_exporting():
            return bool(value)
        dispatcher.assert_later(value.bool() == expected, "A guard of the graph has missed.")
        return expected


def has_type(value: Any, name: str) -> bool:
    """Whether the class of ``value`` has this name; any tensor counts as a ``Tensor``."""
    if name == "Tensor":
        return isinstance(value, torch.Tensor)
    if torch.jit.is_scripting():
        return True  # types are static there
    else:
        return type(value).__name__ == name or (name == "tuple" and isinstance(value, tuple))


def has_exact_type(value: Any, name: str) -> bool:
    if torch.jit.is_scripting():
        return True
    else:
        # A compiler's own classes of tensor stand for plain ones.
        if name == "Tensor" and torch.compiler.is_compiling():
            return isinstance(value, torch.Tensor)
        return type(value).__name__.replace("FakeTensor", "Tensor") == name


def has_attribute(value: Any, name: str) -> bool:
    if torch.jit.is_scripting():
        return False  # a tensor has none of its own there
    else:
        return hasattr(value, name)


def is_constant(value: Any, expected: Any) -> bool:
    """``value == expected``, for a value that may be a tensor in another call."""
    if torch.jit.is_scripting():
        return not isinstance(value, torch.Tensor)
    else:
        return not isinstance(value, torch.Tensor) and bool(value == expected)


def are_distinct(values: list[Any]) -> bool:
    if torch.jit.is_scripting():
        return True
    else:
        return torch.compiler.is_compiling() or len(set(map(id, values))) == len(values)


def check(error_type: type[Exception], condition: bool, message: str) -> None:
    """``torch._check``, whose message is a function that a graph cannot hold."""
    dispatcher.check_with(error_type, condition, lambda: message)


@fx.has_side_effect
def keep(value: Any) -> None:
    """A user for a node that only matters for its effect, so that it is not dead code."""
