"""Tracing happens inside users' calls, so it must leave the process as it was."""

import contextlib
import cProfile
import gc
import math
import multiprocessing
import profile
import signal
import sys
import threading
import time
import weakref

import einops
import pytest
import torch
from support import Block, Net, assert_equal, assert_same, data, module
from torch import nn
from tracing.stories import count, either_way, rows

import fxhooks

PROGRESS = {"steps": 0}


class Busy(nn.Module):
    """It sets off many of the tracer's patches."""

    def __init__(self):
        super().__init__()
        self.norm, self.block = nn.BatchNorm1d(4), Block()
        self.leaf = module(lambda self, x: x if x.sum() > 0 else -x)

    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu"):
            scale = self.norm(x) / math.sqrt(len(x))
        self.last = einops.rearrange(self.leaf(x), "a b -> a b") + torch.zeros(x.shape[0], 1)
        return self.block(self.last) * scale if x.shape[0] > 3 else self.last + int(x.shape[0])


def process():
    owners = (nn.Module, torch.no_grad, torch.autocast, torch.autograd.Function, math, torch)
    with torch.device("meta"):
        device = torch.zeros(1).device
    return (
        [{name: id(each) for name, each in vars(owner).items()} for owner in owners],
        set(globals()),
        [einops.rearrange.__code__, sys.getprofile(), sys.gettrace(), sys.stdout],
        [signal.getsignal(signal.SIGINT), torch.is_grad_enabled(), device],
        [torch.is_autocast_enabled("cpu"), torch.overrides.has_torch_function((torch.ones(1),))],
    )


