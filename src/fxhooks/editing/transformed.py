"""The model that a transformed module is a view of.

This module's path and its class's name are part of the saved format.
"""

import copy
from collections.abc import Iterable

import torch
from torch import fx, nn

from fxhooks import torch_private
from fxhooks.editing import exported
from fxhooks.editing.module_values import WholeModule
from fxhooks.runtime.assumptions.patterns import find_module
from fxhooks.torch_private import child_table


class Transformed(nn.Module):
    """The layers, weights and attributes that a pass has made. Its graph is kept by its view.

    Attributes:
        fused_layers: the paths of layers that now do the work of those after them too.
        lost_modules: the paths of modules that had shims or were called, and are neither now.
        is_exported: whether the graph has been through ``torch.export``, which fixes its mode.
    """

    fused_layers: frozenset[str] = frozenset()
    lost_modules: frozenset[str] = frozenset()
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
            if type(module) is not nn.Module and module is not self:
                continue
            original = find_module(model, path)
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
