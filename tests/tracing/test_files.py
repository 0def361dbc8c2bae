"""A trace touches no file. Only a call does, and then once, as in eager."""

import csv
import ctypes
import functools
import gzip
import io
import mmap
import operator
import os
import pickle
import queue
import shutil
import sqlite3
import sys
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from support import module
from torch import nn

import fxhooks

X = torch.ones(3)
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # TorchScript is deprecated
    SCRIPTED = torch.jit.trace(nn.ReLU(), X)
LIBC = ctypes.CDLL(None)


def in_a_thread(x, path):
    thread = threading.Thread(target=path.write_text, args=("new",))
    thread.start()
    thread.join()


def with_open(x, path):
    with open(path, "a") as file:
        file.write("new")


def with_gzip(x, path):
    with gzip.open(path, "wb") as file:
        file.write(b"new")


def with_safetensors(x, path):
    from safetensors.torch import save_file

    save_file({"x": x}, path)


def with_an_import(x, path):
    from os import remove

    list(map(remove, [path]))


@functools.cache
def cached(path):
    path.write_text("new")


@functools.cache
def cached_constructor(path):
    io.FileIO(path, "w").close()


WRITERS = {
    "open": with_open,
    "gzip": with_gzip,
    "write_bytes": lambda x, path: path.write_bytes(b"new"),
    "FileIO": lambda x, path: io.FileIO(path, "w").close(),
    "os.open": lambda x, path: os.close(os.open(path, os.O_WRONLY | os.O_TRUNC)),
    "unlink": lambda x, path: path.unlink(),
    "rename": lambda x, path: os.rename(path, f"{path}.old"),
    "map": lambda x, path: list(map(os.remove, [path])),
    "mkdir": lambda x, path: os.makedirs(f"{path}.d"),
    "copy": lambda x, path: shutil.copy(path, f"{path}.copy"),
    "sqlite": lambda x, path: sqlite3.connect(f"{path}.db").close(),
    "torch.save": lambda x, path: torch.save(x, path),
    "torch.save of a constant": lambda x, path: torch.save([1], f"{path}.é"),
    "script": lambda x, path: SCRIPTED.save(path),
    "from_file": lambda x, path: torch.from_file(f"{path}.map", shared=True, size=4),
    "np.save": lambda x, path: np.save(f"{path}.npy", x.numpy()),
    "tofile": lambda x, path: x.numpy().tofile(str(path)),
    "safetensors": with_safetensors,
    "ctypes": lambda x, path: LIBC.unlink(bytes(path)),
    "thread": in_a_thread,
    "import": with_an_import,
    "map of open": lambda x, path: [each.close() for each in map(open, [path], "w")],
    "partial": lambda x, path: functools.partial(os.remove, path)(),
    "map of tofile": lambda x, path: list(map(np.ones(1).tofile, [str(path)])),
    "constructor": lambda x, path: sqlite3.Connection(f"{path}.db").close(),
    "PyTorch's constructor": lambda x, path: torch._C.PyTorchFileWriter(f"{path}.zip"),
    "pybind": lambda x, path: SCRIPTED._c.save(str(path), **{"_extra_files": {}}),
    "mobile": lambda x, path: SCRIPTED._save_for_lite_interpreter(str(path)),
    "cache": lambda x, path: cached(path),
    "cached constructor": lambda x, path: cached_constructor(path),
}


def files_in(folder):
    return {each.name: each.is_file() and each.read_bytes() for each in folder.iterdir()}


@pytest.mark.filterwarnings("ignore::fxhooks.EagerFallbackWarning")
@pytest.mark.parametrize("examples", [None, X], ids=["blind", "examples"])
@pytest.mark.parametrize("place", ["root", "child", "leaf"])
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_only_a_call_writes(write, place, examples, tmp_path):
    if write is with_safetensors:
        pytest.importorskip("safetensors")
    path = tmp_path / "results"
    path.write_bytes(b"earlier")

    def forward(self, x):
        write(x, path)
        return x * 2

    model = module(forward) if place == "root" else nn.Sequential(module(forward))
    leaves = ["0"] if place == "leaf" else []
    traced = fxhooks.symbolic_trace(model, example_args=examples, leaf_modules=leaves)
    assert files_in(tmp_path) == {"results": b"earlier"}
    assert torch.equal(traced(X), X * 2)
    assert files_in(tmp_path) != {"results": b"earlier"}


