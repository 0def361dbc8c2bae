import copy
import pickle
import runpy

import pytest
import torch
from support import Block, Net, assert_same, data, module, nested
from torch import fx, nn
from torch.ao.quantization import (
    get_default_qat_qconfig_mapping,
    get_default_qconfig_mapping,
    quantize_fx,
)
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxhooks

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")


def test_is_what_stock_fx_would_give():
    model = Net()
    stripped = fxhooks.strip(fxhooks.symbolic_trace(model))
    stock, bare = (
        fx.symbolic_trace(model),
        fxhooks.strip(fxhooks.symbolic_trace(model), guards=False),
    )
    assert [node.op for node in bare.graph.nodes] == [node.op for node in stock.graph.nodes]
    assert stripped.state_dict().keys() == stock.state_dict().keys()
    assert stripped.stem is model.stem
    for each in (stripped, torch.jit.script(stripped), pickle.loads(pickle.dumps(stripped))):
        assert_same(each, model, data())


def _lists(self, x, mask=None):
    items = [x, x.sin()]
    items.append(self.join(items)["sum"])
    total = self.join(items)["sum"]
    return functional.dropout(total, 0.5, self.training) * (2 if x.dim() == 2 else 3)


def test_containers_fold_away_and_guards_stay():
    model = module(_lists, join=module(lambda self, items: {"sum": items[0] + items[-1]}))
    stripped = fxhooks.strip(fxhooks.symbolic_trace(model, example_args=data()))
    assert "refill" not in stripped.code and "list(" not in stripped.code
    for each in (stripped, torch.jit.script(stripped), pickle.loads(pickle.dumps(stripped))):
        assert_same(each, model, data())
        with pytest.raises(Exception, match="only covers inputs"):
            each(data(4))
        with pytest.raises(Exception, match="`mask` is None"):
            each(data(), data())
    assert_same(stripped.eval(), model.eval(), data())


def test_mode_that_the_graph_assumes_is_guarded():
    stripped = fxhooks.strip(
        fxhooks.symbolic_trace(nested(lambda s, x: x * 2 if s.training else x))
    )
    with pytest.raises(fxhooks.GuardError, match="`training` of module '1'"):
        stripped.eval()(data())


def test_numbers_of_unknown_type_are_not_rebound():
    def forward(self, x, count):
        more = count
        more += 1
        return x * more / count * (-2) ** count

    model = module(forward)
    assert_same(fxhooks.strip(fxhooks.symbolic_trace(model)), model, data(), 2)


@pytest.mark.parametrize("path", ["", "blocks.1"])
def test_refuses_to_drop_a_hook(path):
    traced = fxhooks.symbolic_trace(Net())
    handle = traced.get_submodule(path).register_full_backward_hook(print)
    with pytest.raises(fxhooks.HookError, match=repr(path) if path else "root"):
        fxhooks.strip(traced)
    handle.remove()
    fxhooks.strip(traced)


def test_keeps_the_hooks_of_leaves_and_nodes():
    model = Net()
    model.blocks[0].register_forward_hook(lambda _, args, out: out * 2)
    traced = fxhooks.symbolic_trace(model)
    fxhooks.register_node_hook(traced, "head", lambda node, args, out: out + 1)
    assert_same(fxhooks.strip(traced), lambda x: model(x) + 1, data())


def test_refuses_a_parametrization():
    model = nn.Sequential(Block())
    traced = fxhooks.symbolic_trace(model)
    nn.utils.parametrize.register_parametrization(model[0], "gain", nn.Tanh())
    with pytest.raises(fxhooks.HookError, match="parametrization of '0.gain'"):
        fxhooks.strip(traced)


def test_follows_a_changed_attribute_unless_it_cannot_trace_again():
    model = nn.Sequential(Block())
    traced, single = fxhooks.symbolic_trace(model), fxhooks.symbolic_trace(model, max_graphs=1)
    model[0].scale = 5
    assert_same(fxhooks.strip(traced), model, data())
    with pytest.raises(fxhooks.GuardError, match="`scale`"):
        fxhooks.strip(single)


def test_number_that_is_added_to_twice():
    def forward(self, x, count):
        first = second = count
        first += (-2) ** count
        second += 2
        return x * first + second

    model = module(forward)
    assert_same(fxhooks.strip(fxhooks.symbolic_trace(model)), model, data(), 2)


def test_weight_named_like_a_stored_constant():
    model = module(lambda self, x: x * self._constants, _constants=nn.Parameter(data(4)))
    assert_same(fxhooks.strip(fxhooks.symbolic_trace(model)), model, data())


def _by_sign(self, x):
    return self.fc(x) if x.sum() > 0 else -x


def _pool(x):
    return x * torch.tensor(x.detach().numpy().std())


def _quantized(net, prepare=quantize_fx.prepare_fx, mapping=get_default_qconfig_mapping):
    prepared = prepare(net, mapping(torch.backends.quantized.engine), (data(),))
    prepared(data())
    return prepared


