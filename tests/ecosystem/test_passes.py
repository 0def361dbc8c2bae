"""FX passes find their work in a traced graph, and hooks survive them."""

import copy
import operator
import pickle

import pytest
import torch
from support import Frozen, Net, assert_equal, assert_same, data, record, twins
from torch import fx, nn
from torch.fx.experimental.optimization import fuse
from torch.fx.passes.shape_prop import ShapeProp
from torch.fx.passes.split_module import split_module

import fxhooks


def eliminate(gm):
    with gm.graph.inserting_before(gm.graph.output_node()):
        gm.graph.call_function(torch.sin, tuple(gm.graph.find_nodes(op="placeholder")))
    count = len(gm.graph.nodes)
    gm.graph.eliminate_dead_code()
    assert len(gm.graph.nodes) == count - 1
    gm.recompile()
    return gm


def replace(gm):
    assert len(fx.replace_pattern(gm, lambda a: a * 2, lambda a: a + a)) == 2
    return gm


def transform(gm):
    class Swap(fx.Transformer):
        def call_function(self, target, args, kwargs):
            return super().call_function(
                torch.mul if target is operator.mul else target, args, kwargs
            )

    result = Swap(gm).transform()
    assert result.code.count("torch_mul(") == 4
    return result


def split(gm):
    order = {node: index for index, node in enumerate(gm.graph.nodes)}
    return split_module(gm, gm, lambda node: order[node] // 5)


@pytest.mark.parametrize(
    "run_pass",
    [
        eliminate,
        replace,
        transform,
        split,
        lambda gm: fx.Interpreter(gm).run,
        lambda gm: ShapeProp(gm).propagate,
    ],
)
def test_hooks_survive(run_pass):
    eager, traced = twins(Net())
    want, got = record(eager.blocks), record(traced.blocks)
    assert_same(run_pass(traced), eager, data())
    assert_equal(got, want)


def test_transformed_graph_still_ends_open_calls():
    model, seen = Net(), []
    result = copy.deepcopy(transform(fxhooks.symbolic_trace(model)))
    result.blocks.register_forward_hook(lambda *_: seen.append(1), always_call=True)
    result.blocks[1].fc.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="division by zero"):
        result(data())
    assert seen == [1]


def convolutional():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()), nn.Flatten()
    ).eval()


@pytest.mark.parametrize("no_trace", [True, False])
def test_fusion(no_trace):
    model = convolutional()
    fused = fuse(fxhooks.symbolic_trace(model), no_trace=no_trace)
    assert [node.target for node in fused.graph.find_nodes(op="call_module")] == ["0.0", "0.2", "1"]
    for each in (model, fused):
        each.get_submodule("0").register_forward_hook(lambda _, args, out: out + 1)
    assert_same(fused, model, data(2, 3, 5, 5))


@pytest.mark.filterwarnings("ignore")
def test_quantization_after_strip():
    quantization = pytest.importorskip("torch.ao.quantization.quantize_fx")
    mapping = torch.ao.quantization.get_default_qconfig_mapping(torch.backends.quantized.engine)

    def quantize(net):
        prepared = quantization.prepare_fx(net, mapping, (x,))
        prepared(x)
        return quantization.convert_fx(prepared)

    x, (eager, traced) = data(2, 3, 5, 5), twins(convolutional())
    result = quantize(fxhooks.strip(traced))
    assert "quantize_per_tensor" in result.code
    assert_same(result, quantize(eager), x)


@pytest.mark.parametrize("run_pass", [transform, split])
def test_result_of_a_pass_can_be_pickled(run_pass):
    model = Net()
    loaded = pickle.loads(pickle.dumps(run_pass(fxhooks.symbolic_trace(model))))
    assert_same(loaded, model, data())


def test_root_hook_that_a_pass_leaves_behind_is_refused():
    traced = fxhooks.symbolic_trace(Net())
    traced.register_forward_hook(print)
    for run in (transform, split, fx.symbolic_trace, lambda gm: fx.Interpreter(gm).run(data())):
        with pytest.raises(fxhooks.HookError, match="hooks on the root of Net"):
            run(traced)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("leaves", [(), "blocks.1"])
def test_a_pass_that_swaps_layers_never_reaches_the_model(leaves):
    quantization = pytest.importorskip("torch.ao.quantization.quantize_fx")
    mapping = torch.ao.quantization.get_default_qat_qconfig_mapping(torch.backends.quantized.engine)
    model = Net()
    modules, traced = list(model.modules()), fxhooks.symbolic_trace(model, leaf_modules=leaves)
    prepared = quantization.prepare_qat_fx(traced, mapping, (data(),))
    assert type(prepared.get_submodule("blocks.0.fc")) is not nn.Linear
    assert list(model.modules()) == modules


