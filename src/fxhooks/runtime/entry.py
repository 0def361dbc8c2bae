"""The entry check: whether a graph applies to this call, asked before its first node."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx, nn

from fxhooks.errors import GuardError, describe_path
from fxhooks.nesting import leaves
from fxhooks.runtime import retracing
from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.assumptions.facts import Assumptions, Fact, GlobalFact, describe_argument
from fxhooks.runtime.assumptions.snapshot import Snapshot
from fxhooks.runtime.fallback import MODEL


class FactCheck:
    """Some facts about a model, checked in full only when something has moved."""

    def __init__(self, facts: Iterable[Fact], variables: tuple[GlobalFact, ...] = ()) -> None:
        self.facts = list(facts)
        self.variables = variables
        self.snapshot: Snapshot | None = None

    def first_broken(self, gm: nn.Module) -> str | None:
        """The first fact that does not hold, in words."""
        model = gm.__dict__.get(MODEL)
        root = gm if model is None else model
        # Dynamo must see each fact being read, to compile again when one changes.
        compiling, snapshot = torch.compiler.is_compiling(), self.snapshot
        if not compiling and snapshot is not None and snapshot.holds(root, model):
            return None
        facts = self.facts if model is not None else [f for f in self.facts if _is_copied(f, root)]
        for fact in facts:
            owner = patterns.find_module(root, fact.path)
            if owner is None:
                return f"{describe_path(fact.path)} exists"
            if not fact.holds(owner, model):
                return str(fact)
        for variable in self.variables:
            if not variable.holds():
                return str(variable)
        if not compiling:
            self.snapshot = Snapshot(root, facts, self.variables)
        return None

    def confirm(self, gm: nn.Module) -> None:
        """Raise if code that the graph cannot see, such as a hook, has broken a fact."""
        broken = self.first_broken(gm)
        if broken is not None:
            raise GuardError(
                f"The graph assumes that {broken}, but a hook or a leaf changed that during the "
                "call. Keep the module that reads it whole, with leaf_modules=."
            )


def _is_copied(fact: Fact, gm: nn.Module) -> bool:
    """In a plain GraphModule that a pass made, the root and bare containers are not the model's."""
    is_real = type(patterns.find_module(gm, fact.path)) not in (type(None), nn.Module)
    return is_real and bool(fact.path or fact.name == "training")


class EntryCheck:
    """The assumptions of one generated ``forward``, whose parameters are ``names``."""

    def __init__(self, assumptions: Assumptions, names: list[str]) -> None:
        self.assumptions = assumptions
        self.names = names
        self.arguments = [assumptions.arguments.get(name, patterns.ANYTHING) for name in names]
        self.state = FactCheck(assumptions.facts, assumptions.variables)

    def holds(self, gm: nn.Module, values: tuple[Any, ...]) -> bool:
        return self.broken_argument(values) is None and self.broken_fact(gm) is None

    def broken_argument(self, values: Iterable[Any]) -> str | None:
        for name, pattern, value in zip(self.names, self.arguments, values, strict=False):
            if not patterns.matches(pattern, value, None):
                return describe_argument(name, pattern)
        return None

    def broken_fact(self, gm: nn.Module) -> str | None:
        """The first assumption about the model or its surroundings that fails, in words."""
        for ambient in self.assumptions.ambient:
            if not ambient.holds():
                return str(ambient)
        return self.state.first_broken(gm)

    def divert(self, gm: Any, values: tuple[Any, ...]) -> Any:
        """Serve a call for which ``holds`` was false."""
        proxy = next((each for _, each in leaves(values) if isinstance(each, fx.Proxy)), None)
        if proxy is not None and self.broken_fact(gm) is None:
            return retracing.replay(gm, gm.graph, self.assumptions, proxy.tracer, values)
        cause = self.broken_fact(gm) or self.broken_argument(values) or "nothing changes"
        if MODEL not in gm.__dict__:
            raise stale_graph(cause)
        return gm.serve_without_graph(self, cause, values)

    def require(self, gm: nn.Module, values: Iterable[Any]) -> None:
        cause = self.broken_argument(values) or self.broken_fact(gm)
        if cause is not None:
            raise stale_graph(cause)


def stale_graph(cause: str) -> GuardError:
    return GuardError(
        f"This graph was traced on the assumption that {cause}. That does not hold, and the "
        "model's own forward cannot stand in for the graph here. Trace the model again as it is "
        "now, with example inputs like these."
    )
