"""``list_hooks``: every hook of a model, without running it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

from torch import fx, nn

from fxhooks.compat import nn_internals
from fxhooks.eager import lasting
from fxhooks.eager.hook import Hook
from fxhooks.hooks import foreign_hooks
from fxhooks.objects.selection import join
from fxhooks.runtime.module import TracedModule
from fxhooks.tables import text_table


@dataclasses.dataclass(frozen=True)
class ListedHook:
    """One hook.

    Attributes:
        name: the path of its module, or the name of its value.
        kind: such as ``"forward hook"``, ``"backward pre-hook"`` or ``"node hook"``.
        remove: takes it out, as its handle would.
    """

    name: str
    kind: str
    function: Callable[..., object]
    with_kwargs: bool
    remove: Callable[[], None] = dataclasses.field(repr=False)


class HookList(list[ListedHook]):
    """A list of hooks that prints as a table."""

    def __repr__(self) -> str:
        rows = [(each.name or "(root)", each.kind, _name_of(each.function)) for each in self]
        return text_table(("Name", "Kind", "Function"), rows) if rows else "No hooks"


def list_hooks(model: nn.Module) -> HookList:
    """Every module hook and node hook of an eager model or a GraphModule.

    Each has ``.name``, ``.kind``, ``.function`` and ``.remove()``. The list prints as a table.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}.")
    found = HookList()
    for hook in lasting.inherited_by(model):
        found += _listed("", hook, functools.partial(lasting.remove, model, [hook]))
    for path, module in model.named_modules():
        found += _module_hooks(path, module)
        for hook, remove in node_hooks_of(module):
            found += _listed(path, hook, remove)
    return found


def _listed(path: str, hook: Hook, remove: Callable[[], None]) -> Iterator[ListedHook]:
    """A row for a node hook, unless fxhooks has added that hook itself, to observe a value."""
    if not hook.optional:
        name, kind = join(path, hook.site.name), "node pre-hook" if hook.before else "node hook"
        yield ListedHook(name, kind, hook.function, hook.with_kwargs, remove)


def _module_hooks(path: str, module: nn.Module) -> Iterator[ListedHook]:
    options = (nn_internals.HOOKS_WITH_KWARGS, nn_internals.PRE_HOOKS_WITH_KWARGS)
    for kind, table in nn_internals.hook_tables(module).items():
        for key, function in table.items():
            with_kwargs = any(key in getattr(module, name) for name in options)
            remove = functools.partial(_remove_module_hook, module, key)
            yield ListedHook(path, kind, function, with_kwargs, remove)


def _remove_module_hook(module: nn.Module, key: int) -> None:
    for name in nn_internals.CALL_HOOK_STATE:
        if isinstance(table := getattr(module, name), dict):
            table.pop(key, None)


def node_hooks_of(module: nn.Module) -> Iterator[tuple[Hook, Callable[[], None]]]:
    """The node hooks registered on this very module, each with a function that removes it."""
    model = module.viewed_model() if isinstance(module, TracedModule) else module
    for hook in (hook for each in lasting.sets_on(model) for hook in each.hooks):
        yield hook, functools.partial(lasting.remove, model, [hook])
    if isinstance(module, TracedModule):
        hooks = module.graph_set().hooks
        for hook in hooks:
            yield hook, functools.partial(hooks.withdraw, module, hook)
    elif isinstance(module, fx.GraphModule):
        yield from foreign_hooks.hooks_in(module)


def _name_of(function: object) -> str:
    function = getattr(function, "func", function)  # of a partial
    return str(getattr(function, "__qualname__", type(function).__name__))
