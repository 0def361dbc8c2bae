"""What the tracer knows about a value, and can tell of a result without running anything."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxhooks.graph import effects

UNKNOWN: Any = object()
IMMUTABLE = (int, float, bool, complex, torch.Size, torch.dtype, torch.device)


@dataclasses.dataclass
class Knowledge:
    value: Any = UNKNOWN  # its value on the example inputs
    kind: type | None = None  # its class, or a guess that a guard checks before it matters
    visible: bool = False  # stock FX would have a proxy here, and not a constant
    from_data: bool = False  # it depends on what tensors hold, so a branch on it cannot be guarded
    volatile: bool = False  # it, or its size, varies between calls on inputs of one shape
    foreign: bool = False  # it came from a hook, a leaf or the caller, who may change its type
    uncertain: bool = False  # it could be anything, None included
    has_read_data: bool = (
        False  # the leaf that made it turned the contents of a tensor into a number
    )
    assume: Callable[[], None] | None = None  # fixes it by the entry check instead of a guard
    origin: tuple[str, str] | None = None  # the module attribute that holds this very tensor
    identity: int | None = None  # the id of that tensor
    unnamed: Any = None  # an attribute read, which stock FX names when it is first used

    @property
    def is_known(self) -> bool:
        return self.value is not UNKNOWN

    @property
    def is_tensor(self) -> bool:
        return self.kind is not None and issubclass(self.kind, Tensor)

    def handed_on(self) -> "Knowledge":
        """The same value, after hooks have had the chance to replace it."""
        result = object.__new__(Knowledge)
        result.__dict__.update(self.__dict__, foreign=True, assume=None, origin=None)
        return result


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


def guess(op: str, target: Any, name: str, args: tuple[Any, ...]) -> type | None:
    """The class of an operation's result. ``args`` holds the class of each argument, if known."""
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
    if getattr(target, "__module__", None) in ("_operator", "math"):
        return _guess_arithmetic(name, args)
    if name in _TUPLES:
        return tuple
    if name in _NUMBERS or name.partition("_")[0] in _NOT_ALWAYS_TENSORS:
        return None
    return Tensor if op == "call_function" or hasattr(Tensor, name) else None


def _is_tensor(kind: type | None) -> bool:
    return kind is not None and issubclass(kind, Tensor)


def _guess_arithmetic(name: str, args: tuple[Any, ...]) -> type | None:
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
    return (
        effects.is_standard_layer(module)
        and not issubclass(type(module), several + passes_anything)
        and not vars(module).get("return_indices")
    )
