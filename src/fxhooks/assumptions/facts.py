"""What a graph assumes about its model, its arguments and its surroundings."""

import dataclasses
import operator
import os
import types
from collections.abc import Callable, Mapping
from types import CodeType
from typing import NamedTuple

import torch
from torch import fx, nn

from fxhooks.compat import fx_internals, nn_internals
from fxhooks.errors import HookError, describe_path
from fxhooks.objects.parametrizing import is_parametrized
from fxhooks.objects.patterns import ANYTHING, MISSING, AnyTensor, Names, Pattern, find_module

MODEL = "_fxhooks_model"  # the key of the model in a traced module's __dict__

ORIGINAL = "_fxhooks_original"  # on the tracer's substitute for a function or a Python module
GENERATED = "<fxhooks>"  # the file name of the trampolines that the tracer patches in

# Names of facts that are not about an attribute. The last two are queries of an `AmbientFact`.
UNHOOKED = "<hooks>"
INSTANCE_OF = "<class>"
CALL = "<call>"
CLASS = "<type>"
TIES = "<ties>"
ENVIRONMENT = "<environment>"
COMPILER = "<compiler>"


@dataclasses.dataclass(frozen=True)
class Unhooked(Pattern):
    """A module that has no hooks. A graph assumes this of each module that has no shims."""

    def matches(self, value: object, root: nn.Module | None) -> bool:
        return isinstance(value, nn.Module) and not nn_internals.has_hooks(value)


@dataclasses.dataclass(frozen=True)
class WithoutShims(Pattern):
    """As ``Unhooked``, in an attached graph. No other graph could fire the hook, so this raises."""

    path: str

    def matches(self, value: object, root: nn.Module | None) -> bool:
        if isinstance(value, nn.Module) and nn_internals.has_hooks(value):
            raise HookError(
                f"The hooks on module {self.path!r} cannot fire, since the graph does not hold it "
                "exactly as the model runs it. Remove them, or trace with fxhooks.symbolic_trace "
                "or fxhooks.create_feature_extractor."
            )
        return True


@dataclasses.dataclass(frozen=True)
class CalledAs(Pattern):
    """A module that is not compiled, and whose ``__call__`` is that of the class ``override``."""

    override: type | None

    def matches(self, value: object, root: nn.Module | None) -> bool:
        if not isinstance(value, nn.Module) or getattr(value, nn_internals.COMPILED_CALL):
            return False
        return call_override(value) is self.override

    def __str__(self) -> str:
        return f"called by the __call__ of {(self.override or nn.Module).__name__}, uncompiled"


@dataclasses.dataclass(frozen=True)
class Tied(Pattern):
    """Which of a module's weights are tied. A group has each (path, name) of one tensor."""

    groups: tuple[tuple[tuple[str, str], ...], ...]

    def matches(self, value: object, root: nn.Module | None) -> bool:
        if not isinstance(value, nn.Module):
            return True
        # An extractor or a stage has dropped the weights that it does not use.
        found = [ids for group in self.groups if (ids := _weight_ids(value, group))]
        return all(len(each) == 1 for each in found) and len(set().union(*found)) == len(found)

    def __str__(self) -> str:
        return "a module whose weights are tied as they were"


def _weight_ids(root: nn.Module, places: tuple[tuple[str, str], ...]) -> set[int]:
    found = set()
    for path, name in places:
        owner = find_module(root, path)
        if owner is not None and isinstance(weight := lookup(owner, name), torch.Tensor):
            found.add(id(weight))
    return found


class Fact(NamedTuple):
    """Attribute ``name`` of the module at ``path`` fits ``pattern``."""

    path: str
    name: str
    pattern: Pattern

    @property
    def is_setting(self) -> bool:
        return self.pattern.is_setting

    def holds(self, owner: nn.Module, root: nn.Module | None) -> bool:
        if self.name.startswith("<"):
            return self.pattern.matches(owner, root)
        value = lookup(owner, self.name)
        # A parametrization turns a weight into a property, which must not be run just to look.
        if type(self.pattern) is AnyTensor and (
            isinstance(value, property) or is_parametrized(owner, self.name)
        ):
            return True
        return self.pattern.matches(value, root)

    def holds_in(self, root: nn.Module) -> bool:
        """``holds`` for the module at ``path``, which ``root`` may lack."""
        owner = find_module(root, self.path)
        return owner is not None and self.holds(owner, root)

    def __str__(self) -> str:
        owner = describe_path(self.path)
        if self.name == UNHOOKED:
            return f"{owner}, which has no shims, has no hooks"
        if self.name.startswith("<"):
            return f"{owner} is {self.pattern}"
        if isinstance(self.pattern, Names):
            members = "children" if self.name == nn_internals.CHILDREN else self.name.strip("_")
            return f"the {members} of {owner} are {self.pattern}"
        return f"`{self.name}` of {owner} is {self.pattern}"


class AttributesOf(NamedTuple):
    """Lets a ``GlobalFact`` read the attributes of an object, such as a closure's cell."""

    subject: object
    label: str

    def get(self, name: str, default: object = None) -> object:
        return getattr(self.subject, name, default)


class ResultOf(NamedTuple):
    """Lets a ``GlobalFact`` read the result of a function that only looks something up."""

    subject: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    label: str

    def get(self, name: str, default: object = None) -> object:
        return self.subject(*self.args, **self.kwargs)


Namespace = Mapping[str, object] | AttributesOf | ResultOf


