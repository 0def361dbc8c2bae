"""A graph that has left its traced module is general, is guarded, and cleans up after an error."""

import copy
import dataclasses
import io
import pickle

import pytest
import torch
from support import Block, Frozen, Net, assert_equal, assert_same, data, module, nested
from torch import fx, nn
from torch.nn import functional

import fxhooks

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit.script|TorchScript type system).*")


def loaded(gm):
    return pickle.loads(pickle.dumps(gm))


def unchanged(traced):
    return fxhooks.transform(traced, lambda plain: None)


EXITS = {"strip": fxhooks.strip, "transform": unchanged}
STOCK_CODE = {
    "strip": fxhooks.strip,
    "strip, no guards": lambda gm: fxhooks.strip(gm, guards=False),
    "strip, load": lambda gm: loaded(fxhooks.strip(gm)),
    "strip, retrace": lambda gm: fx.symbolic_trace(fxhooks.strip(gm)),
    "strip, retrace in a parent": lambda gm: fx.symbolic_trace(nn.Sequential(fxhooks.strip(gm))),
    "retrace": fx.symbolic_trace,
    "retrace twice": lambda gm: fx.symbolic_trace(fx.symbolic_trace(gm)),
    "retrace, load": lambda gm: loaded(fx.symbolic_trace(gm)),
}


@pytest.mark.parametrize("derive", STOCK_CODE.values(), ids=STOCK_CODE)
def test_regions_are_kept_and_an_error_ends_them(derive):
    model = nn.Sequential(Frozen())
    derived = derive(fxhooks.symbolic_trace(model))
    assert_same(derived, model, data())
    assert not derived(data()).requires_grad
    with torch.enable_grad():  # a failure must not reach the other tests
        with pytest.raises(RuntimeError, match="shapes"):
            derived(data(3, 5))
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_error_in_a_stock_trace_runs_the_always_call_hooks():
    model, seen = nn.Sequential(nn.Sequential(Block())), []
    stock = fx.symbolic_trace(fxhooks.symbolic_trace(model))
    for path in ("0", "0.0"):
        hook = lambda *_, path=path: seen.append(path)  # noqa: E731
        model.get_submodule(path).register_forward_hook(hook, always_call=True)
    with pytest.raises(RuntimeError, match="shapes"):
        stock(data(3, 5))
    assert seen == ["0.0", "0"]


@dataclasses.dataclass
class Options:
    doubles: bool


def _by_arguments(self, x, mask, items, options, count, **extra):
    x = x if mask is None else x * mask
    x = x * 2 if options.doubles or extra.get("doubles") else x
    return sum(items, x) * (1 if isinstance(count, int) else -1)


