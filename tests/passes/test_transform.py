"""``transform`` gives what the pass gives with stock FX, with hooks that see the right values."""

import collections
import copy
import io
import operator
import threading

import pytest
import torch
from support import Block, Net, assert_equal, assert_same, data, module, record
from torch import fx, nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.ao.quantization.fx.custom_config import PrepareCustomConfig
from torch.fx.experimental.const_fold import split_const_subgraphs
from torch.fx.experimental.optimization import fuse, remove_dropout
from torch.fx.passes.infra.pass_base import PassResult
from torch.nn import functional
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import fxhooks

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.filterwarnings("error::fxhooks.UnreachableHookWarning"),
]

IMAGES = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
ENGINE = torch.backends.quantized.engine


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))
        self.drop = nn.Dropout()
        self.relu = nn.ReLU()

    def forward(self, x):
        out = self.body(x)
        out += x
        return self.relu(out)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.blocks = nn.Sequential(Residual(), Residual())
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


def settled(model):
    for _ in range(20):
        model(IMAGES)
    return model.eval()


def transformed(model, fn, **options):
    return fxhooks.transform(fxhooks.symbolic_trace(model, **options), fn)


def quantize(net, mapping=None, convert=quantize_fx.convert_fx):
    mapping = mapping or quantization.get_default_qconfig_mapping(ENGINE)
    prepared = quantize_fx.prepare_fx(net, mapping, (IMAGES,))
    prepared(IMAGES)
    return convert(prepared)


def prepare_qat(net):
    mapping = quantization.get_default_qat_qconfig_mapping(ENGINE)
    return quantize_fx.prepare_qat_fx(net.train(), mapping, (IMAGES,))


def export(*args):
    return lambda net: torch.export.export(net, args)


def seen_at(model, path, *args):
    """The input and the output of a module, as floats."""
    seen = []
    each = model.get_submodule(path)
    with each.register_forward_hook(lambda _, a, out: seen.append((a[0].clone(), out.clone()))):
        model(*args)
    (pair,) = seen
    return [each.dequantize() if each.is_quantized else each for each in pair]


def assert_near(got, want):
    assert (got - want).norm() < 0.15 * want.norm()


PASSES = {
    "fuse": fuse,
    "fuse in place": lambda net: fuse(net, inplace=True, no_trace=True),
    "quantize": quantize,
    "fuse, then quantize": lambda net: quantize(fuse(net)),
    "reference": lambda net: quantize(net, convert=quantize_fx.convert_to_reference_fx),
    "export": lambda net: export(IMAGES)(net).module(),
}


@pytest.mark.parametrize("fn", PASSES.values(), ids=PASSES)
def test_result_is_stocks_and_blocks_keep_their_edges(fn):
    model = settled(Small())
    before, layers = copy.deepcopy(model), list(model.modules())
    result = transformed(model, fn)
    assert torch.equal(result(IMAGES), fn(fx.symbolic_trace(copy.deepcopy(model)))(IMAGES))
    for path in ("stem", "blocks", "blocks.0", "blocks.0.body", "blocks.1"):
        pairs = zip(seen_at(result, path, IMAGES), seen_at(model, path, IMAGES), strict=True)
        for got, want in pairs:
            assert_near(got, want)
    assert list(model.modules()) == layers and torch.equal(model(IMAGES), before(IMAGES))
    assert not set(result.parameters()) & set(model.parameters())


def test_mobilenet_is_quantized_once():
    def count(gm):
        return len(gm.graph.find_nodes(op="call_function", target=torch.quantize_per_tensor))

    models = pytest.importorskip("torchvision.models")
    model = models.mobilenet_v2(width_mult=0.1, num_classes=3).eval()
    result = transformed(model, quantize)
    assert count(result) == count(quantize(copy.deepcopy(model))) == 1
    assert len(fxhooks.compare(model, result, (IMAGES,), where="features.*").rows) == 19


def test_block_left_in_floats_by_name_has_float_hooks():
    model, seen = settled(Small()), []
    mapping = quantization.get_default_qconfig_mapping(ENGINE).set_module_name("blocks.0", None)
    result = transformed(model, lambda net: quantize(net, mapping))
    assert torch.equal(result(IMAGES), quantize(copy.deepcopy(model), mapping)(IMAGES))
    for path in ("stem", "blocks.0", "blocks.1"):
        result.get_submodule(path).register_forward_hook(lambda m, a, out: seen.append(out))
    result(IMAGES)
    assert [each.is_quantized for each in seen] == [True, False, True]


