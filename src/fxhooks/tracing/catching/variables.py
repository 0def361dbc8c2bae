"""What is assumed and watched of one variable outside the model: a global, a cell, a class's."""

import contextvars
import dataclasses
import enum
import functools
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from fxhooks.assumptions.facts import GENERATED, AttributesOf, GlobalFact, Namespace
from fxhooks.objects import patterns, structures
from fxhooks.objects.patterns import MISSING, Identical, Pattern
from fxhooks.tracing.cpython import bytecode, purity
from fxhooks.tracing.cpython.frames import Origin, origin_of, origin_of_class, running_frame
from fxhooks.tracing.cpython.functions import classes_of_first_argument
from fxhooks.tracing.cpython.profile import Phase
from fxhooks.tracing.examples.watcher import CannotTry, Entry, ModuleVariable, Source, Watcher
from fxhooks.tracing.failures import Cause
from fxhooks.tracing.ledger import Ledger
from fxhooks.tracing.plan import Plan
from fxhooks.tracing.session import Session
from fxhooks.tracing.substitutes import Substitutes

_GLOBAL_DEPTH = 4


@dataclasses.dataclass
class Reach:
    """The outside state that some code can reach through its globals, closure and classes.

    Attributes:
        entries: the objects to watch for writes while that code runs.
        facts: the assumptions that the graph makes of those variables.
        not_understood: by label, each value whose state the tracer cannot watch.
    """

    entries: list[Entry] = dataclasses.field(default_factory=list)
    facts: list[GlobalFact] = dataclasses.field(default_factory=list)
    not_understood: list[tuple[str, object]] = dataclasses.field(default_factory=list)
    # By attribute or key, the class of each part that can change with no assumption noticing
    hidden: dict[str, type] = dataclasses.field(default_factory=dict)


