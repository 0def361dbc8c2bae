"""The names that a trace gives to operations, for those that cannot be named by counting.

A trace numbers more than a torch function mode can see. In this code the mode sees one ``mul``,
which a trace calls ``mul_1``, since ``mul`` is the product of two sizes::

    h, w = x.shape[2:]
    return x.reshape(-1, h * w) * 2

So where the count may be off, the model is traced once on the call that is under way. The graph is
only read for its names, by address, and then dropped.
"""

import dataclasses
import weakref
from collections import Counter
from collections.abc import Hashable

import torch
from torch import fx, nn

from fxhooks import lock
from fxhooks.eager.operations import stem_of
from fxhooks.errors import HookError, TraceError
from fxhooks.ir import attention, nodes
from fxhooks.ir.names import free_name, named_sites
from fxhooks.ir.nodes import Address
from fxhooks.ir.traced_graph import TracedGraph
from fxhooks.ir.unseen import is_hook_point
from fxhooks.objects import nesting
from fxhooks.objects.nesting import Args, Kwargs
from fxhooks.tracing.numbering import IN_CHECKPOINT, number_last
from fxhooks.tracing.tracer import HookTracer


class _NamingTracer(HookTracer):
    opens_checkpoints = True

    def trace_inside_a_call(self, root: nn.Module, method: str) -> fx.Graph:
        self._options.is_inside_a_call, self.traced_func_name = True, method
        return self.trace(root)


@dataclasses.dataclass
class OwnNames:
    """The names that one trace has in one module's own code, without that module's path.

    Attributes:
        operations: by address, the name (if any) and how many operations with its stem came before.
            The address lacks its path, which a wrapper or another root would change.
        taken: every name, also of what is no operation.
        only_in_graphs: those of values that no mode can see, such as the items of a tuple.
        aliases: torchvision's name for a layer's call that goes by a path, as ``ln`` for ``ln_1``.
    """

    operations: dict[Hashable, tuple[str | None, int]] = dataclasses.field(default_factory=dict)
    taken: set[str] = dataclasses.field(default_factory=set)
    only_in_graphs: set[str] = dataclasses.field(default_factory=set)
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    has_fused_attention: bool = False


Names = dict[int, OwnNames]  # by the id of each module that the trace opens


def _names_in(graph: fx.Graph, root: nn.Module) -> Names:
    # A graph that runs has one node for a checkpoint, so what follows that is numbered first.
    number_last(graph, {node for node in graph.nodes if IN_CHECKPOINT in node.meta})
    traced, sites = TracedGraph.of(graph), named_sites(graph, root).values()
    opened = {path: OwnNames() for path in ("", *map(nodes.entered_path, nodes.call_starts(graph)))}
    for site in sites:
        path, _, ending = site.name.rpartition(".")
        if path in opened:
            opened[path].taken.add(ending)
            opened[path].only_in_graphs.update(() if site.address or site.module else [ending])
    by_address = {site.address: site.name for site in sites if site.inner is None}
    counts: Counter[tuple[str, str]] = Counter()
    for node, address in traced.addresses.items():
        own, prefix = opened.get(address.module, OwnNames()), f"{address.module}."
        name, key = by_address.get(address), (address.module, stem_of(address.operation))
        name, alias = name and name.removeprefix(prefix), traced.names.get(node)
        if name and alias and alias.rpartition(".")[2] not in own.taken:
            own.aliases[name] = alias.removeprefix(prefix)
        own.operations[address[1:]] = name, counts[key]
        own.has_fused_attention |= attention.is_function(node)
        counts[key] += 1
    return {id(module): opened[path] for path, module in root.named_modules() if path in opened}


# For each model, the latest names for each kind of call. A sweep over layers then traces once.
_known: "weakref.WeakKeyDictionary[nn.Module, dict[object, Names]]" = weakref.WeakKeyDictionary()
_MAX_KINDS = 8


class Naming:
    """The names for one call of a module's method, found when they are first needed."""

    def __init__(self, root: nn.Module, method: str, args: Args, kwargs: Kwargs) -> None:
        self._root, self._method, self._args, self._kwargs = root, method, args, kwargs
        self._names: Names | None = None
        self._is_fresh = False

    def of(self, module: nn.Module, fresh: bool = False) -> OwnNames | None:
        """The names in a module, or ``None`` if the trace keeps it whole.

        They may be those of an earlier call like this one, unless ``fresh`` is set.
        """
        if self._names is None:
            self._names = _known.get(self._root, {}).get(self._kind())
        if self._names is None or (fresh and not self._is_fresh):
            graph, self._is_fresh = self._trace(), True
            self._names = {} if graph is None else _names_in(graph, self._root)
            recent = list(_known.get(self._root, {}).items())[1 - _MAX_KINDS :]
            _known[self._root] = dict([*recent, (self._kind(), self._names)])
        return self._names.get(id(module))

    def ending(
        self, module: nn.Module, address: Address, count: int, counted: str, is_call: bool
    ) -> str | None:
        """The name of an operation, if it has one. In a leaf that is ``counted``.

        Args:
            count: how many operations with its stem have come before it in this call.
            is_call: whether it is the call of a child.
        """
        own, key = self.of(module), address[1:]
        if own is not None and own.operations.get(key, (None, -1))[1] != count:
            own = self.of(module, fresh=True)  # this call has come here in another way
        if own is None:
            return counted
        if key in own.operations or is_call:  # a child that the trace goes through has no name
            name = own.operations.get(key, (None, 0))[0]
        else:  # it lies in a function that the trace keeps whole, and is numbered after the rest
            name = free_name(stem_of(address.operation), own.taken)
        own.operations[key] = name, count
        return name

    def alias(self, module: nn.Module, ending: str) -> str | None:
        """Another name for an operation. This never traces."""
        own = self._names and self._names.get(id(module))
        return own.aliases.get(ending) if own else None

    def _kind(self) -> tuple[object, ...]:
        members = (each for each in self._root.modules() if not is_hook_point(each))
        modules = tuple((id(each), type(each), each.training) for each in members)
        given = nesting.leaves((self._args, self._kwargs))
        kinds = ((key, each.dim() if torch.is_tensor(each) else type(each)) for key, each in given)
        return self._method, modules, tuple(kinds)

    def _trace(self) -> fx.Graph | None:
        if not lock.may_trace():
            raise HookError(
                f"A node hook on this {type(self._root).__name__} has a name that only a trace can "
                "resolve, and none can run inside a compiler. Call the model once outside it."
            )
        tracer = _NamingTracer(
            hooked="inline", example_args=self._args, example_kwargs=self._kwargs
        )
        try:
            return lock.exclusively(lambda: tracer.trace_inside_a_call(self._root, self._method))
        except (TraceError, TypeError):  # then no trace opens any module, and the count decides
            return None