def assert_still_learns(model):
    before = model.block.gain.detach().clone()
    model(rows(5)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert not torch.equal(model.block.gain, before)


@contextlib.contextmanager
def ctrl_c(at):
    """Send this process SIGINT as its n-th Python function starts. Yields the count so far."""
    started, previous = [0], sys.gettrace()

    def on_call(frame, event, arg):
        started[0] += 1
        if started[0] == at:
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    sys.settrace(on_call)
    try:
        yield started
    finally:
        sys.settrace(previous)
        signal.signal(signal.SIGINT, handler)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("is_inside_a_call", [False, True], ids=["first trace", "later trace"])
def test_ctrl_c_at_any_point(is_inside_a_call):
    def prepare():
        model = Busy()
        if not is_inside_a_call:
            return model, None, lambda: fxhooks.symbolic_trace(model, example_args=rows(5))
        traced = fxhooks.symbolic_trace(model, example_args=rows(3))
        return model, traced, lambda: traced(rows(5))

    assert_still_learns(Busy())  # an optimizer's first step imports parts of PyTorch
    for _ in range(2):  # the first run fills caches
        job = prepare()[2]
        with ctrl_c(at=0) as started:
            job()
    before, stopped, points = process(), 0, range(5, started[0], started[0] // 20)
    for at in points:
        model, traced, job = prepare()
        try:
            with ctrl_c(at):
                job()
        except KeyboardInterrupt:
            stopped += 1
        assert process() == before
        assert_still_learns(model)
        assert_same(traced or fxhooks.symbolic_trace(model), model, rows(5))
    assert stopped >= len(points) - 2  # Python drops an interrupt that falls in a finalizer


class Pausing(fxhooks.HookTracer):
    """Runs a job in another thread, in the middle of a trace."""

    def __init__(self, job, **options):
        super().__init__(**options)
        self.may_start = threading.Event()
        self.thread = threading.Thread(target=lambda: self.may_start.wait(60) and job())
        self.thread.start()

    def is_leaf_module(self, m, name):
        if name == "head":
            self.may_start.set()
            self.thread.join()
        return super().is_leaf_module(m, name)


@either_way
def test_writes_of_another_thread_are_kept(examples):
    def forward(self, x):
        return self.head(self.block(x) * self.options["gain"] + PROGRESS["steps"])

    model = module(forward, block=Block(), head=nn.Linear(4, 2), options={"gain": 2, "log": []})
    steps = PROGRESS["steps"]

    def work():
        PROGRESS["steps"] += 1
        model.options["log"].append("saved")
        model.block.scale = 9
        with torch.no_grad():
            model.block.gain.fill_(3)

    with contextlib.suppress(fxhooks.TraceError):
        Pausing(work, example_args=data() if examples else None).trace(model)
    assert (PROGRESS["steps"], model.options["log"]) == (steps + 1, ["saved"])
    assert model.block.scale == 9 and model.block.gain.tolist() == [3] * 4


def test_another_thread_trains_and_prints_meanwhile(capsys):
    other, done = Busy(), []

    def work():
        assert_still_learns(other)
        print("trained")
        done.append(type(other.last))

    Pausing(work, example_args=data()).trace(Net())
    assert done == [torch.Tensor] and capsys.readouterr().out == "trained\n"


def test_threads_that_miss_different_guards():
    model = module(lambda self, x: sum(self.block(row) for row in x), block=Block())
    traced, got = fxhooks.symbolic_trace(model, example_args=rows(1)), {}
    threads = [
        threading.Thread(target=lambda size=size: got.update({size: traced(rows(size))}))
        for size in (2, 3, 4, 5)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_equal(dict(sorted(got.items())), {size: model(rows(size)) for size in (2, 3, 4, 5)})


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_process_that_is_forked_during_a_trace():
    def in_the_child():
        torch.set_num_threads(1)
        model = Busy()
        assert_same(fxhooks.symbolic_trace(model, example_args=rows(3)), model, rows(5))

    forked = multiprocessing.get_context("fork").Process(target=in_the_child)
    Pausing(forked.start, example_args=data()).trace(Net())
    forked.join(60)
    forked.kill()
    assert forked.exitcode == 0


def under_own_function(job):
    events = []

    def on_event(frame, event, arg):
        events.append(frame.f_code.co_name)

    sys.setprofile(on_event)
    try:
        job()
        assert sys.getprofile() is on_event
    finally:
        sys.setprofile(None)
    assert "job" in events


def under_torchs_profiler(job):
    with torch.profiler.profile(with_stack=True) as profiler:
        job()
    assert any("addmm" in event.name for event in profiler.events())


@pytest.mark.parametrize(
    "run",
    [
        under_own_function,
        under_torchs_profiler,
        lambda job: cProfile.Profile().runcall(job),
        lambda job: profile.Profile().runcall(job),
    ],
    ids=["setprofile", "torch", "cProfile", "profile"],
)
def test_trace_under_a_profiler(run):
    model, found = Busy(), []

    def job():
        found.append(fxhooks.symbolic_trace(model, example_args=rows(3)))
        found.append(found[0](rows(5)))

    run(job)
    assert_equal(found[1], model(rows(5)))
    assert count(found[0]) == 2 and list(fxhooks.explain(found[0]).leaves) == ["leaf"]


@either_way
def test_graphs_from_inference_mode_serve_training(examples):
    table = torch.arange(4.0)

    def forward(self, x):
        y = self.block(x) * torch.tensor([1.0, 2, 3, 4]) * table
        return y * torch.from_numpy(table.numpy()) if x.shape[0] > 3 else y

    model = module(forward, block=Block())
    with torch.inference_mode():
        traced = fxhooks.symbolic_trace(model, example_args=rows(3) if examples else None)
        for size in (3, 5):
            assert_equal(traced(rows(size)), model(rows(size)))
        assert torch.is_inference_mode_enabled()
    for size in (3, 5):
        fxhooks.assert_parity(model, traced, rows(size), backward=True)


def test_trace_under_a_default_device_leaves_it_on():
    model, x, before = Busy(), rows(3), process()
    with torch.device("cpu"):
        fxhooks.symbolic_trace(model, example_args=x)
    with torch.device("meta"):
        fxhooks.symbolic_trace(Net())
        assert torch.zeros(1).is_meta
    assert process() == before


@either_way
def test_finalizers_are_no_part_of_the_model(examples):
    finished = []

    class Litter:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            finished.append((time.time(), torch.ones(1)))

    class Littering(fxhooks.HookTracer):
        made = 0

        def is_leaf_module(self, m, name):
            self.made += 1
            Litter()
            return super().is_leaf_module(m, name)

    def forward(self, x):
        return self.block(x) * len([[] for _ in range(5000)])  # enough to start a collection

    tracer = Littering(example_args=data() if examples else None)
    graph = tracer.trace(nn.Sequential(module(forward, block=Block())))
    gc.collect()
    assert graph.find_nodes(op="call_module", target="0.block.fc")
    assert [type(tensor) for _, tensor in finished] == [torch.Tensor] * tracer.made


def test_dropped_module_is_freed():
    model = Busy()
    traced = fxhooks.symbolic_trace(model, example_args=rows(3))
    traced(rows(5))
    fxhooks.register_node_hook(traced, "block", lambda *_: None)
    traced.eval()(rows(2))
    references = list(map(weakref.ref, (model, traced, model.block.gain, traced.graph)))
    del model, traced
    for _ in range(3):  # a class made at run time takes a round of its own
        gc.collect()
    assert [each() for each in references] == [None] * 4


def test_graphs_hold_no_inputs_or_activations():
    model, references = nn.Sequential(Block(), Busy()).eval(), []
    model[0].fc.register_forward_hook(lambda _, args, out: references.append(weakref.ref(out)))
    first, second = rows(3), rows(5)
    references += [weakref.ref(first), weakref.ref(second)]
    traced = fxhooks.symbolic_trace(model, example_args=first)
    traced(second)
    del first, second, model[1].last
    gc.collect()
    assert count(traced) == 2 and [each() for each in references] == [None] * 3
