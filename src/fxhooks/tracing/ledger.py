"""What a trace has assumed so far, and what it has kept whole."""

from collections.abc import Hashable

from fxhooks.assumptions import facts
from fxhooks.assumptions.facts import AmbientFact, Assumptions, Fact, GlobalFact
from fxhooks.ir.provenance import Attribute
from fxhooks.objects.patterns import TENSOR, OfType, Pattern
from fxhooks.tracing.journal import Journal


class Ledger:
    """Collects the assumptions that become the entry check, and the reasons that ``explain`` gives.

    Every entry is written through the journal, so code that is rolled back and kept whole leaves
    no assumption behind. Where two entries are about one thing the first stands, since it describes
    the state at the start of the call.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._arguments: dict[str, Pattern] = {}
        self._facts: dict[Hashable, Fact] = {}
        self._variables: dict[Hashable, GlobalFact] = {}
        self._ambient: dict[Hashable, AmbientFact] = {}
        self._weights: dict[Attribute, int] = {}  # the id of each weight given with no proxy
        self.leaves: dict[str, str] = {}
        self.functions: dict[str, str] = {}
        self.written: dict[Attribute, bool] = {}
        # Example inputs might have led to another graph. A rollback does not take this back.
        self.has_guessed = False

    def start_again(self) -> None:
        """Forget all assumptions at a continuation's branch: the code before it has already run."""
        for table in (self._arguments, self._facts, self._variables, self._ambient, self._weights):
            table.clear()

    def has_assumed(self, attribute: Attribute) -> bool:
        return (*attribute, None) in self._facts

    def assume_argument(self, name: str, pattern: Pattern) -> None:
        is_weaker = pattern == TENSOR and isinstance(self._arguments.get(name), OfType)
        if not is_weaker:
            self._journal.set(self._arguments, name, pattern)

    def assume(self, path: str, name: str, pattern: Pattern, variant: Hashable = None) -> None:
        """Note a fact about a module. Only the first counts for each name and ``variant``."""
        if (path, name, variant) not in self._facts:
            self._journal.set(self._facts, (path, name, variant), Fact(path, name, pattern))

    def assume_variable(self, fact: GlobalFact) -> None:
        subject = getattr(fact.namespace, "subject", fact.namespace)
        if isinstance(fact.namespace, facts.ResultOf):
            owner: Hashable = id(subject), repr(fact.namespace[1:3])
        else:
            owner = id(subject)
        self._journal.set_default(self._variables, (owner, fact.name, type(fact.pattern)), fact)

    def assume_ambient(self, fact: AmbientFact) -> None:
        self._journal.set_default(self._ambient, (fact.query, fact.args), fact)

    def assume_identity(self, attribute: Attribute, weight: object) -> None:
        """Assume which weights are tied to this one, as the model's code can test it with `is`."""
        self._journal.set_default(self._weights, attribute, id(weight))

    def assume_no_global_hooks(self) -> None:
        self.assume_ambient(AmbientFact(facts.UNHOOKED, (), False))

    def note_leaf(self, path: str, reason: str) -> None:
        self._journal.set_default(self.leaves, path, reason)

    def note_function(self, name: str, reason: str) -> None:
        self._journal.set_default(self.functions, name, reason)

    def note_write(self, attribute: Attribute) -> None:
        self._journal.set_default(self.written, attribute, True)

    def assumptions(self) -> Assumptions:
        return Assumptions(
            self._arguments,
            (*self._facts.values(), *self._ties()),
            tuple(self._ambient.values()),
            tuple(self._variables.values()),
        )

    def _ties(self) -> list[Fact]:
        groups: dict[int, list[Attribute]] = {}
        for attribute, identity in self._weights.items():
            groups.setdefault(identity, []).append(attribute)
        pattern = facts.Tied(tuple(map(tuple, groups.values())))
        return [Fact("", facts.TIES, pattern)] if len(self._weights) > 1 else []
