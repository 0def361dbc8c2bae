import collections
import copy

import pytest
import torch
from support import Block, Net, assert_equal, assert_same, data, module, record
from torch import fx, nn
from torch.fx.experimental.optimization import fuse

import fxhooks

pytestmark = pytest.mark.filterwarnings("error::fxhooks.UnreachableHookWarning")


def _awkward(self, x):
    shape = x.shape
    a, b = self.pair(x, k=x, gain=2)
    parts = self.join([a, self.skip(b), self.block(self.block(x))])
    return (parts["sum"] + self.table.t().sum(0)).view(shape)


def awkward():
    return module(
        _awkward,
        pair=module(lambda self, q, k, gain: (q * gain - k, k.sin())),
        skip=nn.Sequential(),
        block=Block(),
        join=module(lambda self, items: {"sum": sum(items)}),
        table=nn.Buffer(torch.rand(4, 2)),
    )


@pytest.mark.parametrize("make", [Net, awkward])
def test_stock_graph_gets_every_hook_back(make):
    model = make()
    eager = copy.deepcopy(model)
    attached = fxhooks.attach(fx.symbolic_trace(copy.deepcopy(model)), model)
    want, got = record(eager), record(attached)
    for each in (*eager.modules(), *attached.modules()):
        each.register_forward_pre_hook(lambda _, args: args[:1] * len(args))
        each.register_forward_hook(lambda _, args, out: out + 1 if torch.is_tensor(out) else out)
    for each in (eager, attached):
        if make is awkward:
            each.pair.register_forward_pre_hook(lambda _, args: args[0] * 3)
    assert_same(attached, eager, data())
    assert_equal([path for path, _ in got], [path for path, _ in want])
    assert_equal(
        [seen[-1] for path, seen in got if "fc" not in path],
        [seen[-1] for path, seen in want if "fc" not in path],
    )


def test_resnet50_validates():
    models = pytest.importorskip("torchvision.models")
    model, x = models.resnet50().eval(), torch.randn(2, 3, 64, 64)
    stock = fx.symbolic_trace(model)
    assert not fxhooks.validate(model, stock, x)
    fxhooks.assert_parity(model, fxhooks.attach(stock, model), x, backward=True)


def test_edit_is_kept_and_the_modules_round_it_are_named():
    model, x = Net(), data()
    stock = fx.symbolic_trace(model)
    act = stock.graph.find_nodes(op="call_module", target="blocks.1.act")[0]
    with stock.graph.inserting_before(act):
        act.replace_all_uses_with(stock.graph.call_function(torch.sin, act.args))
    stock.graph.erase_node(act)
    stock.recompile()
    with pytest.warns(fxhooks.UnreachableHookWarning, match="fire: 'blocks', 'blocks.1'\\."):
        attached = fxhooks.attach(stock, model)
    seen = []
    model.blocks[0].register_forward_hook(lambda *_: seen.append(1))
    assert_equal(attached(x), stock(x))
    assert seen == [1]
    with (
        model.blocks[1].register_forward_pre_hook(print),
        pytest.raises(fxhooks.HookError, match="hooks on module 'blocks.1' cannot fire"),
    ):
        attached(x)
    assert_equal(attached(x), stock(x))


def test_hook_that_stock_fx_recorded_does_not_run_twice():
    model = Net()
    with (
        model.blocks[1].register_forward_hook(lambda _, args, out: out + 1),
        pytest.raises(fxhooks.HookError, match="hooks on module 'blocks.1' cannot fire"),
    ):
        fxhooks.attach(fx.symbolic_trace(model), model)


def test_torchvisions_extractor_in_both_modes():
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    model, x = Net(), data()
    model.blocks[0] = module(lambda self, x: x * 2 if self.training else x.sin())
    extractor = extraction.create_feature_extractor(
        model, ["blocks.0", "blocks.1.fc"], suppress_diff_warning=True
    )
    with pytest.warns(fxhooks.UnreachableHookWarning, match="'blocks', 'blocks.1'"):
        attached = fxhooks.attach(extractor, model)
    model.blocks[0].register_forward_hook(lambda _, args, out: out + 1)
    for mode in (False, True):
        first = model.train(mode).blocks[0](model.stem(x))
        assert_equal(attached(x), {"blocks.0": first, "blocks.1.fc": model.blocks[1].fc(first)})


