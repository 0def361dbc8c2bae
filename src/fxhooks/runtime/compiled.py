"""One graph of a traced module, with the functions that run it."""

import dataclasses
import enum
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from torch import fx, nn
from torch.fx.graph import PythonCode

from fxhooks.assumptions.facts import MODEL
from fxhooks.codegen import writer
from fxhooks.codegen.entry import EntryCheck, Values
from fxhooks.codegen.exits import Exits, Stop
from fxhooks.compat import fx_internals
from fxhooks.eager.hook import AtNode, Hook
from fxhooks.eager.scope import Scope
from fxhooks.errors import HookError
from fxhooks.ir import attention, names, node_ids, nodes
from fxhooks.ir.provenance import provenance_or_blank
from fxhooks.ir.signature import parameters_of
from fxhooks.ir.traced_graph import TracedGraph
from fxhooks.objects.patterns import ANYTHING, Pattern
from fxhooks.runtime import insertion

Program = Callable[
    [nn.Module, Values, Mapping[int, object], Mapping[node_ids.NodeId, object]], object
]
CarryOn = Callable[["CompiledGraph", nn.Module, Stop], object]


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
    """A whole graph, or a continuation: one that takes over where ``parent`` has stopped.

    Attributes:
        reason: why it was traced.
        continuations: by the position of a guard or shim that has missed, those that carry on.
        fits: for a continuation after a shim, what the hooks must have made of the values there.
        active: the node hooks, by the position of their node.
        elsewhere: the node hooks whose values may lie in code that the graph runs whole.
        dead_ends: the calls that would stop for good in mid-graph, by kind of input (``None`` for
            all), each with the assumption that fails and why no continuation is traced.
        missed: for each continuation after a guard, the path of the module that holds the guard.
    """

    def __init__(
        self,
        graph: fx.Graph,
        reason: str,
        carry_on: CarryOn,
        parent: "CompiledGraph | None" = None,
        resumption: writer.Resumption | None = None,
    ) -> None:
        self.graph, self.reason = graph, reason
        self.order = list(graph.nodes)
        self.parameters = parameters_of(graph.find_nodes(op="placeholder"))
        self.provenance = known = provenance_or_blank(graph)
        self.check = EntryCheck(known.assumptions, [each.name for each in self.parameters])
        if parent is not None:  # what the earlier graphs assumed is checked again at the end
            self.provenance = known.adding(parent.provenance.assumptions.facts)
        self.root: CompiledGraph = self if parent is None else parent.root
        self.resumption = resumption
        self.continuations: dict[int, list[CompiledGraph]] = {}
        self.fits: Pattern = ANYTHING
        self.cuts: Any = None  # what the compiler of `fxhooks.compile` has made of this graph
        self.active: dict[int, AtNode] = {}
        self.elsewhere: list[Hook] = []
        self.standing = Standing.SERVING
        self.dead_ends: dict[Hashable, tuple[str, str]] = {}
        self.missed: list[str] = []
        self.carry_on = carry_on
        self._programs: dict[bool, Program] = {}
        self._modules: list[weakref.ref[nn.Module]] = []
        # What each registered hook is at a node. A glob may be several, each with its own name.
        self._placed: dict[Hook, list[tuple[Hook, fx.Node]]] = {}
        self._shown: dict[Hook, fx.Node | None] = {}

    # Code

    def write_forward(self) -> PythonCode:
        """The code that FX shows. Its entry check becomes this graph's."""
        code = self.graph.python_code("self")
        self.check = next(each for each in code.globals.values() if isinstance(each, EntryCheck))
        self._connect(code.globals)
        return code

    def prepare(self, gm: nn.Module, with_hooks: bool) -> None:
        """Compile what ``run`` needs. Code that looks for node hooks also serves without any."""
        if with_hooks in self._programs or True in self._programs:
            return
        transform = fx_internals.body_transformer(self.graph)
        source, namespace = writer.write_program(
            self.order, self.provenance, gm, transform, with_hooks, self.resumption
        )
        self._programs[with_hooks] = self.load((source, namespace))

    def load(self, source: writer.Source) -> Program:
        """The function for this source, which carries on in the module's graphs after a miss."""
        self._connect(source[1])
        return fx_internals.compile_forward(*source)

    def _connect(self, namespace: Mapping[str, object]) -> None:
        for each in namespace.values():
            if isinstance(each, Exits):
                each.carry_on = functools.partial(self.carry_on, self)

    def program(self, gm: nn.Module, compiler: Callable[..., Any] | None) -> Program:
        program = self._programs.get(len(self.active or self.elsewhere) > 0) or self._programs[True]
        if compiler is not None:
            program = compiler(self, gm, self.active) or program
        return program

    def continuation_for(self, gm: nn.Module, stop: Stop) -> "CompiledGraph | None":
        for each in self.continuations.get(stop.point.position, ()):
            fits = each.fits.matches(stop.outcome(), vars(gm)[MODEL])
            if fits and each.check.broken_fact(gm) is None:
                return each
        return None

    def note_modules(self, model: nn.Module) -> None:
        self._modules = list(map(weakref.ref, model.modules()))

    def has_lost_a_module(self) -> bool:
        """Whether one of the modules that the model had, when this graph was made, is gone."""
        return any(each() is None for each in self._modules)

    def unbind(self, values: Values) -> tuple[list[object], dict[str, object]]:
        """The arguments of a call, from the value of each parameter."""
        return self.provenance.convention.unbind(self.parameters, values)

    # Node hooks

    @functools.cached_property
    def _positions(self) -> dict[fx.Node, int]:
        return {node: position for position, node in enumerate(self.order)}

    def add_hook(self, hook: Hook, root: nn.Module | None = None) -> None:
        self.add_hooks([hook], root)

    def add_hooks(self, hooks: Iterable[Hook], root: nn.Module | None = None) -> None:
        added: dict[fx.Node, list[Hook]] = defaultdict(list)
        for hook in hooks:
            for own, node in self._place(hook, root):
                added[node].append(own)
        self._set({node: (*self._hooks_on(node), *new) for node, new in added.items()})

    def _place(self, hook: Hook, root: nn.Module | None) -> list[tuple[Hook, fx.Node]]:
        found = names.nodes_for(hook.site, self.graph, nn.Module() if root is None else root)
        # A multi-head layer is a leaf, whose own code has to be watched for the parts.
        at_nodes = [(site, node) for site, node in found if not (site.inner and site.inner.layer)]
        placed = []
        for site, node in at_nodes:
            if not (hook.before and site.inner):
                own = dataclasses.replace(hook, site=site) if site is not hook.site else hook
                before = attention.reshapes_before(node) if site.inner else []
                placed += [(own, each) for each in (*before, node)]
        self._placed[hook] = placed
        is_missing = not found and names.holders(self.graph, hook.site.owner)
        if is_missing or len(at_nodes) < len(found):
            self.elsewhere = [*self.elsewhere, hook]
        return placed

    def remove_hooks(self, gone: set[Hook]) -> None:
        self.elsewhere = [hook for hook in self.elsewhere if hook not in gone]
        for hook in gone:
            self._hide(hook)
        placed = [each for hook in gone for each in self._placed.pop(hook, ())]
        unwanted = {own for own, _ in placed}
        for own in unwanted:
            self._hide(own)
        held = {node: self._hooks_on(node) for _, node in placed}
        self._set({node: tuple(h for h in held[node] if h not in unwanted) for node in held})

    def refuse_lost_hooks(self) -> None:
        """For a graph that leaves the traced module, and so can only fire hooks at its nodes."""
        for hook in self.elsewhere:
            if not hook.optional:
                refuse_outside(hook.site.name)

    def has_place_for(self, hook: Hook) -> bool:
        return bool(self._placed.get(hook))

    def hooked_within(self, scope: Scope) -> dict[int, AtNode]:
        """``active``, and for the hooks in ``elsewhere`` the functions that are kept whole."""
        hooked, index = dict(self.active), TracedGraph.of(self.graph)
        for path, target in scope.targets.items():
            for node in index.holders(path) if target.watches_own_code else ():
                place = node.meta[nodes.PLACE] if node.op != "call_module" else None
                if place is not None and place.module == path and writer.is_hookable(node):
                    lines = node.meta.get(nodes.LINES, place.chain[:-1])
                    through = functools.partial(scope.run_whole_function, path, place.call, lines)
                    hooked[self._positions[node]] = AtNode(node, self._hooks_on(node), through)
        return hooked

    def _hooks_on(self, node: fx.Node) -> tuple[Hook, ...]:
        if node not in self._positions:
            raise HookError(
                f"Node {node.name!r} was added to the graph after its code was generated. Call "
                "recompile() before you hook it."
            )
        found = self.active.get(self._positions[node])
        return found.hooks if found else ()

    def _set(self, changed: dict[fx.Node, tuple[Hook, ...]]) -> None:
        active = dict(self.active)  # a call that is under way keeps the table that it began with
        for node, hooks in changed.items():
            ends = {nodes.start_of(node), node} if nodes.finishes_call(node) else {node}
            for each in ends:
                active[self._positions[each]] = AtNode(node, hooks)
                if not hooks:
                    del active[self._positions[each]]
        self.active = active

    def show_hooks(self) -> None:
        """Put the node hooks into the graph as nodes, for code that reads or copies the graph."""
        placed = [(hook, at.node) for at in self.active.values() for hook in at.hooks]
        for hook, node in [*placed, *((hook, self.order[0]) for hook in self.elsewhere)]:
            if hook in self._shown or hook.optional:
                continue
            if fx_internals.is_erased(node):
                self._shown[hook] = None
            elif hook.site.inner or hook in self.elsewhere:
                refusal = functools.partial(refuse_outside, hook.site.name)
                self._shown[hook] = insertion.put_after(node, refusal)
            else:
                put = insertion.put_before if hook.before else insertion.put_after
                self._shown[hook] = put(node, hook.function, hook.with_kwargs)

    def hide_hooks(self) -> None:
        for hook in list(self._shown):
            self._hide(hook)

    def _hide(self, hook: Hook) -> None:
        node = self._shown.pop(hook, None)
        if node is not None and not fx_internals.is_erased(node):
            insertion.take_out(node)


def refuse_outside(name: str, *_: object) -> None:
    raise HookError(
        f"The hook on {name!r} is on a value that has no node, so only the traced module itself "
        "can fire it. Remove the hook before you hand the graph to another tool."
    )
