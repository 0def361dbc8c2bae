import copy
import pickle

import pytest
import torch
from support import Net, assert_equal, assert_same, data, module, nested
from torch import fx, nn

import fxhooks
from fxhooks.compat import codegen

tracers = pytest.mark.parametrize("trace", [fx.symbolic_trace, fxhooks.symbolic_trace])


def zero(node, args, output):
    assert node.meta["name"]
    return output * 0


@tracers
def test_hook_on_a_function_sees_and_replaces_its_value(trace):
    model, x, seen = Net(), data(), []
    gm, block = trace(model), model.blocks[1]
    code = gm.code

    def hook(node, args, output):
        seen.append((node.op, args[1], output.clone()))
        return output * 0

    with fxhooks.register_node_hook(gm, "blocks.1.add", hook):
        gm.graph.eliminate_dead_code()
        gm.recompile()
        assert_equal(gm(x), model.head(torch.zeros(3, 4)))
    given = model.blocks[0](model.stem(x))
    assert_equal(seen, [("call_function", given, block.fc(given) * block.gain + given)])
    assert gm.code == code
    assert_same(gm, model, x)


@tracers
def test_hooks_run_in_order_and_come_off_in_any(trace):
    model, x = Net(), data()
    gm = trace(model)
    first = fxhooks.register_node_pre_hook(gm, "stem", lambda node, args: args[0] + 1)
    second = fxhooks.register_node_pre_hook(gm, "stem", lambda node, args: (args[0] * 2,))
    third = fxhooks.register_node_hook(gm, "head", lambda node, args, out: out + 1)
    fourth = fxhooks.register_node_hook(gm, "head", lambda node, args, out: out * 2)
    assert_equal(gm(x), (model((x + 1) * 2) + 1) * 2)
    first.remove()
    third.remove()
    third.remove()
    assert_equal(gm(x), model(x * 2) * 2)
    second.remove()
    fourth.remove()
    assert_same(gm, model, x)


@tracers
def test_input_fx_name_and_module_path(trace):
    model, x, seen = Net(), data(), {}
    gm = trace(model)
    for name in ("x", "blocks_0_fc", "blocks.0"):
        fxhooks.register_node_hook(gm, name, lambda n, a, out, name=name: seen.update({name: out}))
    gm(x)
    given = model.stem(x)
    assert_equal(
        seen, {"x": x, "blocks_0_fc": model.blocks[0].fc(given), "blocks.0": model.blocks[0](given)}
    )


def test_pre_hook_on_a_module_replaces_its_input():
    model, x = Net(), data()
    gm = fxhooks.symbolic_trace(model)
    with fxhooks.register_node_pre_hook(gm, "blocks", lambda node, args: x):
        assert_equal(gm(data()), model.head(model.blocks(x)))
    assert_same(gm, model, x)


def test_hook_is_never_skipped_by_a_fallback():
    model = Net()
    gm = fxhooks.symbolic_trace(model, max_graphs=1)
    model.blocks[0].scale = 3
    with fxhooks.register_node_hook(gm, "head", zero), pytest.warns(fxhooks.EagerFallbackWarning):
        assert not gm(data()).any()
    assert_same(gm, model, data())


def test_hook_on_an_extractor_holds_in_both_modes_and_in_copies():
    extractor = fxhooks.create_feature_extractor(Net(), ["blocks"])
    handle = fxhooks.register_node_hook(extractor, "blocks.1.add", zero)
    copies = [copy.deepcopy(extractor), pickle.loads(pickle.dumps(extractor))]
    for each in (extractor, *copies):
        for mode in (True, False):
            assert not each.train(mode)(data())["blocks"].any()
    handle.remove()
    assert extractor(data())["blocks"].any() and not copies[0](data())["blocks"].any()


