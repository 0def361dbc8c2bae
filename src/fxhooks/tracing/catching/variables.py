"""What is assumed and watched of a global, a closure's variable or a class attribute."""

import contextvars
import dataclasses
import enum
import functools
import inspect
import sys
import weakref
from collections import deque
from collections.abc import Callable, Collection
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodWrapperType
from typing import Any

import torch
from torch import nn

from fxhooks.assumptions.facts import GENERATED, AttributesOf, GlobalFact, Namespace
from fxhooks.objects import patterns, structures
from fxhooks.objects.patterns import MISSING, Identical, Pattern
from fxhooks.tracing.cpython import bytecode, frames, purity
from fxhooks.tracing.cpython.frames import Origin, origin_of, origin_of_class
from fxhooks.tracing.cpython.functions import classes_of_first_argument
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.examples.sandbox import CannotTry
from fxhooks.tracing.examples.watcher import Entry, ModuleVariable, Source, cannot_be_shared
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.session import SessionClient
from fxhooks.tracing.substitutes import Substitutes

_GLOBAL_DEPTH = 4
_CONTAINERS = (list, dict, set, deque)


@dataclasses.dataclass
class Reach:
    """The outside state that some code can reach through its globals, closure and classes.

    Attributes:
        entries: the objects to watch for writes while that code runs.
        facts: the assumptions that the graph makes of those variables.
        not_understood: by name, each variable whose state the tracer cannot watch.
        hidden: the same for parts of the variables, by attribute or key, with each one's class. A
            read of a plain object is not seen, so any code that names such a part may read it.
    """

    entries: list[Entry] = dataclasses.field(default_factory=list)
    facts: list[GlobalFact] = dataclasses.field(default_factory=list)
    not_understood: dict[str, object] = dataclasses.field(default_factory=dict)
    hidden: dict[str, type] = dataclasses.field(default_factory=dict)

    def assume(self, namespace: Namespace, name: str, pattern: Pattern) -> None:
        """Add a fact about code or a library, which no call is expected to change."""
        self.facts.append(GlobalFact(namespace, name, pattern, True))

    def note_if_unwatchable(self, name: str, value: object, code: CodeType | None) -> bool:
        if is_unwatchable := purity.is_unwatchable_to(code, name, value):
            self.not_understood[name] = value
        return is_unwatchable


