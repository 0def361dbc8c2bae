import copy
import threading

import pytest
import torch
from support import assert_equal, module
from torch import nn
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import fxhooks
from fxhooks.eager.parts import watching
from fxhooks.ir import attention

fused = functional.scaled_dot_product_attention
BLIND = torch.tensor([[True] * 5, [False] * 5, [True, False] * 2 + [True]])
OPTIONS = {
    "plain": {},
    "causal": {"is_causal": True},
    "scaled": {"scale": 0.1},
    "mask with a blind row": {"attn_mask": BLIND},
    "bias": {"attn_mask": torch.randn(2, 1, 3, 5).masked_fill(~BLIND, -torch.inf)},
    "lazy mask": {"attn_mask": causal_lower_right(3, 5)},
    "grouped": {"enable_gqa": True},
    "dropout": {"dropout_p": 0.5},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_weights_output_and_gradients_are_the_kernels(options):
    heads, seen = 2 if "enable_gqa" in options else 4, []
    q = torch.randn(2, 4, 3, 8, requires_grad=True)
    k, v = (torch.randn(2, heads, 5, 8, requires_grad=True) for _ in range(2))

    def story():
        torch.manual_seed(0)
        out = fused(q, k, v, **options)
        return out, torch.autograd.grad(out.square().sum(), (q, k, v))

    with watching(None, attention.WEIGHTS, seen.append):
        got = story()
    torch.testing.assert_close(got, story(), atol=1e-4, rtol=1e-4)
    identity = torch.eye(5).expand(2, heads, 5, 5)
    assert_equal(seen, [fused(q, k, identity, **options | {"dropout_p": 0.0})])


def test_half_precision_does_not_overflow():
    q = torch.full((1, 1, 2, 64), 200.0, dtype=torch.float16)
    assert_equal(attention.weights(q, q), torch.full((1, 1, 2, 2), 0.5, dtype=torch.float16))


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True}, {"kdim": 6, "vdim": 6}, {"add_bias_kv": True}]
)
def test_multi_head_layer(options, need_weights):
    layer, seen = nn.MultiheadAttention(8, 2, **options).eval(), []
    q, kv = torch.randn(3, 3, 8), torch.randn(3, 3, options.get("kdim", 8))
    padding = torch.tensor([[False, False, True]] * 3)
    want = layer(q, kv, kv, padding, average_attn_weights=False)
    with torch.no_grad(), watching(layer, attention.WEIGHTS, seen.append):
        got = layer(q, kv, kv, padding, need_weights)
    assert_equal((got[0], *seen), want)
    assert (got[1] is not None) == need_weights


def test_watchers_run_in_order_on_their_own_layer_and_thread():
    first, second, seen = nn.MultiheadAttention(4, 2), nn.MultiheadAttention(4, 2), []
    x = torch.randn(3, 1, 4)
    parametrizations.weight_norm(second.out_proj)
    with (
        watching(second, attention.WEIGHTS, torch.zeros_like),
        watching(second, attention.WEIGHTS, seen.append),
    ):
        first(x, x, x)
        thread = threading.Thread(target=second, args=(x, x, x))
        thread.start(), thread.join()
        second(x, x, x)
    assert_equal(seen, [torch.zeros(1, 2, 3, 3)])


def test_replacement_of_the_wrong_shape():
    x = torch.randn(1, 2, 3, 4)
    refusal = pytest.raises(fxhooks.HookError, match=r"shape \[1, 2, 3, 3\] with \[3, 2\]")
    with refusal, watching(None, attention.WEIGHTS, lambda _: torch.ones(3, 2)):
        fused(x, x, x)


def twice(self, x):
    y = fused(x, x, x, is_causal=True)
    return self.layer(*[fused(y, x, x)[0]] * 3, need_weights=False)[0]


def attending():
    block = module(twice, layer=nn.MultiheadAttention(4, 2, batch_first=True))
    return nn.Sequential(block).eval(), torch.randn(1, 2, 3, 4)


NAMES = ["0.attention_weights", "0.attention_weights_1", "0.layer.attention_weights"]


