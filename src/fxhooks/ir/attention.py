"""The parts of an attention, which PyTorch's fused kernels never hand out.

Fused attention is ``scaled_dot_product_attention``, ``multi_head_attention_forward`` and the layer
round that. It has all six ``PARTS``. Attention that is written out is known by its softmax over the
last of four axes, and has the ``SOFTMAX_PARTS``.

``run`` makes one call of any of these, and shows hooks the parts that they ask for. It needs no
graph. ``expose_parts`` gives those parts nodes of their own, for graphs that are cut or exported.
"""

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fxhooks.compat.attention import has_left_its_fast_path, length_before_nesting, multi_head_with
from fxhooks.errors import HookError
from fxhooks.ir import attention_steps as steps
from fxhooks.ir import effects, node_ids, nodes
from fxhooks.ir.call_tree import CallTree
from fxhooks.objects.copies import class_forward
from fxhooks.objects.nesting import Args, Kwargs

_Step = Callable[..., Any]
Visit = Callable[[Tensor], Any]  # a result other than None replaces the part
Hooks = Sequence[tuple[str, Visit]]  # each with its part, in the order in which they fire

QUERY, KEY, VALUE = "attention_query", "attention_key", "attention_value"
SCORES, WEIGHTS, OUTPUT = "attention_scores", "attention_weights", "attention_output"
PARTS = (QUERY, KEY, VALUE, SCORES, WEIGHTS, OUTPUT)
SOFTMAX_PARTS = (SCORES, WEIGHTS)

_OPERATOR = torch.ops.aten.scaled_dot_product_attention
FUSED = (functional.scaled_dot_product_attention, _OPERATOR, _OPERATOR.default)
MULTI_HEAD = functional.multi_head_attention_forward
_FUSED_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_MULTI_HEAD_SIGNATURE = inspect.signature(MULTI_HEAD)
_LAYER_SIGNATURE = inspect.signature(nn.MultiheadAttention.forward)


# Telling attention from other operations


def parts_of(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, ...]:
    """The parts that a call has, which are none if it is no attention.

    Args:
        function: a function, a layer, or the name of a method.
        args: real values, or the nodes of a graph. A node whose rank is not known counts as having
            four axes, and ``run`` then fires no hook if it has not.
    """
    axis: object
    if isinstance(function, nn.Module):
        if is_layer(function):
            return PARTS
        if class_forward(function) is not nn.Softmax.forward:
            return ()
        axis = function.dim
    elif function in FUSED or function is MULTI_HEAD:
        return PARTS
    elif _name_of(function) == "softmax":
        axis = args[1] if len(args) > 1 else kwargs.get("dim")
    else:
        return ()
    scores = args[0] if args else kwargs.get("input")
    if isinstance(scores, fx.Node):
        scores = scores.meta.get("tensor_meta")
    has_four_axes = scores is None or len(scores.shape) == 4
    return SOFTMAX_PARTS if has_four_axes and axis in (-1, 3) else ()


def is_layer(module: nn.Module) -> bool:
    """Whether this module computes attention as ``nn.MultiheadAttention`` does."""
    return class_forward(module) is nn.MultiheadAttention.forward


def is_function(node: fx.Node) -> bool:
    """Whether a node calls a function for fused attention."""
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


def _name_of(function: object) -> str:
    """One name for a function, a method and an operator, such as ``aten.softmax.int``."""
    return str(getattr(function, "__name__", function)).partition(".")[0]


# Heads that are folded into the query axis. Only the reshape before the attention shows that.

_SHAPE_BEFORE = "_fxhooks_shape_before_folding"  # an attribute of the reshaped tensor


def note_call(function: object, args: Sequence[Any], result: Any) -> None:
    """If a call may have folded heads, note the earlier shape on its result, for ``run`` to see."""
    if not (args and isinstance(args[0], Tensor) and isinstance(result, Tensor)):
        return
    if args[0].is_nested or result.is_nested:
        return
    if steps.is_fold([*args[0].shape], [*result.shape]) and _is_reshape(function, args):
        setattr(result, _SHAPE_BEFORE, list(args[0].shape))


def reshapes_before(node: fx.Node) -> list[fx.Node]:
    """The nodes of which ``note_call`` must be told, for the attention that ``node`` computes."""
    given = _by_name(node.args, node.kwargs) if nodes.target_in(node, FUSED) else {}
    found = (_reshape_giving(given.get(name)) for name in ("query", "key"))
    return list(dict.fromkeys(filter(None, found)))


