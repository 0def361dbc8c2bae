"""The graphs of ``torch.export``, and of the passes that start from it."""

import functools
import inspect
import operator
import re
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import fx, nn

from fxhooks.compat import dispatcher, nn_internals, pytrees
from fxhooks.errors import GuardError
from fxhooks.ir import effects, nodes, shim_edits
from fxhooks.ir.signature import Convention
from fxhooks.ir.traced_graph import modules_round
from fxhooks.objects import patterns, structures
from fxhooks.passes import dataflow

INPUT_CHECK = "_guards_fn"  # the child with which an exported module checks its inputs


def is_flattened(graph: fx.Graph) -> bool:
    """Whether the generated code turns nested arguments into a list, and the result back."""
    return pytrees.flattening_of(graph) is not None


def unflattened(source: fx.Graph, reference: fx.Graph) -> tuple[fx.Graph, Convention]:
    """A copy of an exported graph that takes and returns nested values, as its module does.

    Export flattens the arguments and rebuilds the result in generated code. Here nodes do both, and
    check the inputs, so that any code generator can write the graph.

    Keyword inputs are put in the order that they have in ``reference``. One that still is not at
    its position there becomes keyword-only, which the returned ``Convention`` says.
    """
    names, in_spec, out_spec = cast(tuple, pytrees.flattening_of(source))
    flat = source.find_nodes(op="placeholder")
    args, kwargs = pytrees.unflatten(flat, in_spec)
    rank = {node.target: index for index, node in enumerate(reference.find_nodes(op="placeholder"))}
    keywords = sorted(kwargs, key=lambda name: rank.get(name, len(rank)))
    given = dict(zip(names, args, strict=False)) | {name: kwargs[name] for name in keywords}
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    inputs = {name: graph.placeholder(name) for name in given}

    @functools.cache
    def read(name: str, steps: tuple[tuple[bool, Any], ...]) -> fx.Node:
        if not steps:
            return inputs[name]
        reader = getattr if steps[-1][0] else operator.getitem
        return graph.call_function(reader, (read(name, steps[:-1]), steps[-1][1]))

    for name, value in given.items():
        parts, spec = pytrees.flatten_with_keys(value)
        if isinstance(value, fx.Node):
            inputs[name].meta = dict(value.meta)
        else:
            nesting = graph.call_function(nodes.Constant(spec))
            graph.call_function(require_structure, (inputs[name], nesting, name))
        copies |= {part: read(name, steps) for steps, part in parts}
    are_checked = [_add_input_check(copies[node], node) for node in flat]
    results = graph.graph_copy(source, copies)
    results = list(results) if isinstance(results, tuple | list) else [results]
    if pytrees.has_only_builtin_containers(out_spec):
        graph.output(pytrees.unflatten(results, out_spec))
    else:
        nesting = graph.call_function(nodes.Constant(out_spec))
        graph.output(graph.call_function(pytrees.unflatten, (results, nesting)))
    if all(are_checked):  # our checks do its work, and unlike it they can be saved
        for node in graph.find_nodes(op="call_module", target=INPUT_CHECK):
            graph.erase_node(node)
    moved = (name for index, name in enumerate(keywords, len(args)) if rank.get(name) != index)
    return graph, Convention(tuple(moved))


def _add_input_check(node: fx.Node, placeholder: fx.Node) -> bool:
    """Add a check of what export assumed of an input. Return whether it checks all of that."""
    example: Any = placeholder.meta.get("val", patterns.MISSING)
    if isinstance(example, torch.Tensor):
        sizes = tuple(size if isinstance(size, int) else None for size in example.shape)
        node.graph.call_function(require_shape, (node, sizes, placeholder.name))
        return None not in sizes
    if is_literal := type(example) in structures.LITERALS:
        node.graph.call_function(require_value, (node, example, placeholder.name))
    return is_literal


def example_inputs(graph: fx.Graph) -> tuple[tuple[object, ...], dict[str, object]]:
    """Arguments like those that a graph was exported with, with zeros in the tensors."""

    def example(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.zeros([*map(example, value.shape)], dtype=value.dtype, device=value.device)
        # int(value) would fix a free size.
        return int(value.node.hint or 2) if isinstance(value, torch.SymInt) else value

    values = [example(node.meta.get("val")) for node in graph.find_nodes(op="placeholder")]
    return pytrees.unflatten(values, cast(tuple, pytrees.flattening_of(graph))[1])


def merge_repeated_dequantization(graph: fx.Graph, root: nn.Module) -> None:
    """PT2E dequantizes a value anew for each user. A hook needs one value that all of them use."""
    first: dict[str, fx.Node] = {}
    for node in [n for n in graph.nodes if dataflow.conversion(n, root) == dataflow.DEQUANTIZE]:
        twin = first.setdefault(str((node.target, node.args, node.kwargs)), node)
        if twin is not node and node.all_input_nodes[0].op != "get_attr":
            users = (*twin.users, *node.users)
            if not any(s.is_mutable for user in users for s in dispatcher.schemas_of(user.target)):
                shim_edits.replace_by(node, twin)


def is_computation(node: fx.Node) -> bool:
    """Whether a node of an exported graph computes tensors, and is no size and no assertion."""
    is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
    is_check = "assert" in str(node.target) or "constrain_range" in str(node.target)
    return "val" in node.meta and node.op == "call_function" and not is_number and not is_check


def does_own_work(node: fx.Node) -> bool:
    """Whether a node is a computation whose ``meta`` truly says which code it comes from.

    Export moves a ``no_grad`` or ``autocast`` block into a graph of its own. The node that runs
    that graph, and those that take its results, only name the block's last operation.
    """
    runner = node.all_input_nodes[0] if node.target is operator.getitem else node
    return is_computation(node) and getattr(runner.target, "namespace", None) != "higher_order"


def returns_its_input(node: fx.Node) -> bool:
    """Whether a node of an exported graph gives the very tensor that it takes."""
    name = effects.name_of(node).partition(".")[0]
    if name not in ("to", "type_as", "contiguous") or not hasattr(node.target, "overloadpacket"):
        return False
    old, new = node.all_input_nodes[0].meta.get("val"), node.meta.get("val")
    return not (old is None or new is None) and (old.dtype, old.device) == (new.dtype, new.device)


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


def modules_with_recorded_hooks(graph: fx.Graph, model: nn.Module) -> Iterator[str]:
    """The paths of the hooked modules whose hooks may have added nodes during the export.

    Such a node was made during the module's call, but its stack trace lacks the module's forward.
    """
    for node in filter(is_computation, graph.nodes):
        frames = iter(re.findall(r'File "(.*)", line (\d+)', node.stack_trace or ""))
        for path in modules_round(node):
            module = patterns.find_module(model, path)
            is_outside = module is not None and not _reaches(frames, module)
            if is_outside and nn_internals.has_hooks(module):
                yield path


def _reaches(frames: Iterator[tuple[str, str]], module: nn.Module) -> bool:
    """Take frames up to the first that is in the module's ``forward``, and say if there is one."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or code.co_name != "forward":
        return False
    lines = {(code.co_filename, str(line)) for *_, line in code.co_lines()}
    return any(frame in lines for frame in frames)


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


INPUT_GUARDS = (require_structure, require_shape, require_value)
