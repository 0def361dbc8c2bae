"""What an extractor is asked for, and the sites that answer it."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import fx, nn

from fxhooks.compat.nn_internals import child_table
from fxhooks.errors import UnknownNameError
from fxhooks.ir import names, nodes, slices
from fxhooks.ir.sites import Site
from fxhooks.ir.torchvision_names import CALL
from fxhooks.objects.patterns import find_module
from fxhooks.objects.selection import from_the_end

MODE_NAMES = {True: "train", False: "eval"}


class Wanted(NamedTuple):
    """Output keys, by the name that was asked for."""

    outputs: dict[str, str]
    inputs: dict[str, str]
    output_key: str | None

    @classmethod
    def of(cls, outputs: object, inputs: object, output_key: object) -> "Wanted":
        """From the user's arguments."""
        keys = _as_keys(outputs, "return_nodes"), _as_keys(inputs, "return_inputs")
        wanted = cls(*keys, None if output_key is None else str(output_key))
        _refuse_repeated([*wanted.outputs.values(), *wanted.inputs.values(), wanted.output_key])
        return wanted


class Request(NamedTuple):
    key: str
    site: Site | None  # None for the model's own output
    is_input: bool = False  # the arguments of this module are wanted, and not its value


def _as_keys(given: object, argument: str) -> dict[str, str]:
    if isinstance(given, Mapping):
        return {str(name): str(key) for name, key in given.items()}
    if not isinstance(given, list | tuple | None):
        raise TypeError(
            f"{argument} must be a list of names or a dict from name to output key, not a "
            f"{type(given).__name__}."
        )
    return {str(name): str(name) for name in given or ()}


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
    requests = []
    for is_input, keys in ((False, wanted.outputs), (True, wanted.inputs)):
        for name, key in keys.items():
            sites = _sites(graph, model, name, training)
            if len(sites) > 1 and key != name:
                raise ValueError(
                    f"{name!r} matches {len(sites)} values, which cannot all have the key {key!r}. "
                    "Give the glob in a list, and each value has its own name as its key."
                )
            for site in sites:
                is_call = site.module is not None and site.module.count(".") == site.name.count(".")
                if is_input and not is_call:
                    raise ValueError(
                        f"return_inputs takes modules that the model calls, and {site.name!r} is "
                        "not one. For an operation's input, put the node that computes it in "
                        "return_nodes."
                    )
                is_glob = key == name and "*" in name
                requests.append(Request(site.name if is_glob else key, site, is_input))
    if wanted.output_key is not None:
        requests.append(Request(wanted.output_key, None))
    requests = list(dict.fromkeys(requests))  # globs may overlap
    _refuse_repeated([each.key for each in requests])
    return requests


def _sites(graph: fx.Graph | None, model: nn.Module, name: str, training: bool) -> list[Site]:
    try:
        found = names.resolve([graph] if graph else [], name, model, True, like_torchvision=True)
    except UnknownNameError as error:
        name = from_the_end(model, name.removesuffix(CALL))
        unseen = Site(name, name, -1)  # it may lie in a checkpoint, which only a call can tell
        paths = (str(each.module) for each in same_values(model, unseen))
        if graph and any(map(slices.Callers(graph, model).of, paths)):
            return [unseen]
        raise UnknownNameError(
            f"node: {name!r} is not present in model, in {MODE_NAMES[training]} mode. {error} "
            "get_graph_node_names lists the names; where the modes differ, give "
            "train_return_nodes and eval_return_nodes."
        ) from None
    return [_last_call(graph, site) for site in found] if graph else found


def _last_call(graph: fx.Graph, site: Site) -> Site:
    """A block that is called several times gives its last output, however long the loop is."""
    node = site.locate(graph) if site.call and not site.is_by_alias else None
    return dataclasses.replace(site, call=-1) if node and nodes.finishes_call(node) else site


def same_values(model: nn.Module, site: Site, is_input: bool = False) -> Iterator[Site]:
    """The site, and those of the modules that have the same output, or the same input.

    A ``Sequential`` ends with its last child. So it has a value even where the model's code calls
    the children itself, as it does to checkpoint each of them.
    """
    yield site
    module = find_module(model, site.module) if site.module else None
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        for name in list(child_table(module))[slice(1) if is_input else slice(-1, None)]:
            path = f"{site.module}.{name}"
            yield from same_values(model, Site(path, path, -1), is_input)
