"""Stages train under torch.distributed.pipelining, on two processes of this machine."""

import copy
import importlib.util

import pytest
import torch
from ranks import run_on_two_ranks
from torch import distributed, nn
from torch.nn import functional

import fxhooks

MICROBATCHES = 4


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.fc = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x, rotation, mask):
        q, k, v = self.qkv(x * rotation[0] + rotation[1]).chunk(3, -1)
        x = x + functional.scaled_dot_product_attention(q, k, v, mask)
        return x + self.fc(x).tanh()


class Decoder(nn.Module):
    """Besides the activations, a size, a mask and tensors with no gradient reach each layer."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 8), nn.Linear(8, 10)
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, ids):
        batch, length = ids.shape
        angles = torch.arange(length)[:, None] / 3
        rotation, mask = (angles.cos(), angles.sin()), (ids > 0)[:, None]
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, rotation, mask)
        return self.head(x).view(batch, length * 10)


class Llama(nn.Module):
    def __init__(self):
        from transformers import LlamaConfig, LlamaModel

        super().__init__()
        sizes = {"hidden_size": 10, "intermediate_size": 8, "num_attention_heads": 1}
        self.model = LlamaModel(
            LlamaConfig(vocab_size=10, num_hidden_layers=3, use_cache=False, **sizes)
        )

    @property
    def layers(self):
        return self.model.layers

    def forward(self, ids):
        return self.model(ids).last_hidden_state.flatten(1)


def train(rank, cls):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    torch.manual_seed(0)
    model, ids, target = cls(), torch.randint(10, (8, 5)), torch.randn(8, 50)
    twin, calls = copy.deepcopy(model), []
    stage = fxhooks.split(
        fxhooks.symbolic_trace(model, example_args=(ids[:2],)), "**layers.1.add_1"
    )[rank]
    for net in (model, twin):
        for index in (0, 2):
            net.layers[index].register_forward_hook(lambda module, args, output: output * 0.5)
    for index in (0, 2):
        model.layers[index].register_full_backward_hook(lambda *_, i=index: calls.append(i))
    pipeline = PipelineStage(stage, rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(pipeline, MICROBATCHES, loss_fn=functional.mse_loss)
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in (stage, twin)]

    for _ in range(2):
        calls.clear()
        schedule.step(ids) if rank == 0 else schedule.step(target=target)
        functional.mse_loss(twin(ids), target).backward()
        for name, weight in stage.named_parameters():
            torch.testing.assert_close(weight.grad, twin.get_parameter(name).grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert calls == [2 * rank] * MICROBATCHES


def train_each(rank):
    """One pair of processes serves both models, since starting it takes most of the time."""
    train(rank, Decoder)
    if importlib.util.find_spec("transformers"):
        train(rank, Llama)


@pytest.mark.skipif(not distributed.is_available(), reason="PyTorch has no distributed package")
@pytest.mark.skipif(torch.__version__ < "2.10", reason="its stages greet gloo with mixed dtypes")
def test_two_stages_get_eagers_gradients(tmp_path):
    run_on_two_ranks(train_each, tmp_path)
