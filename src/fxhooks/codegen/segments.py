"""Writes a graph as compiled segments, with ordinary Python at the cuts between them.

A *cut* is a node that runs outside compiled code: a hooked node, or the shims of a hooked module.
A *segment* is the run of nodes between two cuts. It becomes a function of straight-line code, with
no shims and no ``try``, which is given to ``torch.compile``. The function round the segments is the
program that ``writer.py`` writes, so hooks, misses and errors work as in any traced module::

    if covers(model):                               # no hook has been added during this call
        missed, values = segment(model, v)          # compiled
        if missed is not None: return points[missed].stop(locals() | values)
        [v_1, v_2] = values
    else:
        ...                                         # the same nodes, as ordinary code
    if 7 in hooked: v = hooked[7](model, (v_1,), {})        # a cut
    else: v = v_1.relu()

Each segment has a code object of its own, and so its own share of Dynamo's limit on versions. A
new cut compiles only the two halves of the segment that it divides. A segment also ends where a
``try`` of the model starts or ends.
"""

import itertools
from collections.abc import Collection

import torch
from torch import fx, nn

from fxhooks import shims
from fxhooks.codegen.cuts import Cuts, Segment
from fxhooks.codegen.exits import Handlers
from fxhooks.codegen.writer import Line, Writer, clear, is_plain_call
from fxhooks.compat import codegen as stock
from fxhooks.compat import module_calls
from fxhooks.compat.compilers import count_compiled_calls
from fxhooks.ir import guards, modes, nodes
from fxhooks.ir.provenance import Provenance

_GRAD_MODES = ("no_grad", "enable_grad", "set_grad_enabled")


class SegmentWriter(Writer):
    """Writes each node twice in its one pass: as ordinary code, and as a line of its segment.

    The choice of variables does not depend on the cuts, so a segment that an earlier writer has
    made of the same nodes fits.

    Args:
        options: for ``torch.compile``.
    """

    def __init__(
        self, order: list[fx.Node], known: Provenance, model: nn.Module, cuts: Cuts, options: dict
    ) -> None:
        super().__init__(order, known, model, with_hooks=True)
        self.cuts, self.outside, self.options = cuts, set(cuts.nodes_in(order, model)), options

    def body(self, positions: range) -> list[Line]:
        handlers: Handlers = ()

        def kind(position: int) -> Handlers | None:
            """The key that groups nodes into segments: their handlers, or ``None`` for a cut.

            An error in a segment cannot be blamed on one node, so its nodes must share handlers.
            """
            nonlocal handlers
            if _computes(node := self.order[position]):
                handlers = node.meta.get(nodes.HANDLERS, ())
            return None if self._is_cut(node) else handlers

        lines: list[Line] = []
        for shared, group in itertools.groupby(positions, kind):
            run = list(group)
            span = range(run[0], run[-1] + 1)
            if shared is not None and any(_computes(self.order[position]) for position in span):
                lines += self._segment(span, shared)
            else:
                lines += super().body(span)
        return lines

    def _is_cut(self, node: fx.Node) -> bool:
        """Whether a node runs outside compiled code. A closer does if its opener does."""
        opener = nodes.start_of(node)
        if opener.target is modes.open_mode:
            # After an error in a segment, only the grad mode can be put back from outside.
            return opener.args[0] not in _GRAD_MODES
        if opener.target is shims.enter and not is_plain_call(opener):
            return True
        return opener in self.outside or node.op in ("placeholder", "output")

    def _made_since(self, given: Collection[fx.Node]) -> dict[str, str]:
        """An expression for each variable that a segment has set, and that is still needed.

        Dynamo would guard a value that only passes through, and compile again when a hook on an
        outer module turns its slot from ``None`` into a ``Call``.
        """
        made = ((node, name) for node, name in (self.live | self.open).items() if node not in given)
        return {name: "None" if node.target is shims.enter else name for node, name in made}

    def _segment(self, positions: range, handlers: Handlers) -> list[Line]:
        code, given = self.code, self.live | self.open
        straight, ordinary = [f"{self.call} = {code.reference(module_calls.call_as_usual)}"], []
        for position in positions:
            straight += self._straight(position, given)
            ordinary += self.lines_at(position)
        made, inputs = self._made_since(given), ", ".join([self.model, *given.values()])
        if positions not in self.cuts.segments:
            ending = f"return None, [{', '.join(made.values())}]\n"
            source = "\n    ".join([f"def segment({inputs}):", *straight, ending])
            function = stock.define(source, code.globals).globals["segment"]
            self.cuts.segments[positions] = _as_segment(torch.compile(function, **self.options))

        kept = self.live | self.open
        ended = {node: name for node, name in given.items() if node not in kept}
        # A call that a hook has opened must be ended by ordinary code.
        tests = [f"{name} is None" for node, name in ended.items() if node.target is shims.enter]
        tests.append(f"{code.reference(self.cuts.covers, 'covers')}({self.model})")
        segment = code.reference(self.cuts.segments[positions], "compiled")
        missed, values = code.fresh("missed"), code.fresh("values")
        call = [
            f"if {' and '.join(tests)}:",
            f"    {missed}, {values} = {segment}({inputs})",
            f"    if {missed} is not None: return {self.stop_at(missed, f' | {values}')}",
            f"    [{', '.join(made)}] = {values}",
            f"    {clear([values, *(name for name in ended.values() if name not in made)])[0]}",
            "else:",
        ]
        return [*((line, handlers) for line in call), *((f"    {s}", node) for s, node in ordinary)]

    def _straight(self, position: int, given: Collection[fx.Node]) -> list[str]:
        """A node's code where no hook can fire. A miss returns the segment's variables."""
        node, code = self.order[position], self.code
        if node.target is guards.guard:
            held = ", ".join(f"{name!r}: {each}" for name, each in self._made_since(given).items())
            return [f"if not {code.value(node.args[0])}: return {position}, {{{held}}}"]
        if node.target is shims.enter:
            readers = filter(nodes.is_argument, node.users)
            return [f"{code.variables[r]} = {code.value(nodes.given_argument(r))}" for r in readers]
        if node in self.live or nodes.target_in(node, (guards.keep, shims.abandon)):
            return []
        if node.target is modes.close_mode:
            return [code.function_call(node)]
        variable = self.free_slot() if node.target is modes.open_mode else code.variables[node]
        is_leave = node.target is shims.leave
        line = f"{variable} = {code.value(node.args[1]) if is_leave else self.expression(node)}"
        # Dynamo's errors quote this line.
        return [f"{line}  # {node.meta[nodes.SOURCE]!r}" if nodes.SOURCE in node.meta else line]


def _computes(node: fx.Node) -> bool:
    return node.op != "get_attr" and not nodes.is_plumbing(node)


def _as_segment(compiled: Segment) -> Segment:
    """A compiled function, for generated code to call. An error leaves the grad mode as it was."""

    def segment(*values: object) -> object:
        grad_mode = torch.is_grad_enabled()
        count_compiled_calls(-1)  # all the segments of a call are one step for CUDA graphs
        try:
            return compiled(*values)
        except BaseException:
            torch.set_grad_enabled(grad_mode)
            raise

    return segment
