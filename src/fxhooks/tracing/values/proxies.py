"""The stand-ins for tensors, sizes and other values that the model's code runs on."""

import copy
import dataclasses
import math
import operator
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, Protocol

import torch
from torch import fx

from fxhooks.ir import nodes
from fxhooks.ir.effects import IN_PLACE_OPERATORS
from fxhooks.tracing.options import AnyFunction, Args, Kwargs
from fxhooks.tracing.values.knowledge import IMMUTABLE, Knowledge


class Deciding(Protocol):
    """What a proxy calls when Python needs its real value. ``decisions.py`` implements this."""

    def fix(self, proxy: "Value", /) -> Any: ...
    def length(self, proxy: "Value", /) -> int: ...
    def elements(self, proxy: "Value", /) -> Iterator[object]: ...
    def index(self, proxy: "Value", /) -> int: ...
    def text(self, proxy: "Value", field: str, /) -> str: ...


class RecorderOfProxies(Protocol):
    """The methods of ``Recorder`` that a proxy calls. To import that class would make a cycle."""

    @property
    def decisions(self) -> Deciding: ...
    def class_for(self, proxy: "Value", frame: FrameType, /) -> type: ...
    def note_key(self, proxy: "Value", frame: FrameType, /) -> None: ...
    def function(self, target: AnyFunction, /, *args: object) -> Any: ...
    def operator(self, target: AnyFunction, /, *operands: object) -> object: ...
    def method(self, name: str, owner: "Value", /, *args: object, **kwargs: object) -> object: ...
    def attribute(self, owner: "Value", name: str, /) -> object: ...
    def call(self, function: "Value", args: Args, kwargs: Kwargs, /) -> object: ...
    def refuse_to_enter(self) -> None: ...
    def torch_function(self, func: AnyFunction, args: Args, kwargs: Kwargs, /) -> object: ...


class Value(fx.Proxy):
    """The tracer's proxy. ``fx_known`` holds its example value, if any, and its flags.

    Each operation on it goes to the recorder and becomes a node. Each request for a real value, as
    by ``int`` or ``if``, goes to ``Decisions``. Its own fields start with ``fx_``, to keep clear of
    the attributes that it stands in for.
    """

    fx_known: Knowledge
    fx_recording: RecorderOfProxies
    __array_priority__ = 1000  # as for tensors: a NumPy scalar on the left defers to us

    def __init__(
        self, node: fx.Node, tracer: fx.Tracer, recording: RecorderOfProxies, known: Knowledge
    ) -> None:
        self.__dict__.update(node=node, tracer=tracer, fx_recording=recording, fx_known=known)
        if known.is_tensor or known.kind in IMMUTABLE:
            node.meta[nodes.TENSOR] = known.is_tensor

    @classmethod
    def __torch_function__(
        cls, func: AnyFunction, types: object, args: Any = (), kwargs: Kwargs | None = None
    ) -> Any:
        found: list[Any] = []
        given: Any = args, kwargs
        fx.node.map_aggregate(given, found.append)
        proxy = next(each for each in found if isinstance(each, Value))
        return proxy.fx_recording.torch_function(func, args, kwargs or {})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.fx_recording.class_for(self, sys._getframe(1))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and not callable(getattr(torch.Tensor, name, None)):
            raise AttributeError(name)
        return self.fx_recording.attribute(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self.fx_recording.function(setattr, self, name, value)

    def __getitem__(self, key: object) -> object:
        return self.fx_recording.operator(operator.getitem, self, key)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.fx_recording.call(self, args, kwargs)

    def __bool__(self) -> bool:
        return self.tracer.to_bool(self)

    def __len__(self) -> int:
        return self.fx_recording.decisions.length(self)

    def __iter__(self) -> Iterator[Any]:
        return self.tracer.iter(self)

    def __reversed__(self) -> Iterator[object]:
        if self.fx_known.kind is list:  # a hook may change an item before its turn
            return (self[index] for index in reversed(range(len(self))))
        return reversed(list(self.fx_recording.decisions.elements(self)))

    def __contains__(self, item: object) -> bool:
        if isinstance(self.fx_known.value, dict):
            return item in self.keys()
        return bool(self.fx_recording.function(operator.contains, self, item))

    def __index__(self) -> int:
        return self.fx_recording.decisions.index(self)

    def __int__(self) -> int:
        return int(self.fx_recording.decisions.fix(self))

    def __float__(self) -> float:
        return float(self.fx_recording.decisions.fix(self))

    def __complex__(self) -> complex:
        return complex(self.fx_recording.decisions.fix(self))

    def __array__(self, dtype: Any = None, copy: object = None) -> object:
        import numpy

        return numpy.array(self.fx_recording.decisions.fix(self), dtype=dtype)

    def __hash__(self) -> int:
        if self.fx_known.is_tensor:
            self.fx_recording.note_key(self, sys._getframe(1))
            return self.fx_known.identity or id(self)
        return hash(self.fx_recording.decisions.fix(self))

    def __format__(self, spec: str) -> str:
        return self.fx_recording.decisions.text(self, f"{{:{spec}}}" if spec else "{}")

    def __str__(self) -> str:
        return self.fx_recording.decisions.text(self, "{!s}")

    def __repr__(self) -> str:
        return self.fx_recording.decisions.text(self, "{!r}")

    def __pow__(self, other: object, modulus: object = None) -> object:
        if modulus is None:
            return self.fx_recording.operator(operator.pow, self, other)
        return self.fx_recording.function(pow, self, other, modulus)

    def __enter__(self, *_: object) -> None:
        self.fx_recording.refuse_to_enter()

    __exit__ = __enter__

    def __copy__(self) -> object:
        is_immutable = self.fx_known.kind in (*IMMUTABLE, tuple)
        return self if is_immutable else self.fx_recording.function(copy.copy, self)

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        return self.fx_recording.function(copy.deepcopy, self)

    def keys(self) -> Any:
        return self.tracer.keys(self)


@dataclasses.dataclass(eq=False)
class Method:
    """A method of a proxy that has been looked up, and not yet called."""

    owner: Value
    name: str

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.owner.fx_recording.method(self.name, self.owner, *args, **kwargs)


def _define(name: str, function: AnyFunction, reflected: bool = False) -> None:
    def method(self: Value, *others: object) -> object:
        operands = (*others, self) if reflected else (self, *others)
        return self.fx_recording.operator(function, *operands)

    if name != "pow":  # it takes a third argument
        setattr(Value, f"__{name}__", method)


_TESTS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_UNARY = (operator.neg, operator.pos, operator.abs, operator.invert)
_WRITES = (operator.setitem, operator.delitem, *IN_PLACE_OPERATORS)
_ROUNDING = (math.floor, math.ceil, math.trunc, round)
for _each in (*_TESTS, *_UNARY, *_ROUNDING, *_WRITES):
    _define(_each.__name__, _each)
for _each in (*IN_PLACE_OPERATORS.values(), divmod):
    _define(_each.__name__.rstrip("_"), _each)
    _define(f"r{_each.__name__.rstrip('_')}", _each, reflected=True)
