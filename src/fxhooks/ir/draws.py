"""Which nodes draw random numbers. Leaving one out changes every draw that follows it."""

import re
from typing import Any

import torch
from torch import fx, nn

from fxhooks.compat import dispatcher
from fxhooks.ir import attention, effects, nodes

SEEN_TO_DRAW = "fxhooks_draws"  # in Node.meta, if the node has run on examples: whether it drew

# Python functions, which have no operator of their name whose tags would tell
_FUNCTIONS = re.compile(
    "rand|dropout|gumbel|multi_head|stochastic|fractional|lowrank|lobpcg"
    "|(normal|uniform|orthogonal|sparse)_$"
)
_LAYERS = (nn.FractionalMaxPool2d, nn.FractionalMaxPool3d)  # they draw in either mode
_RATES = ("p", "dropout", "dropout_p", "drop_prob")


def draws(node: fx.Node, model: nn.Module) -> bool | None:
    """Whether a node draws, ``random_layers`` aside; ``None`` for unseen code that has not run."""
    if node.meta.get(SEEN_TO_DRAW) or not node.op.startswith("call") or nodes.is_plumbing(node):
        return node.meta.get(SEEN_TO_DRAW, False)
    if nodes.target_in(node, attention.FUSED):
        return bool(node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"))
    if node.op == "call_module":
        if any(isinstance(each, _LAYERS) for each in _layers(node, model).values()):
            return True
    elif _FUNCTIONS.search(effects.name_of(node)) or _is_seeded_operator(node):
        return all(node.kwargs.get(name, True) for name in ("training", *_RATES))
    return node.meta.get(SEEN_TO_DRAW, None if effects.is_opaque(node, model) else False)


def _is_seeded_operator(node: fx.Node) -> bool:
    op: Any = node.target
    if not dispatcher.is_operator(op):
        op = getattr(torch.ops.aten, effects.name_of(node), None)
    names = (each.overload_name or "default" for each in dispatcher.schemas_of(op))
    overloads = (getattr(op, name, op) for name in names)  # `op` may be one overload itself
    return any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)


def random_layers(node: fx.Node, model: nn.Module) -> dict[str, dict[str, float]]:
    """By path, the rates of a leaf's layers that draw in train mode, unless those are 0 or 1."""
    found = {path: _rates(layer) for path, layer in _layers(node, model).items()}
    return {path: rates for path, rates in found.items() if rates}


def _rates(layer: nn.Module) -> dict[str, float]:
    names = ("lower", "upper") if isinstance(layer, nn.RReLU) else _RATES
    return {k: v for k, v in vars(layer).items() if k in names and type(v) in (int, float)}


def _layers(node: fx.Node, model: nn.Module) -> dict[str, nn.Module]:
    if node.op != "call_module":
        return {}
    return dict(model.get_submodule(str(node.target)).named_modules(prefix=str(node.target)))
