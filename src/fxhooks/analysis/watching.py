"""What ``validate``, ``summary`` and ``draw`` share: naming the user's hooks, and watching them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from fxhooks.runtime.assumptions import UNHOOKED
from fxhooks.runtime.codegen import provenance_of
from fxhooks.runtime.patterns import find_module
from fxhooks.torch_private import GLOBAL_HOOK_TABLES, hook_tables


def hook_label(kind: str, hook: Any) -> str:
    """A hook's kind and name, which stay the same when its module is copied."""
    while isinstance(hook, partial):
        hook = hook.func
    return f"{kind} {getattr(hook, '__name__', type(hook).__name__)!r}"


def hook_labels(module: nn.Module) -> list[str]:
    tables = hook_tables(module).items()
    return [hook_label(kind, hook) for kind, table in tables for hook in table.values()]


@contextmanager
def wrapped_hooks(modules: Iterable[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Call ``wrapper(hook, kind, module, ...)`` for these modules' hooks, and for global ones."""
    tables = {id(table): (f"global {kind}", table) for kind, table in GLOBAL_HOOK_TABLES.items()}
    for module in modules:
        tables |= {id(table): (kind, table) for kind, table in hook_tables(module).items()}
    hooks = [(kind, table, key, table[key]) for kind, table in tables.values() for key in table]
    try:
        for kind, table, key, hook in hooks:
            table[key] = partial(wrapper, hook, kind)
        yield
    finally:
        for _, table, key, hook in hooks:
            if key in table:
                table[key] = hook


def unwatchable(root: nn.Module) -> dict[str, str]:
    """The paths of the modules that must not be given a hook, each with the reason."""
    reasons = {}
    for module in root.modules():
        if isinstance(module, torch.jit.ScriptModule):
            reasons[module] = "a scripted module takes no hooks"
        provenance = provenance_of(module.graph) if isinstance(module, fx.GraphModule) else None
        for fact in provenance.assumptions.facts if provenance else ():
            inner = find_module(module, fact.path) if fact.name == UNHOOKED else None
            if inner is not None:
                reasons[inner] = "it has no shims, so a hook on it would set the graph aside"
    return {path: reasons[module] for path, module in root.named_modules() if module in reasons}
