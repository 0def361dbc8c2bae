"""An object with ``__del__`` is finalized once, when eager would, and no trace acts on it."""

import gzip
import zipfile

import pytest
import torch
from support import assert_equal, data, module
from torch import nn
from tracing.stories import either_way

import fxhooks


@either_way
@pytest.mark.parametrize("is_in_a_child", [False, True])
@pytest.mark.parametrize("is_closed", [False, True])
def test_a_file_that_is_open_when_a_guard_misses(tmp_path, is_closed, is_in_a_child, examples):
    path = str(tmp_path / "out.gz")

    def forward(self, x):
        file = gzip.open(path, "wb")  # noqa: SIM115
        file.write(b"hello")
        if is_closed:
            file.close()
        return x + 1

    model = nn.Sequential(module(forward)) if is_in_a_child else module(forward)
    traced, x = fxhooks.symbolic_trace(model, example_args=data() if examples else None), data()
    for _ in range(2):
        assert_equal(traced(x), x + 1)
        assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == b"hello"


def test_a_later_guard_can_miss_too(tmp_path):
    path = str(tmp_path / "out.gz")

    def forward(self, x):
        file = gzip.open(path, "wb")  # noqa: SIM115
        file.write(b"hello")
        if x.dim() == 1:
            file.write(b" again")
        file.close()
        return x + 1

    traced = fxhooks.symbolic_trace(module(forward), example_args=data())
    for x, text in ((data(), b"hello"), (data(4), b"hello again")):
        traced(x)
        assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == text


def test_an_archive_that_the_root_makes(tmp_path):
    path = str(tmp_path / "out.zip")

    def forward(self, x):
        archive = zipfile.ZipFile(path, "w")
        archive.writestr("a", "hello")
        archive.close()
        return x + 1

    traced = fxhooks.symbolic_trace(module(forward))
    with pytest.warns(fxhooks.EagerFallbackWarning, match="a ZipFile, whose __del__"):
        traced(data())
    with zipfile.ZipFile(path) as archive:
        assert archive.read("a") == b"hello"


class Handle:
    def __init__(self):
        self.gain, self.uses, self.released = torch.tensor(2.0), 0, bytearray()

    def use(self):
        self.uses += 1

    def __del__(self):
        self.released.append(1)


@either_way
def test_an_argument_is_not_copied_or_used_by_a_trace(examples):
    def forward(self, x, handle):
        handle.use()
        return x * handle.gain

    x, handle = data(), Handle()
    traced = fxhooks.symbolic_trace(module(forward), example_args=(x, handle) if examples else None)
    assert_equal(traced(x, handle), x * 2)
    assert (handle.uses, len(handle.released)) == (1, 0)
