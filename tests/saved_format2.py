"""The models in ``symbols_format2.zip``, which names all of fxhooks that a format-2 file can name.

The classes and functions here must keep their names and their behaviour. Never write the file
again with later code. It was made by commit a1d372b, in tests/, with
`PYTHONPATH=<that commit>/src python -c "import saved_format2; saved_format2.write()"`.
"""

import contextlib
import copy
import io
import pickle
import random
import re
import types
import zipfile
from pathlib import Path

import saved_symbols as first
import torch
from torch import fx, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fxhooks

PATH = Path(__file__).parent / "runtime" / "fixtures" / "symbols_format2.zip"


class Split(nn.Module):
    def forward(self, x):
        return x * 2, 3


class Questions(nn.Module):
    """It asks each question that has a guard of its own. ``split`` is a leaf."""

    def __init__(self):
        super().__init__()
        self.split = Split()
        self.fc, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.fc.weight
        self.registry = {nn.Linear: torch.tanh}

    def forward(self, x):
        y, count = self.split(x)
        torch._check(x.shape[1] == 4)
        if type(y) is torch.Tensor and torch.ones(x.shape[0]).all():
            for _ in range(count):
                y = self.registry[nn.Linear](self.tied(self.fc(y)))
        with sdpa_kernel(SDPBackend.MATH):
            return y * next(self.parameters()).sum() * {3: 1.5}[count]


class Raises(nn.Module):
    def forward(self, x):
        if x.shape[1] == 4:
            raise ValueError("Not four columns, please.")
        return x


class Context(nn.Module):
    def forward(self, x):
        with torch.random.fork_rng():
            return x + 1


class Lookup(nn.Module):
    def forward(self, generator, backend, x):
        return x + generator.uniform(1, 1) + backend.value


class Outside(nn.Module):
    """It hands a leaf what is saved by name."""

    def __init__(self):
        super().__init__()
        self.lookup = Lookup()

    def forward(self, x):
        return self.lookup(random, SDPBackend.MATH, x)


class Lists(nn.Module):
    def forward(self, left, right):
        left.append(left[0] + right[0])
        right.pop()
        return left[-1] * 2


class Fused(nn.Module):
    def forward(self, x):
        heads = x[None, None]
        return F.scaled_dot_product_attention(heads, heads, heads)[0, 0]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x).sin() + x


class Network(nn.Module):
    """It has a feature of each kind: in a leaf, in a checkpoint, and in both kinds of attention."""

    def __init__(self):
        super().__init__()
        self.leaf, self.checkpointed, self.fused = Block(), Block(), Fused()
        self.layer = nn.MultiheadAttention(4, 2)
        self.head = nn.Sequential(nn.Linear(4, 4), nn.ReLU())

    def forward(self, x):
        x = self.fused(checkpoint(self.checkpointed, self.leaf(x), use_reentrant=False))
        return self.head(self.layer(x, x, x, need_weights=False)[0])


FEATURES = [
    "leaf.fc",
    "checkpointed.sin",
    "fused.attention_weights",
    "layer.attention_weights",
]


def features_of(model, x):
    """What the saved extractor of a ``Network`` returns, computed by hand."""
    y = model.leaf(x)
    z = model.checkpointed(y)
    w = model.fused(z)
    values = [
        model.leaf.fc(x),
        model.checkpointed.fc(y).sin(),
        (z @ z.T / 2).softmax(-1)[None, None],
        model.layer(w, w, w, average_attn_weights=False)[1][None],
    ]
    return dict(zip(FEATURES, values, strict=True))


class Crossing(nn.Module):
    """Each kind of value is still needed after some place where it is split."""

    def __init__(self):
        super().__init__()
        self.grow, self.twice, self.fc = first.Grow(), first.Twice(), nn.Linear(4, 4)

    def forward(self, x):
        peak, width = x.max().item(), x.repeat(1, 2).size(1)
        pair = self.grow([x], {"a": x})
        doubled, _ = self.twice(pair.right)
        left, right = (doubled + pair.left).chunk(2, 1)
        y = self.fc(torch.cat([right, left], 1))
        return y * peak + width


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.fc = first.Twice(), nn.Linear(4, 4)

    def forward(self, x):
        made = x + 1
        maybe_view = self.twice(made)[0]
        y = self.fc(x)
        made.add_(1)
        return y + made + maybe_view


