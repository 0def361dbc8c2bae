"""Sites that are found from the tree of modules alone, for code that no graph shows.

That is all of an eager model, and in a traced module the inside of a leaf, of a function that is
kept whole, or of a checkpoint. Whether such a value exists is only known once its module runs.
"""

import difflib
import re
from collections.abc import Iterator

import torch
from torch import fx, nn
from torch.nn import functional

from fxhooks.autowrap import EINOPS
from fxhooks.compat.function_modes import operator_names
from fxhooks.compat.nn_internals import child_table
from fxhooks.errors import HookError, UnknownNameError, suggest
from fxhooks.ir import attention, effects, nodes
from fxhooks.ir.sites import Site
from fxhooks.ir.torchvision_names import without_number
from fxhooks.objects.copies import class_forward
from fxhooks.objects.selection import glob, join

# The names of Python's operators that are not also those of a method, and `getattr` for `x.T`
_SYNTAX = ("truediv", "floordiv", "mod", "pos", "invert", "lshift", "rshift", "and_", "or_", "xor")
_ITEMS = ("getitem", "setitem", "contains", "getattr")
_WRAPPER_PACKAGES = ("torch.distributed", "torch.nn.parallel", "torch._dynamo")


def possible_sites(root: nn.Module, query: str) -> list[Site]:
    """What a name or a glob may stand for. A glob matches modules, or else operations."""
    if "*" in query:
        return _matching(root, query)
    above = (module_at(root, each) for each in nodes.prefixes([query]) - {query})
    if any(isinstance(each, torch.jit.ScriptModule) for each in above):
        raise HookError(f"{query!r} lies in a module that TorchScript runs, where no hook fires.")
    if query and (module := module_at(root, query)) is not None and not is_hook_point(module):
        return [_call_of(root, query)]
    path, _, ending = query.rpartition(".")
    if module_at(root, path) is None or not _may_compute(root, path, ending):
        return []
    return [Site(query, within=caller_of(root, query))]


def unknown_name(root: nn.Module, query: str) -> UnknownNameError:
    """The error for a name that cannot be in an eager model, with similar names."""
    path, _, ending = query.rpartition(".")
    known = [each for each, _ in root.named_modules(remove_duplicate=False)]
    opening = f"{type(root).__name__} has no module or value {query!r}."
    if not any(map(glob(path).fullmatch, known)):
        return UnknownNameError(f"{opening} {suggest(query, known)}")
    functions = [name for name in (*dir(torch.Tensor), *dir(functional)) if name[0] != "_"]
    alike = difflib.get_close_matches(ending, [*functions, *attention.PARTS, *EINOPS], cutoff=0.75)
    nearest = suggest(query, [*known, *(join(path, each) for each in alike)])
    return UnknownNameError(
        f"{opening} {nearest} No operation on tensors is called {without_number(ending)!r}. An "
        "input, or the result of a wrapped function, only has a name in a traced module."
    )


def _matching(root: nn.Module, query: str) -> list[Site]:
    modules = dict(_modules_that_run(root, ""))
    paths = [path for path in filter(glob(query).fullmatch, modules) if path]
    calls = [_call_of(root, path) for path in paths if can_be_called(modules[path])]
    return calls or operations(root, query, modules)


def operations(
    root: nn.Module, query: str, modules: dict[str, nn.Module] | None = None
) -> list[Site]:
    """A bare site for each module in whose own code a glob may match."""
    pattern, modules = glob(query), modules or dict(_modules_that_run(root, ""))
    # To find the modules, make up one name that the glob's last part matches, and try it in each.
    ending = re.sub(r".*\*\*", "*", query.rpartition(".")[2])
    sample = ending.replace("*", "x")
    paths = [path for path in modules if pattern.fullmatch(join(path, sample))]
    if "*" not in ending and not _is_operation(without_number(ending)):
        paths = [path for path in paths if _may_compute(root, path, ending)]
    else:
        paths = [path for path in paths if _has_own_code(path, modules[path], ending)]
    # As in a graph, the operations of a shared module go by its first path.
    first_paths = {modules[path]: path for path in reversed(modules)}
    found = (join(path, ending) for path in paths if first_paths[modules[path]] == path)
    return [Site(name, within=caller_of(root, name), is_from_glob=True) for name in found]


