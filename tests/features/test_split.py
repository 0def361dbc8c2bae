import copy
import gc
import pickle
import types

import pytest
import torch
from support import Block, Net, assert_equal, data, module, seeded
from torch import fx, nn
from torch.nn import functional
from torch.nn.utils import prune

import fxhooks
from fxhooks import split, symbolic_trace
from fxhooks.ir import names


def run(stages, *args, **kwargs):
    values = stages[0](*args, **kwargs)
    for stage in stages[1:]:
        assert type(values) is tuple and all(map(torch.is_tensor, values))
        values = stage(*values)
    return values


class Busy(nn.Module):
    """Sizes, a list, a tuple, a mode, a flag and in-place writes are all alive somewhere."""

    def __init__(self):
        super().__init__()
        self.block, self.act = Block(), nn.ReLU(inplace=True)
        self.pair = module(lambda self, x: (x.sin(), x.cos(), None))
        self.mix = module(lambda self, x, pair, scale: x * pair[0] + pair[1] * scale)

    def forward(self, x, mask=None):
        batch, width = x.shape
        pair, skips = self.pair(x), [x.exp()]
        with torch.no_grad():
            frozen = x.tanh().mul(2)
        out = self.act(self.block(x) - frozen)
        skips.append(out * 2)
        out = self.mix(out + 1, pair, batch)
        out += skips.pop()
        return {"out": (out + skips[0]).view(batch * width // 2, 2).to(x.dtype), "mask": mask}


@pytest.mark.parametrize("examples", [None, (data(),)], ids=["no examples", "examples"])
def test_split_anywhere(examples):
    model = Busy()
    traced = symbolic_trace(model, example_args=examples)
    sites = [
        site.name
        for site in names.sites(traced.graph, traced)
        if site.locate(traced.graph).meta.get("fxhooks_tensor") or site.module
    ]
    assert len(sites) > 15
    for at in (*sites, sites):
        x = data(5, 4)
        assert_equal(run(split(traced, at), x), model(x))
        assert torch.is_grad_enabled()


@pytest.mark.parametrize("trace", [symbolic_trace, fx.symbolic_trace])
def test_patch_gradients_and_weights(trace):
    model, x = Net(), data()
    stages = split(trace(model), ["blocks.1.add", "blocks.0"])
    held = [id(weight) for stage in stages for weight in stage.parameters()]
    assert sorted(held) == sorted(map(id, model.parameters()))
    weights = list(model.parameters())
    assert_equal(
        torch.autograd.grad(run(stages, x).sum(), weights),
        torch.autograd.grad(model(x).sum(), weights),
    )
    (value,) = stages[0](x)
    with model.blocks[0].register_forward_hook(lambda _, args, out: -out):
        want = model(x)
    assert_equal(run(stages[1:], -value), want)


def test_stage_leaves_its_inputs_alone():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ELU(inplace=True), nn.Linear(4, 1)), data()
    head, tail = split(symbolic_trace(model), "0")
    values = head(x)
    assert_equal([tail(*values), tail(*values)], [model(x), model(x)])
    assert_equal(values, (model[0](x),))


def test_sizes_follow_the_replaced_value():
    def forward(self, x):
        x = self.first(x)
        size = x.size(0)
        return self.second(x).view(size, 2, 2) + x.sum()

    model, x = module(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4)), data()
    head, tail = split(symbolic_trace(model), "second")
    assert_equal(tail(*[each[:1] for each in head(x)]), model(x[:1]))


def test_hooks_fire_once_or_warn():
    model, calls = Net(), []
    stages = split(symbolic_trace(model), "blocks.1.add")
    for path in ("blocks.0", "blocks.1.act", "head"):
        model.get_submodule(path).register_forward_hook(lambda *_, path=path: calls.append(path))
    model.blocks[1].register_forward_pre_hook(lambda *_: calls.append("pre"))
    run(stages, data())
    assert calls == ["blocks.0", "pre", "blocks.1.act", "head"]
    model.blocks[1].register_forward_hook(print)
    with pytest.warns(fxhooks.UnreachableHookWarning, match="'blocks.1'"):
        run(stages, data())


