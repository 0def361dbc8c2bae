"""Two processes on loopback train on a node of an eager model that FSDP2 has sharded."""

import copy
import datetime
import os
import subprocess
import sys

import torch
import torch.distributed as dist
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
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, __file__, (tmp_path / "store").as_uri()]
    workers = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    _, store, own_rank = sys.argv
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=120), 2, int(own_rank))
    train_on_a_node(int(own_rank))
    dist.barrier()
    dist.destroy_process_group()
