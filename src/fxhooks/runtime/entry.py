"""The entry check: whether a graph applies to this call, asked before its first node."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx, nn

from fxhooks.errors import GuardError, describe_path
from fxhooks.nesting import leaves
from fxhooks.runtime import patterns, retracing
from fxhooks.runtime.assumptions import Assumptions, Fact, describe_argument
from fxhooks.runtime.fallback import MODEL
from fxhooks.runtime.snapshot import Snapshot


class EntryCheck:
    """The assumptions of one generated ``forward``, whose parameters are ``names``."""

    def __init__(self, assumptions: Assumptions, names: list[str]) -> None:
        self.assumptions = assumptions
        self.names = names
        self.arguments = [assumptions.arguments.get(name, patterns.ANYTHING) for name in names]
        self.snapshot: Snapshot | None = None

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
        return self._broken_state(gm)

    def _broken_state(self, gm: nn.Module) -> str | None:
        model = gm.__dict__.get(MODEL)
        root = gm if model is None else model
        # Dynamo must see each fact being read, to compile again when one changes.
        compiling = torch.compiler.is_compiling()
        if not compiling and self._is_unchanged(root, model):
            return None
        facts = self._applicable(root, model, self.assumptions.facts)
        broken = _first_broken(root, model, facts)
        for variable in self.assumptions.variables:
            if broken is None and not variable.holds():
                broken = str(variable)
        if broken is None and not compiling:
            self.snapshot = Snapshot(root, facts, self.assumptions.variables)
        return broken

    def _is_unchanged(self, root: nn.Module, model: nn.Module | None) -> bool:
        snapshot = self.snapshot
        return (
            snapshot is not None
            and snapshot.root is root
            and snapshot.is_current()
            and all(fact.holds(owner, model) for fact, owner in snapshot.unpinned)
            and all(variable.holds() for variable in snapshot.unpinned_variables)
        )

    @staticmethod
    def _applicable(root: nn.Module, model: nn.Module | None, facts: Iterable[Fact]) -> list[Fact]:
        if model is not None:
            return list(facts)
        # A pass made a plain GraphModule: its root and its bare containers are not the model's.
        return [
            fact
            for fact in facts
            if type(patterns.find_module(root, fact.path)) not in (type(None), nn.Module)
            and (fact.path or fact.name == "training")
        ]

    def recheck(self, gm: nn.Module, facts: tuple[Fact, ...]) -> None:
        """Raise if code that the graph cannot see, such as a hook, has broken one of ``facts``."""
        model = gm.__dict__.get(MODEL)
        root = gm if model is None else model
        is_long = len(facts) > 8 and not torch.compiler.is_compiling()
        if is_long and self._is_unchanged(root, model):
            return
        broken = _first_broken(root, model, self._applicable(root, model, facts))
        if broken is not None:
            raise GuardError(
                f"The graph assumes that {broken}, but a hook or a leaf changed that during the "
                "call. Keep the module that reads it whole, with leaf_modules=."
            )

    def divert(self, gm: Any, values: tuple[Any, ...]) -> Any:
        """Serve a call for which ``holds`` was false."""
        proxy = next((each for _, each in leaves(values) if isinstance(each, fx.Proxy)), None)
        if proxy is not None:
            graph = gm.graph
            self.require(gm, ())
            return retracing.replay(gm, graph, self.assumptions, proxy.tracer, values)
        cause = self.broken_argument(values) or self.broken_fact(gm) or "nothing changes"
        if MODEL not in gm.__dict__:
            raise stale_graph(cause)
        return gm.serve_without_graph(self, cause, values)

    def require(self, gm: nn.Module, values: Iterable[Any]) -> None:
        cause = self.broken_argument(values) or self.broken_fact(gm)
        if cause is not None:
            raise stale_graph(cause)


def _first_broken(root: nn.Module, model: nn.Module | None, facts: list[Fact]) -> str | None:
    for fact in facts:
        owner = patterns.find_module(root, fact.path)
        if owner is None:
            return f"{describe_path(fact.path)} exists"
        if not fact.holds(owner, model):
            return str(fact)
    return None


def stale_graph(cause: str) -> GuardError:
    return GuardError(
        f"This graph was traced on the assumption that {cause}. That does not hold, and the "
        "model's own forward cannot stand in for the graph here. Trace the model again as it is "
        "now, with example inputs like these."
    )
