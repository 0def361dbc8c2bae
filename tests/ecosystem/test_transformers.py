"""Pretrained models from Hugging Face."""

import pickle

import pytest
import torch
from support import assert_equal, leaves_of

import fxhooks

transformers = pytest.importorskip("transformers")


def test_vit_validates():
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    inputs = {"pixel_values": torch.randn(1, 3, 224, 224)}
    traced = fxhooks.symbolic_trace(model, example_kwargs=inputs)
    assert leaves_of(traced) == {}
    fxhooks.assert_parity(model, traced, (), inputs)


def test_gpt2_validates_at_another_length_and_can_be_steered():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    traced = fxhooks.symbolic_trace(model, example_args=torch.randint(1000, (2, 8)))
    assert leaves_of(traced) == {}
    tokens = torch.randint(1000, (3, 13))
    fxhooks.assert_parity(model, traced, tokens)
    plain, direction = model(tokens).logits, torch.randn(768)
    with traced.transformer.h[2].register_forward_hook(lambda _, args, out: out + direction):
        steered = traced(tokens)
        assert type(steered) is type(model(tokens))
        assert torch.equal(steered.logits, model(tokens).logits)
    assert not torch.allclose(steered.logits, plain)


def test_gpt2_without_examples_gives_eagers_logits_and_text():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    traced, tokens = fxhooks.symbolic_trace(model), torch.randint(1000, (2, 8))
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 50256}
    with torch.no_grad():
        assert_equal(traced(tokens).logits, model(tokens).logits)
    assert torch.equal(traced.generate(tokens, **options), model.generate(tokens, **options))


def tiny_gpt2():
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2, use_cache=False)
    return transformers.GPT2LMHeadModel(config).eval()


def test_saves_and_compiles():
    model, tokens = tiny_gpt2(), torch.randint(32, (2, 5))
    traced = fxhooks.symbolic_trace(model, example_args=tokens)
    torch.compiler.reset()
    compiled = torch.compile(traced, fullgraph=True, backend="eager")
    for each in (pickle.loads(pickle.dumps(traced)), compiled):
        assert_equal(each(tokens), model(tokens))


def test_hidden_states_collected_by_hooks_are_never_lost():
    model, tokens = tiny_gpt2(), torch.randint(32, (2, 5))
    inputs = {"input_ids": tokens, "output_hidden_states": True}
    for _ in range(2):  # the first call installs the hooks
        assert_equal(
            fxhooks.symbolic_trace(model, example_kwargs=inputs)(**inputs), model(**inputs)
        )


def test_llama_is_flat_and_saves():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(32, (2, 5))
    traced = fxhooks.symbolic_trace(model, example_args=tokens)
    assert leaves_of(traced) == {}
    assert_equal(pickle.loads(pickle.dumps(traced))(tokens).logits, model(tokens).logits)