@pytest.mark.filterwarnings("ignore")
def test_leaves_and_functions_stay_whole_through_later_traces():
    model = nn.Sequential(
        Block(), module(_by_sign, fc=nn.Linear(4, 4)), module(lambda self, x: _pool(x) + 1)
    ).eval()
    stripped = fxhooks.strip(fxhooks.symbolic_trace(model, example_args=data()))
    assert stripped.get_submodule("1") is model[1]
    again = fx.symbolic_trace(fx.symbolic_trace(copy.deepcopy(stripped)))
    inside = fx.symbolic_trace(nn.Sequential(stripped))
    for each in (again, inside, _quantized(stripped), fxhooks.symbolic_trace(stripped)):
        for x in (data().abs() * 9, -data().abs() * 9):
            assert_same(each, model, x)


@pytest.mark.filterwarnings("ignore")
def test_pass_does_not_replace_the_children_of_the_models_leaf():
    model = nested(_by_sign, fc=nn.Linear(4, 4))
    layers = list(model.modules())
    stripped = fxhooks.strip(fxhooks.symbolic_trace(model))
    _quantized(stripped, quantize_fx.prepare_qat_fx, get_default_qat_qconfig_mapping)
    assert list(model.modules()) == layers


def test_module_with_a_leaf_is_scripted_and_written_to_a_folder(tmp_path):
    model = Net()
    stripped = fxhooks.strip(fxhooks.symbolic_trace(model, leaf_modules="blocks.0"))
    assert_same(torch.jit.script(stripped), model, data())
    assert_same(pickle.loads(pickle.dumps(stripped)), model, data())
    stripped.to_folder(tmp_path / "net", "Saved")
    assert_same(runpy.run_path(str(tmp_path / "net/module.py"))["Saved"](), model, data())


def _running(self, x):
    self.mean = self.mean * 0.5 + x.detach().mean(0)
    self.last = self.fc(x)
    return self.last - self.mean


PASSES = {
    "strip": fxhooks.strip,
    "strip, retrace": lambda traced: fx.symbolic_trace(copy.deepcopy(fxhooks.strip(traced))),
    "strip, pickle": lambda traced: pickle.loads(
        pickle.dumps(copy.deepcopy(fxhooks.strip(traced)))
    ),
    "transform": lambda traced: fxhooks.transform(traced, fx.symbolic_trace),
}


@pytest.mark.parametrize("run", PASSES.values(), ids=PASSES)
@pytest.mark.parametrize("make", [module, nested])
def test_writes_to_modules_go_to_the_new_module(make, run):
    model = make(_running, fc=nn.Linear(4, 4), mean=nn.Buffer(torch.zeros(4)))
    eager = copy.deepcopy(model)
    result = run(fxhooks.symbolic_trace(model))
    for _ in range(3):
        assert_same(result, eager, data())
    assert not any(each.any() for each in model.buffers())


def _noise(owner, x):
    return owner.fc(x) * (2 if owner.training else 1)


fx.wrap("_noise")


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.fc = Block(), nn.Linear(4, 4)

    def forward(self, x):
        return self.block(x) + _noise(self, x)


@pytest.mark.parametrize("run", PASSES.values(), ids=PASSES)
@pytest.mark.parametrize("make", [Noisy, lambda: nn.Sequential(Noisy())])
def test_function_that_is_given_a_module_has_its_weights_and_its_mode(make, run):
    model = make()
    eager = copy.deepcopy(model)
    result = run(fxhooks.symbolic_trace(model, example_args=data()))
    assert "_noise" in result.code
    assert len(list(result.parameters())) == len(list(eager.parameters()))
    assert_same(result, eager, data())
    assert_same(result.eval().double(), eager.eval().double(), data().double())


@pytest.mark.parametrize("run", PASSES.values(), ids=PASSES)
def test_regions_and_switches_of_gradients_stay(run):
    def forward(self, x):
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            y = self.fc(x)
        torch.set_grad_enabled(False)
        z = self.fc(x)
        torch.set_grad_enabled(True)
        return y, z, self.fc(x)

    result = run(fxhooks.symbolic_trace(nested(forward, fc=nn.Linear(4, 4))))
    assert [each.requires_grad for each in result(data())] == [False, False, True]


def test_takes_the_graph_that_fits_the_mode():
    model = nested(lambda self, x: x * 2 if self.training else x)
    traced = fxhooks.symbolic_trace(model)
    traced.eval()(data())
    assert_same(fxhooks.strip(traced), model, data())
    assert_same(fxhooks.strip(traced.train()), model, data())


@pytest.mark.parametrize("name", ["meta", "graph", "code"])
def test_child_with_a_name_of_fx(name):
    model = module(lambda self, x: getattr(self, name)(x), **{name: Block()})
    with pytest.raises(fxhooks.HookError, match=f"named '{name}'.*wrap the model"):
        fxhooks.strip(fxhooks.symbolic_trace(model))
    assert_same(fxhooks.strip(fxhooks.symbolic_trace(nn.Sequential(model))), model, data())
