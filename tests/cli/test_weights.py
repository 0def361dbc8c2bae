"""--weights finds the model's state dict in a checkpoint, or says what is wrong with the file."""

import argparse
import datetime
from collections import defaultdict, deque
from pathlib import Path

import pytest
import torch
from torch import nn

from fxhooks.cli.usage import UsageError
from fxhooks.cli.weights import load_weights


def network(width=3):
    model = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, width))
    model[2].weight = model[0].weight
    return model


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def without(state, *keys):
    return {key: value for key, value in state.items() if key not in keys}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "last.ckpt"


@pytest.mark.parametrize(
    "layout",
    [
        lambda s: s,
        lambda s: prefixed(s, "module._orig_mod."),
        lambda s: prefixed(s, "net_"),
        lambda s: {**s, "epoch": 3},
        lambda s: {"model": s, "losses": defaultdict(list, a=[1.0]), "recent": deque([1])},
        lambda s: [{"state": {0: {"step": torch.ones(())}}}, {"run": {"weights": s}}],
        lambda s: {"state_dict": prefixed(s, "model.") | {"loss.weight": torch.ones(2)}},
        lambda s: {"student": s, "teacher": network(4).state_dict()},
        lambda s: {"best": s, "part": without(network().state_dict(), "2.bias")},
        lambda s: without(s, "0.weight"),
        lambda s: without(s, "2.weight", "1.num_batches_tracked"),
        lambda s: {"model": s, "args": argparse.Namespace(out=Path("runs"), day=datetime.date.max)},
    ],
)
def test_layouts_of_a_checkpoint(path, layout):
    saved, model = network().state_dict(), network()
    torch.save(layout(saved), path)
    load_weights(model, path)
    torch.testing.assert_close(model.state_dict(), saved)


def test_other_formats(tmp_path):
    saved, files = network(), [tmp_path / "old.pth", tmp_path / "new.SafeTensors"]
    torch.save(saved.state_dict(), files[0], _use_new_zipfile_serialization=False)
    pytest.importorskip("safetensors.torch").save_model(saved, files[1])
    for file in files:
        load_weights(model := network(), file)
        torch.testing.assert_close(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (lambda s: {"model": s, "ema": dict(s)}, r"several.*\['model'\]; .*\['ema'\]"),
        (lambda s: s | prefixed(s, "ema."), "several.*the file; the file under 'ema.'"),
        (lambda s: without(s, "0.weight", "2.weight"), "2 keys are missing, such as '0.weight'"),
        (lambda s: s | {"3.bias": torch.ones(1)}, "1 key is not the model's, such as '3.bias'"),
        (lambda s: {"head.w": torch.ones(1)}, "not the model's, such as 'head.w'"),
        (lambda s: network(4).state_dict(), "size mismatch for 0.weight"),
        (lambda s: [1], "no dict of tensors"),
        (lambda s: network(), r"not opened: .*Sequential.*model\.state_dict\(\)"),
    ],
)
def test_a_checkpoint_that_does_not_fit(path, layout, message):
    torch.save(layout(network().state_dict()), path)
    with pytest.raises(UsageError, match=message):
        load_weights(network(), path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: data[:-200], "it is cut off"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "starts b'version.*git-lfs"),
    ],
)
def test_a_file_that_cannot_be_read(path, damage, message):
    torch.save(network().state_dict(), path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError, match=message) as caught:
        load_weights(network(), path)
    assert "weights_only" not in str(caught.value)


def test_no_code_of_the_file_runs(path, tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"model": network().state_dict(), "extra": Touches()}, path)
    with pytest.raises(UsageError, match="objects that may run code: .*pathlib"):
        load_weights(network(), path)
    assert not (tmp_path / "ran").exists()
