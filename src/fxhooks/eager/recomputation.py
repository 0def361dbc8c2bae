"""Giving a checkpoint's recomputation the node hooks that its forward pass had.

``checkpoint`` runs its function a second time during ``backward``. By then a hook may have been
removed, or another added, and the function may start in the middle of a module's call. So while
the forward pass runs, the function that the checkpoint keeps is wrapped in one that first restores
the state at the checkpoint's start.
"""

from collections.abc import Callable
from types import FrameType

from fxhooks.compat.checkpoints import open_checkpoints

Restore = Callable[[Callable[[], object]], object]  # runs its argument in the restored state


class _Recomputation:
    def __init__(self, owner: object, restore: Restore, function: Callable[..., object]) -> None:
        self.restore, self.function = restore, function
        self.owners: tuple[object, ...] = (owner, *getattr(function, "owners", ()))

    def __call__(self, *args: object) -> object:
        return self.restore(lambda: self.function(*args))


def remember(owner: object, snapshot: Callable[[FrameType | None], Restore]) -> None:
    """Wrap each open checkpoint that ``owner`` has not wrapped yet.

    Call this before each change to the state, so that a checkpoint that is new to it has not
    changed that state yet. ``snapshot`` is given the frame that opened the checkpoint.
    """
    for holder, name, frame in open_checkpoints():
        function = getattr(holder, name)
        if not (isinstance(function, _Recomputation) and owner in function.owners):
            setattr(holder, name, _Recomputation(owner, snapshot(frame), function))
