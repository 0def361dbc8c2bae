"""What a graph assumes about its model, its arguments and its surroundings."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from fxhooks import torch_private
from fxhooks.errors import describe_path
from fxhooks.runtime.assumptions import patterns
from fxhooks.runtime.assumptions.patterns import MISSING, Pattern
from fxhooks.runtime.parametrizing import is_parametrized

# Names of facts about a module that are not about one attribute
UNHOOKED = "<hooks>"
INSTANCE_OF = "<class>"
CALL = "<call>"
CLASS = "<type>"
ENVIRONMENT = "<environment>"


class Fact(NamedTuple):
    """Attribute ``name`` of the module at ``path`` fits ``pattern``."""

    path: str
    name: str
    pattern: Pattern

    @property
    def is_setting(self) -> bool:
        """Whether this is about a plain value, which a hook or a leaf may well assign to."""
        return self.pattern[0] in ("equal", "identical", "absent", "parts", "members", "array")

    def holds(self, owner: nn.Module, root: nn.Module | None) -> bool:
        name, pattern = self.name, self.pattern
        if name == UNHOOKED:
            return not torch_private.has_hooks(owner)
        if name == INSTANCE_OF:
            return isinstance(owner, pattern[1]) == pattern[2]
        if name == CLASS:
            return patterns.matches(pattern, owner, root)
        if name == CALL:
            return call_override(owner) is pattern[1]
        value = lookup(owner, name)
        # A parametrization turns a weight into a property, which must not be run just to look.
        if pattern[0] == "tensor" and (isinstance(value, property) or is_parametrized(owner, name)):
            return True
        return patterns.matches(pattern, value, root)

    def __str__(self) -> str:
        owner, pattern = describe_path(self.path), self.pattern
        if self.name == UNHOOKED:
            return f"{owner}, which has no shims, has no hooks"
        if self.name == INSTANCE_OF:
            return f"{owner} is {'' if pattern[2] else 'not '}an instance of {pattern[1]}"
        if self.name == CLASS:
            return f"{owner} is {patterns.in_words(pattern)}"
        if self.name == CALL:
            return f"{owner} has the __call__ of {(pattern[1] or nn.Module).__name__}"
        if pattern[0] == "names":
            members = "children" if self.name == torch_private.CHILDREN else self.name.strip("_")
            return f"the {members} of {owner} are {', '.join(pattern[1]) or 'none'}"
        return f"`{self.name}` of {owner} is {patterns.in_words(pattern)}"


class GlobalFact(NamedTuple):
    """A variable outside the model fits ``pattern``. It means nothing in another process."""

    namespace: dict[str, Any]
    name: str
    pattern: Pattern

    def holds(self) -> bool:
        return patterns.matches(self.pattern, self.namespace.get(self.name, MISSING), None)

    def __str__(self) -> str:
        return f"the variable `{self.name}` is {patterns.in_words(self.pattern)}"


class AmbientFact(NamedTuple):
    """``torch.<query>(*args)``, such as ``is_grad_enabled()``, gives ``answer``."""

    query: str
    args: tuple[Any, ...]
    answer: Any

    def holds(self) -> bool:
        if self.query == UNHOOKED:
            return not torch_private.has_global_hooks()
        if self.query == ENVIRONMENT:
            return bool(os.environ.get(*self.args) == self.answer)
        return bool(getattr(torch, self.query)(*self.args) == self.answer)

    def __str__(self) -> str:
        if self.query == UNHOOKED:
            return "there are no global hooks, as a module is called without shims"
        if self.query == ENVIRONMENT:
            return f"the environment variable {self.args[0]} is {self.answer!r}"
        return f"torch.{self.query}({', '.join(map(repr, self.args))}) is {self.answer}"


@dataclasses.dataclass(frozen=True)
class Assumptions:
    arguments: dict[str, Pattern] = dataclasses.field(default_factory=dict)
    facts: tuple[Fact, ...] = ()
    ambient: tuple[AmbientFact, ...] = ()
    variables: tuple[GlobalFact, ...] = ()

    def keeping(self, wanted: Callable[[Fact], bool]) -> "Assumptions":
        return dataclasses.replace(self, facts=tuple(filter(wanted, self.facts)))

    def in_words(self) -> list[str]:
        arguments = [
            describe_argument(name, pattern)
            for name, pattern in self.arguments.items()
            if pattern != patterns.ANYTHING
        ]
        return [*arguments, *map(str, (*self.facts, *self.ambient, *self.variables))]


def describe_argument(name: str, pattern: Pattern) -> str:
    return f"argument `{name}` is {patterns.in_words(pattern)}"


def lookup(owner: nn.Module, name: str) -> Any:
    """An attribute as it is stored: no property is run, and no method is bound."""
    declared = getattr(type(owner), name, MISSING)
    if isinstance(declared, property):
        return declared
    state = owner.__dict__
    if name in state:
        return getattr(owner, name)  # on Python 3.13, Dynamo misses changes seen through __dict__
    if declared is not MISSING:
        return declared
    for table in torch_private.MEMBER_TABLES:
        if name in state[table]:
            return state[table][name]
    return MISSING


def declaring_class(cls: type, name: str) -> type:
    for base in cls.__mro__:
        if name in base.__dict__:
            return base
    return cls


def call_override(module: nn.Module) -> type | None:
    """The class whose own ``__call__`` runs before that of ``nn.Module``, if there is one."""
    if issubclass(type(module), torch.fx.GraphModule):  # its override only improves error messages
        return None
    cls = declaring_class(type(module), "__call__")
    return None if cls is nn.Module else cls
