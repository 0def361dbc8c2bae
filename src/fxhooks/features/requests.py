"""What an extractor is asked for, and the sites that answer it."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import fx, nn

from fxhooks.compat.nn_internals import child_table
from fxhooks.errors import UnknownNameError
from fxhooks.ir import names, nodes, slices
from fxhooks.ir.sites import Site, site_of
from fxhooks.ir.torchvision_names import CALL, Queries
from fxhooks.ir.traced_graph import TracedGraph
from fxhooks.objects.patterns import find_module
from fxhooks.objects.selection import from_the_end, join

MODE_NAMES = {True: "train", False: "eval"}


class Wanted(NamedTuple):
    """Output keys, by the name that was asked for."""

    outputs: dict[str, str]
    inputs: dict[str, str]
    output_key: str | None


class Request(NamedTuple):
    key: str
    site: Site | None  # None for the model's own output
    is_input: bool = False  # the arguments of this module are wanted, and not its value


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
    _refuse_repeated([*outputs.values(), *inputs.values(), wanted.output_key])
    return wanted


def _refuse_repeated(keys: list[str | None]) -> None:
    repeated = next((key for key, count in Counter(keys).items() if count > 1), None)
    if repeated is not None:
        raise ValueError(
            f"Two requests have the output key {repeated!r}, so one would be lost. Give each its "
            "own key, with a dict from name to key."
        )


def resolve(
    graph: fx.Graph | None, model: nn.Module, wanted: Wanted, training: bool
) -> list[Request]:
    """The requests of one mode, from a graph of that mode, or else from the modules alone."""
    requests, queries = [], None if graph is None else Queries(graph, model)
    for is_input, keys in ((False, wanted.outputs), (True, wanted.inputs)):
        for name, key in keys.items():
            sites = _find(graph, model, queries, name, training)
            if len(sites) > 1 and key != name:
                raise ValueError(
                    f"{name!r} matches {len(sites)} values, which cannot all have the key {key!r}. "
                    "Give the glob in a list, and each value has its own name as its key."
                )
            for site in sites:
                if is_input:
                    _require_call(site)
                is_glob = key == name and "*" in name
                requests.append(Request(site.name if is_glob else key, site, is_input))
    if wanted.output_key is not None:
        requests.append(Request(wanted.output_key, None))
    requests = list(dict.fromkeys(requests))  # globs may overlap
    _refuse_repeated([each.key for each in requests])
    return requests


def _find(
    graph: fx.Graph | None, model: nn.Module, queries: Queries | None, query: str, training: bool
) -> list[Site]:
    """torchvision's reading of a name comes first, and then that of the rest of fxhooks."""
    name = from_the_end(model, query.removesuffix(CALL))
    query = name + CALL * query.endswith(CALL)
    names.refuse_lost(model, name)
    if graph is not None and queries is not None and (node := queries.node_for(query)):
        return [_last_call(graph, site_of(TracedGraph.of(graph), node, name))]
    try:
        found = names.resolve([graph] if graph else [], query, model, with_unseen=True)
    except UnknownNameError as error:
        if graph and any(slices.holders(graph, model, each) for each in same_values(model, name)):
            return [Site(name, name, -1)]
        raise UnknownNameError(
            f"node: {name!r} is not present in model, in {MODE_NAMES[training]} mode. {error} "
            "get_graph_node_names lists the names; where the modes differ, give "
            "train_return_nodes and eval_return_nodes."
        ) from None
    return [_last_call(graph, site) for site in found] if graph else found


def same_values(model: nn.Module, path: str, is_input: bool = False) -> Iterator[str]:
    """The path, and those of the modules that have the same output, or the same input.

    A ``Sequential`` ends with its last child. So it has a value even where the model's code calls
    the children itself, as it does to checkpoint each of them.
    """
    yield path
    module = find_module(model, path)
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        for name in list(child_table(module))[slice(1) if is_input else slice(-1, None)]:
            yield from same_values(model, join(path, name), is_input)


def _last_call(graph: fx.Graph, site: Site) -> Site:
    """A block that is called several times gives its last output, however long the loop is."""
    node = site.locate(graph)
    is_repeated = (
        site.call and not site.is_by_alias and node is not None and nodes.finishes_call(node)
    )
    return dataclasses.replace(site, call=-1) if is_repeated else site


def _require_call(site: Site) -> None:
    if site.module is None or site.module.count(".") != site.name.count("."):
        raise ValueError(
            f"return_inputs takes modules that the model calls, and {site.name!r} is not one. For "
            "an operation's input, put the node that computes it in return_nodes."
        )
