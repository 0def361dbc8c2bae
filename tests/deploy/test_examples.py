"""The programs in docs/examples/cpp, against Python."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from deploy.cpp_programs import run
from torch import nn

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples" / "cpp"


def test_layer_summary(built):
    assert run(built / "examples" / "layer_summary").splitlines() == [
        "conv  [2, 8, 26, 26]  80",
        "pool  [2, 8, 13, 13]  0",
        "fc    [2, 10]         13530",
    ]


def test_spectral_norm(built):
    torch.manual_seed(0)
    fc = nn.utils.spectral_norm(nn.Linear(8, 4))
    x = torch.randn(16, 8)
    optimizer = torch.optim.SGD(fc.parameters(), 0.1)
    losses = []
    for _ in range(5):
        optimizer.zero_grad()
        loss = (fc(x) - 1).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    printed = run(built / "examples" / "spectral_norm").split()
    assert list(map(float, printed)) == pytest.approx(losses, rel=1e-5)


def test_feature_maps_of_a_pretrained_resnet(built, tmp_path, monkeypatch):
    pytest.importorskip("timm")
    exported, saved = tmp_path / "resnet.pt2", tmp_path / "features.pt"
    monkeypatch.setattr(sys, "argv", ["export_resnet.py", str(exported)])
    model = runpy.run_path(str(EXAMPLES / "export_resnet.py"))["model"]
    printed = run(built / "examples" / "feature_maps", exported, saved)
    assert printed.splitlines() == ["layer1 [3, 64, 56, 56]", "layer4 [3, 512, 7, 7]"]

    actual = torch.load(saved, weights_only=False)
    expected = {"images": actual["images"]}
    model.layer1.register_forward_hook(lambda _, args, out: expected.update(layer1=out))
    model.layer4.register_forward_hook(lambda _, args, out: expected.update(layer4=out))
    with torch.no_grad():
        expected["logits"] = model(actual["images"])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
