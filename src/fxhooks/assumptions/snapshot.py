"""A quick proof that nothing has moved since a model's facts were last checked in full."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import chain
from operator import is_
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from fxhooks.assumptions import facts
from fxhooks.assumptions.facts import AttributesOf, Fact, GlobalFact
from fxhooks.compat import nn_internals
from fxhooks.compat.nn_internals import CHILDREN, HOOK_TABLES, MEMBER_TABLES
from fxhooks.objects import patterns
from fxhooks.objects.patterns import MISSING
from fxhooks.objects.structures import contents, slots

# The fields of a module's hook bookkeeping that affect no call while it has no hooks
_IDLE_STATE = frozenset(nn_internals.HOOK_STATE) - set(HOOK_TABLES.values())


class Snapshot:
    """A cache of one successful check: the reads that the facts depend on, and what each gave.

    To *pin* a fact is to note those reads. For "``gain`` of module ``block`` is 2.0" they are::

        dict.get(vars(root), "_modules")        # the same table of children
        dict.get(root._modules, "block")        # the same block
        type(block)                             # of the same class
        dict.get(vars(block), "gain")           # the same float

    While each read gives the very same object, the fact still holds. All the reads by one function
    are one ``map``, which runs in C at a small part of the cost of checking each fact. If
    ``is_current`` is false, the facts may still hold, and need a full check.

    Attributes:
        facts: the facts that cannot be pinned, and are checked at each call. Among them are
            those that would need a reference to a tensor, which a snapshot never holds.
        variables: the variables outside the model that cannot be pinned.
    """

    def __init__(self, root: nn.Module, known: list[Fact], variables: list[GlobalFact]) -> None:
        self.root = root
        self._has_model = bool(known)
        self._owners = {"": root}
        self._reads: dict[Callable[..., object], dict[object, tuple]] = defaultdict(dict)
        self._sized: dict[int, Any] = {}  # containers that must keep their length
        self._ordered: dict[int, Iterable[Any]] = {}  # views of those that must keep their elements
        self._pin(type, root)
        self.facts = [each for each in known if not self._pin_fact(each, self._owner(each.path))]
        self.variables = [each for each in variables if not self._pin_variable(each)]

        self._results = []
        for read, rows in self._reads.items():
            columns = list(zip(*rows.values(), strict=True))
            self._results.append((read, columns, list(map(read, *columns))))
        self._lengths = list(map(len, self._sized.values()))
        self._views = list(chain(*self._ordered.values()))
        self._elements = list(chain(*self._views))

    def is_current(self, root: nn.Module) -> bool:
        if root is not self.root or list(map(len, self._sized.values())) != self._lengths:
            return False
        for read, columns, results in self._results:
            if not all(map(is_, map(read, *columns), results)):
                return False
        return all(map(is_, chain(*self._views), self._elements))

    def _pin(self, read: Callable[..., object], subject: object, *others: object) -> bool:
        """Note a read, and return true. One that makes a new object each time cannot be pinned."""
        is_stable = read(subject, *others) is read(subject, *others)
        if is_stable:
            self._reads[read][id(subject), others] = subject, *others
        return is_stable

    def _pin_key(self, table: dict[Any, Any], key: object) -> None:
        self._reads[dict.get][id(table), key] = table, key, MISSING

    def _pin_order(self, container: object, *views: Any) -> None:
        """Pin the length of a container, and the identity and order of what its views yield."""
        self._sized[id(container)] = views[0]
        self._ordered[id(container)] = filter(len, views)  # most hook tables need no iterator

    def _pin_member(self, owner: nn.Module, table: str, name: str) -> Any:
        self._pin_key(vars(owner), table)  # a container replaces its table when it shrinks
        self._pin_key(getattr(owner, table), name)
        return getattr(owner, table).get(name)

    def _owner(self, path: str) -> nn.Module:
        if path not in self._owners:
            above, _, name = path.rpartition(".")
            self._owners[path] = self._pin_member(self._owner(above), CHILDREN, name)
            self._pin(type, self._owners[path])
        return self._owners[path]

    def _pin_variable(self, variable: GlobalFact) -> bool:
        namespace, name = variable.namespace, variable.name
        if isinstance(namespace, AttributesOf):
            is_pinned = self._pin(getattr, namespace.subject, name, MISSING)
        else:
            is_pinned = self._pin(type(namespace).get, namespace, name, MISSING)
        return is_pinned and self._pin_contents(namespace.get(name, MISSING), variable.pattern)

    def _pin_fact(self, fact: Fact, owner: nn.Module) -> bool:
        """Note the reads that a fact depends on, and return whether those suffice to prove it."""
        name, state = fact.name, vars(owner)
        if name == facts.CALL:
            self._pin_key(state, nn_internals.COMPILED_CALL)
        for table in HOOK_TABLES.values() if name == facts.UNHOOKED else ():
            self._pin_key(state, table)
            self._pin_order(state[table], state[table])
        if name.startswith("<"):  # the others follow from the owner's class, which is pinned
            return name != facts.TIES
        value: Any = facts.lookup(owner, name)
        tables = [table for table in MEMBER_TABLES if name in getattr(owner, table)]
        if isinstance(value, torch.Tensor):
            is_any_weight = bool(tables) and fact.pattern == patterns.TENSOR
            return is_any_weight and self._pin(_is_set, getattr(owner, tables[0]), name)
        for table in MEMBER_TABLES if value is MISSING else tables:
            self._pin_member(owner, table, name)
        if not tables:
            self._pin_key(state, name)
            if name not in state and not self._pin(getattr, type(owner), name, MISSING):
                return False
        if isinstance(fact.pattern, patterns.Names) and name == CHILDREN:
            self._pin_order(value, value, value.values())
            return True
        return self._pin_contents(value, fact.pattern)

    def _pin_contents(self, value: Any, pattern: patterns.Pattern) -> bool:
        """Pin what may change inside ``value`` so that it no longer matches."""
        match pattern:
            case patterns.ModuleAt(str(path)) if self._has_model:
                return patterns.find_module(self.root, path) is value and self._owner(path) is value
            case patterns.Members():
                self._pin_order(value, value)
            case patterns.Entries(items):
                if isinstance(pattern, patterns.Registry):
                    self._sized[id(value)] = dict.keys(value)
                for key, _ in items:
                    self._pin_key(value, key)
                return all(self._pin_contents(dict.get(value, key), each) for key, each in items)
            case patterns.Parts():
                return self._pin_parts(value, pattern)
        return not isinstance(pattern, patterns.AnyTensor | patterns.Array | patterns.Names)

    def _pin_parts(self, value: Any, pattern: patterns.Parts) -> bool:
        items, attributes = contents(value) or ({}, {})
        ignored = _IDLE_STATE if isinstance(value, nn.Module) else ()
        inner = [
            *zip(items.values(), (each for _, each in pattern.items), strict=True),
            *((attributes[name], each) for name, each in pattern.attributes if name not in ignored),
        ]
        if not all(self._pin_contents(*each) for each in inner):
            return False
        # The empty hook tables of a module are dicts with a __dict__ that nothing uses.
        is_table = type(value) is OrderedDict and not attributes
        for part in (value, None if is_table else getattr(value, "__dict__", None)):
            if isinstance(part, dict):
                ordered: Any = OrderedDict if isinstance(part, OrderedDict) else dict
                self._pin_order(part, ordered.keys(part), dict.values(part))
            elif isinstance(part, MappingProxyType) and part is value:
                self._pin_order(part, part.keys(), part.values())
            elif isinstance(part, list | deque):
                self._pin_order(part, part)
        return not slots(type(value))


def _is_set(table: dict[str, object], name: str) -> bool:
    return table.get(name) is not None