class GlobalFact(NamedTuple):
    """A variable outside the model fits ``pattern``. It means nothing in another process."""

    namespace: Namespace
    name: str
    pattern: Pattern
    # True of code and of a library's variables: checked on entry only, and under Dynamo by a guard
    is_steady: bool = False

    def holds(self) -> bool:
        value = self.namespace.get(self.name, MISSING)
        if self.pattern.matches(value, None):
            return True
        # A trace in another thread may have put something else there for now.
        if isinstance(value, CodeType):
            return value.co_filename == GENERATED
        value = fx_internals.without_fx_wrapper(value)
        return self.pattern.matches(getattr(value, ORIGINAL, value), None)

    def __str__(self) -> str:
        label = getattr(self.namespace, "label", self.name)
        what = "code of" if self.name == "__code__" else "variable"
        return f"the {what} `{label}` is {self.pattern}"


class AmbientFact(NamedTuple):
    """``torch.<query>(*args)``, such as ``is_grad_enabled()``, gives ``answer``."""

    query: str
    args: tuple[object, ...]
    answer: object

    def holds(self) -> bool:
        if self.query == UNHOOKED:
            return not nn_internals.has_global_hooks()
        if self.query == COMPILER:  # the answer picks a way to compute, and not the result
            return True
        if self.query == ENVIRONMENT:
            return os.environ.get(str(self.args[0])) == self.answer
        return bool(getattr(torch, self.query)(*self.args) == self.answer)

    def __str__(self) -> str:
        if self.query == UNHOOKED:
            return "there are no global hooks, as a module is called without shims"
        if self.query == COMPILER:
            return "the model computes the same whether or not it is being compiled"
        if self.query == ENVIRONMENT:
            return f"the environment variable {self.args[0]} is {self.answer!r}"
        return f"torch.{self.query}({', '.join(map(repr, self.args))}) is {self.answer}"


# The model has asked whether a compiler is running it, and has been told no.
NOT_COMPILED = AmbientFact(COMPILER, (), False)


@dataclasses.dataclass(frozen=True)
class Assumptions:
    """All that the entry check of one graph tests.

    Attributes:
        arguments: a pattern for each parameter of ``forward``, by name.
        facts: about the model's modules and their attributes.
        ambient: about PyTorch's settings, global hooks and environment variables.
        variables: about the globals, closures and classes that the model's code reads.
    """

    arguments: dict[str, Pattern] = dataclasses.field(default_factory=dict)
    facts: tuple[Fact, ...] = ()
    ambient: tuple[AmbientFact, ...] = ()
    variables: tuple[GlobalFact, ...] = ()

    @property
    def takes_shortcuts(self) -> bool:
        """Whether the graph has the branches on data that the model would spare a compiler."""
        return NOT_COMPILED in self.ambient

    @property
    def own_variables(self) -> list[GlobalFact]:
        """The user's variables. A hook may change one, so a call checks them again at its end."""
        return [each for each in self.variables if not each.is_steady]

    def keeping(self, wanted: Callable[[Fact], bool]) -> "Assumptions":
        return dataclasses.replace(self, facts=tuple(filter(wanted, self.facts)))

    def in_words(self) -> list[str]:
        arguments = [
            describe_argument(name, pattern)
            for name, pattern in self.arguments.items()
            if pattern != ANYTHING
        ]
        words = [*arguments, *map(str, (*self.facts, *self.ambient, *self.own_variables))]
        if others := len(self.variables) - len(self.own_variables):
            words.append(
                f"{others} functions, classes and settings outside the model are unchanged"
            )
        return words


def describe_argument(name: str, pattern: Pattern) -> str:
    return f"argument `{name}` is {pattern}"


def lookup(owner: nn.Module, name: str) -> object:
    """An attribute as it is stored: no property is run, and no method is bound."""
    declared = getattr(type(owner), name, MISSING)
    if isinstance(declared, property):
        return declared
    state = owner.__dict__
    if name in state and not (name == "forward" and has_traced_forward(owner)):
        return getattr(owner, name)  # on Python 3.13, Dynamo misses changes seen through __dict__
    if declared is not MISSING:
        return declared
    for table in nn_internals.MEMBER_TABLES:
        if name in state[table]:
            return state[table][name]
    return MISSING


def has_traced_forward(model: nn.Module) -> bool:
    """Whether ``model.forward = traced.forward`` has been done, which changes no result."""
    view = getattr(model.__dict__.get("forward"), "__self__", None)
    return isinstance(view, fx.GraphModule) and view.__dict__.get(MODEL) is model


def declaring_class(cls: type, name: str) -> type:
    for base in cls.__mro__:
        if name in base.__dict__:
            return base
    return cls


def call_override(module: nn.Module) -> type | None:
    """The class whose own ``__call__`` runs before that of ``nn.Module``, if there is one."""
    if issubclass(type(module), fx.GraphModule):  # its override only improves error messages
        return None
    cls = declaring_class(type(module), "__call__")
    return None if cls is nn.Module else cls


def own_method(model: nn.Module, name: str) -> Callable[..., object]:
    """The model's method, also after ``model.forward = traced.forward``."""
    if name == "forward" and has_traced_forward(model):
        return types.MethodType(type(model).forward, model)
    name, _, rest = name.partition(".")
    if rest:  # such as "forward.__wrapped__", a function under the method's decorators
        return types.MethodType(operator.attrgetter(rest)(getattr(type(model), name)), model)
    return getattr(model, name)
