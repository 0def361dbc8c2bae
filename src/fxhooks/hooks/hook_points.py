"""``add_hook_points``: values between modules as modules, for tools that only hook modules."""

import functools
from collections.abc import Sequence

from torch import fx, nn

from fxhooks.compat.nn_internals import child_table
from fxhooks.eager.hook import Hook
from fxhooks.errors import HookError
from fxhooks.hooks.node_hooks import Names, NodeHookHandle, Resolve, add_by_name, hooks_for
from fxhooks.ir import nodes
from fxhooks.ir.names import is_path
from fxhooks.ir.unseen import module_at


class HookPoint(nn.Identity):
    """An identity whose path is a value's name. The resolver does not take it for a module."""

    is_hook_point = True


class HookPoints:
    """A node hook that sends each value through its point. It is copied with the model."""

    def __init__(self) -> None:
        self.by_name: dict[str, HookPoint] = {}

    def __call__(self, node: fx.Node, args: object, output: object) -> object:
        point = self.by_name.get(node.meta[nodes.FULL_NAME])
        return None if point is None else point(output)


def add_hook_points(model: nn.Module, where: Names) -> NodeHookHandle:
    """Send each named value through an ``nn.Identity``, which has that name as its path.

    A tool that looks a module up and hooks it, such as torchdistill, Grad-CAM or Captum, can then
    reach the value::

        with add_hook_points(model, "blocks.*.add"):
            model.get_submodule("blocks.3.add").register_forward_hook(hook)

    Args:
        model: an eager model or a traced module.
        where: a name, a glob or a list, as for ``register_node_hook``. A module's path needs no
            point, and gets none.

    Raises:
        UnknownNameError: a name matches nothing.
        HookError: a name cannot be the path of a module.
    """
    hooks: dict[str, HookPoints] = {}  # by the path of the module in which names are resolved

    def resolver(path: str, queries: list[str]) -> Resolve:
        return functools.partial(points_for, queries, hooks.setdefault(path, HookPoints()))

    handle = NodeHookHandle()
    with handle.removed_on_error():
        add_by_name(model, where, resolver, handle)
        for name in (*handle.names, *handle.candidates):
            owner, key = _place_for(model, name)
            path = max((each for each in hooks if nodes.is_within(name, each)), key=len)
            point = hooks[path].by_name[name[len(path) :].lstrip(".")] = HookPoint()
            child_table(owner)[key] = point
            handle.on_removal(owner, functools.partial(_take_away, key))
    return handle


def points_for(
    queries: list[str], function: HookPoints, graphs: Sequence[fx.Graph], root: nn.Module
) -> list[Hook]:
    """The hooks that send values through their points. Saved modules refer to this function."""
    hooks = hooks_for(queries, function, False, graphs, root)
    return [hook for hook in hooks if not is_path(hook.site)]


def _place_for(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that is to hold the point for a name, and the point's key in that module."""
    path, _, key = name.rpartition(".")
    owner = module_at(model, path)
    if "*" in key:
        problem = "the names that it matches are only known in a call. Give the last part in full"
    elif owner is None or isinstance(owner, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        problem = "a container would run it as one of its items. Use register_node_hook"
    elif isinstance(child_table(owner).get(key), HookPoint):
        problem = "there is one already"
    elif hasattr(owner, key):
        problem = f"its module has an attribute {key!r}. Use register_node_hook"
    else:
        return owner, key
    raise HookError(f"Cannot add a hook point at {name!r}: {problem}.")


def _take_away(key: str, owner: nn.Module) -> None:
    child_table(owner).pop(key, None)
