"""Writes a graph as compiled segments, with ordinary Python at the cuts between them.

A *cut* is a node that runs outside compiled code: a hooked node, or the shims of a hooked module.
A *segment* is the run of nodes between two cuts. It becomes a function of straight-line code, with
no shims and no ``try``, which is given to ``torch.compile``. The function round the segments is the
one that ``writer.py`` writes, so hooks, misses and errors work as in any traced module::

    if covers(self):                                # no hook has been added during this call
        missed, values = segment(self, v)           # compiled
        if missed is not None: raise Miss(missed, values)
        [v_1, v_2] = values
    else:
        ...                                         # the same nodes, as ordinary code
    v = hooked[7](self, (v_1,)) if 7 in hooked else v_1.relu()      # a cut

Each segment has a code object of its own, and so its own share of Dynamo's limit on versions. A
new cut compiles only the two halves of the segment that it divides.
"""

import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import fx, nn

from fxhooks import shims
from fxhooks.codegen.exits import Miss
from fxhooks.codegen.lifetimes import NEVER_STORED
from fxhooks.codegen.writer import Line, Writer, is_plain_call
from fxhooks.compat import fx_internals
from fxhooks.compat.compilers import count_compiled_calls
from fxhooks.ir import guards, modes, nodes
from fxhooks.ir.provenance import Provenance

Segment = Callable[..., object]  # returns the position of a miss or None, and its variables
_GRAD_MODES = ("no_grad", "enable_grad", "set_grad_enabled")


class SegmentWriter(Writer):
    """Writes each node twice in its one pass: as ordinary code, and as a line of its segment.

    Args:
        cuts: the nodes that hooks need outside compiled code.
        covers: says, given the traced module, whether the cuts still cover all hooks.
        segments: those that earlier writers have made of this graph, by their range of positions.
            New ones are added. The choice of variables does not depend on the cuts, so they fit.
        options: for ``torch.compile``.
    """

    def __init__(
        self,
        order: list[fx.Node],
        known: Provenance,
        owner: nn.Module,
        cuts: Collection[fx.Node],
        covers: Callable[[Any], bool],
        segments: dict[range, Segment],
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(order, known, owner, with_hooks=True)
        self.cuts, self.covers, self.segments, self.options = cuts, covers, segments, options

    def body(self) -> list[Line]:
        self.live = dict.fromkeys(self.restored)  # the nodes whose variables hold a value
        lines: list[Line] = []
        positions = range(self.exits.start, len(self.order))
        for is_cut, group in itertools.groupby(positions, lambda p: self._is_cut(self.order[p])):
            run = list(group)
            if not is_cut and any(_computes(self.order[position]) for position in run):
                lines += self._segment(range(run[0], run[-1] + 1))
            else:
                lines += [line for position in run for line in self.lines_at(position)]
        return lines

    def lines_at(self, position: int) -> list[Line]:
        node, lines = self.order[position], super().lines_at(position)
        for each in (node, *(user for user in node.users if user in self.written)):
            if self.exits.last_use[each] != NEVER_STORED:
                self.live[each] = None
        for each in self.dying[position]:
            self.live.pop(each, None)
        return lines

    def _is_cut(self, node: fx.Node) -> bool:
        """Whether a node runs outside compiled code. A closer does if its opener does."""
        opener = node.all_input_nodes[0] if nodes.target_in(node, nodes.CLOSERS) else node
        if opener.target is modes.open_mode:
            # After an error in a segment, only the grad mode can be put back from outside.
            return opener.args[0] not in _GRAD_MODES
        if opener.target is shims.enter and not is_plain_call(opener):
            return True
        return opener in self.cuts or node.op in ("placeholder", "output")

    def _values(self) -> dict[fx.Node, str]:
        """The variables that the code from here on may read, by their node."""
        return {each: self.code.variables[each] for each in (*self.live, *self.open)}

    def _made_since(self, given: Collection[fx.Node]) -> dict[str, str]:
        """An expression for each variable that a segment has set, and that is still needed.

        Dynamo would guard a value that only passes through, and compile again when a hook on an
        outer module turns its slot from ``None`` into a ``Call``.
        """
        made = ((node, name) for node, name in self._values().items() if node not in given)
        return {name: "None" if node.target is shims.enter else name for node, name in made}

    def _segment(self, positions: range) -> list[Line]:
        code, given = self.code, self._values()
        straight, ordinary = self.preamble(), []
        for position in positions:
            straight += self._straight(position, given)
            ordinary += self.lines_at(position)
        made, left, inputs = self._made_since(given), self._values(), ", ".join(given.values())
        if positions not in self.segments:
            ending = f"return None, [{', '.join(made.values())}]\n"
            source = "\n    ".join([f"def forward(self, {inputs}):", *straight, ending])
            function = fx_internals.compile_forward(source, code.globals)
            self.segments[positions] = _as_segment(torch.compile(function, **self.options))

        ended = {node: name for node, name in given.items() if node not in left}
        # A call that a hook has opened must be ended by ordinary code.
        tests = [f"{name} is None" for node, name in ended.items() if node.target is shims.enter]
        tests.append(f"{code.reference(self.covers, 'covers')}(self)")
        segment = code.reference(self.segments[positions], "segment")
        missed, values = code.fresh("missed"), code.fresh("values")
        dead = [name for name in ended.values() if name not in made]
        call = [
            f"if {' and '.join(tests)}:",
            f"    {missed}, {values} = {segment}(self, {inputs})",
            f"    if {missed} is not None: raise {code.reference(Miss)}({missed}, {values})",
            f"    [{', '.join(made)}] = {values}",
            f"    {' = '.join([values, *dead])} = None",
            "else:",
        ]
        return [*((line, None) for line in call), *((f"    {s}", node) for s, node in ordinary)]

    def _straight(self, position: int, given: Collection[fx.Node]) -> list[str]:
        """A node's code where no hook can fire. A miss returns the segment's variables."""
        node, code = self.order[position], self.code
        if node.target is guards.guard:
            held = ", ".join(f"{name!r}: {each}" for name, each in self._made_since(given).items())
            return [f"if not {code.value(node.args[0])}: return {position}, {{{held}}}"]
        if node.target is shims.enter:
            readers = filter(nodes.is_argument, node.users)
            return [f"{code.variables[r]} = {code.value(nodes.given_argument(r))}" for r in readers]
        if node in self.written or nodes.target_in(node, (guards.keep, shims.abandon)):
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

    def segment(gm: Any, *values: object) -> object:
        grad_mode = torch.is_grad_enabled()
        count_compiled_calls(-1)  # all the segments of a call are one step for CUDA graphs
        try:
            # The model has the same members as its traced module, and takes Dynamo fewer guards.
            return compiled(gm.viewed_model(), *values)
        except BaseException:
            torch.set_grad_enabled(grad_mode)
            raise

    return segment
