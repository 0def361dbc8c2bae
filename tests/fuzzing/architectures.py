"""The real models that ``sequences.py`` drives, at the smallest sizes that keep their structure."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn


class Architecture(NamedTuple):
    build: Callable[[], nn.Module]
    inputs: Callable[..., dict[str, object]]  # keyword arguments, from a `random.Random`
    blocks: list[str]  # modules that run once in each call, in the order in which they end
    nodes: list[str]  # values between modules, which every call computes
    checkpoint: Callable[[nn.Module, bool], object]  # switches gradient checkpointing


def _resnet():
    from timm.models.resnet import BasicBlock, ResNet

    sizes = {"layers": (1, 1, 1, 1), "channels": (4, 4, 8, 8), "num_classes": 3}
    return ResNet(BasicBlock, **sizes, stem_width=4, stem_type="deep", zero_init_last=False)


def _vit():
    from timm.models import VisionTransformer

    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 8, "depth": 2, "num_heads": 2}
    return VisionTransformer(**sizes, num_classes=3, drop_path_rate=0.2, dynamic_img_size=True)


def _llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=11, **sizes, **heads, use_cache=False))


def _t5():
    from transformers import T5Config, T5Model

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return T5Model(T5Config(vocab_size=11, **sizes, use_cache=False))


def _unet():
    from diffusers import UNet2DModel

    return UNet2DModel(
        block_out_channels=(4, 4),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        mid_block_type=None,
        layers_per_block=1,
        norm_num_groups=2,
    )


def _images(rng, sizes=(16, 24), rows=(1, 2, 3)):
    return torch.randn(rng.choice(rows), 3, rng.choice(sizes), rng.choice(sizes))


def _tokens(rng):
    ids = torch.randint(11, (rng.choice([1, 2]), rng.choice([1, 4, 5])))
    mask = torch.ones_like(ids)
    if ids.shape[1] > 1 and rng.random() < 0.5:
        mask[0, -1] = 0
    return {"input_ids": ids, **({"attention_mask": mask} if rng.random() < 0.7 else {})}


def _pairs_of_tokens(rng):
    inputs = _tokens(rng)
    return {**inputs, "decoder_input_ids": inputs["input_ids"][:, : rng.choice([1, 3])]}


def _as_timm(model, enabled):
    model.set_grad_checkpointing(enabled)


def _as_transformers(model, enabled):
    (model.gradient_checkpointing_enable if enabled else model.gradient_checkpointing_disable)()


def _as_diffusers(model, enabled):
    (model.enable_gradient_checkpointing if enabled else model.disable_gradient_checkpointing)()


ARCHITECTURES = {
    "resnet": Architecture(
        _resnet,
        lambda rng: {"x": _images(rng, rows=(2, 3))},
        ["bn1", "layer1.0", "layer2.0.bn2", "layer3.0"],
        ["layer1.0.add", "layer3.0.add"],
        _as_timm,
    ),
    "vit": Architecture(
        _vit,
        lambda rng: {"x": _images(rng)},
        ["patch_embed", "blocks.0.attn", "blocks.0", "blocks.1.mlp"],
        ["blocks.0.add", "blocks.1.add_1", "blocks.0.attn.permute"],
        _as_timm,
    ),
    "llama": Architecture(
        _llama,
        _tokens,
        ["model.layers.0.mlp", "model.layers.0", "model.layers.1.input_layernorm", "model.norm"],
        ["model.layers.0.add", "model.layers.1.add_1", "model.layers.0.mlp.mul"],
        _as_transformers,
    ),
    "t5": Architecture(
        _t5,
        _pairs_of_tokens,
        ["encoder.block.0.layer.1", "encoder.final_layer_norm", "decoder.block.0.layer.2"],
        ["encoder.block.0.layer.0.add", "decoder.block.0.layer.1.add"],
        _as_transformers,
    ),
    "unet": Architecture(
        _unet,
        lambda rng: {
            "sample": _images(rng, sizes=(4, 6)),
            "timestep": rng.choice([3, 7, torch.tensor(5)]),
        },
        ["time_embedding", "down_blocks.0.resnets.0", "up_blocks.0.resnets.1"],
        ["down_blocks.0.resnets.0.truediv", "up_blocks.0.resnets.0.add"],
        _as_diffusers,
    ),
}