@pytest.mark.parametrize("path", ["", "blocks", "blocks.1"])
def test_hook_at_the_end_of_a_cut_module_raises_or_later_warns(path):
    model, x = Net(), data()
    traced, cut = symbolic_trace(model), model.get_submodule(path)
    cut.register_forward_pre_hook(lambda module, args: args[0] * 2)
    stages = split(traced, "blocks.1.add")
    assert_equal(run(stages, x), model(x))
    for register in (cut.register_forward_hook, cut.register_full_backward_hook):
        with register(print):
            with pytest.raises(fxhooks.HookError, match="hook, which no stage could run"):
                split(traced, "blocks.1.add")
            with pytest.warns(fxhooks.UnreachableHookWarning, match="stops inside"):
                run(stages, x)


def test_hook_on_the_root_of_a_stock_graph_raises():
    gm = fx.symbolic_trace(Net())
    gm.register_forward_pre_hook(print)
    with pytest.raises(fxhooks.HookError, match="has a forward pre-hook"):
        split(gm, "stem")


def test_state_that_one_stage_assigns_reaches_the_other():
    def forward(self, x):
        out = self.second(self.first(x + self.mean))
        self.mean = out.detach().mean(0)
        return out

    model = module(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4), mean=torch.zeros(4))
    twin, stages = copy.deepcopy(model), split(symbolic_trace(model), "first")
    assert [len(list(stage.parameters())) for stage in stages] == [2, 2]
    for x in (data(), data()):
        assert_equal((run(stages, x), model.mean), (twin(x), twin.mean))
    del model
    gc.collect()
    assert_equal([run(stages, x), run(stages, x)], [twin(x), twin(x)])


def test_node_hooks_come_along():
    traced, x = symbolic_trace(Net()), data()
    for name in ("blocks.0.add", "blocks.1.add"):
        fxhooks.register_node_hook(traced, name, lambda node, args, out: out * 3)
    assert_equal(run(split(traced, "blocks.0.add"), x), traced(x))


def test_node_hook_with_keywords_comes_along():
    traced, x = symbolic_trace(Net()), data()
    fxhooks.register_node_hook(traced, "blocks.1.add", lambda n, a, k, out: -out, with_kwargs=True)
    assert_equal(run(split(traced, "blocks.0"), x), traced(x))


def test_pruned_weight_of_a_module_that_is_cut():
    model, x = Net(), data()
    prune.l1_unstructured(model.blocks[0], "gain", 0.5)
    stages = split(symbolic_trace(model, hooked="inline"), "blocks.0.fc")
    with torch.no_grad():
        model.blocks[0].gain_orig.mul_(3)
    assert_equal(run(stages, x), model(x))


def test_results_of_leaves_cross():
    def forward(self, x):
        out, (hidden, _) = self.lstm(x)
        maybe = self.maybe(x)
        return self.use(self.fc(out) + hidden, maybe)

    model = module(
        forward,
        lstm=nn.LSTM(4, 4),
        fc=nn.Linear(4, 4),
        maybe=module(lambda self, x: [None, 2, 0.5, x.shape, x][len(x) - 1]),
        use=module(lambda self, x, maybe: x + len(str(type(maybe)))),
    )
    traced = symbolic_trace(model, leaf_modules=["maybe", "use"])
    for at in ("lstm", "fc"):
        for x in (data(length, 4) for length in range(1, 6)):
            assert_equal(run(split(traced, at), x), model(x))
    assert_equal(split(traced, "lstm")[0](x)[0], model.lstm(x)[0])


def test_value_that_cannot_cross_is_named():
    def forward(self, x):
        text = self.describe(x)
        return self.use(self.fc(x), text)

    describe, use = module(lambda self, x: str(x)), module(lambda self, x, text: x * len(text))
    model = module(forward, describe=describe, use=use, fc=nn.Linear(4, 4))
    head, _ = split(symbolic_trace(model, leaf_modules=["describe", "use"]), "fc")
    with pytest.raises(fxhooks.HookError, match="'describe' cannot cross.*it is a str"):
        head(data())


def test_object_that_the_caller_passes_is_refused_at_once():
    def forward(self, x, state):
        state.total = self.fc(x) + state.total
        return x

    model, state = module(forward, fc=nn.Linear(4, 4)), types.SimpleNamespace(total=data())
    with pytest.raises(fxhooks.HookError, match="'state' cannot cross"):
        split(symbolic_trace(model, example_args=(data(), state)), "fc")


