"""One graph of a traced module, with the code that runs it."""

import enum
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import fx, nn

from fxhooks.codegen.entry import EntryCheck, Values
from fxhooks.codegen.writer import PROGRAM, Resumption, Writer
from fxhooks.compat import codegen as stock
from fxhooks.compat.module_view import ModuleView
from fxhooks.ir.node_ids import NodeId
from fxhooks.ir.provenance import provenance_or_blank
from fxhooks.ir.signature import parameters_of
from fxhooks.objects.nesting import Args, Kwargs
from fxhooks.objects.patterns import ANYTHING, Pattern
from fxhooks.runtime.fallbacks import NoGraph
from fxhooks.runtime.placement import Placement

Carried = Mapping[NodeId, object]
Program = Callable[[nn.Module, Values, Mapping[int, object], Carried], object]  # see `writer.py`


class Standing(enum.Enum):
    """What a traced module does with a whole graph.

    | From | When | To |
    |---|---|---|
    | ``SERVING`` | It rests on a guess, was loaded, or its guards keep missing | ``TO_RETRACE`` |
    | ``TO_RETRACE`` | A call fits it, and is traced | ``REPLACED``; or ``GONE``, if a guess |
    | Either | It does not fit, and one of the model's modules was freed | ``GONE`` |
    """

    SERVING = enum.auto()
    TO_RETRACE = enum.auto()  # it only serves where no trace can run, as inside a compiler
    REPLACED = enum.auto()  # it serves no call, but names keep the meaning that it gave them
    GONE = enum.auto()


class CompiledGraph:
    """A whole graph of ``gm``, or a continuation: one that takes over where ``parent`` has stopped.

    It describes the graph as it was when this object was made. An edit needs a new one.

    Attributes:
        reason: why it was traced.
        root: the whole graph that a call starts in, to get here.
        takes_shortcuts: whether it has branches on data that the model would spare a compiler.
        hooks: where the node hooks are in it.
        programs: the generated functions, keyed by whether they look for node hooks.
        continuations: by the position of a guard or shim that has missed, those that carry on.
        fits: for a continuation after a shim, the pattern that the hooks' results must match.
        dead_ends: the calls that would stop for good in mid-graph, by kind of input (``None`` for
            all).
        missed: for each continuation after a guard, the path of the module that holds the guard.
        modules: weak references to the modules that the model had when the graph was made.
    """

    def __init__(
        self,
        gm: ModuleView,
        graph: fx.Graph,
        reason: str,
        parent: "CompiledGraph | None" = None,
        resumption: Resumption | None = None,
    ) -> None:
        self.graph, self.reason, self.resumption = graph, reason, resumption
        self.provenance = known = provenance_or_blank(graph)
        self.parameters = parameters_of(graph.find_nodes(op="placeholder"))
        self.check = EntryCheck(known.assumptions, [each.name for each in self.parameters])
        self.takes_shortcuts = known.assumptions.takes_shortcuts
        if parent is not None:  # what the earlier graphs assumed is checked again at the end
            self.provenance = known.adding(parent.provenance.assumptions.facts)
        self.root: CompiledGraph = self if parent is None else parent.root
        self.hooks = Placement(graph)
        self.programs: dict[bool, Program] = {}
        self.cuts: Any = None  # its `Cuts`, under `fxhooks.compile`
        self.standing = Standing.SERVING
        self.continuations: dict[int, list[CompiledGraph]] = {}
        self.fits: Pattern = ANYTHING
        self.dead_ends: dict[Hashable, NoGraph] = {}
        self.missed: list[str] = []
        self.modules = list(map(weakref.ref, gm.viewed_model().modules()))

    def write(self, model: nn.Module, with_hooks: bool) -> fx.graph.PythonCode:
        """Write and compile a program. The result's globals hold the functions that it defines."""
        writer = Writer(self.hooks.order, self.provenance, model, with_hooks)
        code = stock.define(*writer.program(self.resumption))
        self.programs[with_hooks] = code.globals[PROGRAM]
        return code

    def is_ready(self) -> bool:
        """Whether a call that passes the entry check should simply run this graph."""
        return self.standing is Standing.SERVING and not self.dead_ends

    def program(self) -> Program:
        """The program to run now. One that looks for node hooks also serves without any."""
        return self.programs.get(len(self.hooks.placed) > 0) or self.programs[True]

    def unbind(self, values: Values) -> tuple[Args, Kwargs]:
        """The arguments of a call, from the value of each parameter."""
        args, kwargs = self.provenance.convention.unbind(self.parameters, values)
        return tuple(args), kwargs
