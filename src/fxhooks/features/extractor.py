"""The module that ``create_feature_extractor`` returns."""

import copy
import dataclasses
import functools
import gc
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fxhooks import shims
from fxhooks.assumptions.facts import Fact
from fxhooks.codegen.generator import HookCodeGen
from fxhooks.compat import fx_internals, module_view, nn_internals
from fxhooks.compat.compilers import constant_for_dynamo
from fxhooks.compat.nn_internals import CALL_HOOK_STATE, CALL_IMPL, MODULE_CALL, child_table
from fxhooks.eager.hook import Hook
from fxhooks.errors import TraceError
from fxhooks.features import fallback, root_call
from fxhooks.features.follower import Follower
from fxhooks.features.recipe import ExtractorRecipe
from fxhooks.features.scripting import stripped_while_scripted
from fxhooks.features.sources import modes_assumed
from fxhooks.features.taps import Delivery
from fxhooks.ir import names, nodes
from fxhooks.ir.provenance import provenance_or_blank
from fxhooks.ir.sites import Site
from fxhooks.lock import uncompiled
from fxhooks.objects.nesting import Args, Kwargs
from fxhooks.objects.patterns import Equal, find_module
from fxhooks.objects.selection import join
from fxhooks.passes.transformed import warn_of_hooks_out_of_reach
from fxhooks.runtime.edits import Baseline
from fxhooks.runtime.switching import SwitchingModule
from fxhooks.tracing.examples.shadows import copy_in_mode

_USUAL_CALL = getattr(module_view.InnermostCall, CALL_IMPL)

# Keys in an extractor's __dict__
_LAYOUT = "_fxhooks_layout"
_STAGE = "_fxhooks_stage"  # the whole model, where a stage must keep that alive
_FOLLOWERS = "_fxhooks_followers"


def has_own_train(model: nn.Module) -> bool:
    return any(type(each).train is not nn.Module.train for each in model.modules())


class Layout(NamedTuple):
    """What an extractor knows about its pruned model.

    Attributes:
        copies: the paths of modules that are cut midway, and so cannot run their own ``train``.
        exempt: for each mode, the paths that the model's own ``train`` leaves in the other.
        order: the paths of layers and weights, as the graphs first use them.
        output_key: the feature that is the model's own output, which the root's hooks are given.
        has_own_call: whether the ``__call__`` of the model's class is to run round the graphs.
    """

    copies: list[str]
    exempt: dict[bool, list[str]]
    order: list[str]
    output_key: str | None = None
    has_own_call: bool = False

    @classmethod
    def of(
        cls, given: nn.Module, model: nn.Module, copies: list[str], graphs: list[fx.Graph]
    ) -> "Layout":
        """``given`` is the user's module: ``model`` itself, or one that runs on it."""
        used = (n for graph in graphs for n in graph.nodes if n.op in ("get_attr", "call_module"))
        order = list(dict.fromkeys(str(n.target) for n in used if nodes.shim_path(n) is None))
        if isinstance(given, FeatureExtractor):
            earlier: Layout = vars(given)[_LAYOUT]
            copies = list(dict.fromkeys([*copies, *earlier.copies]))
            return cls(copies, earlier.exempt, order, None, earlier.has_own_call)
        return cls(copies, {mode: _exempt(model, mode) for mode in (True, False)}, order)


def _exempt(model: nn.Module, mode: bool) -> list[str]:
    modules = copy_in_mode(model, mode).named_modules() if has_own_train(model) else ()
    return [path for path, each in modules if each.training != mode]


