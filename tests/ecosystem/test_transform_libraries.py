"""Passes on real transformers give what they give on a stock graph, and the blocks keep hooks."""

import copy

import pytest
import torch
from support import assert_equal, assert_same, seeded
from torch import fx
from torch.ao.quantization import get_default_qat_qconfig_mapping, quantize_fx
from torch.fx.passes.fake_tensor_prop import FakeTensorMode, FakeTensorProp

import fxhooks

timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")
pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.filterwarnings("error::fxhooks.UnreachableHookWarning"),
]

IMAGES = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
IDS = torch.arange(12).view(2, 6)
PADDED = (IDS > 1).long()


def vit(**options):
    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
    return timm.models.VisionTransformer(num_classes=3, **sizes, **options).eval()


def distilbert():
    sizes = {"vocab_size": 12, "dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 16}
    return transformers.DistilBertModel(transformers.DistilBertConfig(**sizes)).eval()


def replace_sums(plain):
    assert len(fx.replace_pattern(plain, lambda a, b: a + b, lambda a, b: a - b * -1)) >= 5


def propagate_fakes(inputs):
    def propagate(plain):
        FakeTensorProp(plain, FakeTensorMode(allow_non_fake_inputs=True)).propagate(*inputs)
        calls = plain.graph.find_nodes(op="call_module")
        assert all(node.meta["val"].shape == node.meta["tensor_meta"].shape for node in calls)

    return propagate


@pytest.mark.parametrize("is_fake", [False, True], ids=["replace_pattern", "FakeTensorProp"])
@pytest.mark.parametrize(
    ("make", "inputs", "block"),
    [(vit, (IMAGES,), "blocks.0"), (distilbert, (IDS, PADDED), "transformer.layer.0")],
)
def test_blocks_keep_their_hooks(make, inputs, block, is_fake):
    model = make()
    model.get_submodule(block).register_forward_hook(lambda _, args, out: out * 2)
    model.get_submodule(block).register_forward_pre_hook(lambda _, a: (a[0].flip(1), *a[1:]))
    traced = fxhooks.symbolic_trace(model, example_args=inputs)
    result = fxhooks.transform(traced, propagate_fakes(inputs) if is_fake else replace_sums)
    assert not result.lost_modules and not fxhooks.explain(result).leaves
    for mode in (False, True):
        assert_same(result.train(mode), model.train(mode), *inputs)


@pytest.mark.parametrize("leave", [fxhooks.strip, lambda gm: fxhooks.transform(gm, lambda _: None)])
@pytest.mark.parametrize("example", [PADDED, torch.ones_like(IDS), None])
def test_one_graph_serves_batches_with_and_without_padding(leave, example):
    model = distilbert()
    traced = fxhooks.symbolic_trace(model, example_args=None if example is None else (IDS, example))
    traced(IDS, PADDED)
    result = leave(traced)
    for mask in (PADDED, torch.ones_like(IDS)):
        assert_same(result, model, IDS, mask)


def test_extractor_of_a_language_model_is_scripted():
    model, name = distilbert(), "transformer.layer.0"
    extractor = fxhooks.create_feature_extractor(model, [name], example_args=(IDS, PADDED)).eval()
    scripted = torch.jit.script(extractor)
    for mask in (PADDED[:, :4], torch.ones_like(IDS[:, :4])):
        assert_equal(scripted(IDS[:, :4], mask)[name], extractor(IDS[:, :4], mask)[name])


def test_vit_with_stochastic_depth_changes_its_mode():
    model = vit(drop_path_rate=0.5, attn_drop_rate=0.3)
    traced = fxhooks.symbolic_trace(model, example_args=IMAGES)
    result = fxhooks.transform(traced, fx.symbolic_trace)
    for mode in (True, False):
        assert_same(result.train(mode), model.train(mode), IMAGES)


def test_quantization_aware_training_of_a_vit_is_stock_fxs():
    def prepare(net):
        mapping = get_default_qat_qconfig_mapping(torch.backends.quantized.engine)
        return quantize_fx.prepare_qat_fx(net.train(), mapping, (IMAGES,))

    def train(net):
        optimizer, validations = torch.optim.SGD(net.parameters(), 0.05), []
        for _ in range(3):
            optimizer.zero_grad()
            net.train()(IMAGES).square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                validations.append(net.eval()(IMAGES.flip(0)))
        return validations

    model, seen = vit(proj_drop_rate=0.1).train(), []
    stock = prepare(copy.deepcopy(model))
    model.blocks[0].register_forward_hook(lambda _, args, out: seen.append(out))
    student = fxhooks.transform(fxhooks.symbolic_trace(model, example_args=IMAGES), prepare)
    assert_equal(seeded(train, student), seeded(train, stock))
    small = fxhooks.transform(student, quantize_fx.convert_fx)
    assert torch.equal(small(IMAGES), quantize_fx.convert_fx(stock)(IMAGES))
    assert len(seen) == 7 and seen[-1].shape == (4, 5, 16)
