"""The module that ``create_feature_extractor`` returns, and that each stage of ``split`` is."""

import copy
import dataclasses
import gc
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fxhooks import shims
from fxhooks.compat import compilers, module_view, nn_internals
from fxhooks.eager.hook import Hook
from fxhooks.features import fallback, taps
from fxhooks.features.follower import Follower
from fxhooks.features.pruning import Pruning
from fxhooks.features.recipe import ExtractorRecipe, tell_modes_apart
from fxhooks.features.root_call import RootCall
from fxhooks.features.scripting import stripped_while_scripted
from fxhooks.features.sources import Source
from fxhooks.ir import names, nodes
from fxhooks.ir.provenance import Provenance
from fxhooks.lock import uncompiled
from fxhooks.objects.nesting import Args, Kwargs
from fxhooks.objects.patterns import find_module
from fxhooks.objects.selection import join
from fxhooks.passes.transformed import warn_of_hooks_out_of_reach
from fxhooks.runtime.edits import Baseline
from fxhooks.runtime.switching import SwitchingModule
from fxhooks.tracing.examples.shadows import copy_in_mode

_USUAL_CALL = getattr(module_view.InnermostCall, nn_internals.CALL_IMPL)


class Layout(NamedTuple):
    """What an extractor knows about its pruned model. Saved files hold these fields.

    Attributes:
        copies: the paths of modules that have lost members, and so cannot run their own ``train``.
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
    def of(cls, source: Source) -> "Layout":
        """That of the user's module, before anything is pruned."""
        if isinstance(source.given, FeatureExtractor):
            return source.given.fx_layout._replace(order=[], output_key=None)
        model, exempt = source.model, dict[bool, list[str]]()
        for mode in (True, False):
            modules = copy_in_mode(model, mode).named_modules() if source.has_own_train else ()
            exempt[mode] = [path for path, each in modules if each.training != mode]
        return cls([], exempt, [])


