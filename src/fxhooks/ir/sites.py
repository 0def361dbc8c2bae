"""Sites: what a name stands for, in a form that holds in every graph of a model."""

import dataclasses
from typing import Any

from torch import fx

from fxhooks import shims
from fxhooks.errors import describe_path
from fxhooks.ir import nodes
from fxhooks.ir.attention import Weights
from fxhooks.ir.nodes import Address, Place
from fxhooks.ir.traced_graph import TracedGraph, module_ended_by, place_of


@dataclasses.dataclass(frozen=True)
class Site:
    """One value of a model, with each way in which it may be found again.

    A model has several graphs, and may also run with none, so a hook cannot hold on to a node. It
    holds a site, and ``locate`` finds the node in any graph: by ``place``, or else by ``module``
    and ``call``, or else by ``node``. Where no graph runs, ``address`` or ``within`` is used.

    Attributes:
        name: the name that resolves to it.
        module: the path of the module whose output it is, if it is one.
        call: which call of that module to take, in a graph that has no node at ``place``.
        place: where the model's code computes it.
        node: the name to look for in a graph that has no places, as those of other tracers.
        inner: set if the value is not the node's result, but a part of an attention in the node.
        is_only: whether it is a part of the one attention in its module's call. It then also stands
            for that part on another branch, such as the branch for a call without a mask.
        address: where the model's own code computes it, if it is an operation on tensors.
        within: set if it was found without a graph. It is the path of the module whose own code
            computes the value, or makes the call.
        is_from_glob: whether a glob has led to it, so that it need not exist.
        is_by_alias: whether its name is a second path of ``module``.
    """

    name: str
    module: str | None = None
    call: int | None = None
    place: Place | None = None
    node: str | None = None
    inner: Weights | None = None
    is_only: bool = False
    address: Address | None = None
    within: str | None = None
    is_from_glob: bool = False
    is_by_alias: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Format 2 knew an operation under a checkpoint by a place that no graph has.
        if state.pop("hidden", False) and state["module"] is None:
            state = {**state, "within": state["place"].module}
        vars(self).update(state)

    @property
    def is_bare(self) -> bool:
        """Whether nothing but its name is known, which may end in a glob."""
        return self.within is not None and self.module is None

    @property
    def is_call(self) -> bool:
        """Whether it is one call of a module, known by its number."""
        return self.module is not None and self.call is not None

    @property
    def owner(self) -> str:
        """The path of the module that has to be watched for it, where no graph runs."""
        if self.module is not None and self.call is not None:
            return self.module
        if self.inner is not None and self.inner.layer is not None:
            return self.inner.layer
        if self.within is not None:
            return self.within
        return self.place.module if self.place else self.name.rpartition(".")[0]

    @property
    def ending(self) -> str:
        """The name without its owner's path, such as ``add_1``."""
        return self.name.removeprefix(f"{self.owner}.")

    def locate(self, graph: fx.Graph) -> fx.Node | None:
        """The node that computes this value; ``None`` if the graph takes a path without it."""
        traced = TracedGraph.of(graph)
        if self.place in traced.by_place:
            return traced.by_place[self.place]
        if self.is_only and (only := traced.only_attention(self.place)) is not None:
            return only
        calls = traced.calls.get(self.module or "", [])
        if self.call is not None and -len(calls) <= self.call < len(calls):
            return calls[self.call]
        if self.inner is not None and self.inner.layer is not None and self.call is not None:
            return traced.first_leaf_round(self.inner.layer)
        if self.node is not None and (self.place is None or not traced.by_place):
            return traced.named(self.node)
        return None


def leaf_round(graph: fx.Graph, path: str) -> str | None:
    """In words, the leaf that is the module at ``path`` or holds it, and why that is a leaf."""
    traced = TracedGraph.of(graph)
    reasons, calls = traced.provenance.leaves, traced.calls
    for leaf in sorted(nodes.prefixes([path])):
        if any(node.op == "call_module" for node in calls.get(leaf, ())) or leaf in reasons:
            reason = reasons.get(leaf, "FX never looks into layers of this kind")
            return f"{describe_path(leaf)} is a leaf, because {reason}"
    return None


def site_of(traced: TracedGraph, node: fx.Node, name: str) -> Site:
    """The site of a node of a graph, under the given name."""
    path, own = module_ended_by(node), traced.names.get(node, node.name)
    place = place_of(node) if node in traced.names else None
    address = traced.addresses.get(node)
    if path is None:
        return Site(name, place=place, node=own, address=address)
    calls = traced.calls[path]
    if node.target is shims.leave:
        return Site(name, path, calls.index(node))
    # A layer that is called once is that layer wherever another graph calls it from.
    return Site(name, path, 0 if len(calls) == 1 else None, place, own, address=address)
