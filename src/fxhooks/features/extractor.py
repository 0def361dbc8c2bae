"""The module that ``create_feature_extractor`` returns."""

import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn

from fxhooks.editing.stripping import strip
from fxhooks.errors import UnreachableHookWarning
from fxhooks.features.follower import Follower
from fxhooks.runtime.assumptions.patterns import find_module
from fxhooks.runtime.module import TracedModule
from fxhooks.runtime.switching import SwitchingModule
from fxhooks.selection import join
from fxhooks.torch_private import MODULE_CALL, child_table
from fxhooks.tracing.examples.shadows import copy_in_mode

_MODES = "_fxhooks_modes"
_FOLLOWERS = "_fxhooks_followers"


def exempt_paths(model: nn.Module) -> dict[bool, list[str]]:
    """For each mode, the paths that the model's own ``train`` leaves in the other."""
    if isinstance(model, FeatureExtractor):
        return vars(model)[_MODES]["exempt"]
    model = model.viewed_model() if isinstance(model, TracedModule) else model
    if not has_own_train(model):
        return {True: [], False: []}
    return {
        mode: [p for p, each in copy_in_mode(model, mode).named_modules() if each.training != mode]
        for mode in (True, False)
    }


def has_own_train(model: nn.Module) -> bool:
    return any(type(each).train is not nn.Module.train for each in model.modules())


class FeatureExtractor(SwitchingModule):
    """Returns a dict of features. This class's path is part of the saved format.

    Args:
        model: what is left of the model.
        graphs: one for each mode, and any for other arguments or mixed modes.
        copies: the paths of modules that are cut midway, and so cannot run their own ``train``.
        exempt: for each mode, the paths that the model's own ``train`` leaves in the other.
    """

    def __init__(
        self,
        model: nn.Module,
        graphs: list[fx.Graph],
        copies: list[str],
        exempt: dict[bool, list[str]],
    ) -> None:
        super().__init__(model, graphs)
        vars(self)[_MODES] = {"copies": copies, "exempt": exempt}

    def fx_follow(self, model: nn.Module) -> None:
        """Let what is assigned on ``model`` reach the modules that are copies of its own."""
        root = self.viewed_model()
        paths = vars(self)[_MODES]["copies"]
        vars(self)[_FOLLOWERS] = [
            Follower(model.get_submodule(path), root.get_submodule(path)) for path in paths
        ]

    def _catch_up(self) -> None:
        for follower in vars(self).get(_FOLLOWERS, ()):
            follower.catch_up()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if nn.Module.__call__ is MODULE_CALL and not torch.compiler.is_compiling():  # not tracing
            self._catch_up()
        return nn.Module.__call__(self, *args, **kwargs)

    def train(self, mode: bool = True) -> Any:
        if not isinstance(mode, bool):
            raise ValueError(f"The training mode must be True or False, not {mode!r}.")
        self._catch_up()
        root = self.viewed_model()
        self._set_mode("", root, mode)
        for path in vars(self)[_MODES]["exempt"][mode]:
            if (module := find_module(root, path)) is not None:
                module.training = not mode
        return self

    def _set_mode(self, path: str, module: nn.Module, mode: bool) -> None:
        if path not in vars(self)[_MODES]["copies"]:
            module.train(mode)
            return
        module.training = mode
        for name, child in child_table(module).items():
            if child is not None:
                self._set_mode(join(path, name), child, mode)

    def _extra_state(self) -> dict[str, Any]:
        self._catch_up()
        return dict(vars(self)[_MODES])

    def _restore(self, model: nn.Module, graphs: list[fx.Graph], extra: Mapping) -> None:
        FeatureExtractor.__init__(self, model, graphs, extra["copies"], extra["exempt"])

    def __prepare_scriptable__(self) -> nn.Module:
        caller = sys._getframe(1)
        if caller.f_back is not None and caller.f_back.f_code is caller.f_code:  # it has recursed
            warnings.warn(
                "TorchScript replaces a feature extractor with its stripped form inside the parent "
                "module, where hooks on its blocks then no longer fire. Script a deep copy.",
                UnreachableHookWarning,
                stacklevel=2,
            )
        return strip(self)
