"""The models in ``symbols_format1.pt``, which names all of fxhooks that a format-1 file can name.

The classes and functions here must keep their names and their behaviour. Never write the file
again with later code. It was made by release 0.1.0 (commit 5f927e3), in tests/, with
`PYTHONPATH=<that commit>/src python -c "import saved_symbols; saved_symbols.write()"`.
"""

import collections
import copy
import dataclasses
import functools
import os
import types
from pathlib import Path

import numpy as np
import torch
from torch import fx, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fxhooks

PATH = Path(__file__).parent / "runtime" / "fixtures" / "symbols_format1.pt"


def hide_cache(function):
    cached = functools.lru_cache(4)(function)
    return functools.wraps(function)(lambda size: cached(size))


@hide_cache
def ramp(size):
    return torch.arange(size)


def scale(x, by):
    return x * by


def add_one(node, args, output):
    return output + 1


def double_first(node, args):
    return (args[0] * 2, *args[1:])


def function(x):
    return x.relu() + 1


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor


class Doubling(dict):
    def __getitem__(self, key):
        return super().__getitem__(key) * 2


class Apply(nn.Module):
    def forward(self, callback, x):
        return callback(x)


class Callables(nn.Module):
    """Functions that pickle cannot find by their own name, and callables that forward makes."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.call = Apply()

    def forward(self, x):
        y = checkpoint(lambda z: self.fc(z) + x, x, use_reentrant=False)
        y = self.call(functools.partial(scale, by=x), y)
        y = self.call(types.MethodType(scale, x), y)
        return torch.ops.aten.add.Tensor(F.max_pool1d(y, 1), ramp(x.shape[1]))


class Grow(nn.Module):
    def forward(self, items, table):
        items.append(items[0].tanh() + table["a"])
        return Pair(items[0], items[-1])


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.grow = Grow()

    def forward(self, x):
        items = [x]
        pair = self.grow(items, Doubling(a=x))
        return collections.OrderedDict(sum=pair.left + pair.right, last=items[-1])


class Twice(nn.Module):
    def forward(self, x):
        return x * 2, None


class Guarded(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice = Twice()

    def forward(self, x):
        y, nothing = self.twice(x)
        if nothing is None and isinstance(y, torch.Tensor) and not x.shape[1] > 4:
            y = y + 1
        y.view(-1).add_(1)
        return y


class Modes(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        with torch.no_grad():
            y = self.fc(x)
            with torch.enable_grad():
                y = y + self.fc(x)
            torch.set_grad_enabled(False)
        with torch.set_grad_enabled(False), torch.autocast("cpu"):
            y = y + self.fc(x)
        with torch.inference_mode():
            z = x + 1
        return y + z


class OwnCall(nn.Module):
    def __call__(self, x):
        return super().__call__(x) + 1

    def forward(self, x):
        return x.sin()


class Assuming(nn.Module):
    """It makes every kind of assumption."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), OwnCall(), Apply())
        self.alias = self.layers[0]
        self.gain = nn.Parameter(torch.randn(4))
        self.power = 2
        self.activation = torch.tanh
        self.options = {"shift": [1.0, 2.0]}
        self.flags = {"centre"}
        self.table = np.arange(3.0)
        self.generator = torch.Generator()

    def forward(self, x, offset=0.5, mask=None):
        for layer in self.layers:
            if isinstance(layer, OwnCall) or type(layer) is nn.Linear:
                x = layer(x)
        x = self.activation(self.alias(x) * self.gain) ** self.power + self.options["shift"][1]
        if "centre" in self.flags and self.generator is not None and not hasattr(self, "missing"):
            x = x - float(self.table[1])
        if self.training and torch.get_default_dtype() == torch.float32:
            x = x * 3
        if os.environ.get("SAVED_SYMBOLS_UNSET") is None and mask is None:
            x = x + offset
        return x


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x, *, gain=2.0):
        size = first = x.max().item()
        size += 1
        return self.fc(x) * gain * size - first


class Pass(nn.Module):
    def forward(self, x):
        return x + 1, x + 2


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.act = nn.ReLU(inplace=True)
        self.both = Pass()
        self.last = nn.Linear(4, 4)
        self.unused = nn.Linear(4, 4)

    def forward(self, x):
        left, right = self.both(self.act(self.fc(x)))
        return self.unused(self.last(left.mul_(right)))


class Moody(nn.Module):
    def __init__(self):
        super().__init__()
        self.stage = Stage()

    def forward(self, x, ignored=None):
        return self.stage(x * 2 if self.training else x)


FEATURES = ["stage.fc", "stage.both", "stage.last"]


def features_of(model, x):
    """What the saved extractor returns, by hooks on the eager model."""
    found = {}
    for path in FEATURES:
        model.get_submodule(path).register_forward_hook(
            lambda _, args, out, path=path: found.update({path: fx.node.map_aggregate(out, _copy)})
        )
    model(x)
    return found


def _copy(tensor):
    return tensor.clone()


def _stock_with_both_modes(model):
    """What torchvision's extractor is to ``attach``."""
    graphs = {mode: fx.Tracer().trace(model.train(mode)) for mode in (False, True)}
    stock = fx.GraphModule(model, graphs[True])
    stock.train_graph, stock.eval_graph = graphs[True], graphs[False]
    return stock


def _modules(x):
    """Each module to save, with its model."""

    def traced(model, **options):
        return fxhooks.symbolic_trace(model, **options), model

    def stripped(model, **options):
        return fxhooks.strip(fxhooks.symbolic_trace(model, **options)), model

    made = {
        "function": traced(function),
        "callables": traced(Callables(), example_args=x, leaf_modules="call"),
        "containers": traced(Containers()),
        "guarded": traced(Guarded(), example_args=x, leaf_modules="twice"),
        "modes": traced(Modes()),
        "assuming": traced(Assuming(), example_args=(x, 0.5), hookable="layers.2"),
        "placeholders": traced(Assuming(), concrete_args={"mask": None}),
        "stripped": stripped(Guarded(), example_args=x, leaf_modules="twice"),
        "node_hooks": traced(Keywords()),
    }
    view, model = made["node_hooks"]
    fxhooks.register_node_hook(view, "fc", add_one)
    fxhooks.register_node_pre_hook(view, "fc", double_first)
    made["plain_node_hooks"] = fxhooks.strip(view), model
    view, model = traced(Containers())
    made["plain"] = fx.GraphModule(view, copy.deepcopy(view.graph)), model
    view, model = stripped(Keywords(), example_args=x)
    made["keyword_graph"] = (view.graph, dict(view.named_children())), model
    model = Moody()
    made["attached"] = fxhooks.attach(_stock_with_both_modes(model), model), model
    model = Moody()
    options = {"example_args": x, "suppress_diff_warning": True}
    made["extractor"] = fxhooks.create_feature_extractor(model, FEATURES, **options), model
    made["blind_extractor"] = fxhooks.create_feature_extractor(model, FEATURES[:1]), model
    return made


def write():
    torch.manual_seed(0)
    x = torch.randn(3, 4)
    folder, saved = str(Path(__file__).parent), {}
    for name, (module, model) in _modules(x).items():
        for attribute in ("graph", "train_graph", "eval_graph"):
            for node in getattr(module, attribute, fx.Graph()).nodes:
                node.args = fx.node.map_aggregate(  # guards quote their file
                    node.args, lambda a: a.replace(folder, "tests") if isinstance(a, str) else a
                )
        if name == "stripped":  # stock FX saves its code
            module.recompile()
        saved[name] = module, copy.deepcopy(model)
    torch.save({"input": x, "modules": saved}, PATH)
