"""Grad-CAM from hooks on a traced, pretrained ResNet.

    python grad_cam.py [PHOTO]

Writes grad_cam.png. Without a photo it draws a test card.
"""

import sys

import timm
import torch
from PIL import Image, ImageDraw
from torch.nn.functional import interpolate
from torchvision.transforms import functional
from torchvision.utils import save_image

import fxhooks


def draw_test_card():
    """A chequered patch in the top left corner of a plain ground."""
    card = Image.new("RGB", (224, 224), (130, 160, 120))
    for row in range(8):
        for column in range(8):
            left, top = 20 + 11 * column, 20 + 11 * row
            colour = "white" if (row + column) % 2 else "black"
            ImageDraw.Draw(card).rectangle((left, top, left + 10, top + 10), colour)
    return card


def grad_cam(model, image):
    seen = {}
    block = model.layer4[-1]
    with block.register_forward_hook(lambda module, args, output: seen.update(maps=output)):
        logits = model(functional.normalize(image, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    (gradient,) = torch.autograd.grad(logits.max(), seen["maps"])
    heat = (gradient.mean((2, 3), keepdim=True) * seen["maps"]).sum(1, keepdim=True).relu()
    return interpolate(heat / heat.max(), image.shape[2:], mode="bilinear").detach()


photo = Image.open(sys.argv[1]).convert("RGB") if sys.argv[1:] else draw_test_card()
image = functional.to_tensor(photo.resize((224, 224)))[None]
model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
heat = grad_cam(fxhooks.symbolic_trace(model), image)
torch.testing.assert_close(heat, grad_cam(model, image))

red = torch.tensor([1.0, 0.0, 0.0]).view(3, 1, 1)
save_image(torch.cat([image, image.lerp(red, 0.7 * heat)]), "grad_cam.png")
print("wrote grad_cam.png")
