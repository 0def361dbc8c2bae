"""Time FX quantization of ResNet-18 through transform, and a call of its result, beside stock FX.

    python benchmarks/quantizing.py [--seconds S]

Prints a Markdown table. Each figure is a ratio of times within one interleaved round: the median
over rounds, then the quartiles.
"""

import argparse
import copy
import functools
import warnings

import torch
import torchvision
from measuring import interleave, keep_freed_memory, milliseconds, ratio
from torch.ao.quantization import get_default_qconfig_mapping
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

import fxhooks

IMAGES = torch.randn(1, 3, 224, 224)


def quantize(net):
    mapping = get_default_qconfig_mapping(torch.backends.quantized.engine)
    prepared = prepare_fx(net, mapping, (IMAGES,))
    prepared(IMAGES)
    return convert_fx(prepared)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=6)
    seconds = parser.parse_args().seconds
    warnings.simplefilter("ignore")  # PyTorch announces at each call that FX quantization is old
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    keep_freed_memory()
    model = torchvision.models.resnet18().eval()
    passes = {
        "stock": lambda: quantize(copy.deepcopy(model)),
        "transform": lambda: fxhooks.transform(fxhooks.symbolic_trace(model), quantize),
    }
    calls = {name: functools.partial(run(), IMAGES) for name, run in passes.items()}
    print("| job | stock FX, ms | transform / stock FX |\n|---|---|---|")
    for job, contenders in (("trace and quantize", passes), ("call the result", calls)):
        times = interleave(contenders, seconds)
        print(f"| {job} | {milliseconds(times, 'stock')} | {ratio(times, 'transform', 'stock')} |")


if __name__ == "__main__":
    main()
