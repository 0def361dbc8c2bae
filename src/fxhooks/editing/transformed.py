"""A transformed module, and the model that it is a view of.

This module's path and its classes' names are part of the saved format.
"""

import copy
import warnings
from collections.abc import Iterable, Mapping

import torch
from torch import fx, nn

from fxhooks import torch_private
from fxhooks.editing import exported
from fxhooks.editing.module_values import WholeModule
from fxhooks.errors import HookError, UnreachableHookWarning
from fxhooks.runtime.assumptions.patterns import find_module
from fxhooks.runtime.module import TracedModule
from fxhooks.torch_private import MODULE_CALL, child_table
from fxhooks.tracing.examples.shadows import copy_in_mode


class Container(nn.Module):
    """What is left of a ``Sequential`` or the like, so that ``small.layer1[0]`` finds a block.

    Attributes:
        item_names: the names of the items that the model has here, those that are gone included.
    """

    item_names: tuple[str, ...] = ()

    def __getitem__(self, key: int | str) -> nn.Module:
        if not self.item_names or not isinstance(key, int | str):
            raise TypeError(f"This {type(self).__name__} cannot be indexed with {key!r}.")
        name = key if isinstance(key, str) else self.item_names[key]
        if name not in self.item_names:
            raise KeyError(name)
        item = child_table(self).get(name)
        if item is None:
            raise HookError(
                f"Item {key!r} of this container is gone: the pass has fused or removed it, or "
                "the graph does not use it. Take a module round it."
            )
        return item


def is_bare(module: nn.Module) -> bool:
    """Whether a module only holds others, and has no ``forward``."""
    return type(module) in (nn.Module, Container)


class Transformed(Container):
    """The layers, weights and attributes that a pass has made. Its graph is kept by its view.

    Attributes:
        fused_layers: the paths of layers that now do the work of those after them too.
        lost_modules: the paths of modules that had shims or were called, and are neither now.
        out_of_reach: the paths of the modules in here whose hooks the graph does not fire.
        exempt: for each mode, the paths that the model's own ``train`` leaves in the other.
        is_exported: whether the graph has been through ``torch.export``, which fixes its mode.
    """

    fused_layers: frozenset[str] = frozenset()
    lost_modules: frozenset[str] = frozenset()
    out_of_reach: tuple[str, ...] = ()
    exempt: Mapping[bool, frozenset[str]] | None = None
    is_exported = False

    def __init__(self, gm: fx.GraphModule) -> None:
        super().__init__()
        for name in torch_private.MODULE_STATE:
            vars(self)[name] = copy.copy(getattr(gm, name))
        take_over_state(self, gm)
        # If the graph writes to the root's attributes, they are on the root that the pass got.
        first_root = getattr(gm.extra_repr, "__self__", gm)
        _take_over_values(self, first_root)
        for name, value in torch_private.buffer_table(first_root).items():
            if not hasattr(self, name):
                self.register_buffer(name, value, torch_private.is_saved_buffer(first_root, name))
        for table in torch_private.hook_tables(self).values():
            for key, hook in list(table.items()):
                if exported.is_own_hook(hook):
                    del table[key]

    def train(self, mode: bool = True) -> "Transformed":
        super().train(mode)
        exempt = self.exempt[mode] if self.exempt else frozenset()
        for path, module in self.named_modules() if exempt else ():
            if path in exempt and is_bare(module):
                module.training = not mode
            elif path in exempt:  # with what the pass has put into the layer
                module.train(not mode)
        return self

    def follow_modes(self, model: nn.Module) -> None:
        """Let ``train`` spare what the model's own does, such as a frozen BatchNorm."""
        if isinstance(model, Transformed):
            self.exempt = model.exempt
        elif any(type(each).train is not nn.Module.train for each in model.modules()):
            self.exempt = {mode: _left_in_other_mode(model, mode) for mode in (True, False)}

    def add_containers(self, paths: Iterable[str], model: nn.Module) -> None:
        """Have a module at each path, and make the bare ones look like those of the model.

        FX leaves its containers in training mode, and without the attributes that hooks may read.
        """
        for path in paths:
            self._add_missing(path, nn.Module())
        for whole in [each for each in self.children() if isinstance(each, WholeModule)]:
            for path, module in whole.module.named_modules(prefix=whole.path):
                self._add_missing(path, module)
        for path, module in self.named_modules():
            if not is_bare(module) and module is not self:
                continue
            original = find_module(model, path)
            if isinstance(original, Container) and original.item_names:
                _make_indexable(module, original.item_names)
            elif isinstance(original, nn.Sequential | nn.ModuleList | nn.ModuleDict):
                _make_indexable(module, tuple(child_table(original)))
            is_in_same_mode = original is not None and self.training == model.training
            module.training = (
                original.training if original is not None and is_in_same_mode else self.training
            )
            for name, value in vars(original).items() if original is not None else ():
                is_plain = not callable(value) and not isinstance(value, torch.Tensor)
                is_internal = name.startswith("_") or name in torch_private.GRAPH_MODULE_STATE
                if is_plain and not is_internal and not hasattr(module, name):
                    vars(module)[name] = value

    def _add_missing(self, path: str, module: nn.Module) -> None:
        if find_module(self, path) is None:
            above, _, name = path.rpartition(".")
            self._add_missing(above, nn.Module())
            child_table(self.get_submodule(above))[name] = module


class TransformedView(TracedModule):
    """What ``transform`` returns."""

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if nn.Module.__call__ is MODULE_CALL and not torch.compiler.is_compiling():  # not tracing
            warn_of_hooks_out_of_reach(self.viewed_model())
        return nn.Module.__call__(self, *args, **kwargs)

    def _restore(self, model: nn.Module, graphs: list[fx.Graph], extra: Mapping) -> None:
        """A class that defines this is the one that copies and pickles get."""
        super()._restore(model, graphs, extra)


def warn_of_hooks_out_of_reach(root: nn.Module) -> None:
    for path in root.out_of_reach if isinstance(root, Transformed) else ():
        module = find_module(root, path)
        if module is not None and torch_private.has_hooks(module):
            warnings.warn(
                f"The hooks on module {path!r} do not fire: a pass has fused, replaced or removed "
                "a value that they need. Hook a module around it, or keep the pass off it.",
                UnreachableHookWarning,
                stacklevel=3,
            )


def _make_indexable(module: nn.Module, names: tuple[str, ...]) -> None:
    if not isinstance(module, Container):
        module.__class__ = Container
    vars(module)["item_names"] = names


def _left_in_other_mode(model: nn.Module, mode: bool) -> frozenset[str]:
    modules = copy_in_mode(model, mode).named_modules()
    return frozenset(path for path, each in modules if path and each.training != mode)


def take_over_state(new: nn.Module, old: nn.Module) -> None:
    """Copy what a pass keeps on its root: plain attributes, and hooks that save packed weights."""
    _take_over_values(new, old)
    for name in torch_private.STATE_DICT_HOOK_STATE:  # these hold a reference to their module
        vars(new)[name] = copy.deepcopy(getattr(old, name), {id(old): new})


def _take_over_values(new: nn.Module, old: nn.Module) -> None:
    for name, value in vars(old).items():
        is_method = getattr(value, "__self__", None) is old  # export overrides train and eval
        is_own = name in torch_private.GRAPH_MODULE_STATE or name in torch_private.MODULE_STATE
        if not (is_own or is_method or hasattr(new, name)):
            vars(new)[name] = value