def by_hand(model, x, changed=None):
    """The three weights and the output, with the weights named ``changed`` transposed."""
    maps, layer = {}, model[0].layer

    def attend(name, q, k, v, mask=0):
        maps[name] = (q @ k.mT / q.shape[-1] ** 0.5 + mask).softmax(-1)
        return (maps[name].mT if name == changed else maps[name]) @ v

    y = attend(NAMES[0], x, x, x, torch.full((3, 3), -torch.inf).triu(1))
    y = functional.linear(attend(NAMES[1], y, x, x)[0], layer.in_proj_weight, layer.in_proj_bias)
    heads = attend(NAMES[2], *y.unflatten(-1, (3, 2, 2)).permute(2, 0, 3, 1, 4))
    return maps, layer.out_proj(heads.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("name", NAMES)
def test_split_at_weights(name):
    model, x = attending()
    head, tail = fxhooks.split(fxhooks.symbolic_trace(model), name)
    weights, *rest = head(x)
    maps, want = by_hand(model, x, name)
    assert_equal((weights, tail(weights.mT, *rest)), (maps[name], want))


@pytest.mark.parametrize("trace", [fxhooks.symbolic_trace, torch.fx.symbolic_trace])
@pytest.mark.parametrize("name", NAMES)
def test_node_hook_replaces_weights_while_it_is_there(name, trace):
    model, x = attending()
    traced = trace(model)
    with fxhooks.register_node_hook(traced, name, lambda node, args, weights: weights.mT):
        assert_equal(traced(x), by_hand(model, x, name)[1])
    assert torch.equal(traced(x), model(x))


@pytest.mark.parametrize("at", NAMES)
@pytest.mark.parametrize("name", NAMES)
def test_node_hook_on_weights_comes_along(name, at):
    model, x = attending()
    traced, (maps, want) = fxhooks.symbolic_trace(model), by_hand(model, x, name)
    fxhooks.register_node_hook(traced, name, lambda node, args, weights: weights.mT)
    head, tail = fxhooks.split(traced, at)
    assert_equal(tail(*head(x)), want)
    features = fxhooks.create_feature_extractor(traced, [at], output_key="out")(x)
    assert_equal(features, {at: maps[at].mT if at == name else maps[at], "out": want})


@pytest.mark.parametrize("clone", [lambda net: net, copy.deepcopy])
def test_extractor_gives_weights_with_gradients(clone):
    model, x = attending()
    x.requires_grad_()
    extractor = clone(
        fxhooks.create_feature_extractor(model, ["**.attention_weights*"], output_key="out")
    )
    features, (maps, out) = extractor(x), by_hand(model, x)
    assert_equal(features, maps | {"out": out})
    assert_equal(
        torch.autograd.grad(features["out"].square().sum(), [features[name] for name in NAMES]),
        torch.autograd.grad(out.square().sum(), list(maps.values())),
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_extractor_of_fused_weights_scripts():
    model, x = attending()
    scripted = torch.jit.script(fxhooks.create_feature_extractor(model, NAMES[:1]))
    assert_equal(scripted(x), {NAMES[0]: by_hand(model, x)[0][NAMES[0]]})


@pytest.mark.parametrize("name", NAMES)
def test_weights_inside_a_checkpointed_block(name):
    def forward(self, x):
        return checkpoint(getattr(self, "0"), x, use_reentrant=False)

    plain, x = attending()
    model, (maps, want) = (
        module(forward, **{"0": plain[0]}),
        by_hand(plain, x.requires_grad_(), name),
    )
    traced = fxhooks.symbolic_trace(model)
    with fxhooks.register_node_hook(traced, name, lambda node, args, weights: weights.mT):
        got = traced(x)
        assert_equal(*((out, torch.autograd.grad(out.square().sum(), x)) for out in (got, want)))
    features = fxhooks.create_feature_extractor(model, [name], output_key="out")(x)
    assert_equal(features, {name: maps[name], "out": plain(x)})
    features["out"].sum().backward()


@pytest.mark.filterwarnings("ignore:The nodes of .* in train mode")
def test_weights_that_are_checkpointed_in_one_mode_only():
    def forward(self, x):
        block = getattr(self, "0")
        return checkpoint(block, x, use_reentrant=False) if self.training else block(x)

    plain, x = attending()
    extractor = fxhooks.create_feature_extractor(module(forward, **{"0": plain[0]}), NAMES)
    for mode in (True, False):
        assert_equal(extractor.train(mode)(x), by_hand(plain, x)[0])


def test_layer_inside_a_transformer_encoder():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)
    nn.init.normal_(encoder.layers[1].self_attn.in_proj_weight)
    model = module(lambda s, x, pad: s.encoder(x, src_key_padding_mask=pad), encoder=encoder).eval()
    x, pad = torch.randn(2, 3, 8), torch.tensor([[False, False, True]] * 2)
    hidden = encoder.layers[0](x, src_key_padding_mask=pad)
    want = encoder.layers[1].self_attn(hidden, hidden, hidden, pad, average_attn_weights=False)[1]
    traced, name = fxhooks.symbolic_trace(model), "encoder.layers.1.self_attn.attention_weights"
    with torch.no_grad():
        found = fxhooks.create_feature_extractor(model, [name], output_key="out")(x, pad)
        assert_equal(found["out"], model(x, pad))
        got = fxhooks.capture(traced, name)(x, pad)[1][name]["output"]
    assert_equal(found[name], got)
    assert_equal(got[:, :, :2], want[:, :, :2])  # the encoder drops the queries that are padding
    with pytest.raises(fxhooks.HookError, match="'encoder' is a leaf"):
        fxhooks.split(traced, name)


def test_the_only_attention_of_a_module_has_one_name_on_every_branch():
    def forward(self, x, mask=None):
        if mask is None:
            return fused(x, x, x, is_causal=True)
        return fused(x, x, x, attn_mask=mask)

    x, mask = torch.randn(1, 2, 3, 4), BLIND[:, :3]
    run = fxhooks.capture(fxhooks.symbolic_trace(module(forward)), "attention_weights")
    want = fused(x, x, torch.eye(3).expand(1, 2, 3, 3), attn_mask=mask)
    assert_equal(run(x, mask)[1]["attention_weights"]["output"], want)


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)[0]


@pytest.mark.parametrize("with_examples", [False, True])
@torch.no_grad()
def test_subclass_that_calls_the_layers_forward(with_examples):
    model = nn.Sequential(SelfAttention(8, 2, batch_first=True)).eval()
    x, name = torch.randn(2, 3, 8), "0.attention_weights"
    want = nn.MultiheadAttention.forward(model[0], x, x, x, average_attn_weights=False)[1]
    traced = fxhooks.symbolic_trace(model, example_args=(x,) if with_examples else None)
    assert_equal(fxhooks.capture(traced, name)(x)[1][name]["output"], want)
    assert_equal(fxhooks.create_feature_extractor(model, [name])(x)[name], want)


def test_scores_do_not_overflow_under_autocast():
    x = torch.randn(1, 2, 3, 8) * 400
    with torch.autocast("cpu", torch.float16):
        want = fused(x, x, x)
        with watching(None, attention.WEIGHTS, lambda weights: None):
            torch.testing.assert_close(fused(x, x, x), want)
