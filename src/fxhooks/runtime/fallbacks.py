"""Why no graph serves a call, and the warning when the model's own ``forward`` does."""

import dataclasses
import sys
import traceback
import warnings

from torch import nn

from fxhooks.errors import EagerFallbackWarning, GuardError, callers_level

FALLBACKS = "_fxhooks_fallbacks"  # a key in a traced module's __dict__


@dataclasses.dataclass(frozen=True)
class NoGraph:
    """Why no graph serves a call.

    Attributes:
        cause: the assumption of the nearest graph that the call breaks, in words.
        obstacle: why none is traced, as a sentence; ``None`` if that is nothing to warn of.
    """

    cause: str
    obstacle: str | None = None


class Fallbacks:
    """The causes for which the model's own ``forward`` has run. It warns once of each."""

    def __init__(self) -> None:
        self.causes: set[str] = set()

    def note(self, model: nn.Module, why: NoGraph) -> None:
        if why.cause not in self.causes:
            warnings.warn(
                f"{type(model).__name__} was traced on the assumption that {why.cause}. That does "
                f"not hold, so its own forward runs instead of the graph. {why.obstacle}",
                EagerFallbackWarning,
                stacklevel=callers_level(),
            )
            self.causes.add(why.cause)


def refuse_circle(model: nn.Module) -> None:
    """Raise if the model's ``forward`` is standing in for a graph already, and leads back here."""
    for frame, _ in traceback.walk_stack(sys._getframe(1).f_back):
        if frame.f_code is sys._getframe(1).f_code and frame.f_locals.get("model") is model:
            raise GuardError(
                f"The forward of this {type(model).__name__} was replaced by a function that calls "
                "its traced module, so neither can serve the call. Assign `traced.forward` itself, "
                "or wrap the traced module and leave the model's forward as it was."
            )
