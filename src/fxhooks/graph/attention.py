"""The weights of fused attention, which PyTorch's kernels never hold as a tensor.

While something asks for them, the fused call is computed in two steps: ``weights``, then
``attend``. Graphs that are saved name those two functions.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode, redispatch_function

from fxhooks import torch_private
from fxhooks.errors import HookError
from fxhooks.graph import effects, slices
from fxhooks.runtime import nodes

Visit = Callable[[Tensor], Tensor | None]  # a result replaces the weights

NAME = "attention_weights"
_OPERATOR = torch.ops.aten.scaled_dot_product_attention
FUSED = (functional.scaled_dot_product_attention, _OPERATOR, _OPERATOR.default)
MULTI_HEAD = functional.multi_head_attention_forward
_FUSED_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
# Where multi_head_attention_forward takes these arguments
_HEADS, _IN_WEIGHT, _OUT_WEIGHT = 4, 5, 11


def weights(
    query: Tensor,
    key: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The softmax of ``scaled_dot_product_attention``, before dropout."""
    if not torch.jit.is_scripting():
        if _is_lazy_mask(attn_mask) or query.is_nested:
            return _weights_by_kernel(query, key, attn_mask, is_causal, scale, enable_gqa)
        if _is_autocast(query):  # it would compute the scores in half precision
            with torch.autocast(query.device.type, enabled=False):
                return weights(query, key, attn_mask, is_causal, scale, enable_gqa)
    if enable_gqa:
        key = key.repeat_interleave(query.size(-3) // key.size(-3), -3)
    factor = 1 / math.sqrt(query.size(-1)) if scale is None else scale
    precise = torch.promote_types(query.dtype, torch.float32)  # scores overflow in half precision
    scores = (query.to(precise) * factor) @ key.to(precise).transpose(-2, -1)
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    if attn_mask is None:
        return scores.softmax(-1).to(query.dtype)
    if attn_mask.dtype == torch.bool:
        scores = torch.where(attn_mask, scores, -math.inf)
    else:
        scores = scores + attn_mask
    # A query that may attend to nothing gets zeros, as in the kernels, and not NaN.
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0).to(query.dtype)