class Variables:
    """Works out, once for each variable, the ``Reach`` of the code that names it.

    A reach is used each time that its code starts: its state is then watched for writes, and its
    facts go into the ledger. So a rollback takes back the assumptions of the code that it undoes.
    """

    def __init__(
        self,
        session: Session,
        substitutes: Substitutes,
        watcher: Watcher,
        ledger: Ledger,
        plan: Plan,
    ) -> None:
        self.session = session
        self.substitutes = substitutes
        self.watcher = watcher
        self.ledger = ledger
        self.plan = plan
        self._classes: dict[type, Reach] = {}
        self._namespaces: dict[type, Namespace] = {}
        self._patterns: dict[int, tuple[object, Pattern, dict[str, type]]] = {}
        self._hidden: dict[str, type] = {}

    def use(self, reach: Reach, phase: Phase) -> None:
        """Watch and assume a reach whose code is about to run; fail if a part is not understood."""
        for name, value in reach.not_understood:
            is_unsafe = purity.is_foreign(value) or self.watcher.holds_an_iterator(value)
            if phase is Phase.EVALUATING and is_unsafe:
                raise CannotTry
            if phase is Phase.TRACING and id(value) not in self.plan.opaque:
                reason = f"it uses {name}, a {type(value).__name__} whose state is out of sight"
                failure = self.session.flag(Cause.STATE, reason)
                failure.opaque = None if isinstance(value, type) else value
                raise failure
        self.watcher.note_reached(reach.entries)
        if phase is Phase.TRACING:
            self.session.watch(reach.entries)
            if reach.hidden:
                self._hidden |= reach.hidden
                self.refuse_hidden_state(running_frame().f_code)
            for fact in reach.facts:
                self.ledger.assume_variable(fact)

    def add(
        self,
        reach: Reach,
        namespace: Namespace,
        name: str,
        origin: Origin,
        code: types.CodeType | None,
        source: Source = None,
    ) -> None:
        """Note in ``reach`` a variable that ``code`` reads. ``origin`` is whose variable it is."""
        value = self.substitutes.original(namespace.get(name, MISSING))
        label = f"`{getattr(namespace, 'label', name)}`"
        self.session.functions.note(value)

        def assume(pattern: Pattern, is_code: bool = False) -> None:
            is_own = origin is Origin.USER and not isinstance(namespace, AttributesOf)
            reach.facts.append(GlobalFact(namespace, name, pattern, is_code or not is_own))

        if isinstance(value, structures.ATOMS) or structures.is_value(value):
            assume(patterns.Equal(value))
            if origin > Origin.TORCH and type(value) not in structures.LITERALS:
                self.describe(reach, name, value, origin)
        elif callable(value) and self.note_if_foreign(reach, name, value, code):
            assume(Identical(value), is_code=True)
            self.watcher.note_source(value, source)
        elif isinstance(value, structures.CODE) or (callable(value) and origin <= Origin.TORCH):
            assume(Identical(value), is_code=True)
            self._add_code(reach, value, source, code)
            if origin > Origin.TORCH and isinstance(value, types.BuiltinFunctionType):
                self.describe(reach, name, value, origin)
        elif origin <= Origin.TORCH and type(value) is not list:
            # A library's own state, such as sys.stdout, is its own affair; sys.argv is not.
            self.watcher.note_source(value, source)
        elif id(value) in self.plan.opaque:
            assume(Identical(value))
            self.watcher.watch(value, label, source, _GLOBAL_DEPTH)
            reach.not_understood.append((label, value))
        else:
            entries = self.watcher.watch(value, label, source, _GLOBAL_DEPTH)
            home = (
                sys.modules.get(str(namespace.get("__name__"))) if type(namespace) is dict else None
            )
            held = self.watcher.objects_in(value)
            if home and any(isinstance(each, contextvars.ContextVar) for each in held):
                self.watcher.note_source(value, ModuleVariable(home, name))  # it cannot be saved
            for entry in entries:
                entry.holder = value
            reach.entries += entries
            if not self.watcher.is_understood(value):
                reach.not_understood.append((label, value))
            assume(Identical(value), is_code=callable(value))
            if not (isinstance(value, torch.Tensor) or id(value) in self.watcher.modules):
                assume(self.describe(reach, name, value, origin))
                self.add_classes_in(reach, value)

    def note_if_foreign(
        self, reach: Reach, name: str, value: object, code: types.CodeType | None
    ) -> bool:
        """Note a foreign value in ``reach``, unless each use that ``code`` makes is reported."""
        if code is not None and name in code.co_names and isinstance(value, structures.CODE):
            scan = bytecode.scan(code)
            is_constructed = isinstance(value, type) and name in scan.called
            if not (is_constructed or name in scan.used_as_values):
                return False
        if value is print or not purity.is_foreign(value):  # `print` has a substitute
            return False
        reach.not_understood.append((f"`{name}`", value))
        return True

    def describe(self, reach: Reach, name: str, value: object, origin: Origin) -> Pattern:
        """The pattern of a value. The parts that no pattern vouches for go into ``reach``."""
        if id(value) not in self._patterns:
            hidden: dict[str, type] = {}

            def note(key: str, part: object, is_too_deep: bool) -> None:
                if key and is_too_deep and structures.contents(part):
                    hidden[key] = type(part)
                elif type(part) not in structures.LITERALS:
                    hidden.update(dict.fromkeys(self._hidden_names(key, part), type(part)))

            is_about_others = self._is_about_others if origin is Origin.INSTALLED else None
            pattern = patterns.describe(value, self.watcher.tree.path_of, is_about_others, note)
            self._patterns[id(value)] = value, pattern, hidden
        _, pattern, hidden = self._patterns[id(value)]
        reach.hidden |= {key or name: kind for key, kind in hidden.items()}
        return pattern

    def _hidden_names(self, key: str, part: Any) -> list[str]:
        """The names that lead to state of ``part`` which its pattern leaves out."""
        if key and purity.is_foreign(part):
            return [key]
        if isinstance(part, enum.Enum):
            return ["value"] if isinstance(part.value, list | dict | set) else []
        if isinstance(part, (types.FunctionType, set, *structures.ATOMS)) and hasattr(
            part, "__dict__"
        ):
            return [each for each in vars(part) if not each.startswith("__")]
        if isinstance(part, set | frozenset | dict):  # these members are only compared by identity
            members = dict.keys(part) if isinstance(part, dict) else part
            is_hidden = any(map(_is_a_plain_object, members))
        elif isinstance(part, types.BuiltinFunctionType | types.MethodWrapperType):
            is_hidden = isinstance(part.__self__, list | dict | set | deque)  # as `table.get`
        elif structures.is_array(part):
            is_hidden = part.dtype.hasobject
        elif isinstance(part, structures.CODE):
            is_hidden = False
        else:  # at the top, the caller has asked this already
            is_hidden = bool(key) and not (
                structures.contents(part) or self.watcher.is_understood(part)
            )
        return [key] if is_hidden else []

    def refuse_hidden_state(self, code: types.CodeType) -> None:
        """A read of a plain object is not seen, so any code that names such a part may read it."""
        for name in self._hidden.keys() & {*code.co_names, *code.co_consts} if self._hidden else ():
            reason = (
                f"it reads `{name}`, a {self._hidden[name].__name__} whose state is out of sight"
            )
            failure = self.session.flag(Cause.STATE, reason)
            failure.needs_own_forward = True
            raise failure

    @functools.cached_property
    def _is_about_others(self) -> Callable[[object], bool]:
        modules = self.watcher.tree.modules.values()
        classes = {cls for each in modules for cls in type(each).__mro__}
        own = frozenset([*map(id, (*modules, *classes)), *map(str, classes)])
        return functools.partial(_is_about_others, own)

    def _add_code(
        self, reach: Reach, value: object, source: Source, code: types.CodeType | None
    ) -> None:
        if isinstance(value, type):
            self.add_class(reach, value, None)
            self.add_class(reach, value, code.co_names if code else ())
        elif isinstance(value, types.FunctionType):
            reach.entries += self.watcher.watch_function(value)
            if value.__code__.co_filename == GENERATED:  # it is kept whole, so its code is ours
                reach.entries += self.watcher.watch(vars(value), f"the function `{value.__name__}`")
            # `helper.gain`, and the table by which a `singledispatch` function chooses
            for name in sorted(vars(value).keys() & {"registry", *(code.co_names if code else ())}):
                if not name.startswith("__"):
                    self.add(reach, vars(value), name, Origin.USER, None)
        elif not isinstance(value, types.ModuleType):  # such as random.randint, with its generator
            self.watcher.note_source(value, source)

    def use_class(self, cls: type) -> None:
        """The running code has asked an object for its class, and may read any name from that."""
        reach = Reach()
        self.add_class(reach, cls, running_frame().f_code.co_names)
        self.use(reach, Phase.TRACING)

    def add_classes_in(self, reach: Reach, value: object) -> None:
        """An object that lacks an attribute gives that of its class."""
        for cls in {type(each) for each in self.watcher.objects_in(value)}:
            self.add_class(reach, cls, None)

    def add_class(self, reach: Reach, cls: type, names: Collection[str] | None) -> None:
        """Note the attributes of a class and its bases: these, or else all but its methods."""
        for base in cls.__mro__[:-1]:
            origin = origin_of_class(base)
            if origin <= Origin.TORCH or issubclass(base, enum.Enum):
                continue
            found = self._classes.get(base) if names is None else None
            if found is None:
                found = Reach([self.watcher.watch_namespace(base, f"the class {base.__name__}")])
                if names is None:
                    self._classes[base] = found
                self._add_attributes(found, base, origin, names)
            reach.entries += found.entries
            reach.facts += found.facts
            reach.hidden |= found.hidden
            if origin is Origin.USER:
                reach.facts += self._not_overridden(base, names)

    def _not_overridden(self, cls: type, names: Collection[str] | None) -> list[GlobalFact]:
        """`Child.rate = 2` hides the `rate` that it has inherited."""
        inherited = {
            name
            for base in cls.__mro__[1:]
            if origin_of_class(base) > Origin.TORCH
            for name, value in vars(base).items()
            if (not hasattr(type(value), "__get__") if names is None else name in names)
        }
        return [
            GlobalFact(self._namespace_of(cls), name, Identical(MISSING), True)
            for name in sorted(inherited - vars(cls).keys())
            if not name.startswith("__")
        ]

    def _namespace_of(self, cls: type) -> Namespace:
        """Each ``vars(cls)`` is a new object, and facts are told apart by their namespace."""
        return self._namespaces.setdefault(cls, vars(cls))

    def _add_attributes(
        self, reach: Reach, cls: type, origin: Origin, names: Collection[str] | None
    ) -> None:
        for name, value in list(vars(cls).items()):
            if name.startswith(("__", "_abc_")) or (names is not None and name not in names):
                continue
            if isinstance(value, type):
                reach.facts.append(
                    GlobalFact(self._namespace_of(cls), name, Identical(value), True)
                )
                if value.__qualname__.startswith(f"{cls.__qualname__}."):
                    self.add_class(reach, value, names)
            elif not hasattr(type(value), "__get__"):
                self.add(reach, self._namespace_of(cls), name, origin, None)
            elif names is not None:
                reach.facts.append(
                    GlobalFact(self._namespace_of(cls), name, Identical(value), True)
                )

    def add_method(self, reach: Reach, frame: types.FrameType) -> None:
        """Note where the running function is declared, as it may be patched or reloaded there."""
        code = frame.f_code
        classes = [c for c in classes_of_first_argument(frame) if origin_of_class(c) > Origin.TORCH]
        if any(code.co_name in vars(cls) for cls in classes):
            for cls in classes:
                declared = self.substitutes.original(vars(cls).get(code.co_name, MISSING))
                reach.facts.append(
                    GlobalFact(self._namespace_of(cls), code.co_name, Identical(declared), True)
                )
        for cls in classes:
            for name in sorted(vars(cls).keys() & {*code.co_names}):
                value = vars(cls)[name]
                if self.note_if_foreign(reach, name, value, code) and callable(value):
                    reach.hidden[name] = type(value)  # no substitute can take its place there
        if classes and (
            "__class__" in code.co_names or isinstance(frame.f_locals[code.co_varnames[0]], type)
        ):
            self.add_class(reach, classes[0], code.co_names)
        for function in self.session.functions.noted(code)[:1]:
            reach.facts.append(
                GlobalFact(AttributesOf(function, code.co_name), "__code__", Identical(code), True)
            )
            for name in ("__defaults__", "__kwdefaults__"):
                if (defaults := getattr(function, name)) is not None:
                    namespace = AttributesOf(function, f"{code.co_name}.{name}")
                    reach.facts.append(GlobalFact(namespace, name, Identical(defaults), True))
                    values = defaults.values() if isinstance(defaults, dict) else defaults
                    is_plain = all(isinstance(each, structures.ATOMS) for each in values)
                    if not is_plain and any(map(_has_state, values)):
                        self.add(reach, namespace, name, origin_of(code.co_filename), None)
            if bytecode.scan(code).stored and origin_of(code.co_filename) > Origin.TORCH:
                reach.entries += self.watcher.watch_function(function)


def _has_state(value: object) -> bool:
    return bool(structures.contents(value)) or type(value) is set or purity.is_foreign(value)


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
