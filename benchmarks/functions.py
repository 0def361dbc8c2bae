"""Every public function and the command, beside its nearest peer, on 24 and 240 transformer blocks.

    python benchmarks/functions.py [--seconds S] [JOB ...]

A JOB is the start of a row's name, such as `split` or `fxhooks`. `export` compiles C++ for minutes,
so it only runs if it is named, and `compile` has its own script. A job and its peer run in turn in
each round. Growth is the job's mean time on the large model over that on the small one.

The libraries and the models are hidden from the garbage collector, so a job pays for collecting its
own objects. Otherwise one pass over all of them, at a random time, would outweigh most jobs.
"""

import argparse
import contextlib
import copy
import functools
import gc
import io
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torchinfo
from measuring import interleave, keep_freed_memory, milliseconds, plain_hooks, ratio
from models import blocks, small_vit
from torch import fx, nn
from torch.fx.passes.split_module import split_module
from torch.utils import cpp_extension
from torchdistill.core import forward_hook as torchdistill
from torchvision.models import feature_extraction

import fxhooks
from fxhooks.cli import main as command

SIZES = (24, 240)
JOBS = {}  # by name: the peer's name, the sizes, and a function that gives both contenders


class Setting:
    """A model of one size, with its input and its traces."""

    def __init__(self, count, folder):
        self.count, self.folder = count, Path(folder)
        self.model, self.x = blocks(count), torch.randn(2, 16, 32)
        self.paths = [path for path, _ in self.model.named_modules() if path]
        self.middle = str(count // 2)
        self.traced = fxhooks.symbolic_trace(self.model, example_args=self.x)
        self.stock = fx.symbolic_trace(self.model)
        self.rounded = copy.deepcopy(self.model).half().float()
        gc.collect()
        gc.freeze()

    def run_command(self, name, *options):
        with contextlib.redirect_stdout(io.StringIO()):
            assert command([name, f"models:blocks({self.count})", "--input=2x16x32", *options]) == 0


def ignore(*_):
    pass


# The peers that several jobs share, each as a function of the setting
PEERS = {
    "an eager call": lambda s: s.model(s.x),
    "a stock FX trace": lambda s: fx.symbolic_trace(s.model),
    "a hook on one block": lambda s: plain_hooks(s.model, [s.middle], s.x),
    "a hook on each block": lambda s: plain_hooks(s.model, map(str, range(s.count)), s.x),
    "plain hooks": lambda s: plain_hooks(s.model, s.paths, s.x),
    "two hooked calls": lambda s: [plain_hooks(s.model, s.paths, s.x) for _ in range(2)],
    "torchinfo": lambda s: str(torchinfo.summary(s.model, input_data=s.x, depth=9, verbose=0)),
    "FX's print_readable": lambda s: s.stock.print_readable(print_output=False),
    "fx.Transformer": lambda s: fx.Transformer(s.stock).transform(),
}


def job(name, peer, sizes=SIZES):
    """Register a function that takes a setting, and returns our contender and the peer's."""

    def register(prepare):
        JOBS[name] = peer, sizes, prepare
        return prepare

    return register


def beside(peer, jobs):
    """Register jobs that need no preparation. Each is a function of the setting."""
    for name, ours in jobs.items():
        job(name, peer)(lambda s, ours=ours: (lambda: ours(s), lambda: PEERS[peer](s)))


# Tracing and calling

beside(
    "a stock FX trace",
    {
        "symbolic_trace": lambda s: fxhooks.symbolic_trace(s.model),
        "symbolic_trace, examples": lambda s: fxhooks.symbolic_trace(s.model, example_args=s.x),
    },
)


@job("HookTracer", "fx.Tracer")
def tracer(s):
    return lambda: fxhooks.HookTracer().trace(s.model), lambda: fx.Tracer().trace(s.model)


beside("an eager call", {"calling a traced module": lambda s: s.traced(s.x)})


@job("saving", "a stock GraphModule")
def saving(s):
    return [lambda gm=gm: torch.save(gm, io.BytesIO()) for gm in (s.traced, s.stock)]


@job("loading", "a stock GraphModule")
def loading(s):
    files = [s.folder / f"{name}{s.count}.pt" for name in ("traced", "stock")]
    for gm, file in zip((s.traced, s.stock), files, strict=True):
        torch.save(gm, file)
    return [functools.partial(torch.load, file, weights_only=False) for file in files]


@job("deepcopy", "a stock GraphModule")
def copying(s):
    return [functools.partial(copy.deepcopy, gm) for gm in (s.traced, s.stock)]


# Hooks and recording. Each contender adds its hooks, calls the model, and takes them out again.


def with_node_hook(register, net, name, x):
    with register(net, name, ignore):
        net(x)


def with_hook_points(s):
    with fxhooks.add_hook_points(s.model, "*.add"):
        s.model(s.x)


def with_manager(s):
    manager = fxhooks.ForwardHookManager("cpu")
    for path in s.paths:
        manager.add_hook(s.model, path)
    s.model(s.x)
    manager.pop_io_dict()
    manager.clear()


after = functools.partial(with_node_hook, fxhooks.register_node_hook)
before = functools.partial(with_node_hook, fxhooks.register_node_pre_hook)
beside(
    "a hook on one block",
    {
        "register_node_hook, eager": lambda s: after(s.model, f"{s.middle}.add", s.x),
        "register_node_hook, traced": lambda s: after(s.traced, f"{s.middle}.add", s.x),
    },
)
beside(
    "a hook on each block",
    {
        "register_node_pre_hook, each block, eager": lambda s: before(s.model, "*.add", s.x),
        "register_node_pre_hook, each block, traced": lambda s: before(s.traced, "*.add", s.x),
        "add_hook_points, each block": with_hook_points,
    },
)
beside(
    "plain hooks",
    {
        "ForwardHookManager, every module": with_manager,
        "capture, every module": lambda s: fxhooks.capture(s.model, "**")(s.x),
    },
)


@job("capture with gradients, a ViT of 6 and 60 blocks", "plain hooks", (6, 60))
def gradients(s):
    model, x = small_vit(s.count)
    paths = [f"1.{index}" for index in range(s.count)]

    def plain():
        result, seen = plain_hooks(model, paths, x)
        return torch.autograd.grad(result.sum(), [each for pair in seen.values() for each in pair])

    captured = fxhooks.capture(model, paths, fn=lambda: model(x).sum(), grads=True)
    return [torch.enable_grad()(each) for each in (captured, plain)]


@job("register_forward_hook_with_dict, every module", "torchdistill")
def hooks_with_dict(s):
    def record(library):
        register, seen = library.register_forward_hook_with_dict, {}
        with contextlib.ExitStack() as hooks:
            for path in s.paths:
                hooks.push(register(s.model.get_submodule(path), path, True, True, seen))
            s.model(s.x)

    return [functools.partial(record, library) for library in (fxhooks, torchdistill)]


@job("get_device_index", "torchdistill")
def device_index(s):
    data = (*[None] * s.count, s.x)
    return [functools.partial(each.get_device_index, data) for each in (fxhooks, torchdistill)]


@job("list_hooks, one on every module", "printing the model")
def listing(s):
    model = copy.deepcopy(s.model)
    for module in model.modules():
        module.register_forward_hook(ignore)
    return lambda: str(fxhooks.list_hooks(model)), lambda: str(model)


# Features and passes


def libraries(s):
    """torchvision's time is quadratic, and over 10 seconds on the large model, so it skips that."""
    return (fxhooks, feature_extraction) if s.count == SIZES[0] else (fxhooks,)


@job("create_feature_extractor", "torchvision")
def extractor(s):
    last = [f"{s.count - 1}.mlp.2"]
    return [
        functools.partial(each.create_feature_extractor, s.model, last) for each in libraries(s)
    ]


@job("get_graph_node_names", "torchvision")
def node_names(s):
    return [functools.partial(each.get_graph_node_names, s.model) for each in libraries(s)]


def splitting(s, cuts):
    """Cut after each of the first blocks."""

    def stage_of(node):
        stack = node.meta.get("nn_module_stack")
        return min(int(next(iter(stack))), cuts) if stack else 0

    paths = [str(index) for index in range(cuts)]
    return lambda: fxhooks.split(s.traced, paths), lambda: split_module(s.stock, s.model, stage_of)


job("split, 1 cut", "FX's split_module")(lambda s: splitting(s, 1))
job("split, 20 and 200 cuts", "FX's split_module")(lambda s: splitting(s, s.count * 5 // 6))


def forget_origins(plain):
    """As ``convert_fx`` does, which leaves ``transform`` the most to work out."""
    for node in plain.graph.nodes:
        node.meta.clear()


beside(
    "fx.Transformer",
    {
        "strip": lambda s: fxhooks.strip(s.traced),
        "attach": lambda s: fxhooks.attach(s.stock, s.model),
        "transform": lambda s: fxhooks.transform(s.traced, forget_origins),
    },
)

# Checking and looking

beside(
    "two hooked calls",
    {
        "validate": lambda s: fxhooks.validate(s.model, s.traced, s.x),
        "assert_parity": lambda s: fxhooks.assert_parity(s.model, s.traced, s.x),
        "compare": lambda s: fxhooks.compare(s.model, s.rounded, s.x),
        "compare, each block isolated": lambda s: fxhooks.compare(
            s.model, s.rounded, s.x, where="*", isolate=True
        ),
    },
)
beside(
    "torchinfo",
    {
        "summary, traced": lambda s: str(fxhooks.summary(s.traced, s.x)),
        # A model's first summary may trace it, for the names. A new root has not had one.
        "summary, eager, first": lambda s: str(fxhooks.summary(nn.Sequential(*s.model), s.x)),
        "summary, eager, again": lambda s: str(fxhooks.summary(s.model, s.x)),
    },
)
beside(
    "FX's print_readable",
    {
        "print_readable": lambda s: s.traced.print_readable(print_output=False),
        "explain": lambda s: str(fxhooks.explain(s.traced)),
        "draw": lambda s: fxhooks.draw(s.traced, s.folder / "model.dot"),
    },
)

# C++


@job("export, 2 and 20 blocks", "AOTInductor", (2, 20))
def exporting(s):
    path = str(s.folder / "model.pt2")

    def plain():
        program = torch.export.export(s.model, (s.x,))
        torch._inductor.aoti_compile_and_package(program, package_path=path)

    return lambda: fxhooks.export(s.model, s.x, path, where="*"), plain


@job("include_dir", "PyTorch's include_paths", SIZES[:1])
def including(s):
    return fxhooks.include_dir, cpp_extension.include_paths


# The command. It builds the model and calls it once. Only the last two rows start a process.

beside("a stock FX trace", {"fxhooks check": lambda s: s.run_command("check")})
beside("torchinfo", {"fxhooks summary": lambda s: s.run_command("summary")})
beside(
    "a stock FX trace",
    {"fxhooks draw": lambda s: s.run_command("draw", "-o", str(s.folder / "model.dot"))},
)


def beside_torch(*arguments):
    run = functools.partial(subprocess.run, check=True, capture_output=True)
    processes = [arguments, ("-c", "import torch")]
    return lambda s: [functools.partial(run, [sys.executable, *each]) for each in processes]


job("import fxhooks", "import torch", SIZES[:1])(beside_torch("-c", "import fxhooks"))
job("fxhooks --help", "import torch", SIZES[:1])(beside_torch("-m", "fxhooks", "--help"))


def untimed():
    """The public functions and classes that have no job. Errors and warnings need none."""
    timed = {name.replace(",", " ").split()[0] for name in JOBS} | {"compile"}
    return sorted({n for n in fxhooks.__all__ if not n.endswith(("Error", "Warning"))} - timed)


def row(name, setting_of, seconds):
    peer, sizes, prepare = JOBS[name]
    cells, means = [name, peer], []
    for size in sizes:
        runs = dict(zip(("ours", "peer"), prepare(setting_of(size)), strict=False))
        # On the large model, a slow job gets few rounds, and a very slow one no warm-up.
        expected = 10 * means[0] if means else 0
        times = interleave(runs, seconds, 2 if expected > 0.5 else 5, warm_ups=int(expected < 2.5))
        cells += [] if means else [milliseconds(times, "ours")]
        cells.append(ratio(times, "ours", "peer"))
        means.append(statistics.mean(times["ours"]))
    return cells + ([f"{means[1] / means[0]:.1f}"] if len(sizes) > 1 else ["-", "-"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="; ".join(JOBS))
    parser.add_argument("--seconds", type=float, default=1, help="the least for a row and a size")
    options = parser.parse_args()
    if unknown := [each for each in options.jobs if not any(n.startswith(each) for n in JOBS)]:
        parser.error(f"no such job: {', '.join(unknown)}")
    assert not untimed(), f"Add a job for {untimed()}."
    names = [name for name in JOBS if name.startswith(tuple(options.jobs))]
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    keep_freed_memory()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", fxhooks.EagerFallbackWarning)
    print("| Job | Peer | ms, small | To peer, small | To peer, large | Growth |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        setting_of = functools.cache(lambda size: Setting(size, folder))
        for name in names or [name for name in JOBS if not name.startswith("export")]:
            cells = row(name, setting_of, options.seconds)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
