"""Where each layer of a pretrained ViT looks, read from its fused attention.

    python attention_maps.py [PHOTO]

Writes attention_maps.png: the class token's attention over the image, averaged over the heads.
Without a photo it draws a test card.
"""

import sys

import torch
from matplotlib.figure import Figure
from PIL import Image, ImageDraw
from torchvision.transforms.functional import to_tensor
from transformers import ViTForImageClassification

import fxhooks

CHECKPOINT = "google/vit-base-patch16-224"


def draw_test_card():
    """A ball on a lawn."""
    card = Image.new("RGB", (224, 224), (150, 190, 230))
    pen = ImageDraw.Draw(card)
    pen.rectangle((0, 140, 224, 224), (90, 150, 80))
    for start in range(0, 360, 45):
        pen.pieslice((110, 95, 190, 175), start, start + 45, "white" if start % 90 else "red")
    return card


photo = Image.open(sys.argv[1]).convert("RGB") if sys.argv[1:] else draw_test_card()
photo = photo.resize((224, 224))
pixels = to_tensor(photo)[None] * 2 - 1

model = ViTForImageClassification.from_pretrained(CHECKPOINT, attn_implementation="sdpa")
with torch.no_grad():
    _, values = fxhooks.capture(model, "**.attention_weights")(pixels)
    maps = [each["output"] for each in values.values()]  # each is [batch, heads, queries, keys]

    # The model gives the same maps only if it is switched to its slower, unfused attention.
    model.set_attn_implementation("eager")
    own = model(pixels, output_attentions=True).attentions
    torch.testing.assert_close(maps, list(own), atol=1e-4, rtol=0)

figure = Figure(figsize=(9, 7), layout="constrained")
for layer, (axes, weights) in enumerate(zip(figure.subplots(3, 4).flat, maps, strict=True)):
    patches = weights[0, :, 0, 1:].mean(0).view(14, 14)
    axes.imshow(photo, extent=(0, 1, 0, 1))
    axes.imshow(patches, extent=(0, 1, 0, 1), cmap="inferno", alpha=0.65, interpolation="bilinear")
    axes.set_title(f"layer {layer}")
    axes.set_axis_off()
figure.savefig("attention_maps.png")
print("wrote attention_maps.png")
