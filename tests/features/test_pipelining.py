"""Stages train under torch.distributed.pipelining, on two processes of this machine."""

import copy
import datetime
import os
import socket
import subprocess
import sys

import pytest
import torch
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


def train(rank, store, kind):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    patience = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{store}", patience, world_size=2, rank=rank)
    torch.manual_seed(0)
    model, ids, target = (
        {"decoder": Decoder, "llama": Llama}[kind](),
        torch.randint(10, (8, 5)),
        torch.randn(8, 50),
    )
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
    distributed.destroy_process_group()


@pytest.mark.skipif(not distributed.is_available(), reason="PyTorch has no distributed package")
@pytest.mark.skipif(torch.__version__ < "2.10", reason="its stages greet gloo with mixed dtypes")
@pytest.mark.parametrize("kind", ["decoder", "llama"])
def test_two_stages_get_eagers_gradients(tmp_path, kind):
    if kind == "llama":
        pytest.importorskip("transformers")
    commands = [[sys.executable, __file__, rank, tmp_path / "store", kind] for rank in "01"]
    processes = [subprocess.Popen(command) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    train(int(sys.argv[1]), *sys.argv[2:])