@pytest.mark.parametrize("derive", EXITS.values(), ids=EXITS)
@pytest.mark.parametrize(
    "change",
    [
        {"mask": None},
        {"items": [data(), data(), data()]},
        {"items": [data(), 1.0]},
        {"options": Options(True)},
        {"count": 2.0},
        {"doubles": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_each_assumption_on_an_argument_is_guarded(derive, change):
    model = module(_by_arguments)
    call = {"mask": data(), "items": [data(), data()], "options": Options(False), "count": 2}
    derived = derive(fxhooks.symbolic_trace(model, example_args=data(), example_kwargs=call))
    assert_same(derived, model, data(), **call)
    with pytest.raises(fxhooks.GuardError, match="assumption that argument"):
        derived(data(), **call | change)


@pytest.mark.parametrize("derive", STOCK_CODE.values(), ids=STOCK_CODE)
def test_assumption_on_a_setting_of_pytorch_is_guarded(derive):
    model = module(_by_grad_mode)
    derived = derive(fxhooks.symbolic_trace(model, example_args=data()))
    assert_same(derived, model, data())
    if derive is not STOCK_CODE["strip, no guards"]:
        with torch.no_grad(), pytest.raises(fxhooks.GuardError, match="is_grad_enabled"):
            derived(data())


def _by_grad_mode(self, x):
    return x * 2 if torch.is_grad_enabled() else x


@pytest.mark.parametrize("derive", [*EXITS.values(), fx.symbolic_trace])
@pytest.mark.parametrize("name", ["self", "a-b", "größe", "0"])
def test_odd_names_of_layers_are_data(derive, name):
    model = nn.Sequential()
    model.add_module(name, nn.Linear(4, 4))
    model.add_module("out", nn.Linear(4, 4))
    assert_same(derive(fxhooks.symbolic_trace(model)), model, data())


@pytest.mark.parametrize("derive", [*EXITS.values(), fx.symbolic_trace])
@pytest.mark.parametrize("name", ["a\nb", '", print(1), "', "class", "\ufb01"])
def test_names_that_stock_code_would_misread_are_refused(derive, name):
    layers = nn.Sequential()
    layers.add_module(name, nn.Linear(4, 4))
    keywords = module(lambda self, x: self.leaf(x, **{name: x}), leaf=module(lambda s, x, **_: x))
    for model, leaves in ((layers, ()), (keywords, "leaf")):
        traced = fxhooks.symbolic_trace(model, leaf_modules=leaves)
        with pytest.raises(fxhooks.HookError, match="cannot write code for the name"):
            derive(traced)


def test_strip_registers_nothing_on_a_module_that_it_shares():
    leaf = module(lambda self, x: x, plain=data(4), hidden=nn.Buffer(data(4), persistent=False))
    model = module(lambda self, x: self.leaf(x) * self.leaf.plain + self.leaf.hidden, leaf=leaf)
    stripped = fxhooks.strip(fxhooks.symbolic_trace(model, leaf_modules="leaf"))
    assert_same(stripped, model, data())
    assert not model.state_dict() and list(dict(model.named_buffers())) == ["leaf.hidden"]


@pytest.mark.parametrize("then", [lambda gm: gm, copy.deepcopy, loaded])
@pytest.mark.parametrize("derive", EXITS.values(), ids=EXITS)
@pytest.mark.parametrize(("make", "path"), [(Block, ""), (Net, "blocks.1")])
def test_attribute_that_is_a_constant_now_cannot_be_set(derive, then, make, path):
    model = make()
    derived = then(derive(fxhooks.symbolic_trace(model)))
    block = derived.get_submodule(path)
    block.scale, block.note = 2, "free"
    with pytest.raises(fxhooks.GuardError, match="Setting `scale` would have no effect"):
        block.scale = 5
    assert_same(derived, model, data())


@pytest.mark.parametrize("derive", EXITS.values(), ids=EXITS)
def test_child_is_replaced_if_it_is_called_and_refused_if_it_is_not(derive):
    def forward(self, x):
        return self.fc(self.block(x if isinstance(self.norm, nn.Identity) else self.norm(x)))

    model = module(forward, block=Block(), norm=nn.Identity(), fc=nn.Linear(4, 4))
    derived = derive(fxhooks.symbolic_trace(model))
    for name in ("block", "norm"):
        with pytest.raises(fxhooks.GuardError, match=f"Setting `{name}`"):
            setattr(derived, name, Block())
    derived.fc = model.fc = nn.Linear(4, 2)
    assert_same(derived, model, data())


def test_node_hook_inside_a_leaf_goes_with_a_pass_and_is_refused_by_strip():
    traced = fxhooks.symbolic_trace(Net(), leaf_modules="blocks.1")
    fxhooks.register_node_hook(traced, "blocks.*.mul", lambda node, args, out: out + 1)
    assert_same(unchanged(traced), traced, data())
    with pytest.raises(fxhooks.HookError, match="blocks.*mul"):
        fxhooks.strip(traced)


@pytest.mark.parametrize("derive", EXITS.values(), ids=EXITS)
def test_node_hook_of_the_eager_model_is_not_dropped(derive):
    model = Block()
    traced = fxhooks.symbolic_trace(model)
    fxhooks.register_node_hook(model, "mul", lambda node, args, out: out + 1)
    with pytest.raises(fxhooks.HookError, match="node hooks of its own"):
        derive(traced)


def test_stripped_module_that_takes_any_keywords_is_exported():
    model = module(lambda self, x, **options: x * 2 if options else x + 1)
    stripped = fxhooks.strip(fxhooks.symbolic_trace(model))
    assert_same(torch.export.export(stripped, (data(),)).module(), model, data())


def test_change_inside_an_attribute_of_a_result_is_noticed_and_spares_the_model():
    model = nested(lambda self, x: x * self.gains[0], gains=[2])
    result = unchanged(unchanged(fxhooks.symbolic_trace(model)))
    result[1].gains[0] = 3
    assert model[1].gains == [2]
    with pytest.raises(fxhooks.GuardError, match="`gains`"):
        result(data())


class Drops(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.fc, self.p = nn.Linear(4, 4), p

    def forward(self, x):
        return functional.dropout(self.fc(x), self.p if self.training else 0.0)


MODE_READERS = {
    **EXITS,
    "load": lambda gm: loaded(fxhooks.strip(gm)),
    "load, no guards": lambda gm: loaded(fxhooks.strip(gm, guards=False)),
    "script": lambda gm: torch.jit.script(fxhooks.strip(gm)),
    "transform twice": lambda gm: unchanged(fxhooks.transform(gm, fx.symbolic_trace)),
    "strip a result": lambda gm: fxhooks.strip(unchanged(gm)),
}


@pytest.mark.parametrize("derive", MODE_READERS.values(), ids=MODE_READERS)
@pytest.mark.parametrize("start", [False, True])
def test_one_graph_reads_each_modules_mode(derive, start):
    model = nn.Sequential(Drops(0.5), Drops(0.25)).train(start)
    eager, derived = copy.deepcopy(model), derive(fxhooks.symbolic_trace(model))
    for modes in ((True, True), (False, False), (True, False), (False, True)):
        for each in (eager, derived):
            for child, mode in zip(each.children(), modes, strict=True):
                child.train(mode)
        with torch.no_grad():  # with gradients, TorchScript draws its masks in another way
            assert_same(derived, eager, data(9, 4))


@pytest.mark.parametrize("derive", EXITS.values(), ids=EXITS)
def test_modes_that_a_constant_may_follow_must_change_together(derive):
    def forward(self, x):
        return self.fc(x) * (2.0 if self.training and self.fc.training is not None else 3.0)

    model = module(lambda self, x: self.inner(x), inner=module(forward, fc=Drops(0.5)))
    eager, derived = copy.deepcopy(model), derive(fxhooks.symbolic_trace(model))
    for mode in (False, True):
        assert_same(derived.train(mode), eager.train(mode), data(9, 4))
    derived.inner.fc.eval()
    with pytest.raises(fxhooks.GuardError, match="change their mode together"):
        derived(data())


def test_extractor_leaves_with_the_graph_for_the_usual_call():
    def forward(self, x, mask=None):
        return self.drop(x * mask if isinstance(mask, torch.Tensor) else x + 1)

    model = module(forward, drop=Drops(0.5))
    extractor = fxhooks.create_feature_extractor(model, ["drop"], suppress_diff_warning=True)
    for derived in [derive(extractor) for derive in EXITS.values()]:
        for mode in (False, True):
            assert_same(derived.train(mode), extractor.train(mode), data(9, 4))


def test_pass_sees_into_a_child_that_is_an_extractor():
    backbone, layers = Net(), []
    body = fxhooks.create_feature_extractor(backbone, {"blocks.0": "f"})
    model = module(lambda self, x: self.head(self.body(x)["f"]), body=body, head=nn.Linear(4, 2))
    traced = fxhooks.symbolic_trace(model)
    for each in (body, backbone.blocks[0]):
        each.register_forward_pre_hook(lambda _, args: args[0] * 2)
    result = fxhooks.transform(
        traced, lambda net: layers.extend(n.target for n in net.graph.find_nodes(op="call_module"))
    )
    assert layers == ["body.stem", "body.blocks.0.fc", "body.blocks.0.act", "head"]
    assert_same(result, model, data())


@pytest.mark.parametrize("derive", EXITS.values(), ids=EXITS)
def test_traced_method_stays_the_method(derive):
    class Encoder(Net):
        def encode(self, x):
            return self.blocks(x).mean(0)

    model = Encoder()
    model.register_forward_hook(lambda *_: 1 / 0)
    assert_same(derive(fxhooks.symbolic_trace(model.encode)), model.encode, data())


def test_each_size_is_read_once_until_a_write_may_change_it():
    def forward(self, x):
        x.cos()
        y = self.part(x) + self.part(x)
        rows = y.shape[0]
        y.unsqueeze_(0)
        return y * y.shape[0] + rows

    model = module(forward, part=module(lambda self, x: x.view(x.shape[0], x.shape[1]) * 2))
    stripped = fxhooks.strip(fxhooks.symbolic_trace(model))
    assert stripped.code.count(".shape") == 3 and "cos" not in stripped.code
    assert_same(stripped, model, data())


def test_dead_draw_of_a_random_number_stays():
    model = module(lambda self, x: [torch.rand_like(x), torch.rand_like(x)][1])
    assert_same(fxhooks.strip(fxhooks.symbolic_trace(model)), model, data())


def test_pass_indexes_containers_and_reads_their_numbers():
    def look(plain):
        assert len(plain.blocks) == 2 and plain.blocks[-1].scale == 2
        assert [block.fc for block in plain.blocks][1:] == [plain.blocks[1:][0].fc]
        plain.blocks[0].fc.weight.data.zero_()

    model = Net()
    result = fxhooks.transform(fxhooks.symbolic_trace(model), look)
    model.blocks[0].fc.weight.data.zero_()
    assert_same(result, model, data())


def test_loaded_module_is_still_scripted():
    model, file = nn.Sequential(Drops(0.5)).eval(), io.BytesIO()
    torch.jit.save(torch.jit.script(loaded(fxhooks.strip(fxhooks.symbolic_trace(model)))), file)
    x = data()
    assert_equal(torch.jit.load(io.BytesIO(file.getvalue()))(x), model(x))


def test_a_dissolved_block_refuses_a_new_forward():
    stripped = fxhooks.strip(fxhooks.symbolic_trace(Net()))
    with pytest.raises(fxhooks.GuardError, match="Setting `forward` would have no effect"):
        stripped.get_submodule("blocks.0").forward = torch.neg


@pytest.mark.filterwarnings("error::fxhooks.UnreachableHookWarning")
@pytest.mark.parametrize("then", [lambda gm: gm, copy.deepcopy])
@pytest.mark.parametrize("guards", [True, False])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
def test_later_hook_on_a_container_of_a_stripped_module_warns(kind, guards, then):
    model, seen = Net(), []
    stripped = then(fxhooks.strip(fxhooks.symbolic_trace(model), guards=guards))
    with stripped.blocks[1].fc.register_forward_hook(lambda *_: seen.append(1)):
        stripped(data())
    with (
        getattr(stripped.blocks[1], f"register_{kind}_hook")(print),
        pytest.warns(fxhooks.UnreachableHookWarning, match="module 'blocks.1' do not fire"),
    ):
        stripped(data())
    fxhooks.summary(stripped, data())
    assert "blocks.1" in fxhooks.compare(model, stripped, data()).missing and seen == [1]