def _reshape_giving(node: Any) -> fx.Node | None:
    while isinstance(node, fx.Node) and _name_of(node.target) == "contiguous":
        node = node.args[0]
    is_call = isinstance(node, fx.Node) and node.op in ("call_function", "call_method")
    return node if is_call and _is_reshape(node.target, node.args) else None


def _is_reshape(function: object, args: Sequence[Any]) -> bool:
    name = _name_of(function)
    if name == "rearrange" and len(args) > 1 and isinstance(args[1], str):
        left, _, right = args[1].partition("->")
        keeps_order = re.findall(r"\w+", left) == re.findall(r"\w+", right)
        return keeps_order and not isinstance(args[0], list)
    return name in ("reshape", "view") and bool(args)


# Running one attention


def run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], hooks: Hooks) -> Any:
    """Call a function or a softmax layer, and let ``hooks`` read and replace its parts.

    The hooks of any open ``catching`` block fire after those.
    """
    if not parts_of(function, args, kwargs):
        return function(*args, **kwargs)
    waiting = () if torch.compiler.is_dynamo_compiling() else _waiting.get()
    hooks = (*hooks, *waiting)
    # The steps of this attention are no attention of their own.
    with _waited_for_by(()) if waiting else contextlib.nullcontext():
        if function in FUSED:
            return _run_fused(hooks, *args, **kwargs)
        if function is MULTI_HEAD:
            output, weights = _run_multi_head(hooks, args, kwargs)
            if has_left_its_fast_path():  # which would have put the batch first in memory
                output = output.transpose(0, 1).contiguous().transpose(0, 1)
            return output, weights
        if args:
            args = (_fire(hooks, SCORES, args[0]), *args[1:])
        else:
            kwargs = kwargs | {"input": _fire(hooks, SCORES, kwargs["input"])}
        return _fire(hooks, WEIGHTS, function(*args, **kwargs))


def run_layer(layer: Any, forward: Any, args: Args, kwargs: Kwargs, hooks: Hooks) -> Any:
    """``run`` for a multi-head layer. ``forward`` is its bound method, or a wrapper round that."""
    with catching(hooks):
        return unnested(layer, forward, *args, **kwargs)


