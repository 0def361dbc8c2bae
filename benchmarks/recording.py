"""The cost of recording, beside plain hooks. Every contender adds its hooks anew each time.

python benchmarks/recording.py
"""

import argparse
import copy
import functools

import torch
from measuring import interleave, keep_freed_memory, milliseconds, plain_hooks, ratio
from models import Attention, resnet50
from torch import nn
from torchdistill.core.forward_hook import ForwardHookManager

import fxhooks


def small_blocks(count):
    return nn.Sequential(*(Attention(48) for _ in range(count))), torch.randn(2, 16, 48)


def managed(manager, model, paths, x):
    for path in paths:
        manager.add_hook(model, path)
    model(x)
    values = manager.pop_io_dict()
    manager.clear()
    return values


@torch.no_grad()
def every_module(count, seconds):
    model, x = small_blocks(count)
    paths = [path for path, _ in model.named_modules() if path]
    times = interleave(
        {
            "plain": lambda: plain_hooks(model, paths, x),
            "manager": lambda: managed(fxhooks.ForwardHookManager("cpu"), model, paths, x),
            "capture": lambda: fxhooks.capture(model, "**")(x),
        },
        seconds,
    )
    for job in ("manager", "capture"):
        yield f"{job}, every module of {count} blocks", "plain hooks", times, job, "plain"


@torch.no_grad()
def resnet(seconds):
    model, x = resnet50()
    contenders = {}
    for name, manager in (
        ("torchdistill", ForwardHookManager("cpu")),
        ("manager", fxhooks.ForwardHookManager("cpu")),
    ):
        net = copy.deepcopy(model.eval(), {id(each): each for each in model.parameters()})
        stages = [f"layer{number}" for number in range(1, 5)]
        contenders[name] = functools.partial(managed, manager, net, stages, x)
    times = interleave(contenders, seconds)
    yield "manager, 4 stages of ResNet-50", "torchdistill", times, "manager", "torchdistill"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=6, help="for each row; at least 9 rounds")
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    keep_freed_memory()
    print("| Job | Peer | ms | Ratio |\n|---|---|---|---|")
    tables = every_module(24, seconds), every_module(240, seconds), resnet(seconds)
    for job, peer, times, ours, theirs in (row for table in tables for row in table):
        print(f"| {job} | {peer} | {milliseconds(times, ours)} | {ratio(times, ours, theirs)} |")


if __name__ == "__main__":
    main()
