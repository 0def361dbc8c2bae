"""A stripped module is scripted, written to a folder, and loaded where there is no fxhooks."""

import collections
import dataclasses
import functools
import pickle
import runpy
import shutil
import subprocess
import sys

import einops
import pytest
import torch
from support import Block, assert_same, data, module
from torch import fx, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxhooks

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit.script|TorchScript type system).*")

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Doubled:
    value: torch.Tensor

    def __post_init__(self):
        self.value = self.value * 2


class Mixed(nn.Module):
    """It has each kind of node that stock FX cannot save."""

    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(4, 4)
        self.register_buffer("shift", data(4), persistent=False)

    def forward(self, x, *, gain=None):
        rows, width = x.shape
        with torch.no_grad():
            frozen = self.block(x).relu() + self.shift
            with torch.autocast("cpu"):
                rough = functional.linear(frozen, self.head.weight)
        pooled = functional.max_pool1d(self.head(x).view(rows, 1, width), 2)
        dropped = functional.dropout(pooled, 0.5 if self.training else 0.0)
        return collections.OrderedDict(pair=Pair(frozen, rough), rest=Doubled(dropped))


def by_pickle(gm, folder):
    saved = pickle.dumps(gm)
    return pickle.loads(saved), saved


def by_folder(gm, folder):
    gm.to_folder(folder / "first", "Saved")
    shutil.move(folder / "first", folder / "moved")
    saved = b"".join(file.read_bytes() for file in (folder / "moved").iterdir())
    return runpy.run_path(str(folder / "moved/module.py"))["Saved"](), saved


@pytest.mark.parametrize("guards", [True, False])
@pytest.mark.parametrize("reload", [by_pickle, by_folder])
def test_loaded_module_computes_the_same(reload, guards, tmp_path):
    model = Mixed().eval()
    stripped = fxhooks.strip(fxhooks.symbolic_trace(model, example_args=data()), guards=guards)
    loaded, saved = reload(stripped, tmp_path)
    assert (b"fxhooks" in saved) == (__file__.encode() in saved) == guards
    assert loaded.state_dict().keys() == model.state_dict().keys()
    assert_same(loaded, model, data(5, 4))
    assert_same(loaded.train(), model.train(), data(5, 4))
    result = loaded(data())
    assert not result["pair"].first.requires_grad and result["rest"].value.requires_grad
    with torch.enable_grad():
        with pytest.raises(RuntimeError, match="shapes"):
            loaded(data(3, 5))
        assert torch.is_grad_enabled()


def _applied(function, x):
    return function(x)


def _through(owner, x):
    return owner.fc(x)


fx.wrap("_applied")
fx.wrap("_through")