def unnested(layer: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a multi-head layer's ``forward``, which is about to lose its fast path.

    That path has no parts, and any function mode turns it off. But only that path takes nested
    tensors, as ``nn.TransformerEncoder`` makes of a padded batch, so they are padded again here.
    """
    query = args[0] if args else kwargs.get("query")
    if not getattr(query, "is_nested", False):
        return forward(*args, **kwargs)
    given = _LAYER_SIGNATURE.bind(layer, *args, **kwargs).arguments
    rows = given["query"].unbind()
    lengths = [len(each) for each in rows]
    size = len(rows), length_before_nesting() or max(lengths), layer.embed_dim
    padded = given["query"].to_padded_tensor(0.0, size)
    positions = torch.arange(padded.size(1), device=padded.device)
    is_padding = positions >= positions.new_tensor(lengths)[:, None]
    given |= {"query": padded, "key": padded, "value": padded, "key_padding_mask": is_padding}
    del given["self"]
    output, weights = forward(**given)
    rows = [row[:length] for row, length in zip(output, lengths, strict=True)]
    return torch.nested.as_nested_tensor(rows), weights


def _run_fused(hooks: Hooks, *args: Any, **kwargs: Any) -> Tensor:
    given, wanted = _by_name(args, kwargs), {part for part, _ in hooks}
    query, key = given["query"], given["key"]
    if query.is_nested and not wanted.isdisjoint(SOFTMAX_PARTS):
        raise HookError(
            "Attention over nested tensors has no scores and no weights. Pad them, and give a mask."
        )
    heads = 0
    if (before := getattr(query, _SHAPE_BEFORE, None)) is not None:
        heads = steps.folded_heads(query, before, key, getattr(key, _SHAPE_BEFORE, []))

    def show(part: str, value: Tensor) -> Tensor:
        if not heads or part in (KEY, VALUE):
            return _fire(hooks, part, value)
        return steps.refold(_fire(hooks, part, steps.unfold(value, heads)), value)

    return _in_steps(given, wanted, lambda step, *args, **kwargs: step(*args, **kwargs), show)


def _in_steps(given: Kwargs, wanted: Collection[str], call: _Step, show: _Step) -> Any:
    """Fused attention, on tensors or on nodes. It stays fused unless scores or weights are wanted.

    Args:
        given: the arguments of ``scaled_dot_product_attention``, by name.
        call: applies one step to its arguments.
        show: is given each wanted part and its value, and returns the value to go on with.
    """

    def shown(part: str, value: Any) -> Any:
        return show(part, value) if part in wanted else value

    operands = {"query": QUERY, "key": KEY, "value": VALUE}
    changed = given | {name: shown(part, given[name]) for name, part in operands.items()}
    if SCORES not in wanted and WEIGHTS not in wanted:
        return shown(OUTPUT, call(FUSED[0], **changed))
    value, dropout_p = changed.pop("value"), changed.pop("dropout_p", 0.0)
    scores = shown(SCORES, call(steps.scores, **changed))
    may_be_blind = given.get("attn_mask") is not None or SCORES in wanted
    weights = shown(WEIGHTS, call(steps.normalize, scores, changed["query"], may_be_blind))
    output = call(steps.attend, weights, value, dropout_p, given.get("enable_gqa", False))
    return shown(OUTPUT, call(steps.with_kernel_strides, output, **given))


def _run_multi_head(hooks: Hooks, args: Args, kwargs: Kwargs) -> tuple[Tensor, Tensor | None]:
    """``multi_head_attention_forward``, with hooks on its parts.

    PyTorch's function calls one kernel on query, key and value, unless ``need_weights`` makes it
    compute the steps inline. So it is always run without that option, with our own kernel.
    """
    bound = _MULTI_HEAD_SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    if not given["need_weights"]:
        return multi_head_with(functools.partial(_run_fused, hooks))(**given)
    returned = []

    def unfused(query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float, _: bool) -> Tensor:
        """The steps of PyTorch's branch for ``need_weights``: a fully masked query gets NaN."""
        query, key = _fire(hooks, QUERY, query), _fire(hooks, KEY, key)
        value = _fire(hooks, VALUE, value)
        scores = _fire(hooks, SCORES, steps.scores(query, key, mask))
        weights = _fire(hooks, WEIGHTS, steps.normalize(scores, query, may_be_blind=False))
        returned.append(functional.dropout(weights, p))
        return _fire(hooks, OUTPUT, returned[0] @ value)

    # With need_weights, PyTorch goes by the mask alone, and raises if is_causal comes without one.
    is_causal = given["is_causal"] and given["attn_mask"] is None
    output, _ = multi_head_with(unfused)(**given | {"need_weights": False, "is_causal": is_causal})
    weights = returned[0].mean(1) if given["average_attn_weights"] else returned[0]
    return output, weights if given["query"].dim() == 3 else weights.squeeze(0)


def _by_name(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of ``scaled_dot_product_attention``, by the names of its parameters."""
    return {**dict(zip(_FUSED_PARAMETERS[: len(args)], args, strict=True)), **kwargs}


def _fire(hooks: Hooks, part: str, value: Tensor) -> Tensor:
    """Run the hooks of one part on its value, and return the value that they leave."""
    for wanted, visit in hooks:
        result = visit(value) if wanted == part else None
        if result is None:
            continue
        if not isinstance(result, Tensor) or not _broadcasts(result.shape, value.shape):
            given = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise HookError(
                f"A hook replaced {part} of shape {list(value.shape)} with {given}. Return a "
                "tensor of that shape, or None."
            )
        value = result if result.shape == value.shape else result.expand(value.shape).contiguous()
    return value


def _broadcasts(shape: torch.Size, target: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


# Attention that is computed while some other call runs


@dataclasses.dataclass(frozen=True)
class Weights:
    """Which part of an attention a ``Site`` stands for. It may be any part, not only the weights.

    Attributes:
        layer: the path of an ``nn.MultiheadAttention``; ``None`` if the node is the attention.
        part: one of ``PARTS``.
    """

    layer: str | None = None
    part: str = WEIGHTS


# The hooks of the `catching` blocks that are open in this thread
_waiting: ContextVar[Hooks] = ContextVar("fxhooks_attention_hooks", default=())


@contextlib.contextmanager
def catching(hooks: Hooks) -> Iterator[None]:
    """Inside this block, run each attention in this thread with these hooks, then outer blocks'.

    It opens a function mode, under which PyTorch's layers leave their fast paths. So it is only for
    a call that is nothing but an attention: see ``eager/parts.py`` for a layer inside other code.
    """
    with _waited_for_by((*hooks, *_waiting.get())), _Catch():
        yield


@contextlib.contextmanager
def _waited_for_by(hooks: Hooks) -> Iterator[None]:
    token = _waiting.set(hooks)
    try:
        yield
    finally:
        _waiting.reset(token)


class _Catch(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> object:
        return run(func, args, kwargs or {}, ()) if _waiting.get() else func(*args, **kwargs or {})


# Parts as nodes


def expose_parts(node: fx.Node, names: Mapping[str, str]) -> tuple[dict[str, fx.Node], fx.Node]:
    """Put separate steps in place of a fused call or of a multi-head layer's call.

    Args:
        names: for each part that needs a node, the name to give that node.

    Returns:
        The node of each of those parts, and the node that now holds the result.
    """
    graph, leave = node.graph, None
    if node.op == "call_module":
        leave = CallTree.wrap(node)
        node = leave.all_input_nodes[1]
    with graph.inserting_before(node):
        exposed, result = (_expose_layer if leave else _expose_fused)(node, names)
    meta = (leave or node).meta
    for part, each in exposed.items():
        each.meta[nodes.TENSOR] = True
        if nodes.NAME in meta:
            each.meta[nodes.NAME] = meta[nodes.NAME][0], names[part]
        if (place := meta.get(nodes.PLACE)) is not None:
            each.meta[nodes.PLACE] = place._replace(chain=(place.chain, part))
    node_ids.number(exposed.values(), node, node_ids.REPLACING)
    result.meta = node.meta
    node.replace_all_uses_with(result)
    graph.erase_node(node)
    return exposed, leave or result


def _expose_fused(node: fx.Node, wanted: Collection[str]) -> tuple[dict[str, fx.Node], fx.Node]:
    graph, given, exposed = node.graph, _by_name(node.args, node.kwargs), {}

    def call(step: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return graph.call_function(step, args, kwargs)

    def shape_before(operand: fx.Node) -> fx.Node:
        reshape = _reshape_giving(operand)
        return graph.call_method("size", (reshape.args[0] if reshape else operand,))

    query, key, heads = given["query"], given["key"], None
    if _reshape_giving(query) is not None:
        heads = call(steps.folded_heads, query, shape_before(query), key, shape_before(key))

    def show(part: str, value: fx.Node) -> fx.Node:
        is_folded = heads is not None and part not in (KEY, VALUE)
        exposed[part] = call(steps.unfold, value, heads if is_folded else 0)
        return call(steps.refold, exposed[part], value)

    return exposed, _in_steps(given, wanted, call, show)


def _expose_layer(node: fx.Node, wanted: Collection[str]) -> tuple[dict[str, fx.Node], fx.Node]:
    """A layer has no steps to show, so it runs up to each part, and once more to its end."""
    call, exposed = (node.args[0], node.args[1:], node.kwargs), dict[str, fx.Node]()
    for part in filter(wanted.__contains__, PARTS):
        exposed[part] = node.graph.call_function(layer_part, (*call, dict(exposed), part))
    return exposed, node.graph.call_function(layer_part, (*call, dict(exposed), None))


class _Found(BaseException):
    """Ends a layer's ``forward``, once that has computed the part that is wanted."""


def layer_part(
    layer: Any, args: Args, kwargs: Kwargs, given: Mapping[str, Tensor], part: str | None
) -> Any:
    """One part of a multi-head layer, or its result, had ``given`` been its earlier parts."""

    def stop(value: Tensor) -> None:
        raise _Found(value)

    hooks: list[Any] = [(each, lambda _, value=value: value) for each, value in given.items()]
    hooks.append((part, stop))
    try:
        return run_layer(layer, layer.forward, args, kwargs, hooks)
    except _Found as found:
        return found.args[0]


# Graphs that earlier releases saved name these three.


def weights(
    query: Tensor,
    key: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    scores = steps.scores(query, key, attn_mask, is_causal, scale, enable_gqa)
    return steps.normalize(scores, query, True)


def layer_weights(layer: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    return layer_part(layer, args, kwargs, {}, WEIGHTS)


def layer_output(layer: nn.Module, given: Tensor, args: Args, kwargs: Kwargs) -> Any:
    return layer_part(layer, args, kwargs, {WEIGHTS: given}, None)
