"""Pickling a plain GraphModule as its nodes.

Stock FX pickles the code, and traces that again on loading. The trace goes into whole functions,
takes each mode as a constant, and runs a node without a tensor input, such as the start of
``no_grad``, once and for all. So the loaded module would silently compute something else.
"""

import inspect
import operator
import pkgutil
import types
from collections.abc import Callable

from torch import fx

from fxhooks.assumptions.check import ORIGINALS
from fxhooks.compat import fx_internals
from fxhooks.compat.codegen import ExtensibleCodeGen
from fxhooks.ir import encoding
from fxhooks.ir.provenance import Provenance
from fxhooks.ir.signature import Convention

# By name, since `generator.load_plain` imports this file.
_LOADER = encoding.ByName("fxhooks.saved", "load_plain")


def make_savable(gm: fx.GraphModule) -> None:
    """Have a GraphModule that FX has made save itself in our format, unless its class says how."""
    if type(gm).__reduce__ is fx.GraphModule.__reduce__:
        type(gm).__reduce__ = reduce_plain  # type: ignore[method-assign,assignment]


def reduce_plain(gm: fx.GraphModule, cls: type = fx.GraphModule) -> tuple[object, ...]:
    """The value of ``__reduce__``, for a module that is to be loaded as a ``cls``."""
    codegen = fx_internals.codegen_of(gm.graph)
    known = getattr(codegen, "provenance", None)
    if known is None:  # only the code shows which parameters are keyword-only
        parameters = inspect.signature(gm.forward).parameters.values()
        keyword_only = (each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
        known = Provenance(convention=Convention(tuple(keyword_only)))
    saved = encoding.encode(gm.graph, known)
    own_codegen = codegen if isinstance(codegen, ExtensibleCodeGen) else None
    name = type(gm).__name__
    return _LOADER.find(), (encoding.FORMAT_VERSION, name, saved_state(gm), saved, cls, own_codegen)


def state_of(gm: fx.GraphModule) -> dict[str, object]:
    """A GraphModule's members, hooks and attributes, without its graph and its code."""
    skipped = {*fx_internals.GRAPH_MODULE_STATE, ORIGINALS}
    return {name: value for name, value in vars(gm).items() if name not in skipped}


def saved_state(gm: fx.GraphModule) -> dict[str, object]:
    """``state_of`` for pickle. A graph's constants are attributes, and may be functions."""
    return {name: by_name(value) for name, value in state_of(gm).items()}


def by_name(value: object) -> object:
    """The value, or a ``Later`` that finds it again, if pickle could not.

    That is so for an operator, an inner function, and a function that goes by another name.
    """
    if isinstance(found := encoding.encode_target(value), encoding.ByName):
        return Later(pkgutil.resolve_name, f"{found.module}:{found.name}")
    inner = isinstance(value, types.FunctionType) and encoding.InnerFunction.of(value)
    return Later(operator.methodcaller("find"), inner) if inner else value


class Later:
    """A call that is put off until loading: it is pickled as the call, and loads as its result."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[object, ...]:
        return self._call
