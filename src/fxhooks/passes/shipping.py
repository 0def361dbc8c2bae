"""Exporting a stripped module: to TorchScript, to a folder, or to a pickle without fxhooks."""

import functools
import keyword
import operator
import os
import pkgutil
import textwrap
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import fx, nn

from fxhooks.codegen.plain_saving import Later, by_name, saved_state
from fxhooks.compat import einops_recipes, nn_internals
from fxhooks.compat.codegen import import_block
from fxhooks.errors import GuardError
from fxhooks.ir import guards, modes, nodes, shim_edits
from fxhooks.ir.call_tree import CallTree
from fxhooks.objects import structures
from fxhooks.objects.files import replacing
from fxhooks.objects.patterns import find_module
from fxhooks.passes.module_values import WholeModule
from fxhooks.passes.transformed import is_container

# The regions whose context managers are decorators too
_DECORATORS = modes.CONTEXTS.keys() - {"device", "StreamContext"}
_MODULE_FILE = """\
from pathlib import Path

{imports}


class {name}(torch.nn.Module):
    def __init__(self):
        super().__init__()
        vars(self).update(torch.load(Path(__file__).with_name("state.pt"), weights_only=False))

{forward}
"""


def write_folder(gm: fx.GraphModule, folder: str | os.PathLike[str], name: str) -> None:
    """As stock ``to_folder``, whose file lacks the imports, the constants and the root's mode."""
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"module_name must be a name for a Python class, not {name!r}.")
    code = gm.recompile()
    forward = textwrap.indent(code.src[code.src.index("def forward(") :], "    ")
    source = _MODULE_FILE.format(imports=import_block(code), name=name, forward=forward)
    (home := Path(folder)).mkdir(exist_ok=True)
    # No file takes the place of an earlier one until both are written.
    with replacing(home / "module.py") as module, replacing(home / "state.pt") as state:
        torch.save(saved_state(gm), state)
        module.write_text(source, encoding="utf-8")
    with replacing(home / "__init__.py") as package:
        package.write_text(f"from .module import {name}\n", encoding="utf-8")


def make_scriptable(graph: fx.Graph) -> dict[str, object]:
    """Rewrite what TorchScript cannot compile. Returns the attributes that the module needs."""
    body = nodes.first_of_body(graph)
    for node in graph.find_nodes(op="placeholder"):
        if node.target.startswith("*") and all(map(_is_only_checked, node.users)):
            _erase_with_users(node)  # it was empty in the trace
        elif node.type == torch.Tensor | None and not all(map(_is_only_checked, node.users)):
            # A graph never uses an argument that it has assumed to be None.
            with graph.inserting_before(body):
                tensor = graph.call_function(require_tensor, (node, node.target))
            node.replace_all_uses_with(tensor, lambda user, tensor=tensor: user is not tensor)
    for node in graph.find_nodes(op="call_function", target=nn.functional.pad):
        if isinstance(value := node.kwargs.get("value"), int):  # TorchScript takes only a float
            node.update_kwarg("value", float(value))
    return einops_recipes.rewrite_calls(graph)


def require_tensor(value: torch.Tensor | None, name: str) -> torch.Tensor:
    """Narrow an optional argument to a tensor, for TorchScript's type checker."""
    if value is None:
        raise GuardError("This graph was traced with a tensor as its argument " + name)
    return value


def _is_only_checked(node: fx.Node) -> bool:
    """Whether a node is a guard, or a condition that only leads to guards."""
    is_condition = node.meta.get(nodes.PLUMBING) and node.users
    return all(map(_is_only_checked, node.users)) if is_condition else node.target is guards.guard


def _erase_with_users(node: fx.Node) -> None:
    while node.users:
        _erase_with_users(next(iter(node.users)))
    node.graph.erase_node(node)


def replace_helpers(graph: fx.Graph) -> dict[str, object]:
    """Replace our nodes and containers by others that need only PyTorch and Python.

    Returns:
        The attributes that the graph's module then needs.
    """
    attributes: dict[str, object] = {nn_internals.CHILDREN: _stock_children(graph.owning_module)}

    def constant(value: object) -> fx.Node:
        name = f"_portable{len(attributes)}"
        attributes[name] = value
        return graph.create_node("get_attr", name)

    _replace_objects(graph, constant)
    for node in graph.nodes:
        with graph.inserting_before(node):
            if new := _stock_node(node, constant):
                shim_edits.replace_by(node, new)
    _replace_regions(graph, constant)
    called: tuple[Any, ...] = (*(node.target for node in graph.nodes), *attributes.values())
    ours = [each for each in called if str(getattr(each, "__module__", "")).startswith("fxhooks.")]
    if names := ", ".join(sorted({each.__name__ for each in ours})):
        message = f"What is saved of this graph needs fxhooks to load, since it calls: {names}."
        warnings.warn(message, stacklevel=3)
    return attributes


