"""The module that ``create_feature_extractor`` returns."""

import copy
import dataclasses
import sys
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fxhooks import torch_private
from fxhooks.editing.stripping import strip
from fxhooks.editing.transformed import warn_of_hooks_out_of_reach
from fxhooks.errors import TraceError, UnreachableHookWarning
from fxhooks.features.follower import Follower
from fxhooks.features.pruning import warn_of_root_hooks
from fxhooks.features.recipe import ExtractorRecipe
from fxhooks.features.taps import Delivery
from fxhooks.graph import names
from fxhooks.graph.sites import Site
from fxhooks.runtime import nodes
from fxhooks.runtime.assumptions.patterns import find_module
from fxhooks.runtime.hooks.table import Hook
from fxhooks.runtime.switching import SwitchingModule
from fxhooks.selection import join
from fxhooks.torch_private import MODULE_CALL, child_table
from fxhooks.tracing.examples.shadows import copy_in_mode

_LAYOUT = "_fxhooks_layout"
_STAGE = "_fxhooks_stage"
_FOLLOWERS = "_fxhooks_followers"


def has_own_train(model: nn.Module) -> bool:
    return any(type(each).train is not nn.Module.train for each in model.modules())


class Layout(NamedTuple):
    """What an extractor knows about its pruned model.

    Attributes:
        copies: the paths of modules that are cut midway, and so cannot run their own ``train``.
        exempt: for each mode, the paths that the model's own ``train`` leaves in the other.
        order: the paths of layers and weights, as the graphs first use them.
    """

    copies: list[str]
    exempt: dict[bool, list[str]]
    order: list[str]

    @classmethod
    def of(
        cls, given: nn.Module, model: nn.Module, copies: list[str], graphs: list[fx.Graph]
    ) -> "Layout":
        """``given`` is the user's module: ``model`` itself, or one that runs on it."""
        used = (n for graph in graphs for n in graph.nodes if n.op in ("get_attr", "call_module"))
        order = list(dict.fromkeys(str(n.target) for n in used if nodes.shim_path(n) is None))
        if isinstance(given, FeatureExtractor):
            earlier: Layout = vars(given)[_LAYOUT]
            return cls(list(dict.fromkeys([*copies, *earlier.copies])), earlier.exempt, order)
        return cls(copies, {mode: _exempt(model, mode) for mode in (True, False)}, order)


def _exempt(model: nn.Module, mode: bool) -> list[str]:
    modules = copy_in_mode(model, mode).named_modules() if has_own_train(model) else ()
    return [path for path, each in modules if each.training != mode]


