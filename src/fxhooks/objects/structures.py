"""Taking containers and plain objects apart, and building them again with their type.

Unlike ``nesting``, this sees the raw contents of any object written in Python, and never runs
its constructor: the graph already holds whatever ``__init__`` computed. A value's *parts* are its
items and its attributes, so ``build(type(value), *parts(value))`` is a shallow copy.

The second half of the file has the targets of the nodes with which a graph makes such values, and
closures and bound methods too. Saved graphs name those functions.
"""

import contextlib
import contextvars
import copy
import enum
import functools
import math
import operator
import pathlib
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import fx, nn
from torch.compiler import is_dynamo_compiling

from fxhooks.compat.dispatcher import is_operator
from fxhooks.objects.nesting import check_depth, make_tuple, walk

Answer = TypeVar("Answer")
Parts = tuple[dict[Any, Any], dict[str, Any]]  # items by key or index, and attributes by name

# The classes of the constants that FX can write into code
LITERALS = (
    type(None),
    type(...),
    bool,
    int,
    float,
    complex,
    str,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)
ATOMS = (*LITERALS, bytes, range, frozenset, enum.Enum)  # immutable, and never taken apart
CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)
# Stands for a closure's variable that has no value. It is a built-in, so any pickle can name it.
UNSET = UnboundLocalError
_STORAGES = (OrderedDict, dict, list, tuple, types.SimpleNamespace)
# Packages whose objects, such as loggers and compiled patterns, are not data to look into
_SERVICES = (
    "logging",
    "os",
    "typing",
    "re",
    "importlib",
    "_frozen_importlib",
    "dataclasses",
    "queue",
)
_NOT_DATA = (pathlib.PurePath, threading.Thread, threading.local)
_BUILT_IN = ("builtins", "collections", "types")
_NEVER_OPENED = (
    *ATOMS,
    type,
    types.ModuleType,
    torch.Tensor,
    nn.Module,
    fx.Proxy,
    fx.Node,
    fx.Graph,
)


def _by_class(answer: Callable[[type], Answer]) -> Callable[[type], Answer]:
    """Remember a function's answer for each class, without keeping the class alive."""
    answers: dict[int, tuple[weakref.ref[type], Answer]] = {}

    @functools.wraps(answer)
    def remembered(cls: type) -> Answer:
        if is_dynamo_compiling():
            return answer(cls)
        key = id(cls)
        if key not in answers:
            answers[key] = weakref.ref(cls, lambda _: answers.pop(key, None)), answer(cls)
        return answers[key][1]

    return remembered


def storage_of(value: Any) -> Any:
    """The built-in class that holds the contents of ``value``, such as ``dict`` or ``object``.

    It is ``None`` for a value that cannot be taken apart and built again.
    """
    storage = storage_of_class(type(value))
    return None if storage is object and is_operator(value) else storage


@_by_class
def storage_of_class(cls: type) -> type | None:
    if issubclass(cls, _NEVER_OPENED):
        return None
    for storage in _STORAGES:
        if issubclass(cls, storage):
            return storage
    return object if _is_plain_class(cls) else None


def _is_plain_class(cls: type) -> bool:
    """Whether all of an instance's state is in its ``__dict__`` and slots, and none in C."""
    if (
        cls is object
        or str(cls.__module__).partition(".")[0] in _SERVICES
        or issubclass(cls, _NOT_DATA)
    ):
        return False
    return all(
        ("__dict__" in vars(base) or "__slots__" in vars(base) or base.__base__ is not object)
        and not isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in cls.__mro__[:-1]
    )


def parts(value: Any) -> Parts:
    """The items and the attributes of a value that has a storage."""
    cls = type(value)
    if cls is tuple or cls is list:
        return dict(enumerate(value)), {}
    if cls is dict:
        return dict(value), {}
    storage = storage_of_class(cls)
    items = {}
    if storage is list or storage is tuple:
        items = dict(enumerate(storage.__iter__(value)))
    elif storage is dict or storage is OrderedDict:
        items = dict(storage.items(value))
    return items, attributes_of(value)


def contents(value: object) -> Parts | None:
    """The parts of anything whose behaviour follows from them, callables included."""
    if isinstance(value, types.MethodType):
        return {}, {"__func__": value.__func__, "__self__": value.__self__}
    if isinstance(value, functools.partial):
        return {}, {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, nn.Module):
        return {}, dict(vars(value))
    if isinstance(value, deque):
        return dict(enumerate(value)), {"maxlen": value.maxlen}
    if isinstance(value, types.MappingProxyType):
        return dict(value), {}
    return parts(value) if storage_of(value) else None


