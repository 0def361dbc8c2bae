"""The graphs of ``torch.export``, and of the passes that start from it."""

import inspect
import itertools
import operator
import re
import types

import torch
from torch import fx, nn

from fxhooks.compat import dispatcher, nn_internals, pytrees
from fxhooks.errors import GuardError
from fxhooks.ir import nodes
from fxhooks.ir.signature import Convention
from fxhooks.objects import patterns, structures
from fxhooks.passes import dataflow

INPUT_CHECK = "_guards_fn"  # the child with which an exported module checks its inputs


def is_flattened(graph: fx.Graph) -> bool:
    """Whether the generated code turns nested arguments into a list, and the result back."""
    return pytrees.flattening_of(graph) is not None


def unflattened(source: fx.Graph) -> fx.Graph:
    """A copy of a graph that takes and returns what its module does, and needs no special code."""
    flattening = pytrees.flattening_of(source)
    assert flattening is not None
    names, in_spec, out_spec = flattening
    graph = fx.Graph()
    flat = source.find_nodes(op="placeholder")
    args, kwargs = pytrees.unflatten(flat, in_spec)
    copies: dict[fx.Node, fx.Node] = {}
    given = [*args, *kwargs.values()]
    names = [*names[: len(args)], *kwargs]
    inputs = [graph.placeholder(name) for name in names]
    for node, value in zip(inputs, given, strict=True):
        if isinstance(value, fx.Node):
            node.meta = dict(value.meta)
            copies[value] = node
            continue
        parts, spec = pytrees.flatten_with_keys(value)
        graph.call_function(require_structure, (node, _constant(graph, spec), str(node.target)))
        reads: dict[tuple[object, ...], fx.Node] = {(): node}
        for keys, part in parts:
            for depth, (is_attribute, key) in enumerate(keys):
                if keys[: depth + 1] not in reads:
                    read = getattr if is_attribute else operator.getitem
                    reads[keys[: depth + 1]] = graph.call_function(read, (reads[keys[:depth]], key))
            copies[part] = reads[keys]
    is_static = True
    for node in flat:
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor):
            sizes = tuple(size if isinstance(size, int) else None for size in example.shape)
            graph.call_function(require_shape, (copies[node], sizes, node.name))
            is_static &= None not in sizes
        elif isinstance(example, structures.LITERALS) and "val" in node.meta:
            graph.call_function(require_value, (copies[node], node.meta["val"], node.name))
        else:
            is_static = False
    results = graph.graph_copy(source, copies)
    results = list(results) if isinstance(results, tuple | list) else [results]
    if pytrees.has_only_builtin_containers(out_spec):
        graph.output(pytrees.unflatten(results, out_spec))
    else:
        nesting = _constant(graph, out_spec)
        graph.output(graph.call_function(pytrees.unflatten, (results, nesting)))
    if is_static:  # the checks above do its work, and unlike it they can be saved
        for node in graph.find_nodes(op="call_module", target=INPUT_CHECK):
            graph.erase_node(node)
    return graph


def order_keywords(graph: fx.Graph, source: fx.Graph, reference: fx.Graph) -> Convention:
    """Put the inputs that export was given by keyword in the order of the model's parameters.

    One that still is not at the model's position for it can only be given by keyword.

    Args:
        graph: what ``unflattened`` has made of ``source``.
    """
    inputs = graph.find_nodes(op="placeholder", sort=True)
    own = [node.target for node in reference.find_nodes(op="placeholder", sort=True)]
    start = len(_arranged(source, source.find_nodes(op="placeholder"))[0])
    rank = {name: index for index, name in enumerate(own)}
    keywords = sorted(inputs[start:], key=lambda node: rank.get(node.target, len(own)))
    body = next(node for node in graph.nodes if node.op != "placeholder")
    for node in keywords:
        body.prepend(node)
    moved = (n.target for index, n in enumerate(keywords, start) if rank.get(n.target) != index)
    return Convention(tuple(moved))