class FeatureExtractor(SwitchingModule):
    """Runs a part of a model: an extractor or a stage. This class's path is in the saved format.

    Args:
        model: what is left of the model.
        graphs: the first graph of each mode.
    """

    def __init__(
        self,
        model: nn.Module,
        graphs: list[fx.Graph],
        layout: Layout,
        recipe: ExtractorRecipe | None = None,
        untraced: TraceError | None = None,
    ) -> None:
        if recipe is not None:
            recipe = dataclasses.replace(recipe, deliver=weakref.WeakMethod(self.fx_deliver))
        super().__init__(model, graphs, recipe, untraced)
        vars(self)[_LAYOUT] = layout

    def fx_follow(self, model: nn.Module, copies: list[str]) -> None:
        """Let what is assigned on ``model`` reach the modules that are copies of its own."""
        root = self.viewed_model()
        vars(self)[_FOLLOWERS] = {
            path: Follower(model.get_submodule(path), root.get_submodule(path)) for path in copies
        }

    def fx_be_stage(self, model: nn.Module) -> None:
        """Where stages assign attributes, the model must live on, to pass them to the others."""
        is_shared = any(each.provenance.written for each in self.graph_set().first)
        vars(self)[_STAGE] = model if is_shared else None

    def _catch_up(self) -> None:
        if nn.Module.__call__ is MODULE_CALL and not torch.compiler.is_compiling():  # not tracing
            for follower in vars(self).get(_FOLLOWERS, {}).values():
                follower.catch_up()

    def _hand_back(self) -> None:
        followers = vars(self).get(_FOLLOWERS, {})
        for each in (*self.graph_set().first, *self.graph_set().later):
            for path, name in each.provenance.written:
                if path in followers:
                    followers[path].hand_back(name)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if nn.Module.__call__ is not MODULE_CALL or torch.compiler.is_compiling():  # being traced
            return nn.Module.__call__(self, *args, **kwargs)
        self._catch_up()
        warn_of_hooks_out_of_reach(self.viewed_model())
        model = vars(self)[_FOLLOWERS][""].original() if _STAGE in vars(self) else None
        if model is not None and torch_private.has_hooks(model):
            warn_of_root_hooks(model)
        try:
            return nn.Module.__call__(self, *args, **kwargs)
        finally:
            self._hand_back()

    # Node hooks

    def fx_take_hooks(self, hooks: Iterable[Hook]) -> None:
        """Take over the node hooks of the module that this one was cut from."""
        graphs, taken = self.graph_set().all_graphs(), []
        for hook in hooks:
            taken.append(hook)
            if hook.site.inner is not None:  # in some graphs the weights are now a node
                sites = (names.named_sites(graph, self).get(hook.site.name) for graph in graphs)
                exposed = next((site for site in sites if site and site.inner is None), None)
                if exposed is not None:
                    taken.append(dataclasses.replace(hook, site=exposed))
        if taken:
            self.graph_set().add_hooks(self, taken)

    def fx_deliver(self, sites: list[Site]) -> None:
        """Hook the features that lie in checkpointed modules, for the graphs' taps."""
        present = [hook.function for hook in self.graph_set().hooks]
        hooks = [Hook(site, Delivery(site.name)) for site in dict.fromkeys(sites)]
        self.fx_take_hooks(hook for hook in hooks if hook.function not in present)

    # Modes

    def train(self, mode: bool = True) -> "FeatureExtractor":
        if not isinstance(mode, bool):
            raise ValueError(f"The training mode must be True or False, not {mode!r}.")
        self._catch_up()
        root = self.viewed_model()
        self._set_mode("", root, mode)
        for path in vars(self)[_LAYOUT].exempt[mode]:
            if (module := find_module(root, path)) is not None:
                module.training = not mode
        return self

    def _set_mode(self, path: str, module: nn.Module, mode: bool) -> None:
        if path not in vars(self)[_LAYOUT].copies:
            module.train(mode)
            return
        module.training = mode
        for name, child in child_table(module).items():
            if child is not None:
                self._set_mode(join(path, name), child, mode)

    # Weights come in torchvision's order, so that an optimizer's saved state carries over

    def named_modules(
        self,
        memo: set[nn.Module] | None = None,
        prefix: str = "",
        remove_duplicate: bool = True,
    ) -> Iterator[tuple[str, nn.Module]]:
        self._catch_up()
        modules = list(nn.Module.named_modules(self, memo, prefix, remove_duplicate))
        paths = [path[len(prefix) :].lstrip(".") for path, _ in modules]
        ranks = _Ranks(vars(self).get(_LAYOUT), paths)
        order = sorted(range(len(modules)), key=lambda index: ranks.along(paths[index]))
        return (modules[index] for index in order)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        self._catch_up()
        weights = list(nn.Module.named_parameters(self, prefix, recurse, remove_duplicate))
        paths = [path[len(prefix) :].lstrip(".") for path, _ in weights]
        ranks = _Ranks(vars(self).get(_LAYOUT), paths)

        def key(
            index: int,
        ) -> tuple[list[int], int]:  # a module's own weights precede its children's
            return ranks.along(paths[index].rpartition(".")[0]), ranks[paths[index]]

        return (weights[index] for index in sorted(range(len(weights)), key=key))

    # Copying and saving

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._catch_up()
        return super().state_dict(*args, **kwargs)

    def _extra_state(self) -> dict[str, object]:
        self._catch_up()
        layout = dict(zip(Layout._fields, vars(self)[_LAYOUT], strict=True))
        return {**super()._extra_state(), **layout, "recipe": self.graph_set().recipe}

    def _restore(self, model: nn.Module, graphs: list[fx.Graph], extra: Mapping) -> None:
        layout = Layout(extra["copies"], extra["exempt"], extra.get("order", []))
        FeatureExtractor.__init__(
            self, model, graphs, layout, extra.get("recipe"), extra.get("untraced")
        )

    def __deepcopy__(self, memo: dict[int, object]) -> nn.Module:  # type: ignore[override]
        result = super().__deepcopy__(memo)
        recipe = result.graph_set().recipe
        if isinstance(recipe, ExtractorRecipe):  # it holds modules that a later graph may need
            recipe.remainder = copy.deepcopy(recipe.remainder, memo)
            recipe.whole = copy.deepcopy(recipe.whole, memo)
        return result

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


class _Ranks(dict[str, int]):
    """A number for each path: first those that the graphs use, in that order, then the others."""

    def __init__(self, layout: Layout | None, others: list[str]) -> None:
        for path in [*(layout.order if layout else ()), *others]:
            for each in _steps(path):
                self.setdefault(each, len(self))

    def along(self, path: str) -> list[int]:
        return [self[each] for each in _steps(path)]


def _steps(path: str) -> list[str]:
    parts = path.split(".") if path else []
    return [".".join(parts[: end + 1]) for end in range(len(parts))]