@pytest.mark.parametrize(
    "write",
    [
        lambda file: file.write("new"),
        lambda file: print("new", file=file),
        lambda file: csv.writer(file).writerow(["new"]),
        lambda file: pickle.dump("new", file.buffer),
        lambda file: torch.save("new", file.buffer),
    ],
    ids=["write", "print", "csv", "pickle", "torch.save"],
)
@pytest.mark.parametrize("leaves", [[], ["0"]], ids=["child", "leaf"])
def test_a_file_that_is_open_already(write, leaves, tmp_path):
    def forward(self, x):
        write(self.file)
        return x

    with open(tmp_path / "log", "w") as file:
        model = nn.Sequential(module(forward, file=file))
        traced = fxhooks.symbolic_trace(model, example_args=X, leaf_modules=leaves)
        assert file.tell() == 0
        traced(X)
        assert file.tell() > 0


# How to make a value from an open file, and how to write through it with no call that is reported
UNREPORTED = {
    "map": (lambda file: file, lambda file: list(map(file.write, [b"new"]))),
    "methodcaller": (lambda file: file, lambda file: operator.methodcaller("write", b"new")(file)),
    "method": (lambda file: file.write, lambda put: list(map(put, [b"new"]))),
    "partial": (lambda file: functools.partial(file.write, b"new"), lambda put: put()),
    "table": (lambda file: {"log": [file.write]}, lambda d: list(map(d["log"][0], [b"new"]))),
    "slot": (lambda file: mmap.mmap(file.fileno(), 0), lambda m: operator.setitem(m, 0, 65)),
}


def model_that_holds(value, write, holder):
    """A module that calls ``write(value)``, and the arguments of its call."""
    config = types.SimpleNamespace(sink=value)
    forward = {
        "attribute": lambda self, x: (write(self.sink), x * 2)[1],
        "class": lambda self, x: (write(self.shared), x * 2)[1],
        "config": lambda self, x: (write(self.config.sink), x * 2)[1],
        "sibling": lambda self, x: (write(self.inner.sink), x * 2)[1],
        "closure": lambda self, x: (write(value), x * 2)[1],
        "default": lambda self, x, sink=value: (write(sink), x * 2)[1],
        "argument": lambda self, x, sink: (write(sink), x * 2)[1],
    }[holder]
    members = {
        "attribute": {"sink": value},
        "config": {"config": config},
        "sibling": {"inner": module(None, sink=value)},
    }.get(holder, {})
    result = module(forward, **members)
    is_bound_on_a_class = isinstance(value, functools.partial)  # from Python 3.14 on
    shared = staticmethod(value) if is_bound_on_a_class else value
    type(result).shared = shared if holder == "class" else None
    return result, (X, value) if holder == "argument" else (X,)


@pytest.mark.filterwarnings("ignore::fxhooks.EagerFallbackWarning")
@pytest.mark.parametrize("place", ["root", "child", "leaf"])
@pytest.mark.parametrize(
    "holder", ["attribute", "class", "config", "sibling", "closure", "default", "argument"]
)
@pytest.mark.parametrize(("make", "write"), UNREPORTED.values(), ids=UNREPORTED)
def test_a_write_that_python_does_not_report(make, write, holder, place, tmp_path):
    path = tmp_path / "results"
    path.write_bytes(b"earlier")
    with open(path, "r+b", buffering=0) as file:
        model, args = model_that_holds(make(file), write, holder)
        if place != "root":
            calls = lambda self, x: self.child(x), lambda self, x, sink: self.child(x, sink)
            model = module(calls[len(args) - 1], child=model)
        leaves = ["child"] if place == "leaf" else []
        traced = fxhooks.symbolic_trace(model, example_args=args, leaf_modules=leaves)
        assert path.read_bytes() == b"earlier"
        assert torch.equal(traced(*args), X * 2)
        assert path.read_bytes() != b"earlier"


@pytest.mark.parametrize("holder", ["attribute", "class", "config", "closure", "default"])
def test_a_leaf_that_loops_over_an_iterator_does_not_advance_it(holder):
    lines = iter(["first", "second"])
    model, args = model_that_holds(lines, list, holder)
    fxhooks.symbolic_trace(nn.Sequential(model), example_args=args, leaf_modules="0")
    assert next(lines) == "first"


@functools.cache
def cached_write(config):
    list(map(config.put, [b"new"]))


class Settings:
    name = "put"


@pytest.mark.filterwarnings("ignore::fxhooks.EagerFallbackWarning")
@pytest.mark.parametrize("leaves", [[], ["0"]], ids=["child", "leaf"])
@pytest.mark.parametrize(
    "write",
    [
        lambda config: list(map(getattr(config, config.name), [b"new"])),
        lambda config: [list(map(put, [b"new"])) for put in vars(config).values()],
        lambda config: cached_write(config),
    ],
    ids=["getattr", "vars", "cached"],
)
def test_a_writer_that_the_model_does_not_name(write, leaves, tmp_path):
    with open(tmp_path / "log", "wb", buffering=0) as file:
        config = Settings()
        config.put = file.write
        model = nn.Sequential(module(lambda self, x: (write(self.config), x)[1], config=config))
        traced = fxhooks.symbolic_trace(model, example_args=X, leaf_modules=leaves)
        assert file.tell() == 0
        traced(X)
        assert file.tell() > 0