class Rare(nn.Module):
    """Each method makes a kind of helper node that few models have."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def switch(self, x, count):
        torch.set_grad_enabled(False)
        frozen = self.fc(x)
        torch.set_grad_enabled(True)
        return frozen, self.fc(x)

    def enumeration(self, x, count):
        with sdpa_kernel(SDPBackend.MATH):
            return functional.scaled_dot_product_attention(x, x, x)

    def augmented(self, x, count):
        more = count
        more += 1
        return x * more / count

    def partial(self, x, count):
        return _applied(functools.partial(torch.add, x * 2, alpha=count), x)

    def whole(self, x, count):
        return _through(self, x)

    def closure(self, x, count):
        y = x * 2
        return _applied(lambda each: each + y, x)


@pytest.mark.filterwarnings("error:What is saved")
@pytest.mark.parametrize("reload", [by_pickle, by_folder])
@pytest.mark.parametrize("name", ["switch", "enumeration", "augmented", "partial", "whole"])
def test_rare_helpers_are_saved_without_fxhooks(name, reload, tmp_path):
    method = getattr(Rare(), name)
    loaded, saved = reload(fxhooks.strip(fxhooks.symbolic_trace(method), guards=False), tmp_path)
    assert b"fxhooks" not in saved
    x = data()
    assert_same(loaded, method, x, 2)
    assert [y.requires_grad for y in loaded(x, 2)] == [y.requires_grad for y in method(x, 2)]


def test_feature_that_is_overwritten_is_saved_without_fxhooks(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4)), data()
    extractor = fxhooks.create_feature_extractor(model, ["0", "2"])
    loaded, saved = by_pickle(fxhooks.strip(extractor, guards=False), tmp_path)
    assert b"fxhooks" not in saved
    assert_same(loaded, lambda x: {"0": model[0](x), "2": model(x)}, x)
    features = loaded(x)
    assert torch.autograd.grad(features["2"].sum(), features["0"])[0].shape == x.shape


@pytest.mark.parametrize("reload", [by_pickle, by_folder])
def test_saving_names_the_nodes_that_need_fxhooks(reload, tmp_path):
    method = Rare().closure
    stripped = fxhooks.strip(fxhooks.symbolic_trace(method), guards=False)
    with pytest.warns(UserWarning, match="needs fxhooks to load, since it calls: closure"):
        loaded, _ = reload(stripped, tmp_path)
    assert_same(loaded, method, data(), 2)
    guarded, _ = by_pickle(fxhooks.strip(fxhooks.symbolic_trace(method)), tmp_path)
    assert_same(guarded, method, data(), 2)


def test_language_model_runs_where_fxhooks_cannot_be_imported(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(20, (2, 5))
    traced = fxhooks.symbolic_trace(model, example_args=(ids, torch.ones_like(ids)))
    padded = ids, (torch.arange(5) > 1).long().repeat(2, 1)
    torch.save((fxhooks.strip(traced, guards=False), padded, model(*padded)), tmp_path / "all.pt")
    script = (
        "import sys, torch; sys.modules['fxhooks'] = None;"
        "plain, inputs, want = torch.load('all.pt', weights_only=False); got = plain(*inputs);"
        "assert type(got) is type(want) and got.keys() == want.keys();"
        "torch.testing.assert_close(got.logits, want.logits)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_failed_to_folder_leaves_the_earlier_files(tmp_path):
    stripped = fxhooks.strip(fxhooks.symbolic_trace(Block()))
    stripped.to_folder(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="module_name must be a name"):
        stripped.to_folder(tmp_path, "a b")
    stripped.fc.unsaved = (each for each in ())
    with pytest.raises(TypeError, match="cannot pickle"):
        stripped.to_folder(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def _packed(self, x):
    packed, shapes = einops.pack([x[:, 0, 0], x], "b * c")
    first, rest = einops.unpack(packed * 2, shapes, "b * c")
    return rest + first[:, None, None]


EINOPS = {
    "rearrange": lambda self, x: einops.rearrange(x, "b h w c -> b (h w) c"),
    "free size": lambda self, x: einops.rearrange(x.flatten(1), "b (h n) -> h b n", h=x.shape[1]),
    "ellipsis": lambda self, x: einops.rearrange(x, "... (two c) -> two ... c", two=2),
    "list": lambda self, x: einops.rearrange([x, -x], "n b h w c -> b h w (n c)"),
    "repeat": lambda self, x: einops.repeat(x, pattern="b h w c -> b r h w c", r=x.shape[0]),
    "reduce": lambda self, x: einops.reduce(x, "b h w c -> b c", "max"),
    "einsum": lambda self, x: einops.einsum(x, x, "b row i c, b row j c -> b i j"),
    "pack": _packed,
}


@pytest.mark.parametrize("forward", EINOPS.values(), ids=EINOPS)
def test_einops_is_scripted(forward):
    model = nn.Sequential(nn.Linear(4, 4), module(forward))
    stripped = fxhooks.strip(fxhooks.symbolic_trace(model, example_args=data(2, 3, 2, 4)))
    assert_same(torch.jit.script(stripped), model, data(3, 2, 5, 4))
    assert "einops" in stripped.code and "recipe" not in stripped.code


@pytest.mark.parametrize("guards", [True, False])
def test_optional_inputs_numbers_and_unused_keywords_are_scripted(guards):
    def forward(self, x=None, mask=None, count=1, flag=False, **options):
        return (x if mask is None else x * mask).repeat(count, 1) * (2 if flag or options else 3)

    model = module(forward)
    traced = fxhooks.symbolic_trace(model, example_args=(data(), data()))
    scripted = torch.jit.script(fxhooks.strip(traced, guards=guards))
    assert_same(scripted, model, data(), data(), 2)
    with pytest.raises(torch.jit.Error, match="a tensor as its argument mask"):
        scripted(data())


def test_padding_with_an_integer_is_scripted():
    model = module(lambda self, x: functional.pad(x, (1, 2), value=3))
    assert_same(torch.jit.script(fxhooks.strip(fxhooks.symbolic_trace(model))), model, data())