def attributes_of(value: Any) -> dict[str, Any]:
    own = dict(getattr(value, "__dict__", ()))
    return own | slot_values(value) if _has_slots(type(value)) else own


def slot_values(value: Any) -> dict[str, Any]:
    filled = {}
    for name, slot in slots(type(value)).items():
        with contextlib.suppress(AttributeError):
            filled[name] = slot.__get__(value)
    return filled


def slots(cls: type) -> dict[str, Any]:
    """The descriptor of each slot, which a subclass may hide behind a property."""
    return {
        name: member
        for base in cls.__mro__
        if base is defaultdict
        or (base.__module__ not in _BUILT_IN and "__slots__" in base.__dict__)
        for name, member in base.__dict__.items()
        if isinstance(member, types.MemberDescriptorType)
    }


@_by_class
def _has_slots(cls: type) -> bool:
    return bool(slots(cls))


def contents_of_cell(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


def has_finalizer(value: object) -> bool:
    """Whether a copy of ``value`` would, once dropped, release what the original still uses."""
    return hasattr(type(value), "__del__")


def resources_in(value: object) -> list[object]:
    """The objects with a finalizer that a value is or holds, which ``copy_with`` does not copy."""

    def opened(each: object) -> dict[object, object] | None:
        if storage_of(each) is None or has_finalizer(each):
            return None
        return dict(enumerate(part for group in parts(each) for part in group.values()))

    found = (each.value for each in walk(value, opened) if has_finalizer(each.value))
    return [each for each in found if not isinstance(each, _NEVER_OPENED)]


def is_array(value: object) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "tobytes")


def is_numpy_scalar(value: object) -> bool:
    return is_array(value) and type(value).__name__ != "ndarray"


def is_value(value: object) -> bool:
    """Whether this is an object that only ``==`` can tell from another, as a path or a date is."""
    cls = type(value)
    if cls.__eq__ is object.__eq__ or callable(value) or cls.__module__ in ("builtins", "os"):
        return False
    if cls.__hash__ is None or isinstance(value, torch.Tensor | Iterator) or is_array(value):
        return False  # by Python's convention, what can change has no hash
    return storage_of(value) is None and cls.__module__ != "weakref"


def is_same_constant(left: Any, right: Any) -> bool:
    """Equality that tells ``1`` from ``True`` and ``-0.0`` from ``0.0``.

    It holds for NaN, and never compares the contents of tensors.
    """
    if type(left) is not type(right):
        return False
    if isinstance(left, tuple):
        return len(left) == len(right) and all(map(is_same_constant, left, right))
    if type(left) is float and left == 0:
        return right == 0 and math.copysign(1, left) == math.copysign(1, right)
    if isinstance(left, (*ATOMS, slice)):
        return bool(left == right or (left != left and right != right))
    return left is right or (is_value(left) and bool(left == right))


def copy_with(
    replace: Callable[[Any], object], value: Any, memo: dict[int, object], depth: int = 0
) -> Any:
    """A deep copy with each tensor and iterator replaced. What cannot be taken apart is shared.

    ``nesting.map_tensors`` only opens nests, and builds them through their own methods. This also
    opens plain objects, such as a language model's cache, and runs none of their code. It calls
    ``replace`` once for each tensor, however often that appears.

    Args:
        memo: the copies so far, by the id of their original, as for ``copy.deepcopy``.
    """
    if isinstance(value, ATOMS) or type(value) is torch.Size:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, torch.Tensor | Iterator):
        return memo.setdefault(id(value), replace(value))
    if isinstance(value, set | deque) or is_array(value):
        return memo.setdefault(id(value), copy.copy(value))
    if storage_of(value) is None or has_finalizer(value):
        return value
    check_depth(depth)
    if not isinstance(value, tuple):  # made first, since it may be among its own parts
        memo[id(value)] = build(type(value), {}, {})
    items, attributes = (
        {key: copy_with(replace, each, memo, depth + 1) for key, each in group.items()}
        for group in parts(value)
    )
    if isinstance(value, tuple):
        return memo.setdefault(id(value), build(type(value), items, attributes))
    _fill(memo[id(value)], storage_of(value), items, attributes)
    return memo[id(value)]


def copy_of_error(error: BaseException) -> Any:
    """A copy with the same causes and no tracebacks, which would keep their frames alive.

    ``copy.copy`` drops the causes, and gives the message to a constructor that may expect others.
    """
    base: Any = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
    _, args, *state = base.__reduce__(error)
    result = base.__new__(type(error), *args)
    base.__init__(result, *args)
    base.__setstate__(result, dict(*state) | slot_values(error))
    for link in ("__context__", "__cause__"):
        earlier = getattr(error, link)
        if earlier is not None and earlier is not error:
            setattr(result, link, copy_of_error(earlier))
    result.__suppress_context__ = error.__suppress_context__
    return result


