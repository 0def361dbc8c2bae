"""How many models trace, and give eager's results, with and without example inputs.

    python benchmarks/coverage.py [torchvision | timm | transformers | MODEL ...]

Each model has random weights and a small size, and nothing is downloaded. It is traced at one batch
size and called at another, with a hook on every module. It is *right* if a graph served that call,
and gave the output and the hook calls of an eager twin. It is *flat* if at least 90% of eager's
calls of PyTorch's layers are nodes of that graph.
"""

import argparse
import collections
import copy
import functools
import warnings

import timm
import torch
import torchvision
import transformers
from torch.utils._pytree import tree_leaves

import fxhooks

TORCHVISION = """alexnet convnext_tiny densenet121 efficientnet_b0 googlenet mnasnet0_5 mobilenet_v2
    mobilenet_v3_small regnet_y_400mf resnet18 shufflenet_v2_x0_5 squeezenet1_1 swin_t"""
# timm's own miniature models for tests, and some more families
TIMM = [*timm.list_models("test_*"), "edgenext_xx_small", "mobilevit_xxs", "repvit_m0_9"]
TEXT = """albert bert bloom deberta-v2 distilbert electra falcon gemma2 gpt2 gpt_neox llama mistral
    mixtral modernbert opt phi3 qwen3 roberta"""
VISION = "beit deit dinov2 vit"
SIZES = {
    "vocab_size": 64,
    "pad_token_id": 0,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}


def images(size, batch):
    return {"x": torch.randn(batch, 3, size, size)}


def tokens(batch):
    mask = torch.ones(batch, 4 + batch, dtype=torch.long)
    mask[2:, -2:] = 0  # only the larger batch has padding
    return {"input_ids": torch.randint(3, 64, mask.shape), "attention_mask": mask}


def from_torchvision(name):
    return torchvision.models.get_model(name, num_classes=4), functools.partial(images, 64)


def from_timm(name):
    model = timm.create_model(name, num_classes=4)
    size = (
        model.pretrained_cfg["input_size"][-1] if model.pretrained_cfg["fixed_input_size"] else 64
    )
    return model, functools.partial(images, size)


def from_transformers(name):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **SIZES))
    if name in VISION.split():
        return model, lambda batch: {"pixel_values": images(32, batch)["x"]}
    return model, tokens


LIBRARIES = {
    "torchvision": (from_torchvision, TORCHVISION.split()),
    "timm": (from_timm, TIMM),
    "transformers": (from_transformers, [*TEXT.split(), *VISION.split()]),
}


def run(net, inputs):
    """The output's tensors, and the path of each module in the order in which they returned."""
    calls = []
    for path, module in net.named_modules():
        module.register_forward_hook(lambda *_, path=path: calls.append(path))
    return [each for each in tree_leaves(net(**inputs)) if torch.is_tensor(each)], calls


def score(model, inputs_of, with_examples):
    twin, inputs = copy.deepcopy(model), inputs_of(3)
    examples = inputs_of(2) if with_examples else None
    traced = fxhooks.symbolic_trace(copy.deepcopy(model), example_kwargs=examples)
    want, calls = run(twin, inputs)
    got, traced_calls = run(traced, inputs)
    torch.testing.assert_close(got, want)
    assert traced_calls == calls, "the hooks fired in another order"
    leaves = tuple(f"{path}." for path in fxhooks.explain(traced).graphs[-1].leaves)
    is_layer = {path: not list(each.children()) for path, each in twin.named_modules()}
    layers = [path for path in calls if is_layer[path]]
    return sum(not path.startswith(leaves) for path in layers) >= 0.9 * len(layers)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wanted", nargs="*", metavar="LIBRARY or MODEL")
    wanted = set(parser.parse_args().wanted)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", fxhooks.EagerFallbackWarning)
    rows = []
    for library, (build, names) in LIBRARIES.items():
        tally = collections.Counter()
        for name in (each for each in names if not wanted or wanted & {library, each}):
            torch.manual_seed(0)
            model, inputs_of = build(name)
            tally["models"] += 1
            for with_examples in (True, False):
                try:
                    tally["flat", with_examples] += score(model.eval(), inputs_of, with_examples)
                    tally["right", with_examples] += 1
                except Exception as error:
                    print(f"{name}, examples={with_examples}: {error!r}"[:200])
        counts = (tally[key, given] for given in (True, False) for key in ("right", "flat"))
        rows += [[library, tally["models"], *counts]] if tally else []
    print("| Library | Models | With examples: right | Flat | Without: right | Flat |")
    print("|---" * 6 + "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    main()
