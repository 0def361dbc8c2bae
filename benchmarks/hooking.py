"""Node hooks on an eager model, beside plain module hooks and nnsight.

    python benchmarks/hooking.py [--seconds 5] [job ...]

The residual sum that each contender reaches is also its layer's output, so that a module hook can
do the same job. The `steering` job downloads SmolLM2-135M-Instruct. nnsight is left out if it is
not installed.
"""

import argparse
import copy
import importlib.util

import torch
import transformers
from measuring import interleave, keep_freed_memory, milliseconds, ratio
from models import tiny_llama
from torch.testing import assert_close

import fxhooks

NAME = "model.layers.5.add_1"
HAS_NNSIGHT = importlib.util.find_spec("nnsight") is not None


def halve(_, args, output):
    return output * 0.5


def with_nnsight(model, ids):
    from nnsight import NNsight

    wrapped = NNsight(copy.deepcopy(model))

    def run():
        with wrapped.trace(ids):
            layer = wrapped.model.layers[5]
            layer.output = layer.output * 0.5
            logits = wrapped.lm_head.output.save()
        return logits

    return run


def once():
    """Tiny Llama: add a hook, call, remove it"""
    model, ids = tiny_llama(), torch.randint(256, (1, 16))

    def plain():
        with model.model.layers[5].register_forward_hook(halve):
            return model(ids).logits

    def ours():
        with fxhooks.register_node_hook(model, NAME, halve):
            return model(ids).logits

    others = {"nnsight": with_nnsight(model, ids)} if HAS_NNSIGHT else {}
    return {"peer": plain, "fxhooks": ours, **others}, "a module hook"


def first_capture():
    """Tiny Llama, fresh: the first capture"""
    model, ids = tiny_llama(use_cache=False), torch.randint(256, (1, 16))
    fresh = [copy.deepcopy(model) for _ in range(200)]

    def export():
        return torch.export.export(model, (ids,)).module()(ids).logits

    def ours():
        net = fresh.pop() if fresh else copy.deepcopy(model)
        return fxhooks.capture(net, NAME)(ids)[0].logits

    return {"peer": export, "fxhooks": ours}, "torch.export and a call"


def steering():
    """SmolLM2-135M: a steered generate, set-up included"""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The sea is", return_tensors="pt")
    options = {**prompt, "min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}

    def plain():
        with model.model.layers[5].register_forward_hook(halve):
            return model.generate(**options)

    def ours():  # nothing is kept between these calls, so each is a first one
        with fxhooks.register_node_hook(model, NAME, halve):
            return model.generate(**options)

    return {"peer": plain, "fxhooks": ours}, "a module hook"


def bystander():
    """A module with no hooks, in a model that has some"""
    model, x = tiny_llama(), torch.randn(1, 16, 64)
    hooked = copy.deepcopy(model)
    fxhooks.register_node_hook(hooked, NAME, halve)
    plain, ours = (each.model.layers[4].mlp for each in (model, hooked))
    return {"peer": lambda: plain(x), "fxhooks": lambda: ours(x)}, "the same, in a model with none"


JOBS = {job.__name__: job for job in (once, first_capture, steering, bystander)}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=list(JOBS), metavar="job", help=str(list(JOBS)))
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    print("| Job | Peer | Peer, ms | fxhooks / peer | nnsight / peer |\n|---|---|---|---|---|")
    for job in map(JOBS.__getitem__, options.jobs):
        contenders, peer = job()
        expected = contenders["peer"]()
        for run in contenders.values():
            assert_close(run(), expected)
        times = interleave(contenders, options.seconds, min_rounds=5)
        ratios = [ratio(times, name, "peer") for name in ("fxhooks", "nnsight")]
        print("|", " | ".join([job.__doc__, peer, milliseconds(times, "peer"), *ratios]), "|")


if __name__ == "__main__":
    main()
