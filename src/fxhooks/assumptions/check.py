"""Checking facts about a model, in full only when something has moved."""

from collections.abc import Iterable

import torch
from torch import nn

from fxhooks.assumptions.facts import MODEL as MODEL
from fxhooks.assumptions.facts import Fact, GlobalFact
from fxhooks.assumptions.snapshot import Snapshot
from fxhooks.errors import GuardError, describe_path
from fxhooks.objects.patterns import find_module

# In a plain GraphModule's __dict__: its children, with the real modules in place of stand-ins
ORIGINALS = "_fxhooks_originals"


class FactCheck:
    """Checks facts about a model, and about variables outside it.

    A full check reads each fact in Python. After one has passed, a ``Snapshot`` remembers the
    very objects that it found, and later calls only compare identities. Inside a compiler each
    check is full: Dynamo must see each fact being read, to compile again when one changes.

    Attributes:
        last_broken: the fact that failed last. While another graph serves the calls, the same
            fact fails at each of them, so it is tried first.
    """

    def __init__(self, facts: Iterable[Fact], variables: Iterable[GlobalFact] = ()) -> None:
        self.facts, self.variables = list(facts), list(variables)
        self.snapshot: Snapshot | None = None
        self.last_broken: list[Fact] = []

    def first_broken(self, gm: nn.Module) -> str | None:
        """The first fact that does not hold, in words. ``gm`` may be a plain GraphModule."""
        root = model = gm.__dict__.get(MODEL)
        if root is None:
            root = gm.__dict__.get(ORIGINALS, gm)
            if root.training != gm.training:
                root.training = gm.training
        is_compiling, snapshot = torch.compiler.is_compiling(), self.snapshot
        if not is_compiling:
            if broken := self._check(self.last_broken, [], root, model):
                return broken
            self.last_broken = []
            if snapshot is not None and snapshot.is_current(root):
                return self._check(snapshot.facts, snapshot.variables, root, model)
        facts = self.facts if root is model else [f for f in self.facts if _is_copied(f, root)]
        broken = self._check(facts, self.variables, root, model)
        if broken is None and not is_compiling:
            self.snapshot = Snapshot(root, facts, self.variables)
        return broken

    def _check(
        self, facts: list[Fact], others: list[GlobalFact], root: nn.Module, model: nn.Module | None
    ) -> str | None:
        # PyTorch 2.9's Dynamo cannot follow str() of a named tuple.
        for fact in facts:
            owner = find_module(root, fact.path)
            if owner is None:
                return f"{describe_path(fact.path)} exists"
            if not fact.holds(owner, model):
                if not torch.compiler.is_compiling():
                    self.last_broken = [fact]
                return fact.__str__()
        for variable in others:
            if not variable.holds():
                return variable.__str__()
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
    """Whether a fact can be checked on a plain GraphModule that a pass has made.

    Its root and its bare containers are FX's own, and lack the attributes of the model's.
    """
    if not fact.path:
        return fact.name == "training"
    return type(find_module(gm, fact.path)) not in (type(None), nn.Module)