def _awkward(self, x):
    a, b = self.pair(x, k=x, gain=2)
    parts = self.join([a, self.skip(b) * b, self.blocks(x) + x])
    return self.wrap(parts["sum"] + self.scale(x, self.weight))


def awkward():
    return module(
        _awkward,
        pair=module(lambda self, q, k, gain: (q * gain - k, k.sin())),
        skip=nn.Sequential(),
        blocks=nn.Sequential(Block(), Block()),
        join=module(lambda self, items: {"sum": items[0] + items[1] * items[2]}),
        scale=module(lambda self, x, weight: x * weight),
        weight=nn.Parameter(data(4)),
        wrap=module(lambda self, x: collections.OrderedDict(out=x.cos(), again=x)),
    )


@pytest.mark.parametrize(
    "fn",
    [
        lambda net: None,
        fx.symbolic_trace,
        lambda net: fx.Transformer(net).transform(),
        export(data()),
    ],
    ids=["nothing", "retrace", "Transformer", "export"],
)
def test_hooks_change_what_they_change_in_eager(fn):
    model = awkward()
    result = transformed(model, fn)
    logs = []
    for each in (model, result):
        for path in ("skip", "blocks", "blocks.1", "blocks.1.fc", "scale"):
            each.get_submodule(path).register_forward_pre_hook(lambda _, a: (*a[:-1], a[-1] * 3))
            each.get_submodule(path).register_forward_hook(lambda _, args, out: out + 1)
        each.pair.register_forward_pre_hook(lambda _, args: args[0] * 3)
        each.pair.register_forward_hook(lambda _, args, out: out[::-1])
        each.join.register_forward_pre_hook(lambda _, args: (args[0][::-1],))
        each.wrap.register_forward_hook(lambda _, args, out: out.update(again=out["out"] * 2))
        logs.append(record(each))
    assert_same(result, model, data())
    assert_equal(logs[1], logs[0])


def test_pass_sees_a_stock_graph_with_no_hooks():
    model, given = Net(), []
    model.blocks[0].register_forward_hook(lambda _, args, out: out * 2)
    model.blocks[1].fc.register_forward_pre_hook(lambda _, args: args[0] + 1)
    model.register_forward_hook(lambda _, args, out: out - 1)
    traced = fxhooks.symbolic_trace(model)
    result = fxhooks.transform(traced, lambda net: given.append(copy.deepcopy(net)))
    stock = fx.symbolic_trace(Net())
    assert [n.target for n in given[0].graph.nodes] == [n.target for n in stock.graph.nodes]
    stock.load_state_dict(model.state_dict())
    assert_same(given[0], stock, data())
    assert_same(result, model, data())


def test_hooks_keep_their_options_and_are_the_results_own():
    model, seen = Net(), []
    traced = fxhooks.symbolic_trace(model)
    block = model.blocks[0]
    block.register_forward_hook(lambda m, a, k, out: seen.append(m.scale), with_kwargs=True)
    block.register_full_backward_hook(lambda *_: seen.append("backward"))
    result = fxhooks.transform(traced, fx.symbolic_trace)
    result.get_submodule("blocks.1").register_forward_hook(lambda *_: seen.append("new"))
    result(data()).sum().backward()
    model(data())
    assert seen == [2, "new", "backward", 2]


def test_each_hook_without_a_place_is_named():
    def on_conv(*_):
        raise AssertionError("it would see the output of the batch norm")

    model, seen = settled(Small()), []
    traced = fxhooks.symbolic_trace(model)
    model.stem[0].register_forward_pre_hook(lambda *_: seen.append("before"))
    model.blocks[0].drop.register_forward_hook(print)  # which the model never calls
    lost = (
        "not fire: forward hook on_conv on module 'stem.0'; forward pre-hook print on module "
        r"'stem.1'; node hook <lambda> on 'blocks.1.add'\. Remove"
    )
    with (
        model.stem[0].register_forward_hook(on_conv),
        model.stem[1].register_forward_pre_hook(print),
        fxhooks.register_node_hook(traced, "blocks.1.add", lambda *_: 1 / 0),
        pytest.raises(fxhooks.HookError, match=lost),
    ):
        fxhooks.transform(traced, quantize)
    result = fxhooks.transform(traced, quantize)
    result(IMAGES)
    assert seen == ["before"] and "stem.0" in result.fused_layers


