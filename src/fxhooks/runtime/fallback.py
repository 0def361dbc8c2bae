"""What a traced module does when its graph does not apply to a call."""

import sys
import traceback
import warnings
from typing import Any

from torch import nn

from fxhooks.errors import EagerFallbackWarning
from fxhooks.runtime.assumptions import check

# Keys in a traced module's __dict__
MODEL = check.MODEL
FALLBACKS = "_fxhooks_fallbacks"


class Fallbacks:
    def __init__(self) -> None:
        self.count = 0
        self.causes: set[str] = set()

    def run(self, model: nn.Module, cause: str, args: Any, kwargs: Any) -> Any:
        """Call the model's own ``forward``, with one warning for each cause."""
        self.count += 1
        if cause not in self.causes:
            warnings.warn(
                f"{type(model).__name__} was traced on the assumption that {cause}. That no "
                "longer holds, so its own forward runs instead of the graph. Trace it again.",
                EagerFallbackWarning,
                stacklevel=_callers_level(),
            )
            self.causes.add(cause)
        return model.forward(*args, **kwargs)


def _callers_level() -> int:
    """The ``stacklevel`` of the user's call, above the frames of fxhooks and PyTorch."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    packages = (str(frame.f_globals.get("__name__", "torch")).partition(".")[0] for frame in frames)
    return next((i for i, name in enumerate(packages, 1) if name not in ("fxhooks", "torch")), 1)


def fallback_count(gm: nn.Module) -> int:
    """How many calls of ``gm`` have run the model's own ``forward``."""
    fallbacks = vars(gm).get(FALLBACKS)
    return fallbacks.count if fallbacks else 0