def test_bad_requests_change_nothing():
    gm = fxhooks.symbolic_trace(Net())
    code = gm.code
    with pytest.raises(ValueError, match="nearest are 'blocks.0.add'"):
        fxhooks.register_node_hook(gm, "blocks.0.ad", zero)
    with pytest.raises(fxhooks.HookError, match="no value"):
        fxhooks.register_node_hook(gm, "output", zero)
    with pytest.raises(fxhooks.HookError, match="no arguments"):
        fxhooks.register_node_pre_hook(gm, "x", zero)
    with pytest.raises(TypeError, match="Pass an nn.Module"):
        fxhooks.register_node_hook(gm.forward, "x", zero)
    assert gm.code == code
    fxhooks.register_node_pre_hook(gm, "head", lambda node, args: (*args, 1))
    with pytest.raises(fxhooks.HookError, match="returned 2 arguments"):
        gm(data())


@tracers
def test_hook_sees_the_arguments_that_the_node_got(trace):
    gm, x, seen = trace(Net()), data(), []
    fxhooks.register_node_hook(gm, "stem", lambda node, args, out: seen.append(args))
    fxhooks.register_node_pre_hook(gm, "stem", lambda node, args: args[0] + 1)
    gm(x)
    assert_equal(seen, [(x + 1,)])


def test_stock_graph_with_a_hook_pickles_and_refuses_a_module_that_it_has_lost():
    gm = fx.symbolic_trace(Net())
    with pytest.raises(fxhooks.HookError, match="attach"):
        fxhooks.register_node_pre_hook(gm, "blocks.0", zero)
    with pytest.raises(fxhooks.HookError, match="attach"):
        fxhooks.register_node_hook(pickle.loads(pickle.dumps(gm)), "blocks.0", zero)
    fxhooks.register_node_hook(gm, "head", zero)
    assert not pickle.loads(pickle.dumps(gm))(data()).any()


def test_both_graphs_of_torchvisions_extractor():
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    extractor = extraction.create_feature_extractor(Net(), ["head"])
    fxhooks.register_node_hook(extractor, "head", zero)
    assert not any(extractor.train(mode)(data())["head"].any() for mode in (False, True))


def test_adding_and_removing_compiles_nothing_after_the_first(monkeypatch):
    model, x = Net(), data()
    gm = fxhooks.symbolic_trace(model)
    fxhooks.register_node_hook(gm, "stem", zero).remove()
    monkeypatch.setattr(codegen, "define", None)
    for name in ("head", "blocks.1.add", "blocks"):
        with fxhooks.register_node_hook(gm, name, zero):
            assert gm(x).std(0).max() == 0
        with fxhooks.register_node_pre_hook(gm, name, lambda node, args: None):
            assert_same(gm, model, x)


@pytest.mark.parametrize(
    "tool",
    [
        fxhooks.strip,
        fx.symbolic_trace,
        lambda gm: fx.Interpreter(gm).run,
        lambda gm: fx.Transformer(gm).transform(),
    ],
)
def test_tools_that_read_the_graph_get_the_hooks(tool):
    gm = fxhooks.symbolic_trace(Net())
    count = len(gm.graph.nodes)
    with fxhooks.register_node_hook(gm, "head", lambda node, args, out: out * 0):
        result = tool(gm)
        assert not result(data()).any() and not gm(data()).any()
    assert len(gm.graph.nodes) == count and gm(data()).any()


def test_hook_fires_once_after_a_pass_has_rebuilt_the_graph():
    model, x = Net(), data()
    gm = fxhooks.symbolic_trace(model)
    with fxhooks.register_node_hook(gm, "head", lambda node, args, out: out + 1):
        gm.graph = copy.deepcopy(gm.graph)
        assert_equal(gm(x), model(x) + 1)
    assert_same(gm, model, x)


def test_hook_whose_node_is_edited_away_is_warned_of():
    gm = fxhooks.symbolic_trace(Net())
    fxhooks.register_node_hook(gm, "head", zero)
    (head,) = gm.graph.find_nodes(op="call_module", target="head")
    head.replace_all_uses_with(head.args[0])
    gm.graph.erase_node(head)
    with pytest.warns(fxhooks.UnreachableHookWarning, match="'head'"):
        gm.recompile()


