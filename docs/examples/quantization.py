"""Quantize a pretrained ResNet with its hooks alive, and see how much error each block adds.

    python quantization.py [PHOTO ...]

The photos calibrate the quantization. Without any it uses smooth random pictures.
"""

import copy
import sys

import timm
import torch
from PIL import Image
from torch.ao.quantization import get_default_qconfig_mapping
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx
from torch.nn.functional import interpolate
from torchvision.transforms import functional

import fxhooks


def load_images(paths):
    if paths:
        photos = [Image.open(path).convert("RGB").resize((224, 224)) for path in paths]
        batch = torch.stack([functional.to_tensor(photo) for photo in photos])
    else:
        noise = torch.rand(8, 3, 14, 14, generator=torch.Generator().manual_seed(0))
        batch = interpolate(noise, size=224, mode="bilinear")
    return functional.normalize(batch, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def quantize(net):
    """PyTorch's FX workflow, which needs no change for fxhooks."""
    mapping = get_default_qconfig_mapping(torch.backends.quantized.engine)
    prepared = prepare_fx(net, mapping, (images,))
    with torch.no_grad():
        prepared(images)
    return convert_fx(prepared)


images = load_images(sys.argv[1:])
model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
small = fxhooks.transform(fxhooks.symbolic_trace(model), quantize)

stock = quantize(copy.deepcopy(model))
assert torch.equal(small(images), stock(images)), "the result differs from stock FX's"

table = fxhooks.compare(model, small, (images,), where="layer*.*", isolate=True)
assert len(table.rows) == 8, "a block has lost its hooks"
print(table)
