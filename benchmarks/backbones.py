"""A training step of a checkpointed ViT's extractor, and how split grows with its cuts."""

import argparse

import timm
import torch
from measuring import interleave, keep_freed_memory, milliseconds, ratio

import fxhooks


def training_step(seconds):
    model = timm.create_model("vit_tiny_patch16_224", img_size=112).train()
    model.set_grad_checkpointing(True)
    images = torch.randn(4, 3, 112, 112)
    extractor = fxhooks.create_feature_extractor(model, ["blocks.2"], example_args=(images,))

    def by_timm():
        options = {"stop_early": True, "intermediates_only": True, "output_fmt": "NLC"}
        return model.forward_intermediates(images, [2], **options)[0]

    def step(feature):
        return lambda: feature().square().mean().backward()

    contenders = {"fxhooks": step(lambda: extractor(images)["blocks.2"]), "timm": step(by_timm)}
    times = interleave(contenders, seconds)
    held = f"{len(list(extractor.parameters()))} of {len(list(model.parameters()))}"
    print("| forward_intermediates, ms | extractor / that | parameters held |\n|---|---|---|")
    print(f"| {milliseconds(times, 'timm')} | {ratio(times, 'fxhooks', 'timm')} | {held} |")


def splitting(seconds):
    def job(depth):
        sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 8, "num_heads": 2}
        traced = fxhooks.symbolic_trace(timm.models.VisionTransformer(depth=depth, **sizes).eval())
        return lambda: fxhooks.split(traced, "blocks.*")

    times = interleave({"few": job(16), "many": job(160)}, seconds, min_rounds=3)
    print("| split at 16 blocks, ms | 160 blocks / that |\n|---|---|")
    print(f"| {milliseconds(times, 'few')} | {ratio(times, 'many', 'few')} |")


if __name__ == "__main__":
    jobs = {"training": training_step, "split": splitting}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=jobs)
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    for name, job in jobs.items():
        if arguments.only in (None, name):
            job(arguments.seconds)
            print()
