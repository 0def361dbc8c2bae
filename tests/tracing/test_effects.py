"""Effects are never baked in or lost."""

import functools
import math
import random
import time
import warnings

import numpy as np
import pytest
import torch
from support import Block, assert_equal, assert_same, data, leaves_of, module, nested, seeded, twins
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import fxhooks

either_way = pytest.mark.parametrize(
    "options", [{}, {"example_args": torch.ones(3, 4)}], ids=["blind", "examples"]
)


class Negate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.gain, None


negate = Negate.apply


@torch.no_grad()
def peak(x):
    return x.abs().amax()


@functools.cache
def table(size):
    return torch.rand(size)


def grad_switch(self, x):
    with torch.set_grad_enabled(not self.training):
        y = self.block(x)
    before = torch.is_grad_enabled()
    torch.set_grad_enabled(False)
    z = x.sin()
    torch.set_grad_enabled(before)
    return x * y * z


def autocast(self, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        low = self.block.fc(x)
        with torch.autocast("cpu", enabled=False):
            high = self.block.fc(x)
    return low * high


def tensor_hook(self, x):
    y, gain = self.block(x), x.detach().mean()
    y.register_hook(lambda grad: grad * gain * self.block.scale)
    return y


def count_steps(self, x):
    self.steps += 1
    self.total.add_(x.detach().sum())
    self.total[0] = 0
    return x + self.steps + self.total


def clamp_weights(self, x):
    self.block.gain.data.mul_(0.5)
    return self.block(x)


def fresh_tensors(self, x):
    total, legacy = torch.zeros(3, 4), torch.from_numpy(np.ones(4, "float32"))
    total += x
    legacy.mul_(2)
    return total * legacy + torch.zeros(x.shape[0], 1) + torch.arange(x.size(1))


def unused_effects(self, x):
    y = x * 2
    y.add_(1).sum()
    functional.relu(y, inplace=True)
    torch.randn(5)
    return y + torch.randn(4)


def sizes_in_place(self, x):
    rows = kept = x.shape[0]
    rows += 1
    return x * rows / kept + (-2) ** kept


def seeds(self, x):
    torch.manual_seed(3)
    return x + torch.rand(4)


RECORDED = [
    lambda self, x: x + torch.randn(4) + torch.rand_like(x) + torch.empty(4).uniform_(),
    lambda self, x: functional.dropout(x, 0.5, self.training),
    lambda self, x: x / peak(x),
    lambda self, x: Negate.apply(self.block(x), 2),
    lambda self, x: negate(self.block(x), 3),
    lambda self, x: checkpoint(self.block, x, use_reentrant=False),
    lambda self, x: checkpoint(self.block.forward, x, use_reentrant=False),
    lambda self, x: checkpoint(lambda y: self.block(y) * x, x, use_reentrant=False),
    lambda self, x: checkpoint_sequential([self.block] * 3, 2, x, use_reentrant=False),
    lambda self, x: x * table(4),
    lambda self, x: x * next(self.parameters()) / math.sqrt(x.shape[-1]),
    lambda self, x: x.masked_fill(x < 0, torch.finfo(x.dtype).eps) * len(x),
    lambda self, x: nn.Softmax(dim=1)(x),
    lambda self, x: x * sum(each is not self.block.gain for each in self.parameters()),
    lambda self, x: x * (type(self.block(x)) is torch.Tensor) * (type(x.size(0)) is int),
    lambda self, x: x.max(-1).values * x.topk(2).values.sum(),
    *(grad_switch, autocast, tensor_hook, count_steps, clamp_weights),
    *(fresh_tensors, unused_effects, sizes_in_place, seeds),
]


@either_way
@pytest.mark.parametrize("forward", RECORDED)
def test_recorded_in_the_root(forward, options):
    def run(model):
        x = torch.linspace(-1, 1, 12).view(3, 4).requires_grad_()
        outputs = [model(x), model(x)]
        sum(outputs).sum().backward()
        return outputs, x.grad, [p.grad for p in model.parameters()], dict(model.state_dict())

    model = module(forward, block=Block(), steps=nn.Buffer(torch.zeros(())))
    model.total = nn.Buffer(torch.zeros(4))
    eager, traced = twins(model, **options)
    assert leaves_of(traced) == {}
    traced.graph.eliminate_dead_code()
    traced.recompile()
    assert_equal(seeded(run, traced), seeded(run, eager))


@either_way
def test_functions_reached_through_a_closure(options):
    @functools.cache
    def noise(size):
        return torch.rand(size)

    apply = Negate.apply
    model = module(lambda self, x: apply(x, 2) * noise(4))
    traced = fxhooks.symbolic_trace(model, **options)
    assert type(noise(4)) is torch.Tensor and apply == Negate.apply
    fxhooks.assert_parity(model, traced, data(), backward=True)


def test_try_whose_handlers_only_raise_is_traced():
    def forward(self, x):
        try:
            with torch.no_grad():
                return x.sin()
        except KeyError as error:
            raise ValueError("no such key") from error

    model = nested(forward)
    traced = fxhooks.symbolic_trace(model)
    assert leaves_of(traced) == {}
    assert_same(traced, model, data())


def test_modes_are_restored_when_the_body_raises():
    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu"):
            return self.block(x)

    traced = fxhooks.symbolic_trace(module(forward, block=Block()))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        traced(data(3, 5))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_print_and_warn_happen_at_each_call(capsys):
    def forward(self, x):
        print("rows", x.shape[0])
        warnings.warn("careful", DeprecationWarning, stacklevel=1)
        return x

    traced = fxhooks.symbolic_trace(module(forward), example_args=data())
    with pytest.warns(DeprecationWarning, match="careful"):
        traced(data(5, 4))
    assert capsys.readouterr().out == "rows 5\n"


CALLS, LOG = 0, []


def write_attribute(self, x):
    self.count += 1
    return x * self.count


def write_tensor(self, x):
    self.last = x.detach() + getattr(self, "last", 0)
    return self.last


def write_list(self, x):
    self.items.append(x.sum())
    return x * len(self.items)


def write_nested(self, x):
    self.options["seen"].append(1)
    return x * len(self.options["seen"])


def write_buffer(self, x):
    self.register_buffer("cache", x.detach() + getattr(self, "cache", 0), persistent=False)
    return self.cache


def write_past_setattr(self, x):
    object.__setattr__(self, "count", self.count + 1)
    return x * self.count


def add_hook(self, x):
    with self.block.register_forward_hook(lambda _, args, out: out * 2):
        return self.block(x)


def swallow(self, x):
    try:
        return x if x.sum() > 0 else -x
    except Exception:
        return x * 0


def by_class(self, x):
    return x * 2 if x.__class__ is torch.Tensor else x


def by_pattern(self, x):
    match x:
        case torch.Tensor():
            return x * 2
    return x


def by_identity(self, x):
    y = self.same(x)
    return x * 2 if y is x else x


def helper(x, flag):
    return x * 2 if flag is True else x


def maybe_none(self, x):
    out, weights = self.attention(x, x, x, need_weights=False)
    if weights is None:
        weights = 3
    return out * weights


def fast_weights(self, x):
    weights = {name: each * 2 for name, each in self.block.named_parameters()}
    return torch.func.functional_call(self.block, weights, x)


def write_through_array(self, x):
    array = np.zeros(4, "float32")
    view = torch.from_numpy(array)
    first = x + view
    array[0] = 1
    return first + view


def recover(self, x):
    try:
        return torch.linalg.cholesky(x.sum().view(1, 1))
    except torch.linalg.LinAlgError:
        return x


def by_count(self, x):
    kept = x[x > 0]
    return x * 2 if kept.numel() > 5 else x


UNRECORDABLE = [
    lambda self, x: x * 2 if x.sum() > 0 else x,
    lambda self, x: x * random.random(),
    lambda self, x: x * np.random.rand(),
    lambda self, x: x * self.generator.random(),
    lambda self, x: x * next(self.counter),
    lambda self, x: x * (time.time() > 0),
    lambda self, x: x * 2 if x.requires_grad else x,
    *(write_list, write_nested, write_buffer, write_past_setattr),
    *(add_hook, swallow, by_count, write_through_array, recover),
]
FLAT = [
    lambda self, x: x * int(x.abs().sum() * 3),
    lambda self, x: torch.from_numpy(x.detach().numpy() * 2),
    lambda self, x: helper(x, self.training),
    *(write_attribute, by_class, by_pattern, fast_weights),
]


def trace_and_compare(forward, options):
    def run(model):
        random.seed(0)
        np.random.seed(0)
        return [model(torch.full((3, 4), value)) for value in (1.0, -1.0, 2.0)]

    model = nested(forward, count=0, items=[], options={"seen": []}, block=Block())
    model[1].generator, model[1].counter = np.random.default_rng(0), iter(range(99))
    model[1].same = nn.Identity()
    eager, traced = twins(model, **options)
    assert_equal(run(traced), run(eager))
    return traced


@either_way
@pytest.mark.parametrize("forward", UNRECORDABLE)
def test_unrecordable_module_becomes_a_leaf(forward, options):
    traced = trace_and_compare(forward, options)
    assert list(leaves_of(traced)) == ["1"]
    assert f"{__file__}:" in leaves_of(traced)["1"]
    assert [node.op for node in traced.graph.nodes].count("call_module") == 2


@either_way
@pytest.mark.parametrize("forward", FLAT)
def test_child_that_needs_no_leaf(forward, options):
    assert leaves_of(trace_and_compare(forward, options)) == {}


@either_way
def test_attribute_that_is_read_before_its_first_write(options):
    trace_and_compare(write_tensor, options)


def test_identity_of_two_values_needs_examples():
    assert list(leaves_of(trace_and_compare(by_identity, {"max_graphs": 1}))) == ["1"]
    assert leaves_of(trace_and_compare(by_identity, {"example_args": data()})) == {}


@either_way
def test_none_from_a_leaf(options):
    model = nested(maybe_none, attention=nn.MultiheadAttention(4, 1))
    assert_same(fxhooks.symbolic_trace(model, **options), model, data())


@either_way
def test_writes_to_globals_closures_and_classes(options):
    count, seen = 0, []

    def write_global(self, x):
        global CALLS
        CALLS += 1
        return x

    def write_nonlocal(self, x):
        nonlocal count
        count += 1
        return x

    def write_class(self, x):
        type(self).calls += 1
        return x

    def write_default(self, x, calls=[]):  # noqa: B006
        calls.append(1)
        return x

    forwards = [write_global, write_nonlocal, write_class, write_default]
    forwards += [lambda self, x: LOG.append(1) or x, lambda self, x: seen.append(1) or x]
    model = nn.Sequential(*map(module, forwards))
    type(model[2]).calls = 0
    before = CALLS, len(LOG)
    traced = fxhooks.symbolic_trace(model, **options)
    assert (CALLS, len(LOG), count, seen, model[2].calls) == (*before, 0, [], 0)
    assert len(leaves_of(traced)) == len(forwards) and write_default.__defaults__ == ([],)
    traced(data())
    assert (CALLS - before[0], len(LOG) - before[1], count, seen, model[2].calls) == (
        1,
        1,
        1,
        [1],
        1,
    )


@either_way
def test_parent_that_reads_what_its_leaf_writes(options):
    def parent(self, x):
        return self.child(x) * self.child.count

    eager, traced = twins(nested(parent, child=module(write_attribute, count=0)), **options)
    for _ in range(2):
        assert_same(traced, eager, data())


def test_model_that_relies_on_its_own_hook_is_not_silently_wrong():
    model = module(lambda self, x: sum(self.found, self.block(x)), block=Block(), found=[])
    model.block.register_forward_hook(lambda _, args, out: model.found.append(out))
    with pytest.raises(fxhooks.GuardError, match="`found`"):
        fxhooks.symbolic_trace(model)(data())


def test_only_the_innermost_module_becomes_a_leaf_and_is_rolled_back():
    def inner(self, items):
        items.append(self.block(items[0]))
        return items[-1] if items[-1].sum() > 0 else items[0]

    def outer(self, x):
        items = [x.sin()]
        return self.inner(items) + len(items) * items[-1]

    model = nested(outer, inner=module(inner, block=Block()))
    traced = fxhooks.symbolic_trace(model, example_args=data())
    assert list(leaves_of(traced)) == ["1.inner"] and "block" not in traced.code
    assert_same(traced, model, data())


class Memory(nn.Module):
    def store(self, x):
        self.stored = x * 2

    def recall(self, key):
        return {"all": self.stored}[key]

    def scale(self, x):
        return x * 3

    def unsign(self, x):
        return x if x.sum() > 0 else -x


@either_way
def test_method_of_a_child_is_called_whole_only_where_it_must_be(options):
    def forward(self, x):
        self.memory.store(x)
        return self.memory.unsign(self.memory.scale(self.memory.recall("all")))

    eager, traced = twins(module(forward, memory=Memory()), **options)
    assert [node.target for node in traced.graph.find_nodes(op="call_method")] == ["unsign"]
    assert "method `unsign`" in leaves_of(traced)["memory"]
    for x in (data().abs(), -data().abs()):
        assert_same(traced, eager, x)
        assert_equal(traced.memory.stored, eager.memory.stored)


def test_write_in_the_root_that_changes_nothing_is_an_assumption():
    model = module(lambda self, x: self.drop.eval()(x), drop=nn.Dropout()).eval()
    traced, single = fxhooks.symbolic_trace(model), fxhooks.symbolic_trace(model, max_graphs=1)
    x = data()
    assert_equal(traced(x), x)
    assert_equal(traced.train()(x), x)
    assert not model.drop.training
    with pytest.warns(fxhooks.EagerFallbackWarning, match="`training` of module 'drop'"):
        assert_equal(single.train()(x), x)


def test_root_or_no_auto_leaf_gives_the_file_and_line():
    line = swallow.__code__.co_firstlineno + 2
    with pytest.raises(fxhooks.TraceError, match=rf"root module.*test_effects.py:{line}"):
        fxhooks.symbolic_trace(module(swallow), max_graphs=1)
    with pytest.raises(fxhooks.TraceError, match=rf"module '1'.*test_effects.py:{line}.*auto_leaf"):
        fxhooks.symbolic_trace(nested(swallow), auto_leaf=False)
