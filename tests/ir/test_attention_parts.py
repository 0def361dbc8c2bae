"""Each part of an attention, against the same arithmetic written out."""

import einops
import pytest
import torch
from torch import fx, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import fxhooks
from fxhooks.eager.parts import watching
from fxhooks.ir import attention
from fxhooks.ir.attention import KEY, OUTPUT, PARTS, QUERY, SCORES, VALUE, WEIGHTS

fused = functional.scaled_dot_product_attention


def written_out(q, k, v, doubled=None):
    parts = {}

    def part(name, value):
        parts[name] = value
        return value * 2 if name == doubled else value

    q, k, v = part(QUERY, q), part(KEY, k), part(VALUE, v)
    k, v = (each.repeat_interleave(q.size(1) // each.size(1), 1) for each in (k, v))
    weights = part(WEIGHTS, part(SCORES, q @ k.mT / q.size(-1) ** 0.5).softmax(-1))
    return parts, part(OUTPUT, weights @ v)


def looking(seen, doubled=None):
    hooks = [(part, lambda value, part=part: seen.update({part: value})) for part in PARTS]
    return [*hooks, (doubled, lambda value: value * 2)]


@pytest.mark.parametrize("doubled", PARTS)
def test_parts_of_a_fused_call(doubled):
    q, k, v, seen = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8), {}
    got = attention.run(fused, (q, k), {"value": v, "enable_gqa": True}, looking(seen, doubled))
    assert_close((seen, got), written_out(q, k, v, doubled))


@pytest.mark.parametrize("doubled", PARTS)
@pytest.mark.parametrize("need_weights", [False, True])
def test_parts_of_a_layer(need_weights, doubled):
    layer, x, seen = nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(2, 3, 8), {}
    projected = functional.linear(x, layer.in_proj_weight, layer.in_proj_bias)
    parts, heads = written_out(*projected.view(2, 3, 3, 2, 4).permute(2, 0, 3, 1, 4), doubled)
    got, _ = attention.run_layer(
        layer, layer.forward, (x, x, x), {"need_weights": need_weights}, looking(seen, doubled)
    )
    assert_close((seen, got), (parts, layer.out_proj(heads.transpose(1, 2).flatten(2))))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("shape", [(3, 3, 8), (3, 8)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"need_weights": False},
        {"average_attn_weights": False},
        {"attn_mask": torch.ones(3, 3, dtype=torch.bool).triu(1), "is_causal": True},
        {"attn_mask": torch.ones(3, 3, dtype=torch.bool).triu(0)},  # the first query is blind
    ],
)
@torch.no_grad()
def test_looking_at_a_layer_changes_nothing(options, shape, batch_first, training):
    layer = nn.MultiheadAttention(8, 2, dropout=0.5, batch_first=batch_first).train(training)
    x = torch.randn(shape)
    torch.manual_seed(0)
    want = layer(x, x, x, **options), torch.rand(1)
    torch.manual_seed(0)
    got = attention.run_layer(layer, layer.forward, (x, x, x), options, looking({})), torch.rand(1)
    assert_close(got, want, equal_nan=True)
    assert got[0][0].stride() == want[0][0].stride()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_a_layer_on_nested_tensors():
    layer, seen = nn.MultiheadAttention(8, 2, batch_first=True).eval(), {}
    x = torch.nested.nested_tensor([torch.randn(3, 8), torch.randn(2, 8)])
    got, _ = attention.run_layer(layer, layer.forward, (x, x, x), {}, looking(seen))
    want, weights = layer(x, x, x, average_attn_weights=False)
    assert_close(got.unbind(), want.unbind())
    assert_close(seen[WEIGHTS][:, :, :2], weights[:, :, :2])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_an_encoder_that_drops_padding_keeps_its_result_and_the_weights_their_shape():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True]] * 2)
    name = "layers.0.self_attn.attention_weights"
    result, io = fxhooks.capture(model, name)(x, src_key_padding_mask=padding)
    want = model.layers[0].self_attn(x, x, x, padding, average_attn_weights=False)[1]
    assert_close(result, model(x, src_key_padding_mask=padding))
    assert io[name]["output"].shape == want.shape
    assert_close(io[name]["output"][:, :, :2], want[:, :, :2])


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_result_has_the_strides_of_the_kernel_that_would_run(backend, is_transposed):
    x = torch.randn(2, 3, 4, 8)
    x = x.transpose(1, 2) if is_transposed else x
    with sdpa_kernel(backend):
        assert attention.run(fused, (x, x, x), {}, looking({})).stride() == fused(x, x, x).stride()