class Sized(nn.Module):
    """It cannot be traced without examples."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return sum(self.fc(x) for _ in range(x.shape[0]))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.blocks(x)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, pair, gain):
        return self.block(pair[0]) * gain + pair[1]


class Hands(nn.Module):
    """It hands one of its modules to a leaf."""

    def __init__(self):
        super().__init__()
        self.call, self.fc = first.Apply(), nn.Linear(4, 4)

    def forward(self, x):
        return self.call(self.fc, x) + 1


def arguments_of(name, x):
    """What the saved module of this name is called with."""
    return {"lists": ([x], [x * 2]), "exported": ((x, x * 2), 2)}.get(name, (x,))


def _modules(x):
    """Each module to save, with its model. The first release's models are saved again too."""

    def traced(model, name="", **options):
        return fxhooks.symbolic_trace(model, example_args=arguments_of(name, x), **options), model

    made = first._modules(x)
    made["questions"] = traced(Questions(), leaf_modules="split")
    made["outside"] = traced(Outside(), leaf_modules="lookup")
    raising = fxhooks.symbolic_trace(Raises(), example_args=torch.ones(3, 5))
    with contextlib.suppress(ValueError):
        raising(x)
    later = raising.graph_set().later[0].graph
    made["raises"] = fx.GraphModule(raising, copy.deepcopy(later)), Raises()
    made["context"] = traced(Context(), auto_leaf=False)
    made["lists"] = traced(Lists(), "lists")
    model = Network()
    options = {"example_args": x, "tracer_kwargs": {"leaf_modules": "leaf"}}
    made["features"] = fxhooks.create_feature_extractor(model, FEATURES, **options), model
    made["attention_hook"] = view, _ = traced(Network())
    fxhooks.register_node_hook(view, "fused.attention_weights", first.add_one)
    model = Sized()
    made["waiting_hook"] = fxhooks.symbolic_trace(model), model
    fxhooks.register_node_hook(made["waiting_hook"][0], "fc", first.add_one)
    view, model = traced(Crossing())
    made["stages"] = fxhooks.split(view, ["grow", "twice", "fc"]), model
    made["blind_stages"] = fxhooks.split(fxhooks.symbolic_trace(model), "chunk"), model
    model = Hands()
    view = fxhooks.symbolic_trace(model, leaf_modules="call")
    made["leaf_stages"] = fxhooks.split(view, "call"), model
    view, model = traced(Network())
    made["attention_stages"] = fxhooks.split(view, "layer.attention_weights"), model
    model = Stack()
    stock = fx.symbolic_trace(fxhooks.symbolic_trace(model))
    made["stock_trace"] = stock, model
    made["stock_graph"] = (stock.graph, stock), model
    view = made["attention_hook"][0]
    made["refusing"] = fx.GraphModule(view, copy.deepcopy(view.graph)), view.viewed_model()
    view, model = traced(Shared(), leaf_modules="twice")
    made["shared_stages"] = fxhooks.split(view, "fc"), model
    view, model = traced(Stack())
    made["transformed"] = fxhooks.transform(view, fx.symbolic_trace), model
    view, model = traced(Nested(), "exported")
    example = arguments_of("exported", x)
    made["exported"] = fxhooks.transform(view, lambda gm: torch.export.export(gm, example)), model
    view, model = traced(Hands(), leaf_modules="call")
    made["whole_module"] = fxhooks.strip(view), model
    return made


class _Pickler(pickle._Pickler):
    """Leaves out the folders of the files that guards and nodes quote."""

    def save(self, value, save_persistent_id=True):
        if type(value) is str:
            value = re.sub(r"(?<![\w.])/[\w./-]+/(\w+\.py)", r"\1", value)
        super().save(value, save_persistent_id)


def write(path=PATH):
    torch.manual_seed(0)
    x = torch.randn(3, 4)
    pickler = types.SimpleNamespace(__name__="pickle", Pickler=_Pickler)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, (module, model) in _modules(x).items():
            saved = io.BytesIO()
            torch.save((module, copy.deepcopy(model), x), saved, pickle_module=pickler)
            archive.writestr(zipfile.ZipInfo(name), saved.getvalue(), zipfile.ZIP_DEFLATED)
