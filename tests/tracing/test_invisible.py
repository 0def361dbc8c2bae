"""A trace can start in the middle of a training step, where nothing may notice it."""

import copy
import functools
import io
import pdb
import random

import pytest
import torch
from support import assert_equal, assert_same, data, leaves_of, module, nested
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import fxhooks


def by_rows(self, x):
    y = self.fc(x).sin()
    return self.fc(y) * 2 if x.shape[0] == 1 else self.fc(y).cos()


def retracing(how):
    """A model, and a trace of it that has to trace again for a single row."""
    model = module(lambda self, x: self.body(x), body=module(by_rows, fc=nn.Linear(4, 4)))
    return model, fxhooks.symbolic_trace(model, example_args=data() if how == "guard" else None)


ways_to_retrace = pytest.mark.parametrize("how", ["guard", "first call"])


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen += [] if func.__name__ == "__get__" else [func.__name__]
        return func(*args, **(kwargs or {}))


@ways_to_retrace
@pytest.mark.parametrize("observer", [Operators, Functions])
def test_a_mode_sees_what_it_sees_in_eager(observer, how):
    x, logs = data(1, 4), []
    for net in retracing(how):
        mode = observer()
        mode.seen = []
        with mode:
            net(x)
            x.neg()
        logs.append(mode.seen)
    assert logs[1] == logs[0]


@ways_to_retrace
@pytest.mark.parametrize("policy", [None, [torch.ops.aten.addmm.default]])
def test_gradients_under_checkpointing(policy, how):
    options = {"use_reentrant": False}
    if policy:
        contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
        options["context_fn"] = contexts
    (model, traced), x = retracing(how), data(1, 4)
    weights = list(model.parameters())
    got = torch.autograd.grad(checkpoint.checkpoint(traced, x, **options).sum(), weights)
    assert_equal(got, torch.autograd.grad(model(x).sum(), weights))


def test_saved_tensor_hooks_miss_a_trace_that_needs_autograd():
    def forward(self, x):
        return torch.autograd.grad(x.sin().sum(), x)[0] if x.dim() == 2 else x

    model, x, counts = module(forward), data().requires_grad_(), []
    for net in (model, fxhooks.symbolic_trace(model)):
        packed = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, packed=packed: packed.append(t) or t, lambda t: t
        ):
            net(x)
        counts.append(len(packed))
    assert counts == [1, 1]


def per_sample_gradients(net, x):
    def loss(weights, row):
        return torch.func.functional_call(net, weights, (row[None],)).sum()

    return torch.vmap(torch.func.grad(loss), (None, 0))(dict(net.named_parameters()), x)


@ways_to_retrace
@pytest.mark.parametrize(
    "transform",
    [
        per_sample_gradients,
        lambda net, x: torch.vmap(net, in_dims=1)(x[None]),
        lambda net, x: torch.func.jacfwd(net)(x[:1]),
        lambda net, x: torch.func.hessian(lambda row: net(row).sum())(x[:1]),
        lambda net, x: torch.func.functionalize(net)(x[:1]),
    ],
)
def test_under_a_function_transform(transform, how):
    (model, traced), x = retracing(how), data()
    assert_equal(transform(traced, x), transform(model, x))
    assert not leaves_of(traced)


KERNEL_RUNS = []


def kernel(x: torch.Tensor) -> torch.Tensor:
    KERNEL_RUNS.append(x.device)
    return x[:2] + torch.rand_like(x[:2])


described = torch.library.custom_op("fxhooks_tests::described", kernel, mutates_args=())
described.register_fake(lambda x: torch.empty_like(x[:2]))
undescribed = torch.library.custom_op("fxhooks_tests::undescribed", kernel, mutates_args=())


@pytest.mark.parametrize("operator", [described, undescribed])
def test_a_custom_operator_runs_only_in_the_call(operator):
    def forward(self, x):
        y = operator(x)
        return self.fc(y) if len(y) == 2 else y

    model = module(forward, fc=nn.Linear(4, 4))
    KERNEL_RUNS.clear()
    traced = fxhooks.symbolic_trace(model, example_args=data())
    assert not KERNEL_RUNS
    for rows in (3, 1, 3):
        assert_same(traced, model, data(rows, 4))
    assert len(KERNEL_RUNS) == 6


@pytest.mark.parametrize(
    "cond", [torch.cond, torch.ops.higher_order.cond], ids=["cond", "exported"]
)
def test_a_custom_operator_in_a_branch_runs_only_in_the_call(cond):
    def forward(self, x):
        return cond(x.sum() > 0, lambda x: described(x) + 1, lambda x: described(x) - 1, (x,))

    model, x = nested(forward), data()
    KERNEL_RUNS.clear()
    traced = fxhooks.symbolic_trace(model, example_args=x)
    assert not KERNEL_RUNS
    assert_same(traced, model, x)


