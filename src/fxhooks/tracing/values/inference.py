"""What can be told of an operation's result, from its inputs and from its run on examples."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxhooks.ir import effects
from fxhooks.tracing.examples.evaluation import Outcome
from fxhooks.tracing.options import Args
from fxhooks.tracing.values.knowledge import IMMUTABLE, Knowledge
from fxhooks.tracing.values.proxies import Value

SIZES = {"shape": torch.Size, "size": torch.Size, "numel": int, "nelement": int, "len": int}
# The same for all inputs of one rank, dtype and device
PROPERTIES = {
    **dict.fromkeys(("dim", "ndim", "ndimension", "element_size", "get_device"), int),
    **dict.fromkeys(("is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested"), bool),
    **dict.fromkeys(("is_floating_point", "is_complex", "is_quantized", "is_mps"), bool),
    **dict.fromkeys(("dtype", "result_type"), torch.dtype),
    "device": torch.device,
    "layout": torch.layout,
    "type": Tensor,
}
# They follow how the model is called, not what its tensors hold.
CIRCUMSTANCES = ("requires_grad", "grad_fn", "grad", "is_leaf", "is_contiguous", "stride")

_TUPLES = (
    *("split", "chunk", "unbind", "tensor_split", "split_with_sizes", "hsplit", "vsplit", "dsplit"),
    *("sort", "topk", "kthvalue", "mode", "cummax", "cummin", "aminmax", "var_mean", "std_mean"),
    *("meshgrid", "broadcast_tensors", "svd", "qr", "pack", "multi_head_attention_forward"),
)
_NOT_ALWAYS_TENSORS = ("max", "min", "median", "where", "nonzero", "unique", "unpack", "linalg")
_NUMBERS = ("item", "tolist", "numpy", "finfo", "iinfo")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "contains")
_EXACT = ("add", "sub", "mul", "floordiv", "mod", "neg", "abs")
_LOOKUPS = ("getitem", "get", "pop")
# The class of a function's result, by the function's id
_RESULTS: dict[int, type] = {id(id): int, id(operator.is_): bool, id(operator.is_not): bool}
_RESULTS |= {id(cls): cls for cls in (int, float, range, torch.Size, torch.Generator)}


class Operation(NamedTuple):
    op: str
    callee: Any
    name: str  # of the function, the method, or the attribute that is read
    args: Args
    inputs: list[Knowledge]
    first: Knowledge  # of the first argument; blank if that is no proxy
    unseen: bool


def before_running(operation: Operation) -> Knowledge:
    """What is known of a result without running the operation: its flags and a guessed class."""
    op, callee, name, args, inputs, first, unseen = operation
    known = Knowledge(visible=op == "call_module")
    for each in inputs:
        known.visible |= each.visible
        known.from_data |= each.from_data
        known.volatile |= each.volatile
        known.stateful |= each.stateful
    if op == "call_module" or unseen:
        known.from_data, known.foreign, known.from_unseen = True, True, unseen
        if op == "call_module" and returns_one_tensor(callee):
            known.kind = Tensor
        elif type(callee) is nn.Identity:
            known.kind, known.uncertain = first.kind, first.uncertain
        else:
            known.uncertain = True
        return known
    classes = tuple(each.fx_known.kind if type(each) is Value else type(each) for each in args)
    known.kind = guess(op, callee, name, classes)
    if (name in _LOOKUPS or callee is getattr) and not first.is_tensor and known.kind is None:
        known.foreign, known.from_unseen = first.foreign, first.from_unseen
        is_named = classes[1:2] == (str,) and (first.foreign or first.kind is torch.device)
        known.uncertain = first.uncertain or is_named
    # `x.grad` may be None, and the class of `2 ** n` follows its value.
    known.foreign |= callee is getattr and known.kind is None
    known.foreign |= callee in (min, max, pow, operator.pow) and known.kind is not Tensor
    if first.origin and (callee in effects.IN_PLACE_OPERATORS or name.endswith("_")):
        known.origin = first.origin
    return known


def learn(known: Knowledge, outcome: Outcome, unseen: bool) -> None:
    """Update ``known`` with the value and the findings of a run on the examples."""
    known.value, known.kind, known.uncertain = outcome.value, type(outcome.value), False
    known.volatile |= outcome.findings.shaped_by_data
    known.from_data |= outcome.findings.drew_random
    known.has_read_data = unseen and (outcome.findings.read_data or known.volatile)


def tell_sizes_from_data(known: Knowledge, operation: Operation) -> None:
    """Correct the flags that a result has inherited, so that a size does not count as data.

    A guard on a size rarely misses, while one on a tensor's contents would miss at most calls.
    """
    op, callee, name, _, inputs, first, unseen = operation
    if op == "call_module":
        name, first = "", Knowledge()
    known.stateful &= not (known.is_tensor or unseen)
    if known.is_tensor:
        # A size that was computed from data makes a tensor whose shape follows data.
        if name == "getitem" or getattr(callee, "__module__", None) != "_operator":
            known.volatile |= any(each.from_data and each.kind is int for each in inputs)
        if name.endswith("_") or name == "setitem" or name[1:] in ("add", "sub", "mul"):
            first.from_data |= known.from_data
    elif name in SIZES and first.kind is not range:
        known.from_data = known.from_data and not first.is_tensor and first.kind is not None
    elif name in PROPERTIES or name in CIRCUMSTANCES:
        known.from_data, known.volatile = False, name in CIRCUMSTANCES
    elif known.foreign and known.is_known:
        # Numbers that a leaf returns are sizes, unless it was seen to read data.
        known.has_read_data |= first.has_read_data
        known.from_data = known.has_read_data or known.kind not in IMMUTABLE


def guess(op: str, target: object, name: str, args: tuple[type | None, ...]) -> type | None:
    """The class of an operation's result. ``args`` holds the class of each argument, if known."""
    home = str(getattr(target, "__module__", ""))
    if id(target) in _RESULTS:
        return _RESULTS[id(target)]
    if target is min or target is max:
        return _guess_arithmetic("add", args)
    if type(target).__name__ == "ufunc" or home.startswith("numpy"):
        return None
    if name == "size" and len(args) > 1:
        return int
    if name in SIZES or name in PROPERTIES:
        return SIZES.get(name) or PROPERTIES[name]
    if name.startswith("is_") or name in ("equal", "allclose"):
        return bool
    if target is getattr:
        return Tensor if name in ("T", "mT", "H", "mH", "data", "real", "imag") else None
    if target is operator.getitem:
        if args[0] is torch.Size:
            return torch.Size if args[1] is slice else int
        return Tensor if _is_tensor(args[0]) or args[1] is tuple else None
    if home in ("_operator", "math"):
        return _guess_arithmetic(name, args)
    if name in _TUPLES:
        return tuple
    if name in _NUMBERS or name.partition("_")[0] in _NOT_ALWAYS_TENSORS:
        return None
    return Tensor if op == "call_function" or hasattr(Tensor, name) else None


def _is_tensor(kind: type | None) -> bool:
    return kind is not None and issubclass(kind, Tensor)


def _guess_arithmetic(name: str, args: tuple[type | None, ...]) -> type | None:
    if any(map(_is_tensor, args)):
        return Tensor
    if all(each in (tuple, torch.Size) for each in args) and name == "add":
        return tuple
    if not all(each in (int, float, bool) for each in args):
        return None
    if name in _COMPARISONS:
        return bool
    is_whole = name in ("floor", "ceil", "trunc") or (name in _EXACT and float not in args)
    return int if is_whole else float


def returns_one_tensor(module: nn.Module) -> bool:
    several = (nn.RNNBase, nn.LSTMCell, nn.MultiheadAttention, nn.AdaptiveLogSoftmaxWithLoss)
    passes_anything = (nn.Identity, nn.DataParallel)
    layers = effects.layers_of(module)
    module = layers[-1] if layers else module
    gives_more = issubclass(type(module), several + passes_anything)
    is_layer = effects.is_standard_layer(module)
    return is_layer and not (gives_more or vars(module).get("return_indices"))
