"""capture of the values between modules, against the same arithmetic written out."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fxhooks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        y = self.fc(x)
        y += x
        if self.training:
            y = y.cos()
        return (y.tanh() + 0).mul_(2)


class Attends(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x)


FORMS = {
    "eager": lambda model: model,
    "traced": fxhooks.symbolic_trace,
    "leaf": lambda model: fxhooks.symbolic_trace(model, leaf_modules="0"),
}


@pytest.fixture
def model():
    return nn.Sequential(Block(), Block()).eval()


@pytest.fixture
def x():
    return torch.randn(3, 4)


@pytest.mark.parametrize("transform", [lambda run: run, torch.vmap], ids=["plain", "vmap"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_nodes_and_modules_with_copies_from_before_each_change(model, x, form, transform):
    run = fxhooks.capture(form(model), ["*.add", "0.add", "0.tanh", "0.fc"])
    result, io = transform(run)(x)
    assert set(io) == {"0.fc", "0.add", "1.add", "0.tanh"}
    y = model[0].fc(x)
    assert_close(io["0.add"], {"input": (y, x), "output": y + x})
    assert_close(io["0.tanh"], {"input": y + x, "output": (y + x).tanh()})
    assert_close(result, model(x))


@pytest.mark.parametrize("transform", [lambda run: run, torch.vmap], ids=["plain", "vmap"])
def test_gradients_at_nodes(model, x, transform):
    traced = fxhooks.symbolic_trace(model)
    run = fxhooks.capture(traced, ["1.add", "input"], fn=lambda x: traced(x).sum(), grads=True)
    io = transform(run)(x)[1]
    slope = 2 * (1 - io["1.add"]["output"].tanh() ** 2)
    assert_close(io["1.add"]["grad_output"], slope)
    assert_close(io["1.add"]["grad_input"], (slope, slope))
    assert_close(io["input"]["grad_output"], torch.func.grad(lambda x: model(x).sum())(x))


def test_a_name_holds_in_a_graph_that_is_traced_later(model, x):
    traced = fxhooks.symbolic_trace(model.train())
    run = fxhooks.capture(traced, ["0.cos", "0.tanh"])
    model.eval()
    with pytest.warns(fxhooks.UnreachableHookWarning, match="never reached '0.cos'"):
        io = run(x)[1]
    assert io["0.cos"] == {}
    assert_close(io["0.tanh"]["output"] * 2, model[0](x))
    assert not traced.graph_set().hooks


def test_names_wait_for_a_module_that_is_traced_at_its_first_call(x):
    class NeedsExamples(nn.Module):
        def forward(self, x):
            return x.exp().sin() if x.dim() == 2 else x

    run = fxhooks.capture(fxhooks.symbolic_trace(NeedsExamples()), "ex*", stop=True)
    for _ in range(2):
        assert_close(run(x), (None, {"exp": {"input": x, "output": x.exp()}}))


@pytest.mark.parametrize("transform", [lambda run: run, torch.vmap], ids=["plain", "vmap"])
def test_attention_weights_with_stop_and_keep(transform):
    model, later, x = nn.Sequential(Attends(), nn.Tanh()), [], torch.randn(2, 1, 1, 3, 4)
    model[1].register_forward_pre_hook(lambda *_: later.append(None))
    traced, name = fxhooks.symbolic_trace(model), "0.attention_weights"
    io = transform(fxhooks.capture(traced, name, stop=True, keep=lambda t: t[..., -1, :]))(x)[1]
    assert_close(io[name], {"input": (), "output": (x @ x.mT / 2).softmax(-1)[..., -1, :]})
    assert not later
    assert torch.equal(traced(x), model(x))


def test_a_stock_graph_and_a_wrapper_round_a_traced_module(model, x):
    stock, expected = fx.symbolic_trace(model), model[0].fc(x) + x
    code = stock.code
    assert_close(fxhooks.capture(stock, "0.add")(x)[1]["0.add"]["output"], expected)
    assert stock.code == code
    wrapper = nn.Sequential(fxhooks.symbolic_trace(model))
    assert_close(fxhooks.capture(wrapper, "0.0.add")(x)[1]["0.0.add"]["output"], expected)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_threads_get_their_own_nodes(model, form):
    run = fxhooks.capture(form(model), "0.add")
    batches = [torch.randn(size, 4) for size in range(1, 41)]
    with ThreadPoolExecutor(4) as pool:
        for batch, (_, io) in zip(batches, pool.map(run, batches), strict=True):
            assert_close(io["0.add"]["output"], model[0].fc(batch) + batch)


def test_a_path_wins_over_a_numbered_name_with_a_warning(x):
    model = nn.Sequential()
    model.ln_1, model.ln_2 = nn.Tanh(), nn.ReLU()
    with pytest.warns(UserWarning, match="'ln_1' is the path of a module"):
        run = fxhooks.capture(fxhooks.symbolic_trace(model), "ln_1")
    assert_close(run(x)[1]["ln_1"]["output"], x.tanh())


def test_unknown_names_say_what_to_do(model):
    for net in (model, fxhooks.symbolic_trace(model)):
        with pytest.raises(ValueError, match=r"The nearest are '0\.add'"):
            fxhooks.capture(net, "0.addd")


@pytest.mark.parametrize("name", ["model.layers.0", "model.layers.0.add_1"])
def test_each_step_of_generate_is_a_call(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=16, num_hidden_layers=1, eos_token_id=None, **sizes
    )
    model, ids, seen = transformers.LlamaForCausalLM(config).eval(), torch.randint(16, (1, 3)), []
    traced, options = fxhooks.symbolic_trace(model, example_args=ids), {"max_new_tokens": 4}
    with model.model.layers[0].register_forward_hook(lambda m, a, out: seen.append(out)):
        expected = model.generate(ids, **options)
    tokens, io = fxhooks.capture(traced, name, fn=traced.generate)(ids, **options)
    assert torch.equal(tokens, expected) and len(seen) == 4
    assert_close([call["output"] for call in io[name]["calls"]], seen)


def test_a_node_that_summary_lists_under_a_checkpoint(model, x):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=False)

    traced = fxhooks.symbolic_trace(Checkpointed(*model), example_args=x)
    names = [row.name for row in fxhooks.summary(traced, x, where="1.*").rows]
    assert names == ["1.fc", "1.add", "1.tanh", "1.add_1", "1.mul_"]
    entry = fxhooks.capture(traced, "1.add", fn=lambda x: traced(x).sum(), grads=True)(x)[1][
        "1.add"
    ]
    hidden = model[0](x)
    assert "calls" not in entry
    assert_close(entry["output"], model[1].fc(hidden) + hidden)
    assert_close(entry["grad_output"], 2 * (1 - entry["output"].tanh() ** 2))


@pytest.mark.parametrize("trace", [fxhooks.symbolic_trace, fx.symbolic_trace])
@pytest.mark.parametrize("transform", [lambda run: run, torch.vmap], ids=["plain", "vmap"])
def test_keyword_arguments_of_a_node(trace, transform, x):
    class Keywords(nn.Module):
        def forward(self, x):
            return torch.add(x, other=x.sin())

    traced = trace(Keywords())
    io = transform(fxhooks.capture(traced, ["add", "sin"]))(x)[1]
    assert_close(io["add"], {"input": x, "kwargs": {"other": x.sin()}, "output": x + x.sin()})
    assert "kwargs" not in io["sin"]
    assert fxhooks.summary(traced, x).rows[-1].inputs == [[3, 4], [3, 4]]
    assert len(traced.graph.nodes) == 4


@pytest.mark.parametrize("transform", [lambda run: run, torch.vmap], ids=["plain", "vmap"])
def test_slice_that_is_kept_does_not_follow_a_later_write(model, x, transform):
    run = fxhooks.capture(model, "0.fc", keep=lambda t: t[..., -1].cpu())
    assert_close(transform(run)(x)[1]["0.fc"]["output"], model[0].fc(x)[..., -1])


def test_a_plain_graph_keeps_nothing_that_was_captured(model, x):
    run = fxhooks.capture(fx.symbolic_trace(model), "0.add")
    value = weakref.ref(run(x)[1]["0.add"]["output"])
    gc.collect()
    assert value() is None


@pytest.mark.parametrize("transform", [lambda run: run, torch.vmap], ids=["plain", "vmap"])
def test_gradients_at_a_node_of_an_eager_model_under_a_checkpoint(model, x, transform):
    def loss(x):
        is_plain = transform is not torch.vmap  # transforms forbid checkpoints
        return (checkpoint(model, x, use_reentrant=False) if is_plain else model(x)).sum()

    entry = transform(fxhooks.capture(model, "-1.add", fn=loss, grads=True))(x)[1]["-1.add"]
    slope = 2 * (1 - entry["output"].tanh() ** 2)
    assert_close((entry["grad_input"], entry["grad_output"]), ((slope, slope), slope))
    assert "calls" not in entry


@pytest.mark.parametrize("where", ["0.add", "0.ad*"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_stop_at_a_node(model, x, form, where):
    net, later = form(model), []
    model[1].register_forward_pre_hook(lambda *_: later.append(None))
    io = fxhooks.capture(net, where, stop=True)(x)[1]
    assert_close(io["0.add"]["output"], model[0].fc(x) + x)
    assert not later or "*" in where  # without a graph, a glob may always match more


@pytest.mark.parametrize("stop", [False, True])
@pytest.mark.parametrize("path", ["0", "0.fc"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_node_hook_at_a_modules_path_is_recorded(model, x, form, path, stop):
    net, want = form(model), {"input": x, "output": torch.ones(3, 4)}
    fxhooks.register_node_hook(net, path, lambda node, args, output: torch.ones_like(output))
    assert_close(fxhooks.capture(net, path, stop=stop)(x)[1][path], want)
    with fxhooks.ForwardHookManager("cpu") as manager:
        manager.add_hook(net, path, accumulates=True)
        net(x)
        assert_close(manager.pop_io_dict()[path], {key: [each] for key, each in want.items()})
    assert len(fxhooks.list_hooks(net)) == 1


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_shared_module_is_recorded_under_the_parent_that_was_named(x, form):
    shared = nn.Tanh()
    model = nn.Sequential(nn.Sequential(shared), nn.Sequential(shared), shared)
    io = fxhooks.capture(form(model), ["0.0", "1.0", "2"])(x)[1]
    assert_close([each["input"] for each in io.values()], [x, x.tanh(), x.tanh().tanh()])
    assert not any("calls" in each for each in io.values())


@pytest.mark.parametrize("form", [*FORMS.values(), fx.symbolic_trace], ids=[*FORMS, "stock"])
def test_the_manager_records_a_node_that_is_later_overwritten(model, x, form):
    net, y = form(model), model[0].fc(x)
    with fxhooks.ForwardHookManager("cpu") as manager:
        manager.add_hook(net, "0.add")
        manager.add_hook(net, "0.add_1", requires_input=False)
        net(x)
        io = manager.pop_io_dict()
        with pytest.raises(ValueError, match="is a glob"):
            manager.add_hook(net, "*.add")
    assert_close(io["0.add"], {"input": (y, x), "output": y + x})
    assert_close(io["0.add_1"], {"output": (y + x).tanh()})


@pytest.mark.parametrize("name", ["0", "0.add"])
def test_a_recomputation_is_no_call_for_the_manager(model, x, name):
    with fxhooks.ForwardHookManager("cpu") as manager:
        manager.add_hook(model, name, accumulates=True)
        checkpoint(model, x, use_reentrant=False).sum().backward()
        assert len(manager.pop_io_dict()[name]["output"]) == 1
