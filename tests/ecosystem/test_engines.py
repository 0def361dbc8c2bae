"""Dynamo, export, ONNX and the distributed wrappers take a traced module."""

import dataclasses
import gc

import einops
import pytest
import torch
from ranks import run_on_two_ranks
from support import Block, Net, assert_equal, assert_same, data, module, twins
from torch import distributed, nn

import fxhooks


@dataclasses.dataclass
class Halves:
    low: torch.Tensor
    high: torch.Tensor


class Halve(nn.Module):
    def __init__(self):
        super().__init__()
        self.sizes = {"parts": [2]}

    def forward(self, items, gain=None):
        items.append(einops.rearrange(items[0], "b (k d) -> k b d", k=self.sizes["parts"][0]))
        return Halves(*items[-1])


class Varied(Net):
    def __init__(self):
        super().__init__()
        self.halve = Halve()

    def forward(self, x, mask=None):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            peak = x.max()
        halves = self.halve([self.blocks(self.stem(x))])
        x = nn.functional.dropout(halves.low * halves.high, 0.0, self.training)
        return x / peak if x.dim() == 2 else x


def skip_autocast_on_old_dynamo(make):
    if make is Varied and torch.__version__ < "2.10":
        pytest.skip("Its Dynamo enters autocast only in a `with` statement.")


def steered(make):
    pair = twins(make(), example_args=data())
    for each in pair:
        each.blocks[0].register_forward_hook(lambda _, args, out: out * 3)
        each.blocks.register_forward_pre_hook(lambda _, args: args[0] + 1)
    return pair


@pytest.mark.parametrize("make", [Net, Varied])
def test_compile_without_a_graph_break(make):
    skip_autocast_on_old_dynamo(make)
    torch.compiler.reset()
    eager, traced = steered(make)
    compiled = torch.compile(traced, fullgraph=True, backend="aot_eager")
    for batch in (3, 5):
        assert_same(compiled, eager, data(batch, 4))


def test_compile_an_extractor_in_both_modes():
    torch.compiler.reset()
    extractor = fxhooks.create_feature_extractor(Net(), ["blocks.0", "blocks.1.fc"])
    compiled = torch.compile(extractor, fullgraph=True, backend="eager")
    for mode in (True, False):
        assert_same(compiled.train(mode), extractor, data())


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("make", [Net, Varied])
def test_export_at_any_batch_size(make, strict):
    if strict:
        skip_autocast_on_old_dynamo(make)
    eager, traced = steered(make)
    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(traced, (data(),), dynamic_shapes=shapes, strict=strict)
    assert program.state_dict.keys() == eager.state_dict().keys()
    assert_same(program.module(), eager, data(6, 4))
    assert_same(traced, eager, data())


@pytest.mark.filterwarnings("ignore")
def test_onnx_after_strip(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, x = Varied().eval(), data()
    stripped = fxhooks.strip(fxhooks.symbolic_trace(model, example_args=x))
    torch.onnx.export(stripped, (x,), tmp_path / "model.onnx", verbose=False)
    session = runtime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    assert_equal(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), model(x).detach())


def test_function_transforms():
    eager, traced = steered(Net)
    weights = {name: each.detach() * 2 for name, each in eager.named_parameters()}

    def per_sample(net):
        def loss(weights, x):
            return torch.func.functional_call(net, weights, (x[None],)).square().sum()

        return torch.vmap(torch.func.grad(loss), (None, 0))(weights, torch.ones(5, 4))

    assert_equal(per_sample(traced), per_sample(eager))


def _shard(net):
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    for each in net.modules():
        if isinstance(each, Block):
            fully_shard(each, mesh=mesh)
    return fully_shard(net, mesh=mesh)


def _train(net, rank):
    optimizer, losses = torch.optim.SGD(net.parameters(), lr=0.1), []
    for step in range(3):
        optimizer.zero_grad()
        losses.append(net(torch.full((3, 4), rank + step / 3)).square().mean())
        losses[-1].backward()
        optimizer.step()
    return losses


def train_steered(rank):
    for wrap in (nn.parallel.DistributedDataParallel, _shard):
        torch.manual_seed(0)
        want, got = (_train(wrap(each), rank) for each in steered(Net))
        assert want[0] != want[-1]
        assert_equal(got, want)


def test_ddp_and_fsdp2_in_two_processes(tmp_path):
    run_on_two_ranks(train_steered, tmp_path)


def scaled(x):
    return x * 2


torch.fx.wrap("scaled")


def test_export_of_a_model_that_calls_a_wrapped_function():
    model, x = torch.nn.Sequential(module(lambda self, x: scaled(x))), torch.ones(2)
    traced = fxhooks.symbolic_trace(model)
    fxhooks.register_node_hook(traced, "0", lambda node, args, out: out + 1)
    assert torch.equal(torch.export.export(traced, (x,)).module()(x), model(x) + 1)


def test_export_follows_the_dtype_of_an_autocast_region():
    def forward(self, x):
        with torch.autocast("cpu"):
            y = self.fc(x)
        return x.to(y.dtype)

    model, x = module(forward, fc=torch.nn.Linear(4, 4)), torch.ones(2, 4)
    exported = torch.export.export(fxhooks.symbolic_trace(model), (x,)).module()
    assert exported(x).dtype == model(x).dtype == torch.bfloat16


def test_export_with_keywords_in_another_order():
    model = module(lambda self, a, gain=None, b=None: a - b)
    inputs = {"b": torch.ones(2), "a": torch.zeros(2)}
    traced = fxhooks.symbolic_trace(model, example_kwargs=inputs)
    assert_equal(torch.export.export(traced, (), inputs).module()(**inputs), model(**inputs))


@pytest.mark.parametrize("engine", ["export", "strict export", "compile"])
def test_model_that_spares_a_compiler_its_branch_on_data(engine):
    def forward(self, x, mask):
        if not torch.compiler.is_compiling() and mask.all():
            return x
        return x * mask

    model, inputs = module(forward), {"mask": torch.ones(2), "x": torch.rand(2)}
    traced = fxhooks.symbolic_trace(model, example_kwargs=inputs)
    if engine == "compile":
        compiled = torch.compile(traced, backend="eager", fullgraph=True)
    else:
        compiled = torch.export.export(traced, (), inputs, strict=engine != "export").module()
    inputs["mask"] = torch.tensor([0.0, 1.0])
    assert_equal(compiled(**inputs), model(**inputs))


def test_export_of_a_branch_on_a_tensor_that_follows_from_sizes():
    model = module(lambda self, x: x.cos() if (torch.arange(len(x)) < 9).all() else x)
    traced, x = fxhooks.symbolic_trace(model, example_args=data()), data()
    fxhooks.register_node_hook(traced, "cos", lambda node, args, out: -out)
    assert_equal(torch.export.export(traced, (x,)).module()(x), -model(x))
    assert_equal(
        torch.jit.script(fxhooks.strip(fxhooks.symbolic_trace(model, example_args=x)))(x), model(x)
    )
    with pytest.raises(RuntimeError, match="has missed"):
        torch.export.export(traced, (data(10, 4),)).module()(data(10, 4))


def test_compile_an_extractor_whose_model_is_collected_meanwhile():
    def backend(graph, inputs):
        gc.collect()
        return graph.forward

    torch.compiler.reset()
    cycle = [Net()]
    cycle.append(cycle)
    extractor = fxhooks.create_feature_extractor(cycle[0], ["blocks.0"])
    gc.collect()  # the cycle is now in the oldest generation, which is seldom collected
    del cycle
    assert_same(torch.compile(extractor, fullgraph=True, backend=backend), extractor, data())
