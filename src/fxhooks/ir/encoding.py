"""The saved form of a graph: a versioned list of nodes, and what the graph assumes.

Stock FX saves code and traces it again on loading, which would lose the shims' ``try``, the entry
check and every node that stock FX cannot trace.

A node's target is pickled as it is where pickle can find it by name. ``ByName``, ``Memoised`` and
``InnerFunction`` stand for the functions that it cannot. Our own symbols are named through the
table in ``fxhooks/saved.py``.
"""

import contextlib
import functools
import importlib
import inspect
import pickle
import sys
import types
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx

from fxhooks.assumptions import storage
from fxhooks.compat import dispatcher
from fxhooks.errors import FxHooksError
from fxhooks.ir import nodes
from fxhooks.ir.provenance import GraphSource, Provenance
from fxhooks.ir.signature import Convention

FORMAT_VERSION = 3

Loaded = TypeVar("Loaded")
Saved = dict[str, Any]
# The way to an inner function: at each level its name, and which of that name it is
Steps = tuple[tuple[str, int], ...]

_SAVED_META = (
    nodes.PLUMBING,
    nodes.NAME,
    nodes.TENSOR,
    nodes.SERIAL,
    nodes.ADDED_ID,
    nodes.BRANCH,
    nodes.HANDLERS,
    nodes.HELD,
    nodes.LINES,
    nodes.PART,
    nodes.PLACE,
    nodes.SOURCE,
    "stack_trace",
)


class NodeReference:
    """Stands for an earlier node among a saved node's arguments, by its position."""

    def __init__(self, index: int) -> None:
        self.index = index


class ByName(NamedTuple):
    """A function that pickle cannot find, because it goes by another name than its own."""

    module: str
    name: str

    def find(self) -> Any:
        return nodes.fetch(importlib.import_module(self.module), self.name)


class Memoised(NamedTuple):
    """A function under an ``lru_cache`` that no name leads to. Loading makes a new cache."""

    function: object
    options: Saved


class InnerFunction(NamedTuple):
    """A function that is defined inside ``outer``. Only its code is found again.

    Its cells are left empty: it is a template, which a ``structures.closure`` node fills.
    """

    outer: ByName
    steps: Steps

    @classmethod
    def of(cls, function: types.FunctionType) -> "InnerFunction | None":
        name, is_inner, _ = function.__qualname__.partition(".<locals>.")
        outer = ByName(function.__module__, name)
        with contextlib.suppress(AttributeError, ImportError):
            for steps, code in (
                _inner_code(inspect.unwrap(outer.find()).__code__) if is_inner else ()
            ):
                if code is function.__code__:
                    return cls(outer, steps)
        return None

    def find(self) -> types.FunctionType:
        outer = inspect.unwrap(self.outer.find())
        code = dict(_inner_code(outer.__code__))[self.steps]
        cells = tuple(types.CellType() for _ in code.co_freevars)
        function = types.FunctionType(code, outer.__globals__, None, None, cells)
        function.__qualname__ = f"{self.outer.name}.<locals>.{code.co_name}"
        return function


def _inner_code(code: types.CodeType) -> Iterator[tuple[Steps, types.CodeType]]:
    counts: Counter[str] = Counter()
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            step = inner.co_name, counts[inner.co_name]
            counts[inner.co_name] += 1
            yield (step,), inner
            yield from (((step, *steps), each) for steps, each in _inner_code(inner))


def new_module(version: int, cls: type[Loaded]) -> Loaded:
    """The first step of loading. It runs before any of the saved state is read."""
    if version > FORMAT_VERSION:
        raise FxHooksError(
            f"This traced module was saved in format version {version}, and this fxhooks reads "
            f"up to version {FORMAT_VERSION}. Upgrade fxhooks to load it."
        )
    return cls.__new__(cls)


def encode(graph: fx.Graph, known: Provenance) -> Saved:
    """Plain data for pickle: a row for each node, and the provenance by field."""
    references = {node: NodeReference(index) for index, node in enumerate(graph.nodes)}
    stacks: dict[object, object] = {}

    def stack_of(node: fx.Node) -> object:
        """One object for all the nodes of a call, which pickle then writes once."""
        stack = tuple((k, path) for k, (path, _) in node.meta.get("nn_module_stack", {}).items())
        return stacks.setdefault(stack, stack)

    rows = [
        (
            node.name,
            node.op,
            encode_target(node.target),
            *_plain((node.args, node.kwargs), references),
            node.type,
            {key: node.meta[key] for key in _SAVED_META if key in node.meta},
            stack_of(node),
        )
        for node in graph.nodes
    ]
    return {
        "nodes": rows,
        **storage.encode(known.assumptions),
        "convention": tuple(known.convention),
        "leaves": known.leaves,
        "functions": known.functions,
        "written": known.written,
        "is_provisional": known.is_provisional,
        "recipe": portable(known.recipe),
    }


