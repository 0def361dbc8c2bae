"""With no graph for a call, an extractor takes its features from the model's own code."""

import copy
import gc

import pytest
import torch
from support import Block, Net, assert_equal, data
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxhooks
from fxhooks import create_feature_extractor

pytestmark = pytest.mark.filterwarnings("ignore::fxhooks.EagerFallbackWarning")


class Flagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.act, self.head, self.calls = nn.ReLU(inplace=True), nn.Linear(4, 4), 0

    def forward(self, x, how=None):
        self.calls += 1
        x = self.head(x) if how == "head first" else x * 2 if how else x
        if how == "checkpointed":
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=True)
        else:
            x = self.blocks(x)
        return self.head(self.act(x))


def one_graph(model, *names, **options):
    return create_feature_extractor(model, *names, example_args=data(), max_graphs=1, **options)


def test_features_of_each_kind_and_no_more_work():
    model, x, runs = Flagged(), data(), []
    extractor = one_graph(model, ["blocks.0", "blocks.1.add"], return_inputs={"blocks.1.fc": "in"})
    first, second, third = model.blocks
    want = {"blocks.0": first(x * 2), "in": first(x * 2)}
    want["blocks.1.add"] = second.fc(want["in"]) * second.gain + want["in"]
    for each in (second.act, third):
        each.register_forward_pre_hook(lambda *_: runs.append(None))
    with pytest.warns(fxhooks.EagerFallbackWarning, match="max_graphs=1"):
        features = extractor(x, "twice")
    assert_equal(features, want)
    assert not runs and extractor.calls == model.calls == 1
    assert torch.autograd.grad(features["blocks.1.add"].sum(), features["blocks.0"])[0].any()


def test_output_and_a_feature_that_is_overwritten():
    model, x = Flagged(), data()
    extractor = one_graph(model, ["blocks"], output_key="out")
    assert_equal(extractor(x, "twice"), {"blocks": model.blocks(x * 2), "out": model(x, "twice")})


def test_sequence_that_is_checkpointed_block_by_block():
    model, x = Flagged(), data().requires_grad_()
    extractor = one_graph(model, ["blocks"])
    with pytest.raises(fxhooks.HookError, match="no gradient"):  # only a copy is left of it
        extractor(x, "checkpointed")
    model.act.inplace = False
    feature = extractor(x, "checkpointed")["blocks"]
    assert_equal(feature, model.blocks(x * 2))
    feature.sum().backward()
    assert_equal(x.grad, torch.autograd.grad(model.blocks(x * 2).sum(), x)[0])


def test_dropped_weight_is_used_only_if_it_lives_and_does_not_train():
    model, x = Flagged(), data()
    twin, extractor = copy.deepcopy(model), one_graph(model, ["blocks.0"])
    with pytest.raises(fxhooks.GuardError, match="'head.weight'.*never train"):
        extractor(x, "head first")
    with torch.no_grad():
        assert_equal(extractor(x, "head first"), {"blocks.0": twin.blocks[0](twin.head(x))})
        del model
        gc.collect()
        with pytest.raises(fxhooks.GuardError, match="'head.weight'.*no longer exists"):
            extractor(x, "head first")
    assert_equal(extractor(x, "twice"), {"blocks.0": twin.blocks[0](x * 2)})


def test_value_that_is_no_operation_on_tensors_needs_a_graph():
    with pytest.raises(fxhooks.GuardError, match="max_graphs=1"):
        one_graph(Flagged(), ["x"])(data(), "twice")


def test_swin_on_images_of_many_sizes(caplog):
    transformers = pytest.importorskip("transformers")
    sizes = {"embed_dim": 8, "depths": [2, 2, 1], "num_heads": [1, 1, 1], "window_size": 2}
    model = transformers.SwinModel(transformers.SwinConfig(image_size=32, **sizes)).eval()
    name = "encoder.layers.1.blocks.0"
    extractor = create_feature_extractor(
        model, [name], example_args=data(1, 3, 32, 32), suppress_diff_warning=True
    )
    caplog.set_level("INFO", "fxhooks")
    generator = torch.Generator().manual_seed(0)
    for height, width in torch.randint(32, 80, (150, 2), generator=generator).tolist():
        x = data(1, 3, height, width)
        with torch.no_grad():
            want = fxhooks.capture(model, name, stop=True)(x)[1][name]["output"]
            torch.testing.assert_close(extractor(x)[name], want)
    assert 0 < len([each for each in caplog.records if each.name == "fxhooks"]) <= 8


def test_export_of_a_call_that_no_graph_serves():
    model, x = Net().eval(), data()
    extractor, (first, second) = one_graph(model, ["blocks.0", "blocks.1.add"]), model.blocks
    first.scale = 3
    program, given = torch.export.export(extractor, (x,), strict=False), first(model.stem(-x))
    want = {"blocks.0": given, "blocks.1.add": second.fc(given) * second.gain + given}
    assert_equal(program.module()(-x), want)
    assert not program.constants
