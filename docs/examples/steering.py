"""Steer distilgpt2 with a node hook on the residual stream. Nothing is traced."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxhooks

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
prompt = tokenizer("When I got home, I found", return_tensors="pt")
options = {
    "min_new_tokens": 50,
    "max_new_tokens": 50,
    "do_sample": False,
    "no_repeat_ngram_size": 2,
}
options["pad_token_id"] = tokenizer.eos_token_id

RESIDUAL = "transformer.h.2.add_1"  # the last sum of the third block


def residual_after(text):
    with torch.no_grad():
        _, values = fxhooks.capture(model, RESIDUAL)(**tokenizer(text, return_tensors="pt"))
    return values[RESIDUAL]["output"][0, -1]


direction = residual_after("I think of the ocean") - residual_after("I think of the thing")


def steer(node_or_module, args, output):
    return output + 0.7 * direction


with fxhooks.register_node_hook(model, RESIDUAL, steer):
    steered = model.generate(**prompt, **options)

# That sum is also the block's output, so a module hook can check the result.
with model.transformer.h[2].register_forward_hook(steer):
    assert torch.equal(steered, model.generate(**prompt, **options))
plain = model.generate(**prompt, **options)
assert not torch.equal(steered, plain)

print(f"Plain:   {tokenizer.decode(plain[0])!r}")
print(f"Steered: {tokenizer.decode(steered[0])!r}")
