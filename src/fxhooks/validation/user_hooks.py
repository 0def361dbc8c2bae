"""Naming the user's hooks, and seeing them and the modules' calls during one run."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from fxhooks.assumptions.facts import UNHOOKED
from fxhooks.compat.nn_internals import global_hook_tables, has_hooks, hook_tables
from fxhooks.eager.hook import Hook
from fxhooks.hooks.hook_list import node_hooks_of
from fxhooks.hooks.node_hooks import (
    NodeHookHandle,
    graphs_of,
    register_node_hook,
    register_node_pre_hook,
)
from fxhooks.ir import unseen
from fxhooks.ir.nodes import entered_path
from fxhooks.ir.provenance import provenance_of
from fxhooks.ir.sites import Site
from fxhooks.objects.patterns import find_module
from fxhooks.runtime.module import TracedModule
from fxhooks.shims import abandon


def hook_label(kind: str, hook: object) -> str:
    """A hook's kind and name, which stay the same when its module is copied."""
    while isinstance(hook, partial):
        hook = hook.func
    return f"{kind} {getattr(hook, '__name__', type(hook).__name__)!r}"


@contextmanager
def wrapped_hooks(modules: Iterable[nn.Module], wrapper: Callable[..., object]) -> Iterator[None]:
    """Call ``wrapper(hook, kind, module, ...)`` for these modules' hooks, and for global ones."""
    tables = {id(table): (f"global {kind}", table) for kind, table in global_hook_tables().items()}
    for module in filter(has_hooks, modules):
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


@contextmanager
def watched_calls(
    paths: Mapping[nn.Module, str], on_start: Callable[..., object], on_end: Callable[..., None]
) -> Iterator[None]:
    """Call ``on_start(path, module, args, kwargs)``, and ``on_end`` with the output too."""
    handles = []
    try:
        for module, path in paths.items():
            start, end = partial(on_start, path), partial(on_end, path)
            handles.append(module.register_forward_pre_hook(start, with_kwargs=True))
            handles.append(module.register_forward_hook(end, with_kwargs=True))
        yield
    finally:
        for handle in handles:
            handle.remove()


def node_hooks_to_lend(model: nn.Module, traced: nn.Module) -> list[Hook]:
    """The node hooks of a traced module that its model lacks, and whose values its code has.

    A hook that was on the model when it was traced, or that the user has put on both, is left out.
    """
    own = Counter((hook.site.name, hook.before) for hook, _ in node_hooks_of(model))
    lent = []
    for hook, _ in node_hooks_of(traced) if isinstance(traced, TracedModule) else ():
        key = hook.site.name, hook.before
        own[key] -= 1
        if own[key] < 0 and not hook.optional and _is_in_code(hook.site, model):
            lent.append(hook)
    return lent


def _is_in_code(site: Site, model: nn.Module) -> bool:
    """Not so an input, an item of a tuple, or a node that is called by the name that FX gave it."""
    is_operation = site.address is not None and site.address.module == site.name.rpartition(".")[0]
    has_value = is_operation or site.module or site.inner or site.is_bare
    return bool(has_value and unseen.sites(model, site.name))


def lend(model: nn.Module, hook: Hook) -> NodeHookHandle:
    """Register a hook by its name, as a user would, so that the name is put to the test too."""
    register = register_node_pre_hook if hook.before else register_node_hook
    return register(model, hook.site.name, hook.function, with_kwargs=hook.with_kwargs)


def unwatchable(root: nn.Module) -> dict[str, str]:
    """The paths of the modules that must not be given a hook, each with the reason."""
    reasons: dict[object, str] = {}
    for module in root.modules():
        if isinstance(module, torch.jit.ScriptModule):
            reasons[module] = "a scripted module takes no hooks"
        elif isinstance(module, fx.GraphModule):
            for path in getattr(module, "out_of_reach", ()):
                reasons[find_module(module, path)] = "a pass has removed its input or its output"
            for graph in graphs_of(module):
                reasons |= {find_module(module, path): why for path, why in _unreachable(graph)}
    named = root.named_modules() if reasons else ()
    return {path: reasons[module] for path, module in named if module in reasons}


def _unreachable(graph: fx.Graph) -> Iterator[tuple[Any, str]]:
    provenance = provenance_of(graph)
    for fact in provenance.assumptions.facts if provenance else ():
        if fact.name == UNHOOKED:
            yield fact.path, "it has no shims, so a hook on it would set the graph aside"
    for node in graph.find_nodes(op="call_function", target=abandon):
        yield entered_path(node.args[0]), "the graph stops inside it"
