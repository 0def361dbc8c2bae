"""A quick proof that nothing has moved since a model's facts were last checked in full."""

from collections import OrderedDict, deque
from collections.abc import Container, Mapping, Sized
from functools import partial
from itertools import chain, repeat
from operator import getitem, is_
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from fxhooks.assumptions.facts import (
    CALL,
    CLASS,
    INSTANCE_OF,
    TIES,
    UNHOOKED,
    AttributesOf,
    Fact,
    GlobalFact,
    lookup,
)
from fxhooks.compat import nn_internals
from fxhooks.compat.nn_internals import CHILDREN, MEMBER_TABLES
from fxhooks.objects import patterns
from fxhooks.objects.patterns import MISSING
from fxhooks.objects.structures import contents, slots

# What a module holds that changes no call while it has no hooks
_IDLE_STATE = frozenset(nn_internals.HOOK_STATE) - set(nn_internals.HOOK_TABLES.values())


class Snapshot:
    """A cache of one successful check: the objects that satisfied the facts, and their places.

    To *pin* a fact is to note each dict entry, class attribute and length that it depends on. While
    all of those hold the same objects, the fact still holds. Comparing identities in bulk runs in
    C, at a small part of the cost of checking each fact. If ``holds`` is false, the facts may still
    hold, and need a full check.

    Attributes:
        unpinned: the facts that are checked in full at each call. Among them are those that would
            need a reference to a tensor, which a snapshot never holds.
    """

    def __init__(
        self, root: nn.Module, facts: list[Fact], variables: tuple[GlobalFact, ...]
    ) -> None:
        self.root = root
        self._has_model = bool(facts)
        self.unpinned: list[tuple[Fact, nn.Module]] = []
        self.unpinned_variables: list[GlobalFact] = []
        self._owners: dict[str, nn.Module] = {"": root}
        self._slots: dict[tuple[int, Any], tuple[dict[Any, Any], Any]] = {}
        self._declared: dict[tuple[type, str], Any] = {}
        self._sequences: dict[int, list[Any]] = {}
        self._tensor_tables: list[dict[str, Any]] = []
        self._readers: list[Any] = []
        self._subjects: list[object] = []
        self._names: list[str] = []
        self._classes: list[Mapping[str, object]] = []  # the namespace of each
        self._members: list[str] = []
        self._sized: dict[int, Sized] = {}
        self._tensor_names: list[str] = []
        self._hook_tables: list[Any] = []
        for fact in facts:
            owner = self._owner(fact.path)
            if not self._pin_fact(fact, owner):
                self.unpinned.append((fact, owner))
        for variable in variables:
            read = variable.reader()
            is_stable = read() is read()  # a property may make a new object each time
            if not (is_stable and self._pin_contents(read(), variable.pattern)):
                self.unpinned_variables.append(variable)
            elif type(variable.namespace) is dict:
                self._pin_slot(variable.namespace, variable.name)
            elif type(variable.namespace) is MappingProxyType and read() is not MISSING:
                self._classes.append(variable.namespace)
                self._members.append(variable.name)
            elif isinstance(variable.namespace, AttributesOf):
                self._subjects.append(variable.namespace.subject)
                self._names.append(variable.name)
            else:
                self._readers.append(read)
        self._read = [read() for read in self._readers]
        self._defined = list(map(getitem, self._classes, self._members))
        self._attributes = list(map(getattr, self._subjects, self._names, repeat(MISSING)))

        self._tables = [table for table, _ in self._slots.values()]
        self._keys = [key for _, key in self._slots.values()]
        self._values = list(map(dict.get, self._tables, self._keys, repeat(MISSING)))
        self._modules = list(self._owners.values())
        self._types = list(map(type, self._modules))
        views = list(chain.from_iterable(self._sequences.values()))
        # Most are empty, as the hook tables of a module are, and need no iterator.
        self._views = [view for view in views if len(view)]
        self._containers = [*views, *self._sized.values()]
        self._lengths = list(map(len, self._containers))
        self._elements = list(chain.from_iterable(self._views))

    def holds(self, root: nn.Module, model: nn.Module | None) -> bool:
        if root is not self.root or not self._is_current():
            return False
        for fact, owner in self.unpinned:
            if not fact.holds(owner, model):
                return False
        return not self.unpinned_variables or all(v.holds() for v in self.unpinned_variables)

    def _is_current(self) -> bool:
        found = map(dict.get, self._tables, self._keys, repeat(MISSING))
        if not all(map(is_, found, self._values)) or list(map(type, self._modules)) != self._types:
            return False
        for (cls, name), declared in self._declared.items():
            now = getattr(cls, name, MISSING)
            if now is not declared and now != declared:
                return False
        try:
            if not all(map(is_, map(getitem, self._classes, self._members), self._defined)):
                return False
        except KeyError:
            return False
        tensors = map(dict.get, self._tensor_tables, self._tensor_names)
        attributes = map(getattr, self._subjects, self._names, repeat(MISSING))
        return (
            list(map(len, self._containers)) == self._lengths
            and all(map(is_, chain.from_iterable(self._views), self._elements))
            and not any(map(is_, tensors, repeat(None)))
            and not any(self._hook_tables)
            and all(map(is_, attributes, self._attributes))
            and all(map(is_, map(partial.__call__, self._readers), self._read))
        )

    def _owner(self, path: str) -> nn.Module:
        if path not in self._owners:
            above, _, name = path.rpartition(".")
            self._owners[path] = self._pin_member(self._owner(above), CHILDREN, name)
        return self._owners[path]

    def _pin_slot(self, table: dict[Any, Any], key: Any) -> None:
        self._slots[id(table), key] = table, key

    def _pin_member(self, owner: nn.Module, table: str, name: str) -> Any:
        self._pin_slot(vars(owner), table)  # a container replaces its table when it shrinks
        self._pin_slot(getattr(owner, table), name)
        return getattr(owner, table).get(name)

    def _pin_fact(self, fact: Fact, owner: nn.Module) -> bool:
        name, state = fact.name, vars(owner)
        if name == CALL:
            self._pin_slot(state, nn_internals.COMPILED_CALL)
        if name in (INSTANCE_OF, CALL, CLASS):
            return True  # every owner's type is compared
        if name == TIES:
            return False
        if name == UNHOOKED:
            for table in nn_internals.HOOK_TABLES.values():
                self._pin_slot(state, table)
                self._hook_tables.append(state[table])
            return True
        value: Any = lookup(owner, name)
        tables = [table for table in MEMBER_TABLES if name in getattr(owner, table)]
        if isinstance(value, torch.Tensor):
            if not tables or fact.pattern != patterns.TENSOR:
                return False
            self._tensor_tables.append(getattr(owner, tables[0]))
            self._tensor_names.append(name)
            return True
        if not tables:
            self._pin_slot(state, name)
        if not tables and name not in state:
            self._declared[type(owner), name] = getattr(type(owner), name, MISSING)
        for table in MEMBER_TABLES if value is MISSING else tables:
            self._pin_member(owner, table, name)
        if isinstance(fact.pattern, patterns.Names):
            if name == CHILDREN:
                self._sequences[id(value)] = [value, value.values()]
            return name == CHILDREN
        return self._pin_contents(value, fact.pattern)

    def _pin_contents(self, value: Any, pattern: patterns.Pattern) -> bool:
        if isinstance(pattern, patterns.ModuleAt) and pattern.path is not None and self._has_model:
            is_there = patterns.find_module(self.root, pattern.path) is value
            return is_there and self._owner(pattern.path) is value
        if isinstance(pattern, patterns.Members):
            self._sequences[id(value)] = [value]
        if isinstance(pattern, patterns.Registry):
            self._sized[id(value)] = dict.keys(value)
        if isinstance(pattern, patterns.Entries):
            for key, _ in pattern.items:
                self._pin_slot(value, key)
            return all(
                self._pin_contents(dict.get(value, key), each) for key, each in pattern.items
            )
        if not isinstance(pattern, patterns.Parts):
            return not isinstance(pattern, patterns.AnyTensor | patterns.Array)
        items, attributes = contents(value) or ({}, {})
        ignored = _IDLE_STATE if isinstance(value, nn.Module) else ()
        inner = [
            *zip(items.values(), (each for _, each in pattern.items), strict=True),
            *((attributes[name], each) for name, each in pattern.attributes if name not in ignored),
        ]
        if not all(self._pin_contents(*each) for each in inner):
            return False
        if isinstance(value, dict):
            self._pin_dict(value)
            if len(items) > 1:  # their order may matter
                ordered: Any = OrderedDict if isinstance(value, OrderedDict) else dict
                self._sequences[id(value)] = [ordered.keys(value)]  # each has an order of its own
        elif isinstance(value, MappingProxyType):
            self._sequences[id(value)] = [value.keys(), value.values()]
        elif isinstance(value, list | deque):
            self._sequences[id(value)] = [value]
        # The empty hook tables of a module are dicts with a __dict__ that nothing uses.
        if isinstance(getattr(value, "__dict__", None), dict) and (
            type(value) is not OrderedDict or attributes
        ):
            self._pin_dict(vars(value), ignored)
        return not slots(type(value))

    def _pin_dict(self, table: dict[str, object], ignored: Container[str] = ()) -> None:
        self._sized[id(table)] = table if type(table) in (dict, OrderedDict) else dict.keys(table)
        for key in dict.keys(table):
            if key not in ignored:
                self._pin_slot(table, key)
