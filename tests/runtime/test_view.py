"""The traced module shares its model, and survives copying and saving."""

import copy
import functools
import pickle
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from support import Block, Net, assert_equal, assert_same, data, module, record
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxhooks
from fxhooks.ir import encoding

FIXTURES = Path(__file__).parent / "fixtures"


def halve(module, args, output):
    return output / 2


def test_structure_is_the_models():
    model = Net()
    model.note = "hello"
    traced = fxhooks.symbolic_trace(model)
    assert traced.blocks is model.blocks and isinstance(traced.blocks[-1], Block)
    assert list(dict(traced.named_modules())) == list(dict(model.named_modules()))
    assert list(traced.state_dict()) == list(model.state_dict())
    traced.note += "!"
    assert model.note == "hello!"
    assert not traced.eval().training and not model.training
    assert model.train().training and traced.training
    assert "graph" not in vars(model) and "_graph" not in vars(model)


def test_container_root_can_be_indexed():
    model = nn.Sequential(Block(), Block())
    traced = fxhooks.symbolic_trace(model)
    assert traced[-1] is model[1] and len(traced) == 2


def test_members_named_like_graph_module_attributes():
    model = module(lambda self, x: self.graph(x) * self.code, graph=Block())
    model.register_buffer("code", torch.full((4,), 3.0))
    assert_same(fxhooks.symbolic_trace(model), model, data())


def test_hook_table_replaced_on_the_model():
    model = Net()
    traced = fxhooks.symbolic_trace(model)
    model.register_forward_hook(halve)
    model._forward_hooks = OrderedDict()
    assert_same(traced, model, data())


def test_dtype_change_reaches_root_buffers_and_symbolic_dtypes():
    model = module(lambda self, x: x * self.table + torch.ones(4, dtype=x.dtype))
    model.register_buffer("table", torch.rand(4))
    traced = fxhooks.symbolic_trace(model, example_args=data()).half()
    assert model.table.dtype == torch.float16
    assert_same(traced, model, data().half())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copy_has_the_hooks_and_nothing_shared(clone):
    model = Net()
    traced = fxhooks.symbolic_trace(model)
    traced.register_forward_hook(halve)
    traced.blocks[0].register_forward_hook(halve)
    result, eager = clone(traced), copy.deepcopy(model)
    nn.init.zeros_(model.stem.weight)
    want, got = record(eager), record(result)
    assert_same(result, eager, data())
    assert_equal(got, want)
    assert len(model._forward_hooks) == 1
    result.blocks[0].scale = eager.blocks[0].scale = 5
    assert_same(result, eager, data())
    assert len(fxhooks.explain(result).graphs) == 2


def test_shallow_copy_and_replica_keep_root_hooks():
    model = Net()
    traced = fxhooks.symbolic_trace(model)
    traced.register_forward_hook(halve)
    assert_same(copy.copy(traced), model, data())
    replica = traced._replicate_for_data_parallel()
    assert_same(replica, model, data())
    replica._modules["head"] = nn.Identity()
    assert replica(data()).shape == (3, 4) and traced(data()).shape == (3, 2)


def test_surgery_never_damages_the_model():
    model = Net()
    model.blocks[0].spare = nn.Linear(1, 1)
    keys, traced = list(model.state_dict()), fxhooks.symbolic_trace(model)
    traced.delete_all_unused_submodules()
    assert traced.add_submodule("blocks.extra", nn.Linear(1, 1))
    assert list(model.state_dict()) == keys
    assert "blocks.0.spare.bias" not in traced.state_dict()
    model.blocks[0].register_forward_hook(halve)
    assert_same(traced, model, data())


def test_loads_in_a_new_process(tmp_path):
    traced, x = fxhooks.symbolic_trace(Net(), example_args=data()), data()
    torch.save((traced, x, traced(x)), tmp_path / "saved.pt")
    script = (
        "import sys, torch; gm, x, want = torch.load(sys.argv[1], weights_only=False); seen = []\n"
        "gm.blocks.register_forward_hook(lambda *_: seen.append(1))\n"
        "assert torch.equal(gm(x), want) and seen == [1]"
    )
    command = [sys.executable, "-W", "error::UserWarning", "-c", script, tmp_path / "saved.pt"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1])


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("format*.pt")), ids=lambda path: path.name)
def test_every_saved_format_still_loads(path):
    if b"torchvision" in path.read_bytes():
        pytest.importorskip("torchvision")
    saved = torch.load(path, weights_only=False)
    traced, log = saved["traced"], []
    traced.blocks.register_forward_hook(lambda *_: log.append("fired"))
    assert_equal(traced(saved["input"]), saved["output"])
    assert log == ["fired"]
    assert_equal(saved["extractor"](saved["input"]), saved["features"])
    # Format 1 cannot trace on to the model's own assertion.
    error, text = (
        (fxhooks.GuardError, "only covers inputs for which")
        if path.stem == "format1"
        else (AssertionError, "^(\\n|$)")
    )
    with pytest.raises(error, match=text):
        traced(saved["input"][None])


def test_format_2_traces_further_graphs_and_format_1_does_not():
    old, new = (torch.load(FIXTURES / f"format{n}.pt", weights_only=False) for n in (1, 2))
    traced, x = new["traced"], new["input"]
    for block in (traced.blocks[0], old["traced"].blocks[0]):
        block.sizes["heads"] = 4
    assert_equal(traced(x)["out"], traced.viewed_model()(x)["out"] + 1)  # the saved node hook
    with pytest.raises(fxhooks.GuardError, match="`sizes`"):
        old["traced"](x)


def test_current_format_has_a_fixture_and_a_newer_one_is_refused(monkeypatch):
    assert (FIXTURES / f"format{encoding.FORMAT_VERSION}.pt").exists()
    traced = fxhooks.symbolic_trace(Net())
    with monkeypatch.context() as patch:
        patch.setattr(encoding, "FORMAT_VERSION", encoding.FORMAT_VERSION + 1)
        saved = pickle.dumps(traced)
    with pytest.raises(fxhooks.FxHooksError, match="Upgrade fxhooks"):
        pickle.loads(saved)


def test_script_says_to_strip():
    with pytest.raises(fxhooks.HookError, match="strip"):
        torch.jit.script(fxhooks.symbolic_trace(Net()))


class Checkpointed(Net):
    def forward(self, x):
        return checkpoint(lambda y: self.blocks(y) + x, self.stem(x), use_reentrant=False)


def test_closure_made_by_forward_is_saved():
    model = Checkpointed()
    saved = pickle.dumps(fxhooks.symbolic_trace(model))
    assert_same(pickle.loads(pickle.dumps(pickle.loads(saved))), model, data())


def hide_cache(function):
    cached = functools.lru_cache(4)(function)
    return functools.wraps(function)(lambda size: cached(size))


@hide_cache
def ramp(size):
    return torch.arange(size)


class Ramped(nn.Module):
    def forward(self, x):
        return x + ramp(x.shape[1])


def doubled(function):
    return functools.wraps(function)(lambda x: function(x) * 2)


@doubled
def flip_if_negative(x):
    return -x if x.sum() < 0 else x


class Flipping(nn.Module):
    def forward(self, x):
        return flip_if_negative(x) + 1


def test_whole_function_under_a_decorator_is_saved():
    model = nn.Sequential(Flipping())
    assert_same(pickle.loads(pickle.dumps(fxhooks.symbolic_trace(model))), model, data())


def test_cached_function_that_has_no_name_is_saved():
    model = Ramped()
    assert_same(pickle.loads(pickle.dumps(fxhooks.symbolic_trace(model))), model, data())
