"""Tracing leaves the model, the generators and every library as it found them."""

import contextlib
import copy
import cProfile
import math
import random
import sys
import threading

import einops
import numpy as np
import pytest
import torch
from support import Net, assert_equal, data, module
from torch import nn
from torch.nn.utils import parametrizations

import fxhooks


def _restless(self, x):
    self.seen.append(random.random() + np.random.rand())
    self.count += 1
    with torch.no_grad():
        self.gain.mul_(2)
    torch.manual_seed(self.count)
    return einops.rearrange(x, "a b -> a b") * math.sqrt(x.shape[0]) + torch.randn(4)


def _stop(error):
    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu"):
            if error:
                raise error("stop here")
        return x

    return forward


def _world():
    classes = (nn.Module, torch.no_grad, torch.autocast, torch.autograd.Function)
    return (
        [dict(vars(each)) for each in (*classes, math, sys.modules[__name__])],
        [torch.randn, einops.rearrange.__code__, torch.manual_seed.__code__, sys.getprofile()],
        [
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu"),
            torch.overrides.has_torch_function((1,)),
        ],
        [random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()],
    )


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("with_examples", [False, True])
def test_nothing_changes(error, with_examples):
    layers = nn.Sequential(
        nn.Embedding(5, 4, max_norm=0.1),
        nn.BatchNorm1d(4),
        nn.Dropout(),
        nn.utils.spectral_norm(nn.Linear(4, 4)),
        parametrizations.spectral_norm(nn.Linear(4, 4)),
        module(_restless, seen=[], count=0, gain=nn.Parameter(torch.ones(1))),
    )
    stop = _stop(error)
    model = module(lambda self, x: stop(self, self.layers(x.add_(1))), layers=layers)
    x = torch.arange(3)
    attributes = [dict(vars(each)) for each in model.modules()]
    versions = [each._version for each in model.parameters()]
    weights, world = copy.deepcopy(model.state_dict()), _world()

    expected = {None: None, ValueError: fxhooks.TraceError}.get(error, error)
    with pytest.raises(expected, match="stop here") if error else contextlib.nullcontext():
        fxhooks.symbolic_trace(model, example_args=x if with_examples else None)

    assert _world() == world
    assert_equal(model.state_dict(), weights)
    assert [each._version for each in model.parameters()] == versions
    assert x.tolist() == [0, 1, 2] and layers[5].seen == []
    for each, before in zip(model.modules(), attributes, strict=True):
        assert list(vars(each)) == list(before)
        assert all(vars(each)[name] is value for name, value in before.items())


def test_another_thread_runs_the_same_model_undisturbed():
    model, x, results, calls = Net(), data(), [], []
    traced = fxhooks.symbolic_trace(model)
    model.blocks[0].register_forward_hook(lambda *_: calls.append(1))

    def elsewhere():
        with torch.no_grad():
            results.extend([einops.rearrange(model(x), "a b -> b a"), traced(x), torch.rand(2)])

    class Pausing(fxhooks.HookTracer):
        def is_leaf_module(self, m, name):
            if name == "head":
                thread = threading.Thread(target=elsewhere)
                thread.start()
                thread.join()
            return super().is_leaf_module(m, name)

    torch.manual_seed(1)
    Pausing(example_args=x).trace(model)
    results.append(torch.rand(2))
    assert len(calls) == 2
    torch.manual_seed(1)
    assert_equal(results, [model(x).T, model(x), torch.rand(2), torch.rand(2)])


def test_traces_from_two_threads_take_turns():
    models, traced = [Net() for _ in range(4)], {}
    threads = [
        threading.Thread(target=lambda m=m: traced.update({m: fxhooks.symbolic_trace(m)}))
        for m in models
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    x = data()
    assert_equal([traced[m](x) for m in models], [m(x) for m in models])


def test_module_imported_by_forward_holds_no_proxy(tmp_path, monkeypatch):
    (tmp_path / "late_table.py").write_text("from torch import ones\nTABLE = ones(4)\n")
    monkeypatch.syspath_prepend(tmp_path)

    def forward(self, x):
        y = x + torch.ones(4)
        import late_table

        return y * late_table.TABLE

    traced, x = fxhooks.symbolic_trace(module(forward)), data()
    imported = sys.modules.pop("late_table")
    assert type(imported.TABLE) is torch.Tensor and imported.ones is torch.ones
    assert_equal(traced(x), x + 1)


def test_a_running_profiler_carries_on():
    with cProfile.Profile() as profiler:
        fxhooks.symbolic_trace(Net())
        data()
    assert any(getattr(each.code, "co_name", "") == "data" for each in profiler.getstats())
