"""The part of a traced module that makes it a second view of its model."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import fx, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from fxhooks import shims
from fxhooks.assumptions.facts import MODEL, own_method
from fxhooks.codegen.generator import HookCodeGen, needs_strip
from fxhooks.codegen.retracing import FurnishingCodeGen
from fxhooks.compat import fx_internals, module_view, nn_internals
from fxhooks.compat.nn_internals import CALL_HOOK_STATE
from fxhooks.ir.nodes import ROOT_METHOD, use_stand_ins
from fxhooks.ir.provenance import Provenance
from fxhooks.lock import uncompiled
from fxhooks.objects import stand_ins
from fxhooks.objects.nesting import Args, Kwargs
from fxhooks.objects.parametrizing import follow_class_change
from fxhooks.runtime import classes
from fxhooks.runtime.fallbacks import FALLBACKS, Fallbacks
from fxhooks.runtime.graphs import GraphSet

Method = Callable[..., object]

# Keys in a traced module's __dict__
GRAPHS = "_fxhooks_graphs"
OWN_HOOKS = "_fxhooks_own_hooks"  # the keys of the hooks that were registered on it, not the model
WRAPPERS = "_fxhooks_wrappers"  # the model's methods, as they run with this module as `self`


class SharingModule(module_view.ModuleView):
    """Has no state but its graphs: children, weights, hooks and attributes are the model's.

    Reading or assigning any of those goes to the model, which may replace its tables at any time.
    A subclass keeps a hook table for itself by setting the class attribute of that name to
    ``None``. The methods have unusual names, since they hide the model's members of those names.
    """

    def __init_subclass__(cls, **options: object) -> None:
        """Do nothing, so that the model's ``__init_subclass__`` sees no traced module's class."""

    def viewed_model(self) -> nn.Module:
        return self.__dict__[MODEL]

    def view_of(self, model: nn.Module) -> Any:
        """A traced module that shares this one's graphs and views ``model``, such as a replica."""
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        bind(view, model)
        return view

    def graph_set(self) -> GraphSet:
        return self.__dict__[GRAPHS]

    def fx_adopt(self, graph: fx.Graph, default: Provenance | None = None) -> fx.Graph:
        """Make a graph one of this module's. It keeps its provenance, or else gets the default."""
        codegen = fx_internals.codegen_of(graph)
        if not isinstance(codegen, HookCodeGen):
            if type(codegen) not in (fx.CodeGen, FurnishingCodeGen):
                raise needs_strip(f"Code from {type(codegen).__name__}")
            codegen = HookCodeGen(default or Provenance())
            fx_internals.replace_codegen(graph, codegen)
        codegen.model, codegen.owner = weakref.ref(self.viewed_model()), weakref.ref(self)
        use_stand_ins(graph)
        graph.owning_module = self
        return graph

    # The model's own code

    def fx_has_own_code(self) -> bool:
        """Whether ``fx_own_code`` gives what a graph would, for a call that none fits."""
        return not self.graph_set().is_edited()

    def fx_own_code(self, args: Args, kwargs: Kwargs) -> object:
        """Call the model's own method in place of a graph, and fire the node hooks in it."""
        model, method, hooks = self.viewed_model(), self.graph_set().method, self.graph_set().hooks
        if not hooks.all:
            return own_method(model, method)(*args, **kwargs)
        return uncompiled(hooks.firing.run_model, model, method, hooks.all, args, kwargs)

    def fx_method(self, function: Method) -> Method:
        """One of the model's methods, bound to this module."""
        # Hooks may be added after the method has been read, as by `capture(fn=traced.encode)`.
        if is_dynamo_compiling() and not self.graph_set().watches_methods():
            return function.__get__(self)  # the one way to bind that Dynamo can follow
        wrappers = self.__dict__[WRAPPERS]
        if function not in wrappers:
            wrappers[function] = _firing_hooks(function)
        return types.MethodType(wrappers[function], self)

    def fx_call_with_hooks(self, args: Args, kwargs: Kwargs) -> object:
        """Call ``forward``, and give each of the root's hooks the object it was registered on."""
        model, own = self.viewed_model(), self.__dict__[OWN_HOOKS]
        tables = nn_internals.hook_tables(self).values()
        receivers = {key: model for table in tables for key in table if key not in own}
        return shims.call_with_hooks(self, self.forward, args, kwargs, receivers)

    # Attributes are the model's

    def __getattr__(self, name: str) -> Any:
        if MODEL not in self.__dict__ or name.startswith("__"):  # it may be in mid-load
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name == stand_ins.HOLDER:
            return stand_ins.Holder(self.__dict__[MODEL])
        return getattr(self.__dict__[MODEL], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":
            follow_class_change(self.viewed_model(), type(self), value)
        is_the_models = name in ("graph", "meta") and classes.is_asked_by_model(self)
        if has_own(self, name) and not is_the_models:
            object.__setattr__(self, name, value)
        else:
            setattr(self.viewed_model(), name, value)

    def __delattr__(self, name: str) -> None:
        if has_own(self, name):
            object.__delattr__(self, name)
        else:
            delattr(self.viewed_model(), name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.viewed_model())})

    def train(self, mode: bool = True) -> Any:
        self.viewed_model().train(mode)
        return self


def bind(view: SharingModule, model: nn.Module) -> None:
    """Make ``view`` a view of ``model``. Properties read the tables; ``__dict__`` has them too."""
    shared = (name for name in nn_internals.MODULE_STATE if not has_own(view, name))
    vars(view).update({name: getattr(model, name) for name in shared})
    vars(view).update({MODEL: model, FALLBACKS: Fallbacks()})


def has_own(view: SharingModule, name: str) -> bool:
    """Whether an attribute belongs to the traced module, and not to the model."""
    if name in CALL_HOOK_STATE:
        return getattr(type(view), name) is None
    return name in fx_internals.GRAPH_MODULE_STATE or name in ("graph", "forward", "__class__")


def _firing_hooks(method: Method) -> Method:
    """Wrap one of the model's methods, so that the traced module's node hooks fire inside it."""

    def run(self: SharingModule, /, *args: object, **kwargs: object) -> object:
        graphs = self.graph_set()
        if not graphs.watches_methods():
            return method(self, *args, **kwargs)
        state = graphs.hooks.all, graphs.baseline, graphs.all_graphs
        return uncompiled(graphs.hooks.firing.run_method, self, method, *state, args, kwargs)

    return functools.wraps(method)(run)


def _noting_key(name: str) -> Callable[..., RemovableHandle]:
    """A method that registers a hook, and notes that the hook is the traced module's own."""

    def register(self: SharingModule, *args: object, **kwargs: object) -> RemovableHandle:
        handle = getattr(super(SharingModule, self), name)(*args, **kwargs)
        vars(self)[OWN_HOOKS].add(handle.id)
        return handle

    return functools.wraps(getattr(nn.Module, name))(register)


def _shared(name: str) -> property:
    """A property that reads the model's attribute each time, as the model may replace it."""

    def write(self: SharingModule, value: object) -> None:
        self.__dict__[name] = value

    return property(lambda self: getattr(self.__dict__[MODEL], name), write)


# `ROOT_METHOD` is among these because a graph finds the model as the owner of that method.
for _name in (*nn_internals.MODULE_STATE, ROOT_METHOD, "state_dict", "load_state_dict"):
    setattr(SharingModule, _name, _shared(_name))
for _kind in ("forward", "forward_pre", "backward", "full_backward", "full_backward_pre"):
    setattr(SharingModule, f"register_{_kind}_hook", _noting_key(f"register_{_kind}_hook"))