def test_a_dissolved_block_takes_hooks_and_refuses_to_be_called():
    model, seen = Net(), []
    result = transform(fxhooks.symbolic_trace(model))
    result.blocks.register_forward_hook(lambda module, *_: seen.append(module))
    result(data())
    assert seen == [model.blocks] and result.blocks is not model.blocks
    with pytest.raises(fxhooks.HookError, match="cannot be called"):
        result.blocks(data())


RUNNERS = {
    "Interpreter": lambda gm: fx.Interpreter(gm).run,
    "ShapeProp": lambda gm: ShapeProp(gm).propagate,
    "Interpreter of a stock trace": lambda gm: fx.Interpreter(fx.symbolic_trace(gm)).run,
    "fuse": lambda gm: fuse(gm, inplace=True),
    "fuse without a trace": lambda gm: fuse(gm, inplace=True, no_trace=True),
}


@pytest.mark.parametrize("runner", RUNNERS.values(), ids=RUNNERS)
def test_error_ends_regions_and_runs_the_always_call_hooks(runner):
    model, seen = nn.Sequential(nn.Sequential(Frozen())), []
    run = runner(fxhooks.symbolic_trace(model))
    model[0].register_forward_hook(
        lambda *_: seen.append(torch.is_grad_enabled()), always_call=True
    )
    with torch.enable_grad():  # a failure must not reach the other tests
        for count in (1, 3):
            with pytest.raises(RuntimeError, match="shapes|ShapeProp error"):
                run(data(3, 5))
            assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
            assert seen == [True] * count
            run(data())


def test_interpreter_of_a_stripped_module_ends_regions_and_is_left_as_it_was():
    interpreter = fx.Interpreter(fxhooks.strip(fxhooks.symbolic_trace(Frozen())))
    with torch.enable_grad():
        with pytest.raises(RuntimeError, match="shapes"):
            interpreter.run(data(3, 5))
        assert torch.is_grad_enabled() and "run_node" not in vars(interpreter)
    interpreter.run(data())
    assert "run_node" not in vars(interpreter)


@pytest.mark.parametrize("options", [{}, {"no_trace": True}, {"inplace": True}], ids=str)
@pytest.mark.parametrize(
    ("path", "kind"),
    [("0.1", "forward"), ("0.1", "forward_pre"), ("0.1", "full_backward"), ("0.0", "forward")],
)
def test_fusion_refuses_a_hook_that_it_would_drop_or_mislead(path, kind, options):
    model = convolutional()
    traced = fxhooks.symbolic_trace(model)
    getattr(model.get_submodule(path), f"register_{kind}_hook")(print)
    with pytest.raises(fxhooks.HookError, match=f"layer '0.1', so the hooks on '{path}'"):
        fuse(traced, **options)


@pytest.mark.parametrize("no_trace", [True, False])
def test_fusion_keeps_the_hooks_that_it_does_not_disturb(no_trace):
    model = convolutional()
    model[0][0].register_forward_pre_hook(lambda _, args: args[0] * 2)
    model[0][2].register_forward_hook(lambda _, args, out: out + 1)
    fused = fuse(fxhooks.symbolic_trace(model, hooked="inline"), no_trace=no_trace)
    assert_same(fused, model, data(2, 3, 5, 5))


def test_transformer_that_replaces_a_hooked_layer_is_refused():
    class WithoutLayers(fx.Transformer):
        def call_module(self, target, args, kwargs):
            if target.endswith("act"):
                return self.call_function(torch.tanh, args, kwargs)
            return super().call_module(target, args, kwargs)

    model = Net()
    traced = fxhooks.symbolic_trace(model)
    assert_same(WithoutLayers(traced).transform(), model, data())
    model.blocks[0].act.register_forward_hook(print)
    with pytest.raises(fxhooks.HookError, match="layer 'blocks.0.act'"):
        WithoutLayers(traced).transform()


def test_graph_that_is_cut_before_a_hooked_layer_is_not_refused():
    model, x = Net(), data()
    traced = fxhooks.symbolic_trace(model)
    model.head.register_forward_hook(print)
    graph = copy.deepcopy(traced.graph)
    (head,) = graph.find_nodes(op="call_module", target="head")
    head.replace_all_uses_with(head.args[0])
    graph.erase_node(head)
    assert_equal(fx.GraphModule(traced, graph)(x), model.blocks(model.stem(x)))
