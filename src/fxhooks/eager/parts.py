"""Showing a function one part of an attention for a while, where no node hook can be kept."""

import contextlib
from collections.abc import Iterator

from torch import nn

from fxhooks.eager.hook import Hook
from fxhooks.eager.scope import Resolved, Scope
from fxhooks.eager.targets import targets_of
from fxhooks.ir import attention
from fxhooks.ir.sites import Site


@contextlib.contextmanager
def watching(
    layer: nn.Module | None, part: str, visit: attention.Visit, last: bool = True
) -> Iterator[None]:
    """Meanwhile, in this thread, ``visit`` is given ``part`` and may return another value for it.

    Args:
        layer: a multi-head layer that will be called; or ``None``, if all that runs meanwhile is
            the attention itself.
        last: whether ``visit`` comes after the hooks that the layer has in other ways.
    """
    if layer is None:
        with attention.catching([(part, visit)]):
            yield
        return
    site = Site(part, inner=attention.Weights("", part))
    # `OwnCode._with_parts` runs optional hooks after all others.
    hook = Hook(site, lambda node, args, value: visit(value), optional=last)
    scope = Scope.under(layer, hook, targets_of([hook]), Resolved())
    # On its fast path an encoder's layer calls no child. A module hook makes it leave that path,
    # and unlike a function mode still lets the encoder drop padding.
    with scope.in_force(), layer.register_forward_pre_hook(lambda *_: None):
        yield
