"""The entry check: whether a graph applies to this call, asked before its first node."""

import weakref
from collections.abc import Iterable

from torch import fx, nn
from torch.compiler import is_dynamo_compiling

from fxhooks.assumptions.check import FactCheck
from fxhooks.assumptions.facts import Assumptions, describe_argument
from fxhooks.codegen import retracing
from fxhooks.compat import compilers
from fxhooks.errors import GuardError
from fxhooks.objects import patterns

Values = tuple[object, ...]  # one for each parameter of a generated forward

TRACE_AGAIN = "Trace the model again as it is now, with example inputs like these."
_NO_MODEL = nn.Module()


class EntryCheck:
    """The assumptions of one graph, whose parameters are ``names``.

    Nothing of the model has run when they are checked, so any other graph can serve the call.

    Attributes:
        arguments: the pattern that each parameter's value must match.
        state: checks the facts about the model, and the user's own global variables.
        steady: checks the functions, the classes and the variables of libraries.
    """

    def __init__(self, assumptions: Assumptions, names: list[str]) -> None:
        self.assumptions, self.names = assumptions, names
        self.arguments = [assumptions.arguments.get(name, patterns.ANYTHING) for name in names]
        self.state = FactCheck(assumptions.facts, assumptions.own_variables)
        self.steady = FactCheck([], [each for each in assumptions.variables if each.is_steady])
        # Dynamo runs this for real, which older releases only do for a function with no arguments.
        steady = weakref.ref(self.steady)
        self._ask_for_dynamo = compilers.constant_for_dynamo(lambda: _check_and_guard(steady))

    def holds(self, gm: nn.Module, values: Values) -> bool:
        """Whether the graph computes what the model would, as far as can be known beforehand."""
        if is_dynamo_compiling():
            compilers.guard_hook_tables()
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
        if (broken := self.state.first_broken(gm)) is not None:  # nor bool() of such a string
            return broken
        is_dynamo = is_dynamo_compiling()
        return self._ask_for_dynamo() if is_dynamo else self.steady.first_broken(_NO_MODEL)

    def divert(self, gm: fx.GraphModule, values: Values) -> object:
        """Answer a call that fails the check, in a plain GraphModule, which has no other graph."""
        cause = self.broken_fact(gm)
        if cause is None and retracing.has_proxies(values):
            return retracing.replay(gm, gm.graph, self.assumptions, values)
        raise stale_graph(cause or self.broken_argument(values) or "nothing changes")

    def require(self, gm: nn.Module, values: Iterable[object]) -> None:
        """Raise unless the assumptions hold, for a caller that interprets the graph's nodes."""
        cause = self.broken_argument(values) or self.broken_fact(gm)
        if cause is not None:
            raise stale_graph(cause)


def _check_and_guard(steady: "weakref.ref[FactCheck]") -> str | None:
    """Check the steady variables for Dynamo, which cannot trace those reads.

    Dynamo takes the answer as a constant, so this adds a guard that recompiles if it changes.
    """

    def ask() -> str | None:
        return check.first_broken(_NO_MODEL) if (check := steady()) else "its graph still exists"

    answer = ask()
    compilers.compile_again_unless(lambda: ask() == answer)
    return answer


def stale_graph(cause: str, advice: str | None = None) -> GuardError:
    return GuardError(
        f"This graph was traced on the assumption that {cause}. That does not hold, and the "
        f"model's own forward cannot stand in for the graph here. {advice or TRACE_AGAIN}"
    )
