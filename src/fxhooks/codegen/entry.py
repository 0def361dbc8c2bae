"""The entry check: whether a graph applies to this call, asked before its first node."""

from collections.abc import Callable, Iterable

from torch import fx, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from fxhooks.assumptions.check import FactCheck
from fxhooks.assumptions.facts import Assumptions, describe_argument
from fxhooks.codegen import retracing
from fxhooks.compat import compilers
from fxhooks.errors import GuardError
from fxhooks.objects import patterns

Values = tuple[object, ...]  # one for each parameter of a generated forward


class EntryCheck:
    """The assumptions of one generated ``forward``, whose parameters are ``names``.

    Generated code asks ``admits`` first, and hands the call to ``divert`` if the answer is no.
    Nothing of the model has run by then, so any other graph can serve the call.

    Attributes:
        arguments: the pattern that each parameter's value must match.
        state: checks the facts about the model, and the global variables that the trace read.
        serve: a traced module's way to answer a diverted call. A plain GraphModule has none.
        is_open: false while the traced module must see every call, as when it has node hooks.
        is_closed_to_compilers: the graph has branches on data that the model spares a compiler.
    """

    def __init__(self, assumptions: Assumptions, names: list[str]) -> None:
        self.assumptions = assumptions
        self.names = names
        self.arguments = [assumptions.arguments.get(name, patterns.ANYTHING) for name in names]
        self.state = FactCheck(assumptions.facts, assumptions.variables)
        self.serve: Callable[[nn.Module, Values], object] | None = None
        self.is_open = True
        self.is_closed_to_compilers = False

    def admits(self, gm: nn.Module, values: Values) -> bool:
        """Whether the ``forward`` that this check belongs to may run its own graph."""
        if is_dynamo_compiling():
            compilers.guard_hook_tables()
        if self.is_closed_to_compilers and is_compiling():
            return False
        return self.is_open and self.holds(gm, values)

    def holds(self, gm: nn.Module, values: Values) -> bool:
        """Whether the graph computes what the model would, as far as can be known beforehand."""
        for index, pattern in enumerate(self.arguments):
            if not pattern.matches(values[index], None):
                return False
        return self.broken_fact(gm) is None

    def broken_argument(self, values: Iterable[object]) -> str | None:
        for name, pattern, value in zip(self.names, self.arguments, values, strict=False):
            if not pattern.matches(value, None):
                return describe_argument(name, pattern)
        return None

    def broken_fact(self, gm: nn.Module) -> str | None:
        """The first assumption about the model or its surroundings that fails, in words."""
        for ambient in self.assumptions.ambient:
            if not ambient.holds():
                return ambient.__str__()  # PyTorch 2.9's Dynamo has no str() of a named tuple
        return self.state.first_broken(gm)

    def divert(self, gm: fx.GraphModule, values: Values) -> object:
        """Serve a call that was not admitted."""
        if self.serve is not None:
            return self.serve(gm, values)
        cause = self.broken_fact(gm)
        if cause is None and retracing.has_proxies(values):
            return retracing.replay(gm, gm.graph, self.assumptions, values)
        raise stale_graph(cause or self.broken_argument(values) or "nothing changes")

    def require(self, gm: nn.Module, values: Iterable[object]) -> None:
        """Raise unless the assumptions hold, for a caller that interprets the graph's nodes."""
        cause = self.broken_argument(values) or self.broken_fact(gm)
        if cause is not None:
            raise stale_graph(cause)


def stale_graph(cause: str, advice: str | None = None) -> GuardError:
    advice = advice or "Trace the model again as it is now, with example inputs like these."
    return GuardError(
        f"This graph was traced on the assumption that {cause}. That does not hold, and the "
        f"model's own forward cannot stand in for the graph here. {advice}"
    )
