"""Building and running the C++ tests, and comparing what they print with Python."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from fxhooks.deploy.locations import cmake_dir

SOURCES = Path(__file__).parent / "cpp"


def require_cpp_tools():
    compiler = os.environ.get("CXX", "g++")
    if missing := [tool for tool in ("cmake", compiler) if not shutil.which(tool)]:
        stop = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
        stop(f"The C++ tests need {' and '.join(missing)}.")


def attempt(*command):
    words = [str(word) for word in command]
    return subprocess.run(words, capture_output=True, text=True, timeout=1200, check=False)


def run(*command):
    result = attempt(*command)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result.stdout


def build(directory):
    torch_dir = Path(torch.__file__).parent
    options = (f"-Dfxhooks_DIR={cmake_dir()}", f"-DFXHOOKS_TORCH_DIR={torch_dir}")
    run("cmake", "-S", SOURCES, "-B", directory, *options)
    run("cmake", "--build", directory, "-j", os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", "2"))


def case_names(source, prefix):
    return re.findall(rf"^CASE\(({prefix}\w+)\)", (SOURCES / source).read_text(), re.MULTILINE)


def wave(*sizes, phase=0):
    steps = torch.arange(torch.Size(sizes).numel(), dtype=torch.float32)
    return (steps * 0.7 + phase).sin().reshape(sizes)


def set_weights(module):
    with torch.no_grad():
        for phase, parameter in enumerate(module.parameters(), 1):
            parameter.copy_(wave(*parameter.shape, phase=phase))
    return module


class Events(list):
    """Python's side of ``event`` in harness.h."""

    def __call__(self, name, values=()):
        tensors = [v.detach().double().clone() if torch.is_tensor(v) else None for v in values]
        self.append((name, tensors))

    def assert_printed(self, output):
        printed = [json.loads(line) for line in output.splitlines()]
        assert self, "The Python side recorded nothing."
        assert [name for name, *_ in printed] == [name for name, _ in self]
        for (name, *items), (_, expected) in zip(printed, self, strict=True):
            actual = [item and torch.tensor(item[1]).double().reshape(item[0]) for item in items]
            torch.testing.assert_close(
                actual, expected, rtol=1e-4, atol=1e-5, msg=lambda text, at=name: f"{at}: {text}"
            )
