import torch
from support import assert_equal, data, module
from torch import nn

import fxhooks
from fxhooks.ir.call_tree import CallTree


def frozen(self, x):
    with torch.no_grad():
        return self.fc(x)


def test_spans_nest_as_the_calls_and_regions_do():
    block = module(frozen, fc=nn.Linear(4, 4))
    model = module(lambda self, x: self.block(self.block(x)), block=block)
    traced, x = fxhooks.symbolic_trace(model), data()
    tree = CallTree(traced.graph)
    leaves = traced.graph.find_nodes(op="call_module")
    for leaf, call in zip(leaves, tree.calls_of("block"), strict=True):
        region, outer = tree.open_at(leaf)
        assert region.path is None and outer is call and not call.is_cut
        assert tree.module_at(leaf) == "block" and tree.module_at(call.end) == ""
    CallTree.wrap(leaves[0])
    assert len(CallTree(traced.graph).calls_of("block.fc")) == 1
    traced.recompile()
    assert_equal(traced(x), model(x))
