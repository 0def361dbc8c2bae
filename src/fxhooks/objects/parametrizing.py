"""Keeping a model whole when ``torch.nn.utils.parametrize`` is applied to its traced module."""

from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from fxhooks.compat.nn_internals import child_table


def is_parametrized(module: nn.Module, name: str) -> bool:
    """As PyTorch's function of this name, but without running the module's ``__getattr__``."""
    return name in child_table(module).get("parametrizations", ())


def follow_class_change(model: nn.Module, old: type, new: type) -> None:
    """Mirror on the model what ``parametrize`` does to the class of its traced module.

    ``parametrize`` moves the weight out of the tables that the two share, and puts a property that
    computes it on a new class of the traced module alone. The model would then lack that weight.

    Args:
        old: the traced module's class before the change, and ``new`` its class after.
    """
    if new.__module__ == parametrize.__name__ and old in new.__bases__:
        base: Any = type(model)

        def compute(self: nn.Module, name: str) -> Any:
            if is_parametrized(self, name):
                return child_table(self)["parametrizations"][name]()
            return base.__getattr__(self, name)

        model.__class__ = type(base.__name__, (base,), {"__getattr__": compute})
    elif old.__module__ == parametrize.__name__ and type(model).__module__ == __name__:
        model.__class__ = type(model).__bases__[0]
