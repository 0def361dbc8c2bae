"""Every kind of hook does on a traced module what it does in eager."""

import contextlib
import copy
import dataclasses
import gc
import threading
import weakref

import pytest
import torch
from support import Block, Net, assert_equal, assert_same, data, leaves_of, module, record, twins
from torch import nn
from torch.nn.modules import module as global_hooks

import fxhooks


def _hook_everything(target, log):
    def note(name, result=None):
        def hook(_, *seen):
            log.append((name, seen))
            return result and result(*seen)

        return hook

    return [
        target.register_forward_pre_hook(note("pre", lambda args: args[0] + 1)),
        target.register_forward_pre_hook(
            note("pre kwargs", lambda args, kwargs: ((args[0] * 2,), kwargs)),
            with_kwargs=True,
            prepend=True,
        ),
        target.register_forward_hook(note("post", lambda args, out: out * 3)),
        target.register_forward_hook(note("post kwargs"), with_kwargs=True, prepend=True),
        target.register_forward_hook(note("always"), always_call=True),
        target.register_full_backward_pre_hook(note("backward pre", lambda g: (g[0] / 2,))),
        target.register_full_backward_hook(note("backward", lambda g, _: (g[0] + 1,))),
    ]


def _step(model, x):
    x = x.clone().requires_grad_()
    out = model(x)
    return out, torch.autograd.grad(out.sum(), [x, *model.parameters()])