@pytest.mark.parametrize("fn", [fx.symbolic_trace, export(data())], ids=["retrace", "export"])
def test_node_hooks_are_carried_over(fn):
    traced = fxhooks.symbolic_trace(Net())
    for name in ("blocks.0.add", "blocks.1", "stem"):
        fxhooks.register_node_hook(traced, name, lambda node, args, out: out * 2)
    fxhooks.register_node_pre_hook(traced, "head", lambda node, args: args[0] + 1)
    assert_same(fxhooks.transform(traced, fn), traced, data())


def test_users_pass_that_replaces_and_adds_nodes():
    def edit(net):
        for node in list(net.graph.nodes):
            with net.graph.inserting_after(node):
                if node.target == "blocks.0.act":
                    node.replace_all_uses_with(net.graph.call_function(torch.sin, node.args))
                    net.graph.erase_node(node)
                elif node.target in ("blocks.1.fc", "stem"):
                    new = net.graph.call_function(torch.clamp, (node, -0.5, 0.5))
                    node.replace_all_uses_with(new, lambda user, new=new: user is not new)
        fx.replace_pattern(net, lambda a: a * 2, lambda a: a + a + a)

    model, x = Net(), data()
    model.blocks[0].scale = 5
    result = transformed(model, edit)
    model.blocks[0].act = module(lambda self, x: x.sin())
    for each in (model.blocks[1].fc, model.stem):
        each.register_forward_hook(lambda _, args, out: out.clamp(-0.5, 0.5))
    model.blocks[1].scale = 3
    for path in ("blocks", "blocks.0", "blocks.0.act", "blocks.1"):
        assert_equal(seen_at(result, path, x), seen_at(model, path, x))


def test_modules_that_a_pass_has_mixed_lose_their_hooks():
    def swap(net):
        sin, cos = (net.graph.find_nodes(op="call_method", target=n)[0] for n in ("sin", "cos"))
        cos.replace_all_uses_with(sin)
        cos.args, sin.args = sin.args, (cos,)
        cos.append(sin)

    first = module(lambda self, x: x.exp().sin())
    model = nn.Sequential(nn.Sequential(first, module(lambda self, x: x.cos().abs())))
    traced, x = fxhooks.symbolic_trace(model), data()
    with first.register_forward_hook(print), pytest.raises(fxhooks.HookError, match="'0.0'"):
        fxhooks.transform(traced, swap)
    result = fxhooks.transform(traced, swap)
    assert result.lost_modules == {"0.0", "0.1"}
    assert_equal(seen_at(result, "0", x), [x, x.exp().cos().sin().abs()])


def test_module_that_a_pass_has_taken_out_loses_its_hooks_and_its_neighbours_do_not():
    def skip(net):
        (fc,) = net.graph.find_nodes(op="call_module", target="blocks.1.fc")
        (head,) = net.graph.find_nodes(op="call_module", target="head")
        head.args = fc.args
        net.graph.eliminate_dead_code()

    model, x = Net(), data()
    traced = fxhooks.symbolic_trace(model)
    with (
        model.blocks[1].register_forward_hook(print),
        pytest.raises(fxhooks.HookError, match="'blocks.1'"),
    ):
        fxhooks.transform(traced, skip)
    result = fxhooks.transform(traced, skip)
    del model.blocks[1]
    for path in ("blocks", "blocks.0", "head"):
        assert_equal(seen_at(result, path, x), seen_at(model, path, x))


def test_dropout_that_is_removed_leaves_its_module_in_place():
    model = nn.Sequential(Block(), nn.Sequential(nn.Dropout(), nn.Linear(4, 4))).eval()
    result, x = transformed(model, remove_dropout), data()
    assert not any(isinstance(each, nn.Dropout) for each in result.modules())
    for path in ("0", "1"):
        assert_equal(seen_at(result, path, x), seen_at(model, path, x))


def _by_sign(self, x):
    return self.conv(x) if x.sum() > 0 else -x


def test_leaf_stays_whole_with_the_hooks_inside_it():
    model, seen = settled(Small()), []
    model.blocks.insert(1, module(_by_sign, conv=nn.Conv2d(4, 4, 1)).eval())
    model.blocks[1].conv.register_forward_hook(lambda *_: seen.append(1))
    result = transformed(model, lambda net: quantize(fuse(net)))
    assert not seen and "blocks.1" in fxhooks.explain(result).leaves
    assert_near(result(IMAGES), model(IMAGES))
    assert seen == [1, 1]


def test_leaf_for_its_hooks_is_quantized_like_the_rest():
    model, seen = settled(Small()), []
    want = quantize(copy.deepcopy(model))(IMAGES)
    model.blocks.register_forward_hook(lambda m, a, out: seen.append(out.is_quantized))
    model.blocks[0].register_forward_hook(lambda m, a, out: seen.append(out.is_quantized))
    assert torch.equal(transformed(model, quantize)(IMAGES), want)
    assert seen == [True, True]


