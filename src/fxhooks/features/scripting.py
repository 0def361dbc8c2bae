"""Scripting a model that holds an extractor, without changing that model.

TorchScript cannot compile shims, so an extractor hands it a stripped module in its own place.
But for a child, ``torch.jit.script`` stores that replacement in the user's parent module for good,
where the hooks on the extractor's blocks would no longer fire. There is no callback for the end
of scripting. So the replacement looks at who is using it, and as soon as that is not TorchScript,
it takes on the extractor's class and shares the extractor's attributes.
"""

import sys
import traceback

from torch import fx, nn

from fxhooks.passes.stripping import strip


def stripped_while_scripted(extractor: fx.GraphModule) -> nn.Module:
    def get_attribute(self: nn.Module, name: str) -> object:
        if _is_scripting():
            return object.__getattribute__(self, name)
        object.__setattr__(self, "__dict__", vars(extractor))
        object.__setattr__(self, "__class__", type(extractor))
        return getattr(self, name)

    stripped = strip(extractor).__prepare_scriptable__()  # type: ignore[operator]
    own_class = type(stripped)  # FX gives each GraphModule one
    own_class.__call__ = staticmethod(extractor)
    own_class.__getattribute__ = get_attribute  # type: ignore[assignment]
    return stripped


def _is_scripting() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(str(frame.f_globals.get("__name__")).startswith("torch.jit.") for frame in frames)
