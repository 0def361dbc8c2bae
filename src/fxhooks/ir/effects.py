"""What a node does besides giving a value: what it writes to, and what its value may share.

The answers come from operators' schemas, from PyTorch's naming conventions (``add_``,
``inplace=True``, ``out=``), from the lists of exceptions below, and from the run on examples if
there was one. ``memory.py`` turns them into an alias analysis of a whole graph.
"""

import functools
import itertools
import operator
import re
from types import FunctionType
from typing import Any

import torch
from torch import fx, nn

from fxhooks import shims
from fxhooks.compat import dispatcher, nn_internals
from fxhooks.ir import guards, nodes
from fxhooks.objects import structures

# Keys of Node.meta, for what the run on examples has shown
SEEN_TO_SHARE = "fxhooks_shares"  # its value shared memory with an input
SEEN_TO_WRITE = "fxhooks_writes"  # the positions of the arguments that it changed

# For each operator such as `iadd`, its out-of-place form
IN_PLACE_OPERATORS = {
    getattr(operator, f"i{name.rstrip('_')}"): getattr(operator, name)
    for name in (
        *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"),
        *("lshift", "rshift", "and_", "or_", "xor"),
    )
}
_AUGMENTED = tuple(IN_PLACE_OPERATORS)
_WRITERS = (
    *_AUGMENTED,
    operator.setitem,
    operator.delitem,
    setattr,
    delattr,
    structures.refill,
    structures.amend,
)
_SIZE_ATTRIBUTES = ("shape", "ndim", "dtype", "device")
_SIZE_CALLS = ("size", "dim", "ndimension", "numel", "len", "sym_size", "sym_numel", "sym_stride")
_RANDOM = ("rand", "dropout", "bernoulli", "multinomial", "normal", "poisson", "gumbel", "rrelu")
# How the names of torch.distributed's collective operations begin
COLLECTIVES = re.compile("all_|reduce|broadcast|gather|scatter|i?send|i?recv|.*barrier|batch_i")
# Calls that order the work of streams or of processes, which no edge of a graph shows
_WAITS = ("synchronize", "wait", "wait_stream", "wait_event", "record", "record_event")
# Functions of Python and PyTorch whose effects reach beyond their arguments
_OUTSIDE = ("checkpoint", "print", "manual_seed", "next", "save", "from_file", "synchronize")
# Calls that change their arguments, or what autograd does with them, though no name says so
_HIDDEN_WRITERS = (
    *("batch_norm", "instance_norm", "embedding", "embedding_bag"),
    *("register_hook", "retain_grad", "backward", "grad", "record_stream"),
)
# Operators whose schemas promise a new tensor, but which may return their input or a view of it
_HIDDEN_VIEWS = (
    "dropout",
    "einsum",
    "type_as",
    "atleast",
    "broadcast",
    "meshgrid",
    "to_",
    "cartesian_prod",
)
# Words in the class names of layers that may return their input or a view of it
_PASSING_LAYERS = (
    "Identity",
    "Dropout",
    "Flatten",
    "Unflatten",
    "Rearrange",
    "Reduce",
    "Shuffle",
    "Parallel",
)


def name_of(node: fx.Node) -> str:
    """The name of a node's function or method, or the path of its module or attribute."""
    target = node.target
    return target if isinstance(target, str) else str(getattr(target, "__name__", ""))


def reads_size(node: fx.Node) -> bool:
    """Whether a node only looks at its input's shape, dtype or device, and not at its values."""
    if node.target is getattr:
        return node.args[1] in _SIZE_ATTRIBUTES
    is_call = node.op in ("call_function", "call_method")
    return is_call and name_of(node).partition(".")[0] in _SIZE_CALLS


def module_in(value: object) -> str | None:
    """The path of the module that a node from ``nodes.add_module_value`` gives; else ``None``."""
    if not (isinstance(value, fx.Node) and value.target is getattr and value.args[1] == "__self__"):
        return None
    path, _, name = str(value.all_input_nodes[0].target).rpartition(".")
    return path if name == nodes.ROOT_METHOD else None


