"""validate on the modules that fxhooks makes."""

import copy

import pytest
import torch
from torch import fx, nn
from torch.nn.utils import prune

import fxhooks
from fxhooks import shims
from fxhooks.ir import nodes
from fxhooks.runtime.fallbacks import FALLBACKS


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.scale = 2

    def forward(self, x):
        out = self.norm(self.fc(x)) * self.scale
        out += x
        return nn.functional.dropout(out, training=self.training)


@pytest.fixture
def model():
    return nn.Sequential(Block(), nn.Sequential(Block(), nn.ReLU(inplace=True)))


@pytest.fixture
def x():
    return torch.randn(3, 4)


def found(report):
    return [(mismatch.path, mismatch.kind) for mismatch in report.mismatches]


@pytest.mark.parametrize("make", [lambda gm: gm, copy.deepcopy], ids=["shared", "copy"])
def test_a_traced_module_has_parity_and_each_hook_runs_twice_a_side(model, x, make):
    traced, calls = fxhooks.symbolic_trace(model), []
    model.register_forward_hook(lambda *_: calls.append("root"))
    model[0].register_forward_pre_hook(lambda _, args: calls.append("pre") or args[0] * 2)
    model[0].register_full_backward_hook(lambda *_: calls.append("backward"))
    report = fxhooks.assert_parity(model, make(traced), x, backward=True)
    assert (report.calls, report.traced_calls, report.notes) == (9, 9, [])
    assert calls == ["pre", "root", "backward"] * 4
    assert model[0].norm.num_batches_tracked == 0


def test_a_dropped_shim_is_named(model, x):
    traced = fxhooks.symbolic_trace(model)
    enter = next(node for node in traced.graph.nodes if nodes.entered_path(node) == "1.0")
    for user in list(enter.users):
        value = user.args[1] if user.target is shims.leave else enter.args[1][user.args[1]]
        user.replace_all_uses_with(value)
        traced.graph.erase_node(user)
    traced.graph.erase_node(enter)
    traced.recompile()
    assert found(fxhooks.validate(model, traced, x)) == [("1.0", "lost hook")]


def test_a_fallback_is_reported_every_time_and_its_warning_is_not_used_up(model, x):
    traced = fxhooks.symbolic_trace(model, max_graphs=1)
    model[0].scale = 3
    for _ in range(2):
        report = fxhooks.validate(model, traced, x)
        assert found(report) == [("", "fallback")]
        assert "`scale` of module '0'" in report.mismatches[0].detail
    assert not vars(traced)[FALLBACKS].causes
    with pytest.warns(fxhooks.EagerFallbackWarning):
        traced(x)
    assert found(fxhooks.validate(model, traced, x)) == [("", "fallback")]
    wrapped = fxhooks.validate(nn.Sequential(model), nn.Sequential(traced), x)
    assert found(wrapped) == [("0", "fallback")]


def test_modules_left_out_by_hookable_are_noted_and_the_graph_is_what_runs(model, x):
    report = fxhooks.assert_parity(model, fxhooks.symbolic_trace(model, hookable="1"), x)
    assert [(note.path, note.kind) for note in report.notes] == [
        ("0", "not compared"),
        ("1.0", "not compared"),
    ]


def test_attach_restores_parity_and_strip_loses_it(model, x):
    model.eval()
    assert fxhooks.validate(model, fxhooks.attach(fx.symbolic_trace(model), model), x).ok
    report = fxhooks.validate(model, fxhooks.strip(fxhooks.symbolic_trace(model)), x)
    assert found(report) == [(path, "lost hook") for path in ("0", "1", "1.0")]


def test_a_transformers_model_with_its_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=16)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(16, (2, 5))
    traced = fxhooks.symbolic_trace(model, example_args=(ids,))
    assert fxhooks.assert_parity(model, traced, ids, backward=True).calls > 20
    other = copy.deepcopy(model)
    other.transformer.h[1].attn.c_attn.bias.data[8:16] += 1  # keys alone: only the cache shows it
    report = fxhooks.validate(model, other, ids)
    assert found(report)[0] == ("transformer.h.1.attn.c_attn", "output")
    assert found(report)[-1] == ("", "output") and ".keys differs" in report.mismatches[-1].detail


def test_the_graph_that_serves_the_call_is_the_one_judged_and_it_is_kept(model, x):
    prune.l1_unstructured(model[0].fc, "weight", 0.5)
    traced = fxhooks.symbolic_trace(model)
    model.eval()[0].scale = 3
    assert fxhooks.assert_parity(model, traced, x).traced_calls == 9
    assert len(fxhooks.explain(traced).graphs) == 2
    with fxhooks.register_node_hook(traced, "0.mul", lambda node, args, output: output + 1):
        fxhooks.assert_parity(model, traced, x)
    assert torch.equal(traced(x), model(x)) and len(fxhooks.explain(traced).graphs) == 2


@pytest.mark.parametrize(
    "look",
    [fxhooks.assert_parity, fxhooks.compare, lambda _, traced, x: fxhooks.summary(traced, x)],
    ids=["validate", "compare", "summary"],
)
def test_watching_a_first_call_makes_no_leaves(look, x):
    class NeedsExamples(nn.Sequential):
        def forward(self, x):
            return self[0](x) if x.dim() == 2 else x

    model = NeedsExamples(Block()).eval()
    traced = fxhooks.symbolic_trace(model)
    look(model, traced, x)
    assert not fxhooks.explain(traced).leaves
    assert torch.equal(traced(x), model(x))
