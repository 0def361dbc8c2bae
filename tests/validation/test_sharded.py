"""validate, compare and summary on models whose weights are DTensors."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fxhooks


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def tensor_parallel(model, mesh):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel(use_local_output=False)}
    return parallelize_module(model, mesh, plan)


def replicated(model, mesh):
    return distribute_module(model, mesh, input_fn=lambda m, a, _: DTensor.from_local(a[0], mesh))


def sharded(model, mesh):
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("distribute", [tensor_parallel, replicated, sharded])
def test_a_distributed_model_is_judged_and_still_trains(mesh, distribute, backward):
    torch.manual_seed(0)
    plain, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)), torch.randn(3, 4)
    damaged = copy.deepcopy(plain)
    damaged[2].bias.data += 1
    model, damaged = distribute(copy.deepcopy(plain), mesh), distribute(damaged, mesh)

    fxhooks.assert_parity(model, model, x, backward=backward)
    first = fxhooks.validate(model, damaged, x, backward=backward).mismatches[0]
    assert (first.path, first.kind) == ("2", "output")
    assert fxhooks.compare(model, damaged, x, where="2").rows[0].max_error == pytest.approx(1)
    assert fxhooks.summary(model, x).parameters == 44

    for each in (model, plain):
        each(x).sum().backward()
    for ours, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), expected.grad)
