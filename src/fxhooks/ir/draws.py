"""Which nodes draw random numbers. Leaving one out changes every draw that follows it."""

import re

from torch import fx, nn

from fxhooks.ir import attention, effects, nodes

SEEN_TO_DRAW = "fxhooks_draws"  # in Node.meta, if the node has run on examples: whether it drew

_FUNCTIONS = re.compile(
    "rand|dropout|rrelu|bernoulli|multinomial|poisson|gumbel|multi_head|stochastic"
    "|(normal|uniform|exponential|cauchy|geometric)_?$"
)
_RATES = ("p", "dropout", "dropout_p", "drop_prob")


def draws(node: fx.Node, model: nn.Module) -> bool | None:
    """Whether a node draws, ``random_layers`` aside; ``None`` for unseen code that has not run."""
    if node.meta.get(SEEN_TO_DRAW) or not node.op.startswith("call") or nodes.is_plumbing(node):
        return node.meta.get(SEEN_TO_DRAW, False)
    if nodes.target_in(node, attention.FUSED):
        return bool(node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"))
    if node.op != "call_module" and _FUNCTIONS.search(effects.name_of(node)):
        return all(node.kwargs.get(name, True) for name in ("training", *_RATES))
    return node.meta.get(SEEN_TO_DRAW, None if effects.is_opaque(node, model) else False)


def random_layers(node: fx.Node, model: nn.Module) -> dict[str, nn.Module]:
    """By path, the layers of a leaf that draw while they are in train mode, as dropout does."""
    if node.op != "call_module":
        return {}
    layers = model.get_submodule(str(node.target)).named_modules(prefix=str(node.target))
    return {path: layer for path, layer in layers if _has_a_rate(layer)}


def _has_a_rate(layer: nn.Module) -> bool:
    rates = map(vars(layer).get, _RATES)
    return isinstance(layer, nn.RReLU) or any(type(p) is float and 0 < p < 1 for p in rates)