def decode(saved: Saved, root: torch.nn.Module) -> tuple[fx.Graph, Provenance]:
    """The reverse of ``encode``, for a graph whose paths are those of ``root``."""
    classes = {path: type(module) for path, module in root.named_modules()}
    graph = fx.Graph()
    made: list[fx.Node] = []

    def resolve(value: Any) -> Any:
        return made[value.index] if isinstance(value, NodeReference) else value

    for name, op, target, args, kwargs, annotation, meta, stack in saved["nodes"]:
        args, kwargs = fx.node.map_aggregate((args, kwargs), resolve)
        node = graph.create_node(op, _decode_target(target), args, kwargs, name, annotation)
        node.meta.update(meta)
        if stack:
            node.meta["nn_module_stack"] = {key: (path, classes.get(path)) for key, path in stack}
        made.append(node)
    nodes.relink_node_hooks(graph)
    assumptions = storage.decode(saved)
    convention = Convention(*saved["convention"])
    # Format 1 has none of these, so its graphs never trace again.
    optional = ("functions", "written", "is_provisional", "recipe")
    later = {key: saved[key] for key in optional if key in saved}
    return graph, Provenance(assumptions, convention, saved["leaves"], **later)


def portable(recipe: GraphSource | None) -> GraphSource | None:
    """The recipe, unless an option cannot be saved, as a lambda in ``leaf_modules`` cannot."""
    try:
        pickle.dumps(recipe)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        warnings.warn(
            f"The options of this trace cannot be saved ({error}), so the module will not trace "
            "further graphs after loading. Select modules by path or by class.",
            stacklevel=2,
        )
        return None
    return recipe


def _plain(value: Any, references: dict[fx.Node, Any]) -> Any:
    """Arguments without nodes, and without FX's immutable containers, whose path is not ours."""
    if type(value) is tuple:
        return tuple([_plain(each, references) for each in value])
    if isinstance(value, list):
        return [_plain(each, references) for each in value]
    if isinstance(value, dict):
        return {key: _plain(each, references) for key, each in value.items()}
    return fx.map_arg(value, references.__getitem__)  # a node, or a slice or named tuple of them


def encode_target(target: Any) -> object:
    """The target itself, or a record of how to find it if pickle cannot."""
    if isinstance(target, nodes.Constant) and isinstance(target.value, types.FunctionType):
        hidden = _under_decorators(target.value)
        if hidden is not None and hidden.name != target.value.__qualname__:
            return nodes.Constant(hidden)
        return InnerFunction.of(target.value) or target
    if dispatcher.is_operator(target):
        return ByName("torch", f"ops.{target}")
    if hasattr(target, "cache_parameters"):
        inner = _under_decorators(target.__wrapped__) or target.__wrapped__
        return _under_decorators(target) or Memoised(inner, target.cache_parameters())
    if not isinstance(target, types.FunctionType | types.BuiltinFunctionType):
        return target
    for home in ("torch", "torch.nn.functional"):
        found = ByName(home, target.__name__)
        if vars(sys.modules[home]).get(found.name) is target:
            return found
    if "<" in target.__qualname__:
        for home in ("torch.nn.functional", target.__module__):
            for name, value in vars(sys.modules.get(home, torch)).items():
                if value is target:
                    return ByName(home, name)
    return target


def _under_decorators(function: types.FunctionType) -> ByName | None:
    """A name for a function, which follows ``__wrapped__`` if decorators hide the function."""
    name = ByName(function.__module__, function.__qualname__)
    with contextlib.suppress(AttributeError, ImportError):
        while name.find() is not function:
            name = name._replace(name=f"{name.name}.__wrapped__")
        return name
    return None


def _decode_target(target: object) -> Any:
    if isinstance(target, Memoised):
        return functools.lru_cache(**target.options)(_decode_target(target.function))
    if isinstance(target, nodes.Constant) and isinstance(target.value, ByName):
        return nodes.Constant(target.value.find())
    if isinstance(target, InnerFunction):
        return nodes.Constant(target.find())
    return target.find() if isinstance(target, ByName) else target
