"""A call that misses a guard carries on in another graph, and all before it happens once."""

import copy
import itertools
import pickle

import pytest
import torch
from support import Block, assert_equal, assert_same, module, never_runs
from torch import nn
from tracing.stories import count, either_way, follow, kept_whole, rows

import fxhooks

SIZES = [rows(3), rows(5), rows(2), rows(6), rows(3)]
SIGNS = [rows(3), rows(3, -1), rows(2), rows(4, -1)]


def is_tall(x):
    return x.shape[0] > 3


def with_parts(forward):
    return module(forward, a=Block(), b=Block(), norm=nn.BatchNorm1d(4), drop=nn.Dropout())


def buried(forward):
    """The module, two open calls down. Each caller holds a value across the call."""

    def around(self, x):
        before = self.side(x) + torch.rand(4)
        return self.inner(x.clone()) * before

    inner = module(around, side=Block(), inner=with_parts(forward))
    return module(around, side=Block(), inner=inner)


def two_ways(self, x):
    y = self.a(x)
    return self.b(y) + x if is_tall(y) else y * 2


def random_numbers(self, x):
    noise, y = torch.randn(4), self.drop(x)
    if is_tall(y):
        y = self.drop(y) + torch.rand(4)
    return y + noise


def in_place(self, x):
    y = self.norm(x + 1).clone()
    view = y[:, :2]
    x.mul_(2)
    if is_tall(x):
        view.add_(1)
        x.add_(1)
    return y + x


def held_in_containers(self, x):
    parts = {"list": [x.sin(), self.a(x)], "pair": x.chunk(2, dim=1), "size": x.shape}
    if is_tall(x):
        return parts["list"][1] * parts["pair"][1].sum() / parts["size"][0]
    return parts["list"][0]


def held_in_a_closure(self, x):
    def adder(y):
        return lambda z: y + z

    add = adder(self.a(x))
    return add(x) if is_tall(x) else x


def held_on_the_stack(self, x):
    return torch.addcmul(self.a(x), x.cos(), self.b(x) if is_tall(x) else x)


def in_a_generator(self, x):
    def steps():
        y = self.a(x)
        yield y
        yield self.b(y) if is_tall(y) else -y

    return sum(steps())


def under_no_grad(self, x):
    with torch.no_grad():
        y = self.a(x)
        if is_tall(y):
            y = self.b(y)
    return self.a(x) * y