class Variables(SessionClient):
    """Works out, once for each variable, the ``Reach`` of the code that names it.

    A reach is used each time that its code starts: its state is then watched for writes, and its
    facts go into the ledger. So a rollback takes back the assumptions of the code that it undoes.
    """

    def __init__(self, substitutes: Substitutes) -> None:
        super().__init__(substitutes.session)
        self.substitutes = substitutes
        self._classes: dict[tuple[type, Collection[str] | None], Reach] = {}
        # Each `vars(cls)` is a new object, and facts are told apart by their namespace.
        self._namespace_of: Callable[[type], Namespace] = functools.cache(vars)
        self._patterns: dict[int, tuple[object, Pattern, dict[str, type]]] = {}
        self._hidden: dict[str, type] = {}
        self._assumed: dict[tuple[int, bool], Reach] = {}

    def use(self, reach: Reach, phase: Phase) -> None:
        """Watch and assume a reach whose code is about to run; fail if a part is not understood."""
        for name, value in reach.not_understood.items():
            if phase is Phase.EVALUATING and cannot_be_shared(value):
                raise CannotTry
            if phase is Phase.TRACING and id(value) not in self.plan.opaque:
                reason = f"it uses `{name}`, a {type(value).__name__} whose state is out of sight"
                opaque = None if isinstance(value, type) else value
                self.session.fail(Cause.STATE, reason, opaque=opaque)
        self.watcher.note_reached(reach.entries)
        if phase is Phase.TRACING:
            self.session.watch(reach.entries)
            if reach.hidden:
                self._hidden |= reach.hidden
                code = frames.running_frame().f_code
                self.refuse_hidden_state(*code.co_names, *code.co_consts)
            key = id(reach), self.log.is_replaying  # the ledger starts anew after a replay
            for fact in () if key in self._assumed else reach.facts:
                self.ledger.assume_variable(fact)
            self.journal.set_default(self._assumed, key, reach)

    def refuse_hidden_state(self, *names: object) -> None:
        """Fail the running code if one of the names that it uses leads to a hidden part."""
        for name in self._hidden.keys() & names if self._hidden else ():
            reason = (
                f"it reads `{name}`, a {self._hidden[name].__name__} whose state is out of sight"
            )
            self.session.fail(Cause.STATE, reason, needs_own_forward=True)

    def add(
        self,
        reach: Reach,
        namespace: Namespace,
        name: str,
        origin: Origin,
        code: CodeType | None = None,
        source: Source = None,
    ) -> None:
        """Note in ``reach`` a variable that ``code`` reads. ``origin`` is whose variable it is."""
        value = self.substitutes.original(namespace.get(name, MISSING))
        label = getattr(namespace, "label", name)
        is_steady = origin is not Origin.USER or isinstance(namespace, AttributesOf)
        self.session.functions.note(value)
        if isinstance(value, structures.ATOMS) or structures.is_value(value):
            reach.facts.append(GlobalFact(namespace, name, patterns.Equal(value), is_steady))
            if origin > Origin.TORCH and type(value) not in structures.LITERALS:
                self.describe(reach, name, value, origin)
        elif callable(value) and reach.note_if_unwatchable(label, value, code):
            reach.assume(namespace, name, Identical(value))
            self.watcher.note_source(value, source)
        elif isinstance(value, structures.CODE) or (callable(value) and origin <= Origin.TORCH):
            reach.assume(namespace, name, Identical(value))
            self._add_code(reach, value, source, code.co_names if code else ())
            if origin > Origin.TORCH and isinstance(value, BuiltinFunctionType):
                self.describe(reach, name, value, origin)
        elif origin <= Origin.TORCH and type(value) is not list:
            # A library's own state, such as sys.stdout, is its own affair; sys.argv is not.
            self.watcher.note_source(value, source)
        else:
            fact = GlobalFact(namespace, name, Identical(value), is_steady or callable(value))
            reach.facts.append(fact)
            entries = self.watcher.watch(value, f"`{label}`", source, _GLOBAL_DEPTH)
            is_opaque = id(value) in self.plan.opaque  # then each use of it is a node
            if is_opaque or not self.watcher.is_understood(value):
                reach.not_understood[label] = value
            if not is_opaque:
                self._add_data(reach, fact._replace(is_steady=is_steady), value, origin, entries)

    def _add_data(
        self, reach: Reach, fact: GlobalFact, value: object, origin: Origin, entries: list[Entry]
    ) -> None:
        """Watch and assume what a variable holds. ``fact`` is the one about its identity."""
        reach.entries += entries
        for entry in entries:
            entry.holder = value
        if any(isinstance(each, contextvars.ContextVar) for each in self.watcher.objects_in(value)):
            home = sys.modules.get(str(fact.namespace.get("__name__")))
            if home and vars(home) is fact.namespace:  # it cannot be saved, so graphs look it up
                self.watcher.note_source(value, ModuleVariable(home, fact.name))
        if not (isinstance(value, torch.Tensor) or id(value) in self.watcher.modules):
            pattern = self.describe(reach, fact.name, value, origin)
            reach.facts.append(fact._replace(pattern=pattern))
            self.add_classes_in(reach, value)

    def _add_code(
        self, reach: Reach, value: object, source: Source, names: tuple[str, ...]
    ) -> None:
        if isinstance(value, type):
            self.add_class(reach, value, None)
            self.add_class(reach, value, names)
        elif isinstance(value, FunctionType):
            reach.entries += self.watcher.watch_function(value)
            if value.__code__.co_filename == GENERATED:  # it is kept whole, so its code is ours
                reach.entries += self.watcher.watch(vars(value), f"the function `{value.__name__}`")
            # `helper.gain`, and the table by which a `singledispatch` function chooses
            for name in sorted(vars(value).keys() & {"registry", *names}):
                if not name.startswith("__"):
                    self.add(reach, vars(value), name, Origin.USER)
        elif not inspect.ismodule(value):  # such as random.randint, with its generator
            self.watcher.note_source(value, source)

    def describe(self, reach: Reach, name: str, value: object, origin: Origin) -> Pattern:
        """The pattern of a value. The parts that no pattern vouches for go into ``reach``."""
        if id(value) not in self._patterns:
            hidden: dict[str, type] = {}

            def note(key: str, part: object, is_too_deep: bool) -> None:
                if type(part) not in structures.LITERALS:
                    hidden.update(
                        dict.fromkeys(self._hidden_in(key, part, is_too_deep), type(part))
                    )

            is_about_others = self._is_about_others if origin is Origin.INSTALLED else None
            pattern = patterns.describe(value, self.tree.path_of, is_about_others, note)
            self._patterns[id(value)] = value, pattern, hidden
        _, pattern, hidden = self._patterns[id(value)]
        reach.hidden |= {key or name: kind for key, kind in hidden.items()}
        return pattern

    def _hidden_in(self, key: str, part: Any, is_too_deep: bool) -> list[str]:
        """The names that lead to state of ``part`` which its pattern leaves out.

        ``key`` leads to the part. It is empty for the variable itself, which ``add`` has judged.
        """
        if key and purity.is_unwatchable(part):
            return [key, *purity.REFLECTION]
        if key and is_too_deep and structures.contents(part):
            return [key]
        if isinstance(part, enum.Enum):
            return ["value"] if isinstance(part.value, _CONTAINERS) else []
        if isinstance(part, (FunctionType, set, *structures.ATOMS)) and hasattr(part, "__dict__"):
            return [each for each in vars(part) if not each.startswith("__")]
        if isinstance(part, set | frozenset | dict):  # these members are only compared by identity
            members = dict.keys(part) if isinstance(part, dict) else part
            is_hidden = any(map(_is_a_plain_object, members))
        elif isinstance(part, BuiltinFunctionType | MethodWrapperType):
            is_hidden = isinstance(part.__self__, _CONTAINERS)  # as `table.get`
        elif structures.is_array(part):
            is_hidden = part.dtype.hasobject
        else:
            is_open = not key or isinstance(part, structures.CODE) or structures.contents(part)
            is_hidden = not (is_open or self.watcher.is_understood(part))
        return [key] if is_hidden else []

    @functools.cached_property
    def _is_about_others(self) -> Callable[[object], bool]:
        modules = self.tree.modules.values()
        classes = {cls for each in modules for cls in type(each).__mro__}
        own = frozenset([*map(id, (*modules, *classes)), *map(str, classes)])
        return functools.partial(_is_about_others, own)

    # Classes and methods

    def use_class(self, cls: type) -> None:
        """Watch and assume the attributes of ``cls`` that the running code names."""
        reach = Reach()
        self.add_class(reach, cls, frames.running_frame().f_code.co_names)
        self.use(reach, Phase.TRACING)

    def add_classes_in(self, reach: Reach, value: object) -> None:
        """Add the class of each object in ``value``, since attribute lookup falls back to it."""
        for cls in {type(each) for each in self.watcher.objects_in(value)}:
            self.add_class(reach, cls, None)

    def add_class(self, reach: Reach, cls: type, names: tuple[str, ...] | None) -> None:
        """Add to ``reach`` the attributes ``names`` of a class and its bases; if None, all data."""
        for base in _own_classes(cls.__mro__):
            if (base, names) not in self._classes and not issubclass(base, enum.Enum):
                self._add_attributes(self._classes.setdefault((base, names), Reach()), base, names)
            found = self._classes.get((base, names), Reach())
            reach.entries += found.entries
            reach.facts += found.facts
            reach.hidden |= found.hidden | {k: type(v) for k, v in found.not_understood.items()}

    def _add_attributes(self, reach: Reach, cls: type, names: tuple[str, ...] | None) -> None:
        origin, namespace = origin_of_class(cls), self._namespace_of(cls)
        reach.entries.append(self.watcher.watch_namespace(cls, f"the class {cls.__name__}"))
        # A user's `Child.rate = 2` would hide the `rate` that it inherits, so that must stay unset.
        owners = _own_classes(cls.__mro__) if origin is Origin.USER else [cls]
        for name, value in {k: v for each in owners[::-1] for k, v in vars(each).items()}.items():
            is_data = isinstance(value, type) or not hasattr(type(value), "__get__")
            if name.startswith(("__", "_abc_")) or not (
                is_data if names is None else name in names
            ):
                continue
            if name in vars(cls) and is_data and not isinstance(value, type):
                self.add(reach, namespace, name, origin)
            else:
                reach.assume(namespace, name, Identical(namespace.get(name, MISSING)))
            if isinstance(value, type) and value.__qualname__.startswith(f"{cls.__qualname__}."):
                self.add_class(reach, value, names)
        self.watcher.note_unshared(reach.not_understood)

    def add_method(self, reach: Reach, frame: FrameType) -> None:
        """Note where the running function is declared, as it may be patched or reloaded there."""
        code, classes = frame.f_code, _own_classes(classes_of_first_argument(frame))
        for cls in classes if any(code.co_name in vars(each) for each in classes) else ():
            declared = self.substitutes.original(vars(cls).get(code.co_name, MISSING))
            reach.assume(self._namespace_of(cls), code.co_name, Identical(declared))
        named = {k: vars(cls)[k] for cls in classes for k in vars(cls).keys() & {*code.co_names}}
        self.watcher.note_unshared(named)
        reach.hidden |= {
            k: type(v) for k, v in named.items() if callable(v) and purity.is_unwatchable(v)
        }
        is_class_method = classes and isinstance(frame.f_locals[code.co_varnames[0]], type)
        if is_class_method or (classes and "__class__" in code.co_names):
            self.add_class(reach, classes[0], code.co_names)
        for function in self.session.functions.noted(code)[:1]:
            reach.assume(AttributesOf(function, code.co_name), "__code__", Identical(code))
            for name in ("__defaults__", "__kwdefaults__"):
                if (defaults := getattr(function, name)) is not None:
                    namespace = AttributesOf(function, f"{code.co_name}.{name}")
                    reach.assume(namespace, name, Identical(defaults))
                    values = defaults.values() if isinstance(defaults, dict) else defaults
                    if any(map(_has_state, values)):
                        self.add(reach, namespace, name, origin_of(code.co_filename))
            if bytecode.scan(code).stored:
                reach.entries += self.watcher.watch_function(function)


def _own_classes(classes: tuple[type, ...]) -> list[type]:
    """The classes that are the model's code, and not Python's or PyTorch's."""
    return [cls for cls in classes if origin_of_class(cls) > Origin.TORCH]


def _has_state(value: object) -> bool:
    return bool(structures.contents(value)) or type(value) is set or cannot_be_shared(value)


def _is_a_plain_object(value: object) -> bool:
    return structures.storage_of(value) is object and type(value).__hash__ is object.__hash__


def _is_about_others(own: frozenset[object], key: object) -> bool:
    """Whether a key of a library's registry stands for a module or a class of some other model.

    ``own`` has the ids of this model's modules and classes, and the ``str()`` of those classes.
    """
    subject = key() if isinstance(key, weakref.ref) else key
    if isinstance(subject, str):
        return subject.startswith("<class ") and subject not in own
    is_class = isinstance(subject, type) and issubclass(subject, nn.Module)
    return (is_class or isinstance(subject, nn.Module | None)) and id(subject) not in own