def test_shape_that_stock_fx_reads_late_is_an_argument():
    def forward(self, x):
        shape = x.shape
        return self.fold(self.block(x), shape)

    model = module(forward, block=Block(), fold=module(lambda self, x, s: x.sin().reshape(s)))
    attached = fxhooks.attach(fx.symbolic_trace(model), model)
    model.fold.register_forward_pre_hook(lambda _, args: (args[0], args[1][::-1]))
    assert_same(attached, model, data())


def test_concrete_args():
    model = module(lambda self, x, flag: self.a(x) if flag else x, a=Block())
    attached = fxhooks.attach(fx.symbolic_trace(model, {"flag": True}), model)
    model.a.register_forward_hook(lambda _, args, out: out + 1)
    assert_same(attached, model, data(), True)


def test_wrong_model():
    with pytest.raises(fxhooks.HookError, match="at 'stem', which this Block does not have"):
        fxhooks.attach(fx.symbolic_trace(Net()), Block())


def test_what_stock_fx_baked_in_is_followed_or_checked():
    def forward(self, x):
        return collections.OrderedDict(out=nn.functional.dropout(self.a(x), 0.5, self.training))

    model = module(forward, a=Block())
    attached = fxhooks.attach(fx.symbolic_trace(model), model)
    assert_same(attached.eval(), model, data())
    model.a.scale = 3
    with pytest.raises(fxhooks.GuardError, match="`scale`"):
        attached(data())


def test_other_weights_and_root_hooks_are_not_dropped_silently():
    stock = fx.symbolic_trace(Net())
    with pytest.raises(fxhooks.HookError, match="another 'stem.weight'"):
        fxhooks.attach(stock, Net())
    stock.register_forward_hook(print)
    with pytest.raises(fxhooks.HookError, match="root"):
        fxhooks.attach(stock, Net())


def test_fused_graph_is_refused_and_transform_gives_its_result():
    model, x = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)).eval(), data(1, 2, 3, 3)
    model[1].running_mean.fill_(-3)
    with pytest.raises(fxhooks.HookError, match=r"another '0\.weight'.*fxhooks\.transform"):
        fxhooks.attach(fuse(model), model)
    assert_same(fxhooks.transform(fxhooks.symbolic_trace(model), fuse), fuse(model), x)


EDITS = {
    "gain": lambda net: net.gain.data.add_(1),
    "shift": lambda net: net.shift.add_(1),
    "table": lambda net: net.table.add_(1),
    "act.negative_slope": lambda net: setattr(net.act, "negative_slope", 0.5),
    "act": lambda net: net.act.register_forward_hook(lambda _, args, out: -out),
}


@pytest.mark.parametrize(
    ("path", "is_exported"), [*((path, False) for path in EDITS), ("gain", True), ("shift", True)]
)
def test_graph_of_a_copy_is_taken_only_while_it_computes_the_same(path, is_exported):
    def graph_of(net):
        return _exported(net, data()) if is_exported else fx.symbolic_trace(net)

    model = module(
        lambda self, x: self.act(x * self.gain + self.shift + self.table),
        act=nn.LeakyReLU(),
        gain=nn.Parameter(torch.rand(4)),
        shift=nn.Buffer(torch.rand(4), persistent=False),
        table=torch.rand(4),
    )
    twin = copy.deepcopy(model)
    assert_same(fxhooks.attach(graph_of(twin), model), twin, data())
    EDITS[path](twin)
    assert not torch.equal(twin(data(9, 4)), model(data(9, 4)))
    with pytest.raises(fxhooks.HookError, match=f"'{path}'"):
        fxhooks.attach(graph_of(twin), model)


def _exported(model, *args, **options):
    return torch.export.export(model, args, **options).module()


