"""The module that ``create_feature_extractor`` returns."""

from typing import Any

from torch import fx, nn

from fxhooks.editing.stripping import strip
from fxhooks.runtime.patterns import find_module
from fxhooks.runtime.switching import SwitchingModule
from fxhooks.torch_private import child_table
from fxhooks.tracing.tree import join

_MODES = "_fxhooks_modes"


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

    def train(self, mode: bool = True) -> Any:
        if not isinstance(mode, bool):
            raise ValueError(f"The training mode must be True or False, not {mode!r}.")
        root = self.viewed_model()
        self._set_mode("", root, mode)
        for path in vars(self)[_MODES]["exempt"][mode]:
            if (module := find_module(root, path)) is not None:
                module.training = not mode
        self.select()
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
        return dict(vars(self)[_MODES])

    def _restore(self, model: nn.Module, graphs: list[fx.Graph], extra: dict[str, Any]) -> None:
        FeatureExtractor.__init__(self, model, graphs, extra["copies"], extra["exempt"])

    def __prepare_scriptable__(self) -> nn.Module:
        return strip(self)