def _drop_path(self, x):
    return x * torch.empty_like(x).bernoulli_(0.5) * 2 if self.training else x


def test_quantization_aware_training():
    model = Small()
    model.blocks.insert(1, module(_drop_path))
    model.blocks.insert(1, module(lambda self, x: functional.dropout(x, 0.5, self.training)))
    weights = copy.deepcopy(settled(model).state_dict())
    student = transformed(model, prepare_qat)
    optimizer = torch.optim.SGD(student.parameters(), 0.01)
    for _ in range(3):
        seen_at(student, "blocks.3", IMAGES)[1].square().mean().backward()
        optimizer.step()
    assert not torch.equal(*seen_at(student, "blocks.2", IMAGES))
    assert_equal(model.state_dict(), weights)
    seen = []
    student.get_submodule("blocks.0").register_forward_hook(lambda m, a, out: seen.append(out))
    small = fxhooks.transform(student.eval(), quantize_fx.convert_fx)
    assert torch.equal(small(IMAGES), small(IMAGES)) and seen[0].is_quantized
    assert_near(small(IMAGES), student(IMAGES))


def test_part_of_a_prepared_module_is_converted():
    model = Small()
    stock, student = prepare_qat(copy.deepcopy(model)), transformed(model, prepare_qat)
    for each in (stock, student):
        each(IMAGES)
        each.eval()
    want = quantize_fx.convert_fx(stock)(IMAGES)
    extractor = fxhooks.create_feature_extractor(student, ["stem"], output_key="out")
    assert torch.equal(fxhooks.transform(extractor, quantize_fx.convert_fx)(IMAGES)["out"], want)
    stage, _ = fxhooks.split(student, "stem")
    (value,) = fxhooks.transform(stage, quantize_fx.convert_fx)(IMAGES)
    assert_near(value, seen_at(student, "stem", IMAGES)[1])


def test_mode_is_followed_or_refused():
    def branch(self, x):
        return self.fc(x) if self.training else x

    live = module(lambda self, x: functional.dropout(self.fc(x), 0.5, self.training), fc=Block())
    model = nn.Sequential(live, module(_drop_path))
    result = transformed(model, fx.symbolic_trace)
    for mode in (False, True):
        assert_same(result.train(mode), model.train(mode), data())
    model.append(module(branch, fc=Block()))
    traced = fxhooks.symbolic_trace(model, example_args=data())
    result = fxhooks.transform(traced, fx.symbolic_trace)
    with pytest.raises(fxhooks.GuardError, match="`training` of module '2'"):
        result.eval()(data())
    assert_same(fxhooks.transform(traced.eval(), fx.symbolic_trace), model, data())


def test_exported_result_keeps_its_mode_and_its_checks():
    model = nn.Sequential(Block(), module(_drop_path)).eval()
    result = transformed(model, export(data()))
    assert_same(result, model, data())
    with pytest.raises(fxhooks.GuardError, match=r"of shape \(3, 4\)"):
        result(data(5, 4))
    with pytest.raises(fxhooks.GuardError, match="`training`"):
        result.train()(data())


def test_export_of_nested_and_keyword_inputs():
    model = module(lambda self, pair, *, gain: [self.a(pair[0]) * gain, pair[1]], a=Block())
    pair, gain = (data(), data()), data()
    result = transformed(model, lambda net: torch.export.export(net, (pair,), {"gain": gain}))
    for each in (model, result):
        each.a.register_forward_hook(lambda _, args, out: out + 1)
    assert_same(result, model, pair, gain=gain)
    with pytest.raises(fxhooks.GuardError, match="`pair` nested in another way"):
        result((*pair, data()), gain=gain)


def _pt2e():
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")

    def quantizer(**options):
        config = x86.get_default_x86_inductor_quantization_config(**options)
        return x86.X86InductorQuantizer().set_global(config)

    return pt2e, quantizer


