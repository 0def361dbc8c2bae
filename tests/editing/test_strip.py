import pickle

import pytest
import torch
from support import Block, Net, assert_same, data, module, nested
from torch import fx, nn
from torch.nn import functional

import fxhooks

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")


def test_is_what_stock_fx_would_give():
    model = Net()
    stripped = fxhooks.strip(fxhooks.symbolic_trace(model))
    assert type(stripped).__mro__[1] is fx.GraphModule
    stock = fx.symbolic_trace(model)
    assert [node.op for node in stripped.graph.nodes] == [node.op for node in stock.graph.nodes]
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


def test_refuses_a_stale_graph_and_a_parametrization():
    model = nn.Sequential(Block())
    traced = fxhooks.symbolic_trace(model)
    nn.utils.parametrize.register_parametrization(model[0], "gain", nn.Tanh())
    with pytest.raises(fxhooks.HookError, match="parametrization of '0.gain'"):
        fxhooks.strip(traced)
    model[0].scale = 5
    with pytest.raises(fxhooks.GuardError, match="`scale`"):
        fxhooks.strip(traced)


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
