"""Writes the Python function that runs a traced graph.

Stock FX would write a call for each shim, and nothing for errors. For a block that is traced
through and has one guard, this writes, in outline::

    def run_graph(self, inputs, hooked, carried):
        (x,) = inputs
        opened_0 = None                         # a slot: the call or region that is open at a depth
        try:
            if block._forward_hooks or ...:     # the `enter` shim costs no call without hooks
                opened_0 = start(block, (x,), {})
                x_1 = opened_0.args[0]
            else:
                x_1 = x
            if not x_1.dim() == 2: return points[5].stop(locals())
            y = x_1.relu()
            y_1 = y if opened_0 is None else finish(opened_0, y)    # the `leave` shim
            opened_0 = None
            return y_1
        except BaseException as error:
            fail(error, origins, opened_0)
            raise

That is a *program*, which a traced module runs once it has chosen the graph. ``hooked`` holds node
hooks by the *position* of their node, which is its index in the graph. ``carried`` holds the values
that earlier graphs of this call have computed, by node id. ``exits.py`` has what follows a miss or
an error.

A plain GraphModule that a pass builds from the graph has no other graph. It gets the same body as
its ``forward``, with the entry check in front, and raises where a program would stop.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from torch import fx, nn

from fxhooks import shims
from fxhooks.assumptions.check import FactCheck
from fxhooks.assumptions.facts import Fact
from fxhooks.codegen import exits
from fxhooks.codegen.entry import EntryCheck
from fxhooks.codegen.expressions import Expressions
from fxhooks.codegen.lifetimes import NEVER_STORED, last_uses, share_variables
from fxhooks.compat import fx_internals, module_calls, nn_internals
from fxhooks.errors import TraceError
from fxhooks.ir import guards, modes, node_ids, nodes
from fxhooks.ir.provenance import Provenance
from fxhooks.objects.patterns import find_module
from fxhooks.objects.safe_copies import kept_from_hooks, kept_safe

Source = tuple[str, dict[str, object]]  # the code of a function, and its globals
Line = tuple[str, exits.Origin | None]  # a line of code, and what an error there is blamed on

PROGRAM = "run_graph"
_READABLE_NODES = 200  # up to this size, code has a variable for each node


class Resumption(NamedTuple):
    """Where a continuation takes over from a graph that has stopped, and with which values."""

    start: int  # the position of its first node
    given: Collection[node_ids.NodeId]  # the nodes whose values are carried over
    point: node_ids.NodeId  # the guard or shim at which the other graph has stopped


def is_hookable(node: fx.Node) -> bool:
    """Whether the code for this node looks for node hooks."""
    if node.op == "output" or nodes.target_in(node, (modes.open_mode, modes.close_mode)):
        return False
    return nodes.finishes_call(node) or not nodes.is_plumbing(node) or nodes.NAME in node.meta


class Writer:
    """Writes one function, in one pass over the nodes. Use a new writer for each function.

    It holds what is true at the node that it has reached: which values are live, which calls and
    regions are open, in which slots, and which modules are in variables. A slot is ``None``
    whenever nothing has to be ended there, so one handler can end all that is open, wherever an
    error comes from.

    Args:
        root: the module in which the nodes' targets are paths, if that is known.
        with_hooks: whether the code looks for node hooks at each node.
    """

    def __init__(
        self, order: list[fx.Node], known: Provenance, root: nn.Module | None, with_hooks: bool
    ) -> None:
        self.order, self.known, self.root, self.with_hooks = order, known, root, with_hooks
        self.code = code = Expressions(order)
        self.model, self.call, self.hooked = map(code.fresh, ("model", "call", "hooked"))
        self.is_program = False  # as opposed to the `forward` of a plain GraphModule
        self.last_use = last_uses(order)
        self.dying: dict[int, list[fx.Node]] = defaultdict(list)  # by the position of the last use
        for node, position in self.last_use.items():
            self.dying[position].append(node)
        self.live: dict[fx.Node, str] = {}  # the variables that hold a value
        self.open: dict[fx.Node, str] = {}  # the slot of each call or region that is open
        self.slots: list[str] = []
        self.running: dict[str, str] = {}  # the variable of each module that is open, by its path
        self.inherited: set[fx.Node] = set()  # the calls that an earlier graph has left open
        self.points: dict[int, exits.Point] = {}
        self.checks: dict[tuple[str, bool], FactCheck] = {}  # shared, so that each has one snapshot
        self.own_globals = known.assumptions.own_variables
        # By a module's path, the facts that a hook may break, of it and of the modules inside it
        self.settings: dict[str, list[Fact]] = defaultdict(list)
        for fact in known.assumptions.facts:
            if fact.is_setting and (fact.path, fact.name) not in known.written:
                for path in {"", *nodes.prefixes([fact.path])}:
                    self.settings[path].append(fact)

    # The function's head, and its error handler

    def forward(self) -> Source:
        """The method of a plain GraphModule."""
        code, self.model = self.code, "self"
        check = EntryCheck(self.known.assumptions, [str(node.target) for node in code.inputs])
        entry, values = code.reference(check, "entry"), code.value(code.inputs)
        opening = [
            f"if not {entry}.holds(self, {values}):",
            f"    return {entry}.divert(self, {values})",
        ]
        return self._function([self._signature(), *opening], 0), code.globals

    def program(self, resumption: Resumption | None) -> Source:
        """The program, and for a whole graph the ``forward`` of a traced module."""
        code, self.is_program = self.code, True
        inputs, carried = code.fresh("inputs"), code.fresh("carried")
        head = [
            f"def {PROGRAM}(self, {inputs}, {self.hooked}, {carried}):",
            f"{self.model} = self.viewed_model()",
        ]
        if resumption is not None:
            restoring = self._resume(resumption, carried)
            return self._function(head, resumption.start, restoring), code.globals
        values = code.value(code.inputs)
        program = self._function([*head, f"{values} = {inputs}"], 0)
        return f"{program}\n{self._signature()}\n    return self.fx_serve({values})\n", code.globals

    def _signature(self) -> str:
        return f"def forward({self.code.parameters(self.known.convention.keyword_only)}):"

    def _function(self, head: list[str], start: int, restoring: Iterable[str] = ()) -> str:
        code = self.code
        transform = fx_internals.body_transformer(self.order[0].graph) if self.order else None
        # The lines that a transform adds may name the variables of nodes.
        if transform is None and len(self.order) > _READABLE_NODES:
            code.variables.update(share_variables(self.order, start, self.last_use, code.fresh))
        body = [*((line, None) for line in restoring), *self.body(range(start, len(self.order)))]
        if transform is not None:
            # Only the lines that come back unchanged can still be blamed on a node.
            blamed, given = dict(body), [f"{line}\n" for line, _ in body]
            body = [(line, blamed.get(line)) for line in "".join(transform(given)).splitlines()]
        caller = code.reference(module_calls.caller)
        head += [f"{self.call} = {caller}()", *clear(self.slots), "try:"]
        origins = dict(enumerate((node for _, node in body), len(head) + 1))
        error = code.fresh("error")
        given = [error, code.reference(origins, "origins"), *reversed(self.slots)]
        lines = [
            *head,
            *([f"    {line}" for line, _ in body] or ["    pass"]),
            f"except {code.reference(BaseException)} as {error}:",
            f"    {code.reference(exits.fail)}({', '.join(given)})",
            "    raise",
        ]
        return "\n    ".join(lines) + "\n"

    def body(self, positions: range) -> list[Line]:
        return [line for position in positions for line in self.lines_at(position)]

    def lines_at(self, position: int) -> list[Line]:
        node = self.order[position]
        # A node that is live already takes an argument of a call, and its shim has set it.
        statements = [] if node in self.live else self._statements(node, position)
        if node.op == "output":
            return [(line, None) for line in statements]
        if self.last_use[node] != NEVER_STORED:
            self.live[node] = self.code.variables[node]
        dead = [self.live.pop(each) for each in self.dying[position] if each in self.live]
        dead = [name for name in dead if name != self.live.get(node)]  # or the result went there
        return [(line, node) for line in (*statements, *clear(dead))]

    def _miss(self, condition: str, position: int) -> str:
        """The line that stops the graph if ``condition`` is true, noting what is live there."""
        slots = list(reversed(self.open.values()))
        point = exits.Point(self.order[position], position, slots, self.live | self.open)
        self.points[position] = point
        stop = self.stop_at(str(position))
        action = f"return {stop}" if self.is_program else f"raise {stop}.error()"
        return f"if {condition}: {action}"

    def stop_at(self, position: str, more_variables: str = "") -> str:
        """An expression for the ``Stop`` of a miss. Both arguments are code."""
        points, frame = self.code.reference(self.points, "points"), self.code.reference(locals)
        return f"{points}[{position}].stop({frame}(){more_variables})"

    # Taking over in mid-graph

    def _resume(self, resumption: Resumption, carried: str) -> list[str]:
        """The lines that set the slots and variables which the nodes before the start have left.

        A value comes from ``carried`` if the earlier graph still had it. One that was only read,
        such as a weight or an item of a tuple, is read again.
        """
        before, lines = self.order[: resumption.start], []
        closed = {node.args[0] for node in before if nodes.target_in(node, nodes.CLOSERS)}
        missing = set(before)

        def restore(node: fx.Node) -> None:
            missing.remove(node)
            key = node_ids.id_of(node)
            if key in resumption.given:
                lines.append(f"{self.code.variables[node]} = {carried}[{key}]")
            elif _can_be_repeated(node):
                restore_inputs(node)
                lines.append(f"{self.code.variables[node]} = {self.expression(node)}")
            else:
                raise TraceError(
                    f"The other path needs the value of node {node.name!r}, which is gone."
                )
            if node not in self.open:
                self.live[node] = self.code.variables[node]

        def restore_inputs(node: fx.Node) -> None:
            inputs = (
                nodes.given_argument(node) if self._is_inherited(node) else node.all_input_nodes
            )
            for each in nodes.nodes_in(inputs) if node.target is not guards.keep else ():
                if each in missing:
                    restore(each)

        for node in before:
            if nodes.target_in(node, nodes.OPENERS) and node not in closed:
                self._claim_slot(node)
                restore(node)
                if node_ids.id_of(node) != resumption.point:
                    self.inherited.add(node)
        for node in self.order[resumption.start :]:
            restore_inputs(node)
        return lines

    def _is_inherited(self, node: fx.Node) -> bool:
        """Whether ``node`` reads an argument of a call that an earlier graph has left open.

        That call's slot holds ``None`` if the module had no hooks.
        """
        return bool(self.inherited) and nodes.is_argument(node) and node.args[0] in self.inherited

    # One node

    def _statements(self, node: fx.Node, position: int) -> list[str]:
        code, target = self.code, node.target
        if node.op == "output":
            return [*self._recheck(""), f"return {code.value(node.args[0])}"]
        if target is shims.enter:
            return self._enter(node, position)
        if target is modes.open_mode:
            return [f"{self._claim_slot(node)} = {code.function_call(node)}"]
        if nodes.target_in(node, nodes.CLOSERS) and node.args[0] in self.open:
            return self._close(node, position)
        if target is guards.keep:
            return []
        if target is guards.guard and not node.kwargs and isinstance(node.args[1], str):
            return [self._miss(f"not {code.value(node.args[0])}", position)]
        variable = code.variables[node]
        lines = [] if node.op == "placeholder" else [f"{variable} = {self.expression(node)}"]
        if not (self.with_hooks and is_hookable(node)):
            return lines
        is_hooked, hooks = f"{position} in {self.hooked}", f"{self.hooked}[{position}]"
        if node.op in ("placeholder", "get_attr"):
            return [*lines, f"if {is_hooked}: {variable} = {hooks}.after((), {variable})"]
        run = f"{hooks}({self.model}, {code.value(node.args)}, {code.value(node.kwargs)})"
        return [f"if {is_hooked}: {variable} = {run}", f"else: {lines[0]}"]

    def expression(self, node: fx.Node) -> str:
        code, target = self.code, node.target
        if self._is_inherited(node):
            given, slot = code.value(nodes.given_argument(node)), code.value(node.args[0])
            return f"{given} if {slot} is None else {code.function_call(node)}"
        if target is kept_from_hooks and self.with_hooks:  # a node hook may write to the feature
            return f"{code.reference(kept_safe)}({code.value(node.args[0])})"
        if not isinstance(target, str):
            return code.function_call(node)
        if node.op == "call_module" and len(node.args) == 1 and not node.kwargs:
            return f"{self.call}({self._module(target)}, {code.value(node.args[0])})"
        if node.op == "call_module":
            return f"{self._module(target)}({code.arguments(node.args, node.kwargs)})"
        if node.op == "call_method":
            method = code.attribute(code.value(node.args[0]), target)
            return f"{method}({code.arguments(node.args[1:], node.kwargs)})"
        return self._attribute(node, target)

    def _attribute(self, node: fx.Node, target: str) -> str:
        entered = nodes.shim_path(node)
        if entered == "":  # the model calls itself
            return f"{self.model}.{nodes.ROOT_METHOD}.__self__"
        if entered is not None:  # a plain GraphModule has a stand-in for the module
            return self._module(entered if self.is_program else target)
        path, _, name = target.rpartition(".")
        holder = None if self.root is None else find_module(self.root, path)
        if holder is None:
            return functools.reduce(self.code.attribute, target.split("."), self.model)
        module = self._module(path)
        usual, table = self.code.attribute(module, name), f"{module}.{nn_internals.PARAMETERS}"
        if self.is_program and _is_plain_parameter(holder, name):
            return f"({table}[{name!r}] if {name!r} in {table} else {usual})"
        return usual

    def _module(self, path: str) -> str:
        above, _, name = path.rpartition(".")
        if not path or path in self.running:
            return self.running[path] if path else self.model
        return f"{self._module(above)}.{nn_internals.CHILDREN}[{name!r}]"

    # Shims

    def free_slot(self) -> str:
        """The slot that the next call or region will get."""
        if len(self.open) == len(self.slots):
            self.slots.append(self.code.fresh(f"opened_{len(self.slots)}"))
        return next(each for each in self.slots if each not in self.open.values())

    def _claim_slot(self, node: fx.Node) -> str:
        self.open[node] = self.code.variables[node] = self.free_slot()
        return self.open[node]

    def _shim(self, function: Callable[..., object], node: fx.Node, position: int) -> str:
        """A call of ``start`` or ``finish``. The node hooks of a module have methods so named."""
        called = self.code.reference(function)
        if self.with_hooks:
            hooks = f"{self.hooked}[{position}].{function.__name__}"
            called = f"({hooks} if {position} in {self.hooked} else {called})"
        return f"{called}({self.code.listing(node.args)})"

    def _enter(self, node: fx.Node, position: int) -> list[str]:
        code, slot = self.code, self._claim_slot(node)
        module, path = code.value(node.args[0]), str(nodes.entered_path(node))
        if self.is_program:  # a stand-in does not have the module's layers
            self.running[path] = module
        hooked = [
            f"{slot} = {self._shim(shims.start, node, position)}",
            self._miss(f"{slot}.change", position),
            *self._recheck(path),
        ]
        if not is_plain_call(node):
            return hooked
        idle = []
        for reader in filter(nodes.is_argument, node.users):
            key, variable = reader.args[1], self.live.setdefault(reader, code.variables[reader])
            table = "kwargs" if isinstance(key, str) else "args"
            hooked.append(f"{variable} = {slot}.{table}[{code.value(key)}]")
            idle.append(f"    {variable} = {code.value(nodes.given_argument(reader))}")
        tests = [f"{module}.{table}" for table in nn_internals.HOOK_TABLES.values()]
        tests.append(f"{code.reference(nn_internals.has_global_hooks)}()")
        tests += [f"{position} in {self.hooked}"] if self.with_hooks else []
        lines = [f"if {' or '.join(tests)}:", *[f"    {line}" for line in hooked]]
        return [*lines, "else:", *idle] if idle else lines

    def _close(self, node: fx.Node, position: int) -> list[str]:
        code, opener = self.code, nodes.start_of(node)
        slot, path = self.open[opener], str(nodes.entered_path(opener))
        if node.target is shims.leave:
            variable = self.live[node] = code.variables[node]
            output, call = code.value(node.args[1]), self._shim(shims.finish, node, position)
            lines = [f"if {slot} is not None: {each}" for each in self._recheck(path)]
            lines.append(f"{variable} = {output} if {slot} is None else {call}")
            if len(node.args) > 2:  # the output has parts that the graph takes as fixed
                lines.append(self._miss(f"{slot} is not None and {slot}.change", position))
        else:
            lines = [f"if {slot} is not None: {code.function_call(node)}"]
        del self.open[opener]
        self.running.pop(path, None)
        return [*lines, f"{slot} = None"]

    def _recheck(self, path: str) -> list[str]:
        """Check again what a hook or a leaf may have changed since the entry check.

        One hook may undo what another has changed. So the check at the end is not enough, and a
        module that has hooks is also checked after its pre-hooks and before its forward hooks.
        """
        is_in_region = any(node.target is modes.open_mode for node in self.open)
        variables = [] if is_in_region else self.own_globals  # the region may have set one
        if not (self.settings[path] or variables):
            return []
        check = FactCheck(self.settings[path], variables)
        check = self.checks.setdefault((path, is_in_region), check)
        return [f"{self.code.reference(check, 'settings')}.confirm(self)"]


def clear(variables: list[str]) -> list[str]:
    """The line that frees the values of these variables, if there are any."""
    return [f"{' = '.join(variables)} = None"] if variables else []


def is_plain_call(enter: fx.Node) -> bool:
    """Whether code can do without this shim's ``Call`` while the module has no hooks."""
    args, kwargs = nodes.given_to(enter)
    is_spelled_out = isinstance(args, tuple) and isinstance(kwargs, dict)

    def reads_argument(user: Any) -> bool:
        return is_spelled_out and nodes.is_argument(user) and isinstance(user.args[1], int | str)

    return all(nodes.ends_call(user) or reads_argument(user) for user in enter.users)


def _is_plain_parameter(module: nn.Module, name: str) -> bool:
    """Whether code may read ``name`` from the table of parameters, skipping ``__getattr__``."""
    cls = type(module)
    is_usual = cls.__getattr__ is nn.Module.__getattr__ and not hasattr(cls, name)
    return is_usual and name in nn_internals.parameter_table(module)


def _can_be_repeated(node: fx.Node) -> bool:
    """Whether a continuation may run this node again, to get a value that was not carried over."""
    if node.op == "placeholder" or nodes.target_in(node, nodes.OPENERS):
        return False
    is_read = node.op == "get_attr" or node.meta.get(nodes.PART) or nodes.is_argument(node)
    return is_read or isinstance(node.target, nodes.Constant) or not node_ids.id_of(node)
