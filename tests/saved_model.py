"""The model in the saved-format fixtures. Its classes must keep their names and their behaviour.

After raising FORMAT_VERSION, run `python -c "import saved_model; saved_model.write()"` in tests/.
"""

import collections
from pathlib import Path

import einops
import torch
from torch import fx, nn

import fxhooks
from fxhooks.ir import nodes
from fxhooks.ir.encoding import FORMAT_VERSION


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.act = nn.ReLU(inplace=True)
        self.sizes = {"heads": 2}

    def forward(self, items, mask=None):
        out = self.fc(items[-1])
        out += items[0]
        items.append(einops.rearrange(self.act(out), "b (h d) -> b (d h)", h=self.sizes["heads"]))
        return items


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x, *, gain=2.0):
        assert x.dim() == 2
        with torch.no_grad():
            peak = x.abs().max()
        return collections.OrderedDict(out=self.blocks([x])[-1] * gain / peak)


def add_one(node, args, output):
    return output + 1


def write():
    model, x = Model(), torch.randn(3, 4)
    traced = fxhooks.symbolic_trace(model, example_args=x)
    fxhooks.register_node_hook(traced, "truediv", add_one)
    extractor = fxhooks.create_feature_extractor(
        model, ["blocks.0.fc", "blocks.1.fc"], example_args=x
    )
    folder = Path(__file__).parent
    for graph in (traced.graph, extractor.train_graph, extractor.eval_graph):
        for node in graph.nodes:  # guards quote their file, whose folder is of no interest
            node.meta.pop(nodes.SOURCE, None)
            node.meta.pop("stack_trace", None)
            node.args = fx.node.map_aggregate(
                node.args, lambda a: a.replace(str(folder), "tests") if isinstance(a, str) else a
            )
    saved = {"traced": traced, "extractor": extractor, "input": x}
    with torch.no_grad():
        saved |= {"output": traced(x), "features": extractor(x)}
    torch.save(saved, folder / "runtime" / "fixtures" / f"format{FORMAT_VERSION}.pt")
