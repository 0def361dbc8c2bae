"""Language models: hidden states, checkpointing, and a size that only fits the meta device."""

import copy

import pytest
import torch
from support import assert_equal, module, never_runs
from torch import nn
from tracing.stories import count

import fxhooks

transformers = pytest.importorskip("transformers")
IDS = torch.tensor([[1, 5, 2, 7, 3]])


def tiny_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=2, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def has_no_leaves(traced):
    return not any(each.leaves for each in fxhooks.explain(traced).graphs)


@pytest.mark.parametrize("asks_first", [False, True], ids=["later", "first"])
def test_hidden_states_make_no_leaves_and_follow_node_hooks(asks_first):
    model = tiny_llama().eval()
    twin = copy.deepcopy(model)
    twin.model.layers[0].mlp.register_forward_hook(lambda _, args, out: out + 1)
    example = {"input_ids": IDS, "output_hidden_states": asks_first}
    traced = fxhooks.symbolic_trace(model, example_kwargs=example)
    fxhooks.register_node_hook(traced, "model.layers.0.mlp", lambda node, args, out: out + 1)
    for asks in (True, False, True):
        got, want = (net(input_ids=IDS, output_hidden_states=asks) for net in (traced, twin))
        assert_equal([got.logits, got.hidden_states], [want.logits, want.hidden_states])
    assert has_no_leaves(traced)
    with never_runs(model, model.model.layers[0]):
        assert len(traced(input_ids=IDS, output_hidden_states=True).hidden_states) == 3


def test_gradient_checkpointing_keeps_the_names_of_a_layer():
    model = tiny_llama()
    twin = copy.deepcopy(model)
    twin.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, args: args[0] * 9)
    model.gradient_checkpointing_enable()
    traced = fxhooks.symbolic_trace(model, example_kwargs={"input_ids": IDS, "labels": IDS})
    fxhooks.register_node_hook(traced, "model.layers.1.mlp.mul", lambda node, args, out: out * 9)
    for net in (traced, twin):
        net(input_ids=IDS, labels=IDS).loss.backward()
    assert_equal(*([each.grad for each in net.parameters()] for net in (model, twin)))


def test_seven_billion_weights_on_the_meta_device():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig()).eval()
        ids = torch.zeros(1, 16, dtype=torch.long)
    assert sum(each.numel() for each in model.parameters()) > 6.5e9
    traced = fxhooks.symbolic_trace(model, example_kwargs={"input_ids": ids})
    shapes = []
    name = "model.layers.31.mlp.mul"
    fxhooks.register_node_hook(traced, name, lambda node, args, out: shapes.append(out.shape))
    assert traced(input_ids=ids).logits.shape == (1, 16, 32000)
    assert shapes == [(1, 16, 11008)] and has_no_leaves(traced)


def gate():
    return module(lambda self, x: x * 2 if x.sum() > 0 else x)


def test_leaf_that_depends_on_data_in_a_model_on_the_meta_device():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3)).eval()
        ids = torch.zeros(1, 16, dtype=torch.long)
    model.model.layers[1].mlp.act_fn = gate()
    traced = fxhooks.symbolic_trace(model, example_kwargs={"input_ids": ids})
    leaves = fxhooks.explain(traced).leaves
    assert "contents of a tensor" in leaves["model.layers.1.mlp.act_fn"]
    assert traced.graph.find_nodes(op="call_module", target="model.layers.2.mlp.up_proj")


def test_weights_can_be_loaded_after_a_trace_on_the_meta_device():
    def build():
        return nn.Sequential(nn.Linear(4, 4), gate(), nn.LayerNorm(4))

    with torch.device("meta"):
        traced = fxhooks.symbolic_trace(build(), example_args=torch.ones(3, 4))
    real = build()
    traced.load_state_dict(real.state_dict(), assign=True)
    for x in (torch.ones(3, 4) * 9, torch.ones(2, 4) * -9):
        assert_equal(traced(x), real(x))
    assert count(traced) == 1 and list(fxhooks.explain(traced).leaves) == ["1"]