def test_autocast_rounds_the_mask_as_it_does_for_the_kernel():
    x, mask = torch.randn(1, 2, 3, 8), torch.tensor([[0.0], [-1e9], [0.0]]).expand(3, 3)
    with torch.autocast("cpu", torch.float16):
        got, want = attention.run(fused, (x, x, x, mask), {}, looking({})), fused(x, x, x, mask)
    assert_close(got, want, atol=0.01, rtol=0)


def test_layers_with_tied_weights_are_told_apart():
    first, second, seen = nn.MultiheadAttention(4, 2), nn.MultiheadAttention(4, 2), []
    second.in_proj_weight, second.out_proj = first.in_proj_weight, first.out_proj
    x, y = torch.randn(2, 3, 1, 4)
    with watching(first, WEIGHTS, seen.append):
        want = first(x, x, x, average_attn_weights=False)[1]
        second(y, y, y)
    assert_close(seen, [want])


@pytest.mark.parametrize(
    ("function", "kwargs"),
    [(torch.softmax, {"dim": 3}), (torch.Tensor.softmax, {"dim": -1}), (nn.Softmax(-1), {})],
)
def test_a_softmax_over_the_last_of_four_axes_is_attention(function, kwargs):
    x, seen = torch.randn(2, 2, 3, 3), {}
    got = attention.run(function, (x,), kwargs, looking(seen, SCORES))
    assert_close((seen, got), ({SCORES: x, WEIGHTS: (x * 2).softmax(-1)}, (x * 2).softmax(-1)))
    assert not attention.parts_of(function, (x[0],), kwargs)
    assert not attention.parts_of(torch.softmax, (x, 1), {})


FOLDS = {
    "reshape": (torch.Tensor.reshape, (2, 2, 6, 8), {}),
    "einops": (einops.rearrange, ("b (h g) n d -> b h (g n) d",), {"g": 2}),
}


@pytest.mark.parametrize("doubled", PARTS)
@pytest.mark.parametrize(("fold", "args", "kwargs"), FOLDS.values(), ids=FOLDS)
def test_folded_heads_are_shown_unfolded(fold, args, kwargs, doubled):
    q, k, seen = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8), {}
    folded = fold(q, *args, **kwargs)
    attention.note_call(fold, (q, *args), folded)
    got = attention.run(fused, (folded, k, k), {}, looking(seen, doubled))
    assert_close((seen, got.reshape(q.shape)), written_out(q, k, k, doubled))


def test_a_transposition_and_frames_that_are_merged_are_no_folds():
    x, seen = torch.randn(2, 4, 2, 8), {}
    for function, args in (
        (einops.rearrange, ("b n h d -> b h n d",)),
        (torch.Tensor.view, (2, 1, 8, 8)),
    ):
        q = function(x, *args)
        attention.note_call(function, (x, *args), q)
        k = q.clone() if function is einops.rearrange else q
        attention.run(fused, (q, k, k), {}, looking(seen))
        assert seen[QUERY].shape == q.shape


@pytest.mark.filterwarnings("ignore:.*(torch.jit.script|TorchScript).*")
@pytest.mark.parametrize("finish", [lambda gm: gm, torch.jit.script], ids=["graph", "script"])
def test_exposed_parts_are_those_that_hooks_see(finish):
    def grouped(q, k):
        return fused(q.reshape(2, 2, 6, 8), k, k).reshape(q.shape)

    gm = fx.symbolic_trace(grouped)
    (node,) = filter(attention.is_function, gm.graph.nodes)
    exposed, _ = attention.expose_parts(node, {part: part for part in PARTS})
    output = gm.graph.output_node()
    output.args = ((exposed, output.args[0]),)
    gm.recompile()
    q, k = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8)
    assert_close(finish(gm)(q, k), written_out(q, k, k))


def test_weights_compile_in_one_graph_with_free_sizes():
    class Attends(nn.Module):
        def forward(self, x):
            heads = x.transpose(1, 2)
            return fused(heads, heads, heads).transpose(1, 2).view(x.size(0), -1)

    model, x = Attends(), torch.randn(3, 5, 2, 4)
    parts, _ = written_out(*[x.transpose(1, 2)] * 3)
    options = {"backend": "eager", "fullgraph": True, "dynamic": True}
    extractor = fxhooks.create_feature_extractor(model, [WEIGHTS], output_key="out")
    assert_close(torch.compile(extractor, **options)(x), {WEIGHTS: parts[WEIGHTS], "out": model(x)})
    traced = fxhooks.symbolic_trace(model)
    with fxhooks.register_node_hook(traced, WEIGHTS, lambda node, args, weights: weights * 2):
        assert_close(torch.compile(traced, **options)(x), model(x) * 2)
