"""The bases of a traced module's class, which override private methods of PyTorch's modules."""

from typing import Any

import torch
from torch import fx, nn

from fxhooks.compat.compilers import guard_hook_tables
from fxhooks.compat.nn_internals import MODULE_CALL_IMPL, has_hooks


class InnermostCall(nn.Module):
    """The last base of a traced module: the model's own ``__call__`` and its like run round it."""

    def _call_impl(self, /, *args: object, **kwargs: object) -> object:
        view: Any = self
        if torch.compiler.is_dynamo_compiling():
            guard_hook_tables()
        if has_hooks(self):
            return view.fx_call_with_hooks(args, kwargs)
        return MODULE_CALL_IMPL(self, *args, **kwargs)


class ModuleView(fx.GraphModule):
    """A GraphModule whose private module methods act on the model that it views."""

    def viewed_model(self) -> nn.Module:
        raise NotImplementedError

    def view_of(self, model: nn.Module) -> Any:
        """This module with its compiled code, as a view of another model."""
        raise NotImplementedError

    def _recompile_submodules(self) -> list[Any]:
        return []  # they are the model's

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.viewed_model()._apply(*args, **kwargs)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.viewed_model()._load_from_state_dict(*args, **kwargs)

    def _replicate_for_data_parallel(self) -> Any:
        return self.view_of(self.viewed_model()._replicate_for_data_parallel())
