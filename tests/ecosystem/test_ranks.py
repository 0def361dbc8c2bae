"""Two processes on loopback, which trace at different times and must stay in step."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import run_on_two_ranks
from support import assert_equal, leaves_of, module
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import parallel

import fxhooks


class Block(nn.Module):
    """It has a path for a batch of one, so that a guard misses inside a sharded module."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        if x.shape[0] == 1:
            heads = (q @ k.mT / 2).softmax(-1) @ v
        else:
            heads = nn.functional.scaled_dot_product_attention(q, k, v)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.down(self.up(x).relu())


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.positions = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.randn(4, 8))
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(8, 3)

    def forward(self, images):
        x = self.blocks(self.patches(images).flatten(2).mT + self.positions)
        return self.head(x.mean(1) if x.shape[0] > 2 else x.sum(1) / 4)


def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (2,))


def fsdp(net, **options):
    policy = ModuleWrapPolicy({Block})
    return FullyShardedDataParallel(
        net, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options
    )


def fsdp2(net):
    for each in (*net.blocks, net):
        fully_shard(each, mesh=mesh())
    return net


def tensor_parallel(net):
    plan = {"blocks.*.up": parallel.ColwiseParallel(), "blocks.*.down": parallel.RowwiseParallel()}
    return parallel.parallelize_module(net, mesh(), plan)


def losses(net, seed):
    optimizer, result = torch.optim.SGD(net.parameters(), lr=0.1), []
    generator = torch.Generator().manual_seed(seed)
    for size in [(3, 3, 1, 3, 2), (3, 2, 3, 1, 4)][seed] * 2:
        images = torch.randn(size, 3, 8, 8, generator=generator)
        loss = nn.functional.cross_entropy(net(images), torch.arange(size) % 3)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        result.append(loss.detach())
    return result


def train_under_each_wrapper(rank):
    wrappers = [nn.parallel.DistributedDataParallel, fsdp, fsdp2, tensor_parallel]
    for wrap in [*wrappers, lambda net: fsdp(net, use_orig_params=True)]:
        for examples in (torch.randn(3, 3, 8, 8), None):
            torch.manual_seed(0)
            model, seed = ViT(), 0 if wrap is tensor_parallel else rank
            wanted = losses(wrap(copy.deepcopy(model)), seed)
            traced = fxhooks.symbolic_trace(model, example_args=examples)
            assert_equal(losses(wrap(traced), seed), wanted)


def reduced(x):
    y = x.clone()
    dist.all_reduce(y, async_op=True).wait()
    return y


def gathered_objects(x):
    everyone = [None, None]
    dist.all_gather_object(everyone, x.tolist())
    return torch.tensor(everyone).sum(0)


def gathered_functionally(x):
    return functional.all_gather_tensor(x, 0, dist.group.WORLD) + 0


def send_collectives_from_a_leaf(rank):
    for collective in (reduced, gathered_objects, gathered_functionally):
        model = nn.Sequential(
            module(lambda self, x: x.sum(0) if len(x) > 1 else x[0]),
            module(lambda self, x, collective=collective: collective(x)),
        )
        traced = fxhooks.symbolic_trace(model, example_args=torch.ones(2, 2), leaf_modules="1")
        batches = [torch.full((2 - rank, 2), value) for value in (1.0, 10.0, 100.0)]
        assert_equal([traced(x) for x in batches], [model(x) for x in batches])
        assert list(leaves_of(traced)) == ["1"]


@pytest.mark.parametrize("job", [train_under_each_wrapper, send_collectives_from_a_leaf])
def test_two_ranks(job, tmp_path):
    run_on_two_ranks(job, tmp_path)