@pytest.mark.parametrize("path", ["", "stem", "blocks", "blocks.1", "blocks.0.fc"])
@pytest.mark.parametrize("when", ["before", "before, inline", "on the model", "on the trace"])
def test_all_kinds_fire_take_effect_and_come_off(path, when):
    model, x, want, got = Net(), data(), [], []
    eager, plain = copy.deepcopy(model), copy.deepcopy(model)
    _hook_everything(eager.get_submodule(path), want)
    if when.startswith("before"):
        handles = _hook_everything(model.get_submodule(path), got)
    traced = fxhooks.symbolic_trace(model, hooked="inline" if "inline" in when else "leaf")
    assert got == []
    if when.startswith("on"):
        owner = model if when == "on the model" else traced
        handles = _hook_everything(owner.get_submodule(path), got)

    assert_equal(_step(traced, x), _step(eager, x))
    assert len(want) == 7
    assert_equal(got, want)
    for handle in handles:
        handle.remove()
    assert_equal(_step(traced, x), _step(plain, x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_legacy_backward_hook():
    def run(model):
        seen = []
        model.blocks[0].register_backward_hook(lambda _, *grads: seen.append(grads))
        _step(model, torch.ones(3, 4))
        return seen

    want, got = map(run, twins(Net()))
    assert len(want) == 1
    assert_equal(got, want)


def test_global_hooks_fire_and_make_no_leaves():
    model, log = Net(), []
    with contextlib.ExitStack() as stack:
        for register in (
            global_hooks.register_module_forward_pre_hook,
            global_hooks.register_module_forward_hook,
            global_hooks.register_module_full_backward_pre_hook,
        ):
            stack.enter_context(register(lambda m, *seen: log.append((type(m).__name__, seen))))
        traced = fxhooks.symbolic_trace(model, example_args=data())
        assert log == [] and leaves_of(traced) == {}
        _step(model, torch.ones(3, 4))
        want, log[:] = list(log), []
        _step(traced, torch.ones(3, 4))
    assert len(want) == 30
    assert_equal(log, want)


@pytest.mark.parametrize("culprit", ["body", "pre-hook", "hook"])
def test_always_call_hooks_fire_innermost_first_when_something_raises(culprit):
    def explode(*_):
        raise KeyError("boom")

    def run(model):
        log, block = [], model.blocks[1]
        {
            "body": block.fc.register_forward_hook,
            "pre-hook": block.register_forward_pre_hook,
            "hook": block.register_forward_hook,
        }[culprit](explode)
        for path, each in model.named_modules():
            each.register_forward_hook(
                lambda _, args, out, path=path: log.append((path, out)), always_call=True
            )
        with pytest.raises(KeyError, match="boom"):
            model(torch.ones(3, 4))
        return log

    want, got = map(run, twins(Net()))
    assert [path for path, _ in want][-3:] == ["blocks.1", "blocks", ""]
    assert_equal(got, want)


def test_module_called_twice_and_under_two_names():
    block = Block()
    model = module(lambda self, x: self.a(self.b(self.a(x))), a=block, b=block)
    eager, traced = twins(model)
    want, got = record(eager), record(traced)
    assert_same(traced, eager, data())
    assert [path for path, _ in want].count("a") == 3
    assert_equal(got, want)

    for each in (eager, model):
        each.b = nn.Identity()
    assert_same(traced, eager, data())
    assert "`b` of the root module" in fxhooks.explain(traced).graphs[1].reason


def test_pre_hook_can_replace_one_of_two_equal_arguments():
    pair = module(lambda self, q, k: q - 2 * k)
    model = module(lambda self, x: self.pair(x, k=x), pair=pair)
    traced = fxhooks.symbolic_trace(model)
    pair.register_forward_pre_hook(lambda _, a, kw: kw.update(k=kw["k"] + 1), with_kwargs=True)
    assert_same(traced, model, data())


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: object = None


@pytest.mark.parametrize(
    ("register", "change"),
    [
        (lambda m: m.register_forward_pre_hook(lambda _, a: (a[0], a[0])), r"args\[1\]"),
        (lambda m: m.register_forward_pre_hook(lambda _, a: (None, None)), "to None"),
        (lambda m: m.register_forward_pre_hook(lambda _, a: a[0]), "what args holds"),
        (
            lambda m: m.register_forward_pre_hook(lambda _, a, k: (a, {"k": 1}), with_kwargs=True),
            "what kwargs holds",
        ),
        (lambda m: m.register_forward_hook(lambda _, a, out: out[:1]), "length of the output"),
        (lambda m: m.register_forward_hook(lambda _, a, out: out[0]), "tuple to a Tensor"),
        (lambda m: m.register_forward_hook(lambda _, a, o: setattr(o[1], "right", 1)), "right"),
    ],
)
def test_hook_that_changes_a_constant_is_followed_or_refused(register, change):
    inner = module(lambda self, x, mask, k=0: (x if mask is None else x * mask, Pair(x)))
    model = module(lambda self, x: self.inner(x, None)[0], inner=inner)
    traced, single = fxhooks.symbolic_trace(model), fxhooks.symbolic_trace(model, max_graphs=1)
    register(inner)
    with pytest.raises(fxhooks.HookError, match=f"'inner'.*{change}.*leaf_modules"):
        single(data())
    if change == "what args holds":  # the model cannot take that either
        with pytest.raises(TypeError, match="missing 1 required"):
            traced(data())
    else:
        assert_same(traced, model, data())


def test_pre_hook_that_changes_a_setting_is_not_missed():
    traced = fxhooks.symbolic_trace(Net())
    traced.blocks[0].register_forward_pre_hook(lambda m, _: setattr(m, "scale", 5))
    with pytest.raises(fxhooks.GuardError, match="`scale` of module 'blocks.0'"):
        traced(data())


def test_hook_that_changes_another_modules_setting_is_not_missed():
    traced = fxhooks.symbolic_trace(Net())
    traced.stem.register_forward_hook(lambda *_: setattr(traced.blocks[1], "scale", 5))
    with pytest.raises(fxhooks.GuardError, match="`scale` of module 'blocks.1'"):
        traced(data())


def _mutate(self, items):
    items[0] = self.fc(items[0])
    items.append(items[1] * 2)
    return items[0]


def _use_list(self, x):
    items = [x, x + 1]
    return self.inner(items) + sum(items)


@pytest.mark.parametrize("as_leaf", [False, True])
def test_list_changed_in_place_is_seen_by_caller_and_hooks(as_leaf):
    model = module(_use_list, inner=module(_mutate, fc=nn.Linear(4, 4)))
    eager, traced = twins(model, example_args=data(), leaf_modules=["inner"][:as_leaf])
    want, got = record(eager), record(traced)
    for each in (eager, traced):
        each.inner.register_forward_pre_hook(lambda _, a: a[0].__setitem__(1, a[0][1] * 5))
    assert_same(traced, eager, data())
    assert_equal(got, want)


def test_list_replaced_by_a_pre_hook_stays_the_callers():
    def forward(self, x):
        items = [x, x + 1]
        return self.inner(items) + items[0]

    model = module(forward, inner=module(lambda self, items: items[0] * items[1]))
    traced = fxhooks.symbolic_trace(model)
    model.inner.register_forward_pre_hook(lambda _, args: ([each * 3 for each in args[0]],))
    assert_same(traced, model, data())


def test_hook_keeps_a_tensor_that_is_later_changed_in_place():
    def run(model):
        kept = []
        model.blocks[0].fc.register_forward_hook(lambda _, args, out: kept.append(out))
        with torch.no_grad():
            model(torch.ones(3, 4))
        return kept

    def forward(self, x):
        out = self.fc(x)
        out += x
        out[0] = 1
        return out

    model = Net()
    model.blocks[0] = module(forward, fc=nn.Linear(4, 4))
    assert_equal(*map(run, twins(model)))


def test_call_override_runs_once_and_outside_the_hooks():
    class Shifted(Block):
        def __call__(self, x):
            return super().__call__(x + 1) * 2

    for options in ({}, {"leaf_modules": Shifted}):
        eager, traced = twins(nn.Sequential(Shifted()), example_args=data(), **options)
        want, got = record(eager), record(traced)
        assert_same(traced, eager, data())
        assert_equal(got, want)


def test_hookable_limits_the_shims_and_loses_no_hook():
    model = Net()
    traced = fxhooks.symbolic_trace(model, hookable="blocks")
    assert traced.code.count("fxhooks_start") == 1
    assert_same(traced, model, data())
    model.blocks[0].register_forward_hook(lambda _, args, out: out * 0)
    with pytest.warns(fxhooks.EagerFallbackWarning, match="'blocks.0', which has no shims"):
        assert_same(traced, model, data())


def test_threads_and_reentrant_calls_keep_their_own_state():
    model, inside = Net(), threading.local()
    traced = fxhooks.symbolic_trace(model)

    def again(_, args, out):
        if getattr(inside, "busy", False):
            return out + args[0]
        inside.busy = True
        try:
            return out + inside.net(args[0]).sum()
        finally:
            inside.busy = False

    def run(net, x):
        inside.net = net
        return net(x)

    model.blocks[0].register_forward_hook(again)
    inputs, results = [data() for _ in range(4)], {}

    def work(index):
        results[index] = [run(traced, inputs[index]) for _ in range(50)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index, x in enumerate(inputs):
        assert_equal(results[index], [run(model, x)] * 50)


def test_ten_thousand_calls_keep_no_tensor_and_no_state():
    model, seen = Net(), []
    traced = fxhooks.symbolic_trace(model)
    traced(data())
    modules, state = list(model.modules()), dict(vars(traced))

    def watch(_, args, *out):
        seen.extend(weakref.ref(each) for each in (*args, *out) if each is not None)

    def explode(*_):
        raise KeyError

    failures = 0
    for step in range(10_000):
        first, second = modules[step % len(modules)], modules[step * 7 % len(modules)]
        with (
            first.register_forward_hook(watch, always_call=True),
            second.register_forward_pre_hook(explode if step % 3 == 0 else watch),
        ):
            try:
                traced(data())
            except KeyError:
                failures += 1
    gc.collect()
    assert failures == 3334 and len(seen) > 10_000
    assert all(each() is None for each in seen)
    assert vars(traced) == state and torch.is_grad_enabled()
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in modules)


def test_values_are_freed_no_later_than_in_eager():
    def alive_at_the_head(model):
        outputs, alive = [], []
        for each in model.modules():
            each.register_forward_hook(lambda _, args, out: outputs.append(weakref.ref(out)))
        model.head.register_forward_pre_hook(
            lambda *_: alive.append(sum(each() is not None for each in outputs))
        )
        with torch.no_grad():
            model(data())
        return alive

    want, got = map(alive_at_the_head, twins(Net()))
    assert got <= want