@pytest.mark.parametrize("is_qat", [False, True])
def test_pt2e_in_two_steps(is_qat):
    pt2e, quantizer = _pt2e()

    def prepare(net):
        step = pt2e.prepare_qat_pt2e if is_qat else pt2e.prepare_pt2e
        return step(export(IMAGES)(net).module(), quantizer(is_qat=is_qat))

    model = settled(Small()).train(is_qat)
    prepared = transformed(model, prepare)
    prepared(IMAGES)
    small = fxhooks.transform(prepared, pt2e.convert_pt2e)
    if not is_qat:  # for which torchao takes most of a minute
        stock = prepare(copy.deepcopy(model))
        stock(IMAGES)
        assert torch.equal(small(IMAGES), pt2e.convert_pt2e(stock)(IMAGES))
    for each in (prepared, small):
        rows = fxhooks.compare(model, each, (IMAGES,), where=["stem", "blocks.*"]).rows
        assert len(rows) == 3 and all(row.cosine > 0.95 for row in rows)


def test_pruned_weights_are_still_computed():
    model = Net()
    prune.l1_unstructured(model.blocks[0], "gain", 0.5)
    prune.l1_unstructured(model.stem, "weight", 0.5)
    result = transformed(model, fx.symbolic_trace, hooked="inline")
    for each in (model, result):
        each.blocks.get_submodule("0").gain_orig.data.mul_(2)
        each.stem.weight_orig.data.mul_(2)
    assert_same(result, model, data())


def test_augmented_assignment_that_others_can_see_stays():
    def forward(self, x):
        y = x.sin()
        view = y[0]
        y += 1
        z = y * 2
        z += view
        return z

    model, given = module(forward), []
    result = transformed(model, lambda net: given.extend(node.target for node in net.graph.nodes))
    assert given.count(operator.iadd) == given.count(operator.add) == 1
    assert_same(result, model, data())


def test_edit_inside_a_module_that_branches_on_its_mode_is_kept():
    model = nn.Sequential(module(lambda self, x: x.sin() if self.training else x))
    traced, x = fxhooks.symbolic_trace(model), data()
    traced.graph.find_nodes(op="call_method", target="sin")[0].target = "cos"
    traced.recompile()
    assert_equal(fxhooks.transform(traced, fx.symbolic_trace)(x), x.cos())


def test_pass_that_rebuilds_a_deep_graph_without_its_meta():
    def rebuild(net):
        graph = fx.Graph()
        graph.output(graph.graph_copy(net.graph, {}))
        for node in graph.nodes:
            node.meta.clear()
        return fx.GraphModule(net, graph)

    blocks = nn.Sequential(*(module(lambda self, x: x + x.sin() * 0.01) for _ in range(400)))
    model, x = nn.Sequential(Block(), nn.Sequential(blocks, nn.Linear(4, 4))), data()
    result = transformed(model, rebuild)
    assert_same(result, model, x)
    for path in ("1.0.7", "1.1"):
        assert_equal(seen_at(result, path, x), seen_at(model, path, x))


def test_hooks_fire_in_checkpointed_modules_and_beside_writes():
    def forward(self, x):
        self.last = self.a(x)
        return checkpoint(self.b, self.last, use_reentrant=False)

    model = module(forward, a=Block(), b=Block())
    traced = fxhooks.symbolic_trace(model, example_args=data())
    for each in (model.a, model.b):
        each.register_forward_hook(lambda _, args, out: out * 2)
    result = fxhooks.transform(fxhooks.transform(traced, fx.symbolic_trace), fx.symbolic_trace)
    for each in (model, result):
        each.b.fc.register_forward_hook(lambda _, args, out: out + 1)
    assert_same(result, model, data())


def test_extractor_and_guards():
    model = nn.Sequential(Block(), module(lambda self, x: x * 2 if x.dim() == 2 else x), Block())
    extractor = fxhooks.create_feature_extractor(model, ["0", "2.fc"], example_args=data())
    result = fxhooks.transform(extractor, fx.symbolic_trace)
    assert_same(result, extractor, data())
    with pytest.raises(fxhooks.GuardError, match="only covers inputs for which"):
        result(data(4))


@pytest.mark.parametrize("fn", [fuse, export(IMAGES)], ids=["fuse", "export"])
def test_result_is_copied_and_saved(fn):
    fused = transformed(settled(Small()), fn)
    file = io.BytesIO()
    torch.save(fused, file)
    file.seek(0)
    for each in (copy.deepcopy(fused), torch.load(file, weights_only=False)):
        assert_equal(seen_at(each, "blocks.1", IMAGES), seen_at(fused, "blocks.1", IMAGES))


def test_packed_weights_are_in_the_state_dict():
    def make():
        layer = module(lambda self, x: functional.linear(x, self.w), w=nn.Parameter(data(4, 16)))
        return transformed(layer.eval(), quantize)

    first, second = make(), make()
    second.load_state_dict(first.state_dict())
    assert torch.equal(second(IMAGES), first(IMAGES))


