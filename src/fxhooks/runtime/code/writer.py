"""Writes the ``forward`` of a traced graph.

Beyond what stock FX writes: the entry check, one ``try`` that ends open calls and modes, shims that
make no call while their module has no hooks, and module lookups that skip ``__getattr__``.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import fx

from fxhooks import torch_private
from fxhooks.errors import GuardError
from fxhooks.runtime import guards, modes, shims
from fxhooks.runtime import nodes as special
from fxhooks.runtime.assumptions.check import FactCheck
from fxhooks.runtime.assumptions.facts import Assumptions, Fact, GlobalFact
from fxhooks.runtime.assumptions.patterns import find_module
from fxhooks.runtime.code import leaf_calls
from fxhooks.runtime.code.expressions import Expressions
from fxhooks.runtime.code.signature import Convention
from fxhooks.runtime.entry import EntryCheck
from fxhooks.torch_private import CHILDREN

_GLOBAL_HOOKS = tuple(torch_private.GLOBAL_HOOK_TABLES.values())


def write_forward(
    nodes: list[fx.Node],
    assumptions: Assumptions,
    convention: Convention,
    transform: Callable[[list[str]], list[str]] | None,
) -> tuple[str, dict[str, object]]:
    """The source of ``forward``, and its globals."""
    writer = _Writer(nodes, assumptions)
    body = writer.body()
    if transform is not None:
        body = "".join(transform([f"{line}\n" for line in body])).splitlines()
    lines = [*writer.prologue(), *writer.protected(body or ["pass"])]
    source = "\n    ".join([f"def forward({writer.parameters(convention)}):", *lines])
    return f"{source}\n", writer.code.globals


def unwind(error: BaseException, *opened: shims.Call | modes.OpenMode | None) -> None:
    for each in opened:
        if each is not None:
            each.unwind(error)


class _Writer:
    def __init__(self, nodes: list[fx.Node], assumptions: Assumptions) -> None:
        self.nodes = nodes
        self.variables = assumptions.variables
        self.code = Expressions(nodes)
        self.inputs = [node for node in nodes if node.op == "placeholder"]
        check = EntryCheck(assumptions, [str(node.target) for node in self.inputs])
        self.entry = self.code.reference(check, "entry")
        self.children, self.call = self.code.fresh("children"), self.code.fresh("call")
        self.slots: list[str] = []  # a variable for each depth of open calls and modes
        self.open: dict[fx.Node, str] = {}
        self.parents: dict[str, str] = {}  # the variable of each module that is being run
        self.written: set[fx.Node] = set()
        self.settings: dict[str, list[Fact]] = defaultdict(list)
        for fact in assumptions.facts:
            if fact.is_setting:
                self.settings[fact.path].append(fact)

    def parameters(self, convention: Convention) -> str:
        written = ["self"]
        for node in self.inputs:
            if node.target in convention.keyword_only and not any("*" in w[0] for w in written):
                written.append("*")
            default = f"={self.code.value(node.args[0])}" if node.args else ""
            written.append(f"{node.target}{default}")
        return ", ".join(written)

    def prologue(self) -> list[str]:
        values = self.code.value(tuple(self.inputs))
        return [
            f"if not {self.entry}.holds(self, {values}):",
            f"    return {self.entry}.divert(self, {values})",
            f"{self.children} = self.{CHILDREN}",
            f"{self.call} = {self.code.reference(leaf_calls.caller)}()",
        ]

    def protected(self, body: list[str]) -> list[str]:
        if not self.slots:
            return body
        error = self.code.fresh("error")
        return [
            f"{' = '.join(self.slots)} = None",
            "try:",
            *[f"    {line}" for line in body],
            f"except {self.code.reference(BaseException)} as {error}:",
            f"    {self.code.reference(unwind)}({error}, {', '.join(reversed(self.slots))})",
            "    raise",
        ]

    def body(self) -> list[str]:
        dying = self._last_uses()
        lines = []
        for node in self.nodes:
            if node.op == "placeholder" or node in self.written:
                continue
            lines += self._statements(node)
            if node in dying and node.op != "output":
                dead = " = ".join([self.code.variables[each] for each in dying[node]])
                lines.append(f"{dead} = None")
        return lines

    def _last_uses(self) -> dict[fx.Node, list[fx.Node]]:
        """For each node, the values to free once it has run."""
        dying: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        seen: set[fx.Node] = set()
        for node in reversed(self.nodes):
            if node.target is guards.keep:
                continue
            inputs = node.all_input_nodes
            if node.target is shims.enter:
                inputs = [each for each in inputs if each is not node.args[0]]
                seen.add(node.args[0])  # type: ignore[arg-type]
            elif node not in seen and node.op != "placeholder" and node.target is not guards.guard:
                seen.add(node)
                if not special.target_in(node, (modes.open_mode, modes.close_mode, shims.abandon)):
                    dying[node].append(node)
            for each in inputs:
                if each not in seen:
                    seen.add(each)
                    if each.target is not shims.enter and each.target is not modes.open_mode:
                        dying[node].append(each)
        return dying

    def _statements(self, node: fx.Node) -> list[str]:
        code, target = self.code, node.target
        if node.op == "output":
            settings = [fact for facts in self.settings.values() for fact in facts]
            return [*self._recheck(settings, self.variables), f"return {code.value(node.args[0])}"]
        if target is shims.enter:
            return self._enter(node)
        if target is modes.open_mode:
            return [f"{self._claim_slot(node)} = {code.function_call(node)}"]
        if special.target_in(node, special.CLOSERS) and node.args[0] in self.open:
            return self._close(node)
        if target is guards.keep:
            return []
        if target is guards.guard and not node.kwargs:
            condition, message = map(code.value, node.args)
            return [f"if not {condition}: raise {code.reference(GuardError)}({message})"]
        return [f"{code.variables[node]} = {self._expression(node)}"]

    def _expression(self, node: fx.Node) -> str:
        code, target = self.code, node.target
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
        if any(user.target is shims.enter and user.args[0] is node for user in node.users):
            return self._module(target)
        path, _, name = target.rpartition(".")
        owner = node.graph.owning_module
        if path and owner is not None and find_module(owner, path) is not None:
            return self.code.attribute(self._module(path), name)
        written = "self"
        for each in target.split("."):
            written = self.code.attribute(written, each)
        return written

    def _module(self, path: str) -> str:
        above, _, name = path.rpartition(".")
        if not above:
            return f"{self.children}[{name!r}]"
        return f"{self.parents.get(above) or self._module(above)}.{CHILDREN}[{name!r}]"

    def _claim_slot(self, node: fx.Node) -> str:
        slot = next((each for each in self.slots if each not in self.open.values()), None)
        if slot is None:
            slot = self.code.fresh(f"opened_{len(self.slots)}")
            self.slots.append(slot)
        self.open[node] = self.code.variables[node] = slot
        return slot

    def _enter(self, node: Any) -> list[str]:
        code = self.code
        slot, module, path = (
            self._claim_slot(node),
            code.value(node.args[0]),
            special.entered_path(node),
        )
        self.parents[str(path)] = module
        hooked = [f"{slot} = {code.function_call(node)}", *self._recheck(self.settings[str(path)])]
        readers = [user for user in node.users if user.target not in special.CLOSERS]
        if not all(map(_reads_literal_argument, readers)):
            return hooked
        idle = []
        for reader in readers:
            key, variable = reader.args[1], code.variables[reader]
            given = special.given_argument(reader)
            hooked.append(
                f"{variable} = {slot}.{'kwargs' if isinstance(key, str) else 'args'}[{key!r}]"
            )
            idle.append(f"{variable} = {code.value(given)}")
        self.written.update(readers)
        tables = [f"{module}.{table}" for table in torch_private.HOOK_TABLES.values()]
        tables.append(f"{code.reference(any)}({code.reference(_GLOBAL_HOOKS, 'global_hooks')})")
        lines = [f"if {' or '.join(tables)}:", f"    {'; '.join(hooked)}"]
        return [*lines, "else:", f"    {'; '.join(idle)}"] if idle else lines

    def _close(self, node: Any) -> list[str]:
        call = self.code.function_call(node)
        slot = self.open.pop(node.args[0])
        self.parents.pop(str(special.entered_path(node.args[0])), None)
        if node.target is not shims.leave:
            return [f"if {slot} is not None: {call}; {slot} = None"]
        variable, output = self.code.variables[node], self.code.value(node.args[1])
        return [f"{variable} = {output} if {slot} is None else {call}; {slot} = None"]

    def _recheck(self, facts: list[Fact], variables: tuple[GlobalFact, ...] = ()) -> list[str]:
        """Check again what a hook or a leaf may have changed since the entry check."""
        if not (facts or variables):
            return []
        return [f"{self.code.reference(FactCheck(facts, variables), 'settings')}.confirm(self)"]


def _reads_literal_argument(node: Any) -> bool:
    if not special.is_argument(node) or not isinstance(node.args[1], int | str):
        return False
    return isinstance(node.args[0].args[1], tuple) and isinstance(node.args[0].args[2], dict)