def test_a_print_that_c_calls_happens_at_each_call(capsys):
    model = nn.Sequential(module(lambda s, x: (s.log("hi"), x)[1], log=functools.partial(print)))
    traced = fxhooks.symbolic_trace(model, example_args=X)
    assert not capsys.readouterr().out
    traced(X)
    assert capsys.readouterr().out == "hi\n"


def test_a_writer_that_is_not_used_keeps_nothing_whole(tmp_path):
    def forward(self, x):
        if self.is_debugging:
            os.remove(tmp_path)
            with open(tmp_path, "w") as file:
                file.write("new")
        return x * 2 if 1 in self.save and not isinstance(x, io.FileIO) else x

    model = nn.Sequential(module(forward, is_debugging=False, save=[1]))
    assert not fxhooks.explain(fxhooks.symbolic_trace(model, example_args=X)).leaves


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: x * 2 if net.config.write else x,
        lambda net, x: x * net.config.writelines,
        lambda net, x: x @ net.write.weight,
    ],
    ids=["flag", "number", "layer"],
)
def test_an_attribute_that_is_only_named_like_a_writer(forward):
    config = types.SimpleNamespace(write=True, writelines=3)
    model = module(forward, config=config, write=nn.Linear(3, 3))
    traced = fxhooks.symbolic_trace(model, auto_leaf=False)
    assert torch.equal(traced(X), model(X))


def stream():
    return sys.stdout


def emit(file):
    list(map(file.write, ["hi"]))


@pytest.mark.filterwarnings("ignore::fxhooks.EagerFallbackWarning")
@pytest.mark.parametrize("place", ["root", "child", "leaf"])
@pytest.mark.parametrize(
    "write",
    [
        lambda: list(map(sys.stdout.write, ["hi"])),
        lambda: list(map(stream().write, ["hi"])),
        lambda: emit(sys.stdout),
        lambda: emit(stream()),
    ],
    ids=["named", "returned", "given", "returned and given"],
)
def test_a_standard_streams_writer_that_c_calls(write, place, capsys):
    model = module(lambda self, x: (write(), x * 2)[1])
    model = model if place == "root" else nn.Sequential(model)
    leaves = ["0"] if place == "leaf" else []
    traced = fxhooks.symbolic_trace(model, example_args=X, leaf_modules=leaves)
    assert not capsys.readouterr().out
    traced(X), traced(X)
    assert capsys.readouterr().out == "hihi"


def test_the_reason_has_the_line_of_the_writer():
    model = nn.Sequential(module(lambda self, x: (emit(sys.stdout), x)[1]))
    with pytest.raises(fxhooks.TraceError, match=r"from C, at .*map\(file.write"):
        fxhooks.symbolic_trace(model, auto_leaf=False)


def test_a_queue_of_a_writing_thread_gets_nothing():
    jobs, waiting = queue.Queue(), []
    reader = threading.Thread(target=lambda: waiting.append(jobs.get()))
    reader.start()
    model = nn.Sequential(module(lambda self, x: (self.jobs.put(x), x)[1], jobs=jobs))
    traced = fxhooks.symbolic_trace(model, example_args=X, leaf_modules=["0"])
    traced(X * 5)
    reader.join()
    assert torch.equal(waiting[0], X * 5)


def test_a_queue_that_the_root_fills_and_a_leaf_empties():
    jobs = queue.Queue()
    jobs.put(2)

    def forward(self, x):
        jobs.put(3)
        return self.scale(x)

    model = module(forward, scale=module(lambda self, x: x * jobs.get()))
    traced = fxhooks.symbolic_trace(model, example_args=X)
    assert [traced(X)[0].item() for _ in range(2)] == [2, 3]


def test_a_leaf_that_only_reads_is_tried_on_the_examples(tmp_path):
    path = tmp_path / "gain"
    path.write_text("2")

    def forward(self, x):
        y = self.scale(x)
        return y.sum() if y.dim() == 1 else y

    model = module(forward, scale=module(lambda self, x: x * int(path.read_text())))
    assert fxhooks.symbolic_trace(model, example_args=X, max_graphs=1)(X) == 6


def test_an_effect_that_the_root_depends_on_waits_for_the_first_call(tmp_path):
    path = tmp_path / "log"

    def log(self, x):
        with_open(x, path)
        return x

    def forward(self, x):
        y = self.log(x)
        return y * 2 if y.dim() == 1 else y

    traced = fxhooks.symbolic_trace(module(forward, log=module(log)), example_args=X)
    assert not path.exists()
    assert torch.equal(traced(X), X * 2)
    assert torch.equal(traced(X[None]), X[None])
    assert path.read_text() == "newnew"