def _arranged(
    graph: fx.Graph, values: list[object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """The arguments of a call, from a value for each of an exported graph's inputs."""
    flattening = pytrees.flattening_of(graph)
    assert flattening is not None
    args, kwargs = pytrees.unflatten(values, flattening[1])
    return args, kwargs


def _constant(graph: fx.Graph, value: object) -> fx.Node:
    return graph.call_function(nodes.Constant(value))


def merge_repeated_dequantization(graph: fx.Graph) -> None:
    """PT2E dequantizes a value anew for each user. A hook needs one value that all of them use."""
    first: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        if dataflow.is_dequantize(node) and node.all_input_nodes[0].op != "get_attr":
            twin = first.setdefault(str((node.target, node.args, node.kwargs)), node)
            if twin is not node and not any(map(_writes, (*twin.users, *node.users))):
                node.replace_all_uses_with(twin)
                graph.erase_node(node)


def _writes(node: fx.Node) -> bool:
    return any(schema.is_mutable for schema in dispatcher.schemas_of(node.target))


def is_computation(node: fx.Node) -> bool:
    """Whether a node of an exported graph computes tensors. The others are moved about freely."""
    is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
    is_check = "assert" in str(node.target) or "constrain_range" in str(node.target)
    return "val" in node.meta and node.op == "call_function" and not is_number and not is_check


def is_operation(node: fx.Node) -> bool:
    """Whether a node is a computation that does the work of the code that it says it is from.

    Export moves a ``no_grad`` or ``autocast`` block into a graph of its own. The nodes that take
    its results only say which operation in there was the last.
    """
    runner = node.all_input_nodes[0] if node.target is operator.getitem else node
    return is_computation(node) and getattr(runner.target, "namespace", None) != "higher_order"


def open_modules(node: fx.Node) -> list[str]:
    """The paths of the modules that were running when a tracer made this node."""
    return [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]


def calls_by_path(graph: fx.Graph) -> dict[object, list[fx.Node]]:
    calls: dict[object, list[fx.Node]] = {}
    for call in graph.find_nodes(op="call_module", sort=True):
        calls.setdefault(call.target, []).append(call)
    return calls


def origins_of_layers(graph: fx.Graph, reference: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For the nodes that a strict export has made of layers, the call that each is a part of."""
    calls = calls_by_path(reference)

    def layer_of(node: fx.Node) -> str | None:
        return next((path for path in map(_as_path, open_modules(node)) if path in calls), None)

    work = (n for n in graph.nodes if is_operation(n) and not dataflow.changes_precision(n))
    runs: dict[str | None, list[list[fx.Node]]] = {}
    for path, run in itertools.groupby(work, layer_of):
        runs.setdefault(path, []).append(list(run))
    origins = {}
    for path, found in runs.items():
        if len(found) == len(calls.get(path, ())):
            for members, call in zip(found, calls[path], strict=True):
                origins.update(dict.fromkeys(members, call))
    return origins


def _as_path(source: str) -> str:
    """Dynamo spells ``layer1.0.conv`` as ``getattr(L['self'].layer1, '0').conv``."""
    return ".".join(re.findall(r"\w+", source.rpartition("L['self']")[2]))


def mode_flags(graph: fx.Graph) -> dict[fx.Node, bool]:
    """For each batch norm and dropout of an exported graph, whether it trains."""
    return {
        node: bool(value)
        for node in graph.nodes
        if hasattr(node.target, "overloadpacket")
        for declared, value in dispatcher.named_arguments(node.target, node.args, node.kwargs)
        if declared.name in ("train", "training")
    }


def is_own_hook(hook: object) -> bool:
    """Whether export has put this hook on its module. The graph checks its inputs without it."""
    return str(getattr(hook, "__module__", "")).startswith("torch.export")


def example_inputs(graph: fx.Graph) -> tuple[tuple[object, ...], dict[str, object]]:
    """Arguments like those that a graph was exported with, with zeros in the tensors."""
    values = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    for index, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            shape = [_example_number(size) for size in value.shape]
            values[index] = torch.zeros(shape, dtype=value.dtype, device=value.device)
        elif isinstance(value, torch.SymInt):
            values[index] = _example_number(value)
    return _arranged(graph, values)


def _example_number(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else int(size.node.hint or 2)  # int(size) would fix it


def modules_with_recorded_hooks(graph: fx.Graph, model: nn.Module) -> set[str]:
    """The paths of the hooked modules whose hooks may have added nodes during the export.

    Such a node was made during the module's call, but its stack trace lacks the module's forward.
    """
    found = set()
    for node in filter(is_computation, graph.nodes):
        frames = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
        remaining = iter([(filename, int(line)) for filename, line in frames])
        for path, _ in node.meta.get("nn_module_stack", {}).values():
            module = patterns.find_module(model, path)
            code = (
                getattr(inspect.unwrap(type(module).forward), "__code__", None)
                if module is not None
                else None
            )
            is_running = code is not None and code.co_name == "forward"
            if code is not None and is_running:
                is_running = any(frame in _lines_of(code) for frame in remaining)
            if module is not None and not is_running and nn_internals.has_hooks(module):
                found.add(path)
    return found


def _lines_of(code: types.CodeType) -> set[tuple[str, int | None]]:
    return {(code.co_filename, line) for *_, line in code.co_lines()}


# What an exported graph requires of its inputs.


@fx.has_side_effect
def require_structure(value: object, spec: object, name: str) -> None:
    if pytrees.flatten_with_keys(value)[1] != spec:
        raise _not_exported_for(name, "nested in another way")


@fx.has_side_effect
def require_shape(value: torch.Tensor, sizes: tuple[int | None, ...], name: str) -> None:
    pairs = zip(value.shape, sizes, strict=False)
    if value.dim() != len(sizes) or any(want is not None and got != want for got, want in pairs):
        raise _not_exported_for(name, f"of shape {sizes}, and this one is {tuple(value.shape)}")


@fx.has_side_effect
def require_value(value: object, expected: object, name: str) -> None:
    if not structures.is_same_constant(value, expected):
        raise _not_exported_for(name, f"that is {expected!r}")


def _not_exported_for(name: str, example: str) -> GuardError:
    return GuardError(
        f"This graph was exported for an argument `{name}` {example}. Export it again, with an "
        "example like this one or with dynamic_shapes=."
    )
