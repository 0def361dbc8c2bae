"""A private name that PyTorch drops breaks only the feature that needs it, with a clear error."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import fxhooks
from fxhooks.compat.lookup import private

SOURCES = [each.read_text() for each in Path(fxhooks.__file__).parent.rglob("*.py")]
PATHS = sorted({path for text in SOURCES for path in re.findall(r'private\(\s*"(.+?:.+?)"', text)})

WITHOUT_SOME_NAMES = """
import torch

del torch._assert_async, torch.autograd.grad_mode._enter_inference_mode
import fxhooks

model, x = torch.nn.Sequential(torch.nn.Tanh()), torch.ones(2)
assert fxhooks.symbolic_trace(model)(x).equal(model(x))
try:
    fxhooks.compat.dispatcher.enter_inference_mode(True)
except fxhooks.FxHooksError as error:
    print(error)
"""


@pytest.mark.parametrize("path", [each for each in PATHS if "_cuda" not in each])
def test_this_release_has_the_name(path):
    assert type(private(path)).__name__ != "_Gone"


@pytest.mark.parametrize("path", ["torch:_never_there", "torch._never:there"])
@pytest.mark.parametrize(
    "use", [lambda gone: gone(1), lambda gone: gone.part, lambda gone: isinstance(1, gone)]
)
def test_a_missing_name_raises_when_it_is_used(path, use):
    gone = private(path)
    with pytest.raises(fxhooks.FxHooksError, match=r"needs torch\._never.there.*Upgrade fxhooks"):
        use(gone)


def test_the_package_imports_and_traces_without_the_names_of_other_features():
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_SOME_NAMES], text=True)
    assert "needs torch.autograd.grad_mode._enter_inference_mode" in output
