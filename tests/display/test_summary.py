"""summary lists what a call runs."""

import time

import einops
import pytest
import torch
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

import fxhooks
from fxhooks.compat.nn_internals import hook_tables
from fxhooks.display.profiler import shapes_in


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        out = self.norm(self.fc(x))
        out += x
        return out + x.size(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()
        self.drop = nn.Dropout()
        self.head = nn.Linear(4, 2).requires_grad_(False)

    def forward(self, x, *, gain):
        return torch.flatten(self.head(self.drop(self.block(x.mul_(gain)))).T)


def summarize(model):
    return fxhooks.summary(model, torch.ones(3, 4), {"gain": torch.ones(4)})


@pytest.mark.parametrize("make", [lambda model: model, lambda model: fxhooks.symbolic_trace(model)])
def test_modules_and_the_functions_between_them(make):
    found = summarize(make(Net()))
    square = [[3, 4]]
    assert [(r.name, r.type, r.depth, r.inputs, r.outputs, r.parameters) for r in found.rows] == [
        ("", "Net", 0, [[3, 4], [4]], [[6]], 38),
        ("mul_", "function", 1, [[3, 4], [4]], square, 0),
        ("block", "Block", 1, square, square, 28),
        ("block.fc", "Linear", 2, square, square, 20),
        ("block.norm", "BatchNorm1d", 2, square, square, 8),
        ("block.add", "function", 2, square * 2, square, 0),
        ("block.add_1", "function", 2, square, square, 0),
        ("drop", "Dropout", 1, square, square, 0),
        ("head", "Linear", 1, square, [[3, 2]], 10),
        ("getattr", "function", 1, [[3, 2]], [[2, 3]], 0),
        ("flatten", "function", 1, [[2, 3]], [[6]], 0),
    ]
    lines = str(found).splitlines()
    assert lines[5].split()[:6] == ["block.fc", "[3,", "4]", "[3,", "4]", "20"]
    assert lines[5].endswith("  Linear")
    assert lines[-1] == "38 parameters, 28 trainable"


def test_a_stock_graph_shows_its_leaves_and_functions():
    found = fxhooks.summary(fx.symbolic_trace(nn.Sequential(Block())), torch.ones(3, 4))
    assert [row.name for row in found.rows] == ["", "0.fc", "0.norm", "0.add", "0.add_1"]


@pytest.mark.filterwarnings("error::fxhooks.UnreachableHookWarning")
def test_an_extractor_shows_what_it_still_runs():
    extractor = fxhooks.create_feature_extractor(nn.Sequential(Block(), Block()), ["1.fc"])
    names = [row.name for row in fxhooks.summary(extractor, torch.ones(3, 4)).rows]
    assert names == ["", "0", "0.fc", "0.norm", "0.add", "0.add_1", "1.fc"]


def test_a_model_that_cannot_be_traced_with_a_module_that_runs_twice():
    class Loops(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(1, 1)

        def forward(self, x):
            for _ in range(str(x).count("2")):
                x = self.fc(x).tanh()
            return x

    with pytest.raises(fxhooks.TraceError, match="depends on the contents of a tensor"):
        fxhooks.symbolic_trace(Loops(), example_args=torch.tensor([22.0]))
    found = fxhooks.summary(Loops(), torch.tensor([22.0]))
    assert [row.name for row in found.rows] == ["", "fc", "tanh", "fc_1", "tanh_1"]
    assert all(row.source.endswith(": x = self.fc(x).tanh()") for row in found.rows[1:])
    assert found.parameters == 2


class Attends(nn.Module):
    """Has sizes among its values, a layer that runs twice, and a path that ends in a number."""

    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2, self.act = nn.LayerNorm(4), nn.LayerNorm(2), nn.ReLU()

    def forward(self, x):
        x = self.act(self.ln_1(x))
        width = x.size(-1) * 1 // 2
        x = nn.functional.scaled_dot_product_attention(x, x, x[..., :width])
        if self.training:
            x = x.exp()
        return self.act(self.ln_2(x)) * 3


@pytest.mark.filterwarnings("ignore:.*is the path of a module")
@pytest.mark.parametrize("traced_in_training", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_each_name_hooks_the_value_that_its_row_shows(traced_in_training, training):
    model, x, calls = nn.Sequential(Attends()), torch.randn(5, 1, 3, 4), []
    traced = fxhooks.symbolic_trace(model.train(traced_in_training), example_args=x)
    model.train(training).register_forward_hook(lambda *_: calls.append(None))
    rows = fxhooks.summary(traced, x, where="0.*").rows
    assert len(calls) == 1
    assert [row.name.removeprefix("0.") for row in rows] == [
        *["ln_1", "act", "getitem"],
        *(f"attention_{part}" for part in ("query", "key", "value", "scores", "weights", "output")),
        "scaled_dot_product_attention",
        *["exp"] * training,
        *["ln_2", "act_1", "mul_1"],
    ]
    for row in rows:
        seen = []
        with fxhooks.register_node_hook(traced, row.name, lambda n, a, out, s=seen: s.append(out)):
            traced(x)
        assert [list(each.shape) for each in seen] == row.outputs
    assert rows[7].outputs == [[5, 1, 3, 3]] and "dot_product_attention(x, x" in rows[7].source
    assert [row.name for row in fxhooks.summary(model, x, where="0.*").rows] == [
        r.name for r in rows
    ]
    assert not traced.graph_set().hooks


def test_a_wrapper_shows_the_names_of_the_traced_module_in_it():
    wrapper, x = nn.Sequential(fxhooks.symbolic_trace(Block())), torch.ones(3, 4)
    names = [row.name for row in fxhooks.summary(wrapper, x).rows]
    assert names == ["", "0", "0.fc", "0.norm", "0.add", "0.add_1"]
    assert torch.equal(fxhooks.capture(wrapper, names[-1])(x)[1][names[-1]]["output"], wrapper(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model_has_totals():
    assert fxhooks.summary(torch.jit.script(nn.Linear(2, 2)), torch.ones(2)).parameters == 6


def test_the_rows_after_a_guard_that_misses():
    class Signs(nn.Module):
        def forward(self, x):
            return x.exp() if x.sum() > 0 else x.cos()

    traced = fxhooks.symbolic_trace(Signs(), example_args=torch.ones(2))
    for _ in range(2):
        assert [row.name for row in fxhooks.summary(traced, -torch.ones(2)).rows][-1] == "cos"
    assert "cos" not in str(fxhooks.summary(traced, torch.ones(2)).rows[-1].name)


@pytest.mark.parametrize("make", [lambda model: model, fxhooks.symbolic_trace])
def test_a_row_has_its_line_of_source(make):
    found = summarize(make(Net()))
    sources = {row.name: row.source for row in found.rows}
    line = Block.forward.__code__.co_firstlineno + 1
    assert sources["block.fc"] == f"{__file__}:{line}: out = self.norm(self.fc(x))"
    assert sources["block.add"] == f"{__file__}:{line + 1}: out += x"
    assert "self.block(" in sources["block"]
    assert "self.drop(" in sources["drop"] and sources[""] == ""
    assert f"  test_summary.py:{line + 1}: out += x" in str(found)


@pytest.mark.parametrize("make", [lambda model: model, fxhooks.symbolic_trace])
def test_where_keeps_rows_by_name_glob_class_or_predicate(make):
    model = make(Net())

    def names(where):
        found = fxhooks.summary(model, torch.ones(3, 4), {"gain": 2}, where=where)
        assert found.parameters == 38
        return [row.name for row in found.rows]

    assert names("block.*") == ["block.fc", "block.norm", "block.add", "block.add_1"]
    assert names(["**.add_1", nn.Linear, ""]) == ["", "block.fc", "block.add_1", "head"]
    assert names(lambda path, module: path == "drop") == ["drop"]
    with pytest.raises(ValueError, match=r"matches 'block\.ad'\. The nearest are 'block\.add'"):
        names("block.ad")


def test_node_hooks_are_listed_and_kept():
    traced, seen = fxhooks.symbolic_trace(Net()), []

    def look(node, args, output):
        seen.append(output)

    fxhooks.register_node_hook(traced, "block.add", look)
    rows = summarize(traced).rows
    assert {row.name: row.hooks for row in rows if row.hooks} == {"block.add": ["node hook 'look'"]}
    traced(torch.ones(3, 4), gain=2)
    assert len(seen) == 2


def test_hooks_are_listed_and_run_once_and_their_work_is_not_a_row():
    model, calls = Net(), []

    def steer(_, args, output):
        calls.append(output.neg())

    model.block.register_forward_hook(steer)
    found = summarize(model)
    assert {row.name: row.hooks for row in found.rows if row.hooks} == {
        "block": ["forward hook 'steer'"]
    }
    assert len(calls) == 1 and "neg" not in str(found)
    assert list(hook_tables(model.block)["forward hook"].values()) == [steer]


def test_time_goes_to_the_module_that_takes_it():
    class Slow(nn.Module):
        def forward(self, x):
            return x.clone().apply_(lambda value: time.sleep(0.05) or value)

    model = nn.Sequential(nn.Identity(), Slow())
    root, quick, slow, _, function = fxhooks.summary(model, torch.ones(1)).rows
    assert slow.seconds >= function.seconds >= 0.05
    assert root.seconds >= slow.seconds + quick.seconds


def test_the_clock_waits_for_every_gpu_in_use_and_no_other(monkeypatch):
    waited = set()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda i: i != 1, raising=False)
    monkeypatch.setattr(torch.cuda, "synchronize", waited.add)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr("fxhooks.validation.isolation._global_generators", lambda _: {})
    fxhooks.summary(nn.Tanh(), torch.ones(1))
    assert waited == {0, 2}


def test_the_model_the_inputs_and_the_generator_are_left_alone():
    model, x = Net(), torch.ones(3, 4)
    state = torch.get_rng_state()
    fxhooks.summary(model, x, {"gain": 2})
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fxhooks.summary(model, torch.ones(3, 5), {"gain": 2})
    assert torch.equal(x, torch.ones(3, 4)) and torch.equal(state, torch.get_rng_state())
    assert model.block.norm.num_batches_tracked == 0
    assert not any(table for each in model.modules() for table in hook_tables(each).values())


def test_the_table_fits_on_a_screen_and_never_cuts_a_name():
    class Wide(nn.Module):
        def forward(self, x):
            a_variable_with_a_long_name = x.unsqueeze(0).unsqueeze(0).expand(100, 100, -1, -1).sum()
            return a_variable_with_a_long_name

    model = nn.Sequential()
    model.add_module("long" * 10, Wide()), model.add_module("longer" * 15, nn.Tanh())
    found = fxhooks.summary(model, torch.ones(3, 4))
    text = str(found)
    assert max(map(len, text.splitlines())) <= 120 and "  x.unsqueeze(0).unsq" in text
    assert all(row.name in text.split() for row in found.rows[1:])


def test_each_name_of_an_eager_model_is_taken_by_its_hooks():
    class Splits(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.mha = Attends(), nn.MultiheadAttention(2, 1)

        def forward(self, x):
            left, right = self.inner(x).chunk(2)
            y = einops.rearrange(left * right, "b h n d -> n (b h) d")
            return self.mha(y, y, y)[0]

    model, x = Splits().eval(), torch.randn(4, 1, 3, 4)
    rows = [row for row in fxhooks.summary(model, x).rows if row.type == "function"]
    names = [row.name for row in rows]
    assert {"rearrange", "inner.mul_1", "inner.attention_key", "mha.attention_scores"} <= {*names}
    for row in rows:
        seen = []
        with fxhooks.register_node_hook(model, row.name, lambda n, a, out, s=seen: s.append(out)):
            model(x)
        assert list(map(shapes_in, seen)) == [row.outputs], row.name


def test_a_module_that_waits_for_its_first_call_is_traced_as_for_any_call():
    class Sized(nn.Sequential):
        def forward(self, x):
            return self[0](x) if x.shape[0] > 2 else x

    traced = fxhooks.symbolic_trace(Sized(Block()))
    assert "0.add" in [row.name for row in fxhooks.summary(traced, torch.ones(3, 4)).rows]
    assert not fxhooks.explain(traced).leaves


def test_a_notebook_gets_a_table_in_which_names_stay_text():
    model = nn.Sequential()
    model.add_module("<b>", nn.Linear(2, 2))
    markup = fxhooks.summary(model, torch.ones(2))._repr_html_()
    assert markup.startswith("<table>") and markup.count("<tr>") == 3
    assert "&lt;b&gt;" in markup and "<b>" not in markup


def test_each_call_of_a_block_and_each_layer_of_a_transformer_has_a_source():
    class Twice(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](self[0](x)))

    rows = fxhooks.summary(
        Twice(Block(), nn.TransformerEncoderLayer(4, 2, 4)), torch.ones(3, 4)
    ).rows
    assert all(row.source for row in rows[1:])
    sources = {row.name: row.source for row in rows}
    assert "self.linear1(" in sources["1.linear1"]
    assert "multi_head_attention_forward(" in sources["1.self_attn.attention_weights"]


def test_rows_under_a_checkpoint_are_those_without_it():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.gain = Block(), nn.Parameter(torch.ones(4))

        def forward(self, x):
            return self.block(x) * self.gain

    class Saving(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    def rows(model):
        found = fxhooks.summary(model, torch.ones(3, 4), where="0.**").rows
        return [(row.name, row.outputs, row.source) for row in found]

    assert rows(Saving(Scaled())) == rows(nn.Sequential(Scaled()))
