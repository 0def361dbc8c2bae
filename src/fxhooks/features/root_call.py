"""Running an extractor's graphs inside what a call of its model would run: hooks and ``__call__``.

Both expect the model's output, and an extractor returns a dict of features. If that has the
model's output under ``output_key``, they are given this item, and may replace it. If not, the call
ends as one that has raised, so that only ``finally`` blocks and ``always_call`` hooks run.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import nn

from fxhooks import shims
from fxhooks.compat import nn_internals
from fxhooks.objects.nesting import Args, Kwargs
from fxhooks.objects.safe_copies import kept_from_hooks

Features = dict[str, Any]


class _NoOutput(BaseException):
    """Leaves a model's own ``__call__``, which waits for an output that is not computed."""


def with_hooks(
    root: nn.Module,
    receiver: nn.Module,
    forward: Callable[..., Features],
    output_key: str | None,
    /,
    *args: object,
    **kwargs: object,
) -> Features:
    """Call ``forward`` between the hooks of ``root``.

    Args:
        receiver: the module that the hooks were registered on, and so expect to be given.
            Those that compute a weight are given ``root``, from which the graphs read it.
    """
    receivers = {
        key: receiver
        for table in nn_internals.hook_tables(root).values()
        for key, hook in table.items()
        if not nn_internals.is_weight_hook(hook)
    }
    call = shims.start(root, args, kwargs, "", None, receivers)
    try:
        features = forward(*call.args, **call.kwargs)
    except Exception as error:
        call.unwind(error)
        raise
    if output_key is None:
        shims.abandon(call)
        return features
    # A forward hook may work in place, on an output that is another feature too.
    kept = {k: v if k == output_key else kept_from_hooks(v, root) for k, v in features.items()}
    return kept | {output_key: shims.finish(call, features[output_key])}


def with_own_call(
    root: nn.Module,
    forward: Callable[..., Features],
    output_key: str | None,
    args: Args,
    kwargs: Kwargs,
) -> Features:
    """Run the ``__call__`` of the model's class, with ``forward`` as its ``super().__call__``."""
    features: Features = {}
    twin = object.__new__(type(root))  # other threads may be calling the root

    def inherited_call(*args: object, **kwargs: object) -> object:
        assigned = {k: v for k, v in vars(twin).items() if v is not inherited_call}
        vars(root).update(assigned)
        features.update(forward(*args, **kwargs))
        if output_key is None:
            raise _NoOutput
        return features[output_key]

    vars(twin).update({**vars(root), nn_internals.COMPILED_CALL: inherited_call})
    with contextlib.suppress(_NoOutput):
        output = twin(*args, **kwargs)
        if output_key is not None:
            features[output_key] = output
    return features
