"""The code generator of traced graphs, which carries what the graph assumes."""

import copy
import inspect
import weakref
from itertools import takewhile

from torch import fx, nn

from fxhooks.assumptions.check import MODEL, ORIGINALS
from fxhooks.codegen import retracing
from fxhooks.codegen.entry import EntryCheck
from fxhooks.codegen.exporting import in_order_of_placeholders
from fxhooks.codegen.plain_saving import make_savable as make_savable
from fxhooks.codegen.writer import Source, Writer
from fxhooks.compat import fx_internals
from fxhooks.errors import HookError
from fxhooks.ir import encoding
from fxhooks.ir.provenance import Provenance, provenance_or_blank
from fxhooks.objects import stand_ins


class HookCodeGen(fx_internals.CustomCodeGen):
    """Writes the ``forward`` of a traced graph, and holds what is known of that graph.

    FX hands a graph's generator on to copies and rewrites, so they keep the entry check. It also
    calls the generator whenever a GraphModule is built from the graph or an ``Interpreter`` runs
    it, which is the only chance to refuse what those would get wrong.

    Attributes:
        model: the model that was traced.
        owner: the module whose graph this is. A copy has none until its code is first written.
    """

    def __init__(self, provenance: Provenance) -> None:
        super().__init__()
        self.provenance = provenance
        self.model: weakref.ref[nn.Module] | None = None
        self.owner: weakref.ref[fx.GraphModule] | None = None

    def write(self, graph: fx.Graph) -> Source:
        gm = graph.owning_module
        if gm is not None and self.owner is None:
            self.owner = weakref.ref(gm)
        if gm is not None and MODEL not in vars(gm):
            if ORIGINALS not in vars(gm):  # it is being built
                self.require_unhooked_root("a plain GraphModule that is built from its graph")
                retracing.refuse_bypassed_hooks(graph)
            self._show_hooks()
            make_savable(gm)
            stand_ins.furnish(gm)
            vars(gm)[ORIGINALS] = stand_ins.original_tree(gm)
        return Writer(list(graph.nodes), self.provenance, gm, with_hooks=False).forward()

    def _show_hooks(self) -> None:
        """Put the owner's node hooks into the graph, which a user may have taken earlier."""
        view = None if self.owner is None else self.owner()
        if view is not None and MODEL in vars(view):
            view.fx_graphs()  # type: ignore[operator]

    def require_unhooked_root(self, runner: str) -> None:
        """Raise if the model or the traced module has hooks on its root, which ``runner`` skips.

        The traced module of a method does not run the model's hooks, so there only its own count.
        """
        runs_forward = getattr(self.provenance.recipe, "method", "forward") == "forward"
        for reference in (self.model if runs_forward else None, self.owner):
            if reference is not None and (root := reference()) is not None:
                retracing.refuse_root_hooks(root, runner)

    def process_inputs(self, *args: object) -> tuple[object, ...]:
        """``Interpreter`` calls this instead of running the generated code."""
        args = in_order_of_placeholders(args, inspect.currentframe())
        gm = None if self.owner is None else self.owner()
        if gm is not None and not any(isinstance(each, fx.Proxy) for each in args):
            self._show_hooks()
            names = [str(node.target) for node in gm.graph.find_nodes(op="placeholder")]
            plain = list(takewhile(lambda name: not name.startswith("*"), names))
            EntryCheck(self.provenance.assumptions, plain).require(gm, args)
            self.require_unhooked_root("an Interpreter")
            retracing.unwind_interpreter_on_error()
        return args

    def __deepcopy__(self, memo: dict[int, object]) -> "HookCodeGen":
        result = copy.copy(self)
        result.owner = None
        return result


def needs_strip(tool: str) -> HookError:
    return HookError(
        f"{tool} cannot run the shims that keep hooks alive. Give it fxhooks.strip(module)."
    )


def load_plain(
    version: int,
    name: str,
    state: dict[str, object],
    saved: encoding.Saved,
    cls: type[fx.GraphModule] = fx.GraphModule,
    codegen: fx.CodeGen | None = None,
) -> fx.GraphModule:
    """Undo ``reduce_plain``. Without a ``codegen``, the graph gets a ``HookCodeGen``."""
    gm = encoding.new_module(version, cls)
    fx.GraphModule.__init__(gm, nn.Module(), fx.Graph(), name)
    vars(gm).update(state)
    graph = load_graph(saved, gm)
    if codegen is not None:
        graph.set_codegen(codegen)
    gm.graph = graph
    return gm


def save_graph(graph: fx.Graph) -> encoding.Saved:
    return encoding.encode(graph, provenance_or_blank(graph))


def load_graph(saved: encoding.Saved, root: nn.Module) -> fx.Graph:
    graph, known = encoding.decode(saved, root)
    graph.set_codegen(HookCodeGen(known))
    return graph