def test_hook_holds_in_a_graph_that_numbers_its_nodes_otherwise():
    def forward(self, x, shift=None):
        if shift is not None:
            x = x + shift
        return x + 100

    model, x = module(forward), data()
    gm = fxhooks.symbolic_trace(model)
    with fxhooks.register_node_hook(gm, "add", lambda node, args, out: -out):
        assert_equal(gm(x, x), -model(x, x))


def test_hook_in_a_module_that_another_graph_keeps_whole_fires():
    def forward(self, x):
        x = x + 1
        return x * 2 if not self.training and x.sum() > 0 else x

    model = nested(forward)
    gm = fxhooks.symbolic_trace(model)
    with fxhooks.register_node_hook(gm, "1.add", zero):
        assert not gm.eval()(data()).any()
        assert not gm.train()(data()).any()
    assert_same(gm.eval(), model, data())


def test_hook_in_a_function_that_another_graph_keeps_whole_fires():
    def helper(x, careful):
        x = x + 1
        return x * 2 if careful and x.sum() > 0 else x

    gm = fxhooks.symbolic_trace(nested(lambda self, x: helper(x, not self.training)))
    with fxhooks.register_node_hook(gm, "1.add", zero):
        assert not gm.eval()(data()).any()


@tracers
def test_glob_and_name_that_is_no_string(trace):
    gm, seen = trace(Net()), []
    with fxhooks.register_node_hook(gm, "blocks.*.mul_1", lambda node, *_: seen.append(node.op)):
        gm(data())
    assert seen == ["call_function"] * 2
    with pytest.raises(TypeError, match="Pass its name, 'x'"):
        fxhooks.register_node_hook(gm, next(iter(gm.graph.nodes)), zero)


@tracers
@pytest.mark.parametrize("name", ["attention_weights", "attention.attention_weights"])
def test_hooks_on_attention_weights(trace, name):
    def forward(self, x):
        x = nn.functional.scaled_dot_product_attention(x, x, x)
        return self.attention(x, x, x, need_weights=False)[0]

    model = module(forward, attention=nn.MultiheadAttention(4, 2, batch_first=True))
    gm, x, seen = trace(model), data(2, 3, 4), []
    looking = fxhooks.register_node_hook(gm, name, lambda node, args, out: seen.append(out))
    with fxhooks.register_node_hook(gm, name, lambda node, args, out: out * 0):
        assert not gm(x).any()
    assert_same(gm, model, x)
    looking.remove()
    assert torch.equal(gm(x), model(x)) and len(seen) == 2
    assert_equal(seen[0].sum(-1), torch.ones(seen[0].shape[:-1]))


class Gained(nn.Module):
    def forward(self, x, *, gain=2.0):
        return x * gain


def test_stripped_graph_with_a_keyword_only_parameter_and_a_hook_pickles():
    gm = fxhooks.strip(fxhooks.symbolic_trace(Gained()))
    fxhooks.register_node_hook(gm, "mul", zero)
    assert not pickle.loads(pickle.dumps(gm))(data(), gain=2.0).any()


@pytest.mark.parametrize("part", ["attention_weights", "attention_query"])
def test_a_hook_on_an_attention_in_a_stock_graph_lets_the_encoder_drop_padding(part):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model = module(
        lambda self, x, padding: self.encoder(x, src_key_padding_mask=padding),
        encoder=nn.TransformerEncoder(layer, 2),
    ).eval()
    gm, name, seen = fx.symbolic_trace(model), f"encoder.layers.1.self_attn.{part}", []
    inputs = data(2, 3, 8), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
    with torch.no_grad():
        with fxhooks.register_node_hook(gm, name, lambda node, *_: seen.append(node.meta["name"])):
            torch.testing.assert_close(gm(*inputs), model(*inputs))
        assert seen == [name]
        with fxhooks.register_node_hook(model, name, zero):
            want = model(*inputs)
        with fxhooks.register_node_hook(gm, name, zero):
            torch.testing.assert_close(gm(*inputs), want)