def test_bad_input_leaves_the_model_as_it_was():
    def wreck(net):
        net.stem.weight.data.zero_()
        raise KeyError("wrecked")

    model = Net()
    before, traced = copy.deepcopy(model), fxhooks.symbolic_trace(model)
    with pytest.raises(TypeError, match="not a Net. Pass fxhooks.symbolic_trace"):
        fxhooks.transform(model, fuse)
    with pytest.raises(TypeError, match="must be callable"):
        fxhooks.transform(traced, "fuse")
    with pytest.raises(TypeError, match="The pass returned a Linear"):
        fxhooks.transform(traced, lambda net: net.stem)
    with pytest.raises(KeyError, match="wrecked"):
        fxhooks.transform(traced, wreck)
    assert_same(traced, before, data())


def without_edges():
    """A result in which a convolution in module 0 has taken in the BatchNorm after that module."""
    body = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Tanh(), nn.Conv2d(4, 4, 1))
    model = settled(nn.Sequential(body, nn.BatchNorm2d(4)))
    return model, transformed(model, fuse)


def saved_and_loaded(gm):
    file = io.BytesIO()
    torch.save(gm, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "then",
    [lambda gm: gm, copy.deepcopy, saved_and_loaded, lambda gm: fxhooks.transform(gm, fuse)],
    ids=["itself", "copy", "saved", "transformed again"],
)
def test_later_hook_on_a_module_without_edges_warns_at_the_next_call(then):
    model, result = without_edges()
    result = then(result)
    result(IMAGES)
    assert "0" in fxhooks.compare(model, result, IMAGES).missing
    fxhooks.summary(result, IMAGES)
    with result.get_submodule("0").register_forward_hook(print):
        with pytest.warns(fxhooks.UnreachableHookWarning, match="module '0' do not fire"):
            result(IMAGES)
        with pytest.raises(fxhooks.HookError, match="print on module '0'"):
            fxhooks.transform(result, lambda net: net)
    result(IMAGES)


@pytest.mark.parametrize(
    "part_of",
    [
        lambda gm: fxhooks.create_feature_extractor(gm, output_key="out"),
        lambda gm: saved_and_loaded(fxhooks.create_feature_extractor(gm, output_key="out")),
        lambda gm: fxhooks.split(gm, "0.1")[0],
    ],
    ids=["extractor", "saved extractor", "stage"],
)
def test_later_hook_on_a_module_without_edges_warns_in_a_part_of_the_result(part_of):
    part = part_of(without_edges()[1])
    part(IMAGES)
    part.get_submodule("0").register_forward_hook(print)
    with pytest.warns(fxhooks.UnreachableHookWarning, match="module '0' do not fire"):
        part(IMAGES)


def test_later_hook_inside_a_leaf_that_export_has_dissolved_warns():
    model, x = nn.Sequential(Block()), data()
    result = transformed(model, export(x), leaf_modules="0")
    assert_equal(seen_at(result, "0", x), seen_at(model, "0", x))
    result.get_submodule("0.fc").register_forward_hook(print)
    with pytest.warns(fxhooks.UnreachableHookWarning, match="'0.fc'"):
        result(x)


def test_hooked_leaf_is_known_by_the_trace_and_not_by_its_reason(monkeypatch):
    reason = fxhooks.HookTracer._leaf_reason
    monkeypatch.setattr(
        fxhooks.HookTracer, "_leaf_reason", lambda *args: reason(*args) and "it had hooks, maybe"
    )
    model = Net()
    model.blocks[0].register_forward_hook(lambda *_: None)
    result = transformed(model, fx.symbolic_trace, leaf_modules="blocks.1")
    assert list(fxhooks.explain(result).leaves) == ["blocks.1"]


def test_hooked_leaf_of_a_loaded_module_is_opened():
    model = Net()
    model.blocks[0].register_forward_hook(doubled)
    model.blocks[1].register_forward_hook(doubled)
    loaded = saved_and_loaded(fxhooks.symbolic_trace(model, leaf_modules="blocks.1"))
    result = fxhooks.transform(loaded, fx.symbolic_trace)
    assert list(fxhooks.explain(result).leaves) == ["blocks.1"]
    assert_same(result, model, data())


def doubled(module, args, output):
    return output * 2


