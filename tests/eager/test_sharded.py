"""Two processes on loopback train on a node of an eager model that FSDP2 has sharded."""

import copy

import torch
from ranks import run_on_two_ranks
from support import Net
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fxhooks


def train_on_a_node(rank):
    torch.manual_seed(0)
    model, batches = Net(), torch.randn(2, 3, 4)
    whole, mesh = copy.deepcopy(model), init_device_mesh("cpu", (2,))
    for each in (*model.blocks, model):
        fully_shard(each, mesh=mesh)

    hidden = whole.blocks[0](whole.stem(batches))
    residual = whole.blocks[1].fc(hidden) * whole.blocks[1].gain + hidden
    (whole(batches).mean() + residual.square().mean()).backward()

    with fxhooks.ForwardHookManager("cpu") as manager:
        manager.add_hook(model, "blocks.1.add")
        result = model(batches[rank])
        value = manager.pop_io_dict()["blocks.1.add"]["output"]
    torch.testing.assert_close(value, residual[rank])
    (result.mean() + value.square().mean()).backward()
    for sharded, weight in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(sharded.grad.full_tensor(), weight.grad)


def test_two_ranks_train_on_a_node_under_fsdp2(tmp_path):
    run_on_two_ranks(train_on_a_node, tmp_path)
