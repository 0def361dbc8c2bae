"""Writes the Python function that runs a traced graph.

Stock FX would write a call for each shim, and nothing for errors. For a block that is traced
through and has one guard, this writes, in outline::

    def forward(self, x):
        if not entry.admits(self, (x,)):        # the entry check
            return entry.divert(self, (x,))
        opened_0 = None                         # a slot: the call or region that is open at a depth
        try:
            if block._forward_hooks or ...:     # the `enter` shim costs no call without hooks
                opened_0 = start(block, (x,), {})
                x_1 = opened_0.args[0]
            else:
                x_1 = x
            if not x_1.dim() == 2: raise Miss(5)
            y = x_1.relu()
            y_1 = y if opened_0 is None else finish(opened_0, y)    # the `leave` shim
            opened_0 = None
            return y_1
        except Miss as error:
            missed = error.args
        except BaseException as error:
            exits.fail(error, opened_0)
            raise
        return exits.take(self, locals(), *missed)

A node's *position* is its index in the graph. ``exits.py`` has what follows a miss or an error.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from torch import fx, nn

from fxhooks import shims
from fxhooks.assumptions.check import MODEL, FactCheck
from fxhooks.assumptions.facts import Fact, GlobalFact
from fxhooks.codegen import leaf_calls
from fxhooks.codegen.entry import EntryCheck
from fxhooks.codegen.exits import Exits, Miss
from fxhooks.codegen.expressions import Expressions
from fxhooks.codegen.lifetimes import last_uses, share_variables
from fxhooks.compat import nn_internals
from fxhooks.compat.nn_internals import CHILDREN, PARAMETERS
from fxhooks.errors import TraceError
from fxhooks.ir import guards, modes, node_ids
from fxhooks.ir import nodes as special
from fxhooks.ir.provenance import Provenance
from fxhooks.objects.patterns import find_module
from fxhooks.objects.safe_copies import kept_from_hooks, kept_safe

Transform = Callable[[list[str]], list[str]] | None
Source = tuple[str, dict[str, object]]  # the code of a function named `forward`, and its globals
Line = tuple[str, fx.Node | None]  # a line of code, and the node that an error there is blamed on

_READABLE_NODES = 200  # up to this size, the code that users see has a variable for each node


class Resumption(NamedTuple):
    """Where a graph takes over from one that has stopped, and what it is given."""

    start: int  # the position of its first node
    given: Collection[node_ids.NodeId]
    point: node_ids.NodeId  # the guard or shim at which the other graph has stopped


def write_forward(order: list[fx.Node], known: Provenance, transform: Transform) -> Source:
    """``forward`` as FX shows it: it takes the model's parameters, and checks that it applies."""
    writer = Writer(order, known, order[0].graph.owning_module if order else None, False)
    if transform is None and len(order) > _READABLE_NODES:
        writer.share_variables(0)
    code, inputs = writer.code, writer.inputs
    check = EntryCheck(known.assumptions, [str(node.target) for node in inputs])
    entry, values = code.reference(check, "entry"), code.value(tuple(inputs))
    writer.exits.inputs = [code.variables[node] for node in inputs]
    opening = [
        f"if not {entry}.admits(self, {values}):",
        f"    return {entry}.divert(self, {values})",
    ]
    return writer.function(writer.parameters(), opening, transform)


def write_program(
    order: list[fx.Node],
    known: Provenance,
    owner: nn.Module,
    transform: Transform,
    with_hooks: bool,
    resumption: Resumption | None,
) -> Source:
    """The same as ``forward(self, inputs, hooked, carried)``, for a graph that is known to apply.

    ``hooked`` holds node hooks by the position of their node, and ``carried`` the values that an
    earlier graph has computed, by serial.
    """
    return Writer(order, known, owner, with_hooks).program(transform, resumption)