@pytest.mark.parametrize("hooked", ["0", "0.0"])
@pytest.mark.parametrize("max_graphs", [1, 8])
def test_hooked_module_that_needs_examples_is_opened(hooked, max_graphs):
    block = module(lambda self, x: self.fc(x) if x.dim() == 2 else x, fc=nn.Linear(4, 4))
    model = nn.Sequential(nn.Sequential(block))
    model.get_submodule(hooked).register_forward_hook(doubled)
    opened = transformed(model, fx.symbolic_trace, example_args=data(), max_graphs=max_graphs)
    assert not fxhooks.explain(opened).leaves
    assert_same(opened, model, data())


def test_hooks_on_weights_come_along_or_are_named():
    model, x = Net(), data()
    model.stem.weight.register_hook(lambda gradient: gradient * torch.eye(4))
    result = transformed(model, fx.symbolic_trace)
    for each in (model, result):
        each(x).sum().backward()
    assert_equal(result.stem.weight.grad, model.stem.weight.grad)
    model.head.bias.register_post_accumulate_grad_hook(print)
    with pytest.raises(fxhooks.HookError, match="'stem.weight'.*'head.bias'"):
        transformed(model, lambda net: quantization.quantize_dynamic(net, {"stem"}))


def test_train_spares_what_the_models_own_train_does():
    class Frozen(Small):
        def train(self, mode=True):
            super().train(mode)
            self.stem.eval()
            return self

    model = settled(Frozen())
    result = fxhooks.transform(transformed(model, fx.symbolic_trace), fx.symbolic_trace)
    assert_same(result.train(), model.train(), IMAGES)
    assert_same(result.eval(), model.eval(), IMAGES)


@pytest.mark.parametrize("copy_of", [fxhooks.strip, lambda gm: fxhooks.transform(gm, fuse)])
def test_roots_own_call_is_not_dropped(copy_of):
    class Shifted(Block):
        def __call__(self, x):
            return super().__call__(x) + 1

    with pytest.raises(fxhooks.HookError, match="Shifted.*__call__"):
        copy_of(fxhooks.symbolic_trace(Shifted()))
    wrapped = nn.Sequential(Shifted())
    assert_same(copy_of(fxhooks.symbolic_trace(wrapped)), wrapped, data())


def test_other_kinds_of_result():
    class Shifted(fx.GraphModule):
        def __call__(self, x):
            return super().__call__(x) + 1

    model = module(lambda self, x: x * self.gain.exp(), gain=nn.Parameter(data(4)))
    assert_same(transformed(model, lambda net: PassResult(net, False)), model, data())
    assert_same(transformed(model, split_const_subgraphs), model, data())
    with pytest.raises(fxhooks.HookError, match="Shifted, whose own __call__ would not run"):
        transformed(model, lambda net: Shifted(net, net.graph))


def test_blocks_are_found_by_index():
    model = settled(Small())
    result = fxhooks.transform(transformed(model, fuse), quantize)
    assert list(result.blocks) == [result.get_submodule(f"blocks.{i}") for i in range(2)]
    assert result.blocks[-1] is result.get_submodule("blocks.1")
    with pytest.raises(fxhooks.HookError, match="Item 1 .* fused"):
        result.stem[1]
    assert without_edges()[1][0][2].out_channels == 4


def test_leaf_that_holds_results_of_earlier_calls():
    def forward(self, x):
        self.cache = {"last": [self.fc(x)]}
        return self.cache["last"][0]

    model, x = nn.Sequential(module(forward, fc=nn.Linear(4, 4))), data()
    model(x)
    assert_same(transformed(model, fx.symbolic_trace, leaf_modules="0"), model, x)


def test_weights_that_are_tensor_subclasses():
    ao = pytest.importorskip("torchao.quantization")

    def pack(net):
        ao.quantize_(net, ao.Int8WeightOnlyConfig())

    model, x = Net(), data()
    packed = copy.deepcopy(model)
    pack(packed)
    result = fxhooks.transform(transformed(model, pack), lambda net: net)
    assert_same(result, packed, x)
    assert fxhooks.compare(model, result, x).rows == fxhooks.compare(model, packed, x).rows


def test_extractor_with_an_optional_input_serves_the_usual_call():
    def forward(self, x, mask=None):
        return self.fc(x if mask is None else x * mask)

    extractor = fxhooks.create_feature_extractor(module(forward, fc=nn.Linear(4, 4)), ["fc"])
    assert_same(fxhooks.transform(extractor, fx.symbolic_trace), extractor, data())


def test_export_with_keywords_in_another_order():
    model = module(lambda self, a, b, unused=None, c=None: (a - b) / c)
    a, b, c = data(), data(), data()
    given = {"c": c, "b": b, "a": a}
    result = transformed(
        model, lambda net: torch.export.export(net, (), given), example_kwargs=given
    )
    assert_same(result, model, **given)
    assert_same(result, model, a, b, c=c)
    with pytest.raises(TypeError, match="takes 3 positional arguments"):
        result(a, b, c)


