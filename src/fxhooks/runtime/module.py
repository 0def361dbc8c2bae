"""The traced module: how it is made, called, copied and saved.

| File | Its part of a traced module |
|---|---|
| ``view.py``, ``classes.py`` | Sharing the model's state, methods and class |
| ``editing.py`` | The interface of a GraphModule |
| ``graphs.py`` | The set of graphs, with the node hooks |
| ``serving.py``, ``growth.py`` | Choosing a graph for a call, and tracing more |
"""

import contextlib
import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx, nn

from fxhooks.codegen.entry import Values
from fxhooks.codegen.generator import load_graph, needs_strip, save_graph
from fxhooks.compat.nn_internals import CALL_HOOK_STATE, CHILDREN
from fxhooks.eager.hook import Hook, HookRequest
from fxhooks.errors import TraceError
from fxhooks.ir import encoding, nodes
from fxhooks.ir.provenance import GraphSource, provenance_or_blank
from fxhooks.objects.state import collector_paused
from fxhooks.runtime import classes
from fxhooks.runtime.compiled import Standing
from fxhooks.runtime.editing import UNTRACED, EditableModule
from fxhooks.runtime.graphs import GraphSet
from fxhooks.runtime.growth import GROWTH, Growth
from fxhooks.runtime.serving import Dispatch, serve_first_call
from fxhooks.runtime.view import GRAPHS, OWN_HOOKS, WRAPPERS, bind, has_own


class TracedModule(EditableModule):
    """Runs graphs on the children, weights, hooks and attributes of a model, which it shares.

    Each has a class of its own, which holds its ``forward`` and derives from the model's class.

    Args:
        model: the model to view.
        graph: a graph whose targets are paths in ``model``, or several to choose from.
        edited: whether the graph computes something other than the model's ``forward``, which
            then cannot stand in for it.
        recipe: how to trace further graphs. By default the graph's own, unless it is ``edited``.
        untraced: with no graph, the error of tracing without examples. The first call is traced.
    """

    fx_is_instance = True  # of the model's class

    @collector_paused()
    def __init__(
        self,
        model: nn.Module,
        graph: fx.Graph | list[fx.Graph],
        edited: bool = False,
        *,
        recipe: GraphSource | None = None,
        untraced: TraceError | None = None,
    ) -> None:
        first = graph if isinstance(graph, list) else [graph]
        if recipe is None and not edited:
            recipe = provenance_or_blank(first[0]).recipe
        graphs = GraphSet(recipe, not edited)
        vars(self).update(vars(fx.GraphModule(nn.Module(), fx.Graph())))
        vars(self).update({GRAPHS: graphs, GROWTH: Growth(graphs), OWN_HOOKS: set(), WRAPPERS: {}})
        classes.give_class(self, _saved_class(self), model, graphs.method, self.fx_is_instance)
        bind(self, model)
        if first:
            self._compile(first)
        else:
            vars(self)[UNTRACED] = str(untraced)
            type(self).forward = _first_forward(type(model), graphs.method)

    def fx_serve(self, values: Values) -> object:
        """Called by the generated ``forward``, with the value of each of its parameters."""
        return Dispatch(self, values).serve()

    def is_edited(self) -> bool:
        """Whether the graph may compute something other than the model's ``forward``."""
        return self.graph_set().is_edited() or self.graph_set().hooks.change_results()

    # Copying and saving

    def _restore(self, model: nn.Module, graphs: list[fx.Graph], extra: Mapping) -> None:
        """Initialize a copied or loaded module. A subclass overrides ``_extra_state`` to match."""
        options = {"recipe": extra.get("recipe"), "untraced": extra.get("untraced")}
        TracedModule.__init__(self, model, graphs, extra["edited"], **options)

    def _extra_state(self) -> dict[str, object]:
        graphs = self.graph_set()
        if graphs.first:
            return {"edited": not graphs.is_model}
        return {"edited": False, "recipe": graphs.recipe, "untraced": vars(self)[UNTRACED]}

    def __copy__(self) -> "TracedModule":
        return _copy(self, lambda part: part, {})

    def __deepcopy__(self, memo: dict[int, object]) -> "TracedModule":
        return _copy(self, lambda part: copy.deepcopy(part, memo), memo)

    def __reduce__(self) -> tuple[object, ...]:
        state = _state_of(self, save_graph)
        return encoding.new_module, (encoding.FORMAT_VERSION, _saved_class(self)), state

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return self.__reduce__()  # the model's class may have its own

    def __setstate__(self, state: encoding.Saved) -> None:
        _rebuild(self, state, lambda saved: load_graph(saved, state["model"]))
        if self.graph_set().can_grow():  # the model's code may have changed since it was saved
            self.graph_set().set_standing(self.graph_set().first, Standing.TO_RETRACE)

    def __reduce_package__(self, exporter: object) -> tuple[object, ...]:
        raise needs_strip("torch.package")

    def __prepare_scriptable__(self) -> nn.Module:
        raise needs_strip("TorchScript")

    def to_folder(self, *args: object, **kwargs: object) -> None:
        raise needs_strip("to_folder")