def test_object_that_the_model_builds_crosses_as_its_tensors():
    def forward(self, x):
        state = types.SimpleNamespace(seen=[x], steps="all")
        return self.second(self.first(x, state), state), state.seen

    def step(self, x, state):
        state.seen.append(self.fc(x))
        return sum(state.seen)

    first, second = (module(step, fc=nn.Linear(4, 4)) for _ in range(2))
    model, x = module(forward, first=first, second=second), data()
    head, tail = split(symbolic_trace(model, example_args=(x,)), "first")
    values = head(x)
    assert_equal([tail(*values), tail(*values)], [model(x), model(x)])


def test_write_through_a_view_is_refused():
    def forward(self, x):
        x = x * 1
        row = x[0]
        y = self.fc(x)
        row.zero_()
        return x + y

    head, _ = split(symbolic_trace(module(forward, fc=nn.Linear(4, 4))), "fc")
    with pytest.raises(fxhooks.HookError, match="shares memory"):
        head(data())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_stages_are_copied_and_saved(clone):
    model, x = Net(), data()
    assert_equal(run([clone(s) for s in split(symbolic_trace(model), "blocks.*")], x), model(x))


def noisy_tower():
    def forward(self, x):
        return functional.dropout(self.fc(x)) if self.training else self.fc(x)

    return nn.Sequential(*(module(forward, fc=nn.Linear(4, 4)) for _ in range(3)))


def test_each_stage_follows_its_own_mode():
    model, x = noisy_tower(), data()
    traced = symbolic_trace(model)
    model[1].eval()
    stages = split(traced, "1")
    assert_equal(seeded(run, stages, x), seeded(model, x))
    for modes in ((True, True), (False, True), (True, False), (False, False)):
        for stage, mode in zip(stages, modes, strict=True):
            stage.train(mode)
        assert_equal(seeded(run, stages, x), seeded(model, x))


def test_with_examples_stages_have_both_modes():
    model, x = noisy_tower(), data()
    stages = split(symbolic_trace(model, example_args=(x,)), "1")
    for mode in (False, True):
        model.train(mode)
        assert_equal(seeded(run, stages, x), seeded(model, x))


def test_stages_of_a_language_model_take_padded_and_unpadded_batches():
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(vocab_size=9, dim=8, n_layers=2, n_heads=2, hidden_dim=8)
    model, ids = transformers.DistilBertModel(config).eval(), torch.randint(9, (2, 4))
    masks = torch.ones(2, 4, dtype=torch.long), torch.tensor([[1, 1, 0, 0], [1, 1, 1, 1]])
    for example in masks:
        stages = split(symbolic_trace(model, example_args=(ids, example)), "transformer.layer.0")
        for mask in masks:
            torch.testing.assert_close(run(stages, ids, mask)[0], model(ids, mask)[0])


def test_mode_in_which_other_values_cross_is_refused():
    def forward(self, x):
        skip = x.sin() if self.training else x.cos()
        return self.fc(x) + skip

    model = module(forward, fc=nn.Linear(4, 4))
    head, _ = split(symbolic_trace(model), "fc")
    with pytest.raises(fxhooks.GuardError, match="training"):
        head.eval()(data())


@pytest.mark.parametrize(
    ("at", "error", "message"),
    [
        ([], ValueError, "at least one"),
        (3, TypeError, "name or a list"),
        (["stem", "stem"], ValueError, "one value"),
        ("stm", ValueError, "nearest are 'stem'"),
        ("output", fxhooks.HookError, "no value"),
    ],
)
def test_bad_names(at, error, message):
    with pytest.raises(error, match=message):
        split(symbolic_trace(Net()), at)


def test_model_that_is_not_traced():
    with pytest.raises(TypeError, match="Trace it first"):
        split(Net(), "stem")


def test_llama_resumes_with_the_cache_that_it_builds():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    ids = torch.randint(9, (2, 5))
    head, tail = split(symbolic_trace(model.eval(), example_args=(ids,)), "model.layers.0.add")
    values, want = head(ids), model(ids)
    for got in (tail(*values), tail(*values)):
        assert_equal(got.logits, want.logits)
        assert_equal(*([layer.keys for layer in out[1].layers] for out in (got, want)))


class Store:
    def __init__(self, table):
        self.table, self.total = table, table.clone()