def under_autocast(self, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        y = self.a.fc(x)
        if is_tall(y):
            return self.b.fc(y).float()
    return self.b.fc(y.float())


def under_both(self, x):
    with torch.autocast("cpu"), torch.no_grad():
        with torch.enable_grad():
            y = self.a.fc(x) if is_tall(x) else self.b.fc(x)
        z = self.a.fc(y)
    return self.b.fc(x) + y + z


def with_a_tensor_hook(self, x):
    y = self.a(x)
    y.register_hook(lambda grad: grad * 3)
    return self.b(y) if is_tall(y) else y


@pytest.mark.parametrize("place", [with_parts, buried])
@pytest.mark.parametrize(
    "forward",
    [
        *(two_ways, random_numbers, in_place, held_in_containers, held_in_a_closure),
        *(held_on_the_stack, in_a_generator, under_no_grad, under_autocast, under_both),
        with_a_tensor_hook,
    ],
)
def test_branch_on_a_size(forward, place):
    traced = follow(lambda: place(forward), SIZES)
    assert count(traced) == 2 and not any(each.leaves for each in fxhooks.explain(traced).graphs)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def held_in_a_distribution(self, x):
    choice = torch.distributions.Categorical(logits=self.a(x))
    sample = choice.sample()
    return (choice.log_prob(sample) if is_tall(x) else choice.entropy())[:, None]


def gradient_of_the_input(self, x):
    x = x.detach().requires_grad_()
    y = self.a(x)
    if is_tall(x):
        y = self.b(y)
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def temporary_hook(self, x):
    if not is_tall(x):
        return x
    with self.a.register_forward_hook(lambda _, args, out: out * 2):
        return self.a(x)


def mode_that_is_switched_and_restored(self, x):
    was_training = self.drop.training
    y = self.drop.eval()(x)
    if is_tall(x):
        y = self.drop(y)
    return self.drop.train(was_training)(y)


@pytest.mark.parametrize(
    "forward",
    [
        held_in_a_distribution,
        gradient_of_the_input,
        mode_that_is_switched_and_restored,
    ],
)
def test_branch_beside_code_that_may_be_kept_whole(forward):
    follow(lambda: buried(forward), SIZES)


def test_branch_that_needs_a_leaf_says_so():
    with pytest.raises(fxhooks.GuardError, match=r"'inner.inner'.*`_forward_hooks`.*leaf_modules"):
        follow(lambda: buried(temporary_hook), SIZES)
    follow(lambda: buried(temporary_hook), SIZES, leaf_modules=["inner.inner"])


def by_sign(self, x):
    y = self.norm(self.drop(x))
    return self.a(y) if x.sum() > 0 else self.b(y) - x


def until_small(self, x):
    y = self.a(x)
    while x.abs().sum() > 3:
        x, y = x / 2, self.drop(self.b(y))
    return y


def by_index(self, x):
    return [self.a, self.b][int(x.sum() > 0)](x)


def by_count(self, x):
    kept = x[x[:, 0] > 0]
    return self.a(x) if len(kept) == 0 else self.b(kept)


def by_expert(self, x):
    chosen, out = (x[:, 0] > 0.6).long(), torch.zeros_like(x)
    for index, expert in enumerate((self.a, self.b)):
        if (chosen == index).any():
            out[chosen == index] = expert(x[chosen == index])
    return out


@either_way
@pytest.mark.parametrize("forward", [by_sign, until_small, by_index, by_count, by_expert])
def test_branch_on_data_in_the_root(forward, examples):
    traced = follow(lambda: with_parts(forward), SIGNS, examples)
    assert count(traced) > 1 and kept_whole(traced) == []


def test_branch_on_data_in_a_child_makes_a_leaf():
    traced = follow(lambda: nn.Sequential(with_parts(by_sign)), SIGNS)
    assert count(traced) == 1 and kept_whole(traced) == ["0"]


def test_branch_on_a_random_number_in_the_root():
    def forward(self, x):
        for layer in (self.a, self.b):
            if torch.rand(()) > 0.5:
                x = layer(x)
        return x

    assert count(follow(lambda: with_parts(forward), [rows(3)] * 12)) == 4


def test_chain_of_branches():
    def forward(self, x):
        y = x
        for index, layer in enumerate((self.a, self.drop, self.b)):
            y = layer(y) if x[0, index] > 0 else y + self.norm(y)
        return y

    signs = list(itertools.product((1, -1), repeat=3))
    inputs = [rows(3) * torch.tensor([*each, 1]) for each in (signs[0], *reversed(signs))]
    traced = follow(lambda: with_parts(forward), inputs * 2)
    assert count(traced) == 8
    with never_runs(traced.a, with_parts(forward)):
        for x in inputs:
            traced(x)


class Cache:
    def __init__(self):
        self.items = []

    def update(self, x):
        self.items.append(x.detach())
        return torch.cat(self.items)


def test_cache_is_updated_once():
    def forward(self, x, cache):
        past = cache.update(self.a(x))
        if is_tall(past):
            past = cache.update(self.b(x))[-3:]
        return past.sum(0) + x

    def decode(model, runner):
        cache = Cache()
        return [runner(rows(size), cache) for size in (2, 1, 1, 3)], cache.items

    follow(lambda: with_parts(forward), [decode, decode], example_args=(rows(2), Cache()))


def test_argument_that_is_changed_on_both_sides():
    def forward(self, x, found):
        found.append(self.a(x))
        if is_tall(x):
            found.append(self.b(found[0]))
        return len(found) * x

    def call(x):
        return lambda model, runner: (runner(x, found := []), found)

    follow(lambda: with_parts(forward), list(map(call, SIZES)), example_args=(rows(3), []))


def test_attribute_that_is_written_on_both_sides():
    def forward(self, x):
        self.calls += 1
        if is_tall(x):
            self.calls += 10
        return x * self.calls

    follow(lambda: module(forward, calls=0), SIZES, look=lambda model: model.calls)


def test_print_happens_once(capsys):
    def forward(self, x):
        print("before")
        if is_tall(x):
            print("tall")
        return x

    fxhooks.symbolic_trace(module(forward), example_args=rows(3))(rows(5))
    assert capsys.readouterr().out == "before\ntall\n"


def test_leaf_with_state_runs_once_on_either_side():
    def tally(self, x):
        self.seen.append(len(x))
        return x * len(self.seen)

    def forward(self, x):
        y = self.tally(x)
        return self.tally(y) if is_tall(y) else y

    def build():
        return module(forward, tally=module(tally, seen=[]))

    follow(build, SIZES, look=lambda model: list(model.tally.seen))


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x, mask=None, *, explain=False, how="sin"):
        y = getattr(self.fc(x), how)()
        if mask is not None:
            y = y * mask
        return y, (y.softmax(-1) if explain else None), True


def with_options():
    def forward(self, x):
        noise = torch.rand(4)
        y, weights, is_fine = self.inner(x, None, explain=False)
        y = y if weights is None else y + weights
        return y + noise if is_fine else -y

    return nn.Sequential(nn.Dropout(), module(forward, inner=Optional()))


