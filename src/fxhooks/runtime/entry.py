"""The entry check: whether a graph applies to this call, asked before its first node."""

from collections.abc import Callable, Iterable

from torch import fx, nn

from fxhooks.errors import GuardError
from fxhooks.nesting import leaves
from fxhooks.runtime import retracing
from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.assumptions.check import FactCheck
from fxhooks.runtime.assumptions.facts import Assumptions, describe_argument

Values = tuple[object, ...]  # one for each parameter of a generated forward


class EntryCheck:
    """The assumptions of one generated ``forward``, whose parameters are ``names``."""

    def __init__(self, assumptions: Assumptions, names: list[str]) -> None:
        self.assumptions = assumptions
        self.names = names
        self.arguments = [assumptions.arguments.get(name, patterns.ANYTHING) for name in names]
        self.state = FactCheck(assumptions.facts, assumptions.variables)
        # What answers the calls that fail the check. A plain GraphModule has nothing.
        self.serve: Callable[[nn.Module, str, Values], object] | None = None

    def holds(self, gm: nn.Module, values: Values) -> bool:
        return self.broken_argument(values) is None and self.broken_fact(gm) is None

    def broken_argument(self, values: Iterable[object]) -> str | None:
        for name, pattern, value in zip(self.names, self.arguments, values, strict=False):
            if not pattern.matches(value, None):
                return describe_argument(name, pattern)
        return None

    def broken_fact(self, gm: nn.Module) -> str | None:
        """The first assumption about the model or its surroundings that fails, in words."""
        for ambient in self.assumptions.ambient:
            if not ambient.holds():
                return str(ambient)
        return self.state.first_broken(gm)

    def divert(self, gm: fx.GraphModule, values: Values) -> object:
        """Serve a call for which ``holds`` was false."""
        proxy = next((each for _, each in leaves(values) if isinstance(each, fx.Proxy)), None)
        if proxy is not None and self.broken_fact(gm) is None:
            return retracing.replay(gm, gm.graph, self.assumptions, proxy.tracer, values)
        cause = self.broken_fact(gm) or self.broken_argument(values) or "nothing changes"
        if self.serve is None:
            raise stale_graph(cause)
        return self.serve(gm, cause, values)

    def require(self, gm: nn.Module, values: Iterable[object]) -> None:
        cause = self.broken_argument(values) or self.broken_fact(gm)
        if cause is not None:
            raise stale_graph(cause)


def stale_graph(cause: str) -> GuardError:
    return GuardError(
        f"This graph was traced on the assumption that {cause}. That does not hold, and the "
        "model's own forward cannot stand in for the graph here. Trace the model again as it is "
        "now, with example inputs like these."
    )
