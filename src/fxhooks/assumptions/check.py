"""Checking facts about a model, in full only when something has moved."""

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import nn

from fxhooks.assumptions.facts import MODEL as MODEL
from fxhooks.assumptions.facts import Fact, GlobalFact
from fxhooks.assumptions.snapshot import Snapshot
from fxhooks.compat import compilers
from fxhooks.compat.dynamo_guards import compile_again_unless
from fxhooks.errors import GuardError, describe_path
from fxhooks.objects import patterns

# In a plain GraphModule's __dict__: its children, with the real modules in place of stand-ins
ORIGINALS = "_fxhooks_originals"
_NO_MODEL = nn.Module()


class FactCheck:
    """Checks one graph's facts about its model, and about the variables outside the model.

    A full check reads each fact in Python. After one has passed, a ``Snapshot`` remembers the
    very objects that it found, and later calls only compare identities.

    Attributes:
        variables: the user's own globals. A hook may change one, so ``confirm`` checks them too.
        steady: functions, classes and the variables of libraries, which are checked on entry only.
        last_broken: the fact that failed last, with its words. It is tried first.
    """

    def __init__(self, facts: Iterable[Fact], variables: tuple[GlobalFact, ...] = ()) -> None:
        self.facts = list(facts)
        self.variables = tuple(each for each in variables if not each.is_steady)
        self.steady = tuple(each for each in variables if each.is_steady)
        self.steady_snapshot: Snapshot | None = None
        self.snapshot: Snapshot | None = None
        self.last_broken: tuple[Fact, str] | None = None
        # Dynamo runs this for real, which older releases only do for a function with no arguments.
        held = weakref.ref(self)
        self._ask_steady = compilers.constant_for_dynamo(lambda: _first_unsteady(held))

    def first_broken(self, gm: nn.Module) -> str | None:
        """The first fact that does not hold, in words."""
        broken = self._first_broken(gm)
        return self._ask_steady() if broken is None and self.steady else broken

    def _first_broken(self, gm: nn.Module) -> str | None:
        model = gm.__dict__.get(MODEL)
        root = _originals(gm) if model is None else model
        # Dynamo must see each fact being read, to compile again when one changes.
        compiling, snapshot = torch.compiler.is_compiling(), self.snapshot
        # While another graph serves the calls, the same fact fails at each of them.
        if not compiling and self.last_broken and _is_broken(self.last_broken[0], root, model):
            return self.last_broken[1]
        if not compiling and snapshot is not None and snapshot.holds(root, model):
            return None
        facts = self.facts if model is not None else [f for f in self.facts if _is_copied(f, root)]
        for fact in facts:
            owner = patterns.find_module(root, fact.path)
            if owner is None:
                return f"{describe_path(fact.path)} exists"
            if not fact.holds(owner, model):
                if not compiling:
                    self.last_broken = fact, fact.__str__()
                return fact.__str__()
        for variable in self.variables:
            if not variable.holds():
                return variable.__str__()  # an older Dynamo cannot follow str() here
        if not compiling:
            self.snapshot = Snapshot(root, facts, self.variables)
        return None

    def confirm(self, gm: nn.Module) -> None:
        """Raise if code that the graph cannot see, such as a hook, has broken a fact."""
        broken = self._first_broken(gm)
        if broken is not None:
            raise GuardError(
                f"The graph assumes that {broken}, but a hook or a leaf changed that during the "
                "call. Keep the module that reads it whole, with leaf_modules=."
            )


def _first_unsteady(held: Callable[[], FactCheck | None]) -> str | None:
    """The first of the ``steady`` variables that has changed, in words.

    Dynamo cannot follow these reads, so it keeps the answer, behind a guard that asks again.
    """
    answer = _check_steady(held())
    compile_again_unless(lambda: _check_steady(held()) == answer)
    return answer


def _check_steady(check: FactCheck | None) -> str | None:
    if check is None:
        return "its graph still exists"
    if check.steady_snapshot is not None and check.steady_snapshot.holds(_NO_MODEL, None):
        return None
    for variable in check.steady:
        if not variable.holds():
            return str(variable)
    check.steady_snapshot = Snapshot(_NO_MODEL, [], check.steady)
    return None


def _originals(gm: nn.Module) -> nn.Module:
    tree = gm.__dict__.get(ORIGINALS, gm)
    if tree.training != gm.training:
        tree.training = gm.training
    return tree


def _is_broken(fact: Fact, root: nn.Module, model: nn.Module | None) -> bool:
    owner = patterns.find_module(root, fact.path)
    return owner is not None and not fact.holds(owner, model)


def _is_copied(fact: Fact, gm: nn.Module) -> bool:
    """Whether a fact can be checked on a plain GraphModule that a pass has made.

    Its root and its bare containers are FX's own, and lack the attributes of the model's.
    """
    if not fact.path:
        return fact.name == "training"
    return type(patterns.find_module(gm, fact.path)) not in (type(None), nn.Module)