def is_hookable(node: fx.Node) -> bool:
    """Whether the code for this node looks for node hooks."""
    if node.op == "output" or special.target_in(node, (modes.open_mode, modes.close_mode)):
        return False
    return node.target is shims.leave or not special.is_plumbing(node) or special.NAME in node.meta


class Writer:
    """Writes one function, in one pass over the nodes. Use a new writer for each function.

    It holds what is true at the node that it has reached: which calls and regions are open, in
    which slots, and which modules are in variables. A slot is ``None`` whenever nothing has to be
    ended there, so one handler can end all that is open, wherever an error comes from.

    Args:
        owner: the module that the function will be a method of, if that is known.
        with_hooks: whether the code looks for node hooks at each node.
    """

    def __init__(
        self, order: list[fx.Node], known: Provenance, owner: nn.Module | None, with_hooks: bool
    ) -> None:
        self.order = order
        self.known = known
        self.with_hooks = with_hooks
        self.code = Expressions(order)
        self.inputs = [node for node in order if node.op == "placeholder"]
        self.exits = Exits(order, self.code.variables)
        self.exits.last_use = last_uses(order)
        self.dying: dict[int, list[fx.Node]] = defaultdict(list)  # by the position of the last use
        for node, position in self.exits.last_use.items():
            self.dying[position].append(node)
        self.children, self.call = self.code.fresh("children"), self.code.fresh("call")
        self.hooked = self.code.fresh("hooked")
        self.slots: list[str] = []  # a variable for each depth of open calls and modes
        self.open: dict[fx.Node, str] = {}
        self.parents: dict[str, str] = {}  # the variable of each module that is being run
        self.written: set[fx.Node] = set()  # arguments that their `enter` shim's code has set
        self.reopened: dict[fx.Node, bool] = {}  # by an earlier graph; True if it surely has a Call
        self.restoring: list[str] = []  # the lines that set the variables of earlier nodes
        self.restored: list[fx.Node] = []
        self.is_hidden = False  # no user reads this code, so it may be written for speed alone
        self.owner = owner
        self.is_view = self.owner is not None and MODEL in vars(self.owner)
        self.settings: dict[str, list[Fact]] = defaultdict(list)
        for fact in known.assumptions.facts:
            if fact.is_setting and (fact.path, fact.name) not in known.written:
                self.settings[fact.path].append(fact)

    # The frame round the nodes

    def parameters(self) -> str:
        written = ["self"]
        for node in self.inputs:
            has_star = any(each.startswith("*") for each in written)
            if node.target in self.known.convention.keyword_only and not has_star:
                written.append("*")
            default = f"={self.code.value(node.args[0])}" if node.args else ""
            written.append(f"{node.target}{default}")
        return ", ".join(written)

    def share_variables(self, start: int) -> None:
        shared = share_variables(self.order, start, self.exits.last_use, self.code.fresh)
        self.code.variables.update(shared)

    def program(self, transform: Transform, resumption: Resumption | None) -> Source:
        code, exits, self.is_hidden = self.code, self.exits, True
        exits.inputs, exits.carried = code.fresh("inputs"), code.fresh("carried")
        if transform is None:  # its lines may name the variables of nodes
            self.share_variables(0 if resumption is None else resumption.start)
        if resumption is None:
            opening = [f"{code.value(tuple(self.inputs))} = {exits.inputs}"]
        else:
            opening = []
            self._resume(resumption)
        parameters = f"self, {exits.inputs}, {self.hooked}, {exits.carried}"
        return self.function(parameters, opening, transform)

    def function(self, parameters: str, opening: list[str], transform: Transform) -> Source:
        body = [*((line, None) for line in self.restoring), *self.body()]
        if transform is not None:
            # Only the lines that come back unchanged can still be blamed on a node.
            origins, given = dict(body), [f"{line}\n" for line, _ in body]
            body = [(line, origins.get(line)) for line in "".join(transform(given)).splitlines()]
        head = [
            f"def forward({parameters}):",
            *opening,
            *self.preamble(),
            *([f"{' = '.join(self.slots)} = None"] if self.slots else []),
            "try:",
        ]
        self.exits.origins = dict(enumerate((node for _, node in body), len(head) + 1))
        lines = [*head, *([f"    {line}" for line, _ in body] or ["    pass"]), *self._handlers()]
        return "\n    ".join(lines) + "\n", self.code.globals

    def preamble(self) -> list[str]:
        caller = self.code.reference(leaf_calls.caller)
        return [f"{self.children} = self.{CHILDREN}", f"{self.call} = {caller}()"]

    def _handlers(self) -> list[str]:
        code = self.code
        error, exits = code.fresh("error"), code.reference(self.exits, "exits")
        on_error = [
            f"except {code.reference(BaseException)} as {error}:",
            f"    {exits}.fail({', '.join([error, *reversed(self.slots)])})",
            "    raise",
        ]
        if not self.exits.points:
            return on_error
        # The next graph runs after the handler, so that its errors are not chained to the Miss.
        missed = code.fresh("missed")
        return [
            f"except {code.reference(Miss)} as {error}:",
            f"    {missed} = {error}.args",
            *on_error,
            f"return {exits}.take(self, {code.reference(locals)}(), *{missed})",
        ]

    def body(self) -> list[Line]:
        positions = range(self.exits.start, len(self.order))
        return [line for position in positions for line in self.lines_at(position)]

    def lines_at(self, position: int) -> list[Line]:
        node = self.order[position]
        statements = [] if node in self.written else self._statements(node, position)
        if node.op == "output":
            return [(line, None) for line in statements]
        return [(line, node) for line in (*statements, *self.clear(self.dying[position]))]

    def clear(self, dead: Iterable[fx.Node]) -> list[str]:
        """The line that frees these values, if there are any."""
        variables = [self.code.variables[node] for node in dead]
        return [f"{' = '.join(variables)} = None"] if variables else []

    def _miss(self, condition: str, position: int) -> str:
        self.exits.add(position, list(self.open))
        return f"if {condition}: raise {self.code.reference(Miss)}({position})"

    # Taking over in mid-graph

    def _resume(self, resumption: Resumption) -> None:
        """Start at a later node, with the variables and open calls that the earlier ones left."""
        self.exits.start = resumption.start
        before, after = self.order[: resumption.start], self.order[resumption.start :]
        closed = {node.args[0] for node in before if special.target_in(node, special.CLOSERS)}
        for node in before:
            if special.target_in(node, special.OPENERS) and node not in closed:
                key = node_ids.id_of(node)
                if key not in resumption.given:
                    raise _not_kept(node)
                self.reopened[node] = key == resumption.point
                self.restoring.append(f"{self._claim_slot(node)} = {self.exits.carried}[{key}]")
        missing = set(before) - set(self.open)
        for node in after:
            for each in self._inputs(node):
                self._restore(each, missing, resumption.given)
        self.exits.alive = list(self.restored)  # the next graph must not compute these again

    def _inputs(self, node: fx.Node) -> list[fx.Node]:
        if node.target is guards.keep:
            return []
        if special.is_argument(node) and self.reopened.get(node.all_input_nodes[0]) is False:
            return special.nodes_in(special.given_argument(node))
        return node.all_input_nodes

    def _restore(
        self, node: fx.Node, missing: set[fx.Node], given: Collection[node_ids.NodeId]
    ) -> None:
        if node not in missing:
            return
        missing.remove(node)
        key = node_ids.id_of(node)
        if key in given:
            expression = f"{self.exits.carried}[{key}]"
        elif _can_be_repeated(node):
            for each in self._inputs(node):
                self._restore(each, missing, given)
            expression = self.expression(node)
        else:
            raise _not_kept(node)
        self.restoring.append(f"{self.code.variables[node]} = {expression}")
        self.restored.append(node)

    # One node

    def _statements(self, node: fx.Node, position: int) -> list[str]:
        code, target = self.code, node.target
        if node.op == "output":
            settings = [fact for facts in self.settings.values() for fact in facts]
            recheck = self._recheck(settings, self.known.assumptions.variables)
            return [*recheck, f"return {code.value(node.args[0])}"]
        if target is shims.enter:
            return self._enter(node, position)
        if target is modes.open_mode:
            return [f"{self._claim_slot(node)} = {code.function_call(node)}"]
        if special.target_in(node, special.CLOSERS) and node.args[0] in self.open:
            return self._close(node, position)
        if target is guards.keep:
            return []
        if target is guards.guard and not node.kwargs and isinstance(node.args[1], str):
            return [self._miss(f"not {code.value(node.args[0])}", position)]
        variable, hooks = code.variables[node], f"{self.hooked}[{position}]"
        lines = [] if node.op == "placeholder" else [f"{variable} = {self.expression(node)}"]
        if not (self.with_hooks and is_hookable(node)):
            return lines
        is_hooked = f"{position} in {self.hooked}"
        if node.op in ("placeholder", "get_attr"):
            return [*lines, f"if {is_hooked}: {variable} = {hooks}.after((), {variable})"]
        keywords = f", {code.value(node.kwargs)}" if node.kwargs else ""
        run = f"{hooks}(self, {code.value(node.args)}{keywords})"
        return [f"{variable} = {run} if {is_hooked} else {self.expression(node)}"]

    def expression(self, node: fx.Node) -> str:
        code, target = self.code, node.target
        if special.is_argument(node) and self.reopened.get(node.all_input_nodes[0]) is False:
            given, slot = code.value(special.given_argument(node)), code.value(node.args[0])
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
        entered = special.shim_path(node)
        if entered == "":  # the model calls itself
            return f"self.{special.ROOT_METHOD}.__self__"
        if entered is not None:
            return self._module(entered if self.is_view else target)
        path, _, name = target.rpartition(".")
        holder = find_module(self.owner, path) if path and self.owner is not None else None
        if holder is not None:
            module = self.parents.get(path) or self._module(path)
            usual = self.code.attribute(module, name)
            if not (self.is_hidden and _is_plain_parameter(holder, name)):
                return usual
            table = f"{module}.{PARAMETERS}"
            return f"({table}[{name!r}] if {name!r} in {table} else {usual})"
        written = "self"
        if self.is_view and _is_hidden_by_view(self.owner, target.partition(".")[0]):
            written = f"self.{special.ROOT_METHOD}.__self__"
        for each in target.split("."):
            written = self.code.attribute(written, each)
        return written

    def _module(self, path: str) -> str:
        above, _, name = path.rpartition(".")
        if not above:
            return f"{self.children}[{name!r}]"
        return f"{self.parents.get(above) or self._module(above)}.{CHILDREN}[{name!r}]"

    # Shims

    def free_slot(self) -> str:
        """The slot that the next call or region will get."""
        if len(self.open) == len(self.slots):
            self.slots.append(self.code.fresh(f"opened_{len(self.slots)}"))
        return next(each for each in self.slots if each not in self.open.values())

    def _claim_slot(self, node: fx.Node) -> str:
        self.open[node] = self.code.variables[node] = self.free_slot()
        return self.open[node]

    def _enter(self, node: fx.Node, position: int) -> list[str]:
        code, slot = self.code, self._claim_slot(node)
        module, path = code.value(node.args[0]), str(special.entered_path(node))
        if self.is_view:  # elsewhere the layers are not the children of the module that is entered
            self.parents[path] = module
        tests = [f"{module}.{table}" for table in nn_internals.HOOK_TABLES.values()]
        tests.append(f"{code.reference(nn_internals.has_global_hooks)}()")
        start = code.reference(shims.start)
        if self.with_hooks:
            tests.append(f"{position} in {self.hooked}")
            start = f"({self.hooked}[{position}].start if {tests[-1]} else {start})"
        hooked = [
            f"{slot} = {start}({code.listing(node.args)})",
            self._miss(f"{slot}.change", position),
            *self._recheck(self.settings[path]),
        ]
        if not is_plain_call(node):
            return hooked
        readers, idle = list(filter(special.is_argument, node.users)), []
        for reader in readers:
            key, variable = reader.args[1], code.variables[reader]
            table = "kwargs" if isinstance(key, str) else "args"
            hooked.append(f"{variable} = {slot}.{table}[{code.value(key)}]")
            idle.append(f"{variable} = {code.value(special.given_argument(reader))}")
        self.written.update(readers)
        lines = [f"if {' or '.join(tests)}:", *[f"    {line}" for line in hooked]]
        return [*lines, "else:", f"    {'; '.join(idle)}"] if idle else lines

    def _close(self, node: fx.Node, position: int) -> list[str]:
        code, opener = self.code, node.all_input_nodes[0]
        slot, variable = self.open[opener], code.variables[node]
        if node.target is not shims.leave:
            lines = [f"if {slot} is not None: {code.function_call(node)}; {slot} = None"]
        else:
            finish = code.reference(shims.finish)
            if self.with_hooks:
                is_hooked = f"{position} in {self.hooked}"
                finish = f"({self.hooked}[{position}].finish if {is_hooked} else {finish})"
            output, call = code.value(node.args[1]), f"{finish}({code.listing(node.args)})"
            lines = [f"{variable} = {output} if {slot} is None else {call}"]
            if len(node.args) > 2:  # the output has parts that the graph takes as fixed
                lines.append(self._miss(f"{slot} is not None and {slot}.change", position))
            lines.append(f"{slot} = None")
        del self.open[opener]
        self.parents.pop(str(special.entered_path(opener)), None)
        return lines

    def _recheck(self, facts: list[Fact], variables: tuple[GlobalFact, ...] = ()) -> list[str]:
        """Check again what a hook or a leaf may have changed since the entry check."""
        if not (facts or variables):
            return []
        return [f"{self.code.reference(FactCheck(facts, variables), 'settings')}.confirm(self)"]


