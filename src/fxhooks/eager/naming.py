"""The names that a trace gives to operations, for those that cannot be named by counting.

A trace numbers more than a torch function mode can see. In this code the mode sees one ``mul``,
which a trace calls ``mul_1``, since ``mul`` is the product of two sizes::

    h, w = x.shape[2:]
    return x.reshape(-1, h * w) * 2

So where the count may be off, the model is traced once on the call that is under way. The graph is
only read for its names, by address, and then dropped.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import cast

import torch
from torch import fx, nn

from fxhooks import lock
from fxhooks.eager.operations import stem_of
from fxhooks.errors import HookError, TraceError
from fxhooks.ir import attention, nodes
from fxhooks.ir.names import free_name, named_sites
from fxhooks.ir.nodes import Address
from fxhooks.ir.torchvision_names import assign_names, node_names, without_number
from fxhooks.ir.traced_graph import TracedGraph
from fxhooks.objects import nesting
from fxhooks.objects.nesting import Args, Kwargs
from fxhooks.objects.selection import join
from fxhooks.tracing.modules.checkpoints import IN_CHECKPOINT
from fxhooks.tracing.tracer import HookTracer


class _NamingTracer(HookTracer):
    opens_checkpoints = True

    def trace_inside_a_call(self, root: nn.Module, method: str) -> fx.Graph:
        self._options.is_inside_a_call, self.traced_func_name = True, method
        return self.trace(root)


class TracedNames:
    """The names in one trace. Each is given without the path of the module that computes it.

    Modules are given as objects, since a wrapper or another root may give them other paths here.
    """

    def __init__(self, root: nn.Module, graph: fx.Graph | None) -> None:
        self._paths = {id(module): path for path, module in root.named_modules()}
        self._opened: set[str | None] = set()
        self._fused: set[str] = set()
        self._taken: dict[str, set[str]] = defaultdict(set)
        self._on_tensors: set[str] = set()
        self._torchvisions: dict[str, str] = {}  # by the name that it has here, if that differs
        # A name, or None, and how many operations with its stem came before it in its module
        self._endings: dict[Address, tuple[str | None, int]] = {}
        if graph is not None:
            self._read(root, graph)

    def _read(self, root: nn.Module, graph: fx.Graph) -> None:
        _name_checkpointed_code_last(graph)
        starts = nodes.call_starts(graph)
        self._opened = {"", *map(nodes.entered_path, starts)}
        sites = named_sites(graph, root).values()
        by_address = {site.address: site.name for site in sites if site.inner is None}
        self._on_tensors = {site.name for site in sites if site.address or site.module}
        for site in sites:
            owner, _, ending = site.name.rpartition(".")
            self._taken[owner].add(ending)
        counts: Counter[tuple[str, str]] = Counter()
        for node, address in TracedGraph.of(graph).addresses.items():
            name, key = by_address.get(address), (address.module, stem_of(address.operation))
            if name and name != TracedGraph.of(graph).names.get(node, name):
                self._torchvisions[name] = TracedGraph.of(graph).names[node]
            self._endings[address] = name and name.removeprefix(f"{address.module}."), counts[key]
            counts[key] += 1
            if attention.is_function(node):
                self._fused.add(address.module)

    def opens(self, module: nn.Module) -> bool:
        return self._paths.get(id(module)) in self._opened

    def has_fused_attention(self, module: nn.Module) -> bool:
        return self._paths.get(id(module)) in self._fused

    def is_no_operation(self, module: nn.Module, ending: str) -> bool:
        """Whether the trace has this name for what no mode can see, such as an item of a tuple."""
        path = self._paths.get(id(module), "")
        name = join(path, ending)
        return ending in self._taken[path] and name not in self._on_tensors

    def other_name(self, module: nn.Module, ending: str) -> str | None:
        """torchvision's name for a layer's call that goes by a path, as ``ln`` is for ``ln_1``."""
        path = self._paths.get(id(module), "")
        name = self._torchvisions.get(join(path, ending), "")
        return (
            None
            if name == "" or name.rpartition(".")[2] in self._taken[path]
            else name[len(path) :].lstrip(".")
        )

    def agrees(self, module: nn.Module, address: Address, count: int) -> bool:
        """Whether the running code has come to this operation in the way that the trace did."""
        found = self._endings.get(self._own(module, address))
        return not self.opens(module) or (found is not None and found[1] == count)

    def ending(self, module: nn.Module, address: Address, count: int, is_call: bool) -> str | None:
        """The name of an operation of a module that the trace opens, if it has one."""
        address = self._own(module, address)
        if address in self._endings:
            ending = self._endings[address][0]
        elif is_call:  # of a module that the trace goes through
            ending = None
        else:  # it lies in a function that the trace keeps whole, and is numbered after the rest
            ending = free_name(stem_of(address.operation), self._taken[address.module])
            self._on_tensors.add(join(address.module, ending))
        self._endings[address] = ending, count
        return ending

    def _own(self, module: nn.Module, address: Address) -> Address:
        return address._replace(module=self._paths[id(module)])


def _name_checkpointed_code_last(graph: fx.Graph) -> None:
    """A graph that runs has one node for a checkpoint, so what follows that is numbered first."""
    names = node_names(graph)
    if any(IN_CHECKPOINT in node.meta for node in names):
        entries = []
        for node in sorted(names, key=lambda node: IN_CHECKPOINT in node.meta):
            path, _, ending = names[node].rpartition(".")
            entries.append((node, path, without_number(ending)))
        assign_names(entries)


# For each model, the latest names for each kind of call. A sweep over layers then traces once.
_known: "weakref.WeakKeyDictionary[nn.Module, dict[Hashable, TracedNames]]" = (
    weakref.WeakKeyDictionary()
)
_MAX_KINDS = 8


class Naming:
    """The names for one call of a module's method, found when they are first needed."""

    def __init__(self, root: nn.Module, method: str, args: Args, kwargs: Kwargs) -> None:
        self._root, self._method, self._args, self._kwargs = root, method, args, kwargs
        self._names: TracedNames | None = None
        self._is_fresh = False

    def names(self) -> TracedNames:
        """Those of this call, or of an earlier one like it."""
        if self._names is None:
            self._names = _known.get(self._root, {}).get(self._kind())
        return self._names or self.fresh_names()

    def other_name(self, module: nn.Module, ending: str) -> str | None:
        return None if self._names is None else self._names.other_name(module, ending)

    def fresh_names(self) -> TracedNames:
        """Those of this very call."""
        if self._names is None or not self._is_fresh:
            self._names, self._is_fresh = TracedNames(self._root, self._trace()), True
            recent = list(_known.get(self._root, {}).items())[1 - _MAX_KINDS :]
            _known[self._root] = dict([*recent, (self._kind(), self._names)])
        return self._names

    def _kind(self) -> Hashable:
        modules = tuple((id(each), type(each), each.training) for each in self._root.modules())
        given = nesting.leaves((self._args, self._kwargs))
        kinds = ((key, each.dim() if torch.is_tensor(each) else type(each)) for key, each in given)
        return cast(Hashable, (self._method, modules, tuple(kinds)))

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