def _first_forward(cls: type, method: str) -> Callable[..., object]:
    """The ``forward`` of a module whose model cannot be traced without examples."""

    def forward(self: TracedModule, /, *args: object, **kwargs: object) -> object:
        return serve_first_call(self, args, kwargs)

    # `generate` and `Trainer` read the signature.
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        vars(forward)["__signature__"] = inspect.signature(getattr(cls, method))
    return forward


def _saved_class(gm: TracedModule) -> type[TracedModule]:
    """The class to copy or save ``gm`` as: not its per-instance class, nor one that FSDP adds."""
    return next(cls for cls in type(gm).__mro__ if "_restore" in vars(cls))


@collector_paused()
def _state_of(gm: TracedModule, convert: Callable[[fx.Graph], object]) -> dict[str, Any]:
    """The state that a copy or a file holds, with each first graph passed through ``convert``.

    Its "additions" are the user's edits and hooks. Files of format 1 lack that key.
    """
    graphs, baseline = gm.graph_set(), gm.graph_set().baseline
    graphs.hide_hooks()
    # A request's hooks are made again from its name, and those that only record are left out.
    requests = graphs.hooks.requests if graphs.is_tentative() else []
    requested = {hook for request in requests for hook in request.hooks}
    hooks = [hook for hook in graphs.hooks if not (hook.optional or hook in requested)]
    additions = {
        "edits": baseline.changed_modules if baseline.is_changed else None,
        "node hooks": [tuple(vars(hook).values()) for hook in hooks],
        "requests": [request.resolve for request in requests if not request.optional],
        "own hooks": vars(gm)[OWN_HOOKS],
        "tables": {name: vars(gm)[name] for name in CALL_HOOK_STATE if has_own(gm, name)},
    }
    first = [convert(each.graph) for each in graphs.first]
    model = gm.viewed_model()
    return {"model": model, "graphs": first, "additions": additions, **gm._extra_state()}


@collector_paused()
def _rebuild(gm: TracedModule, state: Mapping, convert: Callable[[Any], fx.Graph]) -> None:
    model = state["model"]
    # A model that holds its traced module is still empty when that is copied or loaded.
    if CHILDREN not in vars(model):
        vars(model).update(vars(nn.Module()))
    gm._restore(model, list(map(convert, state["graphs"])), state)
    if (additions := state.get("additions")) is not None:
        graphs = gm.graph_set()
        if additions["edits"] is not None:
            graphs.mark_edited(additions["edits"])
        graphs.hooks.add(gm, [Hook(*fields) for fields in additions["node hooks"]])
        for resolve in additions["requests"]:
            graphs.hooks.add_request(gm, HookRequest(resolve), graphs.all_graphs())
        vars(gm).update({OWN_HOOKS: additions["own hooks"], **additions["tables"]})


@collector_paused()
def _copy(gm: TracedModule, copy_part: Callable, memo: dict[int, object]) -> TracedModule:
    result = memo[id(gm)] = encoding.new_module(encoding.FORMAT_VERSION, _saved_class(gm))
    state = _state_of(gm, nodes.copy_graph)
    for name in filter(state.__contains__, ("additions", "model", "recipe")):
        state[name] = copy_part(state[name])
    _rebuild(result, state, lambda graph: graph)
    result.meta = copy_part(gm.meta)
    return result
