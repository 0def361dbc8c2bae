"""The code generator of traced graphs, which carries what the graph assumes."""

import copy
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterable
from itertools import takewhile

from torch import fx, nn

from fxhooks import torch_private
from fxhooks.errors import UnreachableHookWarning
from fxhooks.runtime import encoding
from fxhooks.runtime.assumptions.check import MODEL, ORIGINALS
from fxhooks.runtime.code.exporting import in_order_of_placeholders
from fxhooks.runtime.code.signature import Convention
from fxhooks.runtime.code.writer import write_forward
from fxhooks.runtime.entry import EntryCheck
from fxhooks.runtime.provenance import Provenance
from fxhooks.runtime.view import stand_ins
from fxhooks.torch_private import has_hooks


class HookCodeGen(torch_private.CustomCodeGen):
    """FX hands a graph's generator on to copies and rewrites, and the entry check with it."""

    def __init__(self, provenance: Provenance) -> None:
        super().__init__()
        self.provenance = provenance
        self.model: weakref.ref[nn.Module] | None = None
        self.owner: weakref.ref[fx.GraphModule] | None = None

    def write(
        self, nodes: Iterable[fx.Node], transform: Callable[[list[str]], list[str]] | None
    ) -> tuple[str, dict[str, object]]:
        gm = next((node.graph.owning_module for node in nodes), None)
        if gm is not None and self.owner is None:
            self.owner = weakref.ref(gm)
        if gm is not None and MODEL not in vars(gm):
            self._show_hooks()
            make_savable(gm)
            stand_ins.furnish(gm)
            vars(gm)[ORIGINALS] = stand_ins.original_tree(gm)
            self._warn_of_root_hooks(gm, "a plain GraphModule that is built from its graph")
        return write_forward(list(nodes), self.provenance, transform)

    def _show_hooks(self) -> None:
        """The graph may have been taken from its traced module before that had node hooks."""
        view = None if self.owner is None else self.owner()
        if view is not None and MODEL in vars(view):
            view.fx_graphs()  # type: ignore[operator]

    def _warn_of_root_hooks(self, gm: fx.GraphModule | None, runner: str) -> None:
        model = None if self.model is None else self.model()
        if model is not None and has_hooks(model) and not (gm is not None and has_hooks(gm)):
            warnings.warn(
                f"The hooks on the root of {type(model).__name__} do not fire in {runner}. "
                "Register them on the new module, or on a child.",
                UnreachableHookWarning,
                stacklevel=2,
            )

    def process_inputs(self, *args: object) -> tuple[object, ...]:
        """``Interpreter`` calls this instead of running the generated code."""
        args = in_order_of_placeholders(args, inspect.currentframe())
        gm = None if self.owner is None else self.owner()
        if gm is not None and not any(isinstance(each, fx.Proxy) for each in args):
            self._show_hooks()
            names = [str(node.target) for node in gm.graph.find_nodes(op="placeholder")]
            plain = list(takewhile(lambda name: not name.startswith("*"), names))
            EntryCheck(self.provenance.assumptions, plain).require(gm, args)
            self._warn_of_root_hooks(None, "an Interpreter")
        return args

    def __deepcopy__(self, memo: dict[int, object]) -> "HookCodeGen":
        result = copy.copy(self)
        result.owner = None
        return result


def make_savable(gm: fx.GraphModule) -> None:
    """Have a plain GraphModule that holds our nodes save itself in our format."""
    type(gm).__reduce__ = _reduce_plain  # type: ignore[method-assign,assignment]


def _reduce_plain(gm: fx.GraphModule) -> tuple[object, ...]:
    state = {k: v for k, v in vars(gm).items() if k not in torch_private.GRAPH_MODULE_STATE}
    state.pop(ORIGINALS, None)
    known = provenance_of(gm.graph)
    if known is None:  # only the code shows which parameters are keyword-only
        parameters = inspect.signature(gm.forward).parameters.values()
        keyword_only = (each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
        known = Provenance(convention=Convention(tuple(keyword_only)))
    saved = encoding.encode(gm.graph, known)
    return load_plain, (encoding.FORMAT_VERSION, type(gm).__name__, state, saved)


def load_plain(
    version: int, name: str, state: dict[str, object], saved: encoding.Saved
) -> fx.GraphModule:
    gm = encoding.new_module(version, fx.GraphModule)
    fx.GraphModule.__init__(gm, nn.Module(), fx.Graph(), name)
    vars(gm).update(state)
    gm.graph = load_graph(saved, gm)
    return gm


def save_graph(graph: fx.Graph) -> encoding.Saved:
    return encoding.encode(graph, provenance_or_blank(graph))


def load_graph(saved: encoding.Saved, root: nn.Module) -> fx.Graph:
    graph, known = encoding.decode(saved, root)
    graph.set_codegen(HookCodeGen(known))
    return graph


def provenance_or_blank(graph: fx.Graph) -> Provenance:
    """For a graph from another tracer: no assumptions and no leaves."""
    return provenance_of(graph) or Provenance()


def provenance_of(graph: fx.Graph) -> Provenance | None:
    codegen = torch_private.codegen_of(graph)
    return codegen.provenance if isinstance(codegen, HookCodeGen) else None
