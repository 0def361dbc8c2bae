"""What only a GPU shows: streams, events, its generator, and a backward pass on another thread."""

import copy

import pytest
import torch
from support import Block, Net, assert_same, module, never_runs
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fxhooks

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU"),
    pytest.mark.filterwarnings("error::fxhooks.EagerFallbackWarning"),
]
places = pytest.mark.parametrize("place", ["root", "child"])
either_way = pytest.mark.parametrize("has_examples", [False, True], ids=["blind", "examples"])


def data(batch=3):
    return torch.randn(batch, 4, device="cuda")


def trace(place, forward, has_examples=True, **members):
    owner = module(forward, fc=nn.Linear(4, 4), **members).cuda()
    model = owner if place == "root" else nn.Sequential(owner)
    return (
        model,
        owner,
        fxhooks.symbolic_trace(model, example_args=data() if has_examples else None),
    )


def slowly(module, args):
    """Keep the current stream busy, so that work which does not wait for it reads garbage."""
    busy = torch.ones(8192, 8192, device="cuda")
    for _ in range(4):
        busy = busy @ busy * 0


def with_waits(self, x):
    self.side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(self.side):
        y = self.fc(x)
    torch.cuda.current_stream().wait_stream(self.side)
    y.record_stream(torch.cuda.current_stream())
    return y * 2


def with_an_event(self, x):
    self.side.wait_stream(torch.cuda.current_stream())
    done = torch.cuda.Event()
    with torch.cuda.stream(self.side):
        y = self.fc(x)
        done.record()
    done.wait()
    return y * 2


def with_a_new_stream(self, x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        y = self.fc(x)
    side.synchronize()
    return y * 2


def with_synchronize(self, x):
    torch.cuda.synchronize()
    with self.side:
        y = self.fc(x)
    torch.cuda.synchronize()
    return y * 2


@places
@either_way
@pytest.mark.parametrize(
    "forward", [with_waits, with_an_event, with_a_new_stream, with_synchronize]
)
def test_work_on_a_side_stream_is_waited_for(forward, place, has_examples):
    _, owner, traced = trace(place, forward, has_examples, side=torch.cuda.Stream())
    streams = []
    owner.fc.register_forward_pre_hook(slowly)
    owner.fc.register_forward_hook(lambda *_: streams.append(torch.cuda.current_stream()))
    for _ in range(3):
        x = data()
        assert_close(traced(x), (x @ owner.fc.weight.T + owner.fc.bias) * 2)
    assert len(streams) == 3
    assert torch.cuda.default_stream() not in streams
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert len(fxhooks.explain(traced).graphs) == 1


def test_an_extractor_keeps_the_waits():
    def forward(self, x):
        return self.act(with_waits(self, x)).sum()

    model, owner, _ = trace("root", forward, side=torch.cuda.Stream(), act=nn.Tanh())
    extractor = fxhooks.create_feature_extractor(model, ["act"], example_args=data())
    owner.fc.register_forward_pre_hook(slowly)
    for _ in range(3):
        x = data()
        assert_close(extractor(x)["act"], ((x @ owner.fc.weight.T + owner.fc.bias) * 2).tanh())


def with_autocast(self, x):
    with torch.autocast("cuda", dtype=torch.float16):
        return self.fc(x)


def with_a_device(self, x):
    with torch.cuda.device(x.device):
        return self.fc(x) + torch.ones(4, device=torch.cuda.current_device())


def with_questions(self, x):
    is_new = torch.cuda.is_available() and torch.cuda.get_device_capability(x.device)[0] >= 7
    torch.cuda.empty_cache()
    return self.fc(x) * (2 if is_new and not torch.cuda.is_current_stream_capturing() else 3)


def with_a_setting(self, x):
    return self.fc(x) * (2 if torch.backends.cuda.matmul.allow_tf32 else 3)


@places
@either_way
@pytest.mark.parametrize("forward", [with_autocast, with_a_device, with_questions, with_a_setting])
def test_regions_and_questions(forward, place, has_examples, monkeypatch):
    model, _, traced = trace(place, forward, has_examples)
    assert_same(traced, model, data())
    with never_runs(model):
        traced(data(5))
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    with torch.autocast("cuda", dtype=torch.bfloat16):
        assert_same(traced, model, data())


def test_a_branch_on_the_device():
    model = module(lambda self, x: x * 2 if x.is_cuda else x)
    traced = fxhooks.symbolic_trace(model, example_args=torch.ones(2))
    assert_same(traced, model, data())


def noisy(self, x):
    heads = x[None, None].expand(1, 2, -1, -1).repeat(1, 1, 1, 2)
    attended = nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)
    y = self.drop(self.rnn(x)[0]) + torch.randn_like(x) + attended.sum()
    return y if x.shape[0] > 1 else y + torch.rand(4, device="cuda")


def test_a_trace_leaves_the_generator_of_the_gpu():
    members = {"drop": nn.Dropout(), "rnn": nn.GRU(4, 4)}
    model, x = module(noisy, **members).cuda(), data()
    before = torch.cuda.get_rng_state()
    traced = fxhooks.symbolic_trace(model, example_args=x)
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert_same(traced, model, x[:1])


def test_a_trace_leaves_the_statistics_of_cudnns_batch_norm():
    model = nn.Sequential(nn.BatchNorm2d(2)).cuda()
    fxhooks.symbolic_trace(model, example_args=torch.randn(4, 2, 8, 8, device="cuda") + 3)
    assert not model[0].running_mean.any()


def test_a_traced_module_in_a_cuda_graph():
    model, x = Net().cuda(), data()
    traced, graph = fxhooks.symbolic_trace(model, example_args=x), torch.cuda.CUDAGraph()
    with torch.no_grad():
        traced(x)
        with torch.cuda.graph(graph):
            result = traced(x)
        x.copy_(data())
        graph.replay()
        assert_close(result, model(x))


def checkpointed(is_reentrant):
    def forward(self, x):
        return checkpoint(self.block, self.fc(x), use_reentrant=is_reentrant).sum()

    return module(forward, fc=nn.Linear(4, 4), block=Block()).cuda()


@pytest.mark.parametrize("is_traced", [False, True], ids=["eager", "traced"])
@pytest.mark.parametrize("is_reentrant", [False, True], ids=["plain", "reentrant"])
def test_a_node_hook_fires_in_a_recomputation(is_reentrant, is_traced):
    model, x = checkpointed(is_reentrant), data()
    twin = copy.deepcopy(model)
    twin.block.act.register_forward_pre_hook(lambda _, args: args[0] * 3)
    subject = fxhooks.symbolic_trace(model, example_args=x) if is_traced else model
    fxhooks.register_node_hook(subject, "block.add", lambda node, args, output: output * 3)
    subject(x).backward()
    twin(x).backward()
    assert_close(model.fc.weight.grad, twin.fc.weight.grad)


@pytest.mark.parametrize("is_traced", [False, True], ids=["eager", "traced"])
@pytest.mark.parametrize("name", ["block.fc", "block.mul"])
def test_capture_gives_gradients_under_a_checkpoint(name, is_traced):
    model, x, seen = checkpointed(False), data(), []
    with model.block.fc.register_forward_hook(lambda _, args, output: seen.append(output)):
        (wanted,) = torch.autograd.grad(model(x), seen[0])
    subject = fxhooks.symbolic_trace(model, example_args=x) if is_traced else model
    found = fxhooks.capture(subject, name, grads=True)(x)[1][name]["grad_output"]
    assert_close(found * (model.block.gain if name == "block.mul" else 1), wanted)