def _modules_that_run(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """``named_modules`` without the parts of a layer, such as the ``out_proj`` of an attention."""
    yield path, module
    if _hides_its_code(path, module):
        return
    is_layer = effects.is_standard_layer(module) and can_be_called(module)
    if not is_layer or _is_transformer(module) or is_wrapper(module):
        for name, child in child_table(module).items():
            if child is not None and not is_hook_point(child):
                yield from _modules_that_run(child, join(path, name))


def _hides_its_code(path: str, module: nn.Module) -> bool:
    """Whether names stop here. A GraphModule resolves its own, and TorchScript runs no Python."""
    is_inner_graph = bool(path) and isinstance(module, fx.GraphModule)
    return is_inner_graph or isinstance(module, torch.jit.ScriptModule)


def _has_own_code(path: str, module: nn.Module, ending: str) -> bool:
    """Whether a glob looks for values in this module. It leaves PyTorch's layers alone."""
    may_be_a_part = any(map(glob(ending).fullmatch, attention.PARTS))
    if effects.is_standard_layer(module):
        return may_be_a_part and attention.is_layer(module)
    if class_forward(module) is nn.Sequential.forward:  # it only calls layers
        return may_be_a_part or "*" in ending
    return can_be_called(module) and not _hides_its_code(path, module)


def _is_transformer(module: nn.Module) -> bool:
    return type(module).__module__ == nn.Transformer.__module__


def _may_compute(root: nn.Module, path: str, ending: str) -> bool:
    """Whether the module at ``path`` may have an operation or a child's call named ``ending``."""
    stem, module = without_number(ending), module_at(root, path)
    if module is not None and _hides_its_code(path, module):
        return False
    if module is not None and stem in map(without_number, child_table(module)):
        return True
    return module is not None and can_be_called(module) and _is_operation(stem)


def _is_operation(stem: str) -> bool:
    if stem in (*EINOPS, *_SYNTAX, *_ITEMS, *attention.PARTS) or hasattr(torch.Tensor, stem):
        return True
    return any(callable(vars(each).get(stem)) for each in (torch, functional)) or (
        stem in operator_names()
    )


def _call_of(root: nn.Module, name: str) -> Site:
    """The site of a module's output: a layer's first call, a block's last, a container's end."""
    path, module = name, module_at(root, name)
    while module is not None and not can_be_called(module) and child_table(module):
        last, module = next(reversed(child_table(module).items()))
        path = join(path, last)
    is_layer = module is not None and effects.is_standard_layer(module)
    return Site(name, path, 0 if is_layer else -1, within=caller_of(root, path))


def caller_of(root: nn.Module, name: str) -> str:
    """The path of the nearest module above a name that has a ``forward``."""
    path = name.rpartition(".")[0]
    module = module_at(root, path)
    is_caller = not path or (module is not None and can_be_called(module))
    return path if is_caller else caller_of(root, path)


def is_hook_point(module: nn.Module) -> bool:
    """Whether ``add_hook_points`` made this module. Its path names a value, and not the module."""
    return getattr(type(module), "is_hook_point", False)


def can_be_called(module: nn.Module) -> bool:
    return class_forward(module) is not nn.Module.forward or "forward" in vars(module)


def module_at(root: nn.Module, path: str) -> nn.Module | None:
    """The module that a path leads to, also after it has been wrapped, as for checkpointing."""
    module = root
    for name in path.split(".") if path else ():
        while name not in child_table(module) and is_wrapper(module):
            module = next(module.children())
        children = child_table(module)  # a script module's is no dict
        if name not in children or (module := children[name]) is None:
            return None
    while path and is_wrapper(module):
        module = next(module.children())
    return module


def is_wrapper(module: nn.Module) -> bool:
    """Whether this is one of PyTorch's wrappers, which only call the one module that they hold."""
    if len(child_table(module)) != 1 or isinstance(module, torch.jit.ScriptModule):
        return False
    forward = class_forward(module)  # FSDP2 makes a subclass of the model's class, and keeps this
    home = type(module).__module__ if forward is nn.Module.forward else forward.__module__
    return home.startswith(_WRAPPER_PACKAGES)