def test_no_node_runs_twice_where_a_region_needs_an_unknown_value():
    def forward(self, x):
        y = undescribed(x.add_(1) if x.dim() == 2 else x)
        with torch.set_grad_enabled(y.shape[0] > 1):
            return y + x[0]

    model = module(forward)
    assert_same(fxhooks.symbolic_trace(model), model, data())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls = nn.BatchNorm1d(4), 0

    def forward(self, x):
        self.calls += 1
        return self.norm(x) + self.calls


def through_numpy(self, x):
    self.weight.detach().numpy()[:] += 1
    return x * self.weight


def as_statistics(self, x):
    return nn.functional.batch_norm(x, self.weight, self.weight, training=True)


def through_storage(self, x):
    self.weight.untyped_storage().resize_(64)
    return x


@pytest.mark.parametrize("forward", [through_numpy, as_statistics, through_storage])
def test_a_write_that_no_schema_declares(forward):
    model = nested(forward, weight=nn.Parameter(torch.ones(4), requires_grad=False))
    fxhooks.symbolic_trace(model, example_args=data(), leaf_modules="1")
    assert model[1].weight.tolist() == [1] * 4
    assert model[1].weight.untyped_storage().nbytes() == 16


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own, as sharded and quantized weights are."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return cls(func(*(each.inner if type(each) is cls else each for each in args)))


def test_a_write_to_a_weight_that_wraps_another_tensor():
    weight = nn.Parameter(Wrapper(torch.ones(3)), requires_grad=False)
    model = module(lambda self, x: (self.weight.mul_(2), x)[1], weight=weight)
    fxhooks.symbolic_trace(model, example_args=data())
    assert weight.inner.tolist() == [1, 1, 1]


def test_a_scripted_child_keeps_its_state():
    model = nn.Sequential(torch.jit.script(Counting()))
    eager, traced = copy.deepcopy(model), fxhooks.symbolic_trace(model, example_args=data())
    assert_same(traced, eager, data())
    assert_equal(model.state_dict(), eager.state_dict())


def test_weights_are_loaded_only_in_the_call(capsys):
    model = module(lambda self, x: by_rows(self, self.fc(x)), fc=nn.Linear(4, 4))
    weights = dict(model.fc.named_parameters())

    def load_and_run(x):
        print("loading")
        return nn.functional.linear(x, **weights)

    model.fc = nn.Linear(4, 4, device="meta")
    model.fc.forward = load_and_run
    traced = fxhooks.symbolic_trace(model, example_args=data())
    assert not capsys.readouterr().out
    assert_same(traced, model, data(1, 4))
    assert capsys.readouterr().out.count("loading") == 6


@pytest.mark.filterwarnings("ignore::fxhooks.EagerFallbackWarning")
@pytest.mark.parametrize(
    "order", ["offload, then trace", "trace, then offload", "offload the trace"]
)
@pytest.mark.parametrize("examples", [None, data()])
def test_a_guard_misses_under_offloading(order, examples, tmp_path):
    offload = functools.partial(
        pytest.importorskip("accelerate").disk_offload, offload_dir=tmp_path, execution_device="cpu"
    )
    model = nn.Sequential(*(module(by_rows, fc=nn.Linear(4, 4)) for _ in range(2)))
    eager = copy.deepcopy(model)
    if order == "offload, then trace":
        offload(model)
    traced = fxhooks.symbolic_trace(model, example_args=examples)
    if order != "offload, then trace":
        offload(traced if order == "offload the trace" else model)
    for rows in (3, 1):
        assert_same(traced, eager, data(rows, 4))


@pytest.mark.parametrize(
    "x", [data(3, 8)[:, ::2], data(1, 4).expand(3, 4), data(5, 4)[2:], data(4, 3).T]
)
def test_an_example_keeps_its_strides(x):
    model = module(lambda self, x: x + 1 if (x.stride(), x.storage_offset()) == layout else x)
    layout = x.stride(), x.storage_offset()
    assert_equal(fxhooks.symbolic_trace(model, example_args=x, max_graphs=1)(x), x + 1)


def test_at_the_prompt_of_a_debugger():
    model, made = nested(lambda self, x: x + random.random()), []

    def stop_here(model, made):
        pass

    typed, shown = io.StringIO("made.append(fxhooks.symbolic_trace(model))\nc\n"), io.StringIO()
    debugger = pdb.Pdb(stdin=typed, stdout=shown, nosigint=True, readrc=False)
    debugger.runcall(stop_here, model, made)
    assert list(leaves_of(made[0])) == ["1"]
    assert shown.getvalue().count("(Pdb)") == 2


def test_a_wrapper_as_the_root_is_refused(monkeypatch):
    wrapper = nn.DataParallel(nn.ReLU())
    monkeypatch.setattr(wrapper, "device_ids", [0, 1])
    with pytest.raises(fxhooks.TraceError, match="wrap the traced module"):
        fxhooks.symbolic_trace(wrapper)