# The targets of nodes


def build(cls: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    """A new ``cls`` with these parts."""
    if issubclass(cls, tuple):
        return make_tuple(cls, list(items.values()))
    storage: Any = storage_of_class(cls) or object
    value = (dict if storage is OrderedDict else storage).__new__(cls)  # Dynamo knows this one
    _fill(value, storage, items, attributes)
    return value


@fx.has_side_effect
def refill(value: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> None:
    """Give ``value`` these parts in place, so that all who hold it see the change."""
    if type(value) is list:
        value[:] = list(items.values())
        return
    storage = storage_of(value)
    if storage in (list, dict, OrderedDict):
        storage.clear(value)
    for name in parts(value)[1]:
        if name not in attributes:
            object.__delattr__(value, name)
    _fill(value, storage, items, attributes)


@fx.has_side_effect
def amend(value: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> None:
    """Set these parts in place, and keep the others. The items of a list are added at its end."""
    _fill(value, storage_of(value) if items else None, items, attributes)


def _fill(value: Any, storage: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> None:
    if type(value) is list:
        value.extend(list(items.values()))  # the form that Dynamo can follow
    elif storage is list:
        list.extend(value, items.values())
    else:
        for key, item in items.items():
            storage.__setitem__(value, key, item)
    for name, attribute in attributes.items():
        if isinstance(value, dict) and torch.compiler.is_compiling():
            setattr(value, name, attribute)  # the one way that Dynamo can follow on a dict
        elif not hasattr(getattr(type(value), name, None), "__set__"):
            object.__setattr__(value, name, attribute)
        elif name in slots(type(value)):
            slots(type(value))[name].__set__(value, attribute)
        else:
            value.__dict__[name] = attribute


def raw_item(value: Any, key: Any) -> Any:
    """An item as it is stored, whatever ``__getitem__`` the class has."""
    return storage_of(value).__getitem__(value, key)


def closure(template: Any, cells: tuple[Any, ...], defaults: Any, keywords: Any) -> Any:
    """A function like ``template`` that closes over other values."""
    function = types.FunctionType(
        template.__code__,
        template.__globals__,
        template.__name__,
        defaults,
        tuple(types.CellType() if each is UNSET else types.CellType(each) for each in cells),
    )
    function.__qualname__ = template.__qualname__
    function.__kwdefaults__ = keywords and dict(keywords)
    return function


def partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)


def bind(function: Any, owner: Any) -> Any:
    return types.MethodType(function, owner)


def augment(name: str, left: Any, right: Any) -> Any:
    """``left += right`` or its like, as a call that cannot rebind a variable."""
    return getattr(operator, name)(left, right)


def set_aside(value: torch.Tensor) -> torch.Tensor:
    """A copy of a tensor that is about to be overwritten.

    The copy is written back, so that the gradient of all later uses of ``value`` flows through it.
    """
    kept = value.clone()
    if kept.requires_grad:
        value.copy_(kept)
    return kept


def enum_member(module: str, cls: str, name: str) -> object:
    """A member of an enumeration that is written in C++, which pickle cannot always find."""
    return operator.attrgetter(f"{cls}.{name}")(sys.modules[module])


def global_variable(module: str, name: str | None = None) -> object:
    """A Python module or one of its variables, by name, so that no copy of it is saved."""
    return sys.modules[module] if name is None else getattr(sys.modules[module], name)


def current_value(variable: contextvars.ContextVar[object]) -> object:
    """A context variable's value in this context, or ``None`` if it has none."""
    try:
        return variable.get()
    except LookupError:
        return None


def context_from(generator: Callable[..., Iterator[object]], args: Any, kwargs: Any) -> object:
    """The context manager that a call of a function under ``contextmanager`` returns."""
    return contextlib.contextmanager(generator)(*args, **kwargs)


@fx.has_side_effect
def throw(error: Exception) -> None:
    """The end of a path on which the model raises."""
    raise copy_of_error(error)


def run_entered(call: Any, reachable: object) -> object:
    """Run a module's own ``forward`` after its ``enter`` shim, on what its pre-hooks have left.

    A continuation does so when a pre-hook has changed a constant argument.

    Args:
        call: the result of the shim.
        reachable: is not used. As an input of the node, it shows which values the node may change.
    """
    return call.module.forward(*call.args, **call.kwargs)
