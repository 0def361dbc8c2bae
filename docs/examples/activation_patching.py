"""Activation patching on distilgpt2: where does the model hold the subject of a sentence?

    python activation_patching.py

Two prompts differ in one word. For each layer and position, one activation of the first run is put
into the second, which resumes from there. Writes activation_patching.png, a heat map of how much of
the first prompt's answer that brings back.
"""

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxhooks

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
model.requires_grad_(False)

clean, corrupt = (
    tokenizer(f"The {who} opened the door because", return_tensors="pt").input_ids
    for who in ("woman", "man")
)
she, he = tokenizer(" she he").input_ids


def preference(result):
    return result.logits[0, -1, she] - result.logits[0, -1, he]


def patched(value, donor, position):
    value = value.clone()
    value[:, position] = donor[:, position]
    return value


traced = fxhooks.symbolic_trace(model, example_args=(clean,))
layers, positions = model.config.n_layer, clean.shape[1]
effect = torch.zeros(layers, positions)
for layer in range(layers):
    head, tail = fxhooks.split(traced, f"transformer.h.{layer}")
    donor = head(clean)[0]
    value, *rest = head(corrupt)
    for position in range(positions):
        effect[layer, position] = preference(tail(patched(value, donor, position), *rest))

    # A plain hook gives the same, but has to run the whole model for each patch.
    def hook(module, args, output, donor=donor):
        return patched(output, donor, 1)

    with model.transformer.h[layer].register_forward_hook(hook):
        torch.testing.assert_close(effect[layer, 1], preference(model(corrupt)), atol=1e-3, rtol=0)

low, high = preference(model(corrupt)), preference(model(clean))
figure = Figure(figsize=(5.5, 4), layout="constrained")
axes = figure.subplots()
image = axes.imshow((effect - low) / (high - low), cmap="Blues", vmin=0, vmax=1, origin="lower")
axes.set_xticks(range(positions), [tokenizer.decode(token) for token in clean[0]])
axes.set_ylabel("output of layer")
figure.colorbar(image, label='share of the preference for " she" that returns')
figure.savefig("activation_patching.png")
print("wrote activation_patching.png")
