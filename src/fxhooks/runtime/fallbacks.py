"""Running the model's own ``forward``, for a call that no graph can serve."""

import sys
import traceback
import warnings

from torch import nn

from fxhooks.errors import EagerFallbackWarning, GuardError, callers_level

FALLBACKS = "_fxhooks_fallbacks"  # a key in a traced module's __dict__


class Fallbacks:
    """Counts the calls that the model's own ``forward`` serves, and warns once of each cause."""

    def __init__(self) -> None:
        self.count = 0
        self.causes: set[str] = set()

    def note(self, model: nn.Module, cause: str, obstacle: str) -> None:
        self.count += 1
        if cause not in self.causes:
            warnings.warn(
                f"{type(model).__name__} was traced on the assumption that {cause}. That does not "
                f"hold, so its own forward runs instead of the graph. {obstacle}",
                EagerFallbackWarning,
                stacklevel=callers_level(),
            )
            self.causes.add(cause)


def refuse_circle(model: nn.Module) -> None:
    """Raise if the model's ``forward`` is standing in for a graph already, and leads back here."""
    for frame, _ in traceback.walk_stack(sys._getframe(1).f_back):
        if frame.f_code is sys._getframe(1).f_code and frame.f_locals.get("model") is model:
            raise GuardError(
                f"The forward of this {type(model).__name__} was replaced by a function that calls "
                "its traced module, so neither can serve the call. Assign `traced.forward` itself, "
                "or wrap the traced module and leave the model's forward as it was."
            )


def fallback_count(gm: nn.Module) -> int:
    """How many calls of ``gm`` have run the model's own ``forward``."""
    fallbacks = vars(gm).get(FALLBACKS)
    return fallbacks.count if fallbacks else 0
