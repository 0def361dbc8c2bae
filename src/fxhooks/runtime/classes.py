"""The class of a traced module, which derives from that of its model."""

import abc
import contextlib
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from fxhooks.compat import fx_internals, module_view
from fxhooks.compat.nn_internals import CALL_HOOK_STATE

_CONTAINER_METHODS = ("__getitem__", "__iter__", "__len__", "__contains__")


class Member:
    """A descriptor that forwards one attribute of the model's class to the viewed model.

    A value on the model wins over its class's default. Methods and properties run with the traced
    module as ``self``, so that ``self(x)`` in ``generate`` reaches the graph.
    """

    def __init__(self, cls: type, name: str) -> None:
        self.cls = cls
        self.name = name

    def __get__(self, view: Any, owner: type | None = None) -> object:
        if view is None:
            return getattr(self.cls, self.name)
        model = view.viewed_model()
        declared = getattr(type(model), self.name, None)
        if isinstance(declared, property):
            return declared.__get__(view)
        found = getattr(model, self.name)
        is_method = isinstance(found, types.MethodType) and found.__self__ is model
        if is_method and isinstance(found.__func__, types.FunctionType):
            return view.fx_method(found.__func__)
        return found


def give_class(view: nn.Module, base: type, model: nn.Module, method: str, derive: bool) -> None:
    """Give a traced module a class of its own, under ``base`` and if possible the model's class."""
    cls = type(model)
    if derive and method == "forward":
        # A class with __slots__ has another layout, which no object can change to.
        with contextlib.suppress(TypeError):
            return object.__setattr__(view, "__class__", _derived_class(base, model))
    # Calling a method fires none of the model's hooks, so such a module has tables of its own.
    members: dict[str, object] = dict.fromkeys(CALL_HOOK_STATE if method != "forward" else ())
    members |= {each: _forwarded(each) for each in _CONTAINER_METHODS if hasattr(cls, each)}
    return object.__setattr__(view, "__class__", _unrelated_class(base, cls.__name__, members))


def _forwarded(name: str) -> Callable[..., object]:
    return lambda self, *args: getattr(self.viewed_model(), name)(*args)


def _unrelated_class(base: type, name: str, members: dict[str, object]) -> type:
    return type(name, (base, module_view.InnermostCall), {"__module__": base.__module__, **members})


def _derived_class(base: type, model: nn.Module) -> type:
    cls = type(model)
    # FX gives each GraphModule a class of its own, which holds only its code.
    while cls.__qualname__.endswith(".GraphModuleImpl"):
        cls = cls.__bases__[0]
    if issubclass(base, cls):
        return _unrelated_class(base, type(model).__name__, {})
    namespace: dict[str, object] = {name: Member(cls, name) for name in _declared(cls, base)}
    namespace["__doc__"] = cls.__doc__
    # FX takes any class of torch.nn for a layer. Other libraries look their classes up by module.
    namespace["__module__"] = (base if cls.__module__.startswith("torch.") else cls).__module__
    # Code such as `type(self)(config)` expects a new model.
    namespace["__new__"] = lambda _, *args, **kwargs: cls(*args, **kwargs)
    namespace["__init__"] = cls.__init__
    if hasattr(cls, "__del__"):
        namespace["__del__"] = lambda self: None  # the model may well live on
    # Going round the model's metaclass keeps it from registering or changing the new class.
    create = abc.ABCMeta.__new__ if isinstance(cls, abc.ABCMeta) else type.__new__
    bases = (base, cls, module_view.InnermostCall)
    return create(type(cls), type(model).__name__, bases, namespace)


def _declared(cls: type, base: type) -> set[str]:
    """The names to forward: those that the model's classes define and ``base`` does not."""
    ours = {name for each in base.__mro__ if not issubclass(nn.Module, each) for name in vars(each)}
    theirs = (each for each in cls.__mro__ if not issubclass(nn.Module, each))
    names = {name for each in theirs for name in vars(each)} - ours
    names -= {"forward", *fx_internals.GRAPH_MODULE_STATE}
    return {name for name in names if name == "__call__" or not name.startswith("__")}


def is_asked_by_model(view: fx.GraphModule) -> bool:
    """Whether the property that calls this was read, or set, by a method of the view's model."""
    frame = sys._getframe(2)
    package = str(frame.f_globals.get("__name__")).split(".")
    is_machinery = package[0] == "fxhooks" or package[:2] == ["torch", "fx"]
    return not is_machinery and frame.f_locals.get("self") is view