def attend(weights: Tensor, value: Tensor, dropout_p: float, enable_gqa: bool) -> Tensor:
    """The rest of ``scaled_dot_product_attention``."""
    if enable_gqa:
        value = value.repeat_interleave(weights.size(-3) // value.size(-3), -3)
    return functional.dropout(weights.to(value.dtype), dropout_p) @ value


def _is_autocast(tensor: Tensor) -> bool:
    device = tensor.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def _is_lazy_mask(mask: Tensor | None) -> bool:
    """Whether a mask may have no contents, as those of ``torch.nn.attention.bias`` have none."""
    return mask is not None and type(mask) not in (Tensor, nn.Parameter)


def _weights_by_kernel(
    query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float | None, gqa: bool
) -> Tensor:
    """Attention over the rows of the identity matrix gives its own weights, at a higher cost."""
    if query.is_nested:
        raise HookError(f"Attention over nested tensors has no {NAME}. Pad them, and give a mask.")
    rows = torch.eye(key.size(-2), dtype=key.dtype, device=key.device)
    rows = rows.expand(*key.shape[:-1], -1)
    return FUSED[0](query, key, rows, mask, 0.0, causal, scale=scale, enable_gqa=gqa)


def _steps(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """A fused call's arguments, sorted into those of ``weights`` and the rest of ``attend``'s."""
    given = dict(zip(_FUSED_PARAMETERS, args, strict=False)) | kwargs
    rest = given.pop("value"), given.pop("dropout_p", 0.0), given.get("enable_gqa", False)
    return given, rest


def expose(node: fx.Node, name: str) -> tuple[fx.Node, fx.Node]:
    """Put two steps in place of a fused call or a layer. Returns the weights and the result."""
    graph, result = node.graph, None
    if node.op == "call_module":
        result = slices.put_shims_round(node)
        node = result.all_input_nodes[1]
    with graph.inserting_before(node):
        if result is None:
            given, rest = _steps(node.args, dict(node.kwargs))
            first = graph.call_function(weights, (), given)
            second = graph.call_function(attend, (first, *rest))
        else:
            layer, arguments = node.args[0], (node.args[1:], node.kwargs)
            first = graph.call_function(layer_weights, (layer, *arguments))
            second = graph.call_function(layer_output, (layer, first, *arguments))
    # The weights are now a node like any other, under their name.
    meta = (result or node).meta
    first.meta[nodes.TENSOR] = True
    if nodes.NAME in meta:
        first.meta[nodes.NAME] = meta[nodes.NAME][0], name
    if (place := meta.get(nodes.PLACE)) is not None:
        first.meta[nodes.PLACE] = place._replace(chain=(place.chain, NAME))
    slices.number_before(node, [first])
    second.meta = node.meta
    node.replace_all_uses_with(second)
    graph.erase_node(node)
    return first, result or second


def is_layer(module: nn.Module) -> bool:
    """Whether this module computes attention as ``nn.MultiheadAttention`` does."""
    return type(module).forward is nn.MultiheadAttention.forward


def is_function(node: fx.Node) -> bool:
    return nodes.target_in(node, (*FUSED, MULTI_HEAD))


def layer_run_by(node: fx.Node, root: nn.Module) -> str | None:
    """The path of a multi-head layer whose ``forward`` the node calls, as ``super()`` does."""
    if node.op != "call_method" or not node.all_input_nodes:
        return None
    callee = node.all_input_nodes[0].target
    if isinstance(callee, nodes.Constant) and callee.value is nn.MultiheadAttention.forward:
        return effects.module_in(node.args[1])
    path = effects.module_in(node.args[0]) if node.target == "forward" else None
    return path if path is not None and is_layer(root.get_submodule(path)) else None


@dataclasses.dataclass(frozen=True)
class Weights:
    """The attention weights that are computed while a node runs.

    Attributes:
        layer: the path of an ``nn.MultiheadAttention``; ``None`` if the node is the function.
    """

    layer: str | None = None

    def watch(self, root: nn.Module, visit: Visit) -> contextlib.AbstractContextManager[None]:
        """Hand the weights to ``visit`` whenever this thread computes them within the context."""
        return watching(None if self.layer is None else root.get_submodule(self.layer), visit)


class _Watcher(NamedTuple):
    layer: nn.Module | None
    visit: Visit
    last: bool


@contextlib.contextmanager
def watching(layer: nn.Module | None, visit: Visit, last: bool = False) -> Iterator[None]:
    """Watchers come in the order in which they began, except for those that ask to be last."""
    watcher = _Watcher(layer, visit, last)
    mode = torch_private.innermost_function_mode()
    earlier = mode.watchers if isinstance(mode, _Watch) else []
    # A layer is known by its weights, so a parametrized one must be the same at each read.
    is_computed = layer is not None and any(map(parametrize.is_parametrized, layer.modules()))
    with parametrize.cached() if is_computed else contextlib.nullcontext():
        if earlier:
            earlier.append(watcher)
            try:
                yield
            finally:
                earlier.pop()
        else:
            with _Watch([watcher]):
                yield


class _Watch(TorchFunctionMode):
    """Catches attention. Under any such mode, PyTorch's layers also leave their fused paths."""

    def __init__(self, watchers: list[_Watcher]) -> None:
        super().__init__()
        self.watchers = watchers

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if func not in FUSED and func is not MULTI_HEAD:
            return func(*args, **kwargs)
        watchers = sorted(self.watchers, key=lambda each: each.last)
        if func in FUSED and (visits := [each.visit for each in watchers if each.layer is None]):
            return _in_two_steps(visits, args, kwargs)
        if func is MULTI_HEAD and (
            visits := [w.visit for w in watchers if _is_call_of(w.layer, args)]
        ):
            with _WithinLayer(visits, args[_HEADS]):
                return redispatch_function(func, types, args, kwargs)
        return func(*args, **kwargs)


class _WithinLayer(TorchFunctionMode):
    """``multi_head_attention_forward`` is fused, unless it has to return weights itself."""

    def __init__(self, visits: list[Visit], heads: int) -> None:
        super().__init__()
        self.visits = visits
        self.heads = heads

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> object:
        if func in FUSED:
            return _in_two_steps(self.visits, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        if func is functional.softmax:
            return _visited(self.visits, result.unflatten(0, (-1, self.heads))).flatten(0, 1)
        return result


def _is_call_of(layer: nn.Module | None, args: tuple[object, ...]) -> bool:
    if not isinstance(layer, nn.MultiheadAttention):
        return layer is None
    return args[_OUT_WEIGHT] is layer.out_proj.weight and args[_IN_WEIGHT] is layer.in_proj_weight


def _in_two_steps(visits: list[Visit], args: Sequence[object], kwargs: dict[str, object]) -> Tensor:
    given, rest = _steps(args, kwargs)
    return attend(_visited(visits, weights(**given)), *rest)


def _visited(visits: list[Visit], value: Tensor) -> Tensor:
    for visit in visits:
        result = visit(value)
        if result is None:
            continue
        if not isinstance(result, Tensor) or not _broadcasts(result.shape, value.shape):
            given = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise HookError(
                f"A hook replaced {NAME} of shape {list(value.shape)} with {given}. Return a "
                "tensor of that shape, or None."
            )
        value = result if result.shape == value.shape else result.expand(value.shape)
    return value


def _broadcasts(shape: torch.Size, target: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


class _Found(BaseException):
    """Ends a layer's forward, once that has computed its weights."""


def layer_weights(layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Tensor:
    """The weights of a multi-head layer on these arguments. None of its hooks runs."""

    def stop(value: Tensor) -> None:
        raise _Found(value)

    try:
        with watching(layer, stop):
            layer.forward(*args, **kwargs)
    except _Found as found:
        return found.args[0]
    raise HookError(f"This {type(layer).__name__} has computed no {NAME}.")


def layer_output(
    layer: nn.Module, given: Tensor, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    """The result of a multi-head layer's ``forward``, had ``given`` been its weights."""
    with watching(layer, lambda _: given):
        return layer.forward(*args, **kwargs)