def is_plain_call(enter: fx.Node) -> bool:
    """Whether code can do without this shim's ``Call`` while the module has no hooks."""
    return all(_reads_literal_argument(u) or u.target in special.CLOSERS for u in enter.users)


def _reads_literal_argument(node: Any) -> bool:
    if not special.is_argument(node) or not isinstance(node.args[1], int | str):
        return False
    return isinstance(node.args[0].args[1], tuple) and isinstance(node.args[0].args[2], dict)


def _is_plain_parameter(module: nn.Module, name: str) -> bool:
    """Whether reading it only leads, by way of a failed lookup, to the table of parameters."""
    cls = type(module)
    is_usual = cls.__getattr__ is nn.Module.__getattr__ and not hasattr(cls, name)
    return is_usual and name in nn_internals.parameter_table(module)


def _is_hidden_by_view(view: Any, name: str) -> bool:
    """Whether the traced module has a member of its own, such as ``recompile``, under this name."""
    is_shared = name in nn_internals.MODULE_STATE
    return (
        not is_shared and hasattr(type(view), name) and not hasattr(type(vars(view)[MODEL]), name)
    )


def _can_be_repeated(node: fx.Node) -> bool:
    if node.op == "placeholder" or special.target_in(node, special.OPENERS):
        return False
    is_read = node.op == "get_attr" or node.meta.get(special.PART) or special.is_argument(node)
    return is_read or isinstance(node.target, special.Constant) or not node_ids.id_of(node)


def _not_kept(node: fx.Node) -> TraceError:
    return TraceError(f"The other path needs the value of node {node.name!r}, which is gone.")
