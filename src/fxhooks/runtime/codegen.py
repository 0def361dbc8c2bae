"""The code generator of traced graphs, which carries what the graph assumes."""

import copy
import warnings
import weakref
from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import Any

from torch import fx, nn

from fxhooks import torch_private
from fxhooks.errors import UnreachableHookWarning
from fxhooks.runtime.entry import EntryCheck
from fxhooks.runtime.fallback import MODEL
from fxhooks.runtime.provenance import Provenance
from fxhooks.runtime.writer import write_forward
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
    ) -> tuple[str, dict[str, Any]]:
        nodes = list(nodes)
        gm = nodes[0].graph.owning_module if nodes else None
        if gm is not None and self.owner is None:
            self.owner = weakref.ref(gm)
        if gm is not None and MODEL not in vars(gm):
            from fxhooks.runtime.saving import make_savable  # which needs this class

            make_savable(gm)
            self._warn_of_root_hooks(gm, "a plain GraphModule that is built from its graph")
        known = self.provenance
        return write_forward(nodes, known.assumptions, known.convention, transform)

    def _warn_of_root_hooks(self, gm: fx.GraphModule | None, runner: str) -> None:
        model = None if self.model is None else self.model()
        if model is not None and has_hooks(model) and not (gm is not None and has_hooks(gm)):
            warnings.warn(
                f"The hooks on the root of {type(model).__name__} do not fire in {runner}. "
                "Register them on the new module, or on a child.",
                UnreachableHookWarning,
                stacklevel=2,
            )

    def process_inputs(self, *args: Any) -> Any:
        """``Interpreter`` calls this instead of running the generated code."""
        gm = None if self.owner is None else self.owner()
        if gm is not None and not any(isinstance(each, fx.Proxy) for each in args):
            names = [str(node.target) for node in gm.graph.find_nodes(op="placeholder")]
            plain = list(takewhile(lambda name: not name.startswith("*"), names))
            EntryCheck(self.provenance.assumptions, plain).require(gm, args)
            self._warn_of_root_hooks(None, "an Interpreter")
        return args

    def __deepcopy__(self, memo: dict[int, Any]) -> "HookCodeGen":
        result = copy.copy(self)
        result.owner = None
        return result


def provenance_or_blank(graph: fx.Graph) -> Provenance:
    """For a graph from another tracer: no assumptions and no leaves."""
    return provenance_of(graph) or Provenance()


def provenance_of(graph: fx.Graph) -> Provenance | None:
    codegen = torch_private.codegen_of(graph)
    return codegen.provenance if isinstance(codegen, HookCodeGen) else None