def hooked_call(register, hook):
    def call(model, runner):
        with getattr(model[1].inner, register)(hook, with_kwargs=True):
            return runner(rows(3))

    return call


@either_way
@pytest.mark.parametrize(
    "change",
    [
        lambda args, kwargs: (args, {"explain": True}),
        lambda args, kwargs: (args, {**kwargs, "how": "cos"}),
        lambda args, kwargs: (args, {}),
        lambda args, kwargs: ((args[0], torch.arange(4)), kwargs),
        lambda args, kwargs: (args[:1], {"mask": 3}),
        lambda args, kwargs: ((), {"x": args[0] * 2}),
    ],
    ids=["flag", "new keyword", "no keyword", "none", "moved", "all keywords"],
)
def test_pre_hook_that_changes_a_constant(change, examples):
    step = hooked_call("register_forward_pre_hook", lambda _, *given: change(*given))
    follow(with_options, [rows(3), step, rows(3), step], examples)


@either_way
def test_hooks_that_change_constants_of_the_result(examples):
    changes = [
        lambda out: (out[0], out[0].cos(), True),
        lambda out: (out[0], None, False),
        lambda out: (out[0], 2, False),
        lambda out: (out[0], 3, False),
        lambda out: list(out),
    ]
    steps = [
        hooked_call("register_forward_hook", lambda *given, change=change: change(given[-1]))
        for change in changes
    ]
    follow(with_options, [rows(3), *steps, rows(3), *steps], examples)


def test_hook_that_changes_a_size():
    def stretch(model, runner):
        with model.a.register_forward_hook(lambda _, args, out: out[:1].repeat(5, 1)):
            return runner(rows(1))

    assert count(follow(lambda: with_parts(two_ways), [rows(1), stretch, rows(2), stretch])) == 2


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = Block(), Block()

    def forward(self, x):
        y = self.a(x)
        if is_tall(y):
            y = self.b(y)
        return y if x.dim() == 2 else -y


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_copy_that_was_made_after_a_miss(clone):
    model = nn.Sequential(Forked())
    traced = fxhooks.symbolic_trace(model, example_args=rows(3))
    traced(rows(5))
    twin, other = copy.deepcopy(model), clone(traced)
    with torch.no_grad():
        model[0].b.gain.zero_()
    for x in (rows(5), rows(3), rows(5)[:, None], rows(2)[:, None]):
        assert_same(other, twin, x)
    assert count(traced) == 2


def test_miss_under_vmap_and_grad():
    model = nn.Sequential(Forked())
    traced = fxhooks.symbolic_trace(model, example_args=rows(3))

    def per_sample(net, x):
        return torch.vmap(torch.func.grad(lambda each: net(each).sum()))(x)

    for x in (torch.randn(2, 5, 4), torch.randn(2, 3, 4), torch.randn(3, 6, 1, 4)):
        assert_equal(torch.vmap(traced)(x), torch.vmap(model)(x))
        assert_equal(per_sample(traced, x), per_sample(model, x))
    assert_same(traced, model, rows(5))
    assert count(traced) == 3


def test_miss_under_functional_call():
    model = nn.Sequential(Forked())
    traced = fxhooks.symbolic_trace(model, example_args=rows(3))
    weights = {name: each * 2 for name, each in model.named_parameters()}
    got, want = (torch.func.functional_call(net, weights, rows(5)) for net in (traced, model))
    assert_equal(got, want)
    assert_same(traced, model, rows(5))


def test_miss_after_a_leaf_was_given_a_set_in_a_dict():
    def pick(self, x, options):
        return x * len(options["chosen"]) if x.sum() > 0 else x

    def forward(self, x):
        y = self.pick(x, {"chosen": {1, 2}})
        return y * 2 if is_tall(x) else y

    follow(lambda: module(forward, pick=module(pick)), SIZES)


def _flag_changed_in_place(self, x, y):
    flag = x.sum() > 0
    x = x + 1 if flag else x
    flag.logical_and_(y.sum() > 0)
    return x * 2 if flag else x


def _index_changed_through_a_view(self, x, y):
    index = (x.sum() > 0).long()
    x = x * [3, 5][index]
    index.view(1).mul_(y.sum() > 0)
    return x * [3, 5][index]


@pytest.mark.parametrize("forward", [_flag_changed_in_place, _index_changed_through_a_view])
def test_a_tensor_that_is_tested_again_after_a_write_is_guarded_again(forward):
    model, ones = module(forward), torch.ones(3)
    traced = fxhooks.symbolic_trace(model, example_args=(ones, ones))
    assert_same(traced, model, ones, -ones)
    assert_same(traced, model, ones, ones)