def test_strict_export_keeps_the_blocks():
    model = settled(Small())
    result = transformed(model, lambda net: torch.export.export(net, (IMAGES,), strict=True))
    for path in ("stem", "stem.1", "blocks.0.body", "blocks.1"):
        assert_equal(seen_at(result, path, IMAGES), seen_at(model, path, IMAGES))


@pytest.mark.parametrize("is_attached", [False, True], ids=["transform", "attach"])
@pytest.mark.parametrize("region", [torch.no_grad, lambda: torch.autocast("cpu", enabled=False)])
def test_block_that_export_moves_into_a_graph_of_its_own(region, is_attached):
    def forward(self, x):
        with region():
            features = self.body(x)
        return self.head(features)

    body = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), nn.Linear(4, 4)))
    model, x = nn.Sequential(module(forward, body=body, head=nn.Linear(4, 2))), data()
    paths = [path for path, _ in model.named_modules()]
    want = {path: seen_at(model, path, x) for path in paths}
    if is_attached:
        with pytest.warns(fxhooks.UnreachableHookWarning) as caught:
            result = fxhooks.attach(export(x)(model).module(), model)
        lost = {path for path in paths if any(repr(path) in str(w.message) for w in caught)}
    else:
        result = transformed(model, export(x))
        lost = result.lost_modules
    assert lost.isdisjoint(["0", "0.head"])
    for path in set(paths) - lost:
        assert_equal(seen_at(result, path, x), want[path])


@pytest.mark.parametrize("way", ["transform", "strip", "direct"])
def test_quantization_aware_training_leaves_a_leaf_in_floats_as_stock_fx_does(way):
    def train_and_convert(net, config=None):
        mapping = quantization.get_default_qat_qconfig_mapping(ENGINE)
        prepared = quantize_fx.prepare_qat_fx(net, mapping, (IMAGES,), config)
        prepared(IMAGES)
        return quantize_fx.convert_fx(prepared.eval())

    model = Small()
    skipping = PrepareCustomConfig().set_non_traceable_module_names(["blocks"])
    want = train_and_convert(copy.deepcopy(model), skipping)(IMAGES)
    traced = fxhooks.symbolic_trace(model, leaf_modules="blocks")
    if way == "direct":
        # Shims change where values are rounded, so this trace has none.
        result = train_and_convert(
            fxhooks.symbolic_trace(model, leaf_modules="blocks", hookable=())
        )
    elif way == "strip":
        result = train_and_convert(fxhooks.strip(traced))
    else:
        result = fxhooks.transform(traced, train_and_convert)
    assert torch.equal(result(IMAGES), want)
    assert not any(hasattr(each, "qconfig") for each in model.blocks.modules())


def test_pass_cannot_reach_a_tensor_from_outside_the_model():
    def double(net):
        for each in net.buffers():
            each.mul_(2)

    gain, x = torch.ones(4), data()
    model = nn.Sequential(module(lambda self, x: x * gain))
    assert_equal(transformed(model, double)(x), x * 2)
    assert_equal(model(x), x)


def test_leaf_that_cannot_be_copied_is_named():
    model = Net()
    model.blocks[1].lock = threading.Lock()
    with pytest.raises(fxhooks.HookError, match="'blocks.1' cannot be copied"):
        transformed(model, fuse, leaf_modules="blocks.1")


def through_an_attribute(self, x):
    self.last = self.conv(x)
    return self.last


def through_a_slice(self, x):
    out = torch.zeros(x.shape)
    out[:] = self.conv(x)
    return out


@pytest.mark.parametrize("forward", [through_an_attribute, through_a_slice])
@pytest.mark.parametrize("fn", [fuse, quantize])
def test_values_that_reach_the_result_through_a_write(forward, fn):
    model = Small()
    model.blocks.append(module(forward, conv=nn.Conv2d(4, 4, 1)))
    result = transformed(settled(model), fn, example_args=IMAGES)
    assert "stem.0" in result.fused_layers
    for path in ("stem", "blocks.0", "blocks.1"):
        assert_near(seen_at(result, path, IMAGES)[1], seen_at(model, path, IMAGES)[1])
    if "blocks.2" not in result.lost_modules:
        assert_near(seen_at(result, "blocks.2", IMAGES)[1], seen_at(model, "blocks.2", IMAGES)[1])
