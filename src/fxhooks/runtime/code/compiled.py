"""One graph of a traced module, with the functions that run it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx, nn
from torch.fx.graph import PythonCode
from torch.utils.checkpoint import checkpoint

from fxhooks import torch_private
from fxhooks.errors import HookError
from fxhooks.runtime import shims
from fxhooks.runtime.assumptions.patterns import ANYTHING, Pattern
from fxhooks.runtime.code import writer
from fxhooks.runtime.code.exits import Exits, Serial, Stop
from fxhooks.runtime.code.generator import provenance_or_blank
from fxhooks.runtime.code.signature import parameters_of
from fxhooks.runtime.entry import EntryCheck, Values
from fxhooks.runtime.hooks import insertion, routing
from fxhooks.runtime.hooks.checkpoints import OwnCheckpoint
from fxhooks.runtime.hooks.routes import Children
from fxhooks.runtime.hooks.table import AtNode, Hook

Program = Callable[[nn.Module, Values, Mapping[int, object], Mapping[Serial, object]], object]
CarryOn = Callable[["CompiledGraph", nn.Module, Stop], object]


class CompiledGraph:
    """A whole graph, or a continuation: one that takes over where ``parent`` has stopped.

    Attributes:
        reason: why it was traced.
        continuations: by the position of a guard or shim that has missed, those that carry on.
        fits: for a continuation after a shim, what the hooks must have made of the values there.
        active: the node hooks, by the position of their node.
        elsewhere: the node hooks that only unseen code can reach, as under a checkpoint.
        lost: the node hooks whose sites the graph keeps whole, with the reason.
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
        self.lost: dict[Hook, str] = {}
        self.routes: Mapping[str, routing.Route] | None = None  # for `elsewhere`, made when needed
        self._carry_on = functools.partial(carry_on, self)
        self._programs: dict[bool, Program] = {}
        self._checkpoints: dict[int, OwnCheckpoint] = {}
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
        transform = torch_private.body_transformer(self.graph)
        source, namespace = writer.write_program(
            self.order, self.provenance, gm, transform, with_hooks, self.resumption
        )
        self._programs[with_hooks] = self.load((source, namespace))

    def load(self, source: writer.Source) -> Program:
        """The function for this source, which carries on in the module's graphs after a miss."""
        self._connect(source[1])
        return torch_private.compile_forward(*source)

    def _connect(self, namespace: Mapping[str, object]) -> None:
        for each in namespace.values():
            if isinstance(each, Exits):
                each.carry_on = self._carry_on

    def serves(self, gm: nn.Module, values: Values) -> bool:
        return not self.lost and self.check.holds(gm, values)

    def refuse_lost_hooks(self) -> None:
        if self.lost:
            hook, reason = next(iter(self.lost.items()))
            raise HookError(
                f"The node hook on {hook.site.name!r} cannot fire in this call: {reason}. Remove "
                "the hook, or put a forward hook on the module that is kept whole."
            )

    def run(
        self,
        gm: nn.Module,
        inputs: Values,
        carried: Mapping[Serial, object],
        compiler: Callable[..., Program | None] | None = None,
    ) -> object:
        self.refuse_lost_hooks()
        hooked: Mapping[int, object] = self.active
        if self.elsewhere:
            own = self._checkpoints.items()
            hooked = {**hooked, **{key: each.around(self.active.get(key)) for key, each in own}}
        program = self._programs.get(bool(hooked)) or self._programs[True]
        if compiler is not None and not self.elsewhere:
            program = compiler(self, gm, hooked) or program
        if self.routes or routing.is_active():
            return routing.run(gm, self.routes or {}, program, (gm, inputs, hooked, carried), {})
        return program(gm, inputs, hooked, carried)

    def unbind(self, values: Values) -> tuple[list[object], dict[str, object]]:
        """The arguments of a call, from the value of each parameter."""
        return self.provenance.convention.unbind(self.parameters, values)

    # Node hooks

    @functools.cached_property
    def _positions(self) -> dict[fx.Node, int]:
        return {node: position for position, node in enumerate(self.order)}

    def add_hook(self, hook: Hook) -> None:
        node = hook.site.locate(self.graph)
        if node is not None:
            self._set(node, (*self._hooks_on(node), hook))
        elif self._is_under_checkpoint(hook):
            self.elsewhere, self.routes = [*self.elsewhere, hook], None
        elif not hook.optional and (reason := hook.site.kept_whole_in(self.graph)):
            self.lost[hook] = reason

    def remove_hooks(self, gone: set[Hook]) -> None:
        for hook in gone:
            self._hide(hook)
            self.lost.pop(hook, None)
        if not gone.isdisjoint(self.elsewhere):
            self.elsewhere, self.routes = [h for h in self.elsewhere if h not in gone], None
        for node in {at.node for at in self.active.values() if not gone.isdisjoint(at.hooks)}:
            self._set(node, tuple(each for each in self._hooks_on(node) if each not in gone))

    def _hooks_on(self, node: fx.Node) -> tuple[Hook, ...]:
        if node not in self._positions:
            raise HookError(
                f"Node {node.name!r} was added to the graph after its code was generated. Call "
                "recompile() before you hook it."
            )
        found = self.active.get(self._positions[node])
        return found.hooks if found else ()

    def _set(self, node: fx.Node, hooks: tuple[Hook, ...]) -> None:
        active = dict(self.active)  # a call that is under way keeps the table that it began with
        ends = [node.all_input_nodes[0], node] if node.target is shims.leave else [node]
        for each in ends:
            active[self._positions[each]] = AtNode(node, hooks)
            if not hooks:
                del active[self._positions[each]]
        self.active = active

    def _is_under_checkpoint(self, hook: Hook) -> bool:
        hidden, site = self.provenance.hidden, hook.site
        module = site.module or (site.inner and site.inner.layer)
        if module and (module in hidden or any(module == each.module for each in hidden.values())):
            return True
        return site.place in hidden.values()

    def watch_checkpoints(self, children: Children) -> None:
        """Reach the hooks in a module that checkpoints its own ``forward``, without a call."""
        calls = self.graph.find_nodes(op="call_function", target=checkpoint)
        found = {node: OwnCheckpoint.at(node, self.elsewhere, children) for node in calls}
        self._checkpoints = {self._positions[node]: each for node, each in found.items() if each}

    def show_hooks(self) -> None:
        """Put the node hooks into the graph as nodes, for code that reads or copies the graph."""
        placed = [(hook, at.node) for at in self.active.values() for hook in at.hooks]
        for hook, node in [*placed, *((hook, self.order[0]) for hook in self.elsewhere)]:
            if hook in self._shown or hook.optional:
                continue
            if torch_private.is_erased(node):
                self._shown[hook] = None
            elif hook.site.inner or hook in self.elsewhere:
                refusal = functools.partial(refuse_outside, hook.site.name)
                self._shown[hook] = insertion.put_after(node, refusal)
            else:
                put = insertion.put_before if hook.before else insertion.put_after
                self._shown[hook] = put(node, hook.function)

    def hide_hooks(self) -> None:
        for hook in list(self._shown):
            self._hide(hook)

    def _hide(self, hook: Hook) -> None:
        node = self._shown.pop(hook, None)
        if node is not None and not torch_private.is_erased(node):
            insertion.take_out(node)


def refuse_outside(name: str, node: fx.Node, args: Values, output: torch.Tensor) -> None:
    raise HookError(
        f"The hook on {name!r} is on a value that has no node, so only the traced module itself "
        "can fire it. Remove the hook before you hand the graph to another tool."
    )