def _stock_children(module: Any) -> dict[str, Any]:
    """A module's children, with a bare ``nn.Module`` in the place of each of our containers."""
    children = dict(nn_internals.child_table(module))
    for name, child in children.items():
        if is_container(child) or isinstance(child, WholeModule):
            children[name] = stock = nn.Module()
            vars(stock).update(vars(child) | {nn_internals.CHILDREN: _stock_children(child)})
    return children


def _stock_node(node: Any, constant: Callable[[object], fx.Node]) -> fx.Node | None:
    """A new node that does the work of one of our simple helpers; ``None`` for any other node."""
    function, method = node.graph.call_function, node.graph.call_method
    match node.target, *node.args:
        case modes.switch_grad, enabled:
            return function(torch.set_grad_enabled, (enabled,))
        case guards.truth, value, _:
            return function(bool, (value,))
        case structures.bind, unbound, owner:
            return method("__get__", (unbound, owner))
        case structures.partial, callee, args, keywords:
            return function(functools.partial, (callee, *args), keywords)
        case structures.augment, name, *operands:
            return method("__call__", (constant(getattr(operator, name)), *operands))
        case structures.enum_member | structures.global_variable, module, *names:
            return function(pkgutil.resolve_name, (f"{module}:{'.'.join(filter(None, names))}",))
        case structures.set_aside, value:
            method("copy_", (value, kept := method("clone", (value,))))
            return kept
        case (str(path),) if isinstance(find_module(node.graph.owning_module, path), WholeModule):
            return node.graph.create_node("get_attr", f"{path}.module")
    return None


def _replace_objects(graph: fx.Graph, constant: Callable[[object], fx.Node]) -> None:
    """Spell out ``structures.build`` and ``amend``, which bypass the methods of the class."""
    storages: dict[fx.Node, Any] = {n: n.target for n in graph.nodes if n.target in (list, dict)}
    writes = []
    for node in list(graph.nodes):
        if not nodes.target_in(node, (structures.build, structures.amend)):
            continue
        value, items, fields = cast(tuple[fx.Node, dict, dict], node.args)
        with graph.inserting_before(node):
            if node.target is structures.build:
                cls = nodes.fetch(graph.owning_module, str(value.target))
                storage = structures.storage_of_class(cls) or object
                given: tuple[Any, ...] = (tuple(items.values()),) if storage is tuple else ()
                value = graph.call_method("__new__", (constant(storage), value, *given))
                storages[value], items = storage, {} if given else items
            elif value not in storages and items:
                continue
            for key, item in items.items():
                method = "append" if storages[value] is list else "__setitem__"
                given = (item,) if storages[value] is list else (key, item)
                writes.append(graph.call_method(method, (constant(storages[value]), value, *given)))
            for field in fields.items():
                writes.append(graph.call_method("__setattr__", (constant(object), value, *field)))
        shim_edits.replace_by(node, value)
    if writes:  # the result uses them, so that no pass takes them for dead code
        output = graph.output_node()
        with graph.inserting_before(output):
            output.args = (graph.call_function(operator.getitem, ((*output.args, *writes), 0)),)


def _replace_regions(graph: fx.Graph, constant: Callable[[object], fx.Node]) -> None:
    """Run each node of a region under a decorator, as ``torch.no_grad()(self.fc)(x)`` does.

    Stock code has no ``try``, so a region that one node opens would stay open after an error.
    """
    tree = CallTree(graph)
    regions = dict.fromkeys(span.start for span in tree.spans if span.start.args[0] in _DECORATORS)
    for node in list(graph.nodes):
        around = [span.start for span in tree.open_at(node) if span.start in regions]
        is_edge = nodes.target_in(node, (modes.open_mode, modes.close_mode))
        if not around or is_edge or node.op == "get_attr":
            continue
        args = node.args
        with graph.inserting_before(node):
            if node.op == "call_module":
                callee = graph.create_node("get_attr", node.target)
            elif node.op == "call_method":
                callee, args = graph.call_function(getattr, (args[0], node.target)), args[1:]
            else:
                callee = constant(node.target)
            for start in around:
                context = modes.CONTEXTS[str(start.args[0])]
                decorator = graph.call_function(context, start.args[1:], start.kwargs)
                callee = graph.call_method("__call__", (decorator, callee))
            shim_edits.replace_by(node, graph.call_method("__call__", (callee, *args), node.kwargs))
    for start in reversed(regions):
        _erase_with_users(start)


def reduce_portably(gm: fx.GraphModule) -> tuple[object, ...]:
    """The value of ``__reduce__``: the calls of FX's public API that build this module again.

    Pickle makes each call once, so a node's arguments lead to the nodes that were made before it.
    """
    graph = Later(fx.Graph)
    made: dict[fx.Node, Any] = {}
    for node in gm.graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), made.__getitem__)
        fields = node.op, by_name(node.target), args, dict(kwargs), node.name, node.type
        made[node] = Later(fx.Graph.create_node, graph, *fields)
    module = Later(fx.GraphModule, nn.Module(), Later(fx.Graph), type(gm).__name__)
    steps = [*made.values(), Later(setattr, module, "graph", graph), module]
    return operator.getitem, (steps, -1), saved_state(gm)