@pytest.mark.parametrize("examples", [None, (data(),)], ids=["no examples", "examples"])
def test_filling_an_object_is_no_write_to_the_tensors_that_it_holds(examples):
    def use(self, x, store):
        store.last = x
        store.total.add_(1)
        return x + store.table + store.total

    def forward(self, x):
        table = x.exp()
        store, row = Store(table), table[0]
        return self.use(self.fc(x), store) + row, store

    model, x = module(forward, fc=nn.Linear(4, 4), use=module(use)), data()
    head, tail = split(symbolic_trace(model, example_args=examples), "fc")
    values = head(x)
    for _ in range(2):
        assert_equal(tail(*values)[0], model(x)[0])


def test_write_through_a_container_to_a_shared_tensor_is_refused():
    def forward(self, x):
        table = x.exp()
        store, row = types.SimpleNamespace(), table[0]
        x = self.fc(x)
        store.table = table
        return self.use(x, store) + row

    use = module(lambda self, x, store: x + store.table.add_(1))
    traced = symbolic_trace(module(forward, fc=nn.Linear(4, 4), use=use), example_args=(data(),))
    with pytest.raises(fxhooks.HookError, match="shares memory"):
        run(split(traced, "fc"), data())


class Output(dict):
    def __init__(self, hidden):
        self["hidden"] = self.hidden = hidden


def test_patch_reaches_a_tensor_that_is_both_an_item_and_an_attribute():
    def forward(self, x):
        out = self.body(x)
        return self.head(out)

    head = module(lambda self, out: out.hidden * out["hidden"])
    model = module(forward, body=module(lambda self, x: Output(x.sin())), head=head)
    first, second = split(symbolic_trace(model), "body")
    value, *rest = first(data())
    with model.body.register_forward_hook(lambda m, a, out: Output(value + 1)):
        want = model(data())
    assert_equal(second(value + 1, *rest), want)


def test_graphs_of_a_stage_are_those_of_their_modes():
    model = module(
        lambda self, x: getattr(self.fc(x), "sin" if self.training else "cos")(), fc=Block()
    )
    _, tail = split(symbolic_trace(model.eval()), "fc.fc")
    assert "sin" in str(tail.train_graph) and "sin" not in str(tail.eval_graph)


def test_names_of_a_model_that_was_traced_without_examples_and_then_called():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = transformers.T5Model(
        transformers.T5Config(vocab_size=9, use_cache=False, **sizes)
    ).eval()
    traced, ids = symbolic_trace(model), torch.randint(9, (2, 4))
    want = traced(ids, decoder_input_ids=ids)[0]
    stages = split(traced, ["encoder.block.0.layer.1", "decoder.block.0.layer.2"])
    torch.testing.assert_close(run(stages, ids, decoder_input_ids=ids)[0], want)


def test_stage_follows_the_mode_of_the_module_in_which_it_starts():
    def forward(self, x):
        return x.sin() * (2 if self.training else 3)

    model, x = nn.Sequential(module(forward), module(forward)).eval(), data()
    stages = split(symbolic_trace(model), ["0.sin", "1.sin"])
    for mode in (False, True):
        model.train(mode)
        assert_equal(run(stages, x), model(x))
    model[0].eval()  # the middle stage has a graph for each mode, and none for a mixture
    with pytest.raises(fxhooks.GuardError, match="`training` of module '0'"):
        run(stages, x)


def test_constant_that_an_earlier_module_chose_by_its_mode():
    def forward(self, x):
        scale = self.schedule()
        return self.fc(x) * scale

    schedule = module(lambda self: 2 if self.training else 3)
    model, x = module(forward, schedule=schedule, fc=nn.Linear(4, 4)), data()
    stages = split(symbolic_trace(model), "fc")
    extractor = fxhooks.create_feature_extractor(model, ["mul"])
    for mode in (False, True):
        model.train(mode)
        assert_equal((run(stages, x), extractor(x)["mul"]), (model(x), model(x)))


def test_change_to_a_module_that_no_stage_calls_is_noticed():
    model = module(lambda self, x: self.fc(x) * self.spare.scale, fc=nn.Linear(4, 4), spare=Block())
    stages, x = split(symbolic_trace(model), "fc"), data()
    assert_equal(run(stages, x), model(x))
    assert [len(stage.state_dict()) for stage in stages] == [2, 0]
    model.spare.scale = 5
    with pytest.raises(fxhooks.GuardError, match="`scale` of module 'spare'"):
        run(stages, x)