@pytest.mark.parametrize("make", [Net, awkward])
@pytest.mark.parametrize("decompose", [False, True])
def test_exported_program_gets_every_hook_back(make, decompose):
    model = make()
    eager, program = copy.deepcopy(model), torch.export.export(model, (data(),))
    attached = fxhooks.attach(
        (program.run_decompositions() if decompose else program).module(), model
    )
    want, got = record(eager), record(attached)
    for each in (*eager.modules(), *attached.modules()):
        each.register_forward_hook(lambda _, args, out: out + 1 if torch.is_tensor(out) else out)
    assert_same(attached, eager, data())
    assert_equal(
        [(path, seen[-1]) for path, seen in got], [(path, seen[-1]) for path, seen in want]
    )


def test_exported_program_keeps_its_shapes_and_its_mode():
    model = nn.Sequential(Block(), nn.Dropout()).eval()
    program = _exported(model, data(), dynamic_shapes=({0: torch.export.Dim("batch")},))
    attached = fxhooks.attach(program, model)
    model[0].register_forward_pre_hook(lambda _, args: args[0] * 2)
    assert_same(attached, model, data(5, 4))
    with pytest.raises((AssertionError, fxhooks.GuardError), match="Guard failed|of shape"):
        attached(data(5, 3))
    with pytest.raises(fxhooks.GuardError, match="`training`"):
        attached.train()(data())
    with pytest.raises(fxhooks.HookError, match="`training` of module '1' set to False"):
        fxhooks.attach(program, model)


def test_hooks_that_export_recorded_do_not_run_twice():
    model = Net()
    model.blocks[0].register_forward_hook(lambda _, args, out: out + 1)
    model.blocks[1].fc.register_forward_pre_hook(lambda _, args: args[0] * 2)
    program = _exported(model, data())
    model.blocks[1].register_forward_hook(lambda _, args, out: out + 1)
    with pytest.raises(fxhooks.HookError, match="hooks on module 'blocks.0' cannot fire"):
        fxhooks.attach(program, model)
    model.register_forward_hook(lambda _, args, out: out + 1)
    with pytest.raises(fxhooks.HookError, match="they would run twice"):
        fxhooks.attach(_exported(model, data()), model)


def test_residual_that_export_takes_from_inside_a_module():
    norm = module(lambda self, x: x.to(torch.float32).sin())
    model = module(lambda self, x: self.norm(x) + x, norm=norm)
    attached = fxhooks.attach(_exported(model, data()), model)
    norm.register_forward_pre_hook(lambda _, args: args[0] * 2)
    assert_same(attached, model, data())


def test_exported_program_of_another_model():
    with pytest.raises(fxhooks.HookError, match="a weight '.*', which this Block does not have"):
        fxhooks.attach(_exported(Net(), data()), Block())
    with pytest.raises(fxhooks.HookError, match="another 'stem.weight'"):
        fxhooks.attach(_exported(Net(), data()), Net())


@pytest.mark.filterwarnings("error::fxhooks.UnreachableHookWarning")
def test_exported_program_with_free_sizes_and_a_module_that_does_nothing():
    operators = pytest.importorskip("torchvision.ops")
    flat = module(lambda self, x: x.reshape(x.shape[0] * 2, 2))
    model = nn.Sequential(nn.Linear(4, 4), operators.StochasticDepth(0.5, "row"), flat).eval()
    program = torch.export.export(model, (data(),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    attached = fxhooks.attach(program.module(), model)
    model[1].register_forward_hook(lambda _, args, out: out * 2)
    assert_same(attached, model, data(5, 4))


def test_exported_keywords_take_the_models_positions():
    model, a, b = module(lambda self, a, b: a - b), data(), data()
    program = torch.export.export(model, (), {"b": b, "a": a})
    assert_same(fxhooks.attach(program.module(), model), model, a, b)
    with pytest.raises(TypeError, match=r"program.module\(\)"):
        fxhooks.attach(program, model)


def test_concrete_args_are_not_told_by_the_text_of_an_assertion():
    def forward(self, x, x_1, mask=None):
        torch._assert(x_1 == 2, "This model is specialized.")
        return self.block(x if mask is None else x * mask) * x_1

    model = module(forward, block=nn.Sequential(nn.Linear(4, 4)))
    attached = fxhooks.attach(fx.symbolic_trace(model, {"mask": None}), model)
    model.block.register_forward_hook(lambda _, args, out: out * 2)
    assert_same(attached, model, data(), 2, None)