def is_augmented_assignment(node: fx.Node) -> bool:
    """Whether the node is ``a += b`` or its like."""
    return nodes.target_in(node, _AUGMENTED)


def is_standard_layer(module: nn.Module) -> bool:
    """Whether this is a layer of PyTorch or einops, which FX never looks into."""
    cls: Any = type(module)
    if cls.__module__ == nn.utils.parametrize.__name__ and cls.__name__.startswith("Parametrized"):
        cls = cls.__bases__[0]
    packages = ("torch.nn", "torch.ao.nn", "einops.layers")
    return cls.__module__.startswith(packages) and not issubclass(cls, nn.Sequential)


def layers_of(module: nn.Module) -> list[nn.Module] | None:
    """The standard layers that a module runs one after another; ``None`` if it does more."""
    if is_standard_layer(module):
        return [module]
    cls = type(module)
    is_sequence = issubclass(cls, nn.Sequential) and cls.forward is nn.Sequential.forward
    if not is_sequence or "forward" in vars(module):
        return None
    inside = [layers_of(child) for child in nn_internals.child_table(module).values()]
    return None if None in inside else [layer for each in inside for layer in each or ()]


def _reached_by_input(module: nn.Module) -> list[nn.Module]:
    """The layers of a module that get its input itself, or a view of it."""
    layers = layers_of(module) or []
    return layers[: 1 + len(list(itertools.takewhile(_passes_input, layers)))]


def _passes_input(layer: nn.Module) -> bool:
    name = type(layer).__name__
    return bool(getattr(layer, "inplace", False)) or any(word in name for word in _PASSING_LAYERS)


def is_library_function(target: Any) -> bool:
    """Whether a function follows PyTorch's or Python's conventions on side effects."""
    package = str(getattr(target, "__module__", None) or "torch").partition(".")[0]
    known = package in ("torch", "einops", "math", "numpy", "_operator", "builtins", "fxhooks")
    return known and getattr(target, "__name__", "") not in _OUTSIDE and not is_collective(target)


def is_collective(target: object) -> bool:
    """Whether this is a function of ``torch.distributed`` in which other processes take part."""
    if type(target) is not FunctionType or not str(target.__module__).endswith("distributed_c10d"):
        return False
    return bool(COLLECTIVES.match(target.__name__))


def is_opaque(node: fx.Node, root: nn.Module) -> bool:
    """Whether the node runs *unseen code*, which may write to its inputs or return one of them.

    That is a function that is kept whole, or a leaf that is more than standard layers.
    """
    if node.op == "call_module":
        return layers_of(root.get_submodule(name_of(node))) is None
    if node.op == "call_method":
        return not hasattr(torch.Tensor, name_of(node)) or node.target == "__call__"
    return node.op == "call_function" and not is_library_function(node.target)


def written_by(node: fx.Node, root: nn.Module) -> list[fx.Node]:
    """The inputs that the node may change in place."""
    if node.op not in ("call_function", "call_method", "call_module"):
        return []
    if is_opaque(node, root):
        return node.all_input_nodes
    seen = [node.args[index] for index in node.meta.get(SEEN_TO_WRITE, ())]
    name = name_of(node).partition(".")[0]
    written: list[Any] = [node.kwargs.get("out"), seen]
    if node.op == "call_module":
        layers = _reached_by_input(root.get_submodule(name_of(node)))
        if any(getattr(layer, "inplace", False) for layer in layers):
            written += node.all_input_nodes
    elif name in _HIDDEN_WRITERS:
        # Running statistics and renormed embeddings follow the input, which itself stays.
        written += node.all_input_nodes[name.startswith(("batch", "instance", "embed")) :]
    elif any(schema.is_mutable for schema in _overloads(node.target)):
        written += node.all_input_nodes
    elif (
        nodes.target_in(node, _WRITERS) or node.kwargs.get("inplace") or _ends_in_place(node, name)
    ):
        written += node.args[:1] or node.all_input_nodes[:1]
    return nodes.nodes_in(written)


