"""The stand-ins for tensors, sizes and other values that the model's code runs on."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fxhooks.graph.effects import IN_PLACE_OPERATORS
from fxhooks.runtime import nodes
from fxhooks.tracing.kinds import IMMUTABLE, Knowledge


class Value(fx.Proxy):
    """A proxy that may know its value. Whatever needs that value gets it behind a guard.

    Its own fields start with ``fx_``, to keep clear of the attributes that it stands in for.
    """

    fx_known: Knowledge
    fx_trace: Any
    __array_priority__ = 1000  # as for tensors: a NumPy scalar on the left defers to us

    def __init__(self, node: fx.Node, trace: Any, known: Knowledge) -> None:
        self.__dict__.update(node=node, tracer=trace.tracer, fx_trace=trace, fx_known=known)
        if known.is_tensor or known.kind in IMMUTABLE:
            node.meta[nodes.TENSOR] = known.is_tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found: list[Any] = []
        fx.node.map_aggregate((args, kwargs), found.append)
        proxy = next(each for each in found if isinstance(each, Value))
        return proxy.fx_trace.recorder.torch_function(func, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and not (
            name.endswith("__") and callable(getattr(torch.Tensor, name, None))
        ):
            raise AttributeError(name)
        return self.fx_trace.recorder.attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.fx_trace.recorder.function(setattr, self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.fx_trace.recorder.operator(operator.getitem, self, key)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fx_trace.recorder.call(self, args, kwargs)

    def __bool__(self) -> bool:
        return bool(self.fx_trace.decisions.truth(self))

    def __len__(self) -> int:
        return int(self.fx_trace.decisions.length(self))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fx_trace.decisions.elements(self))

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self.fx_trace.decisions.elements(self))

    def __contains__(self, item: Any) -> bool:
        if isinstance(self.fx_known.value, dict):
            return item in self.keys()
        return bool(self.fx_trace.recorder.function(operator.contains, self, item))

    def __index__(self) -> int:
        return operator.index(self.fx_trace.decisions.index(self))

    def __int__(self) -> int:
        return int(self.fx_trace.decisions.fix(self))

    def __float__(self) -> float:
        return float(self.fx_trace.decisions.fix(self))

    def __complex__(self) -> complex:
        return complex(self.fx_trace.decisions.fix(self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        import numpy

        return numpy.array(self.fx_trace.decisions.fix(self), dtype=dtype)

    def __hash__(self) -> int:
        if self.fx_known.is_tensor:
            return self.fx_known.identity or id(self)
        return hash(self.fx_trace.decisions.fix(self))

    def __format__(self, spec: str) -> str:
        return str(self.fx_trace.decisions.text(self, lambda value: format(value, spec)))

    def __str__(self) -> str:
        return str(self.fx_trace.decisions.text(self, str))

    def __repr__(self) -> str:
        return str(self.fx_trace.decisions.text(self, repr))

    def __round__(self, *digits: Any) -> Any:
        return self.fx_trace.recorder.function(round, self, *digits)

    def __copy__(self) -> Any:
        return self.fx_trace.recorder.copy(self, deep=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.fx_trace.recorder.copy(self, deep=True)

    def keys(self) -> Any:
        return self.fx_trace.decisions.keys(self)


class Method:
    """A method of a proxy that has been looked up, and not yet called."""

    def __init__(self, owner: Value, name: str) -> None:
        self.owner = owner
        self.name = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.owner.fx_trace.recorder.method(self.name, self.owner, *args, **kwargs)


def _define(name: str, function: Any, reflected: bool = False) -> None:
    def method(self: Value, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        return self.fx_trace.recorder.operator(function, *operands)

    setattr(Value, f"__{name}__", method)


for _in_place, _plain in IN_PLACE_OPERATORS.items():
    _name = _plain.__name__.rstrip("_")
    _define(_name, _plain)
    _define(f"r{_name}", _plain, reflected=True)
    _define(f"i{_name}", _in_place)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"):
    _define(_name, getattr(operator, _name))
for _name in ("setitem", "delitem"):
    _define(_name, getattr(operator, _name))
for _name in ("floor", "ceil", "trunc"):
    _define(_name, getattr(math, _name))
_define("divmod", divmod)
_define("rdivmod", divmod, reflected=True)
