"""What an extractor is asked for, and the nodes that answer it."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import fx

from fxhooks.errors import UnknownNameError, suggest
from fxhooks.graph.torchvision_names import known_names, matching_nodes
from fxhooks.runtime import shims
from fxhooks.runtime.code.generator import provenance_or_blank


class Wanted(NamedTuple):
    """Output keys, by the name that was asked for."""

    outputs: dict[str, str]
    inputs: dict[str, str]
    output_key: str | None


class Request(NamedTuple):
    key: str
    node: fx.Node
    is_input: bool = False  # the arguments of this node are wanted, and not its value


def as_keys(names: object, argument: str) -> dict[str, str]:
    if names is None:
        return {}
    if isinstance(names, Mapping):
        return {str(name): str(key) for name, key in names.items()}
    if not isinstance(names, list | tuple):
        raise TypeError(
            f"{argument} must be a list of names or a dict from name to output key, not a "
            f"{type(names).__name__}."
        )
    return {str(name): str(name) for name in names}


def make_wanted(outputs: dict[str, str], inputs: dict[str, str], output_key: object) -> Wanted:
    wanted = Wanted(outputs, inputs, None if output_key is None else str(output_key))
    keys = [*outputs.values(), *inputs.values(), wanted.output_key]
    repeated = next((key for key in keys if keys.count(key) > 1), None)
    if repeated is not None:
        raise ValueError(
            f"Two requests have the output key {repeated!r}, so one would be lost. Give each its "
            "own key, with a dict from name to key."
        )
    return wanted


def resolve(graph: fx.Graph, wanted: Wanted, mode: str) -> list[Request]:
    """The requests, in the order in which their values are computed."""
    requests = [Request(key, _find(graph, name, mode)[-1]) for name, key in wanted.outputs.items()]
    for name, key in wanted.inputs.items():
        requests.append(Request(key, _call_of(_find(graph, name, mode)[-1], name), is_input=True))
    if wanted.output_key is not None:
        requests.append(Request(wanted.output_key, graph.output_node()))
    order = {node: index for index, node in enumerate(graph.nodes)}
    return sorted(requests, key=lambda each: (order[each.node], not each.is_input))


def _find(graph: fx.Graph, name: str, mode: str) -> list[fx.Node]:
    found = matching_nodes(graph, name)
    leaves = provenance_or_blank(graph).leaves
    leaf = next((path for path in leaves if name.startswith(f"{path}.")), None)
    if not found and leaf is not None:
        raise UnknownNameError(
            f"node: {name!r} is not present in model, in {mode} mode. Module {leaf!r} is a leaf, "
            f"because {leaves[leaf]}. Ask for the leaf, or use ForwardHookManager inside it."
        )
    if not found:
        raise UnknownNameError(
            f"node: {name!r} is not present in model, in {mode} mode. "
            f"{suggest(name, known_names(graph))} get_graph_node_names lists all names; where the "
            "modes differ, give train_return_nodes and eval_return_nodes."
        )
    return found


def _call_of(node: fx.Node, name: str) -> fx.Node:
    if node.target is shims.leave and node.all_input_nodes[0].args[3] == name:
        return node.all_input_nodes[0]
    if node.op == "call_module" and name.count(".") == str(node.target).count("."):
        return node
    raise ValueError(
        f"return_inputs takes modules that the model calls, and {name!r} is not one. For an "
        "operation's input, put the node that computes it in return_nodes."
    )