def only_rebinds(node: fx.Node) -> bool:
    """Whether the node gives a container or a module other parts, and changes no tensor."""
    if nodes.target_in(node, (setattr, delattr)):
        return module_in(node.args[0]) is not None
    return nodes.target_in(node, (structures.refill, structures.amend))


def writes_for_sure(node: fx.Node, root: nn.Module) -> bool:
    """Whether ``written_by`` knows that the node writes, and does not only fear it."""
    if node.op == "call_module":
        return bool(getattr(root.get_submodule(name_of(node)), "inplace", False))
    return not is_opaque(node, root) and name_of(node) not in _HIDDEN_WRITERS


def _overloads(target: Any) -> list[Any]:
    """An operator's schemas, without its ``out=`` variants unless it has no others."""
    schemas = dispatcher.schemas_of(target)
    return [each for each in schemas if not any(a.is_out for a in each.arguments)] or schemas


def _ends_in_place(node: fx.Node, name: str) -> bool:
    is_operator = getattr(node.target, "__module__", None) == "_operator"  # and_, or_, not_
    return name.endswith("_") and not name.endswith("__") and not is_operator


def is_random(node: fx.Node) -> bool:
    """Whether a function or method may draw random numbers, going by its name alone.

    This errs towards yes, for code that moves or erases nodes. ``draws.py`` also looks at rates,
    modes and layers, for the extractor, which must not keep a node needlessly.
    """
    return node.op != "call_module" and any(word in name_of(node) for word in _RANDOM)


def must_run(node: fx.Node) -> bool:
    """Whether a node runs even if its value is unused: a check, a switch, a wait, a collective."""
    checks = (
        guards.guard,
        guards.check,
        structures.throw,
        dispatcher.assert_true,
        dispatcher.check_with,
    )
    if nodes.target_in(node, checks) or is_collective(node.target):
        return True
    return node.op in ("call_function", "call_method") and name_of(node) in (
        "switch_grad",
        "manual_seed",
        *_WAITS,
    )


def shared_with(node: fx.Node, root: nn.Module) -> list[fx.Node]:
    """The inputs whose memory the node's value may share."""
    if node.meta.get(SEEN_TO_SHARE) or str(getattr(node.target, "__module__", "")).startswith(
        "einops"
    ):
        return node.all_input_nodes
    if node.op == "call_module":
        layers = layers_of(root.get_submodule(name_of(node))) or []
        return node.all_input_nodes if all(map(_passes_input, layers)) else []
    if node.target is shims.leave:
        return node.all_input_nodes[1:]
    if nodes.is_argument(node):
        return nodes.nodes_in(nodes.given_argument(node))
    if node.target is shims.enter or nodes.target_in(node, (guards.guard, guards.has_type)):
        return []
    if is_opaque(node, root):
        return node.all_input_nodes
    written = written_by(node, root)
    if written and name_of(node) not in _HIDDEN_WRITERS:
        return written
    if reads_size(node):
        return []
    if nodes.target_in(node, (operator.getitem, getattr)) or node.op == "call_method":
        # A method that is no operator, such as float(), may return the tensor itself.
        is_fresh = node.op == "call_method" and _gives_new_tensor(name_of(node))
        return [] if is_fresh else node.all_input_nodes[:1]
    is_arithmetic = getattr(node.target, "__module__", None) == "_operator"
    if is_arithmetic and node.meta.get(nodes.TENSOR) and node.target is not operator.pos:
        return []
    return [] if not is_arithmetic and _gives_new_tensor(name_of(node)) else node.all_input_nodes


@functools.cache
def _gives_new_tensor(name: str) -> bool:
    """Whether the ATen operator of this name surely returns no view of an input."""
    schemas = _overloads(getattr(torch.ops.aten, name, None))
    if name == "interpolate" or name.startswith(("adaptive_", "max_pool")):
        return True
    if not schemas or any(word in name for word in _HIDDEN_VIEWS) or name in ("cpu", "cuda"):
        return False
    tensors = [each for schema in schemas for each in schema.returns if "Tensor" in str(each.type)]
    return not any(each.alias_info for each in tensors)
