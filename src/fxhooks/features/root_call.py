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


class _NoOutput(BaseException):
    """Leaves a model's own ``__call__``, which waits for an output that is not computed."""


class RootCall:
    """One call of the pruned root, in which ``forward`` gives the features.

    Args:
        receiver: the module that the hooks were registered on, and so expect to be given.
            Those that compute a weight are given ``root``, from which the graphs read it.
    """

    def __init__(
        self, root: nn.Module, receiver: nn.Module, forward: Callable, output_key: str | None
    ) -> None:
        self._root, self._receiver, self._forward, self._key = root, receiver, forward, output_key

    def with_hooks(self, args: Args, kwargs: Kwargs) -> Any:
        root, tables = self._root, nn_internals.hook_tables(self._root).values()
        keys = (k for each in tables for k in each if not nn_internals.is_weight_hook(each[k]))
        call = shims.start(root, args, kwargs, "", None, dict.fromkeys(keys, self._receiver))
        try:
            features = self._forward(*call.args, **call.kwargs)
        except Exception as error:
            call.unwind(error)
            raise
        if self._key is None:
            shims.abandon(call)
            return features
        # A forward hook may work in place, on an output that is another feature too.
        kept = {k: v if k == self._key else kept_from_hooks(v, root) for k, v in features.items()}
        return kept | {self._key: shims.finish(call, features[self._key])}

    def with_own_call(self, args: Args, kwargs: Kwargs) -> Any:
        """Run the class's own ``__call__``, with ``with_hooks`` as its ``super().__call__``."""
        # It runs on a twin, since other threads may be calling the root.
        features, state, twin = {}, vars(self._root), object.__new__(type(self._root))

        def inherited_call(*args: object, **kwargs: object) -> object:
            state.update({k: v for k, v in vars(twin).items() if v is not inherited_call})
            features.update(self.with_hooks(args, kwargs))
            if self._key is None:
                raise _NoOutput
            return features[self._key]

        vars(twin).update({**state, nn_internals.COMPILED_CALL: inherited_call})
        with contextlib.suppress(_NoOutput):
            output = twin(*args, **kwargs)
            features.update({} if self._key is None else {self._key: output})
        return features