class FeatureExtractor(SwitchingModule):
    """Runs a part of a model: an extractor or a stage.

    It is a traced module whose model is a pruned copy of the user's (see ``Pruning``). While the
    user's model lives, each copied module follows its original (see ``Follower``). The pruned
    root shares the hook tables of the user's root, and the extractor has tables of its own. So a
    call runs the extractor's hooks, within those the model's, and within those a graph.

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

    def fx_follow(self, given: nn.Module, model: nn.Module, copies: list[str]) -> None:
        """Let what is assigned on ``model`` reach the modules that are copies of its own.

        ``given`` is the user's module. If that is an extractor, ``model`` is a copy itself.
        """
        root, earlier = self.viewed_model(), vars(given).get(_FOLLOWERS, {})
        followers = vars(self)[_FOLLOWERS] = {}
        for path in dict.fromkeys([*copies, *earlier]):
            first = earlier[path].original() if path in earlier else None
            original = model.get_submodule(path) if first is None else first
            if (own := find_module(root, path)) is not None:
                followers[path] = Follower(original, own)

    def fx_be_stage(self, model: nn.Module) -> None:
        """Mark this as a stage. If it assigns attributes, keep alive the model that shares them."""
        is_shared = any(each.provenance.written for each in self.graph_set().first)
        vars(self)[_STAGE] = model if is_shared else None

    def _followers(self) -> dict[str, Follower]:
        return self.__dict__.get(_FOLLOWERS, {})

    def _catch_up(self) -> None:
        if not _is_being_traced():
            for follower in self._followers().values():
                follower.catch_up()

    def _hand_back(self) -> None:
        """Repeat on the user's model the assignments that the graphs have made on its copies."""
        followers = self._followers()
        for each in (*self.graph_set().first, *self.graph_set().later):
            for path, name in each.provenance.written:
                if path in followers:
                    followers[path].hand_back(name)

    def __getattr__(self, name: str) -> Any:
        self._catch_up()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._catch_up()  # or an earlier assignment on the model would undo this one
        super().__setattr__(name, value)

    # A call

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if _is_being_traced():
            if torch.compiler.is_dynamo_compiling():
                _free_dropped_models()
            for follower in self._followers().values():
                follower.follow_mode()
            return nn.Module.__call__(self, *args, **kwargs)
        self._catch_up()
        warn_of_hooks_out_of_reach(self.viewed_model())
        try:
            return nn.Module.__call__(self, *args, **kwargs)
        finally:
            self._hand_back()

    def _call_with_hooks(self, /, *args: object, **kwargs: object) -> object:
        """What ``nn.Module.__call__`` runs, after any tracer or compiler has had its turn."""
        if not self._calls_root():
            return _USUAL_CALL(self, *args, **kwargs)
        return shims.call_with_hooks(self, self._call_as_model, args, kwargs)

    def fx_runs_code_of_root(self) -> bool:
        """Whether the ``__call__`` of the model's class runs, which no copy of a graph would."""
        return self.__dict__[_LAYOUT].has_own_call

    def _calls_root(self) -> bool:
        return self.fx_runs_code_of_root() or nn_internals.has_hooks(self.viewed_model())

    def _call_as_model(self, /, *args: object, **kwargs: object) -> object:
        root, layout = self.viewed_model(), self.__dict__[_LAYOUT]
        follower = self._followers().get("")
        # A replica of DataParallel has a root of its own, on its own device.
        original = follower.original() if follower and follower.copy is root else None

        def forward(*args: object, **kwargs: object) -> Any:
            self._catch_up()  # a pre-hook may have assigned to the model
            return self.forward(*args, **kwargs)

        receiver = root if original is None else original
        hooked = functools.partial(root_call.with_hooks, root, receiver, forward, layout.output_key)
        if layout.has_own_call:
            return root_call.with_own_call(root, hooked, layout.output_key, args, kwargs)
        return hooked(*args, **kwargs)

    def _is_one_graph(self) -> bool:
        return not self._calls_root() and super()._is_one_graph()

    def fx_has_own_code(self) -> bool:
        graph_set = self.graph_set()
        if torch.compiler.is_exporting():  # its fake tensors cannot stand in for dropped weights
            return False
        return not graph_set.baseline.is_changed and fallback.is_possible(graph_set.recipe)

    def fx_own_code(self, args: Args, kwargs: Kwargs) -> object:
        graph_set = self.graph_set()
        assert isinstance(graph_set.recipe, ExtractorRecipe)
        hooks = [hook for hook in graph_set.hooks if not isinstance(hook.function, Delivery)]
        return uncompiled(fallback.run, graph_set.recipe, self.viewed_model(), hooks, args, kwargs)

    # Edits

    def _compile(self, graphs: list[fx.Graph]) -> None:
        graph_set = self.graph_set()
        before = [code.src for code in graph_set.code]
        super()._compile(graphs)
        if not before or before == [code.src for code in graph_set.code] or len(graphs) < 2:
            return
        # No call may get round an edit: neither through the other mode's graph, which may fit just
        # as well, nor through one of the further graphs, which the user does not see.
        train, evaluation = (provenance_or_blank(graph) for graph in graphs[:2])
        if modes_assumed(train) == modes_assumed(evaluation) == []:
            for graph, known, mode in ((graphs[0], train, True), (graphs[1], evaluation, False)):
                known = known.adding([Fact("", "training", Equal(mode))])
                fx_internals.replace_codegen(graph, HookCodeGen(known))
        edited, graph_set.baseline = graph_set.baseline.changed_modules, Baseline()
        super()._compile(graphs[:2])
        graph_set.mark_edited(self, edited)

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
        """Register a ``Delivery`` on each site that has no node, to hand its value to a tap."""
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
        for follower in self._followers().values():
            follower.hand_back_mode()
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
        saved = {"order": [], **extra}
        layout = Layout(*(saved[name] for name in Layout._fields if name in saved))
        FeatureExtractor.__init__(
            self, model, graphs, layout, extra.get("recipe"), extra.get("untraced")
        )
        if "output_key" not in extra:  # in older files, the root's hooks are the extractor's own
            for name in CALL_HOOK_STATE:
                vars(self)[name], vars(model)[name] = vars(model)[name], vars(self)[name]

    def __deepcopy__(self, memo: dict[int, object]) -> nn.Module:  # type: ignore[override]
        result = super().__deepcopy__(memo)
        recipe = result.graph_set().recipe
        if isinstance(recipe, ExtractorRecipe):  # it holds modules that a later graph may need
            recipe.remainder = copy.deepcopy(recipe.remainder, memo)
            recipe.whole = copy.deepcopy(recipe.whole, memo)
        return result

    def __prepare_scriptable__(self) -> nn.Module:
        return stripped_while_scripted(self)


setattr(FeatureExtractor, CALL_IMPL, FeatureExtractor._call_with_hooks)
for _name in CALL_HOOK_STATE:  # this makes a table the extractor's own, and not its model's
    setattr(FeatureExtractor, _name, None)


@constant_for_dynamo
def _free_dropped_models() -> None:
    """Dynamo fails if a weak reference dies between its reading it and its building the guards."""
    gc.collect()


def _is_being_traced() -> bool:
    return nn.Module.__call__ is not MODULE_CALL or torch.compiler.is_compiling()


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
