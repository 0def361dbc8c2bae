"""``create_feature_extractor`` and ``get_graph_node_names``, with torchvision's signatures."""

from collections.abc import Mapping
from typing import Any

from torch import fx, nn

from fxhooks import shims
from fxhooks.assumptions.facts import call_override
from fxhooks.features import requests
from fxhooks.features.extractor import FeatureExtractor, Layout
from fxhooks.features.outputs import cut
from fxhooks.features.pruning import Pruning, members_used, used_paths
from fxhooks.features.recipe import ExtractorRecipe, assume
from fxhooks.features.remainder import Remainder
from fxhooks.features.sources import Source, source_of
from fxhooks.objects.state import collector_paused


@collector_paused()
def get_graph_node_names(
    model: nn.Module,
    tracer_kwargs: dict[str, Any] | None = None,
    suppress_diff_warning: bool = False,
    concrete_args: dict[str, object] | None = None,
    *,
    example_args: object = None,
    example_kwargs: Mapping[str, object] | None = None,
) -> tuple[list[str], list[str]]:
    """The names that ``create_feature_extractor`` accepts, in train and in eval mode.

    The arguments are those of ``create_feature_extractor``.
    """
    examples = {"example_args": example_args, "example_kwargs": example_kwargs}
    source = source_of(model, tracer_kwargs, False, concrete_args=concrete_args, **examples)
    if source.untraced is not None:
        raise source.untraced
    return source.names(warn=not suppress_diff_warning)


@collector_paused()
def create_feature_extractor(
    model: nn.Module,
    return_nodes: list[str] | dict[str, str] | None = None,
    train_return_nodes: list[str] | dict[str, str] | None = None,
    eval_return_nodes: list[str] | dict[str, str] | None = None,
    tracer_kwargs: dict[str, Any] | None = None,
    suppress_diff_warning: bool = False,
    concrete_args: dict[str, object] | None = None,
    *,
    return_inputs: list[str] | dict[str, str] | None = None,
    output_key: str | None = None,
    example_args: object = None,
    example_kwargs: Mapping[str, object] | None = None,
    max_graphs: int = 32,
) -> fx.GraphModule:
    """A module that runs ``model`` as far as needed, and returns a dict of its inner values.

    Args:
        model: the model, which is left as it is. It may be a traced module, also an edited or a
            transformed one, another extractor, or a method of a model.
        return_nodes: names of nodes, paths of modules or globs; or a dict from those to keys.
        train_return_nodes: the same for train mode, instead of ``return_nodes``.
        eval_return_nodes: the same for eval mode.
        tracer_kwargs: arguments for ``HookTracer``, such as ``leaf_modules``.
        suppress_diff_warning: do not warn when the two modes have different nodes.
        concrete_args: values, by parameter name, that the graph may take as constant.
        return_inputs: as ``return_nodes``, for the inputs of modules.
        output_key: the key under which to return the model's own output.
        example_args: positional inputs, for a model that branches on shapes.
        example_kwargs: keyword inputs.
        max_graphs: the most graphs to keep. A call that none of them covers gets a new one.

    Raises:
        ValueError: nothing is asked for, the arguments conflict, or a name is unknown.
    """
    if (train_return_nodes is None) != (eval_return_nodes is None):
        raise ValueError("Give both of train_return_nodes and eval_return_nodes, or neither.")
    choice = "Give return_nodes, or train_return_nodes and eval_return_nodes"
    if return_nodes is not None and train_return_nodes is not None:
        raise ValueError(f"{choice}, not both.")
    if all(each is None for each in (return_nodes, train_return_nodes, return_inputs, output_key)):
        raise ValueError(f"{choice}.")
    wanted = {
        mode: requests.Wanted.of(return_nodes if own is None else own, return_inputs, output_key)
        for mode, own in ((True, train_return_nodes), (False, eval_return_nodes))
    }
    examples = {"example_args": example_args, "example_kwargs": example_kwargs}
    options = {"concrete_args": concrete_args, "max_graphs": max_graphs, **examples}
    source = source_of(model, tracer_kwargs, True, **options)
    if not suppress_diff_warning:
        source.names(warn=True)
    return _assemble(source, wanted)


def _assemble(source: Source, wanted: dict[bool, requests.Wanted]) -> FeatureExtractor:
    model, by_mode = source.model, source.in_order()
    found = {
        mode: requests.resolve(alike[0], model, wanted[mode], mode)
        for mode, alike in source.graphs.items()
    }
    graphs = [graph for _, graph in by_mode]
    seen = used_paths(graphs) if source.recipe else set()
    needs = [cut(graph, model, found[mode], mode) for mode, graph in by_mode]

    essential = [each.essential for each in needs]
    consulted = {path for each in needs for path in each.consulted}
    pruning = Pruning(model, graphs, source.hooked, seen, consulted)
    if essential != graphs:
        pruning.borrow_weights_beyond(Pruning(model, essential, source.hooked, seen))
    # It lists the model's own features, for code that would take it to describe the extractor's.
    vars(pruning.root).pop("feature_info", None)
    follows_root = source.has_own_train or wanted[True] != wanted[False] or len(found) < 2
    for mode, graph in by_mode:
        assume(graph, pruning.still_applies, mode, follows_root)
    recipe = None
    if source.recipe is not None:
        recipe = ExtractorRecipe(source.recipe, Remainder(pruning), wanted, found, follows_root)

    layout = Layout.of(source)._replace(order=members_used(essential))
    if not isinstance(source.given, FeatureExtractor):  # its output is no output of the model's
        has_own_call = source.hooked is model and call_override(model) is not None
        layout = layout._replace(output_key=wanted[True].output_key, has_own_call=has_own_call)
    if layout.output_key is None:
        shims.warn_if_unreachable(pruning.root, "")
    return FeatureExtractor.cut_from(source, pruning, layout, recipe)