class FeatureExtractor(SwitchingModule):
    """Runs a part of a model: an extractor or a stage.

    It is a traced module whose model is a pruned copy of the user's (see ``Pruning``). While the
    user's model lives, each copied module follows its original (see ``Follower``). The pruned
    root shares the hook tables of the user's root, and the extractor has tables of its own. So a
    call runs the extractor's hooks, within those the model's, and within those a graph.

    Attributes:
        fx_followers: by the path of their copy. A copied or loaded extractor follows nothing.
    """

    fx_layout = Layout([], {}, [])
    fx_followers: Mapping[str, Follower] = {}

    @classmethod
    def cut_from(
        cls, source: Source, pruning: Pruning, layout: Layout, recipe: ExtractorRecipe | None = None
    ) -> "FeatureExtractor":
        """An extractor that runs the graphs of ``pruning``, and follows the user's module."""
        deliveries = [hook for graph in pruning.graphs for hook in taps.deliveries_for(graph)]
        result = cls(pruning.root, pruning.graphs, recipe, source.untraced)
        # If the user's module is an extractor, its model is a copy itself.
        earlier, followers = vars(source.given).get("fx_followers", {}), {}
        for path in dict.fromkeys([*pruning.copies, *earlier]):
            first = earlier[path].original() if path in earlier else None
            original = source.model.get_submodule(path) if first is None else first
            if (own := find_module(pruning.root, path)) is not None:
                followers[path] = Follower(original, own)
        layout = layout._replace(copies=[*layout.copies, *pruning.copies])
        vars(result).update(fx_layout=layout, fx_followers=followers)
        if isinstance(source.given, fx.GraphModule):  # convert_fx reads what prepare_fx left there
            result.meta = copy.copy(source.given.meta)
        result._add_hooks([*source.node_hooks, *deliveries])
        return result

    def _catch_up(self) -> None:
        if not _is_being_traced():
            for follower in self.fx_followers.values():
                follower.catch_up()

    def __getattr__(self, name: str) -> Any:
        self._catch_up()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._catch_up()  # or an earlier assignment on the model would undo this one
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        try:
            return super().__repr__()
        except AttributeError:  # a layer that has lost its weights may look for them
            _, *inside = self.named_modules()
            lines = (f"  ({path}): {type(each).__name__}\n" for path, each in inside)
            return f"{type(self).__name__}(\n{''.join(lines)})"

    # A call

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if _is_being_traced():
            if torch.compiler.is_dynamo_compiling():
                _free_dropped_models()
            for follower in self.fx_followers.values():
                follower.follow_mode()
            return nn.Module.__call__(self, *args, **kwargs)
        self._catch_up()
        warn_of_hooks_out_of_reach(self.viewed_model())
        try:
            return nn.Module.__call__(self, *args, **kwargs)
        finally:  # repeat on the user's model the assignments that the graphs made on its copies
            for each in (*self.graph_set().first, *self.graph_set().later):
                for path, name in each.provenance.written:
                    if path in self.fx_followers:
                        self.fx_followers[path].hand_back(name)

    def _call_with_hooks(self, /, *args: object, **kwargs: object) -> object:
        """What ``nn.Module.__call__`` runs, after any tracer or compiler has had its turn."""
        if not self._calls_root():
            return _USUAL_CALL(self, *args, **kwargs)
        return shims.call_with_hooks(self, self._call_as_model, args, kwargs)

    def fx_runs_code_of_root(self) -> bool:
        """Whether the ``__call__`` of the model's class runs, which no copy of a graph would."""
        return self.fx_layout.has_own_call

    def _calls_root(self) -> bool:
        return self.fx_layout.has_own_call or nn_internals.has_hooks(self.viewed_model())

    def _call_as_model(self, /, *args: object, **kwargs: object) -> object:
        root, layout, follower = self.viewed_model(), self.fx_layout, self.fx_followers.get("")
        # A replica of DataParallel has a root of its own, on its own device.
        original = follower.original() if follower and follower.copy is root else None

        def forward(*args: object, **kwargs: object) -> Any:
            self._catch_up()  # a pre-hook may have assigned to the model
            return self.forward(*args, **kwargs)

        call = RootCall(root, root if original is None else original, forward, layout.output_key)
        return (call.with_own_call if layout.has_own_call else call.with_hooks)(args, kwargs)

    def _is_one_graph(self) -> bool:
        has_others = len(self.graph_set().whole) > 2  # as for a call without its optional inputs
        return not (has_others or self._calls_root()) and super()._is_one_graph()

    def fx_has_own_code(self) -> bool:
        graph_set = self.graph_set()
        return not graph_set.baseline.is_changed and fallback.is_possible(graph_set.recipe)

    def fx_own_code(self, args: Args, kwargs: Kwargs) -> object:
        recipe, hooks = self.graph_set().recipe, self.graph_set().hooks
        return uncompiled(fallback.run, recipe, self.viewed_model(), hooks, args, kwargs)

    # Graphs and node hooks

    def _compile(self, graphs: list[fx.Graph]) -> None:
        graph_set = self.graph_set()
        before = [code.src for code in graph_set.code]
        super()._compile(graphs)
        if not before or before == [code.src for code in graph_set.code] or len(graphs) < 2:
            return
        # No call may get round an edit: neither through the other mode's graph, which may fit just
        # as well, nor through one of the further graphs, which the user does not see.
        tell_modes_apart(graphs)
        edited, graph_set.baseline = graph_set.baseline.changed_modules, Baseline()
        super()._compile(graphs[:2])
        graph_set.mark_edited(edited)

    def fx_adopt(self, graph: fx.Graph, default: Provenance | None = None) -> fx.Graph:
        self._add_hooks(taps.deliveries_for(graph))
        return super().fx_adopt(graph, default)

    def _add_hooks(self, hooks: Iterable[Hook]) -> None:
        """Register node hooks. A site gets one ``Delivery``, however many graphs need it."""
        graph_set, added = self.graph_set(), list[Hook]()
        served = {hook.site for hook in graph_set.hooks if type(hook.function) is taps.Delivery}
        for hook in hooks:
            if type(hook.function) is taps.Delivery:
                if hook.site in served:
                    continue
                served.add(hook.site)
            added.append(hook)
            if hook.site.inner is not None:  # in some graphs the part is now a node
                tables = (names.named_sites(graph, self) for graph in graph_set.all_graphs())
                sites = filter(None, (table.get(hook.site.name) for table in tables))
                if exposed := next((site for site in sites if site.inner is None), None):
                    added.append(dataclasses.replace(hook, site=exposed))
        if added:
            graph_set.hooks.add(self, added)

    # Modes

    def train(self, mode: bool = True) -> "FeatureExtractor":
        if not isinstance(mode, bool):
            raise ValueError(f"The training mode must be True or False, not {mode!r}.")
        self._catch_up()
        self._set_mode("", self.viewed_model(), mode)
        for path in self.fx_layout.exempt[mode]:
            if (module := find_module(self.viewed_model(), path)) is not None:
                module.training = not mode
        for follower in self.fx_followers.values():
            follower.hand_back_mode()
        return self

    def _set_mode(self, path: str, module: nn.Module, mode: bool) -> None:
        if path not in self.fx_layout.copies:
            module.train(mode)
            return
        module.training = mode
        for name, child in module.named_children():
            self._set_mode(join(path, name), child, mode)

    # Weights come in torchvision's order, so that an optimizer's saved state carries over

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        modules = nn.Module.named_modules(self, memo, prefix, remove_duplicate)
        return self._in_order_of_use(modules, prefix)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        weights = nn.Module.named_parameters(self, prefix, recurse, remove_duplicate)
        return self._in_order_of_use(weights, prefix)

    def _in_order_of_use(self, members: Iterable[tuple[str, Any]], prefix: str) -> Iterator[Any]:
        """Siblings come as the graphs first use them. A module's weights precede its children."""
        self._catch_up()
        used = ["", *self.fx_layout.order]
        steps = dict.fromkeys(step for path in used for step in sorted(nodes.prefixes([path])))
        ranks = {step: rank for rank, step in enumerate(steps)}

        def position(member: tuple[str, Any]) -> tuple[list[float], float]:
            path = member[0].removeprefix(prefix).lstrip(".")
            module = path if isinstance(member[1], nn.Module) else path.rpartition(".")[0]
            above = {ranks.get(step, math.inf) for step in nodes.prefixes([module])}
            return sorted(above), ranks.get(path, math.inf)

        return iter(sorted(members, key=position))

    # Copying and saving

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._catch_up()
        return super().state_dict(*args, **kwargs)

    def _extra_state(self) -> dict[str, object]:
        self._catch_up()
        recipe = self.graph_set().recipe
        return {**super()._extra_state(), **self.fx_layout._asdict(), "recipe": recipe}

    def _restore(self, model: nn.Module, graphs: list[fx.Graph], extra: Mapping) -> None:
        saved = {name: extra[name] for name in Layout._fields if name in extra}
        vars(self).update(fx_layout=Layout(**{"order": [], **saved}))
        SwitchingModule.__init__(self, model, graphs, extra.get("recipe"), extra.get("untraced"))
        if "output_key" not in extra:  # in older files, the root's hooks are the extractor's own
            for name in nn_internals.CALL_HOOK_STATE:
                vars(self)[name], vars(model)[name] = vars(model)[name], vars(self)[name]

    def __prepare_scriptable__(self) -> nn.Module:
        return stripped_while_scripted(self)


setattr(FeatureExtractor, nn_internals.CALL_IMPL, FeatureExtractor._call_with_hooks)
for _name in nn_internals.CALL_HOOK_STATE:  # this makes a table the extractor's own
    setattr(FeatureExtractor, _name, None)


@compilers.constant_for_dynamo
def _free_dropped_models() -> None:
    """Dynamo fails if a weak reference dies between its reading it and its building the guards."""
    gc.collect()


def _is_being_traced() -> bool:
    return nn.Module.__call__ is not nn_internals.MODULE_CALL or torch.compiler.is_compiling()
